"""Emitting LLVM IR for the error functions, lgamma and digamma of float32 and float64 vectors.

For a positive x, lgamma and digamma each compute three formulas and pick one with LLVM's `select`, without a branch.
From 3/4 to 4, the function is a polynomial in (x - 7/4) / (x + 7/4), times a factor x - r for each zero r of the
function, which keeps the relative error small next to the zeros. Below 3/4, the recurrence gamma(x + 1) = x gamma(x)
leads into that interval. Above 4, the function is the leading terms of Stirling's series (DLMF 5.11.1 and 5.11.2) plus
a polynomial in 1 / x. "DLMF" is the NIST Digital Library of Mathematical Functions. `polynomials.py` fits the
polynomials.

A negative x takes a branch to the reflection formula (DLMF 5.5.3 and 5.5.4), which is evaluated in float64. The formula
is a difference, whose terms cancel next to the function's zeros on the negative axis. So a float64 result there has a
small absolute error, but not a small relative one. Everywhere else, the tests hold the functions to 4 ulp (units in the
last place).
"""

import math
from collections.abc import Callable

from densor.llvm.builder import Builder
from densor.llvm.polynomials import DIGAMMA_ROOT, ERF_CENTRE, ERFC_CENTRE, GAMMA_CENTRE, GAMMA_HIGH, GAMMA_LOW, split
from densor.llvm.values import F32, F64, Value
from densor.llvm.vector_math import exp, log, odd_polynomial, polynomial, scaled_log


def erf(x: Value) -> Value:
    """Return erf(x), from a polynomial for |x| < 1, and elsewhere as 1 - erfc(|x|) with the sign of x."""
    a = abs(x).at_most(6)
    far = 1 - exp(-(a * a)) * polynomial("erfcx", (a - ERF_CENTRE) / (a + ERF_CENTRE))
    return (a < 1).select(x * polynomial("erf", x * x), far.intrinsic("copysign", x))


def _square_error(x: Value) -> Value:
    """Return the rounding error of `x * x` (rounded minus unrounded)."""
    if x.builder.target.has_fma:
        return (-x).fma(x, x * x)
    # `head` is the leading bits of x, and its square is exact.
    head = (x.bitcast("i") & -(1 << (12 if x.dtype == F32 else 27))).bitcast("f")
    return (x * x - head * head) - (x - head) * (x + head)


def erfc(x: Value) -> Value:
    """Return erfc(x). For a positive x that is exp(-x^2) g(x) / (1 + 2 x), and erfc(-x) = 2 - erfc(x).

    The factor g stays between 1 and 1.3, so one polynomial gives it with a small relative error for every x (Shepherd
    and Laframboise, 1981). The exponential would magnify the rounding error of x^2, so that error is passed to `exp` as
    a correction.
    """
    a = abs(x).at_most(28)  # erfc(28) already underflows to 0, so the cap changes no result.
    v = a / (a + ERFC_CENTRE)
    gaussian = exp(-(a * a), _square_error(a))
    tail = gaussian.fma(v * polynomial("erfc", v.fma(2, -1)), gaussian) / a.fma(2, 1)
    return (x < 0).select(2 - tail, tail)


def _middle_polynomial(name: str, x: Value) -> Value:
    """Evaluate the polynomial of lgamma or digamma at x, or at x + 1 if x is below the polynomial's interval."""
    is_low = x < GAMMA_LOW
    numerator = x + is_low.select(x.like(1 - GAMMA_CENTRE), -GAMMA_CENTRE)
    return polynomial(name, numerator / (x + is_low.select(x.like(1 + GAMMA_CENTRE), GAMMA_CENTRE)))


def _positive_lgamma(x: Value) -> Value:
    is_low, (logarithm, error) = x < GAMMA_LOW, scaled_log(x)
    zeros = (x - 1) * is_low.select(x, x - 2)
    middle = zeros.fma(_middle_polynomial("lgamma", x), is_low.select(-logarithm, 0))
    w = x.like(1) / x
    rest = w.fma(polynomial("large_lgamma", w * w), (math.log(2 * math.pi) - 1) / 2)
    large = (x - 0.5).fma((logarithm - 1) - error, rest)
    return x.eq(0).select(x.like(math.inf), (x < GAMMA_HIGH).select(middle, large))


def _positive_digamma(x: Value) -> Value:
    is_low, w = x < GAMMA_LOW, x.like(1) / x
    high, low = split(DIGAMMA_ROOT, 24 if x.dtype == F32 else 53)
    from_root = (x - is_low.select(x.like(high - 1), high)) - low
    middle = from_root.fma(_middle_polynomial("digamma", x), is_low.select(-w, 0))
    large = (-w).fma(w.fma(polynomial("large_digamma", w * w), 0.5), log(x))
    return (x < GAMMA_HIGH).select(middle, large)


def _from_nearest_integer(x: Value) -> Value:
    """Return x minus the nearest integer, without rounding error, for a negative x. -inf counts as an integer."""
    fraction = x.eq(-math.inf).select(x.like(0), x - x.intrinsic("trunc"))
    return (fraction < -0.5).select(fraction + 1, fraction)


def _negative_lgamma(x: Value) -> Value:
    """Return lgamma(x) = -log|sin(pi x) / pi| - lgamma(1 - x)."""
    r = _from_nearest_integer(x)
    return r.eq(0).select(x.like(math.inf), -log(odd_polynomial("sinpi", abs(r))) - _positive_lgamma(1 - x))


def _negative_digamma(x: Value) -> Value:
    """Return digamma(x) = digamma(1 - x) - pi cot(pi x)."""
    r = _from_nearest_integer(x)
    pole = (odd_polynomial("sinpi", 0.5 - abs(r)) * math.pi) / odd_polynomial("sinpi", r)
    return r.eq(0).select(x.like(math.nan), _positive_digamma(1 - x) - pole)


def _with_reflection(x: Value, positive: Value, name: str, negative: Callable[[Value], Value]) -> Value:
    """Return `negative(x)`, computed in float64, where x is negative, and `positive` elsewhere.

    The code of `negative` is long and seldom runs, so it goes into a separate LLVM function with the name `name`.
    """
    builder = x.builder
    assert isinstance(builder, Builder)

    def reflected() -> Value:
        return builder.call_outlined(name, lambda y: negative(y.to(F64)).to(y.dtype), [x])

    return builder.with_slow_path(x < 0, positive, reflected)


def lgamma(x: Value) -> Value:
    """Return log|gamma(x)|, which is infinite at 0 and at the negative integers."""
    return _with_reflection(x, _positive_lgamma(x), "negative_lgamma", _negative_lgamma)


def digamma(x: Value) -> Value:
    """Return the derivative of lgamma. As in SciPy, it is -inf at 0, inf at -0, and NaN at the negative integers."""
    return _with_reflection(x, _positive_digamma(x), "negative_digamma", _negative_digamma)
