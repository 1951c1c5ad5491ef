"""Functions that are short formulas over the operations of the IR. Both front ends and the rewrites use them."""

import math

from densor.kernels.ir import expr
from densor.kernels.ir.expr import Node, apply, select

# A float's power with an integer exponent up to this magnitude is multiplied out. The limit was chosen by hand:
# products are faster than `pow`, but their rounding errors grow with the exponent.
_MAX_POWER = 8


def is_nan(a: Node) -> Node:
    return apply("ne", a, a)


def is_finite(a: Node) -> Node:
    return apply("abs", a) < math.inf


def integer_power(base: Node, n: int) -> Node:
    """Return `base ** n` by repeated squaring."""
    if n <= 0:
        return integer_power(1 / base, -n) if n else expr.const(1, base.dtype)
    if n == 1:
        return base
    half = integer_power(base, n // 2)
    return half * half * base if n % 2 else half * half


def power(base: Node, exponent: Node) -> Node:
    """Return `pow(base, exponent)` for floats."""
    if exponent.op == "const" and exponent.value in range(-_MAX_POWER, _MAX_POWER + 1):
        return integer_power(base, int(exponent.value))
    return apply("pow", base, exponent)


def rounded(a: Node) -> Node:
    """Round to the nearest integer, with halves going away from zero, as in C."""
    truncated = apply("trunc", a)
    carry = apply("trunc", (a - truncated) * 2)  # This is 1 or -1 if the fraction is at least a half in magnitude.
    return select(apply("abs", carry).eq(1), truncated + carry, truncated)
