"""Prefetches the global memory that a vector function's results are about to be stored to.

The function is bound by arithmetic and the store by memory, so this hides the one behind the other.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from pto_inductor.ir import nodes
from pto_inductor.ir.nodes import Body, Op, Statement
from pto_inductor.ir.ops.common import scalar_list, tile_ref
from pto_inductor.ir.ops.movement import copy_axes, copy_operands
from pto_inductor.ir.rewrite import scalars_in
from pto_inductor.ir.types import Layout
from pto_inductor.targets.cpu.code import can_fail, expression
from pto_inductor.targets.cpu.operands import Context
from pto_inductor.targets.cpu.vector.runs import Run, runs_of

_SLOW = ("exp", "exp_sub", "ln", "div")  # by their records' costs


def _runs(body: Body) -> Iterator[Run]:
    for item in runs_of(body):
        if isinstance(item, Run):
            yield item
        else:
            for child in nodes.children(item):
                yield from _runs(child)


def _work(run: Run) -> int:
    return sum(10 if op.record.cost in _SLOW else 1 for op in run.ops)


def plan_prefetches(context: Context, body: Body, following: Iterable[Statement]) -> dict[Op, str]:
    """Declares an `Outbound` for each tile that is stored next, for the busiest `vf` store into that tile.

    An address is taken before the statements in between have run. If they change it, only time is lost.
    """
    planned: dict[Op, str] = {}
    for store in following:
        if isinstance(store, nodes.VectorFunction):
            break
        if not (isinstance(store, Op) and store.record.form == "store"):
            continue
        type_, tensor = copy_operands(store)
        writers = [
            op
            for run in sorted(_runs(body), key=_work)
            for op in run.ops
            if op.record.form == "vf.store"
            and tile_ref(op, "tile").slots == tile_ref(store, "src_tile").slots
        ]
        operands: Any = tuple(store.operands.values())
        if writers and type_.layout is Layout.ND and not any(map(can_fail, scalars_in(operands))):
            size, strides = tensor.dtype.bits // 8, [f"i64({expression(s)})" for s in tensor.strides]
            terms = (
                f"i64({expression(at)}) * {step}"
                for at, step in zip(scalar_list(store, "offsets"), strides, strict=True)
            )
            start = f"{expression(tensor.byte_offset)} + ({' + '.join(terms)}) * {size}"
            data = f"block.tensors[{context.tensors[tensor.pointer]}].data"
            fields = f"{data}, i64({start}), {strides[copy_axes(store)[0]]} * {size}"
            planned[writers[-1]] = context.code.let(
                "outbound", f"Outbound<{type_.shape[1] * size}>{{{fields}}}"
            )
    return planned
