"""`autotune`, for hand-written kernels."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
import itertools
import json
import re
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType, SimpleNamespace
from typing import Any

import torch

from pto_inductor import report
from pto_inductor.errors import KernelError, LaunchError
from pto_inductor.language import source
from pto_inductor.language.kernels import JitKernel
from pto_inductor.language.launches import Launchable
from pto_inductor.targets import npu
from pto_inductor.targets.settings import Settings, for_devices
from pto_inductor.tuning import records
from pto_inductor.tuning.isolation import Failure, attempt_all
from pto_inductor.tuning.search import (
    FIRST_TRIAL_SECONDS,
    Config,
    Outcome,
    announce,
    can_time,
    host_timer,
    narrowest_float,
    power_of_two,
    require_close,
    search,
)

BLOCKS = "blocks"


def autotune(
    configs: Mapping[str, Sequence[Any]] | Sequence[Mapping[str, Any]],
    key: Sequence[str] | None = None,
    ignore: Sequence[str] = (),
) -> Callable[[JitKernel], TunedKernel]:
    """Decorates a `@pl.jit` kernel, so that its first launch picks the fastest values for some constants.

    `configs` is a list of dicts from a constant's name to its value, or one dict of lists, which stands for
    every combination. The kernel is tuned again when a parameter named in `key` (by default, any) changes
    its dtype or crosses a power of two in size. A candidate must leave every tensor as the kernel's own
    constants do, except those named in `ignore`, such as a workspace.

    The number of blocks may be a function of the chosen constants: `kernel[None, lambda c: n // c["TILE"]]`.
    A bare `kernel(...)` takes it from the constant "blocks", which the kernel itself need not use.
    """
    if isinstance(configs, Mapping):
        for name, values in configs.items():
            if isinstance(values, str) or not isinstance(values, Sequence):
                raise LaunchError(f"autotune needs a list of values for {name!r}, not {values!r}")
        listed = [dict(zip(configs, values, strict=True)) for values in itertools.product(*configs.values())]
    else:
        listed = [dict(config) for config in configs]
    if not listed or not all(listed):
        raise LaunchError("autotune needs at least one constant, and a value for it")
    for name, value in (item for config in listed for item in config.items()):
        if not isinstance(value, int | float | str):
            raise LaunchError(f"autotune takes numbers and strings, and {name!r} is {value!r}")
    return functools.partial(TunedKernel, configs=listed, key=key, ignore=ignore)


class TunedKernel(Launchable):
    """Launched like the kernel that it wraps. `best_config` holds the constants of the latest launch."""

    def __init__(
        self, kernel: JitKernel, configs: list[Config], key: Sequence[str] | None, ignore: Sequence[str]
    ) -> None:
        if not isinstance(kernel, JitKernel):
            raise LaunchError(
                f"autotune decorates a @pl.jit kernel, not {kernel!r}", hint="put it above @pl.jit"
            )
        super().__init__(kernel.__wrapped__)
        self.best_config: Config | None = None
        self._kernel, self._configs, self._ignore = kernel, configs, set(ignore)
        self._names = list(dict.fromkeys(name for config in configs for name in config))
        self._signature = inspect.signature(kernel.__wrapped__)
        self._key = list(self._signature.parameters if key is None else key)
        for name in {*self._key, *ignore} - self._signature.parameters.keys():
            raise LaunchError(f"autotune names `{name}`, which is not a parameter of {kernel.__name__}")
        self._variants: dict[str, JitKernel] = {}
        self._chosen: dict[tuple[str, Settings], Config] = {}

    def launcher(self, stream: Any, blocks: Any, keys: Sequence[Any]) -> Callable[..., None]:
        return functools.partial(self._launch, (stream, blocks, *keys))

    def for_graph(self, blocks: Any) -> Any:
        """A graph cannot hold a function, so it holds the function's value for each candidate."""
        if not callable(blocks):
            return blocks
        from pto_inductor.language.torch_op import attribute_of

        return tuple(blocks(dict(items)) for items in attribute_of(self.token, "candidate_items"))

    @property
    def candidate_items(self) -> tuple[Any, ...]:
        """Only tuples pass for constants with Dynamo."""
        return tuple(tuple(config.items()) for config in self.candidates)

    def written(
        self, blocks: Any, keys: Sequence[Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> list[torch.Tensor]:
        stored, refusals = [], []
        for config in self.candidates:
            try:
                stored += self._variant(config).written(blocks, keys, args, kwargs)
            except KernelError as refusal:  # the search will pass over this candidate
                refusals.append(refusal)
        if len(refusals) == len(self.candidates):
            raise refusals[0]
        return stored

    @functools.cached_property
    def candidates(self) -> list[Config]:
        """The constants as they are written come first."""
        constants = _dependencies(self.__wrapped__)[1]
        written = {name: constants[name] for name in self._names if name in constants}
        configs = [written] * (len(written) == len(self._names))
        return configs + [config for each in self._configs if (config := written | each) not in configs]

    def _launch(self, grid: tuple[Any, ...], /, *args: Any, **kwargs: Any) -> None:
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise LaunchError(f"{self.__name__}: {error}") from None
        bound.apply_defaults()
        devices = [arg.device for arg in bound.args if torch.is_tensor(arg)]
        settings = for_devices(self._kernel.home.settings(), devices)
        bucket = " ".join(
            [*(f"{name}={_bucket(bound.arguments[name])}" for name in self._key), *map(repr, grid[2:])]
        )
        if (bucket, settings) not in self._chosen:
            self._chosen[bucket, settings] = self._choose(grid, bound.arguments, bucket, settings)
        self.best_config = self._chosen[bucket, settings]
        self._with(self.best_config, grid)(*bound.args)

    def _variant(self, config: Config) -> JitKernel:
        """Candidates that differ only in their blocks share a compilation."""
        used = {name: value for name, value in config.items() if name not in self._unused}
        identity = json.dumps(used, sort_keys=True)
        if identity not in self._variants:
            self._variants[identity] = self._kernel.with_constants(used)
        return self._variants[identity]

    @functools.cached_property
    def _unused(self) -> list[str]:
        texts, constants = _dependencies(self.__wrapped__)
        return [
            name
            for name in self._names
            if name not in constants and not any(re.search(rf"\b{re.escape(name)}\b", text) for text in texts)
        ]

    def _blocks(self, blocks: Any, config: Config) -> Any:
        if isinstance(blocks, tuple):  # from `for_graph`
            return blocks[self.candidates.index(config)]
        if callable(blocks):
            return blocks(dict(config))
        return config.get(BLOCKS) if blocks is None else blocks

    def _with(self, config: Config, grid: tuple[Any, ...]) -> Callable[..., None]:
        stream, blocks, *keys = grid
        return self._variant(config).launcher(stream, self._blocks(blocks, config), keys)

    def _require_all_used(self, blocks: Any) -> None:
        read = _Reads(self.candidates[0])
        if callable(blocks):
            blocks(read)
        for name in self._unused:
            if name not in read.names and not isinstance(blocks, tuple) and (name, blocks) != (BLOCKS, None):
                hint = (
                    f"to tune the number of blocks, launch it as {self.__name__}[None, lambda c: c[{name!r}]]"
                )
                raise LaunchError(f"autotune lists `{name}`, which {self.__name__} does not use", hint=hint)

    def _choose(self, grid: tuple[Any, ...], args: dict[str, Any], bucket: str, settings: Settings) -> Config:
        self._require_all_used(grid[1])
        (texts, constants), configs = _dependencies(self.__wrapped__), self.candidates
        if settings.target == "npu":
            grid = (None, *grid[1:])  # trials are copied, run and timed on the current stream
        key = records.Key.here(self.__name__, repr((texts, constants, configs)), bucket, settings)
        record = records.find(key)
        if record and record.config in configs:
            return record.config
        if not can_time(self.__name__, settings.target):
            return configs[0]

        subject = _Subject(lambda config: self._with(config, grid), args, self._ignore, settings.target)
        outcome = Outcome(configs)
        subject.take_reference(outcome)
        search(self.__name__, subject, outcome, settings.target, exhaustive=True)
        if not outcome.times:
            reasons = "".join(f"\n  {configs[index]}: {reason}" for index, reason in outcome.failures.items())
            raise KernelError(f"no configuration of {self.__name__} runs:{reasons}")
        best = configs[outcome.best]
        announce(
            self.__name__,
            outcome,
            settings.target,
            "; ".join(f"{name} = {value!r}" for name, value in best.items()),
        )
        if not outcome.interrupted:
            records.save(records.Record(key, best, round(outcome.times[outcome.best], 2)))
        return best


class _Reads(UserDict[str, Any]):
    """A configuration that notes which of its constants are read."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.names: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.names.add(name)
        return super().__getitem__(name)


class _Subject:
    """A hand-written kernel may write to any tensor, so trials get copies."""

    def __init__(
        self,
        launch: Callable[[Config], Callable[..., None]],
        args: dict[str, Any],
        ignore: set[str],
        target: str,
    ) -> None:
        self._launch, self._ignore, self._target = launch, ignore, target
        self._args = {name: arg.detach() if torch.is_tensor(arg) else arg for name, arg in args.items()}
        self._scratch = copy.deepcopy(self._args)  # which keeps strides, and tensors that share memory
        self._expected: dict[str, Any] = {}

    def take_reference(self, outcome: Outcome) -> None:
        """The first configuration that runs gives the right answer."""
        for index, config in enumerate(outcome.configs):
            (result,) = attempt_all(
                [functools.partial(self.check, config)], self._target, FIRST_TRIAL_SECONDS
            )
            if not isinstance(result, Failure):
                self._expected = self._run(config)
                return
            outcome.failures[index] = result.reason

    def _run(self, config: Config) -> dict[str, torch.Tensor]:
        args = copy.deepcopy(self._args)
        with report.aside():
            self._launch(config)(*args.values())
        return {name: arg for name, arg in args.items() if torch.is_tensor(arg) and not arg.is_meta}

    def check(self, config: Config) -> None:
        results = self._run(config)
        bits = narrowest_float(list(results.values()))
        for name in self._expected.keys() - self._ignore:
            require_close(name, results[name], self._expected[name], bits)

    def launcher(self, config: Config) -> Callable[[], object]:
        return functools.partial(self._launch(config), *self._scratch.values())

    def timer(self, launch: Callable[[], object]) -> Callable[[], float]:
        if self._target != "npu":
            return host_timer(launch)
        # The vendor copies tiling data from the host at every launch, which cannot be captured.
        has_tiling = any(map(dataclasses.is_dataclass, self._args.values()))
        return npu.timer(launch, _device(self._args), captures=not has_tiling)


def _device(args: dict[str, Any]) -> torch.device | None:
    return next((arg.device for arg in args.values() if torch.is_tensor(arg)), None)


def _dependencies(function: FunctionType) -> tuple[list[str], dict[str, Any]]:
    """The source of a kernel and of its helpers, and the plain constants that they take from outside."""
    functions, constants = [function], {}
    for each in functions:
        visible = source.visible_names(each)
        for name in sorted(source.mentioned_names(each) & visible.keys()):
            value = visible[name]
            if (
                isinstance(value, FunctionType)
                and value.__globals__ is each.__globals__
                and value not in functions
            ):
                functions.append(value)
            elif isinstance(value, int | float | str):
                constants[name] = value
    return [inspect.getsource(each) for each in functions], constants


def _bucket(arg: Any) -> str:
    if torch.is_tensor(arg):
        return f"{str(arg.dtype).removeprefix('torch.')}{[power_of_two(size) for size in arg.shape]}"
    if dataclasses.is_dataclass(arg) or isinstance(
        arg, SimpleNamespace
    ):  # tiling data, eager or from a graph
        return ",".join(map(_bucket, vars(arg).values()))
    return str(power_of_two(arg)) if isinstance(arg, int) else type(arg).__name__
