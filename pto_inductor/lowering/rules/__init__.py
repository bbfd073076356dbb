"""What each ATen op means in the fusion IR.

A rule takes a description of the node's result, then the node's own arguments, with values for tensors. It
returns a new value for each result, which is then cast to the result's type, or raises `Refusal`.
"""

from pto_inductor.lowering.rules import elements, lookups, losses, norms, quantised, reductions
from pto_inductor.lowering.rules.elements import constant
from pto_inductor.lowering.rules.table import RULES, Result

__all__ = ["RULES", "Result", "constant", "elements", "lookups", "losses", "norms", "quantised", "reductions"]
