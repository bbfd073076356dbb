"""From a kernel's Python function to verified IR."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any

from pto_inductor.errors import KernelError, LimitError
from pto_inductor.ir.addresses import place_tiles
from pto_inductor.ir.literals import round_literals
from pto_inductor.ir.mutex_ids import assign_mutex_ids
from pto_inductor.ir.nodes import Kernel, walk
from pto_inductor.ir.revisions import Revision
from pto_inductor.ir.rewrite import prune, variables_read
from pto_inductor.ir.saturation import apply_saturation
from pto_inductor.ir.types import DType
from pto_inductor.ir.verify import verify
from pto_inductor.language import values
from pto_inductor.language.builder import Builder
from pto_inductor.language.decorators import PipelineConfig
from pto_inductor.language.parameters import Parameter, ir_params
from pto_inductor.language.source import Definition, visible_names
from pto_inductor.language.spelling import check_annotations, check_pipeline
from pto_inductor.language.statements import FunctionParser
from pto_inductor.language.threads import GRID_PARAMETERS, across_grid


@dataclass(frozen=True)
class Source:
    """All that parsing needs, apart from what a launch chooses."""

    name: str
    function: FunctionType
    definition: Definition
    captured: dict[str, Any]
    auto_mutex: bool
    pipeline: PipelineConfig | None
    revision: Revision
    threads: tuple[int, int, int] | None = None  # of each thread block, if it is a SIMT kernel

    @property
    def signature(self) -> inspect.Signature:
        own = inspect.signature(self.function)
        grid = [
            inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY, annotation=DType.INT64)
            for name in (GRID_PARAMETERS if self.threads else ())
        ]
        return own.replace(parameters=[*grid, *own.parameters.values()])

    @property
    def preloads(self) -> tuple[int, ...]:
        return self.pipeline.preloads if self.pipeline else ()

    @property
    def names(self) -> Mapping[str, Any]:
        return {**visible_names(self.function), **self.captured}


def build_kernel(
    source: Source, parameters: Sequence[Parameter], statics: Sequence[Any], specialised: Mapping[str, Any]
) -> Kernel:
    preload = max(source.preloads, default=None)
    builder = Builder(source.definition.span, specialised, preload, source.auto_mutex, source.revision)
    try:
        kernel = assign_mutex_ids(place_tiles(_parse(builder, source, parameters, statics)))
        verify(kernel)
        kernel = replace(kernel, body=apply_saturation(kernel.body))
    except KernelError as error:
        error.span = error.span or builder.span
        raise
    except RecursionError:
        raise LimitError("the kernel is nested too deeply", builder.span, "give its parts names") from None
    return kernel


def _parse(
    builder: Builder, source: Source, parameters: Sequence[Parameter], statics: Sequence[Any]
) -> Kernel:
    check_annotations(source.definition, parameters)
    if source.pipeline and source.pipeline.sync_only:
        builder.uses("PipelineConfig(sync_only=)")
    if source.pipeline and source.revision.pipeline_reads_text:
        check_pipeline(source.definition, source.names)
    parser = FunctionParser(builder, source.definition, source.names)
    signature, pointers = [], []
    for parameter, static in zip(parameters, statics, strict=True):
        declared, value = parameter.declare(builder, static)
        parser.scope.bindings[parameter.name] = value
        signature.append(declared)
        if isinstance(value, values.Ptr):
            pointers.append(value)
    grid = source.threads and across_grid(builder, source.name, source.threads, parser.scope.bindings)
    with grid or contextlib.nullcontext():
        parser.function(source.definition.node.body)
    body = round_literals(prune(tuple(builder.body)), source.revision)
    read = {variable for statement in walk(body) for variable in variables_read(statement)}
    null_flags: Any = tuple((each.is_null, each.pointer) for each in pointers if each.is_null in read)
    params = (*(param for declared in signature for param in ir_params(declared)), *dict(null_flags))
    groups, span, sides = tuple(builder.groups.values()), source.definition.span, frozenset(builder.sides)
    return Kernel(
        source.name,
        params,
        groups,
        body,
        span,
        source.auto_mutex,
        source.preloads,
        sides,
        tuple(signature),
        null_flags,
        source.revision,
        tuple(builder.one_sided),
        tuple(builder.rings.values()),
    )
