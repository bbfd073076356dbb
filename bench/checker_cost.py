"""What the simulator's checker costs, and how that grows: the same kernels at one and at ten times the size.

    python bench/checker_cost.py

One block does all the work, so that its history is as long as it can be. Small tiles are the checker's worst
case, since they leave little arithmetic to hide behind.
"""

import sys
import time
import tracemalloc
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from pto_inductor.options import Options
from pto_inductor.runtime.launcher import Launcher
from pto_inductor.targets.settings import Settings
from pto_inductor.targets.sim import Simulation
from tests.targets.sim.mutation import launches_of
from tests.templates import samples

ROWS, COLUMNS, TILE = 32, 90, {"m": 32, "n": 32}
WORKLOADS = {
    "attention, vector functions": (samples.attention, {"vector": "vf"}),
    "attention, Tile ops, workspace": (samples.attention, {"vector": "tile", "handoff": "workspace"}),
    "linear + GELU, Tile ops": (samples.linear_gelu, {"vector": "tile"}),
}


def seconds(simulation, args, check):
    started = time.process_time()
    simulation.run(1, args, Settings("sim", check=check))
    return time.process_time() - started


def peak_bytes(simulation, args):
    tracemalloc.start()
    seconds(simulation, args, check=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def measure(sample, style):
    """The best unchecked and checked times, and the checked run's peak memory."""
    kernel = Launcher(sample.form, Options.parse(None, {**style, "tile": TILE}))
    launch = launches_of(lambda: kernel(*sample.args))[0]
    simulation = Simulation(launch.kernel)
    runs = [[seconds(simulation, launch.args, check) for check in (False, True)] for _ in range(3)]
    return *map(min, zip(*runs, strict=True)), peak_bytes(simulation, launch.args)


def main():
    torch.set_num_threads(1)
    print("| Kernel | Checked / unchecked | At 10x the size | Time, 10x / 1x | Memory, 10x / 1x |")
    print("|---|---:|---:|---:|---:|")
    for name, (make, style) in WORKLOADS.items():
        small, large = (measure(make(rows, COLUMNS, torch.float16), style) for rows in (ROWS, 10 * ROWS))
        ratios = (small[1] / small[0], large[1] / large[0], large[1] / small[1], large[2] / small[2])
        print(f"| {name} | {' | '.join(f'{ratio:.1f}' for ratio in ratios)} |", flush=True)


if __name__ == "__main__":
    main()
