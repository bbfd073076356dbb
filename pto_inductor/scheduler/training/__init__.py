"""Rewrites a joint graph so that its backward pass recomputes attention's scores and a loss's logits.

Autograd has already differentiated every op, so any score expression trains. What changes here is only what
the forward pass saves: a few numbers per row, in place of the whole matrix. The chains are those that the
recogniser of inference finds in the forward pass. Each step is an identity of plain ATen ops, so the
gradients are right whether or not a kernel takes them afterwards.
"""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import fx

from pto_inductor.lowering.nodes import base_of, has_effect, op_name
from pto_inductor.lowering.values import Reduce
from pto_inductor.machine import Machine
from pto_inductor.scheduler.training import losses, row_sums, saving, softmaxes
from pto_inductor.scheduler.training.sites import Chain, Joint, is_backward

aten = torch.ops.aten


def recompute_scores(
    module: fx.GraphModule, forward_outputs: int, parameters: Collection[int], machine: Machine
) -> None:
    """`parameters` are the positions of the inputs that are a model's weights."""
    graph = module.graph
    if not any(op_name(node) in ("mm", "bmm", "addmm", "baddbmm") for node in graph.nodes):
        return
    saved = saving.saved_by_eager(graph)
    softmaxes.separate_maxima(graph)
    joint = Joint(module, forward_outputs)
    chains, loss_sites = joint.chains(parameters, machine), _loss_sites(joint)
    spelled = [
        node
        for node in graph.nodes
        if node.target in softmaxes.SOFTMAXES and any(node in each.nodes for each in chains)
    ]
    for softmax in spelled:
        softmaxes.spell_out(softmax)
    ends = {softmaxes.spell_out(softmax, losses.row_total): logits for softmax, logits in loss_sites.items()}
    if spelled or ends:
        joint = Joint(module, forward_outputs)
        chains = joint.chains(parameters, machine)

    recomputed = {
        node for end, logits in ends.items() for node in joint.ancestors([end], joint.matmuls_of(logits)[0])
    }
    # The proofs all read the graph as it stands, before any of them changes it.
    analysed = [row_sums.RowSums(joint, chain) for chain in chains]
    proofs = [(each.chain, each.behind(), each.proved()) for each in analysed]
    ancestors = [joint.ancestors(chain.product.origin.all_input_nodes, chain.scores) for chain in chains]
    returned = set(map(base_of, joint.returned))
    for chain, behind, proved in proofs:
        for total, equal in proved.items():
            if equal:
                row_sums.replace_row_sum(total, equal, chain, returned)
            else:
                row_sums.drop_zero(total)
        sums = (
            each for each in behind if isinstance(each, Reduce) and each.source.numel == chain.scores.numel
        )
        for total in {each.origin for each in sums if op_name(each.origin) == "sum"} - proved.keys():
            row_sums.sum_rows_first(total)
    _drop_unread(graph)
    for chain, nodes in zip(chains, ancestors, strict=True):
        recomputed |= set() if _finds_its_maximum_again(chain, nodes, joint) else nodes

    inputs = {node for node in graph.nodes if node.op == "placeholder"}
    saving.copy_into_backward(graph, recomputed, (inputs | returned) - saved - recomputed)
    module.recompile()


def _loss_sites(joint: Joint) -> dict[fx.Node, fx.Node]:
    """Each log-softmax of a loss, with the matmul that gives its logits."""
    found = (
        node
        for node in joint.graph.position
        if node in joint.forward and node.target is aten._log_softmax.default
    )
    return {node: logits.origin for node in found if (logits := losses.logits_of(node, joint))}


def _drop_unread(graph: fx.Graph) -> None:
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output") or has_effect(node))


def _finds_its_maximum_again(chain: Chain, recomputed: Collection[fx.Node], joint: Joint) -> bool:
    """A maximum's gradient goes to the scores that equal it. Computed again, those may be an ulp off."""
    scores = [node for node in recomputed if joint.is_scores(node, chain.scores)]
    return any(
        op_name(user) == "eq" and is_backward(user) and len(user.all_input_nodes) > 1
        for node in scores
        for user in node.users
    )
