"""The trigonometric functions of float32 and float64 vectors, emitted inline.

An angle is written as r + n pi / 2 with r within pi / 4 of 0, and a polynomial is evaluated at r. The reduction is that
of Cody and Waite, as in `vector_math.py`, and is done in float64 for both types. The only branch is for huge angles.

The tests hold the functions to 4 ulp (units in the last place).
"""

import functools
import math

import numpy as np

from densor.llvm.builder import Builder
from densor.llvm.polynomials import HALF_PI, split
from densor.llvm.values import F32, F64, I64, POINTER, Value
from densor.llvm.vector_math import polynomial, round_to_integer

# Beyond this angle, Cody-Waite reduction by pi / 2 is not accurate enough, so sin and cos take a slower path.
_MAX_ANGLE = 1e6


def _sine(name: str, x: Value, quarter_turns: int) -> Value:
    """Return sin(x + quarter_turns pi / 2), with x reduced in float64. `name` is "sin" or "cos", to match."""
    wide = x.to(F64)
    n, quadrant = round_to_integer(wide, 2 / math.pi, quarter_turns)
    r = wide
    for part in split(HALF_PI, 33) if x.dtype == F32 else split(HALF_PI, 33, 33):
        r = n.fma(-part, r)
    value = _in_quadrant(r.to(x.dtype), quadrant)

    def huge_angle() -> Value:
        if not x.builder.target.is_gpu:
            return x.intrinsic(name)  # This calls the C library, which a GPU lacks.
        remainder, turns = _payne_hanek(wide)
        return _in_quadrant(remainder.to(x.dtype), turns + quarter_turns)

    assert isinstance(x.builder, Builder)
    return x.builder.with_slow_path(abs(x) > _MAX_ANGLE, value, huge_angle)


def _in_quadrant(r: Value, quadrant: Value) -> Value:
    """Return sin(r + quadrant pi / 2), for r within pi / 4 of 0."""
    quadrant = quadrant.to(np.dtype(f"u{r.dtype.itemsize}"))
    z = r * r
    value = (quadrant & 1).eq(0).select((r * z).fma(polynomial("sin", z), r), z.fma(polynomial("cos", z), 1))
    return (quadrant & 2).eq(0).select(value, -value)


def sin(x: Value) -> Value:
    return _sine("sin", x, 0)


def cos(x: Value) -> Value:
    return _sine("cos", x, 1)


# The rest of this file is argument reduction for sin and cos of huge angles, by the method of Payne and Hanek (1983).
# Write x = m 2^e for an integer m. In the product x * (2 / pi), only a window of 192 bits of 2 / pi matters: more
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
    # Here x = m 2^(exponent field - 1075), and the window is placed so that the product has 190 fractional bits.
    start = (_BITS - 190 + 1075 - (bits >> 52)).at_most(64 * (_WORDS - 3) - 1)
    *_, a, b, c, d, e = _product(bits & (1 << 52) - 1 | 1 << 52, _table_limbs(start))
    # The top two bits of the top limb, the variable `e`, count quarter turns, which are rounded to the nearest. The
    # next 128 bits, read as a signed number, are the fraction of a quarter turn that remains.
    quadrant = (e + (1 << 29)) >> 30
    head, tail = e << 34 | d << 2 | c >> 30, c << 34 | b << 2 | a >> 30
    r = tail.to(F64).fma(2.0**-64, head.to(I64).to(F64)) * (math.pi / 2**65)
    # Adding x - x makes r NaN if x is infinite.
    return (x < 0).select(-r, r) + (x - x), (x < 0).select(-quadrant, quadrant)
