"""Keeps planned and printed programs in the disk cache, so that a later process does neither."""

from __future__ import annotations

import dataclasses
import functools
import sys
from typing import Any

import sympy
import torch

from pto_inductor import cache
from pto_inductor.lowering.expr import Expr, postorder
from pto_inductor.machine import Machine
from pto_inductor.options import Options
from pto_inductor.runtime.loader import Written, write
from pto_inductor.scheduler.schedule import Problem, best_outline, schedule

_PLAIN = (type(None), bool, int, float, str, torch.dtype)  # whose `repr` says all


class _Undescribed(Exception):
    """A problem holds something that a key cannot stand for."""


@functools.lru_cache(maxsize=512)
def written_for(problem: Problem, options: Options, machine: Machine, origins: tuple[str, ...]) -> Written:
    """The cheapest program for a problem. `origins` are the user's lines that it computes."""

    def anew() -> Written:
        return write(schedule(best_outline(problem, options, machine), options, machine), origins)

    if problem.dynamic:  # each length would leave an entry of its own
        return anew()
    try:
        described = _described((problem, options, machine, origins), {})
    except _Undescribed:
        return anew()
    key = cache.digest(cache.code_digest(), sys.version, sympy.__version__, torch.__version__, described)
    return cache.remembered(cache.PROGRAMS, key, anew)


def _described(part: Any, expressions: dict[Expr, str]) -> str:
    """As text that is the same in every process. `expressions` has the digests of those met so far."""
    if type(part) in _PLAIN:
        return repr(part)
    if isinstance(part, sympy.Basic):
        return sympy.srepr(part)
    if isinstance(part, Expr):
        for node in postorder([part], stop=expressions.__contains__):
            if node not in expressions:
                fields = node.op, node.dtype, node.args, node.detail
                expressions[node] = cache.digest(_described(fields, expressions))
        return expressions[part]
    if isinstance(part, tuple):
        items = [_described(each, expressions) for each in part]
    elif isinstance(part, frozenset):
        items = sorted(_described(each, expressions) for each in part)
    elif dataclasses.is_dataclass(part):
        items = [_described(getattr(part, each.name), expressions) for each in dataclasses.fields(part)]
    else:
        raise _Undescribed
    return f"{type(part).__name__}({', '.join(items)})"
