"""Reads a region's values at the indices of a kernel's loops, which turns them into expressions.

Views vanish here: each only changes the index that its source is read at. The expressions still speak of
loops and graph values, and `binding.py` puts them in a form's terms. Their leaves are:

| `op`       | `detail`                     |
|------------|------------------------------|
| `load`     | `Elements` of a stored value |
| `number`   | a SymPy expression of sizes  |
| `position` | an `Index`                   |
| `size`     | a `Run` of loops             |
| `members`  | none: the length of a group  |

A reduction or a contraction names the `Run` that it sums over.
"""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

import sympy
import torch

from pto_inductor.lowering.dtypes import KERNEL_FLOATS
from pto_inductor.lowering.expr import (
    Expr,
    apply,
    cast,
    contract,
    find,
    postorder,
    reduce,
    rewrite,
    substitute,
    where,
    widened,
)
from pto_inductor.lowering.formulas import eq, gt
from pto_inductor.lowering.indexing import (
    Index,
    Lookup,
    Loop,
    NeedsSplit,
    NotAffine,
    divide,
    flat_index,
    reshaped,
)
from pto_inductor.lowering.nodes import UNROUNDED
from pto_inductor.lowering.sizes import Size, at_most, product, quotient
from pto_inductor.lowering.values import (
    Codebook,
    Concat,
    Gather,
    GroupedMatmul,
    Indexed,
    Iota,
    Matmul,
    Pick,
    Pointwise,
    Rank,
    Reduce,
    Reindex,
    Reshape,
    Scan,
    Store,
    Value,
    read_as,
)
from pto_inductor.scheduler.recognition.culprits import (
    between,
    computing,
    first_computed,
    last_of_ranks,
)
from pto_inductor.scheduler.recognition.feeds import Made, narrowest_type, with_made_factors
from pto_inductor.scheduler.recognition.lookups import looked_up
from pto_inductor.scheduler.recognition.places import (
    Elements,
    Groups,
    Numbers,
    Place,
    Run,
    is_uniform,
    position,
    reindexed,
    replaced,
    varies_along,
)
from pto_inductor.scheduler.recognition.precision import relaxed, split_scale
from pto_inductor.scheduler.recognition.ranks import largest
from pto_inductor.scheduler.recognition.region import MAX_OPS, TOO_BIG, Cut, Region, halfway

T = TypeVar("T")


class Reader:
    def __init__(self, region: Region, splits: dict[Loop, NeedsSplit]) -> None:
        self.region = region
        self.loops: list[Loop] = []
        self.columns: Run | None = None  # the loops that reductions run over
        # Matmuls with a factor that the kernel computes: which one, and the loops that it is summed over.
        self.chained: dict[Value, tuple[int, Run]] = {}
        self.readings: dict[Value, dict[Place, Expr]] = defaultdict(dict)
        self.groups: Groups | None = None
        self._halves: set[Loop] = set()  # the loops that choose a part of a concatenation
        self._half: Loop | None = None  # that of a reduced axis. It is no column, and each half reduces both
        self._first_reduction: Value | None = None
        self.ranks: Run | None = (
            None  # the loop over a row's few largest elements, which is no loop of the kernel
        )
        self._splits = splits
        self._count = 0

    def run(self, name: Hashable, size: Size) -> Run:
        loop = Loop(name, size)
        if loop in self._splits:
            split = self._splits[loop]
            outer = self.run((name, "outer"), quotient(size, split.inner) or sympy.S(size) / split.inner)
            self._halves.update(outer if split.chooses_part else ())
            return outer + self.run((name, "inner"), split.inner)
        return () if size == 1 else (loop,)

    def require_whole(self, runs: Iterable[Run]) -> None:
        """A loop over pages whose last is cut off is of use only with the loop over their slots."""
        askers = [each.asked_by for each in self._splits.values() if each.asked_by]
        if askers and any(quotient(product(loop.size for loop in run), 1) is None for run in runs):
            raise Cut(askers[-1], "its elements are not evenly spaced along the kernel's loops")

    def enter(self, shape: Sequence[Size]) -> list[Run]:
        """Makes the loops that visit every element of a shape."""
        runs = [self.run(dim, size) for dim, size in enumerate(shape)]
        self.loops += [loop for run in runs for loop in run]
        return runs

    def read(self, value: Value, place: Place) -> Expr:
        if value not in self.region.members:
            return Expr("load", read_as(value.dtype), detail=Elements.at(value, place))
        known = self.readings[value]
        if place not in known:
            self._count += 1
            if self._count > 4 * MAX_OPS:
                raise Cut(halfway(self.region), TOO_BIG)
            try:
                known[place] = self._compute(value, place)
            except NotAffine as error:
                if error.ragged and self.region.gathers(value):
                    error.ragged.asked_by = value
                    raise error.ragged from None
                raise Cut(value, "its elements are not evenly spaced along the kernel's loops") from None
        return known[place]

    def places_of(self, value: Value) -> list[Place]:
        """Where a value was read, but for the single ranks that a sum over them takes."""
        places = list(self.readings[value])
        by_rank = [
            place
            for place in places
            if any(varies_by in index.loops for index in place for varies_by in self.ranks or ())
        ]
        return by_rank or places

    def relaxed(self, values: Iterable[Value]) -> list[Expr]:
        """What the kernel computes for values that it has read at one place each."""

        def readings(of: Iterable[Value]) -> set[Expr]:
            return {each for value in of for each in self.readings.get(value, {}).values()}

        roots = [self.readings[value][self.places_of(value)[0]] for value in values]
        return with_made_factors(
            relaxed(
                roots,
                readings(self.region.seen),
                readings(self.region.read_twice),
                is_uniform,
                not self.chained,
            )
        )

    def type_loaded(self, factor: Value, place: Place) -> torch.dtype:
        """Of what the cube takes for a matmul's factor, whose scale is applied afterwards."""
        whole = self.read(factor, place)
        if factor.dtype.itemsize == 1:  # the cube multiplies it as it is, and takes two kinds of fp8 together
            if whole.op != "load":
                raise Cut(first_computed(self.region, factor), "a matmul's 8-bit factors must be in memory")
            return torch.int8
        node, _ = split_scale(whole, is_uniform)
        if node.op == "load" and node.dtype in KERNEL_FLOATS:
            return node.dtype
        if self.region.fed.isdisjoint(computing(self.region, factor)) or not find([node], "load"):
            raise Cut(first_computed(self.region, factor), "a matmul's factors must be in memory")
        return narrowest_type(whole)

    def fed_as(self, made: Made) -> Value:
        """The value to store, so that a factor is not made in the kernel."""
        fed = (each for each in reversed(self.region.ordered(Value)) if each in self.region.fed and each.node)
        return next(each for each in fed if made.main in postorder(self.readings[each].values()))

    def require_own_types(self, matmul: Value) -> None:
        """Has the casts of a matmul's factors stored, where the cube would load what lies behind them."""
        for side, factor in enumerate(matmul.sources[:2]):
            places = self.readings.get(factor, ()) if self.chained.get(matmul, (None,))[0] != side else ()
            if any(self.type_loaded(factor, place) != factor.dtype for place in places):
                raise Cut(first_computed(self.region, factor), "a matmul's factors must have one type")

    def check_no_waste(self) -> None:
        """Refuses to compute a matmul or a reduction more often than eager does."""
        rows = [loop for loop in self.loops if loop not in (*(self.columns or ()), self._half)]
        for value, places in self.readings.items():
            if isinstance(value, Matmul | Reduce | Pick | Scan) and value not in self.chained:
                loops = self.loops if isinstance(value, Matmul | Scan) else rows
                work = len(places) * product(loop.size for loop in loops)
                is_trivial = isinstance(value, Reduce | Pick) and value.source.numel == value.numel
                if not is_trivial and not at_most(work, value.numel):
                    raise Cut(self.reread() or value, "its result is used many times over")

    def reread(self) -> Value | None:
        """The last value that is computed at several places, as a rotary embedding's input is."""
        owned = [each for each in self.region.ordered(Value) if each.node and each in self.region.owned]
        return next((each for each in reversed(owned) if len(self.readings.get(each, ())) > 1), None)

    def _compute(self, value: Value, place: Place) -> Expr:
        match value:
            case Reshape():
                return self.read(value.source, reshaped(place, value.shape, value.source.shape))
            case Codebook():
                return self._codebook(value)
            case Reindex():
                return self.read(value.source, reindexed(value, place))
            case Pointwise():
                elements = [self.read(source, place) for source in value.sources]
                if UNROUNDED in value.origin.meta and elements[0].op == "cast":
                    return widened(elements[0].args[0])
                return rewrite([value.formula], lambda n: elements[n.detail] if n.op == "argument" else n)[0]
            case Iota():
                return position(place[0])
            case Concat():
                return self._concatenation(value, place)
            case Reduce():
                return self._reduce(value, place)
            case Rank():
                return self._rank(value, place)
            case Scan():
                return self._scan(value, place)
            case Pick():
                return self._pick(value, place)
            case Gather():
                return Expr("load", value.dtype, detail=self.indexed(value, place))
            case Store():
                return self.read(value.sources[-1], place)
            case GroupedMatmul():
                return cast(self._grouped_matmul(value, place), value.dtype)
            case Matmul():
                return cast(self._matmul(value, place), value.dtype)
        raise AssertionError(f"{value} cannot be inside a kernel")

    def indexed(self, value: Indexed, place: Place) -> Elements:
        inside = list(reindexed(value, place))
        for dim, index in zip(value.looked_up, value.indices, strict=True):
            found = looked_up(self.read(index, place), value, value.source.shape[dim])
            if found is None:
                raise Cut(first_computed(self.region, index), "an index must be in memory")
            inside[dim] = found
        return Elements.at(value.source, tuple(inside))

    def _codebook(self, value: Codebook) -> Expr:
        loop = Loop("code", value.source.shape[0])
        numbers = self.read(value.source, (flat_index([loop]),))
        load, *casts = postorder([numbers])
        if load.op != "load" or load.detail.index.steps != {(loop, 1)} or any(n.op != "cast" for n in casts):
            culprit = first_computed(self.region, value.source)
            raise Cut(culprit if culprit in self.region.members else value, "a codebook must be in memory")
        whole = Numbers(load.detail.value, Index(offset=load.detail.index.offset), loop.size)
        return substitute(numbers, {load: Expr("load", load.dtype, detail=whole)})

    def _concatenation(self, value: Concat, place: Place) -> Expr:
        try:
            half, within = divide(place[value.dim], value.source.shape[value.dim])
        except NeedsSplit as split:
            split.chooses_part = True
            raise
        for each in self._splits.values() if value in self.region.fed else ():
            # A group of scales that is as long as a half has had the same split made already.
            if not each.chooses_part and {loop.name for loop in half.loops} == {(each.loop.name, "outer")}:
                each.chooses_part = True
                raise each
        inside = replaced(place, value.dim, within)
        if not half.steps and isinstance(half.offset, int):
            return self.read(value.sources[half.offset], inside)
        parts = (widened(self.read(source, inside)) for source in value.sources)
        return cast(where(eq(position(half), 0), *parts), value.dtype)

    def reduced_loops(self, value: Reduce | Pick, place: Place) -> Run:
        """The first reduction decides which loops are the columns, and the others must agree."""
        size = value.source.shape[value.dim]
        used = {loop for index in place for loop in index.loops}
        if self.columns is None:
            spare = tuple(loop for loop in self.loops if loop not in used)
            if not spare:
                spare = self.run("column", size)
                self.loops += spare
            elif len(spare) > 1 and spare[0] in self._halves and isinstance(value, Reduce):
                self._half, spare = spare[0], spare[1:]
            self.columns, self._first_reduction = spare, value
        covered = product(loop.size for loop in (*self.columns, self._half) if loop)
        if used & set(self.columns) or covered != size or (self._half and isinstance(value, Pick)):
            raise Cut(
                between(self.region, self._first_reduction, value),
                "it reduces another axis than the rest of the kernel",
            )
        return self.columns

    def _rank(self, value: Rank, place: Place) -> Expr:
        rank = place[value.dim]
        loops = tuple(loop for loop in self.loops if loop in rank.loops) if self.ranks is None else self.ranks
        size = value.source.shape[value.dim]
        if self.ranks is None and self.columns is None:
            self.ranks, self.columns = loops, self.run("column", size)
            self.loops = [*(loop for loop in self.loops if loop not in loops), *self.columns]
        is_alike = (
            self.ranks is not None and self.columns and product(loop.size for loop in self.columns) == size
        )
        if not is_alike or (rank.steps and (rank != flat_index(loops) or len(loops) > 1)):
            raise Cut(last_of_ranks(self.region, value), "the kernel does not run along its rows")
        assert self.columns
        column = position(flat_index(self.columns))
        found = largest(
            widened(self._row(value, place, self.columns)), column, self.columns, value.shape[value.dim]
        )
        chosen = [each[value.dtype == torch.int64] for each in found]
        if not rank.steps:
            return cast(chosen[rank.offset], value.dtype)
        if value.sources[-1] is not value.source:
            self.read(value.sources[-1], place)  # so that the kernel can store the places too
        result = chosen[-1]
        for number, each in reversed(list(enumerate(chosen[:-1]))):
            result = where(eq(column, number), each, result)
        return cast(result, value.dtype)

    def _reduce(self, value: Reduce, place: Place) -> Expr:
        if value.source.shape[value.dim] == 1 and self.columns != ():
            return widened(self.read(value.source, place))
        count = value.source.shape[value.dim]
        if any(
            isinstance(each, Rank) and each.shape == value.source.shape and each.dim == value.dim
            for each in computing(self.region, value.source)
            if each in self.region.members
        ):
            terms = (
                widened(self.read(value.source, replaced(place, value.dim, Index(offset=n))))
                for n in range(count)
            )
            total = functools.reduce(
                functools.partial(apply, "maximum" if value.op == "max" else "add"), terms
            )
            return total / count if value.op == "mean" else total
        loops = self.reduced_loops(value, place)
        starts = [0, product(loop.size for loop in loops)] if self._half else [0]
        parts = [widened(self._row(value, place, loops, start)) for start in starts]
        row = apply("maximum" if value.op == "max" else "add", *parts) if self._half else parts[0]
        if value.op == "mean":
            count = cast(Expr("size", torch.int64, detail=loops), torch.float32) * len(parts)
            return reduce("sum", row, loops) / count
        return reduce(value.op, row, loops)

    def _row(self, value: Reduce | Pick | Scan | Rank, place: Place, loops: Run, start: Size = 0) -> Expr:
        row = self.read(value.source, replaced(place, value.dim, Index(flat_index(loops).steps, start)))
        if find([row], "cumsum"):
            inner = [each for each in self.region.ordered(Scan) if each.order < value.order]
            raise Cut(inner[-1], "a running sum is stored before it is summed again")
        return row

    def _scan(self, value: Scan, place: Place) -> Expr:
        loops = tuple(loop for loop in self.loops if loop in place[value.dim].loops)
        others = {loop for dim, index in enumerate(place) if dim != value.dim for loop in index.loops}
        is_whole = product(loop.size for loop in loops) == value.shape[value.dim] and others.isdisjoint(loops)
        if (
            self.chained
            or not is_whole
            or place[value.dim] != flat_index(loops)
            or self.columns not in (None, loops)
        ):
            raise Cut(value, "the kernel would not go through its running sum in order")
        self.columns = loops
        return Expr("cumsum", torch.float32, (widened(self._row(value, place, loops)),), loops)

    def _pick(self, value: Pick, place: Place) -> Expr:
        loops = self.reduced_loops(value, place)
        row = self._row(value, place, loops)
        # Picking from the logits, and subtracting afterwards, spares a second pass over a wide row.
        rounded_to, terms = row.dtype, []
        row = row.args[0] if row.op == "cast" and row.args[0].dtype == torch.float32 else widened(row)
        while row.op == "sub" and not varies_along(row.args[1], loops):
            row, term = row.args
            terms.append(term)
        chosen = eq(position(flat_index(loops)), self.read(value.sources[1], place))
        result = reduce("sum", where(chosen, row, 0), loops)
        for term in reversed(terms):
            result -= term
        return widened(cast(result, rounded_to))

    def _matmul(self, value: Matmul, place: Place) -> Expr:
        if self.chained and value.source.dtype.itemsize == 1:
            raise Cut(value, "attention multiplies only floats of 16 bits or more")
        computed, depth = self.chained.get(value) or (None, self.run("depth", value.source.shape[-1]))
        return self._product(value, (place, place), depth, computed)

    def _product(
        self, value: Matmul, places: Sequence[Place], depth: Run, computed: int | None = None
    ) -> Expr:
        """`places` are the factors', but for the depth. The halves of a `cat` have a matmul each."""
        starts = [0]
        if len(depth) > 1 and depth[0] in self._halves and not self.chained and not self._divides(depth):
            depth = depth[1:]
            starts.append(product(loop.size for loop in depth))
        products = []
        for index in (Index(flat_index(depth).steps, start) for start in starts):
            at = [replaced(each, len(each) - 1 - side, index) for side, each in enumerate(places)]
            left, right = (self.read(*each) for each in zip(value.factors, at, strict=True))
            self.require_loadable(value, {side: at[side] for side in (0, 1) if side != computed})
            products.append(contract(left, right, depth))
        return functools.reduce(operator.add, products)

    def _divides(self, loops: Run) -> bool:
        return self.groups is not None and self.groups.divided == loops

    def _grouped_matmul(self, value: GroupedMatmul, place: Place) -> Expr:
        *group, row, column = place
        left, _, ends = value.sources
        depth = self.run("depth", left.shape[-1])
        divided = depth if group else tuple(loop for loop in self.loops if loop in row.loops)
        groups = Groups(value, Elements.at(ends, (Index(),)), divided, group[0] if group else None)
        whole = tuple(loop for loop in self.loops if loop in place[0].loops)
        is_whole = place[0] == flat_index(whole) and product(loop.size for loop in whole) == value.shape[0]
        if self.chained or self.columns is not None or not is_whole or self.groups not in (None, groups):
            raise Cut(value, "only pointwise ops on whole groups follow a grouped matmul")
        self.groups = groups
        which = Index(frozenset([(Lookup(value, ends.shape[0], ends, row), 1)]))
        result = self._product(value, ((row, Index()), (*[which] * (not group), Index(), column)), depth)
        return where(gt(Expr("members", torch.int64), 0), result, 0) if group else result

    def require_loadable(self, matmul: Matmul, places: dict[int, Place]) -> None:
        if len({self.type_loaded(matmul.sources[side], place) for side, place in places.items()}) > 1:
            self.require_own_types(matmul)


def with_splits(
    region: Region,
    read: Callable[[Reader], T],
    reader: Callable[[Region, dict[Loop, NeedsSplit]], Reader] = Reader,
) -> T:
    """Calls `read`, and again with finer loops for as long as a reshape asks for them."""
    splits: dict[Loop, NeedsSplit] = {}
    while True:
        try:
            return read(reader(region, splits))
        except NeedsSplit as split:
            splits[split.loop] = split
