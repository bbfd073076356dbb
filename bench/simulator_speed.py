"""The simulator's processor time, side by side with that of another checkout.

    python bench/simulator_speed.py PATH/TO/CHECKOUT [--script "SCRIPT ARGS"] [--threads N]

Each script runs under `pto run`, checked, in a new process, and the two checkouts take turns. The time is
that of all threads during the simulator's launches, so it leaves out parsing and the script's references.
"""

import argparse
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
NAMES = ("rms_norm", "softmax_with_tails", "silu_in_tile_ops", "flash_attention")


def run_timed(command):
    """In the child, whose `pto_inductor` is the checkout's."""
    from pto_inductor import cli
    from pto_inductor.targets.sim import Simulation

    run, spent = Simulation.run, []

    def timed(*args):
        started = time.process_time()
        timing = run(*args)
        spent.append(time.process_time() - started)
        return timing

    Simulation.run = timed
    status = cli.main(["run", *command])
    print(sum(spent))
    sys.exit(status or not spent)


def seconds(checkout, command, threads):
    environment = os.environ | {"PYTHONPATH": str(checkout), "PYTHONWARNINGS": "ignore"}
    if threads:
        environment |= {"OMP_NUM_THREADS": str(threads), "OPENBLAS_NUM_THREADS": str(threads)}
    child = [sys.executable, __file__, "--child", *command]
    output = subprocess.run(child, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    return float(output.split()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path, help="another checkout of this project")
    parser.add_argument("--script", action="append", help="time this, in place of bench/vector_kernels.py")
    parser.add_argument("--threads", type=int, help="for BLAS and torch (default: as the environment has it)")
    parser.add_argument("--rounds", type=int, default=3, help="the best of these counts (default: 3)")
    options = parser.parse_args()
    if not (options.checkout / "pto_inductor").is_dir():
        parser.error(f"{options.checkout} has no folder pto_inductor")
    commands = {script: shlex.split(script) for script in options.script or ()} or {
        name: [str(ROOT / "bench/vector_kernels.py"), name] for name in NAMES
    }
    print("| Script | Other checkout, s | This one, s | Ratio |\n|---|---:|---:|---:|")
    for name, command in commands.items():
        rounds = [
            [seconds(checkout.resolve(), command, options.threads) for checkout in (options.checkout, ROOT)]
            for _ in range(options.rounds)
        ]
        theirs, ours = map(min, zip(*rounds, strict=True))
        print(f"| {name} | {theirs:.2f} | {ours:.2f} | {theirs / ours:.1f} |", flush=True)


if __name__ == "__main__":
    run_timed(sys.argv[2:]) if sys.argv[1:2] == ["--child"] else main()
