"""The `torch.compile` backend."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

import torch
from torch import fx

from pto_inductor.lowering import composites, jagged
from pto_inductor.lowering.cleanup import clean_up
from pto_inductor.lowering.decompositions import DECOMPOSITIONS, WITH_ATTENTION_WHOLE
from pto_inductor.lowering.graph import Graph
from pto_inductor.machine import Machine
from pto_inductor.options import CAPTURING_MODES, Options
from pto_inductor.report import is_recording, record_fallback
from pto_inductor.runtime import capture, tangents
from pto_inductor.runtime.attention_calls import AttentionCalls, Refused, calls_among, calls_fused_by
from pto_inductor.runtime.failures import Failures
from pto_inductor.runtime.graphs import CompiledGraph
from pto_inductor.runtime.machines import machine_for, target_of
from pto_inductor.runtime.reporting import reported_graph, run_whole
from pto_inductor.runtime.traces import DO_NOT_KEEP, Trace
from pto_inductor.scheduler.training import recompute_scores
from pto_inductor.targets import cpu, npu, settings
from pto_inductor.targets.cpu.frozen import with_frozen
from pto_inductor.torch_private import (
    MissingName,
    aot_module_simplified,
    default_partition,
    static_inputs,
    version_of,
)

Compiled = Callable[..., Any]
_SAVED_FROM = "pto_saved_from"  # in a forward graph's `meta`: how many of its outputs are the caller's
_STATIC = "pto_static"  # likewise: the places of the inputs that seldom move


def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Compiled:
    """Compiles a graph that Dynamo captured."""
    parsed = Options.parse(mode, options)
    devices = [each.device for each in example_inputs if torch.is_tensor(each) and each.device.type == "npu"]
    if "chip" not in (options or {}):
        parsed = dataclasses.replace(
            parsed, chip=npu.chip_of(devices[0]) if devices else settings.current().chip
        )
    # The target is read now: a backward graph is compiled later, perhaps on another thread.
    target = target_of(parsed, settings.current(), devices)
    if target == "cpu":
        cpu.prepare()
    compiler = Compiler(parsed, machine_for(target, parsed), mode in CAPTURING_MODES)
    compiled = compiler.compile(module, example_inputs)
    if parsed.freezing and target == "cpu" and not torch.is_grad_enabled():
        given = zip(module.graph.find_nodes(op="placeholder"), example_inputs, strict=True)
        weights = [at for at, each in enumerate(given) if _is_constant_weight(*each)]
        return torch.compiler.disable(with_frozen(compiled, weights))
    return compiled


def _is_constant_weight(node: fx.Node, given: Any) -> bool:
    """A dense matrix that the graph does not write to. Dynamo's stand-in for it counts such writes."""
    is_matrix = type(given) is torch.nn.Parameter and given.layout == torch.strided and given.dim() > 1
    is_dense = is_matrix and given.is_cpu and (given.is_contiguous() or given.mT.is_contiguous())
    return is_dense and not version_of(node.meta.get("example_value", given))


jagged.let_dynamo_trace(compile_graph)


class Compiler:
    def __init__(self, options: Options, machine: Machine, captures: bool = False) -> None:
        self.options, self.machine, self.captures = options, machine, captures
        self.failures = Failures(options.strict)

    def compile(self, module: fx.GraphModule, example_inputs: Sequence[Any]) -> Compiled:
        calls = AttentionCalls(module)
        while True:
            try:
                fused = self._trace(calls, example_inputs)
            except Refused as refusal:
                refusal.apply()
                if calls.needs_graph_break:
                    return torch.compiler.disable(calls.compiled_again(self.compile))
            except MissingName as error:
                reason = self.failures.excuse(error, "This graph runs in ATen instead.")
                return _reported(calls.as_written().forward, "a whole graph", reason)
            else:
                return torch.compiler.disable(calls.guarded(fused, self.compile))

    def _trace(self, calls: AttentionCalls, example_inputs: Sequence[Any]) -> Compiled:
        parameters = [at for at, each in enumerate(example_inputs) if isinstance(each, torch.nn.Parameter)]
        # A call that is kept whole must not be taken apart further down.
        any_whole = calls.any_whole
        on_meta = any(torch.is_tensor(each) and each.is_meta for each in example_inputs)
        with calls.written_out(), composites.taken_apart(hidden_attention=not any_whole, on_meta=on_meta):
            trace = Trace(calls, self.compile_aten, self._choices())

            def forward_pass(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Compiled:
                if self.captures:
                    module.meta[_STATIC] = static_inputs()
                return trace.forward_pass(module, example_inputs)

            with trace.cached():
                fused = aot_module_simplified(
                    calls.module,
                    example_inputs,
                    fw_compiler=forward_pass,
                    bw_compiler=torch.compiler.disable(trace.backward_pass),
                    partition_fn=functools.partial(self._partition, parameters),
                    decompositions=WITH_ATTENTION_WHOLE if any_whole else DECOMPOSITIONS,
                    keep_inference_input_mutations=True,
                )
        assert trace.forward is not None
        trace.forward.compiled()  # now, since a refusal has the graph traced again
        return tangents.unfilled(fused, example_inputs) if trace.forward.has(tangents.OPTIONAL) else fused

    def _choices(self) -> str:
        """As text that is the same in every process."""
        records = [dataclasses.asdict(self.options), dataclasses.asdict(self.machine), self.captures]
        return json.dumps(records, default=lambda x: sorted(map(str, x)) if isinstance(x, Set) else str(x))

    def _partition(self, parameters: list[int], joint: fx.GraphModule, inputs: Any, **kwargs: Any) -> Any:
        """Splits the joint graph into a forward pass, and a backward pass that recomputes the scores."""
        failure = None
        try:
            recompute_scores(joint, kwargs["num_fwd_outputs"], parameters, self.machine)
        except Exception as error:  # every step of the rewrite leaves a graph that is right
            failure = self.failures.excuse(error, "Attention's backward pass runs in ATen instead.")
        forward, backward = default_partition(joint, inputs, **kwargs)
        forward.meta[_SAVED_FROM] = kwargs["num_fwd_outputs"]
        if tangents.may_go_without(backward):
            forward.meta[tangents.OPTIONAL] = backward.meta[tangents.OPTIONAL] = True
        if failure:  # or a later process would have no warning
            forward.meta[DO_NOT_KEEP] = failure
        return forward, backward

    def compile_aten(
        self, module: fx.GraphModule, example_inputs: Sequence[Any], is_backward: bool = False
    ) -> Compiled:
        """The result takes its inputs as a list."""
        if is_backward and tangents.OPTIONAL in module.meta:
            return tangents.Backward(module, lambda each: self.compile_aten(each, (), is_backward))
        try:
            clean_up(module.graph)
            compiled = CompiledGraph(Graph(module), self.machine, self.options, self.failures, is_backward)
            run: Compiled = compiled
            kernels, reason = set(compiled.traced.kernels.values()), "no kernel takes this attention whole"
        except Exception as error:
            kernels, reason = set(), self.failures.excuse(error, "This graph runs in ATen instead.")
            module.recompile()
            run = _boxed(lambda *inputs: run_whole(module, reason, self.options, inputs))
        fused = {call for kernel in kernels for call in calls_fused_by(kernel.nodes)}
        if unfused := calls_among(module.graph.nodes) - fused:
            if not is_backward:
                raise Refused(unfused, reason)
            run = _refusing(run, Refused(unfused, reason))
        run = self._captured(run, module, is_backward) if self.captures else run
        return reported_graph(run, module, is_backward)

    def _captured(self, run: Compiled, module: fx.GraphModule, is_backward: bool) -> Compiled:
        if not any(device.type == "npu" for device in capture.devices_of(module.graph)):
            return run
        if reason := capture.obstacle(module.graph):
            return _boxed(_reported(lambda *inputs: run(list(inputs)), "graph capture", reason))
        static = [] if is_backward else module.meta[_STATIC]
        excuse = functools.partial(self.failures.excuse, outcome="This graph runs without capture.")
        return capture.Captured(run, module.graph, static, module.meta.get(_SAVED_FROM), excuse)


def _reported(function: Compiled, op: str, reason: str) -> Compiled:
    def run(*inputs: Any) -> Any:
        if is_recording():
            record_fallback(op, reason)
        return function(*inputs)

    return run


def _refusing(backward: Compiled, refusal: Refused) -> Compiled:
    """Its forward pass has already run, so only later calls can keep their attention whole."""

    def run(*inputs: Any) -> Any:
        refusal.apply()
        return backward(list(inputs))

    return _boxed(run)


def _boxed(function: Compiled) -> Compiled:
    def run(inputs: list[Any]) -> Any:
        return function(*inputs)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run
