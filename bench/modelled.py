"""Modelled times on the simulator's 32 blocks, in 16 bits. Nothing here runs on an NPU.

python bench/modelled.py [--guide matmul_softmax.py] [--vendor test_fa_serial_dn_auto.py]

The two options name the vendor's hand-written kernels, which are timed in the same model.
"""

import argparse
import ast
import time
from pathlib import Path

import torch
import workloads
from measuring import ours, print_table

import pto_inductor
from pto_inductor import chip
from pto_inductor.language import load_module
from pto_inductor.targets.settings import Settings

BLOCKS = chip.CHIPS[chip.DEFAULT_CHIP].blocks
PEAK_FLOPS_PER_US = 2 * chip.CUBE_MACS_PER_CYCLE[16] * chip.CLOCK_MHZ * BLOCKS
# The Tile API needs more scratch, so that with a preload a tile holds only 64 keys.
TILE_API = {"vector": "tile", "tile": {"m": 128, "n": 64}}
STEPS = {
    "workspace, serial, Tile API": {"handoff": "workspace", "preload": 0, **TILE_API},
    "on chip": {"handoff": "onchip", "preload": 0, **TILE_API},
    "+ preload": {"handoff": "onchip", "preload": 2, **TILE_API},
    "+ vf (the default)": {},
    "the default without preload": {"preload": 0},
}


def meta(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


def model(call):
    """Returns the kernels that `call` launches, and the processor seconds to compile and model them."""
    start = time.process_time()
    with pto_inductor.explain() as report:
        call()
    assert report.kernels and all(kernel.modelled_us for kernel in report.kernels), report
    return report.kernels, time.process_time() - start


def row(name, call, flops, only=""):
    kernels, seconds = model(call)
    kernels = [kernel for kernel in kernels if only in kernel.name]
    us = sum(kernel.modelled_us for kernel in kernels)
    config = kernels[0].config
    plan = (
        f"{'x'.join(map(str, config['tile'].values()))}, preload {config['preload']}"
        if config
        else "hand-written"
    )
    return [name, plan, f"{us:.1f}", f"{flops / us / PEAK_FLOPS_PER_US:.0%}", f"{seconds:.0f}"]


def generated(function, *inputs, **options):
    torch._dynamo.reset()
    compiled = ours(function, target="sim", split="none", **options)  # one kernel, and never the library
    return lambda: compiled(*inputs)


def definitions_of(path):
    """The kernel of a vendor's script, loaded without the host code that follows it."""
    text = Path(path).read_text(encoding="utf-8")
    body = ast.parse(text).body
    kernel = next(
        node for node in body if any("jit" in ast.unparse(d) for d in getattr(node, "decorator_list", ()))
    )
    host_only = {"import torch_npu", "import pypto", "import pytest"}
    lines = ["" if line in host_only else line for line in text.splitlines()[: kernel.end_lineno]]
    return getattr(load_module("\n".join(lines), Settings("sim")), kernel.name)


def attention_rows():
    qkv = [meta(1, 32, 4096, 128) for _ in range(3)]
    flops = 4 * 32 * 4096**2 * 128
    for name, options in STEPS.items():
        yield row(f"attention: {name}", generated(workloads.plain, *qkv, **options), flops)
    yield row("causal attention", generated(workloads.causal, *qkv), flops * (1 + 1 / 4096) / 2)
    output = generated(workloads.plain, *(each.requires_grad_() for each in qkv))()
    backward = lambda: output.backward(torch.empty_like(output))  # noqa: E731
    yield row("attention's backward kernel", backward, 2.5 * flops, only="attention")


def vendor_attention_rows(path):
    q, k, v = meta(131072, 128), meta(4096, 128), meta(4096, 128)
    flops = 4 * 131072 * 4096 * 128
    yield row("131,072 queries on 4,096 keys", generated(workloads.plain, q, k, v), flops)
    kernel = definitions_of(path)
    unused = meta(1, 1, dtype=torch.float32), meta(1, 1), meta(36864, 1, dtype=torch.float32)
    yield row(
        "the same, the vendor's", lambda: kernel[None, BLOCKS](q, k, v, meta(131072, 128), *unused), flops
    )


def guide_rows(path):
    a, b, flops = meta(48, 128), meta(128, 1024), 2 * 48 * 128 * 1024 * BLOCKS
    for_all_blocks = meta(48 * BLOCKS, 128)  # so that it is planned for 48 rows in a block
    (kernel,), _ = model(generated(lambda a, b: (a @ b).float().softmax(-1), for_all_blocks, b))
    one_block = load_module(kernel.source, Settings("sim"), kernel.config)
    one_block.BLOCKS = 1
    yield row("matmul + softmax, one block", lambda: one_block.launch(a, b), flops)
    guide, scratch = definitions_of(path), [meta(48, 1024, dtype=torch.float32) for _ in range(2)]
    yield row("the same, the guide's", lambda: guide[None, 1](a, b, *scratch), flops)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--guide")
    parser.add_argument("--vendor")
    options = parser.parse_args()
    rows = list(attention_rows())
    gelu = generated(workloads.linear_gelu, meta(8192, 8192), meta(8192, 8192), meta(8192))
    rows.append(row("matmul + GELU, 8192³", gelu, 2 * 8192**3))
    rows += vendor_attention_rows(options.vendor) if options.vendor else []
    rows += guide_rows(options.guide) if options.guide else []
    print_table(["Kernel", "Plan", "Modelled µs", "Of the cube's peak", "Processor seconds"], rows)


if __name__ == "__main__":
    main()
