"""Emitting inline LLVM IR for the trigonometric functions and their inverses, on float32 and float64 vectors.

An angle is *reduced* by writing it as r + n pi / 2, with an integer n and with r within pi / 4 of 0. A polynomial from
`polynomials.py` is then evaluated at r. The reduction is that of Cody and Waite, which `vector_math.py` explains, and
is done in float64 for both types. A *turn* is 2 pi. The only branch is for huge angles. The inverse functions use
identities to bring their argument into the interval of one polynomial.

The tests hold the functions to 4 ulp (units in the last place).
"""

import functools
import math

import numpy as np

from densor.llvm.builder import Builder
from densor.llvm.polynomials import HALF_PI, split
from densor.llvm.values import F32, F64, I64, POINTER, Value
from densor.llvm.vector_math import odd_polynomial, polynomial, round_to_integer

# Beyond this angle, Cody-Waite reduction by pi / 2 is not accurate enough, so a slower path is taken.
_MAX_ANGLE = 1e6


def _cody_waite(x: Value, quarter_turns: int = 0) -> tuple[Value, Value]:
    """Return r within pi / 4 of 0 and an integer q with x + quarter_turns pi / 2 = r + q pi / 2, up to whole turns."""
    r = x.to(F64)
    n, quadrant = round_to_integer(r, 2 / math.pi, quarter_turns)
    for part in split(HALF_PI, 33) if x.dtype == F32 else split(HALF_PI, 33, 33):
        r = n.fma(-part, r)
    return r.to(x.dtype), quadrant


def _sine(name: str, x: Value, quarter_turns: int) -> Value:
    """Return sin(x + quarter_turns pi / 2). `name` is "sin" for 0 quarter turns, and "cos" for 1."""
    value = _in_quadrant(*_cody_waite(x, quarter_turns))

    def huge_angle() -> Value:
        if not x.builder.target.is_gpu:
            return x.intrinsic(name)  # This calls the C library, which a GPU lacks.
        remainder, turns = _payne_hanek(x.to(F64))
        return _in_quadrant(remainder.to(x.dtype), turns + quarter_turns)

    assert isinstance(x.builder, Builder)
    return x.builder.with_slow_path(abs(x) > _MAX_ANGLE, value, huge_angle)


def _in_quadrant(r: Value, quadrant: Value) -> Value:
    """Return sin(r + quadrant pi / 2), for r within pi / 4 of 0."""
    quadrant = quadrant.to(np.dtype(f"u{r.dtype.itemsize}"))
    z = r * r
    value = (quadrant & 1).eq(0).select(odd_polynomial("sin", r), z.fma(polynomial("cos", z), 1))
    return (quadrant & 2).eq(0).select(value, -value)


def sin(x: Value) -> Value:
    return _sine("sin", x, 0)


def cos(x: Value) -> Value:
    return _sine("cos", x, 1)


def _tan_in_quadrant(r: Value, quadrant: Value) -> Value:
    """Return tan(r + quadrant pi / 2), for r within pi / 4 of 0."""
    value = odd_polynomial("tan", r)
    return (quadrant.to(np.dtype(f"u{r.dtype.itemsize}")) & 1).eq(0).select(value, r.like(-1) / value)


def tan(x: Value) -> Value:
    value = x.eq(0).select(x, _tan_in_quadrant(*_cody_waite(x)))  # The reduction would lose the sign of -0.

    def huge_angle() -> Value:
        wide = x.to(F64)
        if not x.builder.target.is_gpu:
            return (wide.intrinsic("sin") / wide.intrinsic("cos")).to(x.dtype)
        remainder, turns = _payne_hanek(wide)
        return _tan_in_quadrant(remainder.to(x.dtype), turns)

    assert isinstance(x.builder, Builder)
    return x.builder.with_slow_path(abs(x) > _MAX_ANGLE, value, huge_angle)


def asin(x: Value) -> Value:
    """Return asin(x), from a polynomial for |x| < 1/2.

    For a larger a = |x|, the same polynomial gives asin(a) = pi / 2 - 2 asin(sqrt((1 - a) / 2)).
    """
    a = abs(x)
    is_small, z = a < 0.5, (a * a).at_most(a.fma(-0.5, 0.5))
    s = is_small.select(a, z.intrinsic("sqrt"))
    angle = (s * z).fma(polynomial("asin", z), s)
    return is_small.select(angle, angle.fma(-2, math.pi / 2)).intrinsic("copysign", x)


def acos(x: Value) -> Value:
    """Return acos(x). For a positive x that is sqrt(1 - x) times a smooth function, and acos(-x) = pi - acos(x).

    This is the form of Abramowitz and Stegun's formula 4.4.46.
    """
    a = abs(x)
    angle = (1 - a).intrinsic("sqrt") * polynomial("acos", a).fma(a, math.pi / 2)
    return (x < 0).select(math.pi - angle, angle)


def _first_quadrant_angle(ratio: Value, is_steep: Value) -> Value:
    """Return atan(ratio), or atan(1 / ratio) where `is_steep` is true, for a ratio between 0 and 1."""
    angle = odd_polynomial("atan", ratio)
    return is_steep.select(math.pi / 2 - angle, angle)


def atan(x: Value) -> Value:
    a = abs(x)
    return _first_quadrant_angle(a.at_most(x.like(1) / a), a > 1).intrinsic("copysign", x)


def atan2(y: Value, x: Value) -> Value:
    """Return the angle of the point (x, y), with the special cases of C's `atan2`."""
    rise, run = abs(y), abs(x)
    # If either argument is NaN, then so is the numerator or the denominator. The quotient is also NaN for two zeros and
    # for two infinities, so the line after it sets the ratio to 0 for zeros and to 1 for infinities.
    ratio = rise.at_most(run) / run.at_least(rise)
    ratio = rise.eq(run).select((rise > 0).select(y.like(1), 0), ratio)
    angle = _first_quadrant_angle(ratio, rise > run)
    return (x.bitcast("i") < 0).select(math.pi - angle, angle).intrinsic("copysign", y)


# The rest of this file is argument reduction for huge angles, by the method of Payne and Hanek (1983). Write the angle
# as x = m 2^k, for integers m and k. In the product x * (2 / pi), only a window of 192 bits of 2 / pi matters: more
# significant bits add only whole turns to the angle, and less significant bits add less than 2^-137 of a turn. The
# window is multiplied by m exactly, in 32-bit pieces called limbs.
_U64 = np.dtype("uint64")
_BITS = 1200  # the bits of 2 / pi that are kept after the binary point
_WORDS = 20  # the 64-bit words of the table that holds them
_LIMB = (1 << 32) - 1


def _arccot(n: int, one: int) -> int:
    """Return arccot(n) by its Taylor series, in fixed point with `one` standing for 1."""
    return sum((-1) ** k * (one // n ** (2 * k + 1) // (2 * k + 1)) for k in range(one.bit_length() // 4))


@functools.cache
def _two_over_pi_table() -> str:
    """Return the definition of an LLVM constant that holds the bits of 2 / pi, least significant word first."""
    one = 1 << _BITS + 64
    pi = 16 * _arccot(5, one) - 4 * _arccot(239, one)  # This is Machin's formula.
    bits = (one << _BITS + 1) // pi
    words = ", ".join(f"i64 {(bits >> 64 * n) % (1 << 64)}" for n in range(_WORDS))
    return f"@two_over_pi = private constant [{_WORDS} x i64] [{words}], align 8"


def _table_limbs(start: Value) -> list[Value]:
    """Return six limbs of 2 / pi from bit `start` of the table on, least significant first."""
    builder = start.builder
    assert isinstance(builder, Builder)
    builder.declarations["two_over_pi"] = _two_over_pi_table()
    first = builder.element(Value(builder, "@two_over_pi", POINTER), start >> 6, _U64)
    words = [builder.load(builder.element(first, n, _U64), _U64) for n in range(4)]
    shifted = [words[n + 1].intrinsic("fshr", words[n], start) for n in range(3)]
    return [limb for word in shifted for limb in (word & _LIMB, word >> 32)]


def _product(m: Value, limbs: list[Value]) -> list[Value]:
    """Return the low six limbs of the product of the 64-bit integer m and the number made of `limbs`."""
    total = [m.like(0)] * len(limbs)
    for place, half in enumerate((m & _LIMB, m >> 32)):
        carry = m.like(0)
        for n in range(place, len(limbs)):
            wide = half * limbs[n - place] + total[n] + carry
            total[n], carry = wide & _LIMB, wide >> 32
    return total


def _payne_hanek(x: Value) -> tuple[Value, Value]:
    """Return r within pi / 4 of 0 and an integer q such that x = r + q pi / 2, up to whole turns.

    `x` is a float64 scalar whose magnitude is over 2^19.
    """
    bits = abs(x).bitcast("u")
    # Here k is the float's exponent field minus 1075. The window is placed so that its product with m has 190 bits
    # after the binary point.
    start = (_BITS - 190 + 1075 - (bits >> 52)).at_most(64 * (_WORDS - 3) - 1)
    *_, a, b, c, d, e = _product(bits & (1 << 52) - 1 | 1 << 52, _table_limbs(start))
    # The top two bits of the top limb, the variable `e`, count quarter turns, which are rounded to the nearest. The
    # next 128 bits, read as a signed number, are the fraction of a quarter turn that remains.
    quadrant = (e + (1 << 29)) >> 30
    head, tail = e << 34 | d << 2 | c >> 30, c << 34 | b << 2 | a >> 30
    r = tail.to(F64).fma(2.0**-64, head.to(I64).to(F64)) * (math.pi / 2**65)
    # Adding x - x makes r NaN if x is infinite.
    return (x < 0).select(-r, r) + (x - x), (x < 0).select(-quadrant, quadrant)
