"""Groups the fusion IR into kernels, and plans each one."""
