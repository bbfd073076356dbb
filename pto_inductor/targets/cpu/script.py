"""Runs a script with no Python between its steps. See runtime/script.cpp."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch

from pto_inductor.targets.cpu import toolchain
from pto_inductor.targets.cpu.launch import threads
from pto_inductor.targets.script import Script, Step

INTEGER_OPS = (  # `Op` in runtime/script.cpp
    *("const", "index", "load", "cast", "where", "neg", "abs", "not", "add", "sub", "mul", "div"),
    *("maximum", "minimum", "and", "or", "xor", "shift_left", "shift_right"),
    *("lt", "le", "gt", "ge", "eq", "ne"),
)


class Instruction(NamedTuple):
    op: str
    dtype: torch.dtype
    args: Sequence[int]  # earlier instructions; the number of a `const`; the region of a `load`


def arithmetic_request(formula: Sequence[Instruction], offsets: Sequence[Sequence[int]]) -> bytes:
    """The last instruction gives an element. `offsets` has, for each element, its byte in each region."""
    words = [len(formula), len(offsets)]
    for op, dtype, args in formula:
        bits = 1 if dtype == torch.bool else 8 * dtype.itemsize
        words += (INTEGER_OPS.index(op), bits, dtype.is_signed, *(*args, 0, 0, 0)[:3])
    words += (offset for element in offsets for offset in element)
    return struct.pack(f"={len(words)}q", *words)


def compile_script(steps: Sequence[Step], slots: int) -> Script:
    script, count = b"".join(map(_packed, steps)), len(steps)
    prototype = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_int64, ctypes.c_char_p)
    run = prototype(("pto_run_script", toolchain.find().runtime()))
    pack, address = struct.Struct(f"=q{slots}Q").pack, torch.Tensor.data_ptr
    return lambda tensors: run(script, count, pack(threads(), *map(address, tensors)))


def _packed(step: Step) -> bytes:
    words = [step.kind, len(step.regions), len(step.request), step.width, step.limit, step.beside]
    words += (word for region in step.regions for word in region)
    return struct.pack(f"={len(words)}q", *words) + step.request
