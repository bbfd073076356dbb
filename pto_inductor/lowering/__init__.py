"""Lowers an ATen graph to the fusion IR: typed values over SymPy sizes and strides."""


class Refusal(Exception):
    """No kernel takes this op, this pattern or these sizes. The message is the reason that the user reads."""
