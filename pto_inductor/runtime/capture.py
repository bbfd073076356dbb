"""`mode="reduce-overhead"`: records a compiled graph's launches on an NPU, and replays them as one.

A recording holds addresses. Parameters, buffers and whatever the graph writes to are used where they are, and
other inputs are copied in. Results are copied out, so unlike Inductor's they survive the next call. What is
saved for the backward pass is only lent, and the recording is not replayed until it has come back.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from pto_inductor import report
from pto_inductor.lowering.nodes import base_of, display_name, has_effect
from pto_inductor.targets import npu, settings
from pto_inductor.torch_private import (
    OperatorBase,
    OpOverload,
    free_symbols,
    free_unbacked_symbols,
    storage_users,
)

Run = Callable[[list[Any]], Any]

_REMEMBERED = 128  # recordings of one graph: a layer that is compiled once has one for each set of weights
# Memory that a forward recording uses at every replay, so that a backward one can rely on its address.
_steady: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def devices_of(graph: fx.Graph) -> set[torch.device]:
    """Where their tensors are. A single number on the host goes with any device."""
    tensors = [each for node in graph.nodes for each in _tensors(node)]
    return {each.device for each in tensors if each.dim() or not each.is_cpu}


def _tensors(node: fx.Node) -> list[Tensor]:
    example = node.meta.get("val")
    examples = example if isinstance(example, tuple | list) else [example]
    return [each for each in examples if isinstance(each, Tensor)]


def obstacle(graph: fx.Graph) -> str | None:
    """Why a graph on an NPU cannot be captured, if it cannot."""
    if len(devices_of(graph)) > 1:
        return "it uses more than one device"
    for node in graph.nodes:
        tags = node.target.tags if isinstance(node.target, OpOverload) else ()
        on_host = all(each.is_cpu for each in _tensors(node))
        reads_device = any(not each.is_cpu for source in node.all_input_nodes for each in _tensors(source))
        reads_back = torch.Tag.data_dependent_output in tags or (_tensors(node) and on_host)
        if reads_device and (reads_back or free_unbacked_symbols(node.meta.get("val"))):
            return f"{display_name(node)} reads from the device"
        if on_host and _tensors(node) and (has_effect(node) or torch.Tag.nondeterministic_seeded in tags):
            return f"{display_name(node)} must run on the host at every call"
        if isinstance(node.target, OperatorBase) and display_name(node) in (
            "cond",
            "while_loop",
            "with_effects",
        ):
            return f"{display_name(node)} must run on the host at every call"
    return None


class Captured:
    """Stands for `run`. Its first call with some sizes builds kernels, and its second is recorded."""

    def __init__(
        self,
        run: Run,
        graph: fx.Graph,
        static: Collection[int],
        saved_from: int | None,
        on_failure: Callable[[Exception], object],
    ) -> None:
        """`static` inputs seldom move. Outputs from `saved_from` on are for the backward pass."""
        self._run, self._saved_from, self._on_failure = run, saved_from, on_failure
        (self._device,) = devices_of(graph)
        written = _written(graph)
        inputs = graph.find_nodes(op="placeholder")
        self._in_place = {*static, *(index for index, node in enumerate(inputs) if node in written)}
        self._symbolic = [
            index for index, node in enumerate(inputs) if _tensors(node) and free_symbols(node.meta["val"])
        ]
        self._recordings: dict[Hashable, _Recording | None] = {}
        self._pool: Any = None
        self._has_failed = False
        self._lock = threading.Lock()
        self._boxed_call = True

    def __call__(self, inputs: list[Any]) -> Any:
        if self._has_failed or npu.is_capturing():  # the caller's own capture takes the launches
            return self._run(inputs)
        with self._lock:
            recording = self._recording_for(inputs)
            if recording and not recording.is_lent():
                return recording.replay(inputs)
        return self._run(inputs)

    def _recording_for(self, inputs: list[Any]) -> _Recording | None:
        facts = [self._fact(index, each) for index, each in enumerate(inputs)]
        layouts = [(inputs[index].shape, inputs[index].stride()) for index in self._symbolic]
        ambient = settings.current(), npu.blocks(self._device), torch.is_inference_mode_enabled()
        key = (*ambient, *layouts, *facts)
        if key not in self._recordings:
            if len(self._recordings) >= _REMEMBERED:
                del self._recordings[next(iter(self._recordings))]
            self._recordings[key] = None
        elif self._recordings[key] is None:
            # Recordings may share their temporaries, unless they lend them.
            self._pool = self._pool or npu.graph_pool()
            pool = self._pool if self._saved_from is None else None
            copied = [index for index, fact in enumerate(facts) if fact is _COPIED]
            try:
                self._recordings[key] = _Recording(
                    self._run, inputs, copied, self._saved_from, self._device, pool
                )
            except Exception as error:  # a capture runs nothing, so the call can still be made without it
                self._has_failed = True
                self._on_failure(error)
        return self._recordings[key]

    def _fact(self, index: int, value: Any) -> Hashable:
        """What a recording assumes about an input, besides its layout."""
        if not isinstance(value, Tensor):
            return repr(value)  # as text, -0.0 differs from 0.0, and NaN equals itself
        if value.is_cpu:
            return repr(value.item())
        return value.data_ptr() if index in self._in_place or value.untyped_storage() in _steady else _COPIED


_COPIED = object()


def _written(graph: fx.Graph) -> set[fx.Node]:
    """The tensors that an op with an effect is given to write to."""
    return {
        base_of(node.all_input_nodes[0]) for node in graph.nodes if has_effect(node) and node.all_input_nodes
    }


@dataclass(frozen=True)
class _View:
    """An output, as a look at one of the tensors that a replay has at hand."""

    source: int
    dtype: torch.dtype
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int  # from the source's own

    def of(self, sources: Sequence[Tensor]) -> Tensor:
        source = sources[self.source]
        source = source if source.dtype == self.dtype else source.view(self.dtype)
        return source.as_strided(self.shape, self.strides, source.storage_offset() + self.offset).detach()


class _Recording:
    def __init__(
        self,
        run: Run,
        inputs: list[Any],
        copied: list[int],
        saved_from: int | None,
        device: torch.device,
        pool: Any,
    ) -> None:
        fixed = list(inputs)
        for index in copied:
            fixed[index] = inputs[index].new_empty_strided(inputs[index].shape, inputs[index].stride())
        self._buffers = {index: _without_repeats(fixed[index]) for index in copied}
        self._copy_in(inputs)
        with report.aside() as self._launches, npu.capture(device, pool) as self._graph:
            outputs = run(list(fixed))

        # A replay's sources are its inputs, then the memory of the results: copied for the caller, or lent.
        given = {
            each.untyped_storage(): index for index, each in enumerate(fixed) if isinstance(each, Tensor)
        }
        made: dict[torch.UntypedStorage, int] = {}
        self._results: list[tuple[Tensor, bool]] = []
        self._outputs: list[Any] = []
        for number, output in enumerate(outputs):
            if isinstance(output, Tensor):
                storage = output.untyped_storage()
                if storage not in given and storage not in made:
                    made[storage] = len(fixed) + len(made)
                    memory = output.as_strided([storage.nbytes() // output.itemsize], [1], 0).detach()
                    self._results.append((memory, saved_from is not None and number >= saved_from))
                start = fixed[given[storage]].storage_offset() if storage in given else 0
                layout = output.dtype, output.shape, output.stride(), int(output.storage_offset() - start)
                output = _View(given.get(storage, made.get(storage, 0)), *layout)
            self._outputs.append(output)
        del outputs
        lent = [memory.untyped_storage() for memory, is_lent in self._results if is_lent]
        self._users_at_rest = {storage: storage_users(storage) for storage in lent}
        if saved_from is not None:
            _steady.update([*lent, *(storage for storage, index in given.items() if index not in copied)])

    def is_lent(self) -> bool:
        return any(storage_users(storage) > users for storage, users in self._users_at_rest.items())

    def _copy_in(self, inputs: list[Any]) -> None:
        for index, buffer in self._buffers.items():
            buffer.copy_(_without_repeats(inputs[index]))

    def replay(self, inputs: list[Any]) -> list[Any]:
        self._copy_in(inputs)
        self._graph.replay()
        report.record_again(self._launches)
        sources = [*inputs, *[memory if is_lent else memory.clone() for memory, is_lent in self._results]]
        inputs.clear()
        return [each.of(sources) if isinstance(each, _View) else each for each in self._outputs]


def _without_repeats(tensor: Tensor) -> Tensor:
    """An expanded tensor cannot be written to."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
