"""Where the vendor's compiler reads a kernel's text rather than its values, and so accepts one spelling."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from pto_inductor.errors import KernelError, Span
from pto_inductor.ir.types import Space
from pto_inductor.language.parameters import Parameter, PointerParameter, TensorParameter
from pto_inductor.language.source import Definition, statements_in


def check_spelling(definition: Definition, parameters: Sequence[Parameter], *, pipelined: bool) -> None:
    in_full = {each.name for each in parameters if isinstance(each, TensorParameter | PointerParameter)}
    for arg in definition.node.args.args:
        if arg.arg in in_full and not isinstance(arg.annotation, ast.Subscript):
            message = f"the vendor's compiler cannot follow another name for the type of `{arg.arg}`"
            raise KernelError(
                message, Span(definition.file, arg.lineno), "write pl.Tensor[...] or pl.Ptr[...]"
            )
    for node in statements_in(definition.node.body) if pipelined else ():
        keywords = _keywords(node.value) if isinstance(node, ast.Assign) else {}
        if "fwd_ids" in keywords or "bwd_ids" in keywords:
            space = _keywords(keywords.get("type")).get("target_memory")
            if not isinstance(space, ast.Attribute) or space.attr not in Space.__members__:
                message = (
                    "the vendor's auto pipeline must see a shared group's memory space in its declaration"
                )
                hint = "type=pl.TileType(..., target_memory=pl.MemorySpace.Vec)"
                raise KernelError(message, Span(definition.file, node.lineno), hint)  # type: ignore[attr-defined]


def _keywords(node: ast.expr | None) -> dict[str | None, ast.expr]:
    return {keyword.arg: keyword.value for keyword in node.keywords} if isinstance(node, ast.Call) else {}
