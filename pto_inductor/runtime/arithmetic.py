"""Spells an ATen op on a few integers, such as a cache's positions, as a step of a script on `cpu`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from pto_inductor.lowering.dtypes import INTEGERS
from pto_inductor.lowering.expr import Expr, cast, postorder
from pto_inductor.lowering.graph import Graph
from pto_inductor.lowering.nodes import is_in_memory
from pto_inductor.lowering.values import Iota, Pointwise, Reindex, Value, argument, expand
from pto_inductor.targets.cpu.script import INTEGER_OPS, Instruction, arithmetic_request

aten = torch.ops.aten
FEW = 64
_TYPES = (*INTEGERS, torch.bool)


class Arithmetic(NamedTuple):
    formula: list[Instruction]
    operands: list[Value]  # stored values, and last the one that is written
    places: list[list[int]]  # for each of those, where it has each element of the result

    def request(self, starts: Sequence[int]) -> bytes:
        """Each operand lies that many elements into its region."""
        offsets = [
            [(start + place) * operand.dtype.itemsize for place in places]
            for operand, start, places in zip(self.operands, starts, self.places, strict=True)
        ]
        return arithmetic_request(self.formula, list(zip(*offsets, strict=True)))


def arithmetic_of(node: fx.Node, graph: Graph) -> Arithmetic | None:
    """For a pointwise op, a constant, a range or a copy, if all its sizes are known."""
    if not all(_holds_integers(each, graph) for each in (node, *node.all_input_nodes)):
        return None
    result = graph.value_of[node]
    is_write = node.target is aten.copy_.default and not node.users
    if (is_write or node.target is aten.copy.default) and len(node.all_input_nodes) == 2:
        target, source = (graph.value_of[each] for each in node.all_input_nodes)
        result = target if is_write else result
        if len(source.shape) > len(result.shape):
            return None
        formula, sources = cast(argument(0, source.dtype), result.dtype), [expand(source, result.shape)]
    elif isinstance(result, Pointwise):
        formula, sources = result.formula, list(result.sources)
    else:
        return None
    loaded = [each for each in sources if not isinstance(each, Iota)]
    operands = [each.source if isinstance(each, Reindex) and not each.node else each for each in loaded]
    is_direct = all(each.node in node.all_input_nodes for each in operands)
    if not is_direct or not 0 < math.prod(result.shape) <= FEW:
        return None
    instructions = _instructions(
        formula, [loaded.index(each) if each in loaded else None for each in sources]
    )
    return (
        Arithmetic(instructions, [*operands, result], list(map(_places, (*loaded, result))))
        if instructions
        else None
    )


def _holds_integers(node: fx.Node, graph: Graph) -> bool:
    example = node.meta.get("val")
    return (
        isinstance(example, torch.Tensor)
        and (example.device.type, example.layout) == ("cpu", torch.strided)
        and example.dtype in _TYPES
        and is_in_memory(example)
        and all(type(each) is int for each in (*graph.value_of[node].shape, *graph.value_of[node].strides))
    )


def _instructions(formula: Expr, regions: Sequence[int | None]) -> list[Instruction] | None:
    """`regions` has that of each argument, or None for the element's own index."""
    numbers = {each: number for number, each in enumerate(postorder([formula]))}
    instructions = []
    for each in numbers:
        op, args = each.op, [numbers[arg] for arg in each.args]
        if each.dtype not in _TYPES or op not in (*INTEGER_OPS, "argument"):
            return None
        if op == "const":
            args = [int(each.detail)]
        elif op == "argument":
            region = regions[each.detail]
            op, args = ("index", []) if region is None else ("load", [region])
        instructions.append(Instruction(op, each.dtype, args))
    return instructions


def _places(value: Any) -> list[int]:
    """Of each element of a stored value, or of a broadcast of one."""
    indices: Any = itertools.product(*map(range, value.shape))
    if not value.node:
        reads = value.reads
        indices = (
            [start + (0 if dim is None else step * at[dim]) for dim, step, start in reads] for at in indices
        )
        value = value.source
    return [sum(at * stride for at, stride in zip(index, value.strides, strict=True)) for index in indices]
