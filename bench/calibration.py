"""Compares the timing model with the timings that the vendor has published for the 32-block Ascend 950PR.

python bench/calibration.py [WORD]     the table, or the rows whose names contain WORD
python bench/calibration.py --fit      new values for `chip.Fitted`, from the fitted rows alone
"""

import argparse
import gc
import itertools
import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace

import numpy as np
import torch
from measuring import print_table
from schedules import quantised, streams
from schedules import rows as long_rows
from schedules.attention import SIZE, Step, attention
from schedules.matmuls import matmul

import pto_inductor
import pto_inductor.language as pl
from pto_inductor.chip import CLOCK_MHZ, DEFAULT_CHIP, Fitted
from pto_inductor.targets import settings

FP16, BF16, FP32, FP8 = torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn
INT8, E8M0 = torch.int8, torch.float8_e8m0fnu
UB, L1 = pl.MemorySpace.Vec, pl.MemorySpace.Mat


def total_us(timeline):
    return timeline.cycles / CLOCK_MHZ


def busy_us(core, pipe):
    def measure(timeline):
        return (
            sum(each.stop - each.start for each in timeline.runs[timeline.slowest].slices[core, pipe])
            / CLOCK_MHZ
        )

    return measure


vector_us, moves_us = busy_us(1, pl.PipeType.V), busy_us(0, pl.PipeType.MTE1)


def scaled(factor):
    """For a run that does a `factor`-th of the published work: all but the launch grows."""

    def measure(timeline):
        block = timeline.runs[timeline.slowest].cycles
        return (timeline.cycles + (factor - 1) * block) / CLOCK_MHZ

    return measure


@dataclass(frozen=True, eq=False)
class Row:
    name: str
    published: float
    kernel: Callable
    blocks: int
    tensors: list  # a shape and a dtype for each
    measure: Callable = total_us
    fitted: bool = False
    chip: str = DEFAULT_CHIP
    launches: int = 1  # the last one is timed

    def timing(self):
        tensors = [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in self.tensors]
        with settings.use(settings.Settings("sim", self.chip)), pto_inductor.explain() as report:
            for _ in range(self.launches):
                self.kernel[None, self.blocks](*tensors)
        return report.kernels[0]._timings[-1]


def _empty_rows():
    for blocks, published in {1: 1.36, 32: 1.64, 64: 2.22, 128: 2.93, 1024: 16.1}.items():
        yield Row(
            f"Empty kernel, {blocks} block{'s' * (blocks > 1)}",
            published,
            streams.empty,
            blocks,
            [((1, 1), FP16)],
            fitted=True,
        )


def _add_rows():
    for name, published, blocks, width, slots, part in (
        ("1 core, 8 KiB tiles", 8924, 1, 4096, 1, 64),
        ("8 KiB tiles", 310.5, 64, 4096, 1, 1),
        ("42.5 KiB tiles", 251.7, 64, 21760, 1, 1),
        ("double-buffered", 247.7, 64, 20480, 2, 1),
    ):
        rows = 8192**2 // width // part // blocks * blocks
        measure = scaled(8192**2 / width / rows)
        yield Row(
            f"Add, {name}",
            published,
            streams.add(width, slots),
            blocks,
            [((rows, width), FP16)] * 3,
            measure,
            True,
        )


def _copy_rows():
    for name, published, kernel, shape, part in (
        ("UB, 1 x 64 tiles", 884.1, streams.read(1, 64, UB), (64, 12288), 192),
        ("UB, 64 x 64", 208.6, streams.read(64, 64, UB), (4096, 12288), 3),
        ("UB, 64 x 1024", 188.5, streams.read(64, 1024, UB), (12288, 12288), 1),
        ("L1, 64 x 64", 245.1, streams.read(64, 64, L1), (4096, 12288), 3),
        ("L1, 64 x 256", 190.5, streams.read(64, 256, L1), (12288, 12288), 1),
        ("L1, 64 x 256, odd width", 206.6, streams.read(64, 256, L1), (12288, 12287), 1),
        ("UB, four passes", 741.6, streams.read(64, 1024, UB, 4), (12288, 12288), 1),
        ("UB, four passes in quarters", 355.0, streams.read(64, 1024, UB, 4, 4), (12288, 12288), 1),
        ("L1, four passes", 732.8, streams.read(64, 256, L1, 4), (12288, 12288), 1),
        ("L1, four passes in quarters", 390.3, streams.read(64, 256, L1, 4, 4), (12288, 12288), 1),
    ):
        blocks = 64 if name.startswith("UB") else 32
        yield Row(f"Read to {name}", published, kernel, blocks, [(shape, FP16)], scaled(part), True)


def _matmul_rows():
    def row(name, published, kernel, m, k, n, result=FP16, fitted=False):
        return Row(
            name, published, kernel, 32, [((m, k), FP16), ((k, n), FP16), ((m, n), result)], fitted=fitted
        )

    cube, wide = (8192,) * 3, {"result": pl.DT_FP32}
    yield (plain := row("Matmul 8192³", 2572.0, matmul(256, 64, 256), *cube, fitted=True))
    yield replace(plain, name="Matmul 8192³: pipe MTE1", published=828.0, measure=moves_us)
    yield row("Matmul 8192³, library, no unit flag", 2589.1, matmul(256, 64, 256, unit_flag=False), *cube)
    yield row("Matmul 8192³, fp32 result", 2601.3, matmul(256, 64, 256, **wide), *cube, result=FP32)
    yield row(
        "Matmul 8192³ + GELU via GM", 2606.9, matmul(256, 64, 256, **wide, gelu="gm"), *cube, result=FP32
    )
    via_ub = matmul(256, 64, 256, **wide, unit_flag=False, gelu="ub")
    yield row("Matmul 8192³ + GELU via UB", 2573.6, via_ub, *cube, result=FP32)
    yield row("Matmul 5504 x 6144 x 1536", 323.2, matmul(128, 64, 256, unit_flag=False), 5504, 6144, 1536)
    for name, published, n in (("128", 351, 128), ("64", 604, 64)):  # the second is "about 1 TB/s"
        streaming = row(
            f"604 MB of weights, 28 blocks, N tile {name}", published, matmul(16, 64, n), 16, 12288, 24576
        )
        yield replace(streaming, blocks=28, chip="950PR_957x", fitted=True)


def microscaled_tensors(m, k, n, bits):
    factors = [((rows, k * bits // 8), torch.uint8) for rows in (m, n)]
    return [*factors, *(((rows, k // 64, 2), E8M0) for rows in (m, n)), ((m, n), BF16)]


def _quantised_rows():
    def row(name, published, sizes, dtype, tiles, *depths):
        kernel = quantised.microscaled(*tiles, dtype, *depths)
        return Row(name, published, kernel, 32, microscaled_tensors(*sizes, dtype.bits))

    for size, published in {2048: 38.3, 4096: 187.9, 6144: 602.0, 8192: 1474.9}.items():
        yield row(
            f"MXFP8 {size}³",
            published,
            (size,) * 3,
            pl.DT_FP8E5M2,
            (128, 128, 256),
            512,
            size // -(-size // 4096),
        )
    fp4 = pl.DT_FP4E2M1
    yield (cube := row("MXFP4 8192³", 681.1, (8192,) * 3, fp4, (256,) * 3, 512, 2048))
    yield replace(cube, name="MXFP4 8192³: pipe MTE1", published=312.7, measure=moves_us)
    yield row("MXFP4 128 x 8192 x 4096", 36.8, (128, 8192, 4096), fp4, (128, 512, 128), 1024, 8192)
    yield row("MXFP4 128 x 4096 x 81920", 170.1, (128, 4096, 81920), fp4, (128, 128, 512), 256, 1024, 4096)
    for slots, published in {1: 224.1, 4: 204.1}.items():
        inputs = [((8192, 1024), INT8), ((8 * 32 * 1024, 256), INT8), ((8, 8192), FP32)]
        tensors = [*inputs, ((32 * slots * 256, 256), torch.int32), ((8192, 8192), FP16)]
        yield Row(
            f"int8 experts, {slots} slot{'s' * (slots > 1)}",
            published,
            quantised.grouped(slots),
            32,
            tensors,
            fitted=slots > 1,
        )
    weights = [((1792 * 5120 // 64, 64), FP8), ((1280 * 128, 256), FP8), ((20 * 128, 256, 2), E8M0)]
    tensors = [((80, 5120), FP8), *weights, ((640, 1792), FP32), ((80, 1280), FP8), ((80, 32768), BF16)]
    yield (cold := Row("MXFP8 projections, cold L2", 49.1, quantised.prologue(), 32, tensors))
    yield replace(cold, name="MXFP8 projections, warm L2", published=30.8, launches=2)


def _long_rows():
    for name, published, backward in (("forward", 2455.2, False), ("backward", 1469.9, True)):
        kernel = long_rows.cross_entropy(6400, backward)
        yield Row(f"Cross-entropy, {name}", published, kernel, 64, [((8192, 32000), FP32)], fitted=backward)
    for name, published, kernel in (
        ("op by op", 113.6, long_rows.norm_and_quantise(False)),
        ("one function", 84.1, long_rows.norm_and_quantise(True)),
        ("double-buffered", 54.3, long_rows.norm_and_quantise(True, 2)),
        ("four rows a tile", 49.0, long_rows.norm_and_quantise(True, 2, 4)),
    ):
        yield Row(
            f"RMSNorm to int8, {name}", published, kernel, 64, [((4096, 8192), each) for each in (FP16, INT8)]
        )
    small = Row("67 MB in copies of 1 KB", 67e6 / 121e3, long_rows.copy(512), 56, [((65536, 512), FP16)] * 2)
    yield replace(small, chip="950PR_957x", fitted=True)
    for means, published in {"gather": 20, "scatter": 18, "UB": 16}.items():
        kernel = long_rows.across_lanes(means, 1000)
        yield Row(f"1,000 registers by {means}", published, kernel, 1, [((1, 1), FP32)], vector_us, True)


def _vector_rows():
    for name, fused, total, busy in (("op by op", False, 351.5, 147.9), ("one function", True, 348.9, 66.3)):
        row = Row(f"GELU, {name}", total, streams.gelu(8192, fused), 64, [((8192, 8192), FP32)] * 2)
        yield row
        yield replace(row, name=f"{row.name}: pipe V", published=busy, measure=vector_us)
    for name, style, cycles in (
        ("op by op", "ops", 44113),
        ("one function", "passes", 3413),
        ("best", "registers", 1785),
    ):
        yield Row(
            f"Softmax, {name}: pipe V",
            cycles / CLOCK_MHZ,
            streams.softmax(style),
            1,
            [((128, 128), FP32)] * 2,
            vector_us,
        )


_ROLLING = Step(double_l0=True, prefetch_values=True)
ATTENTION_STEPS = {
    "all via GM": (88378, Step(results_via_gm=True, weights_via_gm=True)),
    "Acc to UB": (62900, Step(weights_via_gm=True)),
    "UB to L1": (58697, Step()),
    "two slots": (31165, Step(group=2)),
    "L0 double-buffered": (26320, Step(group=2, double_l0=True)),
    "V prefetched": (24256, replace(_ROLLING, group=2)),
    "depth 2": (19447, replace(_ROLLING, depth=2)),
    "depth 3": (15132, replace(_ROLLING, depth=3)),
    "depth 4": (15120, replace(_ROLLING, depth=4)),
    "depth 3, fused": (13400, replace(_ROLLING, depth=3, fused=True)),
    "depth 4, fused": (10619, replace(_ROLLING, depth=4, fused=True)),
    "depth 5, fused": (10578, replace(_ROLLING, depth=5, fused=True)),
}


def attention_tensors(queries, keys, blocks):
    heads = [((rows, SIZE), BF16) for rows in (queries, keys, keys, queries)]
    return heads + [((blocks * SIZE, SIZE), dtype) for dtype in (FP32, BF16, FP32)]


def _attention_rows():
    """The published runs are causal. Ours have no mask, and are scaled by the number of tile pairs."""

    def row(name, published, step, blocks, length, tasks, key_tiles, fitted=False):
        pairs = length // SIZE * (length // SIZE + 1) / 2
        tensors = attention_tensors(blocks * tasks * SIZE, key_tiles * SIZE, blocks)
        measure = scaled(pairs / (blocks * tasks * key_tiles))
        return Row(f"Attention, {name}", published, attention(step), blocks, tensors, measure, fitted)

    for number, (name, (published, step)) in enumerate(ATTENTION_STEPS.items()):
        yield row(name, published, step, 32, 131072, 8, 64, fitted=number < 4)
    yield row("all via GM, one block", 2574790, ATTENTION_STEPS["all via GM"][1], 1, 131072, 8, 64)
    yield row(
        "depth 3, fused, one block, 2,048 tokens", 117.5, ATTENTION_STEPS["depth 3, fused"][1], 1, 2048, 17, 8
    )


def all_rows():
    groups = (
        _empty_rows,
        _add_rows,
        _copy_rows,
        _matmul_rows,
        _quantised_rows,
        _vector_rows,
        _long_rows,
        _attention_rows,
    )
    return [row for group in groups for row in group()]


def fit(rows, rounds=6):
    """Least squares on the logarithms of the times, with a weak pull toward the present values."""
    timings = [row.timing() for row in rows]
    names, start = zip(*asdict(Fitted()).items(), strict=True)

    def errors(logs):
        constants = Fitted(*np.exp(logs).tolist())
        times = [row.measure(timing.replay(constants)) for row, timing in zip(rows, timings, strict=True)]
        return np.log(times) - np.log([row.published for row in rows])

    logs, nudge, pull = np.log(start), 0.1, 0.03 * np.eye(len(names))
    now = errors(logs)
    slopes = np.stack([(errors(logs + nudge * axis) - now) / nudge for axis in np.eye(len(names))], 1)
    for _ in range(rounds):
        wanted = np.concatenate([-errors(logs), pull @ (np.log(start) - logs)])
        logs = logs + np.linalg.lstsq(np.concatenate([slopes, pull]), wanted)[0].clip(-0.7, 0.7)
    for name, value in zip(names, np.exp(logs), strict=True):
        print(f"{name}: float = {float(f'{value:.3g}'):g}")


def misordered(modelled):
    """The pairs of attention steps that differ by over 10% as published, and that the model swaps."""
    published = {f"Attention, {name}": us for name, (us, _) in ATTENTION_STEPS.items()}
    pairs = itertools.permutations(published.keys() & modelled.keys(), 2)
    return [(a, b) for a, b in pairs if published[a] > 1.1 * published[b] and modelled[a] <= modelled[b]]


def report(rows):
    modelled = {row.name: row.measure(row.timing().timeline) for row in rows}
    for fitted, title in ((True, "Fitted"), (False, "Not fitted")):
        errors = {row: modelled[row.name] / row.published - 1 for row in rows if row.fitted == fitted}
        if errors:
            cells = [
                [row.name, f"{row.published:,.1f}", f"{modelled[row.name]:,.1f}", f"{errors[row]:+.0%}"]
                for row in errors
            ]
            print_table([title, "Published µs", "Modelled µs", "Error"], cells)
            sizes = list(map(abs, errors.values()))
            print(
                f"\n{len(sizes)} rows: median error {statistics.median(sizes):.1%}, worst {max(sizes):.1%}\n"
            )
    print(f"Attention steps out of order: {misordered(modelled) or 'none'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("word", nargs="?", default="")
    parser.add_argument("--fit", action="store_true")
    arguments = parser.parse_args()
    gc.freeze()  # or every collection walks all of torch
    if arguments.fit:
        fit([row for row in all_rows() if row.fitted])
    else:
        report([row for row in all_rows() if arguments.word in row.name])
