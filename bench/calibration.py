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
from schedules import streams
from schedules.attention import SIZE, Step, attention
from schedules.matmuls import matmul

import pto_inductor
import pto_inductor.language as pl
from pto_inductor.chip import CLOCK_MHZ, Fitted

FP16, BF16, FP32, FP8 = torch.float16, torch.bfloat16, torch.float32, torch.float8_e5m2
UB, L1 = pl.MemorySpace.Vec, pl.MemorySpace.Mat


def total_us(timeline):
    return timeline.cycles / CLOCK_MHZ


def vector_cycles(timeline):
    slices = timeline.runs[timeline.slowest].slices[1, pl.PipeType.V]
    return sum(each.stop - each.start for each in slices)


def vector_us(timeline):
    return vector_cycles(timeline) / CLOCK_MHZ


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

    def timing(self):
        tensors = [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in self.tensors]
        with pto_inductor.target("sim"), pto_inductor.explain() as report:
            self.kernel[None, self.blocks](*tensors)
        return report.kernels[0]._timings[0]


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
    def row(name, published, kernel, m, k, n, inputs=FP16, result=FP16, fitted=False):
        return Row(
            name, published, kernel, 32, [((m, k), inputs), ((k, n), inputs), ((m, n), result)], fitted=fitted
        )

    cube, wide = (8192,) * 3, {"result": pl.DT_FP32}
    yield row("Matmul 8192³", 2572.0, matmul(256, 64, 256), *cube, fitted=True)
    yield row("Matmul 8192³, library, no unit flag", 2589.1, matmul(256, 64, 256, unit_flag=False), *cube)
    yield row("Matmul 8192³, fp32 result", 2601.3, matmul(256, 64, 256, **wide), *cube, result=FP32)
    yield row(
        "Matmul 8192³ + GELU via GM", 2606.9, matmul(256, 64, 256, **wide, gelu="gm"), *cube, result=FP32
    )
    via_ub = matmul(256, 64, 256, **wide, unit_flag=False, gelu="ub")
    yield row("Matmul 8192³ + GELU via UB", 2573.6, via_ub, *cube, result=FP32)
    yield row("Matmul 5504 x 6144 x 1536", 323.2, matmul(128, 64, 256, unit_flag=False), 5504, 6144, 1536)
    for size, published in {2048: 38.3, 4096: 187.9, 6144: 602.0, 8192: 1474.9}.items():
        kernel = matmul(128, 128, 256, pl.DT_FP8E5M2, pl.DT_BF16, unit_flag=False)
        yield row(f"Matmul {size}³, 8-bit", published, kernel, size, size, size, FP8, BF16)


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
    return [*_empty_rows(), *_add_rows(), *_copy_rows(), *_matmul_rows(), *_vector_rows(), *_attention_rows()]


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
