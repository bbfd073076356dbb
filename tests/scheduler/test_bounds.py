import math
import sys

import torch
from hypothesis import given
from hypothesis import strategies as st

from pto_inductor.lowering.expr import apply, cast, contract, where
from pto_inductor.lowering.formulas import absolute, ge, le, lt
from pto_inductor.scheduler.bounds import live_range
from pto_inductor.scheduler.form import COLUMN, DEPTH, ROW, WIDTH, Contraction, Form
from pto_inductor.scheduler.form.carry import LOWEST
from pto_inductor.scheduler.symbols import evaluate
from tests.scheduler.evaluator import Values
from tests.templates.samples import COLUMNS, ROWS, matmul, operand, output

LENGTH = 24
QUERY, KEY = operand("query", torch.float32, ROW, DEPTH), operand("key", torch.float32, COLUMN, DEPTH)
SCORE = matmul(QUERY, KEY)


def chain(scores, streamed):
    held = ROW if streamed == COLUMN else COLUMN
    value = operand("value", torch.float32, streamed, WIDTH)
    product = contract(apply("exp", scores), value.value, Contraction(streamed))
    out = output("out", product, torch.float32, held, WIDTH)
    return Form("chain", (), held, streamed, (QUERY, KEY, value), (), (out,))


def bounds(scores, start, count, streamed=COLUMN):
    live = live_range(chain(scores, streamed), large_scalars=False)
    known = {"row_start": start, "column_start": start, "rows": count, "columns": count}
    known |= {"row_count": LENGTH, "column_count": LENGTH}
    return [None if each is None else evaluate(each, known) for each in (live.first, live.last)]


small = st.integers(-3, 3)
offsets = st.integers(-30, 30) | st.sampled_from([sys.maxsize, -sys.maxsize, 2**40])
linear = st.builds(lambda a, b, c: ROWS * a + COLUMNS * b + c, small, small, offsets)
terms = st.one_of(linear, linear.map(absolute), st.just(COLUMN.size - ROWS))
comparisons = st.builds(
    lambda op, a, b, dtype: apply(op, cast(a, dtype), cast(b, dtype)),
    st.sampled_from(["lt", "le", "gt", "ge", "eq", "ne"]),
    terms,
    terms,
    st.sampled_from([torch.int64, torch.int64, torch.float32, torch.int8]),
)
conditions = st.recursive(
    comparisons,
    lambda inner: st.builds(apply, st.sampled_from(["and", "or"]), inner, inner) | inner.map(lambda x: ~x),
    max_leaves=3,
)


@given(conditions, st.booleans(), st.sampled_from([ROW, COLUMN]), st.integers(0, 20), st.integers(1, 4))
def test_no_live_score_is_skipped(condition, additive, streamed, start, count):
    scores = (
        SCORE + where(condition, 0.0, -math.inf) if additive else where(condition, -math.inf, SCORE) * 0.5
    )
    values = Values(chain(scores, streamed), *torch.ones(3, LENGTH, 2))(scores)
    alive = values[..., 0, 0].expand(LENGTH, LENGTH) > -math.inf
    needed = alive[start : start + count].any(0).nonzero()
    first, last = bounds(scores, start, count, streamed)
    assert first is None or (needed >= first).all()
    assert last is None or (needed <= last).all()


def test_causal_and_window_masks_are_cut_exactly():
    gap = ROWS - COLUMNS
    assert bounds(where(lt(gap, 0), -math.inf, SCORE), 8, 4) == [None, 11]
    assert bounds(0.125 * where(lt(cast(gap, torch.float32), 0), -math.inf, SCORE), 8, 4) == [None, 11]
    assert bounds(where(lt(gap, 0), -math.inf, SCORE), 8, 4, streamed=ROW) == [8, None]
    assert bounds(where(lt(absolute(gap), 3), SCORE, -math.inf), 8, 4) == [6, 13]
    assert bounds(where(ge(gap, 0) & le(gap, sys.maxsize), SCORE, -math.inf), 8, 4) == [None, 11]


def test_a_finite_mask_or_one_under_a_tanh_skips_nothing():
    future = lt(ROWS, COLUMNS)
    assert bounds(where(future, LOWEST, SCORE), 8, 4) == [None, None]
    assert bounds(apply("tanh", where(future, -math.inf, SCORE)), 8, 4) == [None, None]
