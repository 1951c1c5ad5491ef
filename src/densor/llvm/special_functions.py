"""The error function of float32 and float64 vectors, emitted inline."""

from densor.llvm.polynomials import ERF_CENTRE
from densor.llvm.values import Value
from densor.llvm.vector_math import exp, polynomial


def erf(x: Value) -> Value:
    """Return erf(x), from a polynomial for |x| < 1, and elsewhere as 1 - erfc(|x|) with the sign of x."""
    a = abs(x).at_most(6)
    far = 1 - exp(-(a * a)) * polynomial("erfcx", (a - ERF_CENTRE) / (a + ERF_CENTRE))
    return (a < 1).select(x * polynomial("erf", x * x), far.intrinsic("copysign", x))
