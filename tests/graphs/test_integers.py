"""Integers of every width wrap, divide, compare and convert as in eager, and are stored."""

import pytest
import torch

from tests.graphs.harness import check, compiled, recording

WIDTHS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
TARGETS = {"sim": {"target": "sim"}, "cpu": {"target": "cpu", "preload": 0}}


def whole_range(dtype):
    """The ends of the type's range are among them."""
    limits = torch.iinfo(dtype)
    numbers = torch.randint(limits.min, limits.max, (5, 70), dtype=dtype)
    numbers[1] >>= limits.bits // 2
    numbers[0, :4] = torch.tensor([limits.min, limits.max, 0, 1])
    return numbers


def arithmetic(a, b):
    return a * b + 3 - (a ^ b), torch.where(a < b, -a, b.abs()), (a << 3) | (~b >> 2), a >= b


def division(a, b):
    return a // 7 + b // 8, a % 10 - b % 4, torch.div(a, 6, rounding_mode="trunc") + b.fmod(5)


def casts(a, b):
    return a.float(), a.to(torch.int8) + b.to(torch.int16), a.long() * 5 + b, (a / 3).bfloat16()


@pytest.mark.parametrize("dtype", WIDTHS)
@pytest.mark.parametrize("function", [arithmetic, division, casts])
def test_over_the_whole_range(function, dtype):
    a, b = whole_range(dtype), whole_range(dtype).flip(1)
    for options in TARGETS.values():
        with recording() as run:
            torch.testing.assert_close(compiled(function, **options)(a, b), function(a, b), rtol=0, atol=0)
        assert run.report.kernels and not run.unfused


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64])
def test_shifts_by_a_tensor(dtype):
    def shifts(a, bits):
        return (a >> bits) ^ (a << bits), (a >> (bits & 7)) + (a << (bits & 31))

    a, bits = whole_range(dtype), torch.arange(-3, 67).to(dtype)
    with recording() as run:
        torch.testing.assert_close(compiled(shifts)(a, bits), shifts(a, bits), rtol=0, atol=0)
    assert run.report.kernels and not run.unfused


@pytest.mark.parametrize("target", TARGETS)
def test_floats_become_whole_numbers_and_integers(target):
    def steps(x):
        return x.long(), x.clamp(-128, 127).char(), 1 / x.floor(), 1 / x.ceil(), 1 / x.round(), 1 / x.trunc()

    x = torch.tensor([0.0, 0.4, 0.5, 1.5, 2.5, 8388607.5, 2**23 + 1, 2**31, 3e18])
    x = torch.stack([x, -x])
    with recording() as run:
        torch.testing.assert_close(compiled(steps, **TARGETS[target])(x), steps(x), rtol=0, atol=0)
    assert run.report.kernels and not run.unfused


@pytest.mark.parametrize("target", TARGETS)
def test_an_integer_that_changes_between_calls_may_grow_past_32_bits(target):
    def shifted(positions, offset):
        return (positions + offset) % 1000 * 2

    positions = whole_range(torch.int32).long()
    with recording() as run:
        function = compiled(shifted, dynamic=True, **TARGETS[target])
        for offset in (5, 2**24 + 1, 2**40 + 3):
            assert torch.equal(function(positions, offset), shifted(positions, offset))
    assert len(run.forms) == 3 and not run.unfused


def test_a_division_that_eager_may_refuse_is_left_to_it():
    run = check(lambda a, b: a // b + a * 2, lambda: [torch.randint(1, 99, (5, 70)) for _ in range(2)])
    assert run.unfused == {"floor_divide"}


def test_ranges_of_one_length_keep_their_own_types():
    def both(x):
        return (x[torch.arange(8)] * torch.arange(8.0)).softmax(-1), x * torch.arange(8)

    assert check(both, lambda: (torch.randint(3, (8,)),)).names
