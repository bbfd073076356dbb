"""Finds kernels in the fusion IR, and writes each in the one form."""
