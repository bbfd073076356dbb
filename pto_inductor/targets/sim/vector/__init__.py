"""Runs vector functions, byte for byte."""

from pto_inductor.targets.sim.vector.calls import CompiledFunction
from pto_inductor.targets.sim.vector.frame import CoreState
from pto_inductor.targets.sim.vector.hazards import Usage
from pto_inductor.targets.sim.vector.inputs import bind_inputs, inputs_of

__all__ = ["CompiledFunction", "CoreState", "Usage", "bind_inputs", "compile_function", "inputs_of"]

compile_function = CompiledFunction
