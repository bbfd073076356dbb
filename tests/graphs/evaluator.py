"""What a fused group means, in plain torch. It tests lowering without building kernels."""

import dataclasses
import math

import torch

from pto_inductor.lowering import groups
from pto_inductor.lowering.expr import postorder
from pto_inductor.lowering.groups import AttentionGradientGroup, AttentionGroup, Order, RowGroup
from pto_inductor.lowering.values import KERNEL_FLOATS

_SPELLED_OTHERWISE = {
    "and": torch.logical_and,
    "or": torch.logical_or,
    "not": torch.logical_not,
    "row_max": lambda x: x.amax(-1, keepdim=True),
    "row_sum": lambda x: x.sum(-1, keepdim=True),
}
_TAKE_TRUTHS = {"and": 2, "or": 2, "not": 1, "where": 1}


def evaluate(group, *arguments, dtype=torch.float32):
    """A group's outputs, computed in `dtype`. Arguments that break the group's promises fail an assertion."""
    count = len(group.operands)
    tensors = dict(zip(group.operands, arguments[:count], strict=True))
    scalars = dict(zip(group.scalars, arguments[count:], strict=True))
    for operand, tensor in tensors.items():
        _check_operand(operand, tensor, group.batch_rank)
    wide = {
        operand: each if each.dtype == torch.bool else each.to(dtype) for operand, each in tensors.items()
    }
    if prologue := getattr(group, "prologue", None):
        left = groups.Output("left", prologue.value, prologue.result.dtype)
        alone = dataclasses.replace(group, outputs=(left,), prologue=None)
        wide[prologue.result] = evaluate(alone, *arguments, dtype=dtype)[0].to(dtype)
    with torch._C._DisableAutocast():
        results = _EVALUATORS[type(group)](group, _Values(group, wide, scalars, dtype))
    return tuple(_stored(output, result) for output, result in zip(group.outputs, results, strict=True))


def _check_operand(operand, tensor, batch_rank):
    assert tensor.dim() == batch_rank + 2 and tensor.dtype == operand.dtype
    assert operand.dtype in (*KERNEL_FLOATS, torch.bool)
    (rows, columns), (row_step, column_step) = tensor.shape[-2:], tensor.stride()[-2:]
    assert {
        Order.ROW_MAJOR: column_step == 1 or columns == 1,
        Order.COLUMN_MAJOR: row_step == 1 or rows == 1,
        Order.PER_ROW: columns == 1 and row_step == 1,
        Order.PER_COLUMN: rows == 1 and column_step == 1,
        Order.UNIFORM: rows == columns == 1,
    }[operand.order], f"{operand} has shape {tensor.shape} and strides {tensor.stride()}"


def _stored(output, result):
    assert not output.per_row or result.shape[-1] == 1
    nesting = (*(output.nesting or range(result.dim() - 1)), result.dim() - 1)
    return torch.empty_permuted(result.shape, nesting, dtype=output.dtype, device=result.device).copy_(result)


class _Values:
    """Evaluates expressions over `[*batch, rows, columns]`."""

    def __init__(self, group, tensors, scalars, dtype):
        self.tensors, self.scalars, self.dtype = tensors, scalars, dtype
        self.keys_are_transposed = not isinstance(group, RowGroup)
        self.device = next(iter(tensors.values())).device
        if isinstance(group, RowGroup):
            nodes = postorder(output.value for output in group.outputs)
        else:
            roots = [getattr(group, name, None) for name in ("scores", "weight_scale", "weights", "gradient")]
            nodes = postorder(filter(None, roots))
        self.known = {node: self._leaf(node) for node in nodes if node.op in ("load", "matmul")}
        batches = [(*each.shape[:-2], 1, 1) for each in tensors.values()]
        self.shape = torch.broadcast_shapes(*batches, *(each.shape for each in self.known.values()))

    def __call__(self, root):
        for node in postorder([root], self.known.__contains__):
            if node not in self.known:
                self.known[node] = self._apply(node) if node.args else self._leaf(node)
        return self.known[root]

    def _leaf(self, node):
        match node.op:
            case "load":
                return self.tensors[node.detail]
            case "matmul":
                left, right = node.detail
                assert left.dtype == right.dtype and {left.order, right.order} <= {
                    Order.ROW_MAJOR,
                    Order.COLUMN_MAJOR,
                }
                return self.tensors[left] @ (
                    self.tensors[right].mT if self.keys_are_transposed else self.tensors[right]
                )
            case "index":
                positions = torch.arange(self.shape[node.detail], dtype=self.dtype, device=self.device)
                return positions.view(-1, *[1] * (-1 - node.detail))
        number = self.scalars[node.detail] if node.op == "scalar" else node.detail
        number = self.shape[node.detail] if node.op == "size" else number
        is_truth = node.op == "const" and isinstance(number, bool)
        return torch.tensor(number, dtype=torch.bool if is_truth else self.dtype, device=self.device)

    def _apply(self, node):
        operands = [self.known[arg] for arg in node.args]
        truths = _TAKE_TRUTHS.get(node.op, 0)
        assert [each.dtype == torch.bool for each in operands] == [
            i < truths for i in range(len(operands))
        ], node.op
        if node.op.startswith("row_"):
            operands = [operands[0].expand(self.shape)]
        return (_SPELLED_OTHERWISE.get(node.op) or getattr(torch, node.op))(*operands)

    def whole(self, root):
        return self(root).expand(self.shape)


def _rows(group, values):
    per_row = (*values.shape[:-1], 1)
    return [values(each.value).expand(per_row if each.per_row else values.shape) for each in group.outputs]


def _attention(group, values):
    assert len({operand.dtype for operand in group.operands[:3]}) == 1
    weights = values.whole(group.scores)
    results = {}
    if group.softmax:
        largest = weights.amax(-1, keepdim=True)
        dead = largest == -math.inf
        exponentials = (weights - largest).exp()
        total = exponentials.sum(-1, keepdim=True)
        results = {groups.ROW_MAX: largest, groups.ROW_SUM: total.masked_fill(dead, 0)}
        weights = (exponentials / total).masked_fill(dead & group.zero_masked_rows, 0)
    if group.weight_scale:
        weights = weights * values(group.weight_scale)
    results[groups.PRODUCT] = weights @ values.tensors[group.operands[2]]
    return [results[output.value] for output in group.outputs]


def _attention_gradient(group, values):
    assert len({operand.dtype for operand in group.operands[:4]}) == 1
    query, key, _, output_gradient = (values.tensors[operand] for operand in group.operands[:4])
    formulas = {
        groups.QUERY_GRADIENT: lambda: values.whole(group.gradient) @ key,
        groups.KEY_GRADIENT: lambda: values.whole(group.gradient).mT @ query,
        groups.VALUE_GRADIENT: lambda: values.whole(group.weights).mT @ output_gradient,
    }
    return [formulas[output.value]() for output in group.outputs]


_EVALUATORS = {RowGroup: _rows, AttentionGroup: _attention, AttentionGradientGroup: _attention_gradient}
