"""The simulator's entry point."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from pto_inductor import findings
from pto_inductor.chip import CHIPS, VECTOR_CORES_PER_BLOCK
from pto_inductor.errors import KernelError, KernelWarning
from pto_inductor.ir.buffers import size_for
from pto_inductor.ir.mutex import insert_mutexes
from pto_inductor.ir.nodes import Array, Kernel, Op, Pointer, TensorRef, Var, walk
from pto_inductor.ir.ops.enums import AtomicType, CrossCoreSyncMode
from pto_inductor.ir.ops.record import Access
from pto_inductor.ir.pipeline import expand_pipeline
from pto_inductor.ir.types import Side, Space
from pto_inductor.report.extents import Extent, extent_of
from pto_inductor.targets.settings import Settings
from pto_inductor.targets.sim.checker import Rivals, SharedChecks, rivals_in
from pto_inductor.targets.sim.cores import CUBE, Core
from pto_inductor.targets.sim.expressions import scalar_value
from pto_inductor.targets.sim.launch import Launch
from pto_inductor.targets.sim.memory import Argument, Memory, bind
from pto_inductor.targets.sim.one_thread import one_thread
from pto_inductor.targets.sim.progress import progress_bar
from pto_inductor.targets.sim.scheduler import Scheduler, ShuffledScheduler
from pto_inductor.targets.sim.timing import Model, Timing
from pto_inductor.targets.sim.translate import Program
from pto_inductor.torch_private import DisableTorchFunction


class Simulation:
    """A verified kernel, ready to be launched any number of times, from any thread."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = insert_mutexes(expand_pipeline(kernel))
        self._model = Model(self.kernel, kernel)
        self._ub_bytes = size_for(kernel, Space.Vec)
        self._ops = [statement for statement in walk(self.kernel.body) if isinstance(statement, Op)]

    def run(self, blocks: int, args: Sequence[Any], settings: Settings) -> Timing:
        """Takes one value for each of the kernel's parameters. With a `meta` tensor, nothing is computed."""
        values = dict(zip(self.kernel.params, args, strict=True))
        tensors = {param: value for param, value in values.items() if isinstance(param, Pointer)}
        scalars = {param: value for param, value in values.items() if not isinstance(param, Pointer)}
        real = {pointer.name: each for pointer, each in tensors.items() if each is None or not each.is_meta}
        arguments, is_computed = bind(real), len(real) == len(tensors)
        scalar_reads = self._compute(blocks, arguments, scalars, settings) if is_computed else {}
        inputs = [
            _place(values[param]) if isinstance(param, Pointer) else _scalar_input(param, values[param])
            for param in self.kernel.params
        ]
        shapes = tuple(tuple(tensor.shape) for tensor in tensors.values() if tensor is not None)
        timing = Timing(self._model, blocks, CHIPS[settings.chip], inputs, scalar_reads, shapes)
        return (
            timing
            if is_computed or all(each is None for each in real.values())
            else timing.reading(arguments)
        )

    def _compute(
        self, blocks: int, arguments: dict[str, Argument], scalars: dict[Var | Array, Any], settings: Settings
    ) -> dict[tuple[int, int], list[Any]]:
        checks = self._checks(blocks, arguments) if settings.check else None
        launch = Launch(blocks, self.kernel.sides, settings, checks, self._joins_blocks, self._ub_bytes)
        inputs = [
            arguments[param.name] if isinstance(param, Pointer) else _scalar_input(param, scalars[param])
            for param in self.kernel.params
        ]

        def start(core: Core) -> Iterator[None]:
            subblocks = VECTOR_CORES_PER_BLOCK if launch.mixed and core.number != CUBE else 1
            subblock = max(0, core.number - 1)
            indices = (core.block.index * subblocks + subblock, blocks, subblock, subblocks)
            return self._programs[Side.CUBE if core.number == CUBE else Side.VECTOR].run(
                core, indices, inputs
            )

        try:
            with (
                np.errstate(all="ignore"),
                one_thread(),
                DisableTorchFunction(),  # the caller's modes would only slow our conversions down
                progress_bar(self.kernel.name, blocks) as on_block,
            ):
                if settings.shuffle is None:
                    Scheduler(launch, start, on_block).run()
                else:
                    ShuffledScheduler(launch, start, on_block, settings.shuffle).run()
            if checks:
                checks.finish()
        except KernelError as error:
            raise error.with_traceback(None) from None
        return dict(launch.scalar_reads)

    def _checks(self, blocks: int, arguments: dict[str, Argument]) -> SharedChecks | None:
        asked = findings.current()
        chosen = findings.Findings() if asked is None else asked
        if not any(map(chosen.checks_block, range(blocks))):
            name, span = self.kernel.name, self.kernel.span
            message = f"`{name}` is not checked: it has {blocks} block(s), and none of them was chosen"
            warnings.warn_explicit(message, KernelWarning, span.file, span.line)
            return None
        element_bytes: dict[Memory, int] = {}  # of the narrowest element that is used on it
        read, written = set(), set()
        for tensor, access in self._tensor_uses:
            if memory := arguments[tensor.pointer.name].memory:
                size = max(1, min(tensor.dtype.bits, tensor.pointer.dtype.bits) // 8)
                element_bytes[memory] = min(size, element_bytes.get(memory, size))
                if access in (Access.READ, Access.UPDATE):
                    read.add(memory)
                if access in (Access.WRITE, Access.UPDATE):
                    written.add(memory)
        if asked is not None:  # only then does `torch.empty` leave its mark
            for memory in read:
                memory.poison_unwritten()
        granules = {memory: element_bytes[memory] for memory in written}
        return SharedChecks(granules, self._joins_blocks, self._rivals, chosen)

    @cached_property
    def _rivals(self) -> Rivals:
        return rivals_in(self.kernel)

    @cached_property
    def _programs(self) -> dict[Side, Program]:
        return {side: Program(self.kernel, side) for side in self.kernel.sides or (Side.VECTOR,)}

    @cached_property
    def _joins_blocks(self) -> bool:
        """Whether any block waits for another. In a vector-only kernel, a core's twin is another block."""
        modes = [CrossCoreSyncMode.INTER_BLOCK]
        modes += [] if Side.CUBE in self.kernel.sides else [CrossCoreSyncMode.INTER_SUBBLOCK]
        return any(op.record.form == "sync_all" or op.options.get("sync_mode") in modes for op in self._ops)

    @cached_property
    def _tensor_uses(self) -> set[tuple[TensorRef, Access]]:
        uses = set()
        for op in self._ops:
            adds = op.options.get("atomic") is AtomicType.AtomicAdd
            for param in op.record.params:
                operand = op.operands.get(param.name)
                for tensor in operand if isinstance(operand, tuple) else (operand,):
                    if isinstance(tensor, TensorRef):
                        uses.add((tensor, Access.UPDATE if adds else param.access))
        return uses


def _place(tensor: Any) -> Extent | None:
    """Two parameters that are given one tensor share its lines in L2."""
    return None if tensor is None else extent_of(tensor)


def _scalar_input(param: Var | Array, value: Any) -> Any:
    if isinstance(param, Array):
        return [scalar_value(element, param.dtype) for element in value]
    return scalar_value(value, param.dtype)
