"""Rewrites of a vector function's body that make it simpler to compile."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pto_inductor.chip import REGISTER_BYTES
from pto_inductor.ir import nodes, scalars
from pto_inductor.ir.nodes import Assign, Body, If, Op, Register, Statement, Var
from pto_inductor.ir.ops.vf.addressing import Distribution
from pto_inductor.ir.ops.vf.common import lane_bytes
from pto_inductor.ir.ops.vf.enums import MergeMode
from pto_inductor.ir.rewrite import rewrite
from pto_inductor.ir.types import DType

MASK_MAKERS = ("vf.create_mask", "vf.update_mask")
_Definition = tuple[Op | None, str]  # without an op: the zeros that a register starts with


def keeps_destination(op: Op) -> bool:
    merges = op.options.get("mode") is MergeMode.MERGING and "mask" in op.operands
    return op.record.form == "vf.accumulate" or (merges and op.record.form != "vf.select")


def registers_read(op: Op) -> Iterator[Register]:
    for value in (*op.operands.values(), *(op.results if keeps_destination(op) else ())):
        if isinstance(value, Register):
            yield value


def registers_written(op: Op) -> Iterator[Register]:
    return (result for result in op.results if isinstance(result, Register))


def mask_size(op: Op) -> int:
    """The bytes of a lane, for an op that makes a mask."""
    return lane_bytes(op.options["dtype"] or DType.FP32)


class Uses:
    """The ops that write and read each register."""

    def __init__(self, body: Body) -> None:
        self.writers: dict[str, list[Op]] = defaultdict(list)
        self.readers: dict[str, list[Op]] = defaultdict(list)
        self._read_first: set[str] = set()
        for op in nodes.walk(body):
            if isinstance(op, Op):
                for register in registers_read(op):
                    self.readers[register.name].append(op)
                    if not self.writers[register.name]:
                        self._read_first.add(register.name)
                for register in registers_written(op):
                    self.writers[register.name].append(op)

    def only_writer(self, register: Any) -> Op | None:
        writers = self.writers[register.name]
        return writers[0] if len(writers) == 1 and register.name not in self._read_first else None


def split_registers(body: Body) -> Body:
    """Gives a name of its own to each set of writes that reach a common read."""
    parent: dict[_Definition, _Definition] = {}
    reaching: dict[_Definition, _Definition] = {}  # by the op that reads, and the name

    def root(definition: _Definition) -> _Definition:
        while parent.setdefault(definition, definition) != definition:
            definition = parent[definition]
        return definition

    def joined(a: dict[str, set[_Definition]], b: dict[str, set[_Definition]]) -> dict[str, set[_Definition]]:
        return {name: a.get(name, set()) | b.get(name, set()) for name in a | b}

    def flow(body: Body, live: dict[str, set[_Definition]]) -> dict[str, set[_Definition]]:
        live = dict(live)
        for statement in body:
            if isinstance(statement, Op):
                for register in registers_read(statement):
                    definitions = [*live.get(register.name, [(None, register.name)])]
                    if keeps_destination(statement) and register.name == statement.results[0].name:
                        definitions.append((statement, register.name))
                    for definition in definitions:
                        parent[root(definition)] = root(definitions[0])
                    reaching[statement, register.name] = definitions[0]
                live |= {result.name: {(statement, result.name)} for result in registers_written(statement)}
            elif isinstance(statement, If):
                live = joined(flow(statement.then, live), flow(statement.otherwise, live))
            elif isinstance(statement, nodes.For | nodes.While):
                # What one turn writes is all that the next can add.
                live = joined(live, flow(statement.body, joined(live, _written_in(statement.body))))
        return live

    flow(body, {})
    numbers: dict[_Definition, int] = {}

    def renamed(value: Any, definition: _Definition) -> Any:
        return replace(value, name=f"{value.name}_{numbers.setdefault(root(definition), len(numbers))}")

    def rename(op: Statement) -> Body:
        if not isinstance(op, Op):
            return (op,)
        operands = {
            name: renamed(value, reaching[op, value.name]) if isinstance(value, Register) else value
            for name, value in op.operands.items()
        }
        results = (renamed(r, (op, r.name)) if isinstance(r, Register) else r for r in op.results)
        return (replace(op, operands=operands, results=tuple(results)),)

    return rewrite(body, rename)


def _written_in(body: Body) -> dict[str, set[_Definition]]:
    """The writes that can be the last of their register in `body`."""
    last: dict[str, set[_Definition]] = {}
    for statement in body:
        if isinstance(statement, Op):
            last |= {result.name: {(statement, result.name)} for result in registers_written(statement)}
        for child in nodes.children(statement):
            for name, definitions in _written_in(child).items():
                last[name] = last.get(name, set()) | definitions
    return last


def weave_while_storing(body: Body) -> Body:
    """Makes one op of a `vf.interleave` of words and the stores of its two results, which follow it at once.

    The op is the first store, of `src` and `src1` as they were before. `tile1` is where the second went.
    """
    uses, replacements = Uses(body), dict[Statement, Body]()
    for block in (body, *(child for each in nodes.walk(body) for child in nodes.children(each))):
        for weave, first, second in zip(block, block[1:], block[2:], strict=False):
            if not (isinstance(weave, Op) and isinstance(first, Op) and isinstance(second, Op)):
                continue
            results, stores = list(registers_written(weave)), (first, second)
            if weave.record.form != "vf.interleave" or any(each.record.form != "vf.store" for each in stores):
                continue
            is_idiom = first.operands.get("mask") == second.operands.get("mask") and all(
                (result.dtype.bits, store.options["dist"].kind, uses.readers[result.name])
                == (32, "NORM", [store])
                and store.operands["src"] == result
                for result, store in zip(results, stores, strict=True)
            )
            if is_idiom:
                added = {
                    "src": weave.operands["src0"],
                    "src1": weave.operands["src1"],
                    "tile1": second.operands["tile"],
                }
                replacements |= {
                    weave: (),
                    first: (replace(first, operands={**first.operands, **added}),),
                    second: (),
                }
    return rewrite(body, lambda node: replacements.get(node, (node,)) if isinstance(node, Op) else (node,))


def pack_while_storing(body: Body) -> Body:
    """Turns `even, _ = de_interleave(x, x)` and a store of `even` into a lane-wise packing store."""
    uses = Uses(body)
    replacements: dict[Op, Body] = {}

    def counted_mask(store: Op) -> Op | None:
        if store.record.form != "vf.store" or store.options["dist"] != Distribution("NORM", 2):
            return None
        mask = uses.only_writer(store.operands["mask"]) if "mask" in store.operands else None
        return mask if mask and mask.record.form == "vf.update_mask" and mask_size(mask) == 2 else None

    for op in nodes.walk(body):
        if not (isinstance(op, Op) and op.record.form == "vf.de_interleave"):
            continue
        even, odd = registers_written(op)
        stores = uses.readers[even.name]
        masks = list(filter(None, map(counted_mask, stores)))
        is_idiom = op.operands["src0"] == op.operands["src1"] and even.dtype.bits == 16
        if is_idiom and uses.only_writer(even) and not uses.readers[odd.name] and len(masks) == len(stores):
            copy = replace(op.record, form="vf.move")
            replacements[op] = (Op(copy, {"src": op.operands["src0"]}, {}, op.span, (even,)),)
            for store, mask in zip(stores, masks, strict=True):
                replacements[mask], replacements[store] = _packing(mask, store)
    return rewrite(body, lambda node: replacements.get(node, (node,)) if isinstance(node, Op) else (node,))


def _packing(mask: Op, store: Op) -> tuple[Body, Body]:
    """Both halves of the de-interleaved register are the same, so each is a packing store."""
    (old,), lanes, span = registers_written(mask), scalars.integer(REGISTER_BYTES // 4), mask.span
    tile: Any = store.operands["tile"]
    given: Any = mask.operands["scalar"]
    count = Var(f"_vf_count_{old.name}", DType.INT64)
    unsigned = scalars.cast(scalars.cast(given, DType.UINT32), DType.INT64)
    lower, upper = (replace(old, name=f"{old.name}_{half}") for half in ("lower", "upper"))

    def new_mask(result: Register, lanes: nodes.Scalar) -> Op:
        return replace(mask, operands={"scalar": lanes}, options={"dtype": DType.FP32}, results=(result,))

    def half(governing: Register, offset: int) -> Op:
        place = replace(tile, byte_offset=scalars.binary("+", tile.byte_offset, scalars.integer(offset)))
        operands = {**store.operands, "tile": place, "mask": governing}
        return replace(store, operands=operands, options={"dist": Distribution("PACK", 4)})

    rest = (new_mask(upper, scalars.binary("-", count, lanes)), half(upper, REGISTER_BYTES // 2))
    return (
        (mask, Assign(count, unsigned, span), new_mask(lower, unsigned)),
        (half(lower, 0), If(scalars.binary(">", count, lanes), rest, (), span)),
    )
