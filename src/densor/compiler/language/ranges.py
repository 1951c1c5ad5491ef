"""Range inference: each index gets the largest range that keeps the reads in bounds."""

from collections.abc import Iterator, Mapping, Sequence

from densor.compiler.ir.affine import UNKNOWN, Affine, Index
from densor.compiler.ir.expr import Node
from densor.compiler.language.elaborate import Elaboration
from densor.compiler.language.guards import guards
from densor.compiler.language.scope import Names
from densor.compiler.language.syntax import Expr, Statement, nearest
from densor.compiler.language.types import constant

_UNBOUNDED = 1 << 80  # the extent of a left index that is known only to start at 0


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


def describe(ranges: Mapping[str, Range]) -> str:
    return ", ".join(f"{name} in {span}" for name, span in ranges.items())


def _inequalities(subscript: Node, extent: int) -> Iterator[Affine]:
    """Values that are at least 0 where the subscript is in range; none for a gather."""
    value = subscript.affine
    if subscript.op == "floordiv" and subscript.args[1].op == "const" and subscript.args[1].attr > 0:
        value, extent = subscript.args[0].affine, extent * subscript.args[1].attr
    if value is not None:
        yield from (value, -value + (extent - 1))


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
        for node, guard in guards(self.done, [*names.roots, *names.exists]).items():
            if node in self.done.reads:
                for inequality in self._within(node, self.done.reads[node].shape):
                    (self.guarded if guard.implies(inequality) else self.binding).append(inequality)

    def _unknown(self, number: int, name: str) -> Affine:
        from_zero = name in self.names.left and name not in self.names.ranges
        return Affine.of(Index(number, _UNBOUNDED if from_zero else UNKNOWN, name))

    def _bound(self, node: Expr) -> int:
        value = constant(self.done.values[node])
        if not isinstance(value, int):
            raise node.span.error(
                "a bound must be an integer made of literals and sizes.",
                "Declare a varying bound as `size B`. For one that depends on an index or on data, "
                "take the whole range and mask with `?:`.",
            )
        return value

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
            if not found:
                raise self._stuck(missing)
            solved |= found
        return {name: solved[name] for name in self.names.used}

    def _stuck(self, missing: list[str]) -> Exception:
        scope = self.names.scope
        subscripts = {index.name for each in self.binding + self.guarded for index in each.indices}
        name = next((name for name in missing if name not in subscripts), missing[0])
        scalars = [tensor.name for tensor in scope.tensors.values() if not tensor.shape]
        close = "" if name in subscripts else nearest(name, [*scope.sizes, *scalars, *self.names.lets])
        return self.names.needed[name].span.error(
            f"the range of index `{name}` cannot be inferred.",
            f"{close}An index gets its range from a subscript in which it is the only unknown. "
            f"Otherwise give one: `where {name} in 0:N`.",
        )
