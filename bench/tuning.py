"""How long tuning takes, and how near it comes to timing every candidate.

python bench/tuning.py [cpu|sim] [generated|handwritten]

The exhaustive search is the same search with no budget, no pruning by cost and no early stop.
Seconds are the clock's on `cpu`, and the processor's on `sim`, with those of the tuner's child processes.
A generated kernel has up to thousands of plans, so allow an hour for the whole table.
"""

import argparse
import functools
import os
import tempfile
import time
from unittest import mock

import torch
import workloads
from measuring import exhaustive_tuning, median_seconds, ours, print_table
from modelling_speed import processor_seconds

import pto_inductor
import pto_inductor.language as pl

TILE = 64
DEPTH = 64
SIZE = 1024


@pl.jit
def matmul(
    a: pl.Tensor[[SIZE, SIZE], pl.DT_FP16],
    b: pl.Tensor[[SIZE, SIZE], pl.DT_FP16],
    c: pl.Tensor[[SIZE, SIZE], pl.DT_FP32],
):
    spaces = pl.MemorySpace
    a_type = pl.TileType(shape=[TILE, DEPTH], dtype=pl.DT_FP16, target_memory=spaces.Mat)
    b_type = pl.TileType(shape=[DEPTH, TILE], dtype=pl.DT_FP16, target_memory=spaces.Mat)
    left_type = pl.TileType(shape=[TILE, DEPTH], dtype=pl.DT_FP16, target_memory=spaces.Left)
    right_type = pl.TileType(shape=[DEPTH, TILE], dtype=pl.DT_FP16, target_memory=spaces.Right)
    acc_type = pl.TileType(shape=[TILE, TILE], dtype=pl.DT_FP32, target_memory=spaces.Acc)
    a_tiles = pl.make_tile_group(type=a_type, addrs=0, mutex_ids=[0, 1])
    b_tiles = pl.make_tile_group(type=b_type, addrs=0x40000, mutex_ids=[2, 3])
    lefts = pl.make_tile_group(type=left_type, addrs=0, mutex_ids=[4, 5])
    rights = pl.make_tile_group(type=right_type, addrs=0, mutex_ids=[6, 7])
    accs = pl.make_tile_group(type=acc_type, addrs=0, mutex_ids=[8])
    with pl.section_cube():
        acc = accs.current()
        for tile in pl.range(pl.get_block_idx(), (SIZE // TILE) * (SIZE // TILE), pl.get_block_num()):
            i, j = tile % (SIZE // TILE), tile // (SIZE // TILE)
            for k in pl.range(0, SIZE // DEPTH):
                a_tile, b_tile, left, right = a_tiles.next(), b_tiles.next(), lefts.next(), rights.next()
                pl.load_tile(a_tile, a, [i, k])
                pl.load_tile(b_tile, b, [k, j])
                pl.move(left, a_tile)
                pl.move(right, b_tile)
                if k == 0:
                    pl.matmul(acc, left, right)
                else:
                    pl.matmul_acc(acc, acc, left, right)
            pl.store_tile(c, acc, [i, j])


def generated_call(target, tuned):
    shape, dtype, device = (
        ((1, 8, 1024, 64), torch.float32, "cpu")
        if target == "cpu"
        else ((1, 8, 1024, 128), torch.float16, "meta")
    )
    inputs = [torch.randn(shape, dtype=dtype, device=device) for _ in range(3)]
    # A function of its own, so that Dynamo compiles it afresh.
    function = type(workloads.causal)(workloads.causal.__code__.replace(), vars(workloads))
    return functools.partial(ours(function, target=target, autotune=tuned), *inputs)


def handwritten_call(target, tuned):
    a, b = torch.randn(2, SIZE, SIZE).half()
    kernel = (
        pto_inductor.autotune({"TILE": [64, 128, 256], "DEPTH": [32, 64, 128]})(matmul) if tuned else matmul
    )

    def call():
        with pto_inductor.target(target):
            kernel[None, 32](a, b, torch.empty(SIZE, SIZE))

    return call


def first_call_seconds(call, target):
    clock = time.perf_counter if target == "cpu" else processor_seconds
    start = clock()
    call()
    return clock() - start


def modelled_seconds(calls):
    times = {}
    for name, call in calls.items():
        with pto_inductor.explain() as report:
            call()
        times[name] = sum(kernel.modelled_us for kernel in report.kernels) / 1e6
    return times


def compare(target, kind):
    make = functools.partial(generated_call if kind == "generated" else handwritten_call, target)
    calls = {"default": make(False), "tuned": make(True), "remembered": make(True), "exhaustive": make(True)}
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, PTO_CACHE_DIR=folder):
        seconds = {name: first_call_seconds(calls[name], target) for name in ("tuned", "remembered")}
    # On `sim`, checking an answer is a run of its own, and only the best time is wanted here.
    with exhaustive_tuning(checks_answers=target != "sim"):
        seconds["exhaustive"] = first_call_seconds(calls["exhaustive"], target)
        times = median_seconds(calls, 5) if target == "cpu" else modelled_seconds(calls)
    ratios = (f"{times['tuned'] / times[other]:.3f}" for other in ("default", "exhaustive"))
    return [f"{kind} on {target}", *(f"{each:.0f}" for each in seconds.values()), *ratios]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("target", nargs="?", choices=["cpu", "sim"])
    parser.add_argument("kind", nargs="?", choices=["generated", "handwritten"])
    options = parser.parse_args()
    targets = [options.target] if options.target else ["cpu", "sim"]
    kinds = [options.kind] if options.kind else ["generated", "handwritten"]
    headers = [
        "Kernel",
        "Tuning, s",
        "With its record, s",
        "Exhaustive, s",
        "Time / default's",
        "Time / exhaustive's",
    ]
    print_table(headers, [compare(target, kind) for target in targets for kind in kinds])


if __name__ == "__main__":
    main()
