"""A launch of SIMT threads as one instruction of pipe V. All of its threads take each statement together."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from pto_inductor.ir.nodes import Array, Op, TensorRef, TileRef, VectorFunction, walk
from pto_inductor.ir.scalars import ZERO
from pto_inductor.targets.sim.cores import Core, Run
from pto_inductor.targets.sim.pipes import Lane, Site
from pto_inductor.targets.sim.simt.control import compile_body
from pto_inductor.targets.sim.simt.elements import handle
from pto_inductor.targets.sim.simt.threads import Rows, Threads
from pto_inductor.targets.sim.simt.watch import Watch
from pto_inductor.targets.sim.vector import bind_inputs, inputs_of


def _handles(function: VectorFunction) -> Iterator[TileRef | TensorRef]:
    """The whole tiles and tensors behind those that the threads use."""
    for op in walk(function.body):
        for operand in op.operands.values() if isinstance(op, Op) else ():
            if isinstance(operand, TensorRef):
                yield handle(operand)
            elif isinstance(operand, TileRef):
                yield from (
                    TileRef((each,), ZERO) for slot in operand.slots for each in (slot, slot.base or slot)
                )


def thread_launch(function: VectorFunction) -> tuple[Run, tuple[Any, ...]]:
    """Returns `run(core, values)`, and the operands whose values it takes."""
    assert function.threads
    shape, body = function.threads, compile_body(function.body)
    scalars = tuple(each for each in inputs_of(function) if not getattr(each, "op", "").startswith("thread"))
    handles = tuple(dict.fromkeys(_handles(function)))

    def run(core: Core, values: tuple[Any, ...]) -> None:
        containers = dict(zip(handles, values[len(scalars) :], strict=True))
        # The scalar unit goes on, and may set other valid shapes before pipe V gets here.
        valid = {each: tile.valid for each, tile in containers.items() if isinstance(each, TileRef)}

        def action(lane: Lane, site: Site) -> None:
            threads = Threads(shape, containers, valid)
            threads.values |= bind_inputs(scalars, values[: len(scalars)])
            for array in scalars:
                if isinstance(array, Array):
                    threads.values[array.name] = Rows(np.tile(threads.values[array.name], (threads.width, 1)))
            watch = threads.watch = Watch(core.checker, lane, threads.width) if core.checker else None
            body(threads, threads.everyone)
            if watch:
                watch.finish()

        core.issue(action)

    return run, (*scalars, *handles)
