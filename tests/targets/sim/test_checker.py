import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pto_inductor.errors import (
    BoundsError,
    CapacityError,
    DeadlockError,
    KernelError,
    KernelWarning,
    RaceError,
    UninitializedError,
)
from pto_inductor.targets.sim.checker.history import overlap
from pto_inductor.targets.sim.regions import Footprint
from tests.targets.sim.harness import PRODUCT, cube_tiles, run, same, tile, whole

SHAPE = (8, 16)
LOCKED = {"t": tile(SHAPE), "u": tile(SHAPE)}
BARE = {"t": tile(SHAPE, mutex=False), "u": tile(SHAPE, mutex=False)}
LOAD, NEGATE, STORE = "pl.load(t, x, [0, 0])\n", "pl.neg(u, t)\n", "pl.store(out, u, [0, 0])\n"


def tensors(rows=8):
    return {"x": torch.randn(rows, 16), "out": torch.zeros(rows, 16)}


def flag(call, source, target):
    return f"pl.system.sync_{call}(set_pipe=Pipe.{source}, wait_pipe=Pipe.{target}, event_id=0)\n"


def sync(source, target):
    return flag("src", source, target) + flag("dst", source, target)


def event(call, pipe, number=0, mode="INTRA_BLOCK"):
    return f"pl.system.{call}_cross_core(pipe=Pipe.{pipe}, event_id={number}, sync_mode=Mode.{mode})\n"


def mutex(pipe, body):
    which = f"(pipe=Pipe.{pipe}, mutex_id=5)\n"
    return f"pl.system.mutex_lock{which}{body}pl.system.mutex_unlock{which}"


@pytest.mark.parametrize("shuffle", [None, 0, 1])
@pytest.mark.parametrize(
    "body",
    [
        LOAD + sync("MTE2", "V") + NEGATE + sync("V", "MTE3") + STORE,
        LOAD + "pl.system.bar_all()\n" + NEGATE + "pl.system.bar_all()\n" + STORE,
        mutex("MTE2", LOAD) + mutex("V", NEGATE) + mutex("MTE3", STORE),
        LOAD + sync("MTE2", "S") + NEGATE + sync("V", "MTE2") + sync("MTE2", "MTE3") + STORE,
        # A wait holds only its own pipe, so it may be issued before its set.
        flag("dst", "MTE2", "V") + NEGATE + sync("V", "MTE3") + STORE + LOAD + flag("src", "MTE2", "V"),
    ],
    ids=["flags", "barriers", "mutexes", "transitive", "wait first"],
)
def test_ways_to_order_pipes(body, shuffle):
    args = tensors()
    same(run(args, BARE, vector=body, shuffle=shuffle), -args["x"])


def test_a_race_names_both_lines_pipes_bytes_and_the_cure():
    with pytest.raises(RaceError) as caught:
        run(tensors(), BARE, vector=LOAD + NEGATE + sync("V", "MTE3") + STORE)
    for part in (
        LOAD.strip(),
        NEGATE.strip(),
        "pipe MTE2 of vector core 0",
        "pipe V of",
        "0x0 to 0x200 of UB",
    ):
        assert part in caught.value.message
    assert "sync_src(set_pipe=pl.PipeType.MTE2, wait_pipe=pl.PipeType.V" in caught.value.hint


def test_a_shuffled_schedule_shows_the_race_as_a_wrong_answer():
    args = tensors()
    body = LOAD + NEGATE + sync("V", "MTE3") + STORE
    same(run(args, BARE, vector=body, check=False), -args["x"])
    assert run(args, BARE, vector=body, check=False, shuffle=0).isnan().all()


def test_two_loads_into_one_tile_race_even_under_a_mutex():
    with pytest.raises(RaceError, match="bar_mte2"):
        run(tensors(), LOCKED, vector=LOAD + LOAD)
    args = tensors()
    same(run(args, LOCKED, vector=LOAD + "pl.system.bar_mte2()\n" + LOAD + NEGATE + LOAD + STORE), -args["x"])


def test_aliases_race_unless_they_share_a_mutex():
    args, body = tensors(), LOAD + STORE
    same(run(args, {"t": tile(SHAPE), "u": tile(SHAPE, at=0, mutex=0)}, vector=body), args["x"])
    with pytest.raises(RaceError, match="same mutex id"):
        run(args, {"t": tile(SHAPE), "u": tile(SHAPE, at=0)}, vector=body)


def test_a_store_and_a_load_of_one_tensor_race_under_any_name():
    x = torch.randn(SHAPE)
    with pytest.raises(RaceError, match=r"store writes `out`(?s:.*)load reads `x`"):
        run({"x": x, "out": x}, LOCKED, vector="pl.expands(u, 1.0)\n" + STORE + LOAD)


def test_blocks_race_only_where_they_overlap():
    body = """
    pl.set_validshape(u, [8, 4])
    pl.expands(u, pl.get_block_idx() + 1)
    pl.store(out, u, [0, pl.get_block_idx() * step])
    """
    assert run({"out": torch.zeros(SHAPE), "step": 4}, LOCKED, vector=body, blocks=4).all()
    with pytest.raises(RaceError, match=r"block 0(?s:.*)block 1(?s:.*)sync_all"):
        run({"out": torch.zeros(SHAPE), "step": 3}, LOCKED, vector=body, blocks=4)


@pytest.mark.parametrize(
    ("barrier", "blocks"),
    [
        ("pl.system.sync_all(core_type=pl.SyncCoreType.AIV_ONLY)\n", 4),
        (event("set", "MTE3", mode="INTER_BLOCK") + event("wait", "MTE2", mode="INTER_BLOCK"), 4),
        (event("set", "MTE3", mode="INTER_SUBBLOCK") + event("wait", "MTE2", mode="INTER_SUBBLOCK"), 4),
    ],
)
def test_barriers_order_blocks(barrier, blocks):
    first = "me = pl.get_block_idx()\npl.load(t, x, [8 * me, 0])\npl.store(shared, t, [8 * me, 0])\n"
    second = "pl.load(u, shared, [8 * (me ^ 1), 0])\npl.store(out, u, [8 * me, 0])"
    args = tensors(8 * blocks) | {"shared": torch.zeros(8 * blocks, 16)}
    got = run(args, LOCKED, vector=first + barrier + second, blocks=blocks)
    same(got, args["x"].view(-1, 2, 8, 16).flip(1).view(-1, 16))
    with pytest.raises(RaceError):
        run(args, LOCKED, vector=first + second, blocks=blocks)


def test_blocks_that_repeat_one_store_get_only_a_warning():
    args = tensors()
    with pytest.warns(KernelWarning, match="both cores write the same values"):
        same(run(args, LOCKED, vector=LOAD + NEGATE + STORE, blocks=3), -args["x"])


def test_a_barrier_among_more_blocks_than_the_chip_holds_hangs():
    with pytest.raises(DeadlockError, match="at most 64 blocks"):
        run(tensors(), vector="pl.system.sync_all(core_type=pl.SyncCoreType.AIV_ONLY)", blocks=65)


HANDOFF = cube_tiles(32, 32, 32) | {"ub": tile((16, 32))}
SEND = "pl.move(ub, acc, acc_to_vec_mode=pl.AccToVecMode.DualModeSplitM)\n"
TAKE = "pl.store(out, ub, [16 * pl.get_subblock_idx(), 0])\n"


def handoff(cube, vector):
    args = {"a": whole(32, 32), "b": whole(32, 32), "out": torch.zeros(32, 32)}
    same(run(args, HANDOFF, cube=PRODUCT + cube, vector=vector), args["a"].float() @ args["b"].float())


def test_a_buffer_is_reused_only_after_a_backward_event():
    ready, take = SEND + event("set", "FIX"), event("wait", "MTE3") + TAKE
    again = "pl.system.bar_mte3()\n" + take
    handoff(ready + event("wait", "FIX", 1) + ready, take + event("set", "MTE3", 1) + again)
    with pytest.raises(RaceError, match=r"cube core(?s:.*)vector core 0(?s:.*)set_cross_core"):
        handoff(ready + "pl.system.bar_fix()\n" + ready, take + again)


def test_a_tail_from_the_cube_leaves_the_rest_of_the_tile_stale():
    narrower = "pl.system.bar_fix()\npl.set_validshape(acc, [32, 16])\n"
    with pytest.raises(UninitializedError, match="an older result"):
        handoff(SEND + narrower + SEND + event("set", "FIX"), event("wait", "MTE3") + TAKE)


def test_a_wait_on_the_wrong_pipe_orders_nothing():
    with pytest.raises(RaceError, match=r"wait_cross_core\(pipe=pl.PipeType.MTE3"):
        handoff(SEND + event("set", "FIX"), event("wait", "V") + TAKE)


def test_a_unicast_reaches_one_vector_core():
    with pytest.raises(
        DeadlockError, match=r"MTE3 of vector core 1 of block 0 waits for event 0 from the cube"
    ) as caught:
        handoff(
            SEND + event("set", "FIX", mode="UNICAST_BLOCK"),
            event("wait", "MTE3", mode="UNICAST_BLOCK") + TAKE,
        )
    assert "vector core 0 of block 0 has finished" in caught.value.message


def test_the_cube_waits_for_both_vector_cores():
    with pytest.raises(DeadlockError, match="event 3 from vector core 1"):
        handoff(event("wait", "FIX", 3), "if pl.get_subblock_idx() == 0:\n    " + event("set", "V", 3))


def test_two_pipes_may_not_share_an_event_in_no_order():
    with pytest.raises(RaceError, match="can take the wrong signal"):
        handoff(
            SEND + event("set", "FIX") + event("set", "MTE2"),
            event("wait", "MTE3") + TAKE + event("wait", "MTE3"),
        )


def test_too_many_signals():
    with pytest.raises(DeadlockError, match="set twice"):
        run(tensors(), vector=2 * flag("src", "V", "MTE3") + 2 * flag("dst", "V", "MTE3"))
    with pytest.raises(DeadlockError, match="16 times"):
        run(tensors(), cube=16 * event("set", "FIX"), vector=16 * event("wait", "V"))
    with pytest.warns(KernelWarning, match="nothing waits for this signal"):
        run(tensors(), vector=flag("src", "V", "MTE3"))


def test_the_scalar_units_share_a_mailbox():
    cube = 'note = pl.struct("Note", count=n + 1, share=0.5)\npl.ssbuf_store(note, 8)\n' + event("set", "S")
    vector = 'note = pl.struct("Note", count=0, share=0.0)\n{}pl.ssbuf_load(note, 8)\n'
    vector += "out[pl.get_subblock_idx()] = note.count * note.share"
    args = {"out": torch.zeros(2), "n": 6}
    assert run(args, cube=cube, vector=vector.format(event("wait", "S"))).tolist() == [3.5, 3.5]
    with pytest.raises(RaceError, match="SSBuf"):
        run(args, cube=cube, vector=vector.format(""))


SHORT_LOAD = "pl.set_validshape(t, [5, 16])\n" + LOAD


@pytest.mark.parametrize(
    ("body", "origin"),
    [
        (NEGATE, "neg reads a part of `t\\w*` that nothing had written"),
        (LOAD + NEGATE + SHORT_LOAD + NEGATE, "neg reads `t\\w*` outside its valid shape"),
    ],
)
def test_undefined_data_is_traced_from_the_store_to_its_first_reader(body, origin):
    with pytest.raises(UninitializedError, match=f"writes to `out` are undefined(?s:.*){origin}"):
        run(tensors(), LOCKED, vector=body + "pl.add(u, u, 1.0)\n" + STORE)


def test_padding_may_be_read_while_it_reaches_no_result():
    args = tensors()
    same(
        run(args, LOCKED, vector=SHORT_LOAD + NEGATE + "pl.set_validshape(u, [5, 16])\n" + STORE)[:5],
        -args["x"][:5],
    )
    tiles = LOCKED | {"mask": tile((8, 32), "UINT8")}
    masked = "pl.expands(u, 1.0)\npl.lt(mask, u, 0.0)\npl.select(u, mask, t, 2.0, t)\n"
    assert (run(args, tiles, vector=masked + STORE) == 2).all()


def test_poison_passes_through_a_workspace():
    args = tensors() | {"workspace": torch.zeros(SHAPE)}
    there_and_back = SHORT_LOAD + NEGATE + "pl.store(workspace, u, [0, 0])\npl.load(u, workspace, [0, 0])\n"
    same(
        run(args, LOCKED, vector=there_and_back + "pl.set_validshape(u, [5, 16])\n" + STORE)[:5],
        -args["x"][:5],
    )
    with pytest.raises(UninitializedError, match=r"48 of the \[8, 16\] elements"):
        run(args, LOCKED, vector=there_and_back + STORE)


def test_a_scalar_read_of_undefined_data():
    with pytest.raises(UninitializedError, match="reads an undefined value"):
        run(tensors(), LOCKED, vector="out[0, 0] = t[1, 1]")


@pytest.mark.parametrize(
    "body", ["pl.set_validshape(t, [n, 16])", "pl.load(t_group[n], x, [0, 0])", "pl.setval(t, n * 16, 1.0)"]
)
def test_run_time_values_stay_inside_a_tile(body):
    with pytest.raises(BoundsError) as caught:
        run(tensors() | {"n": 9}, LOCKED, vector=body)
    assert caught.value.span.text == body


footprints = st.builds(
    lambda start, length, gap, runs: Footprint(start, length, length + gap, runs),
    *(st.integers(*bounds) for bounds in ((0, 40), (1, 9), (1, 9), (1, 6))),
)


@given(footprints, footprints)
def test_overlap_agrees_with_brute_force(a, b):
    ours, theirs = (
        {f.start + run * f.stride + i for run in range(f.runs) for i in range(f.length)} for f in (a, b)
    )
    shared = overlap(a, b)
    assert bool(shared) == bool(ours & theirs)
    assert not shared or {shared[0], shared[1] - 1} <= ours & theirs


READY, WAIT = event("set", "FIX"), event("wait", "MTE3")
PHASED = PRODUCT.replace("right)\n", "right, phase=pl.AccPhase.Partial)\n")
# Each passes the vendor's front end and its headers' static assertions.
UNSEEN_BY_THE_VENDOR = {
    "a tile past the end of UB": (CapacityError, {"ub": tile((16, 32), at=253_920)}, PRODUCT, TAKE),
    "a tile larger than UB": (CapacityError, {"ub": tile((256, 256))}, PRODUCT, TAKE),
    "a tile past the end of L0A": (
        CapacityError,
        {"left": tile((32, 32), "FP16", "Left", at=64_512)},
        PRODUCT,
        "",
    ),
    "a matmul in the vector section": (KernelError, {}, "", "pl.matmul(acc, left, right)"),
    "an add in the cube section": (KernelError, {}, "pl.add(ub, ub, ub)", ""),
    "no wait_cross_core": (RaceError, {}, PRODUCT + SEND + READY, TAKE),
    "no set_cross_core": (DeadlockError, {}, PRODUCT + SEND, WAIT + TAKE),
    "no sync_dst": (RaceError, BARE, "", "pl.expands(u, 1.0)\n" + flag("src", "V", "MTE3") + STORE),
    "overlapping tiles": (RaceError, {"u": tile(SHAPE, at=0)}, "", "pl.expands(ub, 1.0)\n" + STORE),
    "a K that differs": (
        KernelError,
        {"right": tile((64, 32), "FP16", "Right")},
        "pl.matmul(acc, left, right)",
        "",
    ),
    "an unknown keyword": (KernelError, {}, "", "pl.expands(ub, 1.0, fast=True)"),
    "a valid shape larger than its tile": (BoundsError, {}, "", "pl.set_validshape(ub, [17, 32])"),
    "no AccPhase.Final": (
        DeadlockError,
        {},
        PHASED + "pl.store(out, acc, [0, 0], phase=pl.STPhase.Final)",
        "",
    ),
}


@pytest.mark.parametrize("fault", UNSEEN_BY_THE_VENDOR)
def test_faults_that_the_vendors_tools_accept(fault):
    error, tiles, cube, vector = UNSEEN_BY_THE_VENDOR[fault]
    args = {"a": whole(32, 32), "b": whole(32, 32), "out": torch.zeros(32, 32)}
    with pytest.raises(KernelError) as caught:
        run(args, HANDOFF | tiles, cube=cube, vector=vector)
    assert type(caught.value) is error
