"""The simulator: a byte-exact model of the chip, with a checker and a timing model."""

from pto_inductor.targets.sim.simulation import Simulation
from pto_inductor.targets.sim.timing.views import save_plot, save_trace

__all__ = ["Simulation", "save_plot", "save_trace"]
