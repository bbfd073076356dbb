"""Prints a kernel as ordinary `pl` source: its pipeline expanded, its helpers inlined, its names kept."""

from __future__ import annotations

from dataclasses import replace

from pto_inductor.errors import KernelError
from pto_inductor.ir.literals import round_literals
from pto_inductor.ir.names import Names
from pto_inductor.ir.nodes import Array, Const, Kernel, Pointer, TensorRef, Tiling, Var
from pto_inductor.ir.pipeline import expand_pipeline
from pto_inductor.ir.printer.expressions import Speller
from pto_inductor.ir.printer.lines import INDENT, call_lines
from pto_inductor.ir.printer.statements import BodyPrinter
from pto_inductor.ir.revisions import ONE_SIDED, Revision
from pto_inductor.ir.types import DType, Layout, spell
from pto_inductor.ir.verify import check_orders

_FIELD_TYPES = {DType.INT64: "int", DType.FP32: "float", DType.BOOL: "bool"}


def function_name(kernel: Kernel) -> str:
    return Names().fresh(kernel.name)


def to_source(kernel: Kernel, revision: Revision | None = None) -> str:
    """A module that imports only `pypto_pro`, and defines the kernel under its `function_name`.

    It is spelt for `revision`, by default the one that the kernel was read in.
    """
    revision = revision or kernel.revision
    check_orders(kernel, revision)
    for spelling, span in kernel.one_sided:
        if not revision.has(spelling) and not ONE_SIDED[spelling].printed_away:
            hint = ONE_SIDED[spelling].instead or "install a later PyPTO"
            raise KernelError(f"{revision.title} does not have {spelling}", span, hint)
    body = round_literals(kernel.body, revision, tolerance=0)
    kernel = replace(expand_pipeline(replace(kernel, body=body)), revision=revision)
    speller = Speller(kernel)
    printer = BodyPrinter(speller)
    lines = printer.kernel_body()
    imports = ["import pypto_pro.language as pl"]
    if printer.functions:
        imports.append("from pypto_pro.language import Vf as vf")
    definitions = list(printer.functions)
    parameters = []
    for declared in kernel.signature:
        if isinstance(declared, Tiling):
            imports.insert(0, "from dataclasses import dataclass\n")
            class_name = speller.names.fresh(declared.class_name)
            definitions.insert(0, _tiling_class(class_name, declared))
            parameters.append(f"{declared.name}: {class_name}")
        else:
            parameters.append(_parameter(declared))
    header = call_lines(f"def {function_name(kernel)}", parameters, "", end=":")
    definitions.append([f"@pl.jit(auto_mutex={kernel.auto_mutex})", *header, *lines])
    return "\n\n\n".join("\n".join(part) for part in (imports, *definitions)) + "\n"


def _parameter(declared: Pointer | TensorRef | Var) -> str:
    dtype = spell(declared.dtype)
    if isinstance(declared, TensorRef):
        sizes = ", ".join(
            str(size.value) if isinstance(size, Const) else "pl.DYNAMIC" for size in declared.shape
        )
        layout = "" if declared.layout is Layout.ND else f", {spell(declared.layout)}"
        return f"{declared.pointer.name}: pl.Tensor[[{sizes}], {dtype}{layout}]"
    return (
        f"{declared.name}: pl.Ptr[{dtype}]" if isinstance(declared, Pointer) else f"{declared.name}: {dtype}"
    )


def _tiling_class(name: str, tiling: Tiling) -> list[str]:
    lines = ["@dataclass", f"class {name}:"]
    for field, param in tiling.fields:
        kind = _FIELD_TYPES[param.dtype]
        annotation = f'"{kind}[{param.length}]"' if isinstance(param, Array) else kind
        lines.append(f"{INDENT}{field}: {annotation}")
    return lines
