"""Keeps SDPA whole wherever our kernel for it is refused.

Attention is written out in plain ops before tracing, so that it can fuse. Run one by one, those ops store the
scores, which the device's own SDPA does not. So each call is tagged, and a graph in which one is refused is
compiled again with that call as the user wrote it: at once if the scheduler refused it, and otherwise when a
launch does.
"""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from pto_inductor.lowering.attention import replace_attention
from pto_inductor.lowering.jagged import adopt_jagged_attention, replace_jagged_attention
from pto_inductor.lowering.nodes import ATTENTION_CALL, op_name
from pto_inductor.lowering.npu_attention import replace_npu_attention
from pto_inductor.lowering.npu_ops import replace_npu_op
from pto_inductor.targets import settings
from pto_inductor.torch_private import outside_fullgraph

_REPLACEMENTS = (replace_jagged_attention, replace_attention, replace_npu_attention)
# The places of two parameters, by function.
_NEED_WEIGHTS = {"multi_head_attention_forward": 15, "_native_multi_head_attention": 10}
_DROPOUT = {"multi_head_attention_forward": 10, "scaled_dot_product_attention": 4}
_ASSIGNMENT = re.compile(r"<eval_with_key>.*\n\s*(\w+) = ")  # a line of an FX graph's code, in a stack trace


@dataclass(frozen=True, eq=False)
class Call:
    """Calls of one function on tensors of the same sizes. They are refused together, as layers are."""

    owner: AttentionCalls
    nodes: list[fx.Node] = dataclasses.field(default_factory=list)

    def __deepcopy__(self, memo: Any) -> Call:
        return self

    def keep_whole(self, reason: str) -> None:
        for node in self.nodes:
            if not hasattr(node.target, "pto_refusal"):
                is_untraceable = _has_dropout_on_npu(node)
                node.target = _kept_whole(node.target, reason, is_untraceable)
                self.owner.has_changed = True
                self.owner.needs_graph_break |= is_untraceable


class Refused(Exception):
    """Ends a compilation or a run, which is to be repeated with `calls` kept whole."""

    def __init__(self, calls: Collection[Call], reason: str, at_any_size: bool = True) -> None:
        super().__init__(reason)
        self.calls, self.at_any_size = calls, at_any_size

    def apply(self) -> None:
        for call in self.calls:
            call.keep_whole(str(self))


class AttentionCalls:
    """The calls of attention in one of Dynamo's graphs."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.module = module
        self.has_changed = False  # whether more are kept whole than when the graph was last compiled
        self.needs_graph_break = False
        self.refusals: dict[int, str] = {}  # why calls were kept whole, by their places among the nodes
        self._calls: dict[Hashable, Call] = {}
        # A checkpointed region is a graph of its own.
        self._modules = [each for each in module.modules() if isinstance(each, fx.GraphModule)]
        for node in self.nodes():
            adopt_jagged_attention(node)

    @property
    def any_whole(self) -> bool:
        return any(hasattr(node.target, "pto_refusal") for node in self.nodes())

    @property
    def tagged(self) -> list[Call]:
        return list(self._calls.values())

    def nodes(self) -> Iterator[fx.Node]:
        return (node for module in self._modules for node in module.graph.nodes)

    @contextlib.contextmanager
    def written_out(self) -> Iterator[None]:
        """Inside the block, torch_npu's small ops and the calls that are not kept whole are in plain ops."""
        originals = {}
        self.has_changed, self._calls = False, {}
        for place, node in enumerate(self.nodes()):
            original = node.target, node.args, node.kwargs
            alike = node.target, str(fx.map_arg((node.args, node.kwargs), _layout))
            tag = getattr(node.target, "pto_refusal", None)
            is_attention = any(replace(node) for replace in _REPLACEMENTS)
            if is_attention or replace_npu_op(node):
                originals[node] = original
            # In eager, FlexAttention stores its scores too.
            if _hides_attention(node) or (is_attention and "flex" not in str(original[0])):
                tag = self._calls.setdefault(alike, Call(self))
                tag.nodes.append(node)
            elif tag:  # a cache's key can name the function, but not what wraps it
                originals[node], self.refusals[place] = original, tag
                node.target = vars(node.target)["pto_function"]
            if tag:
                node.meta["custom"] = {**node.meta.get("custom", {}), ATTENTION_CALL: tag}
        self._recompile()
        try:
            yield
        finally:
            for node, original in originals.items():
                node.target, node.args, node.kwargs = original

    def _recompile(self) -> None:
        for module in self._modules:
            module.recompile()

    def as_written(self) -> fx.GraphModule:
        self.has_changed = False
        self._recompile()
        return self.module

    def compiled_again(self, backend: Callable[..., Any]) -> Callable[..., Any]:
        """The graph as it now stands, for Dynamo to trace at its first call."""
        traces = {node.name: node.meta.get("stack_trace") for node in self.module.graph.nodes}

        def with_users_lines(module: fx.GraphModule, example_inputs: Any) -> Callable[..., Any]:
            for node in module.graph.nodes:
                if found := _ASSIGNMENT.search(node.meta.get("stack_trace") or ""):
                    node.meta["stack_trace"] = traces.get(found[1])
            return backend(module, example_inputs)

        compiled = torch.compile(self.as_written(), backend=with_users_lines)

        # Not by a decorator: it would copy the attribute by which torch 2.9 unwraps a compiled function.
        def run(*args: Any) -> Any:
            with outside_fullgraph():
                return compiled(*args)

        return run

    def guarded(self, fused: Callable[..., Any], backend: Callable[..., Any]) -> Callable[..., Any]:
        """`fused`, except at sizes where a launch was refused. There `backend` compiles the graph again."""
        if not self._calls:
            return fused
        whole: Callable[..., Any] | None = None
        refused: set[Hashable] = set()
        always = False

        def run(*args: Any) -> Any:
            nonlocal whole, always
            if self.has_changed:  # by a kernel whose graph could not start again
                always = True
            elif not always and not (refused and _sizes(args) in refused):
                try:
                    return fused(*args)
                except Refused as refusal:
                    refusal.apply()
                    refused.add(_sizes(args))
                    always = refusal.at_any_size
            if whole is None or self.has_changed:
                whole = self.compiled_again(backend)
            return whole(*args)

        vars(run).update(serialize=getattr(fused, "serialize", None))  # by which `aot_compile` saves it
        return run


def _sizes(args: Iterable[Any]) -> Hashable:
    """Dynamo passes every symbolic size as an argument."""
    return settings.current(), *[arg for arg in args if isinstance(arg, int)]


def _layout(node: fx.Node) -> Any:
    example = node.meta.get("example_value")
    return (example.shape, example.dtype) if isinstance(example, torch.Tensor) else None


def _argument(node: fx.Node, name: str, places: dict[str, int], default: Any) -> Any:
    given = node.args[places[op_name(node)] :]
    return given[0] if given else node.kwargs.get(name, default)


def _hides_attention(node: fx.Node) -> bool:
    if op_name(node) in _NEED_WEIGHTS:
        return not _argument(node, "need_weights", _NEED_WEIGHTS, True)
    return op_name(node) == "_transformer_encoder_layer_fwd"


def _has_dropout_on_npu(node: fx.Node) -> bool:
    """The vendor's attention hands its seed to its gradient as an integer, which tracing would fix at 0."""
    has_dropout = op_name(node) in _DROPOUT and _argument(node, "dropout_p", _DROPOUT, 0) != 0
    return has_dropout and node.all_input_nodes[0].meta["example_value"].device.type == "npu"


def _kept_whole(function: Any, reason: str, is_untraceable: bool) -> Any:
    def attention(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    vars(attention).update(pto_refusal=reason, pto_function=function)
    return (torch.compiler.disable if is_untraceable else torch.compiler.allow_in_graph)(attention)


# Questions about the ATen graph that a tagged graph was traced to.


def _tag(node: fx.Node) -> Call | str | None:
    return node.meta.get("custom", {}).get(ATTENTION_CALL)


def _matmuls(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    return [node for node in nodes if op_name(node) in ("mm", "bmm", "baddbmm")]


def calls_among(nodes: Iterable[fx.Node]) -> set[Call]:
    return {tag for tag in map(_tag, _matmuls(nodes)) if isinstance(tag, Call)}


def calls_fused_by(nodes: Collection[fx.Node]) -> set[Call]:
    """The calls that a kernel of these nodes stands for. With a single matmul it would store the scores."""
    return calls_among(nodes) if len(_matmuls(nodes)) > 1 else set()


def why_whole(node: fx.Node) -> str | None:
    """The reason, if a node is part of a call that was refused."""
    tag = _tag(node)
    return tag if isinstance(tag, str) else None
