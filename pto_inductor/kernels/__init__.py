"""Hand-written kernels, as functions on tensors."""
