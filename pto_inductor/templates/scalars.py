"""How the scalars of an expression reach a kernel."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import sympy
import torch

from pto_inductor.lowering.expr import Expr
from pto_inductor.scheduler.form import Form
from pto_inductor.scheduler.form.carry import LOWEST
from pto_inductor.scheduler.host import Argument, Float
from pto_inductor.scheduler.symbols import Size, extent

_NAMES = {math.inf: "infinity", -math.inf: "minus_infinity", LOWEST: "lowest"}
_ROLES = {"mul": "scale", "div": "divisor", "add": "offset", "sub": "offset"}
_word = sympy.Function("word")


class Scalars:
    """Collects the numbers that must be arguments of the kernel."""

    def __init__(self, form: Form, numbers: Mapping[str, Size], large: bool) -> None:
        self._form, self._numbers, self._large = form, numbers, large
        self.arguments: dict[str, Argument] = {}

    @property
    def floats(self) -> list[str]:
        return [name for name, argument in self.arguments.items() if isinstance(argument, Float)]

    def number(self, value: Expr, reader: str = "") -> str | None:
        """A literal or a variable; None if `value` is no scalar. `reader` is the op that takes it."""
        if value.op == "const":
            return self._constant(value.detail, reader) if value.dtype == torch.float32 else str(value.detail)
        if value.op == "size":
            return extent(self._form, value.detail).length
        if value.op == "index" and not value.detail.varies:
            return extent(self._form, value.detail.axis).start
        if value.op not in ("scalar", "scalar_high"):
            return None
        name, given = value.detail.name, self._numbers[value.detail.name]
        if value.dtype == torch.float32:
            return self._argument(f"{name}_value", Float(given))
        if value.op == "scalar_high":
            return self._argument(f"{name}_high", _word(given, 1))
        return self._argument(f"{name}_value", _word(given, 0) if self._large else given)

    def in_stage(self, name: str) -> str:
        """A stage takes floats in a tuple: the auto pipeline would save bare ones as integers."""
        return f"constants.{name}" if name in self.floats else name

    def _constant(self, number: float, reader: str) -> str:
        # The vendor's snapshot prints a literal with six decimals, and an infinite one not at all.
        if abs(number) < 1e10 and np.float32(f"{number:.6f}") == number:
            return repr(float(f"{number:.6f}"))
        argument = Float(float(str(np.float32(number))))  # in the fewest digits
        known = next((name for name, given in self.arguments.items() if repr(given) == repr(argument)), None)
        stem = (
            "not_a_number"
            if math.isnan(number)
            else _NAMES.get(number) or _ROLES.get(reader, "limit" if reader else "filler")
        )
        free = next(
            name
            for name in (stem, *(f"{stem}_{n}" for n in range(2, len(self.arguments) + 3)))
            if name not in self.arguments
        )
        return self._argument(known or free, argument)

    def _argument(self, name: str, value: Argument) -> str:
        self.arguments[name] = value
        return name
