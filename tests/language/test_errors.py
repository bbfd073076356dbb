"""Each wrong kernel is refused with its own line, the rule that it breaks, and no frames of ours."""

import traceback
import warnings

import pytest
import torch

import pto_inductor.language as pl
from pto_inductor import KernelError
from pto_inductor.errors import KernelWarning, LimitError
from tests.language.support import FLOATS, kernel, module

HELPERS = """
import torch
weights = torch.ones(3)

def again(n):
    return again(n)

def plain(n):
    return n + missing

@pl.vector_function
def calls_plain(t):
    plain(1)

@pl.vector_function
def returns(t):
    return 1

@pl.vector_function
def unassigned(t):
    vf.load_align(t, 0)

@pl.vector_function
def tile_op(t):
    pl.exp(t, t)

@pl.vector_function
def long_loop(t):
    for i in pl.range(70000):
        pass
"""
TILE = "t = pl.make_tile(kind(), addr=0)\n"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("pl.tanh(t, t)", "has no `tanh`"),
        ("pl.exp(t, t, fast=True)", "unexpected keyword argument `fast`"),
        ("pl.matmul(t, t, t, bias_tile=t)", "does not take `bias_tile` as a keyword"),
        ("pl.add(t, t)", "missing a required argument: 'rhs'"),
        ("pl.exp(t, x)", "must be a tile, not a tensor"),
        ("pl.cast(t, t, mode=1)", "pl.RoundMode.CAST_RINT"),
        ("pl.load(t, x, [0, 0], order=[n, 0])", "must be known at compile time"),
        ("pl.load(t, x, [n / 2, 0])", "must be an integer"),
        ("y = pl.exp(t, t)", "gives no value"),
        ("y = t + 1", "only in a vector function"),
        ("r = vf.full(0.0)", "only be used in a vector function"),
        ("y = n ** 2", "only on compile-time constants"),
        ("y = 0 < n < 2", "cannot be chained"),
        ("y = n // 0", "division by zero"),
        ("y = x[0]", "rank 2 has 1 indices"),
        ("y = x[0:2, 0:2]", "a tensor cannot be sliced"),
        ("y = (t, 1)[n]", "items of one type"),
        ("y = nowhere", "`nowhere` is not defined"),
        ("n == 1", "has no effect"),
        ("pl.load(t, weights, [0])", "make it a parameter"),
        ("assert n", "pl.pto_assert"),
        ("print(n)", "pl.printf"),
        ("open('file', 'w')", "cannot call `open`"),
        ("for i in range(n): pass", "use pl.range"),
        ("for i in pl.range(4, 0, -1): pass", "counter rises"),
        ("if pl.constexpr(n > 0): pass", "known at compile time"),
        ("with pl.section_cube(): pass", "would never run"),
        ("return n", "returns nothing"),
        ("pl.make_tuple(a=1).a = 2", "immutable"),
        ("pl.struct('S', a=1).b = 2", "no attribute `b`"),
        ("pl.struct_array(3, 'S', a=1)[3].a = 2", "outside a struct array of 3"),
        ("pl.make_tile(kind(), addr=n)", "known at compile time"),
        ("pl.TileType(shape=[n, 8], dtype=pl.DT_FP32)", "set_validshape"),
        ("pl.TileType(shape=[8], dtype=pl.DT_FP32)", "must be 2D"),
        ("pl.make_tile_group(type=kind(), addrs=0, mutex_ids=[40])", "from 0 to 31"),
        ("pl.make_tile_group(type=kind(), addrs=0)", "needs `depth`"),
        ("pl.make_tile_group(type=kind(), addrs=[0], mutex_ids=[0, 1])", "has 2 tiles"),
        ("pl.exp(pl.make_tile_group(type=kind(), addrs=0, depth=2), t)", r"\.next\(\)"),
        ("plain(n=1)", "positional arguments only"),
        ("plain()", "takes 1 argument"),
    ],
)
def test_a_wrong_line(body, message):
    with pytest.raises(KernelError, match=message) as caught:
        kernel(TILE + body, FLOATS, before=HELPERS)(torch.zeros(64, 64), 0)
    assert caught.value.span.text == body


@pytest.mark.parametrize(
    ("body", "message", "line"),
    [
        ("again(n)", "calls itself", "return again(n)"),
        ("calls_plain(t)", "cannot call `plain`", "plain(1)"),
        ("returns(t)", "cannot return", "def returns(t):"),
        ("unassigned(t)", "must be assigned", "vf.load_align(t, 0)"),
        ("tile_op(t)", "cannot be used in a vector function", "pl.exp(t, t)"),
        ("long_loop(t)", "16 bits", "for i in pl.range(70000):"),
        ("if n:\n    t = 1\ny = t", "a scalar|1 in one case and a tile", "y = t"),
        ("for i in pl.range(n):\n    pass\ny = i", "loop that has ended", "y = i"),
        ("while n:\n    k = 1\n    if n > 1: break\n    k = 2\ny = k", "where the loop was left", "y = k"),
    ],
)
def test_a_wrong_kernel(body, message, line):
    with pytest.raises(KernelError, match=message) as caught:
        kernel(TILE + body, FLOATS, before=HELPERS).parse()
    assert caught.value.span.text == line


def test_an_error_in_a_helper_names_its_caller_and_has_one_frame_of_ours():
    with pytest.raises(KernelError) as caught:
        kernel("y = plain(n)", FLOATS, before=HELPERS)[None, 1](torch.zeros(64, 64), 0)
    text = "".join(traceback.format_exception(caught.value))
    assert "return n + missing" in text
    assert "called from" in text and "y = plain(n)" in text
    assert len(traceback.extract_tb(caught.value.__traceback__)) == 2


def test_a_name_of_the_other_side_is_refused():
    body = "with pl.section_cube():\n    k = n + 1\nwith pl.section_vector():\n    out[0] = k"
    with pytest.raises(KernelError, match="other side"):
        kernel(body, section=None).parse()
    with pytest.raises(KernelError, match="only one assigns it"):
        kernel("with pl.section_vector():\n    k = n + 1\nout[0] = k", section=None).parse()


def test_an_alias_for_a_tensor_type_is_refused_as_the_vendor_does():
    with pytest.raises(KernelError, match="another name for the type of `x`"):
        kernel("pass", "x: Row", before="Row = pl.Tensor[[4], pl.DT_FP32]").parse()


FIRST_IF = "if n == 0:\n    k = n + 1\n    out[0] = k\n"


@pytest.mark.parametrize(
    "body",
    [
        FIRST_IF + "elif n == 1:\n    k = n + 2\n    out[1] = k\nelif n == 2:\n    k = n + 3\n    out[1] = k",
        FIRST_IF + "j = n\nif n == 1:\n    k = n + 2\n    j = k\nout[1] = j",
        FIRST_IF + "for i in pl.range(n):\n    k = i + 2\n    out[1] = k",
    ],
)
def test_a_name_that_the_vendor_would_use_outside_its_branch(body):
    with pytest.warns(KernelWarning, match="declares `k` inside this branch"):
        kernel(body).parse()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        kernel(f"k = n\n{body}").parse()


def test_an_op_outside_a_kernel():
    with pytest.raises(KernelError, match="only be used inside a kernel"):
        pl.add(1, 2, 3)


def doubling_helpers(levels):
    calls = (f"def f{k}(n):\n    return f{k - 1}(n) + f{k - 1}(n)\n" for k in range(1, levels))
    return "def f0(n):\n    return n + 1\n" + "".join(calls)


@pytest.mark.parametrize(
    ("before", "body", "message"),
    [
        ("", "y = " + " + ".join(["n"] * 150), "nested more than 100"),
        ("", "".join(f"{' ' * k}if n:\n" for k in range(70)) + " " * 70 + "pass", "nested more than 64"),
        ("", "y = 9 ** 9 ** 9", "bits"),
        ("", "y = [0] * 10**10", "items"),
        ("", "y = sum(range(10**12))", "items"),
        ("", "y = pl.struct_array(10**9, 'S', a=0)", "at most"),
        ("", "y = pl.make_tile_group(type=kind(), addrs=0, depth=10**9)", "at most"),
        ("", "pass\n" * 20_001, "lines"),
        ("#" * 2_000_001, "pass", "characters"),
    ],
    ids=lambda text: text[:20],
)
def test_a_limit(before, body, message):
    with pytest.raises(LimitError, match=message):
        kernel(body, before=before).parse()


def test_inlining_that_doubles_at_every_level_is_cut_short(monkeypatch):
    monkeypatch.setattr("pto_inductor.language.builder.MAX_STEPS", 20_000)
    with pytest.raises(LimitError, match="inlined"):
        kernel("out[0] = f39(n)", before=doubling_helpers(40)).parse()


def test_source_that_is_not_python():
    with pytest.raises(KernelError, match="not Python"):
        module("def broken(:")
