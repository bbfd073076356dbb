"""One call of a vector function: interpreted, or played from a tape once calls like it have been seen."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pto_inductor.ir.nodes import Apply, For, VectorFunction, walk
from pto_inductor.ir.ops.vf.addressing import resolve_addresses
from pto_inductor.targets.sim.memory import Memory
from pto_inductor.targets.sim.vector import hazards
from pto_inductor.targets.sim.vector.control import compile_body
from pto_inductor.targets.sim.vector.frame import CoreState, Frame, Unbatchable, identity
from pto_inductor.targets.sim.vector.hazards import Usage
from pto_inductor.targets.sim.vector.inputs import bind_inputs, inputs_of, steering_names
from pto_inductor.targets.sim.vector.tape import Recording, Tape, Untraceable

REMEMBERED_CALLS = 256
CALLS_BEFORE_TAPE = 2  # a recording costs about as much as two interpreted calls


@dataclass
class _Repeat:
    """Calls that have the same steering inputs, and so the same addresses and the same flow of control."""

    usage: Usage
    appended: int  # `CoreState.appended` after the call
    tapes: dict[bool, Tape | None]  # by whether it follows poison. None if there can be no tape


class CompiledFunction:
    """A vector function, ready to be called many times.

    A loop runs as a batch until that proves wrong: its control flow differs between iterations, or one
    iteration touches bytes that another wrote. The call is then undone, and that loop stays in order.
    """

    def __init__(self, function: VectorFunction, batch: bool = True) -> None:
        function = resolve_addresses(function)
        self.inputs = inputs_of(function)
        self._body = compile_body(function.body, itertools.count())
        self._loops = {identity(node) for node in walk(function.body) if isinstance(node, For)}
        self.in_order = set() if batch else set(self._loops)
        self._usages: dict[Hashable, Usage] = {}
        self._tapes = _Tapes(self.inputs, steering_names(function))

    def run(self, ub: Memory, state: CoreState, *inputs: Any) -> Usage:
        """Only if `ub` has poison, as under the checker, must each access stay inside its tile."""
        tapes = self._tapes
        key = (
            ub.poison is None,
            len(ub.data),
            state.vec_mask,
            state.appended,
            *[inputs[i] for i in tapes.fixed],
        )
        repeat = tapes.repeats.get(key)
        if repeat and self._play(tapes, repeat, ub, state, inputs):
            return repeat.usage
        ub.clean.clear()
        usage = self._interpret(ub.data, ub.poison, state, inputs)
        if not repeat:
            tapes.count(key, _Repeat(usage, state.appended, {}))
        return usage

    def _interpret(
        self, ub: np.ndarray, poison: np.ndarray | None, state: CoreState, inputs: Sequence[Any]
    ) -> Usage:
        memories = [memory for memory in (ub, poison) if memory is not None]
        saved, appended = [memory.copy() for memory in memories if self._loops], state.appended
        while True:
            try:
                return self._attempt(
                    Frame(ub, poison, state, self.in_order, bind_inputs(self.inputs, inputs))
                )
            except Unbatchable as refusal:
                self.in_order.add(identity(refusal.loop))
                for memory, before in zip(memories, saved, strict=True):
                    memory[:] = before
                state.appended = appended

    def _attempt(self, frame: Frame) -> Usage:
        with np.errstate(all="ignore"):
            self._body(frame)
        signature = hazards.signature(frame.accesses)
        usage = self._usages.get(signature)
        if usage is None:
            if len(self._usages) >= REMEMBERED_CALLS:
                self._usages.clear()
            usage = self._usages[signature] = hazards.analyse(frame.accesses, len(frame.ub))
        return replace(usage, faults=(*frame.faults, *usage.faults)) if frame.faults else usage

    def _play(
        self, tapes: _Tapes, repeat: _Repeat, ub: Memory, state: CoreState, inputs: Sequence[Any]
    ) -> bool:
        """Says whether there was a tape to play. Floating-point errors are the caller's to silence."""
        for follows_poison in (False, True) if ub.is_clean(repeat.usage.loaded) else (True,):
            if follows_poison not in repeat.tapes:
                repeat.tapes[follows_poison] = self._record(tapes, ub, follows_poison, state, inputs)
            if tape := repeat.tapes[follows_poison]:
                tape.play([ub.data, ub.poison, *[kind(inputs[i]) for i, kind in tapes.free]])
                if follows_poison:
                    ub.clean.clear()
                else:
                    ub.cleanse(repeat.usage.stored)
                state.appended = repeat.appended
                return True
        if len(tapes.free) > len(tapes.floats):  # an integer may have reached an address through a register
            self._tapes = _Tapes(self.inputs, None)
        return False

    def _record(
        self, tapes: _Tapes, ub: Memory, follows_poison: bool, state: CoreState, inputs: Sequence[Any]
    ) -> Tape | None:
        """Runs the function on a copy of UB."""
        copy = Memory(ub.name, ub.data.copy(), None if ub.poison is None else ub.poison.copy())
        scalars = [kind(inputs[i]) for i, kind in tapes.free]
        recording = Recording([copy.data, np.zeros(0) if copy.poison is None else copy.poison, *scalars])
        traced: list[Any] = recording.inputs
        values = bind_inputs(self.inputs, inputs) | dict(zip(tapes.names, traced[2:], strict=True))
        poison = traced[1] if follows_poison and copy.poison is not None else copy.poison
        try:
            usage = self._attempt(Frame(traced[0], poison, replace(state), self.in_order, values))
        except (Untraceable, Unbatchable):
            return None
        # With no poison to load, a function can still store a register that nothing wrote.
        return recording.finish() if follows_poison or copy.is_clean(usage.stored) else None


class _Tapes:
    """A tape holds the `fixed` inputs as constants, and takes the `free` ones each time that it is played."""

    def __init__(self, inputs: Sequence[Any], steering: set[str] | None) -> None:
        """Without `steering`, every integer is fixed."""
        variables = {i: each for i, each in enumerate(inputs) if not isinstance(each, Apply)}
        self.floats = [i for i, each in variables.items() if each.dtype.is_float]
        free = [
            i
            for i, each in variables.items()
            if each.dtype.is_float or (steering is not None and each.name not in steering)
        ]
        self.free = [(i, variables[i].dtype.numpy.type) for i in free]
        self.names = [variables[i].name for i in free]
        self.fixed = [i for i in range(len(inputs)) if i not in free]
        self.repeats: dict[Hashable, _Repeat] = {}
        self._counts: Counter[Hashable] = Counter()

    def count(self, key: Hashable, repeat: _Repeat) -> None:
        if len(self._counts) >= 16 * REMEMBERED_CALLS:
            self._counts.clear()
        self._counts[key] += 1
        if self._counts[key] >= CALLS_BEFORE_TAPE:
            if len(self.repeats) >= REMEMBERED_CALLS:
                self.repeats.clear()
                self._counts.clear()
            self.repeats[key] = repeat
