"""Exact nearest neighbours.

The search is a `map_reduce` of squared distances with the reduction `smallest(k)`. In many dimensions, the compiler
turns the distances into matrix products. In few, it skips each run of consecutive points that are all further away than
the k best so far. For that to skip much, consecutive points must be close together, so both sets of points (the
*clouds*) are first sorted along a space-filling curve (see `space_filling.py`).
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from densor._common.arguments import as_count, check_finite
from densor._common.jax_compat import is_traced
from densor.frontends.python.api import map_reduce
from densor.frontends.python.reductions import Smallest
from densor.ops.inputs import as_operand, as_point_pair, float_dtype
from densor.ops.space_filling import spatial_order, undo_order

# The clouds are sorted if they have at most this many dimensions, and each has at least this many points. With fewer
# points, comparing all the pairs takes less time than sorting. The limits were chosen by hand.
_MAX_SORTED_DIMENSIONS, _MIN_SORTED_POINTS = 8, 2048


def nearest(x: ArrayLike, y: ArrayLike, k: int = 1) -> tuple[Array, Array]:
    """Return the squared distances from each point of `x` to its `k` nearest points of `y`, and those points' indices.

    Both results have shape (N, k). Each row is in order of distance, and equal distances are in order of index. The
    distances are differentiable. If `x` is `y`, a point is not excluded from its own neighbours: it is at distance 0,
    as is any duplicate of it.

    Args:
        x, y: Points, of shapes (N, D) and (M, D). If D is 1, the shapes may also be (N,) and (M,).
        k: The number of neighbours, which is at most M.

    >>> distances, indices = nearest([0.0, 8.0], [1.0, 3.0, 9.0], k=2)
    >>> distances.tolist(), indices.tolist()
    ([[1.0, 9.0], [1.0, 25.0]], [[0, 1], [2, 1]])
    """
    is_one_cloud, k = x is y, as_count("k", k, 1)
    x, y = as_point_pair(x, y)
    if k > len(y):
        raise ValueError(f"`k` is {k}, but `y` has only {len(y)} points.")
    for name, points in ("x", x), ("y", y):
        check_finite(name, points)
        _check_exact(name, points, float_dtype(x, y))
    return _nearest(x, None if is_one_cloud else y, k)


def _check_exact(name: str, points: Array | np.ndarray, dtype: np.dtype) -> None:
    """Raise if concrete integer coordinates, such as timestamps, would be rounded by a conversion to `dtype`."""
    if is_traced(points) or not jnp.issubdtype(points.dtype, jnp.integer):
        return
    if ((values := jax.device_get(points)).astype(dtype) != values).any():
        raise ValueError(
            f"`{name}` holds integers that {dtype} would round. Subtract an offset, or pass float64 points."
        )


@jax.jit(static_argnums=2)
def _nearest(x: Array, y: Array | None, k: int) -> tuple[Array, Array]:
    """Search `y`, or `x` itself if `y` is None. XLA then sees that the two sorts are the same, and does only one."""
    dtype = float_dtype(x, x if y is None else y)
    x = as_operand(x, dtype)
    y = x if y is None else as_operand(y, dtype)
    if x.shape[1] <= _MAX_SORTED_DIMENSIONS and min(len(x), len(y)) >= _MIN_SORTED_POINTS:
        return _search_sorted(x, y, k)
    return map_reduce(squared_distance, "i, j -> i", Smallest(k))(x, y)


def squared_distance(x: Array, y: Array) -> Array:
    return jnp.sum((x - y) ** 2, -1)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _search_sorted(x: Array, y: Array, k: int) -> tuple[Array, Array]:
    def neighbour(x: Array, y: Array, original_index: Array) -> tuple[Array, Array]:
        return squared_distance(x, y), original_index

    x_order, y_order = spatial_order(x), spatial_order(y)
    search = map_reduce(neighbour, "i, j, j -> i", Smallest(k, is_labelled=True))
    distances, indices = search(x[x_order], y[y_order], y_order)
    return undo_order(distances, x_order), undo_order(indices, x_order)


@_search_sorted.defjvp
def _search_sorted_jvp(k: int, primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[tuple, tuple]:
    """Differentiate the distances to the neighbours that were found, which stay the same for nearby inputs."""
    distances, indices = _search_sorted(*primals, k)
    _, slopes = jax.jvp(lambda x, y: squared_distance(x[:, None], y[indices]), primals, tangents)
    return (distances, indices), (slopes, jnp.zeros(indices.shape, jax.dtypes.float0))
