"""`pl.gemm` and `pl.gemm_mx`: the moves from L1 and the matmuls of one product, written out as those ops."""

from __future__ import annotations

from pto_inductor import chip
from pto_inductor.errors import KernelError
from pto_inductor.ir import scalars
from pto_inductor.ir.nodes import TileRef
from pto_inductor.ir.ops import OPS
from pto_inductor.ir.types import Layout, Space
from pto_inductor.language import values, views
from pto_inductor.language.access import Turn
from pto_inductor.language.builder import Builder
from pto_inductor.language.calls import emit_op
from pto_inductor.language.intrinsics import intrinsic, known, positive
from pto_inductor.language.values import Group, Value, describe


class _Product:
    def __init__(
        self, builder: Builder, acc: Value, factors: list[Value], turned: list[Value], extents: list[Value]
    ) -> None:
        self.builder = builder
        self.acc = _tile(acc, "acc", Space.Acc)
        self.a, self.b = map(self._factor, factors, ("l1a", "l1b"), turned)
        (rows, depth), (other_depth, columns) = self.a.type.shape, self.b.type.shape
        if depth != other_depth:
            raise KernelError(f"the operands disagree on K: {depth} and {other_depth}")
        self.m, self.n, self.k = map(_extent, "mnk", extents, (rows, columns, depth))

    def _factor(self, value: Value, name: str, turned: Value) -> TileRef:
        tile = _tile(value, name, Space.Mat)
        if not known(turned, f"`trans_{name[-1]}`"):
            return tile
        if tile.type.layout is not Layout.NZ:
            raise KernelError(
                f"`trans_{name[-1]}` needs an NZ tile", hint="a ZN tile is the transpose already"
            )
        return views.reinterpret.handler(self.builder, tile, shape=tile.type.shape[::-1], layout=Layout.ZN)

    def emit(self, name: str, *operands: Value) -> None:
        record = OPS[name]
        emit_op(
            self.builder, record, dict(zip((each.name for each in record.params), operands, strict=False))
        )

    def narrow(self, tile: TileRef, name: str, *shape: Value) -> None:
        if any(
            values.is_integer(size) and size > held for size, held in zip(shape, tile.type.shape, strict=True)
        ):
            raise KernelError(f"`{name}` is {list(tile.type.shape)}, too small for this product")
        is_scale = name.startswith("scale")
        if shape != tile.type.shape and tile.type.compact != 1 and not is_scale:
            raise KernelError(f"`{name}` holds a part of the product, so it must be declared with compact=1")
        if shape != tile.type.valid_shape:
            self.emit("set_validshape", tile, shape)

    def stage(
        self, staging: Value, name: str, source: Value, shape: tuple[Value, ...], at: Value = None
    ) -> TileRef:
        """Moves a part of `source` into `staging`, or into its next tile if that is a group."""
        if isinstance(staging, Group):
            staging = Turn(staging, "next").take(self.builder)
        tile, source = _tile(staging, name), _tile(source, f"the source of {name}", Space.Mat)
        self.narrow(tile, name, *shape)
        self.emit("move", tile, source, at or (None if tile.type.shape == source.type.shape else (0, 0)))
        return tile

    def multiply(self, acc: TileRef, left: TileRef, right: TileRef, starts: bool, bias: Value = None) -> None:
        if starts:
            self.emit("matmul", acc, left, right, bias)
        else:
            self.emit("matmul_acc", acc, acc, left, right)


def _tile(value: Value, name: str, space: Space | None = None) -> TileRef:
    if not isinstance(value, TileRef) or space not in (None, value.type.space):
        where = f" in MemorySpace.{space.name}" if space else ""
        found = f"one in {value.type.space.name}" if isinstance(value, TileRef) else describe(value)
        raise KernelError(f"`{name}` must be a tile{where}, not {found}")
    return value


def _extent(name: str, given: Value, declared: int) -> Value:
    given = declared if given is None else values.plain(given)
    if values.is_integer(given) and not 0 < given <= declared:
        raise KernelError(f"`{name}` is {given}, outside the declared extent of 1 to {declared}")
    return given if values.is_integer(given) else values.to_index(given, f"`{name}`")


@intrinsic("gemm")
def gemm(
    builder: Builder,
    acc: Value,
    l1a: Value,
    l1b: Value,
    *,
    l0a: Value,
    l0b: Value,
    init: Value = True,
    trans_a: Value = False,
    trans_b: Value = False,
    bias: Value = None,
    m: Value = None,
    n: Value = None,
    k: Value = None,
    splitn: Value = None,
    splitk: Value = None,
) -> None:
    """`acc = l1a @ l1b` from two L1 tiles, or `acc += ...` with `init=False`.

    The factors pass through `l0a` and `l0b`, each a tile or a group whose next tile is taken. `m`, `n` and
    `k` narrow the product. `splitk` or `splitn` works through that axis in steps of that size.
    """
    product, init = _Product(builder, acc, [l1a, l1b], [trans_a, trans_b], [m, n, k]), known(init, "`init`")
    if bias is not None and not init:
        raise KernelError("pl.gemm takes a `bias` only with init=True")
    if splitn is not None and any(each is not None for each in (splitk, m, bias)):
        raise KernelError("pl.gemm cannot combine `splitn` with `splitk`, `m` or `bias`")
    product.narrow(product.acc, "acc", product.m, product.n)
    if splitn is not None:
        _by_columns(product, l0a, l0b, positive(splitn, "`splitn`"), init)
        return
    steps = [(0, product.k)] if splitk is None else _steps(product.k, "k", positive(splitk, "`splitk`"))
    for start, depth in steps:
        offsets = [None, None] if splitk is None else [(0, start), (start, 0)]
        left = product.stage(l0a, "l0a", product.a, (product.m, depth), offsets[0])
        right = product.stage(l0b, "l0b", product.b, (depth, product.n), offsets[1])
        product.multiply(product.acc, left, right, init and start == 0, bias)


def _steps(extent: Value, name: str, step: int) -> list[tuple[int, Value]]:
    extent = positive(extent, f"`{name}`, with `split{name}`,")
    return [(start, min(step, extent - start)) for start in range(0, extent, step)]


def _by_columns(product: _Product, l0a: Value, l0b: Value, step: int, starts: bool) -> None:
    left = product.stage(l0a, "l0a", product.a, (product.m, product.k))
    for start, width in _steps(product.n, "n", step):
        right = product.stage(l0b, "l0b", product.b, (product.k, width), (0, start))
        strip = views.sliced(product.builder, product.acc, (slice(None), slice(start, start + width)))
        product.multiply(strip, left, right, starts)


@intrinsic("gemm_mx")
def gemm_mx(
    builder: Builder,
    acc: Value,
    l1a: Value,
    l1b: Value,
    l1a_scale: Value,
    l1b_scale: Value,
    *,
    l0a: Value,
    l0b: Value,
    scale_a: Value,
    scale_b: Value,
    init: Value = True,
    trans_a: Value = False,
    trans_b: Value = False,
    m: Value = None,
    n: Value = None,
    k: Value = None,
) -> None:
    """`gemm` for MX factors, whose scales pass from L1 through `scale_a` and `scale_b`. It does not split."""
    product = _Product(builder, acc, [l1a, l1b], [trans_a, trans_b], [m, n, k])
    if not values.is_integer(product.k):
        groups: Value = scalars.binary("//", product.k, scalars.integer(chip.MX_GROUP))
    elif product.k % (2 * chip.MX_GROUP):
        raise KernelError(f"K is {product.k}, which is not a multiple of {2 * chip.MX_GROUP}")
    else:
        groups = product.k // chip.MX_GROUP
    product.narrow(product.acc, "acc", product.m, product.n)
    left = product.stage(l0a, "l0a", product.a, (product.m, product.k))
    left_scale = product.stage(scale_a, "scale_a", l1a_scale, (product.m, groups))
    right = product.stage(l0b, "l0b", product.b, (product.k, product.n))
    right_scale = product.stage(scale_b, "scale_b", l1b_scale, (groups, product.n))
    if known(init, "`init`"):
        product.emit("matmul_mx", product.acc, left, right, left_scale, right_scale)
    else:
        product.emit("matmul_mx_acc", product.acc, product.acc, left, right, left_scale, right_scale)
