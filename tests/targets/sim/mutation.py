"""Breaks a working kernel in one place at a time, and asks whether the checker notices.

A mutant is wrong if, with the checker off, any schedule gives another answer, hangs or faults.
"""

import contextlib
import dataclasses
import io
import runpy
import warnings
from dataclasses import dataclass, replace
from unittest import mock

import torch

from pto_inductor import chip
from pto_inductor.errors import KernelError, KernelWarning
from pto_inductor.ir import scalars
from pto_inductor.ir.nodes import Kernel, Op, Slot, TensorRef, TileRef, VectorFunction, walk
from pto_inductor.ir.ops import pipe_of
from pto_inductor.ir.ops.record import Access
from pto_inductor.ir.rewrite import rewrite, walk_sides
from pto_inductor.ir.types import Pipe, Side
from pto_inductor.targets.settings import Settings, target
from pto_inductor.targets.sim import Simulation
from pto_inductor.targets.sim.ops import functions
from pto_inductor.targets.sim.vector import compile_function

SCHEDULES = 4
SIGNALS = ("set_flag", "wait_flag", "set_cross_core", "wait_cross_core")
SYNCHRONISATION = (*SIGNALS, "mutex_lock", "mutex_unlock", "barrier", "sync_all")
PIPES = {Side.CUBE: (Pipe.MTE2, Pipe.MTE1, Pipe.M, Pipe.FIX), Side.VECTOR: (Pipe.MTE2, Pipe.V, Pipe.MTE3)}


@dataclass
class Launch:
    kernel: Kernel  # with its pipeline's events and its locks written out
    blocks: int
    args: list
    compiled: dict = dataclasses.field(default_factory=dict)

    def _compile_once(self, function):
        """No mutation reaches inside a vector function, and preparing one takes longer than running it."""
        ops = tuple(statement for statement in walk(function.body) if isinstance(statement, Op))
        if ops not in self.compiled:
            self.compiled[ops] = compile_function(function)
        return self.compiled[ops]

    def results(self, simulation, **settings):
        """The bytes of each tensor that the kernel writes and does not read back, as it would a workspace."""
        args = [_copy(arg) if torch.is_tensor(arg) else arg for arg in self.args]
        outputs = _pointers(self.kernel, Access.WRITE) - _pointers(self.kernel, Access.READ)
        with (
            warnings.catch_warnings(),
            mock.patch.object(functions, "compile_function", self._compile_once),
        ):
            warnings.simplefilter("ignore", KernelWarning)
            simulation.run(self.blocks, args, Settings("sim", **settings))
        pairs = zip(self.kernel.params, args, strict=True)
        return [_bytes(arg).numpy().tobytes() for param, arg in pairs if param in outputs and arg is not None]


def _bytes(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def _copy(tensor):
    storage = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _pointers(kernel, access):
    ops = [statement for statement in walk(kernel.body) if isinstance(statement, Op)]
    operands = [
        op.operands.get(param.name) for op in ops for param in op.record.params if param.access is access
    ]
    return {operand.pointer for operand in operands if isinstance(operand, TensorRef)}


def launches_of(function):
    """The first launch of each kernel that `function` runs."""
    found, run = {}, Simulation.run

    def recording(self, blocks, args, settings):
        outputs = _pointers(self.kernel, Access.WRITE) - _pointers(self.kernel, Access.READ)
        saved = [_copy(arg) if torch.is_tensor(arg) else arg for arg in args]
        for param, arg in zip(self.kernel.params, saved, strict=True):
            if param in outputs and arg is not None:  # fresh memory may hold an earlier run's answer
                _bytes(arg).fill_(1)
        found.setdefault(self, Launch(replace(self.kernel, auto_mutex=False), blocks, saved))
        return run(self, blocks, args, settings)

    with (
        mock.patch.object(Simulation, "run", recording),
        target("sim"),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        function()
    return list(found.values())


def launches_of_script(path):
    return launches_of(lambda: runpy.run_path(str(path), run_name="__main__"))


def _changes(op, side):
    """What to put in the place of one op, by kind of mutation."""
    form = op.record.form
    if form in SYNCHRONISATION:
        yield "sync deleted", ()
    if form in SIGNALS:
        count = chip.CROSS_CORE_IDS if "cross_core" in form else chip.PIPE_FLAG_IDS
        following = scalars.binary("+", op.operands["event_id"], scalars.ONE)
        operands = {"event_id": scalars.binary("%", following, scalars.integer(count))}
        yield "event id changed", (replace(op, operands=operands),)
    if "cross_core" in form and pipe_of(op) in PIPES.get(side, ()):
        pipes = PIPES[side]
        yield (
            "pipe changed",
            (replace(op, options={**op.options, "pipe": pipes[pipes.index(pipe_of(op)) - 1]}),),
        )
    if form == "set_validshape":
        rows, columns = op.operands["shape"]
        yield "valid shape deleted", ()
        if rows != columns:
            yield "valid shape swapped", (replace(op, operands={**op.operands, "shape": (columns, rows)}),)


def _with_slots(node, slots):
    """`node` with some slots replaced wherever they are named."""
    if isinstance(node, Slot):
        return slots.get(node, node)
    if isinstance(node, VectorFunction):
        return replace(node, locks=_with_slots(node.locks, slots))
    if isinstance(node, tuple):
        return tuple(_with_slots(item, slots) for item in node)
    if isinstance(node, dict):
        return {key: _with_slots(item, slots) for key, item in node.items()}
    if isinstance(node, TileRef) or hasattr(node, "span"):
        return replace(
            node, **{f.name: _with_slots(getattr(node, f.name), slots) for f in dataclasses.fields(node)}
        )
    return node


def mutants(kernel):
    """Yields the kind of each mutation, its place in the source, and the mutant."""
    for op, side in walk_sides(kernel.body):
        for kind, changed in _changes(op, side) if isinstance(op, Op) else ():
            body = rewrite(
                kernel.body, lambda each, op=op, changed=changed: changed if each is op else (each,)
            )
            yield kind, op.span, replace(kernel, body=body)
    holders = [statement for statement in walk(kernel.body) if isinstance(statement, Op | VectorFunction)]
    locked = dict.fromkeys(slot for holder in holders for tile in holder.locks for slot in tile.slots)
    for slot in locked:
        # A mutex is no longer shared with the tile's aliases if it has an id of its own, nor taken with none.
        for kind, ids in (("mutex id deleted", ()), ("mutex id changed", (chip.MUTEX_IDS,))):
            body = _with_slots(kernel.body, {slot: replace(slot, mutex_ids=ids)})
            yield kind, slot.span, replace(kernel, body=body)


def verdicts(launch, every=1):
    """Yields each mutant's kind, its place, whether the checker raises, and whether it is wrong."""
    original = Simulation(launch.kernel)
    expected = launch.results(original)

    def fails(simulation, **settings):
        try:
            return launch.results(simulation, **settings) != expected, False
        except KernelError:
            return True, True

    for seed in range(2):
        assert not fails(original, shuffle=seed)[0], f"{launch.kernel.name} depends on its schedule"
    for number, (kind, span, mutant) in enumerate(mutants(launch.kernel)):
        if number % every == 0:
            simulation = Simulation(mutant)
            differs, caught = fails(simulation)
            shuffled = (fails(simulation, check=False, shuffle=seed)[0] for seed in range(SCHEDULES))
            yield kind, span, caught, (differs and not caught) or any(shuffled)
