"""The simulator: a byte-exact model of the chip, with a checker and a timing model."""
