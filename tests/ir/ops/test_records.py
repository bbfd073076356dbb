import pytest
import torch

from pto_inductor.errors import KernelError
from pto_inductor.ir.ops import OPS
from pto_inductor.targets.sim.ops import EXECUTORS
from pto_inductor.targets.sim.simt import control
from tests.targets.sim.harness import build, cube_tiles, tile

ARGS = {
    "x": torch.zeros(64, 64),
    "h": torch.zeros(64, 64, dtype=torch.float16),
    "q": torch.zeros(2, 64, 64).char(),
}
VECTOR = {
    "f": tile((16, 32)),
    "g": tile((16, 32)),
    "b": tile((16, 32), "BF16"),
    "u": tile((16, 32), "UINT8"),
    "i": tile((16, 32), "INT32"),
    "dn": tile((16, 32), layout="pl.DN"),
    "nz": tile((16, 32), layout="pl.NZ"),
}
CUBE = cube_tiles(32, 32, 32) | {
    "deep": tile((64, 32), "FP16", "Right"),
    "brain": tile((32, 32), "BF16", "Right"),
    "zn": tile((32, 32), "FP16", "Mat", layout="pl.ZN"),
    "narrow": tile((16, 32), "FP16"),
    "row": tile((1, 32), "FP16", "Mat"),
    "bias": tile((1, 32), "FP16", "Bias"),
    "words": tile((1, 32), "INT64", "Scaling"),
}


def test_the_simulator_runs_every_tile_op():
    forms = {record.form for name, record in OPS.items() if not name.startswith(("vf.", "simt."))}
    assert forms - set(EXECUTORS) == {"composed"}


def test_the_simulator_runs_every_op_of_threads():
    assert {record.form for name, record in OPS.items() if name.startswith("simt.")} <= set(control.EXECUTORS)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("pl.add(f, f, i)", "needs one dtype"),
        ("pl.add(dn, dn, dn)", "row-major"),
        ("pl.exp(i, i)", "INT32"),
        ("pl.exp(b, b)", "BF16"),
        ("pl.sum(b, b, b)", "BF16"),
        ("pl.add_relu(b, b, b)", "BF16"),
        ("pl.sum(dn, f, g)", r"\[R, 1\]"),
        ("pl.maximum(f, g, 1.0, dim=0)", "scratch tile"),
        ("pl.argmax(f, g, g, dim=1)", "INT32, UINT32"),
        ("pl.cast(f, u)", "cannot convert UINT8 to FP32"),
        ("pl.gt(f, f, g)", "UINT8"),
        ("pl.select(b, u, b, 0.0, f)", "pl.expands"),
        ("pl.fillpad(f, g)", "pad="),
        ("pl.transpose(f, f)", "in place"),
        ("pl.load(f, h, [0, 0])", "does not convert"),
        ("pl.load(f, x, [64, 0])", "offset 64 is outside axis 0"),
        ("pl.load(f, x, [0])", "2 axes"),
        ("pl.load_tile(f, x, [0, 2])", "offset 64 is outside axis 1"),
        ("pl.load(f, x, [0, 0], order=[0, 2])", "two different axes"),
        ("pl.load(f, x, [0, 0], order=[1, 0])", "laid out as DN"),
        ("pl.load(nz, x, [0, 0])", "laid out as ND"),
        ("pl.store(x, f, [0, 0], order=[1, 0])", "cannot transpose"),
        ("pl.store(x, f, [0, 0], tile_dims=[0, 1])", "renamed it: write `order=`"),
        ("pl.store(x, f, [0, 0], scale=2.0)", "Acc tile"),
        ("pl.set_validshape(f, [17, 32])", "17 rows"),
        ("pl.system.sync_src(set_pipe=Pipe.V, wait_pipe=Pipe.MTE3, event_id=9)", r"\[0, 8\)"),
        ("pl.system.set_cross_core(pipe=Pipe.V, event_id=16)", r"\[0, 16\)"),
        ("pl.system.mutex_lock(pipe=Pipe.V, mutex_id=40)", r"\[0, 32\)"),
        ('pl.printf("%d %d", 1)', "takes 2 values"),
    ],
)
def test_vector_rules(line, message):
    with pytest.raises(KernelError, match=message) as caught:
        build(ARGS, VECTOR, vector=line).parse()
    assert caught.value.span.text == line


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("pl.matmul(acc, left, deep)", "K differs"),
        ("pl.matmul(acc, left, brain)", "FP16 by BF16"),
        ("pl.matmul(acc, left, right, bias)", "FP32"),
        ("pl.move(bias, row)", "FP32, INT32"),
        ("pl.move(left, acc)", "no path from Acc to Left"),
        ("pl.move(deep, b1)", "cannot move"),
        ("pl.move(narrow, acc, acc_to_vec_mode=pl.AccToVecMode.DualModeSplitM)", "cannot convert"),
        ("pl.load(zn, h, [0, 0])", "laid out as ND or NZ"),
        ("pl.store(q, acc, [0, 0, 0])", "without `scale`"),
        ("pl.store(q, acc, [0, 0, 0], scale=words, atomic=pl.AtomicType.AtomicAdd)", "with `atomic`"),
    ],
)
def test_cube_rules(line, message):
    with pytest.raises(KernelError, match=message) as caught:
        build(ARGS, CUBE, cube=line).parse()
    assert caught.value.span.text == line
