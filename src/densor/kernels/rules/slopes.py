"""The derivatives of those math functions whose formulas are too long for the table in `tangent.py`.

Each is an expression in operations that every back end has, so the chain rule gives the higher derivatives, and those
run on the same back end as the function itself. "DLMF" is the NIST Digital Library of Mathematical Functions.
"""

import functools
import math

import numpy as np

from densor.kernels.ir import expr
from densor.kernels.ir.expr import Node, apply, select
from densor.llvm.polynomials import bernoulli

# For each type, these are how many steps of its recurrence `trigamma` takes, and how many terms of its asymptotic
# series. They leave a margin, because each differentiation magnifies the error of cutting the series short.
_TRIGAMMA_SIZES = {expr.F32: (4, 5), expr.F64: (10, 10)}


def asin_slope(x: Node) -> Node:
    """Return 1 / sqrt(1 - x^2).

    Near 1 and -1, computing 1 - x^2 directly would lose accuracy to cancellation, so (1 - x) (1 + x) is used. Near 0,
    the derivative of that product would cancel instead, so 1 - x^2 is used there.
    """
    return 1 / apply("sqrt", select(apply("abs", x) < 0.5, 1 - x * x, (1 - x) * (x + 1)))


def atan2_slope(numerator: Node, y: Node, x: Node) -> Node:
    """Return numerator / (x^2 + y^2), where the numerator is x or y.

    A very large or very small point is first scaled by a power of two, so that the squares stay in range.
    """
    size, limit = apply("abs", x) + apply("abs", y), 2.0 ** (np.finfo(x.dtype).maxexp * 5 // 16)
    down, up = (expr.const(limit**power, x.dtype) for power in (-2, 2))
    scale = select(size > limit, down, select(size < 1 / limit, up, 1))
    x, y = x * scale, y * scale
    return (numerator * scale) / (x * x + y * y) * scale


def _positive_trigamma(x: Node) -> Node:
    """Return trigamma(x) for an x that is not negative.

    The recurrence trigamma(x) = 1 / x^2 + trigamma(x + 1) (DLMF 5.15.5) moves the argument up to where the asymptotic
    series 1 / x + 1 / (2 x^2) + B_2 / x^3 + B_4 / x^5 + ... is accurate (DLMF 5.15.8).
    """
    steps, terms = _TRIGAMMA_SIZES[x.dtype]
    w = 1 / (x + steps)
    coefficients = [expr.const(float(bernoulli(2 * k)), x.dtype) for k in range(terms, 0, -1)]
    series = functools.reduce(lambda total, coefficient: total * (w * w) + coefficient, coefficients)
    total = (series * w + 0.5) * (w * w) + w
    for step in reversed(range(steps)):
        inverse = 1 / (x + step)
        total = inverse * inverse + total
    return total


def trigamma(x: Node) -> Node:
    """Return the derivative of digamma. For a negative x, it is (pi / sin(pi x))^2 - trigamma(1 - x) (DLMF 5.15.6)."""
    is_negative = x < 0
    positive = _positive_trigamma(select(is_negative, 1 - x, x))
    # Subtracting the nearest integer from x is exact, and keeps the sine accurate next to the poles.
    fraction = x - apply("trunc", x)
    pole = math.pi / apply("sin", select(fraction < -0.5, fraction + 1, fraction) * math.pi)
    return select(is_negative, pole * pole - positive, positive)
