"""Sums of Gaussians over point clouds: the softmin of squared distances, and the log-density of a Gaussian mixture.

Both operators compute `log sum_j exp(h(j) - d(i, j))`, where `d` is a scaled squared distance between points `i` and
`j`. The kernel compiler fuses `d` into the reduction, so the matrix of distances is never stored. Every kernel here
subtracts the coordinates before it scales them. The difference of two nearby floats is exact, so nearby points lose no
accuracy however far they are from the origin. Scaling first would round each coordinate, and the subtraction would then
magnify those errors relative to its result.

A kernel takes the points in tiles, which are runs of consecutive points. It skips a tile if the tile's
bounding box is so far away that the tile adds nothing to the sum. That works only if points that are close in memory
are close in space, which `space_filling.py` arranges.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular
from numpy.typing import ArrayLike

from densor._common.arguments import as_positive
from densor._common.jax_compat import is_unreadable
from densor.frontends.text.kernel import define
from densor.ops.inputs import as_operand, as_point_pair, as_points, as_real_array, check_length, float_dtype
from densor.ops.space_filling import spatial_order, undo_order

# The kernels differ in the factor `s` that scales the distances. For a standard deviation sigma, `s` is
# `1 / (2 sigma^2)` in `scalar` (one for all the Gaussians) and in `isotropic` (one for each Gaussian). In `diagonal` it
# is `1 / (sqrt(2) sigma)` for each Gaussian and axis. In `full` it is the inverse of each Gaussian's Cholesky factor,
# divided by `sqrt(2)`. `h` is the log of each Gaussian's peak height, including its weight.
_SOURCE = """
def scalar(float(N, C) x, float(M, C) y, float(M) h, float s) -> (out) {
    d(i, j) +=! (x(i, c) - y(j, c)) * (x(i, c) - y(j, c))
    out(i) logsumexp=! h(j) - s * d(i, j)
}
def isotropic(float(N, C) x, float(K, C) m, float(K) h, float(K) s) -> (out) {
    d(i, k) +=! (x(i, c) - m(k, c)) * (x(i, c) - m(k, c))
    out(i) logsumexp=! h(k) - s(k) * d(i, k)
}
def diagonal(float(N, C) x, float(K, C) m, float(K) h, float(K, C) s) -> (out) {
    d(i, k) +=! z * z where z = (x(i, c) - m(k, c)) * s(k, c)
    out(i) logsumexp=! h(k) - d(i, k)
}
def full(float(N, C) x, float(K, C) m, float(K) h, float(K, C, C) s) -> (out) {
    z(i, k, r) +=! s(k, r, c) * (x(i, c) - m(k, c))
    d(i, k) +=! z(i, k, r) * z(i, k, r)
    out(i) logsumexp=! h(k) - d(i, k)
}"""
_scalar, _isotropic, _diagonal, _full = (define(_SOURCE, name) for name in ("scalar", "isotropic", "diagonal", "full"))

# Sorting the points takes time, and pays only if the kernel can then skip enough tiles. The next two limits, which
# were chosen by hand, decide when to sort. In more dimensions than this, the tiles' bounding boxes overlap whatever
# the order of the points.
MAX_SORTED_DIMENSIONS = 4
# `softmin` and `mixture_log_prob` use a sorted order for only one sum over the pairs of points, whereas a transport
# solve uses it for many. So they sort only if both clouds have at least this many points, when that one sum takes far
# longer than the sorts.
_MIN_SORTED_POINTS = 30_000


def softmin(x: ArrayLike, y: ArrayLike, log_w: ArrayLike, epsilon: float | Array) -> Array:
    """Return `-epsilon * log(sum_j exp(log_w[j] - |x[i] - y[j]|^2 / epsilon))` for each `i`.

    Args:
        x, y: Points, of shapes (N, D) and (M, D). If D is 1, the shapes may also be (N,) and (M,).
        log_w: The log of a weight for each point of `y`. An entry of -inf leaves its point out.
        epsilon: The temperature, in units of squared length. As it tends to 0, the result tends to the squared
            distance to the nearest point of `y`.

    >>> softmin([0, 5], [1, 3, 9], [0, 0, 0], 1 / 64).tolist()
    [1.0, 4.0]
    """
    (x, y), log_w = as_point_pair(x, y), as_real_array("log_w", log_w)
    check_length("log_w", log_w, len(y), "point of `y`")
    with jax.transfer_guard("allow"):  # The number `epsilon` must be copied to the device.
        return _softmin(x, y, log_w, as_positive("epsilon", epsilon))


@jax.jit
def _softmin(x: Array, y: Array, log_w: Array, epsilon: Array) -> Array:
    dtype = float_dtype(x, y, log_w)
    x, y, log_w, epsilon = (as_operand(array, dtype) for array in (x, y, log_w, epsilon))
    # A traced epsilon could not be checked, so an invalid one is multiplied by NaN. That makes both the result and the
    # gradients NaN.
    epsilon *= jnp.where(epsilon > 0, 1, np.nan).astype(dtype)
    return -epsilon * _log_gauss_sum(x, y, log_w, 1 / epsilon)


def mixture_log_prob(x: ArrayLike, means: ArrayLike, scales: ArrayLike, log_weights: ArrayLike | None = None) -> Array:
    """Return the log-density of a mixture of K Gaussians at each point.

    With the data as `means` and a scalar as `scales`, this is a kernel density estimate.

    Args:
        x: Points, of shape (..., D). If `means` is a vector, each element of `x` is a point.
        means: The components' means, of shape (K, D), or (K,) in one dimension.
        scales: Standard deviations, as a scalar or of shape (K,) or (K, D). An array of shape (K, D, D) holds lower
            Cholesky factors of the covariances, and its upper triangles are ignored.
        log_weights: The logs of the components' weights, of shape (K,). They need not be normalised. By default the
            weights are equal.

    >>> round(float(mixture_log_prob(0.0, [-1.0, 1.0], 1.0)), 4)
    -1.4189
    """
    x, means, scales = as_real_array("x", x), as_real_array("means", means), as_real_array("scales", scales)
    on_a_line = np.ndim(means) == 1
    means = as_points("means", means)
    count, dimensions = means.shape
    if not count:
        raise ValueError("`means` must hold at least one component.")
    if not on_a_line and np.shape(x)[-1:] != (dimensions,):
        raise ValueError(f"`x` must have shape (..., {dimensions}) to match `means`, not {np.shape(x)}.")
    _check_scales(scales, count, dimensions)
    # The default is boolean so that it does not widen the type of the result.
    log_weights = np.zeros(count, bool) if log_weights is None else as_real_array("log_weights", log_weights)
    check_length("log_weights", log_weights, count, "component")
    if not is_unreadable(log_weights) and not np.isfinite(jax.device_get(log_weights).max()):
        raise ValueError("`log_weights` must have a finite entry, and no NaN or +inf.")
    with jax.transfer_guard("allow"):  # A number as `scales`, and the default weights, must be copied to the device.
        return _mixture_log_prob(x, means, scales, log_weights, np.shape(x) if on_a_line else np.shape(x)[:-1])


def _check_scales(scales: ArrayLike, count: int, dimensions: int) -> None:
    """Raise if `scales` has none of the four allowed shapes, or is concrete and holds a scale that is not positive.

    Only the diagonals of Cholesky factors are checked.
    """
    shapes = [(), (count,), (count, dimensions), (count, dimensions, dimensions)]
    if np.shape(scales) not in shapes:
        raise ValueError(f"`scales` must have one of the shapes {str(shapes)[1:-1]}, not {np.shape(scales)}.")
    if is_unreadable(scales):
        return
    scales = np.asarray(jax.device_get(scales))
    is_cholesky = scales.ndim == 3
    smallest = np.min(scales.diagonal(0, 1, 2) if is_cholesky else scales)
    if not smallest > 0:
        where = " on the diagonal" if is_cholesky else ""
        raise ValueError(f"`scales` must be above 0{where}, but holds {smallest}. To fit scales, optimise their logs.")


@jax.jit(static_argnums=4)
def _mixture_log_prob(x: Array, means: Array, scales: Array, log_weights: Array, shape: tuple[int, ...]) -> Array:
    dtype, dimensions = float_dtype(x, means, scales, log_weights), means.shape[1]
    x, means, scales, log_weights = (as_operand(array, dtype) for array in (x, means, scales, log_weights))
    points = x.reshape(-1, dimensions)
    # These are the logs of the weighted components' peak heights if every standard deviation were 1. Each branch
    # subtracts the log-determinant of its own scales.
    log_heights = jax.nn.log_softmax(log_weights) - dimensions / 2 * math.log(2 * math.pi)
    if scales.ndim < 2:
        kernel = _isotropic if scales.ndim else _log_gauss_sum
        # Inverting before squaring keeps the derivative with respect to a tiny scale finite.
        result = kernel(points, means, log_heights - dimensions * jnp.log(scales), 0.5 * (1 / scales) ** 2)
    elif scales.ndim == 2:
        result = _diagonal(points, means, log_heights - jnp.log(scales).sum(1), 0.5**0.5 / scales)
    else:
        identity = jnp.broadcast_to(jnp.eye(dimensions, dtype=dtype), scales.shape)
        whitening = solve_triangular(scales, 0.5**0.5 * identity, lower=True)
        result = _full(points, means, log_heights - jnp.log(scales.diagonal(0, 1, 2)).sum(1), whitening)
    return result.reshape(shape)


def _log_gauss_sum(x: Array, y: Array, log_w: Array, precision: Array) -> Array:
    """Return `log(sum_j exp(log_w[j] - precision * |x[i] - y[j]|^2))` for each `i`. Large clouds are sorted first."""
    if min(len(x), len(y)) < _MIN_SORTED_POINTS or x.shape[1] > MAX_SORTED_DIMENSIONS:
        return _scalar(x, y, log_w, precision)
    x_order, y_order = spatial_order(x), spatial_order(y)
    return undo_order(_scalar(x[x_order], y[y_order], log_w[y_order], precision), x_order)
