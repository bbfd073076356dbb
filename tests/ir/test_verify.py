import pytest

from pto_inductor import BoundsError, CapacityError, KernelError
from pto_inductor.ir.printer import to_source
from pto_inductor.ir.revisions import SNAPSHOT
from tests.language.support import FLOATS, kernel

VECTOR = "t = pl.make_tile(kind(), addr=0)\n"
CUBE = """\
l1 = pl.make_tile(kind(64, 64, pl.DT_FP16, Space.Mat), addr=0)
left = pl.make_tile(kind(64, 64, pl.DT_FP16, Space.Left), addr=0)
right = pl.make_tile(kind(64, 64, pl.DT_FP16, Space.Right), addr=0)
acc = pl.make_tile(kind(64, 64, pl.DT_FP32, Space.Acc), addr=0)
"""


def typed(shape, space="Vec", **fields):
    more = "".join(f", {name}={value}" for name, value in fields.items())
    return f"pl.TileType(shape={shape}, dtype=pl.DT_FP32, target_memory=Space.{space}{more})"


@pytest.mark.parametrize(
    ("side", "line", "error", "message"),
    [
        (
            "vector",
            "pl.make_tile(kind(1024, 64), addr=0)",
            CapacityError,
            "UB.*need 262,144 bytes, and 253,952",
        ),
        ("vector", "pl.make_tile_group(type=kind(512), addrs=0, depth=2)", CapacityError, "does not fit UB"),
        ("cube", "pl.make_tile(kind(256, 128, pl.DT_FP32, Space.Left), addr=0)", CapacityError, "L0A"),
        ("vector", "pl.make_tile(kind(), addr=48)", KernelError, "multiples of 32"),
        (
            "cube",
            "pl.make_tile(kind(16, 16, pl.DT_FP16, Space.Left), addr=32)",
            KernelError,
            "multiples of 512",
        ),
        ("vector", "pl.make_tile(kind(8, 12), addr=0)", KernelError, "12 columns.*multiple of 8"),
        ("vector", "pl.make_tile(kind(4, 1), addr=0)", KernelError, "4 rows.*multiple of 8"),
        ("cube", "pl.make_tile(kind(8, 16, pl.DT_FP16, Space.Mat), addr=0)", KernelError, "multiple of 16"),
        ("cube", f"pl.make_tile({typed([16, 16], 'Right', layout='pl.ND')}, addr=0)", KernelError, "pl.ZN"),
        ("vector", f"pl.make_tile({typed([8, 8], valid_shape=[9, 8])}, addr=0)", BoundsError, "does not fit"),
        ("vector", "pl.set_validshape(t, [9, 8])", BoundsError, "9 rows"),
        (
            "vector",
            f"pl.set_validshape(pl.make_tile({typed([8, 8], valid_shape=[8, -1])}, addr=0), [n, n])",
            KernelError,
            "cannot be resized",
        ),
        ("vector", "pl.matmul(acc, left, right)", KernelError, "runs on the cube core"),
        (
            "vector",
            "pl.load(pl.make_tile(kind(16, 16, pl.DT_FP32, Space.Mat), addr=0), x, [0, 0])",
            KernelError,
            "cube",
        ),
        ("vector", "pl.system.set_cross_core(pipe=pl.PipeType.FIX, event_id=0)", KernelError, "cube core"),
        ("cube", "pl.add(t, t, t)", KernelError, "runs on the vector core"),
        ("cube", "pl.matmul(acc, l1, right)", KernelError, "must be in MemorySpace.Left"),
        ("cube", "pl.load(left, x, [0, 0])", KernelError, "is in MemorySpace.Left"),
        (
            "cube",
            "pl.matmul(acc, left, pl.make_tile(kind(32, 64, pl.DT_FP16, Space.Right), addr=0))",
            KernelError,
            "K differs",
        ),
        ("vector", "pl.exp(t, pl.make_tile(kind(8, 64, pl.DT_INT32), addr=0))", KernelError, "not INT32"),
        ("vector", "pl.load(t, x, [64, 0])", BoundsError, "offset 64"),
    ],
)
def test_a_broken_rule(side, line, error, message):
    with pytest.raises(error, match=message) as caught:
        kernel(VECTOR + CUBE + line, FLOATS, section=side).parse()
    assert caught.value.span.text == line


def test_overlapping_tiles_and_a_full_buffer_are_legal():
    body = VECTOR + "u = pl.make_tile(kind(992, 64), addr=0)\npl.exp(u, u)"
    assert [group.name for group in kernel(body, FLOATS).parse().groups] == ["t", "u"]


def test_in_the_snapshot_a_tensor_has_one_order_on_each_side(monkeypatch):
    turned = f"zn = pl.make_tile({typed([64, 64], 'Mat', layout='pl.ZN')}, addr=0)\n"
    first = f"{turned}nz = pl.make_tile({typed([64, 64], 'Mat')}, addr=0x4000)\npl.load(nz, x, [0, 0])\n"
    both = first + "pl.load(zn, x, [0, 0], order=[1, 0])"
    later = kernel(both, FLOATS, section="cube").parse()
    with pytest.raises(KernelError, match="its own view"):
        to_source(later, SNAPSHOT)
    monkeypatch.setenv("PTO_LANGUAGE", "snapshot")
    with pytest.raises(KernelError, match="its own view"):
        kernel(both, FLOATS, section="cube").parse()
    second_view = "pl.load(zn, pl.make_tensor(x, [64, 64]), [0, 0], order=[1, 0])"
    assert kernel(first + second_view, FLOATS, section="cube").parse()
