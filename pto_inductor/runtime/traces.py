"""Keeps what AOTAutograd traced in torch's own cache, so that a later process need not trace it again.

An entry holds ATen graphs, and they are compiled in the same way whether traced or loaded. Torch's
key leaves the backend out, so a tag adds our code and whatever else of ours has a say in the trace.
"""

from __future__ import annotations

import contextlib
import contextvars
import sys
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from pto_inductor import cache
from pto_inductor.lowering.nodes import module_name, source_line
from pto_inductor.report.extents import is_strided
from pto_inductor.runtime.attention_calls import AttentionCalls
from pto_inductor.runtime.stored_graphs import OURS, StoredGraph, Unstorable
from pto_inductor.runtime.stored_groupings import TRACE_DIGEST
from pto_inductor.torch_private import (
    BypassCache,
    DisableAutocast,
    OutputCode,
    autograd_cache,
    autograd_cache_folder,
    donate_nothing,
    is_composite,
    is_traceable_wrapper_subclass,
    overloads_of,
)

Run = Callable[[list[Any]], Any]
Compile = Callable[[fx.GraphModule, Sequence[Any], bool], Run]

DO_NOT_KEEP = "pto_do_not_keep"  # in a graph's `meta`: why a later process must trace it again
_VERSIONED = ("aten", "prims", "npu", "_c10d_functional")  # ops whose code changes only with a version
_compiling = threading.RLock()
# Torch hands a loaded entry nothing of ours.
_current: contextvars.ContextVar[Trace | None] = contextvars.ContextVar("trace", default=None)


class Trace:
    """One run of AOTAutograd on a graph of Dynamo's, whose attention is written out."""

    def __init__(self, calls: AttentionCalls, compile_aten: Compile, choices: str) -> None:
        """`choices` stands for the options and the machine."""
        self.calls, self.compile_aten = calls.tagged, compile_aten
        self.forward: Pass | None = None
        nodes = list(calls.nodes())
        self._functions = {node.target for node in nodes if _is_ours(node.target)}
        # The user's lines and modules may change while the graph does not, so the key only numbers them.
        origins = [name for node in nodes for name in (source_line(node), module_name(node)) if name]
        self.names = {name: number for number, name in enumerate(dict.fromkeys(origins))}
        folder = autograd_cache_folder()
        is_described = all(map(_key_describes, nodes)) and _inputs_are_apart(calls.module)
        self._is_kept = folder is not None and cache.is_own(folder) and is_described
        self.tag = cache.digest(
            cache.code_digest(),
            getattr(sys.modules.get("torch_npu"), "__version__", ""),
            choices,
            repr(calls.refusals),
            repr([self.names[name] for name in origins]),
            "" if self._is_kept else uuid.uuid4().hex,  # `aot_compile` saves an entry all the same
        )

    @contextlib.contextmanager
    def cached(self) -> Iterator[None]:
        """Inside the block, AOTAutograd looks the graph up, and saves it on a miss."""
        token = _current.set(self)
        try:
            with autograd_cache(f"pto_inductor-{self.tag}", self._functions, self._is_kept):
                yield
        finally:
            _current.reset(token)

    def forward_pass(self, module: fx.GraphModule, example_inputs: Sequence[Any]) -> Pass:
        donate_nothing()
        self.forward = Pass(module, self, is_backward=False)
        return self.forward

    def backward_pass(self, module: fx.GraphModule, example_inputs: Sequence[Any]) -> Run:
        return torch.compiler.disable(Pass(module, self, is_backward=True))


class Pass(OutputCode):
    """A forward or backward graph, as torch saves it. It is compiled when it is first needed."""

    def __init__(self, module: fx.GraphModule, trace: Trace, is_backward: bool) -> None:
        self._module: Any = module
        self._meta = {key: each for key, each in module.meta.items() if key.startswith(OURS)}
        self._compile, self._calls, self._names = trace.compile_aten, trace.calls, trace.names
        self._is_backward, self._tag, self._code = is_backward, trace.tag, cache.code_digest()
        self._run: Run | None = None
        self._boxed_call = True

    def __call__(self, inputs: list[Any]) -> Any:
        return (self._run or self.compiled())(inputs)

    def has(self, key: str) -> bool:
        return key in self._meta

    def compiled(self) -> Run:
        with _compiling, torch.no_grad(), DisableAutocast():
            self._run = self._run or self._compile(self._module, (), self._is_backward)
        return self._run

    def prepare_for_serialization(self) -> None:
        """Torch calls this on a copy."""
        if DO_NOT_KEEP in self._meta:
            raise BypassCache(self._meta[DO_NOT_KEEP])
        try:
            stored = StoredGraph(self._module, self._calls)
        except Unstorable as error:
            raise BypassCache(str(error)) from error
        self._meta[TRACE_DIGEST] = self._module.meta[TRACE_DIGEST] = cache.digest(self._tag, stored.digest())
        self._module, self._calls = stored, []

    def post_compile(self, example_inputs: Sequence[Any], *unused: Any) -> None:
        """Torch calls this on an entry that it has loaded. One from `aot_compile` comes outside any trace."""
        if self._code != cache.code_digest():
            raise RuntimeError(
                "This function was saved by another version of pto_inductor. Compile it again."
            )
        renamed = {}
        if trace := _current.get():
            self._compile, self._calls = trace.compile_aten, trace.calls
            renamed = dict(zip(self._names, trace.names, strict=True))
            if not self._is_backward:
                trace.forward = self
        self._module = self._module.restored(self._calls, renamed, example_inputs)
        self._module.meta.update(self._meta)


def _is_ours(target: Any) -> bool:
    return str(getattr(target, "__module__", "")).startswith("pto_inductor.")


def _key_describes(node: fx.Node) -> bool:
    """Torch's key names a user's op or subclass, but not the code that tracing runs for it."""
    example = node.meta.get("example_value")
    tensors = list(filter(torch.is_tensor, example if isinstance(example, tuple | list) else [example]))
    if any(map(is_traceable_wrapper_subclass, tensors)) or (node.op == "get_attr" and tensors):
        return False
    users_ops = [op for op in overloads_of(node.target) if op.namespace not in _VERSIONED]
    has_gradient = any(each.requires_grad for each in tensors)
    return node.op != "call_module" and not any(has_gradient or is_composite(op) for op in users_ops)


def _inputs_are_apart(module: fx.GraphModule) -> bool:
    """Torch's key does not say which inputs share memory, but a write to one is traced to reach the rest."""
    examples = (node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder"))
    storages = [each.untyped_storage() for each in examples if is_strided(each)]
    return len(set(storages)) == len(storages)
