"""The checker's mutation test, on the tutorial's kernels and on generated kernels of every kind.

    python bench/mutants.py [--every N] [--only TEXT]

Each synchronisation call, mutex id and `set_validshape` is deleted or altered, one at a time.
"""

import argparse
import collections
import itertools
import sys
from dataclasses import replace
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

from pto_inductor.options import Options  # noqa: E402
from pto_inductor.runtime.launcher import Launcher  # noqa: E402
from tests.targets.sim.mutation import launches_of, launches_of_script, verdicts  # noqa: E402
from tests.templates.samples import SAMPLES  # noqa: E402

STYLES = [
    {"handoff": "onchip", "preload": 2, "vector": "vf"},
    {"handoff": "workspace", "preload": 1, "vector": "tile"},
    {"handoff": "onchip", "preload": 0, "vector": "tile"},
]


def subjects(only):
    for script in sorted((ROOT / "examples/tutorial").glob("[1-5]*.py")):
        if only in script.name:
            yield script.name, launches_of_script(script)
    for make, style in zip(SAMPLES, itertools.cycle(STYLES)):
        if only in make.__name__:
            sample = make(40, 70, torch.float16)
            options = Options.parse(None, {**style, "target": "sim", "tile": {"m": 32, "n": 32}})
            kernel = Launcher(sample.form, options)
            launches = launches_of(lambda kernel=kernel, sample=sample: kernel(*sample.args))
            # With few blocks each runs several tasks, and so reuses its buffers.
            yield make.__name__, [replace(launch, blocks=min(2, launch.blocks)) for launch in launches]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--every", type=int, default=1, metavar="N", help="try one mutant in N")
    parser.add_argument("--only", default="", metavar="TEXT", help="scripts and samples whose name has TEXT")
    options = parser.parse_args()
    torch.manual_seed(0)
    counts = collections.defaultdict(collections.Counter)
    for name, launches in subjects(options.only):
        for launch in launches:
            for kind, span, caught, wrong in verdicts(launch, options.every):
                for row in (kind, "all"):
                    counts[row][caught, wrong] += 1
                if wrong and not caught:
                    print(f"missed in {name}: {kind}: line {span.line}: {span.text}", flush=True)
    print("\n| Mutation | Wrong | Caught | Missed | Flagged, never seen wrong | Harmless |")
    print("|---|---:|---:|---:|---:|---:|")
    for kind, count in sorted(counts.items(), key=lambda item: (item[0] == "all", item[0])):
        caught, missed = count[True, True], count[False, True]
        share = f"{caught} ({caught / max(1, caught + missed):.1%})"
        cells = (kind, caught + missed, share, missed, count[True, False], count[False, False])
        print(f"| {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
