"""Has the backward pass compute attention's scores again, from a few numbers for each row.

The chains are those that the recogniser of inference finds in the forward pass.
"""

from __future__ import annotations

from collections.abc import Collection

from torch import fx

from pto_inductor.lowering.nodes import op_name
from pto_inductor.lowering.values import Reduce
from pto_inductor.machine import Machine
from pto_inductor.scheduler.training import products, row_sums, saving, softmaxes
from pto_inductor.scheduler.training.passes import Passes, drop_unread, is_compared_later
from pto_inductor.scheduler.training.sites import Chain, Joint
from pto_inductor.scheduler.training.tensors import MATMULS


def recompute(module: fx.GraphModule, passes: Passes, machine: Machine) -> list[Chain]:
    graph = module.graph
    if not any(node.target in MATMULS for node in graph.nodes):
        return []
    joint = Joint(module, passes)
    chains = joint.chains(machine)
    spelled = sorted({node for each in chains for node in each.nodes if node.target in softmaxes.SOFTMAXES})
    for softmax in spelled:
        softmaxes.spell_out(softmax)
    if spelled:
        joint = Joint(module, passes)
        chains = joint.chains(machine)

    # The proofs all read the graph as it stands, before any of them changes it.
    analysed = [row_sums.RowSums(joint, chain) for chain in chains]
    proofs = [(each.chain, each.behind(), each.proved()) for each in analysed]
    ancestors = [joint.ancestors(chain.product.origin.all_input_nodes, chain.scores) for chain in chains]
    returned = passes.returned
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
    for chain in chains:
        products.turn_keys_gradient(chain.scores.origin)
    drop_unread(graph)
    recomputed: set[fx.Node] = set()
    for chain, nodes in zip(chains, ancestors, strict=True):
        recomputed |= set() if _finds_its_maximum_again(chain, nodes, joint) else nodes
    saving.copy_into_backward(graph, recomputed, passes.exposed - recomputed)
    return chains


def _finds_its_maximum_again(chain: Chain, recomputed: Collection[fx.Node], joint: Joint) -> bool:
    return any(is_compared_later(node) for node in recomputed if joint.is_scores(node, chain.scores))
