"""Questions about the nodes of an ATen graph."""

from __future__ import annotations

import operator
import os
import re

import torch
from torch import fx

from pto_inductor.torch_private import OpOverload, free_unbacked_symbols, is_zero_tensor

aten = torch.ops.aten
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
UNDECLARED_VIEWS = (aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default)
UNROUNDED = "pto_unrounded"  # tags a copy of attention's output that needs only 16-bit factors' precision
SPELLED_OUT = "pto_spelled_out"  # tags the steps of a softmax, whose casts the user did not write
ATTENTION_CALL = "pto_attention"  # in `meta["custom"]`: tags the ops that a call of SDPA was written out as
# Tags a write that `writes.py` put in place, with whether it may be done twice.
IN_PLACE = "pto_in_place"
_LIBRARY_FOLDERS = tuple(
    os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__))
)
_FRAME = re.compile(r'^\s*File "(.*)", line (\d+)', re.MULTILINE)


def op_name(node: fx.Node) -> str:
    """`softmax` for any overload of ATen's or prims' `softmax`. Other ops keep their namespace."""
    if isinstance(node.target, OpOverload):
        namespace, name = node.target.namespace, node.target.overloadpacket.__name__
        return name if namespace in ("aten", "prims") else f"{namespace}.{name}"
    return str(getattr(node.target, "__name__", node.target))


def is_size_query(node: fx.Node) -> bool:
    """Whether a node asks only for a size that the traced shapes already give."""
    return node.target in (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default)


def is_allocation(node: fx.Node) -> bool:
    """Whether a node makes an empty tensor after another one, of which it reads nothing."""
    is_plain = node.target in (aten.empty_like.default, aten.new_empty.default) and not node.kwargs.get(
        "pin_memory"
    )
    return (
        is_plain and node.meta["val"].layout == torch.strided and not free_unbacked_symbols(node.meta["val"])
    )


def is_alias(node: fx.Node) -> bool:
    """Whether a node's result is another look at the memory of its first input."""
    if node.target is operator.getitem:
        return is_alias(node.all_input_nodes[0])
    return isinstance(node.target, OpOverload) and (
        node.target.is_view or node.target is aten._unsafe_view.default
    )


def is_in_memory(tensor: torch.Tensor) -> bool:
    """A negated or conjugated view has other numbers in its memory, and a ZeroTensor has no memory."""
    return not (tensor.is_neg() or tensor.is_conj() or is_zero_tensor(tensor))


def base_of(node: fx.Node) -> fx.Node:
    """The node that allocated `node`'s memory."""
    while is_alias(node):
        node = node.all_input_nodes[0]
    return node


def owner_of(node: fx.Node) -> fx.Node:
    """The same, through the ops that alias without saying so too."""
    node = base_of(node)
    whole = node.all_input_nodes[0] if node.target is operator.getitem else node
    return owner_of(whole.all_input_nodes[0]) if whole.target in UNDECLARED_VIEWS else node


def writes_to(node: fx.Node) -> list[fx.Node]:
    """The writes in place that change a node's result, so that its op no longer says what it holds."""
    changers = [each for each in node.users if each.args and each.args[0] is node]
    through_views = (write for each in changers if is_alias(each) for write in writes_to(each))
    return [*(each for each in changers if IN_PLACE in each.meta), *through_views]


def has_effect(node: fx.Node) -> bool:
    """Whether a node must run even though nothing reads its result."""
    return node.op == "call_function" and (
        node.is_impure() or getattr(node.target, "namespace", "") in ("_c10d_functional", "c10d")
    )


def source_line(node: fx.Node) -> str | None:
    """The innermost line outside torch and this package that made a node."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    frames = [frame for frame in frames if not frame[0].startswith(_LIBRARY_FOLDERS)] or frames
    return ":".join(frames[-1]) if frames else None


def module_name(node: fx.Node) -> str | None:
    """The class of the innermost module outside torch that a node ran in, or that its forward op did."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    kinds = [kind for _, kind in stack.values() if isinstance(kind, type)]
    own = [kind for kind in kinds if not kind.__module__.startswith("torch.")] or kinds
    return own[-1].__name__ if own else None


def display_name(node: fx.Node) -> str:
    """An op as the report names it, such as `aten.addmm`."""
    return str(node.target.overloadpacket) if isinstance(node.target, OpOverload) else op_name(node)
