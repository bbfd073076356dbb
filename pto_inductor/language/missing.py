"""Names of the vendor's language that we lack, and what to say of each."""

from __future__ import annotations

from typing import NoReturn

from pto_inductor.errors import KernelError

AICPU = "AICPU kernels"
_PARTS_NOT_COVERED = {
    "convolution": "img2col Img2ColConfig NCHW NCDHW NC1HWC0 NDC1HWC0 FRACTAL_Z FRACTAL_Z_3D",
    AICPU: "numel",
    "communication between devices (`distribute`)": "distribute",
}
_PART_OF = {f"pl.{name}": part for part, names in _PARTS_NOT_COVERED.items() for name in names.split()}
_LACKING_NAMES = (
    "DT_FP4 DT_HF4 DataType CompareMode ReduceMode FunctionType MemRef MemDsb SkCap parser kernel KernelDef "
    "function program parse loads parse_program loads_program bind_crosscore_sync"
)
_LACKING = {f"pl.{name}" for name in _LACKING_NAMES.split()}


def refuse_if_vendors(spelling: str) -> None:
    if spelling in _PART_OF:
        not_covered(spelling, _PART_OF[spelling])
    if spelling in _LACKING:
        raise KernelError(f"the vendor's PyPTO has {spelling}, but pto_inductor does not")


def not_covered(spelling: str, part: str) -> NoReturn:
    raise KernelError(f"{spelling} is for {part}, a part of PyPTO that pto_inductor does not cover")


def attribute_of_pl(name: str) -> NoReturn:
    """The `__getattr__` of `pl`."""
    refuse_if_vendors(f"pl.{name}")
    raise AttributeError(f"pl has no `{name}`")


def attribute_of_distribute(name: str) -> NoReturn:
    if name.startswith("__"):
        raise AttributeError(name)
    not_covered(f"pl.distribute.{name}", _PART_OF["pl.distribute"])


class Internal:
    """A piece of the vendor's own compiler. A script may import it, for the sake of its other parts."""

    def __init__(self, spelling: str) -> None:
        self._spelling = spelling

    def __getattr__(self, name: str) -> Internal:
        if name.startswith("_"):
            raise AttributeError(name)
        return Internal(f"{self._spelling}.{name}")

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise KernelError(
            f"{self._spelling} is part of the vendor's compiler, which pto_inductor does not have"
        )
