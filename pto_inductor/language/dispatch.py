"""Hands a parsed kernel to the target that the settings ask for."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from torch.autograd.graph import increment_version

from pto_inductor import chip, report
from pto_inductor.errors import LaunchError
from pto_inductor.ir import revisions
from pto_inductor.ir.nodes import Kernel, Pointer
from pto_inductor.ir.printer import to_source
from pto_inductor.ir.rewrite import listed_pointers, operators_in, written_pointers
from pto_inductor.ir.types import Side
from pto_inductor.language.source import Definition
from pto_inductor.language.tensor_lists import gathered
from pto_inductor.targets import npu
from pto_inductor.targets import settings as target_settings
from pto_inductor.targets.settings import BuildFailed, CompilerMissing, Settings, Unsupported
from pto_inductor.torch_private import record_function


class Runner(Protocol):
    def run(self, blocks: int, args: Sequence[Any], settings: Settings) -> Any: ...


@dataclass(frozen=True)
class Home:
    """What the kernels of one `jit` share."""

    settings: Callable[[], Settings] = target_settings.current
    config: dict[str, Any] = field(default_factory=dict)
    standalone: bool = False  # whether their module imports the vendor's names and nothing of ours
    reroute: bool = True  # whether what `cpu` declines runs on `sim`, rather than raising `Unsupported`
    reported_as: report.Launched | None = None  # the kernel that these stand in for, under `pto run`


class Compiled:
    """One kernel, and what each target has made of it."""

    def __init__(self, kernel: Kernel, definition: Definition, home: Home) -> None:
        self.kernel = kernel
        self.name, self.config = kernel.name, home.config
        self.source = to_source(kernel) if kernel.placed_by_us else definition.text
        is_legal = home.standalone and not kernel.placed_by_us
        self._module = (definition.text, definition.node.name) if is_legal else None
        self._home = home
        self._pointers = [index for index, param in enumerate(kernel.params) if isinstance(param, Pointer)]
        stored = written_pointers(kernel.body)
        self._written = [index for index in self._pointers if kernel.params[index] in stored]
        self._lists = set(map(kernel.params.index, listed_pointers(kernel.body).values()))
        self._tested_for_none = [kernel.params.index(pointer) for _, pointer in kernel.null_flags]
        self._runners: dict[str, Runner] = {}
        self._npu: Any = None
        self._not_on_cpu: Unsupported | None = None
        self._reported = home.reported_as or self

    def written_among(self, tensors: Sequence[Any]) -> list[torch.Tensor]:
        """Given an argument for each pointer, those that the kernel may store to."""
        pairs = zip(self._pointers, tensors, strict=True)
        return [tensor for index, tensor in pairs if index in self._written and tensor is not None]

    def default_blocks(self, args: Sequence[Any]) -> int:
        """The blocks of a bare `kernel(...)`."""
        if not self.kernel.revision.bare_launch_fills_chip:
            return 1
        if self._asks_for_its_block:
            blocks = target_settings.blocks(self._home.settings(), self._devices(args))
            return blocks * (1 if Side.CUBE in self.kernel.sides else chip.VECTOR_CORES_PER_BLOCK)
        return 1

    @functools.cached_property
    def _asks_for_its_block(self) -> bool:
        """Warns, once, if it does not."""
        if operators_in(self.kernel.body) & {"block_idx", "block_num"}:
            return True
        revisions.warn(
            f"a bare launch of `{self.name}` runs one block here, since it never asks for its block; later "
            f"PyPTO would run a copy on every core: write {self.name}[None, 1](...)",
            self.kernel.span,
        )
        return False

    def run(self, stream: Any, blocks: int, args: tuple[Any, ...]) -> None:
        with record_function(self.name):
            self._run(stream, blocks, args)

    def _run(self, stream: Any, blocks: int, args: tuple[Any, ...]) -> None:
        settings = self._home.settings()
        target = target_settings.resolved(settings.target, self._devices(args))
        # Autograd then refuses to use a saved tensor that this launch has overwritten.
        increment_version([args[index] for index in self._written if args[index] is not None])
        if target == "npu":
            self._on_npu(stream, blocks, args)
            return
        for index in self._pointers:
            tensor = args[index]
            if tensor is not None and not tensor.is_cpu and not (tensor.is_meta and target == "sim"):
                name = self.kernel.params[index].name
                raise LaunchError(
                    f"`{name}` is on {tensor.device}, where the target {target!r} cannot reach it"
                )
        if self._tested_for_none:
            args += tuple(args[index] is None for index in self._tested_for_none)
        if target == "cpu" and self._on_cpu(blocks, args, settings):
            report.record_launch(self._reported, None)
        else:
            with contextlib.ExitStack() as stack:
                staged = list(args)
                for index in self._lists:
                    staged[index] = stack.enter_context(gathered(args[index], self.kernel.params[index].name))
                report.record_launch(self._reported, self._runner("sim").run(blocks, staged, settings))

    def bind_on_cpu(
        self, blocks: int, args: Sequence[Any], pick: Callable[[Any], Any]
    ) -> tuple[Callable[[Any], None], bytes]:
        runner: Any = self._cpu_runner()
        request = runner.request(blocks, args)
        launch, name = runner.bind(request), self.name

        def run(given: Any) -> None:
            with record_function(name):
                launch(pick(given))
            report.record_launch(self._reported, None)

        return run, request

    def bind_on_npu(self, blocks: int, args: Sequence[Any]) -> npu.Bound:
        return self._npu.bind(blocks, args)

    def _devices(self, args: Sequence[Any]) -> list[torch.device]:
        return [args[index].device for index in self._pointers if args[index] is not None]

    def _runner(self, target: str) -> Runner:
        if target not in self._runners:
            if target == "cpu":
                from pto_inductor.targets.cpu import compile_kernel

                self._runners[target] = compile_kernel(self.kernel)
            else:
                from pto_inductor.targets.sim import Simulation

                self._runners[target] = Simulation(self.kernel)
        return self._runners[target]

    def _cpu_runner(self) -> Runner:
        """A refusal is remembered, so that a build that fails is not tried again at every launch."""
        if self._not_on_cpu:
            raise self._not_on_cpu.with_traceback(None)
        try:
            return self._runner("cpu")
        except Unsupported as refusal:
            # Compiled models share their kernels, and a later one may have been given a compiler.
            if self._home.reroute or not isinstance(refusal, CompilerMissing):
                self._not_on_cpu = refusal
            raise

    def _on_cpu(self, blocks: int, args: Sequence[Any], settings: Settings) -> bool:
        try:
            self._cpu_runner().run(blocks, args, settings)
            return True
        except Unsupported as refusal:
            if not self._home.reroute:
                raise
            if isinstance(refusal, CompilerMissing):
                _warn_once(f"{refusal} Until then, kernels run on the much slower simulator.")
            elif isinstance(refusal, BuildFailed):
                _warn_once(f"{refusal}\n`{self.name}` runs on the much slower simulator instead.")
            report.record_fallback(self.name, f"ran on sim: {refusal}")
            return False

    def _on_npu(self, stream: Any, blocks: int, args: Sequence[Any]) -> None:
        if self._npu is None:
            self._npu = npu.DeviceKernel(self.kernel, self._module)
            if npu.is_stand_in():  # then the "vendor's" kernel is one of ours, and reports its own launches
                function = self._npu.function
                function.home = replace(function.home, reported_as=self)
        self._npu.run(stream, blocks, args)
        if not npu.is_stand_in():
            report.record_launch(self._reported, None)


@functools.cache
def _warn_once(text: str) -> None:
    warnings.warn(text, stacklevel=1)
