"""Writes a plan out as a standalone `pl` module."""
