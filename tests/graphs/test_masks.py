"""Masks as `transformers` builds them: with `&`, with indexing by ranges, and with offsets in tensors."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.graphs.harness import check, compiled, recording

TILE = {"m": 32, "n": 32}


def attend(q, k, v, padding, seen):
    entries, keys = torch.arange(len(q))[:, None, None, None], torch.arange(k.shape[2])
    queries = torch.arange(q.shape[2])[:, None] + seen
    return F.scaled_dot_product_attention(
        q, k, v, (keys <= queries) & (keys > queries - 90) & padding[entries, keys]
    )


def inputs(queries, seen):
    q, k, v = (torch.randn(2, 2, length, 16) for length in (queries, 200, 200))
    return q, k, v, torch.rand(2, 210) > 0.2, seen


@pytest.mark.parametrize("target", ["sim", "cpu"])
def test_an_offset_in_a_tensor_may_be_anything(target):
    for seen in (0, 37, 170, -5, 2**32 + 3, -(2**40)):
        run = check(attend, lambda seen=seen: inputs(40, torch.tensor([seen])), target=target, tile=TILE)
        assert run.names == ["attention"] and not run.unfused


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_keys_beyond_an_offset_are_not_read(queries, dtype):
    q, k, v, padding, seen = inputs(queries, torch.tensor([100, 10], dtype=dtype).view(2, 1, 1, 1))
    expected = attend(q, k, v, padding, seen)
    v[0, :, 160:] = v[0, :, :5] = v[1, :, 64:] = math.nan
    with recording():
        torch.testing.assert_close(compiled(attend, tile=TILE)(q, k, v, padding, seen), expected)


@pytest.mark.parametrize(
    ("index", "is_view"),
    [
        (lambda x: x[torch.arange(3)[:, None] * 2 + 1, torch.arange(5, 70)], True),
        (lambda x: x[torch.arange(8), torch.arange(8)[None, :, None] * 0 + torch.arange(1)], False),
        (lambda x: x[torch.arange(3)[:, None] - 1, torch.arange(70)], False),
        (lambda x: x[torch.arange(3)[:, None].square(), torch.arange(70)], False),
    ],
)
def test_indexing_by_ranges_is_a_view(index, is_view):
    run = check(lambda x: index(x).exp(), lambda: (torch.randn(8, 70),))
    looks_up = "index" in run.unfused or any(each.tables for form in run.forms for each in form.operands)
    assert run.report.kernels and looks_up != is_view


def test_a_large_mask_that_heads_share_is_turned_once():
    def sdpa(q, mask):
        return F.scaled_dot_product_attention(q, q, q, mask)

    def make(heads, length, device="cpu"):
        q = torch.randn(1, heads, length, 64, dtype=torch.bfloat16, device=device)
        return q, torch.randn(1, 1, length, length, device=device) > -1

    for heads, is_turned in (64, True), (1, False):
        with recording() as run:
            compiled(sdpa)(*make(heads, 1024, "meta"))
        assert ("mask_turned" not in run.report.kernels[0].source) == is_turned == bool(run.unfused)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pto_inductor.scheduler.recognition.turning.SHORTEST_LIBRARY_CALL", -math.inf)
        assert check(sdpa, lambda: make(2, 70)).unfused == {"copy_"}
