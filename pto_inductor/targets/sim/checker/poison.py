"""Follows undefined data from the op that first reads it to the tensor that it reaches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from pto_inductor.errors import Span, UninitializedError
from pto_inductor.targets.sim.checker.history import zeros
from pto_inductor.targets.sim.checker.reporter import Reporter
from pto_inductor.targets.sim.memory import NEVER_WRITTEN, Buffer, Memory
from pto_inductor.targets.sim.pipes import Site
from pto_inductor.targets.sim.regions import Footprint, Region, Shape

# Takes the sources' values, then each source's poison codes, and returns the destination's codes.
Spread = Callable[..., np.ndarray]
_HINT = "give every operand its valid shape with pl.set_validshape before it is used, or fill the tile first"
_SINCE_EMPTY = " since torch.empty made it"
_EMPTY_HINT = "read only what has been stored, or make the tensor with torch.zeros"


class Poison:
    """A poison code stands for the first instruction that read the undefined data."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._codes: dict[tuple[str, Span, str], int] = {}  # by op, line and cause
        self._stores: dict[Memory, list[tuple[Site, Region]]] = {}  # of poison that nothing has read back

    def code(self, site: Site, cause: str) -> int:
        """Once the codes run out, poison still spreads, but without its origin."""
        return min(self._codes.setdefault((site.name, site.span, cause), len(self._codes) + 1), NEVER_WRITTEN)

    def of(self, region: Region, site: Site, fresh: Shape | None = None) -> np.ndarray | None:
        """What lies outside the `fresh` part of a region is left over from earlier use."""
        codes = region.poison()
        if fresh:
            outside = np.full(
                region.shape, self.code(site, f"reads `{region.name}` outside its valid shape"), np.uint8
            )
            rows, columns = fresh
            outside[:rows, :columns] = 0 if codes is None else codes[:rows, :columns]
            codes = outside
        if codes is not None and codes.max() == NEVER_WRITTEN:
            since = "" if isinstance(region.memory, Buffer) else _SINCE_EMPTY
            cause = f"reads a part of `{region.name}` that nothing had written{since}"
            codes[codes == NEVER_WRITTEN] = self.code(site, cause)
        return codes

    def note_read(self, memory: Memory) -> None:
        """A tensor that the kernel reads back is a workspace, not yet a result."""
        self._stores.pop(memory, None)

    def flow(
        self,
        site: Site,
        out: Region,
        sources: Sequence[Region],
        found: Sequence[np.ndarray | None],
        values: Sequence[np.ndarray],
        spread: Spread | None,
    ) -> None:
        """`found` is what `of` gave for each source, of which at least one has poison."""
        if spread is None:
            result = reduce(np.maximum, (codes for codes in found if codes is not None))
        else:
            pairs = zip(sources, found, strict=True)
            result = spread(
                values, *(np.zeros(s.shape, np.uint8) if codes is None else codes for s, codes in pairs)
            )
        if not isinstance(out.memory, Buffer) and result.any():
            if out.memory.poison is None:
                out.memory.poison = zeros(len(out.memory.data), np.uint8)
            self._stores.setdefault(out.memory, []).append((site, out))
        out.set_poison(result)

    def blame(
        self, memory: Memory, stored: Sequence[Footprint], origin: Callable[[], tuple[Site, str]]
    ) -> None:
        """Gives an origin to the poison that a vector function has stored without one."""
        assert memory.poison is not None
        parts = [codes for each in stored if (codes := each.of(memory.poison)).max() == NEVER_WRITTEN]
        if parts:
            code = self.code(*origin())
            for codes in parts:
                codes[codes == NEVER_WRITTEN] = code

    def spoil(self, region: Region, site: Site, what: str) -> None:
        region.set_poison(np.full((1, 1), self.code(site, f"does not write {what}"), np.uint8))

    def require_defined(self, region: Region, site: Site) -> None:
        """For a read into a scalar, beyond which poison cannot be followed."""
        codes = self.of(region, site)
        if codes is not None:
            self._report(site, f"{site.name} reads an undefined value from `{region.name}`", int(codes.max()))

    def finish(self) -> None:
        for stores in self._stores.values():
            for site, region in stores:
                codes = region.poison()
                if codes is None:
                    continue
                # One finding for each origin, so that a harmless one, ignored, hides no other.
                origins, firsts, counts = np.unique(codes, return_index=True, return_counts=True)
                for first, code, count in sorted(zip(firsts, origins, counts, strict=True)):
                    if code:
                        row, column = divmod(first, codes.shape[1])
                        message = (
                            f"{count} of the {list(region.shape)} elements that {site.name} "
                            f"writes to `{region.name}` are undefined, the first at [{row}, {column}]"
                        )
                        self._report(site, message, int(code))

    def _report(self, site: Site, message: str, code: int) -> None:
        origins: list[Span] = []
        hint = _HINT
        for (name, span, cause), its_code in self._codes.items():
            if its_code == code != NEVER_WRITTEN:
                message += f"\n  because {name} {cause}\n    at {span}: {span.text}"
                origins.append(span)
                hint = _EMPTY_HINT if cause.endswith(_SINCE_EMPTY) else hint
        self._reporter.fault(UninitializedError(message, site.span, hint), *origins)
