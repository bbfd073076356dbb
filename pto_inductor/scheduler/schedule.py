"""From a form and the sizes of a launch to a host program."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pto_inductor.machine import Machine
from pto_inductor.options import Options
from pto_inductor.scheduler.form import Axis, Form
from pto_inductor.scheduler.host import HostProgram, Step, chunks, key_ranges, split
from pto_inductor.scheduler.host.launches import single
from pto_inductor.scheduler.plan import Plan
from pto_inductor.scheduler.search import best_plan
from pto_inductor.scheduler.sizes import Sizes, bucket, measure, require_launchable
from pto_inductor.scheduler.verify import verify_plan


@dataclass(frozen=True)
class Outline:
    """The kernels that a form runs as, each with its bucket. All sizes in those buckets share it."""

    form: Form
    kernels: tuple[tuple[Form, Sizes], ...]  # the first does most of the work
    steps: Callable[[Form, Sequence[Plan]], list[Step]]


def outline_for(
    form: Form,
    shapes: Sequence[Sequence[int]],
    scalars: Sequence[float],
    cores: int,
    static_length: bool,
    has_values: bool = True,
) -> Outline:
    """Raises `Refusal` for sizes that no kernel takes. Without values, a mask tensor cannot be searched."""
    sizes = measure(form, shapes, scalars)
    require_launchable(sizes)

    def sized(
        kernel: Form, lengths: dict[Axis, int] | None = None, static: bool = static_length
    ) -> tuple[Form, Sizes]:
        own = dataclasses.replace(sizes, lengths=tuple(lengths.items())) if lengths else sizes
        return kernel, bucket(kernel, own, static)

    if chunks.needs_chunks(form, sizes):
        product = chunks.product_form(form)
        lengths = {product.held: sizes[form.held], product.streamed: sizes[form.outputs[0].dense]}
        lengths |= dict.fromkeys(product.inner, chunks.CHUNK_ELEMENTS)  # a chunk is never deeper
        return Outline(form, (sized(chunks.weights_form(form)), sized(product, lengths)), chunks.chunk_steps)
    if split.is_worth_splitting(form, sizes, cores):
        merge = split.merge_form(form)
        lengths = {merge.held: sizes[form.outputs[0].dense], merge.streamed: cores}
        return Outline(
            form, (sized(split.partial_form(form)), sized(merge, lengths, True)), split.split_steps
        )
    if has_values and (excluded := key_ranges.excluded_keys(form, sizes, shapes, static_length)):
        kernels = sized(key_ranges.ranged_form(form)), sized(key_ranges.search_form(form, excluded))
        return Outline(form, kernels, key_ranges.ranged_steps)
    return Outline(form, (sized(form),), single)


@functools.lru_cache(maxsize=512)
def schedule(outline: Outline, options: Options, machine: Machine, main: Plan | None = None) -> HostProgram:
    """`main` is a plan for the first kernel, in place of the cheapest. Pinned tiles are only for that one."""
    first, *others = outline.kernels
    untiled = dataclasses.replace(options, tile=())
    plans = [
        main or best_plan(*first, options, machine),
        *(best_plan(*each, untiled, machine) for each in others),
    ]
    for plan in plans:
        verify_plan(plan)
    return HostProgram(outline.form, tuple(outline.steps(outline.form, plans)), plans[0])
