"""Recognises kernels in the fusion IR, and plans each one for a bucket of sizes and a machine."""
