"""A batch must give the bytes, the poison and the footprint that running in order gives."""

import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.targets.sim.vector.running import Function

REGISTERS = ("a", "b", "c", "d")
MASKS = ("every", "every", "some", "varying")


def statement(pick, counters):
    def row():
        terms = [f"{counter} * {pick.choice([0, 1, 1, 2, 5])}" for counter in counters]
        return " + ".join([*terms, str(pick.randrange(4)), *pick.choice([[], [], ["walked % 8"]])])

    target, x, y = (pick.choice(REGISTERS) for _ in range(3))
    mask, tile = pick.choice(MASKS), pick.choice(["source", "source", "out"])
    merging = pick.choice(["", ", mode=pl.MergeMode.MERGING"])
    folds = f"total = vf.{pick.choice(['add', 'add', 'max'])}(total, {x}, {mask}{merging})"
    return pick.choice(
        [
            f"{target} = vf.load_align({tile}, ({row()}) * {pick.choice([8, 64, 64])})",
            f"{target} = vf.load_align(source, ({row()}) * 64)",
            f"{target} = vf.load_align(source, {row()}, dist=pl.LoadDist.BRC)",
            f"{target} = vf.load_align(source, 8, post_update=True)",
            f"{target} = vf.{pick.choice(['add', 'min'])}({x}, {y}, {mask}{merging})",
            f"{target} = vf.adds({x}, {row()}, {mask})",
            f"{target} = vf.mul_add_dst({x}, {y}, {mask})",
            f"{target} = vf.reduce_sum({x}, {mask})",
            f"{target} = vf.select({x}, total, {mask})",
            folds,
            folds,
            f"varying = vf.update_mask(({row()}) * 5)",
            f"varying = vf.gt({x}, {y}, every)",
            f"walked = walked + {pick.choice(['1', 'walked % 3', *counters])}",
            f"vf.store_align(out + ({row()}) * {pick.choice([8, 64, 64])}, {x}, {mask}); vf.mem_bar()",
            f"vf.store_align(tail, {x}, {mask}, 8, post_update=True)",
        ]
    )


def block(pick, counters):
    lines = []
    for _ in range(pick.randint(1, 6)):
        kind = pick.random()
        if len(counters) < 2 and kind < (0.2 if counters else 0.7):
            counter = "ij"[len(counters)]
            stop = pick.choice([0, 1, 2, 3, 3, 4, 4, *counters])
            lines += [f"for {counter} in pl.range(0, {stop}):", *indented(block(pick, [*counters, counter]))]
        elif counters and kind > 0.92:
            lines += [f"if {pick.choice([*counters, 'walked'])} < 2:", f"    {statement(pick, counters)}"]
        else:
            lines.append(statement(pick, counters))
    return lines


def indented(lines):
    return [f"    {line}" for line in lines]


def program(seed):
    names = [*REGISTERS, "total"]
    start = ["walked = 0", "some = vf.update_mask(40)", "varying = vf.update_mask(9)"]
    start += [f"{name} = vf.load_align(source, {number * 64})" for number, name in enumerate(names)]
    end = [f"vf.store_align(final + {number * 64}, {name}, every)" for number, name in enumerate(names)]
    end += ["a = vf.full(walked, varying, dtype=pl.DT_FP32)", "vf.store_align(final + 320, a, every)"]
    return "\n".join([*start, *block(random.Random(seed), []), *end])


def compare(seed):
    data = np.random.default_rng(seed).standard_normal((4, 4096)).astype(np.float32)
    function = Function(program(seed), source=data[0], out=data[1], tail=data[2], final=data[3])
    outcomes = []
    for batch in (False, True):
        tiles = function.run(batch, poisoned=[("source", slice(seed % 700, None, 997))])
        outcomes.append((tiles, function.undefined, function.reads, function.writes))
    np.testing.assert_equal(outcomes[1], outcomes[0], err_msg=program(seed))


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.filterwarnings("ignore:later PyPTO does not have a scalar")
def test_random_functions(seed):
    compare(seed)


def test_a_softmax_loop_runs_as_one_batch():
    """Its total is summed in the loop's order, and its pointer is known for every iteration."""
    body = """
        total = vf.full(0.0, dtype=pl.DT_FP32)
        for row in pl.range(0, 64):
            x = vf.load_align(source, row * 64)
            x = vf.exp(x, every)
            total = vf.add(total, x, every)
            vf.store_align(source, x, every, 64, post_update=True)
        vf.store_align(out, total, every)
    """
    source = np.random.default_rng(0).standard_normal((64, 64)).astype(np.float32)
    function = Function(body, source=source, out=source[0])
    tiles = function.run()
    assert not function.compiled.in_order
    assert_array_equal(tiles["source"], np.exp(source))
    assert_array_equal(tiles["out"], sum(np.exp(source)))
