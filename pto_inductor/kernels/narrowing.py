"""From fp32 to 16 bits as PyTorch does it. `pl.cast` saturates, which would turn NaN into 0."""

import pto_inductor.language as pl
from pto_inductor.language import Vf as vf

LANES = 64  # of fp32 in one register


@pl.vector_function
def narrow(dst, src, dtype, rows: pl.DT_INT64, columns: pl.DT_INT64, pitch: pl.DT_INT64):
    """Converts whole registers, so `pitch` is a multiple of 64."""
    every = vf.create_mask(dtype=pl.DT_FP32)
    for row in pl.range(0, rows):
        for column in pl.range(0, columns, LANES):
            wide = vf.load_align(src, row * pitch + column)
            halves = vf.astype(wide, every, dtype=dtype)  # in the low half of each 32-bit lane
            words = vf.bit_cast(halves, dtype=pl.DT_UINT32)
            vf.store_align(dst + (row * pitch + column), words, every, dist=pl.StoreDist.PACK)
