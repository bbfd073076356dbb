"""One kernel of a module: its constants, its functions, and what its parameters are given."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from pto_inductor.lowering.verify import require
from pto_inductor.scheduler.buffers import pointer_type
from pto_inductor.scheduler.form import given_as
from pto_inductor.scheduler.host import Argument, Float, Launch, Pointer, Stride
from pto_inductor.templates import declarations
from pto_inductor.templates.pipeline import is_pipelined, write_pipeline
from pto_inductor.templates.registers import LANES
from pto_inductor.templates.scalars import Scalars
from pto_inductor.templates.scope import Scope
from pto_inductor.templates.tree import Code, Function, call, names_in, walk


@dataclass(frozen=True)
class KernelSource:
    constants: dict[str, tuple[int, str]]  # each with its comment
    functions: list[Function]  # the kernel is the last
    arguments: list[Argument]

    @property
    def name(self) -> str:
        return self.functions[-1].name


def write_kernel(launch: Launch, name: str) -> KernelSource:
    plan, design = launch.plan, launch.plan.design
    constants = {
        name: (value, design.definitions.get(name, (0, ""))[1]) for name, value in plan.constants.items()
    }
    constants["LANES"] = LANES, "32-bit numbers in a register"
    scope = Scope(plan, Scalars(design.form, launch.numbers, design.large_scalars), constants)
    loops = write_pipeline(scope)

    code = Code()
    code.let("blocks", "pl.get_block_num()")
    code.let(
        "block", "pl.get_block_idx() // pl.get_subblock_num()" if design.products else "pl.get_block_idx()"
    )
    code.let("constants", call("pl.make_tuple", **{name: name for name in _floats_read(scope)}))
    declarations.declare_tensors(scope, code)
    declarations.declare_tiles(scope, code)
    code.comment()
    code.extend(loops)

    offered = _parameters(scope, launch)
    needed = scope.free_names(code)
    require(offered.keys() >= set(needed), "a kernel reads only its parameters", set(needed) - offered.keys())
    params = {name: each for name, each in offered.items() if name in needed}
    pipeline = (
        call("pl.pipeline.PipelineConfig", preload=design.style.preload) if is_pipelined(design) else None
    )
    kernel = Function(
        name,
        {name: annotation for name, (annotation, _) in params.items()},
        "Sizes and strides are arguments, so one kernel serves every length.",
        code.needed(),
        call("pl.jit", auto_mutex="True", pipeline=pipeline),
    )
    _set_apart(scope, kernel, launch.prefix)
    return KernelSource(
        scope.constants, [*scope.functions, kernel], [argument for _, argument in params.values()]
    )


def _floats_read(scope: Scope) -> list[str]:
    """Some were only for lines that have been dropped."""
    values = (getattr(node, "value", None) for function in scope.functions for node in walk(function.body))
    parts = (part for value in values if value for part in ast.walk(value))
    read = {part.attr for part in parts if isinstance(part, ast.Attribute)}
    return [name for name in scope.scalars.floats if name in read]


def _parameters(scope: Scope, launch: Launch) -> dict[str, tuple[str, Argument]]:
    """All that a kernel may ask for, each with its annotation."""
    design = scope.design
    params: dict[str, tuple[str, Argument]] = {}
    for name, tensor in scope.tensors.items():
        params[f"{name}_ptr"] = (
            f"pl.Ptr[pl.DT_{pointer_type(given_as(tensor)).name}]",
            Pointer(launch.tensors[name]),
        )
        for stride, dim in declarations.strides_of(scope, tensor).items():
            params[stride] = (
                "pl.DT_INT64",
                Stride(launch.tensors[name], dim, tensor.dims[dim] in design.form.batch),
            )
    for name, handoff in ({} if design.on_chip else design.handoffs).items():
        params[f"{name}_ptr"] = f"pl.Ptr[pl.DT_{handoff.dtype.name}]", Pointer(launch.tensors[name])
    numbers: dict[str, Argument] = {**launch.numbers, **scope.scalars.arguments}
    # The snapshot misaligns an 8-byte argument that follows a float, so those come last.
    for name, number in sorted(numbers.items(), key=lambda each: isinstance(each[1], Float)):
        params[name] = "pl.DT_FP32" if isinstance(number, Float) else "pl.DT_INT64", number
    return params


def _set_apart(scope: Scope, kernel: Function, prefix: str) -> None:
    """Puts `prefix` before the constants and the functions that belong to this kernel alone."""
    if not prefix:
        return
    renamed = {name: prefix.upper() + name for name in scope.constants if name != "LANES"}
    renamed |= {function.name: prefix + function.name for function in scope.functions}
    scope.constants = {renamed.get(name, name): each for name, each in scope.constants.items()}
    for function in (*scope.functions, kernel):
        function.name = renamed.get(function.name, function.name)
        for name in (name for node in walk(function.body) for name in names_in(node)):
            name.id = renamed.get(name.id, name.id)
