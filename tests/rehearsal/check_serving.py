"""A decoding step with pages, experts and narrow weights, and packed documents, with no read back."""

import pytest
import torch
import torch.nn.functional as F

from tests.graphs import test_quantised, test_serving
from tests.rehearsal.device import tally
from tests.rehearsal.support import assert_close, to

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def step(query, keys, values, table, lengths, slots, experts, ends, packed, scales):
    keys.flatten(0, 1)[slots] = query[:, :2, 0] * 2
    x = test_serving.by_brackets(query, keys, values, table, lengths).flatten(1)
    return test_quantised.int4(F.silu(F.grouped_mm(x, experts, offs=ends)), packed, scales)


def inputs(seed):
    torch.manual_seed(seed)
    *tensors, table, lengths = test_serving.paged()
    slots, ends = table[:, 0].long() * 16 + seed, test_serving.ends(seed, 2, 3)
    weights = test_quantised.codes(40, 32, dtype=torch.uint8), test_serving.rand(40, 2) / 9
    return [*tensors, table, lengths - seed, slots, test_serving.rand(3, 128, 64) / 9, ends, *weights]


def test_a_captured_step_follows_new_tables_lengths_and_groups():
    compiled, given, graph = torch.compile(step, backend="pto"), to("npu", inputs(0)), torch.npu.NPUGraph()
    compiled(*given)
    tally.reset()
    with torch.npu.graph(graph):
        result = compiled(*given)
    assert len(tally.launches) == 4 and not tally.reads
    for seed in (1, 2):
        fresh = inputs(seed)
        for tensor, values in zip(given, fresh, strict=True):
            tensor.copy_(values)
        graph.replay()
        assert_close([result, given[1]], [step(*fresh), fresh[1]], 3e-2)


def test_packed_documents_are_searched_on_the_device():
    def packed(query, key, value, document):
        return F.scaled_dot_product_attention(
            query, key, value, document[:, None] == document, enable_gqa=True
        )

    given = [*test_serving.heads(260), test_serving.numbered(60, 200)]
    on_device = to("npu", given)
    tally.reset()
    result = torch.compile(packed, backend="pto")(*on_device)
    assert len(tally.launches) == 3 and not tally.reads
    assert_close([result], [packed(*given)], 2e-2)
