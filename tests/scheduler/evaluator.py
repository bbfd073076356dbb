"""What the expressions of a form mean, in plain torch."""

import operator

import torch

from pto_inductor.lowering.expr import postorder

_SPELLED_OTHERWISE = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shift_left": operator.lshift,
    "shift_right": operator.rshift,
    "div": lambda x, y: torch.div(x, y, rounding_mode=None if x.is_floating_point() else "trunc"),
}


class Values:
    """Every tensor here has one dimension for each axis of the form."""

    def __init__(self, form, *arguments):
        count = len(form.operands)
        self.axes = [*form.batch, form.held, form.streamed, *form.inner]
        self.device = arguments[0].device
        self.lengths = dict.fromkeys(self.axes, 1)
        self.known = {}
        for operand, tensor in zip(form.operands, arguments[:count], strict=True):
            self._take(operand, tensor)
        for scalar, number in zip(form.scalars, arguments[count:], strict=True):
            self.known[scalar.value] = self._number(number, scalar.dtype)

    def _take(self, operand, tensor):
        assert tensor.dtype == operand.dtype
        for dim, (axis, size) in enumerate(zip(operand.dims, tensor.shape, strict=True)):
            assert size == 1 or (axis and self.lengths[axis] in (1, size))
            assert size == 1 or axis != operand.dense or tensor.stride(dim) == 1
            if size > 1:
                self.lengths[axis] = size
        dims = [operand.dims.index(axis) if axis in operand.dims else None for axis in self.axes]
        shape = [1 if dim is None else tensor.shape[dim] for dim in dims]
        self.known[operand.value] = tensor.as_strided(shape, [tensor.stride(dim or 0) for dim in dims])

    def _number(self, number, dtype):
        return torch.tensor(number, dtype=dtype, device=self.device).view([1] * len(self.axes))

    def __call__(self, root):
        for node in postorder([root], self.known.__contains__):
            if node not in self.known:
                self.known[node] = self._compute(node, *(self.known[arg] for arg in node.args))
                assert self.known[node].dtype == node.dtype, node
        return self.known[root]

    def _along(self, tensor, axis):
        return tensor.expand([self.lengths[axis] if each == axis else -1 for each in self.axes])

    def _compute(self, node, *operands):
        match node.op:
            case "const":
                return self._number(node.detail, node.dtype)
            case "size":
                return self._number(self.lengths[node.detail], node.dtype)
            case "index":
                shape = [-1 if each == node.detail else 1 for each in self.axes]
                return torch.arange(self.lengths[node.detail], device=self.device).view(shape)
            case "cast":
                return operands[0].to(node.dtype)
            case "sum" | "max":
                reduce = torch.sum if node.op == "sum" else torch.amax
                return reduce(self._along(operands[0], node.detail), self.axes.index(node.detail), True)
            case "contract":
                dim, dims = self.axes.index(node.detail.axis), list(range(len(self.axes)))
                left, right = (self._along(each.float(), node.detail.axis) for each in operands)
                return torch.einsum(left, dims, right, dims, dims[:dim] + dims[dim + 1 :]).unsqueeze(dim)
        return (_SPELLED_OTHERWISE.get(node.op) or getattr(torch, node.op))(*operands)
