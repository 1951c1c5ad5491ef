"""The soft minimum of squared distances."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from densor._common.arguments import as_positive
from densor.frontends.text.kernel import define
from densor.ops.inputs import as_operand, as_points, as_real, check_one_each, float_type
from densor.ops.ordering import MAX_DIMENSIONS, spatial_order, unsorted

# Subtracting before scaling keeps the difference of two nearby points exact, wherever they are.
_log_gauss_sum = define("""
def log_gauss_sum(float(N, C) x, float(M, C) y, float(M) h, float s) -> (out) {
    d(i, j) +=! (x(i, c) - y(j, c)) * (x(i, c) - y(j, c))
    out(i) logsumexp=! h(j) - s * d(i, j)
}""")

_WORTH_SORTING = 30_000  # points in each cloud, from which the sorts cost little beside one pass


def softmin(x: Any, y: Any, log_w: Any, epsilon: Any) -> Array:
    """`-epsilon * log(sum_j exp(log_w[j] - |x[i] - y[j]|^2 / epsilon))` for each `i`.

    Args:
        x, y: Points, of shapes (N, D) and (M, D), or vectors in one dimension.
        log_w: The log of a weight for each point of `y`. -inf leaves a point out.
        epsilon: The temperature, a squared length. Near 0 the result is the squared distance to the nearest point.

    >>> softmin([0, 5], [1, 3, 9], [0, 0, 0], 1 / 64).tolist()
    [1.0, 4.0]
    """
    x, y, log_w = as_points("x", x), as_points("y", y), as_real("log_w", log_w)
    if x.shape[1] != y.shape[1]:
        raise ValueError(f"`x` is in {x.shape[1]} dimensions, but `y` in {y.shape[1]}. Give each point a row.")
    check_one_each("log_w", log_w, len(y), "point of `y`")
    with jax.transfer_guard("allow"):  # for the number `epsilon`
        return _softmin(x, y, log_w, as_positive("epsilon", epsilon))


def log_gauss_sum(x: Array, y: Array, log_w: Array, precision: Array) -> Array:
    """`log(sum_j exp(log_w[j] - precision * |x[i] - y[j]|^2))`."""
    if min(len(x), len(y)) < _WORTH_SORTING or x.shape[1] > MAX_DIMENSIONS:
        return _log_gauss_sum(x, y, log_w, precision)
    rows, columns = spatial_order(x), spatial_order(y)
    return unsorted(_log_gauss_sum(x[rows], y[columns], log_w[columns], precision), rows)


@jax.jit
def _softmin(x: Array, y: Array, log_w: Array, epsilon: Array) -> Array:
    dtype = float_type(x, y, log_w)
    x, y, log_w, epsilon = (as_operand(array, dtype) for array in (x, y, log_w, epsilon))
    epsilon *= jnp.where(epsilon > 0, 1, np.nan).astype(dtype)
    return -epsilon * log_gauss_sum(x, y, log_w, 1 / epsilon)
