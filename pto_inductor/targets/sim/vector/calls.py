"""One call of a vector function: interpreted, or played from a tape once calls like it have been seen."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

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
POISON_PATTERNS = 3  # that get a tape of their own. A tail meets the same poison on every call


class _Take(NamedTuple):
    """A tape for calls that meet exactly this poison, or with no `met`, one that computes poison too."""

    met: bytes | None  # empty if there is none
    tape: Tape | None  # None if there can be no such tape
    left: list[np.ndarray] | None = None  # the poison in each part that is stored, if there is any


@dataclass
class _Repeat:
    """Calls that have the same steering inputs, and so the same addresses and the same flow of control."""

    usage: Usage
    appended: int  # `CoreState.appended` after the call
    takes: list[_Take] = field(default_factory=list)
    general: _Take | None = None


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
            tapes.count(key, _Repeat(usage, state.appended))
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
        usage, poison = repeat.usage, ub.poison
        met = b""
        if poison is not None and not ub.is_clean(usage.loaded):
            met = b"".join([each.of(poison).tobytes() for each in usage.loaded])
        take = next((take for take in repeat.takes if take.met == met), None)
        if take is None and len(repeat.takes) < POISON_PATTERNS:
            repeat.takes.append(take := self._record(tapes, ub, met, state, inputs))
        if poison is not None and not (take and take.tape):
            take = repeat.general = repeat.general or self._record(tapes, ub, None, state, inputs)
        if not (take and take.tape):
            if len(tapes.free) > len(tapes.floats):  # an integer may reach an address through a register
                self._tapes = _Tapes(self.inputs, None)
            return False
        take.tape.play([ub.data, poison, *[kind(inputs[i]) for i, kind in tapes.free]])
        if take.met is None or take.left:
            ub.clean.clear()
            for each, codes in zip(usage.stored, take.left or (), strict=False):
                each.of(poison)[...] = codes  # type: ignore[arg-type]
        else:
            ub.cleanse(usage.stored)
        state.appended = repeat.appended
        return True

    def _record(
        self, tapes: _Tapes, ub: Memory, met: bytes | None, state: CoreState, inputs: Sequence[Any]
    ) -> _Take:
        """Runs the function on a copy of UB."""
        poison = None if ub.poison is None else ub.poison.copy()
        scalars = [kind(inputs[i]) for i, kind in tapes.free]
        recording = Recording([ub.data.copy(), np.zeros(0) if poison is None else poison, *scalars])
        traced: list[Any] = recording.inputs
        values = bind_inputs(self.inputs, inputs) | dict(zip(tapes.names, traced[2:], strict=True))
        frame = Frame(traced[0], traced[1] if met is None else poison, replace(state), self.in_order, values)
        try:
            usage = self._attempt(frame)
        except (Untraceable, Unbatchable):
            return _Take(met, None)
        left = [] if met is None or poison is None else [each.of(poison).copy() for each in usage.stored]
        return _Take(met, recording.finish(), left if any(map(np.any, left)) else None)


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
