"""Which value to store, where the reader cannot take all of a region."""

from __future__ import annotations

from collections.abc import Mapping

from pto_inductor.lowering.expr import Expr, find
from pto_inductor.lowering.sizes import at_most
from pto_inductor.lowering.values import Pointwise, Rank, Value, is_view
from pto_inductor.scheduler.recognition.feeds import Made
from pto_inductor.scheduler.recognition.places import Place
from pto_inductor.scheduler.recognition.region import Region


def computing(region: Region, factor: Value) -> list[Value]:
    """The members that a factor is computed by."""
    found = [factor]
    for value in found:
        found += [each for each in value.sources if value in region.members and each not in found]
    return found


def first_computed(region: Region, value: Value) -> Value:
    while is_view(value) and value.source in region.members:
        value = value.source
    return value


def between(region: Region, first: Value | None, second: Value) -> Value:
    """What to store of two reductions. If one follows the other, the narrowest value on the way."""
    path = [first] if first else []
    while path and len(path[-1].users) == 1 and path[-1].users[0] in region.members:
        if not (is_view(path[-1].users[0]) or isinstance(path[-1].users[0], Pointwise)):
            break
        path += path[-1].users
    stored = [each for each in path if each.node and not is_view(each) and each.numel == path[0].numel]
    if not stored or first not in computing(region, second) or stored[-1].numel != second.source.numel:
        return second
    return min(reversed(stored), key=lambda each: each.dtype.itemsize)


def last_of_ranks(region: Region, rank: Rank) -> Value:
    """What to store of a top-k: its kernel also takes what needs nothing else, like renormalising."""
    following: list[Value] = [rank]
    for each in region.ordered(Value):
        if each.sources and all(source in following for source in each.sources):
            following += [each] * (each.order > rank.order and each not in region.roots)
    alike = (each for each in following if each.node and each.shape == rank.shape and not is_view(each))
    return [rank, *alike][-1]


def packed_beside(region: Region, readings: Mapping[Value, Mapping[Place, Expr]], made: Made) -> Value | None:
    """Zero points that are themselves unpacked. They are few, so to store them costs little."""
    beside = set(find([made.formula], "load")) - {made.main}
    for each in reversed(region.ordered(Pointwise)):
        read = readings.get(each, {}).values()
        is_unpacked = find(read, "shift_right") and beside.issuperset(find(read, "load"))
        if each.node and is_unpacked and at_most(each.numel, made.value.numel):
            return each
    return None
