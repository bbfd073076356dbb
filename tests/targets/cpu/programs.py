"""Kernels that each exercise a family of ops, with the checks that every instruction set must pass."""

import torch

from tests.targets.cpu.support import NAMES, Both, awkward, indented, load, tensor, tile
from tests.templates import running, samples

F32, F16, BF16, I32 = torch.float32, torch.float16, torch.bfloat16, torch.int32
TOLERANCE = {F32: 6e-6, F16: 2e-3, BF16: 8e-3}

_ANY_TILE = [
    *(f"pl.{name}(c, a, b)" for name in ("add", "sub", "mul", "maximum", "minimum")),
    "pl.neg(c, a); pl.mul(c, c, 3); pl.add(c, c, b)",
    "pl.expands(c, 7)",
    *(f"pl.{name}(m, a, b); pl.select(c, m, a, b, t)" for name in ("lt", "ge", "ne")),
    "pl.maximum(row, a, t, dim=1); pl.expand_sub(c, b, row, dim=1)",
]
_NOT_BF16 = [
    "pl.div(c, a, b)",
    "pl.abs(c, a)",
    "pl.relu(c, a)",
    "pl.gt(m, a, 1); pl.select(c, m, b, 5, t)",
    "pl.minimum(column, a, t, dim=0); pl.expand_mul(c, b, column, dim=0)",
    "pl.abs(c, a); pl.minimum(c, c, 9); pl.sum(column, c, t, dim=0); pl.expand_max(c, b, column, dim=0)",
]
_FLOAT = [f"pl.{name}(c, a)" for name in ("exp", "log", "sqrt", "rsqrt", "recip")]
TILE_OPS = {
    F32: [*_ANY_TILE, *_NOT_BF16, *_FLOAT],
    F16: [*_ANY_TILE, *_NOT_BF16, *_FLOAT],
    BF16: _ANY_TILE,
    I32: [
        *_ANY_TILE,
        *_NOT_BF16,
        *(f"pl.{name}(c, a, b)" for name in ("and_", "shl", "shr")),
        "pl.fill_index(row, rows); pl.expand_sub(c, a, row, dim=1)",
    ],
}


def check_tile_ops(dtype):
    cases = TILE_OPS[dtype]
    both = Both(f"""
    @pl.jit()
    def kernel(
        x: {tensor(dtype)}, y: {tensor(dtype)}, out: {tensor(dtype, 3)}, rows: pl.DT_INT64, n: pl.DT_INT64
    ):
        with pl.section_vector():
            {indented([f"{name} = {tile(16, 64, dtype, 4096 * i)}" for i, name in enumerate("abct")], 3)}
            m = {tile(16, 64, torch.uint8, 0x4000)}
            row = {tile(1, 64, dtype, 0x5000)}
            column = {tile(16, 1, dtype, 0x6000, more="layout=pl.DN")}
            {indented([f"pl.set_validshape({name}, [rows, n])" for name in "abcm"], 3)}
            pl.set_validshape(row, [1, n])
            pl.load(a, x, [0, 0])
            pl.load(b, y, [0, 0])
            {indented([f"{case}; pl.store(out, c, [{i}, 0, 0])" for i, case in enumerate(cases)], 3)}
    """)
    for rows, columns in ((16, 64), (1, 1), (7, 37)):
        x, y = awkward((2, 16, 64), dtype)
        out = torch.full((len(cases), 16, 64), 9, dtype=dtype)
        both.agree(x, y, out, rows, columns, labels=cases, rtol=TOLERANCE.get(dtype, 0), atol=1e-37)


MODES = ("RINT", "ROUND", "FLOOR", "CEIL", "TRUNC")


def _edges(dtype):
    """Ties, limits and subnormal numbers of every narrower type, then random bits."""
    bits = torch.randint(0, 256, (1024 * dtype.itemsize,), dtype=torch.uint8).view(dtype)
    if dtype.is_floating_point:
        edges = [
            0,
            0.5,
            1.5,
            2.5,
            127.5,
            255.5,
            2049,
            2051,
            257,
            259,
            32767.5,
            65504,
            65519,
            65520,
            2**31,
            2**32 + 512,
        ]
        edges += [2**-24, 2**-25, 3 * 2**-25, 1e-10, 3.39e38, 3.4e38, torch.inf, torch.nan]
        values = torch.cat([torch.tensor(edges), 100 * torch.randn(200)])
    else:
        values = torch.tensor([0, 1, 127, 128, 255, 256, 32768, 2**24 + 1, 2**24 + 3, 2**31 - 1])
    bits[: 2 * len(values)] = torch.cat([values, -values]).to(dtype)
    return bits.view(1, -1)


def check_casts(source, target):
    """Tile casts, which mostly saturate, and from FP32 also `vf.astype`, which does not."""
    cases = [f"pl.cast(b, a, mode=pl.RoundMode.CAST_{mode})" for mode in MODES]
    functions = []
    if source is F32:
        narrow = ", dist=pl.StoreDist.PACK" if target.itemsize == 2 else ""
        cases += [f"convert_{mode}(a, b)" for mode in MODES]
        functions = [
            f"""@pl.vector_function
    def convert_{mode}(a, b):
        mask = vf.create_mask(pattern=pl.MaskPattern.ALL, dtype=pl.DT_FP32)
        for i in pl.range(0, 16):
            x = vf.load_align(a, i * 64)
            y = vf.astype(x, mask, dtype={NAMES[target]}, round_mode=pl.VFRoundMode.CAST_{mode})
            vf.store_align(b + i * 64, vf.bit_cast(y, dtype=pl.DT_UINT32), mask{narrow})"""
            for mode in MODES
        ]
    both = Both(f"""
    {indented(functions, 1)}

    @pl.jit()
    def kernel(x: {tensor(source)}, out: {tensor(target)}):
        with pl.section_vector():
            a = {tile(1, 1024, source, 0)}
            b = {tile(1, 1024, target, 4096)}
            pl.load(a, x, [0, 0])
            {indented([f"{case}; pl.store(out, b, [{i}, 0])" for i, case in enumerate(cases)], 3)}
    """)
    both.agree(_edges(source), torch.zeros(len(cases), 1024, dtype=target), labels=cases)


_ANY_REGISTER = [
    *(f"r = vf.{name}(a, b, m)" for name in ("add", "sub", "mul", "div", "max", "min")),
    *(f"r = vf.{name}(a, 2, m)" for name in ("adds", "muls", "maxs", "mins")),
    *(f"r = vf.{name}(a, m)" for name in ("abs", "neg", "relu")),
    "r = vf.move(b); r = vf.max(a, b, m, mode=pl.MergeMode.MERGING)",
    "r = vf.select(a, b, vf.lt(a, b, m))",
    "r = vf.select(a, b, vf.or_(vf.not_(vf.ge(a, 1, m), m), vf.eq(a, b, every), every))",
    "r = vf.add(a, b, vf.gt(a, b, m))",
    "r = vf.full(n, m, dtype=T)",
    "r = vf.full(a, m, pos=pl.DuplicatePos.HIGHEST)",
    "r = vf.arange(n, dtype=T)",
    "r = vf.add(a, vf.load_align(y, 3, dist=pl.LoadDist.BRC), m)",
    "r = vf.load_align(y, 0, dist=pl.LoadDist.BLK)",
    "r, other = vf.de_interleave(a, b)",
    "other, r = vf.interleave(a, b)",
    "r = vf.move(b)\n        for i in pl.range(0, 3): r = vf.max(r, vf.load_align(x, i * 32), m)",
]
_FLOAT_REGISTER = [
    *(f"r = vf.{name}(a, m)" for name in ("exp", "ln", "log2", "sqrt")),
    "r = vf.truncate(a, m, round_mode=pl.VFRoundMode.CAST_FLOOR)",
    "r = vf.leaky_relu(a, 0.25, m)",
    "r = vf.abs(b, every); r = vf.mul_add_dst(a, a, m)",
]
_REDUCTIONS = [
    "r = vf.reduce_max(a, m)",
    "r = vf.full(vf.reduce_min(a, m), every)",
    "r = vf.reduce_sum(vf.abs(a, every), m)",
]
REGISTER_OPS = {
    F32: [*_ANY_REGISTER, *_FLOAT_REGISTER, *_REDUCTIONS, "r = vf.exp_sub(a, b, m)"],
    F16: [*_ANY_REGISTER, *_FLOAT_REGISTER],
    I32: [*_ANY_REGISTER, *_REDUCTIONS, "r = vf.shift_right(a, b, m)", "r = vf.xor(a, b, m)"],
}


def check_register_ops(dtype, cases=None):
    """Each result is stored whole, and the last also under the mask."""
    cases, lanes = cases or REGISTER_OPS[dtype], 256 // dtype.itemsize
    stores = [f"{case}\n        vf.store_align(z + {i * lanes}, r, every)" for i, case in enumerate(cases)]
    body = indented([*stores, f"vf.store_align(z + {len(cases) * lanes}, a, m)"], 2).replace("\n", "\n    ")
    both = Both(f"""
    T = {NAMES[dtype]}

    @pl.vector_function
    def compute(x, y, z, n: pl.DT_INT64):
        every = vf.create_mask(pattern=pl.MaskPattern.ALL, dtype=T)
        for turn in pl.range(0, 1):
            m = vf.update_mask(n, dtype=T)
            a = vf.load_align(x, 0)
            b = vf.load_align(y, 0)
            {body}

    @pl.jit()
    def kernel(x: {tensor(dtype)}, y: {tensor(dtype)}, out: {tensor(dtype)}, n: pl.DT_INT64):
        with pl.section_vector():
            a = {tile(2, lanes, dtype, 0)}
            b = {tile(2, lanes, dtype, 512)}
            c = {tile(len(cases) + 1, lanes, dtype, 1024)}
            pl.load(a, x, [0, 0])
            pl.load(b, y, [0, 0])
            pl.load(c, out, [0, 0])
            compute(a, b, c, n)
            pl.store(out, c, [0, 0])
    """)
    for count in (lanes, 0, 3, 17, lanes - 1, 1000, -1):
        x, y = awkward((2, 2, lanes), dtype)
        out = torch.full((len(cases) + 1, lanes), 9, dtype=dtype)
        both.agree(x, y, out, count, labels=[*cases, "store"], rtol=TOLERANCE.get(dtype, 0), atol=1e-37)


def sums_of(dtype):
    return I32 if dtype is torch.int8 else F32


def matmul_source(dtype):
    """`out = a @ b` for any sizes and pitches, with either operand stored transposed."""
    return f"""
    def resize(a, b, c, rows, columns):
        pl.set_validshape(a, [rows, columns])
        pl.set_validshape(b, [rows, columns])
        pl.set_validshape(c, [rows, columns])

    @pl.jit()
    def kernel(
        a_ptr: pl.Ptr[{NAMES[dtype]}], b_ptr: pl.Ptr[{NAMES[dtype]}], out: {tensor(sums_of(dtype))},
        k: pl.DT_INT64, a_pitch: pl.DT_INT64, b_pitch: pl.DT_INT64,
        a_turned: pl.DT_INT64, b_turned: pl.DT_INT64,
    ):
        m, n = out.shape[0], out.shape[1]
        with pl.section_cube():
            a_nz = {tile(128, 64, dtype, 0, "Mat")}
            a_zn = {tile(128, 64, dtype, 0x10000, "Mat", "layout=pl.ZN")}
            b_nz = {tile(64, 192, dtype, 0x20000, "Mat")}
            b_zn = {tile(64, 192, dtype, 0x30000, "Mat", "layout=pl.ZN")}
            left = {tile(128, 64, dtype, 0, "Left", "compact=1")}
            right = {tile(64, 192, dtype, 0, "Right", "compact=1")}
            acc = {tile(128, 192, sums_of(dtype), 0, "Acc", "compact=1")}
            for row in pl.range(pl.get_block_idx() * 128, m, pl.get_block_num() * 128):
                for column in pl.range(0, n, 192):
                    rows, columns = pl.min(128, m - row), pl.min(192, n - column)
                    for start in pl.range(0, k, 64):
                        depth = pl.min(64, k - start)
                        resize(a_nz, a_zn, left, rows, depth)
                        resize(b_nz, b_zn, right, depth, columns)
                        if a_turned:
                            a = pl.make_tensor(a_ptr, [k, m], [a_pitch, 1])
                            pl.load(a_zn, a, [start, row], order=[1, 0])
                            pl.move(left, a_zn)
                        else:
                            pl.load(a_nz, pl.make_tensor(a_ptr, [m, k], [a_pitch, 1]), [row, start])
                            pl.move(left, a_nz)
                        if b_turned:
                            b = pl.make_tensor(b_ptr, [n, k], [b_pitch, 1])
                            pl.load(b_zn, b, [column, start], order=[1, 0])
                            pl.move(right, b_zn)
                        else:
                            pl.load(b_nz, pl.make_tensor(b_ptr, [k, n], [b_pitch, 1]), [start, column])
                            pl.move(right, b_nz)
                        if start == 0:
                            pl.matmul(acc, left, right)
                        else:
                            pl.matmul_acc(acc, acc, left, right)
                    pl.set_validshape(acc, [rows, columns])
                    pl.store(out, acc, [row, column])
    """


def stored_as(matrix, turned, padding):
    """The matrix in rows that are `padding` apart, with nothing after the last."""
    rows = matrix.T if turned else matrix
    pitch = rows.shape[1] + padding
    filler = torch.nan if matrix.is_floating_point() else 99
    memory = torch.full(((len(rows) - 1) * pitch + rows.shape[1],), filler).to(matrix.dtype)
    memory.as_strided(rows.shape, (pitch, 1)).copy_(rows)
    return memory, pitch


def matmul_arguments(m, k, n, dtype, a_turned=0, b_turned=0, padding=0):
    """Small integers, so that the product is exact. Returns the arguments, and the product."""
    low, high = (-128, 128) if dtype is torch.int8 else (-4, 5)
    a, b = torch.randint(low, high, (m, k)).to(dtype), torch.randint(low, high, (k, n)).to(dtype)
    (a_memory, a_pitch), (b_memory, b_pitch) = (
        stored_as(a, a_turned, padding),
        stored_as(b, b_turned, padding),
    )
    out, product = torch.full((m, n), -(2**30), dtype=sums_of(dtype)), a.double() @ b.double()
    return (a_memory, b_memory, out, k, a_pitch, b_pitch, a_turned, b_turned), product.to(out.dtype)


# Around every strip, panel, narrow path and slice of K.
SHAPES = [
    (1, 1, 1),
    (3, 130, 200),
    (200, 130, 4),
    (8, 64, 64),
    (13, 5, 17),
    (64, 300, 48),
    (263, 77, 397),
    (20, 2100, 70),
    (1, 8300, 37),
    (16, 2309, 67),
    (131, 257, 11),
    (17, 1, 2),
]


def check_matmul(kernel, dtype):
    for shape in SHAPES:
        for layout in range(8):
            args, product = matmul_arguments(*shape, dtype, layout & 1, layout >> 1 & 1, 500 * (layout >> 2))
            kernel[None, 3](*args)
            assert torch.equal(args[2], product), (shape, layout)


def check_tails_and_strides():
    check_matmul(load(matmul_source(F16)), F16)
    source = running.source_for(
        samples.masked_attention(70, 90, F32), machine=running.CPU, tile={"m": 128, "n": 64}
    )
    for lengths in ((1, 1), (131, 90)):
        running.check(running.launchers(source)[1], samples.masked_attention(*lengths, F32))


def check_bf16_products():
    check_matmul(load(matmul_source(BF16)), BF16)
    for make in (samples.attention, samples.attention_gradient):
        launch = running.launchers(running.source_for(make(70, 91, BF16), machine=running.CPU))[1]
        for lengths in ((1, 1), (131, 91)):
            running.check(launch, make(*lengths, BF16))
