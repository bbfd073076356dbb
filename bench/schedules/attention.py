"""One attention kernel, improved step by step as in the vendor's `flash_attn_lite_story`.

Each pair of a query tile and a key tile goes through four stages: scores (cube), softmax (vector), product
(cube) and update (vector). The steps differ in how those hand over, and in how far they overlap.
"""

from dataclasses import dataclass

import pto_inductor.language as pl
from schedules import MATRIX, ids, tile
from schedules import softmax_steps as steps
from schedules.softmax_steps import LANES, PITCH, SIZE

Space, Pipe = pl.MemorySpace, pl.PipeType
BF16, FP32 = pl.DT_BF16, pl.DT_FP32
SLOT = SIZE * SIZE * 2  # bytes of a 16-bit tile, or of half an fp32 one
# Events. The first two have one id for each of two slots, and serve both directions.
SCORES, PRODUCT, DONE, LOAD_VALUES, WEIGHTS = 0, 2, 4, 5, 6

BY_KEY = tile([SIZE, LANES], FP32)
BY_QUERY = tile([LANES, SIZE], FP32)
NARROW_BY_KEY = tile([SIZE, LANES], BF16)
NARROW_BY_QUERY = tile([LANES, SIZE], BF16)
COLUMN = tile([LANES, 1], FP32, layout=pl.DN)
ROW = tile([1, LANES], FP32)
STAGING = tile([PITCH, LANES], BF16, layout=pl.NZ, valid_shape=[SIZE, LANES], compact=0)
IN_L1 = tile([SIZE, SIZE], BF16, Space.Mat)
TURNED = tile([SIZE, SIZE], BF16, Space.Mat, layout=pl.ZN)
LEFT = tile([SIZE, SIZE], BF16, Space.Left)
RIGHT = tile([SIZE, SIZE], BF16, Space.Right)
ACC = tile([SIZE, SIZE], FP32, Space.Acc, valid_shape=[-1, -1])


@dataclass(frozen=True)
class Step:
    results_via_gm: bool = False
    weights_via_gm: bool = False
    group: int = 1  # pairs that go through each stage before the next stage starts
    double_l0: bool = False
    prefetch_values: bool = False
    depth: int = 0  # pairs in flight, once groups give way to a rolling pipeline
    fused: bool = False


def _signal(pipe, event):
    pl.system.set_cross_core(pipe=pipe, event_id=event)


def _wait(pipe, event):
    pl.system.wait_cross_core(pipe=pipe, event_id=event)


def _order(first, then):
    pl.system.sync_src(set_pipe=first, wait_pipe=then, event_id=0)
    pl.system.sync_dst(set_pipe=first, wait_pipe=then, event_id=0)


def attention(step):
    results_via_gm, weights_via_gm, group, depth = (
        step.results_via_gm,
        step.weights_via_gm,
        step.group,
        step.depth,
    )
    prefetch, fused, double_l0 = step.prefetch_values, step.fused, step.double_l0
    serial, in_flight = group == 1 and not depth, max(group, depth)
    key_slots = min(2, in_flight)
    l0_slots, acc_slots = (2, 4 if depth else 2) if double_l0 else (1, 1)
    # In turn `t`, the four stages take `group` pairs from `t` minus these.
    softmax_lag, product_lag, update_lag = (1, depth - 1, depth) if depth else (0, 0, 0)
    receiver = Pipe.MTE2 if results_via_gm else Pipe.V

    def hand_over(cube, target, workspace, event, pair, mode):
        left, right, acc = cube.lefts.current(), cube.rights.current(), cube.accs.next()
        pl.matmul(acc, left, right)
        if depth and pair >= 2:
            _wait(Pipe.FIX, event + pair % 2)
        if results_via_gm:
            pl.store(workspace, acc, [pl.get_block_idx() * SIZE, 0])
        else:
            pl.move(target, acc, acc_to_vec_mode=mode)
        _signal(Pipe.FIX, event + pair % 2)
        if group > 1 and not double_l0:
            _order(Pipe.FIX, Pipe.S)

    def score(cube, shared, gm, pair, query_row):
        key_row = pair % (gm.k.shape[0] // SIZE) * SIZE
        if serial and pair > 0:
            _wait(Pipe.MTE2, DONE)
        if key_row == 0:
            pl.load(cube.queries.next(), gm.q, [query_row, 0], order=[1, 0])
        keys = cube.keys.next()
        pl.load(keys, gm.k, [key_row, 0])
        if prefetch:
            pl.load(cube.values[pair % in_flight], gm.v, [key_row, 0])
        pl.move(cube.rights.next(), cube.queries.current())
        pl.move(cube.lefts.next(), keys)
        hand_over(cube, shared.scores[pair % 2], gm.scores, SCORES, pair, pl.AccToVecMode.DualModeSplitN)

    def multiply(cube, shared, gm, pair):
        weights, values = shared.weights[pair % in_flight], cube.values[pair % in_flight]
        _wait(Pipe.MTE2 if weights_via_gm else Pipe.MTE1, WEIGHTS + pair % in_flight)
        if weights_via_gm:
            pl.load(weights, gm.weights, [pl.get_block_idx() * SIZE, 0], order=[1, 0])
        pl.move(cube.lefts.next(), weights)
        if not prefetch:
            if double_l0:
                _wait(Pipe.MTE2, LOAD_VALUES)
            else:
                _order(Pipe.MTE1, Pipe.MTE2)
            pl.load(values, gm.v, [pair % (gm.k.shape[0] // SIZE) * SIZE, 0])
        pl.move(cube.rights.next(), values)
        hand_over(cube, shared.products[pair % 2], gm.products, PRODUCT, pair, pl.AccToVecMode.DualModeSplitM)

    def softmax(vector, shared, gm, pair, pairs):
        key_tiles, corner = (
            gm.k.shape[0] // SIZE,
            [pl.get_block_idx() // 2 * SIZE, pl.get_subblock_idx() * LANES],
        )
        scores, staged, factors = (
            shared.scores[pair % 2],
            vector.staged[pair % 2],
            vector.factors[pair % in_flight],
        )
        sums = vector.sums[pair // key_tiles % 2]
        if pair % key_tiles == 0:
            pl.expands(vector.peaks, -1e30)
            pl.expands(sums, 0.0)
        _wait(receiver, SCORES + pair % 2)
        if results_via_gm:
            pl.load(scores, gm.scores, corner)
        if fused:
            steps.fused_exponentials(staged, scores, vector.peaks, sums, factors)
        else:
            steps.exponentials(scores, vector.peaks, sums, factors)
            if weights_via_gm:
                pl.cast(vector.plain, scores, mode=pl.RoundMode.CAST_RINT)
            else:
                steps.to_fractals(staged, scores)
        if depth and pair + 2 < pairs:
            _signal(Pipe.V, SCORES + pair % 2)
        if weights_via_gm:
            pl.store(gm.weights, vector.plain, corner)
        else:
            pl.insert(shared.weights[pair % in_flight], staged, [0, corner[1]])
        _signal(Pipe.MTE3, WEIGHTS + pair % in_flight)
        if double_l0 and not prefetch:
            _signal(Pipe.MTE3, LOAD_VALUES)

    def update(vector, shared, gm, pair, pairs, query_row):
        key_tiles, product, factors = (
            gm.k.shape[0] // SIZE,
            shared.products[pair % 2],
            vector.factors[pair % in_flight],
        )
        if pair % key_tiles == 0:
            pl.expands(vector.output, 0.0)
        _wait(receiver, PRODUCT + pair % 2)
        if results_via_gm:
            pl.load(product, gm.products, [pl.get_block_idx() * LANES, 0])
        if fused:
            steps.fused_accumulate(vector.output, product, factors)
        else:
            steps.accumulate(vector.output, product, factors)
        if depth and pair + 2 < pairs:
            _signal(Pipe.V, PRODUCT + pair % 2)
        if serial and pair + 1 < pairs:
            _signal(Pipe.V, DONE)
        if (pair + 1) % key_tiles == 0:
            pl.expand_div(vector.output, vector.output, vector.divisors[pair // key_tiles % 2], dim=0)
            pl.cast(vector.result, vector.output, mode=pl.RoundMode.CAST_RINT)
            pl.store(gm.out, vector.result, [query_row + pl.get_subblock_idx() * LANES, 0])

    @pl.jit()
    def attend(
        q: pl.Tensor[MATRIX, BF16],
        k: pl.Tensor[MATRIX, BF16],
        v: pl.Tensor[MATRIX, BF16],
        out: pl.Tensor[MATRIX, BF16],
        scores: pl.Tensor[MATRIX, FP32],
        weights: pl.Tensor[MATRIX, BF16],
        products: pl.Tensor[MATRIX, FP32],
    ):
        gm = pl.make_tuple(q=q, k=k, v=v, out=out, scores=scores, weights=weights, products=products)
        key_tiles = k.shape[0] // SIZE
        tasks = q.shape[0] // SIZE // pl.get_block_num()
        pairs, first_task = tasks * key_tiles, pl.get_block_idx() // pl.get_subblock_num() * tasks
        shared = pl.make_tuple(
            scores=pl.make_tile_group(type=BY_KEY, addrs=0, mutex_ids=[0, 1]),
            products=pl.make_tile_group(type=BY_QUERY, addrs=2 * SLOT, mutex_ids=[2, 3]),
            weights=pl.make_tile_group(type=TURNED, addrs=0, mutex_ids=ids(4, in_flight)),
        )
        with pl.section_cube():
            cube = pl.make_tuple(
                values=pl.make_tile_group(type=IN_L1, addrs=5 * SLOT, mutex_ids=ids(9, in_flight)),
                keys=pl.make_tile_group(type=IN_L1, addrs=10 * SLOT, mutex_ids=ids(14, key_slots)),
                queries=pl.make_tile_group(type=TURNED, addrs=12 * SLOT, mutex_ids=[16, 17]),
                lefts=pl.make_tile_group(type=LEFT, addrs=0, mutex_ids=ids(18, l0_slots)),
                rights=pl.make_tile_group(type=RIGHT, addrs=0, mutex_ids=ids(20, l0_slots)),
                accs=pl.make_tile_group(type=ACC, addrs=0, mutex_ids=ids(22, acc_slots)),
            )
            for turn in pl.range(0, pairs + product_lag, group):
                for pair in pl.range(turn, pl.min(turn + group, pairs)):
                    score(cube, shared, gm, pair, (first_task + pair // key_tiles) * SIZE)
                if turn >= product_lag:
                    for pair in pl.range(turn - product_lag, turn - product_lag + group):
                        multiply(cube, shared, gm, pair)
        with pl.section_vector():
            small = 7 * SLOT
            vector = pl.make_tuple(
                output=pl.make_tile(BY_QUERY, addr=4 * SLOT),
                staged=pl.make_tile_group(type=STAGING, addrs=5 * SLOT, mutex_ids=[9, 10]),
                plain=pl.make_tile_group(type=NARROW_BY_KEY, addrs=5 * SLOT, mutex_ids=[9]).current(),
                result=pl.make_tile_group(
                    type=NARROW_BY_QUERY, addrs=small - SLOT // 2, mutex_ids=[11]
                ).current(),
                peaks=pl.make_tile(ROW, addr=small),
                sums=pl.make_tile_group(type=ROW, addrs=small + 256, mutex_ids=[12, 13]),
                divisors=pl.make_tile_group(type=COLUMN, addrs=small + 256, mutex_ids=[12, 13]),
                factors=pl.make_tile_group(type=ROW, addrs=small + 768, mutex_ids=ids(14, in_flight)),
            )
            for turn in pl.range(softmax_lag, pairs + update_lag, group):
                for pair in pl.range(turn - softmax_lag, pl.min(turn - softmax_lag + group, pairs)):
                    softmax(vector, shared, gm, pair, pairs)
                if turn >= update_lag:
                    for pair in pl.range(turn - update_lag, turn - update_lag + group):
                        update(vector, shared, gm, pair, pairs, (first_task + pair // key_tiles) * SIZE)

    return attend
