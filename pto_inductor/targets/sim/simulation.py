"""The simulator's entry point."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from pto_inductor.chip import CHIPS, VECTOR_CORES_PER_BLOCK
from pto_inductor.errors import KernelError
from pto_inductor.ir.mutex import insert_mutexes
from pto_inductor.ir.nodes import Array, Kernel, Op, Pointer, TensorRef, Var, walk
from pto_inductor.ir.ops.enums import CrossCoreSyncMode
from pto_inductor.ir.ops.record import Access
from pto_inductor.ir.pipeline import expand_pipeline
from pto_inductor.ir.types import Side
from pto_inductor.targets.settings import Settings
from pto_inductor.targets.sim.checker import SharedChecks
from pto_inductor.targets.sim.cores import CUBE, Core
from pto_inductor.targets.sim.expressions import scalar_value
from pto_inductor.targets.sim.launch import Launch
from pto_inductor.targets.sim.memory import Argument, bind
from pto_inductor.targets.sim.progress import progress_bar
from pto_inductor.targets.sim.scheduler import Scheduler, ShuffledScheduler
from pto_inductor.targets.sim.timing import Model, Timing
from pto_inductor.targets.sim.translate import Program


class Simulation:
    """A verified kernel, ready to be launched any number of times, from any thread."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = insert_mutexes(expand_pipeline(kernel))
        self._model = Model(self.kernel)
        self._ops = [statement for statement in walk(self.kernel.body) if isinstance(statement, Op)]

    def run(self, blocks: int, args: Sequence[Any], settings: Settings) -> Timing:
        """Takes one value for each of the kernel's parameters. With a `meta` tensor, nothing is computed."""
        values = dict(zip(self.kernel.params, args, strict=True))
        tensors = {param: value for param, value in values.items() if isinstance(param, Pointer)}
        scalars = {param: value for param, value in values.items() if not isinstance(param, Pointer)}
        scalar_reads = {}
        if not any(tensor is not None and tensor.is_meta for tensor in tensors.values()):
            arguments = bind({pointer.name: tensor for pointer, tensor in tensors.items()})
            scalar_reads = self._compute(blocks, arguments, scalars, settings)
        inputs = [
            _tensor_identity(param, values[param])
            if isinstance(param, Pointer)
            else _scalar_input(param, values[param])
            for param in self.kernel.params
        ]
        return Timing(self._model, blocks, CHIPS[settings.chip], inputs, scalar_reads)

    def _compute(
        self, blocks: int, arguments: dict[str, Argument], scalars: dict[Var | Array, Any], settings: Settings
    ) -> dict[tuple[int, int], list[Any]]:
        checks = SharedChecks(self._granules(arguments), self._joins_blocks) if settings.check else None
        launch = Launch(blocks, self.kernel.sides, settings, checks, self._joins_blocks)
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

    @cached_property
    def _programs(self) -> dict[Side, Program]:
        return {side: Program(self.kernel, side) for side in self.kernel.sides or (Side.VECTOR,)}

    @cached_property
    def _joins_blocks(self) -> bool:
        """Whether any block waits for another. In a vector-only kernel, a core's twin is another block."""
        modes = [CrossCoreSyncMode.INTER_BLOCK]
        modes += [] if Side.CUBE in self.kernel.sides else [CrossCoreSyncMode.INTER_SUBBLOCK]
        return any(op.record.form == "sync_all" or op.options.get("sync_mode") in modes for op in self._ops)

    def _granules(self, arguments: dict[str, Argument]) -> dict[Any, int]:
        """For each memory that the kernel may write, the bytes of the narrowest element used on it."""
        sizes: dict[Any, int] = {}
        written = set()
        for op in self._ops:
            for param in op.record.params:
                operand = op.operands.get(param.name)
                for tensor in operand if isinstance(operand, tuple) else (operand,):
                    if isinstance(tensor, TensorRef):
                        argument = arguments[tensor.pointer.name]
                        size = max(1, min(tensor.dtype.bits, tensor.pointer.dtype.bits) // 8)
                        sizes[argument.memory] = min(size, sizes.get(argument.memory, size))
                        if param.access in (Access.WRITE, Access.UPDATE):
                            written.add(argument.memory)
        return {memory: sizes[memory] for memory in written if memory}


def _tensor_identity(pointer: Pointer, tensor: Any) -> Any:
    """Two parameters that are given one tensor share its lines in L2."""
    return pointer.name if tensor is None or tensor.is_meta else tensor.data_ptr()


def _scalar_input(param: Var | Array, value: Any) -> Any:
    if isinstance(param, Array):
        return [scalar_value(element, param.dtype) for element in value]
    return scalar_value(value, param.dtype)
