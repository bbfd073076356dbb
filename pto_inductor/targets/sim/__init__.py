"""The simulator: a byte-exact model of the chip, with a checker and a timing model."""

from pto_inductor.targets.sim.simulation import Simulation

__all__ = ["Simulation"]
