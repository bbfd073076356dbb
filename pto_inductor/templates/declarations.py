"""The top of a kernel: views of its tensors, and its tiles."""

from __future__ import annotations

import ast
from collections.abc import Sequence

import torch

from pto_inductor import chip
from pto_inductor.ir.types import Space
from pto_inductor.scheduler.buffers import Buffer, pointer_type, storage_type, words_of
from pto_inductor.scheduler.form import Tensor, given_as, in_memory
from pto_inductor.scheduler.symbols import own_sizes, to_source
from pto_inductor.templates.scope import Scope, times
from pto_inductor.templates.tree import Address, Code, call, listed


def strides_of(scope: Scope, tensor: Tensor) -> dict[str, int]:
    """The parameters that hold a tensor's strides, each with its dimension: the batch's, entries', lines'."""
    across, _ = scope.design.form.plane(tensor)
    batch = {f"{tensor.name}_stride_{axis.name}": tensor.dims.index(axis) for axis in scope.batch_of(tensor)}
    entries = {f"{tensor.name}_stride_entry_{number}": dim for number, dim in enumerate(_entry_dims(tensor))}
    return batch | entries | ({f"{tensor.name}_pitch": tensor.dims.index(across)} if across else {})


def _entry_dims(tensor: Tensor) -> Sequence[int]:
    return getattr(in_memory(tensor), "entry_dims", ())


def declare_tensors(scope: Scope, code: Code) -> None:
    design = scope.design
    for name, tensor in scope.tensors.items():
        across, along = design.form.plane(tensor)
        words, stored_as = words_of(tensor.dtype), storage_type(tensor.dtype)
        own, dims = own_sizes(tensor), strides_of(scope, tensor).values()
        lengths = [own.get(dim) or scope.extent(tensor.dims[dim]).length for dim in dims] + ["1"] * (
            across is None
        )
        line = times(scope.extent(along).length, getattr(tensor, "codebook", 0) or words)
        step = given_as(tensor).itemsize * 8 // stored_as.bits
        strides = [times(each, step) for each in strides_of(scope, tensor)] + [line] * (across is None)
        dtype = None if stored_as is pointer_type(given_as(tensor)) else f"pl.DT_{stored_as.name}"
        if any(each.scales == tensor for each in design.form.factors):  # the cube takes them in pairs
            lengths, line = [*lengths, f"{line} // {2 * chip.MX_GROUP}"], "2"
            strides, dtype = [*strides, "2"], "pl.DT_FP8E8M0" if tensor.dtype == torch.uint8 else None
        for view in (scope.view(tensor), scope.view(tensor, turned=True)):
            code.let(
                view,
                call(
                    "pl.make_tensor", f"{name}_ptr", listed(*lengths, line), listed(*strides, 1), dtype=dtype
                ),
            )
    for name, handoff in ({} if design.on_chip else design.handoffs).items():
        for view in (f"{name}_gm", f"{name}_turned_gm"):
            shape = listed(*map(to_source, design.workspace_shape(handoff)))
            code.let(view, call("pl.make_tensor", f"{name}_ptr", shape))


def declare_tiles(scope: Scope, code: Code) -> None:
    for space in (
        Space.Mat,
        Space.Left,
        Space.Right,
        Space.ScaleLeft,
        Space.ScaleRight,
        Space.Acc,
        Space.Vec,
    ):
        code.comment()
        for name, buffer in scope.design.buffers.items():
            if buffer.space is not space:
                continue
            place = scope.plan.places[name]
            addresses = list(map(Address, place.addresses))
            if len(addresses) == 1 and not buffer.locked:
                code.let(name, call("pl.make_tile", _tile_type(buffer), addr=addresses[0]))
                continue
            ids = {"mutex_ids": place.mutex_ids, "fwd_ids": place.fwd_ids, "bwd_ids": place.bwd_ids}
            group = call(
                "pl.make_tile_group",
                type=_tile_type(buffer),
                addrs=listed(*addresses),
                depth=None if buffer.locked else len(addresses),
                **{kind: listed(*each) for kind, each in ids.items() if each},
            )
            code.let(f"{name}_tiles", group)


def _tile_type(buffer: Buffer) -> ast.Call:
    return call(
        "pl.TileType",
        shape=listed(*map(to_source, buffer.shape)),
        dtype=f"pl.DT_{buffer.dtype.name}",
        target_memory=f"pl.MemorySpace.{buffer.space.name}",
        layout=f"pl.{buffer.layout.name}" if buffer.layout else None,
        compact=buffer.compact,
        valid_shape="[-1, -1]",
    )
