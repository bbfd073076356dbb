"""The host's time for one launch of a tiny generated kernel, beside three tiny ATen ops.

python bench/host_time.py
"""

from unittest import mock

import torch
from measuring import median_seconds, print_table

from pto_inductor.runtime.launcher import Launcher

CALLS = 200  # in a row, since reading the clock takes a good part of one


def first_launch(function, *inputs):
    """The launcher and its arguments in a compiled graph. A pinned option keeps so small a kernel."""
    compiled = torch.compile(function, backend="pto", options={"strict": True, "split": "none"})
    with mock.patch.object(Launcher, "__call__", autospec=True, side_effect=Launcher.__call__) as spy:
        compiled(*inputs)
    return spy.call_args_list[0].args


def main():
    x, y = torch.randn(2, 1, 64)
    launcher, *args = first_launch(lambda x, y: (x * y + x).relu(), x, y)

    def launches():
        for _ in range(CALLS):
            launcher(*args)

    def ops():
        for _ in range(CALLS):
            (x * y + x).relu()

    seconds = median_seconds({"One launch, with its kernel": launches, "Three ATen ops": ops}, seconds=1)
    print_table(["", "µs"], [[name, f"{each / CALLS * 1e6:.1f}"] for name, each in seconds.items()])


if __name__ == "__main__":
    main()
