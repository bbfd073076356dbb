"""Runs a compiled graph: its wrapper, the buckets of its sizes, its launches and its fallbacks."""
