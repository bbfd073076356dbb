"""Autotuning: search, measurement and saved records."""
