"""What happens where a compilation or a launch fails, or is refused."""

from __future__ import annotations

import functools
import warnings
from typing import Any

from torch import Tensor, fx

from pto_inductor.errors import CapacityError, DeviceError
from pto_inductor.lowering import Refusal
from pto_inductor.lowering.nodes import source_line
from pto_inductor.options import OptionError
from pto_inductor.report import is_recording, record_fallback
from pto_inductor.runtime.attention_calls import Refused, calls_fused_by
from pto_inductor.runtime.indices import OddIndices
from pto_inductor.runtime.reporting import ReportedGraph
from pto_inductor.scheduler.recognition.fusion import Fusion
from pto_inductor.targets.npu import VendorFailure


class Failures:
    """What one compilation does about a failure: raises it under `strict`, and otherwise warns of it once."""

    def __init__(self, strict: bool) -> None:
        self._strict = strict
        self._warned_of: set[Any] = set()

    def excuse(self, error: Exception, outcome: str) -> str:
        """The reason for the report. `outcome` says what happens instead."""
        is_vendors = isinstance(error, VendorFailure)
        if self._strict or (isinstance(error, OptionError | CapacityError | DeviceError) and not is_vendors):
            raise error
        reason = (
            str(error) if is_vendors else f"pto_inductor failed internally ({type(error).__name__}: {error})"
        )
        # Where the vendor's compiler is broken, it fails on every kernel.
        kind = VendorFailure if is_vendors else reason
        if kind not in self._warned_of:
            self._warned_of.add(kind)
            advice = 'Pass options={"strict": True} to see the whole error.'
            warnings.warn(f"{reason}\n{outcome} {advice}", RuntimeWarning, stacklevel=2)
        return reason


class Unfused:
    """Runs a kernel's original ATen nodes, where its launch raised an error."""

    def __init__(self, fusion: Fusion, module: fx.GraphModule, failures: Failures, can_restart: bool) -> None:
        """`can_restart` says that the graph has done nothing so far that must not be done twice."""
        self._fusion, self._module, self._failures, self._can_restart = fusion, module, failures, can_restart
        inside = set(fusion.nodes)
        self.inputs = list(
            dict.fromkeys(n for node in fusion.nodes for n in node.all_input_nodes if n not in inside)
        )

    def __call__(self, error: Exception, *inputs: Any) -> tuple[Tensor, ...]:
        is_refusal, name = isinstance(error, Refusal), self._fusion.form.name
        reason = (
            str(error)
            if is_refusal
            else self._failures.excuse(error, f"The kernel {name} runs in ATen instead.")
        )
        if not isinstance(error, OddIndices) and (calls := calls_fused_by(self._fusion.nodes)):
            refusal = Refused(calls, reason, at_any_size=not is_refusal)
            if self._can_restart:
                raise refusal
            refusal.apply()  # from the next call on
        if is_recording():
            fallback = record_fallback(name, reason, source_line(self._fusion.results[0].value.origin))
            return ReportedGraph(self._subgraph, fallback).run(*inputs)
        return self._subgraph.forward(*inputs)

    @functools.cached_property
    def _subgraph(self) -> fx.GraphModule:
        graph = fx.Graph()
        copies = {node: graph.placeholder(f"input_{number}") for number, node in enumerate(self.inputs)}
        for node in self._fusion.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[each.value.node] for each in self._fusion.results if each.value.node))
        return fx.GraphModule(self._module, graph)
