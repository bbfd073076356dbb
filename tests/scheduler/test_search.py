import pytest
import torch

from pto_inductor import CapacityError, chip
from pto_inductor.lowering import Refusal
from pto_inductor.options import OptionError
from tests.templates import samples
from tests.templates.running import CHIP, CPU, plan_for, program_for, source_for


@pytest.mark.parametrize("machine", [CHIP, CPU], ids=["chip", "cpu"])
@pytest.mark.parametrize("make", samples.SAMPLES)
def test_the_config_leads_back(make, machine):
    sample = make(200, 300, torch.bfloat16)
    assert source_for(sample, machine, **program_for(sample, machine).config) == source_for(sample, machine)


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
    with pytest.raises(Refusal, match="1100 wide"):
        plan_for(samples.attention(4, 4, torch.float32, width=1100))
    with pytest.raises(Refusal, match="empty"):
        plan_for(samples.attention(0, 4, torch.float32))


def test_a_deep_wide_row_is_read_again_from_the_workspace_and_a_shallow_one_is_recomputed():
    for columns, depth, handoff in (4096, 2048, "workspace"), (9000, 32, "onchip"):
        sample = samples.matmul_softmax(2048, columns, torch.float16, depth=depth)
        assert plan_for(sample, split="none").config["handoff"] == handoff
