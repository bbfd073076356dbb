"""Turns the statements of a vector function into steps, and runs loops as batches."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from pto_inductor.chip import REGISTER_BYTES
from pto_inductor.errors import KernelError
from pto_inductor.ir.nodes import Assign, Body, Element, For, If, Jump, Op, Statement, While, walk
from pto_inductor.ir.ops.vf.enums import MergeMode
from pto_inductor.targets.sim.vector import compute, dependences, shuffles, transfers
from pto_inductor.targets.sim.vector.frame import Frame, Step, Turn, Value, choose, identity, key, merge
from pto_inductor.targets.sim.vector.scalars import evaluator
from pto_inductor.targets.sim.vector.tape import apply

REGISTER_FORMS = compute.FORMS | shuffles.FORMS
COUNTER_LIMIT = 1 << 16
SHORTEST_BATCH = 2


class _Jumped(Exception):
    def __init__(self, kind: str) -> None:
        self.kind = kind


def compile_body(body: Body, positions: Iterator[int]) -> Step:
    steps = [_compile(statement, positions) for statement in body]

    def run(frame: Frame) -> None:
        for step in steps:
            step(frame)

    return run


def _compile(node: Statement, positions: Iterator[int]) -> Step:
    position = next(positions)
    if isinstance(node, Op):
        form = node.record.form
        if form in REGISTER_FORMS:
            return REGISTER_FORMS[form](node)
        if form in transfers.FORMS:
            return transfers.FORMS[form](node, position)
        raise KernelError(
            f"pl.{node.record.name} cannot run inside a vector function", node.span, "call it outside"
        )
    if isinstance(node, Assign):
        return _assign(node)
    if isinstance(node, If):
        condition = evaluator(node.condition)
        then, otherwise = compile_body(node.then, positions), compile_body(node.otherwise, positions)
        return lambda frame: (then if frame.uniform(condition(frame.values)) else otherwise)(frame)
    if isinstance(node, For):
        return _Loop(node, position, positions)
    if isinstance(node, While):
        return _while(node, position, compile_body(node.body, positions))
    assert isinstance(node, Jump)

    def jump(frame: Frame) -> None:
        raise _Jumped(node.kind)

    return jump


def _assign(node: Assign) -> Step:
    target, value = node.target, evaluator(node.value)
    index = evaluator(target.index) if isinstance(target, Element) else None

    def step(frame: Frame) -> None:
        if isinstance(target, Element) and index:
            frame.require_order()
            frame.values[target.array.name].put(int(index(frame.values)), value(frame.values), mode="clip")
        elif not isinstance(target, Element):
            frame.values[target.name] = value(frame.values)

    return step


def _turn(frame: Frame, body: Step, turn: Turn) -> bool:
    """Runs one iteration, and says whether the loop goes on."""
    outer = frame.turns
    frame.turns = (*outer, turn)
    try:
        body(frame)
    except _Jumped as jumped:
        return jumped.kind == "continue"
    finally:
        frame.turns = outer
    return True


def _while(node: While, position: int, body: Step) -> Step:
    condition = evaluator(node.condition)

    def run(frame: Frame) -> None:
        for number in range(COUNTER_LIMIT):
            if not frame.uniform(condition(frame.values)) or not _turn(
                frame, body, Turn(position, number, None)
            ):
                return
        raise KernelError(f"a loop in a vector function has not ended after {COUNTER_LIMIT} turns", node.span)

    return run


def _at(value: Any, iteration: int, depth: int) -> Any:
    """One iteration of a value from a loop that has `depth` batched loops around it."""

    def part(array: Any, axes: int) -> Any:
        if array is None or array.ndim <= axes:
            return array
        return array[iteration if len(array) > 1 else 0]

    if not isinstance(value, Value):
        return part(value, depth)
    data, poison = part(value.data, depth + 1), part(value.poison, depth + 1)
    return value if data is value.data and poison is value.poison else Value(data, poison)


class _Loop:
    def __init__(self, node: For, position: int, positions: Iterator[int]) -> None:
        self.node, self.position = node, position
        self.bounds = [evaluator(bound) for bound in (node.start, node.stop, node.step)]
        self.steps = [_compile(statement, positions) for statement in node.body]
        self.jumps = any(isinstance(statement, Jump) for statement in walk(node.body))
        self.plan = plan = dependences.plan(node)
        self.writes = frozenset({node.var.name}).union(*(effect.writes for effect in plan.effects))
        self.serial_reads = plan.carried.union(
            *(
                effect.reads | effect.writes
                for effect, serial in zip(plan.effects, plan.serial, strict=True)
                if serial
            )
        )
        moves = dependences.slice_for(node.body, {counter.name for counter in plan.counters})
        self.move_counters = compile_body(moves, itertools.count())

    def __call__(self, frame: Frame) -> None:
        start, stop, step = (frame.uniform(bound(frame.values)) for bound in self.bounds)
        if start < stop and (step <= 0 or start + len(range(start, stop, step)) * step >= COUNTER_LIMIT):
            raise KernelError(
                f"this loop never ends: its counter has 16 bits, and steps by {step} toward {stop}",
                self.node.span,
                "count iterations, and multiply inside the loop",
            )
        if start >= stop:
            return
        counts = np.arange(start, stop, step).astype(self.node.var.dtype.numpy)
        if len(counts) >= SHORTEST_BATCH and not self.jumps and identity(self.node) not in frame.in_order:
            self._batch(frame, counts)
            return
        for number, count in enumerate(counts):
            frame.values[self.node.var.name] = count
            if not _turn(frame, self._body, Turn(self.position, number, None)):
                break

    def _body(self, frame: Frame) -> None:
        for step in self.steps:
            step(frame)

    def _batch(self, frame: Frame, counts: np.ndarray) -> None:
        plan, values = self.plan, frame.values
        turns, batched, reordered = frame.turns, frame.batched, frame.reordered
        depth, count = len(batched), len(counts)
        frame.turns = (*turns, Turn(self.position, 0, count))
        frame.batched, frame.reordered = (*batched, self.node), (*reordered, self.node)
        values[self.node.var.name] = counts.reshape(count, *[1] * depth)
        if plan.counters:
            self._spread_counters(frame, count, depth)
        entry = {name: values.get(name) for name in plan.carried}
        first = {name: values[name] for name in (self.node.var.name, *(each.name for each in plan.counters))}
        made: list[dict[str, Any]] = []  # what each batched statement wrote, or what a serial one would read
        for step, effect, serial in zip(self.steps, plan.effects, plan.serial, strict=True):
            if not serial:
                step(frame)
            if plan.carried:
                made.append(
                    {
                        name: values[name]
                        for name in (effect.reads if serial else effect.writes)
                        if name in values
                    }
                )
        frame.turns, frame.batched = turns, batched
        if plan.carried and not (plan.folds and self._fold(frame, made, count, depth)):
            values.update(entry)
            self._follow(frame, first, made, count, depth)
        else:
            values.update({name: _at(values[name], -1, depth) for name in self.writes if name in values})
        frame.reordered = reordered

    def _spread_counters(self, frame: Frame, count: int, depth: int) -> None:
        """Gives each counter its value at the start of every iteration, from how far each one moves it."""
        values = frame.values
        frame.values = values | {each.name: each.dtype.numpy.type(0) for each in self.plan.counters}
        self.move_counters(frame)
        moved, frame.values = frame.values, values
        for counter in self.plan.counters:
            dtype = counter.dtype.numpy
            steps = moved[counter.name] + np.zeros((count, *[1] * depth), dtype)
            values[counter.name] = (
                values.get(counter.name, dtype.type(0)) + steps.cumsum(0, dtype=dtype) - steps
            )

    def _follow(
        self, frame: Frame, first: dict[str, Any], made: list[dict[str, Any]], count: int, depth: int
    ) -> None:
        """Runs the serial statements an iteration at a time, among the results of the batched ones."""
        values, turns = frame.values, frame.turns
        for number in range(count):
            frame.turns = (*turns, Turn(self.position, number, None))
            needed = self.writes if number == count - 1 else self.serial_reads
            values.update({name: _at(value, number, depth) for name, value in first.items()})
            for step, serial, results in zip(self.steps, self.plan.serial, made, strict=True):
                if serial:
                    step(frame)
                    continue
                for name in results.keys() & needed:
                    values[name] = _at(results[name], number, depth)
        frame.turns = turns

    def _fold(self, frame: Frame, made: list[dict[str, Any]], count: int, depth: int) -> bool:
        """Computes running sums, maxima and minima in one reduction each, in the loop's order."""
        terms: dict[str, list[tuple[Op, Value, Value]]] = {}
        for op, serial, seen in zip(self.node.body, self.plan.serial, made, strict=True):
            if serial and isinstance(op, Op):
                source, mask = (
                    seen.get(key(dependences.folded_source(op))),
                    seen.get(key(op.operands["mask"])),
                )
                if source is None or mask is None or mask.poison is not None:
                    return False
                terms.setdefault(key(op.results[0]), []).append((op, source, mask))
        totals = {name: _folded(frame.register(name), each, count, depth) for name, each in terms.items()}
        if None in totals.values():
            return False
        frame.values.update(totals)
        return True


def _reduce_in_order(
    meaning: Any, shape: tuple[int, ...], total: np.ndarray, *terms: np.ndarray
) -> np.ndarray:
    stacked = np.empty((1 + shape[0] * len(terms), *shape[1:]), total.dtype)
    stacked[0] = total
    for number, each in enumerate(terms):
        stacked[1 + number :: len(terms)] = each
    return meaning.reduce(stacked, 0, total.dtype)


def _folded(total: Value, terms: list[tuple[Op, Value, Value]], count: int, depth: int) -> Value | None:
    op, _, mask = terms[0]
    meaning: Any = op.record.meaning
    dtype = op.results[0].dtype.numpy
    size, zeroing = dtype.itemsize, op.options["mode"] is MergeMode.ZEROING
    if zeroing:
        partial = any(each.active(size) is not None for _, _, each in terms)
        if partial and any(each is not mask or each.data.ndim > depth + 1 for _, _, each in terms):
            return None  # a lane that is cleared midway forgets what came before
        sources = [source for _, source, _ in terms]
    else:
        neutral = Value(np.full(REGISTER_BYTES // size, -0.0).astype(dtype)) if meaning is np.add else total
        sources = [choose(each, size, source, neutral) for _, source, each in terms]
    lanes = [source.data.view(dtype) for source in sources]
    shape = np.broadcast_shapes(
        (count, *[1] * (depth + 1)), total.data.view(dtype).shape, *(each.shape for each in lanes)
    )
    poisons = [source.poison for source in sources if source.poison is not None]
    poison = merge(total.poison, *(each.max(0) if each.ndim > depth + 1 else each for each in poisons))
    result = Value(apply(_reduce_in_order, meaning, shape, total.data.view(dtype), *lanes), poison)
    return choose(mask, size, result) if zeroing else result
