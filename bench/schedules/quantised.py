"""8- and 4-bit matmuls with their scales."""

import pto_inductor.language as pl
from pto_inductor.chip import L1_BANK_BYTES, MX_GROUP
from schedules import MATRIX, ids, tile
from schedules.matmuls import FREE, READY, corner
from schedules.streams import LANES, gelu_rows

Space, Pipe = pl.MemorySpace, pl.PipeType
SCALES = [pl.DYNAMIC, pl.DYNAMIC, 2]
E8M0, FP8, FP32 = pl.DT_FP8E8M0, pl.DT_FP8E4M3FN, pl.DT_FP32
HALF_L0 = 32 * 1024


def _operands(m, k, n, dtype):
    """A function that declares L0's double buffers: the factors, and their scales."""
    types = (
        tile([m, k], dtype, Space.Left),
        tile([k, n], dtype, Space.Right),
        tile([m, k // MX_GROUP], E8M0, Space.ScaleLeft),
        tile([k // MX_GROUP, n], E8M0, Space.ScaleRight),
    )

    def declare():
        return (
            pl.make_tile_group(type=types[0], addrs=[0, HALF_L0], mutex_ids=[0, 1]),
            pl.make_tile_group(type=types[1], addrs=[0, HALF_L0], mutex_ids=[2, 3]),
            pl.make_tile_group(type=types[2], addrs=[0, HALF_L0 >> 4], mutex_ids=[4, 5]),
            pl.make_tile_group(type=types[3], addrs=[0, HALF_L0 >> 4], mutex_ids=[6, 7]),
        )

    return declare


def _multiply(acc, left, right, left_scale, right_scale, is_first, is_last):
    if is_first:
        pl.matmul_mx(acc, left, right, left_scale, right_scale, phase=pl.AccPhase.Partial)
    elif is_last:
        pl.matmul_mx_acc(acc, acc, left, right, left_scale, right_scale, phase=pl.AccPhase.Final)
    else:
        pl.matmul_mx_acc(acc, acc, left, right, left_scale, right_scale, phase=pl.AccPhase.Partial)


def microscaled(m, k, n, dtype, data_k, scale_k, resident_k=None):
    """The right factor is `[N, K]`. L1 takes `data_k` of K at a time, and the scales of `scale_k`.

    With `resident_k`, which is all of K, the left factor and its scales are loaded once and stay.
    """
    a_k, a_scale_k, a_slots = (resident_k, resident_k, 1) if resident_k else (data_k, scale_k, 2)
    a_type = tile([m, a_k], dtype, Space.Mat)
    b_type = tile([data_k, n], dtype, Space.Mat, layout=pl.ZN)
    a_scale_type = tile([m, a_scale_k // MX_GROUP], E8M0, Space.Mat, layout=pl.ZZ)
    b_scale_type = tile([scale_k // MX_GROUP, n], E8M0, Space.Mat, layout=pl.NN)
    acc_type, operands, streams = tile([m, n], FP32, Space.Acc), _operands(m, k, n, dtype), not resident_k
    b_at = a_slots * m * a_k * dtype.bits // 8
    a_scale_at = b_at + 2 * n * data_k * dtype.bits // 8
    b_scale_at = a_scale_at + a_slots * m * a_scale_k // MX_GROUP

    @pl.jit()
    def product(
        a_bytes: pl.Tensor[MATRIX, pl.DT_UINT8],
        b_bytes: pl.Tensor[MATRIX, pl.DT_UINT8],
        a_scales: pl.Tensor[SCALES, E8M0],
        b_scales: pl.Tensor[SCALES, E8M0],
        out: pl.Tensor[MATRIX, pl.DT_BF16],
    ):
        rows, columns, depth = out.shape[0] // m, out.shape[1] // n, a_scales.shape[1] * 2 * MX_GROUP
        a = pl.make_tensor(a_bytes, [out.shape[0], depth], dtype=dtype)
        b = pl.make_tensor(b_bytes, [out.shape[1], depth], dtype=dtype)
        with pl.section_cube():
            lefts, rights, left_scales, right_scales = operands()
            a_l1 = pl.make_tile_group(type=a_type, addrs=0, mutex_ids=ids(8, a_slots))
            b_l1 = pl.make_tile_group(type=b_type, addrs=b_at, mutex_ids=[10, 11])
            a_scale_l1 = pl.make_tile_group(type=a_scale_type, addrs=a_scale_at, mutex_ids=ids(12, a_slots))
            b_scale_l1 = pl.make_tile_group(type=b_scale_type, addrs=b_scale_at, mutex_ids=[14, 15])
            acc = pl.make_tile_group(type=acc_type, addrs=0, mutex_ids=[16]).current()
            for index in pl.range(pl.get_block_idx(), rows * columns, pl.get_block_num()):
                row, column = corner(index, rows, columns, m, n)
                loads_left = streams or index == pl.get_block_idx()
                for at in pl.range(0, depth, k):
                    a_tile, b_tile = a_l1[at // a_k % a_slots], b_l1[at // data_k % 2]
                    a_scale, b_scale = a_scale_l1[at // a_scale_k % a_slots], b_scale_l1[at // scale_k % 2]
                    if loads_left and at % a_scale_k == 0:
                        pl.load(a_scale, a_scales, [row, at // (2 * MX_GROUP), 0])
                    if at % scale_k == 0:
                        pl.load(b_scale, b_scales, [column, at // (2 * MX_GROUP), 0], order=[1, 0])
                    if loads_left and at % a_k == 0:
                        pl.load(a_tile, a, [row, at])
                    if at % data_k == 0:
                        pl.load(b_tile, b, [column, at], order=[1, 0])
                    left, right = lefts.next(), rights.next()
                    left_scale, right_scale = left_scales.next(), right_scales.next()
                    pl.move(left, a_tile, [0, at % a_k])
                    pl.move(left_scale, a_scale, [0, at % a_scale_k // MX_GROUP])
                    pl.move(right, b_tile, [at % data_k, 0])
                    pl.move(right_scale, b_scale, [at % scale_k // MX_GROUP, 0])
                    _multiply(acc, left, right, left_scale, right_scale, at == 0, at + k == depth)
                pl.store(out, acc, [row, column], phase=pl.STPhase.Final)

    return product


def grouped(slots, groups=8, side=256, k=128, strip=24):
    """int8 experts. The vector cores take the products from `slots` slots of a workspace, by strips."""
    data_k, tiles_across = 4 * k, 4  # a block takes that many tiles of one row in turn
    a_type, b_type = tile([side, data_k], pl.DT_INT8, Space.Mat), tile([data_k, side], pl.DT_INT8, Space.Mat)
    left_type, right_type = tile([side, k], pl.DT_INT8, Space.Left), tile([k, side], pl.DT_INT8, Space.Right)
    acc_type = tile([side, side], pl.DT_INT32, Space.Acc)
    integers_type, floats_type, halves_type = (
        tile([strip, side], dtype, valid_shape=[-1, -1]) for dtype in (pl.DT_INT32, FP32, pl.DT_FP16)
    )
    row_type, column_type = tile([1, side], FP32), tile([strip, 1], FP32, layout=pl.DN)

    def place(task, columns):
        index = (
            task // tiles_across * pl.get_block_num() + pl.get_block_idx() // pl.get_subblock_num()
        ) * tiles_across
        return (index + task % tiles_across) // columns * side, (index + task % tiles_across) % columns * side

    @pl.jit()
    def experts(
        x: pl.Tensor[MATRIX, pl.DT_INT8],
        panels: pl.Tensor[MATRIX, pl.DT_INT8],  # packed ahead, so that a tile's bytes are adjacent
        scales: pl.Tensor[MATRIX, FP32],
        workspace: pl.Tensor[MATRIX, pl.DT_INT32],
        out: pl.Tensor[MATRIX, pl.DT_FP16],
    ):
        columns, depth = out.shape[1] // side, x.shape[1]
        tasks = out.shape[0] // side * columns // pl.get_block_num()
        first_slot = pl.get_block_idx() // pl.get_subblock_num() * slots
        with pl.section_cube():
            a_l1 = pl.make_tile_group(type=a_type, addrs=[0, L1_BANK_BYTES], mutex_ids=[0, 1])
            b_l1 = pl.make_tile_group(
                type=b_type, addrs=[side * data_k, L1_BANK_BYTES + side * data_k], mutex_ids=[2, 3]
            )
            lefts = pl.make_tile_group(type=left_type, addrs=0, mutex_ids=[4, 5])
            rights = pl.make_tile_group(type=right_type, addrs=0, mutex_ids=[6, 7])
            acc = pl.make_tile_group(type=acc_type, addrs=0, mutex_ids=[8]).current()
            for task in pl.range(0, tasks):
                row, column = place(task, columns)
                panel = (row // (out.shape[0] // groups) * columns + column // side) * depth
                for at in pl.range(0, depth, k):
                    a_tile, b_tile = a_l1[at // data_k % 2], b_l1[at // data_k % 2]
                    if at % data_k == 0:
                        pl.load(a_tile, x, [row, at])
                        pl.load(b_tile, panels, [panel + at, 0])
                    left, right = lefts.next(), rights.next()
                    pl.move(left, a_tile, [0, at % data_k])
                    pl.move(right, b_tile, [at % data_k, 0])
                    if at == 0:
                        pl.matmul(acc, left, right, phase=pl.AccPhase.Partial)
                    elif at + k < depth:
                        pl.matmul_acc(acc, acc, left, right, phase=pl.AccPhase.Partial)
                    else:
                        pl.matmul_acc(acc, acc, left, right, phase=pl.AccPhase.Final)
                if task >= slots:
                    pl.system.wait_cross_core(pipe=Pipe.FIX, event_id=FREE)
                pl.store(workspace, acc, [(first_slot + task % slots) * side, 0], phase=pl.STPhase.Final)
                pl.system.set_cross_core(pipe=Pipe.FIX, event_id=READY)
        with pl.section_vector():
            inputs = pl.make_tile_group(type=integers_type, addrs=0, mutex_ids=[0, 1])
            outputs = pl.make_tile_group(type=halves_type, addrs=0x10000, mutex_ids=[2, 3])
            by_column = pl.make_tile_group(type=row_type, addrs=0x18000, mutex_ids=[4, 5])
            by_token, floats = (
                pl.make_tile(column_type, addr=0x19000),
                pl.make_tile(floats_type, addr=0x20000),
            )
            for task in pl.range(0, tasks):
                row, column = place(task, columns)
                scale = by_column.next()
                pl.load(scale, scales, [row // (out.shape[0] // groups), column])
                pl.system.wait_cross_core(pipe=Pipe.MTE2, event_id=READY)
                for at in pl.range((pl.get_subblock_idx() + task) % 2 * strip, side, 2 * strip):
                    integers, halves, count = inputs.next(), outputs.next(), pl.min(strip, side - at)
                    pl.set_validshape(integers, [count, side])
                    pl.set_validshape(floats, [count, side])
                    pl.set_validshape(halves, [count, side])
                    pl.load(integers, workspace, [(first_slot + task % slots) * side + at, 0])
                    pl.cast(floats, integers)
                    pl.expand_mul(floats, floats, scale, dim=1)
                    pl.expand_mul(floats, floats, by_token, dim=0)
                    gelu_rows(floats, floats, count * side // LANES)
                    pl.cast(halves, floats)
                    pl.store(out, halves, [row + at, column])
                if task + slots < tasks:
                    pl.system.set_cross_core(pipe=Pipe.MTE2, event_id=FREE)

    return experts


def prologue(tokens=72, k=320, n=64, panel=256, splits=8):
    """Two MXFP8 projections with a norm between them. The first splits K. The second has four slots in L1.

    Only the traffic and the work follow the published kernel. Its rotation and its small branch are left out.
    """
    m, rank, narrow = 80, 1280, 1280 + 512
    operands, scale_bytes = _operands(m, k, n, FP8), k // MX_GROUP
    x_type, weights_type = tile([m, rank], FP8, Space.Mat), tile([k, panel], FP8, Space.Mat)
    scale_type = tile([scale_bytes, panel], E8M0, Space.Mat, layout=pl.NN)
    x_scale_type = tile([m, rank // MX_GROUP], E8M0, Space.Mat, layout=pl.ZZ)
    acc_type, half_type = tile([m, n], FP32, Space.Acc), tile([m // 2, n], FP32)
    parts_type, row_type, codes_type = tile([splits, rank], FP32), tile([1, rank], FP32), tile([1, rank], FP8)
    sum_type, result_type = (
        tile([8, 1], FP32, layout=pl.DN, valid_shape=[1, 1]),
        tile([m // 2, n], pl.DT_BF16),
    )
    small_type = tile([2 * k, n], FP8, Space.Mat)

    def step(l0, acc, x, x_scale, weights, scales, at, column, of_x, depth):
        left, right, left_scale, right_scale = l0[0].next(), l0[1].next(), l0[2].next(), l0[3].next()
        if column == 0:
            pl.move(left, x, [0, of_x])
            pl.move(left_scale, x_scale, [0, of_x // MX_GROUP])
        pl.move(right, weights, [at, column])
        pl.move(right_scale, scales, [0, column])
        _multiply(acc, left, right, left_scale, right_scale, of_x == 0, of_x + k == depth)

    def fetch(weights, scales, up, up_scales, index):
        pl.load(weights, up, [index * k, 0])
        pl.load(scales, up_scales, [index * scale_bytes // 2, 0, 0])

    @pl.jit()
    def projections(
        x: pl.Tensor[MATRIX, FP8],
        down: pl.Tensor[MATRIX, FP8],
        up: pl.Tensor[MATRIX, FP8],
        up_scales: pl.Tensor[SCALES, E8M0],
        parts: pl.Tensor[MATRIX, FP32],
        normed: pl.Tensor[MATRIX, FP8],
        out: pl.Tensor[MATRIX, pl.DT_BF16],
    ):
        block = pl.get_block_idx() // pl.get_subblock_num()
        columns, tasks = out.shape[1] // pl.get_block_num(), narrow // n * splits // pl.get_block_num()
        halves = pl.make_tile_group(type=half_type, addrs=0, mutex_ids=[20, 21, 22, 23])
        with pl.section_cube():
            l0, panels = operands(), columns // panel * rank // k
            x_l1 = pl.make_tile_group(type=x_type, addrs=0, mutex_ids=[8]).current()
            x_scale = pl.make_tile(x_scale_type, addr=0x19000)
            scales_l1 = pl.make_tile_group(type=scale_type, addrs=0x1A000, mutex_ids=ids(9, 4))
            weights_l1 = pl.make_tile_group(type=weights_type, addrs=0x20000, mutex_ids=ids(13, 4))
            small_l1 = pl.make_tile_group(type=small_type, addrs=[0x20000, 0x34000], mutex_ids=[13, 14])
            accs = pl.make_tile_group(type=acc_type, addrs=0, mutex_ids=ids(24, 4))

            pl.load(x_l1, x, [0, block % splits // 2 * rank])
            for task in pl.range(0, tasks):
                small, acc = small_l1.next(), accs.next()
                pl.load(small, down, [(block * tasks + task) * 2 * k, 0])
                for at in pl.range(0, 2 * k, k):
                    step(l0, acc, x_l1, x_scale, small, scales_l1[0], at, 0, at, 2 * k)
                place = [block % splits * m, (block // splits * tasks + task) * n]
                pl.store(parts, acc, place, phase=pl.STPhase.Final)
            pl.system.sync_all()
            for number in pl.range(0, 4):
                fetch(weights_l1[number], scales_l1[number], up, up_scales, block * panels + number)
            pl.system.sync_all()
            pl.load(x_l1, normed, [0, 0])
            for number in pl.range(0, panels):
                weights, scales, of_x = weights_l1[number % 4], scales_l1[number % 4], number % 4 * k
                for part in pl.range(0, panel // n):
                    step(l0, accs[part], x_l1, x_scale, weights, scales, 0, part * n, of_x, rank)
                    if of_x + k == rank:
                        if number > 3:
                            pl.system.wait_cross_core(pipe=Pipe.FIX, event_id=FREE)
                        pl.move(halves[part], accs[part], acc_to_vec_mode=pl.AccToVecMode.DualModeSplitM)
                        pl.system.set_cross_core(pipe=Pipe.FIX, event_id=READY)
                if number + 4 < panels:
                    fetch(weights, scales, up, up_scales, block * panels + number + 4)
        with pl.section_vector():
            loaded = pl.make_tile_group(type=parts_type, addrs=0x8000, mutex_ids=[0, 1])
            codes = pl.make_tile_group(type=codes_type, addrs=0x1C000, mutex_ids=[2, 3])
            results = pl.make_tile_group(type=result_type, addrs=0x1E000, mutex_ids=[4, 5])
            row, squares = pl.make_tile(row_type, addr=0x22000), pl.make_tile(row_type, addr=0x24000)
            scratch, total = pl.make_tile(parts_type, addr=0x26000), pl.make_tile(sum_type, addr=0x32000)
            by_split = pl.make_tensor(parts, [splits, m * narrow])
            pl.system.sync_all()
            for token in pl.range(pl.get_block_idx(), tokens, 2 * pl.get_block_num()):
                pieces, quantised = loaded.next(), codes.next()
                pl.load(pieces, by_split, [0, token * narrow])
                pl.sum(row, pieces, scratch, dim=1)
                pl.mul(squares, row, row)
                pl.sum(total, squares, scratch, dim=0)
                pl.expand_div(row, row, total, dim=0)
                pl.cast(quantised, row)
                pl.store(normed, quantised, [token, 0])
            pl.system.sync_all()
            for column in pl.range(0, columns, n):
                result = results.next()
                pl.system.wait_cross_core(pipe=Pipe.V, event_id=READY)
                pl.cast(result, halves[column // n % 4])
                if column + panel < columns:
                    pl.system.set_cross_core(pipe=Pipe.V, event_id=FREE)
                pl.store(out, result, [pl.get_subblock_idx() * (m // 2), block * columns + column])

    return projections
