"""Finds the structure of attention in the expression of a matmul's computed factor."""

from __future__ import annotations

from dataclasses import dataclass

from pto_inductor.lowering.expr import Expr, apply, postorder, rewrite, substitute, where
from pto_inductor.lowering.formulas import MINUS_INFINITY, ONE, ZERO, eq, exp, log, logsumexp, simplify


@dataclass(frozen=True)
class Softmax:
    scores: Expr
    largest: Expr
    total: Expr
    zero_masked_rows: bool
    scale: Expr | None  # what multiplies the normalised weights


def holds(node: Expr, *ops: str) -> bool:
    return any(each.op in ops for each in postorder([node]))


def find_softmax(weights: Expr) -> Softmax | None:
    """Reads `weights` as a softmax along the row, times anything that is known without it."""
    for largest in reversed([node for node in postorder([weights]) if node.op == "row_max"]):
        scores = largest.args[0]
        total = apply("row_sum", exp(scores - largest))
        plain = exp(scores - largest) / total
        safe = where(eq(largest, MINUS_INFINITY), 0, plain)
        through_logs = exp(scores - largest - log(total)), exp(scores - logsumexp(largest, total))
        for form in (safe, plain, *through_logs):
            if form in postorder([weights]) and is_multiple(weights, form):
                (scale,) = rewrite([substitute(weights, {form: ONE})], simplify)
                if (
                    scores.op == "sub"
                    and scores.args[1] is apply("row_max", scores.args[0])
                    and form is plain
                ):
                    scores = scores.args[0]  # the user steadied the softmax by hand as well
                if not holds(scale, "matmul", "row_max", "row_sum") and not holds(
                    scores, "row_max", "row_sum"
                ):
                    return Softmax(scores, largest, total, form is safe, None if scale is ONE else scale)
    return None


def is_multiple(node: Expr, factor: Expr) -> bool:
    """Whether `node` is `factor` times something that does not hold `factor`."""
    multiples = {factor, ZERO}
    holders = {factor}
    for each in postorder([node], lambda each: each is factor):
        if each is factor or holders.isdisjoint(each.args):
            continue
        holders.add(each)
        multiple = [arg in multiples for arg in each.args]
        free = [arg not in holders for arg in each.args]
        match each.op:
            case "mul":
                kept = (multiple[0] and free[1]) or (multiple[1] and free[0])
            case "div":
                kept = multiple[0] and free[1]
            case "add" | "sub" | "neg":
                kept = all(multiple)
            case "where":
                kept = free[0] and all(multiple[1:])
            case _:
                kept = False
        if kept:
            multiples.add(each)
    return node in multiples


def expose_mask(node: Expr) -> Expr:
    """Turns the addition of a mask of -inf into a choice, which shows a kernel the tiles to skip.

    It is a rule for `rewrite`. An infinite or NaN score that the mask excludes no longer spreads.
    """
    if node.op == "add":
        for scores, mask in (node.args, node.args[::-1]):
            if mask.op == "where" and MINUS_INFINITY in mask.args[1:] and holds(scores, "matmul"):
                branches = (
                    each if each is MINUS_INFINITY else simplify(scores + each) for each in mask.args[1:]
                )
                return where(mask.args[0], *branches)
    return node
