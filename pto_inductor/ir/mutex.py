"""`auto_mutex`: says which tiles' mutexes each op holds while it runs."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from pto_inductor.ir.nodes import Body, Kernel, Op, Statement, TileRef, VectorFunction
from pto_inductor.ir.ops import pipe_of
from pto_inductor.ir.rewrite import rewrite, tiles_of
from pto_inductor.ir.types import Space


def insert_mutexes(kernel: Kernel) -> Kernel:
    """Like the vendor's, this does no analysis: readers and writers alike lock every tile that they name."""
    return replace(kernel, body=rewrite(kernel.body, _with_locks)) if kernel.auto_mutex else kernel


def _with_locks(statement: Statement) -> Body:
    if isinstance(statement, VectorFunction):
        # The function is one instruction, so the ops inside it take no locks of their own.
        body = rewrite(
            statement.body, lambda inner: (replace(inner, locks=()) if isinstance(inner, Op) else inner,)
        )
        return (replace(statement, body=body, locks=_lockable(statement.tiles)),)
    if not isinstance(statement, Op) or pipe_of(statement) is None:
        return (statement,)
    positional = {param.name for param in statement.record.params if not param.keyword_only}
    tiles = [tile for name, tile in tiles_of(statement) if name in positional]
    phase = statement.options.get("phase")
    if phase is not None and phase.name != "Unspecified":  # the unit flag guards the accumulator instead
        tiles = [tile for tile in tiles if tile.type.space is not Space.Acc]
    return (replace(statement, locks=_lockable(tiles)),)


def _lockable(tiles: Iterable[TileRef]) -> tuple[TileRef, ...]:
    return tuple(dict.fromkeys(tile for tile in tiles if any(slot.mutex_ids for slot in tile.slots)))
