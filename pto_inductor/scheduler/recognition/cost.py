"""Rough estimates of whether a kernel beats the ATen ops that it would replace, at the sizes of a launch."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

import sympy
import torch
from torch import fx

from pto_inductor import chip
from pto_inductor.lowering import Refusal
from pto_inductor.lowering.graph import Graph
from pto_inductor.lowering.nodes import is_alias, op_name
from pto_inductor.lowering.sizes import Size
from pto_inductor.lowering.values import (
    Gather,
    GroupedMatmul,
    Matmul,
    Pick,
    Pointwise,
    Reduce,
    Scan,
    Store,
    Value,
    is_copy,
)
from pto_inductor.machine import Library, Machine, Roofline
from pto_inductor.options import Options
from pto_inductor.scheduler.cuts import without_matmuls
from pto_inductor.scheduler.form.patterns import has_softmax
from pto_inductor.scheduler.host.pieces import Piece
from pto_inductor.scheduler.recognition.fusion import Fusion
from pto_inductor.scheduler.recognition.region import Cut, Region, deepest
from pto_inductor.scheduler.schedule import Problem, best_outline, least_cycles
from pto_inductor.scheduler.sizes import Sizes, measure, require_launchable, require_narrow_heads

WORTH_A_BUILD_US = 10  # a kernel takes about a second to build, so it must save this much on each call
FEW_ROWS = 16  # with fewer, the weights are streamed and not packed
PACKING_ROWS = 128  # up to here, a library spends much of its time on packing the weights
FETCHING_ROWS = 512  # and up to here, a tenth or more on waiting for them
CACHED_WEIGHT_BYTES = 2**18
LARGE_STREAM_BYTES = 2**17  # of weights for a few rows. From here on, streaming them faster pays for a launch
LARGE_MATMUL = 2**24  # multiply-adds. From here on, a tenth of their time is more than a launch takes
DEEP_MATMUL = 256
ROW_PASS_IN_PACKS = 2  # one more pass over an element of the result takes as long as packing two weights

# On the chip.
DOUBT = 1.04  # the estimate of a kernel is about this far off, and a tie goes to the library
LATENCY_CYCLES = (
    3000  # of a short kernel's loads and stores. A real library has it too, and a roofline does not
)
SHORTEST_LIBRARY_CALL = 10_000  # about the least that the vendor has published for one of its ops
PASSES_OF_A_LIBRARY = 2  # a real one also reads a wide row twice

NARROW_CHAIN, WIDEST_CHAIN = 128, 512
SOFTMAXES = frozenset({"_softmax", "_safe_softmax", "_log_softmax", "logsumexp"})


class Apart(Cut):
    """A matmul is better left out of this kernel, but may have one of its own."""


@dataclass(frozen=True)
class Costs:
    graph: Graph
    machine: Machine
    symbols: Mapping[sympy.Symbol, int]  # as the launch has them
    options: Options = field(default_factory=Options)

    def size(self, size: Size) -> int:
        return max(self.graph.hint(size, self.symbols), 1)

    def sizes(self, fusion: Fusion) -> Sizes:
        return measure(fusion.form, [list(map(self.size, each.shape)) for each in fusion.arguments])

    def problem(self, fusion: Fusion) -> Problem:
        return Problem(fusion.form, self.sizes(fusion), fusion.dynamic)

    def require_something_to_fuse(self, region: Region, readers: Sequence[Value]) -> None:
        """`readers` are the root's."""
        if any(map(self._beats_library, region.ordered(Matmul))) or _picks_weights(region):
            return
        may_be_prologue = len(readers) == 1 and isinstance(readers[0], Matmul)
        if may_be_prologue and region.ordered(Gather) and not isinstance(self.machine.library, Library):
            return
        if all(each.numel == 1 and not isinstance(each, Reduce | Pick | Matmul) for each in region.members):
            raise Refusal("it is arithmetic on single numbers")
        if not any(map(_is_work, region.members)):
            is_matmul = bool(region.ordered(Matmul))
            raise Refusal("a matmul with nothing to fuse" if is_matmul else "a copy with nothing to fuse")

    def require_worthwhile_chain(self, fusion: Fusion) -> None:
        """Two matmuls share a kernel if the tiles of both fit the chip, and what lies between is large."""
        form, sizes = fusion.form, self.sizes(fusion)
        widest = max(sizes[axis] for axis in form.inner)
        if has_softmax(form):
            require_narrow_heads(form, sizes)  # a softmax's passes over stored scores always cost more
        elif widest > NARROW_CHAIN and (widest > WIDEST_CHAIN or sizes[form.streamed] < 4 * widest):
            raise Refusal("storing its factor costs less than a kernel for both matmuls would lose")

    def require_gain(self, fusion: Fusion, region: Region) -> None:
        """Raises `Cut` for a matmul that ATen does better, and `Refusal` if the whole kernel would lose."""
        if self.options.handoff == "library" and (matmuls := region.ordered(Matmul)):
            raise Cut(matmuls[0], "the option handoff='library' leaves matmuls to ATen")
        library = self.machine.library
        if _picks_weights(region):
            return
        nodes = [node for node in dict.fromkeys(each.origin for each in region.owned) if not is_alias(node)]
        if isinstance(library, Roofline):
            self._require_gain_over_roofline(fusion, region, nodes, library)
        elif library and not any(op_name(node) in SOFTMAXES for node in nodes):
            self._require_gain_on_cpu(fusion, region, nodes, library)

    def is_faster_merged(
        self, merged: Fusion, region: Region, first: Fusion, second: Fusion, cached: frozenset[str]
    ) -> bool:
        """`cached` are the second's operands that the first has just had in the cache."""
        library, problem = self.machine.library, self.problem(merged)
        if isinstance(library, Library) and region.ordered(Matmul):
            self._require_matmul_gain(merged, region, library)
        require_launchable(problem.form, problem.sizes)
        if best_outline(problem, self.options, self.machine).split == "product":
            return False  # it would run apart again
        apart = least_cycles(self.problem(first), self.options, self.machine)
        apart += least_cycles(self.problem(second), self.options, self.machine, cached)
        return least_cycles(problem, self.options, self.machine) < apart

    def _require_gain_over_roofline(
        self, fusion: Fusion, region: Region, nodes: list[fx.Node], library: Roofline
    ) -> None:
        problem, matmuls = self.problem(fusion), region.ordered(Matmul)
        require_launchable(problem.form, problem.sizes)
        fused = least_cycles(problem, self.options, self.machine)
        op_by_op = sum(
            library.call_cycles + self._bytes_moved(node) / library.bytes_per_cycle
            for node in nodes
            if not any(node is each.origin for each in matmuls)
        )
        slowest_kept = PASSES_OF_A_LIBRARY * op_by_op + SHORTEST_LIBRARY_CALL
        if not matmuls:
            if fused > slowest_kept:
                raise Refusal("the library should do these ops in half of a kernel's time, at these sizes")
            return
        rest = Piece(without_matmuls(problem.form))
        products = frozenset(node.detail.name for node in problem.form.stages.early)
        sizes = rest.sizes(problem.form, problem.sizes, self.machine)
        apart = least_cycles(Problem(rest.form, sizes, problem.dynamic), self.options, self.machine, products)
        if self._is_only_bias(region):  # which the library adds on its way
            apart = min(apart, LATENCY_CYCLES)
        elif apart > slowest_kept:  # the rest would get no kernel either
            apart = op_by_op
        apart += sum(self._roofline(each, library) for each in matmuls)
        # Logits that are only reduced can take gigabytes, so for those a tie goes to the kernel.
        is_stored = any(problem.form.streamed in output.dims for output in problem.form.outputs)
        spares_memory = not is_stored and self.size(matmuls[0].numel) * 2 > chip.L2_BYTES
        if not is_stored and any(output.dtype == torch.int64 for output in problem.form.outputs):
            spares_memory, fused = True, fused / DOUBT - LATENCY_CYCLES  # as for the greedy token
        if (fused / DOUBT if spares_memory else fused * DOUBT) > apart:
            reason = "at these sizes the library's matmul and a kernel after it should be faster"
            raise Cut(deepest(matmuls, self.graph), reason)

    def _roofline(self, matmul: Matmul, library: Roofline) -> float:
        work = self.size(matmul.numel) * self.size(matmul.source.shape[-1])
        peak = chip.CUBE_MACS_PER_CYCLE[8 * matmul.source.dtype.itemsize] * self.machine.blocks
        moved = (
            sum(self.size(each.numel) for each in (matmul, *matmul.sources)) * matmul.source.dtype.itemsize
        )
        return library.call_cycles + max(work / peak, moved / library.bytes_per_cycle)

    def _is_only_bias(self, region: Region) -> bool:
        origins = {each.origin for each in region.ordered(Matmul)}
        return all(each.origin in origins for each in filter(_is_work, region.owned))

    def _require_gain_on_cpu(
        self, fusion: Fusion, region: Region, nodes: list[fx.Node], library: Library
    ) -> None:
        if region.ordered(Matmul):
            self._require_matmul_gain(fusion, region, library)
            return
        in_aten = sum(library.call_us + self._bytes_moved(node) / library.bytes_per_us for node in nodes)
        moved = sum(self._bytes(result.value) * (3 if result.scatter else 1) for result in fusion.results)
        given = zip(fusion.form.operands, fusion.arguments, strict=True)
        moved += sum(self._bytes(each) for each in region.ordered(Gather))
        targets = [output.target for output in fusion.form.outputs]
        read = {
            each.window.value: each.packed_shape
            for own, each in given
            if not own.tables and own not in targets
        }
        for value, copied in read.items():
            largest = max(
                math.prod(map(self.size, each.shape))
                for each in fusion.arguments
                if each.window.value is value
            )
            moved += min(largest * value.dtype.itemsize, self._bytes(value)) * (3 if copied else 1)
        if in_aten - (library.launch_us + moved / library.bytes_per_us) < WORTH_A_BUILD_US:
            several = "these ops are too small for a kernel to save time on the CPU"
            raise Refusal(
                several if len(nodes) > 1 else "one op with nothing to fuse: ATen does it as fast on the CPU"
            )

    def _require_matmul_gain(self, fusion: Fusion, region: Region, library: Library) -> None:
        matmul = region.ordered(Matmul)[0]
        if matmul.source.dtype in library.fast_matmuls and self._is_deep(matmul):
            raise Cut(matmul, "ATen multiplies this type with instructions that the cpu target does not use")
        if self._is_only_bias(region) and not self._beats_library(matmul):
            raise Cut(
                matmul, "a matmul with nothing to fuse but its bias, which ATen adds as fast on the CPU"
            )
        form, sizes = fusion.form, self.sizes(fusion)
        contraction = form.stages.early[0]
        factors = (fusion.arguments[form.operands.index(each.detail)] for each in contraction.args)
        is_uncached = max(self._bytes(each.window.value) for each in factors) > CACHED_WEIGHT_BYTES
        if is_uncached and self._streams_badly(matmul):
            raise Cut(matmul, "one fp32 row times weights stored as [K, N] is faster in ATen on the CPU")
        if sizes[form.held] < FEW_ROWS and not any(form.streamed in each.dims for each in form.outputs):
            return  # threads share out the columns, and merge what they have reduced
        # With a reduction, threads share out only rows, and each packs all the weights for its few.
        repacked = (self.machine.blocks - 1) * sizes[contraction.detail.axis]
        if form.streamed in form.reduced and is_uncached and repacked > ROW_PASS_IN_PACKS * sizes[form.held]:
            raise Apart(matmul, "it has too few rows to share out among the threads")

    def _beats_library(self, matmul: Matmul) -> bool:
        """Whether a kernel is faster even at the bare matmul."""
        library = self.machine.library
        if not isinstance(library, Library) or matmul.source.dtype in library.fast_matmuls:
            return False
        *batch, rows, columns = map(self.size, matmul.shape)
        depth, is_slow = self.size(matmul.source.shape[-1]), matmul.source.dtype in library.slow_matmuls
        has_large_weights = columns * depth * matmul.source.dtype.itemsize >= LARGE_STREAM_BYTES
        if rows < FEW_ROWS <= min(columns, depth):
            return has_large_weights and not self._streams_badly(matmul)
        if min(rows, columns, depth) < FEW_ROWS:
            return False
        # The gradient of a weight has a turned left factor, which we must pack as well.
        is_turned = tuple(matmul.factors[0].strides[-2:-1]) == (1,)
        is_even = matmul.source.dtype in library.even_matmuls and not is_turned
        freezing = self.options.freezing
        if rows <= PACKING_ROWS and has_large_weights:
            return is_slow or is_even or freezing
        is_slow |= is_even and has_large_weights and (freezing or rows <= FETCHING_ROWS)
        return is_slow and math.prod(batch) * rows * columns * depth >= LARGE_MATMUL

    def _streams_badly(self, matmul: Matmul) -> bool:
        """A tile takes a short piece of each line of such weights, where ATen reads them from end to end."""
        (left, right), (rows, columns) = matmul.factors, map(self.size, matmul.shape[-2:])
        across_depth = right.strides[-1:] if rows == 1 else left.strides[-2:-1] if columns == 1 else ()
        return matmul.source.dtype == torch.float32 and rows != columns and tuple(across_depth) == (1,)

    def _is_deep(self, matmul: Matmul) -> bool:
        """Whether the arithmetic takes far longer than any pass over the result."""
        depth = self.size(matmul.source.shape[-1])
        return depth >= DEEP_MATMUL and self.size(matmul.numel) * depth >= 8 * LARGE_MATMUL

    def _bytes(self, value: Value) -> int:
        sizes = (size for size, step in zip_longest(value.shape, value.strides) if step != 0)
        return math.prod(map(self.size, sizes)) * value.dtype.itemsize

    def _bytes_moved(self, node: fx.Node) -> int:
        """What an ATen op reads and writes."""
        results = [node] if node in self.graph.value_of else list(node.users)
        tensors = (
            each for each in (*node.all_input_nodes, *results) if torch.is_tensor(each.meta.get("val"))
        )
        values = [self.graph.value_of[each] for each in tensors]
        if isinstance(values[-1], Gather | Store):  # only some elements of the tensor move
            return 2 * self.size(values[-1].numel) * values[-1].dtype.itemsize
        return sum(map(self._bytes, values))


def _picks_weights(region: Region) -> bool:
    """The library would copy those that are picked or widened, or take the groups one after another."""
    factors = (factor for matmul in region.ordered(Matmul) for factor in matmul.factors)
    return bool(region.ordered(GroupedMatmul)) or any(
        region.gathers(each) or each.dtype.itemsize == 1 for each in factors
    )


def _is_work(value: Value) -> bool:
    return isinstance(value, Pointwise | Reduce | Pick | Scan) and not is_copy(value)
