"""Turning a tile by perfect shuffles. `pl.transpose` gathers each register, which takes ten times as long.

A shuffle interleaves the two halves of a tile, as one flat run. That moves the top bit of each element's line
to the bottom of its place, so as many shuffles as the line has bits turn the tile. Undoing shuffles does the
same by the bits of the lane.
"""

from __future__ import annotations

from typing import NamedTuple

from pto_inductor import chip

_MOST_AT_ONCE = 3  # shuffles in one pass, which then holds eight registers


class Shuffles(NamedTuple):
    passes: tuple[int, ...]  # the shuffles of each. They go to and fro between two tiles, so they are odd
    undoes: bool
    registers: int  # of the tile


def shuffles_for(lines: int, lanes: int, bits: int) -> Shuffles | None:
    """For a whole physical tile. None unless one of its sides is a power of two."""
    registers, rest = divmod(lines * lanes * bits, 8 * chip.REGISTER_BYTES)
    most = min((registers & -registers).bit_length() - 1, _MOST_AT_ONCE)
    for side, undoes in sorted([(lines, False), (lanes, True)]):
        if side & (side - 1) or rest or most < 1:
            continue
        shuffles = side.bit_length() - 1
        count = -(-shuffles // most) | 1
        if count <= shuffles:
            return Shuffles(tuple((shuffles + each) // count for each in range(count)), undoes, registers)
    return None
