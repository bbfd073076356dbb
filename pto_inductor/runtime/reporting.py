"""Stand-ins for what a wrapper calls, which also tell the open reports. They run only while one is open."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx

from pto_inductor import report
from pto_inductor.chip import CHIPS
from pto_inductor.lowering.nodes import base_of, display_name, module_name, op_name, source_line
from pto_inductor.options import Options
from pto_inductor.report.extents import Extent, extent_of
from pto_inductor.report.recording import current_origin, launches_so_far
from pto_inductor.report.roofline import Work, cube_cycles
from pto_inductor.runtime.assumed import note_result
from pto_inductor.runtime.attention_calls import why_whole
from pto_inductor.runtime.machines import target_of
from pto_inductor.runtime.op_work import element_bits, work_of
from pto_inductor.scheduler.bounds import live_range
from pto_inductor.scheduler.form import Form, Operand
from pto_inductor.scheduler.host_helpers import mask_offset
from pto_inductor.scheduler.recognition.fusion import Fusion
from pto_inductor.scheduler.sizes import Sizes, are_large, flops, measure
from pto_inductor.scheduler.symbols import evaluate, extent
from pto_inductor.scheduler.training.kept import KEPT
from pto_inductor.targets import settings

_SAMPLED_ROWS = 64
_NO_REASON = "generated kernels do not stand for this op"


def record_target(options: Options, inputs: Sequence[Any]) -> None:
    devices = [each.device for each in inputs if isinstance(each, Tensor)]
    if target_of(options, settings.current(), devices) != "cpu":
        report.record_chip(CHIPS[options.chip], all(each.type != "meta" for each in devices))


def reported_op(
    node: fx.Node, function: Callable[..., Any], reason: str | None, has_device: bool
) -> Callable[..., Any]:
    """Without a reason, an op is listed only if it launches something.

    `has_device` says that the graph is not all on the CPU. What it does there then costs the chip nothing.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        result, work = _with_work(node.target, function, args, kwargs)
        note_result(op_name(node), args, result)
        if has_device and isinstance(result, Tensor) and result.is_cpu:
            work = None
        if reason or work:
            why = why_whole(node) or reason or _NO_REASON
            fallback = report.record_fallback(display_name(node), why, source_line(node))
            if work:
                report.record_op(fallback, work)
        return result

    return call


def _with_work(op: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, Work | None]:
    """An op that launches `pl` kernels costs what they do."""
    before = launches_so_far()
    result = function(*args, **kwargs)
    return result, work_of(op, args, kwargs, result) if launches_so_far() == before else None


class ReportedGraph(fx.Interpreter):
    """Runs a graph in ATen, and charges all of its ops to one fallback."""

    def __init__(self, module: fx.GraphModule, fallback: report.Fallback) -> None:
        super().__init__(module)
        self.extra_traceback = False  # an error stays the one that eager raises
        self._fallback = fallback

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        result, work = _with_work(target, target, args, kwargs)
        if work:
            report.record_op(self._fallback, work)
        return result


def run_whole(module: fx.GraphModule, reason: str, options: Options, inputs: Sequence[Any]) -> Any:
    if not report.is_recording():
        return module(*inputs)
    record_target(options, inputs)
    return ReportedGraph(module, report.record_fallback("a whole graph", reason)).run(*inputs)


def reported_graph(
    run: Callable[[list[Any]], Any], module: fx.GraphModule, is_backward: bool
) -> Callable[[list[Any]], Any]:
    """Counts the graph, and the scores and logits among what it saves."""
    outputs: Any = module.graph.output_node().args[0]
    bases = {base_of(each): at for at, each in enumerate(outputs) if isinstance(each, fx.Node)}
    tagged = {at: (node.meta[KEPT], source_line(node)) for node, at in bases.items() if KEPT in node.meta}

    def call(inputs: list[Any]) -> Any:
        results = run(inputs)
        if report.is_recording():
            kept = [
                report.Kept(what, reason, line, results[at].untyped_storage().nbytes())
                for at, ((what, reason), line) in tagged.items()
            ]
            report.record_graph(key, is_backward, [] if is_backward else kept)
        return results

    key = object()  # the report must not keep the graph alive
    call._boxed_call = True  # type: ignore[attr-defined]
    return call


def record_copy(target: Tensor, source: Tensor | None, reason: str, line: str | None = None) -> None:
    """Without a source, the target is filled with zeros."""
    op = "aten.zero_" if source is None else "aten.copy_"
    reads = () if source is None else (extent_of(source),)
    shape = tuple((target if source is None else source).shape)
    fallback = report.record_fallback(
        op, reason, line or (current_origin() or "").rpartition(", ")[2] or None
    )
    report.record_op(fallback, Work(reads, (extent_of(target),), shapes=(shape,)))


def reported_copy(
    function: Callable[..., Tensor], reason: str, node: fx.Node | None
) -> Callable[..., Tensor]:
    """For a function that returns its first argument, or a copy of it."""

    def call(tensor: Tensor, *layout: Any) -> Tensor:
        result = function(tensor, *layout)
        if result is not tensor:
            record_copy(result, tensor, reason, source_line(node) if node else None)
        return result

    return call


def reported_launcher(fusion: Fusion, launcher: Callable[..., Any]) -> Callable[..., Any]:
    form = fusion.form

    def call(*args: Any) -> Any:
        tensors, scalars = args[: len(form.operands)], args[len(form.operands) :]
        with report.record_group(origin_of(fusion)) as group:
            results = launcher(*args)
            shapes = tuple(tuple(tensor.shape) for tensor in tensors)
            sizes = measure(form, shapes)
            written = flops(form, sizes)
            cycles = written and cube_cycles(written * _live_share(form, sizes, scalars), _factor_bits(form))
            touched = {
                each: _touched(form, sizes, each, tensor)
                for each, tensor in zip(form.operands, tensors, strict=True)
            }
            given = zip(form.outputs, results, strict=True)
            writes = tuple(
                touched.pop(each.target) if each.target else extent_of(result) for each, result in given
            )
            reads = tuple(touched.values())
            group.work = Work(reads, writes, written, cycles, shapes)
        return results

    return call


def _touched(form: Form, sizes: Sizes, operand: Operand, tensor: Tensor) -> Extent:
    """Of a tensor that tables pick from, only so much is read as they can pick."""
    if not operand.tables:
        return extent_of(tensor)
    entries = sizes.batch // dict(sizes.repeats).get(operand.name, 1)
    plane = math.prod(sizes[axis] // operand.grain(axis) for axis in form.plane(operand) if axis)
    return extent_of(tensor).limited(entries * plane * tensor.itemsize)


def origin_of(fusion: Fusion) -> str | None:
    """The module and the line of its first matmul, or else of its result."""
    matmuls = [node for node in fusion.nodes if display_name(node).endswith("mm")]
    nodes = [*matmuls, fusion.results[0].value.origin, *fusion.nodes]
    node = next(filter(source_line, nodes), None)
    return ", ".join(filter(None, [module_name(node), source_line(node)])) if node else None


def _factor_bits(form: Form) -> int:
    """The cube multiplies in the wider of two types. Products that a kernel rounds count by their loads."""
    contractions = (*form.stages.early, *form.stages.late)
    loaded = [factor for each in contractions for factor in each.args if factor.op == "load"]
    return max(element_bits(factor.dtype) for factor in loaded or contractions[0].args)


def _live_share(form: Form, sizes: Sizes, scalars: Sequence[float]) -> float:
    """Of the scores, those that a mask of index arithmetic leaves: half of them, for causal attention."""
    if not form.stages.late or not (live := _live_range(form, are_large(form, scalars))):
        return 1
    numbers: dict[str, Any] = dict(zip((each.name for each in form.scalars), scalars, strict=True))
    numbers |= {extent(form, axis).length: length for axis, length in sizes.lengths}
    for axis in form.batch:
        numbers |= {extent(form, axis).start: 0, extent(form, axis).length: 1}
    for name, offset in live.offsets.items():
        rounded = mask_offset(evaluate(offset, numbers))
        numbers |= {f"{name}_ahead": max(rounded, 0), f"{name}_behind": max(-rounded, 0)}
    held, length, shares = extent(form, form.held), sizes[form.streamed], []
    for sample in range(_SAMPLED_ROWS):
        numbers |= {held.start: math.floor((sample + 0.5) * sizes[form.held] / _SAMPLED_ROWS), held.count: 1}
        first = 0 if live.first is None else max(0, evaluate(live.first, numbers))
        end = length if live.last is None else min(length, evaluate(live.last, numbers) + 1)
        shares.append(max(0, end - first) / length)
    return statistics.mean(shares)


_live_range = functools.lru_cache(maxsize=64)(live_range)
