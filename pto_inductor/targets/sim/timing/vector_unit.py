"""How long a vector function takes: its instructions are dispatched in order, and issue out of order."""

from __future__ import annotations

import math
from collections import deque
from typing import Any

import numpy as np

from pto_inductor import chip
from pto_inductor.ir.nodes import (
    Assign,
    Body,
    For,
    If,
    Jump,
    Op,
    Register,
    Var,
    VectorFunction,
    While,
    walk,
)
from pto_inductor.ir.ops.vf.addressing import resolve_addresses
from pto_inductor.ir.ops.vf.common import is_vector
from pto_inductor.ir.rewrite import prune, rewrite
from pto_inductor.targets.sim.timing.costs import bank_slowdown
from pto_inductor.targets.sim.vector import bind_inputs, inputs_of
from pto_inductor.targets.sim.vector.control import COUNTER_LIMIT
from pto_inductor.targets.sim.vector.dependences import effects, reads_result
from pto_inductor.targets.sim.vector.frame import key
from pto_inductor.targets.sim.vector.scalars import evaluator


class _Port:
    """The free slots of all ports of one kind. Each cycle has one slot for each port."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.skip: dict[int, int] = {}  # from a taken slot to a later one that may be free

    def take(self, cycle: float, slots: int) -> float:
        first = slot = self._free(math.ceil(cycle * self.count))
        for _ in range(slots):
            slot = self._free(slot)
            self.skip[slot] = slot + 1
        return first // self.count

    def _free(self, slot: int) -> int:
        passed = []
        while slot in self.skip:
            passed.append(slot)
            slot = self.skip[slot]
        self.skip.update(dict.fromkeys(passed, slot))
        return slot


class _Unit:
    def __init__(self) -> None:
        self.ports = {name: _Port(count) for name, count in chip.VF_PORTS.items()}
        self.ready: dict[str, float] = {}
        self.in_flight: deque[float] = deque()
        self.dispatched = self.finished = 0.0

    def issue(
        self, latency: int, ports: dict[str, int], reads: tuple[str, ...], writes: tuple[str, ...]
    ) -> None:
        self.dispatched += 1 / chip.VF_DISPATCH_WIDTH
        if len(self.in_flight) >= chip.VF_WINDOW:
            self.dispatched = max(self.dispatched, self.in_flight.popleft())
        start = max([self.dispatched // 1, *(self.ready.get(name, 0) for name in reads)])
        for name, slots in ports.items():
            start = self.ports[name].take(start, slots)
        self.finished = max(self.finished, start + latency)
        if writes:
            self.in_flight.append(self.finished)
            self.ready.update(dict.fromkeys(writes, start + latency - chip.VF_FORWARDING_CYCLES))


def _instruction(op: Op) -> tuple[int, dict[str, int]]:
    name = op.record.cost or "load"
    if "block_stride" in op.operands:
        name = f"strided_{name}"
    elif op.record.form == "vf.gather" and "tile" not in op.operands:
        name = "shuffle"
    latency, ports = chip.VECTOR_INSTRUCTIONS[name]
    dist = op.options.get("dist")
    repeats = 2 if dist and dist.kind in ("DS", "DINTLV", "INTLV") else 1
    dtype = op.results[0].dtype if op.results else None
    if dtype and name in ("add", "mul") and not dtype.is_float:
        repeats = 2  # integers go half a register at a time
    if dtype and "special" in ports and dtype.bits == 16:
        ports = ports | {"special": 2 * ports["special"]}
    return latency, {port: slots * repeats for port, slots in ports.items()}


def _spilled(loop: For) -> int:
    """How many more vector registers an innermost loop keeps alive than the chip has."""
    if any(isinstance(node, For) for node in walk(loop.body)):
        return 0
    ops = [node for node in walk(loop.body) if isinstance(node, Op)]
    vectors = {key(value) for op in ops for value in (*op.operands.values(), *op.results) if is_vector(value)}
    live: frozenset[str] = frozenset()
    most = 0
    for effect in map(effects, reversed(ops * 2)):  # twice, for what the next iteration reads
        live = (live - effect.writes) | effect.reads
        most = max(most, len(live & vectors))
    return max(0, most - chip.VECTOR_REGISTERS)


def _without_data(statement: Any) -> Body:
    """Only a block stride and the registers say anything about an op's time."""
    if not isinstance(statement, Op):
        return (statement,)
    operands = {
        name: value
        for name, value in statement.operands.items()
        if isinstance(value, Register) or name == "block_stride"
    }
    if "tile" in statement.operands:
        operands["tile"] = ()
    return (Op(statement.record, operands, statement.options, statement.span, statement.results),)


class VectorCost:
    """`cycles` takes the values of `inputs`, the few scalars that steer the function's control flow."""

    def __init__(self, function: VectorFunction) -> None:
        self._threads = math.prod(function.threads) if function.threads else 0
        self._statements = sum(1 for _ in walk(function.body))
        body = () if self._threads else prune(rewrite(resolve_addresses(function).body, _without_data))
        self.inputs = inputs_of(VectorFunction(function.name, body, function.span))
        self._steps = self._compile(body)
        self._known: dict[tuple[Any, ...], float] = {}

    def cycles(self, *inputs: Any) -> float:
        known = tuple(tuple(value) if isinstance(value, list) else value for value in inputs)
        if known not in self._known:
            unit = _Unit()
            with np.errstate(all="ignore"):
                _run(self._steps, unit, bind_inputs(self.inputs, inputs))
            threads = self._statements * math.ceil(self._threads / chip.SIMT_THREADS_PER_CYCLE)
            self._known[known] = chip.VF_START_CYCLES + unit.finished + threads + chip.VF_DRAIN_CYCLES
        return self._known[known]

    def _compile(self, body: Body) -> list[Any]:
        return [step for node in body if (step := self._step(node))]

    def _step(self, node: Any) -> Any:
        if isinstance(node, Op):
            return _op(node)
        if isinstance(node, Assign) and isinstance(node.target, Var):
            name, value = node.target.name, evaluator(node.value)
            return lambda unit, values: values.update({name: value(values)})
        if isinstance(node, If):
            condition, then, otherwise = (
                evaluator(node.condition),
                self._compile(node.then),
                self._compile(node.otherwise),
            )
            return lambda unit, values: _run(then if condition(values) else otherwise, unit, values)
        if isinstance(node, For | While):
            return _loop(node, self._compile(node.body))
        return (lambda unit, values: node.kind) if isinstance(node, Jump) else None


def _run(steps: list[Any], unit: _Unit, values: dict[Any, Any]) -> str | None:
    """Gives the kind of the jump that ended it, if any."""
    for step in steps:
        if jump := step(unit, values):
            return jump
    return None


def _op(op: Op) -> Any:
    reads = tuple(key(value) for value in op.operands.values() if isinstance(value, Register))
    writes = tuple(map(key, op.results))
    if op.record.form == "vf.mem_bar":
        return lambda unit, values: setattr(unit, "dispatched", max(unit.dispatched, unit.finished))
    if op.record.form == "vf.bit_cast":
        return lambda unit, values: unit.ready.update({writes[0]: unit.ready.get(reads[0], 0)})
    if op.record.cost is None and op.record.form.startswith("vf."):
        return None
    latency, ports = _instruction(op)
    reads += writes if reads_result(op) else ()
    if "block_stride" not in op.operands:
        return lambda unit, values: unit.issue(latency, ports, reads, writes)
    stride, slowdowns = (
        evaluator(op.operands["block_stride"]),
        [bank_slowdown(each) for each in range(1, chip.UB_BANK_GROUPS + 1)],
    )

    def strided(unit: _Unit, values: dict[Any, Any]) -> None:
        blocks = int(stride(values))
        slowdown = slowdowns[(blocks - 1) % chip.UB_BANK_GROUPS] if blocks else 1
        unit.issue(latency, {port: round(slots * slowdown) for port, slots in ports.items()}, reads, writes)

    return strided


def _loop(node: For | While, steps: list[Any]) -> Any:
    bounds = [
        evaluator(each)
        for each in ((node.start, node.stop, node.step) if isinstance(node, For) else (node.condition,))
    ]
    spills = _spilled(node) if isinstance(node, For) else 0

    def run(unit: _Unit, values: dict[Any, Any]) -> None:
        unit.dispatched += chip.VF_LOOP_ENTRY_CYCLES
        turns = range(COUNTER_LIMIT)
        if isinstance(node, For):
            start, stop, step = (int(bound(values)) for bound in bounds)
            turns = range(start, stop, max(step, 1))
        for turn in turns:
            if isinstance(node, For):
                values[node.var.name] = node.var.dtype.numpy.type(turn)
            elif not bounds[0](values):
                break
            began = unit.dispatched
            for name in ("store", "load") * spills:
                unit.issue(*chip.VECTOR_INSTRUCTIONS[name], (), ())
            if _run(steps, unit, values) == "break":
                break
            unit.dispatched = max(unit.dispatched, began + 1)

    return run
