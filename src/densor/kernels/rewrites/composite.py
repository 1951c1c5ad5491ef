"""logsumexp, argmin and argmax as two simple reductions, for scatters and for fused temporaries."""

import math
from collections.abc import Callable
from typing import NamedTuple

from densor.kernels.ir import expr
from densor.kernels.ir.expr import Node

NO_POSITION = -1  # the argmin or argmax of no terms


class Folded(NamedTuple):
    """The value of a reduction, as each of its terms reads it and as its output does."""

    inside: Node
    outside: Node


Fold = Callable[[str, Node], Folded]


def is_extreme(term: Node, extreme: Node) -> Node:
    """Whether `term` attains a max or min. Where that is NaN, the NaN terms do."""
    return term.eq(extreme) | expr.apply("ne", term, term) if term.dtype.kind == "f" else term.eq(extreme)


def _shift(top: Node) -> Node:
    top = expr.apply("stop", top)
    return expr.select(expr.apply("abs", top) < math.inf, top, 0)


def residual(value: Node) -> Node | None:
    """If `value` is a logsumexp as `by_parts` writes it, its rounding error: the exact result less that one."""
    out = value.args[1] if value.op == "select" else value
    if out.op != "add" or out.args[0].op != "select" or out.args[0].args[1].op != "stop" or out.args[1].op != "log":
        return None
    shift, log_sum = out.args
    return expr.select(expr.apply("abs", out) < math.inf, log_sum - (out - shift), 0)


def by_parts(op: str, term: Node, position: Node | None, fold: Fold) -> Node:
    """The result of any reduction, from calls of `fold` on simple ones."""
    if op in expr.COMBINE:
        return fold(op, term).outside
    if op == "logsumexp":
        top = fold("max", term)
        total = fold("sum", expr.apply("exp", term - _shift(top.inside))).outside
        return expr.select(~top.outside.eq(-math.inf), _shift(top.outside) + expr.apply("log", total), -math.inf)
    assert position is not None
    never = expr.identity("min", expr.I32)
    hit = is_extreme(term, fold(op.removeprefix("arg"), term).inside)
    first = fold("min", expr.select(hit, expr.cast(position, expr.I32), never)).outside
    return expr.select(first < never, first, NO_POSITION)
