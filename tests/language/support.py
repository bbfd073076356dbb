"""Builds small kernels from text, so that a test can show just the lines that matter."""

import textwrap

import torch

from pto_inductor.language import load_module
from pto_inductor.targets.settings import Settings

HEADER = """\
from dataclasses import dataclass

import pypto_pro.language as pl
from pypto_pro.language import Vf as vf
from pypto_pro.runtime.tilingkey import TilingKeyField

Space = pl.MemorySpace


def kind(rows=8, columns=64, dtype=pl.DT_FP32, space=Space.Vec):
    return pl.TileType(shape=[rows, columns], dtype=dtype, target_memory=space)

"""
INTEGERS = "out: pl.Tensor[[pl.DYNAMIC], pl.DT_INT64], n: pl.DT_INT64"
FLOATS = "x: pl.Tensor[[64, 64], pl.DT_FP32], n: pl.DT_INT64"


def module(source, target="sim"):
    return load_module(HEADER + textwrap.dedent(source), Settings(target))


def kernel_source(body, params=INTEGERS, before="", section="vector", options=""):
    body = textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")
    if section:
        body = f"with pl.section_{section}():\n{body}"
        body = textwrap.indent(body, "    ")
    return f"{textwrap.dedent(before)}\n\n@pl.jit({options})\ndef kernel({params}):\n{body}\n"


def kernel(body, *args, target="sim", **kwargs):
    return module(kernel_source(body, *args, **kwargs), target).kernel


def integers(kernel, n=0, size=8):
    """What a kernel with the parameters `INTEGERS` leaves in `out`, which starts as -1s."""
    out = torch.full((size,), -1)
    kernel[None, 1](out, n)
    return out.tolist()
