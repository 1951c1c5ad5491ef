"""Vector math functions for float32 and float64, without branches or tables.

Each reduces its argument to a short interval (Cody and Waite) and evaluates a polynomial there.
"""

import math
import operator
from collections.abc import Callable

import numpy as np

from densor.kernels.ir.expr import F32, F64
from densor.llvm import angles
from densor.llvm.polynomials import ERF_CENTRE, HALF_PI, LN2, coefficients, split
from densor.llvm.values import Value

_LOG2E = 1 / math.log(2)
_MAX_ANGLE = 1e6  # beyond this, three parts of pi / 2 are too few


def _format(x: Value) -> tuple[int, int]:
    """The bits in the fraction, and the exponent's bias."""
    return (23, 127) if x.dtype == F32 else (52, 1023)


def _polynomial(name: str, x: Value) -> Value:
    first, *rest = coefficients(name, x.dtype.itemsize)
    total = x.like(first)
    for coefficient in rest:
        total = total.fma(x, coefficient)
    return total


def _has_exp2(x: Value) -> bool:
    return x.builder.target.is_gpu and x.dtype == F32


def _exp2(x: Value) -> Value:
    """The GPU's own instruction, which is within 2 ulp."""
    return x.builder.intrinsic("nvvm.ex2.approx.ftz", [x], x.dtype, 1)


def _nearest(x: Value, scale: float, offset: int, most: int | None = None) -> tuple[Value, Value]:
    """The whole number n nearest to `x * scale`, and an integer whose low bits are n + offset."""
    magic = 1.5 * 2.0 ** _format(x)[0] + offset  # floats of this size are whole
    shifted = x.fma(scale, magic).at_most(magic + most) if most else x.fma(scale, magic)
    return shifted - magic, shifted.bits("u")


def _power_of_two(biased: Value, like: Value) -> Value:
    return (biased << _format(like)[0]).bits("f")


def _ln2_parts(x: Value) -> list[float]:
    return split(LN2, 12 if x.dtype == F32 else 32)


def _reduced(x: Value, n: Value) -> Value:
    """x - n log 2."""
    high, low = _ln2_parts(x)
    return n.fma(-low, n.fma(-high, x))


def underflow(x: Value) -> float:
    """From here down, `exp` and `weight` give 0. XLA flushes subnormal numbers anyway."""
    return -_format(x)[1] / _LOG2E


def exp_factors(x: Value, tail: Value | None = None) -> tuple[Value, Value]:
    """Two factors of exp(x + tail), so that a sum can take it with one multiply-add."""
    bias = _format(x)[1]
    x = x.at_least(underflow(x))
    # n stops at the greatest exponent. The polynomial covers the last stretch, and then overflows by itself.
    n, biased = _nearest(x, _LOG2E, bias, most=bias)
    r = _reduced(x, n) + tail if tail else _reduced(x, n)
    return _exp2(r * _LOG2E) if _has_exp2(x) else _polynomial("exp", r).fma(r, 1), _power_of_two(biased, x)


def exp(x: Value, tail: Value | None = None) -> Value:
    return operator.mul(*exp_factors(x, tail))


def weight_factors(x: Value, keep_nan: bool = False, bits: int | None = None) -> tuple[Value, Value]:
    """Two factors of exp(x) for a term's weight in a logsumexp. x is not far above 0, and NaN counts as -inf.

    The error is 2 ulp plus what one rounding of x causes, which x as a difference has already. Given `bits`, weights
    from 2^-bits down are exactly 0, and the others must be multiplied by `weight_scale`.
    """
    if _has_exp2(x) and bits is None:
        return _exp2((x if keep_nan else x.intrinsic("maxnum", underflow(x) - 1)) * _LOG2E), x.like(1)
    bits = bits or _format(x)[1]
    x = x.at_least(-bits / _LOG2E) if keep_nan else x.like(-bits / _LOG2E).at_least(x)
    n, biased = _nearest(x, _LOG2E, bits)
    f = x.fma(_LOG2E, -n)
    return _polynomial("exp2", f).fma(f, 1), _power_of_two(biased, x)


def weight_scale(x: Value, bits: int) -> float:
    return 2.0 ** (_format(x)[1] - bits)


def weight(x: Value, keep_nan: bool = False) -> Value:
    return operator.mul(*weight_factors(x, keep_nan))


def exp_apart(x: Value) -> tuple[Value, Value]:
    """m near 1 and a whole n with exp(x) = m 2^n, far beyond the range of the type."""
    n, _ = _nearest(x, _LOG2E, 0)
    r = _reduced(x, n)
    return _polynomial("exp", r).fma(r, 1), n


def powers_from(origin: Value) -> Callable[[Value], Value]:
    """The function from a whole n to 2^(n - origin), which is 0 if that underflows. It must not overflow."""
    fraction, bias = _format(origin)
    magic = 1.5 * 2.0**fraction
    offset = origin - (magic + bias)
    return lambda n: _power_of_two((n - offset).at_least(magic).bits("u"), origin)


def two_to(n: Value) -> Value:
    return powers_from(n.like(0))(n)


def expm1(x: Value) -> Value:
    bias = _format(x)[1]
    clamped = x.at_least(-40).at_most((bias + 2) / _LOG2E)
    n, biased = _nearest(clamped, _LOG2E, bias - 1)
    r, half = _reduced(clamped, n), _power_of_two(biased, x)
    small = (r * r).fma(_polynomial("expm1", r), r)
    large = (n > bias + 1).select(x.like(math.inf), small.fma(half, half - 0.5) * 2)
    return n.eq(0).select(small, large)


def near_one(x: Value) -> tuple[Value, Value]:
    """f and e with x = (1 + f) 2^e, and 1 + f within a factor of the root of 2 from 1."""
    fraction, _ = _format(x)
    subnormal = x < float(np.finfo(x.dtype).tiny)
    bits = subnormal.select(x * 2.0**fraction, x).bits("i")
    exponent = (bits - x.like(math.sqrt(0.5)).bits("i")) >> fraction
    e = exponent.to(np.dtype("int32")).to(x.dtype) - subnormal.select(x.like(fraction), 0)
    return (bits - (exponent << fraction)).bits("f") - 1, e


def _with_ends(x: Value, logarithm: Value) -> Value:
    """`logarithm`, mended where x is not a positive number."""
    special = x.eq(0).select(x.like(-math.inf), (x < 0).select(x.like(math.nan), x))
    return ((x > 0) & (x < math.inf)).select(logarithm, special)


def scaled_log(x: Value, power: Value | None = None) -> tuple[Value, Value]:
    """log(x 2^power) for a positive x, and by how much rounding has made it too large."""
    f, e = near_one(x)
    e, s = e + power if power else e, f / (f + 2)
    z = s * s
    high, low = _ln2_parts(x)
    small = s.fma(z.fma(_polynomial("log", z), -f), e * low) + f
    result = e.fma(high, small)
    return result, e.fma(-high, result) - small


def log(x: Value) -> Value:
    return _with_ends(x, scaled_log(x)[0])


def log1p(x: Value) -> Value:
    u = x + 1
    lost = (x - (u - 1)) / u  # what rounding 1 + x cost, to first order
    return log(u) + lost.is_nan().select(x.like(0), lost)


def tanh(x: Value) -> Value:
    t = expm1((abs(x) * 2).at_most(40))
    return (t / (t + 2)).intrinsic("copysign", x)


def sigmoid(x: Value) -> Value:
    e = exp(-abs(x))
    return (x >= 0).select(x.like(1), e) / (e + 1)


def logaddexp(a: Value, b: Value) -> Value:
    gap = a.eq(b).select(a.like(0), abs(a - b))  # equal infinities would give NaN
    return a.at_least(b) + log1p(exp(-gap))


def erf(x: Value) -> Value:
    a = abs(x).at_most(6)
    far = 1 - exp(-(a * a)) * _polynomial("erfcx", (a - ERF_CENTRE) / (a + ERF_CENTRE))
    return (a < 1).select(x * _polynomial("erf", x * x), far.intrinsic("copysign", x))


def _sine(name: str, x: Value, quarter_turns: int) -> Value:
    wide = x.to(F64)
    n, quadrant = _nearest(wide, 2 / math.pi, quarter_turns)
    r = wide
    for part in split(HALF_PI, *[33] * (1 if x.dtype == F32 else 2)):
        r = n.fma(-part, r)
    value = _in_quadrant(r.to(x.dtype), quadrant)

    def far() -> Value:
        if not x.builder.target.is_gpu:
            return x.intrinsic(name)  # the C library's
        rest, turns = angles.reduced(wide)
        return _in_quadrant(rest.to(x.dtype), turns + quarter_turns)

    return x.builder.unless_rarely(abs(x) > _MAX_ANGLE, value, far)


def _in_quadrant(r: Value, quadrant: Value) -> Value:
    """sin(r + quadrant pi / 2), for r within pi / 4 of 0."""
    quadrant = quadrant.to(np.dtype(f"u{r.dtype.itemsize}"))
    z = r * r
    value = (quadrant & 1).eq(0).select((r * z).fma(_polynomial("sin", z), r), z.fma(_polynomial("cos", z), 1))
    return (quadrant & 2).eq(0).select(value, -value)


def sin(x: Value) -> Value:
    return _sine("sin", x, 0)


def cos(x: Value) -> Value:
    return _sine("cos", x, 1)


def _head(x: Value) -> Value:
    """The leading 26 bits of a float64. A product of two such is exact."""
    return (x.bits("i") & -(1 << 27)).bits("f")


def _long_log(x: Value) -> tuple[Value, Value]:
    """log(x) of a float64 as a head and a tail, good to some 60 bits together."""
    f, e = near_one(x)
    denominator = f + 2
    s = f / denominator
    s_head, d_head = _head(s), _head(denominator)
    s_tail = ((f - s_head * d_head) - s_head * (f - (d_head - 2))) / denominator
    high, low = _ln2_parts(x)
    z = s * s
    small = (s * z).fma(_polynomial("log", z), s_tail.fma(2, e * low))
    head = _head(e.fma(high, s_head * 2) + small)
    return head, ((e * high - head) + s_head * 2) + small


def _positive_power(base: Value, exponent: Value) -> Value:
    if base.dtype == F32:
        return exp(exponent.to(F64) * log(base.to(F64))).to(F32)
    head, tail = _long_log(base)
    exact = _head(exponent) * head
    rest = (exponent - _head(exponent)).fma(head, exponent * tail)
    product = exact + rest
    ordinary = (base > 0) & (base < math.inf) & (abs(product) < 800)
    rough = exponent * _with_ends(base, head)
    return exp(ordinary.select(product, rough), ordinary.select((exact - product) + rest, 0))


def power(base: Value, exponent: Value) -> Value:
    """`pow` with the special cases of C."""
    size = (abs(base).eq(1) & abs(exponent).eq(math.inf)).select(base.like(1), _positive_power(abs(base), exponent))
    whole = exponent.intrinsic("floor").eq(exponent)
    odd = whole & (exponent * 0.5).intrinsic("floor").compare("ne", exponent * 0.5)
    signed = odd.select(size.intrinsic("copysign", base), size)
    signed = ((base < 0) & (base > -math.inf) & ~whole).select(base.like(math.nan), signed)
    return (exponent.eq(0) | base.eq(1)).select(base.like(1), signed)
