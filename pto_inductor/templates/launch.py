"""The host function of a generated module, which allocates the outputs and passes sizes and strides."""

from __future__ import annotations

import torch

from pto_inductor import chip
from pto_inductor.lowering.expr import COLUMN, ROW
from pto_inductor.lowering.groups import (
    KEY_GRADIENT,
    QUERY_GRADIENT,
    AttentionGradientGroup,
    AttentionGroup,
    Order,
    Output,
    RowGroup,
)
from pto_inductor.scheduler.sizes import axis_sources
from pto_inductor.templates.code import Code, call, listed
from pto_inductor.templates.declarations import workspace_shape, workspaces
from pto_inductor.templates.module import Module, depth_of

HELPERS = {
    "ceil_div": """def ceil_div(a, b):
    return (a + b - 1) // b""",
    "even_step": '''def even_step(length, limit, grain, repeats, cores):
    """A tile size up to `limit` that cuts `length` evenly, and fills the cores' last round of tiles."""
    tiles = ceil_div(length, limit)
    tiles = max(tiles, ceil_div(tiles * repeats, cores) * cores // repeats)
    return min(ceil_div(length, tiles * grain) * grain, limit)''',
    "require_layout": '''def require_layout(tensor, rows, columns, dense_dim):
    """The device does not check bounds."""
    shape = tensor.shape
    if shape[-2:] != (rows, columns) or (tensor.stride(dense_dim) != 1 and shape[dense_dim] > 1):
        raise ValueError(f"expected [..., {rows}, {columns}] with stride 1 along dimension {dense_dim}")''',
    "batch_strides": '''def batch_strides(tensor):
    """A stride of 0 broadcasts an axis of length 1."""
    return [tensor.stride(dim) if size > 1 else 0 for dim, size in enumerate(tensor.shape[:-2])]''',
    "split_offset": '''def split_offset(offset):
    """An offset, rounded up, as the difference of two numbers: the kernel's counters are unsigned."""
    far = 2**40
    offset = -int(-max(-far, offset) // 1) if offset < far else far
    return max(offset, 0), max(-offset, 0)''',
}


def write_sizes(module: Module, code: Code) -> None:
    design = module.plan.design
    group = design.group
    for axis, name in enumerate(module.batch):
        sizes = [f"{operand.name}.shape[{axis}]" for operand in group.operands]
        code.let(f"{name}_count", call("max", *sizes) if len(sizes) > 1 else sizes[0])
    code.let("batch_count", " * ".join(f"{name}_count" for name in module.batch) or 1)
    sources = axis_sources(group)
    for axis, name in ((ROW, "row_count"), (COLUMN, "column_count")):
        code.let(name, f"{sources[axis][0].name}.shape[{sources[axis][1]}]" if axis in sources else 1)
    if isinstance(group, RowGroup):
        for name, product in design.products.items():
            assert product.right.operand is not None
            code.let(depth_of(design, name), f"{product.right.operand.name}.shape[-2]")
    else:
        code.let("depth", f"{group.operands[0].name}.shape[-1]")
        code.let("width", f"{group.operands[2].name}.shape[-1]")
    for name, offset in design.live.offsets.items():
        code.let(f"{name}_ahead, {name}_behind", f"split_offset({offset})")
    limits = {"column_count": "TILE_N"} if isinstance(group, RowGroup) else {"depth": "TILE_K"}
    limits = (limits if design.style.single_tile else {}) | (
        {} if isinstance(group, RowGroup) else {"width": "WIDTH"}
    )
    limits |= {"depth": "DEPTH"} if "prepare" in design.routines else {}
    for size, limit in limits.items():
        with code.block(f"if {size} > {limit}"):
            code.line(
                f'raise ValueError(f"this kernel takes a {size.replace("_", " ")} of at most {{{limit}}}")'
            )
    for operand in group.operands:
        if tensor := module.tensors.get(operand.name):
            by_row = operand.order in (Order.COLUMN_MAJOR, Order.PER_ROW)
            shape = (tensor.elements, tensor.lines, -2) if by_row else (tensor.lines, tensor.elements, -1)
            code.call("require_layout", operand.name, *shape)
    for_chip = design.style.for_chip
    all_cores = "BLOCKS" if design.products else f"BLOCKS * {chip.VECTOR_CORES_PER_BLOCK}"
    code.let("cores", all_cores if for_chip else "torch.get_num_threads()")


def write_launch(module: Module, code: Code, kernel: str, scalars: list[str]) -> None:
    """`scalars` are the kernel's parameters after its tensors and their strides."""
    design = module.plan.design
    group = design.group
    if design.style.for_chip or not design.on_chip:
        code.let("blocks", "min(works, cores)")
    else:
        code.line("blocks = works  # threads take blocks as they come free")
    device = f"device={group.operands[0].name}.device"
    for output in group.outputs:
        code.let(output.name, _allocation(module, output, device))
    args = []
    is_bool = {operand.name for operand in group.operands if operand.dtype is torch.bool}
    for name, tensor in module.tensors.items():
        args.append(f"{name}.view(torch.int8)" if name in is_bool else name)
        args += [f"*batch_strides({name})"] if module.batch else []
        args += [f"{name}.stride({tensor.pitch_dim})"] if tensor.pitch_dim else []
    for handoff in workspaces(design):
        shape = listed(*workspace_shape(design, handoff))
        code.let(
            f"{handoff.name}_workspace",
            call("torch.empty", shape, f"dtype=torch.{handoff.dtype.label}", device),
        )
        args.append(f"{handoff.name}_workspace")
    code.call(
        f"{kernel}[None, blocks]", *args, *(module.scalars.arguments.get(name, name) for name in scalars)
    )
    narrowed = isinstance(group, AttentionGradientGroup)
    results = [
        f"{output.name}.to({output.dtype})" if narrowed and output.dtype is not torch.float32 else output.name
        for output in group.outputs
    ]
    code.line(f"return {', '.join(results)}")


def _allocation(module: Module, output: Output, device: str) -> str:
    group = module.plan.design.group
    rows, columns, dtype = "row_count", "column_count", output.dtype
    if isinstance(group, AttentionGradientGroup):  # these add up in fp32
        rows = "row_count" if output.value is QUERY_GRADIENT else "column_count"
        columns, dtype = "depth" if output.value in (QUERY_GRADIENT, KEY_GRADIENT) else "width", torch.float32
    elif isinstance(group, AttentionGroup):
        columns = "width"
    shape = listed(*(f"{name}_count" for name in module.batch), rows, 1 if output.per_row else columns)
    if output.nesting is None or output.per_row:
        empty = call("torch.empty", shape, f"dtype={dtype}", device)
    else:
        nesting = listed(*output.nesting, group.batch_rank + 1)
        empty = call("torch.empty_permuted", shape, nesting, f"dtype={dtype}", device)
    return f"{empty}.zero_()" if output.value is QUERY_GRADIENT else empty
