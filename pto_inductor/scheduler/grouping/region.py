"""Chooses the values that one kernel computes, by growing backwards from its root."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TypeVar

from torch import fx

from pto_inductor.lowering.expr import postorder
from pto_inductor.lowering.nodes import is_alias
from pto_inductor.lowering.values import KERNEL_FLOATS, Matmul, Opaque, Pointwise, Value, is_copy, is_rounding
from pto_inductor.scheduler.grouping.dataflow import Dataflow

# A bigger expression is split: its tiles would not fit UB, and its source would take long to build.
MAX_VALUES = 150
MAX_OPS = 128
MAX_INPUTS = 12
MAX_OUTPUTS = 4
TOO_BIG = "the expression is too big for one kernel"

T = TypeVar("T")


class Cut(Exception):
    """A value cannot be computed inside this kernel, so it must be stored and loaded."""

    def __init__(self, value: Value, reason: str) -> None:
        super().__init__(reason)
        self.value = value


class Declined(Exception):
    """No kernel is made here. The message is the reason that the user reads."""


@dataclass
class Region:
    """The values inside a kernel. Their other sources are loaded."""

    roots: list[Value]
    members: set[Value] = field(default_factory=set)
    owned: set[Value] = field(default_factory=set)  # the members that nothing else will compute again
    outputs: list[Value] = field(default_factory=list)  # the roots, and members that later steps read

    def ordered(self, kind: type[T]) -> list[T]:
        return [each for each in sorted(self.members, key=lambda each: each.order) if isinstance(each, kind)]


@dataclass
class Policy:
    """What differs between the kinds of kernel as a region grows."""

    is_settled: Callable[[Value], bool]  # whether a reader outside the region can wait for this kernel
    is_wanted: Callable[[Value, Region], bool]  # whether such readers need a value stored
    is_excluded: Callable[[Value], bool]
    may_recompute: Callable[[Value, Region], bool] = lambda value, region: False
    computed_factors: Collection[Value] = ()  # the factors of matmuls that need not be loaded
    hoists_scales: bool = True


def grow(roots: list[Value], flow: Dataflow, policy: Policy, cuts: Collection[fx.Node]) -> Region:
    """Visits values last first, so that each is judged after all of its readers."""
    region = Region(roots)
    queue = sorted(-root.order for root in roots)
    queued = set(roots)
    factors: set[Value] = set()  # on the way into a matmul, which takes only what can be loaded
    precise: set[Value] = set()  # on the way to an fp32 output
    inputs: set[Value] = set()
    ops = 0
    while queue:
        value = flow.graph.values[-heapq.heappop(queue)]
        full = len(region.members) >= MAX_VALUES or ops >= MAX_OPS or len(inputs) >= MAX_INPUTS
        if value in roots:
            admitted = owned = stored = True
        elif isinstance(value, Opaque) or value.origin in cuts:
            admitted = owned = stored = False
        elif flow.base[value] is not value:
            if len(region.members) >= MAX_VALUES and value.node:
                raise Cut(value, TOO_BIG)
            admitted, owned, stored = True, False, False
        elif policy.is_excluded(value) or (full and value.node):
            admitted = owned = stored = False
        else:
            admitted, owned, stored = _judge(value, region, flow, policy, value in factors, value in precise)
        if not admitted:
            if value.node is None:
                raise Cut(value, "a part of it is needed by another kernel")
            inputs.add(flow.base[value])
            continue

        region.members.add(value)
        if owned:
            region.owned.add(value)
        if stored:
            region.outputs.append(value)
            if value.dtype.itemsize == 4 and (value in roots or value.numel == roots[0].numel):
                precise.add(value)
        if isinstance(value, Pointwise):
            ops += sum(bool(node.args) for node in postorder([value.formula]))
        for source in value.sources:
            if isinstance(value, Matmul):
                if source not in policy.computed_factors:
                    factors.add(source)
            elif value in factors and (len(value.sources) == 1 or flow.base[source].numel != 1):
                factors.add(source)
            is_fp32_factor = source in policy.computed_factors and source.dtype.itemsize == 4
            if value in precise and (is_fp32_factor or not isinstance(value, Matmul)):
                precise.add(source)
            if source not in queued:
                queued.add(source)
                if isinstance(flow.base[source], Opaque):
                    inputs.add(flow.base[source])
                heapq.heappush(queue, -source.order)
    return region


def _judge(
    value: Value, region: Region, flow: Dataflow, policy: Policy, is_factor: bool, is_precise: bool
) -> tuple[bool, bool, bool]:
    """Whether a computed value is a member, whether it is owned, and whether it is an output."""
    owned = all(each in region.owned or policy.is_settled(each) for each in flow.readers[value])
    wanted = policy.is_wanted(value, region)
    if is_factor:
        free = is_copy(value) and not is_rounding(value)
        hoisted = policy.hoists_scales and owned and not wanted and _is_scaling(value, flow)
        return free or hoisted, owned and not wanted, False
    if flow.is_generated(value) or ((wanted or not owned) and policy.may_recompute(value, region)):
        return True, owned and not wanted, False
    # Kernels skip casts, which would lose a rounding that the user asked for and can see in fp32.
    if not owned or (is_precise and is_rounding(value)):
        return False, False, False
    # Attention's gradient subtracts a sum of such a factor from its product, so both must see one rounding.
    if is_precise and wanted and value.dtype.itemsize < 4 and value in flow.factors:
        return False, False, False
    if wanted:
        outputs = sum(each.numel == value.numel for each in region.outputs)
        storable = value.node is not None and value.dtype in KERNEL_FLOATS and outputs < MAX_OUTPUTS
        return storable, storable, storable
    return True, True, False


def _is_scaling(value: Value, flow: Dataflow) -> bool:
    """Whether a value is one tensor times one number, which can be applied after a matmul instead."""
    if not isinstance(value, Pointwise) or value.formula.op not in ("mul", "div"):
        return False
    varies = []
    for term in value.formula.args:
        if term.op not in ("argument", "const", "scalar"):
            return False
        varies.append(term.op == "argument" and flow.base[value.sources[term.detail]].numel != 1)
    if varies == [False, True] and value.formula.op == "mul":
        return value.sources[value.formula.args[1].detail].dtype == value.dtype
    return varies == [True, False] and value.sources[value.formula.args[0].detail].dtype == value.dtype


def with_cuts(roots: list[Value], flow: Dataflow, policy: Policy, build: Callable[[Region], T]) -> T:
    """Builds a kernel from the largest region that `build` accepts."""
    cuts: set[fx.Node] = set()
    while True:
        try:
            return build(grow(roots, flow, policy, cuts))
        except Cut as cut:
            origin = cut.value.origin
            if origin in cuts or any(origin is root.origin for root in roots):
                raise Declined(str(cut)) from None
            cuts.add(origin)
            if is_alias(origin):  # loading a view needs its base stored
                cuts.add(flow.base[cut.value].origin)


def halfway(region: Region) -> Value:
    """Where to split a region that turned out too big."""
    storable = [each for each in region.ordered(Value) if each.node and each in region.owned]
    return storable[(len(storable) - 1) // 2]
