"""Generated kernels give eager's answer on `sim`, with the checker on, and on `cpu`."""

import itertools
import math

import pytest
import torch

from tests.templates import samples
from tests.templates.running import CHIP, CPU, check, launchers, results, source_for

TILE = {"m": 32, "n": 32}
LENGTHS = [(1, 1), (31, 33), (32, 32), (33, 31), (100, 70)]  # around a tile, and several tiles
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def check_everywhere(make, dtype, lengths=LENGTHS, **options):
    """The kernel that is planned for the last lengths serves them all."""
    for launch in launchers(source_for(make(*lengths[-1], dtype), **options)):
        for m, n in lengths:
            check(launch, make(m, n, dtype))


@pytest.mark.parametrize(
    ("handoff", "preload", "vector"),
    list(itertools.product(["onchip", "workspace"], range(4), ["tile", "vf"])),
)
@pytest.mark.parametrize("make", [samples.causal_attention, samples.matmul_softmax])
def test_every_handoff_preload_and_vector_form(make, handoff, preload, vector):
    dtype = DTYPES[(preload + (vector == "vf")) % 3]
    machine = CHIP if preload == 3 else CPU  # its unrolled loops take long to build
    check_everywhere(make, dtype, machine=machine, tile=TILE, handoff=handoff, preload=preload, vector=vector)


@pytest.mark.parametrize("vector", ["tile", "vf"])
@pytest.mark.parametrize("make", samples.SAMPLES)
def test_every_kind_of_group(make, vector):
    number = samples.SAMPLES.index(make) + (vector == "vf")
    check_everywhere(make, DTYPES[number % 3], machine=CPU if number % 2 else CHIP, tile=TILE, vector=vector)


@pytest.mark.parametrize("machine", [CHIP, CPU], ids=["chip", "cpu"])
@pytest.mark.parametrize("make", [samples.attention, samples.attention_gradient, samples.linear_layer_norm])
def test_default_plans(make, machine):
    check_everywhere(make, torch.float32, [(1, 1), (129, 127), (257, 300)], machine=machine)


@pytest.mark.parametrize(("depth", "width", "vector"), [(512, 512, "vf"), (500, 509, "tile"), (3, 1, "vf")])
def test_extreme_head_sizes(depth, width, vector):
    def make(m, n, dtype):
        return samples.attention(m, n, dtype, depth=depth, width=width)

    check_everywhere(make, torch.float32, [(70, 150)], vector=vector)


@pytest.mark.parametrize("name", samples.PAIRS)
def test_an_exported_module_is_the_whole_computation(name):
    sample = samples.PAIRS[name](torch.bfloat16)
    for launch in launchers(source_for(sample)):
        check(launch, sample, kernels=2)


def test_blocks_take_several_pieces_of_work():
    """More work than the chip has blocks, so that the pipeline runs on from one piece to the next."""
    sample = samples.causal_attention(32 * 35, 40, torch.float32)
    for options in ({"preload": 3}, {"preload": 2, "handoff": "workspace", "order": "columns"}):
        check(launchers(source_for(sample, tile=TILE, **options))[0], sample)
    sample = samples.linear_layer_norm(16 * 70, 40, torch.float32)
    check(launchers(source_for(sample, tile={"m": 16, "n": 32}, handoff="workspace"))[0], sample)


@pytest.mark.parametrize("vector", ["tile", "vf"])
@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_16_bit_results_keep_nan_and_infinity(dtype, vector):
    sample = samples.scaled_product(dtype)
    (expected,) = sample.expected()
    assert expected.isnan().any() and (expected == math.inf).any() and (expected == -math.inf).any()
    for launch in launchers(source_for(sample, vector=vector)):
        torch.testing.assert_close(results(launch, sample)[0], expected, rtol=0, atol=0, equal_nan=True)


def test_a_wide_row_that_starts_masked_or_is_wholly_masked():
    sample = samples.masked_softmax(4, 100)
    assert sample.expected()[0].isnan().all(-1).tolist() == [True, False, False, False]
    for launch in launchers(source_for(sample, tile={"n": 32})):
        check(launch, sample)


@pytest.mark.parametrize(
    ("vector", "old", "new"),
    [
        ("vf", "vf.exp_sub(mul_", "vf.sub(mul_"),
        ("tile", "_held_1, 1.0)", "_held_1, 1.5)"),
        ("vf", "value_turned_gm, [batch_0, batch_1, column_start, 0]", "value_turned_gm, [batch_0, 0, 0, 0]"),
    ],
)
def test_an_edited_kernel_changes_alike_on_both_targets(vector, old, new):
    sample = samples.attention(33, 70, torch.float32)
    source = source_for(sample, machine=CPU, tile=TILE, vector=vector)
    assert old in source
    simulated, compiled = (results(launch, sample)[0] for launch in launchers(source.replace(old, new)))
    torch.testing.assert_close(compiled, simulated, rtol=1e-4, atol=1e-4)
    assert not torch.allclose(compiled, sample.expected()[0], atol=1e-3)


def test_launch_refuses_a_head_that_is_too_large_for_its_tiles():
    launch, _ = launchers(source_for(samples.attention(8, 8, torch.float32)))
    with pytest.raises(ValueError, match="`width` must be at most 48"):
        launch(*samples.attention(8, 8, torch.float32, width=49).args)


@pytest.mark.parametrize(("width", "rows"), [(64, 128), (80, 64), (128, 32), (96, 32)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tile_is_turned_by_shuffles(width, rows, dtype):
    sample = samples.attention(150, 40, dtype, width=width)
    source = source_for(sample, tile={"m": rows, "n": 32})
    assert "pl.transpose" not in source
    check(launchers(source)[0], sample)
