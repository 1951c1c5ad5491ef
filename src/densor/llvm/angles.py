"""A huge angle less its quarter turns (Payne and Hanek, 1983), for targets that have no C library.

With x = m 2^e, only 192 bits of 2 / pi matter: earlier ones give whole turns, and later ones less than 2^-137 of one.
"""

import functools
import math

import numpy as np

from densor.kernels.ir.expr import F64, I64
from densor.llvm.values import POINTER, Value

_U64 = np.dtype("uint64")
_BITS, _WORDS = 1200, 20  # of 2 / pi after the point; in the table
_LIMB = (1 << 32) - 1


def _arccot(n: int, one: int) -> int:
    return sum((-1) ** k * (one // n ** (2 * k + 1) // (2 * k + 1)) for k in range(one.bit_length() // 4))


@functools.cache
def _table() -> str:
    one = 1 << _BITS + 64
    pi = 16 * _arccot(5, one) - 4 * _arccot(239, one)  # Machin
    bits = (one << _BITS + 1) // pi
    words = ", ".join(f"i64 {(bits >> 64 * n) % (1 << 64)}" for n in range(_WORDS))
    return f"@two_over_pi = private constant [{_WORDS} x i64] [{words}], align 8"


def _window(start: Value) -> list[Value]:
    """Six 32-bit limbs of the table from bit `start` on, the least first."""
    builder = start.builder
    builder.declarations["two_over_pi"] = _table()
    first = builder.element(Value(builder, "@two_over_pi", POINTER), start >> 6, _U64)
    words = [builder.load(builder.element(first, n, _U64), _U64) for n in range(4)]
    shifted = [words[n + 1].intrinsic("fshr", words[n], start) for n in range(3)]
    return [limb for word in shifted for limb in (word & _LIMB, word >> 32)]


def _product(m: Value, limbs: list[Value]) -> list[Value]:
    """The low six limbs of m times `limbs`."""
    total = [m.like(0)] * len(limbs)
    for place, half in enumerate((m & _LIMB, m >> 32)):
        carry = m.like(0)
        for n in range(place, len(limbs)):
            both = half * limbs[n - place] + total[n] + carry
            total[n], carry = both & _LIMB, both >> 32
    return total


def reduced(x: Value) -> tuple[Value, Value]:
    """r within pi / 4 of 0, and q, with x = r + q pi / 2 up to whole turns. x is a float64 scalar beyond 2^19."""
    bits = abs(x).bits("u")
    start = (_BITS - 190 + 1075 - (bits >> 52)).at_most(64 * (_WORDS - 3) - 1)
    *_, a, b, c, d, e = _product(bits & (1 << 52) - 1 | 1 << 52, _window(start))
    quadrant = (e + (1 << 29)) >> 30
    head, tail = e << 34 | d << 2 | c >> 30, c << 34 | b << 2 | a >> 30
    r = tail.to(F64).fma(2.0**-64, head.to(I64).to(F64)) * (math.pi / 2**65)
    return (x < 0).select(-r, r) + (x - x), (x < 0).select(-quadrant, quadrant)  # x - x makes inf NaN
