"""The polynomials inside the functions of `vector_math.py`, which are fitted on first use in 50-digit arithmetic.

Each polynomial interpolates its function at the Chebyshev nodes of an interval. The error of that interpolant is within
a small factor of the error of the best (minimax) polynomial of the same degree. The tests check that the degrees are
high enough for the math functions to be within 4 ulp (units in the last place).
"""

import decimal
import functools
import math
from collections.abc import Callable
from decimal import Decimal
from math import factorial
from typing import NamedTuple

_CONTEXT = decimal.Context(prec=50)
LN2 = Decimal(2).ln(_CONTEXT)
HALF_PI = Decimal("1.5707963267948966192313216916397514420985846996875529")
# For x between 1 and 6, erf uses a polynomial in u = (x - c) / (x + c). This is c, which puts u's range around 0.
ERF_CENTRE = 2.5


class _Fit(NamedTuple):
    """A function to approximate on the interval from `low` to `high`, and the polynomial's degree for each type."""

    function: Callable[[Decimal], Decimal]
    low: float
    high: float
    float32_degree: int
    float64_degree: int


def _series(coefficient: Callable[[int], Decimal]) -> Callable[[Decimal], Decimal]:
    """Return the function that sums the power series of `coefficient(k) * x^k`, for k from 0 to 30."""
    return lambda x: functools.reduce(lambda total, k: total * x + coefficient(k), range(30, -1, -1), Decimal(0))


def _root_pi() -> Decimal:
    return (2 * HALF_PI).sqrt()


def _scaled_erfc(u: Decimal) -> Decimal:
    """Return exp(x^2) erfc(x) at u = (x - c) / (x + c), by Laplace's continued fraction (DLMF 7.9.1)."""
    x = Decimal(ERF_CENTRE) * (1 + u) / (1 - u)
    return 1 / (_root_pi() * functools.reduce(lambda tail, k: x + k / (2 * tail), range(400, 0, -1), x))


_FITS = {
    # Each entry fits the polynomial p in a formula. The first three are exp(r) = 1 + r p(r), expm1(r) = r + r^2 p(r),
    # and 2^f = 1 + f p(f).
    "exp": _Fit(_series(lambda k: Decimal(1) / factorial(k + 1)), -0.347, 0.694, 5, 11),
    "expm1": _Fit(_series(lambda k: Decimal(1) / factorial(k + 2)), -0.347, 0.347, 4, 9),
    "exp2": _Fit(_series(lambda k: LN2 ** (k + 1) / factorial(k + 1)), -0.5, 0.5, 4, 10),
    # In the next four, z is the square of the argument: 2 atanh(s) = 2 s + s z p(z), sin(r) = r + r z p(z),
    # cos(r) = 1 + z p(z) and erf(x) = x p(z).
    "log": _Fit(_series(lambda k: Decimal(2) / (2 * k + 3)), 0, 0.0295, 2, 7),
    "sin": _Fit(_series(lambda k: Decimal(-((-1) ** k)) / factorial(2 * k + 3)), 0, 0.62, 2, 5),
    "cos": _Fit(_series(lambda k: Decimal(-((-1) ** k)) / factorial(2 * k + 2)), 0, 0.62, 3, 6),
    "erf": _Fit(_series(lambda k: 2 * (-1) ** k / (_root_pi() * factorial(k) * (2 * k + 1))), 0, 1, 6, 11),
    "erfcx": _Fit(_scaled_erfc, -0.43, 0.42, 7, 15),  # exp(x^2) erfc(x) = p(u), for x from 1 to 6
}


@functools.cache
def coefficients(name: str, itemsize: int) -> list[float]:
    """Return the coefficients of a polynomial in `_FITS`, highest power first, for floats of `itemsize` bytes."""
    function, low, high, float32_degree, float64_degree = _FITS[name]
    count = (float64_degree if itemsize == 8 else float32_degree) + 1
    nodes = [Decimal((low + high + (high - low) * math.cos(math.pi * (k + 0.5) / count)) / 2) for k in range(count)]
    with decimal.localcontext(_CONTEXT):
        # Compute Newton's divided differences, and then expand Newton's form of the interpolant into powers.
        differences = [function(node) for node in nodes]
        for order in range(1, count):
            for k in reversed(range(order, count)):
                differences[k] = (differences[k] - differences[k - 1]) / (nodes[k] - nodes[k - order])
        powers: list[Decimal] = []
        for node, difference in zip(reversed(nodes), reversed(differences), strict=True):
            powers = [a - node * b for a, b in zip([*powers, difference], [Decimal(0), *powers], strict=True)]
    return [float(power) for power in powers]


def split(number: Decimal, *widths: int) -> list[float]:
    """Split `number` into a sum of floats. Part k has `widths[k]` significant bits, and one more part has the rest.

    A part with few bits can be multiplied by a small integer exactly, which Cody-Waite argument reduction relies on.
    """
    parts = []
    for width in widths:
        fraction, exponent = math.frexp(number)
        parts.append(math.ldexp(round(math.ldexp(fraction, width)), exponent - width))
        number = _CONTEXT.subtract(number, Decimal(parts[-1]))
    return [*parts, float(number)]
