"""Prefetches the global memory that a vector function's results go to, and that its next inputs come from.

The function is bound by arithmetic and the copies by memory, so this hides the one behind the other.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from pto_inductor.ir import nodes
from pto_inductor.ir.nodes import Body, Op, Slot, Statement
from pto_inductor.ir.ops.common import scalar_list, tile_ref
from pto_inductor.ir.ops.movement import copy_axes, copy_operands
from pto_inductor.ir.rewrite import scalars_in
from pto_inductor.ir.types import Layout
from pto_inductor.targets.cpu.code import can_fail, expression
from pto_inductor.targets.cpu.operands import Context
from pto_inductor.targets.cpu.vector.runs import Run, runs_of, width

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
    """Declares a `Counterpart` for some of the function's loads and stores."""
    return _inbound(context, body) | _outbound(context, body, following)


def _inbound(context: Context, body: Body) -> dict[Op, str]:
    """For the loads, in the busiest run that has any, of each tile that comes from a tensor.

    Only in a function that feeds the cube. Others are bound by memory already, and would lose by it.
    """
    planned: dict[Op, str] = {}
    stores = (op for op in nodes.walk(body) if isinstance(op, Op) and op.record.form == "vf.store")
    if not any(context.layouts.storages_of(tile_ref(op, "tile")) & context.layouts.lent for op in stores):
        return planned
    busiest: dict[tuple[Slot, ...], tuple[Run, str]] = {}
    for run in sorted(_runs(body), key=_work, reverse=True):
        for op in (op for op in run.ops if op.record.form == "vf.load" and width(op)):
            tile = tile_ref(op, "tile")
            if tile.type.layout is not Layout.ND or not context.layouts.loaded.issuperset(tile.slots):
                continue
            if tile.slots not in busiest:
                habit, row_bytes = context.habit(tile), tile.type.bytes // tile.type.shape[0]
                fields = f"(const char*){habit}.last, {habit}.next_step(), {habit}.pitch"
                busiest[tile.slots] = (
                    run,
                    context.code.let("inbound", f"Counterpart<{row_bytes}>{{{fields}}}"),
                )
            if busiest[tile.slots][0] is run:
                planned[op] = busiest[tile.slots][1]
    return planned


def _outbound(context: Context, body: Body, following: Iterable[Statement]) -> dict[Op, str]:
    """For the busiest `vf` store into each tile that is stored next.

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
                "outbound", f"Counterpart<{type_.bytes // type_.shape[0]}>{{{fields}}}"
            )
    return planned
