import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from pto_inductor.lowering.expr import COLUMN, ROW, Expr, apply, where
from pto_inductor.scheduler.bounds import live_range
from pto_inductor.scheduler.primitives import LOWEST
from pto_inductor.scheduler.symbols import evaluate, symbol
from tests.templates.samples import COLUMNS, ROWS

SCORE = Expr("matmul")
LENGTH = 24
_TORCH = {"and": torch.logical_and, "or": torch.logical_or, "not": torch.logical_not}


def values(node):
    positions = torch.arange(float(LENGTH))
    if node.op == "index":
        return (positions[:, None] if node.detail == ROW else positions).expand(LENGTH, LENGTH)
    if not node.args:
        return torch.full((LENGTH, LENGTH), {"const": node.detail, "size": float(LENGTH)}.get(node.op, 1.0))
    return (_TORCH.get(node.op) or getattr(torch, node.op))(*map(values, node.args))


def bounds(scores, start, count, streamed=COLUMN):
    live = live_range(scores, streamed, symbol("start"), symbol("count"))
    known = {"start": start, "count": count, "row_count": LENGTH, "column_count": LENGTH}
    return [None if each is None else evaluate(each, known) for each in (live.first, live.last)]


small = st.integers(-3, 3).map(float)
linear = st.builds(lambda a, b, c: ROWS * a + COLUMNS * b + c, small, small, st.integers(-30, 30).map(float))
terms = st.one_of(linear, linear.map(lambda x: apply("abs", x)), st.just(Expr("size", detail=COLUMN) - ROWS))
conditions = st.recursive(
    st.builds(apply, st.sampled_from(["lt", "le", "gt", "ge", "eq", "ne"]), terms, terms),
    lambda inner: (
        st.builds(apply, st.sampled_from(["and", "or"]), inner, inner)
        | st.builds(apply, st.just("not"), inner)
    ),
    max_leaves=3,
)


@given(conditions, st.booleans(), st.sampled_from([ROW, COLUMN]), st.integers(0, 20), st.integers(1, 4))
def test_no_live_score_is_skipped(condition, additive, streamed, start, count):
    scores = (
        SCORE + where(condition, 0.0, -math.inf) if additive else where(condition, -math.inf, SCORE) * 0.5
    )
    alive = values(scores) > -math.inf
    needed = (alive if streamed == COLUMN else alive.T)[start : start + count].any(0).nonzero()
    first, last = bounds(scores, start, count, streamed)
    assert first is None or (needed >= first).all()
    assert last is None or (needed <= last).all()


def test_causal_and_window_masks_are_cut_exactly():
    gap = ROWS - COLUMNS
    assert bounds(where(apply("lt", gap, 0.0), -math.inf, SCORE), 8, 4) == [None, 11]
    assert bounds(0.125 * where(apply("lt", gap, 0.0), -math.inf, SCORE), 8, 4) == [None, 11]
    assert bounds(where(apply("lt", gap, 0.0), -math.inf, SCORE), 8, 4, streamed=ROW) == [8, None]
    assert bounds(where(apply("lt", apply("abs", gap), 3.0), SCORE, -math.inf), 8, 4) == [6, 13]


def test_a_finite_mask_or_one_under_a_tanh_skips_nothing():
    future = apply("lt", ROWS, COLUMNS)
    assert bounds(where(future, LOWEST, SCORE), 8, 4) == [None, None]
    assert bounds(apply("tanh", where(future, -math.inf, SCORE)), 8, 4) == [None, None]
