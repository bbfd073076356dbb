"""C++ for one vector function.

Most masks count the valid lanes of a tail, and are nearly always full. So each run is written once for full
masks, with no masking at all, and once more for any other count, where it skips the strips that are all out.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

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
    TileRef,
    Var,
    VectorFunction,
)
from pto_inductor.ir.ops.vf.addressing import assigned, resolve_addresses, variables
from pto_inductor.ir.ops.vf.common import dtype_of, is_mask, lane_bytes, sources
from pto_inductor.ir.ops.vf.enums import DuplicatePos
from pto_inductor.ir.ops.vf.lanes import active_lanes
from pto_inductor.ir.rewrite import variables_read
from pto_inductor.targets.cpu.code import (
    element_type,
    emit_assign,
    emit_control,
    expression,
    name_of,
    scalar_type,
    unsupported,
)
from pto_inductor.targets.cpu.operands import Context
from pto_inductor.targets.cpu.vector import across, passes
from pto_inductor.targets.cpu.vector.passes import (
    Uses,
    keeps_destination,
    mask_size,
    registers_read,
    registers_written,
)
from pto_inductor.targets.cpu.vector.runs import Run, broadcast_source, is_transfer, runs_of, width
from pto_inductor.targets.cpu.vector.strip import Prepared, Strip, array_of, stored_lanes
from pto_inductor.targets.settings import Unsupported

_MASK_MAKERS = ("vf.create_mask", "vf.update_mask")
_UNROLLED_OPS = 6  # a run of more ops is unrolled over one group of strips only, to keep the build short


def emit_function(context: Context, function: VectorFunction) -> None:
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
    context.code.blame(function)
    with context.code.block("[&]() NOINLINE", "();"):
        _Function(context, passes.pack_while_storing(passes.split_registers(body))).emit(function)


def _require_supported(op: Op) -> None:
    registers = [*registers_read(op), *registers_written(op)]
    if any(
        register.kind is RegisterKind.VECTOR and register.dtype.bits not in (8, 16, 32)
        for register in registers
    ):
        unsupported(op, "on 4-bit or 64-bit lanes")
    if op.record.form in _MASK_MAKERS and mask_size(op) > 4:
        unsupported(op, "on 64-bit lanes")
    if is_transfer(op) and is_mask(op.operands.get("src") or op.results[0]):
        unsupported(op, "of a mask")


class _Function:
    def __init__(self, context: Context, body: Body) -> None:
        self.context, self.code, self.body = context, context.code, body
        self.ops = [statement for statement in nodes.walk(body) if isinstance(statement, Op)]
        self.uses, self.prepared = Uses(body), Prepared()
        self.windows: dict[tuple[Any, Scalar], str] = {}
        self.outermost = {statement for statement in body if isinstance(statement, Op)}
        for op in self.ops:
            if self._is_recipe(op):
                self.prepared.recipes[op.results[0].name] = op
        self.arrays = dict.fromkeys(register.name for register in self._carried(body))

    def _is_recipe(self, op: Op) -> bool:
        """Whether the op's result is cheaper to make from its scalar than to keep."""
        form, mask = op.record.form, op.operands.get("mask")
        is_uniform = form in (*_MASK_MAKERS, "vf.full", "vf.arange") or (form == "vf.load" and width(op) == 0)
        if not is_uniform or keeps_destination(op) or not self.uses.only_writer(op.results[0]):
            return False
        return not isinstance(mask, Register) or self.prepared.recipes.get(mask.name) in self.outermost

    def _carried(self, body: Body) -> Iterator[Register]:
        """The registers that outlive a run."""
        for item in runs_of(body):
            if isinstance(item, Run):
                yield from self._inputs(item)
                yield from filter(None, map(broadcast_source, item.ops))
            elif isinstance(item, Op):
                yield from (*registers_read(item), *registers_written(item))
            else:
                for child in nodes.children(item):
                    yield from self._carried(child)

    def _inputs(self, run: Run) -> Iterator[Register]:
        written: set[str] = set()
        for op in run.ops:
            yield from (register for register in registers_read(op) if register.name not in written)
            written.update(register.name for register in registers_written(op))

    def emit(self, function: VectorFunction) -> None:
        code = self.code
        # Copies, since a store through a tile's bytes could be a store to the core for all the compiler knows.
        changed = assigned(self.body)
        used = [variable for statement in nodes.walk(self.body) for variable in variables_read(statement)]
        shared = {
            *assigned(function.body),
            *(v for s in nodes.walk(function.body) for v in variables_read(s)),
        }
        for variable in sorted({*used, *changed}, key=name_of):
            if isinstance(variable, Var):
                start = f"this->{name_of(variable)}" if variable in shared else "0"
                code.line(f"{scalar_type(variable.dtype)} {name_of(variable)} = {start};")
        # Those that are written come first, since writing can move a buffer.
        for op in sorted(filter(is_transfer, self.ops), key=lambda op: op.record.form == "vf.load"):
            self._open_window(op, changed)
        for name in self.arrays:
            if name not in self.prepared.recipes:
                code.line(f"Register r_{name} = {{}};")
        for op in self.prepared.recipes.values():
            self.prepared.scalars[op] = code.name("uniform")
            code.line(
                f"{'int' if op.record.form in _MASK_MAKERS else 'Words'} {self.prepared.scalars[op]} = {{}};"
            )
        self._emit_body(self.body)
        for variable in sorted(changed & shared, key=name_of):
            code.line(f"this->{name_of(variable)} = {name_of(variable)};")

    def _open_window(self, op: Op, changed: set[Var]) -> None:
        tile = op.operands["tile"]
        assert isinstance(tile, TileRef)
        if changed.intersection(variables(tile.index)):
            unsupported(op, "on a slot that is picked inside the vector function")
        if (tile.slots, tile.index) not in self.windows:
            slot, access = self.context.slot(tile), "reading" if op.record.form == "vf.load" else "writing"
            window = f"Window{{block, {access}(SLOTS[{slot}], half_index()), {tile.type.bytes}}}"
            self.windows[tile.slots, tile.index] = self.code.let("tile", window)

    def _emit_body(self, body: Body) -> None:
        for item in runs_of(body):
            if isinstance(item, nodes.If | nodes.For | nodes.While):
                emit_control(self.code, item, self._emit_body)
                continue
            with self.code.block():
                if isinstance(item, Run):
                    self._emit_run(item)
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
        if form in _MASK_MAKERS:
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

    def _emit_run(self, run: Run) -> None:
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
        ops = [op for op in run.ops if op not in prepared.recipes.values()]
        tails = list(dict.fromkeys(mask for op in ops for mask in self._tails(op)))
        if not tails:
            self._emit_whole(ops, {})
            return
        counts = {mask: f"{prepared.scalars[mask]} * {mask_size(mask)}" for mask in tails}
        if self.outermost.issuperset(ops):  # it runs once, so it is not worth building twice
            self._emit_tail(run, ops, counts)
            return
        with code.block(
            f"if (__builtin_expect({' && '.join(f'{n} == REGISTER_BYTES' for n in counts.values())}, true))"
        ):
            self._emit_whole(ops, dict.fromkeys(tails, True))
        if self.outermost.issuperset(tails) and len(ops) <= _UNROLLED_OPS:
            # A whole loop may have a narrow mask, as in decoding. Constant indices keep its sums in registers.
            with code.block(f"else if ({' && '.join(f'{n} <= VECTOR_BYTES' for n in counts.values())})"):
                self._emit_strips("for (int s = 0; s < 1; s++)", ops, {})
                self._emit_strips("UNROLL for (int s = 1; s < STRIPS; s++)", ops, dict.fromkeys(tails, False))
        with code.block("else"):
            self._emit_tail(run, ops, counts)

    def _tails(self, op: Op) -> Iterator[Op]:
        """The masks with a run-time count on which the op depends."""
        for register in registers_read(op):
            recipe = self.prepared.recipes.get(register.name)
            if recipe and recipe.record.form not in _MASK_MAKERS:
                yield from self._tails(recipe)
            elif recipe and recipe not in self.prepared.lanes:
                yield recipe

    def _emit_whole(self, ops: list[Op], assumed: Mapping[Op, bool]) -> None:
        """All strips. Unmasked stores wait for the end of their group, or no load could move ahead of them."""
        code = self.code
        if not ops:
            return
        stores = {op: code.name("stored") for op in ops if op.record.form == "vf.store"}
        with code.block(
            f"{'UNROLL' if len(ops) <= _UNROLLED_OPS else 'NO_UNROLL'} for (int g = 0; g < STRIPS; g += GROUP)"
        ):
            for op, name in stores.items():
                code.line(f"Vector<u{8 * (width(op) or 0)}> {name}[GROUP];")
            waiting = self._emit_strips("UNROLL for (int s = g; s < g + GROUP; s++)", ops, assumed, stores)
            for op in waiting:
                to, name = code.let("to", self._destination(op)), stores[op]
                code.line(
                    f"UNROLL for (int s = 0; s < GROUP; s++) write({to} + (g + s) * sizeof *{name}, {name}[s]);"
                )

    def _destination(self, op: Op) -> str:
        window, offset, site = self.prepared.places[op]
        return f"{window}.at({offset}, {REGISTER_BYTES // 4 * (width(op) or 0)}, {DATA_BLOCK_BYTES}, {site})"

    def _emit_tail(self, run: Run, ops: list[Op], counts: Mapping[Op, str]) -> None:
        """The strips that any mask reaches, then the others. The loops index copies of the registers."""
        code = self.code
        inputs = {r.name: r for r in self._inputs(run) if r.name not in self.prepared.recipes}
        outputs = {r.name: r for op in ops for r in registers_written(op) if r.name in self.arrays}
        for name, register in (inputs | outputs).items():
            code.line(f"Register {_copy_of(register)};")
            if name in inputs:
                code.line(f"EACH_STRIP {_copy_of(register)}[s] = {array_of(register)}[s];")
        reach = "0"
        for count in counts.values():
            reach = f"max({reach}, {count})"
        live = code.let("live", f"({reach} + VECTOR_BYTES - 1) / VECTOR_BYTES")
        self._emit_strips(f"NO_UNROLL for (int s = 0; s < {live}; s++)", ops, {}, array=_copy_of)
        self._emit_strips(
            f"NO_UNROLL for (int s = {live}; s < STRIPS; s++)",
            ops,
            dict.fromkeys(counts, False),
            array=_copy_of,
        )
        for register in outputs.values():
            code.line(f"EACH_STRIP {array_of(register)}[s] = {_copy_of(register)}[s];")

    def _emit_strips(
        self,
        loop: str,
        ops: list[Op],
        assumed: Mapping[Op, bool],
        held: Mapping[Op, str] | None = None,
        array: Any = array_of,
    ) -> list[Op]:
        """Returns the stores whose vectors were left in the arrays `held`."""
        code, waiting = self.code, []
        with code.block(loop):
            strip = Strip(code, self.prepared, assumed, array)
            for op in ops:
                if op.record.form != "vf.store":
                    strip.values[op.results[0].name] = strip.compute(op)
                    continue
                vector, keep = stored_lanes(strip, op)
                window, offset, site = self.prepared.places[op]
                if keep is True and held:
                    code.line(f"{held[op]}[s - g] = {vector};")
                    waiting.append(op)
                elif keep is True:
                    code.line(f"write({self._destination(op)} + s * sizeof({vector}), {vector});")
                elif keep:
                    code.line(f"{window}.blend({offset}, s, {vector}, {keep}, {site});")
            for register in {
                r.name: r for op in ops for r in registers_written(op) if r.name in self.arrays
            }.values():
                code.line(f"{array(register)}[s] = {strip.read(register).bits};")
        return waiting


def _copy_of(register: Any) -> str:
    return f"copy_{register.name}"
