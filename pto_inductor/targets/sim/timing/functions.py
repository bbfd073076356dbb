"""How long a vector function takes: its loops are walked, and its instructions given to the vector unit."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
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
    Statement,
    Var,
    VectorFunction,
    While,
    walk,
)
from pto_inductor.ir.ops.vf.addressing import resolve_addresses
from pto_inductor.ir.ops.vf.common import is_vector
from pto_inductor.ir.rewrite import prune, rewrite, variables_read, written
from pto_inductor.targets.sim.timing.costs import bank_slowdown
from pto_inductor.targets.sim.timing.vector_unit import Registers, VectorUnit
from pto_inductor.targets.sim.vector import bind_inputs, inputs_of
from pto_inductor.targets.sim.vector.control import COUNTER_LIMIT
from pto_inductor.targets.sim.vector.dependences import effects, effects_of_all, slice_for
from pto_inductor.targets.sim.vector.frame import key
from pto_inductor.targets.sim.vector.scalars import evaluator

Values = dict[Any, Any]
Step = Callable[[VectorUnit, Values], Any]  # gives the kind of the jump that it takes, if any
Live = frozenset[str]
_SETTLING = 4 * chip.VF_QUEUE_DEPTH  # instructions, after which a loop has filled the queues
_SAMPLED_TURNS = 12  # at least, and a multiple of this, so that short periods fit in whole


def _instruction(op: Op) -> chip.VectorInstruction:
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
    return _slowed(chip.VectorInstruction(latency, ports), repeats)


def _slowed(instruction: chip.VectorInstruction, factor: float) -> chip.VectorInstruction:
    return instruction._replace(
        ports={port: round(slots * factor) for port, slots in instruction.ports.items()}
    )


def _without_data(node: Statement) -> Body:
    """Only its registers and a block stride say anything about an op's time."""
    if not isinstance(node, Op):
        return (node,)
    kept = {
        name: value if isinstance(value, Register) or name == "block_stride" else ()
        for name, value in node.operands.items()
    }
    return (replace(node, operands=kept),)


def _op(op: Op, live: Live) -> Step:
    effect = effects(op)
    registers = Registers(
        tuple(effect.reads), tuple(effect.writes), tuple((effect.reads | effect.writes) - live)
    )
    if op.record.form == "vf.mem_bar":
        return lambda unit, values: unit.barrier()
    if op.record.form == "vf.bit_cast":
        return lambda unit, values: unit.rename(registers)
    if op.record.cost is None and op.record.form.startswith("vf."):
        return lambda unit, values: None
    instruction = _instruction(op)
    if "block_stride" not in op.operands:
        return lambda unit, values: unit.issue(instruction, registers)
    stride, groups = evaluator(op.operands["block_stride"]), chip.UB_BANK_GROUPS
    by_stride = [_slowed(instruction, bank_slowdown(blocks)) for blocks in range(groups + 1)]

    def strided(unit: VectorUnit, values: Values) -> None:
        blocks = int(stride(values))
        unit.issue(by_stride[blocks and (blocks - 1) % groups + 1], registers)

    return strided


def _spills(loop: For | While, live: Live) -> int:
    """How many more vector registers an innermost loop keeps alive than the chip has."""
    if any(isinstance(node, For | While) for node in walk(loop.body)):
        return 0
    ops = [node for node in walk(loop.body) if isinstance(node, Op)]
    vectors = {key(value) for op in ops for value in (*op.operands.values(), *op.results) if is_vector(value)}
    most = 0
    for effect in map(effects, reversed(ops)):
        live = (live - effect.writes) | effect.reads
        most = max(most, len(live & vectors))
    return max(0, most - chip.VECTOR_REGISTERS)


def _is_steady(loop: For) -> bool:
    """Whether every turn issues the same instructions, and leaves no scalar to a later one."""
    inside = effects_of_all(loop.body)
    assigned = {written(node).name for node in walk(loop.body) if isinstance(node, Assign)}
    steering = {
        variable.name
        for node in walk(loop.body)
        for variable in (() if isinstance(node, Assign) else variables_read(node))
    }
    slice_for(loop.body, steering)
    has_jumps = any(isinstance(node, Jump) for node in walk(loop.body))
    return not (has_jumps or loop.var.name in steering or assigned & inside.reads)


def _walked(turns: range, unit: VectorUnit) -> Iterator[int]:
    """The turns of a steady loop. Those in the middle are skipped, and take the time that a sample did."""
    began, done = unit.issued, 0
    while done < len(turns) and (not done or unit.issued - began < _SETTLING) and done < _SETTLING:
        yield turns[done]
        done += 1
    sample = 1 if done == 1 else -(-2 * done // _SAMPLED_TURNS) * _SAMPLED_TURNS
    if len(turns) > done + sample + 1:
        before = unit.dispatched + unit.skipped
        yield from turns[done : done + sample]
        unit.skipped += (unit.dispatched + unit.skipped - before) / sample * (len(turns) - done - sample - 1)
        done = len(turns) - 1
    yield from turns[done:]


def _loop(node: For | While, live: Live) -> Step:
    live |= effects_of_all(node.body).reads
    body, spills = _body(node.body, live), _spills(node, live)
    in_software = any(isinstance(each, If | While) for each in walk((node,)))
    is_steady = isinstance(node, For) and _is_steady(node)
    bounds = [
        evaluator(each)
        for each in ((node.start, node.stop, node.step) if isinstance(node, For) else (node.condition,))
    ]

    def run(unit: VectorUnit, values: Values) -> None:
        unit.dispatched += chip.VF_LOOP_ENTRY_CYCLES
        turns = range(COUNTER_LIMIT)
        if isinstance(node, For):
            start, stop, step = (int(bound(values)) for bound in bounds)
            turns = range(start, stop, max(step, 1))
        for turn in _walked(turns, unit) if is_steady else turns:
            if isinstance(node, For):
                values[node.var.name] = node.var.dtype.numpy.type(turn)
            elif not bounds[0](values):
                break
            began = unit.dispatched
            for name in ("store", "load") * spills:
                unit.issue(chip.VECTOR_INSTRUCTIONS[name], Registers())
            if body(unit, values) == "break":
                break
            unit.dispatched = max(unit.dispatched, began + 1) + in_software * chip.VF_SOFTWARE_LOOP_CYCLES

    return run


def _step(node: Statement, live: Live) -> Step:
    if isinstance(node, Op):
        return _op(node, live)
    if isinstance(node, Assign) and isinstance(node.target, Var):
        name, value = node.target.name, evaluator(node.value)
        return lambda unit, values: values.update({name: value(values)})
    if isinstance(node, If):
        condition, then, otherwise = (
            evaluator(node.condition),
            _body(node.then, live),
            _body(node.otherwise, live),
        )
        return lambda unit, values: (then if condition(values) else otherwise)(unit, values)
    if isinstance(node, For | While):
        return _loop(node, live)
    return lambda unit, values: node.kind if isinstance(node, Jump) else None


def _body(body: Body, live: Live) -> Step:
    """`live` holds the values that are read after it."""
    steps: list[Step] = []
    for node in reversed(body):
        steps.insert(0, _step(node, live))
        effect = effects(node)
        live = (live - effect.always_writes) | effect.reads

    def run(unit: VectorUnit, values: Values) -> Any:
        for step in steps:
            if jump := step(unit, values):
                return jump
        return None

    return run


class FunctionCost:
    """`cycles` takes the values of `inputs`, the few scalars that steer the function's control flow."""

    def __init__(self, function: VectorFunction) -> None:
        threads = math.prod(function.threads) if function.threads else 0
        rounds = math.ceil(threads / chip.SIMT_THREADS_PER_CYCLE)
        self._fixed = chip.VF_START_CYCLES + chip.VF_DRAIN_CYCLES + rounds * len(list(walk(function.body)))
        body = () if threads else prune(rewrite(resolve_addresses(function).body, _without_data))
        self.inputs = inputs_of(replace(function, body=body))
        self._run = _body(body, frozenset())
        self._known: dict[tuple[Any, ...], float] = {}

    def cycles(self, *inputs: Any) -> float:
        if inputs not in self._known:
            unit = VectorUnit()
            with np.errstate(all="ignore"):
                self._run(unit, bind_inputs(self.inputs, inputs))
            self._known[inputs] = self._fixed + unit.finished + unit.skipped
        return self._known[inputs]
