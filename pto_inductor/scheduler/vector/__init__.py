"""What a vector core computes on one tile, in the ops and the lanes that the chip has."""
