"""Float64 numbers that carry their derivatives, and a bound on the error of computing each.

A `Ball` is a number with an error bound, as in midpoint-radius interval arithmetic. A `Jet` is a truncated Taylor
series in two directions, whose coefficients are balls.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

_UNDERFLOW = 1e-30
# Multiples of 1/_GRID below _GRID_LIMIT fit in float32 with two bits to spare, so + and * make them exactly.
_GRID, _GRID_LIMIT = 4096.0, 1024.0


class Unspecified(Exception):
    """The language does not fix the result here, or rounding could change it by a jump."""


def rounding_unit(dtype: np.dtype) -> float:
    """Return the relative error that one operation may have. It allows for the reference's error and reordering."""
    return 4 * float(np.finfo(dtype).eps)


@dataclass(frozen=True)
class Ball:
    """A correct computation lands within `radius` of `mid`. A radius of 0 means exact."""

    mid: np.ndarray
    radius: np.ndarray
    unit: float

    def exact(self, mid: np.ndarray | float) -> "Ball":
        return Ball(np.asarray(mid, np.float64), np.zeros(()), self.unit)

    def map(self, move: Callable[[np.ndarray], np.ndarray]) -> "Ball":
        return Ball(*map(move, np.broadcast_arrays(self.mid, self.radius)), self.unit)

    def widened(self, extra: np.ndarray) -> "Ball":
        return Ball(self.mid, np.where(np.isfinite(self.mid), self.radius + extra, 0.0), self.unit)

    def _rounded(self, mid: np.ndarray, inherited: np.ndarray, magnitude: np.ndarray) -> "Ball":
        error = self.unit * magnitude + _UNDERFLOW
        if not np.all(inherited):
            on_grid = (np.rint(mid * _GRID) == mid * _GRID) & (magnitude < _GRID_LIMIT)
            error = np.where(on_grid & (inherited == 0), 0.0, error)
        return Ball(mid, inherited, self.unit).widened(error)

    def __neg__(self) -> "Ball":
        return Ball(-self.mid, self.radius, self.unit)

    def __add__(self, other: "Ball | float") -> "Ball":
        other = other if isinstance(other, Ball) else self.exact(other)
        return self._rounded(self.mid + other.mid, self.radius + other.radius, abs(self.mid) + abs(other.mid))

    def __sub__(self, other: "Ball | float") -> "Ball":
        return self + -other

    def __mul__(self, other: "Ball | float") -> "Ball":
        other = other if isinstance(other, Ball) else self.exact(other)
        mid = self.mid * other.mid
        inherited = abs(self.mid) * other.radius + (abs(other.mid) + other.radius) * self.radius
        return self._rounded(mid, inherited, abs(mid))

    def through(self, function: Callable[[np.ndarray], np.ndarray]) -> "Ball":
        """Apply a monotone function, which may be computed with an error of 8 ulp."""
        mid = function(self.mid)
        ends = [abs(function(self.mid + side * self.radius) - mid) for side in (-1, 1)]
        return Ball(mid, np.maximum(*ends), self.unit).widened(2 * self.unit * abs(mid) + _UNDERFLOW)

    def wave(self, function: Callable[[np.ndarray], np.ndarray]) -> "Ball":
        """Apply a function whose value and slope are at most 1."""
        return Ball(function(self.mid), self.radius, self.unit).widened(2 * self.unit)

    def sum(self) -> "Ball":
        """Sum along the last axis. The error bound grows with the logarithm of the length, as in a pairwise sum."""
        mid, radius = np.broadcast_arrays(self.mid, self.radius)
        mid = np.ascontiguousarray(mid)  # NumPy adds pairwise only along contiguous axes.
        magnitude, inherited = abs(mid).sum(-1), radius.sum(-1)
        exact = (inherited == 0) & (magnitude < _GRID_LIMIT) & (np.rint(mid * _GRID) == mid * _GRID).all(-1)
        error = math.log2(mid.shape[-1] + 1) * self.unit * magnitude + _UNDERFLOW
        return Ball(mid.sum(-1), inherited, self.unit).widened(np.where(exact, 0.0, error))


@dataclass(frozen=True)
class Jet:
    """A value alone, or with its derivatives along u, along w, and along both."""

    parts: tuple[Ball, ...]

    @property
    def value(self) -> Ball:
        return self.parts[0]

    def constant(self, value: Ball) -> "Jet":
        return Jet((value, *(value.exact(0.0) for _ in self.parts[1:])))

    def map(self, move: Callable[[np.ndarray], np.ndarray]) -> "Jet":
        return combine(move, self)

    def __neg__(self) -> "Jet":
        return Jet(tuple(-part for part in self.parts))

    def __add__(self, other: "Jet") -> "Jet":
        return Jet(tuple(a + b for a, b in zip(self.parts, other.parts, strict=True)))

    def __sub__(self, other: "Jet") -> "Jet":
        return self + -other

    def __mul__(self, other: "Jet") -> "Jet":
        if len(self.parts) == 1:
            return Jet((self.value * other.value,))
        (a, au, aw, auw), (b, bu, bw, buw) = self.parts, other.parts
        return Jet((a * b, au * b + a * bu, aw * b + a * bw, auw * b + au * bw + aw * bu + a * buw))

    def chain(self, value: Ball, slope: Ball, curvature: Ball) -> "Jet":
        if len(self.parts) == 1:
            return Jet((value,))
        _, u, w, uw = self.parts
        return Jet((value, slope * u, slope * w, slope * uw + curvature * u * w))


def combine(move: Callable[..., np.ndarray], *jets: Jet) -> Jet:
    """Apply a function that only picks and places elements to every array of the jets."""
    arrays = [[array for part in jet.parts for array in (part.mid, part.radius)] for jet in jets]
    moved = [move(*each) for each in zip(*(np.broadcast_arrays(*of_jet) for of_jet in arrays), strict=True)]
    return Jet(tuple(Ball(*moved[n : n + 2], jets[0].value.unit) for n in range(0, len(moved), 2)))


def side_by_side(*jets: Jet) -> Jet:
    return combine(lambda *arrays: np.stack(np.broadcast_arrays(*arrays), -1), *jets)


def _power(x: Ball, p: float) -> Sequence[Ball]:
    value, once, twice = (x.through(lambda a, n=n: a ** (p - n)) for n in range(3))
    return value, once * p, twice * (p * (p - 1))


def _exp(x: Ball) -> Sequence[Ball]:
    return [x.through(np.exp)] * 3


def _expm1(x: Ball) -> Sequence[Ball]:
    value = x.through(np.expm1)
    return value, value + 1, value + 1


def _tanh(x: Ball) -> Sequence[Ball]:
    value = x.through(np.tanh)
    slope = -(value * value) + 1
    return value, slope, value * slope * -2


def _sigmoid(x: Ball) -> Sequence[Ball]:
    value = x.through(special.expit)
    slope = value - value * value
    return value, slope, slope - value * slope * 2


def _erf(x: Ball) -> Sequence[Ball]:
    slope = (-(x * x)).through(np.exp) * (2 / math.sqrt(math.pi))
    return x.through(special.erf), slope, x * slope * -2


def _scaled(balls: Sequence[Ball], factor: float) -> Sequence[Ball]:
    return [ball * factor for ball in balls]


def _log(x: Ball) -> Sequence[Ball]:
    return x.through(np.log), *_power(x, -1)[:2]


def _exp2(x: Ball) -> Sequence[Ball]:
    value = x.through(np.exp2)
    return value, value * math.log(2), value * math.log(2) ** 2


def _tan(x: Ball) -> Sequence[Ball]:
    value = x.through(np.tan)
    slope = value * value + 1
    return value, slope, value * slope * 2


def _asin(x: Ball) -> Sequence[Ball]:
    slope, change, _ = _power(-(x * x) + 1, -0.5)
    return x.through(np.arcsin), slope, change * x * -2


def _atan(x: Ball) -> Sequence[Ball]:
    slope, change, _ = _power(x * x + 1, -1)
    return x.through(np.arctan), slope, change * x * 2


def _cosh(x: Ball) -> Ball:
    return (x.through(np.exp) + (-x).through(np.exp)) * 0.5


def _polygamma(order: int, x: Ball) -> Ball:
    """Return a derivative of lgamma at a positive x. XLA's digamma has a small error only in absolute terms."""
    return x.through(lambda a: special.polygamma(order, a)).widened(4 * x.unit)


def _lgamma(x: Ball) -> Sequence[Ball]:
    slope, mid = _polygamma(0, x), special.gammaln(x.mid)
    value = Ball(mid, (abs(slope.mid) + slope.radius) * x.radius, x.unit).widened(8 * x.unit * (abs(mid) + 1))
    return value, slope, _polygamma(1, x)


def _abs(x: Ball) -> Sequence[Ball]:
    at_kink = abs(x.mid) <= x.radius  # There, any slope from -1 to 1 is right.
    slope = Ball(np.where(at_kink, 0.0, np.sign(x.mid)), at_kink * 1.0, x.unit)
    return Ball(abs(x.mid), x.radius, x.unit), slope, x.exact(0.0)


# The value, slope and curvature of each function of one argument.
UNARY: dict[str, Callable[[Ball], Sequence[Ball]]] = {
    "exp": _exp,
    "expm1": _expm1,
    "exp2": _exp2,
    "log": _log,
    "log2": lambda x: _scaled(_log(x), 1 / math.log(2)),
    "log10": lambda x: _scaled(_log(x), 1 / math.log(10)),
    "log1p": lambda x: (x.through(np.log1p), *_power(x + 1, -1)[:2]),
    "sqrt": lambda x: _power(x, 0.5),
    "rsqrt": lambda x: _power(x, -0.5),
    "tanh": _tanh,
    "sigmoid": _sigmoid,
    "erf": _erf,
    "sin": lambda x: (x.wave(np.sin), x.wave(np.cos), -x.wave(np.sin)),
    "cos": lambda x: (x.wave(np.cos), -x.wave(np.sin), -x.wave(np.cos)),
    "tan": _tan,
    "asin": _asin,
    "acos": lambda x: (x.through(np.arccos), *_scaled(_asin(x)[1:], -1)),
    "atan": _atan,
    "sinh": lambda x: (x.through(np.sinh), _cosh(x), x.through(np.sinh)),
    "cosh": lambda x: (_cosh(x), x.through(np.sinh), _cosh(x)),
    "erfc": lambda x: (x.through(special.erfc), *_scaled(_erf(x)[1:], -1)),
    "lgamma": _lgamma,
    "digamma": lambda x: [_polygamma(order, x) for order in range(3)],
    "abs": _abs,
    "fabs": _abs,
}


def unary(name: str, x: Jet) -> Jet:
    return x.chain(*UNARY[name](x.value))


def reciprocal(x: Jet) -> Jet:
    return x.chain(*_power(x.value, -1))


def total(table: Jet) -> Jet:
    """Sum along the last axis. As for the other reductions, that axis must not be empty."""
    return Jet(tuple(part.sum() for part in table.parts))


def product(table: Jet) -> Jet:
    while (width := table.value.mid.shape[-1]) > 1:
        half = width // 2
        left, right, odd = (
            table.map(lambda a, part=part: a[..., part])
            for part in (slice(half), slice(half, 2 * half), slice(2 * half, None))
        )
        table = combine(lambda *arrays: np.concatenate(arrays, -1), left * right, odd)
    return table.map(lambda a: a[..., 0])


def _column(ball: Ball) -> Ball:
    return ball.map(lambda a: a[..., None])


def logsumexp(table: Jet) -> Jet:
    x = table.value
    top = x.mid.max(-1)
    void = top == -np.inf
    shift = x.exact(np.where(void, 0.0, top))
    value = (x - _column(shift)).through(np.exp).sum().through(np.log) + shift
    if len(table.parts) == 1:
        return Jet((value,))
    weight = (x - _column(value.map(lambda a: np.where(void, 0.0, a)))).through(np.exp)
    _, u, w, uw = table.parts
    mean_u, mean_w = (weight * u).sum(), (weight * w).sum()
    return Jet((value, mean_u, mean_w, (weight * (uw + u * w)).sum() - mean_u * mean_w))


def contenders(x: Ball) -> tuple[np.ndarray, np.ndarray]:
    """Return the elements that could be the greatest of their row, and the rows where rounding decides."""
    could = x.mid + x.radius >= (x.mid - x.radius).max(-1, keepdims=True)
    return could, (could.sum(-1) > 1) & (could & (x.radius > 0)).any(-1)


def greatest(table: Jet) -> Jet:
    """Take the max. Ties average their derivatives, and where rounding decides, any mixture of theirs is right."""
    could, unsure = contenders(table.value)

    def among(array: np.ndarray) -> np.ndarray:
        return np.where(could, array, 0.0)

    parts = [Ball(table.value.mid.max(-1), among(table.value.radius).max(-1), table.value.unit)]
    for part in table.parts[1:]:
        mean = part.map(among).sum() * (1 / np.maximum(could.sum(-1), 1))
        spread = among(abs(part.mid - mean.mid[..., None]) + part.radius).max(-1)
        parts.append(mean.widened(np.where(unsure, spread, 0.0)))
    return Jet(tuple(parts))


def least(table: Jet) -> Jet:
    return -greatest(-table)
