"""Bounds of an expression, as expressions, from bounds of some of its parts.

Each bound uses the term's own operations on the ends of its arguments. Rounding is monotone, so it bounds the term as
that is computed. NaN is in both ends of an interval or in neither, and it spreads.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from densor.kernels.ir import expr
from densor.kernels.ir.expr import Node, apply


class Interval(NamedTuple):
    low: Node
    high: Node

    @property
    def ends(self) -> tuple[Node, ...]:
        return self[:1] if self.low is self.high else self


def _greatest(nodes: Iterable[Node]) -> Node:
    return functools.reduce(functools.partial(apply, "at_least"), nodes)


def _least(nodes: Iterable[Node]) -> Node:
    return functools.reduce(functools.partial(apply, "at_most"), nodes)


def _size(a: Interval) -> Interval:
    return Interval(_greatest([a.low, -a.high, expr.const(0, a.low.dtype)]), _greatest([-a.low, a.high]))


def _corners(node: Node, a: Interval, b: Interval) -> tuple[list[tuple[Node, Node]], ...]:
    """The pairs of ends at which a product or a quotient may be least, and those at which it may be greatest."""
    if node.args[0] is node.args[1] and node.op != "div":
        return tuple([(end, end)] for end in _size(a))
    if b.low.op == "const":
        return tuple([(end, b.low)] for end in (a if b.low.value > 0 else a[::-1]))
    if a.low.op == "const" and node.op != "div":
        return tuple([(a.low, end)] for end in (b if a.low.value > 0 else b[::-1]))
    return (list(itertools.product(a.ends, b.ends)),) * 2


def _product(node: Node, a: Interval, b: Interval, *addend: Interval) -> Interval | None:
    if node.op == "div" and b.low is not b.high:
        return None
    lows, highs = _corners(node, a, b)
    low = _least(apply(node.op, *pair, *(c.low for c in addend)) for pair in lows)
    high = _greatest(apply(node.op, *pair, *(c.high for c in addend)) for pair in highs)
    if node.args[0] is node.args[1] and node.op != "div":
        return Interval(low, high)
    # 0 / 0 and 0 * inf can hide between the ends, so a divisor of 0 or an infinite factor makes the bounds NaN.
    zero = expr.const(0, node.dtype)
    risky = [end for x in (a, b) for end in x.ends if x.low is x.high and not _is_ordinary(end)]
    for spoiler in [zero / b.low] * (b.low in risky) if node.op == "div" else [zero * end for end in risky]:
        low, high = low + spoiler, high + spoiler
    return Interval(low, high)


def _is_ordinary(node: Node) -> bool:
    return node.op == "const" and 0 < abs(node.value) < math.inf


def _rising(node: Node, *args: Interval) -> Interval:
    return Interval(*(apply(node.op, *ends) for ends in zip(*args, strict=True)))


def _rising_or_nan(node: Node, a: Interval) -> Interval:
    low, high = _rising(node, a)
    return Interval(low, apply("max", low, high))


RULES: dict[str, Callable[..., Interval | None]] = {
    **dict.fromkeys(("add", "min", "max", "exp"), _rising),
    **dict.fromkeys(("sqrt", "log", "log1p"), _rising_or_nan),
    **dict.fromkeys(("mul", "div", "fma"), _product),
    "sub": lambda node, a, b: Interval(a.low - b.high, a.high - b.low),
    "neg": lambda node, a: Interval(-a.high, -a.low),
    "abs": lambda node, a: _size(a),
}
