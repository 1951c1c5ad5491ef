"""Each elementwise operation of the IR as a JAX function."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def _total(divide: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    return lambda a, b: jnp.where(b == 0, 0, divide(a, b))


def _share(term: Array, out: Array) -> Array:
    gap = term - out
    return jnp.where(jnp.isnan(gap), 0, jnp.exp(gap))


def _exp(x: Array) -> Array:
    """XLA's float32 exp is 5 ulp off just below overflow, so that stretch is taken from further down."""
    if x.dtype != jnp.float32:
        return jnp.exp(x)
    return jnp.exp(jnp.where(x > 80, x - 16, x)) * jnp.where(x > 80, math.exp(16), 1).astype(x.dtype)


def rounded(x: Array) -> Array:
    """`x`, in a form that XLA cannot fuse with the addition that follows.

    XLA fuses multiplications and additions differently in different kernels, and the derivative of a max
    or of a logsumexp must see the very terms that the reduction saw.
    """
    return jnp.where(jnp.isnan(x), jnp.nan, x)


OPS: dict[str, Callable[..., Any]] = {
    "add": jnp.add, "sub": jnp.subtract, "mul": jnp.multiply, "div": jnp.divide, "neg": jnp.negative,
    "floordiv": _total(jnp.floor_divide), "mod": _total(jnp.mod), "min": jnp.minimum, "max": jnp.maximum,
    "lt": jnp.less, "le": jnp.less_equal, "eq": jnp.equal, "ne": jnp.not_equal,
    "and": jnp.logical_and, "or": jnp.logical_or, "not": jnp.logical_not, "select": jnp.where,
    "abs": jnp.abs, "sqrt": jnp.sqrt, "exp": _exp, "log": jnp.log, "log1p": jnp.log1p, "expm1": jnp.expm1,
    "tanh": jnp.tanh, "sin": jnp.sin, "cos": jnp.cos, "erf": jax.lax.erf, "pow": jnp.power,
    "sigmoid": jax.nn.sigmoid, "logaddexp": jnp.logaddexp,
    "floor": jnp.floor, "ceil": jnp.ceil, "trunc": jnp.trunc, "stop": lambda x: x, "share": _share,
}  # fmt: skip
