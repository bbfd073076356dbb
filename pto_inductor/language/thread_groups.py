"""The cooperative groups of `pl.simt`. They exist only for the parser: their methods become warp ops."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from pto_inductor.chip import WARP_SIZE
from pto_inductor.errors import KernelError
from pto_inductor.ir import scalars
from pto_inductor.ir.nodes import Const, For, Scalar
from pto_inductor.ir.ops import OPS
from pto_inductor.ir.types import DType
from pto_inductor.language import threads, values
from pto_inductor.language.builder import Builder
from pto_inductor.language.calls import emit_op
from pto_inductor.language.intrinsics import Intrinsic, intrinsic
from pto_inductor.language.values import NamedTuple, Value, describe

_HIDDEN = "_members"  # the item of a group that a partition reads


def _op(builder: Builder, name: str, *operands: Value) -> Value:
    record = OPS[f"simt.{name}"]
    return emit_op(builder, record, dict(zip((each.name for each in record.params), operands, strict=False)))


def _wide(op: str, left: Value, right: Value) -> Scalar:
    """Arithmetic in 64 bits, where neither a full mask nor a large distance wraps."""
    return scalars.binary(op, *(scalars.cast(values.to_scalar(each), DType.INT64) for each in (left, right)))


def _below(count: Value) -> Scalar:
    return _wide("-", _wide("<<", 1, count), 1)


def _count(builder: Builder, mask: Scalar) -> Scalar:
    return _op(builder, "popcount", scalars.cast(mask, DType.UINT32))


@dataclass(frozen=True)
class _Members:
    """This thread's rank among `size` threads. `lanes` has a bit for each, if they are all in one warp."""

    rank: Scalar
    size: Scalar
    lanes: Scalar = scalars.ZERO

    def lane_of(self, builder: Builder, rank: Scalar) -> Scalar:
        """A binary search for the highest lane with no more than `rank` members below it."""
        rank = builder.save("rank", rank)
        lane: Scalar = scalars.ZERO
        for step in (16, 8, 4, 2, 1):
            further = _wide("+", lane, step)
            fits = _wide("<=", _count(builder, _wide("&", self.lanes, _below(further))), rank)
            lane = builder.save("lane", scalars.select(fits, further, lane))
        return lane

    def votes(self, builder: Builder, predicate: Value) -> Scalar:
        """A bit for the lane of each member where `predicate` holds."""
        holds = scalars.truth(values.to_scalar(predicate, "a predicate"))
        return _wide("&", _op(builder, "warp_ballot", holds), self.lanes)

    def ballot(self, builder: Builder, predicate: Value) -> Scalar:
        """The votes by rank, not by lane."""
        votes = builder.save("votes", self.votes(builder, predicate))
        packed, turn = builder.save("ballot", scalars.ZERO), builder.variable("turn", DType.INT64)
        lane = _wide("-", WARP_SIZE - 1, turn)
        is_member, vote = (_wide("&", _wide(">>", mask, lane), 1) for mask in (self.lanes, votes))
        with builder.block() as body:
            builder.assign(packed, _wide("|", _wide("<<", packed, is_member), vote))
        builder.emit(
            For(turn, scalars.ZERO, scalars.integer(WARP_SIZE), scalars.ONE, tuple(body), builder.span)
        )
        return scalars.cast(packed, DType.UINT32)

    def shuffle(self, op: str, builder: Builder, value: Value, operand: Value, /) -> Value:
        """Reads the member of rank `operand`, or of this rank `op operand`. Past the end, its own value."""
        rank = _wide("%", operand, self.size) if op == "%" else _wide(op, self.rank, operand)
        inside = scalars.logical("and", _wide(">=", rank, 0), _wide("<", rank, self.size))
        lane = self.lane_of(builder, scalars.select(inside, rank, self.rank))
        return _op(builder, "warp_shfl", value, scalars.cast(lane, DType.INT32))


def _group(members: _Members, methods: dict[str, Callable[..., Value]], **facts: Value) -> NamedTuple:
    """Each of `facts` becomes a method without arguments."""

    def giving(fact: Value) -> Callable[..., Value]:
        return lambda builder: fact

    facts = {"thread_rank": members.rank, "size": members.size, **facts}
    methods = {name: giving(fact) for name, fact in facts.items()} | methods
    bound = (Intrinsic(f"simt.group.{name}", method) for name, method in methods.items())
    return NamedTuple((*methods, _HIDDEN), (*bound, members))


def _members_of(group: Value) -> _Members:
    if not isinstance(group, NamedTuple) or _HIDDEN not in group.names:
        raise KernelError(f"expected a group of threads, not {describe(group)}")
    return group.items[-1]


def _in_warp(builder: Builder, lanes: Scalar, place: Value, siblings: Value) -> NamedTuple:
    """The group of `lanes`, which is number `place` of the `siblings` that its parent was split into."""

    def kept(name: str, value: Value) -> Scalar:
        return builder.freeze(scalars.cast(values.to_scalar(value), DType.UINT32), name)

    lanes = kept("lanes", lanes)
    rank = _count(builder, _wide("&", lanes, _op(builder, "lanemask_lt")))
    members = _Members(kept("rank", rank), kept("size", _count(builder, lanes)), lanes)
    shuffles = {"shfl": "%", "shfl_up": "-", "shfl_down": "+", "shfl_xor": "^"}
    methods: dict[str, Callable[..., Value]] = {
        **{name: partial(members.shuffle, op) for name, op in shuffles.items()},
        "ballot": members.ballot,
        "any": lambda builder, predicate: _wide("!=", members.votes(builder, predicate), 0),
        "all": lambda builder, predicate: _wide("==", members.votes(builder, predicate), lanes),
        "sync": lambda builder: _op(builder, "threadfence_block"),  # since a warp runs in step
    }
    return _group(
        members, methods, meta_group_rank=kept("place", place), meta_group_size=kept("parts", siblings)
    )


@intrinsic("simt.this_thread_block")
def this_thread_block(builder: Builder) -> NamedTuple:
    """The group of all threads of this launch."""
    members = _Members(
        threads.linear_thread_idx.handler(builder), Const(math.prod(builder.threads), DType.UINT32)
    )
    return _group(
        members,
        {"sync": lambda builder: _op(builder, "syncthreads")},
        thread_index=threads.thread_idx.handler(builder),
        group_index=threads.block_idx.handler(builder),
        group_dim=threads.block_dim.handler(builder),
    )


@intrinsic("simt.this_grid")
def this_grid(builder: Builder) -> NamedTuple:
    """The group of the threads of all thread blocks."""

    def sync(builder: Builder) -> None:
        message = "the vendor has a barrier across the grid, and we do not"
        raise KernelError(message, hint="end the kernel here, and launch the rest as a second one")

    block, place = _members_of(this_thread_block.handler(builder)), threads.block_idx.handler(builder)
    sizes = threads.grid_dim.handler(builder)
    rank: Scalar = scalars.ZERO
    count: Scalar = scalars.ONE
    for index, size in zip(place.items, sizes.items, strict=True):
        rank, count = _wide("+", rank, _wide("*", index, count)), _wide("*", count, size)
    members = _Members(_wide("+", _wide("*", rank, block.size), block.rank), _wide("*", count, block.size))
    facts = {"block_rank": rank, "num_blocks": count, "group_dim": sizes, "block_index": place}
    return _group(members, {"sync": sync}, is_valid=True, **facts)


@intrinsic("simt.tiled_partition")
def tiled_partition(builder: Builder, parent: Value, size: Value) -> NamedTuple:
    """This thread's part, when a thread block or such a part is cut into runs of `size` threads."""
    whole, size = _members_of(parent), values.to_index(size, "`size`")
    if isinstance(size, Const) and not (0 < size.value <= WARP_SIZE and int(size.value).bit_count() == 1):
        raise KernelError(f"`size` must be a power of two up to {WARP_SIZE}, not {size.value}")
    first = _wide("*", _wide("//", _op(builder, "lane_id"), size), size)
    lanes = _wide("<<", _below(size), first)
    return _in_warp(builder, lanes, _wide("//", whole.rank, size), _wide("//", whole.size, size))


@intrinsic("simt.coalesced_threads")
def coalesced_threads(builder: Builder) -> NamedTuple:
    """The group of the lanes of this warp that are active here."""
    return _in_warp(builder, _op(builder, "warp_active_mask"), 0, 1)


@intrinsic("simt.binary_partition")
def binary_partition(builder: Builder, parent: Value, predicate: Value) -> NamedTuple:
    """The threads of a group within a warp for which `predicate` is as it is for this one."""
    whole = _members_of(parent)
    if whole.lanes == scalars.ZERO:
        raise KernelError(
            "only a group within one warp can be split", hint="use pl.simt.tiled_partition first"
        )
    holds, votes = scalars.truth(values.to_scalar(predicate, "a predicate")), whole.votes(builder, predicate)
    lanes = builder.save("lanes", scalars.select(holds, votes, _wide("^", votes, whole.lanes)))
    is_split = _wide("!=", lanes, whole.lanes)
    place = scalars.select(scalars.logical("and", is_split, holds), scalars.ONE, scalars.ZERO)
    return _in_warp(builder, lanes, place, scalars.select(is_split, scalars.integer(2), scalars.ONE))
