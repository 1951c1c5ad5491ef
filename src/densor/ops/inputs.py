"""Checks and conversions of the arrays that the operators and the transport solvers take.

In each function, `name` is what an error message calls the user's argument.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from densor._common.arguments import as_array
from densor._common.jax_compat import unify_sharding


def as_real_array(name: str, value: object) -> Any:
    """Convert a user's argument to a JAX or NumPy array of floats, integers or booleans.

    A concrete array stays concrete even inside `jit`, so that its values can be checked. A Python int or float is
    returned as it is, so that it keeps its weak type and does not widen the arrays that it is combined with.
    """
    if type(value) in (int, float):
        return value
    array = as_array(name, value)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_)):
        raise TypeError(f"`{name}` must be an array of real numbers, not an array of {array.dtype}.")
    return array.astype(np.float64) if array.dtype.itemsize > 8 else array  # JAX has no long double.


def as_points(name: str, value: object) -> Array | np.ndarray:
    """Convert a user's argument to a real array of shape (points, dimensions). A vector holds points on a line."""
    points = as_real_array(name, value)
    if np.ndim(points) not in (1, 2) or np.shape(points)[1:] == (0,):
        raise ValueError(f"`{name}` must have shape (points, dimensions), or (points,) in 1-D, not {np.shape(points)}.")
    return points.reshape(len(points), 1) if points.ndim == 1 else points


def as_point_pair(x: object, y: object) -> tuple[Array | np.ndarray, Array | np.ndarray]:
    """Convert the arguments `x` and `y` as `as_points` does, and check that they have the same dimensions."""
    first, second = as_points("x", x), as_points("y", y)
    if first.shape[1] != second.shape[1]:
        raise ValueError(f"`x` is in {first.shape[1]} dimensions, but `y` in {second.shape[1]}. Give each point a row.")
    return first, second


def check_length(name: str, value: ArrayLike, count: int, item: str) -> None:
    """Raise unless `value` is a vector with one entry for each of `count` items. The message calls each an `item`."""
    if np.shape(value) != (count,):
        raise ValueError(f"`{name}` must have shape ({count},), one for each {item}, not {np.shape(value)}.")


def float_dtype(*arrays: Array | np.ndarray) -> np.dtype:
    """Return the floating type that the arrays promote to, widened to at least float32."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.promote_types(jnp.result_type(float, *arrays), np.float32)


def as_operand(value: ArrayLike, dtype: np.dtype) -> Array:
    """Cast `value` to `dtype`, and gather it onto every device if it is sharded along an explicit mesh axis."""
    return unify_sharding([jnp.asarray(value, dtype)])[0]
