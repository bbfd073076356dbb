"""C++ for one vector function."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping

from pto_inductor.chip import DATA_BLOCK_BYTES, REGISTER_BYTES
from pto_inductor.ir import nodes
from pto_inductor.ir.nodes import (
    Assign,
    Body,
    Const,
    Op,
    Register,
    RegisterKind,
    Scalar,
    Slot,
    Statement,
    TileRef,
    Var,
    VectorFunction,
)
from pto_inductor.ir.ops.common import tile_ref
from pto_inductor.ir.ops.vf.addressing import assigned, resolve_addresses, variables
from pto_inductor.ir.ops.vf.common import dtype_of, is_mask, lane_bytes, sources
from pto_inductor.ir.ops.vf.enums import DuplicatePos
from pto_inductor.ir.ops.vf.lanes import active_lanes
from pto_inductor.targets.cpu.code import (
    element_type,
    emit_assign,
    emit_control,
    expression,
    mentions,
    name_of,
    scalar_type,
    unsupported,
)
from pto_inductor.targets.cpu.operands import Context
from pto_inductor.targets.cpu.vector import across, passes
from pto_inductor.targets.cpu.vector.passes import (
    MASK_MAKERS,
    Uses,
    keeps_destination,
    mask_size,
    registers_read,
    registers_written,
)
from pto_inductor.targets.cpu.vector.prefetches import plan_prefetches
from pto_inductor.targets.cpu.vector.runs import (
    Run,
    broadcast_source,
    inputs_of,
    is_transfer,
    moved_bytes,
    runs_of,
    width,
)
from pto_inductor.targets.cpu.vector.strip import Prepared
from pto_inductor.targets.cpu.vector.versions import Reach, Versions
from pto_inductor.targets.settings import Unsupported

WindowKey = tuple[tuple[Slot, ...], Scalar]


def window_key(op: Op) -> WindowKey:
    tile = tile_ref(op, "tile")
    return tile.slots, tile.index


def simplified(function: VectorFunction) -> Body:
    if function.threads:
        raise Unsupported(f"cpu does not compile SIMT functions ({function.span})")
    body = resolve_addresses(function).body
    for statement in nodes.walk(body):
        if isinstance(statement, nodes.Jump):
            raise Unsupported(
                f"cpu does not compile `{statement.kind}` in a vector function ({statement.span})"
            )
        if isinstance(statement, Op):
            _require_supported(statement)
    return passes.pack_while_storing(passes.split_registers(body))


def emit_function(context: Context, function: VectorFunction, following: Iterable[Statement]) -> None:
    code, body = context.code, simplified(function)
    code.blame(function)
    with code.block("[&]() NOINLINE", "();"):
        writer = Function(context, body, plan_prefetches(context, body, following))
        writer.emit_scalars(function, "this->")
        windows: dict[WindowKey, str] = {}
        transfers, changed = list(filter(is_transfer, writer.ops)), assigned(body)
        # Those that are written come first, since writing can move a buffer.
        for op in sorted(transfers, key=lambda op: op.record.form == "vf.load"):
            if changed.intersection(variables(tile_ref(op, "tile").index)):
                unsupported(op, "on a slot that is picked inside the vector function")
            if window_key(op) not in windows:
                windows[window_key(op)] = code.let("tile", _window(context, op, transfers))
        writer.emit_ops(windows)
        for key in dict.fromkeys(window_key(op) for op in transfers if _renews(context, op, transfers)):
            code.line(f"{windows[key]}.close();")
        for variable in sorted(changed.intersection(mentions(function.body)), key=name_of):
            code.line(f"this->{name_of(variable)} = {name_of(variable)};")


def _window(context: Context, op: Op, transfers: list[Op]) -> str:
    tile = tile_ref(op, "tile")
    place = f"SLOTS[{context.slot(tile)}], half_index()"
    if _renews(context, op, transfers):
        return f"renewing({place}, {tile.type.bytes})"
    access = "reading" if op.record.form == "vf.load" else "writing"
    return f"Window{{block, {access}({place}), {tile.type.bytes}}}"


def _renews(context: Context, op: Op, transfers: list[Op]) -> bool:
    """Whether L1 may refer to the bytes of the op's tile, and the function does nothing but store to them."""
    storages = context.layouts.storages_of(tile_ref(op, "tile"))
    return bool(storages & context.layouts.lent) and all(
        (other.record.form, window_key(other)) == ("vf.store", window_key(op))
        for other in transfers
        if storages & context.layouts.storages_of(tile_ref(other, "tile"))
    )


def _require_supported(op: Op) -> None:
    registers = [*registers_read(op), *registers_written(op)]
    is_wide = any(each.kind is RegisterKind.VECTOR and each.dtype.bits > 32 for each in registers)
    if is_wide or (op.record.form in MASK_MAKERS and mask_size(op) > 4):
        unsupported(op, "on 64-bit lanes")
    if is_transfer(op) and is_mask(op.operands.get("src") or op.results[0]):
        unsupported(op, "of a mask")


class Function:
    def __init__(self, context: Context, body: Body, prefetched: Mapping[Op, str]) -> None:
        self.context, self.code, self.body, self.prefetched = context, context.code, body, prefetched
        self.ops = [statement for statement in nodes.walk(body) if isinstance(statement, Op)]
        self.uses, self.prepared = Uses(body), Prepared()
        self.windows: Mapping[WindowKey, str] = {}
        self.outermost = {statement for statement in body if isinstance(statement, Op)}
        for op in self.ops:
            if self._is_recipe(op):
                self.prepared.recipes[op.results[0].name] = op
        self.arrays = {register.name: register for register in self._carried(body)}
        self.versions = Versions(self.code, self.prepared, self.arrays)

    def _is_recipe(self, op: Op) -> bool:
        """Whether the op's result is cheaper to make from its scalar than to keep."""
        form, mask = op.record.form, op.operands.get("mask")
        is_uniform = form in (*MASK_MAKERS, "vf.full", "vf.arange") or (form == "vf.load" and width(op) == 0)
        if not is_uniform or keeps_destination(op) or not self.uses.only_writer(op.results[0]):
            return False
        return not isinstance(mask, Register) or self.prepared.recipes.get(mask.name) in self.outermost

    def _carried(self, body: Body) -> Iterator[Register]:
        """The registers that outlive a run."""
        for item in runs_of(body):
            if isinstance(item, Run):
                yield from inputs_of(item.ops)
                yield from filter(None, map(broadcast_source, item.ops))
            elif isinstance(item, Op):
                yield from (*registers_read(item), *registers_written(item))
            else:
                for child in nodes.children(item):
                    yield from self._carried(child)

    def emit_scalars(self, function: VectorFunction, prefix: str) -> None:
        """Copies: for all the compiler knows, a store to a tile could change the core's own."""
        shared = set(mentions(function.body))
        for variable in sorted(set(mentions(self.body)), key=name_of):
            if isinstance(variable, Var):
                start = f"{prefix}{name_of(variable)}" if variable in shared else "0"
                self.code.line(f"{scalar_type(variable.dtype)} {name_of(variable)} = {start};")

    def emit_ops(self, windows: Mapping[WindowKey, str]) -> None:
        code, self.windows = self.code, windows
        for name in self.arrays:
            if name not in self.prepared.recipes:
                code.line(f"Register r_{name} = {{}};")
        for op in self.prepared.recipes.values():
            self.prepared.scalars[op] = code.name("uniform")
            code.line(
                f"{'int' if op.record.form in MASK_MAKERS else 'Words'} {self.prepared.scalars[op]} = {{}};"
            )
        self._emit_body(self.body)

    def emit_control(self, statement: nodes.If | nodes.For | nodes.While, reach: Reach | None) -> None:
        emit_control(self.code, statement, functools.partial(self._emit_body, reach=reach))

    def emit_loop(self, loop: nodes.For) -> None:
        """Masks that were made before it are tested once, outside."""
        masks = self.versions.tails(self.computed(nodes.walk(loop.body)))
        tails = [mask for mask in masks if mask in self.outermost]
        if not tails:
            self.emit_control(loop, None)
            return
        versions = (
            (self.versions.if_full(tails), Reach.FULL),
            (f"else {self.versions.if_first(tails)}", Reach.FIRST_STRIP),
            ("else", Reach.ANY),
        )
        for head, reach in versions:
            with self.code.block(head):
                self.emit_control(loop, reach)

    def _emit_body(self, body: Body, reach: Reach | None = None) -> None:
        """`reach` is that of all masks from outside the loops, if it has been tested."""
        for item in runs_of(body):
            if isinstance(item, nodes.For) and reach is None:
                self.emit_loop(item)
                continue
            if isinstance(item, nodes.If | nodes.For | nodes.While):
                self.emit_control(item, reach)
                continue
            with self.code.block():
                if isinstance(item, Run):
                    self.emit_run(item, reach)
                    continue
                assert isinstance(item, Op)
                if item.record.form not in across.FORMS:
                    unsupported(item)
                self._locate(item)
                across.FORMS[item.record.form](across.Across(self.code, self.prepared, self.uses), item)

    def _locate(self, op: Op) -> None:
        tile = op.operands.get("tile")
        if isinstance(tile, TileRef):
            offset = self.code.let("offset", expression(tile.byte_offset), "i64")
            self.prepared.places[op] = self.windows[tile.slots, tile.index], offset, self.code.site(op)

    def _uniform(self, op: Op) -> str | None:
        """C++ for what all strips of the op share."""
        form = op.record.form
        if form in MASK_MAKERS:
            return self._count(op)
        if form == "vf.load":
            (window, offset, site), dist = self.prepared.places[op], op.options["dist"]
            alignment = {"BRC": dist.lane_bytes, "UNALIGNED": 1}.get(dist.kind, DATA_BLOCK_BYTES)
            address = f"{window}.at({offset}, 1, {alignment}, {site})"
            return f"repeat_first<{dist.lane_bytes}>({address})" if dist.kind == "BRC" else address
        if source := broadcast_source(op):
            copy = across.Across(self.code, self.prepared, self.uses).gathered(source)
            size = lane_bytes(op.results[0].dtype)
            first = 0 if op.options["pos"] is DuplicatePos.LOWEST else REGISTER_BYTES - size
            word = f"splat({copy}[0][{first} / VECTOR_BYTES][{first} % VECTOR_BYTES / 4])"
            return f"decode<u{8 * size}>({word} >> {8 * (first % 4)})"
        scalar = (
            next((value for value in sources(op) if isinstance(value, Scalar)), None)
            if form != "vf.store"
            else None
        )
        if scalar is None:
            return None
        first_source = sources(op)[0]
        type_ = element_type(
            op, dtype_of(first_source if isinstance(first_source, Register) else op.results[0])
        )
        return f"encode<{type_}>(broadcast<{type_}>({expression(scalar)}))"

    def _count(self, op: Op) -> str:
        most, given = REGISTER_BYTES // mask_size(op), op.operands.get("scalar")
        if given is None:
            lanes = active_lanes(op.options["pattern"], most)
            if lanes.step != 1:
                unsupported(op, f"with the pattern {op.options['pattern'].name}")
            self.prepared.lanes[op] = len(lanes)
        elif isinstance(given, Const):
            self.prepared.lanes[op] = min(int(given.value) % 2**32, most)
        else:
            return f"int(min<u32>({expression(given)}, {most}))"
        return str(self.prepared.lanes[op])

    def emit_prelude(self, run: Run) -> None:
        code, prepared = self.code, self.prepared
        for statement in run.statements:
            if isinstance(statement, Assign):
                emit_assign(code, statement)
                continue
            self._locate(statement)
            uniform = self._uniform(statement)
            if statement in prepared.recipes.values():
                code.line(f"{prepared.scalars[statement]} = {uniform};")
            elif uniform:
                prepared.scalars[statement] = code.let("uniform", uniform)
            if statement in self.prefetched:
                offset, size = prepared.places[statement][1], moved_bytes(statement)
                code.line(f"{self.prefetched[statement]}.prefetch({offset}, {size});")

    def emit_run(self, run: Run, reach: Reach | None) -> None:
        code, versions, ops = self.code, self.versions, self.computed(run.ops)
        self.emit_prelude(run)
        tails = versions.tails(ops)
        changing = [mask for mask in tails if not (reach is Reach.FULL and mask in self.outermost)]
        if not ops:
            return
        if not changing:
            versions.whole(ops)
        elif reach is Reach.FIRST_STRIP and self.outermost.issuperset(tails):
            versions.narrow(ops)
        elif self.outermost.issuperset(ops) or reach in (Reach.FIRST_STRIP, Reach.ANY):
            versions.general(ops)  # not worth building twice
        else:
            with code.block(versions.if_full(changing)):
                versions.whole(ops)
            with code.block("else"):
                versions.general(ops)

    def computed(self, statements: Iterable[Statement]) -> list[Op]:
        return [op for op in statements if isinstance(op, Op) and op not in self.prepared.recipes.values()]
