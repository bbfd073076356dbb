"""A kernel whose vector cores widen and scale its weights, tile by tile, on their way to L1."""

import torch

from pto_inductor.targets.cpu.program import translate
from tests.targets.cpu.programs import BF16, F16, F32
from tests.targets.cpu.support import Both, indented, tensor, tile

I8, U8 = torch.int8, torch.uint8
HALF, DEPTH = 16, 256  # of a vector core's tile

_SCALED = "vf.mul(vf.astype(vf.astype(codes, m, dtype=pl.DT_FP16), m, dtype=pl.DT_FP32), scale, m)"
# The types of the codes and of the weights, how many weights a code holds, and what stores them at `to`.
STEPS = {
    "int8 to fp32": (I8, F32, 1, [f"vf.store_align(w + to, {_SCALED}, m)"]),
    "int8 to bf16": (
        I8,
        BF16,
        1,
        [
            f"narrow = vf.astype({_SCALED}, m, dtype=pl.DT_BF16)",
            "even, odd = vf.de_interleave(narrow, narrow)",
            "vf.store_align(w + to, even, vf.update_mask(count, dtype=pl.DT_BF16))",
        ],
    ),
    "nibbles to bf16": (
        U8,
        BF16,
        2,
        [
            "both = vf.bit_cast(vf.astype(codes, m, dtype=pl.DT_UINT32), dtype=pl.DT_INT32)",
            "every = vf.create_mask(pattern=pl.MaskPattern.ALL, dtype=pl.DT_FP32)",
            "high = vf.mul(vf.astype(vf.shift_right(both, 4, m), m, dtype=pl.DT_FP32), scale, m)",
            "low = vf.mul(vf.astype(both, m, dtype=pl.DT_FP32), scale, m)",
            "even = vf.astype(low, every, dtype=pl.DT_BF16)",
            "odd = vf.astype(high, every, dtype=pl.DT_BF16, layout=pl.CastLayout.ONE)",
            "halves = vf.create_mask(pattern=pl.MaskPattern.ALL, dtype=pl.DT_FP16)",
            "odd_bits = vf.bit_cast(odd, dtype=pl.DT_UINT16)",
            "woven = vf.or_(vf.bit_cast(even, dtype=pl.DT_UINT16), odd_bits, halves)",
            "vf.store_align(w + to, vf.bit_cast(woven, dtype=pl.DT_BF16), halves)",
        ],
    ),
    "interleaved fp32": (
        I8,
        F32,
        2,
        [
            f"whole = {_SCALED}",
            "every = vf.create_mask(pattern=pl.MaskPattern.ALL, dtype=pl.DT_FP32)",
            "lower, upper = vf.interleave(whole, vf.abs(whole, m))",
            "vf.store_align(w + to, lower, every)",
            "vf.store_align(w + (to + 64), upper, every)",
        ],
    ),
    "int4 to fp16": (
        U8,
        F16,
        2,
        [
            "halves = vf.update_mask(2 * count, dtype=pl.DT_FP16)",
            "pairs = vf.astype(vf.bit_cast(codes, dtype=pl.DT_INT4), m, dtype=pl.DT_FP16)",
            "vf.store_align(w + to, vf.adds(pairs, 1.0, halves), halves)",
        ],
    ),
}

_NIBBLES = [
    "both = vf.bit_cast(vf.astype(codes, m, dtype=pl.DT_UINT32), dtype=pl.DT_INT32)",
    "low = vf.astype(vf.and_(both, vf.full(15, m, dtype=pl.DT_INT32), m), m, dtype=pl.DT_FP32)",
    "high = vf.astype(vf.shift_right(both, 4, m), m, dtype=pl.DT_FP32)",
    "first = vf.mul(vf.adds(low, -8.0, m), scale, m)",
    "second = vf.mul(vf.adds(high, -8.0, m), scale, m)",
]
# The same, for weights that are `(code + shift) * scale` in plain loops, as generated kernels have them.
AFFINE_STEPS = {
    "bytes with a zero point": (
        I8,
        F16,
        1,
        [
            "whole = vf.astype(vf.astype(codes, m, dtype=pl.DT_INT32), m, dtype=pl.DT_FP32)",
            "narrow = vf.astype(vf.mul(vf.sub(whole, scale, m), scale, m), m, dtype=pl.DT_FP16)",
            "even, odd = vf.de_interleave(narrow, narrow)",
            "vf.store_align(w + (TO), even, vf.update_mask(64, dtype=pl.DT_FP16))",
        ],
    ),
    "nibbles, the low one first": (
        U8,
        BF16,
        2,
        [
            *_NIBBLES,
            "even = vf.bit_cast(vf.astype(first, m, dtype=pl.DT_BF16), dtype=pl.DT_UINT16)",
            "odd = vf.astype(second, m, dtype=pl.DT_BF16, layout=pl.CastLayout.ONE)",
            "halves = vf.create_mask(pattern=pl.MaskPattern.ALL, dtype=pl.DT_FP16)",
            "woven = vf.or_(even, vf.bit_cast(odd, dtype=pl.DT_UINT16), halves)",
            "vf.store_align(w + (TO), vf.bit_cast(woven, dtype=pl.DT_BF16), halves)",
        ],
    ),
    "nibbles, the high one first": (
        U8,
        F32,
        2,
        [
            *_NIBBLES,
            "lower, upper = vf.interleave(second, first)",
            "vf.store_align(w + (TO), lower, m)",
            "vf.store_align(w + (TO + 64), upper, m)",
        ],
    ),
}


def _affine_function(per_code, steps):
    to = f"line * {DEPTH} + chunk * {64 * per_code}"
    return f"""
    @pl.vector_function
    def widen(w, q, scales, depth: pl.DT_INT64, shift: pl.DT_INT64, backwards: pl.DT_INT64):
        m = vf.create_mask(pattern=pl.MaskPattern.ALL, dtype=pl.DT_FP32)
        for line in pl.range(0, {HALF}):
            for chunk in pl.range(0, (depth // {per_code} + 63) // 64):
                scale = vf.load_align(scales, (line + chunk) % {HALF}, dist=pl.LoadDist.BRC_B32)
                codes = vf.load_align(q, line * {DEPTH // per_code} + chunk * 64, dist=pl.LoadDist.UNPK4)
                {indented(steps, 4).replace("TO", to)}
"""


def _any_function(per_code, steps):
    width = DEPTH // per_code
    return f"""
    @pl.vector_function
    def widen(w, q, scales, depth: pl.DT_INT64, shift: pl.DT_INT64, backwards: pl.DT_INT64):
        for turn in pl.range(0, {HALF}):
            line = turn + backwards * ({HALF - 1} - 2 * turn)
            scale = vf.load_align(scales, line, dist=pl.LoadDist.BRC_B32)
            for chunk in pl.range(0, (depth // {per_code} + 63) // 64):
                count = pl.min(64, depth // {per_code} - chunk * 64)
                m = vf.update_mask(count, dtype=pl.DT_FP32)
                at = line * {width} + chunk * 64 + shift * (1 - pl.min(line, 1))
                codes = vf.load_align(q, at, dist=pl.LoadDist.UNPK4)
                to = line * {DEPTH} + chunk * {64 * per_code}
                {indented(steps, 4)}
"""


def source(name):
    """`shift` moves what is read, `backwards` reverses the rows, and `peek` stores a step's weights."""
    code, wide, per_code, steps = (STEPS | AFFINE_STEPS)[name]
    width = DEPTH // per_code
    return f"""{(_any_function if name in STEPS else _affine_function)(per_code, steps)}
    @pl.jit()
    def kernel(
        x: {tensor(wide)}, q: {tensor(code)}, s: {tensor(F32)}, out: {tensor(F32)}, seen: {tensor(wide)},
        shift: pl.DT_INT64, backwards: pl.DT_INT64, peek: pl.DT_INT64, used: pl.DT_INT64,
    ):
        column = pl.get_block_idx() // pl.get_subblock_num() * {2 * HALF}
        weights = {tile(DEPTH, 2 * HALF, wide, 0, "Mat", "layout=pl.ZN")}
        with pl.section_vector():
            codes = {tile(HALF, width, code, 0)}
            scales = {tile(1, HALF, F32, 0x2000)}
            plain = {tile(HALF, DEPTH, wide, 0x4000)}
            staged = {tile(HALF, DEPTH, wide, 0x8000, more="layout=pl.NZ")}
            first = pl.get_subblock_idx() * {HALF}
            pl.expands(plain, 2.0)
            for k in pl.range(0, x.shape[1], {DEPTH}):
                depth = pl.min({DEPTH}, x.shape[1] - k)
                pl.set_validshape(codes, [{HALF}, depth // {per_code}])
                pl.load(codes, q, [column + first, k // {per_code}])
                pl.load(scales, s, [k // {DEPTH}, column + first])
                if k > 0:
                    pl.system.wait_cross_core(pipe=pl.PipeType.MTE3, event_id=1)
                widen(plain, codes, scales, depth, shift, backwards)
                pl.move(staged, plain)
                pl.insert(weights, staged, [first, 0])
                pl.system.set_cross_core(pipe=pl.PipeType.MTE3, event_id=0)
                if k == peek:
                    pl.store(seen, plain, [column + first, 0])
        with pl.section_cube():
            mat = {tile(32, DEPTH, wide, 0x10000, "Mat")}
            left = {tile(32, 128, wide, 0, "Left", "compact=1")}
            right = {tile(128, 2 * HALF, wide, 0, "Right", "compact=1")}
            acc = {tile(32, 2 * HALF, F32, 0, "Acc", "compact=1")}
            pl.set_validshape(acc, [x.shape[0], {2 * HALF}])
            for k in pl.range(0, x.shape[1], {DEPTH}):
                depth = pl.min({DEPTH}, x.shape[1] - k)
                pl.set_validshape(mat, [x.shape[0], depth])
                pl.load(mat, x, [0, k])
                pl.system.wait_cross_core(pipe=pl.PipeType.MTE1, event_id=0)
                for at in pl.range(0, pl.min(depth, pl.max(used, k) - k), 128):
                    pl.set_validshape(left, [x.shape[0], pl.min(128, depth - at)])
                    pl.set_validshape(right, [pl.min(128, depth - at), {2 * HALF}])
                    pl.move(left, mat, [0, at]); pl.move(right, weights, [at, 0])
                    if k + at == 0:
                        pl.matmul(acc, left, right)
                    else:
                        pl.matmul_acc(acc, acc, left, right)
                if k + {DEPTH} < x.shape[1]:
                    pl.system.set_cross_core(pipe=pl.PipeType.MTE1, event_id=1)
            pl.store(out, acc, [0, column])
    """


def arguments(name, rows=1, depth=3 * DEPTH, shift=0, backwards=0, peek=-1, used=2**20):
    """Every sum is exact. The scales are no powers of two, so that bf16 rounds."""
    code, wide, per_code, _ = (STEPS | AFFINE_STEPS)[name]
    x, q = torch.randint(-2, 3, (rows, depth)).to(wide), torch.randint(256, (160, depth // per_code)).to(code)
    scales = torch.randint(1, 8, (-(-depth // DEPTH), 160)).float()
    return (
        x,
        q,
        scales,
        torch.zeros(rows, 160),
        torch.zeros(160, DEPTH, dtype=wide),
        shift,
        backwards,
        peek,
        used,
    )


def check(name):
    both = Both(source(name))
    for changes in (
        {},
        {"rows": 3},
        {"rows": 20},
        {"depth": 2 * DEPTH + 128, "peek": 2 * DEPTH},  # the last tile keeps a part of the one before
        {"depth": DEPTH + 40, "peek": DEPTH},
        {"depth": 128, "peek": 0},
        {"depth": DEPTH + 128, "shift": 64, "peek": DEPTH},  # it reads codes that the load before left
        {"shift": 32},
        {"backwards": 1},
        {"depth": 12 * DEPTH + 128, "used": DEPTH + 128, "peek": 12 * DEPTH},  # most tiles are never used
    ):
        both.agree(*arguments(name, **changes), blocks=5)


def check_affine(name):
    """No weight is rounded here, so the sums are exact in any form."""
    both = Both(source(name))
    assert "dot_codes" in translate(both.cpu.parse()).source
    for changes in ({}, {"rows": 3}, {"depth": DEPTH + 128}, {"depth": 128}, {"used": DEPTH + 64}):
        both.agree(*arguments(name, **changes), blocks=5)
    x, *others = arguments(name)
    x[0, 5] = torch.inf  # NaN for a weight of 0, and otherwise infinite
    both.agree(x, *others, blocks=5)
