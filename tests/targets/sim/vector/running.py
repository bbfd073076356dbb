"""Runs the body of a vector function on tiles named as the arrays that are passed."""

import contextlib
import copy
import textwrap

import numpy as np
import torch

import pto_inductor.language as pl
from pto_inductor.chip import CAPACITY
from pto_inductor.errors import BoundsError
from pto_inductor.ir.nodes import VectorFunction, walk
from pto_inductor.ir.types import DType
from pto_inductor.targets.settings import Settings
from pto_inductor.targets.sim.memory import Memory
from pto_inductor.targets.sim.vector import CompiledFunction, CoreState
from pto_inductor.targets.sim.vector.calls import CALLS_BEFORE_TAPE

SPACING = 0x8000
SOURCE = """
import pypto_pro.language as pl
from pypto_pro.language import Vf as vf

@pl.vector_function
def function({names}):
    every = vf.create_mask(dtype=pl.DT_UINT8)
{body}

@pl.jit()
def kernel(unused: pl.Tensor[[1, 1], pl.DT_FP32]):
    with pl.section_vector():
{tiles}
        function({names})
"""


class Function:
    """`every` is a mask with all lanes of any width on. A tile has one row, or the rows of a 2-D array."""

    def __init__(self, body, **arrays):
        self.arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        tiles = []
        for number, (name, array) in enumerate(self.arrays.items()):
            dtype = next(each for each in DType if each.numpy == array.dtype)
            shape = list(np.atleast_2d(array).shape)
            type_ = f"shape={shape}, dtype=pl.{dtype!r}, target_memory=pl.MemorySpace.Vec"
            tiles.append(f"        {name} = pl.make_tile(pl.TileType({type_}), addr={number * SPACING})")
        body = textwrap.indent(textwrap.dedent(body), "    ")
        source = SOURCE.format(names=", ".join(arrays), body=body, tiles="\n".join(tiles))
        kernel = pl.load_module(source, Settings("sim")).kernel.parse(torch.zeros(1, 1))
        self.node = next(node for node in walk(kernel.body) if isinstance(node, VectorFunction))

    def run(self, batch=True, checked=True, poisoned=(), state=None):
        """Gives the tiles by name. `poisoned` holds pairs of a name and the elements that are undefined."""
        ub = np.zeros(CAPACITY["Vec"], np.uint8)
        poison = np.zeros_like(ub) if checked else None
        for name, array in self.arrays.items():
            self._bytes(ub, name)[:] = array.reshape(-1).view(np.uint8)
        for name, elements in poisoned:
            self._bytes(poison, name).reshape(self.arrays[name].size, -1)[elements] = 7
        self.compiled = CompiledFunction(self.node, batch)
        before, state = Memory("UB", ub.copy(), copy.copy(poison)), state or CoreState()
        entry = copy.copy(state)
        self.usage = self.compiled.run(Memory("UB", ub, poison), state)
        if checked and self.usage.faults:
            raise self.usage.faults[0]
        self._repeat(before, entry)
        np.testing.assert_equal((before.data, before.poison, vars(entry)), (ub, poison, vars(state)))
        self.reads, self.writes = (
            sorted(each.footprint for each in self.usage.touches if each.writes is writes)
            for writes in (False, True)
        )
        if checked:
            self.undefined = {
                name: self._bytes(poison, name).reshape(array.size, -1).any(1).reshape(array.shape)
                for name, array in self.arrays.items()
            }
        return {
            name: self._bytes(ub, name).view(array.dtype).reshape(array.shape)
            for name, array in self.arrays.items()
        }

    def _repeat(self, ub, state):
        """Runs again, after enough calls on other data that a tape which kept any of that data would show."""
        with np.errstate(all="ignore"):
            for turn in range(CALLS_BEFORE_TAPE + 1):
                poison = None if ub.poison is None else np.roll(ub.poison, 64) * (turn % 2)
                with contextlib.suppress(BoundsError):  # the other data may be indices
                    self.compiled.run(Memory("UB", np.roll(ub.data, 40), poison), copy.copy(state))
            self.compiled.run(ub, state)

    def _bytes(self, memory, name):
        return memory[list(self.arrays).index(name) * SPACING :][: self.arrays[name].nbytes]


def evaluate(body, dtype, **registers):
    """Loads each array into the register of its name, and gives register `r` as `dtype` lanes."""
    loads = "".join(f"{name} = vf.load_align({name}_tile, 0)\n" for name in registers)
    tiles = {f"{name}_tile": array for name, array in registers.items()}
    body = f"{loads}{textwrap.dedent(body)}\nvf.store_align(out, r, every)"
    return Function(body, out=np.zeros(256, np.uint8).view(dtype), **tiles).run()["out"]
