import itertools

import pytest
import torch

from pto_inductor import CapacityError, chip, templates
from pto_inductor.options import OptionError
from pto_inductor.scheduler import Unfit
from tests.templates import samples
from tests.templates.running import plan_for


@pytest.mark.parametrize("for_chip", [True, False])
@pytest.mark.parametrize("make", samples.SAMPLES)
def test_buffers_are_aligned_and_apart_and_the_config_leads_back(make, for_chip):
    sample = make(200, 300, torch.bfloat16)
    plan = plan_for(sample, for_chip)
    extents = [
        (buffer.space.name, address, address + plan.value(buffer.bytes))
        for buffer in plan.design.buffers.values()
        for address in plan.places[buffer.name].addresses
        if not buffer.alias_of
    ]
    assert all(
        start % chip.ALIGNMENT[space] == 0 and end <= chip.CAPACITY[space] for space, start, end in extents
    )
    assert all(a[0] != b[0] or a[2] <= b[1] for a, b in itertools.pairwise(sorted(extents)))
    assert templates.render(plan_for(sample, for_chip, **plan.config)) == templates.render(plan)


def test_the_halves_of_a_double_buffer_are_in_different_banks_of_l1():
    first, second = plan_for(samples.attention(200, 300, torch.bfloat16)).places["key_l1"].addresses
    assert first // chip.L1_BANK_BYTES != second // chip.L1_BANK_BYTES


def test_a_pinned_tile_that_cannot_fit_names_the_buffer_and_the_bytes():
    with pytest.raises(CapacityError, match=r"needs [\d,]+ bytes of UB, and 253,952 are available.*scores"):
        plan_for(samples.attention(200, 300, torch.float32), tile={"m": 512, "n": 512})


def test_a_pinned_preload_that_cannot_fit_names_the_buffer_and_the_bytes():
    with pytest.raises(
        CapacityError, match=r"needs [\d,]+ bytes of L1, and 524,288 are available.*weights_l1"
    ):
        plan_for(
            samples.attention(200, 300, torch.float32), tile={"m": 128, "n": 128}, preload=9, handoff="onchip"
        )


def test_a_preload_beyond_the_event_counters_is_refused():
    with pytest.raises(OptionError, match="at most 15"):
        plan_for(samples.attention(200, 300, torch.float32), preload=16)


def test_a_tile_is_whole_fractals():
    with pytest.raises(OptionError, match="multiple of 16"):
        plan_for(samples.attention(200, 300, torch.float32), tile={"m": 100})


def test_sizes_that_no_kernel_takes_give_a_reason():
    with pytest.raises(Unfit, match="1100 wide"):
        plan_for(samples.attention(4, 4, torch.float32, width=1100))
    with pytest.raises(Unfit, match="empty"):
        plan_for(samples.attention(0, 4, torch.float32))


def test_a_deep_wide_row_is_read_again_from_the_workspace_and_a_shallow_one_is_recomputed():
    assert (
        plan_for(samples.matmul_softmax(64, 4096, torch.float16, depth=2048)).config["handoff"] == "workspace"
    )
    assert plan_for(samples.matmul_softmax(64, 9000, torch.float16, depth=64)).config["handoff"] == "onchip"
