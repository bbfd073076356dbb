"""Memory: the rise of a fresh process's peak resident size, on Linux.

python bench/memory.py [kernels] [fine-tuning] [autocast]
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import torch
import workloads
from measuring import inductor, ours, print_table, require_kernels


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
PEERS = {"pto": ours, "eager": lambda model: model, "Inductor": inductor}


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
    results, rise = peak_rise(lambda: require_kernels(lambda: run(compiled, inputs)))
    return rise - sum(each.nbytes for each in results)


def measure_step(precision, peer):
    """Beyond the weights. The gradients count, and a first step compiles."""
    model, step = workloads.fine_tuning(precision)
    forward = PEERS[peer](model)
    if peer == "pto":
        require_kernels(lambda: step(forward))
    else:
        step(forward)
    return peak_rise(lambda: step(forward))[1]


def peak_rise(call):
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    return call(), resident("VmHWM") - before


def megabytes(*arguments, environment=None):
    printed = subprocess.check_output([sys.executable, __file__, *arguments], env=environment)
    return max(int(printed.split()[-1]), 0) / 1e6


def kernels_table():
    rows = [[name, f"{megabytes('--case', name):.0f}"] for name in CASES]
    print_table(["Workload", "MB beyond inputs and results"], rows)


def fine_tuning_table(precision):
    # Freed tensors go back to the system, or the second step would fit in what the first one left.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    peaks = {peer: megabytes("--step", precision, peer, environment=environment) for peer in PEERS}
    ratios = (f"{peaks['pto'] / peaks[peer]:.2f}×" for peer in ("eager", "Inductor"))
    headers = ["SmolLM2-135M, 1,024 tokens", *(f"{peer}, MB" for peer in PEERS), "Of eager", "Of Inductor"]
    print_table(headers, [[precision, *(f"{each:,.0f}" for each in peaks.values()), *ratios]])


TABLES = {
    "kernels": kernels_table,
    "fine-tuning": lambda: fine_tuning_table("fp32"),
    "autocast": lambda: fine_tuning_table("bf16 autocast"),
}

if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--case", name]:
            print(measure(name))
        case ["--step", precision, peer]:
            print(measure_step(precision, peer))
        case names if TABLES.keys() >= set(names):
            for name in names or TABLES:
                TABLES[name]()
        case _:
            sys.exit(__doc__)
