"""The math functions that a `call` node may name. The `cpu` and `cuda` back ends lack them, so they are written in JAX.

Each has the name and the meaning that it has in CUDA's math library. A comprehension that calls one of them runs on the
`xla` back end, and JAX supplies the derivatives. To add such a function to the kernel language, add one line to
`JAX_FUNCTIONS`. "DLMF" is the NIST Digital Library of Mathematical Functions.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy import special


def _sinpi(x: Array) -> Array:
    nearest = jnp.round(x)  # Reducing the argument before multiplying by pi keeps the zeros exact.
    return jnp.sin(math.pi * (x - nearest)) * (1 - 2 * (nearest % 2))


def _cospi(x: Array) -> Array:
    nearest = jnp.round(x)
    offset = x - nearest
    near_zero = jnp.sin(math.pi * (0.5 - jnp.abs(offset)))  # This form is accurate near the zeros of the cosine.
    return jnp.where(jnp.abs(offset) < 0.25, jnp.cos(math.pi * offset), near_zero) * (1 - 2 * (nearest % 2))


def _logb(x: Array) -> Array:
    """Return the binary exponent of `x` as a float. Its derivative is 0."""
    x = jax.lax.stop_gradient(x)
    ordinary = jnp.isfinite(x) & (x != 0)
    return jnp.where(ordinary, (jnp.frexp(x)[1] - 1).astype(x.dtype), jnp.log(jnp.abs(x)))


def _remainder(x: Array, y: Array) -> Array:
    """Return the IEEE remainder `x - n * y`, where n is the integer nearest to `x / y`, the even one at a tie."""
    y = jnp.abs(y)
    rest = jnp.fmod(jnp.abs(x), 2 * y)
    rest = jnp.where(rest <= y / 2, rest, jnp.where(rest - y < y / 2, rest - y, rest - 2 * y))
    return jnp.where(x < 0, -rest, rest)


def _nextafter(x: Array, y: Array) -> Array:
    constant = jax.lax.stop_gradient(x)
    # This is 0, but adding it gives the result the derivative of x.
    slope = jnp.where(jnp.isfinite(x), x - constant, 0)
    return jnp.nextafter(constant, jax.lax.stop_gradient(y)) + slope


def _bessel_i(order: int, x: Array) -> Array:
    """Return the modified Bessel function I0 or I1.

    JAX computes these from |x|, which gives wrong derivatives at 0. So for |x| < 1 this sums the power series (DLMF
    10.25.2) instead.
    """
    near = jnp.abs(x) < 1
    half = jnp.where(near, x, 0) / 2
    series = sum(half ** (2 * k + order) / float(math.factorial(k) * math.factorial(k + order)) for k in range(10))
    return jnp.where(near, series, (special.i1 if order else special.i0)(jnp.where(near, 1, x)))


def _bessel_j(order: int, x: Array) -> Array:
    """Return the Bessel function J0 or J1.

    For |x| under 25 this is Bessel's integral (DLMF 10.9.2) by the midpoint rule. Beyond that it is Hankel's asymptotic
    expansion (DLMF 10.17.3).
    """
    near = jnp.abs(x) < 25
    # Both formulas are evaluated everywhere. Each gets a harmless argument where it is not used, to keep NaN out of the
    # derivatives.
    small, large = jnp.where(near, x, 0), jnp.where(near, 25, jnp.abs(x))
    wave = jnp.sin if order else jnp.cos
    sines = np.sin((np.arange(16) + 0.5) * (math.pi / 32)).tolist()
    integral = sum(sine**order * wave(small * sine) for sine in sines) / len(sines)
    # The even and the odd terms of Hankel's expansion are summed separately.
    sums, term = [jnp.zeros_like(x), jnp.zeros_like(x)], jnp.ones_like(x)
    for k in range(20):
        sums[k % 2] += term * (-1) ** (k // 2)
        term *= (4 * order**2 - (2 * k + 1) ** 2) / (8 * (k + 1)) / large
    plus, minus = jnp.sin(large) + jnp.cos(large), jnp.sin(large) - jnp.cos(large)
    even, odd = sums
    far = jnp.sign(x) * (even * minus + odd * plus) if order else even * plus - odd * minus
    return jnp.where(near, integral, jnp.where(jnp.isinf(x), 0, far / jnp.sqrt(math.pi * large)))


def _norm(*parts: Array) -> Array:
    return functools.reduce(jnp.hypot, parts)


def _unary(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """Hide the optional parameters of `function`, since the front end counts the parameters in its signature."""
    return lambda x: function(x)


_SAME_NAME = ("acosh", "asinh", "atanh", "cbrt")
_SCIPY_NAMES = {"erfcx": "erfcx", "erfinv": "erfinv", "tgamma": "gamma", "normcdf": "ndtr", "normcdfinv": "ndtri"}

JAX_FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{name: _unary(getattr(jnp, name)) for name in _SAME_NAME},
    **{name: _unary(getattr(special, theirs)) for name, theirs in _SCIPY_NAMES.items()},
    "cospi": _cospi,
    "sinpi": _sinpi,
    "logb": _logb,
    "erfcinv": lambda x: special.ndtri(x / 2) / -math.sqrt(2),
    "cyl_bessel_i0": lambda x: _bessel_i(0, x),
    "cyl_bessel_i1": lambda x: _bessel_i(1, x),
    "exp10": lambda x: jnp.power(10, x),
    "j0": lambda x: _bessel_j(0, x),
    "j1": lambda x: _bessel_j(1, x),
    "rcbrt": lambda x: 1 / jnp.cbrt(x),
    "copysign": lambda x, y: jnp.copysign(x, y),
    "fmod": lambda x, y: jnp.fmod(x, y),
    "nextafter": _nextafter,
    "remainder": _remainder,
    "hypot": lambda x, y: _norm(x, y),
    "rhypot": lambda x, y: 1 / _norm(x, y),
    "norm3d": lambda x, y, z: _norm(x, y, z),
    "rnorm3d": lambda x, y, z: 1 / _norm(x, y, z),
    "norm4d": lambda x, y, z, w: _norm(x, y, z, w),
    "rnorm4d": lambda x, y, z, w: 1 / _norm(x, y, z, w),
}


def evaluate(name: str, partials: tuple[int, ...], *args: Array) -> Array:
    """Apply the function `name` to `args`, differentiated with respect to each position in `partials` in turn."""
    if not partials:
        return JAX_FUNCTIONS[name](*args)
    n = partials[-1]

    def along(x: Array) -> Array:
        return evaluate(name, partials[:-1], *args[:n], x, *args[n + 1 :])

    return jax.jvp(along, (args[n],), (jnp.ones_like(args[n]),))[1]
