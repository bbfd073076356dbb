"""The options of `torch.compile(model, backend="pto", options=...)`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pto_inductor import chip

CHOICES: dict[str, tuple[Any, ...]] = {
    "target": ("auto", "cpu", "sim", "npu"),
    "handoff": ("auto", "onchip", "workspace", "library"),
    "vector": ("auto", "tile", "vf"),
    "depth": (None, 1, 2),
    "order": ("auto", "rows", "columns"),
    "split": ("auto", "none", "columns", "depth", "product"),
    "chip": tuple(chip.CHIPS),
    "autotune": (False, True),
    "strict": (False, True),
    "freezing": (False, True),
}
MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "max-autotune": {"autotune": True},
    "max-autotune-no-cudagraphs": {"autotune": True},
    "reduce-overhead": {},
}
CAPTURING_MODES = ("reduce-overhead", "max-autotune")  # on an NPU, as for Inductor
TILE_AXES = ("m", "n", "k")


class OptionError(ValueError):
    """An option is unknown, or has a value that it cannot take."""


@dataclass(frozen=True)
class Options:
    target: str = "auto"
    handoff: str = "auto"
    preload: int | None = None
    vector: str = "auto"
    tile: tuple[tuple[str, int], ...] = ()  # the pinned axes, as pairs so that options can be hashed
    depth: int | None = None
    order: str = "auto"
    split: str = "auto"
    chip: str = chip.DEFAULT_CHIP
    autotune: bool = False
    strict: bool = False
    freezing: bool = False

    @classmethod
    def parse(cls, mode: str | None = None, options: Mapping[str, Any] | None = None) -> Options:
        if mode is not None and mode not in MODES:
            raise OptionError(f"Unknown mode {mode!r} for the pto backend. Choose from {_listed(MODES)}.")
        given = {**MODES[mode or "default"], **(options or {})}
        names = [field.name for field in dataclasses.fields(cls)]
        for name, value in given.items():
            if name not in names:
                raise OptionError(
                    f"Unknown option {name!r} for the pto backend. Choose from {_listed(names)}."
                )
            if name in CHOICES and (type(value), value) not in [(type(each), each) for each in CHOICES[name]]:
                raise OptionError(
                    f"Option {name!r} cannot be {value!r}. Choose from {_listed(CHOICES[name])}."
                )
        preload = given.get("preload")
        if preload is not None and not (type(preload) is int and preload >= 0):
            raise OptionError(f"Option 'preload' cannot be {preload!r}. Give None, or an integer from 0 up.")
        return cls(**{**given, "tile": _parse_tile(given.get("tile"))})

    @property
    def pins_plan(self) -> bool:
        """Whether the user took a choice away from the scheduler, so that a misfit is theirs to hear of."""
        return bool(self.tile) or self.preload is not None

    @property
    def pins_kernel(self) -> bool:
        """Whether the user has said how a fused kernel is to run, and so wants it whatever it costs."""
        return self.pins_plan or self.handoff != "auto" or self.split != "auto"


def _parse_tile(tile: Any) -> tuple[tuple[str, int], ...]:
    if tile is None:
        return ()
    if not isinstance(tile, Mapping) or not set(tile) <= set(TILE_AXES):
        raise OptionError(
            f"Option 'tile' cannot be {tile!r}. Give None, or a dict with any of {_listed(TILE_AXES)}."
        )
    for axis, size in tile.items():
        if type(size) is not int or size <= 0:
            raise OptionError(f"Tile size {axis!r} cannot be {size!r}. Give a positive integer.")
    return tuple((axis, tile[axis]) for axis in TILE_AXES if axis in tile)


def _listed(choices: Any) -> str:
    return ", ".join(map(repr, choices))
