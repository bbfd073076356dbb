"""`pl.system`: synchronisation between pipes and between cores, and the few control registers."""

from __future__ import annotations

from collections.abc import Callable

from pto_inductor import chip
from pto_inductor.ir.nodes import Op
from pto_inductor.ir.ops.common import constant, option, require, scalar, scalars
from pto_inductor.ir.ops.enums import CacheLine, CrossCoreSyncMode, DcciDst, SyncAllMode, SyncCoreType
from pto_inductor.ir.ops.record import Access, Kind, OpRecord, Param
from pto_inductor.ir.types import Pipe


def _check_id(op: Op, name: str, count: int) -> None:
    value = constant(op.operands[name])
    require(op, value is None or 0 <= value < count, f"{name} must be in [0, {count}), not {value}")


def _check_flag(op: Op) -> None:
    _check_id(op, "event_id", chip.PIPE_FLAG_IDS)
    pipes = (op.options["set_pipe"], op.options["wait_pipe"])
    require(op, Pipe.ALL not in pipes, "a flag joins two single pipes", "use pl.system.bar_all()")


def _check_sync_all(op: Op) -> None:
    soft = op.options["mode"] is SyncAllMode.SOFT
    require(op, soft == bool(op.operands.get("workspaces")), "takes workspaces in SOFT mode, and only then")


def _pipe_named(name: str) -> Callable[[Op], Pipe]:
    return lambda op: op.options[name]


def _flag(name: str, summary: str, form: str, pipe: str) -> OpRecord:
    params = (option("set_pipe", Pipe), option("wait_pipe", Pipe), scalar("event_id", keyword_only=True))
    return OpRecord(f"system.{name}", summary, form, params, _pipe_named(pipe), check=_check_flag)


def _cross_core(name: str, summary: str) -> OpRecord:
    mode = option("sync_mode", CrossCoreSyncMode, default=CrossCoreSyncMode.INTRA_BLOCK)
    return OpRecord(
        f"system.{name}",
        summary,
        name,
        (option("pipe", Pipe), scalar("event_id", keyword_only=True), mode),
        _pipe_named("pipe"),
        check=lambda op: _check_id(op, "event_id", chip.CROSS_CORE_IDS),
    )


def _mutex(name: str, summary: str) -> OpRecord:
    hints = (option("mode", default=0), option("max_mutex_id", default=2), option("mutex_ids", default=None))
    return OpRecord(
        f"system.{name}",
        summary,
        name,
        (option("pipe", Pipe), scalar("mutex_id", keyword_only=True), *hints),
        _pipe_named("pipe"),
        check=lambda op: _check_id(op, "mutex_id", chip.MUTEX_IDS),
    )


def _barrier(pipe: Pipe) -> OpRecord:
    which = "every pipe of this core" if pipe is Pipe.ALL else f"pipe {pipe.name}"
    summary = f"Finish the earlier work of {which} before any later work starts there."
    return OpRecord(f"system.bar_{pipe.name.lower()}", summary, "barrier", (), pipe)


RECORDS = (
    _flag("sync_src", "Set a flag once the earlier work of `set_pipe` has finished.", "set_flag", "set_pipe"),
    _flag("sync_dst", "Hold `wait_pipe` until the flag is set, then clear it.", "wait_flag", "wait_pipe"),
    _cross_core("set_cross_core", "Signal other cores once the earlier work of `pipe` has finished."),
    _cross_core("wait_cross_core", "Hold `pipe`, and no other, until the signal has come."),
    _mutex("mutex_lock", "Hold `pipe` until every earlier holder of the mutex has released it."),
    _mutex("mutex_unlock", "Release the mutex once the earlier work of `pipe` has finished."),
    *map(_barrier, (Pipe.M, Pipe.MTE1, Pipe.MTE2, Pipe.MTE3, Pipe.FIX, Pipe.ALL)),
    OpRecord(
        "system.sync_all",
        "A barrier among all cores of the launch, or among all those of one kind.",
        "sync_all",
        (
            scalars("workspaces", default=None),
            option("core_type", SyncCoreType, default=SyncCoreType.MIX),
            option("mode", SyncAllMode, default=SyncAllMode.HARD),
        ),
        Pipe.ALL,
        check=_check_sync_all,
    ),
    OpRecord(
        "system.dcci",
        "Write back and drop the scalar unit's cached copy of memory. That cache is not modelled.",
        "hint",
        (
            Param("target", (Kind.TENSOR, Kind.TILE), Access.NONE),
            Param("offset", (Kind.SCALAR, Kind.SCALARS), default=None),
            option("cache_line", CacheLine, default=CacheLine.ENTIRE_DATA_CACHE),
            option("dst", DcciDst, default=DcciDst.AUTO),
        ),
        None,
    ),
    OpRecord(
        "system.set_mm_layout_transform",
        "Choose the order in which the cube walks the accumulator. Values do not change.",
        "hint",
        (option("enabled", (False, True)),),
        None,
    ),
    # Every Tile op of this chip makes its own mask from the valid shape.
    *(
        OpRecord(name, f"{summary} Tile ops ignore it on this chip.", "hint", params, None)
        for name, summary, params in (
            ("set_mask_count", "Read the vector mask as a count of elements.", ()),
            ("set_mask_norm", "Read the vector mask as one bit per element.", ()),
            ("reset_mask", "Set every bit of the vector mask.", ()),
        )
    ),
    OpRecord(
        "set_vec_mask",
        "Set the 128-bit vector mask, which `vf.get_mask_spr` reads. Tile ops ignore it on this chip.",
        "set_vec_mask",
        (scalar("mask_high"), scalar("mask_low")),
        None,
    ),
)
