"""Tiling data, which carries run-time values into a kernel, and tiling keys, which select a compilation."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any

from pto_inductor.errors import KernelError, LaunchError
from pto_inductor.ir.types import DType
from pto_inductor.language.values import is_integer

MAX_ARRAY_LENGTH = 2048
KEY_BITS = 64
FIELD_TYPES = {"int": DType.INT64, "float": DType.FP32, "bool": DType.BOOL}


def tiling_fields(cls: type) -> dict[str, tuple[DType, int | None]]:
    """The dtype of each field of a tiling dataclass, and its length if it is an array."""
    fields = {}
    for field in dataclasses.fields(cls):
        text = field.type.__name__ if type(field.type) is type else str(field.type)
        match = re.fullmatch(r"(int|float|bool)(?:\[([1-9]\d{0,8})\])?", text.strip("'\""))
        if match is None or int(match[2] or 1) > MAX_ARRAY_LENGTH:
            hint = f'int, float, bool, or an array such as "int[4]" of at most {MAX_ARRAY_LENGTH}'
            raise KernelError(f"the field `{field.name}` of {cls.__name__} cannot be a {text}", hint=hint)
        fields[field.name] = FIELD_TYPES[match[1]], int(match[2]) if match[2] else None
    return fields


class TilingKeyField:
    """One field of a tiling key: a compile-time name that takes one of `values`, chosen at launch."""

    def __init__(self, *, bits: int, values: Iterable[int]) -> None:
        self.bits = bits
        self.values = tuple(values)


class TilingKey:
    """A class of `TilingKeyField`s, with an optional `is_valid(self, values)`."""

    def __init__(self, cls: Any) -> None:
        members = vars(cls) if isinstance(cls, type) else {}
        self.fields = {name: field for name, field in members.items() if isinstance(field, TilingKeyField)}
        if not self.fields:
            raise LaunchError(f"`tiling_key` must be a class with TilingKeyField members, not {cls!r}")
        for name, field in self.fields.items():
            if (
                not field.values
                or not all(map(is_integer, field.values))
                or len(set(field.values)) < len(field.values)
            ):
                raise LaunchError(f"the key field `{name}` needs a list of different integers as its values")
            if not is_integer(field.bits) or field.bits < max(1, (len(field.values) - 1).bit_length()):
                raise LaunchError(
                    f"the {len(field.values)} values of `{name}` do not fit {field.bits!r} bit(s)"
                )
        if sum(field.bits for field in self.fields.values()) > KEY_BITS:
            raise LaunchError(f"the fields of {cls.__name__} have more than {KEY_BITS} bits in all")
        self._instance = object.__new__(cls)

    def choose(self, key: Any) -> Mapping[str, int]:
        if not isinstance(key, dict) or key.keys() != self.fields.keys():
            raise LaunchError(f"the tiling key must be a dict of {', '.join(self.fields)}, not {key!r}")
        for name, field in self.fields.items():
            if key[name] not in field.values:
                raise LaunchError(
                    f"the key field `{name}` cannot be {key[name]!r}", hint=f"one of {field.values}"
                )
        chosen = {name: key[name] for name in self.fields}
        if hasattr(self._instance, "is_valid") and not self._instance.is_valid(tuple(chosen.values())):
            raise LaunchError(f"{type(self._instance).__name__}.is_valid refuses the key {key}")
        return chosen
