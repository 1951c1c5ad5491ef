"""The polynomials inside the math functions of this package, which are fitted on first use in 50-digit arithmetic.

Each polynomial interpolates its function at the Chebyshev nodes of an interval. The error of that interpolant is within
a small factor of the error of the best (minimax) polynomial of the same degree. The tests check that the degrees are
high enough for the math functions to be within 4 ulp (units in the last place). Those functions are in
`vector_math.py`, `trigonometry.py` and `special_functions.py`. "DLMF" is the NIST Digital Library of Mathematical
Functions.
"""

import decimal
import functools
import math
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from math import comb, factorial
from typing import NamedTuple

_CONTEXT = decimal.Context(prec=50)
LN2 = Decimal(2).ln(_CONTEXT)
LOG10_2 = Decimal(2).log10(_CONTEXT)
HALF_PI = Decimal("1.5707963267948966192313216916397514420985846996875529")
# For x between 1 and 6, erf uses a polynomial in u = (x - c) / (x + c). `ERF_CENTRE` is c, which is chosen so that the
# range of u lies around 0.
ERF_CENTRE = 2.5
ERFC_CENTRE = 3.0  # This is c for erfc, whose polynomial covers every x from 0 to where erfc underflows.
# Between these two arguments, lgamma and digamma use polynomials in u = (x - c) / (x + c), with `GAMMA_CENTRE` as c.
GAMMA_LOW, GAMMA_HIGH = 0.75, 4.0
GAMMA_CENTRE = 1.75
DIGAMMA_ROOT = Decimal("1.4616321449683623412626595423257213284682")  # the only positive zero of digamma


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


def _mapped_fit(function: Callable[[Decimal], Decimal], centre: float, low: float, high: float, *degrees: int) -> _Fit:
    """Return the fit of `function(x)`, for x from `low` to `high`, by a polynomial in u = (x - centre) / (x + centre).

    The change of variable shortens a long interval, so that a much lower degree is enough.
    """
    first, last = ((x - centre) / (x + centre) for x in (low, high))
    return _Fit(lambda u: function(Decimal(centre) * (1 + u) / (1 - u)), first, last, *degrees)


_sin_ratio = _series(lambda k: Decimal((-1) ** k) / factorial(2 * k + 1))  # sin(x) / x, as a function of x^2
_cos = _series(lambda k: Decimal((-1) ** k) / factorial(2 * k))  # cos(x), as a function of x^2
# This is asin(x) / x, as a function of x^2 (DLMF 4.24.1). Its 31 terms are enough up to x = 1/2.
_asin_ratio = _series(lambda k: Decimal(comb(2 * k, k)) / (4**k * (2 * k + 1)))
# This is erf(x) / x, as a function of x^2.
_erf_ratio = _series(lambda k: 2 * (-1) ** k / (_root_pi() * factorial(k) * (2 * k + 1)))


def _acos(x: Decimal) -> Decimal:
    """Return acos(x) for x from 0 to 1, as 4 asin(s), where s is the sine of a quarter of the angle."""
    square = (1 - ((1 + x) / 2).sqrt()) / 2
    return 4 * square.sqrt() * _asin_ratio(square)


def _scaled_erfc(x: Decimal) -> Decimal:
    """Return exp(x^2) erfc(x), from erf's series below 1, and by Laplace's continued fraction (DLMF 7.9.1) above."""
    if x < 1:
        return (x * x).exp() * (1 - x * _erf_ratio(x * x))
    return 1 / (_root_pi() * functools.reduce(lambda tail, k: x + k / (2 * tail), range(400, 0, -1), x))


@functools.cache
def bernoulli(n: int) -> Fraction:
    """Return the Bernoulli number B_n, by formula 24.5.3 of the NIST Digital Library of Mathematical Functions."""
    return -sum((comb(n + 1, k) * bernoulli(k) for k in range(n)), Fraction(0)) / (n + 1) if n else Fraction(1)


def _stirling(x: Decimal) -> Decimal:
    """Return the leading terms of Stirling's series for lgamma(x)."""
    return (x - Decimal("0.5")) * x.ln() - x + (4 * HALF_PI).ln() / 2


def _lgamma(x: Decimal) -> Decimal:
    """Return lgamma(x) for a positive x, from Stirling's series (DLMF 5.11.1) at x + 40, which is good to 30 digits."""
    y = x + 40
    terms = (bernoulli(n).numerator / (bernoulli(n).denominator * n * (n - 1) * y ** (n - 1)) for n in range(2, 22, 2))
    return _stirling(y) + sum(terms) - math.prod((x + k for k in range(40)), start=Decimal(1)).ln()


def _digamma(x: Decimal) -> Decimal:
    """Return digamma(x) for a positive x, as a central difference of lgamma, which is accurate to about 30 digits."""
    step = Decimal("1e-15")
    return (_lgamma(x + step) - _lgamma(x - step)) / (2 * step)


def _acos_rest(x: Decimal) -> Decimal:
    return (_acos(x) / (1 - x).sqrt() - HALF_PI) / x


def _atan_rest(z: Decimal) -> Decimal:
    return (_acos(1 / (1 + z).sqrt()) / z.sqrt() - 1) / z


def _erfc_rest(x: Decimal) -> Decimal:
    return ((1 + 2 * x) * _scaled_erfc(x) - 1) * (x + Decimal(ERFC_CENTRE)) / x


def _lgamma_rest(z: Decimal) -> Decimal:
    x = 1 / z.sqrt()
    return (_lgamma(x) - _stirling(x)) * x


def _digamma_rest(z: Decimal) -> Decimal:
    x = 1 / z.sqrt()
    return (x.ln() - 1 / (2 * x) - _digamma(x)) / z


_FITS = {
    # Each entry fits the polynomial p in a formula. A function whose name ends in `_rest` is such a formula solved for
    # p. The first three are exp(r) = 1 + r p(r), expm1(r) = r + r^2 p(r), and 2^f = 1 + f p(f).
    "exp": _Fit(_series(lambda k: Decimal(1) / factorial(k + 1)), -0.347, 0.694, 5, 11),
    "expm1": _Fit(_series(lambda k: Decimal(1) / factorial(k + 2)), -0.347, 0.347, 4, 9),
    "exp2": _Fit(_series(lambda k: LN2 ** (k + 1) / factorial(k + 1)), -0.5, 0.5, 4, 10),
    # In the next four, z is the square of the argument: 2 atanh(s) = 2 s + s z p(z), sin(r) = r + r z p(z),
    # cos(r) = 1 + z p(z) and erf(x) = x p(z).
    "log": _Fit(_series(lambda k: Decimal(2) / (2 * k + 3)), 0, 0.0295, 2, 7),
    "sin": _Fit(_series(lambda k: Decimal(-((-1) ** k)) / factorial(2 * k + 3)), 0, 0.62, 2, 5),
    "cos": _Fit(_series(lambda k: Decimal(-((-1) ** k)) / factorial(2 * k + 2)), 0, 0.62, 3, 6),
    "erf": _Fit(_erf_ratio, 0, 1, 6, 11),
    # Each of the next five is an odd function x + x z p(z), with z = x^2. "sinpi" stands for sin(pi x) / pi.
    "sinh": _Fit(_series(lambda k: Decimal(1) / factorial(2 * k + 3)), 0, 4, 4, 8),
    "sinpi": _Fit(lambda z: (_sin_ratio(4 * HALF_PI**2 * z) - 1) / z, 0, 0.25, 4, 8),
    "tan": _Fit(lambda z: (_sin_ratio(z) / _cos(z) - 1) / z, 0, 0.62, 6, 14),
    "asin": _Fit(lambda z: (_asin_ratio(z) - 1) / z, 0, 0.25, 4, 12),
    "atan": _Fit(_atan_rest, 0, 1, 8, 20),
    "acos": _Fit(_acos_rest, 0, 1, 7, 18),  # acos(x) = sqrt(1 - x) (pi / 2 + x p(x))
    # The next four are polynomials in u = (x - c) / (x + c). Their formulas are, in order:
    #   exp(x^2) erfc(x) = p(u)
    #   (1 + 2 x) exp(x^2) erfc(x) = 1 + p(u) x / (x + c)
    #   lgamma(x) = (x - 1) (x - 2) p(u)
    #   digamma(x) = (x - DIGAMMA_ROOT) p(u)
    "erfcx": _mapped_fit(_scaled_erfc, ERF_CENTRE, 1, 6, 7, 15),
    "erfc": _mapped_fit(_erfc_rest, ERFC_CENTRE, 0, 28, 10, 23),
    "lgamma": _mapped_fit(lambda x: _lgamma(x) / ((x - 1) * (x - 2)), GAMMA_CENTRE, GAMMA_LOW, GAMMA_HIGH, 9, 22),
    "digamma": _mapped_fit(lambda x: _digamma(x) / (x - DIGAMMA_ROOT), GAMMA_CENTRE, GAMMA_LOW, GAMMA_HIGH, 11, 24),
    # In the last two, z = 1 / x^2: lgamma(x) = (x - 1/2) log(x) - x + log(2 pi) / 2 + p(z) / x, and
    # digamma(x) = log(x) - 1 / (2 x) - z p(z).
    "large_lgamma": _Fit(_lgamma_rest, 0, GAMMA_HIGH**-2, 2, 8),
    "large_digamma": _Fit(_digamma_rest, 0, GAMMA_HIGH**-2, 2, 8),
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

    A part with few bits can be multiplied by a small integer exactly, which the argument reduction of Cody and Waite
    relies on (see `vector_math.py`).
    """
    parts = []
    for width in widths:
        fraction, exponent = math.frexp(number)
        parts.append(math.ldexp(round(math.ldexp(fraction, width)), exponent - width))
        number = _CONTEXT.subtract(number, Decimal(parts[-1]))
    return [*parts, float(number)]
