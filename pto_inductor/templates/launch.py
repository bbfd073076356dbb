"""Prints a host program as the module's `launch`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import sympy
import torch

from pto_inductor.lowering.dtypes import label
from pto_inductor.scheduler import host
from pto_inductor.scheduler.form import Form, Operand, Tensor, given_as
from pto_inductor.scheduler.grid import GROUPS
from pto_inductor.scheduler.host import Argument, HostProgram, Launch, Step
from pto_inductor.scheduler.symbols import Size, extent, own_sizes, to_source
from pto_inductor.templates.kernel import KernelSource
from pto_inductor.templates.tree import Code, Expression, Function, call, listed


def write_launch(program: HostProgram, kernels: Mapping[Launch, KernelSource]) -> Function:
    form, code = program.form, Code()
    code.let(
        str(host.CORES), "torch.get_num_threads()" if program.main.design.machine.queues_blocks else "BLOCKS"
    )
    measures = [step for step in program.steps if isinstance(step, host.Measure)]
    _write_steps(code, measures, program, kernels)
    for operand in form.operands:
        dense = operand.dims.index(operand.dense) if operand.dense else -1
        code.call("require_layout", operand.name, listed(*_shape(form, operand)), len(form.batch), dense)
    code.comment()
    _write_steps(code, [step for step in program.steps if step not in measures], program, kernels)
    code.leave("return", ", ".join(output.name for output in form.outputs))
    params = dict.fromkeys(each.name for each in form.parameters)
    return Function("launch", params, _summary(program), code.needed())


def _shape(form: Form, tensor: Tensor) -> list[str]:
    own = own_sizes(tensor) | (
        {len(form.batch): GROUPS.name} if form.groups and tensor == form.groups.ends else {}
    )
    if isinstance(tensor, Operand) and tensor.codebook:
        own[len(tensor.dims) - 1] = str(tensor.codebook)
    return [own.get(dim) or extent(form, axis).length for dim, axis in enumerate(tensor.dims)]


def _summary(program: HostProgram) -> str:
    form = program.form

    def described(tensor: Tensor) -> str:
        return f"{tensor.name}: {label(given_as(tensor))} [{', '.join(_shape(form, tensor))}]"

    lines = ["Allocates the results, runs the kernels, and returns the results.", "", "Takes"]
    for operand in form.operands:
        dense = f", with stride 1 along {extent(form, operand.dense).length}" if operand.dense else ""
        tables = " and ".join(table.name for table in operand.tables)
        lines.append(
            f"    {described(operand)}{dense}" + f"; its entries are picked by {tables}" * bool(tables)
        )
    lines += [
        f"    {each.name}: {'an integer' if each.dtype == torch.int64 else 'a number'}"
        for each in form.scalars
    ]
    lines += [
        "Returns",
        *(f"    {each.target.name if each.target else described(each)}" for each in form.outputs),
    ]
    limits = [step for step in host.walk(program.steps) if isinstance(step, host.Require)]
    lines += [
        "Needs",
        *dict.fromkeys(f"    {each.what} to be at most {each.limit}" for each in limits),
    ] * bool(limits)
    return "\n".join([*lines, *["", "A batch dimension of size 1 is broadcast."] * bool(form.batch)])


def _text(size: Size | int) -> str:
    return to_source(size, "")


def _write_steps(
    code: Code, steps: Sequence[Step], program: HostProgram, kernels: Mapping[Launch, KernelSource]
) -> None:
    for step in steps:
        match step:
            case host.Measure(name, dims):
                sizes = [f"{tensor}.shape[{dim}]" for tensor, dim in dims] or ["1"]
                code.let(name, call("max", *sizes) if len(sizes) > 1 else sizes[0])
            case host.Let(name, value):
                code.let(name, _text(value))
            case host.Require(value, limit, what):
                with code.when(f"{_text(value)} > {_text(limit)}"):
                    code.leave("raise", call("ValueError", f"f'{what} must be at most {{{_text(limit)}}}'"))
            case host.Allocate(name, dtype, shape, nesting):
                layout = [listed(*map(_text, shape)), *([listed(*nesting)] if nesting else [])]
                device = f"{program.form.operands[0].name}.device"
                code.let(
                    name,
                    call(
                        "torch.empty_permuted" if nesting else "torch.empty",
                        *layout,
                        dtype=str(dtype),
                        device=device,
                    ),
                )
            case host.View(name, source, windows):
                code.let(
                    name, source + "".join(f".narrow({dim}, {_text(a)}, {_text(b)})" for dim, a, b in windows)
                )
            case host.Zero(tensor):
                code.call(f"{tensor}.zero_")
            case host.Copy(target, source):
                code.call(f"{target}.copy_", source)
            case host.Repeat(index, stop, size, body):
                with code.block("for", call("range", 0, _text(stop), _text(size)), index):
                    _write_steps(code, body, program, kernels)
            case Launch():
                kernel = kernels[step]
                code.call(f"{kernel.name}[None, {_text(step.blocks)}]", *map(_argument, kernel.arguments))


def _argument(argument: Argument) -> Expression:
    match argument:
        case host.Pointer(tensor):
            return tensor
        case host.Stride(tensor, dim, broadcasts):
            return call("stride_of", tensor, dim) if broadcasts else call(f"{tensor}.stride", dim)
        case host.Float(value) if isinstance(value, sympy.Expr):
            return call("float", _text(value))
        case host.Float(value):
            return repr(value) if math.isfinite(value) else f"float('{value}')"
    return _text(argument)
