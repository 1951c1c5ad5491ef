"""Checks of the arrays that the operators take."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from densor._common.arguments import as_array
from densor._common.jax_compat import unify_sharding


def as_real(name: str, value: Any) -> Any:
    """A real array. A concrete one stays concrete even inside `jit`, so that its values can be checked."""
    if type(value) in (int, float):  # Python numbers do not widen the arrays that they meet
        return value
    array = as_array(name, value)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_)):
        raise TypeError(f"`{name}` must be an array of real numbers, not an array of {array.dtype}.")
    return array.astype(np.float64) if array.dtype.itemsize > 8 else array  # JAX has no long double


def float_type(*arrays: Any) -> np.dtype:
    """The common floating type, at least float32."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.promote_types(jnp.result_type(float, *arrays), np.float32)


def as_operand(value: Any, dtype: np.dtype) -> Array:
    """`value` in the type `dtype`, gathered onto every device if it is split along an explicit mesh axis."""
    return unify_sharding([jnp.asarray(value, dtype)])[0]


def as_points(name: str, value: Any) -> Any:
    """An array of (points, dimensions). A vector holds points on a line."""
    points = as_real(name, value)
    if np.ndim(points) not in (1, 2) or np.shape(points)[1:] == (0,):
        raise ValueError(f"`{name}` must have shape (points, dimensions), or (points,) in 1-D, not {np.shape(points)}.")
    return points.reshape(len(points), 1) if points.ndim == 1 else points


def check_one_each(name: str, value: Any, count: int, what: str) -> None:
    if np.shape(value) != (count,):
        raise ValueError(f"`{name}` must have shape ({count},), one for each {what}, not {np.shape(value)}.")
