"""The cube. It is told only M, K and N, so it takes every operand to be packed by those."""

from __future__ import annotations

from functools import partial, reduce

import numpy as np

from pto_inductor.chip import FRACTAL_ROWS, MATMUL_SIZE_LIMIT, MX_GROUP, SELF_ORDERED_FRACTALS
from pto_inductor.errors import BoundsError
from pto_inductor.ir.nodes import Op
from pto_inductor.ir.ops.common import tile_type
from pto_inductor.ir.ops.enums import AccPhase, HF32RoundMode
from pto_inductor.ir.types import DType
from pto_inductor.targets.sim.cores import Core, Run
from pto_inductor.targets.sim.events import UnitFlagGate
from pto_inductor.targets.sim.memory import Tile
from pto_inductor.targets.sim.numerics import decode
from pto_inductor.targets.sim.ops.control import Registers, to_hf32
from pto_inductor.targets.sim.pipes import Lane, Site
from pto_inductor.targets.sim.regions import Region, round_up


def _product(left: np.ndarray, right: np.ndarray, *addends: np.ndarray) -> np.ndarray:
    if left.dtype.kind == "i":  # exact, and far quicker than NumPy's integer product
        return reduce(np.add, addends, (left.astype(np.float64) @ right.astype(np.float64)).astype(np.int32))
    product = left @ right
    for addend in addends:
        product += addend
    return product


def _hf32_product(
    ties: HF32RoundMode, left: np.ndarray, right: np.ndarray, *addends: np.ndarray
) -> np.ndarray:
    return _product(to_hf32(left, ties), to_hf32(right, ties), *addends)


def _product_poison(_: object, left: np.ndarray, right: np.ndarray, *addends: np.ndarray) -> np.ndarray:
    return reduce(np.maximum, (left.max(axis=1, keepdims=True), right.max(axis=0, keepdims=True), *addends))


def _scaled_product(left: np.ndarray, right: np.ndarray, *others: np.ndarray) -> np.ndarray:
    left_pairs, right_pairs, *addends = others

    def factors(pairs: np.ndarray) -> np.ndarray:
        scales = decode(np.ascontiguousarray(pairs).view(np.uint8), DType.FP8E8M0).astype(np.float64)
        return scales.repeat(MX_GROUP, axis=1)[:, : len(right)]

    product = (left * factors(left_pairs)) @ (right * factors(right_pairs.T).T)
    return reduce(np.add, addends, product.astype(np.float32))


def _scaled_poison(_: object, left: np.ndarray, right: np.ndarray, *others: np.ndarray) -> np.ndarray:
    return _product_poison(_, left, right, _product_poison(_, *others))


def matmul(op: Op) -> Run:
    phase = op.options["phase"]
    is_fp32 = tile_type(op, "lhs_tile").dtype is DType.FP32
    flagged = phase not in (None, AccPhase.Unspecified)

    def run(
        core: Core,
        dst_tile: Tile,
        lhs_tile: Tile,
        rhs_tile: Tile,
        acc_tile: Tile | None = None,
        bias_tile: Tile | None = None,
        scale_a: Tile | None = None,
        scale_b: Tile | None = None,
    ) -> None:
        (m, k), n = lhs_tile.valid, rhs_tile.valid[1]
        if max(m, k, n) > MATMUL_SIZE_LIMIT:
            raise BoundsError(f"M, K and N are {[m, k, n]}, but the cube takes at most {MATMUL_SIZE_LIMIT}")
        rows, columns = round_up(m, FRACTAL_ROWS), round_up(n, FRACTAL_ROWS)
        out = dst_tile.region((m, n), pitch=rows)
        sources = [lhs_tile.region(pitch=rows), rhs_tile.region((k, n), pitch=columns)]
        if scale_a and scale_b:
            groups = -(-k // MX_GROUP)
            pairs = -(-groups // 2)
            sources += [scale_a.region((m, groups), pitch=pairs), scale_b.region((groups, n), pitch=pairs)]
        if acc_tile:  # the chip adds to the destination, whichever tile is named
            sources.append(out)
        if bias_tile:
            sources.append(bias_tile.bytes_as(bias_tile.type.dtype, (1, n)))
        function, spread = (_scaled_product, _scaled_poison) if scale_a else (_product, _product_poison)
        if is_fp32 and (registers := core.state_of(Registers)).hf32:
            function = partial(_hf32_product, registers.hf32_ties)
        gate = (
            UnitFlagGate(core.block.unit_flags, out.footprint, True, phase is AccPhase.Final)
            if flagged
            else None
        )
        unwritten = _unwritten(dst_tile, m, n, rows) if core.checker and not acc_tile else None

        def action(lane: Lane, site: Site) -> None:
            if rows * columns >= SELF_ORDERED_FRACTALS * FRACTAL_ROWS**2:
                lane.await_own(lane.started - 1)
            if unwritten and core.checker:
                core.checker.poison.spoil(unwritten, site, f"the part of `{out.name}` beyond its M and N")
            core.perform(lane, site, out, function, sources, spread)

        core.issue(action, gate)

    return run


def _unwritten(acc: Tile, m: int, n: int, pitch: int) -> Region | None:
    """The valid region of an accumulator that a narrower product leaves partly stale."""
    rows, columns = min(acc.valid[0], pitch), acc.valid[1]
    return acc.region((rows, columns), pitch=pitch) if rows > m or columns > n else None
