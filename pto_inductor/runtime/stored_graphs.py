"""An ATen graph as bytes, with the traced sizes, strides and origins that compiling it needs.

Torch's own graph pickler makes every fake tensor anew, and takes no symbolic floats. A model's thousands of
tensors have a few dozen layouts, so here each layout is made once.
"""

from __future__ import annotations

import functools
import hashlib
import operator
import pickle
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx

from pto_inductor.lowering.nodes import (
    ATTENTION_CALL,
    SYMBOLIC,
    is_in_memory,
    module_name,
    op_name,
    source_line,
)
from pto_inductor.runtime.attention_calls import Call
from pto_inductor.torch_private import (
    OperatorBase,
    OpOverload,
    SymNode,
    enable_python_dispatcher,
    fake_mode_knowing,
    known_of_symbols,
    lazy_graph_module,
    unset_fake_temporarily,
)

OURS = "pto_"  # how our own keys in any `meta` start
_NUMBERS: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_PLAIN = (bool, int, str, OpOverload)  # the other entries of a node's `meta` that are kept


class Unstorable(Exception):
    """A graph holds something that would not come back as it was."""


class StoredGraph:
    def __init__(self, module: fx.GraphModule, calls: Sequence[Call]) -> None:
        """The graph's tags are among `calls`."""
        writer = _Writer(calls)
        described = writer.graph(module)
        with unset_fake_temporarily():  # constants are real
            try:
                self._data = pickle.dumps((described, writer.symbols))
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                raise Unstorable(str(error)) from error

    def digest(self) -> str:
        return hashlib.sha256(self._data).hexdigest()

    # Compression brings a checksum, so a damaged entry fails as it is read, which torch takes for a miss.
    def __getstate__(self) -> bytes:
        return zlib.compress(self._data, 1)

    def __setstate__(self, state: bytes) -> None:
        self._data = zlib.decompress(state)

    def restored(
        self, calls: Sequence[Call], renamed: Mapping[str, str], example_inputs: Sequence[Any]
    ) -> fx.GraphModule:
        """As this process would have traced it: with its calls, lines, module names and first sizes."""
        hints = {each.node.expr: each.node.hint for each in example_inputs if isinstance(each, torch.SymInt)}
        with unset_fake_temporarily():
            described, symbols = pickle.loads(self._data)
            return _Reader(calls, renamed, fake_mode_knowing(symbols, hints)).graph(described)


@dataclass(frozen=True)
class _Result:
    node: int


@dataclass(frozen=True)
class _Op:
    name: str  # under `torch.ops`


@dataclass(frozen=True)
class _Number:
    kind: type
    expression: sympy.Basic


@dataclass(frozen=True)
class _Tensor:
    dtype: torch.dtype
    device: torch.device
    shape: tuple[int | _Number, ...]
    strides: tuple[int | _Number, ...]
    offset: int | _Number
    stored_bytes: int | _Number


@dataclass(frozen=True)
class _Node:
    op: str
    name: str
    target: Any
    args: Any
    kwargs: Any
    meta: dict[str, Any]
    tag: int | str | None  # the number of a call, or why one was kept whole
    line: str | None
    module: str | None


@dataclass(frozen=True)
class _Graph:
    nodes: list[_Node]
    attributes: dict[str, Any]


class _Writer:
    def __init__(self, calls: Sequence[Call]) -> None:
        self._calls = list(calls)
        self._numbers: dict[fx.Node, int] = {}
        self._shared: dict[Any, Any] = {}  # pickle writes an object once, however often it is met
        self.symbols: dict[str, Any] = {}

    def graph(self, module: fx.GraphModule) -> _Graph:
        self._numbers |= {node: number for number, node in enumerate(module.graph.nodes)}
        names = [str(node.target) for node in module.graph.find_nodes(op="get_attr")]
        attributes = {name: operator.attrgetter(name)(module) for name in names}
        return _Graph(
            [self._node(node) for node in module.graph.nodes],
            {
                name: self.graph(each) if isinstance(each, fx.GraphModule) else each
                for name, each in attributes.items()
            },
        )

    def _node(self, node: fx.Node) -> _Node:
        if op_name(node) == "with_effects":
            raise Unstorable("torch does not hand a graph from its cache the tokens that order effects")
        meta = {
            key: each
            for key, each in node.meta.items()
            if key == "val" or key.startswith(OURS) or isinstance(each, _PLAIN)
        }
        meta.pop("stack_trace", None)
        tag = node.meta.get("custom", {}).get(ATTENTION_CALL)
        parts: Any = node.target, node.args, node.kwargs, meta
        target, args, kwargs, meta = fx.node.map_aggregate(parts, self._leaf)
        tag = self._calls.index(tag) if isinstance(tag, Call) else tag
        line, module = self._share(source_line(node)), self._share(module_name(node))
        return _Node(node.op, node.name, target, args, kwargs, meta, tag, line, module)

    def _share(self, described: Any) -> Any:
        return self._shared.setdefault(described, described)

    def _leaf(self, leaf: Any) -> Any:
        if isinstance(leaf, fx.Node):
            return _Result(self._numbers[leaf])
        if isinstance(leaf, OperatorBase):
            return self._share(
                _Op(str(leaf) if isinstance(leaf, OpOverload) else f"higher_order.{leaf.name()}")
            )
        if isinstance(leaf, SYMBOLIC):
            self.symbols = self.symbols or known_of_symbols(leaf.node.shape_env)
            return self._share(_Number(type(leaf), leaf.node.expr))
        if isinstance(leaf, torch.Tensor):
            if leaf.layout != torch.strided or not is_in_memory(leaf):
                raise Unstorable("a tensor is not dense, or its memory is not its value")
            return self._share(
                _Tensor(
                    leaf.dtype,
                    leaf.device,
                    tuple(map(self._leaf, leaf.shape)),
                    tuple(map(self._leaf, leaf.stride())),
                    self._leaf(leaf.storage_offset()),
                    self._leaf(leaf.untyped_storage().nbytes()),
                )
            )
        return leaf


class _Reader:
    def __init__(self, calls: Sequence[Call], renamed: Mapping[str, str], fake_mode: Any) -> None:
        self._calls, self._renamed, self._fake_mode = calls, renamed, fake_mode
        self._made: dict[int, Any] = {}

    def graph(self, described: _Graph) -> fx.GraphModule:
        graph = fx.Graph()
        nodes: list[fx.Node] = []

        def read(leaf: Any) -> Any:
            return nodes[leaf.node] if isinstance(leaf, _Result) else self._leaf(leaf)

        for each in described.nodes:
            target, args, kwargs, meta = fx.node.map_aggregate(
                (each.target, each.args, each.kwargs, each.meta), read
            )
            nodes.append(graph.create_node(each.op, target, args, kwargs, each.name))
            nodes[-1].meta = {**meta, **self._origin(each)}
        attributes = {name: self._leaf(each) for name, each in described.attributes.items()}
        return lazy_graph_module(attributes, graph)

    def _origin(self, node: _Node) -> dict[str, Any]:
        meta: dict[str, Any] = {}
        if node.line:
            path, _, number = self._renamed.get(node.line, node.line).rpartition(":")
            meta["stack_trace"] = f'File "{path}", line {number}'
        if node.module:
            meta["nn_module_stack"] = _module_stack(self._renamed.get(node.module, node.module))
        if isinstance(node.tag, str):
            meta["custom"] = {ATTENTION_CALL: node.tag}
        elif node.tag is not None and self._calls:
            meta["custom"] = {ATTENTION_CALL: self._calls[node.tag]}
        return meta

    def _leaf(self, leaf: Any) -> Any:
        if not isinstance(leaf, _Op | _Number | _Tensor | _Graph):
            return leaf
        if id(leaf) not in self._made:
            self._made[id(leaf)] = self._make(leaf)
        return self._made[id(leaf)]

    def _make(self, leaf: _Op | _Number | _Tensor | _Graph) -> Any:
        if isinstance(leaf, _Graph):
            return self.graph(leaf)
        if isinstance(leaf, _Op):
            return operator.attrgetter(leaf.name)(torch.ops)
        shape_env = self._fake_mode.shape_env
        if isinstance(leaf, _Number):
            return leaf.kind(SymNode(leaf.expression, shape_env, _NUMBERS[leaf.kind], None))
        shape, strides = ([self._leaf(each) for each in sizes] for sizes in (leaf.shape, leaf.strides))
        with self._fake_mode, enable_python_dispatcher(), shape_env.suppress_guards():
            elements = self._leaf(leaf.stored_bytes) // leaf.dtype.itemsize
            memory = torch.empty(elements, dtype=leaf.dtype, device=leaf.device)
            return memory.as_strided(shape, strides, self._leaf(leaf.offset))


@functools.cache
def _module_stack(name: str) -> dict[str, tuple[str, type]]:
    """Only a class's name is reported, and the class itself may not be one that can be imported."""
    return {name: (name, type(name, (), {}))}
