"""Global memory: which copies miss L2, over all of a launch's blocks.

L2 drops what was used least recently. So a line is still there if fewer bytes than L2 holds have been
touched since its last use. That is worked out for cells, into which the copies' edges cut a tensor.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pto_inductor import chip
from pto_inductor.report.residue import Resident
from pto_inductor.targets.sim.cores import CUBE
from pto_inductor.targets.sim.timing.survey import Channel, Copies, Survey

LINE = chip.GM_LINE_BYTES
_FLAT = 2**50  # the pitch of what has no rows
_EPOCH_BYTES, _MOST_EPOCHS = chip.L2_BYTES // 128, 512  # time is counted in equal shares of the traffic
_SPARE_CELLS = 2**18  # beyond four for each copy, a tensor's cells are made coarser


def lines_moved(start: Any, rows: Any, run: Any, pitch: Any) -> tuple[Any, Any]:
    """The separate rows of a copy, and the bytes of all the lines that they touch. It takes arrays too."""
    apart = (rows > 1) & (run != pitch)
    pieces, length = 1 + apart * (rows - 1), run * (rows - apart * (rows - 1))
    skewed = apart & (pitch % LINE != 0)
    lead = start % LINE + skewed * (LINE - 1 - start % LINE)
    return pieces, pieces * -(-(length + lead) // LINE) * LINE


class _Touches(NamedTuple):
    """An entry for each cell of each copy."""

    copy: np.ndarray
    cell: np.ndarray
    size: np.ndarray
    age: np.ndarray  # the bytes that earlier launches touched after it; infinite if they did not touch it


def _cut(low: np.ndarray, high: np.ndarray, coarseness: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The edges of these ranges, and each range's first piece and number of pieces."""
    edges = np.unique(np.concatenate([low, high]))
    edges = np.append(edges[:-1:coarseness], edges[-1])
    first = np.searchsorted(edges, low, "right") - 1
    return edges, first, np.searchsorted(edges, high) - first


def _cells(start: np.ndarray, rows: np.ndarray, run: np.ndarray, pitch: int) -> tuple[np.ndarray, ...]:
    """For copies of one pitch: each touch's copy, cell, size and address."""
    top, left = np.divmod(start, pitch)
    right = np.minimum(-(-(left + run) // LINE) * LINE, np.maximum(pitch, left + run))
    coarseness = 1
    while True:
        row_edges, first_row, height = _cut(top, top + rows, coarseness)
        column_edges, first_column, width = _cut(left // LINE * LINE, right, coarseness)
        counts = height * width
        if counts.sum() <= 4 * len(start) + _SPARE_CELLS:
            break
        coarseness *= 2
    copy = np.repeat(np.arange(len(start)), counts)
    down, across = np.divmod(np.arange(len(copy)) - (np.cumsum(counts) - counts)[copy], width[copy])
    row, column = first_row[copy] + down, first_column[copy] + across
    size = np.diff(row_edges)[row] * np.diff(column_edges)[column]
    return copy, row * len(column_edges) + column, size, row_edges[row] * pitch + column_edges[column]


def _ages(addresses: np.ndarray, residue: Sequence[Resident]) -> np.ndarray:
    """An earlier step is taken to have gone through each of its tensors from start to end."""
    ages = np.full(len(addresses), np.inf)
    for (_, start, stop, size), newest, oldest in residue:
        inside = (start // LINE * LINE <= addresses) & (addresses < stop)
        along = (addresses - start) / (stop - start)
        # Of a tensor that was touched here and there, the same share is found again.
        inside &= along <= size / (stop - start)
        ages = np.where(inside, np.minimum(ages, oldest + along * (newest - oldest)), ages)
    return ages


def _touches(copies: Copies, channels: Sequence[Channel], residue: Sequence[Resident]) -> Iterator[_Touches]:
    """Views of one storage with different pitches are taken to share nothing."""
    storages, origins = np.array([each.tensor[:2] if each.tensor else (-1, 0) for each in channels]).T
    storage_of, starts = storages[copies.channel], origins[copies.channel] + copies.start
    is_sound = (copies.rows > 0) & (copies.run > 0) & (copies.pitch >= 0) & (starts >= 0)
    cells = 0
    for storage in np.unique(storages).tolist():
        own = np.flatnonzero((storage_of == storage) & is_sound)
        start, rows, run, pitch = starts[own], copies.rows[own], copies.run[own], copies.pitch[own]
        pitches = np.unique(pitch[run < pitch])
        flat = ~np.isin(pitch, pitches)
        rows, run = np.where(flat, 1, rows), np.where(flat, run + (rows - 1) * pitch, run)
        earlier = [each for each in residue if each.extent.storage == storage]
        for plane, chosen in [(_FLAT, flat), *((each, pitch == each) for each in pitches.tolist())]:
            if chosen.any():
                copy, cell, size, address = _cells(start[chosen], rows[chosen], run[chosen], plane)
                yield _Touches(own[chosen][copy], cell + cells, size, _ages(address, earlier))
                cells += cell.max() + 1


def _previous(cells: np.ndarray) -> np.ndarray:
    """For each touch, the one before it of the same cell, or -1."""
    order = np.argsort(cells, kind="stable")
    previous = np.full(len(cells), -1)
    previous[order[1:]] = np.where(cells[order[1:]] == cells[order[:-1]], order[:-1], -1)
    return previous


def _missed_bytes(
    copies: Copies, channels: Sequence[Channel], handed_over: np.ndarray, residue: Sequence[Resident]
) -> np.ndarray:
    """For copies in the order of time. A store goes to memory unless it replaces one that is still in L2."""
    parts = list(_touches(copies, channels, residue))
    if not parts:
        return np.zeros(len(copies.start))
    copy, cell, size, age = (np.concatenate(column) for column in zip(*parts, strict=True))
    traffic = np.cumsum(np.bincount(copy, size))
    epochs = int(min(_MOST_EPOCHS, 1 + traffic[-1] // _EPOCH_BYTES))
    epoch = np.minimum(1 + traffic * epochs // traffic[-1], epochs).astype(np.int64)[copy]
    previous = _previous(cell)
    last = np.where(previous < 0, 0, epoch[previous])
    # `grown[b, a]`: the bytes touched up to epoch b, whose touch before that was in epoch a or sooner.
    grown = np.bincount(epoch * (epochs + 1) + last, size, (epochs + 1) ** 2).reshape(epochs + 1, -1)
    grown = grown.cumsum(0).cumsum(1)
    stores = np.flatnonzero(~np.array([each.loads for each in channels])[copies.channel[copy]])
    stored = _previous(cell[stores])
    last[stores] = np.where(stored < 0, 0, epoch[stores[stored]])
    age[stores] = np.inf
    distance = grown[epoch, last] - grown[last, last] + np.where(last, 0, age)
    gone = (distance > chip.L2_BYTES) & ~(handed_over[copy] & (last == 0))
    return np.bincount(copy, size * gone, len(copies.start))


def _handed_over(survey: Survey, copies: Copies, on_cube: np.ndarray) -> np.ndarray:
    """The loads of what only the other side stores. Their order is rough, so they are taken to hit."""
    numbers: dict[Any, int] = {}
    tensors = np.array([numbers.setdefault(each.tensor, len(numbers)) for each in survey.channels])
    tensor, side = tensors[copies.channel], on_cube[copies.place].astype(np.int64)
    loads = np.array([each.loads for each in survey.channels])[copies.channel]
    stored = np.zeros((len(numbers), 2), bool)
    stored[tensor[~loads], side[~loads]] = True
    return loads & stored[tensor, 1 - side] & ~stored[tensor, side]


class Misses:
    """The share of each copy that goes to memory.

    The `together` blocks of a wave are taken to move in step. Those that read one tile share its miss.
    """

    def __init__(self, survey: Survey, together: int, residue: Sequence[Resident]) -> None:
        self._channels, self._together = survey.channels, together
        self._cores = 1 + max(core for _, core in survey.places)
        self._shares, self._firsts = np.zeros(0), np.zeros(1, np.int64)
        if not len(survey.copies.start):
            return
        cores = np.array([core for _, core in survey.places])
        teams = survey.blocks // together * self._cores + cores  # the same core of each block in a wave
        lengths = np.zeros(teams.max() + 1, np.int64)
        np.maximum.at(lengths, teams, np.bincount(survey.copies.place, minlength=len(teams)))
        team = teams[survey.copies.place]
        times = team // self._cores + (survey.copies.position + 0.5) / lengths[team]
        copies = survey.copies.take(np.argsort(times))
        missed = _missed_bytes(copies, survey.channels, _handed_over(survey, copies, cores == CUBE), residue)

        # The n-th copies of a team on one channel are averaged.
        channels = len(survey.channels)
        sequence = copies.place * channels + copies.channel
        counts = np.bincount(sequence, minlength=len(teams) * channels)
        nth = np.empty(len(sequence), np.int64)
        nth[np.argsort(sequence, kind="stable")] = np.arange(len(nth)) - np.repeat(
            counts.cumsum() - counts, counts
        )
        longest = np.zeros((len(lengths), channels), np.int64)
        np.maximum.at(longest, teams, counts.reshape(-1, channels))
        self._firsts = np.append(0, longest.cumsum())
        slots = self._firsts[teams[copies.place] * channels + copies.channel] + nth
        moved = np.bincount(slots, lines_moved(*copies[3:])[1])
        self._shares = np.bincount(slots, missed) / np.maximum(moved, 1)

    def of(self, block: int, core: int) -> dict[Channel, Iterator[float]]:
        """For each of a core's channels, in the order of its copies."""
        first = (block // self._together * self._cores + core) * len(self._channels)
        edges = self._firsts[first : first + len(self._channels) + 1]
        spans = zip(self._channels, edges, edges[1:], strict=False)
        return {channel: iter(self._shares[start:stop].tolist()) for channel, start, stop in spans}
