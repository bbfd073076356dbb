"""Processor time to model a layer, and to tune a kernel on `sim`.

    python bench/modelling_speed.py [WORD ...] [--beside PATH/TO/CHECKOUT]

Each row runs in a new process, with empty caches. A layer's time starts once it is compiled and called.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
MODELLED = ("Prefill of 4096", "Decoding, batch 32")
TUNED = ("Causal attention, 4 x 1024, 32 heads on 8",)


def processor_seconds():
    """With those of the tuner's child processes."""
    return sum(os.times()[:4])


def run_timed(name):
    """In the child, whose `pto_inductor` is the checkout's. So it uses only what every release has."""
    import chip_workloads
    import torch

    import pto_inductor

    def call(function, inputs, **options):
        compiled = torch.compile(function, backend="pto", dynamic=False, options={"target": "sim", **options})
        with torch.no_grad(), pto_inductor.explain() as report:
            compiled(*inputs)
        return report

    if name in TUNED:
        case = chip_workloads.LIBRARY[name][1](chip_workloads.exact)
        call(lambda x: x.softmax(-1), [chip_workloads.meta(8, 8)])  # for the imports
        start = processor_seconds()
        call(case.function, case.inputs, autotune=True)
    else:
        case = chip_workloads.LAYERS[name](chip_workloads.exact)
        report = call(case.function, case.inputs)
        start = processor_seconds()
        assert sum(kernel.modelled_us for kernel in report.kernels)
    print(processor_seconds() - start)


def seconds(checkout, name):
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"PYTHONPATH": str(checkout), "PTO_CACHE_DIR": cache}
        child = [sys.executable, __file__, "--child", name]
        return float(subprocess.run(child, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--beside", type=Path, help="another checkout of this project")
    options = parser.parse_args()
    if options.beside and not (options.beside / "pto_inductor").is_dir():
        parser.error(f"{options.beside} has no folder pto_inductor")
    headers = ["Processor seconds", *(["The other checkout's", "Ratio"] if options.beside else [])]
    print(f"| Task | {' | '.join(headers)} |\n|---|{'---:|' * len(headers)}")
    for name in (*MODELLED, *TUNED):
        task = f"{'Tune' if name in TUNED else 'Model'}: {name}"
        if any(word.lower() in task.lower() for word in options.words):
            ours = seconds(ROOT, name)
            cells = [task, f"{ours:.1f}"]
            if options.beside:
                theirs = seconds(options.beside.resolve(), name)
                cells += [f"{theirs:.1f}", f"{ours / theirs:.2f}"]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    run_timed(sys.argv[2]) if sys.argv[1:2] == ["--child"] else main()
