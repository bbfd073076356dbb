"""What the op table knows about one op."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any

from pto_inductor.ir.revisions import REVISIONS, Revision, spelling_of
from pto_inductor.ir.types import DType, Pipe, Space

if TYPE_CHECKING:
    from pto_inductor.ir.nodes import Op, Register, Var

REQUIRED: Any = object()


class Kind(Enum):
    """What a parameter accepts."""

    TILE = "tile"
    TENSOR = "tensor"
    SCALAR = "scalar"
    SCALARS = "list of scalars"
    REGISTER = "register"
    MASK = "mask register"
    ADDRESS = "tile address"
    OPTION = "compile-time value"


class Access(Enum):
    NONE = "none"
    READ = "read"
    WRITE = "write"
    UPDATE = "read and write"


@dataclass(frozen=True)
class Param:
    name: str  # the vendor's, since callers may pass it by keyword
    kinds: tuple[Kind, ...]
    access: Access = Access.READ
    spaces: tuple[Space, ...] = ()  # where a tile may be; empty for anywhere
    default: Any = REQUIRED
    keyword_only: bool = False
    refuses_keyword: bool = False  # the vendor's signature names it, but its parser takes it only by position
    variadic: bool = False
    choices: type[Enum] | tuple[Any, ...] | None = None  # the legal values of an option


@dataclass(frozen=True)
class Cpp:
    """An op's text for `cpu`, on the vectors of its `lanes.h`. `{T}` is the element type, `{0}` a source."""

    text: str
    identity: str | None = None  # of a reduction by this op
    with_number: str | None = None  # a shorter `text`, where `scalar` is a float constant and no NaN


@dataclass(frozen=True, eq=False)
class OpRecord:
    name: str  # as written after `pl.`: "add", "system.sync_src"; or "vf.add"
    summary: str
    form: str  # ops of one form differ only in `meaning`, so a target handles each form once
    params: tuple[Param, ...]
    pipe: Pipe | Callable[[Op], Pipe] | None  # None: it takes effect at once, on no pipe
    dtypes: tuple[DType, ...] = ()  # of its main operand; empty for any
    meaning: Callable[..., Any] | None = None  # on NumPy arrays
    results: Callable[[Op], tuple[Var | Register, ...]] | None = None  # unnamed results, for their types
    check: Callable[[Op], None] | None = None  # raises KernelError for rules that the fields above cannot say
    # A key of `chip.VECTOR_INSTRUCTIONS` (`vf`), or of `chip.TILE_LOOPS` if not that of its form.
    cost: str | None = None
    expand: Callable[[Op], tuple[Op, ...] | None] | None = (
        None  # the ops it stands for, if it is no primitive
    )
    cpp: Cpp | None = None  # for a form that computes lane by lane; without it, `cpu` declines the op
    exported: bool = True  # False: the vendor's parser accepts it, but `pl` does not list it
    # The entries of `revisions.ONE_SIDED`, other than its name and keywords, that a call depends on.
    depends_on: Callable[[Op], Iterable[str]] | None = None

    @property
    def revisions(self) -> tuple[Revision, ...]:
        """The revisions of the language that have this op."""
        return tuple(revision for revision in REVISIONS.values() if revision.has(spelling_of(self.name)))
