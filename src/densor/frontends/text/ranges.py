"""Range inference, which gives each index the largest range that keeps the reads in bounds.

The algorithm is that of Tensor Comprehensions (https://facebookresearch.github.io/TensorComprehensions/inference.html).
It uses the subscripts that are *affine*, which means a constant plus constant multiples of indices. Each gives two
inequalities, `subscript >= 0` and `extent - 1 - subscript >= 0`, and an inequality `a >= 0` is stored as just `a`.

The inequalities are solved in rounds. A round takes those that have a single unsolved index, and requires each to hold
for all values of the indices that are already solved. An index that gets both a lower and an upper bound in this way is
solved, and its range is never narrowed afterwards.

Some inequalities are never used. In `a(i) * b(j) * c(i + j)`, the first round solves both `i` and `j`, so `i + j` never
has a single unsolved index. Inference therefore does not prove the reads in bounds, and `bounds.py` checks them later.

A statement's *target* is the tensor that it writes. A read's *guard* is the condition under which the `?:`, `&&` and
`||` around the read let it be evaluated (see `elaborate.py`).
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from densor._common.errors import ProgramError
from densor.frontends.text.elaborate import Elaboration
from densor.frontends.text.scope import Names
from densor.frontends.text.syntax import Expr, Statement, advice_on_constant
from densor.kernels.ir.affine import UNKNOWN, Affine, Index
from densor.kernels.ir.expr import I32, I64, Node
from densor.kernels.ir.graph import postorder

# An `Index` runs from 0 to its extent minus 1. An unsolved index of the target gets this huge extent, so that
# `Affine.bounds` knows that the index is at least 0, but finds no real upper limit. With the extent `UNKNOWN`, it would
# know neither bound.
_UNBOUNDED = 1 << 80
# Inference ignores a subscript with a division if it is nested deeper than this. The value, chosen by hand, limits the
# recursion of `_quotient`.
_MAX_DEPTH = 6


class Range(NamedTuple):
    """The integers from `start` up to `stop`, which is left out. `stop` is never less than `start`."""

    start: int
    stop: int

    @property
    def extent(self) -> int:
        return self.stop - self.start

    def __str__(self) -> str:
        return f"{self.start}:{self.stop}"


def _range(start: int, stop: int) -> Range:
    """Return the range `start:stop`, or an empty range if that would be reversed."""
    return Range(start, max(start, stop))


class SpannedAxis(NamedTuple):
    """An axis of a tensor whose subscript is a bare index, such as `i`, in the expression `self.read`.

    `size` is the axis's size as its declaration spells it, such as "N" or "3", and `extent` is its length in this call.
    """

    read: Expr
    axis: int
    size: str
    extent: int

    def __str__(self) -> str:
        size = self.size if self.size.isdigit() else f"`{self.size}` = {self.extent}"
        return f"{size} (axis {self.axis} of `{self.read.text}`)"


def describe(ranges: Mapping[str, Range]) -> str:
    """Return `ranges` as they would be written in a `where` list."""
    return ", ".join(f"{name} in {interval}" for name, interval in ranges.items())


def _quotient(node: Node, depth: int = _MAX_DEPTH) -> tuple[Affine, int] | None:
    """Return `(a, d)` such that `node` equals `floor(a / d)`, with `a` affine and `d` positive, or else None.

    For example, `i/2 + 1` equals `(i + 2)/2`.
    """
    if node.affine is not None:
        return node.affine, 1
    if not depth or node.op not in ("add", "sub", "floordiv", "cast") or node.dtype not in (I32, I64):
        return None
    left = _quotient(node.args[0], depth - 1)
    if left is None or node.op == "cast":
        return left
    if (right := _quotient(node.args[1], depth - 1)) is None:
        return None
    (a, d), (b, e) = left, right
    if node.op == "floordiv":
        return (a, d * b.const) if e == 1 and not b.terms and b.const > 0 else None
    # Subtracting floor(b / e) is the same as adding floor((-b + e - 1) / e).
    b = b if node.op == "add" else -b + (e - 1)
    return (a * e + b * d, d * e) if 1 in (d, e) else None


def _inequalities(subscript: Node, extent: int) -> Iterator[Affine]:
    """Yield the inequalities that keep `subscript` in range. There are none if `_quotient` cannot express it."""
    if quotient := _quotient(subscript):
        value, divisor = quotient
        yield from (value, -value + (extent * divisor - 1))


def _solve_round(inequalities: Sequence[Affine], solved: Mapping[str, Range]) -> dict[str, Range]:
    """Return the ranges of the indices that one round solves, given the ranges that are already `solved`."""
    lows: dict[str, list[int]] = {}
    highs: dict[str, list[int]] = {}
    for inequality in inequalities:
        unknown = [(index.name, c) for index, c in inequality.terms if index.name not in solved]
        if len(unknown) != 1:
            continue
        known = [(c, solved[index.name]) for index, c in inequality.terms if index.name in solved]
        # The inequality is `coefficient * index + rest >= 0`, where `rest` is the constant plus the terms of the solved
        # indices. It must hold even for the least value of `rest`.
        least = inequality.const + sum(c * (start if c > 0 else stop - 1) for c, (start, stop) in known)
        name, coefficient = unknown[0]
        if coefficient > 0:
            lows.setdefault(name, []).append(-(least // coefficient))
        else:
            highs.setdefault(name, []).append(least // -coefficient)
    return {name: _range(max(lows[name]), min(highs[name]) + 1) for name in lows if name in highs}


class Inference:
    """The inequalities of one statement, ready to be solved with or without the shape of its target.

    Attributes:
        explicit: The ranges that the `where` list gives.
        required: The inequalities that the ranges must ensure: `i >= 0` for each index of the target that has no
            explicit range, and the inequalities of the reads, apart from the guarded ones.
        guarded: The inequalities that a read's guard already ensures, as `i > 0` does for `i - 1 >= 0` in
            `i > 0 ? x(i - 1) : 0`. They are used in a round in which nothing else solves an index, and to limit the
            axes of a new tensor whose shape is not declared.
    """

    def __init__(self, statement: Statement, names: Names) -> None:
        self.statement, self.names = statement, names
        unknowns = {name: self._unknown(n, name) for n, name in enumerate(names.indices)}
        bounds = [bound for pair in names.ranges.values() for bound in pair]
        self.elaboration = Elaboration(names, [*names.lets.values(), *bounds, *names.exists, *names.roots], unknowns)
        self.explicit = {name: _range(*map(self._bound, pair)) for name, pair in names.ranges.items()}
        self.required = [unknowns[name] for name in names.left if name and name not in names.ranges]
        self.guarded: list[Affine] = []
        self._guards = self.elaboration.guards([*names.roots, *names.exists])
        for node, guard in self._guards.items():
            if tensor := self.elaboration.reads.get(node):
                for inequality in self._in_range(node, tensor.shape):
                    (self.guarded if guard.implies(inequality) else self.required).append(inequality)

    def _unknown(self, number: int, name: str) -> Affine:
        """Return the variable that stands for an index whose range is not known yet."""
        from_zero = name in self.names.left and name not in self.names.ranges
        return Affine.of(Index(number, _UNBOUNDED if from_zero else UNKNOWN, name))

    def _bound(self, node: Expr) -> int:
        """Return the value of a bound in a `where` range, or raise if it is not a constant integer."""
        value = self.elaboration.values[node]
        exact = value.affine if isinstance(value, Node) else value
        if not isinstance(exact, Affine) or exact.terms:
            raise node.span.error(
                "a bound must be an integer made of literals and sizes.",
                "Declare a varying bound as `size B`. For one that depends on an index or on data, "
                "take the whole range and mask with `?:`.",
            )
        return exact.const

    def _in_range(self, node: Expr, shape: Sequence[int]) -> list[Affine]:
        """Return the inequalities that keep the access `node` within `shape`."""
        pairs = zip(node.args, shape, strict=True)
        return [each for arg, extent in pairs for each in _inequalities(self.elaboration.subscript(arg), extent)]

    def solve(self, shape: Sequence[int] | None, clip: bool) -> dict[str, Range]:
        """Return the range of each index that the statement uses.

        `shape` is the shape of the target, if it is known. With `clip`, the target's subscripts must stay within
        `shape`, just like those of a read. Without `clip`, `shape` is used only in a round in which the `required`
        inequalities solve no index.
        """
        target = self._in_range(self.statement.target, shape) if shape is not None else []
        # Each round uses the first of these sets of inequalities that solves an index.
        tiers = [self.required + target, self.required + target + self.guarded]
        if not clip:
            tiers.insert(0, self.required)
        solved = dict(self.explicit)
        while missing := [name for name in self.names.needed if name not in solved]:
            new = next(filter(None, (_solve_round(tier, solved) for tier in tiers)), None)
            if not new:
                raise self._unsolved_error(missing)
            if shape is None:
                # The target is new and has no known shape. As in Tensor Comprehensions, even the reads that a guard
                # keeps in range limit its axes: `o(i) = u(i) + (i < W ? w(i) : 0)` is as long as the shorter array. The
                # exception is where that narrower range would start above 0, since a new tensor with such a range would
                # be refused.
                narrow = _solve_round(tiers[-1], solved)
                new |= {name: narrow[name] for name in new if name in self.names.left and not narrow[name].start}
            solved |= new
        return {name: solved[name] for name in self.names.used}

    def spanned_axes(self) -> dict[str, list[SpannedAxis]]:
        """Return, for each index with an inferred range, the axes that it subscripts and that have a declared size.

        The index is presumably meant to cover all of each such axis, so the caller warns if their sizes differ. An
        index that is also shifted or scaled somewhere, as in a stencil or a convolution, is meant to cover only a part
        of some axes, and so is left out. An axis is left out too if a guard keeps the subscript below its size.
        """
        spanned: dict[str, list[SpannedAxis]] = defaultdict(list)
        # `partial` collects the indices to leave out.
        partial = set(self.explicit)
        for node in postorder(self.names.roots, self.names.children):
            if (tensor := self.elaboration.reads.get(node)) is None:
                continue
            sizes = self.names.scope.declared_sizes[tensor.name]
            for axis, (arg, size, extent) in enumerate(zip(node.args, sizes, tensor.shape, strict=True)):
                value = self.elaboration.subscript(arg).affine or Affine()
                if value.plain is None:
                    partial.update(index.name for index in value.indices)
                elif size and not self._guards[node].implies(-value + (extent - 1)):
                    spanned[value.plain.name].append(SpannedAxis(node, axis, size, extent))
        return {name: axes for name, axes in spanned.items() if name not in partial}

    def _in_subscripts(self) -> set[str]:
        """Return the indices that appear in some inequality."""
        return {index.name for each in self.required + self.guarded for index in each.indices}

    def advice_on_constant(self, name: str) -> str:
        """Return advice if the index `name` is probably meant as a constant such as `pi`, or else an empty string."""
        return "" if name in self._in_subscripts() or name in self.explicit else advice_on_constant(name)

    def _unsolved_error(self, missing: list[str]) -> ProgramError:
        subscripts = self._in_subscripts()
        # Blame an index that is in no inequality, if there is one. The other indices may only be waiting for its range.
        name = next((name for name in missing if name not in subscripts), missing[0])
        span = self.names.needed[name].span
        if advice := self.advice_on_constant(name):
            return span.error(f"`{name}` is not defined.", advice)
        close = "" if name in subscripts else self.names.misspelling(name)
        return span.error(
            f"the range of index `{name}` cannot be inferred.",
            f"{close}An index gets its range from a subscript in which it is the only unknown. "
            f"Otherwise give one: `where {name} in 0:N`.",
        )
