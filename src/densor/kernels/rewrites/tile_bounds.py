"""Bounding all the terms of a tile at once, so that a back end can skip the tile.

Take a reduction whose term depends on a *row*, which is an index of the output, and on a *column*, which is the reduced
index. A *tile* is a run of consecutive columns. A *part* is a subexpression that depends on the column but not on the
row, such as one coordinate of the column's point. A back end stores the *range* of each part, which is its least and
greatest value, over each tile. Interval arithmetic (see `intervals.py`) then turns the ranges into an expression that
bounds the term for one row and a whole tile. For a squared distance, that is the distance to the tile's bounding box.

A condition gets an interval too, whose low end says that it holds in the whole tile, and whose high end says that it
may hold somewhere. So a mask is found to be false on a tile even if nothing is known of the expression that it guards.

Two precautions keep the bounds exact. A function such as `exp` is computed only approximately, and so may fail to be
monotonic by a few roundings; its interval is widened. And an infinity can cause a NaN that the ends of an interval do
not show: [-1, 1] * [1, inf] has the ends -inf and inf, but contains 0 * inf. So where a part is used in a way that
could hide such a NaN, for example as a factor, an infinite value makes its range NaN, which means "unknown".
"""

import functools
import math
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from densor.kernels.ir import expr, formulas
from densor.kernels.ir.affine import Affine, Index
from densor.kernels.ir.expr import FALSE, TRUE, Node, apply, select
from densor.kernels.rewrites.intervals import RULES, Interval

# A function that returns expressions for the range of a part over the present tile, or None if it cannot be stored.
# Its second argument says whether the part may be infinite. If not, an infinite value must make the range NaN.
Ranges = Callable[[Node, bool], Interval | None]

# These operations are rounded correctly, so rounding never reverses the order of two of their results.
_EXACT = frozenset({"add", "sub", "neg", "mul", "div", "fma", "abs", "min", "max", "sqrt"})
_WIDENING = 64  # The interval of any other function is widened by this many roundings, several times its error.
_EXPONENTIALS = ("exp", "weight", "quick_exp")


class TileTest(NamedTuple):
    """What is known of the terms of one row in one tile.

    Attributes:
        bound: For a sum or a product, the condition that every term is the reduction's identity. For any other
            reduction, a number that no term is better than, or NaN. For a logsumexp or a softmax, "better" means
            greater, and a margin is added: if `bound` is under the greatest logit, the tile cannot affect the result.
        first_label: For an argmin or an argmax, the tile's first position. For a "smallest", the least label in the
            tile, where a label is the integer that `expr.ranked` attaches to a value to break ties. Otherwise None.
    """

    bound: Node
    first_label: Node | None = None


def _underflow(dtype: np.dtype) -> float:
    """Return a number below which the native `exp` gives 0."""
    return (np.finfo(dtype).minexp - 2) * math.log(2)


def _compared(op: str, a: Interval, b: Interval) -> Interval:
    """Return the interval of a comparison. With a NaN end, nothing is certain."""
    if op in ("lt", "le"):
        return Interval(apply(op, a.high, b.low), ~apply("le" if op == "lt" else "lt", b.high, a.low))
    always, never = (b.low >= a.high) & (a.low >= b.high), (a.low > b.high) | (b.low > a.high)
    return Interval(always, ~never) if op == "eq" else Interval(never, ~always)


def _of_integers(node: Node, args: list[Interval]) -> Interval | None:
    """Return the interval of an operation on signed integers. It is the type's whole range if the result may wrap."""
    if node.op not in ("min", "max") and (node.op not in ("add", "sub", "neg") or node.dtype.kind == "u"):
        return None
    interval, (least, most) = RULES[node.op](node, *args), expr.limits(node.dtype)
    if node.op in ("min", "max"):
        return interval
    is_safe = expr.all_of((arg.low > least // 2) & (arg.high < most // 2) for arg in args)
    return Interval(select(is_safe, interval.low, least), select(is_safe, interval.high, most))


def _widened(interval: Interval) -> Interval:
    margin = _WIDENING * float(np.finfo(interval.low.dtype).eps)
    ends = (
        apply(op, end * (1 - margin), end * (1 + margin))
        for op, end in zip(("at_most", "at_least"), interval, strict=True)
    )
    return Interval(*ends)


class _Bounder:
    """Builds the intervals of the subexpressions of one term. `known` has the indices that a bound may depend on."""

    def __init__(self, row: Index, column: Index, known: Collection[Index], ranges: Ranges) -> None:
        self.row, self.column, self.known, self.ranges = row, column, frozenset(known), ranges
        self.interval = functools.cache(self._interval)
        self.equals = functools.cache(self._equals)

    def is_mixed(self, node: Node) -> bool:
        return self.row in node.free and self.column in node.free

    def _interval(self, node: Node, may_be_infinite: bool = False) -> Interval | None:
        """Return the interval of `node` over a tile, or None if nothing is known.

        `may_be_infinite` allows infinite parts in `node`. The caller sets it for the expression that it wants bounded,
        such as the term or an exponent. It passes down only through sums, differences, negations and the branches of a
        select.
        """
        if not self.is_mixed(node):
            return self._leaf(node, may_be_infinite)
        if node.op in ("affine", "nonneg"):
            return self._of_indices(node)
        if node.op == "ne" and node.args[0] is node.args[1]:  # This is the test for NaN.
            return Interval(FALSE, ~self.is_finite(node.args[0]))
        if node.op == "select":
            return self._selected(node, may_be_infinite)
        if node.op in ("and", "or", "not"):
            a, b = (self.condition(arg) for arg in (node.args[0], node.args[-1]))
            return (
                Interval(~a.high, ~a.low)
                if node.op == "not"
                else Interval(*map(functools.partial(apply, node.op), a, b))
            )
        if node.op not in (*RULES, *expr.COMPARISONS, "cast", "stop", *_EXPONENTIALS):
            return None
        addends = {"add": node.args, "sub": node.args, "neg": node.args, "stop": node.args, "fma": node.args[2:]}
        first_addend = len(node.args) - len(addends.get(node.op, ()))
        args = [self.interval(arg, may_be_infinite and n >= first_addend) for n, arg in enumerate(node.args)]
        known = [arg for arg in args if arg]
        return self._applied(node, known) if len(known) == len(args) else None

    def _applied(self, node: Node, args: list[Interval]) -> Interval | None:
        if node.op in expr.COMPARISONS:
            return _compared(node.op, *args) if args[0].low.dtype != bool else None
        if node.op in ("cast", "stop"):
            source = node.args[0].dtype
            keeps_order = node.dtype.kind == "f" or (source.kind != "f" and np.can_cast(source, node.dtype))
            return Interval(*(expr.cast(end, node.dtype) for end in args[0])) if keeps_order else None
        if node.dtype.kind != "f":
            return _of_integers(node, args)
        if node.op in _EXPONENTIALS:
            return _widened(Interval(*(apply("exp", end) for end in args[0])))
        interval = RULES[node.op](node, *args)
        return interval if node.op in _EXACT else _widened(interval)

    def _leaf(self, node: Node, may_be_infinite: bool) -> Interval | None:
        if not node.free <= self.known | {self.column}:
            return None
        if self.column not in node.free:
            return Interval(node, node)
        if node.dtype != bool:
            return self.ranges(node, may_be_infinite or node.dtype.kind != "f")
        counts = self.ranges(expr.cast(node, expr.I32), True)
        return counts and Interval(counts.low > 0, counts.high > 0)

    def _of_indices(self, node: Node) -> Interval | None:
        """Return the interval of an affine combination of the row and the column, or of the test of its sign."""
        slope, positions = node.form.coefficient(self.column), self.interval(expr.affine(self.column))
        rest = node.form - Affine.of(self.column) * slope
        if not positions or not self.known.issuperset(rest.indices) or max(map(abs, node.form.bounds())) >> 60:
            return None
        ends = [expr.cast(end, expr.I64) * slope + expr.cast(expr.affine(rest), expr.I64) for end in positions]
        ends = ends if slope > 0 else ends[::-1]
        return Interval(*(end >= 0 if node.op == "nonneg" else expr.cast(end, node.dtype) for end in ends))

    def condition(self, node: Node) -> Interval:
        """Return the conditions that `node` is true in the whole tile, and that it may be true somewhere in it."""
        return self.interval(node) or Interval(FALSE, TRUE)

    def _selected(self, node: Node, may_be_infinite: bool) -> Interval | None:
        (always, possibly), branches = self.condition(node.args[0]), []
        if node.dtype == bool:
            return None
        for arg in node.args[1:]:
            branch = self.interval(arg, may_be_infinite)
            if branch and node.dtype.kind == "f" and not may_be_infinite:
                branch = Interval(*(end + (branch.high - branch.low) * 0 for end in branch))
            branches.append(branch)
        if not any(branches) or (possibly is TRUE and always is FALSE and not all(branches)):
            return None
        unknown = Interval(
            *(expr.const(end, node.dtype) for end in ((math.nan,) * 2 if node.dtype.kind == "f" else node.bounds))
        )
        ends = zip(("min", "max"), branches[0] or unknown, branches[1] or unknown, strict=True)
        return Interval(*(select(always, a, select(possibly, apply(op, a, b), b)) for op, a, b in ends))

    def is_finite(self, node: Node) -> Node:
        """Return the condition that `node` is finite in the whole tile, for all values of the unknown indices."""
        if node.dtype.kind != "f" or node.op == "const":
            return expr.const(node.dtype.kind != "f" or math.isfinite(node.value), expr.BOOL)
        others = sorted(node.free - self.known - {self.column})
        if others and not self.is_mixed(node):
            node = expr.reduce("sum", others, node - node)  # This is 0 if every value is finite, and otherwise NaN.
        interval = self.interval(node)
        return formulas.is_finite(interval.high - interval.low) if interval else FALSE

    def _equals(self, node: Node, value: int) -> Node:
        """Return the condition that `node` is `value` in the whole tile, because of a mask or of an underflow."""
        if node.op == "const":
            return expr.const(node.value == value, expr.BOOL)
        if node.op == "fallback":
            # `fallback(quick, is_valid, slow)` has two formulas for one contribution to the result (see
            # `distances.py`), so it is enough to test `slow`.
            return self.equals(node.args[2], value)
        if node.op == "select":
            always, possibly = self.condition(node.args[0])
            then, otherwise = (self.equals(arg, value) for arg in node.args[1:])
            return (then | ~possibly) & (otherwise | always)
        return self._vanishes(node) if value == 0 and node.args else FALSE

    def _vanishes(self, node: Node) -> Node:
        first, last = node.args[0], node.args[-1]

        def product(a: Node, b: Node) -> Node:
            zeros = ((self.equals(a, 0), b), (self.equals(b, 0), a))
            return functools.reduce(Node.__or__, (z if z is FALSE else z & self.is_finite(other) for z, other in zeros))

        match node.op:
            case "cast" if first.dtype == bool:
                return ~self.condition(first).high
            case "cast" | "neg" | "stop":
                return self.equals(first, 0)
            case "add" | "sub":
                return self.equals(first, 0) & self.equals(last, 0)
            case "mul":
                return product(first, last)
            case "fma":
                return product(*node.args[:2]) & self.equals(last, 0)
            case "div" if self.equals(first, 0) is not FALSE and (divisor := self.interval(last)):
                return self.equals(first, 0) & ((divisor.low > 0) | (divisor.high < 0))
            case "max" if (first.equals(0) or last.equals(0)) and (interval := self.interval(node)):
                return interval.high.eq(0)
            case op if op in _EXPONENTIALS and self.is_mixed(node) and (exponent := self.interval(first, True)):
                return exponent.high < _underflow(node.dtype)
        return FALSE


def tile_test(
    op: str, term: Node, row: Index, column: Index, known: Collection[Index], ranges: Ranges
) -> TileTest | None:
    """Return what is known of the terms of the reduction `op` in a tile, or None if that could never skip one.

    `known` has the output indices whose values are fixed where the test is evaluated, including the row. The test may
    depend on them, and must hold for every value of the other indices.
    """
    bounder = _Bounder(row, column, known, ranges)
    if op in ("sum", "prod"):
        is_identity = bounder.equals(term, int(op == "prod")) if bounder.is_mixed(term) else FALSE
        return TileTest(is_identity) if column in term.free and is_identity.op != "const" else None
    value = term.args[0] if op in ("smallest", "softmax") else term
    if not bounder.is_mixed(value) or not (interval := bounder.interval(value, True)):
        return None
    if op == "logsumexp":
        # A term that is more than `log(extent / eps)` below the greatest has a relative weight under `eps / extent`. So
        # all such terms together change the sum of exponentials by less than one rounding error.
        return TileTest(interval.high + math.log(column.extent / float(np.finfo(term.dtype).eps)))
    if op == "softmax":
        # A huge value could make up for a tiny weight, so a tile is skipped only if its weights underflow to 0 and its
        # values are finite.
        is_finite = bounder.is_finite(term.args[1])
        return (
            None
            if is_finite is FALSE
            else TileTest(select(is_finite, interval.high - _underflow(term.dtype), math.nan))
        )
    bound, sign = (interval.high, 1) if op in ("max", "argmax") else (interval.low, -1)
    if bound.dtype.kind == "f":  # A bound that is infinitely good may hide a NaN, as in inf - inf.
        bound = select(~bound.eq(sign * math.inf), bound, math.nan)
    if op in ("min", "max"):
        return TileTest(bound)
    labels = bounder.interval(term.args[1] if op == "smallest" else expr.affine(column))
    return labels and TileTest(bound, expr.cast(labels.low, expr.I32))
