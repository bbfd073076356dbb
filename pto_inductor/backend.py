"""The `torch.compile` backend."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from pto_inductor import runtime
from pto_inductor.lowering.attention import replace_attention
from pto_inductor.lowering.cleanup import clean_up
from pto_inductor.lowering.decompositions import DECOMPOSITIONS
from pto_inductor.lowering.graph import Graph
from pto_inductor.lowering.npu_attention import replace_npu_attention
from pto_inductor.options import Options
from pto_inductor.report import is_recording, record_fallback
from pto_inductor.scheduler.grouping import group, join_prologues, recompute_scores
from pto_inductor.targets import cpu, settings
from pto_inductor.torch_private import aot_module_simplified, default_partition
from pto_inductor.wrapper import write_wrapper

Compiled = Callable[..., Any]


def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Compiled:
    """Compiles a graph that Dynamo captured."""
    parsed = Options.parse(mode, options)
    # The target is read now: a backward graph is compiled later, perhaps on another thread.
    on_cpu = _runs_on_cpu(parsed, example_inputs)
    compile_aten = functools.partial(_compile_aten_graph, options=parsed, on_cpu=on_cpu)
    if on_cpu:
        cpu.prepare()
    _write_out_attention(module)
    compiled = aot_module_simplified(
        module,
        example_inputs,
        fw_compiler=compile_aten,
        bw_compiler=torch.compiler.disable(lambda *args: torch.compiler.disable(compile_aten(*args))),
        partition_fn=functools.partial(_partition, strict=parsed.strict),
        decompositions=DECOMPOSITIONS,
        keep_inference_input_mutations=True,
    )
    return torch.compiler.disable(compiled)


def _runs_on_cpu(options: Options, inputs: Sequence[Any]) -> bool:
    target = settings.current().target if options.target == "auto" else options.target
    if target == "auto":
        return not any(isinstance(each, torch.Tensor) and each.device.type == "npu" for each in inputs)
    return target == "cpu"


def _write_out_attention(module: fx.GraphModule) -> None:
    for each in module.modules():  # a checkpointed region is a graph of its own
        if isinstance(each, fx.GraphModule):
            replaced = [replace_attention(node) or replace_npu_attention(node) for node in each.graph.nodes]
            if any(replaced):
                each.recompile()


def _partition(joint: fx.GraphModule, inputs: Any, *, strict: bool, **kwargs: Any) -> Any:
    """Splits the joint graph into a forward pass, and a backward pass that recomputes the scores."""
    try:
        recompute_scores(joint, kwargs["num_fwd_outputs"])
    except Exception as error:  # every step of the rewrite leaves a graph that is right
        if strict:
            raise
        runtime.warn_of_failure("Attention's backward pass", error)
    return default_partition(joint, inputs, **kwargs)


def _compile_aten_graph(
    module: fx.GraphModule, example_inputs: Sequence[Any], *, options: Options, on_cpu: bool
) -> Compiled:
    try:
        clean_up(module.graph)
        graph = Graph(module)
        grouping = group(graph, weigh_cpu_cost=on_cpu and not options.pins_plan)
        join_prologues(grouping, options, for_chip=not on_cpu)
        return write_wrapper(grouping, options)
    except Exception as error:
        if options.strict:
            raise
        runtime.warn_of_failure("This graph", error)
        return _in_aten(module, runtime.describe_failure(error))


def _in_aten(module: fx.GraphModule, reason: str) -> Compiled:
    module.recompile()

    def run(inputs: list[Any]) -> Any:
        if is_recording():
            record_fallback("a whole graph", reason)
        return module(*inputs)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run
