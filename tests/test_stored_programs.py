"""A kernel of static sizes is planned and printed once, and later processes read it from the cache."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from pto_inductor import cache
from pto_inductor.runtime import stored_programs
from tests.graphs.harness import check


@pytest.fixture
def planned(tmp_path, monkeypatch):
    """Checks a function as a new process would, and tells its sources and whether it had to plan them."""
    monkeypatch.setenv("PTO_CACHE_DIR", str(tmp_path))

    def run(function, *shapes, **options):
        stored_programs.written_for.cache_clear()
        with mock.patch.object(stored_programs, "schedule", wraps=stored_programs.schedule) as schedule:
            kernels = check(function, lambda: list(map(torch.randn, shapes)), **options).report.kernels
        assert kernels
        return [(kernel.source, kernel.config) for kernel in kernels], schedule.called

    return run


def softmax(x):
    return (x * 2).softmax(-1)


def test_a_program_of_several_kernels_comes_back_as_it_was(planned):
    shapes = [(1, 1, length, 16) for length in (2, 600, 600)]
    (first, was_planned), second = (
        planned(F.scaled_dot_product_attention, *shapes, split="columns") for _ in range(2)
    )
    assert len(first) == 2 and was_planned and second == (first, False)


def test_a_damaged_or_stale_entry_is_a_miss(planned, monkeypatch):
    expected = planned(softmax, (4, 8))
    (entry,) = (each.path for each in cache.entries() if each.kind == cache.PROGRAMS)
    entry.write_bytes(entry.read_bytes()[:-1])
    assert planned(softmax, (4, 8)) == expected
    assert not planned(softmax, (4, 8))[1]
    monkeypatch.setattr(cache, "code_digest", lambda: "another version")
    assert planned(softmax, (4, 8)) == expected


def test_constants_sizes_options_and_chips_have_their_own_entries(planned):
    for factor in 2, 3:
        assert planned(lambda x, factor=factor: (x * factor).softmax(-1), (4, 8))[1]
    for shape, options in (
        ((4, 8), {}),
        ((4, 9), {}),
        ((4, 8), {"depth": 1}),
        ((4, 8), {"chip": "950PR_957x"}),
    ):
        assert planned(softmax, shape, **options)[1]


def test_dynamic_sizes_leave_no_entries(planned):
    planned(softmax, (4, 8), dynamic=True)
    assert cache.PROGRAMS not in {each.kind for each in cache.entries()}
