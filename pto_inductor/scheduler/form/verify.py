"""Checks that a form is one that the planner takes."""

from __future__ import annotations

import torch

from pto_inductor.lowering.dtypes import KERNEL_FLOATS
from pto_inductor.lowering.expr import REDUCTIONS, find
from pto_inductor.lowering.verify import require, verify_types
from pto_inductor.scheduler.form import Form, axes_of, computed_factor, opened
from pto_inductor.scheduler.form.carry import carried


def verify_form(form: Form) -> None:
    verify_types(opened(form.values), ("load", "scalar", "index", "size"))
    names = [each.name for each in form.parameters] + [each.name for each in form.outputs]
    require(len(set(names)) == len(names), "names are unique", form.name)
    for node in find(opened(form.values), "load", "scalar"):
        declared = node.detail in form.parameters and node is node.detail.value
        require(declared, "a kernel reads only its operands and scalars", node)
    for tensor in (*(node.detail for node in find(form.values, "load")), *form.outputs):
        tiled = [axis for axis in tensor.dims if axis and axis not in form.batch]
        fits = len(tiled) <= 2 and (not tiled or tensor.dense in tiled)
        require(fits, "a tile has at most two axes, and stride 1 along one", tensor.name)
    require(not form.joined, "a reduction over two axes is split before it is planned", form.name)

    axes = axes_of(form.values)
    for output in form.outputs:
        require(axes[output.value] <= set(output.dims), "an output has the axes of its value", output.name)
        is_late = form.stages.late and not set(output.dims).isdisjoint(form.inner)
        require(
            not is_late or output.dtype in KERNEL_FLOATS, "a late product is stored as floats", output.name
        )
    for node in find(form.values, *REDUCTIONS):
        require(node.detail != form.held, "only a contraction reduces the held axis", node)
    for node in find(form.values, "cumsum", "contract", *REDUCTIONS):
        require(not find(node.args, "cumsum"), "a running sum is not summed again", node)
    plane = {form.held, form.streamed}
    for node in form.stages.early:
        require(axes[node] - set(form.batch) == plane, "an early contraction fills the plane of tiles", node)
    require(len(form.stages.prologue) <= 1, "a kernel has at most one prologue", form.name)
    for factor in form.stages.prologue:
        is_fixed = form.streamed not in axes[factor] and not find([factor], "contract")
        require(is_fixed, "a prologue serves all the tiles of a piece of work", factor)
    for node in form.stages.late:
        loaded = [factor for factor in node.args if factor.op == "load"]
        require(len(loaded) == 1, "a late contraction has one factor in memory", node)
        early = set(find([computed_factor(node)], "contract")) <= set(form.stages.early)
        require(early, "a kernel has at most two stages on the cube", node)
    is_in_order = not form.members or (form.members == form.batch[-1] and form.held in form.reduced)
    require(is_in_order, "one block takes all the entries that are summed", form.name)
    require(not form.stages.late or carried(form).passes == 1, "late contractions take one pass", form.name)
    require(
        all(each.dtype in (torch.float32, torch.int64) for each in form.scalars), "scalars are wide", names
    )
