"""What the steps of a report leave in L2 for those that follow."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from pto_inductor.chip import L2_BYTES
from pto_inductor.report.extents import Extent, merged

_MOST_REMEMBERED = 256  # tensors, or a long run of tiny ones would slow every step


class Resident(NamedTuple):
    """A tensor that an earlier step touched, with the bytes that have been touched since."""

    extent: Extent
    newest: float  # since its end
    oldest: float  # since its start


def after(residue: tuple[Resident, ...], touched: Iterable[Extent]) -> tuple[Resident, ...]:
    """L2 after one more step, the most recent first."""
    fresh = {storage: extent for storage, extent in merged(touched).items() if extent.size}
    added = sum(extent.size for extent in fresh.values())
    kept, renewed = [Resident(extent, 0, added) for extent in fresh.values()], 0.0
    for extent, newest, oldest in residue:
        new = fresh.get(extent.storage)
        if new and new.start <= extent.start and extent.stop <= new.stop and extent.size <= new.size:
            renewed += extent.size  # what is older has counted it already
        elif newest + added - renewed < L2_BYTES:
            kept.append(Resident(extent, max(added, newest + added - renewed), oldest + added - renewed))
    return tuple(kept[:_MOST_REMEMBERED])
