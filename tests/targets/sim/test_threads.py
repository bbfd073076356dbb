import re

import pytest
import torch

import pto_inductor
from pto_inductor.errors import KernelError, KernelWarning, RevisionWarning
from pto_inductor.ir.printer import to_source
from pto_inductor.language import load_module
from pto_inductor.targets.settings import Settings
from tests.language.support import kernel, module

PARAMS = "x: pl.Tensor[[pl.DYNAMIC], pl.DT_INT32], out: pl.Tensor[[pl.DYNAMIC], pl.DT_INT32]"
TILE = 'pl.make_tile_group(type=kind(1, 128, pl.DT_INT32), addrs=0, mutex_ids="auto", depth=1).current()'


def threads(body, count=64, before="", after=""):
    lines = "".join(f"    {line}\n" for line in ["t = pl.simt.linear_thread_idx()", *body.split("\n")])
    function = f'@pl.vector_function(mode="simt", max_threads=2048)\ndef work(x, out, shared):\n{lines}'
    return kernel(f"shared = {TILE}\n{before}\nwork[{count}](x, out, shared)\n{after}", PARAMS, function)


def run(body, x=range(64), size=64, blocks=1, **options):
    """What the threads leave in `out`, which starts as zeros. Their printed source must agree."""
    x, written = torch.tensor(list(x), dtype=torch.int32), threads(body, **options)
    outs = torch.zeros(2, size, dtype=torch.int32)
    written[None, blocks](x.clone(), outs[0])
    load_module(to_source(written.parse()), Settings("sim")).kernel[None, blocks](x.clone(), outs[1])
    assert torch.equal(outs[0], outs[1])
    return outs[0].tolist()


def test_threads_have_three_axes():
    body = "i = pl.simt.thread_idx()\nout[t] = i.x + 10 * i.y + 100 * i.z + 1000 * pl.simt.block_dim().y"
    expected = [3000 + x + 10 * y + 100 * z for z in range(2) for y in range(3) for x in range(5)]
    assert run(body, size=30, count="5, 3, 2") == expected


def test_each_thread_takes_its_own_path():
    body = """n = x[t]
if n == 7:
    return
steps = 0
while n > 1:
    n = n // 2 if n % 2 == 0 else 3 * n + 1
    steps += 1
for i in pl.range(t % 5, t):
    if i % 3 == 0:
        continue
    if i > 20:
        break
    steps += 100 * i
out[t] = steps"""

    def expected(t):
        n, steps = t, 0
        while n > 1:
            n, steps = n // 2 if n % 2 == 0 else 3 * n + 1, steps + 1
        return 0 if t == 7 else steps + sum(100 * i for i in range(t % 5, min(t, 21)) if i % 3)

    assert run(body) == [expected(t) for t in range(64)]


def test_each_thread_has_its_own_struct():
    body = 's = pl.struct("S", v=[0, 0, 0])\ns.v[t % 3] = t\nout[t] = s.v[0] + 100 * s.v[(t + 1) % 2 + 1]'
    out = torch.zeros(6, dtype=torch.int32)
    threads(body, count=6)[None, 1](out, out)
    assert out.tolist() == [0, 100, 200, 3, 0, 0]


def test_a_reduction_in_a_shared_tile():
    body = """shared[0, t] = x[t]
for level in pl.range(6):
    pl.simt.syncthreads()
    half = 32 >> level
    if t < half:
        shared[0, t] += shared[0, t + half]
pl.simt.syncthreads()
out[t] = shared[0, 0]"""
    assert run(body) == [sum(range(64))] * 64


@pytest.mark.parametrize(
    ("body", "error", "words"),
    [
        ("shared[0, t] = t\nout[t] = shared[0, 63 - t]", "RaceError", "63 writes(.|\n)*thread 0 reads"),
        ("v = x[(t + 1) % 64]\nx[t] = v", "RaceError", "reads `x`(.|\n)*writes `x`"),
        ("v = x[0]\nif t == 63:\n    x[0] = v + 1", "RaceError", "reads `x`"),
        ("out[0] += t", "RaceError", "syncthreads"),
        ("out[t // 2] = t", "RaceError", "writes `out`"),
        ("pl.simt.atomic_max(x[0], t)\nout[t] = x[0]", "RaceError", "updates `x`"),
        ("if t == 0:\n    out[0] = 5\npl.simt.atomic_add(out[0], 1)", "RaceError", "updates `out`"),
        ("if t < 40:\n    pl.simt.syncthreads()", "DeadlockError", "24 of 64 threads(.|\n)*thread 40"),
        ("while x[t] > 0:\n    pass", "DeadlockError", "never ends"),
        ("out[t + 1] = 1", "BoundsError", "thread 63 uses element 64"),
        ("shared[1, t] = 1", "BoundsError", "outside the tile `shared`"),
        ("out[t] = shared[0, t]", "UninitializedError", "undefined"),
    ],
)
def test_a_fault_of_threads_is_found(body, error, words):
    with pytest.raises(getattr(pto_inductor, error), match=words) as caught:
        run(body)
    assert caught.value.span.text in body


def test_threads_may_all_write_one_value():
    assert run("out[0] = 7", size=1) == [7]


def test_threads_race_with_a_load_that_nothing_orders():
    racing = threads(
        "out[t] = shared[0, t]",
        before="shared = pl.make_tile(kind(1, 64, pl.DT_INT32), addr=1024)\npl.load(shared, x, [0])",
    )
    with pytest.raises(pto_inductor.RaceError, match="pipe V"):
        racing[None, 1](*torch.ones(2, 64, dtype=torch.int32))


def test_threads_of_two_blocks_race():
    with pytest.raises(pto_inductor.RaceError, match="block 1"):
        run("out[3 * t] = pl.simt.block_idx().x", size=192, blocks=2)


LAST_ONE_SUMS = """i = pl.simt.block_idx().x * 64 + t
x[i] = i + 1
FENCE
if pl.simt.atomic_add(out[1], 1) == 64 * pl.simt.grid_dim().x - 1:
    total = 0
    for j in pl.range(x.shape[0]):
        total += x[j]
    out[0] = total"""


@pytest.mark.parametrize(
    ("fence", "blocks", "is_enough"),
    [
        ("threadfence_block", 1, True),
        ("threadfence", 3, True),
        ("lane_id", 1, False),
        ("threadfence_block", 3, False),
    ],
)
def test_a_fence_and_an_atomic_publish_a_write(fence, blocks, is_enough):
    body, count = LAST_ONE_SUMS.replace("FENCE", f"pl.simt.{fence}()"), 64 * blocks
    if is_enough:
        assert run(body, [0] * count, 2, blocks) == [count * (count + 1) // 2, count]
    else:
        with pytest.raises(pto_inductor.RaceError):
            run(body, [0] * count, 2, blocks)


@pytest.mark.parametrize("target", ["out[x[t] % 5]", "out, [x[t] % 5]"])
def test_a_histogram_across_blocks(target):
    assert run(f"pl.simt.atomic_add({target}, 1)", size=5, blocks=3) == [39, 39, 39, 39, 36]


@pytest.mark.parametrize("bins", [1, 3])
@pytest.mark.parametrize(
    ("call", "update"),
    [
        ("add(E, v)", lambda old, v: old + v),
        ("sub(E, v)", lambda old, v: old - v),
        ("max(E, v)", max),
        ("min(E, v)", min),
        ("and(E, v)", lambda old, v: old & v),
        ("or(E, v)", lambda old, v: old | v),
        ("xor(E, v)", lambda old, v: old ^ v),
        ("exch(E, v)", lambda old, v: v),
        ("cas(E, 9, v)", lambda old, v: v if old == 9 else old),
        ("inc(E, 11)", lambda old, v: 0 if old >= 11 else old + 1),
        ("dec(E, 4)", lambda old, v: 4 if old == 0 or old > 4 else old - 1),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_an_atomic_gives_the_old_value(call, update, bins):
    cells, olds = [9] * bins, []
    for t in range(20):
        olds.append(cells[t % bins])
        cells[t % bins] = update(olds[-1], 5 * t + 3) % 2**32
    call = call.replace("E", f"pl.make_tensor(out, [23], dtype=pl.DT_UINT32)[20 + t % {bins}]")
    body = f"if t < {bins}:\n    out[20 + t] = 9\npl.simt.syncthreads()\nv = 5 * t + 3\n"
    body += f"out[t] = pl.simt.atomic_{call}"
    assert [each % 2**32 for each in run(body, size=20 + bins, count=20)] == olds + cells


def test_a_lock_of_compare_and_swap():
    body = """done = False
while not done:
    if pl.simt.atomic_cas(out[1], 0, 1) == 0:
        out[0] += t
        pl.simt.threadfence_block()
        pl.simt.atomic_exch(out[1], 0)
        done = True"""
    assert run(body, size=2, count=70) == [sum(range(70)), 0]


def of_lane(thread, warp):
    return thread if thread in warp else -1


def signed(bits):
    return bits - 2**32 * (bits >= 2**31)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("lane_id()", lambda t, warp: t % 32),
        ("lanemask_lt()", lambda t, warp: 2 ** (t % 32) - 1),
        ("lanemask_ge()", lambda t, warp: -(2 ** (t % 32))),
        ("warp_active_mask()", lambda t, warp: signed(sum(1 << u % 32 for u in warp))),
        ("warp_ballot(v % 2)", lambda t, warp: signed(sum(u % 2 << u % 32 for u in warp))),
        ("warp_any(v > 35)", lambda t, warp: t >= 32),
        ("warp_all(v != 9 and v != 33)", lambda t, warp: t < 32),
        ("warp_reduce_add(v)", lambda t, warp: sum(warp)),
        ("warp_reduce_min(v)", lambda t, warp: min(warp)),
        ("warp_reduce_max(v)", lambda t, warp: max(warp)),
        ("warp_shfl(v, 10, 8)", lambda t, warp: t // 8 * 8 + 2),
        ("warp_shfl_up(v, 3, width=16)", lambda t, warp: of_lane(t - 3 * (t % 16 >= 3), warp)),
        ("warp_shfl_down(v, 2, 8)", lambda t, warp: of_lane(t + 2 * (t % 8 < 6), warp)),
        ("warp_shfl_xor(v, 5)", lambda t, warp: of_lane(t ^ 5, warp)),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_warp_op_sees_the_active_lanes(call, expected):
    active = [t for t in range(48) if t not in (0, 9)]
    out = run(f"v = x[t]\nif t != 0 and t != 9:\n    out[t] = pl.simt.{call}", count=48)
    assert [out[t] for t in active] == [
        expected(t, [u for u in active if u // 32 == t // 32]) for t in active
    ]


GROUPS = {
    "tiled_partition(tiled_partition(block, 16), x[0] + 4)": lambda t: [
        u for u in range(64) if u // 4 == t // 4
    ],
    "binary_partition(tiled_partition(block, 32), t % 3 == 0)": lambda t: [
        u for u in range(64) if u // 32 == t // 32 and (u % 3 == 0) == (t % 3 == 0)
    ],
    "coalesced_threads()": lambda t: [u for u in range(64) if u // 32 == t // 32],
}


@pytest.mark.parametrize("group", GROUPS)
def test_a_group_within_a_warp(group):
    methods = [
        "thread_rank()",
        "size()",
        "shfl(t, 5)",
        "shfl_up(t, 2)",
        "shfl_down(t, 1)",
        "ballot(t % 5 == 0)",
    ]
    methods += ["any(t == 7)", "all(t != 7)"]
    body = "block = pl.simt.this_thread_block()\ng = " + re.sub(r"(\w+\()", r"pl.simt.\1", group)
    body += "".join(f"\nout[{len(methods)} * t + {i}] = g.{method}" for i, method in enumerate(methods))
    expected = []
    for t in range(64):
        members = GROUPS[group](t)
        rank, ballot = members.index(t), sum((u % 5 == 0) << i for i, u in enumerate(members))
        expected += [rank, len(members), members[5 % len(members)], members[rank - 2 * (rank >= 2)]]
        expected += [[*members, t][rank + 1], signed(ballot), 7 in members, 7 not in members]
    assert run(body, size=len(expected)) == expected


def test_a_groups_barrier_orders_only_its_warp():
    body = "g = pl.simt.tiled_partition(pl.simt.this_thread_block(), 32)\nshared[0, t] = t\ng.sync()\n"
    assert run(body + "out[t] = shared[0, t ^ 31] + g.meta_group_size()") == [(t ^ 31) + 2 for t in range(64)]
    with pytest.raises(pto_inductor.RaceError):
        run(body + "out[t] = shared[0, t ^ 32]")


def test_the_grid_as_a_group():
    body = "g = pl.simt.this_grid()\nout[g.thread_rank()] = g.size() + 100 * g.block_rank()"
    assert run(body, size=6, blocks=3, count=2) == [6, 6, 106, 106, 206, 206]


GRID = """
@pl.jit(mode="simt", max_threads=12)
def places(out: pl.Tensor[[pl.DYNAMIC, 12], pl.DT_INT64], skipped: pl.DT_INT64):
    block, grid, t = pl.simt.block_idx(), pl.simt.grid_dim(), pl.simt.linear_thread_idx()
    if t == skipped:
        return
    out[(block.z * grid.y + block.y) * grid.x + block.x, t] = block.x + 100 * block.y + 10000 * block.z + 1
"""


@pytest.mark.parametrize("target", ["sim", "cpu"])
@pytest.mark.parametrize(("grid", "shape"), [(70, (70, 1, 1)), ((5, 7, 3), (5, 7, 3))])
def test_a_simt_kernel_runs_every_thread_block(grid, shape, target):
    x, y, z = shape
    rows = [i + 100 * j + 10000 * k + 1 for k in range(z) for j in range(y) for i in range(x)]
    out = torch.zeros(len(rows), 12, dtype=torch.int64)
    module(GRID, target).places[None, grid, (4, 3)](out, skipped=5)
    assert torch.equal(out, torch.tensor(rows)[:, None] * (torch.arange(12) != 5))


@pytest.mark.parametrize(
    ("shape", "words"), [((1, 13), "max_threads"), (4, r"places\[grid, threads\]"), ((0, 4), "the grid must")]
)
def test_a_simt_kernel_refuses_a_wrong_launch(shape, words):
    with pytest.raises(KernelError, match=words):
        module(GRID).places[shape](torch.zeros(1, 12, dtype=torch.int64), 0)


@pytest.mark.parametrize(
    ("body", "after", "words"),
    [
        ("pl.simt.atomic_add(t, 1)", "", "needs an element"),
        ("pl.simt.atomic_add(out[0], 0.5)", "", "not an integer"),
        ("pl.simt.atomic_inc(out[0], 4)", "", "UINT32, UINT64, not INT32"),
        ("pl.simt.atomic_add(shared[0], 1)", "", "needs 2 indices"),
        ("out[t] = pl.simt.exp(t)", "", "pl.simt.cast"),
        ("out[t] = pl.simt.warp_shfl(t, 0, 12)", "", "power of two"),
        ("out[t] = pl.simt.bitcast(t, pl.DT_FP16)", "", "UINT32 to FP16"),
        ("pl.simt.this_grid().sync()", "", "the vendor has"),
        ("work[2](x, out, shared)", "", "cannot launch"),
        ("pass", "pl.simt.syncthreads()", "only be used in a SIMT function"),
        ("pass", "work(x, out, shared)", r"work\[threads\]"),
        ("pass", "work[2049](x, out, shared)", "max_threads"),
        ("pass", "work[x.shape[0]](x, out, shared)", "constants"),
        ("pass", "kind[4](x)", "cannot be launched"),
    ],
)
def test_a_misuse_is_named(body, after, words):
    with pytest.raises(KernelError, match=words):
        threads(body, after=after).parse()


@pytest.mark.filterwarnings("error")
def test_threads_take_the_end_of_ub():
    high = "high = pl.make_tile(kind(1, 64), addr=216 * 1024 - {})\npl.expands(high, 0.0)"
    threads("pass", before=high.format(256)).parse()
    kernel(high.format(0), PARAMS).parse()
    with pytest.warns(KernelWarning, match="`high` ends past 0x36000"):
        threads("pass", before=high.format(224)).parse()


def test_the_snapshots_launch_still_runs_with_a_warning():
    with pytest.warns(RevisionWarning, match=r"function\[threads\]"):
        out = run(
            "out[t] += 1", size=4, count=2, after="pl.simt.launch(work, threads=4, args=(x, out, shared))"
        )
    assert out == [2, 2, 1, 1]
