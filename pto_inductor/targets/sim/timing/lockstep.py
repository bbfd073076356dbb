"""Surveys all blocks at once, as the lanes of NumPy arrays.

The turns of a loop become lanes too, unless one turn hands a value to the next. So a launch's million copies
cost a few hundred array operations.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from pto_inductor.ir.nodes import (
    Apply,
    Array,
    Assign,
    Body,
    For,
    If,
    Kernel,
    Op,
    Pointer,
    Statement,
    Var,
    walk,
)
from pto_inductor.ir.ops.common import scalar_list
from pto_inductor.ir.rewrite import assigned_by, variables_read
from pto_inductor.ir.types import Side
from pto_inductor.targets.sim.expressions import INDEX_FUNCTIONS
from pto_inductor.targets.sim.timing.addressing import COPIED, Addressing
from pto_inductor.targets.sim.timing.survey import Channel, Copies, Place, Survey
from pto_inductor.targets.sim.translate import STEP_LIMIT
from pto_inductor.targets.sim.vector.dependences import effects, effects_of_all
from pto_inductor.targets.sim.vector.scalars import evaluator

_MOST_LANES = 2**21
Live = frozenset[str]


class Irregular(Exception):
    """The kernel, or this launch of it, has to be surveyed one core at a time."""


class _Lanes(dict[Any, Any]):
    """Variables, each one number for all lanes or an array. A lane continues its origin in `outer`."""

    def __init__(self, origins: np.ndarray, outer: _Lanes | None = None) -> None:
        self.origins, self.outer, self.size = origins, outer, len(origins)
        self.copied, self.ops = np.zeros((2, self.size), np.int64)
        self.tables: list[np.ndarray] = []  # their rows are the columns of `Copies`

    def get(self, name: Any, default: Any = None) -> Any:
        if name not in self:
            assert self.outer is not None
            value = self.outer.get(name)
            self[name] = value[self.origins] if value.ndim else value
        return self[name]

    def __missing__(self, key: Any) -> Any:
        """A call such as `get_block_idx()`, or an array, which all lanes share."""
        assert self.outer is not None
        return self.get(key.op) if isinstance(key, Apply) else self.outer[key]

    def table(self) -> np.ndarray:
        return np.concatenate([np.zeros((len(Copies._fields), 0), np.int64), *self.tables], axis=1)

    def absorb(self, inner: _Lanes) -> None:
        """Adds what the inner lanes did. Those of one origin are adjacent, and in order."""
        before = np.cumsum(inner.copied) - inner.copied
        totals = np.bincount(inner.origins, inner.copied, self.size).astype(np.int64)
        if inner.tables:
            table = inner.table()
            table[1] += (before + (self.copied - (np.cumsum(totals) - totals))[inner.origins])[table[0]]
            table[0] = inner.origins[table[0]]
            self.tables.append(table)
        self.copied += totals
        self.ops += np.bincount(inner.origins, inner.ops, self.size).astype(np.int64)

    def where(self, chosen: Any, step: Step, results: Live) -> None:
        """Runs `step` in some of the lanes. `results` are the variables that it may leave for later."""
        if chosen.all():
            step(self)
        elif chosen.any():
            inner = _Lanes(np.flatnonzero(chosen), self)
            step(inner)
            self.absorb(inner)
            for name in results.intersection(inner):
                self[name] = np.full(self.size, self.get(name))
                self[name][inner.origins] = inner[name]


class _Launch(_Lanes):
    """The outermost lanes, one for each core."""

    def __missing__(self, key: Any) -> Any:
        return self[key.op]


Step = Callable[[_Lanes], None]


def _copy(op: Op) -> Step:
    fields = [evaluator(each) for each in scalar_list(op, "region")]

    def run(lanes: _Lanes) -> None:
        table = np.empty((len(Copies._fields), lanes.size), np.int64)
        for row, value in enumerate((np.arange(lanes.size), lanes.copied, *(each(lanes) for each in fields))):
            table[row] = value
        lanes.tables.append(table)
        lanes.copied += 1

    return run


def _branch(node: If, live: Live) -> Step:
    condition, results = evaluator(node.condition), effects(node).writes & live
    then, otherwise = _body(node.then, live), _body(node.otherwise, live)

    def run(lanes: _Lanes) -> None:
        holds = condition(lanes).astype(bool)
        lanes.where(holds, then, results)
        if node.otherwise:
            lanes.where(~holds, otherwise, results)

    return run


def _loop(node: For, live: Live) -> Step:
    inside, counter, dtype = effects_of_all(node.body), node.var.name, node.var.dtype.numpy
    live_inside = live | (inside.reads - {counter})
    body, carried = _body(node.body, live_inside), (inside.writes | {counter}) & live_inside
    bounds = [evaluator(each) for each in (node.start, node.stop, node.step)]
    first, stride = f"{counter} starts at", f"{counter} steps by"

    def take_turns(lanes: _Lanes, turns: range) -> None:
        for turn in turns:
            lanes[counter] = (lanes.get(first) + turn * lanes.get(stride)).astype(dtype)
            body(lanes)

    def run(lanes: _Lanes) -> None:
        start, stop, step = (bound(lanes).astype(dtype) for bound in bounds)
        lengths = np.where(start < stop, stop - start, 0).astype(np.int64)
        lanes[first], lanes[stride] = start.astype(np.int64), step.astype(np.int64)
        trips = np.broadcast_to(-(-lengths // np.maximum(lanes[stride], 1)), lanes.size)
        if np.any((lengths < 0) | ((lengths > 0) & (step <= 0))) or trips.max() > STEP_LIMIT:
            raise Irregular
        if carried or trips.sum() > _MOST_LANES:
            done = 0
            for count in np.unique(trips[trips > 0]).tolist():
                turns, done = range(done, count), count
                lanes.where(trips >= count, partial(take_turns, turns=turns), carried)
        elif trips.any():
            inner = _Lanes(np.repeat(np.arange(lanes.size), trips), lanes)
            turn = np.arange(inner.size) - (np.cumsum(trips) - trips)[inner.origins]
            inner[counter] = (inner.get(first) + turn * inner.get(stride)).astype(dtype)
            body(inner)
            lanes.absorb(inner)

    return run


def _step(node: Statement, live: Live) -> Step:
    if isinstance(node, Assign) and isinstance(node.target, Var):
        name, value = node.target.name, evaluator(node.value)
        return lambda lanes: lanes.update({name: value(lanes)})
    if isinstance(node, If):
        return _branch(node, live)
    if isinstance(node, For):
        return _loop(node, live)
    if isinstance(node, Op):
        return _copy(node)
    raise Irregular  # a `while`, a jump, or an array that changes


def _body(body: Body, live: Live) -> Step:
    """`live` holds the variables that are read after it."""
    steps: list[Step] = []
    for node in reversed(body):
        if not isinstance(node, Op) or node.record is COPIED:
            steps.insert(0, _step(node, live))
            effect = effects(node)
            live = (live - effect.always_writes) | effect.reads
    ops = sum(isinstance(node, Op) for node in body)

    def run(lanes: _Lanes) -> None:
        if ops:
            lanes.ops += ops
        for step in steps:
            step(lanes)

    return run


class Lockstep:
    """Raises `Irregular` for control flow that lanes cannot follow."""

    def __init__(self, kernel: Kernel, side: Side) -> None:
        addressing = Addressing(kernel, side)
        self.channels = list(addressing.channels)
        self._run = _body(addressing.body, frozenset())
        self._zeros = {
            each.name: np.zeros(each.length if isinstance(each, Array) else (), each.dtype.numpy)[()]
            for node in walk(addressing.body)
            for each in (*variables_read(node), *assigned_by(node))
        }

    def run(self, indices: Sequence[Sequence[int]], scalars: Mapping[Var | Array, Any]) -> _Lanes:
        """`indices` has the values of `INDEX_FUNCTIONS` for each core."""
        lanes = _Launch(np.arange(len(indices)))
        lanes.update(self._zeros)
        lanes.update({each.name: np.array(value, each.dtype.numpy)[()] for each, value in scalars.items()})
        lanes.update(zip(INDEX_FUNCTIONS, np.array(indices, np.int64).T, strict=True))
        with np.errstate(all="ignore"):
            self._run(lanes)
        return lanes


def survey_in_lockstep(
    sides: Mapping[Side, Lockstep],
    places: Mapping[Place, tuple[Side, Sequence[int]]],
    arguments: Mapping[Pointer | Var | Array, Any],
) -> Survey:
    """`places` has the side and the indices of each core."""
    scalars = {param: value for param, value in arguments.items() if not isinstance(param, Pointer)}
    tensors = {param.name: value for param, value in arguments.items() if isinstance(param, Pointer)}
    channels: dict[Channel, int] = {}
    ops, tables = np.zeros(len(places), np.int64), []
    for side, program in sides.items():
        cores = {number: indices for number, (own, indices) in enumerate(places.values()) if own is side}
        lanes, numbers = program.run(list(cores.values()), scalars), np.array(list(cores))
        used = [Channel(tensors[pointer.name], loads) for pointer, loads in program.channels]
        renumbered = np.array([channels.setdefault(each, len(channels)) for each in used], np.int64)
        table = lanes.table()
        table[0], table[2] = numbers[table[0]], renumbered[table[2]]
        tables.append(table)
        ops[numbers] = lanes.ops
    return Survey(list(places), ops, list(channels), Copies(*np.concatenate(tables, axis=1)))
