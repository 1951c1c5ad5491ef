"""Emitting inline LLVM IR for exponentials, logarithms, hyperbolic functions and powers of float32 and float64 vectors.

Each function reduces its argument to a short interval, evaluates a polynomial there, and undoes the reduction. For
example, exp(x) = 2^n exp(r) with an integer n and r = x - n log 2. The reduction is that of Cody and Waite: the
constant, here log 2, is split into parts whose products with n are exact, so that the subtraction loses no accuracy.
Special cases are handled by LLVM's `select` and not by branches, so all elements of a vector run the same instructions.

The tests hold the functions to 4 ulp (units in the last place), and `power` to 16.
"""

import math
import operator
from collections.abc import Callable

import numpy as np

from densor.llvm.polynomials import LN2, LOG10_2, coefficients, split
from densor.llvm.values import F32, F64, I32, Value

LOG2E = 1 / math.log(2)


def _fraction_bits(x: Value) -> int:
    return 23 if x.dtype == F32 else 52


def _exponent_bias(x: Value) -> int:
    return 127 if x.dtype == F32 else 1023


def polynomial(name: str, x: Value) -> Value:
    """Evaluate the polynomial that `polynomials.py` fits under this name, by Horner's rule."""
    first, *rest = coefficients(name, x.dtype.itemsize)
    total = x.like(first)
    for coefficient in rest:
        total = total.fma(x, coefficient)
    return total


def odd_polynomial(name: str, x: Value) -> Value:
    """Return x + x^3 p(x^2) for the fitted polynomial p. Adding x last limits the effect of p's rounding errors."""
    z = x * x
    return (x * z).fma(polynomial(name, z), x)


def _has_exp2(x: Value) -> bool:
    """Return whether the target has an instruction for 2^x in this type."""
    return x.builder.target.is_gpu and x.dtype == F32


def gpu_exp2(x: Value) -> Value:
    """Return 2^x by the GPU's instruction, which is within 2 ulp."""
    return x.builder.intrinsic("nvvm.ex2.approx.ftz", [x], x.dtype, 1)


def round_to_integer(x: Value, scale: float, offset: int, limit: int | None = None) -> tuple[Value, Value]:
    """Return the integer n nearest to `x * scale` as a float, and an unsigned integer whose low bits are n + offset.

    If `limit` is given, n is at most `limit`.
    """
    # Floats as large as `magic` are spaced 1 apart, so adding it rounds to an integer, which lands in the low bits.
    magic = 1.5 * 2.0 ** _fraction_bits(x) + offset
    shifted = x.fma(scale, magic).at_most(magic + limit) if limit else x.fma(scale, magic)
    return shifted - magic, shifted.bitcast("u")


def _power_of_two(biased: Value, like: Value) -> Value:
    """Return the float, in the type of `like`, whose exponent field is `biased` and whose fraction is 0."""
    return (biased << _fraction_bits(like)).bitcast("f")


def _ln2_parts(x: Value) -> list[float]:
    """Return log 2 as a high part, whose product with any binary exponent of x's type is exact, and a low part."""
    return split(LN2, 12 if x.dtype == F32 else 32)


def _reduce_by_ln2(x: Value, n: Value) -> Value:
    """Return x - n log 2."""
    high, low = _ln2_parts(x)
    return n.fma(-low, n.fma(-high, x))


def underflow(x: Value) -> float:
    """Return the argument at and below which `exp` and `weight` give 0.

    The exact results there are subnormal or smaller, and XLA flushes such numbers to 0 too.
    """
    return -_exponent_bias(x) / LOG2E


def exp_factors(x: Value, tail: Value | None = None) -> tuple[Value, Value]:
    """Return two factors whose product is exp(x + tail), so that a caller can add it to a sum by one multiply-add.

    The factors are exp(r) and 2^n, with r and n as at the top of this file. `tail` holds further low bits of the
    argument, which would be rounded away if they were added to `x`. In float32, a GPU computes exp(r) by its own
    instruction for 2^x, unless there is a tail. With a tail it uses the polynomial, which is more accurate.
    """
    bias = _exponent_bias(x)
    x = x.at_least(underflow(x))
    # n is capped at the type's greatest exponent, so that 2^n is finite. Then r can reach log 2 before exp(x)
    # overflows, and the polynomial is fitted that far. For a larger x, the product of the two factors overflows by
    # itself.
    n, biased = round_to_integer(x, LOG2E, bias, limit=bias)
    r = _reduce_by_ln2(x, n) + tail if tail else _reduce_by_ln2(x, n)
    fraction = gpu_exp2(r * LOG2E) if _has_exp2(x) and not tail else polynomial("exp", r).fma(r, 1)
    return fraction, _power_of_two(biased, x)


def exp(x: Value, tail: Value | None = None) -> Value:
    return operator.mul(*exp_factors(x, tail))


def exp2(x: Value) -> Value:
    """Return 2^x, which is exact if x is an integer. A GPU's own instruction does not promise that."""
    bias = _exponent_bias(x)
    x = x.at_least(-bias)
    n, biased = round_to_integer(x, 1, bias, limit=bias)  # `exp_factors` explains the limit.
    r = (x - n) * math.log(2)
    return polynomial("exp", r).fma(r, 1) * _power_of_two(biased, x)


def weight_factors(x: Value, keep_nan: bool = False, bits: int | None = None) -> tuple[Value, Value]:
    """Return two factors whose product is `weight(x)`, the quick approximation of exp(x) that is defined below.

    If `bits` is given, a weight of 2^-bits or less becomes exactly 0. To achieve that, the second factor is scaled down
    by a constant, which is chosen so that such weights underflow. Every other product is too small by the same
    constant, so the caller must multiply it, or a sum of such products, by `weight_scale(x, bits)`.
    """
    if _has_exp2(x) and bits is None:
        return gpu_exp2((x if keep_nan else x.intrinsic("maxnum", underflow(x) - 1)) * LOG2E), x.like(1)
    bits = bits or _exponent_bias(x)
    x = x.at_least(-bits / LOG2E) if keep_nan else x.like(-bits / LOG2E).at_least(x)
    n, biased = round_to_integer(x, LOG2E, bits)
    f = x.fma(LOG2E, -n)
    return polynomial("exp2", f).fma(f, 1), _power_of_two(biased, x)


def weight_scale(x: Value, bits: int) -> float:
    """Return the factor that is missing from the product of `weight_factors(x, bits=bits)`."""
    return 2.0 ** (_exponent_bias(x) - bits)


def weight(x: Value, keep_nan: bool = False) -> Value:
    """Return exp(x), more quickly than `exp` does, for an x that is negative or not far above 0.

    It computes the weights exp(term - shift) of a logsumexp, where the shift is subtracted from every term to prevent
    overflow. The error is 2 ulp, plus as much as one rounding of x would cause. The extra error matters little, since
    computing `term - shift` has already rounded x once. NaN gives 0, unless `keep_nan` is set.
    """
    return operator.mul(*weight_factors(x, keep_nan))


def exp_as_mantissa_and_power(x: Value) -> tuple[Value, Value]:
    """Return m near 1 and an integer-valued float n with exp(x) = m 2^n, even if exp(x) overflows the type."""
    n, _ = round_to_integer(x, LOG2E, 0)
    r = _reduce_by_ln2(x, n)
    return polynomial("exp", r).fma(r, 1), n


def exp2_relative_to(origin: Value) -> Callable[[Value], Value]:
    """Return a function from n to 2^(n - origin), for integer-valued floats.

    The function gives 0 where the power underflows. The caller must ensure that it does not overflow.
    """
    magic = 1.5 * 2.0 ** _fraction_bits(origin)
    offset = origin - (magic + _exponent_bias(origin))
    return lambda n: _power_of_two((n - offset).at_least(magic).bitcast("u"), origin)


def exp2_of_integer(n: Value) -> Value:
    """Return 2^n for an integer-valued float n, or 0 on underflow. The caller must rule out overflow."""
    return exp2_relative_to(n.like(0))(n)


def expm1(x: Value) -> Value:
    """Return exp(x) - 1, as 2^n expm1(r) + (2^n - 1), where x = r + n log 2.

    Half of that sum is computed and then doubled, because 2^n can overflow where the result does not.
    """
    bias = _exponent_bias(x)
    clamped = x.at_least(-40).at_most((bias + 2) / LOG2E)  # Below -40, the result rounds to -1.
    n, biased = round_to_integer(clamped, LOG2E, bias - 1)
    r, half = _reduce_by_ln2(clamped, n), _power_of_two(biased, x)
    small = (r * r).fma(polynomial("expm1", r), r)
    large = (n > bias + 1).select(x.like(math.inf), small.fma(half, half - 0.5) * 2)
    return n.eq(0).select(small, large)


def split_exponent(x: Value) -> tuple[Value, Value]:
    """Return f and e such that x = (1 + f) 2^e and 1 + f lies between sqrt(1/2) and sqrt(2), for a positive x."""
    fraction = _fraction_bits(x)
    subnormal = x < float(np.finfo(x.dtype).tiny)
    bits = subnormal.select(x * 2.0**fraction, x).bitcast("i")
    exponent = (bits - x.like(math.sqrt(0.5)).bitcast("i")) >> fraction
    e = exponent.to(I32).to(x.dtype) - subnormal.select(x.like(fraction), 0)
    return (bits - (exponent << fraction)).bitcast("f") - 1, e


def _log_special_cases(x: Value, logarithm: Value) -> Value:
    """Return `logarithm` where x is positive and finite, and elsewhere the IEEE value of log(x)."""
    special = x.eq(0).select(x.like(-math.inf), (x < 0).select(x.like(math.nan), x))
    return ((x > 0) & (x < math.inf)).select(logarithm, special)


def scaled_log(x: Value, power: Value | None = None) -> tuple[Value, Value]:
    """Return log(x 2^power) for a positive finite x, and the error of the last rounding (rounded minus unrounded).

    It writes x = (1 + f) 2^e as `split_exponent` does, and uses log(1 + f) = 2 atanh(s), with s = f / (f + 2).
    """
    f, e = split_exponent(x)
    e, s = e + power if power else e, f / (f + 2)
    z = s * s
    high, low = _ln2_parts(x)
    small = s.fma(z.fma(polynomial("log", z), -f), e * low) + f
    result = e.fma(high, small)
    return result, e.fma(-high, result) - small


def log(x: Value) -> Value:
    return _log_special_cases(x, scaled_log(x)[0])


def _log_in_base(x: Value, log_of_e: float, log_of_two: list[float]) -> Value:
    """Return the logarithm of x in another base, given the logarithms in that base of Euler's number and of 2.

    With x = (1 + f) 2^e for an integer e, the result is e * log_of_two + log(1 + f) * log_of_e. `log_of_two` is split
    into parts as for Cody-Waite reduction, and the terms are added from the least to the greatest. So only the last
    rounding is significant when the result is 1 or more, which makes the result exact at the powers of the base.
    """
    f, e = split_exponent(x)
    s = f / (f + 2)
    z = s * s
    total = (s * z.fma(polynomial("log", z), -f)) * log_of_e  # This is (log(1 + f) - f) * log_of_e.
    high, *low = log_of_two
    for part in low:
        total = e.fma(part, total)
    return _log_special_cases(x, e.fma(high, f.fma(log_of_e, total)))


def log2(x: Value) -> Value:
    return _log_in_base(x, LOG2E, [1])


def log10(x: Value) -> Value:
    return _log_in_base(x, math.log10(math.e), split(LOG10_2, 12 if x.dtype == F32 else 32))


def log1p(x: Value) -> Value:
    u = x + 1
    # `lost` corrects, to first order, for the rounding of 1 + x. It is NaN if u is 0 or infinite, and is then left out.
    lost = (x - (u - 1)) / u
    return log(u) + lost.is_nan().select(x.like(0), lost)


def _half_exp(x: Value) -> Value:
    """Return exp(x) / 2 for an x that is not negative. The result is finite even if only exp(x) would overflow."""
    bias = _exponent_bias(x)
    n, biased = round_to_integer(x, LOG2E, bias - 1, limit=bias + 1)  # `exp_factors` explains the limit.
    r = _reduce_by_ln2(x, n)
    return polynomial("exp", r).fma(r, 1) * _power_of_two(biased, x)


def sinh(x: Value) -> Value:
    """Return sinh(x), from a polynomial for |x| < 2, where the difference of the two exponentials would cancel."""
    half = _half_exp(abs(x))
    return (abs(x) < 2).select(odd_polynomial("sinh", x), (half - x.like(0.25) / half).intrinsic("copysign", x))


def cosh(x: Value) -> Value:
    half = _half_exp(abs(x))
    return half + x.like(0.25) / half


def tanh(x: Value) -> Value:
    t = expm1((abs(x) * 2).at_most(40))  # The cap keeps t finite. At the cap, the result already rounds to 1.
    return (t / (t + 2)).intrinsic("copysign", x)


def sigmoid(x: Value) -> Value:
    e = exp(-abs(x))
    return (x >= 0).select(x.like(1), e) / (e + 1)


def logaddexp(a: Value, b: Value) -> Value:
    gap = a.eq(b).select(a.like(0), abs(a - b))  # Subtracting equal infinities would give NaN.
    return a.at_least(b) + log1p(exp(-gap))


def _high_bits(x: Value) -> Value:
    """Return the leading 26 bits of a float64. The product of two such numbers is exact."""
    return (x.bitcast("i") & -(1 << 27)).bitcast("f")


def _extended_log(x: Value) -> tuple[Value, Value]:
    """Return log(x) of a float64 as its leading 26 bits and the remainder. Their sum is accurate to about 60 bits."""
    f, e = split_exponent(x)
    denominator = f + 2
    s = f / denominator
    s_head, d_head = _high_bits(s), _high_bits(denominator)
    s_tail = ((f - s_head * d_head) - s_head * (f - (d_head - 2))) / denominator
    high, low = _ln2_parts(x)
    z = s * s
    small = (s * z).fma(polynomial("log", z), s_tail.fma(2, e * low))
    head = _high_bits(e.fma(high, s_head * 2) + small)
    return head, ((e * high - head) + s_head * 2) + small


def _positive_power(base: Value, exponent: Value) -> Value:
    """Return exp(exponent log(base)). The logarithm needs extra precision, since the exponent magnifies its error."""
    if base.dtype == F32:
        return exp(exponent.to(F64) * log(base.to(F64))).to(F32)
    head, tail = _extended_log(base)
    exact = _high_bits(exponent) * head
    rest = (exponent - _high_bits(exponent)).fma(head, exponent * tail)
    product = exact + rest
    # Where `ordinary` is false, the result is 0, infinite or NaN. There `exact` and `rest` may be NaN, so the plain
    # product `rough` is used.
    ordinary = (base > 0) & (base < math.inf) & (abs(product) < 800)
    rough = exponent * _log_special_cases(base, head)
    return exp(ordinary.select(product, rough), ordinary.select((exact - product) + rest, 0))


def power(base: Value, exponent: Value) -> Value:
    """Return `base` to the power `exponent`, with the special cases of C's `pow`."""
    is_one = abs(base).eq(1) & abs(exponent).eq(math.inf)
    magnitude = is_one.select(base.like(1), _positive_power(abs(base), exponent))
    is_integer = exponent.intrinsic("floor").eq(exponent)
    is_odd = is_integer & (exponent * 0.5).intrinsic("floor").compare("ne", exponent * 0.5)
    signed = is_odd.select(magnitude.intrinsic("copysign", base), magnitude)
    signed = ((base < 0) & (base > -math.inf) & ~is_integer).select(base.like(math.nan), signed)
    return (exponent.eq(0) | base.eq(1)).select(base.like(1), signed)
