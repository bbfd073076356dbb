"""How the scalars of an expression reach a kernel."""

from __future__ import annotations

import math

import numpy as np

from pto_inductor.lowering.expr import COLUMN, ROW, Expr
from pto_inductor.scheduler.primitives import LOWEST

_NAMES = {math.inf: "infinity", -math.inf: "minus_infinity", LOWEST: "lowest"}


class Scalars:
    """Collects the fp32 numbers that must be arguments of the kernel."""

    def __init__(self, batch_rank: int) -> None:
        self.batch_rank = batch_rank
        self.arguments: dict[str, str] = {}  # name: its value in `launch`

    def number(self, value: Expr) -> str | None:
        """A literal or the name of an argument; None if `value` is no fp32 scalar."""
        if value.op == "scalar":
            return self._argument(f"{value.detail}_value", f"float({value.detail})")
        if value.op != "const":
            return None
        with np.errstate(over="ignore"):
            number = np.float32(value.detail)
        # The vendor's compiler prints a literal with six decimals, and an infinite one not at all.
        if abs(number) < 1e10 and np.float32(f"{number:.6f}") == number:
            return repr(float(f"{number:.6f}"))
        text = repr(float(str(number))) if np.isfinite(number) else f'float("{number}")'
        known = next((name for name, given in self.arguments.items() if given == text), None)
        unnamed = f"constant_{sum(name.startswith('constant_') for name in self.arguments)}"
        return self._argument(known or _NAMES.get(float(number), unnamed), text)

    def integer(self, value: Expr) -> str | None:
        """The variable that holds a length or a batch position; None for anything else."""
        if value.op not in ("index", "size"):
            return None
        if isinstance(value.detail, str):
            return value.detail
        if value.detail in (ROW, COLUMN):
            return {ROW: "row_count", COLUMN: "column_count"}[value.detail] if value.op == "size" else None
        axis = self.batch_rank + 2 + value.detail
        return f"batch_{axis}" if value.op == "index" else f"batch_{axis}_count"

    def in_stage(self, name: str) -> str:
        """A stage takes floats in a tuple: the auto pipeline would save bare ones as integers."""
        return f"constants.{name}" if name in self.arguments else name

    def _argument(self, name: str, value: str) -> str:
        self.arguments[name] = value
        return name
