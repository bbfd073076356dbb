"""Two chained matmuls that are too wide to share a kernel, as the gradients of a large model's loss are.

What lies between them is never stored whole: a kernel writes one chunk of it, and another multiplies that.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import sympy
import torch

from pto_inductor.lowering.expr import REDUCTIONS, Expr, contract, find, rewrite, uncast
from pto_inductor.scheduler.form import (
    COLUMN,
    DEPTH,
    ROW,
    Axis,
    Contraction,
    Form,
    Operand,
    Output,
    Scalar,
    Tensor,
    computed_factor,
)
from pto_inductor.scheduler.host import Allocate, Copy, Let, Repeat, Step, View, Zero
from pto_inductor.scheduler.host.launches import allocate, launch, measured
from pto_inductor.scheduler.host.pieces import Piece
from pto_inductor.scheduler.plan import Plan
from pto_inductor.scheduler.sizes import Sizes
from pto_inductor.scheduler.symbols import FloorDiv, Larger, Smaller, symbol
from pto_inductor.scheduler.symbols import length as length_of
from pto_inductor.scheduler.traits import sums_on_cube

WIDEST_UNCHUNKED = 512  # beyond it, the running output leaves UB room for only very small tiles
CHUNK_ELEMENTS, CHUNK_ROWS = 2**22, 2048


def needs_chunks(form: Form, sizes: Sizes) -> bool:
    if not form.stages.late or sums_on_cube(form) or find(form.values, *REDUCTIONS):
        return False
    is_bare = [uncast(value) for value in form.values] == list(form.stages.late)
    return is_bare and sizes[form.outputs[0].dense] > WIDEST_UNCHUNKED


def _loaded_factor(form: Form) -> Operand:
    return next(factor.detail for factor in form.stages.late[0].args if factor.op == "load")


def weights_form(form: Form) -> Form:
    """The computed factor, on a chunk that starts anywhere in the plane."""
    plane = form.held, form.streamed
    starts = {axis.index: Scalar(f"first_{axis.name}", torch.int64) for axis in plane}
    lengths = {axis.size: Scalar(f"all_{axis.name}s", torch.int64) for axis in plane}
    known: dict[Expr, Expr] = {index: index + start.value for index, start in starts.items()}
    known |= {size: whole.value for size, whole in lengths.items()}
    (weights,) = rewrite([computed_factor(form.stages.late[0])], known=known)
    return dataclasses.replace(
        form,
        name="chunk_of_weights",
        operands=tuple(dict.fromkeys(node.detail for node in find([weights], "load"))),
        scalars=(*form.scalars, *starts.values(), *lengths.values()),
        outputs=(Output("weights", weights, (*form.batch, *plane), form.streamed),),
        offsets=(),
    )


def product_form(form: Form) -> Form:
    """Adds a chunk's share to a running sum, in place."""
    loaded = _loaded_factor(form)
    axes = {form.streamed: DEPTH, form.outputs[0].dense: COLUMN}
    dims = tuple(axes.get(axis, axis) for axis in loaded.dims if axis)
    value = dataclasses.replace(loaded, dims=dims, dense=loaded.dense and axes[loaded.dense])
    weights = Operand("weights", value.dtype, (*form.batch, ROW, DEPTH), DEPTH)
    so_far = Operand("so_far", torch.float32, (*form.batch, ROW, COLUMN), COLUMN)
    total = Output(
        "total", contract(weights.value, value.value, Contraction(DEPTH)) + so_far.value, so_far.dims, COLUMN
    )
    return Form("matmul_of_chunk", form.batch, ROW, COLUMN, (weights, value, so_far), (), (total,))


def pieces_of(form: Form) -> tuple[Piece, Piece]:
    lengths = ((COLUMN, length_of(form, form.outputs[0].dense)), (DEPTH, length_of(form, form.streamed)))
    return Piece(weights_form(form)), Piece(product_form(form), lengths)


def changing_axes(form: Form) -> set[Axis]:
    """Of either kernel, those whose lengths are a chunk's or may be."""
    return {*form.batch, form.held, form.streamed, *form.inner}


def chunk_steps(form: Form, _: Sequence[Piece], plans: Sequence[Plan]) -> list[Step]:
    steps, lengths = measured(form)
    (output,), held, streamed, loaded = form.outputs, form.held, form.streamed, _loaded_factor(form)
    height, length, top, left, rows, columns = map(
        symbol, ("height", "length", "top", "left", "rows", "columns")
    )
    windows = {held: (top, rows), streamed: (left, columns)}
    chunk = {**lengths, held: rows, streamed: columns}
    batch = [lengths[axis] for axis in form.batch]

    def in_chunk(tensor: Tensor) -> View:
        cut = tuple((dim, *windows[axis]) for dim, axis in enumerate(tensor.dims) if axis and axis in windows)
        return View(f"{tensor.name}_chunk", tensor.name, cut)

    views = {operand.name: in_chunk(operand) for operand in form.operands}
    tensors = {name: view.name for name, view in views.items()}
    places = [top, left, lengths[held], lengths[streamed]]
    scalars = dict(
        zip((each.name for each in plans[0].design.form.scalars[len(form.scalars) :]), places, strict=True)
    )
    product = {**chunk, ROW: rows, DEPTH: columns, COLUMN: lengths[output.dense]}
    each_chunk = [
        Let("columns", Smaller(length, lengths[streamed] - left)),
        *views.values(),
        *launch(plans[0], chunk, "", tensors, scalars),
        *launch(plans[1], product, "sum_", {loaded.name: tensors[loaded.name], "so_far": "total"}),
    ]
    each_strip: list[Step] = [
        Let("rows", Smaller(height, lengths[held] - top)),
        Zero("total"),
        Repeat("left", lengths[streamed], length, tuple(each_chunk)),
        in_chunk(output),
        View("finished", "total", ((len(batch), sympy.S.Zero, rows),)),
        Copy(f"{output.name}_chunk", "finished"),
    ]
    return [
        *steps,
        Let("height", Smaller(lengths[held], CHUNK_ROWS)),
        Let("length", Larger(FloorDiv(CHUNK_ELEMENTS, height * math.prod(batch)), CHUNK_ROWS // 8)),
        allocate(output, lengths),
        Allocate("weights", loaded.dtype, (*batch, height, Smaller(length, lengths[streamed]))),
        Allocate("total", torch.float32, (*batch, height, lengths[output.dense])),
        Repeat("top", lengths[held], height, tuple(each_strip)),
    ]
