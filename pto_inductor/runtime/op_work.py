"""What one call of an ATen op has to move and to multiply, from its real arguments and results."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from pto_inductor.report.extents import extent_of, is_strided
from pto_inductor.report.roofline import Work, cube_cycles
from pto_inductor.torch_private import schema_of

Arguments = Mapping[str, Any]  # by the names of the op's schema

# Their result is `results × depth` multiply-adds, and this argument's last dimension is the depth.
_LEFT_FACTOR = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot", "matmul", "_int_mm", "_scaled_mm"), "self"),
    **dict.fromkeys(("_scaled_mm_v2", "_weight_int8pack_mm", "_weight_int4pack_mm"), "self"),
    **dict.fromkeys(("_weight_int4pack_mm_for_cpu", "_weight_int4pack_mm_with_scales_and_zeros"), "self"),
    **dict.fromkeys(("linear", "_sparse_semi_structured_linear"), "input"),
    "_dyn_quant_matmul_4bit": "inp",
    "addmm": "mat1",
    "_addmm_activation": "mat1",
    "baddbmm": "batch1",
    "addmv": "mat",
    "npu_quant_matmul": "x1",
    "npu_weight_quant_batchmatmul": "x",
}
_GROUPED = ("_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2")
_CAUSAL_SPARSE_MODES = (2, 3)  # of the vendor's attention ops
_ATTENTION_GRADIENT = 2.5  # five matmuls for the forward pass's two

_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
_GATHERS = ("index", "_unsafe_index", "index_select", "embedding", "gather", "take")
_SCATTERS = (
    *("index_put_", "_index_put_impl_", "index_copy_", "index_add_", "index_reduce_", "put_"),
    *("scatter_", "scatter_add_", "scatter_reduce_"),
)
_OVERWRITING = ("copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "random_")


def work_of(op: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], result: Any) -> Work | None:
    """None for what launches nothing: a view, an allocation, or arithmetic on sizes."""
    schema = schema_of(op)
    name = schema.name.partition("::")[2] if schema else ""
    given = dict(zip((each.name for each in schema.arguments), args, strict=False)) if schema else {}
    given |= kwargs
    inputs, outputs = list(_tensors((args, tuple(kwargs.values())))), list(_tensors(result))
    changed = [
        tensor
        for each in (schema.arguments if schema else ())
        if each.alias_info and each.alias_info.is_write
        for tensor in _tensors(given.get(each.name))
    ]
    reads = list(map(extent_of, inputs))
    made = [each for each in map(extent_of, outputs) if each.storage not in {read.storage for read in reads}]
    writes = [*map(extent_of, changed), *made]
    if name in _ALLOCATIONS or not any(extent.size for extent in writes):
        return None
    if name in _OVERWRITING or name.endswith("_like") or name.startswith("new_"):
        reads = reads[1:]
    elif name in _GATHERS:
        reads[0] = reads[0].limited(writes[0].size)
    elif name in _SCATTERS:
        values = max(each.numel() for each in inputs[1:]) * inputs[0].itemsize
        reads, writes = reads[1:], [writes[0].limited(values)]
    elif name in _GROUPED and (inputs[0].dim(), inputs[1].dim()) == (2, 3):
        # An expert with no rows is not read. The rows are taken to be spread evenly.
        reads[1] = reads[1].limited(reads[1].size * len(inputs[0]) / len(inputs[1]))
    flops, useful, factor = _matmuls(name, given, outputs) if outputs else (0, 1.0, None)
    cycles = cube_cycles(flops * useful, element_bits(factor.dtype)) if factor is not None else 0
    shapes = tuple(tuple(each.shape) for each in inputs or outputs)
    return Work(tuple(reads), tuple(writes), flops, cycles, shapes)


def element_bits(dtype: torch.dtype) -> int:
    return 4 if "float4" in str(dtype) else 8 * dtype.itemsize


def _tensors(value: Any) -> Iterator[Tensor]:
    if is_strided(value):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


def _matmuls(name: str, given: Arguments, outputs: list[Tensor]) -> tuple[int, float, Tensor | None]:
    """The flops as written, the share of them that no mask throws away, and a factor of the cube's type."""
    if is_strided(left := given.get(_LEFT_FACTOR.get(name, ""))):
        assert left is not None
        per_element = 8 * left.itemsize // element_bits(left.dtype)
        return 2 * outputs[0].numel() * left.shape[-1] * per_element, 1, left
    if name in _COUNTERS:
        multiplications, factor = _COUNTERS[name](given, outputs[0])
        return 2 * multiplications, 1, factor
    if "attention" in name and all(is_strided(given.get(each)) for each in ("query", "key", "value")):
        return *_attention(name, given), given["query"]
    return 0, 1, None


def _grouped(given: Arguments, result: Tensor) -> tuple[int, Tensor]:
    """With two matrices, the groups divide the depth, and each has a result of its own."""
    left, right = given["self"], given["mat2"]
    results = math.prod(result.shape[1:]) if left.dim() == right.dim() == 2 else result.numel()
    return results * left.shape[-1], left


def _vendors_grouped(given: Arguments, result: Tensor) -> tuple[int, Tensor]:
    return sum(each.numel() for each in given["x"]) * result.shape[-1], given["x"][0]


def _convolution(given: Arguments, result: Tensor) -> tuple[int, Tensor]:
    weight = given["weight"]
    positions = given["input"] if given.get("transposed") else result
    return positions.numel() * math.prod(weight.shape[1:]), weight


def _convolution_gradients(given: Arguments, result: Tensor) -> tuple[int, Tensor]:
    multiplications, weight = _convolution(given, given["grad_output"])
    return multiplications * sum(given["output_mask"][:2]), weight


def _summed_batch(given: Arguments, result: Tensor) -> tuple[int, Tensor]:
    return given["batch1"].numel() * result.shape[-1], given["batch1"]


def _recurrent(given: Arguments, result: Tensor) -> tuple[int, Tensor]:
    steps = math.prod(given["input"].shape[:-1])
    return steps * (given["weight0"].numel() + given["weight1"].numel()), given["input"]


def _recurrent_gradients(given: Arguments, result: Tensor) -> tuple[int, Tensor]:
    steps = math.prod(given["input"].shape[:-1])
    return 2 * steps * (given["weight1"].numel() + given["weight2"].numel()), given["input"]


_COUNTERS: dict[str, Callable[[Arguments, Tensor], tuple[int, Tensor]]] = {
    **dict.fromkeys(_GROUPED, _grouped),
    "npu_grouped_matmul": _vendors_grouped,
    **dict.fromkeys(("convolution", "_convolution", "convolution_overrideable"), _convolution),
    **dict.fromkeys(("convolution_backward", "convolution_backward_overrideable"), _convolution_gradients),
    "addbmm": _summed_batch,
    "mkldnn_rnn_layer": _recurrent,
    "mkldnn_rnn_layer_backward": _recurrent_gradients,
}


def _attention(name: str, given: Arguments) -> tuple[int, float]:
    query, key, value = given["query"], given["key"], given["value"]
    layout = given.get("input_layout")  # of the vendor's ops, as in "BSND". T stands for packed tokens
    axis = max(layout.find("S"), 0) if isinstance(layout, str) else -2
    queries, keys = query.shape[axis], key.shape[axis]
    flops = 2 * query.numel() * keys * (1 + value.numel() / max(key.numel(), 1))
    if "backward" in name or "grad" in name:
        flops *= _ATTENTION_GRADIENT
    mode = given.get("sparse_mode")
    if not (given.get("is_causal") or mode in _CAUSAL_SPARSE_MODES) or not flops:
        return int(flops), 1
    side = min(queries, keys)
    if mode == _CAUSAL_SPARSE_MODES[1]:  # the last query sees every key
        return int(flops), side * (keys - side / 2) / (queries * keys)
    return int(flops), side * (queries - side / 2) / (queries * keys)
