"""`pl.TileType`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from pto_inductor.chip import FRACTAL_ROWS
from pto_inductor.errors import KernelError
from pto_inductor.ir import types
from pto_inductor.ir.revisions import Revision
from pto_inductor.ir.types import DType, Layout, Pad, Space, spell
from pto_inductor.language.values import describe, is_integer

_DEFAULT_LAYOUT = {
    Space.Mat: Layout.NZ,
    Space.Left: Layout.NZ,
    Space.Right: Layout.ZN,
    Space.Acc: Layout.NZ,
    Space.ScaleLeft: Layout.ZZ,
    Space.ScaleRight: Layout.NN,
}


@dataclass(frozen=True)
class TileType:
    """The shape, dtype and arrangement of a tile, for `make_tile` and `make_tile_group`.

    `valid_shape` is the part in use; -1 leaves a size to `set_validshape`. `layout` and `fractal` default to
    what the memory space needs. `pad` names the value that `fillpad` writes. `compact=1` packs a tail's
    fractals as the cube expects them, and is the default of the later language; `compact=0` does not, and
    `compact=2` adds a row against bank conflicts.
    """

    shape: Sequence[int]
    dtype: DType
    target_memory: Space = Space.Vec
    valid_shape: Sequence[int] | None = None
    layout: Layout | None = None
    fractal: int | None = None
    pad: Pad | int | None = None
    compact: int | None = None
    resolved: types.TileType = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        for name, choices in (
            ("dtype", tuple(DType)),
            ("target_memory", tuple(Space)),
            ("layout", (None, *Layout)),
            ("fractal", (None, 32, 512, 1024)),
            ("pad", (None, *Pad, 0, 1, 2, 3)),
            ("compact", (None, 0, 1, 2)),
        ):
            if getattr(self, name) not in choices:
                message = f"`{name}` of a TileType cannot be {describe(getattr(self, name))}"
                raise KernelError(message, hint=f"one of {', '.join(map(spell, choices))}")
        shape, valid = self._sizes("shape"), self._sizes("valid_shape") if self.valid_shape else (-1, -1)
        if min(shape) < 1:
            raise KernelError(f"a tile's sizes must be positive, not {list(shape)}")
        layout = self.layout or _DEFAULT_LAYOUT.get(self.target_memory, Layout.ND)
        if shape[1] == 1:
            layout = Layout.DN  # the vendor's compiler makes every single column so, whatever was asked for
        fractal = 1024 if self.target_memory is Space.Acc else 32 if layout in (Layout.ZZ, Layout.NN) else 512
        pad, compact = Pad(self.pad or 0), int(self.compact or 0)
        resolved = types.TileType(
            shape, self.dtype, self.target_memory, layout, valid, int(self.fractal or fractal), pad, compact
        )
        for name, value in (
            ("shape", shape),
            ("valid_shape", valid),
            ("layout", layout),
            ("resolved", resolved),
        ):
            object.__setattr__(self, name, value)

    def _sizes(self, name: str) -> tuple[int, int]:
        sizes = getattr(self, name)
        if not isinstance(sizes, tuple | list) or len(sizes) != 2:
            kind = "scale tile" if self.target_memory is Space.Scaling else "tile"
            raise KernelError(f"a {kind} must be 2D, but its `{name}` is {describe(sizes)}")
        for size in sizes:
            if not is_integer(size):
                hint = "declare the largest size, and narrow it at run time with pl.set_validshape"
                raise KernelError(f"`{name}` takes compile-time integers, not {describe(size)}", hint=hint)
        return sizes[0], sizes[1]

    def in_revision(self, revision: Revision) -> types.TileType:
        """`compact` only changes fractal tiles outside L1, so the others are the same in every revision."""
        is_packed = self.layout not in (Layout.ND, Layout.DN) and self.target_memory is not Space.Mat
        if self.compact is None and is_packed and not self.has_spare_rows:
            return replace(self.resolved, compact=revision.compact)
        return self.resolved

    @property
    def has_spare_rows(self) -> bool:
        """Whether this is an NZ tile in UB whose odd height, which packing would undo, sets its pitch."""
        in_ub = self.target_memory is Space.Vec and self.layout is Layout.NZ
        return in_ub and self.shape[0] > FRACTAL_ROWS and self.shape[0] % FRACTAL_ROWS != 0

    def slot_bytes(self, revision: Revision) -> int:
        """The distance between tiles that lie back to back."""
        return self.shape[0] * self.shape[1] * max(revision.least_element_bits, self.dtype.bits) // 8
