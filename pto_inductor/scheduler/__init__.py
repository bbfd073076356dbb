"""Groups the fusion IR into kernels, and plans each one."""


class Unfit(Exception):
    """No kernel can run this group at these sizes. The message is the reason that the user reads."""
