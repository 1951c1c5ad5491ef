"""The builtins that have no native code, as JAX functions. Each means what it does in CUDA's math library."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy import special


def _sinpi(x: Array) -> Array:
    whole = jnp.round(x)  # reducing before the product with pi keeps the zeros exact
    return jnp.sin(math.pi * (x - whole)) * (1 - 2 * (whole % 2))


def _cospi(x: Array) -> Array:
    whole = jnp.round(x)
    rest = x - whole
    near_zero = jnp.sin(math.pi * (0.5 - jnp.abs(rest)))
    return jnp.where(jnp.abs(rest) < 0.25, jnp.cos(math.pi * rest), near_zero) * (1 - 2 * (whole % 2))


def _logb(x: Array) -> Array:
    x = jax.lax.stop_gradient(x)
    ordinary = jnp.isfinite(x) & (x != 0)
    return jnp.where(ordinary, (jnp.frexp(x)[1] - 1).astype(x.dtype), jnp.log(jnp.abs(x)))


def _remainder(x: Array, y: Array) -> Array:
    """x - n y for the nearest whole n, the even one at a tie."""
    y = jnp.abs(y)
    rest = jnp.fmod(jnp.abs(x), 2 * y)
    rest = jnp.where(rest <= y / 2, rest, jnp.where(rest - y < y / 2, rest - y, rest - 2 * y))
    return jnp.where(x < 0, -rest, rest)


def _nextafter(x: Array, y: Array) -> Array:
    fixed = jax.lax.stop_gradient(x)
    slope = jnp.where(jnp.isfinite(x), x - fixed, 0)  # 0, with the derivative of x
    return jnp.nextafter(fixed, jax.lax.stop_gradient(y)) + slope


def _exact_at_powers(base: int, x: Array, log: Array) -> Array:
    """JAX's log2(8192) is just under 13, which a `floor` or a cast turns into 12."""
    whole = jnp.round(log)
    is_power = jnp.isfinite(log) & (jnp.power(base, whole) == x)
    return log + jax.lax.stop_gradient(jnp.where(is_power, whole - log, 0))


def _bessel_i(order: int, x: Array) -> Array:
    """JAX's forms go through |x| and have wrong derivatives at 0, so use the series there (DLMF 10.25.2)."""
    near = jnp.abs(x) < 1
    half = jnp.where(near, x, 0) / 2
    series = sum(half ** (2 * k + order) / float(math.factorial(k) * math.factorial(k + order)) for k in range(10))
    return jnp.where(near, series, (special.i1 if order else special.i0)(jnp.where(near, 1, x)))


def _bessel_j(order: int, x: Array) -> Array:
    """Bessel's integral by the midpoint rule, and Hankel's expansion far out (DLMF 10.9.2, 10.17.3)."""
    near = jnp.abs(x) < 25
    small, large = jnp.where(near, x, 0), jnp.where(near, 25, jnp.abs(x))
    wave = jnp.sin if order else jnp.cos
    sines = np.sin((np.arange(16) + 0.5) * (math.pi / 32)).tolist()
    integral = sum(sine**order * wave(small * sine) for sine in sines) / len(sines)
    sums, term = [jnp.zeros_like(x), jnp.zeros_like(x)], jnp.ones_like(x)
    for k in range(20):
        sums[k % 2] += term * (-1) ** (k // 2)
        term *= (4 * order**2 - (2 * k + 1) ** 2) / (8 * (k + 1)) / large
    plus, minus = jnp.sin(large) + jnp.cos(large), jnp.sin(large) - jnp.cos(large)
    far = jnp.sign(x) * (sums[0] * minus + sums[1] * plus) if order else sums[0] * plus - sums[1] * minus
    return jnp.where(near, integral, jnp.where(jnp.isinf(x), 0, far / jnp.sqrt(math.pi * large)))


def _norm(*parts: Array) -> Array:
    return functools.reduce(jnp.hypot, parts)


def _unary(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: function(x)  # hides optional parameters, since arity is read from the signature


_SAME_NAME = ("acos", "acosh", "asin", "asinh", "atan", "atanh", "cbrt", "cosh", "sinh", "tan")
_SPECIAL = {
    "erfc": "erfc", "erfcx": "erfcx", "erfinv": "erfinv",
    "lgamma": "gammaln", "tgamma": "gamma", "normcdf": "ndtr", "normcdfinv": "ndtri",
}  # fmt: skip

RARE: dict[str, Callable[..., Array]] = {
    **{name: _unary(getattr(jnp, name)) for name in _SAME_NAME},
    **{name: _unary(getattr(special, theirs)) for name, theirs in _SPECIAL.items()},
    "cospi": _cospi,
    "sinpi": _sinpi,
    "logb": _logb,
    "erfcinv": lambda x: special.ndtri(x / 2) / -math.sqrt(2),
    "exp2": lambda x: jnp.power(2, x),  # jnp.exp2 is off by tens of ulp, even at whole numbers
    "log2": lambda x: _exact_at_powers(2, x, jnp.log2(x)),
    "log10": lambda x: _exact_at_powers(10, x, jnp.log10(x)),
    "cyl_bessel_i0": lambda x: _bessel_i(0, x),
    "cyl_bessel_i1": lambda x: _bessel_i(1, x),
    "exp10": lambda x: jnp.power(10, x),
    "j0": lambda x: _bessel_j(0, x),
    "j1": lambda x: _bessel_j(1, x),
    "rcbrt": lambda x: 1 / jnp.cbrt(x),
    "atan2": lambda y, x: jnp.atan2(y, x),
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
    """The builtin `name`, differentiated by each argument that `partials` lists."""
    if not partials:
        return RARE[name](*args)
    n = partials[-1]

    def along(x: Array) -> Array:
        return evaluate(name, partials[:-1], *args[:n], x, *args[n + 1 :])

    return jax.jvp(along, (args[n],), (jnp.ones_like(args[n]),))[1]
