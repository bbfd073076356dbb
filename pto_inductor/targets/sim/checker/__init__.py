"""The checker: races, fractal pitches, and poison that reaches a result."""

from pto_inductor.targets.sim.checker.checker import Checker, SharedChecks
from pto_inductor.targets.sim.checker.poison import Spread

__all__ = ["Checker", "SharedChecks", "Spread"]
