"""Where the vendor's compiler reads a kernel's text rather than its values, and so accepts one spelling."""

from __future__ import annotations

import ast
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pto_inductor.errors import KernelError, KernelWarning, Span
from pto_inductor.ir.types import Space
from pto_inductor.language.decorators import Role, role_of
from pto_inductor.language.parameters import Parameter, PointerParameter, TensorParameter
from pto_inductor.language.source import Definition, definition_of, statements_in

_IN_FULL = "type=pl.TileType(..., target_memory=pl.MemorySpace.Vec)"


def warn_of_vendor(problem: str, span: Span, hint: str) -> None:
    """Not an error, since the `npu` target hands the vendor an expanded form of a hand-written kernel."""
    text = f"given this file directly, the vendor's compiler {problem}: {hint}"
    warnings.warn_explicit(text, KernelWarning, span.file, span.line)


def check_annotations(definition: Definition, parameters: Sequence[Parameter]) -> None:
    in_full = {each.name for each in parameters if isinstance(each, TensorParameter | PointerParameter)}
    for arg in definition.node.args.args:
        if arg.arg in in_full and not isinstance(arg.annotation, ast.Subscript):
            message = f"the vendor's compiler cannot follow another name for the type of `{arg.arg}`"
            raise KernelError(
                message, Span(definition.file, arg.lineno), "write pl.Tensor[...] or pl.Ptr[...]"
            )


def check_pipeline(kernel: Definition, outside: Mapping[str, Any]) -> None:
    spaces: dict[str, str | None] = {}  # of the groups that the kernel declares, where they are written out
    shared = set()
    for name, value in _assignments(kernel):
        keywords = _keywords(value)
        if "type" in keywords and "addrs" in keywords:
            space = getattr(_keywords(keywords["type"]).get("target_memory"), "attr", None)
            spaces[name] = space if space in Space.__members__ else None
            if "fwd_ids" in keywords or "bwd_ids" in keywords:
                shared.add(name)
                if not spaces[name]:
                    message = (
                        "the vendor's pipeline must see a shared group's memory space in its declaration"
                    )
                    raise KernelError(message, Span(kernel.file, value.lineno), _IN_FULL)
    for call in _calls(kernel):
        function: Any = outside.get(_name(call.func))
        if role_of(function) is Role.STAGE:
            stage = definition_of(function)
            given = {
                param.arg: _name(arg) for param, arg in zip(stage.node.args.args, call.args, strict=False)
            }
            _check_moves(stage, given, spaces, shared)


def _check_moves(
    stage: Definition, given: Mapping[str, str], spaces: Mapping[str, str | None], shared: set[str]
) -> None:
    """A move's pipe depends on both memory spaces. The unshared one is looked up by the parameter's name."""
    picked_from = {name: _group_of(value) for name, value in _assignments(stage)}
    for call in _calls(stage):
        params = [picked_from.get(_name(tile), "") for tile in call.args[:2]]
        if getattr(call.func, "attr", None) != "move" or shared.isdisjoint(map(given.get, params)):
            continue
        for param in params:
            group, span = given.get(param, ""), Span(stage.file, call.lineno)
            if group in spaces and group not in shared:
                if not spaces[group]:
                    warn_of_vendor(
                        f"must see the memory space of `{group}` in its declaration", span, _IN_FULL
                    )
                elif spaces.get(param) != spaces[group]:
                    problem = f"finds the groups of this move by name, and `{group}` is called `{param}` here"
                    warn_of_vendor(problem, span, f"rename the parameter `{param}` to `{group}`")


def _assignments(function: Definition) -> Iterator[tuple[str, ast.expr]]:
    for node in statements_in(function.node.body):
        if isinstance(node, ast.Assign):
            yield _name(node.targets[0]), node.value


def _calls(function: Definition) -> Iterator[ast.Call]:
    for node in statements_in(function.node.body):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            yield node.value


def _group_of(pick: ast.expr) -> str:
    """`group`, in `group.next()` or `group[i]`."""
    if isinstance(pick, ast.Call) and isinstance(pick.func, ast.Attribute):
        return _name(pick.func.value)
    return _name(pick.value) if isinstance(pick, ast.Subscript) else ""


def _name(node: ast.expr) -> str:
    return node.id if isinstance(node, ast.Name) else ""


def _keywords(node: ast.expr) -> dict[str | None, ast.expr]:
    return {keyword.arg: keyword.value for keyword in node.keywords} if isinstance(node, ast.Call) else {}
