"""Giving back to a logsumexp what rounding took from it, where it is subtracted from its own terms.

A softmax is written `z(i) logsumexp=! s(i, j)` and then `exp(s(i, j) - z(i))`. The result `z` is the greatest term plus
the logarithm of a sum, rounded. If two terms are both 1e8 in float32, `z` is 1e8 too: `log 2` is lost, each weight is
1, and a weighted mean comes out twice too large.

So `z` is treated as an unevaluated sum `z + r` of two floats, as in compensated summation, where the residual `r` is
the rounding error of `z`. A sum that has `z` among its addends is computed as written, so that the large parts cancel
exactly, and `r` is added last: `exp((s - z) - r)`. That is the same number in exact arithmetic, whatever the other
addends are, so nothing has to be proved about them. The residual has no derivative, since that of `z` is already the
derivative of the exact value.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from densor.kernels.ir import expr
from densor.kernels.ir.comprehension import Comprehension
from densor.kernels.ir.expr import Node
from densor.kernels.ir.rewrite import rebuild, walk

_MOST_RESIDUALS = 4  # are carried along one sum, so that the rewrite takes linear time


class _Sum(NamedTuple):
    """An expression, and the signed residuals that it still lacks."""

    value: Node
    owed: tuple[tuple[int, Node], ...] = ()
    is_sum: bool = False  # A logsumexp with nothing added to it would only round its residual away again.

    def completed(self) -> Node:
        value = self.value
        for sign, residual in self.owed if self.is_sum else ():
            value = value + residual if sign > 0 else value - residual
        return value

    def negated_residuals(self) -> tuple[tuple[int, Node], ...]:
        return tuple((-sign, residual) for sign, residual in self.owed)


def _add(op: str, a: _Sum, b: _Sum) -> _Sum:
    """The sum or difference of two expressions, of which at least one is owed a residual."""
    if op == "sub":
        return _Sum(a.value - b.value, a.owed + b.negated_residuals(), is_sum=True)
    # Back ends fuse a product into a sum, but not into a difference. The term must round as it did in the logsumexp.
    term, logsumexp = (a, b) if b.owed else (b, a)
    return _Sum(term.value - -logsumexp.value, a.owed + b.owed, is_sum=True)


def compensated(comp: Comprehension, residual_of: Callable[[Node], Node | None]) -> Comprehension:
    """`comp`, with the residuals added. `residual_of` gives that of a read, or None if it is not of a logsumexp."""
    residuals = {read: residual for read in comp.reads if (residual := residual_of(read))}
    if not residuals:
        return comp
    done: dict[Node, _Sum] = {}
    for node in walk(comp.term):
        args = [done[arg] for arg in node.args]
        owes = any(arg.owed for arg in args)
        # Passes of a separable convolution add one logsumexp inside the next. Nothing cancels, so they are left alone.
        is_chained = comp.op == "logsumexp" and node is comp.term and node.op == "add"
        is_chained = is_chained and all(sign > 0 for arg in args for sign, _ in arg.owed)
        if node in residuals:
            done[node] = _Sum(node, ((1, expr.apply("stop", residuals[node])),))
        elif owes and node.op == "neg":
            done[node] = _Sum(-args[0].value, args[0].negated_residuals(), args[0].is_sum)
        elif owes and node.op in ("add", "sub") and not is_chained:
            total = _add(node.op, *args)
            done[node] = total if len(total.owed) <= _MOST_RESIDUALS else _Sum(total.completed())
        elif _is_checked_read(node) and args[1].owed:
            done[node] = _Sum(node, args[1].owed)
        else:
            done[node] = _Sum(rebuild(node, [arg.completed() for arg in args]))
    return comp.with_term(comp.op, done[comp.term].completed())


def _is_checked_read(node: Node) -> bool:
    """Whether this is a gather, which gives NaN for a subscript that is out of range."""
    if node.op != "select" or node.dtype.kind != "f":
        return False
    return node.args[1].op == "read" and node.args[2] is expr.const(math.nan, node.dtype)
