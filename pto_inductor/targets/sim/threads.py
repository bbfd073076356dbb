"""`pl.simt.launch`. Its threads cannot wait for each other, so they run one after another, on pipe V."""

from __future__ import annotations

from dataclasses import replace

from pto_inductor.ir.nodes import Body, Const, For, Op, Statement, Var, VectorFunction
from pto_inductor.ir.rewrite import rewrite
from pto_inductor.ir.types import DType, Pipe


def threads_as_loops(function: VectorFunction) -> Body:
    def on_vector_pipe(node: Statement) -> Body:
        if isinstance(node, Op) and node.record.pipe is Pipe.S:
            node = replace(node, record=replace(node.record, pipe=Pipe.V), locks=function.locks)
        return (node,)

    body = rewrite(function.body, on_vector_pipe)
    for axis, count in zip("xyz", function.threads or (), strict=True):
        start, stop, step = (Const(bound, DType.UINT32) for bound in (0, count, 1))
        body = (For(Var(f"thread_idx_{axis}", DType.UINT32), start, stop, step, body, function.span),)
    return body
