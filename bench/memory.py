"""Memory beyond the inputs and results: the rise of a fresh process's peak resident size, on Linux.

python bench/memory.py
"""

import re
import subprocess
import sys
from pathlib import Path

import torch
import workloads
from measuring import print_table, require_kernels


def attention(length):
    return workloads.soft_cap, [torch.randn(1, 8, length, 64) for _ in range(3)]


def training(length):
    return workloads.causal, [torch.randn(1, 8, length, 64, requires_grad=True) for _ in range(3)]


def loss(rows, grad=False):
    x, w = torch.randn(rows, 512), torch.randn(512, 50257).div_(23)
    return workloads.cross_entropy, [
        x.requires_grad_(grad),
        w.requires_grad_(grad),
        torch.randint(50257, (rows,)),
    ]


CASES = {
    "attention, 16,384 tokens, 8 heads of 64": (attention, 16384),
    "attention with its backward pass, 8,192 tokens": (training, 8192),
    "cross-entropy of [4096, 512] @ [512, 50257]": (loss, 4096),
    "the same with its backward pass": (lambda rows: loss(rows, grad=True), 4096),
}


def resident(field):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def run(function, inputs):
    output = function(*inputs)
    leaves = [each for each in inputs if each.requires_grad]
    return torch.autograd.grad(output.sum(), leaves) if leaves else (output,)


def measure(name):
    """A small call compiles first, so that the compiler's memory is left out and a large call's is not."""
    make, size = CASES[name]
    function, small = make(300)
    for tensor in small:
        if 300 in tensor.shape:
            torch._dynamo.mark_dynamic(tensor, tensor.shape.index(300))
    compiled = torch.compile(function, backend="pto", options={"strict": True})
    run(compiled, small)
    _, inputs = make(size)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    results = require_kernels(lambda: run(compiled, inputs))
    return resident("VmHWM") - before - sum(each.nbytes for each in results)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(measure(sys.argv[1]))
    else:
        extra = {name: int(subprocess.check_output([sys.executable, __file__, name])) for name in CASES}
        print_table(
            ["Workload", "MB beyond inputs and results"],
            [[name, f"{max(each, 0) / 1e6:.0f}"] for name, each in extra.items()],
        )
