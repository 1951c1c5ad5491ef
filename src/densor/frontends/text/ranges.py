"""Range inference: each index gets the largest range that keeps the reads in bounds."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from densor.frontends.text.elaborate import Elaboration
from densor.frontends.text.guards import guards
from densor.frontends.text.scope import Names
from densor.frontends.text.syntax import Expr, Statement, advice_on_constant
from densor.kernels.ir.affine import UNKNOWN, Affine, Index
from densor.kernels.ir.expr import I32, I64, Node
from densor.kernels.ir.graph import postorder

_UNBOUNDED = 1 << 80  # the extent of a left index that is known only to start at 0
_MAX_DEPTH = 6  # of a subscript with a division in it; a deeper one bounds no index


class Range(tuple[int, int]):
    """A half-open range, never reversed."""

    def __new__(cls, start: int, stop: int) -> "Range":
        return super().__new__(cls, (start, max(start, stop)))

    @property
    def start(self) -> int:
        return self[0]

    @property
    def extent(self) -> int:
        return self[1] - self[0]

    def __str__(self) -> str:
        return f"{self[0]}:{self[1]}"


class Spanned(NamedTuple):
    """An axis of a declared size, in a read whose subscript there is an index and nothing more."""

    read: Expr
    axis: int
    size: str
    extent: int

    def __str__(self) -> str:
        size = self.size if self.size.isdigit() else f"`{self.size}` = {self.extent}"
        return f"{size} (axis {self.axis} of `{self.read.text}`)"


def describe(ranges: Mapping[str, Range]) -> str:
    return ", ".join(f"{name} in {span}" for name, span in ranges.items())


def _quotient(node: Node, depth: int = _MAX_DEPTH) -> tuple[Affine, int] | None:
    """`node` as `a / d` rounded down, with `a` affine and `d` positive, if it is one: `i/2 + 1` is `(i + 2)/2`."""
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
    b = b if node.op == "add" else -b + (e - 1)
    return (a * e + b * d, d * e) if 1 in (d, e) else None


def _inequalities(subscript: Node, extent: int) -> Iterator[Affine]:
    """Values that are at least 0 where the subscript is in range; none for a gather."""
    if quotient := _quotient(subscript):
        value, divisor = quotient
        yield from (value, -value + (extent * divisor - 1))


def _round(inequalities: Sequence[Affine], solved: Mapping[str, Range]) -> dict[str, Range]:
    """The indices that inequalities with no other unknown bound on both sides."""
    lows: dict[str, list[int]] = {}
    highs: dict[str, list[int]] = {}
    for inequality in inequalities:
        unknown = [(index.name, c) for index, c in inequality.terms if index.name not in solved]
        if len(unknown) != 1:
            continue
        ends = [(c, solved[index.name]) for index, c in inequality.terms if index.name in solved]
        least = inequality.const + sum(c * (start if c > 0 else stop - 1) for c, (start, stop) in ends)
        name, coefficient = unknown[0]
        if coefficient > 0:
            lows.setdefault(name, []).append(-(least // coefficient))
        else:
            highs.setdefault(name, []).append(least // -coefficient)
    return {name: Range(max(lows[name]), min(highs[name]) + 1) for name in lows if name in highs}


class Inference:
    """The inequalities of one statement, ready to be solved with or without its target's shape."""

    def __init__(self, statement: Statement, names: Names) -> None:
        self.statement, self.names = statement, names
        unknowns = {name: self._unknown(n, name) for n, name in enumerate(names.indices)}
        bounds = [bound for pair in names.ranges.values() for bound in pair]
        self.done = Elaboration(names, [*names.lets.values(), *bounds, *names.exists, *names.roots], unknowns)
        self.explicit = {name: Range(*map(self._bound, pair)) for name, pair in names.ranges.items()}
        self.binding = [unknowns[name] for name in names.left if name and name not in names.ranges]
        self.guarded: list[Affine] = []  # those that a condition around the read already ensures
        self._guards = guards(self.done, [*names.roots, *names.exists])
        for node, guard in self._guards.items():
            if node in self.done.reads:
                for inequality in self._within(node, self.done.reads[node].shape):
                    (self.guarded if guard.implies(inequality) else self.binding).append(inequality)

    def _unknown(self, number: int, name: str) -> Affine:
        from_zero = name in self.names.left and name not in self.names.ranges
        return Affine.of(Index(number, _UNBOUNDED if from_zero else UNKNOWN, name))

    def _bound(self, node: Expr) -> int:
        value = self.done.values[node]
        exact = value.affine if isinstance(value, Node) else value
        if not isinstance(exact, Affine) or exact.terms:
            raise node.span.error(
                "a bound must be an integer made of literals and sizes.",
                "Declare a varying bound as `size B`. For one that depends on an index or on data, "
                "take the whole range and mask with `?:`.",
            )
        return exact.const

    def _within(self, node: Expr, shape: Sequence[int]) -> list[Affine]:
        pairs = zip(node.args, shape, strict=True)
        return [each for arg, extent in pairs for each in _inequalities(self.done.subscript(arg), extent)]

    def solve(self, shape: Sequence[int] | None, clip: bool) -> dict[str, Range]:
        """The range of each index. The target's `shape` binds them if `clip`, and else is a last resort."""
        target = self._within(self.statement.target, shape) if shape is not None else []
        tiers = [self.binding, self.binding + target, self.binding + target + self.guarded][clip:]
        solved = dict(self.explicit)
        while missing := [name for name in self.names.needed if name not in solved]:
            found = next(filter(None, (_round(tier, solved) for tier in tiers)), None)
            if found and shape is None:
                # As in Tensor Comprehensions a guard does not enlarge a new tensor, unless that would refuse it.
                narrow = _round(tiers[-1], solved)
                found |= {name: narrow[name] for name in found if name in self.names.left and not narrow[name].start}
            if not found:
                raise self._stuck(missing)
            solved |= found
        return {name: solved[name] for name in self.names.used}

    def spanned_axes(self) -> dict[str, list[Spanned]]:
        """For each index with an inferred range, the axes of declared sizes that it seems meant to cover in full.

        An index that is also shifted or scaled somewhere, as in a stencil or a convolution, is meant to cover only a
        part of some axes, and so is left out. So is a read whose guard keeps it in bounds.
        """
        found: dict[str, list[Spanned]] = defaultdict(list)
        partial = set(self.explicit)
        for node in postorder(self.names.roots, self.names.children):
            if (tensor := self.done.reads.get(node)) is None:
                continue
            sizes = self.names.scope.declared_sizes[tensor.name]
            for axis, (arg, size, extent) in enumerate(zip(node.args, sizes, tensor.shape, strict=True)):
                value = self.done.subscript(arg).affine or Affine()
                if value.plain is None:
                    partial.update(index.name for index in value.indices)
                elif size and not self._guards[node].implies(-value + (extent - 1)):
                    found[value.plain.name].append(Spanned(node, axis, size, extent))
        return {name: axes for name, axes in found.items() if name not in partial}

    def _in_subscripts(self) -> set[str]:
        return {index.name for each in self.binding + self.guarded for index in each.indices}

    def advice_on_constant(self, name: str) -> str:
        """Any unknown name becomes an index. If this one is in no subscript and looks like `pi`, say what to write."""
        return "" if name in self._in_subscripts() or name in self.explicit else advice_on_constant(name)

    def _stuck(self, missing: list[str]) -> Exception:
        subscripts = self._in_subscripts()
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
