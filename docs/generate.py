"""Writes the files that are made from the op table: the op reference, and the stub that editors read.

Run it after changing an op's record. A test fails while either file is out of date.
"""

from __future__ import annotations

import inspect
import textwrap
from enum import Enum
from pathlib import Path

import pto_inductor.language as pl
from pto_inductor.ir.ops import FAMILIES
from pto_inductor.ir.ops.record import Kind
from pto_inductor.ir.revisions import ONE_SIDED
from pto_inductor.ir.types import DType, Layout, Pipe, spell
from pto_inductor.language import api, namespaces
from pto_inductor.language.calls import KernelOnly, Verbatim
from pto_inductor.language.intrinsics import INTRINSICS

ROOT = Path(__file__).resolve().parent.parent

INTRODUCTION = """\
# Op reference

Every function of `pl`, written by `docs/generate.py` from the records that the parser, the verifier and the
targets read. [Writing kernels](writing-kernels.md) introduces them, and [the language](language.md) gives
the rules for everything around them.

An op writes into its first operand. *Pipe* is the queue that runs it. *Dtypes* are those of the first tile or
register that it reads. An op marked † is accepted by the vendor's parser, but is not in its public list. One
marked *later* or *snapshot* is only in [that revision](language.md#revisions).
"""


def cell(text):
    return " ".join(text.split()).replace("|", "\\|")


def operand(param):
    if Kind.OPTION in param.kinds:
        if isinstance(param.choices, type):
            return f"`{param.name}`: {'a dtype' if param.choices is DType else f'`{param.choices.__name__}`'}"
        return (
            param.choices and f"`{param.name}`: {' or '.join(f'`{spell(each)}`' for each in param.choices)}"
        )
    spaces = f" in {' or '.join(space.name for space in param.spaces)}" if param.spaces else ""
    kinds = (kind.value + spaces * (kind is Kind.TILE) for kind in param.kinds)
    return f"`{param.name}`: {' or '.join(kinds)}"


def only_in(function):
    only = ONE_SIDED.get(function.spelling)
    return f" *{only.revision.name}*" if only else ""


def op_row(record):
    function = namespaces.FUNCTIONS[record.name]
    pipe = record.pipe.name if isinstance(record.pipe, Pipe) else "by operands" if record.pipe else "none"
    operands = {}
    for name, _, kind in (text.partition(": ") for text in map(operand, record.params) if text):
        operands.setdefault(kind, []).append(name)
    described = "; ".join(f"{', '.join(names)}: {kind}" for kind, names in operands.items())
    dtypes = " ".join(dtype.name for dtype in record.dtypes)
    call = f"`{function!r}`{'' if record.exported else ' †'}{only_in(function)}"
    return f"| {' | '.join(map(cell, (call, record.summary, described, pipe, dtypes)))} |"


def reference():
    lines = [INTRODUCTION, "## Declarations, scalars and control flow\n", "| Call | Meaning |", "|---|---|"]
    tile_type = ", ".join(inspect.signature(pl.TileType).parameters)
    lines.append(f"| `pl.TileType({tile_type})` | {cell(pl.TileType.__doc__)} |")
    lines += [
        f"| `{function!r}`{only_in(function)} | {cell(function.__doc__)} |"
        for function in INTRINSICS.values()
    ]
    for family, records in FAMILIES.items():
        lines += [
            f"\n## {family}\n",
            "| Call | Meaning | Operands | Pipe | Dtypes |",
            "|---|---|---|---|---|",
        ]
        lines += (op_row(record) for record in records if record.name not in INTRINSICS)
    lines += ["\n## Options\n", "| Enum | Members |", "|---|---|"]
    lines.append(f"| dtypes | {' '.join(f'`{spell(dtype)}`' for dtype in DType)} |")
    for name, enum in sorted(api.ENUMS.items()):
        lines.append(f"| `pl.{name}` | {' '.join(f'`{member}`' for member in enum.__members__)} |")
    return "\n".join(lines) + "\n"


def function_stub(name, function):
    def parameter(each):
        default = (
            Verbatim(each.default.removeprefix("pl.")) if isinstance(each.default, Verbatim) else each.default
        )
        return each.replace(annotation=Verbatim("Any"), default=default)

    signature = inspect.Signature(
        [parameter(each) for each in inspect.signature(function).parameters.values()]
    )
    doc = inspect.getdoc(function).replace("\\", "\\\\")
    return f"def {name}{signature} -> Any:\n" + textwrap.indent(f'"""{doc}"""', "    ")


def namespace_stub(name, module):
    members = [f'"""{module.__doc__}"""']
    for member, value in vars(module).items():
        if isinstance(value, type):
            members.append(f"{member} = {value.__module__}.{value.__name__}")
        elif not member.startswith("_"):
            members.append(f"@staticmethod\n{function_stub(member, value)}")
    return f"class {name}:\n" + textwrap.indent("\n".join(members), "    ")


def stub():
    lines, modules = [], {"pto_inductor.language.decorators"}
    for name in [*pl.__all__, "load_module"]:
        value = getattr(pl, name)
        if name in (
            "Tensor",
            "Ptr",
            "Tile",
            "Scalar",
        ):  # their subscripts are values, which no checker expects
            lines.append(f'{name}: Any\n"""{inspect.getdoc(value)}"""')
        elif isinstance(value, KernelOnly) or name == "jit":
            lines.append(function_stub(name, value))
        elif inspect.ismodule(value):
            lines.append(namespace_stub(name, value))
        elif isinstance(value, DType | Layout):
            lines.append(f"{name}: Any")
        else:
            owner = type(value) if isinstance(value, Enum) else value
            modules.add(owner.__module__)
            member = f".{value.name}" if isinstance(value, Enum) else ""
            lines.append(f"{name} = {owner.__module__}.{owner.__name__}{member}")
    header = [
        "# Written by docs/generate.py from the op table.",
        "# ruff: noqa",
        "# fmt: off",
        "from typing import Any",
    ]
    return "\n".join([*header, *(f"import {module}" for module in sorted(modules)), "", *lines]) + "\n"


def files():
    return {ROOT / "docs/ops.md": reference(), ROOT / "pto_inductor/language/__init__.pyi": stub()}


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text, encoding="utf-8")
