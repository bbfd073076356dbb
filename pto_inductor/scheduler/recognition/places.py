"""Where in a kernel's loops, and where in memory, the reader finds an element."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeVar

import torch

from pto_inductor.lowering.expr import REDUCTIONS, Expr, postorder
from pto_inductor.lowering.indexing import Index, Loop, combine
from pto_inductor.lowering.values import GroupedMatmul, Indexed, Reindex, Value
from pto_inductor.scheduler.recognition.feeds import Made

Run = tuple[Loop, ...]  # loops that count through one dimension, outermost first
Place = tuple[Index, ...]  # an index for each dimension of a value
T = TypeVar("T")


@dataclass(frozen=True)
class Elements:
    """Of a stored value, by their offset in memory."""

    value: Value
    index: Index

    @classmethod
    def at(cls, value: Value, place: Place) -> Elements:
        return cls(value, combine(place, value.strides))


@dataclass(frozen=True)
class Numbers(Elements):
    """A codebook: so many elements, side by side."""

    count: int


@dataclass(frozen=True)
class Groups:
    """Of a kernel's grouped matmuls."""

    matmul: GroupedMatmul = field(compare=False)
    ends: Elements
    divided: Run
    number: Index | None  # where they divide the depth: the group at hand


def reindexed(value: Reindex | Indexed, place: Place) -> Place:
    return tuple(
        Index(offset=start) if dim is None else combine([place[dim]], [step], start)
        for dim, step, start in value.reads
    )


def replaced(items: tuple[T, ...], dim: int, item: T) -> tuple[T, ...]:
    return (*items[:dim], item, *items[dim + 1 :])


def position(index: Index) -> Expr:
    return Expr("position", torch.int64, detail=index)


def indices_of(nodes: Iterable[Expr], inside_factors: bool = True) -> list[Index]:
    """The index of every load and position among `nodes`. Else a made factor has only its main one."""
    nodes = list(nodes)
    nodes += postorder(
        each.detail.formula for each in nodes if isinstance(each.detail, Made) and inside_factors
    )
    found = (n.detail.index if n.op == "load" else n.detail for n in nodes if n.op in ("load", "position"))
    return with_tables(found)


def with_tables(indices: Iterable[Index]) -> list[Index]:
    return [each for index in indices for each in (index, *(lookup.index for lookup in index.lookups))]


def varies_along(node: Expr, loops: Run) -> bool:
    parts = postorder([node], lambda each: each.op in (*REDUCTIONS, "contract") and each.detail == loops)
    return any(not index.loops.isdisjoint(loops) for index in indices_of(parts))


def is_uniform(node: Expr) -> bool:
    parts = postorder([node])
    is_flat = not any(index.steps for index in indices_of(parts))
    return is_flat and all(node.op not in ("contract", "cumsum") for node in parts)
