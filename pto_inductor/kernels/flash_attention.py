"""Attention with an online softmax, as four stages that the auto pipeline overlaps.

For each pair of a query tile and a key tile: the cube computes scores, the vector cores turn them into
weights, the cube multiplies those by the values, and the vector cores add the product to the output. Nothing
but the output goes back to global memory.

Tiles stay whole along the queries: the rows past a tail compute rubbish, which is never stored.
"""

import math
from functools import cache

import torch

import pto_inductor.language as pl
from pto_inductor.kernels import host
from pto_inductor.kernels.narrowing import LANES, narrow
from pto_inductor.kernels.online_softmax import PITCH, TILE, accumulate_in_registers, weigh_in_registers
from pto_inductor.kernels.row_softmax import LOWEST

HEADS = [pl.DYNAMIC, pl.DYNAMIC, pl.DYNAMIC]  # heads, tokens, features
DTYPES = {torch.float16: pl.DT_FP16, torch.bfloat16: pl.DT_BF16}
LARGEST_HEAD = 128
PRELOAD = 3  # how many pairs the scores run ahead of the products
IN_FLIGHT = PRELOAD + 1
SLOT = TILE * TILE * 2  # bytes of a 16-bit tile, or of one vector core's half of an fp32 one


@pl.pipeline.stage
def score(q, k, head, query, key, queries_l1, keys_l1, score_lefts, score_rights, score_accs, scores):
    """`K @ Q^T`, shared out between the vector cores by queries."""
    features = q.shape[2]
    queries = queries_l1.current()
    if key == 0:
        pl.set_validshape(queries, [features, pl.min(TILE, q.shape[1] - query)])
        pl.load(queries, q, [head, query, 0], order=[2, 1])
    keys = keys_l1.next()
    pl.set_validshape(keys, [pl.min(TILE, k.shape[1] - key), features])
    pl.load(keys, k, [head, key, 0])
    left = score_lefts.next()
    right = score_rights.next()
    acc = score_accs.next()
    target = scores.next()
    pl.set_validshape(left, [TILE, features])
    pl.set_validshape(right, [features, TILE])
    pl.move(left, keys)
    pl.move(right, queries)
    pl.matmul(acc, left, right)
    pl.move(target, acc, acc_to_vec_mode=pl.AccToVecMode.DualModeSplitN)


@pl.pipeline.stage
def multiply(
    v, head, key, weights_l1, values_l1, product_lefts, product_rights, product_accs, products, width
):
    """`P @ V`, shared out in the same way."""
    keys = pl.min(TILE, v.shape[1] - key)
    weights = weights_l1.next()
    values = values_l1.next()
    pl.set_validshape(values, [keys, v.shape[2]])
    pl.load(values, v, [head, key, 0])
    left = product_lefts.next()
    right = product_rights.next()
    acc = product_accs.next()
    target = products.next()
    pl.set_validshape(left, [TILE, keys])
    pl.set_validshape(right, [keys, width])
    pl.move(left, weights)
    pl.move(right, values)
    pl.matmul(acc, left, right)
    pl.move(target, acc, acc_to_vec_mode=pl.AccToVecMode.DualModeSplitM)


def weigh_with_tiles(vector, staged, x, factor):
    """What `weigh_in_registers` does, with a pass over UB for each op."""
    pl.maximum(vector.part, x, vector.scratch, dim=1)
    pl.maximum(vector.part, vector.part, vector.peak)
    pl.sub(factor, vector.peak, vector.part)
    pl.exp(factor, factor)
    pl.move(vector.peak, vector.part)
    pl.expand_sub(x, x, vector.peak, dim=1)
    pl.exp(x, x)
    pl.sum(vector.part, x, vector.scratch, dim=1)
    pl.mul(vector.total, vector.total, factor)
    pl.add(vector.total, vector.total, vector.part)
    pl.cast(vector.narrowed, x, mode=pl.RoundMode.CAST_RINT)
    pl.move(staged, vector.narrowed)


@cache
def build(dtype, width, fused):
    """`width` is the head size, rounded up to whole registers."""
    pitch = PITCH if fused else TILE
    small = 7 * SLOT + SLOT // 2  # where the statistics lie in UB
    staging_ids = [9, 10] if fused else [9]  # Tile ops need the room for `narrowed` and `scaled`

    @pl.pipeline.stage
    def weigh(k, key, step, scores, stagings, weights_l1, factors, totals, vector):
        x = scores.next()
        staged = stagings.next()
        weights = weights_l1.next()
        factor = factors[step % IN_FLIGHT]
        keys = pl.min(TILE, k.shape[1] - key)
        if key == 0:
            pl.expands(vector.peak, LOWEST)
            pl.expands(vector.total, 0.0)
        if fused:
            weigh_in_registers(staged, x, vector.peak, vector.total, factor, keys, vector.scale, dtype)
        else:
            pl.set_validshape(x, [keys, LANES])
            pl.set_validshape(vector.scaled, [keys, LANES])
            pl.mul(vector.scaled, x, vector.scale)
            weigh_with_tiles(vector, staged, vector.scaled, factor)
        # The bytes of an NZ tile read as its transpose in a ZN one.
        pl.insert(weights, staged, [0, pl.get_subblock_idx() * LANES])
        if key + TILE >= k.shape[1]:
            pl.move(totals[step % IN_FLIGHT], vector.total)

    @pl.pipeline.stage
    def update(k, out, head, query, key, step, products, factor_columns, total_columns, results, outputs):
        product = products.next()
        output = outputs.current()
        if key == 0:
            pl.move(output, product)
        elif fused:
            accumulate_in_registers(output, product, factor_columns[step % IN_FLIGHT], width)
        else:
            pl.expand_mul(output, output, factor_columns[step % IN_FLIGHT], dim=0)
            pl.add(output, output, product)
        first = query + pl.get_subblock_idx() * LANES
        if key + TILE >= k.shape[1] and first < out.shape[1]:
            result = results.current()
            pl.expand_div(output, output, total_columns[step % IN_FLIGHT], dim=0)
            narrow(result, output, dtype, 1, LANES * width, width)
            pl.set_validshape(result, [pl.min(LANES, out.shape[1] - first), out.shape[2]])
            pl.store(out, result, [head, first, 0])

    @pl.jit(pipeline=pl.pipeline.PipelineConfig(preload=PRELOAD))
    def attention_kernel(
        q: pl.Tensor[HEADS, dtype],
        k: pl.Tensor[HEADS, dtype],
        v: pl.Tensor[HEADS, dtype],
        out: pl.Tensor[HEADS, dtype],
        scale: pl.DT_FP32,
    ):
        # The vendor's pipeline reads the source: it needs each group's memory space written out here, and the
        # same name for the group in the stages.
        # What the cores hand to each other. Forward events say that a slot is full, backward ones free.
        scores = pl.make_tile_group(
            type=pl.TileType(shape=[TILE, LANES], dtype=pl.DT_FP32, target_memory=pl.MemorySpace.Vec),
            addrs=0,
            mutex_ids=[0, 1],
            fwd_ids=[0, 1],
            bwd_ids=[2, 3],
        )
        weights_l1 = pl.make_tile_group(
            type=pl.TileType(shape=[TILE, TILE], dtype=dtype, target_memory=pl.MemorySpace.Mat, layout=pl.ZN),
            addrs=0,
            mutex_ids=[2, 3, 4, 5],
            fwd_ids=[4, 5, 6, 7],
            bwd_ids=[8, 9, 10, 11],
        )
        products = pl.make_tile_group(
            type=pl.TileType(shape=[LANES, width], dtype=pl.DT_FP32, target_memory=pl.MemorySpace.Vec),
            addrs=2 * SLOT,
            mutex_ids=[6, 7],
            fwd_ids=[12, 13],
            bwd_ids=[14, 15],
        )
        with pl.section_cube():
            queries_l1 = pl.make_tile_group(
                type=pl.TileType(
                    shape=[width, TILE], dtype=dtype, target_memory=pl.MemorySpace.Mat, layout=pl.ZN
                ),
                addrs=4 * SLOT,
                mutex_ids=[8],
            )
            keys_l1 = pl.make_tile_group(
                type=pl.TileType(shape=[TILE, width], dtype=dtype, target_memory=pl.MemorySpace.Mat),
                addrs=[5 * SLOT, 8 * SLOT],
                mutex_ids=[9, 10],
            )
            values_l1 = pl.make_tile_group(
                type=pl.TileType(shape=[TILE, width], dtype=dtype, target_memory=pl.MemorySpace.Mat),
                addrs=[6 * SLOT, 9 * SLOT],
                mutex_ids=[11, 12],
            )
            score_lefts = pl.make_tile_group(
                type=pl.TileType(shape=[TILE, width], dtype=dtype, target_memory=pl.MemorySpace.Left),
                addrs=0,
                mutex_ids=[13],
            )
            score_rights = pl.make_tile_group(
                type=pl.TileType(shape=[width, TILE], dtype=dtype, target_memory=pl.MemorySpace.Right),
                addrs=0,
                mutex_ids=[14],
            )
            score_accs = pl.make_tile_group(
                type=pl.TileType(shape=[TILE, TILE], dtype=pl.DT_FP32, target_memory=pl.MemorySpace.Acc),
                addrs=0,
                mutex_ids=[15, 16],
            )
            product_lefts = pl.make_tile_group(
                type=pl.TileType(shape=[TILE, TILE], dtype=dtype, target_memory=pl.MemorySpace.Left),
                addrs=SLOT,
                mutex_ids=[17],
            )
            product_rights = pl.make_tile_group(
                type=pl.TileType(shape=[TILE, width], dtype=dtype, target_memory=pl.MemorySpace.Right),
                addrs=SLOT,
                mutex_ids=[18],
            )
            product_accs = pl.make_tile_group(
                type=pl.TileType(shape=[TILE, width], dtype=pl.DT_FP32, target_memory=pl.MemorySpace.Acc),
                addrs=4 * SLOT,
                mutex_ids=[19, 20],
            )
        with pl.section_vector():
            narrowed_type = pl.TileType(shape=[TILE, LANES], dtype=dtype, target_memory=pl.MemorySpace.Vec)
            scaled_type = pl.TileType(shape=[TILE, LANES], dtype=pl.DT_FP32, target_memory=pl.MemorySpace.Vec)
            row_type = pl.TileType(shape=[1, LANES], dtype=pl.DT_FP32, target_memory=pl.MemorySpace.Vec)
            column_type = pl.TileType(
                shape=[LANES, 1], dtype=pl.DT_FP32, target_memory=pl.MemorySpace.Vec, layout=pl.DN
            )
            outputs = pl.make_tile_group(
                type=pl.TileType(shape=[LANES, width], dtype=pl.DT_FP32, target_memory=pl.MemorySpace.Vec),
                addrs=4 * SLOT,
                mutex_ids=[19],
            )
            scratch = outputs.current()  # a reduction needs one, and leaves it alone
            results = pl.make_tile_group(
                type=pl.TileType(shape=[LANES, width], dtype=dtype, target_memory=pl.MemorySpace.Vec),
                addrs=5 * SLOT,
                mutex_ids=[8],
            )
            stagings = pl.make_tile_group(
                type=pl.TileType(
                    shape=[pitch, LANES],
                    dtype=dtype,
                    target_memory=pl.MemorySpace.Vec,
                    layout=pl.NZ,
                    valid_shape=[TILE, LANES],
                    compact=0,
                ),
                addrs=5 * SLOT + SLOT // 2,
                mutex_ids=staging_ids,
            )
            narrowed = pl.make_tile(narrowed_type, addr=6 * SLOT)
            scaled = pl.make_tile(scaled_type, addr=6 * SLOT + SLOT // 2)
            # `update` reads as columns what `weigh` wrote as rows, PRELOAD pairs later.
            factors = pl.make_tile_group(type=row_type, addrs=small, mutex_ids=[11, 12, 13, 14])
            factor_columns = pl.make_tile_group(type=column_type, addrs=small, mutex_ids=[11, 12, 13, 14])
            totals = pl.make_tile_group(type=row_type, addrs=small + 1024, mutex_ids=[15, 16, 17, 18])
            total_columns = pl.make_tile_group(
                type=column_type, addrs=small + 1024, mutex_ids=[15, 16, 17, 18]
            )
            peak = pl.make_tile(row_type, addr=small + 2048)
            total = pl.make_tile(row_type, addr=small + 2304)
            part = pl.make_tile(row_type, addr=small + 2560)
            vector = pl.make_tuple(
                scale=scale,
                peak=peak,
                total=total,
                part=part,
                scaled=scaled,
                narrowed=narrowed,
                scratch=scratch,
            )
        query_tiles = (q.shape[1] + TILE - 1) // TILE
        step = 0
        for work in pl.range(
            pl.get_block_idx() // pl.get_subblock_num(), q.shape[0] * query_tiles, pl.get_block_num()
        ):
            head = work // query_tiles
            query = work % query_tiles * TILE
            for key in pl.range(0, k.shape[1], TILE):
                with pl.section_cube():
                    score(
                        q,
                        k,
                        head,
                        query,
                        key,
                        queries_l1,
                        keys_l1,
                        score_lefts,
                        score_rights,
                        score_accs,
                        scores,
                    )
                with pl.section_vector():
                    weigh(k, key, step, scores, stagings, weights_l1, factors, totals, vector)
                with pl.section_cube():
                    multiply(
                        v,
                        head,
                        key,
                        weights_l1,
                        values_l1,
                        product_lefts,
                        product_rights,
                        product_accs,
                        products,
                        width,
                    )
                with pl.section_vector():
                    update(
                        k,
                        out,
                        head,
                        query,
                        key,
                        step,
                        products,
                        factor_columns,
                        total_columns,
                        results,
                        outputs,
                    )
                step = step + 1

    return attention_kernel


def attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *, scale: float | None = None, vector: str = "vf"
) -> torch.Tensor:
    """`softmax(q @ k.mT * scale) @ v` in fp16 or bf16, for `[..., tokens, features]` with up to 128 features.

    `scale` defaults to `features ** -0.5`. `vector` is "vf" for vector functions, or "tile" for Tile ops.
    """
    host.require_choice("attention", "vector", vector, "vf", "tile")
    q, k, v = host.prepared("attention", DTYPES, q=q, k=k, v=v)
    if (
        min(q.dim(), k.dim()) < 2
        or k.shape != v.shape
        or (q.shape[:-2], q.shape[-1]) != (k.shape[:-2], k.shape[-1])
    ):
        shapes = ", ".join(str(list(each.shape)) for each in (q, k, v))
        raise ValueError(f"attention takes [..., L, D], [..., S, D] and [..., S, D], not {shapes}")
    features = q.shape[-1]
    if features > LARGEST_HEAD:
        raise ValueError(f'attention takes up to {LARGEST_HEAD} features, not {features}: use backend="pto"')
    if not q.numel() or not k.numel():
        return torch.zeros_like(q)
    out = torch.empty_like(q)
    heads = [each.view(-1, *each.shape[-2:]) for each in (q, k, v, out)]
    kernel = build(DTYPES[q.dtype], host.tiles(features, LANES) * LANES, vector == "vf")
    blocks = host.mixed_blocks(len(heads[0]) * host.tiles(q.shape[-2], TILE), q.device)
    kernel[None, blocks](*heads, 1 / math.sqrt(features) if scale is None else float(scale))
    return out
