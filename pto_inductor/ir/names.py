"""Unique ASCII identifiers that stay close to the author's names."""

from __future__ import annotations

import keyword
import re
from collections.abc import Iterable

LONGEST = 64


def identifier(text: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_]+", "", text)[:LONGEST].lstrip("0123456789")
    return name if name.strip("_") else "value"


class Names:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        # A printed kernel uses these itself.
        self._next_suffix = dict.fromkeys((*taken, *keyword.kwlist, "pl", "vf", "torch"), 1)

    def fresh(self, wanted: str) -> str:
        name = stem = identifier(wanted)
        while name in self._next_suffix:
            self._next_suffix[stem] += 1
            name = f"{stem}_{self._next_suffix[stem]}"
        self._next_suffix[name] = 1
        return name
