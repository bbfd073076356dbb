"""Runs one source on `cpu`, never rerouted, and on `sim`, which says what is right."""

import textwrap

import torch

from pto_inductor.ir.types import DType
from pto_inductor.language import load_module
from pto_inductor.targets.settings import Settings

HEADER = """\
import pypto_pro.language as pl
from pypto_pro.language import Vf as vf

Space = pl.MemorySpace

"""
NAMES = {
    torch.float32: "pl.DT_FP32",
    torch.float16: "pl.DT_FP16",
    torch.bfloat16: "pl.DT_BF16",
    torch.int32: "pl.DT_INT32",
    torch.int16: "pl.DT_INT16",
    torch.int8: "pl.DT_INT8",
    torch.uint8: "pl.DT_UINT8",
    torch.int64: "pl.DT_INT64",
    torch.float8_e4m3fn: "pl.DT_FP8E4M3FN",
    torch.float8_e5m2: "pl.DT_FP8E5M2",
    **{dtype: f"pl.{dtype!r}" for dtype in DType},
}


def tensor(dtype, rank=2):
    return f"pl.Tensor[[{', '.join(['pl.DYNAMIC'] * rank)}], {NAMES[dtype]}]"


def tile(rows, columns, dtype, address, space="Vec", more=""):
    type_ = (
        f"pl.TileType(shape=[{rows}, {columns}], dtype={NAMES[dtype]}, target_memory=Space.{space}, {more})"
    )
    return f"pl.make_tile_group(type={type_}, addrs=[{address}], mutex_ids=[0]).current()"


def indented(lines, depth):
    return ("\n" + "    " * depth).join(lines)


def load(source, target="cpu"):
    # The checker is about synchronisation, on which values here do not depend.
    return load_module(HEADER + textwrap.dedent(source), Settings(target, check=False), reroute=False).kernel


class Both:
    def __init__(self, source):
        self.source = source
        self.cpu, self.sim = load(source), load(source, "sim")

    def agree(self, *args, blocks=1, labels=None, rtol=0.0, atol=0.0):
        """Compares every tensor after a launch. `labels` name the slices of the last. Returns cpu's."""
        results = []
        for kernel in (self.cpu, self.sim):
            copies = [arg.clone() if torch.is_tensor(arg) else arg for arg in args]
            kernel[None, blocks](*copies)
            results.append([copy for copy in copies if torch.is_tensor(copy)])
        pairs = list(zip(*results, strict=True))
        named = [("a tensor", *pair) for pair in pairs]
        if labels:
            named[-1:] = zip(labels, *pairs[-1], strict=True)
        for label, actual, expected in named:
            if actual.is_floating_point():  # torch compares no 8-bit floats
                actual, expected = actual.float(), expected.float()
            close = {"rtol": rtol, "atol": atol} if actual.is_floating_point() else {"rtol": 0, "atol": 0}
            torch.testing.assert_close(actual, expected, equal_nan=True, msg=f"{label}: {{}}".format, **close)
        return results[0]


def awkward(shape, dtype):
    """Ordinary numbers, with the values that break arithmetic scattered among them."""
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        values, special = torch.randint(max(limits.min, -40), 40, shape), [0, 1, limits.min, limits.max]
    else:
        values, special = (
            3 * torch.randn(shape),
            [0.0, 0.5, -1.5, 2.5, 200, -200, torch.inf, -torch.inf, torch.nan],
        )
    flat = values.flatten()
    places = torch.randperm(len(flat))[: 2 * len(special)]
    flat[places] = torch.tensor(special * 2, dtype=flat.dtype)
    return values.to(dtype)
