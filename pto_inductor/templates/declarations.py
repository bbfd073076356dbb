"""The top of a kernel: views of its tensors, and its tiles."""

from __future__ import annotations

from pto_inductor.ir.types import Layout, Space
from pto_inductor.scheduler.design import Buffer, Design, Handoff
from pto_inductor.scheduler.symbols import to_source
from pto_inductor.templates.code import Code, call, listed
from pto_inductor.templates.module import Module, Tensor


def stride_names(module: Module, tensor: Tensor) -> list[str]:
    batch = [f"{tensor.name}_stride_{axis}" for axis in range(len(module.batch))]
    return batch + [f"{tensor.name}_pitch"] * (tensor.pitch_dim is not None)


def workspaces(design: Design) -> list[Handoff]:
    return [] if design.on_chip else list(design.handoffs.values())


def workspace_shape(design: Design, handoff: Handoff) -> list[str]:
    """A region for each block and slot. One that later passes read again holds whole rows."""
    lines, lanes = map(to_source, handoff.shape)
    return ["blocks", str(handoff.slots), lines, "column_count" if design.passes > 1 else lanes]


def declare_tensors(module: Module, code: Code) -> None:
    design = module.plan.design
    batch = [f"{name}_count" for name in module.batch]
    for tensor in module.tensors.values():
        strides = stride_names(module, tensor) + [tensor.elements] * (tensor.pitch_dim is None)
        shape = listed(*batch, tensor.lines, tensor.elements)
        _declare_views(code, tensor.name, shape, listed(*strides, 1))
    for handoff in workspaces(design):
        _declare_views(code, handoff.name, listed(*workspace_shape(design, handoff)))


def _declare_views(code: Code, name: str, *layout: str) -> None:
    """The vendor's compiler gives a view one layout, so transposed loads need a view of their own."""
    for view in (f"{name}_gm", f"{name}_turned_gm"):
        code.let(view, call("pl.make_tensor", f"{name}_ptr", *layout))


def declare_tiles(module: Module, code: Code) -> None:
    plan = module.plan
    for space in (Space.Mat, Space.Left, Space.Right, Space.Acc, Space.Vec):
        code.line()
        for name, buffer in plan.design.buffers.items():
            if buffer.space is not space:
                continue
            place = plan.places[name]
            addresses = [f"0x{address:05X}" for address in place.addresses]
            if len(addresses) == 1 and not buffer.locked:
                code.let(name, call("pl.make_tile", _tile_type(buffer), f"addr={addresses[0]}"))
                continue
            ids = {"mutex_ids": place.mutex_ids, "fwd_ids": place.fwd_ids, "bwd_ids": place.bwd_ids}
            options = [] if buffer.locked else [f"depth={len(addresses)}"]
            options += [f"{kind}={listed(*each)}" for kind, each in ids.items() if each]
            group = call(
                "pl.make_tile_group", f"type={_tile_type(buffer)}", f"addrs={listed(*addresses)}", *options
            )
            code.let(f"{name}_tiles", group)


def _tile_type(buffer: Buffer) -> str:
    # The vendor's revisions have different defaults for `compact`, and it changes how such a tile is read.
    is_staging = buffer.space is Space.Vec and buffer.layout is Layout.NZ
    return call(
        "pl.TileType",
        f"shape={listed(*map(to_source, buffer.shape))}",
        f"dtype=pl.DT_{buffer.dtype.name}",
        f"target_memory=pl.MemorySpace.{buffer.space.name}",
        *([f"layout=pl.{buffer.layout.name}"] if buffer.layout else []),
        *([f"compact={buffer.compact}"] if buffer.compact or is_staging else []),
        "valid_shape=[-1, -1]",
    )
