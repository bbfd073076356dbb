"""Every private name of torch that we use, and what serves where a release of torch lacks it.

A name is looked up when it is first imported from here. If it is missing and has no substitute, using it
raises `MissingName`: that costs the feature that needs it, and never an import.
"""

from __future__ import annotations

import contextlib
import functools
import pkgutil
import types
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import sympy
import torch


class MissingName(RuntimeError):
    """This release of torch lacks a private name."""


def as_strided_from(tensor: torch.Tensor, shape: Any, strides: Any, offset: int) -> torch.Tensor:
    """A view whose offset counts from the tensor's own."""
    return tensor.as_strided(shape, strides, tensor.storage_offset() + offset)


def _empty_strided_cpu(shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


def _is_contiguous_or_false(tensor: torch.Tensor) -> bool:
    known, expected = _find("statically_known_true"), 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if not known(size == 1) and not known(stride == expected):
            return False
        expected = expected * size
    return True


def _optimization_hint(size: Any) -> int:
    return size if isinstance(size, int) else _symbol_hint(size.node.shape_env, size.node.expr)


def _symbol_hint(shape_env: Any, expression: Any) -> int:
    hint = shape_env.size_hint(expression, allow_none=True)
    return 8192 if hint is None else int(hint)  # torch's own guess for a size that depends on data


@functools.cache
def _cpu_capabilities() -> dict[str, Any]:
    """Linux has the same names for the instructions. Elsewhere none is known."""
    path = Path("/proc/cpuinfo")
    lines = [line.partition(":") for line in (path.read_text() if path.exists() else "").splitlines()]
    facts = {name.strip(): text.strip() for name, _, text in lines}
    instructions = facts.get("flags", facts.get("Features", "")).split()
    return {"cpu_name": facts.get("model name", ""), **dict.fromkeys(instructions, True)}


_SHAPES = "torch.fx.experimental.symbolic_shapes"
_PLACES = {
    # Tracing.
    "aot_module_simplified": "functorch.compile:aot_module_simplified",
    "partitioners": "torch._functorch.partitioners",
    "InputMutationAOTOutput": "torch._functorch._aot_autograd.descriptors:InputMutationAOTOutput",
    "TransformGetItemToIndex": "torch._dynamo._trace_wrapped_higher_order_op:TransformGetItemToIndex",
    "enable_python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
    "unset_fake_temporarily": "torch._subclasses.fake_tensor:unset_fake_temporarily",
    "is_traceable_wrapper_subclass": "torch.utils._python_dispatch:is_traceable_wrapper_subclass",
    "is_any_autocast_enabled": "torch._C:_is_any_autocast_enabled",
    "DisableAutocast": "torch._C:_DisableAutocast",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "set_fullgraph_count": "torch._C:_dynamo.eval_frame.set_fullgraph_compiled_frame_count",
    "tracing_context": "torch._guards:TracingContext.get",
    "is_zero_tensor": "torch:_is_zerotensor",
    "parse_to": "torch._C:_nn._parse_to",
    "current_translator": "torch._dynamo.symbolic_convert:InstructionTranslator.current_tx",
    "jagged_ops": "torch.nested._internal.ops",
    "nested_view": "torch.nested._internal.nested_tensor:nested_view_from_values_offsets_lengths",
    # Keeping traces.
    "OutputCode": "torch._inductor.output_code:OutputCode",
    "BypassCache": "torch._functorch._aot_autograd.autograd_cache:BypassAOTAutogradCache",
    "autograd_config": "torch._functorch.config",
    "inductor_config": "torch._inductor.config",
    "codecache": "torch._inductor.codecache",
    "inductor_folder": "torch._inductor.runtime.cache_dir_utils:cache_dir",
    "tracing_context_or_none": "torch._guards:TracingContext.try_get",
    "lazy_graph_module": "torch.fx._lazy_graph_module:_LazyGraphModule",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "ShapeEnv": f"{_SHAPES}:ShapeEnv",
    "SymNode": "torch.fx.experimental.sym_node:SymNode",
    # Ops, and the dispatcher.
    "OperatorBase": "torch._ops:OperatorBase",
    "OpOverload": "torch._ops:OpOverload",
    "OpOverloadPacket": "torch._ops:OpOverloadPacket",
    "run_with_rng_state": "torch._prims.rng_prims:run_with_rng_state",
    "safe_softmax": "torch:_safe_softmax",
    "DispatchKey": "torch._C:DispatchKey",
    "registered_at": "torch._C:_dispatch_get_registrations_for_dispatch_key",
    "has_kernel": "torch._C:_dispatch_has_kernel_for_dispatch_key",
    # Symbolic sizes.
    "FloorDiv": "torch.utils._sympy.functions:FloorDiv",
    "PythonPrinter": "torch.utils._sympy.printers:PythonPrinter",
    "free_symbols": f"{_SHAPES}:free_symbols",
    "free_unbacked_symbols": f"{_SHAPES}:free_unbacked_symbols",
    "statically_known_true": f"{_SHAPES}:statically_known_true",
    "optimization_hint": f"{_SHAPES}:optimization_hint",
    "symbol_hint": f"{_SHAPES}:ShapeEnv.optimization_hint",
    "is_contiguous_or_false": "torch._prims_common:is_contiguous_or_false",
    # Running.
    "DisableTorchFunction": "torch._C:DisableTorchFunction",
    "extension_file": "torch._C:__file__",
    "cpu_capabilities": "torch.cpu:get_capabilities",
    "empty_strided_cpu": "torch._C:_dynamo.guards._empty_strided_cpu",
    "reinterpret_tensor": "torch._C:_dynamo.guards._reinterpret_tensor",
    "TensorGuards": "torch._C:_dynamo.guards.TensorGuards",
    "record_function": "torch._C:_profiler._RecordFunctionFast",
    "is_profiling": "torch._C:_autograd._profiler_enabled",
    "has_storage": "torch._C:_has_storage",
    "storage_use_count": "torch._C:_storage_Use_Count",
}
_SUBSTITUTES = {
    "OutputCode": object,
    "tracing_context_or_none": lambda: None,
    "lazy_graph_module": torch.fx.GraphModule,
    "OpOverload": type(torch.ops.aten.add.Tensor),
    "optimization_hint": _optimization_hint,
    "symbol_hint": _symbol_hint,
    "is_contiguous_or_false": _is_contiguous_or_false,
    "DisableTorchFunction": contextlib.nullcontext,
    "set_fullgraph_count": lambda count: count,
    "has_kernel": lambda name, key: False,
    "extension_file": None,
    "cpu_capabilities": _cpu_capabilities,
    "empty_strided_cpu": _empty_strided_cpu,
    "reinterpret_tensor": as_strided_from,
    "TensorGuards": lambda *tensors, **layouts: types.SimpleNamespace(check=lambda *tensors: False),
    "record_function": torch.profiler.record_function,
    "is_profiling": lambda: False,
}


def __getattr__(name: str) -> Any:
    if name not in _PLACES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _find(name)


@functools.cache
def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(_PLACES[name])
    except (ImportError, AttributeError):
        return _SUBSTITUTES[name] if name in _SUBSTITUTES else _missing(_PLACES[name])


def _missing(place: str) -> type:
    """A class, so that `isinstance` can be asked of it."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise MissingName(f"torch {torch.__version__} has no {place.replace(':', '.')}")

    return type("Refusing", (type,), {"__call__": refuse, "__getattr__": refuse})("Missing", (), {})


def dual_level() -> int:
    """Of forward-mode differentiation: -1 outside any."""
    return getattr(torch.autograd.forward_ad, "_current_level", 0)


def schema_of(op: Any) -> Any:
    """None for anything but one overload of an op."""
    return getattr(op, "_schema", None) if isinstance(op, _find("OpOverload")) else None


def overloads_of(target: Any) -> list[Any]:
    """Those that a node's target may come to, if it is an op."""
    if isinstance(target, _find("OpOverloadPacket")):
        return [getattr(target, name) for name in target.overloads()]
    return [target] if isinstance(target, _find("OpOverload")) else []


def is_composite(op: Any) -> bool:
    """Whether tracing records the ops that it calls, in its place."""
    return op.has_kernel_for_dispatch_key(_find("DispatchKey").CompositeImplicitAutograd)


def quickest_call(op: Any) -> Any:
    """What calls an op with the least Python in between."""
    return getattr(op, "_op", op) if isinstance(op, _find("OpOverload")) else op


@contextlib.contextmanager
def traced_as(op: Any, key: str, function: Callable[..., Any]) -> Iterator[None]:
    """Inside the block, tracing calls `function` for an op's kernel at a dispatch key. Eager never does."""
    before = dict(op.py_kernels)
    op.py_kernels[getattr(_find("DispatchKey"), key)] = function
    op._dispatch_cache.clear()
    try:
        yield
    finally:
        op.py_kernels = before
        op._dispatch_cache.clear()


@contextlib.contextmanager
def outside_fullgraph() -> Iterator[None]:
    """While a function runs that was compiled with `fullgraph=True`, Dynamo otherwise compiles no other."""
    before = _find("set_fullgraph_count")(-1)
    try:
        yield
    finally:
        _find("set_fullgraph_count")(before)


def backend_being_traced_for() -> Any:
    """The function that will get the graph that Dynamo is tracing on this thread, or None."""
    try:
        backend = _find("current_translator")().output.compiler_fn
    except (AttributeError, MissingName):
        return None
    while inner := getattr(backend, "_torchdynamo_orig_backend", getattr(backend, "compiler_fn", None)):
        backend = inner
    return backend


def divert_jagged_sdpa(function: Callable[..., Any]) -> None:
    """SDPA on jagged tensors will call `function`, with torch's implementation ahead of its arguments."""
    with contextlib.suppress(AttributeError, MissingName):
        ops = _find("jagged_ops")
        original = ops.jagged_scaled_dot_product_attention
        ops.jagged_scaled_dot_product_attention = functools.partial(function, original)


def nested_like(values: torch.Tensor, like: Any) -> torch.Tensor:
    """Packed values as a jagged tensor with another's offsets, and what that one knows of their lengths."""
    known = {"min_seqlen": like._maybe_min_seqlen, "max_seqlen": like._maybe_max_seqlen}
    return _find("nested_view")(values, like.offsets(), None, **known)


def static_inputs() -> list[int]:
    """The places of parameters, buffers and tensors marked static, among the inputs of the graph in hand."""
    return list(_find("tracing_context")().fw_metadata.static_input_indices)


def donate_nothing() -> None:
    """Torch refuses `retain_graph` if a backward pass may overwrite what was saved. Ours never does."""
    if metadata := getattr(_find("tracing_context_or_none")(), "fw_metadata", None):
        metadata.bw_donated_idxs = []


def autograd_cache_folder() -> Path | None:
    """Where AOTAutograd's cache is, if this release lets it hold a backend's own results."""
    if torch.__version__ < "2.13" or _find("OutputCode") is object:
        return None
    try:
        return Path(_find("inductor_folder")())
    except (OSError, MissingName):
        return None


@contextlib.contextmanager
def autograd_cache(tag: str, functions: Iterable[Any], enabled: bool) -> Iterator[None]:
    """Inside the block, `tag` is part of the cache's key, and stands for the code of `functions`."""
    if autograd_cache_folder() is None:
        yield
        return
    # An entry holds both passes, and a backward pass that torch asks for later would miss these settings.
    switches = ("force_autograd_cache", "bundled_autograd_cache", "force_non_lazy_backward_lowering")
    inductor = _find("inductor_config")
    public: Any = torch.compiler.config
    vouched = {f"{each.__module__}.{each.__name__}": tag for each in functions}
    with (
        _find("autograd_config").patch(dict.fromkeys(switches if enabled else (), True)),
        inductor.patch(
            unsafe_marked_cacheable_functions=inductor.unsafe_marked_cacheable_functions | vouched
        ),
        public.patch(cache_key_tag=public.cache_key_tag + tag),
        _without_inductors_backends(),
    ):
        yield


@contextlib.contextmanager
def _without_inductors_backends() -> Iterator[None]:
    """They have no say in our traces. The key would import them, or change once Inductor has done so."""
    names = vars(_find("codecache"))
    blanks = {
        "init_backend_registration": lambda: None,
        "custom_backend_passes": {},
        "custom_backend_codegen_configs": {},
    }
    before = {name: names[name] for name in blanks if name in names}
    names.update({name: blanks[name] for name in before})
    try:
        yield
    finally:
        names.update(before)


def known_of_symbols(shape_env: Any) -> dict[str, Any]:
    """Their first values, and what tracing has learnt about them."""
    names = (
        "backed_var_to_val",
        "var_to_hint_override",
        "var_to_range",
        "replacements",
        "divisible",
        "axioms",
    )
    guards = [types.SimpleNamespace(expr=guard.expr) for guard in shape_env.guards]  # without their frames
    return {"guards": guards} | {name: getattr(shape_env, name) for name in (*names, "size_like")}


def fake_mode_knowing(known: dict[str, Any], hints: dict[Any, int | None]) -> Any:
    """One for tensors over symbols of which that is known, and whose first values are now `hints`."""
    shape_env = _find("ShapeEnv")()
    vars(shape_env).update(known)
    values = shape_env.backed_var_to_val
    values.update(
        {symbol: sympy.Integer(hint) for symbol, hint in hints.items() if symbol in values and hint}
    )
    return _find("FakeTensorMode")(shape_env=shape_env)


def version_of(tensor: torch.Tensor) -> int:
    """How often torch has seen a tensor change. It does not count for one made in inference mode."""
    return 0 if tensor.is_inference() else tensor._version


def storage_users(storage: torch.UntypedStorage) -> int:
    return _find("storage_use_count")(storage._cdata)


def default_partition(joint: torch.fx.GraphModule, inputs: Any, **options: Any) -> Any:
    """Splits a joint graph where autograd did, saving what crosses."""
    partitioners = _find("partitioners")
    if hasattr(partitioners, "_has_tag_is_forward") or partitioners.has_recomputable_ops(joint):
        # Under a checkpoint, older releases would merge the backward pass's own scores with the forward's.
        with partitioners.config.patch(cse=False):
            return partitioners.default_partition(joint, inputs, **options)
    # In older releases the forward pass is only what its outputs need, so a node added there to be saved
    # would move to the backward pass. They also go by `tensor_meta`, which added nodes lack.
    forward: dict[torch.fx.Node, None] = {}
    for node in joint.graph.nodes:
        is_later = node.op == "output" or partitioners._is_tangent(node)
        is_later = is_later or "backward" in node.meta.get("partitioner_tag", "")
        if not is_later and all(each in forward for each in node.all_input_nodes):
            forward[node] = None
    tensors, sizes = [], [node for node in forward if partitioners.is_sym_node(node)]
    for node in forward:
        readers = [user for user in node.users if user not in forward]
        if isinstance(node.meta.get("val"), torch.Tensor):
            if all(map(partitioners.is_sym_node, readers)):
                sizes += readers
            else:
                tensors.append(node)
    return partitioners._extract_fwd_bwd_modules(
        joint, tensors, list(dict.fromkeys(sizes)), num_fwd_outputs=options["num_fwd_outputs"]
    )
