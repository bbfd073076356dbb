"""Loads and stores."""

from __future__ import annotations

from typing import Any

import numpy as np

from pto_inductor.chip import DATA_BLOCK_BYTES, FRACTAL_ROWS
from pto_inductor.errors import BoundsError
from pto_inductor.ir.nodes import Op, TensorRef
from pto_inductor.ir.ops.common import tensor_ref
from pto_inductor.ir.ops.enums import AtomicType
from pto_inductor.ir.ops.movement import copy_axes, copy_operands, is_mx_scale, merged_axis
from pto_inductor.ir.types import DType, Layout, Pad, Space
from pto_inductor.targets.sim.cores import Core, Run
from pto_inductor.targets.sim.memory import Tensor, Tile, in_pairs
from pto_inductor.targets.sim.numerics import decode, encode, pad_bits
from pto_inductor.targets.sim.ops import fixpipe
from pto_inductor.targets.sim.regions import RAW, Region, Shape, lay_out, round_up


class _Strides(dict[TensorRef, Shape]):
    """What `set_stride` has told one core."""


class _Window:
    """How one load or store sees its tensor."""

    def __init__(self, op: Op, raw: bool) -> None:
        self._tile, self._tensor = copy_operands(op)
        self._axes = copy_axes(op)
        self._dtype = RAW[self._tensor.dtype.bits] if raw else self._tensor.dtype
        self._in_pairs, self._is_fractal = is_mx_scale(self._tile), self._tensor.layout is Layout.NZ
        plain = self._tile.layout in (Layout.ND, Layout.DN)
        # Which axis the copy takes to be contiguous, whatever its stride.
        self._turned = self._tile.layout is Layout.DN if plain else self._axes[0] > self._axes[1]

    def region(self, core: Core, tensor: Tensor, offsets: tuple[int, ...], shape: Shape) -> Region:
        dtype, turned = self._dtype, self._turned
        if self._in_pairs:
            dtype, shape = DType.UINT16, in_pairs(shape, self._tile.layout is Layout.ZZ)
        chosen = core.state_of(_Strides).get(self._tensor) if _Strides in core.state else None
        if self._is_fractal:
            region = self._fractal(tensor, offsets, shape)
        else:
            strides = chosen or (tensor.strides[self._axes[0]], tensor.strides[self._axes[1]])
            outer, inner = strides[turned] * tensor.dtype.bits, strides[not turned] * tensor.dtype.bits
            geometry = lay_out(tensor.address(offsets), shape, (0, 0), dtype.bits, turned, outer // 8)
            region = tensor.argument.region(geometry, dtype, shape, turned)
            if core.checker and inner != dtype.bits and geometry.width > 1:
                core.checker.warn(
                    "stride",
                    core.site.span,
                    f"the copy ignores the innermost stride of `{region.name}`, and uses 1",
                )
        if core.checker and not chosen and all(shape):
            self._check_axes(core, tensor, offsets, shape)
        return region

    def _fractal(self, tensor: Tensor, offsets: tuple[int, ...], shape: Shape) -> Region:
        """An NZ tensor holds its last two axes in column blocks, as a tile does."""
        block = DATA_BLOCK_BYTES * (2 if self._tile.space is Space.Acc and tensor.dtype is DType.INT32 else 1)
        pitch = round_up(tensor.shape[-2], FRACTAL_ROWS) * block
        start, origin = tensor.address((*offsets[:-2], 0, 0)), (offsets[-2], offsets[-1])
        if origin[1] * self._dtype.bits % (8 * block):
            raise BoundsError(f"column {origin[1]} cuts a {block}-byte block of `{tensor.argument.name}`")
        geometry = lay_out(
            start, shape[::-1] if self._turned else shape, origin, self._dtype.bits, False, block, pitch
        )
        return tensor.argument.region(geometry, self._dtype, shape, self._turned)

    def _check_axes(self, core: Core, tensor: Tensor, offsets: tuple[int, ...], shape: Shape) -> None:
        """A copy that runs off one axis may land in the next row, inside the allocation."""
        rows, columns = self._axes
        for axis, (offset, size) in enumerate(zip(offsets, tensor.shape, strict=True)):
            extent = shape[0] if axis == rows else shape[1] if axis == columns else 1
            # Rows may run on through whole entries of the next axis out: heads, then tokens, say.
            merged = axis == rows > 0 and not offset and size and extent % size == 0
            if not merged and (offset < 0 or offset + extent > size):
                error = BoundsError(
                    f"elements {offset} to {offset + extent} are outside axis {axis} of "
                    f"`{tensor.argument.name}`, whose shape is {list(tensor.shape)}",
                    hint="nothing is clipped: give the tile of a tail its valid shape with pl.set_validshape",
                )
                core.fault(error)


def load(op: Op) -> Run:
    window, type_ = _Window(op, raw=True), copy_operands(op)[0]
    # The copy fills the last 32-byte block of each line: in L1 with zeros, in UB with any pad value.
    pads = not is_mx_scale(type_) and (type_.space is Space.Mat or type_.pad is not Pad.null)
    filler = pad_bits(type_.pad, type_.dtype) if type_.space is Space.Vec else 0
    axis = int(type_.layout in (Layout.ND, Layout.NZ))
    block = 8 * DATA_BLOCK_BYTES // type_.dtype.bits

    outer = merged_axis(op)

    def copy(core: Core, dst_tile: Tile, source: Region, valid: Shape, origin: Shape) -> None:
        if not pads or valid[axis] % block == 0:
            core.execute(dst_tile.region(valid, origin, raw=True), None, source)
            return
        rows, columns = valid
        shape = (rows, round_up(columns, block)) if axis else (round_up(rows, block), columns)
        core.execute(
            dst_tile.region(shape, origin, raw=True),
            lambda bits: padded(bits, shape, filler),
            source,
            spread=lambda _, codes: padded(codes, shape, 0),
        )

    def run(core: Core, dst_tile: Tile, src_tensor: Tensor, offsets: tuple[int, ...]) -> None:
        valid = dst_tile.valid
        if outer is None:
            copy(core, dst_tile, window.region(core, src_tensor, offsets, valid), valid, (0, 0))
            return
        lines, width = valid if axis else valid[::-1]
        each = src_tensor.shape[min(copy_axes(op))]
        for index, line in enumerate(range(0, lines, max(1, each)), offsets[outer]):
            count = min(each, lines - line)
            shape, origin = ((count, width), (line, 0)) if axis else ((width, count), (0, line))
            at = (*offsets[:outer], index, *offsets[outer + 1 :])
            copy(core, dst_tile, window.region(core, src_tensor, at, shape), shape, origin)

    return run


def padded(elements: np.ndarray, shape: Shape, filler: Any) -> np.ndarray:
    result = np.full(shape, filler, elements.dtype)
    result[: elements.shape[0], : elements.shape[1]] = elements[: shape[0], : shape[1]]
    return result


def store(op: Op) -> Run:
    type_, tensor = copy_operands(op)
    atomic, from_acc = op.options["atomic"] is AtomicType.AtomicAdd, type_.space is Space.Acc
    window = _Window(op, raw=not (atomic or from_acc))

    def run(
        core: Core, dst_tensor: Tensor, src_tile: Tile, offsets: tuple[int, ...], scale: Any = None
    ) -> None:
        source = (
            src_tile.region(pitch=fixpipe.compact_pitch(src_tile))
            if from_acc
            else src_tile.region(raw=not atomic)
        )
        target = window.region(core, dst_tensor, offsets, src_tile.valid)
        if not (atomic or from_acc):
            core.execute(target, None, source)
            return
        function, sources = fixpipe.conversion(op, source, tensor.dtype, scale)
        gate = fixpipe.unit_flag_gate(core, op, source)

        def accumulate(old: np.ndarray, *values: np.ndarray) -> np.ndarray:
            return old + decode(encode(function(*values), tensor.dtype), tensor.dtype)

        if atomic:
            core.execute(target, accumulate, target, *sources, gate=gate)
        else:
            core.execute(target, function, *sources, gate=gate)

    return run


def set_stride(op: Op) -> Run:
    reference = tensor_ref(op, "tensor")

    def run(core: Core, tensor: Tensor, stride: Shape) -> None:
        core.state_of(_Strides)[reference] = stride

    return run


EXECUTORS = {"load": load, "store": store, "set_stride": set_stride}
