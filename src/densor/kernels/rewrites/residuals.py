"""Compensation for the rounding error of a logsumexp, where the logsumexp is later subtracted from its terms.

A softmax is written `z[i] = logsumexp(s[i, j] for j)` and then `exp(s[i, j] - z[i])`. The result `z` is the greatest
term plus the logarithm of a sum, rounded. If two terms are both 1e8 in float32, `z` is 1e8 too: `log 2` is lost, each
weight is 1, and a weighted mean comes out twice too large.

So `z` is treated as an unevaluated sum `z + r` of two floats, as in compensated summation, where the *residual* `r` is
the rounding error of `z`. A sum or a difference that contains `z` is computed as written, so that the large parts
cancel exactly, and `r` is added last, with the sign that `z` has: `exp((s - z) - r)`. In exact arithmetic `r` is 0, so
the rewrite is valid whatever the other addends are, and need not prove that they are the terms of `z`. The residual is
treated as a constant in derivatives, since the derivative of `z` is already that of the exact value.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from densor.kernels.ir import expr
from densor.kernels.ir.comprehension import Comprehension
from densor.kernels.ir.expr import Node
from densor.kernels.ir.traversal import rebuild, walk

# One sum carries at most this many residuals, so that the rewrite takes linear time. The limit was chosen by hand.
_MAX_PENDING = 4


class _Sum(NamedTuple):
    """An expression, and the residuals that have yet to be added to it."""

    value: Node
    pending: tuple[tuple[int, Node], ...] = ()  # Pairs of a sign, 1 or -1, and a residual.
    # Whether `value` is a sum or a difference, and not just `z` or `-z`. If it is not, `completed` drops the residual,
    # since `z + r` would round back to `z`.
    is_sum: bool = False

    def completed(self) -> Node:
        """Return the expression with its pending residuals added."""
        value = self.value
        for sign, residual in self.pending if self.is_sum else ():
            value = value + residual if sign > 0 else value - residual
        return value

    def negated_residuals(self) -> tuple[tuple[int, Node], ...]:
        return tuple((-sign, residual) for sign, residual in self.pending)


def _add(op: str, a: _Sum, b: _Sum) -> _Sum:
    """Return the sum or the difference of two expressions, of which at least one has a pending residual."""
    if op == "sub":
        return _Sum(a.value - b.value, a.pending + b.negated_residuals(), is_sum=True)
    # Write `term + z` as `term - (-z)`, so that `term` is rounded first. If `term` is a product, back ends would turn
    # the sum, but not the difference, into a fused multiply-add. The product would then be left unrounded, whereas it
    # was rounded inside the logsumexp, and the two would not cancel exactly.
    term, logsumexp = (a, b) if b.pending else (b, a)
    return _Sum(term.value - -logsumexp.value, a.pending + b.pending, is_sum=True)


def compensated(comp: Comprehension, residual_of: Callable[[Node], Node | None]) -> Comprehension:
    """Return `comp` with residuals added to the sums in its term that read a logsumexp.

    `residual_of` returns the residual for a read, or None if the array that it reads is not a logsumexp.
    """
    residuals = {read: residual for read in comp.reads if (residual := residual_of(read))}
    if not residuals:
        return comp
    sums: dict[Node, _Sum] = {}
    for node in walk(comp.term):
        args = [sums[arg] for arg in node.args]
        has_pending = any(arg.pending for arg in args)
        # A logsumexp may add an earlier logsumexp to its terms, as each pass of a separable convolution in the log
        # domain does. Nothing cancels in that addition, so the earlier logsumexp's residual is not added to it.
        is_chained = comp.op == "logsumexp" and node is comp.term and node.op == "add"
        is_chained = is_chained and all(sign > 0 for arg in args for sign, _ in arg.pending)
        if node in residuals:
            sums[node] = _Sum(node, ((1, expr.apply("stop", residuals[node])),))
        elif has_pending and node.op == "neg":
            sums[node] = _Sum(-args[0].value, args[0].negated_residuals(), args[0].is_sum)
        elif has_pending and node.op in ("add", "sub") and not is_chained:
            total = _add(node.op, *args)
            sums[node] = total if len(total.pending) <= _MAX_PENDING else _Sum(total.completed())
        elif _is_checked_read(node) and args[1].pending:
            # A read of a logsumexp keeps its residual through the range test around it.
            sums[node] = _Sum(node, args[1].pending)
        else:
            sums[node] = _Sum(rebuild(node, [arg.completed() for arg in args]))
    return comp.with_term(comp.op, sums[comp.term].completed())


def _is_checked_read(node: Node) -> bool:
    """Return whether `node` is `in range ? read : NaN`, a front end's form for a data-dependent subscript."""
    if node.op != "select" or node.dtype.kind != "f":
        return False
    return node.args[1].op == "read" and node.args[2] is expr.const(math.nan, node.dtype)
