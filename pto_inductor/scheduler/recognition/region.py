"""Chooses the values that one kernel computes, by growing backwards from its roots."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from enum import Enum
from typing import TypeVar

from torch import fx

from pto_inductor.lowering import Refusal
from pto_inductor.lowering.expr import postorder
from pto_inductor.lowering.graph import Graph
from pto_inductor.lowering.nodes import SPELLED_OUT, is_alias, op_name
from pto_inductor.lowering.values import (
    Gather,
    GroupedMatmul,
    Indexed,
    Iota,
    Matmul,
    Opaque,
    Pick,
    Pointwise,
    Reduce,
    Value,
    is_copy,
    is_rounding,
    is_view,
)
from pto_inductor.scheduler.recognition.dataflow import Dataflow
from pto_inductor.scheduler.recognition.precision import split_scale

# A bigger expression is split: its tiles would not fit UB, and its source would take long to build.
MAX_VALUES = 150
MAX_OPS = 128
MAX_INPUTS = 12
MAX_OUTPUTS = 4
STEPS_FROM_A_REDUCTION = 16  # with no limit, a search would follow a residual through every layer
MAX_STATISTICS = 12  # outputs with one number for each row, which take little room
TOO_BIG = "the expression is too big for one kernel"
CASTS = ("_to_copy", "convert_element_type")

T = TypeVar("T")


class Cut(Exception):
    """A value cannot be computed inside this kernel, so it must be stored and loaded."""

    def __init__(self, value: Value, reason: str) -> None:
        super().__init__(reason)
        self.value = value


class Role(Enum):
    LOADED = "something else stores it"
    SHARED = "the kernel computes it, and so may others"
    OWNED = "only this kernel computes it"
    STORED = "only this kernel computes it, and others read it from memory"


@dataclass
class Region:
    """The values inside a kernel. Their other sources are loaded."""

    roots: list[Value]
    members: set[Value] = field(default_factory=set)
    owned: set[Value] = field(default_factory=set)  # the members that nothing else will compute again
    outputs: list[Value] = field(default_factory=list)  # the roots, and members that later steps read
    # What `precision.py` must leave as eager has it: all that leads to these, and the rounding of these.
    seen: set[Value] = field(default_factory=set)
    read_twice: set[Value] = field(default_factory=set)
    fed: set[Value] = field(
        default_factory=set
    )  # what the vector cores compute of a factor, on its way to L1

    def ordered(self, kind: type[T]) -> list[T]:
        return [each for each in sorted(self.members, key=lambda each: each.order) if isinstance(each, kind)]

    def gathers(self, value: Value) -> bool:
        """Whether a value is only what the kernel reads through an index, or feeds to the cube."""
        while value in self.members and (is_view(value) or is_copy(value)) and value not in self.fed:
            value = value.source
        return value in self.fed or (value in self.members and isinstance(value, Gather))


@dataclass
class Policy:
    """What differs between the recognisers as a region grows."""

    is_settled: Callable[[Value], bool]  # whether a reader outside the region can wait for this kernel
    is_wanted: Callable[[Value, Region], bool]  # whether such readers need a value stored
    is_excluded: Callable[[Value], bool]
    may_recompute: Callable[[Value, Region], bool] = lambda value, region: False
    computed_factors: Collection[Value] = ()  # the factors of matmuls that need not be loaded
    hoists_scales: bool = True
    feeds: Callable[[Value], bool] = lambda value: False  # whether a factor is better made than stored


class _Growth:
    """Visits values last first, so that each is judged after all of its readers."""

    def __init__(self, roots: list[Value], flow: Dataflow, policy: Policy, cuts: Collection[fx.Node]) -> None:
        self.region, self.flow, self.policy, self.cuts = Region(roots), flow, policy, cuts
        self.factors: dict[Value, Matmul] = {}  # on the way into a matmul, which takes only what is loaded
        self.precise: set[Value] = set()  # on the way to a result that is wider than 16 bits
        self.inputs: set[Value] = set()
        # What is indexed, and the labels and the ends of groups, which are checked before the launch.
        self.in_memory: set[Value] = set()
        self.ops = 0

    def run(self) -> Region:
        queue, queued = sorted(-root.order for root in self.region.roots), set(self.region.roots)
        while queue:
            value = self.flow.graph.values[-heapq.heappop(queue)]
            role = self.role_of(value)
            if role is Role.LOADED:
                if value.node is None:
                    raise Cut(value, "a part of it is needed by another kernel")
                self.inputs.add(self.flow.base[value])
                continue
            self.admit(value, role)
            for source in value.sources:
                self.follow(value, source)
                if source not in queued:
                    queued.add(source)
                    heapq.heappush(queue, -source.order)
        return self.region

    def role_of(self, value: Value) -> Role:
        size = len(self.region.members)
        if value in self.region.roots:
            return Role.STORED
        if isinstance(value, Opaque) or value.origin in self.cuts or self.flow.needs_eagers_bits(value):
            return Role.LOADED
        if value in self.in_memory or value in self.flow.writes:
            return Role.LOADED
        if self.flow.base[value] is not value:
            if size >= MAX_VALUES and value.node:
                raise Cut(value, TOO_BIG)
            return Role.SHARED
        is_full = size >= MAX_VALUES or self.ops >= MAX_OPS or len(self.inputs) >= MAX_INPUTS
        is_stale = self.flow.is_stale(value, max(root.order for root in self.region.roots))
        if self.policy.is_excluded(value) or is_stale or (is_full and value.node):
            return Role.LOADED
        return self.role_by_readers(value)

    def role_by_readers(self, value: Value) -> Role:
        region, policy = self.region, self.policy
        is_settled = all(each in region.owned or policy.is_settled(each) for each in self.flow.readers[value])
        is_wanted = policy.is_wanted(value, region)
        unshared = Role.OWNED if is_settled and not is_wanted else Role.SHARED
        if value in self.factors and not isinstance(value, Gather):
            return self.role_in_factor(value, unshared, is_wanted)
        if isinstance(value, Gather) and (value in self.factors or not is_wanted):
            return unshared  # to read through an index again costs no more than to read a copy
        if self.flow.is_generated(value) or unshared is Role.OWNED or policy.may_recompute(value, region):
            return unshared
        if value.node is None:  # a step of an op with several results, which each of their kernels takes
            return Role.SHARED
        reduction = reduction_behind(value)
        most = MAX_STATISTICS if reduction and reduction.numel == value.numel else MAX_OUTPUTS
        has_room = sum(each.numel == value.numel for each in region.outputs) < most
        return Role.STORED if is_settled and has_room else Role.LOADED

    def role_in_factor(self, value: Value, unshared: Role, is_wanted: bool) -> Role:
        """`unshared` is its role if the kernel can compute it on the way into the matmul."""
        region, policy, matmul = self.region, self.policy, self.factors[value]
        if matmul.source.dtype.itemsize == 1:
            return Role.LOADED
        if policy.feeds(value) and not is_wanted:
            region.fed.add(value)
            return unshared
        may_move = policy.hoists_scales and matmul not in self.flow.seen_by_steps
        is_scale = may_move and unshared is Role.OWNED and self.is_scaling(value)
        if is_copy(value) and not is_rounding(value):
            if not region.fed.isdisjoint(self.flow.readers[value]):  # as scales are spread
                region.fed.add(value)
            return unshared
        if is_scale:
            return unshared
        # Such as the mask or the scales of a factor that is fed.
        is_small = self.flow.is_generated(value) or value.node is None or unshared is Role.OWNED
        if (
            is_small
            and isinstance(value, Pointwise | Iota)
            and value not in self.flow.narrow
            and not region.fed.isdisjoint(self.flow.readers[value])
        ):
            region.fed.add(value)
            return unshared
        return Role.LOADED

    def is_scaling(self, value: Value) -> bool:
        """Whether a value is one tensor times one number, which can be applied after a matmul instead."""
        if not isinstance(value, Pointwise) or not value.dtype.is_floating_point or is_copy(value):
            return False
        varying = {at for at, each in enumerate(value.sources) if self.flow.base[each].numel != 1}
        tensor, _ = split_scale(
            value.formula,
            lambda part: not any(n.op == "argument" and n.detail in varying for n in postorder([part])),
        )
        return tensor.op == "argument" and {tensor.detail} == varying and tensor.dtype == value.dtype

    def admit(self, value: Value, role: Role) -> None:
        region = self.region
        region.members.add(value)
        if role is not Role.SHARED:
            region.owned.add(value)
        if role is Role.STORED:
            region.outputs.append(value)
            if value.dtype.itemsize > 2 and (value in region.roots or value.numel == region.roots[0].numel):
                self.precise.add(value)
        if role is Role.STORED or self.flow.is_generated(value):
            region.read_twice.add(value)
        is_cast = op_name(value.origin) in CASTS and value.dtype.itemsize == 2
        is_written_cast = is_cast and SPELLED_OUT not in value.origin.meta
        if value in self.flow.seen_by_steps or (is_written_cast and value in self.precise):
            region.seen.add(value)
        if isinstance(value, Pointwise):
            self.ops += sum(bool(node.args) and node.op != "cast" for node in postorder([value.formula]))

    def follow(self, value: Value, source: Value) -> None:
        if isinstance(value, Pick) and source is value.sources[1]:
            self.in_memory.add(self.flow.base[source])
        if (
            isinstance(value, Indexed | GroupedMatmul)
            and source is value.sources[2 * isinstance(value, Matmul)]
        ):
            self.in_memory.add(source if source.node else self.flow.base[source])
            return
        if isinstance(value, Gather):  # its indices are no factors, and hold no digits
            return
        is_computed_factor = source in self.policy.computed_factors
        if isinstance(value, Matmul):
            if not is_computed_factor:
                self.factors[source] = value
        elif value in self.factors and (len(value.sources) == 1 or self.flow.base[source].numel != 1):
            self.factors[source] = self.factors[value]
        stays_precise = not isinstance(value, Matmul) or (is_computed_factor and source.dtype.itemsize == 4)
        if value in self.precise and stays_precise:
            self.precise.add(source)
        if isinstance(self.flow.base[source], Opaque):
            self.inputs.add(self.flow.base[source])


def reduction_behind(value: Value) -> Reduce | Pick | None:
    """The reduction that a value follows from by views and pointwise ops, if it is a statistic of rows."""
    for _ in range(STEPS_FROM_A_REDUCTION):
        if not (value.sources and (is_view(value) or isinstance(value, Pointwise))):
            break
        value = value.source
    return value if isinstance(value, Reduce | Pick) else None


def grown(roots: list[Value], flow: Dataflow, policy: Policy, cuts: Collection[fx.Node] = ()) -> Region:
    return _Growth(roots, flow, policy, cuts).run()


def with_cuts(roots: list[Value], flow: Dataflow, policy: Policy, build: Callable[[Region], T]) -> T:
    """Builds a kernel from the largest region that `build` accepts."""
    cuts: set[fx.Node] = set()
    while True:
        try:
            return build(grown(roots, flow, policy, cuts))
        except Cut as cut:
            origin = cut.value.origin
            if origin in cuts or any(origin is root.origin for root in roots):
                raise Refusal(str(cut)) from None
            cuts.add(origin)
            if is_alias(origin):  # loading a view needs its base stored
                cuts.add(flow.base[cut.value].origin)


def deepest(matmuls: list[Matmul], graph: Graph) -> Matmul:
    """The one to leave out of a kernel. A shallow one, such as an adapter's, costs less than its store."""
    return max(matmuls, key=lambda each: graph.hint(each.source.shape[-1]))


def halfway(region: Region) -> Value:
    """Where to split a region that turned out too big."""
    storable = [each for each in region.ordered(Value) if each.node and each in region.owned]
    return storable[(len(storable) - 1) // 2]
