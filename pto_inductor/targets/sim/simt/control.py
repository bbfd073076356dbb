"""Statements as steps of all threads at once. Threads that part at a branch meet again after it."""

from __future__ import annotations

import itertools

import numpy as np

from pto_inductor.errors import BoundsError, DeadlockError, KernelError, LimitError
from pto_inductor.ir import scalars
from pto_inductor.ir.nodes import Apply, Assign, Body, Element, For, If, Jump, Op, Statement, Var, While
from pto_inductor.ir.types import DType
from pto_inductor.targets.sim.simt import elements, functions
from pto_inductor.targets.sim.simt.threads import Mask, Step, Threads
from pto_inductor.targets.sim.vector.scalars import evaluator

TURN_LIMIT = 2**22  # of one loop
_STALL_INTERVAL = 64  # turns between two looks at whether a loop gets anywhere


def compile_body(body: Body) -> Step:
    steps = [(_step(statement), statement.span) for statement in body]

    def run(threads: Threads, active: Mask) -> Mask:
        for step, span in steps:
            if not active.any():
                break
            try:
                active = step(threads, active)
            except KernelError as error:
                error.span = error.span or span
                raise
        return active

    return run


def _step(node: Statement) -> Step:
    if isinstance(node, Assign):
        return _assign_item(node.target, node) if isinstance(node.target, Element) else _assign(node)
    if isinstance(node, If):
        return _branch(node)
    if isinstance(node, For):
        start = _assign(Assign(node.var, node.start, node.span))
        advance = Assign(node.var, Apply("+", (node.var, node.step), node.var.dtype), node.span)
        loop = _loop(While(scalars.binary("<", node.var, node.stop), node.body, node.span), (advance,))
        return lambda threads, active: loop(threads, start(threads, active))
    if isinstance(node, While):
        return _loop(node, ())
    if isinstance(node, Jump):
        return _jump(node)
    assert isinstance(node, Op)
    return EXECUTORS[node.record.form](node)


def _assign(node: Assign) -> Step:
    target, value = node.target, evaluator(node.value)
    assert isinstance(target, Var)

    def run(threads: Threads, active: Mask) -> Mask:
        threads.assign(target, value(threads.values), active)
        return active

    return run


def _assign_item(target: Element, node: Assign) -> Step:
    array, value, index = (
        target.array,
        evaluator(node.value),
        evaluator(scalars.cast(target.index, DType.INT64)),
    )

    def run(threads: Threads, active: Mask) -> Mask:
        items, places = threads.rows(array).items, threads.each(index(threads.values))[active]
        outside = places[(places < 0) | (places >= array.length)]
        if outside.size:
            raise BoundsError(f"index {outside[0]} is outside the array `{array.name}`, of {array.length}")
        items[active, places] = threads.each(value(threads.values))[active]
        threads.changes += 1
        return active

    return run


def _branch(node: If) -> Step:
    condition, then, otherwise = (
        evaluator(node.condition),
        compile_body(node.then),
        compile_body(node.otherwise),
    )

    def run(threads: Threads, active: Mask) -> Mask:
        taken = active & condition(threads.values)
        return then(threads, taken) | otherwise(threads, active & ~taken)

    return run


def _jump(node: Jump) -> Step:
    def run(threads: Threads, active: Mask) -> Mask:
        threads.jumped[node.kind] = threads.jumped.get(node.kind, threads.nobody) | active
        return threads.nobody

    return run


def _loop(node: While, after_turn: Body) -> Step:
    condition, body, advance = evaluator(node.condition), compile_body(node.body), compile_body(after_turn)

    def run(threads: Threads, active: Mask) -> Mask:
        outer, finished = threads.jumped, threads.nobody
        for turn in itertools.count(1):
            inside = active & condition(threads.values)
            finished = finished | (active & ~inside)
            if not inside.any():
                break
            if turn > TURN_LIMIT:
                raise LimitError(f"a thread would run more than {TURN_LIMIT:,} turns of this loop")
            before = None if turn % _STALL_INTERVAL else _state(threads, inside)
            jumped = threads.jumped = {}
            active = advance(threads, body(threads, inside) | jumped.get("continue", threads.nobody))
            finished = finished | jumped.get("break", threads.nobody)
            if before and before == _state(threads, active):
                raise DeadlockError(
                    "this loop changes nothing, and never ends: here no other thread runs while one spins",
                    hint="wait with pl.simt.syncthreads(), or let the last thread to arrive do the work",
                )
        threads.jumped = outer
        return finished

    return run


def _state(threads: Threads, active: Mask) -> tuple[object, ...]:
    variables = (
        each.tobytes() for each in threads.values.values() if isinstance(each, np.ndarray | np.generic)
    )
    return threads.changes, active.tobytes(), *variables


def _barrier(op: Op) -> Step:
    def run(threads: Threads, active: Mask) -> Mask:
        missing = np.flatnonzero(threads.everyone & ~active)
        if missing.size:
            raise DeadlockError(
                f"{missing.size} of {threads.count} threads do not reach this barrier, the first being "
                f"thread {missing[0]}",
                hint="move it out of every branch and loop that the threads take differently",
            )
        if threads.watch:
            threads.watch.barrier()
        return active

    return run


def _fence(op: Op) -> Step:
    def run(threads: Threads, active: Mask) -> Mask:
        if threads.watch:
            threads.watch.fence(active, for_all_cores=op.record.name == "simt.threadfence")
        return active

    return run


EXECUTORS = {**elements.EXECUTORS, **functions.EXECUTORS, "simt.barrier": _barrier, "simt.fence": _fence}
