"""Copies a mask or a bias that many heads share into the layout of the scores, once, where that pays.

Otherwise each head's kernel turns every tile of it again.
"""

from __future__ import annotations

import dataclasses
import math

from pto_inductor.errors import CapacityError
from pto_inductor.lowering import Refusal
from pto_inductor.lowering.expr import rewrite
from pto_inductor.machine import Roofline
from pto_inductor.scheduler.form import Operand, loads
from pto_inductor.scheduler.recognition.cost import SHORTEST_LIBRARY_CALL, Costs
from pto_inductor.scheduler.recognition.fusion import Argument, Fusion, Grouping
from pto_inductor.scheduler.schedule import least_cycles

_COPY_IN_ROOFLINES = 4  # a copy that turns moves short runs


def turn_shared_operands(grouping: Grouping, costs: Costs) -> None:
    library = costs.machine.library
    if not isinstance(library, Roofline):
        return
    for fusion in dict.fromkeys(grouping.kernels.values()):
        form, best = fusion.form, fusion
        factors = (factor for node in form.stages.late for factor in node.args if factor.op != "load")
        for operand in loads(factors):
            argument = fusion.arguments[form.operands.index(operand)]
            if form.plane(operand) == (form.held, form.streamed) and not (
                argument.packed_shape or operand.tables
            ):
                size = 2 * math.prod(map(costs.size, argument.shape)) * operand.dtype.itemsize
                copy = SHORTEST_LIBRARY_CALL + _COPY_IN_ROOFLINES * size / library.bytes_per_cycle
                turned = _with_turned(best, operand)
                best = turned if _cycles(turned, costs) + copy < _cycles(best, costs) else best
        grouping.kernels.update((result.value, best) for result in best.results)


def _cycles(fusion: Fusion, costs: Costs) -> float:
    try:
        return least_cycles(costs.problem(fusion), costs.options, costs.machine)
    except (Refusal, CapacityError):  # the launch says so
        return math.inf


def _with_turned(fusion: Fusion, operand: Operand) -> Fusion:
    def swapped(items: tuple) -> tuple:
        return (*items[:-2], items[-1], items[-2])

    form, place = fusion.form, fusion.form.operands.index(operand)
    turned = dataclasses.replace(operand, dims=swapped(operand.dims), dense=form.held)
    window = fusion.arguments[place].window
    window = dataclasses.replace(window, shape=swapped(window.shape), strides=swapped(window.strides))
    operands, arguments = list(form.operands), list(fusion.arguments)
    operands[place], arguments[place] = turned, Argument(window, operand.dtype, window.shape)
    form = form.with_values(rewrite(form.values, known={operand.value: turned.value}))
    form = dataclasses.replace(form, operands=tuple(operands))
    return dataclasses.replace(fusion, form=form, arguments=tuple(arguments))
