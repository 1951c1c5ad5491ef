"""Interval arithmetic on the IR: expressions that bound an operation, given expressions that bound its arguments.

Each bound applies the operation itself to the ends of the arguments' intervals. Rounding never reverses the order of
two numbers, so the result bounds the value that is computed in floating point, and no outward rounding is needed.
Either both ends of an interval are NaN or neither is, and a NaN propagates to the result. So NaN ends mean that nothing
is known. An infinite end can hide a NaN, as in [-1, 1] * [1, inf], so the caller must guard against infinities in the
factors of a product.

The operation `at_least` is a max that returns its first argument if either is NaN. Only the `cpu` and `cuda` back ends
have it. `tile_bounds.py` applies these rules to a whole term.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from densor.kernels.ir import expr
from densor.kernels.ir.expr import Node, apply


class Interval(NamedTuple):
    """Expressions for a lower and an upper bound. They are the same node if the value is known exactly."""

    low: Node
    high: Node

    @property
    def is_constant(self) -> bool:
        """Whether the value is one constant. A constant `low` alone is not enough, as for a mask that may be 0 or 1."""
        return self.low is self.high and self.low.op == "const"

    @property
    def ends(self) -> tuple[Node, ...]:
        """The distinct ends, of which there are one or two."""
        return self[:1] if self.low is self.high else self


_min, _max = (functools.partial(apply, op) for op in ("min", "max"))


def _greatest(nodes: Iterable[Node]) -> Node:
    return functools.reduce(functools.partial(apply, "at_least"), nodes)


def _magnitude(a: Interval) -> Interval:
    """Return the interval of the absolute value of `a`."""
    return Interval(_greatest([a.low, -a.high, expr.const(0, a.low.dtype)]), _greatest([-a.low, a.high]))


def _corners(node: Node, a: Interval, b: Interval) -> tuple[list[tuple[Node, Node]], ...]:
    """Return the pairs (end of `a`, end of `b`) at which `node` may be least, and those at which it may be greatest.

    For a square, the pairs are made of the ends of the absolute value instead, since a square is least nearest to 0.
    """
    if node.args[0] is node.args[1] and node.op != "div":
        return tuple([(end, end)] for end in _magnitude(a))
    if b.is_constant:
        return tuple([(end, b.low)] for end in (a if b.low.value > 0 else a[::-1]))
    if a.is_constant and node.op != "div":
        return tuple([(a.low, end)] for end in (b if a.low.value > 0 else b[::-1]))
    return (list(itertools.product(a.ends, b.ends)),) * 2


def _product(node: Node, a: Interval, b: Interval, *addend: Interval) -> Interval:
    """Return the interval of a product, a quotient or a multiply-add, whose third argument is `addend`."""
    lows, highs = _corners(node, a, b)
    # `min` and `max` keep the NaN of any one corner, such as inf / inf after an overflow.
    low = functools.reduce(_min, (apply(node.op, *pair, *(c.low for c in addend)) for pair in lows))
    high = functools.reduce(_max, (apply(node.op, *pair, *(c.high for c in addend)) for pair in highs))
    if node.args[0] is node.args[1] and node.op != "div":
        return Interval(low, high)
    # The interior of an interval can give 0 / 0 or 0 * inf although its ends do not. So add a value to both bounds that
    # is NaN if the divisor is 0 or if an exactly known factor is infinite, and that is 0 otherwise.
    zero = expr.const(0, node.dtype)
    operands = [b] if node.op == "div" else [a, b]
    risky = [x.low for x in operands if x.low is x.high and not _is_finite_nonzero_constant(x.low)]
    nan_or_zero = [zero / x if node.op == "div" else zero * x for x in risky]
    if node.op == "div" and b.low is not b.high:
        nan_or_zero.append(expr.select((b.low > 0) | (b.high < 0), zero, math.nan))
    return Interval(sum(nan_or_zero, low), sum(nan_or_zero, high))


def _is_finite_nonzero_constant(node: Node) -> bool:
    return node.op == "const" and 0 < abs(node.value) < math.inf


def _increasing(node: Node, *args: Interval) -> Interval:
    """Return the interval of an operation that increases with each of its arguments."""
    return Interval(*(apply(node.op, *ends) for ends in zip(*args, strict=True)))


def _increasing_or_nan(node: Node, a: Interval) -> Interval:
    """Return the interval of an increasing function that is NaN below its domain. Both ends are NaN if one is."""
    low, high = _increasing(node, a)
    return Interval(low, apply("max", low, high))


def _monotonic(node: Node, a: Interval) -> Interval:
    """Return the interval of a function that only rises or only falls. Both ends are NaN if it is NaN at either."""
    ends = _increasing(node, a)
    return Interval(apply("min", *ends), apply("max", *ends))


# A rule takes a node and the interval of each of its arguments. It returns the node's interval.
RULES: dict[str, Callable[..., Interval]] = {
    **dict.fromkeys(("add", "min", "max", "exp", "exp2", "sinh", "atan"), _increasing),
    **dict.fromkeys(("sqrt", "log", "log2", "log10", "log1p"), _increasing_or_nan),
    **dict.fromkeys(("asin", "acos", "erfc"), _monotonic),
    **dict.fromkeys(("mul", "div", "fma"), _product),
    "sub": lambda node, a, b: Interval(a.low - b.high, a.high - b.low),
    "neg": lambda node, a: Interval(-a.high, -a.low),
    "abs": lambda node, a: _magnitude(a),
    "cosh": lambda node, a: _increasing(node, _magnitude(a)),
}
