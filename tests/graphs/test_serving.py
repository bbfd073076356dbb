"""Pages, indexed loads and stores, packed documents, experts and the router."""

import math
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import pto_inductor
from pto_inductor.language import load_module
from pto_inductor.targets.settings import Settings
from tests.graphs.harness import check, compiled

BOTH = pytest.mark.parametrize("target", ["sim", "cpu"])
PASSES = ("index", "gather", "embedding", "scatter", "clone", "_to_copy", "mm", "where", "cat")


def rand(*shape):
    return torch.randn(shape).bfloat16()


def ends(*numbers):
    return torch.tensor(numbers, dtype=torch.int32)


# Pages.


def paged(page=16, pages=4, queries=1, index=torch.int32, stale=False):
    lengths = torch.tensor([5, page * pages, page * pages // 2 + 1])
    table = torch.randperm(3 * pages).view(3, pages)
    keys, values = rand(2, 3 * pages, page, 2, 32)
    for own, length in zip(table, lengths, strict=True) if stale else ():
        unused = (torch.arange(page * pages) >= length).view(pages, page, 1, 1)
        keys[own], values[own] = (each[own].masked_fill(unused, math.nan) for each in (keys, values))
    return rand(3, 4, queries, 32), keys, values, table.to(index), lengths


def attend(query, key, value, lengths):
    """The queries are a sequence's last tokens."""
    last = lengths.view(-1, 1, 1, 1) - torch.arange(query.shape[2], 0, -1, device=query.device)[:, None]
    live = torch.arange(key.shape[2], device=key.device) <= last
    return F.scaled_dot_product_attention(query, key, value, live, enable_gqa=True)


def by_brackets(query, keys, values, table, lengths):
    return attend(query, *(each[table].flatten(1, 2).transpose(1, 2) for each in (keys, values)), lengths)


def by_index_select(query, keys, values, table, lengths):
    picked = (each.index_select(0, table.flatten()).view(3, -1, 2, 32) for each in (keys, values))
    return attend(query, *(each.transpose(1, 2) for each in picked), lengths)


def by_gather(query, keys, values, table, lengths):
    index = table.long().view(-1, 1, 1, 1).expand(-1, *keys.shape[1:])
    return attend(
        query, *(each.gather(0, index).view(3, -1, 2, 32).transpose(1, 2) for each in (keys, values)), lengths
    )


def by_embedding(query, keys, values, table, lengths):
    picked = (F.embedding(table, each.flatten(1)).view(3, -1, 2, 32) for each in (keys, values))
    return attend(query, *(each.transpose(1, 2) for each in picked), lengths)


def by_slots(query, keys, values, table, lengths):
    slots = (table[:, :, None] * keys.shape[1] + torch.arange(keys.shape[1])).flatten(1)
    return attend(query, *(each.flatten(0, 1)[slots].transpose(1, 2) for each in (keys, values)), lengths)


def heads_first(query, keys, values, table, lengths):
    picked = (each.permute(2, 0, 1, 3)[:, table].flatten(2, 3) for each in (keys, values))
    return attend(query, *(each.transpose(0, 1) for each in picked), lengths)


def cut_short(query, keys, values, table, lengths):
    picked = (each[table].flatten(1, 2)[:, :37].transpose(1, 2) for each in (keys, values))
    return attend(query, *picked, lengths)


def assert_only_attention(run):
    assert run.names == ["attention"]
    assert not run.left(*PASSES)


@pytest.mark.parametrize(
    "spelling", [by_brackets, by_index_select, by_gather, by_embedding, by_slots, heads_first, cut_short]
)
def test_spellings_of_pages(spelling):
    assert_only_attention(check(spelling, paged))


@BOTH
@pytest.mark.parametrize(("page", "pages", "queries"), [(128, 3, 1), (24, 5, 3), (1, 40, 1), (16, 20, 5)])
def test_any_size_of_page(page, pages, queries, target):
    assert_only_attention(check(by_brackets, lambda: paged(page, pages, queries, torch.int64), target=target))


def test_chunked_prefill_with_a_soft_cap_and_a_window():
    def capped(query, keys, values, table, lengths):
        key, value = (each[table].flatten(1, 2).transpose(1, 2) for each in (keys, values))
        gap = (lengths.view(-1, 1, 1, 1) + torch.arange(70)[:, None]) - torch.arange(160)
        scores = 5 * torch.tanh(query[:, :2] @ key.mT / 20)
        return scores.masked_fill((gap < 0) | (gap > 45), -math.inf).softmax(-1) @ value

    def inputs():
        return *paged(16, 10, 70)[:4], torch.tensor([0, 90, 53])

    assert_only_attention(check(capped, inputs, tile={"m": 32, "n": 32}))


@BOTH
def test_what_lies_past_a_length_reaches_no_result(target):
    torch._dynamo.reset()
    step = compiled(by_brackets, target)
    for queries in 1, 3:  # the second count makes the size dynamic
        clean, stale = (step(*seeded(paged, 16, 24, queries, stale=each)) for each in (False, True))
        assert torch.equal(clean, stale)


def seeded(make, *args, **kwargs):
    torch.manual_seed(0)
    return make(*args, **kwargs)


def test_a_position_for_each_query_ends_the_pages_too():
    def by_positions(query, keys, values, table, positions):
        key, value = (each[table].flatten(1, 2).transpose(1, 2) for each in (keys, values))
        live = torch.arange(key.shape[2]) <= positions[:, None, :, None]
        return F.scaled_dot_product_attention(query, key, value, live, enable_gqa=True)

    *clean, lengths = seeded(paged, queries=3)
    positions = lengths[:, None] - torch.tensor([3, 1, 2])
    actual = compiled(by_positions)(*seeded(paged, queries=3, stale=True)[:4], positions)
    torch.testing.assert_close(actual, by_positions(*clean, positions), atol=2e-2, rtol=2e-2)


@BOTH
def test_values_that_the_program_clears_itself(target):
    def cleared(query, keys, values, table, lengths):
        key, value = (each[table].flatten(1, 2).transpose(1, 2) for each in (keys, values))
        live = torch.arange(64) < lengths.view(3, 1, 1, 1)
        return (query[:, :2] @ key.mT).where(live, -math.inf).softmax(-1) @ value.where(live.mT, 0)

    assert_only_attention(check(cleared, lambda: paged(queries=4, stale=True), target=target))


def test_short_sequences_take_less_time():
    def modelled(length):
        *tensors, _ = paged(64, 16)
        with pto_inductor.explain() as report:
            compiled(by_brackets, split="none")(*tensors, torch.full([3], length))
        return report.modelled_us

    assert modelled(60) < modelled(1024) / 2


def test_every_size_may_be_dynamic():
    run = check(by_brackets, paged, dynamic=True)
    assert run.names == ["attention"] and not run.left("index", "clone", "_to_copy")


def test_latent_attention_reads_both_caches_where_they_lie():
    def absorbed(query, rotated, latents, keys, table, lengths):
        latent, key = (each[table].flatten(1, 2) for each in (latents, keys))
        scores = (query @ latent.mT + rotated @ key.mT) * 0.1
        return scores.masked_fill(torch.arange(96) >= lengths.view(-1, 1, 1), -math.inf).softmax(-1) @ latent

    def inputs():
        table, lengths = torch.randperm(12).view(2, 6), torch.tensor([70, 9])
        return rand(2, 16, 96), rand(2, 16, 32), rand(12, 16, 96), rand(12, 16, 32), table, lengths

    assert_only_attention(check(absorbed, inputs))


# Indices that are wrong, negative or given twice.


@BOTH
def test_a_bad_page_raises_as_in_eager_and_changes_nothing(target):
    query, keys, values, table, lengths = paged()
    function = compiled(by_brackets, target)
    with pytest.raises(IndexError, match="index 12 is out of bounds"):
        function(query, keys, values, table.where(table != 3, 12), lengths)
    with pto_inductor.explain() as report:
        negative = function(query, keys, values, table - 12, lengths)
    assert [kernel.name for kernel in report.kernels] == ["attention_kernel"]
    assert torch.equal(negative, function(query, keys, values, table, lengths))


def test_an_embedding_takes_no_negative_index():
    with pytest.raises(IndexError, match="out of range"):
        compiled(lambda ids, w: F.embedding(ids, w) * 2)(torch.tensor([1, -1]), rand(5, 64))


def write(cache, slots, x):
    cache[slots] = x * 2
    return cache


def test_the_last_of_two_writes_counts():
    run = check(write, lambda: (rand(9, 64), torch.tensor([8, 2, -1]), rand(3, 64)))
    assert not run.names


def test_an_exported_kernel_stays_inside_its_tensors():
    """As on the chip, where nothing checks the indices first."""
    with pto_inductor.explain() as report:
        compiled(write)(rand(9, 64), torch.tensor([8, 2, 1]), rand(3, 64))
    module = load_module(report.kernels[0].source, Settings("sim"))
    memory, x = torch.zeros(29, 64).bfloat16(), rand(3, 64)
    given = {
        "x": x,
        "table": torch.tensor([[9], [-10], [-2]]),
        "target": memory[10:19, None].expand(9, 3, 64),
    }
    module.launch(**given)
    assert torch.equal(memory[17], x[2] * 2) and memory.count_nonzero() == 64


# Loads and stores.


@BOTH
def test_norm_rotary_and_cache_write_are_one_kernel(target):
    def rotate(key, gain, cos, sin, positions, cache, pages, slots):
        key = F.rms_norm(key, (64,), gain)
        first, second = key.chunk(2, -1)
        cache[pages, slots] = (
            key * cos[positions, None] + torch.cat([-second, first], -1) * sin[positions, None]
        )
        return cache

    def inputs():
        places = torch.tensor([[3, 1, 49, 0, 7], [0, 11, 2, -1, 4], [4, 15, 0, -2, 13]])
        return (
            rand(5, 2, 64),
            rand(64),
            rand(50, 64),
            rand(50, 64),
            places[0],
            rand(12, 16, 2, 64),
            *places[1:],
        )

    run = check(rotate, inputs, target=target)
    assert run.names == ["rms_norm_store"] and not run.unfused


def test_embeddings_fuse_with_what_follows():
    def embed(ids, words, places, gain):
        return F.layer_norm(F.embedding(ids, words) + places[:7], (96,), gain)

    run = check(embed, lambda: (torch.randint(50, (3, 7)), rand(50, 96), rand(9, 96), rand(96)))
    assert run.names == ["layer_norm"] and not run.unfused


def slices(x, a, b):
    x[1][:, :, :16] = a * 2
    x[2, 0] = b
    x[0, :, 1:3] += 1
    return x.sum(0)


def layers_of_one_cache(x, a, b):
    total = 0
    for layer in range(3):
        x[layer].index_copy_(1, torch.tensor([4, 0]), (b[:2] + layer).expand(4, 2, 32))
        total = total + x[layer].sum(1) * x[0, :, 0]
    return total


def reads_before_it_writes(x, a, b):
    old = x[0, 0] * 2
    x[0, 0] = b.exp()
    return old + x[0, 0]


def swaps_halves(x, a, b):
    x[..., :16], x[..., 16:] = x[..., 16:] * 2, x[..., :16] * 3
    return x + 1


def fills_zeros(x, a, b):
    whole = x.new_zeros(4, 6, 40)
    whole[..., 8:24] = a.relu()
    return whole + 1


@pytest.mark.parametrize(
    "function", [slices, layers_of_one_cache, reads_before_it_writes, swaps_halves, fills_zeros]
)
def test_writes_stay_in_place(function):
    def both(x, a, b):
        return function(x, a, b), x

    run = check(both, lambda: (rand(3, 4, 6, 32), rand(4, 6, 16), rand(6, 32)))
    assert run.names
    assert not run.unfused & {"slice_scatter", "select_scatter", "index_copy", "index_put", "copy"}


def test_a_later_call_may_write_over_its_own_source():
    def write(cache, x):
        cache[1:] = x * 2 + 1

    step, cache = compiled(write), torch.randn(300, 40)
    with pto_inductor.explain() as report:
        step(cache.clone(), torch.randn(299, 40))
    assert report.kernels
    expected = cache[:-1] * 2 + 1
    step(cache, cache[:-1])
    assert torch.equal(cache[1:], expected)


def test_a_copy_that_is_asked_for_stays_one():
    def changed(cache, slots, x):
        copy = cache.index_copy(0, slots, x * 2)
        cache.add_(1)
        return copy, cache

    assert "index_copy" in check(changed, lambda: (rand(9, 64), torch.tensor([8, 2]), rand(2, 64))).unfused


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_parts_of_a_cat_are_stored_side_by_side(dynamic):
    def joined(a, b, c):
        return torch.cat([a.relu() * 2, F.rms_norm(b, b.shape[-1:]), c + 1], -1)

    run = check(joined, lambda: (rand(7, 40), rand(7, 23), rand(7, 8)), dynamic=dynamic)
    assert len(run.names) == 3 and not run.left("cat", "copy")


# Packed documents.


def packed(query, key, value, document):
    position = torch.arange(query.shape[2])
    keep = (document[:, None] == document) & (position[:, None] >= position)
    return F.scaled_dot_product_attention(query, key, value, keep, enable_gqa=True)


def heads(tokens):
    return rand(1, 2, tokens, 32), rand(1, 1, tokens, 32), rand(1, 1, tokens, 32)


def numbered(*lengths):
    return torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))


@BOTH
def test_packed_documents_with_gradients(target):
    run = check(packed, lambda: (*heads(400), numbered(30, 0, 270, 100)), grad=True, target=target)
    searches = [kernel for kernel in run.report.kernels if kernel.name == "find_key_ranges_kernel"]
    assert "attention_gradient" in run.names and len(searches) == 2


@pytest.mark.parametrize(
    "numbers",
    [
        lambda: torch.randint(3, [300]),
        lambda: numbered(100, 100, 100) % 2,
        lambda: numbered(130, 170) + 2**40,
    ],
)
def test_documents_need_not_be_in_order_or_small(numbers):
    assert check(packed, lambda: (*heads(300), numbers()), tile={"m": 64, "n": 32}).names == ["attention"]


def test_documents_by_their_first_and_last_positions():
    def between(query, key, value, offsets):
        position = torch.arange(300)
        document = torch.searchsorted(offsets, position, right=True)
        keep = (position >= offsets[document - 1, None]) & (position < offsets[document, None])
        return F.scaled_dot_product_attention(query, key, value, keep, enable_gqa=True)

    run = check(between, lambda: (*heads(300), torch.tensor([0, 64, 64, 201, 300])))
    assert "bound_rows_kernel" in [kernel.name for kernel in run.report.kernels]


def test_tiles_outside_a_document_are_skipped():
    def modelled(count):
        tensors = (torch.empty(1, 32, 4096, 64, dtype=torch.bfloat16, device="meta") for _ in "qkv")

        def by_ends(query, key, value, ends):
            position = torch.arange(4096, device="meta")
            document = torch.bucketize(position, ends, right=True)
            return F.scaled_dot_product_attention(query, key, value, document[:, None] == document)

        with pto_inductor.explain() as report:
            compiled(by_ends)(*tensors, torch.empty(count, dtype=torch.int64, device="meta"))
        return report.modelled_us

    assert modelled(16) < modelled(2) / 4


# Experts.


def experts(x, gate_and_up, down, chosen, shares):
    numbers, order = chosen.flatten().sort(stable=True)
    offsets = (numbers == torch.arange(len(down))[:, None]).sum(1).cumsum(0, dtype=torch.int32)
    gate, up = F.grouped_mm(x[order // 2], gate_and_up.mT, offs=offsets).chunk(2, -1)
    results = F.grouped_mm(F.gelu(gate) * up, down.mT, offs=offsets)
    results = torch.empty_like(results).index_copy_(0, order, results)
    return (results.unflatten(0, chosen.shape) * shares[..., None]).sum(1).to(x.dtype)


def routed():
    chosen = (torch.rand(45, 5) * torch.tensor([1, 0, 3, 1, 0.5])).topk(2).indices
    return rand(45, 64), rand(5, 96, 64) / 8, rand(5, 64, 48) / 7, chosen, torch.rand(45, 2)


@BOTH
@pytest.mark.parametrize("dynamic", [False, True])
def test_experts_with_uneven_and_empty_groups(dynamic, target):
    run = check(experts, routed, target=target, dynamic=dynamic)
    assert [name for name in run.names if "grouped" in name][1:] == ["grouped_matmul_store"]
    assert not run.left("mm", "gelu", "index_copy")


@BOTH
def test_an_expert_with_no_tokens_gets_a_gradient_of_zero(target):
    def layer(x, weights, offsets):
        return F.silu(F.grouped_mm(x, weights, offs=offsets))

    run = check(
        layer, lambda: (rand(72, 32), rand(5, 32, 48) / 6, ends(0, 24, 24, 72, 72)), grad=True, target=target
    )
    assert sum("grouped" in name for name in run.names) == 3 and not run.left("mm")


def test_groups_of_columns_and_a_bias_for_each_expert():
    def both(x, weights, offsets, bias, numbers):
        return F.grouped_mm(weights.mT, x.T, offs=offsets), F.grouped_mm(x, weights, offs=offsets) + bias[
            numbers
        ]

    run = check(
        both, lambda: (rand(72, 32), rand(3, 32, 48), ends(24, 24, 72), rand(3, 48), numbered(24, 0, 48))
    )
    assert len(run.names) == 2 and not run.left("mm", "index")


def test_experts_picked_for_each_token():
    def picked(x, weights, numbers):
        return torch.bmm(weights[numbers], x[..., None]).relu()

    run = check(picked, lambda: (rand(6, 64), rand(4, 48, 64), torch.tensor([3, 0, 3, 1, 1, -1])))
    assert run.names == ["matmul_relu"] and not run.unfused


def test_offsets_that_decrease_are_left_to_aten():
    function, x, weights = compiled(lambda x, w, e: F.grouped_mm(x, w, offs=e)), rand(32, 16), rand(3, 16, 16)
    with pto_inductor.explain() as report:
        result = function(x, weights, ends(20, 8, 32))
    assert not report.kernels and "decrease" in report.fallbacks[0].reason
    assert torch.equal(result, F.grouped_mm(x, weights, offs=ends(20, 8, 32)))


def test_only_the_experts_that_are_used_are_read():
    def modelled(rows):
        x, weights = (
            torch.empty(shape, dtype=torch.bfloat16, device="meta")
            for shape in ((rows, 1024), (64, 1024, 1024))
        )
        with pto_inductor.explain() as report:
            compiled(lambda e: F.grouped_mm(x, weights, offs=e))(
                torch.empty(64, dtype=torch.int32, device="meta")
            )
        return report.modelled_us

    assert modelled(8) < modelled(64) / 4


# The router and the head.


@BOTH
@pytest.mark.parametrize("rows", [3, 520])
def test_a_router_is_one_kernel(rows, target):
    def route(logits):
        shares, chosen = logits.softmax(-1).topk(4)
        return (shares / shares.sum(-1, True)).bfloat16(), chosen

    run = check(route, lambda: (torch.randn(rows, 60),), target=target)
    assert run.names == ["softmax_topk"] and not run.unfused


def test_a_router_that_first_chooses_groups_of_experts():
    def route(logits):
        scores = logits.sigmoid()
        best = scores.view(-1, 4, 8).topk(2).values.sum(-1).topk(2).indices
        allowed = torch.zeros(len(scores), 4).scatter(1, best, 1)[..., None].expand(-1, -1, 8).flatten(1)
        return scores.masked_fill(~allowed.bool(), 0).topk(3)

    assert check(route, lambda: (torch.randn(13, 32),)).names == ["topk_sum", "masked_fill_topk"]


def test_renormalising_stays_with_the_router_whatever_follows():
    def combine(logits, outputs):
        shares, chosen = logits.softmax(-1).topk(4)
        return (outputs * (shares / shares.sum(-1, True))[..., None]).sum(1), chosen

    assert check(combine, lambda: (torch.randn(9, 60), torch.randn(9, 4, 70))).names == [
        "softmax_topk",
        "sum",
    ]


def test_ranks_of_ties_infinities_and_nans():
    odd = [[-math.inf] * 5, [math.nan, 0, math.inf, math.nan, 3], [torch.finfo().max / 2, math.inf, 0, 1, 2]]
    x = torch.tensor([[1, 5, 5, 5, 2], *odd]).repeat(1, 4)
    with pto_inductor.explain() as report:
        values, places = compiled(lambda x: (x * 2).topk(10))(x)
    assert report.kernels and not report.fallbacks
    torch.testing.assert_close(values, (x * 2).topk(10).values, equal_nan=True)
    assert torch.equal(places, x.sort(descending=True, stable=True).indices[:, :10])


@BOTH
def test_the_greedy_token_stores_no_logits(target):
    run = check(
        lambda x, head: F.linear(x, head).argmax(-1),
        lambda: (torch.randn(3, 96), torch.randn(3000, 96)),
        target=target,
    )
    assert run.names == ["matmul_argmax"] and not run.unfused


def test_the_example_gives_the_tokens_of_generate():
    transformers = pytest.importorskip("transformers")
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/serve.py"))
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}
    sizes = {"vocab_size": 90, "hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 2}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**heads, **sizes, eos_token_id=None)
    ).eval()
    prompts = [list(range(3, 3 + length)) for length in (2, 15, 21)]
    torch._dynamo.reset()
    with pto_inductor.explain() as report:
        answers = example["generate"](model, prompts, 3, target="sim", strict=True)
    assert sum(kernel.name == "attention_kernel" for kernel in report.kernels) == 2
    for prompt, answer in zip(prompts, answers, strict=True):
        assert answer == model.generate(torch.tensor([prompt]), max_new_tokens=3)[0, -3:].tolist()
