"""Replaces the row sums of a chain's backward pass by what they are proved to equal.

Left as it is, each would take a pass of its own over the scores. But `sum(weights' gradient * weights)` is
`sum(out's gradient * out)`, and what reaches a maximum that only steadies a softmax sums to 0. Both hold only
for the backward pass that the forward one implies, and not, say, after a hook. So neither is assumed: the
sum is read from the graph, and compared by `algebra.py`.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from pto_inductor.lowering import Refusal
from pto_inductor.lowering.expr import reduce, widened
from pto_inductor.lowering.indexing import Loop, NotAffine, flat_index, reshaped
from pto_inductor.lowering.inserter import Inserter
from pto_inductor.lowering.nodes import is_alias, op_name
from pto_inductor.lowering.sizes import Size
from pto_inductor.lowering.values import Matmul, Opaque, Pick, Pointwise, Reduce, Value, is_copy, is_view
from pto_inductor.scheduler.recognition.places import Place, Run, replaced
from pto_inductor.scheduler.recognition.reader import Reader, with_splits
from pto_inductor.scheduler.recognition.region import MAX_VALUES, Cut, Region
from pto_inductor.scheduler.training.algebra import Algebra, inverse, multiply
from pto_inductor.scheduler.training.passes import is_backward
from pto_inductor.scheduler.training.saving import as_saved
from pto_inductor.scheduler.training.sites import Chain, Joint
from pto_inductor.scheduler.training.tensors import layout

aten = torch.ops.aten


@dataclass(frozen=True)
class Equal:
    """`scale * sum(gradient * out) * statistic ** power`, for each row."""

    gradient: fx.Node
    is_transposed: bool  # the gradient, against the chain's product
    scale: float
    statistic: fx.Node | None = None
    power: int = 0


class _Reader(Reader):
    """Reads through any sums, with factors that need not be loadable."""

    def __init__(self, joint: Joint, chain: Chain, region: Region, splits: dict[Loop, Size]) -> None:
        super().__init__(region, splits)
        self.joint, self.chain = joint, chain
        self.keys = self.run("key", chain.product.source.shape[-1])
        self.chained[chain.product] = chain.side, self.keys

    def reduced_loops(self, value: Reduce | Pick, place: Place) -> Run:
        is_over_width = self.chain.product in self.joint.flow.matmuls[value.source]
        loops = self.run("depth" if is_over_width else "key", value.source.shape[value.dim])
        if any(not index.loops.isdisjoint(loops) for index in place):
            raise Refusal("two of its sums cannot be told apart")
        return loops

    def require_loadable(self, matmul: Matmul, places: dict[int, Place]) -> None:
        kept = (
            index for side, place in places.items() for dim, index in enumerate(place[::-1]) if dim != side
        )
        depth = self.chained.get(matmul, (None, self.run("depth", matmul.source.shape[-1])))[1]
        if any(not index.loops.isdisjoint(depth) for index in kept):
            raise Refusal("two of its sums cannot be told apart")


class RowSums:
    def __init__(self, joint: Joint, chain: Chain) -> None:
        self.joint, self.chain, self.value_of = joint, chain, joint.graph.value_of
        ahead = (self.value_of[node] for node in chain.nodes if node in self.value_of)
        # The backward pass of the chain is what reads these, and what follows from that.
        self.seeds = {each for each in ahead if each.order < chain.end.order and self._follows_scores(each)}
        self.seeds -= {chain.product} if joint.flow.original(chain.end) is chain.product else set()

    def _follows_scores(self, value: Value) -> bool:
        return bool(self.joint.flow.matmuls[value]) and value.order >= self.chain.scores.order

    def behind(self) -> list[Value]:
        """The values of the backward pass that come from the chain's own, as far as the next matmuls."""
        found: dict[Value, None] = {}
        waiting = list(self.seeds)
        while waiting and len(found) < 4 * MAX_VALUES:
            for user in waiting.pop().users:
                is_saved = is_view(user) and user.origin not in self.joint.forward
                is_next = isinstance(user, Matmul) and user.numel != self.chain.scores.numel
                if user not in found and (is_backward(user.origin) or is_saved) and not is_next:
                    found[user] = None
                    waiting += [user] * (not isinstance(user, Opaque))
        return sorted(found, key=lambda each: each.order)

    def proved(self) -> dict[fx.Node, Equal | None]:
        """For each row sum that has a proof, what it equals. None stands for 0."""
        behind, found = self.behind(), {}
        for value in behind:
            is_row_sum = (
                isinstance(value, Reduce)
                and value.op == "sum"
                and value.source.numel == self.chain.scores.numel
            )
            if (
                is_row_sum
                and value.numel * self.chain.product.shape[-1 - self.chain.side] == self.chain.product.numel
            ):
                with contextlib.suppress(Refusal, Cut, NotAffine):
                    region = self._region(value, set(behind))
                    reader = functools.partial(_Reader, self.joint, self.chain)
                    found[value.origin] = with_splits(region, functools.partial(self._prove, value), reader)
        return found

    def _region(self, total: Value, behind: Collection[Value]) -> Region:
        flow, region, waiting = self.joint.flow, Region([total]), [total, self.chain.product]
        while waiting:
            value = waiting.pop()
            is_square = value.numel == self.chain.scores.numel and bool(flow.matmuls[value])
            is_unary = isinstance(value, Pointwise) and len(value.sources) == 1
            is_step = is_backward(value.origin) and (is_square or is_unary)
            is_inside = is_step or value in behind or value.origin in self.chain.nodes
            is_inside |= value.node is None  # a step of an op is in no memory
            is_read_through = (is_inside or is_view(value) or is_copy(value)) and not isinstance(
                value, Opaque
            )
            if is_read_through and value not in region.members:
                region.members.add(value)
                waiting += value.sources
        if len(region.members) > MAX_VALUES:
            raise Refusal("too much leads to it")
        region.owned = region.members
        return region

    def _prove(self, total: Value, reader: Reader) -> Equal | None:
        algebra, product, along = (
            Algebra(),
            self.chain.product,
            len(self.chain.product.shape) - 1 - self.chain.side,
        )
        place = tuple(map(flat_index, reader.enter(total.shape)))
        wanted = algebra.polynomial(reader.read(total, place))
        if not wanted:
            return None
        width = reader.run("depth", product.shape[along])
        per_row = reshaped(place, total.shape, replaced(product.shape, along, 1))
        at = replaced(per_row, along, flat_index(width))
        for gradient, is_transposed in self._gradients(total):
            read = reader.read(gradient, (*at[:-2], at[-1], at[-2]) if is_transposed else at)
            known = algebra.polynomial(
                reduce("sum", widened(read) * widened(reader.read(product, at)), width)
            )
            if len(known) != 1 or len(wanted) != 1 or gradient.node is None:
                continue
            ((ratio, scale),) = multiply(wanted, inverse(known)).items()
            if not ratio:
                return Equal(gradient.node, is_transposed, scale)
            for statistic in (each for each in self.seeds if each.node and each.numel == total.numel):
                own = algebra.polynomial(
                    reader.read(statistic, reshaped(place, total.shape, statistic.shape))
                )
                for atom, power in ratio if len(ratio) == 1 else ():
                    if own == {frozenset([(atom, 1)]): 1.0}:
                        return Equal(gradient.node, is_transposed, scale, statistic.node, power)
        raise Refusal("it is neither 0 nor a multiple of the output's sum")

    def _gradients(self, total: Value) -> Iterator[tuple[Value, bool]]:
        """What may be the product's gradient: a factor of the matmul that gives the weights' gradient."""
        shape = self.chain.product.shape
        for matmul in self.joint.flow.matmuls[total.source]:
            for factor in matmul.sources if is_backward(matmul.origin) else ():
                if factor.shape == shape:
                    yield factor, False
                if factor.shape == (*shape[:-2], shape[-1], shape[-2]):
                    yield factor, True


def replace_row_sum(total: fx.Node, equal: Equal, chain: Chain, returned: Collection[fx.Node]) -> None:
    backward = Inserter(total)
    gradient = backward.cast(equal.gradient)
    gradient = backward(aten.transpose.int, gradient, -1, -2) if equal.is_transposed else gradient
    terms = backward(
        aten.mul.Tensor, gradient, backward.cast(as_saved(chain.product.origin, backward, returned))
    )
    result = backward.view_as(backward(aten.sum.dim_IntList, terms, [-1 - chain.side], True), total)
    if equal.statistic:
        statistic = backward.view_as(backward.cast(equal.statistic), total)
        result = backward(aten.mul.Tensor, result, backward(aten.pow.Tensor_Scalar, statistic, equal.power))
    backward.replace_anchor(backward(aten.mul.Tensor, result, equal.scale) if equal.scale != 1 else result)


def drop_zero(total: fx.Node) -> None:
    """Takes a gradient that is 0, and all that is a multiple of it, out of the sums that it goes into."""
    zeros, waiting = {total}, [total]
    while waiting:
        zero = waiting.pop()
        for user in list(zero.users):
            name, others = op_name(user), [each for each in user.all_input_nodes if each is not zero]
            if (
                name == "add"
                and not user.kwargs
                and others
                and layout(others[0].meta["val"]) == layout(user.meta["val"])
            ):
                user.replace_all_uses_with(others[0])
                continue
            is_multiple = (
                is_alias(user)
                or name in ("mul", "neg", "clone", "_to_copy")
                or (name == "div" and user.args[0] is zero)
            )
            is_scattered = name == "scatter" and user.args[3:] == (zero,) and is_zeros(others[0])
            if (is_multiple or is_scattered) and user not in zeros:
                zeros.add(user)
                waiting.append(user)


def is_zeros(node: fx.Node) -> bool:
    return op_name(node) == "zeros" or (op_name(node) == "full" and str(node.args[1]) == "0")


def sum_rows_first(total: fx.Node) -> None:
    """Of a sum or a mean over all scores, as a temperature's gradient is. By rows, a kernel stores none."""
    source = total.all_input_nodes[0]
    dims: Any = total.args[1] if len(total.args) > 1 else None
    if not total.kwargs and (not dims or (len(dims) > 1 and {-1, source.meta["val"].dim() - 1} & set(dims))):
        by_rows = aten.mean.dim if op_name(total) == "mean" else aten.sum.dim_IntList
        total.replace_input_with(source, Inserter(total)(by_rows, source, [-1], True))
