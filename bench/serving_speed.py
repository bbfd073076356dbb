"""Serving and quantised workloads on `cpu`, measured beside eager and Inductor.

python bench/serving_speed.py serving|weights [WORD ...] [--awkward]
"""

import argparse
import copy

import serving
import torch
from chip_workloads import awkward, exact
from measuring import inductor, keep_freed_memory, median_seconds, ours, print_table, require_kernels


def compared(function, inputs, others=None):
    """The seconds of each, after a look at our answer."""
    torch.compiler.reset()
    ways = {"ours": ours(function), "eager": function, "Inductor": inductor(function)}
    calls = {name: (lambda way=way: way(*inputs)) for name, way in ways.items()}
    actual, expected = require_kernels(calls["ours"]).float(), calls["eager"]().float()
    assert (actual - expected).abs().max() <= 0.03 * expected.abs().max()
    return median_seconds(calls | (others or {}), least_rounds=5)


def row(name, seconds):
    best = min(seconds["eager"], seconds["Inductor"])
    return [
        name,
        *(f"{seconds[each] * 1e3:.2f}" for each in ("ours", "eager", "Inductor")),
        f"{best / seconds['ours']:.2f}",
    ]


def serving_rows(near, chosen):
    """A smaller batch, or fewer heads or experts, than the chip's, so that a call takes under a second."""
    workloads = {
        "Paged decoding, pages of 16": (
            serving.attend_to_pages,
            lambda make: serving.pages(near, make, 16, batch=8),
        ),
        "Paged decoding, pages of 128": (
            serving.attend_to_pages,
            lambda make: serving.pages(near, make, 128, batch=8),
        ),
        "Packed documents": (serving.attend_to_documents, lambda make: serving.documents(near, make)),
        "Experts, 32 tokens": (serving.route_to_experts, lambda make: serving.experts(near, make, 32)),
        "Experts, 512 tokens": (serving.route_to_experts, lambda make: serving.experts(near, make, 512)),
    }
    rows = [
        row(name, compared(function, inputs(serving.OnCpu())))
        for name, (function, inputs) in workloads.items()
        if chosen(name)
    ]
    print_table(["Workload, bf16", "Ours, ms", "Eager", "Inductor", "Speed-up"], rows)


def weight_rows(near, chosen):
    """One row through a layer of 4,096 x 14,336, beside our own fp32."""
    from torchao import quantization

    depth, width = near(4096) // 128 * 128, near(14336)
    layer, x = torch.nn.Linear(depth, width, bias=False).requires_grad_(False), torch.randn(1, depth)
    narrow, rows = x.bfloat16(), []

    def by_torchao(config):
        module = torch.nn.Sequential(copy.deepcopy(layer).bfloat16())
        quantization.quantize_(module, config)
        return lambda x: module(x), [narrow]

    workloads = {
        "int8, torchao": lambda: by_torchao(quantization.Int8WeightOnlyConfig()),
        "int4 in bytes, torchao": lambda: by_torchao(
            quantization.IntxWeightOnlyConfig(torch.int4, quantization.PerGroup(128))
        ),
        "int4, two to a byte": lambda: (
            serving.int4_weights,
            serving.linear_inputs(serving.OnCpu(), serving.int4_weights, torch.uint8, 1, depth, width),
        ),
    }
    plain = ours(lambda x: layer(x))
    for name in filter(chosen, workloads):
        seconds = compared(*workloads[name](), {"fp32": lambda: plain(x)})
        rows.append(
            [*row(name, seconds), f"{seconds['fp32'] * 1e3:.2f}", f"{seconds['fp32'] / seconds['ours']:.2f}"]
        )
    print_table(["Weights", "Ours, ms", "Eager", "Inductor", "Speed-up", "Our fp32, ms", "Speed-up"], rows)


def main():
    groups = {"serving": serving_rows, "weights": weight_rows}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("group", choices=groups)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--awkward", dest="near", action="store_const", const=awkward, default=exact)
    arguments = parser.parse_args()
    words = [word.lower() for word in arguments.words or [""]]
    with torch.no_grad():
        groups[arguments.group](arguments.near, lambda name: any(word in name.lower() for word in words))


if __name__ == "__main__":
    keep_freed_memory()
    main()
