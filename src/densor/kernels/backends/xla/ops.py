"""The elementwise operations of the IR as JAX functions. The table `OPS` also serves as their definition."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array


def _zero_safe(divide: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    """Return a version of an integer division or remainder that gives 0 for a divisor of 0."""
    return lambda a, b: jnp.where(b == 0, 0, divide(a, b))


def _softmax_weight(term: Array, out: Array) -> Array:
    """Return `exp(term - out)` for a term of the logsumexp `out`, or 0 where that is NaN, as when both are -inf."""
    gap = term - out
    return jnp.where(jnp.isnan(gap), 0, jnp.exp(gap))


def _exp(x: Array) -> Array:
    """Return `exp(x)`. XLA's float32 exp is 5 ulp off just below overflow, so use `exp(x - 16) * exp(16)` there."""
    if x.dtype != jnp.float32:
        return jnp.exp(x)
    return jnp.exp(jnp.where(x > 80, x - 16, x)) * jnp.where(x > 80, math.exp(16), 1).astype(x.dtype)


def _exact_at_powers(base: int, x: Array, log: Array) -> Array:
    """Correct `log`, the logarithm of `x`, so that it is exact where `x` is a power of `base`.

    JAX's log2(8192) is just under 13, which a `floor` or a cast would turn into 12.
    """
    nearest = jnp.round(log)
    return jnp.where(jnp.power(base, nearest) == x, nearest, log)


def rounded(x: Array) -> Array:
    """Return `x` behind a select, so that XLA must round it and cannot fuse it into a multiply-add.

    The select does not change the value. It is needed because XLA fuses multiplications and additions differently in
    different kernels, but the derivative of a max or of a logsumexp must recompute exactly the terms that the reduction
    saw.
    """
    return jnp.where(jnp.isnan(x), jnp.nan, x)


# `stop` returns its argument, and has no derivative, like `lax.stop_gradient`.
OPS: dict[str, Callable[..., Array]] = {
    "add": jnp.add, "sub": jnp.subtract, "mul": jnp.multiply, "div": jnp.divide, "neg": jnp.negative,
    "floordiv": _zero_safe(jnp.floor_divide), "mod": _zero_safe(jnp.mod), "min": jnp.minimum, "max": jnp.maximum,
    "lt": jnp.less, "le": jnp.less_equal, "eq": jnp.equal, "ne": jnp.not_equal,
    "and": jnp.logical_and, "or": jnp.logical_or, "not": jnp.logical_not, "select": jnp.where,
    "abs": jnp.abs, "sqrt": jnp.sqrt, "exp": _exp, "log": jnp.log, "log1p": jnp.log1p, "expm1": jnp.expm1,
    "tanh": jnp.tanh, "sin": jnp.sin, "cos": jnp.cos, "erf": jax.lax.erf, "pow": jnp.power,
    "tan": jnp.tan, "asin": jnp.asin, "acos": jnp.acos, "atan": jnp.atan, "atan2": jnp.atan2,
    "sinh": jnp.sinh, "cosh": jnp.cosh, "erfc": jax.lax.erfc, "lgamma": jax.lax.lgamma, "digamma": jax.lax.digamma,
    "exp2": lambda x: jnp.power(2, x),  # jnp.exp2 is off by tens of ulp, even at integers.
    "log2": lambda x: _exact_at_powers(2, x, jnp.log2(x)), "log10": lambda x: _exact_at_powers(10, x, jnp.log10(x)),
    "sigmoid": jax.nn.sigmoid, "logaddexp": jnp.logaddexp,
    "floor": jnp.floor, "ceil": jnp.ceil, "trunc": jnp.trunc, "stop": lambda x: x, "softmax_weight": _softmax_weight,
}  # fmt: skip
