"""The threads' reads, writes and atomic updates of single elements."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pto_inductor.errors import BoundsError
from pto_inductor.ir import scalars
from pto_inductor.ir.nodes import Op, Scalar, TensorRef, TileRef
from pto_inductor.ir.ops.common import scalar_list, tile_ref
from pto_inductor.ir.ops.simt.atomics import container_type
from pto_inductor.ir.types import DType, Pipe
from pto_inductor.targets.sim.memory import Tensor, Tile
from pto_inductor.targets.sim.ops.scalar import element
from pto_inductor.targets.sim.pipes import Site
from pto_inductor.targets.sim.regions import Region
from pto_inductor.targets.sim.simt.functions import operands, result_of
from pto_inductor.targets.sim.simt.threads import Mask, Step, Threads
from pto_inductor.targets.sim.simt.watch import Elements
from pto_inductor.targets.sim.vector.scalars import evaluator


def handle(tensor: TensorRef) -> TensorRef:
    """A view from the pointer's own address, since each thread may add an offset of its own."""
    return TensorRef(tensor.pointer, scalars.ZERO, tensor.dtype, (), ())


def _index(value: Scalar) -> Callable[[Threads], np.ndarray]:
    evaluate = evaluator(scalars.cast(value, DType.INT64))
    return lambda threads: threads.each(evaluate(threads.values))


def _choices(container: TileRef | TensorRef) -> Callable[[Threads, Mask], Iterator[tuple[Any, Mask]]]:
    """Gives each whole tile or tensor that some active threads use, with those threads."""
    if isinstance(container, TensorRef):
        whole = handle(container)
        return lambda threads, active: iter([(threads.containers[whole], active)])
    tiles, index = (
        [TileRef((slot.base or slot,), scalars.ZERO) for slot in container.slots],
        _index(container.index),
    )

    def choose(threads: Threads, active: Mask) -> Iterator[tuple[Any, Mask]]:
        picks = index(threads)
        for pick in np.unique(picks[active]).tolist():
            if not 0 <= pick < len(tiles):
                raise BoundsError(f"index {pick} is outside a tile group of {len(tiles)}")
            yield threads.containers[tiles[pick]], active & (picks == pick)

    return choose


def _element(whole: Tile | Tensor, dtype: DType, place: int) -> Region:
    if not isinstance(whole, Tile):
        return element(whole, place)
    count = whole.type.bytes * 8 // dtype.bits
    if not 0 <= place < count:
        raise BoundsError(f"it is outside the tile `{whole.slot.label}`, which has {count}")
    return whole.bytes_as(dtype, (1, 1), place * dtype.bits // 8)


def _access(op: Op, offset: Scalar, use: Callable[[Threads, Mask, Elements], None]) -> Step:
    container: Any = op.operands["container"]
    dtype, site = container_type(op)[0], Site(op.record.name, op.span, Pipe.V)
    choices, offsets, moved = (
        _choices(container),
        _index(offset),
        _index(container.byte_offset or scalars.ZERO),
    )
    size = dtype.bits // 8

    def run(threads: Threads, active: Mask) -> Mask:
        wanted = offsets(threads) + moved(threads) // size
        for whole, users in choices(threads, active):
            numbers, places = np.flatnonzero(users), wanted[users]
            ends = []
            for end in (places.argmin(), places.argmax()):
                try:
                    ends.append(_element(whole, dtype, int(places[end])))
                except BoundsError as error:
                    message = f"thread {numbers[end]} uses element {places[end]}: {error.message}"
                    raise BoundsError(
                        message, hint="compare the thread's index with the size first"
                    ) from None
            use(threads, users, Elements(site, ends[0], numbers, places - places.min()))
        return active

    return run


def _read(op: Op) -> Step:
    result = result_of(op)

    def use(threads: Threads, users: Mask, elements: Elements) -> None:
        if threads.watch:
            threads.watch.read(elements)
        threads.scatter(result, elements.span[elements.places], users)

    return _access(op, op.operands["offset"], use)  # type: ignore[arg-type]


def _write(op: Op) -> Step:
    given: Any = op.operands["value"]
    value = evaluator(scalars.cast(given, container_type(op)[0]))

    def use(threads: Threads, users: Mask, elements: Elements) -> None:
        values, before = threads.each(value(threads.values))[users], elements.bits()
        elements.span[elements.places] = values
        if (codes := elements.poison()) is not None:
            codes[elements.places] = 0
        after = elements.bits()
        threads.changes += bool((before != after).any())
        if threads.watch:
            threads.watch.write(elements, changed=before != after, lost=values.view(after.dtype) != after)

    return _access(op, op.operands["offset"], use)  # type: ignore[arg-type]


def _flat_offset(op: Op) -> Scalar:
    container = op.operands["container"]
    shape = (
        container.shape
        if isinstance(container, TensorRef)
        else tuple(map(scalars.integer, tile_ref(op, "container").type.shape))
    )
    offset: Scalar = scalars.ZERO
    for index, size in zip(scalar_list(op, "indices"), shape, strict=True):
        offset = scalars.binary("+", scalars.binary("*", offset, size), index)
    return offset


def _in_turn(update: Any, span: np.ndarray, places: np.ndarray, values: list[np.ndarray]) -> np.ndarray:
    """Updates each element by its threads in their order, and gives what each thread found there."""
    if isinstance(update, np.ufunc) and not places.any():
        history = update.accumulate(np.concatenate((span, *values)), dtype=span.dtype)
        span[0] = history[-1]
        return history[:-1]
    found, waiting = np.empty(len(places), span.dtype), np.arange(len(places))
    while waiting.size:
        firsts = np.unique(places[waiting], return_index=True)[1]
        now, waiting = waiting[firsts], np.delete(waiting, firsts)
        found[now] = span[places[now]]
        span[places[now]] = update(found[now], *(each[now] for each in values))
    return found


def _atomic(op: Op) -> Step:
    inputs = operands(op, container_type(op)[0])

    def use(threads: Threads, users: Mask, elements: Elements) -> None:
        if threads.watch:
            threads.watch.update(elements)
        values, before = [each[users] for each in inputs(threads)], elements.bits()
        found = _in_turn(op.record.meaning, elements.span, elements.places, values)
        threads.changes += bool((before != elements.bits()).any())
        if op.results:
            threads.scatter(result_of(op), found, users)

    return _access(op, _flat_offset(op), use)


def _valid_shape(op: Op) -> Step:
    tile, axis = tile_ref(op, "tile"), op.options["axis"]
    tiles, index = [TileRef((slot,), scalars.ZERO) for slot in tile.slots], _index(tile.index)

    def run(threads: Threads, active: Mask) -> Mask:
        sizes = np.array([threads.valid[each][axis] for each in tiles], np.int64)
        threads.assign(result_of(op), sizes.take(index(threads), mode="clip"), active)
        return active

    return run


EXECUTORS = {"getval": _read, "setval": _write, "simt.atomic": _atomic, "valid_shape": _valid_shape}
