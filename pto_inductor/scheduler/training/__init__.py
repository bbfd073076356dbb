"""Rewrites a joint graph so that its forward pass saves little, and its backward pass fuses.

Autograd has already differentiated every op, so any expression trains. What changes here is only what the
forward pass saves, and how the backward pass is spelled. Each step is an identity of plain ATen ops, so the
gradients are right whether or not a kernel takes them afterwards.
"""

from __future__ import annotations

from collections.abc import Collection

from torch import fx

from pto_inductor.machine import Machine
from pto_inductor.scheduler.training import (
    attention,
    casts,
    cheap,
    kept,
    losses,
    scales,
    sinks,
    slices,
    softmaxes,
    summed,
)
from pto_inductor.scheduler.training.passes import Passes, drop_unread


def recompute_scores(
    module: fx.GraphModule, forward_outputs: int, parameters: Collection[int], machine: Machine
) -> None:
    """`parameters` are the positions of the inputs that are a model's weights."""
    graph = module.graph
    passes = Passes(graph, forward_outputs, parameters)
    casts.narrow_before_repeating(passes)
    casts.drop_round_trips(passes)
    casts.share(passes)
    slices.join_gradients(graph)
    softmaxes.separate_maxima(graph)
    sinks.separate(graph)
    summed.join(graph)
    drop_unread(graph)
    chains = attention.recompute(module, passes, machine)
    in_attention = {node for chain in chains for node in chain.nodes}
    losses.recompute(passes, in_attention)
    scales.move_into_matmuls(graph)
    drop_unread(graph)
    cheap.recompute(passes)
    drop_unread(graph)
    kept.tag(passes, chains, in_attention)
    module.recompile()
