"""The checker: races, fractal pitches, overwritten tiles, and poison that reaches a result."""

from pto_inductor.targets.sim.checker.checker import Checker, SharedChecks
from pto_inductor.targets.sim.checker.overlaps import Rivals, rivals_in
from pto_inductor.targets.sim.checker.poison import Spread

__all__ = ["Checker", "Rivals", "SharedChecks", "Spread", "rivals_in"]
