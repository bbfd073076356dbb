"""Random scalar programs that mean the same as a kernel and as plain Python."""

import contextlib
import random
from types import SimpleNamespace

from tests.language.support import kernel_source

SCALARS = ("a", "b", "c")
OUTPUTS = 8

PROLOGUE = """\
group = pl.make_tile_group(type=kind(1, 8, pl.DT_INT64), addrs=0, mutex_ids=[0, 1, 2])
other = pl.make_tile_group(type=kind(1, 8, pl.DT_INT64), addrs=1024, mutex_ids=[3, 4])
for slot in pl.range(3):
    group[slot][0, 0] = slot + 10
    other[slot % 2][0, 0] = slot + 20
a, b, c = 1, n, 3
pair = (a, b)
tile = group[0]
record = pl.struct("Record", x=n, row=[1, 2, 3])
ring = pl.struct_array(3, "Item", y=5)
item = ring[0]
fuel = pl.struct("Fuel", left=20)
"""
EPILOGUE = """\
out[0], out[1], out[2] = a, b, c
out[3] = pair[0] * 100 + pair[1]
out[4] = tile[0, 0]
out[5] = record.x * 100 + record.row[0] + record.row[1] * 2 + record.row[2] * 3
out[6] = ring[0].y + ring[1].y * 100 + ring[2].y * 10000
out[7] = item.y
"""


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.helpers = []
        self.counters = 0

    def expression(self, names, depth=2):
        """Never negative, where the revisions' `//` and `%` differ."""
        pick = self.random.choice
        if depth == 0 or self.random.random() < 0.25:
            return pick([*names, *names, str(self.random.randrange(5)), "record.x", "tile[0, 0]"])

        def part():
            return self.expression(names, depth - 1)

        forms = [
            lambda: f"({part()} {pick('+*^|&')} {part()}) % 23",
            lambda: f"({part()}) // {self.random.randrange(1, 4)}",
            lambda: f"{pick(['min', 'pl.max'])}({part()}, {part()})",
            lambda: f"({part()} if {self.condition(names, depth - 1)} else {part()})",
            lambda: f"(3, 1, 4, {part()})[({part()}) % 4]",
            lambda: f"record.row[({part()}) % 3]",
        ]
        if self.helpers:
            forms.append(
                lambda: f"helper{self.random.randrange(len(self.helpers))}({part()}, {part()}, record, tile)"
            )
        return pick(forms)()

    def condition(self, names, depth=1):
        pick = self.random.choice
        test = f"{self.expression(names, depth)} {pick(['<', '==', '>=', '!='])} {pick(names)}"
        extra = self.random.choice(["", "", " and a > 1", " or b in (2, 5, 7)", " and not c"])
        return test + extra

    def block(self, names, depth, *, in_loop=False, in_helper=False):
        lines = []
        for _ in range(self.random.randrange(1, 4)):
            lines += self.statement(names, depth, in_loop, in_helper)
        return lines

    def statement(self, names, depth, in_loop, in_helper):
        pick = self.random.choice

        def value():
            return self.expression(names)

        def body(more=(), loop=in_loop):
            return [
                f"    {line}"
                for line in self.block((*names, *more), depth - 1, in_loop=loop, in_helper=in_helper)
            ]

        if depth and self.random.random() < 0.55:
            self.counters += 1
            counter = f"i{self.counters}"
            forms = [
                lambda: [f"if {self.condition(names)}:", *body()],
                lambda: [f"if {self.condition(names)}:", *body(), "else:", *body()],
                lambda: [f"for {counter} in pl.range(({value()}) % 4):", *body([counter], loop=True)],
                lambda: [f"for {counter} in pl.range(1, {pick(names)} % 6, 2):", *body([counter], loop=True)],
            ]
            if not in_helper:
                header = f"while ({self.condition(names)}) and fuel.left > 0:"
                forms.append(lambda: [header, "    fuel.left -= 1", *body(loop=True)])
            return pick(forms)()
        forms = [
            lambda: f"{pick(SCALARS)} = {value()}",
            lambda: f"{pick(SCALARS)} = {self.random.randrange(9)}",
            lambda: f"{pick(SCALARS)} += {pick(names)} % 3",
            lambda: "a, b = b, a",
            lambda: f"record.x = {value()}",
            lambda: f"record.row[{pick(names)} % 3] = {value()}",
        ]
        if in_loop:
            forms.append(lambda: pick(["break", "continue"]))
        if in_helper:
            forms.append(lambda: f"return {value()}")
        else:
            forms += [
                lambda: f"pair = ({value()}, {pick(names)})",
                lambda: "b, c = pair",
                lambda: f"tile = {pick(['group', 'other'])}.{pick(['next', 'current', 'previous'])}()",
                lambda: f"tile = group[{pick(names)} % 3] if {self.condition(names)} else tile",
                lambda: f"item = ring[{pick(names)} % 3]",
                lambda: f"item.y = {value()}",
            ]
        return [pick(forms)()]

    def source(self):
        for index in range(2):
            lines = ["c = 2", *self.block(SCALARS, 2, in_helper=True), f"return {self.expression(SCALARS)}"]
            self.helpers.append("\n    ".join([f"def helper{index}(a, b, record, tile):", *lines]))
        body = "\n".join(line for _ in range(3) for line in self.block(SCALARS, 3))
        return kernel_source(f"{PROLOGUE}{body}\n{EPILOGUE}", before="\n\n".join(self.helpers))


class PythonGroup:
    def __init__(self, type, addrs, mutex_ids):
        self.tiles = [{} for _ in mutex_ids]
        self.cursor = -1

    def __getitem__(self, index):
        return self.tiles[index % len(self.tiles)]

    def next(self):
        self.cursor += 1
        return self.current()

    def current(self):
        return self[self.cursor]

    def previous(self):
        return self[self.cursor - 1]


def run_as_python(source, n):
    pl = SimpleNamespace(
        jit=lambda: lambda function: function,
        range=range,
        max=max,
        section_vector=contextlib.nullcontext,
        struct=lambda name, **fields: SimpleNamespace(**fields),
        struct_array=lambda size, name, **fields: [SimpleNamespace(**fields) for _ in range(size)],
        make_tile_group=PythonGroup,
        DT_INT64=None,
    )
    namespace = {"pl": pl, "kind": lambda *args: None}
    exec("from __future__ import annotations\n" + source, namespace)
    out = [None] * OUTPUTS
    namespace["kernel"](out, n)
    return out
