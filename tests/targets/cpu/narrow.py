"""Kernels on 8- and 4-bit types, with the checks that every instruction set must pass."""

import torch

from pto_inductor.ir.ops.elementwise import CASTS
from pto_inductor.ir.ops.vf.lanes import CONVERSIONS, FLOAT8
from pto_inductor.ir.types import DType
from pto_inductor.targets.sim.numerics import decode
from tests.targets.cpu.programs import MODES
from tests.targets.cpu.support import Both, indented, tensor, tile

U8 = torch.uint8
ROW = 2048  # bytes


def _narrow_pairs(table):
    pairs = [(source, target) for source, targets in table.items() for target in targets]
    return [
        pair
        for pair in pairs
        if min(each.bits for each in pair) <= 8 and not {DType.HF8, DType.INT64}.intersection(pair)
    ]


def _codes(dtype):
    """A row of bytes: every code of a narrow type, and for a wide one, the ties and limits of those."""
    row = torch.randint(256, (ROW,), dtype=U8)
    if dtype.bits <= 8:
        row[:256] = torch.arange(256)
    elif dtype.is_float:
        edges = [0, 0.125, 0.25, 0.75, 1.25, 1.875, 2.5, 5, 7, 7.5, 17, 18, 19, 127.5, 255.5, 448, 464, 465]
        edges += [57344, 61440, 2**-10, 3 * 2**-10, 2**-17, 3 * 2**-17, 2**-128, 3 * 2**-128, 3 * 2**125]
        edges += [5 * 2**125, 3 * 2**126, 1e-30, torch.inf, torch.nan]
        values = torch.cat([torch.tensor(edges), torch.randn(150) * 2.0 ** torch.randint(-12, 9, (150,))])
        values = torch.cat([values, -values]).to(getattr(torch, dtype.label)).view(U8)
        row[: len(values)] = values
    else:
        values = torch.randint(-300, 300, (256,)).to(getattr(torch, dtype.label)).view(U8)
        row[: len(values)] = values
    return row


def _same_numbers(both, args, cases):
    """Row `i` of the last tensor holds the results of case `i`: a label and a dtype. NaNs may differ."""
    results = [[each.clone() if torch.is_tensor(each) else each for each in args] for _ in range(2)]
    both.cpu(*results[0]), both.sim(*results[1])
    for (label, dtype), *rows in zip(cases, *(each[1] for each in results), strict=True):
        if dtype.is_float and dtype.bits > 4:
            rows = [torch.from_numpy(decode(row.numpy().view(f"u{dtype.bits // 8}"), dtype)) for row in rows]
        torch.testing.assert_close(*rows, rtol=0, atol=0, equal_nan=True, msg=f"{label}: {{}}".format)


def _registers_kernel(lines, inputs, outputs):
    """A function for each line, since one long function is slow to build."""
    functions = [
        f"""@pl.vector_function
    def convert_{number}(x, z, n: pl.DT_INT64):
        every = vf.create_mask(pattern=pl.MaskPattern.ALL, dtype=pl.DT_UINT8)
        for at in pl.range(0, {ROW}, 256):
            m = vf.update_mask(n, dtype=pl.DT_UINT8)
            {line}"""
        for number, line in enumerate(lines)
    ]
    return Both(f"""
    {indented(functions, 1)}

    @pl.jit()
    def kernel(x: {tensor(U8)}, out: {tensor(U8)}, n: pl.DT_INT64):
        with pl.section_vector():
            a = {tile(inputs, ROW, U8, 0)}
            c = {tile(outputs, ROW, U8, inputs * ROW)}
            pl.load(a, x, [0, 0])
            pl.load(c, out, [0, 0])
            {indented([f"convert_{number}(a, c, n)" for number in range(len(lines))], 3)}
            pl.store(out, c, [0, 0])
    """)


def _stored(value, row, mask, dist="NORM"):
    as_bytes = f"vf.bit_cast({value}, dtype=pl.DT_UINT8)"
    return f"vf.store_align(z + ({row * ROW} + at), {as_bytes}, {mask}, dist=pl.StoreDist.{dist})"


def _astype_options(source, target):
    """Each rounding mode once, while the position and the saturation take turns."""
    rounds = target.bits <= source.bits if target.is_float else source.is_float
    modes = MODES if rounds and target not in FLOAT8 else MODES[:1]
    layouts = ("ZERO", "ONE", "TWO", "THREE")[
        : max(source.bits, target.bits) // min(source.bits, target.bits)
    ]
    saturates = source.bits > target.bits and (source.is_float or not target.is_float)
    for turn in range(max(len(modes), 1 + saturates)):
        options = f"round_mode=pl.VFRoundMode.CAST_{modes[turn % len(modes)]}"
        options += f", layout=pl.CastLayout.{layouts[(turn + 1) % len(layouts)]}"
        yield options + ", saturate=pl.SaturateMode.ON" * (saturates and turn % 2)


def check_register_conversions():
    pairs = list(_narrow_pairs(CONVERSIONS))
    sources, lines, cases = list(dict.fromkeys(source for source, _ in pairs)), [], []
    for source, target in pairs:
        for options in _astype_options(source, target):
            loaded = f"vf.bit_cast(vf.load_align(x, {sources.index(source) * ROW} + at), dtype=pl.{source!r})"
            result = f"vf.astype({loaded}, every, dtype=pl.{target!r}, {options})"
            lines.append(_stored(result, len(cases), "every"))
            cases.append((f"{source.name} to {target.name}, {options}", target))
    both = _registers_kernel(lines, len(sources), len(cases))
    _same_numbers(
        both, (torch.stack(list(map(_codes, sources))), torch.zeros(len(cases), ROW, dtype=U8), 0), cases
    )


def _chain(dist, *names):
    text = f"vf.bit_cast(vf.load_align(x, at, dist=pl.LoadDist.{dist}), dtype=pl.DT_{names[0]})"
    for name in names[1:]:
        text = f"vf.astype({text}, m, dtype=pl.DT_{name})"
    return text


# What is stored, how, and the type of the result.
_CHAINS = [
    (_chain("UNPK4", "INT8", "FP16", "FP32"), "NORM", "FP32"),
    (_chain("UNPK4", "INT8", "INT32", "FP32", "BF16"), "PACK_B32", "BF16"),
    (_chain("UNPK4", "UINT8", "FP16", "BF16"), "PACK_B32", "BF16"),
    (_chain("UNPK4", "FP8E4M3FN", "FP32", "BF16"), "PACK_B32", "BF16"),
    (_chain("UNPK4", "FP8E5M2", "FP32", "FP16"), "PACK_B32", "FP16"),
    (_chain("UNPK4", "FP8E8M0", "BF16", "FP16"), "NORM", "FP16"),
    (_chain("UNPK4", "FP8E5M2", "FP32", "FP8E4M3FN"), "PACK4", "FP8E4M3FN"),
    (_chain("UNPK4", "INT4", "BF16"), "NORM", "BF16"),
    (_chain("UNPK_B8", "INT8", "FP16", "BF16"), "NORM", "BF16"),
    (_chain("UNPK_B8", "UINT8", "FP16", "INT8"), "PACK_B16", "INT8"),
    (f"vf.unpack({_chain('NORM', 'INT8')}, dtype=pl.DT_INT16, part=pl.PackPart.UPPER)", "NORM", "INT16"),
    (f"vf.unpack({_chain('US_B8', 'UINT16')}, dtype=pl.DT_UINT32)", "NORM", "UINT32"),
    (f"vf.pack({_chain('DS_B8', 'UINT16')}, dtype=pl.DT_UINT8, part=pl.PackPart.UPPER)", "NORM", "UINT8"),
]


def check_widening_loads_and_packing_stores():
    lines = [_stored(value, row, "m", dist) for row, (value, dist, _) in enumerate(_CHAINS)]
    both, cases = _registers_kernel(lines, 2, len(lines)), [(each[0], DType[each[2]]) for each in _CHAINS]
    x = torch.stack([(torch.arange(ROW) % 256 + torch.arange(ROW) // 256 * 32) % 256] * 2).to(U8)
    for count in (256, 4, 100):
        _same_numbers(both, (x, torch.full((len(lines), ROW), 9, dtype=U8), count), cases)


def check_tile_conversions():
    pairs = _narrow_pairs(CASTS)
    sources, lines, cases = list(dict.fromkeys(source for source, _ in pairs)), [], []
    for number, (source, target) in enumerate(pairs):
        place = sources.index(source) * ROW
        lines += [f"a{number} = {tile(2, 256, source, place)}", f"pl.set_validshape(a{number}, [2, n])"]
        for mode in MODES if source.is_float and target.is_float and target.bits < source.bits else MODES[:1]:
            name = f"b{len(cases)}"
            lines += [
                f"{name} = {tile(2, 256, target, (len(sources) + len(cases)) * ROW)}",
                f"pl.set_validshape({name}, [2, n])",
                f"pl.cast({name}, a{number}, mode=pl.RoundMode.CAST_{mode})",
            ]
            cases.append((f"{source.name} to {target.name}, {mode}", target))
    both = Both(f"""
    @pl.jit()
    def kernel(x: {tensor(U8)}, out: {tensor(U8)}, n: pl.DT_INT64):
        with pl.section_vector():
            a = {tile(len(sources), ROW, U8, 0)}
            c = {tile(len(cases), ROW, U8, len(sources) * ROW)}
            pl.load(a, x, [0, 0])
            pl.load(c, out, [0, 0])
            {indented(lines, 3)}
            pl.store(out, c, [0, 0])
    """)
    for count in (256, 38):
        x = torch.stack(list(map(_codes, sources)))
        _same_numbers(both, (x, torch.full((len(cases), ROW), 9, dtype=U8), count), cases)
