"""Small kernels for the simulator, written as the few lines that matter."""

import textwrap

import torch

from pto_inductor.ir.types import DType
from pto_inductor.language import load_module
from pto_inductor.targets.settings import Settings

HEADER = """\
import pypto_pro.language as pl

Space, Pipe, Mode = pl.MemorySpace, pl.PipeType, pl.CrossCoreSyncMode
"""
DTYPES = {getattr(torch, dtype.label): dtype for dtype in DType if hasattr(torch, dtype.label)}


def tile(shape, dtype="FP32", space="Vec", *, at=None, mutex=True, **fields):
    """A tile to declare. It gets its own bytes and mutex, unless `at` and `mutex` say otherwise."""
    return list(shape), dtype, space, at, mutex, fields


def _declarations(tiles):
    ends = {}
    for number, (name, (shape, dtype, space, at, mutex, fields)) in enumerate(tiles.items()):
        address = ends.get(space, 0) if at is None else at
        ends[space] = max(
            ends.get(space, 0), address + -(-shape[0] * shape[1] * DType[dtype].bits // 4096) * 512
        )
        extras = "".join(f", {key}={value}" for key, value in fields.items())
        kind = f"pl.TileType(shape={shape}, dtype=pl.DT_{dtype}, target_memory=Space.{space}{extras})"
        ids = "depth=1" if mutex is False else f"mutex_ids=[{number if mutex is True else mutex}]"
        yield f"{name}_group = pl.make_tile_group(type={kind}, addrs={address}, {ids})"
        yield f"{name} = {name}_group.current()"


def _annotation(value):
    if torch.is_tensor(value):
        return f"pl.Tensor[{list(value.shape)}, pl.DT_{DTYPES[value.dtype].name}]"
    return "pl.DT_FP32" if isinstance(value, float) else "pl.DT_INT64"


def build(args, tiles=None, *, cube="", vector="", types=None, **settings):
    params = ", ".join(
        f"{name}: {(types or {}).get(name) or _annotation(value)}" for name, value in args.items()
    )
    lines = list(_declarations(tiles or {}))
    for side, body in (("cube", cube), ("vector", vector)):
        if body:
            lines += [
                f"with pl.section_{side}():",
                textwrap.indent(textwrap.dedent(body).strip("\n"), "    "),
            ]
    source = f"{HEADER}\n\n@pl.jit()\ndef kernel({params}):\n{textwrap.indent(chr(10).join(lines), '    ')}\n"
    return load_module(source, Settings("sim", **settings)).kernel


def run(args, tiles=None, *, blocks=1, **options):
    """Launches the kernel, and returns the argument `out`."""
    build(args, tiles, **options)[None, blocks](*args.values())
    return args.get("out")


def apply(body, result, tiles=None, **inputs):
    """Loads each input into a UB tile of its name, and `result` into `z`. Runs `body`, and returns `z`."""
    everything = {**inputs, "z": result}
    declared = {name: tile(value.shape, DTYPES[value.dtype].name) for name, value in everything.items()}
    loads = [f"pl.load({name}, {name}_gm, [0, 0])" for name in everything]
    lines = "\n".join([*loads, textwrap.dedent(body).strip("\n"), "pl.store(z_gm, z, [0, 0])"])
    args = {f"{name}_gm": value.clone() for name, value in everything.items()}
    run(args, declared | (tiles or {}), vector=lines)
    return args["z_gm"]


def cube_tiles(m, k, n, dtype="FP16", acc="FP32", **fields):
    return {
        "a1": tile((m, k), dtype, "Mat"),
        "b1": tile((k, n), dtype, "Mat"),
        "left": tile((m, k), dtype, "Left", **fields),
        "right": tile((k, n), dtype, "Right", **fields),
        "acc": tile((m, n), acc, "Acc", **fields),
    }


OPERANDS = """
pl.load(a1, a, [0, 0])
pl.load(b1, b, [0, 0])
pl.move(left, a1)
pl.move(right, b1)
"""
PRODUCT = OPERANDS + "pl.matmul(acc, left, right)\n"


def whole(*shape, dtype=torch.float16):
    """Small whole numbers, whose products and sums are exact in any order."""
    return torch.randint(-4, 5, shape).to(dtype)


def same(actual, expected):
    torch.testing.assert_close(actual, expected.to(actual.dtype), rtol=0, atol=0, equal_nan=True)
