"""What a form computes, as text that no name of a class, a tensor or a kernel is part of.

Tuning records are filed under this text, so a change to it orphans them.
"""

from __future__ import annotations

import json
from typing import Any

from pto_inductor.lowering.dtypes import label
from pto_inductor.lowering.expr import Expr, postorder
from pto_inductor.scheduler.form import (
    Axis,
    Form,
    Operand,
    Output,
    Tensor,
    given_as,
    opened,
    reduced_axis,
    tables_of,
)


def describe(form: Form) -> str:
    axes = [*form.batch, form.held, form.streamed, *form.inner]
    values = opened(form.values)
    nodes = {node: number for number, node in enumerate(postorder(values))}

    def axis_number(axis: Axis | None) -> int | None:
        return axes.index(axis) if axis in axes else None

    def layout(tensor: Tensor) -> list[Any]:
        tables = [[form.operands.index(each), axis_number(each.paged)] for each in tables_of(tensor)]
        tables += (
            [[form.operands.index(tensor.scales)]] if isinstance(tensor, Operand) and tensor.scales else []
        )
        tables += [[tensor.length]] if isinstance(tensor, Output) and tensor.length else []
        tables += [[tensor.codebook]] if isinstance(tensor, Operand) and tensor.codebook else []
        tables += [[axis_number(axis), grain] for axis, grain in getattr(tensor, "grains", ())]
        return [
            label(given_as(tensor)),
            list(map(axis_number, tensor.dims)),
            axis_number(tensor.dense),
            *tables,
        ]

    def detail(node: Expr) -> Any:
        match node.op:
            case "const":
                return repr(node.detail)
            case "load":
                return form.operands.index(node.detail)
            case "scalar":
                return form.scalars.index(node.detail)
        return axis_number(reduced_axis(node))

    return json.dumps(
        {
            "tiles": [axis.tile for axis in axes],
            "operands": list(map(layout, form.operands)),
            "nodes": [[n.op, label(n.dtype), [nodes[arg] for arg in n.args], detail(n)] for n in nodes],
            "outputs": [
                [nodes[value], *layout(each)] for value, each in zip(values, form.outputs, strict=True)
            ],
            "span": form.span is not None,
            "joined": form.joined,
            **({"groups": axis_number(form.groups.axis)} if form.groups else {}),
        }
    )
