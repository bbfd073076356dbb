"""The time that one more launch of a tiny kernel adds to a compiled model, beside three tiny ATen ops.

python bench/host_time.py
"""

import torch
from measuring import median_seconds, ours, print_table, require_kernels

import pto_inductor

FEW, MANY = 1, 101


def layers(count):
    def run(x, weight):
        for _ in range(count):
            x = (x @ weight).softmax(-1)
        return x

    return run


def main():
    x, y, weight = torch.randn(1, 16), torch.randn(1, 16), torch.eye(16)
    # A pinned option keeps so small a kernel.
    few, many = (ours(layers(count), handoff="onchip", tile={"m": 16}) for count in (FEW, MANY))
    with pto_inductor.explain() as report:
        require_kernels(lambda: few(x, weight))
        many(x, weight)
    added = sum(kernel.launches for kernel in report.kernels) - 2 * FEW

    def ops():
        for _ in range(added):
            (x * y + x).relu()

    seconds = median_seconds({"few": lambda: few(x, weight), "many": lambda: many(x, weight), "ops": ops}, 1)
    rows = {"One launch, with its kernel": seconds["many"] - seconds["few"], "Three ATen ops": seconds["ops"]}
    print_table(["", "µs"], [[name, f"{each / added * 1e6:.1f}"] for name, each in rows.items()])


if __name__ == "__main__":
    main()
