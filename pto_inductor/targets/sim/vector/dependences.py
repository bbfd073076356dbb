"""Which values the iterations of a loop hand to one another."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pto_inductor.ir.nodes import (
    Apply,
    Assign,
    Body,
    Const,
    For,
    If,
    Op,
    Register,
    Statement,
    Var,
    While,
    children,
    walk,
)
from pto_inductor.ir.ops.vf.common import is_mask, sources
from pto_inductor.ir.ops.vf.enums import MergeMode
from pto_inductor.ir.rewrite import variables_read, written
from pto_inductor.targets.sim.vector.frame import key


@dataclass(frozen=True)
class Effects:
    """Names, as `Frame.values` has them."""

    reads: frozenset[str] = frozenset()  # values from before the statement
    writes: frozenset[str] = frozenset()
    always_writes: frozenset[str] = frozenset()


def _name(value: Any) -> str:
    return key(value) if isinstance(value, Register) else value.name


def reads_result(op: Op) -> bool:
    merges = (
        op.options.get("mode") is MergeMode.MERGING
        and "mask" in op.operands
        and op.record.form != "vf.select"
    )
    return op.record.form in ("vf.accumulate", "vf.histograms") or (merges and not is_mask(op.results[0]))


def effects(statement: Statement) -> Effects:
    reads = frozenset(map(_name, variables_read(statement)))
    if isinstance(statement, Assign):
        target = frozenset({written(statement).name})
        return (
            Effects(reads, target, target)
            if isinstance(statement.target, Var)
            else Effects(reads | target, target)
        )
    if isinstance(statement, Op):
        results = frozenset(map(_name, statement.results))
        reads |= {key(value) for value in statement.operands.values() if isinstance(value, Register)}
        return Effects(reads | results if reads_result(statement) else reads, results, results)
    parts = [effects_of_all(body) for body in children(statement)]
    writes = frozenset().union(*(part.writes for part in parts))
    inside = frozenset().union(*(part.reads for part in parts))
    if isinstance(statement, If):
        return Effects(reads | inside, writes, parts[0].always_writes & parts[1].always_writes)
    if isinstance(statement, For):
        start, stop, counter = statement.start, statement.stop, frozenset({statement.var.name})
        runs = isinstance(start, Const) and isinstance(stop, Const) and start.value < stop.value
        return Effects(
            reads | (inside - counter), writes | counter, parts[0].always_writes if runs else frozenset()
        )
    return Effects(reads | inside, writes)


def effects_of_all(body: Body) -> Effects:
    total = Effects()
    for part in map(effects, body):
        reads = total.reads | (part.reads - total.always_writes)
        total = Effects(reads, total.writes | part.writes, total.always_writes | part.always_writes)
    return total


def _increment(assign: Assign) -> Any:
    """The `step` of `x = x + step` or `x = x - step` on integers, else None."""
    value = assign.value
    if isinstance(value, Apply) and value.op in ("+", "-") and not value.dtype.is_float:
        if value.args[0] == assign.target:
            return value.args[1]
        if value.op == "+" and value.args[1] == assign.target:
            return value.args[0]
    return None


def slice_for(body: Body, names: set[str]) -> Body:
    """The statements on which the final values of `names` depend. It adds what they read to `names`."""

    def kept(statements: Body) -> Body:
        result: list[Statement] = []
        for node in statements:
            if effects(node).writes & names:
                names.update(map(_name, variables_read(node)))
                if isinstance(node, If):
                    node = replace(node, then=kept(node.then), otherwise=kept(node.otherwise))
                elif isinstance(node, For | While):
                    node = replace(node, body=kept(node.body))
                result.append(node)
        return tuple(result)

    while True:
        known, sliced = len(names), kept(body)
        if len(names) == known:
            return sliced


def counters(body: Body, carried: frozenset[str]) -> list[Var]:
    """The carried variables that only ever move by amounts that no carried value affects."""
    found = []
    assigns = [node for node in walk(body) if isinstance(node, Assign) and isinstance(node.target, Var)]
    for variable in dict.fromkeys(node.target for node in assigns):
        if not isinstance(variable, Var) or variable.name not in carried:
            continue
        names = {variable.name}
        sliced = list(walk(slice_for(body, names)))
        updates = [node for node in sliced if isinstance(node, Assign) and node.target == variable]
        others = [node for node in sliced if node not in updates]
        if (
            names & carried == {variable.name}
            and all(
                _increment(node) is not None and list(variables_read(node)).count(variable) == 1
                for node in updates
            )
            and not any(isinstance(node, Op) or variable in variables_read(node) for node in others)
        ):
            found.append(variable)
    return found


def folded_source(statement: Statement) -> Register | None:
    """The `x` of `total = vf.add(total, x)`, or of the same with `max` or `min`."""
    if not isinstance(statement, Op) or statement.record.form != "vf.lanewise":
        return None
    operands = sources(statement)
    if (
        statement.record.meaning not in (np.add, np.maximum, np.minimum)
        or statement.results[0] not in operands
    ):
        return None
    operands.remove(statement.results[0])
    return operands[0] if isinstance(operands[0], Register) else None


@dataclass(frozen=True)
class Plan:
    """How a loop runs as a batch. The statements that need a carried value follow, an iteration at a time."""

    counters: list[Var]
    carried: frozenset[str]  # other than the counters
    effects: list[Effects]
    serial: list[bool]
    folds: bool  # whether every serial statement only folds a batched value into its own total


def plan(loop: For) -> Plan:
    total = effects_of_all(loop.body)
    carried = (total.reads & total.writes) - {loop.var.name}
    found = counters(loop.body, carried)
    carried -= {variable.name for variable in found}
    each = [effects(statement) for statement in loop.body]
    waiting, serial, folds, meanings = set(carried), [], True, {}  # type: ignore[var-annotated]
    for statement, effect in zip(loop.body, each, strict=True):
        needs = (effect.reads | (effect.writes - effect.always_writes)) & waiting
        serial.append(bool(needs))
        if needs:
            source = folded_source(statement)
            folds = folds and source is not None and needs == effect.writes and key(source) not in needs
            if folds and isinstance(statement, Op):
                kind = statement.record.meaning, statement.options["mode"]
                folds = meanings.setdefault(effect.writes, kind) == kind
            waiting |= effect.writes
        else:
            folds = folds and not effect.writes & carried
            waiting -= effect.writes
    return Plan(found, carried, each, serial, folds)
