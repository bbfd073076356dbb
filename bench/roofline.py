"""How near generated kernels come to the chip's roofline. All times are modelled, on 32 blocks, in bf16.

python bench/roofline.py shapes|layers|serving|qwen3|deepseek|quantised|library [WORD ...] [OPTION ...]
python bench/roofline.py sweep [WORD ...] [--count 300] [--seed 0]    fused, against the ops compiled apart
python bench/roofline.py plans [WORD ...] [--count 10] [--seed 0]     the default plan, against every plan
python bench/roofline.py gradients [WORD ...] [--awkward]             attention's backward pass
python bench/roofline.py buckets [WORD ...]                           kernels built over lengths 1 to 8,192

Words choose rows by their names. `--awkward` takes nearby sizes that no tile divides.
"""

import argparse
import gc
import math
import sys
import time

import chip_workloads
import serving_workloads
import torch
import torch.nn.functional as F
from chip_workloads import EPILOGUES, meta
from measuring import exhaustive_tuning, geometric_mean, ours, print_table

import pto_inductor

LENGTHS = sorted({length + step for length in (2**power for power in range(14)) for step in (-1, 0, 1)})[1:-1]


def run(case, calls=1, **options):
    """The report of so many calls."""
    torch._dynamo.reset()
    compiled = ours(case.function, target="sim", **options)
    with torch.set_grad_enabled(case.trains), pto_inductor.explain() as report:
        for _ in range(calls):
            result = compiled(*case.inputs)
            if case.trains:
                result.backward(torch.empty_like(result))
    return report


def steps(report):
    ops = sum(calls for op, calls in report._fallbacks.items() if op in report._steps.estimates())
    return f"{sum(kernel.launches for kernel in report.kernels)} + {ops}"


def rows_of(table, arguments):
    """Yields the chosen names. With many rows, it says on stderr how far it is."""
    words = [word.lower() for word in arguments.words or [""]]
    names = [name for name in table if any(word in str(name).lower() for word in words)]
    if not names:
        sys.exit("No row has such a name. Choose from:\n" + "\n".join(map(str, table)))
    for number, name in enumerate(names, 1):
        if sys.stderr.isatty():
            print(f"{number}/{len(names)} {name}", end="\033[K\r", file=sys.stderr)
        yield name


def shown(name, report, arguments):
    if arguments.report:
        print(f"{name}\n{report}\n")
    return report


def against_floors(table, arguments):
    rows, shares = [], []
    for name in rows_of(table, arguments):
        case, start = table[name](arguments.near), time.perf_counter()
        report = run(case)
        compiled = time.perf_counter()
        us, floor = report.modelled_us, case.floor_us()
        seconds = f"{compiled - start:.1f} + {time.perf_counter() - compiled:.1f}"
        shares.append(floor / us)
        rows.append([name, f"{us:,.1f}", f"{floor:,.1f}", f"{floor / us:.0%}", steps(report), seconds])
        shown(name, report, arguments)
    headers = ["Workload", "Modelled µs", "Floor", "Share", "Kernels + ATen", "Seconds to compile + model"]
    print_table(headers, rows)
    print(f"Geometric mean {geometric_mean(shares):.0%}, least {min(shares):.0%}")


def against_the_library(arguments):
    """Whether the library's inputs were in L2 is not published. A second call finds ours there."""
    rows, table = [], chip_workloads.LIBRARY | serving_workloads.LIBRARY
    for name in rows_of(table, arguments):
        measured, make = table[name]
        cold = shown(name, run(make(arguments.near)), arguments).modelled_us
        warm = run(make(arguments.near), calls=2).modelled_us - cold
        rows.append([name, measured, *(f"{us:.1f} ({us / measured:.2f})" for us in (cold, warm))])
    print_table(["Op", "Library, measured µs", "Ours, modelled, L2 cold", "L2 warm"], rows)


def run_apart(product):
    torch._dynamo.reset()
    x, w, *others = product.fused().inputs
    multiply, finish = (ours(each, target="sim") for each in (product.multiply, EPILOGUES[product.epilogue]))
    with torch.no_grad(), pto_inductor.explain() as report:
        finish(multiply(x, w), *others)
    return report


def against_not_fusing(arguments):
    rows, ratios = [], []
    for product in rows_of(chip_workloads.random_products(arguments.count or 300, arguments.seed), arguments):
        fused = shown(product, run(product.fused()), arguments)
        apart = shown(f"{product}, apart", run_apart(product), arguments)
        ratios.append(fused.modelled_us / apart.modelled_us)
        times = [f"{report.modelled_us:,.1f}" for report in (fused, apart)]
        rows.append([product, *times, f"{ratios[-1]:.2f}", steps(fused), steps(apart)])
    worst = sorted(rows, key=lambda row: -float(row[3]))[: max(10, sum(ratio > 1.05 for ratio in ratios))]
    print_table(["The worst", "Modelled µs", "Apart", "Ratio", "Kernels + ATen", "Apart"], worst)
    print(
        f"{len(ratios)} shapes, {sum(ratio > 1.05 for ratio in ratios)} over 5% slower than apart. "
        f"Geometric mean {geometric_mean(ratios):.2f}, worst {max(ratios):.2f}"
    )


def against_every_plan(arguments):
    """The first shapes of the sweep that run as kernels."""
    rows = []
    for product in rows_of(chip_workloads.random_products(300, arguments.seed), arguments):
        default = shown(product, run(product.fused()), arguments)
        if not default.kernels:
            continue
        with exhaustive_tuning(checks_answers=False, within=arguments.within):
            best = shown(f"{product}, the best", run(product.fused(), autotune=True), arguments)
        times = default.modelled_us, best.modelled_us
        rows.append([product, *(f"{us:,.1f}" for us in times), f"{times[0] / times[1]:.2f}"])
        if len(rows) == (arguments.count or 10):
            break
    print_table(["Shape", "Default, modelled µs", "The best plan", "Ratio"], rows)


def _by_rows(epilogue, k, n):
    product = chip_workloads.Product(1, k, n, True, epilogue)
    return product.fused().function, lambda m: (meta(m, k), meta(n, k), meta(m, n), meta(n))


def _attend(is_causal, q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=True)


def _heads(queries, keys):
    return meta(1, 32, queries, 128), meta(1, 8, keys, 128), meta(1, 8, keys, 128)


GROWING = {
    "Linear + GELU, by rows": _by_rows("bias + GELU", 4096, 14336),
    "Linear + RMSNorm, by rows": _by_rows("residual + RMSNorm", 14336, 4096),
    "Linear + softmax, by rows": _by_rows("softmax", 4096, 32000),
    "RMSNorm, by rows": (lambda x, gain: F.rms_norm(x, (4096,), gain), lambda n: (meta(n, 4096), meta(4096))),
    "Softmax, by width": (lambda x: x.softmax(-1), lambda n: (meta(256, n),)),
    "Causal attention, by tokens": (lambda *heads: _attend(True, *heads), lambda n: _heads(n, n)),
    "Decoding, by keys": (lambda *heads: _attend(False, *heads), lambda n: _heads(1, n)),
}


def kernels_over_lengths(arguments):
    """Each power of two and its neighbours, with Dynamo's own way of finding out what is dynamic."""
    rows = []
    for name in rows_of(GROWING, arguments):
        function, inputs = GROWING[name]
        torch._dynamo.reset()
        compiled = torch.compile(function, backend="pto", options={"strict": True, "target": "sim"})
        modules = {}  # the first length of each, and its kernels
        for length in LENGTHS:
            with torch.no_grad(), pto_inductor.explain() as report:
                compiled(*inputs(length))
            for kernel in report.kernels:
                modules.setdefault(kernel.source, (length, set()))[1].add(kernel.name)
        firsts = ", ".join(str(length) for length, _ in modules.values())
        rows.append([name, sum(len(names) for _, names in modules.values()), len(modules), firsts])
    print_table(["Group", "Kernels built", "Modules", "First needed at"], rows)


GRADIENTS = {  # heads, the heads of keys among them, and documents; 0 for no mask
    "Plain": (32, 32, 0),
    "Causal": (32, 32, 1),
    "Grouped": (32, 8, 0),
    "Causal, grouped": (32, 8, 1),
    "Causal, grouped, 128 heads on 32": (128, 32, 1),
    "Causal, grouped, 8 heads on 2": (8, 2, 1),
    "Causal, one head": (1, 1, 1),
    "Eight packed documents, grouped": (32, 8, 8),
}


def _in_documents(q, k, v, ends):
    position = torch.arange(q.shape[-2], device=q.device)
    document = torch.bucketize(position, ends, right=True)
    keep = (document[:, None] == document) & (position[:, None] >= position)
    return F.scaled_dot_product_attention(q, k, v, keep, enable_gqa=True)


def gradients_against_the_peak(arguments):
    """On 4,096 tokens, with heads of 128. The work is five matmuls, less what the mask throws away."""
    rows, tokens = [], arguments.near(4096)
    for name in rows_of(GRADIENTS, arguments):
        heads, shared, documents = GRADIENTS[name]
        inputs = [meta(1, count, tokens, 128).requires_grad_() for count in (heads, shared, shared)]
        torch._dynamo.reset()
        with pto_inductor.explain():  # on `meta`, only a report notes how many documents there are
            if documents > 1:
                result = ours(_in_documents, target="sim")(*inputs, meta(documents, dtype=torch.int64))
            else:
                result = ours(_attend, target="sim")(bool(documents), *inputs)
        with pto_inductor.explain() as report:
            result.backward(torch.empty_like(result))
        (kernel,) = (each for each in shown(name, report, arguments).kernels if "attention" in each.name)
        flops = 10 * heads * tokens**2 * 128 / max(2 * documents, 1)
        least = chip_workloads.Case(None, (), flops, size=1).floor_us() - chip_workloads.CHIP.launch_us
        times = kernel.modelled_us, report.modelled_us
        rows.append([name, *(each for us in times for each in (f"{us:,.1f}", f"{least / us:.0%}"))])
    print_table(["Attention", "Kernel, modelled µs", "Of the cube's peak", "Whole pass", "Of the peak"], rows)


GROUPS = {
    "shapes": lambda arguments: against_floors(chip_workloads.SHAPES, arguments),
    "layers": lambda arguments: against_floors(chip_workloads.LAYERS, arguments),
    "serving": lambda arguments: against_floors(serving_workloads.SERVING, arguments),
    "qwen3": lambda arguments: against_floors(serving_workloads.expert_layers("Qwen3"), arguments),
    "deepseek": lambda arguments: against_floors(serving_workloads.expert_layers("DeepSeek-V3"), arguments),
    "quantised": lambda arguments: against_floors(serving_workloads.QUANTISED, arguments),
    "gradients": gradients_against_the_peak,
    "library": against_the_library,
    "sweep": against_not_fusing,
    "plans": against_every_plan,
    "buckets": kernels_over_lengths,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("group", choices=GROUPS)
    parser.add_argument("words", nargs="*")
    parser.add_argument(
        "--awkward",
        dest="near",
        action="store_const",
        const=chip_workloads.awkward,
        default=chip_workloads.exact,
    )
    parser.add_argument("--report", action="store_true", help="print each row's report")
    parser.add_argument("--count", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--within", type=float, default=math.inf, help="plans: prune by the estimate")
    arguments = parser.parse_args()
    gc.freeze()  # or every collection walks all of torch
    GROUPS[arguments.group](arguments)


if __name__ == "__main__":
    main()
