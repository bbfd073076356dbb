"""Follows undefined data from the op that first reads it to the tensor that it reaches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from pto_inductor.errors import UninitializedError
from pto_inductor.targets.sim.checker.history import zeros
from pto_inductor.targets.sim.memory import NEVER_WRITTEN, Buffer, Memory
from pto_inductor.targets.sim.pipes import Site
from pto_inductor.targets.sim.regions import Region, Shape

# Takes the sources' values, then each source's poison codes, and returns the destination's codes.
Spread = Callable[..., np.ndarray]
_HINT = "give every operand its valid shape with pl.set_validshape before it is used, or fill the tile first"


class Poison:
    """A poison code stands for the first instruction that read the undefined data."""

    def __init__(self) -> None:
        self._codes: dict[tuple[Site, str], int] = {}
        self._stores: dict[Memory, list[tuple[Site, Region]]] = {}  # of poison that nothing has read back

    def code(self, site: Site, cause: str) -> int:
        """Once the codes run out, poison still spreads, but without its origin."""
        return min(self._codes.setdefault((site, cause), len(self._codes) + 1), NEVER_WRITTEN)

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
            codes[codes == NEVER_WRITTEN] = self.code(
                site, f"reads a part of `{region.name}` that nothing had written"
            )
        return codes

    def flow(
        self,
        site: Site,
        out: Region,
        sources: Sequence[Region],
        found: Sequence[np.ndarray | None],
        values: Sequence[np.ndarray],
        spread: Spread | None,
    ) -> None:
        """`found` is what `of` gave for each source."""
        poisoned = [codes for codes in found if codes is not None]
        if self._stores:
            for source in sources:  # a tensor that the kernel reads back is a workspace, not yet a result
                self._stores.pop(source.memory, None)
        if not poisoned:
            out.set_poison(None)
            return
        if spread is None:
            result = reduce(np.maximum, poisoned)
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

    def spoil(self, region: Region, site: Site, what: str) -> None:
        region.set_poison(np.full((1, 1), self.code(site, f"does not write {what}"), np.uint8))

    def require_defined(self, region: Region, site: Site) -> None:
        """For a read into a scalar, beyond which poison cannot be followed."""
        codes = self.of(region, site)
        if codes is not None:
            message = f"{site.name} reads an undefined value from `{region.name}`"
            raise UninitializedError(message + self._origin(int(codes.max())), site.span, _HINT)

    def finish(self) -> None:
        for stores in self._stores.values():
            for site, region in stores:
                codes = region.poison()
                if codes is not None:
                    row, column = np.argwhere(codes)[0]
                    message = (
                        f"{np.count_nonzero(codes)} of the {list(region.shape)} elements that {site.name} "
                        f"writes to `{region.name}` are undefined, the first at [{row}, {column}]"
                    )
                    raise UninitializedError(
                        message + self._origin(int(codes[row, column])), site.span, _HINT
                    )

    def _origin(self, code: int) -> str:
        for (site, cause), its_code in self._codes.items():
            if its_code == code != NEVER_WRITTEN:
                return f"\n  because {site.name} {cause}\n    at {site.span}: {site.span.text}"
        return ""
