"""Identities on expressions. A rule returns a replacement for the root, or None."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from nnlib.pointwise.expressions import Apply, Expr, topological_order

Rule = Callable[[Expr], Expr | None]


def cancel_negations(expr: Expr) -> Expr | None:
    """−(−x) → x. Exact, signed zeros included: negation never rounds."""
    match expr:
        case Apply("neg", (Apply("neg", (x,)),)):
            return x
    return None


def swap_difference(expr: Expr) -> Expr | None:
    """−(x − y) → y − x. Rounding is symmetric, so this is exact, except that x = y gives +0."""
    match expr:
        case Apply("neg", (Apply("sub", (x, y)) as difference,)):
            return replace(difference, operands=(y, x))
    return None


KEEPING_BITS = (cancel_negations,)
KEEPING_VALUES = (*KEEPING_BITS, swap_difference)


def rewrite(roots: Sequence[Expr], rules: Sequence[Rule]) -> list[Expr]:
    """Apply the rules from the inputs upwards. What the roots share stays shared."""
    rewritten: dict[Expr, Expr] = {}
    for node in topological_order(*roots):
        new = node
        if isinstance(node, Apply):
            new = replace(node, operands=tuple(rewritten[operand] for operand in node.operands))
        for rule in rules:
            new = rule(new) or new
        rewritten[node] = new
    return [rewritten[root] for root in roots]
