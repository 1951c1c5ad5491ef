"""The log-density of a Gaussian mixture."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from densor._common.jax_compat import is_traced
from densor.frontends.text.kernel import define
from densor.ops.distances import log_gauss_sum
from densor.ops.inputs import as_operand, as_points, as_real, check_one_each, float_type

# Each subtracts the mean first, and so is as accurate far from the origin as near it.
_SOURCE = """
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
_isotropic, _diagonal, _full = (define(_SOURCE, name) for name in ("isotropic", "diagonal", "full"))


def mixture_log_prob(x: Any, means: Any, scales: Any, log_weights: Any = None) -> Array:
    """The log-density of a mixture of K Gaussians at each point. With the data as `means`, it is a KDE.

    Args:
        x: Points, of shape (..., D). If `means` is a vector, each element of `x` is a point.
        means: Shape (K, D), or (K,) in one dimension.
        scales: Standard deviations, as a scalar, (K,) or (K, D); or lower Cholesky factors of the covariances, as
            (K, D, D), whose upper triangles are ignored.
        log_weights: Shape (K,), normalised here. By default the weights are equal.

    >>> round(float(mixture_log_prob(0.0, [-1.0, 1.0], 1.0)), 4)
    -1.4189
    """
    x, means, scales = as_real("x", x), as_real("means", means), as_real("scales", scales)
    on_a_line = np.ndim(means) == 1
    means = as_points("means", means)
    count, dimensions = means.shape
    if not count:
        raise ValueError("`means` must hold at least one component.")
    if not on_a_line and np.shape(x)[-1:] != (dimensions,):
        raise ValueError(f"`x` must have shape (..., {dimensions}) to match `means`, not {np.shape(x)}.")
    _check_scales(scales, count, dimensions)
    log_weights = np.zeros(count, bool) if log_weights is None else as_real("log_weights", log_weights)
    check_one_each("log_weights", log_weights, count, "component")
    if not is_traced(log_weights) and not np.isfinite(jax.device_get(log_weights).max()):
        raise ValueError("`log_weights` must have a finite entry, and no NaN or +inf.")
    with jax.transfer_guard("allow"):  # for a number as `scales`, and for the default weights
        return _log_prob(x, means, scales, log_weights, np.shape(x) if on_a_line else np.shape(x)[:-1])


def _check_scales(scales: Any, count: int, dimensions: int) -> None:
    shapes = [(count, dimensions, dimensions)[:rank] for rank in range(4)]
    if np.shape(scales) not in shapes:
        raise ValueError(f"`scales` must have one of the shapes {str(shapes)[1:-1]}, not {np.shape(scales)}.")
    if is_traced(scales):
        return
    scales = np.asarray(jax.device_get(scales))
    factors = scales.ndim == 3
    least = np.min(scales.diagonal(0, 1, 2) if factors else scales)
    if not least > 0:
        where = " on the diagonal" if factors else ""
        raise ValueError(f"`scales` must be above 0{where}, but holds {least}. To fit scales, optimise their logs.")


@jax.jit(static_argnums=4)
def _log_prob(x: Array, means: Array, scales: Array, log_weights: Array, shape: tuple[int, ...]) -> Array:
    dtype, dimensions = float_type(x, means, scales, log_weights), means.shape[1]
    x, means, scales, log_weights = (as_operand(array, dtype) for array in (x, means, scales, log_weights))
    rows = x.reshape(-1, dimensions)
    heights = jax.nn.log_softmax(log_weights) - dimensions / 2 * math.log(2 * math.pi)
    if scales.ndim < 2:
        kernel = _isotropic if scales.ndim else log_gauss_sum
        result = kernel(rows, means, heights - dimensions * jnp.log(scales), 0.5 * (1 / scales) ** 2)
    elif scales.ndim == 2:
        result = _diagonal(rows, means, heights - jnp.log(scales).sum(1), 0.5**0.5 / scales)
    else:
        identity = jnp.broadcast_to(jnp.eye(dimensions, dtype=dtype), scales.shape)
        whitening = solve_triangular(scales, 0.5**0.5 * identity, lower=True)
        result = _full(rows, means, heights - jnp.log(scales.diagonal(0, 1, 2)).sum(1), whitening)
    return result.reshape(shape)
