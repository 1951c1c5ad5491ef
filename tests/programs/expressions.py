"""Random expressions over an index box, with inputs made up to fit their reads."""

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from programs.syntax import COMPARISONS, Affine, Box, Expr, Let, Padded, Read, Size, apply, index, indices_of

STRIDES = (2, 3, 5, -1, -1, -2, -3)
_OF_POSITIVE = ("log", "log1p", "sqrt", "rsqrt", "log2", "log10", "lgamma", "digamma")
_OF_SMALL = ("asin", "acos", "tan", "sinh", "cosh", "exp2")
SMOOTH = (
    *("exp", "tanh", "/", "sin", "abs", "erf", "pow", "sigmoid", "softplus", "neg", "cos", "fabs", "expm1"),
    *(*_OF_POSITIVE, "logaddexp", "/", "erfc", *_OF_SMALL, "atan", "atan2", "exp"),
)
STEPS = ("floor", "ceil", "trunc", "round")
_PREFIXES = {"f": "x", "i": "n", "b": "m"}
_EXACT_LITERALS = (0.5, 1.0, 2.0, -1.5, 0.25, -1.0, 0.0)


@dataclass
class Expressions:
    """A maker of random expressions for one statement.

    Kinds are NumPy's: "f", "i" and "b". An `exact` float uses only operations that seldom round.
    """

    rng: random.Random
    builtins: Iterator[str]
    box: Box
    dtype: np.dtype
    readable: Mapping[str, tuple[str, tuple[int, ...]]]  # The kind and the shape of each existing tensor.
    first_input: int
    input_limit: int  # The greatest number of elements of a new input.
    out_of_range: bool  # Whether gathered indices may be out of range.
    inputs: dict[str, np.ndarray] = field(default_factory=dict)
    lets: list[Let] = field(default_factory=list)

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def pick(self, *options: tuple[float, Callable[[], Expr]]) -> Expr:
        weights, makers = zip(*options, strict=True)
        return self.rng.choices(makers, weights)[0]()

    def one_of(self, *options: Any) -> Any:
        return self.rng.choice(options)

    def new_input(self, array: np.ndarray) -> str:
        name = f"{_PREFIXES[array.dtype.kind]}{self.first_input + len(self.inputs)}"
        self.inputs[name] = array
        return name

    def data(self, kind: str, shape: Sequence[int]) -> np.ndarray:
        """Return a random array. Floats on a coarse grid have zeros and ties, and the others show lost precision."""
        source = np.random.default_rng(self.rng.getrandbits(32))
        if kind != "f":
            return source.integers(-9, 10, shape, np.int32) if kind == "i" else np.asarray(source.random(shape) < 0.5)
        values, grid = source.uniform(-2, 2, shape), self.one_of(2, 64, 64, None)
        return np.asarray(values if grid is None else np.rint(values * grid) / grid, self.dtype)

    def some_indices(self) -> list[str]:
        names = self.rng.sample(list(self.box), min(len(self.box), self.one_of(1, 1, 2, 2, 3)))
        while math.prod(len(self.box[name]) for name in names) > self.input_limit:
            names.pop()
        return names

    def placed(self, terms: Sequence[tuple[str, int]], first: int = 0) -> tuple[Affine, int]:
        """Return the subscript with these terms whose least value is `first`, and the extent that it needs."""
        low, high = Affine(tuple(terms)).bounds(self.box)
        return Affine(tuple(terms), first - low), max(high - low + first + 1, 0)

    def affine_terms(self, name: str, others: Sequence[str] = ()) -> list[tuple[str, int]]:
        terms = [(name, self.rng.choice(STRIDES) if self.chance(0.25) else 1)]
        return terms + [(other, self.one_of(1, 1, -1, 2)) for other in others]

    def gathered(self, names: Sequence[str], extent: int) -> Read:
        """Return a read of a new input that holds subscripts for an axis of this extent."""
        axes = [self.placed([(name, 1)]) for name in names]
        source = np.random.default_rng(self.rng.getrandbits(32))
        values = source.integers(0, extent, [n for _, n in axes], np.int32)
        if self.out_of_range:
            wrong = source.choice([-1, -extent, extent, extent + 1, 2**31 - 1, -(2**31)], values.shape)
            wrong_here = source.random(values.shape) < min(0.3, 3 / max(values.size, 1))
            values = np.where(wrong_here, wrong, values).astype(np.int32)
        return Read(self.new_input(values), tuple(subscript for subscript, _ in axes))

    def confined(self, extent: int) -> Expr:
        """Return a computed subscript that is always in range."""
        value = self.integer(1)
        if self.chance(0.5):
            return apply("%", value, Size(extent))
        return apply("min", apply("max", value, 0), extent - 1)

    def axis(self, names: Sequence[str]) -> tuple[Expr, int]:
        if self.chance(0.3 if self.out_of_range else 0.08) and all(self.box[name] for name in names):
            extent = self.one_of(1, 3, 8, 17, 65)
            return self.gathered(names, extent), extent
        first = self.one_of(0, 0, 0, 0, 0, 1, 3)
        subscript, extent = self.placed(self.affine_terms(names[0], names[1:]), first)
        return subscript, extent + self.one_of(0, 0, 0, 0, 0, 0, 1, 2)

    def fresh_read(self, kind: str, names: Sequence[str]) -> Read:
        """Return a read of a new input that uses all these indices."""
        pending, axes = self.rng.sample(list(names), len(names)), []
        while pending:
            count = 2 if self.chance(0.25) else 1
            axes.append(self.axis(pending[:count]))
            pending = pending[count:]
        if names and self.chance(0.2):
            repeated = self.placed([(self.rng.choice(names), 1)])
            axes.insert(self.rng.randint(0, len(axes)), self.one_of(repeated, repeated, (Affine((), 1), 3)))
        if math.prod(extent for _, extent in axes) > self.input_limit:
            axes = [self.placed([(name, 1)]) for name in names]
        tensor = self.new_input(self.data(kind, [extent for _, extent in axes]))
        return Read(tensor, tuple(subscript for subscript, _ in axes))

    def fitting(self, extent: int) -> Expr:
        """Return a subscript for an existing axis, by preference one that spans it."""
        spanning = [name for name, span in self.box.items() if len(span) == extent]
        if spanning and self.chance(0.8):
            return self.placed([(self.rng.choice(spanning), self.one_of(1, 1, 1, -1))])[0]
        if self.chance(0.15):
            return self.confined(extent)
        for _ in range(4):
            if names := self.some_indices()[:2]:
                terms = self.affine_terms(names[0], names[1:])
                if (spare := extent - self.placed(terms)[1]) >= 0:
                    return self.placed(terms, self.one_of(0, spare, spare // 2))[0]
        return Affine((), self.rng.randrange(extent))

    def read(self, kind: str) -> Read:
        known = [name for name, (k, shape) in self.readable.items() if k == kind and all(shape)]
        if known and self.chance(0.45):
            name = self.rng.choice(known)
            return Read(name, tuple(map(self.fitting, self.readable[name][1])))
        return self.fresh_read(kind, [] if self.chance(0.12) else self.some_indices())

    def padded(self, fill: float, names: Sequence[str] = ()) -> Expr:
        if not (names := names or self.some_indices()):
            return self.read("f")
        count = self.one_of(1, 2, 2)
        terms = self.affine_terms(names[0], names[1:count])
        subscript, needed = self.placed(terms, -self.one_of(1, 1, 2))
        extent = max(needed - self.one_of(0, 1, 2), 1)
        axes = [self.placed([(name, 1)]) for name in names[count:]]
        axis = self.rng.randint(0, len(axes))
        axes.insert(axis, (subscript, extent))
        tensor = self.new_input(self.data("f", [n for _, n in axes]))
        return Padded(Read(tensor, tuple(at for at, _ in axes)), axis, extent, fill)

    def let(self, value: Expr) -> Let:
        self.lets.append(Let(f"e{len(self.lets)}", value))
        return self.lets[-1]

    def index_value(self) -> Expr:
        if not (names := self.some_indices()[:2]):
            return self.read("i")
        return Affine(tuple(self.affine_terms(names[0], names[1:])), self.one_of(0, 0, 1, -3))

    def of_kind(self, kind: str, depth: int, exact: bool = False) -> Expr:
        return self.real(depth, exact) if kind == "f" else {"i": self.integer, "b": self.boolean}[kind](depth)

    def integer(self, depth: int) -> Expr:
        if depth <= 0:
            return self.pick((3, lambda: self.read("i")), (2, self.index_value))

        def a() -> Expr:
            return self.integer(depth - 1)

        def b() -> Expr:
            return a() if self.chance(0.5) else self.one_of(2, 3, 7, -2, -5, Size(4))

        return self.pick(
            (2, a),
            (3, lambda: apply(self.one_of("+", "-", "*", "min", "max"), a(), b())),
            (4, lambda: apply(self.one_of("/", "%"), a(), b())),
            (1, lambda: apply(self.one_of("neg", "abs"), a())),
            (1, lambda: apply("?", self.boolean(depth - 1), a(), b())),
            (1, lambda: apply("int32", self.of_kind(self.one_of("f", "b"), depth - 1, exact=True))),
        )

    def boolean(self, depth: int) -> Expr:
        def compared(kind: str, literal: float) -> Expr:
            exact = self.chance(0.8)
            other = self.of_kind(kind, 0, exact) if self.chance(0.5) else literal
            return apply(self.rng.choice(COMPARISONS), self.of_kind(kind, depth - 1, exact), other)

        def joined() -> Expr:
            return apply(self.one_of("&&", "||"), self.boolean(depth - 1), self.boolean(depth - 1))

        return self.pick(
            (2, lambda: self.read("b")),
            (4, lambda: compared("f", self.rng.choice(_EXACT_LITERALS))),
            (3, lambda: compared("i", self.rng.randint(0, 4))),
            (3 if depth >= 0 else 0, joined),
            (depth >= 0, lambda: apply("!", self.boolean(depth - 1))),
            (3 * self.out_of_range, lambda: apply(self.one_of("isnan", "isfinite", "isinf"), self.read("f"))),
        )

    def positive(self, value: Expr) -> Expr:
        let = self.let(value)
        at_least_zero = self.one_of(apply("*", let, let), apply(self.one_of("abs", "sigmoid"), value))
        return apply("+", at_least_zero, self.one_of(0.5, 1, 0.3))

    def safe_only_in_branch(self) -> Expr:
        x = self.let(self.read("f"))
        risky = self.one_of(apply("log", x), apply("sqrt", x), apply("/", 1, x), apply("pow", x, 1.5))
        return apply("?", apply(">", x, 0.125), risky, self.one_of(0.0, x))

    def smooth(self, value: Expr, depth: int) -> Expr:
        """Apply a builtin to `value`, which is first brought into the builtin's domain."""
        match name := next(self.builtins):
            case "pow" if self.chance(0.5):
                return apply(name, value, self.rng.randint(2, 4))
            case "pow":
                return apply(name, self.positive(value), self.one_of(self.read("f"), -0.75))
            case "logaddexp":
                return apply(name, value, self.real(depth))
            case "/" | "atan2":
                return apply(name, self.real(depth), self.positive(value))
            case _ if name in _OF_SMALL:
                return apply(name, apply("*", apply("sin", value), 0.875))
        return apply(name, self.positive(value) if name in _OF_POSITIVE else value)

    def real(self, depth: int, exact: bool = False) -> Expr:
        if depth <= 0:
            return self.pick(
                (12, lambda: self.read("f")),
                (2, lambda: self.padded(self.one_of(0.0, 0.0, 1.0))),
                (1, lambda: apply("*", self.integer(1), 0.125)),
                (1, lambda: apply("float", self.of_kind(self.one_of("i", "b"), 0))),
                (not exact, self.safe_only_in_branch),
            )

        def a() -> Expr:
            return self.real(depth - 1, exact)

        def b() -> Expr:
            literals = _EXACT_LITERALS if exact else (*_EXACT_LITERALS, 0.1, 1e-2, 3, -2)
            return self.real(self.rng.randrange(depth), exact) if self.chance(0.7) else self.rng.choice(literals)

        return self.pick(
            (6, lambda: apply(self.one_of("+", "-", "*", "*"), *self.rng.sample([a(), b()], 2))),
            (1.5, lambda: apply(self.one_of("min", "max"), a(), b())),
            (2, lambda: apply("?", self.boolean(depth - 1), a(), b())),
            (1, lambda: apply("*", let := self.let(a()), apply("-", let, b()))),
            (0.5, lambda: apply("fma", a(), b(), b())),
            (1, lambda: apply(self.rng.choice(STEPS), self.real(depth - 1, exact=True))),
            (0 if exact else 8, lambda: self.smooth(a(), depth - 1)),
        )

    def joined(self, kind: str, a: Expr, b: Expr) -> Expr:
        op = self.one_of("&&", "||", "!=") if kind == "b" else self.one_of("+", "-", "*")
        return apply(op, *self.rng.sample([a, b], 2))

    def using(self, kind: str, term: Expr, names: Sequence[str]) -> Expr:
        """Return `term`, joined with new reads so that it uses all the indices in `names`."""
        while missing := [name for name in names if name not in indices_of(term)]:
            self.rng.shuffle(missing)
            while math.prod(len(self.box[name]) for name in missing) > self.input_limit and missing[1:]:
                missing.pop()
            term = self.joined(kind, term, self.fresh_read(kind, missing))
        return term

    def converted(self, value: Expr, have: str, kind: str) -> Expr:
        if have == kind:
            return value
        if kind == "b":
            return apply(">", value, 0)
        return apply("float" if kind == "f" else "int32", value)

    def witness(self, name: str) -> Read:
        """Return a read for `exists` that gives an index its range."""
        return Read(self.new_input(self.data("f", [len(self.box[name])])), (index(name),))
