"""The composite reductions, logsumexp, argmin and argmax, expressed as two simple reductions each.

The simple reductions are sum, prod, max and min. A scatter supports only those four, and the same is true of a `reduce`
node, which is a reduction inside an expression. So a logsumexp becomes `m + log(sum(exp(term - m)))`, where the shift
`m` is the greatest term and keeps the exponentials from overflowing. An argmax becomes a max, and then a min over the
positions of the terms that equal the max. An argmin is similar.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from densor.kernels.ir import expr, formulas
from densor.kernels.ir.expr import Node

# This is the result of an argmin or an argmax of no terms. It is also what a max or a min reports as its
# *winner*, the position of its extreme term, if several terms tie (see `primitive.bind`).
NO_POSITION = -1


class Folded(NamedTuple):
    """The result of a simple reduction, as expressions for two places where it is used.

    The two expressions differ if the reduction is a scatter whose result is stored. For `top[s[i]] max= x[i]`, a later
    reduction over `i` reads `top[s[i]]`, but the expression for element `o` of the final output reads `top[o]`.
    """

    inside: Node  # The result at the element that the current term goes to, for use in the term of another reduction.
    outside: Node  # The result at the current element of the output.


def is_extreme(term: Node, extreme: Node) -> Node:
    """Return the condition that `term` equals `extreme`, the result of a max or a min, or that `term` is NaN.

    A NaN term makes the result NaN, and so counts as the extreme, although it does not compare equal.
    """
    return term.eq(extreme) | expr.apply("ne", term, term) if term.dtype.kind == "f" else term.eq(extreme)


def _shift(top: Node) -> Node:
    """Return the shift of a logsumexp: its greatest term `top`, or 0 if that is not finite.

    The logsumexp does not depend on the shift in exact arithmetic, so `stop` keeps the shift out of the derivatives.
    """
    top = expr.apply("stop", top)
    return expr.select(formulas.is_finite(top), top, 0)


def residual(value: Node) -> Node | None:
    """Return the rounding error of `value`, which is the exact result minus the computed one.

    Return None unless `value` is a logsumexp in the form that `decompose` gives it.
    """
    # Match `shift + log(sum)`, inside the select that `decompose` puts round it. `_shift` is a select of a `stop`.
    out = value.args[1] if value.op == "select" else value
    if out.op != "add" or out.args[0].op != "select" or out.args[0].args[1].op != "stop" or out.args[1].op != "log":
        return None
    shift, log_sum = out.args
    return expr.select(formulas.is_finite(out), log_sum - (out - shift), 0)


def decompose(op: str, term: Node, position: Node | None, fold: Callable[[str, Node], Folded]) -> Node:
    """Return the reduction `op` of `term`, as an expression of simple reductions.

    The caller supplies `fold(op, term)`, which builds one simple reduction. `position` is the value of the reduced
    index, which only an argmin or an argmax needs.
    """
    if op in expr.COMBINE:
        return fold(op, term).outside
    if op == "logsumexp":
        top = fold("max", term)
        total = fold("sum", expr.apply("exp", term - _shift(top.inside))).outside
        return expr.select(~top.outside.eq(-math.inf), _shift(top.outside) + expr.apply("log", total), -math.inf)
    assert position is not None
    # A term that is not the extreme gets this position, the greatest int32, which the min ignores.
    unattained = expr.identity("min", expr.I32)
    attains = is_extreme(term, fold(op.removeprefix("arg"), term).inside)
    first = fold("min", expr.select(attains, expr.cast(position, expr.I32), unattained)).outside
    return expr.select(first < unattained, first, NO_POSITION)
