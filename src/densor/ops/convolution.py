"""Separable convolution in the log domain.

Along one axis, `out(x) = log sum_p exp(a(p) + k(x - p))`. The kernels reduce with `logsumexp`, so the result is right
even where `exp(a)` or `exp(k)` would overflow or underflow. A separable filter is a product of one filter for each
axis, so convolving along the axes in turn gives the full convolution. The entries of a filter are called its taps, and
its radius is the number of taps on each side of the centre. A "kernel" here is a compiled function, never a filter.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from densor.frontends.text.kernel import define
from densor.ops.inputs import as_operand, as_real_array, float_dtype

# Both kernels convolve along the middle axis of `a` (see `as_lines`). `_over_axis` sums over every position `p` of that
# axis, whose length is X. So its filter `k` must have exactly 2 X - 1 taps, one for each value of `x - p`.
_over_axis = define("""
def over_axis(float(U, X, W) a, float(T) k) -> (out) {
    out(u, x, w) logsumexp=! a(u, p, w) + k(X - 1 + x - p)
}""")

# `_over_taps` sums over the taps `t` only. The caller must pad the axis at both ends by the filter's radius.
_over_taps = define("""
def over_taps(float(U, P, W) a, float(T) k) -> (out) {
    out(u, x, w) logsumexp=! a(u, x + t, w) + k(T - 1 - t)
}""")

# The compiler turns `_over_axis` into a matrix product of the exponentials of `a` and `k`. One term of that product is
# roughly this many times cheaper than one term of the sum in `_over_taps`. The factor is an estimate. It decides only
# which kernel runs, and both give the same result up to rounding.
_MATRIX_PRODUCT_SPEEDUP = 4


def log_conv(log_a: ArrayLike, log_k: ArrayLike, *, axes: int | Sequence[int] | None = None) -> Array:
    """Return `log(convolve(exp(log_a), exp(log_k)))` along each axis in turn, with no overflow or underflow.

    Args:
        log_a: An array of any rank. Values beyond its edges count as -inf. The result has the same shape.
        log_k: One centred filter of odd length for all the axes, or a list with one filter for each axis.
        axes: The axes to convolve. By default, all of them are convolved.

    >>> log_conv([-jnp.inf, 0, -jnp.inf, -jnp.inf], [-1000, 0, -2000]).tolist()
    [-1000.0, 0.0, -2000.0, -inf]
    """
    log_a = as_real_array("log_a", log_a)
    axes = _as_axes(axes, np.ndim(log_a))
    with jax.transfer_guard("allow"):  # A filter that is given as a list must be copied to the device.
        return _convolve(log_a, _as_filters(log_k, len(axes)), axes)


def as_lines(array: Array, axis: int) -> Array:
    """Reshape `array` to three axes: all those before `axis` merged, `axis` itself, and all those after it merged."""
    return array.reshape(math.prod(array.shape[:axis]), array.shape[axis], math.prod(array.shape[axis:][1:]))


@jax.jit(static_argnums=2)
def _convolve(log_a: Array, filters: list[Array], axes: tuple[int, ...]) -> Array:
    dtype = float_dtype(log_a, *filters)
    result = as_operand(log_a, dtype)
    for axis, taps in zip(axes, filters, strict=True):
        if result.size:
            result = _convolve_lines(as_lines(result, axis), as_operand(taps, dtype)).reshape(result.shape)
    return result


def _convolve_lines(lines: Array, taps: Array) -> Array:
    """Convolve along the middle axis of `lines`, with whichever of the two kernels is cheaper."""
    length, radius = lines.shape[1], len(taps) // 2
    if radius >= length - 1:
        return _over_axis(lines, taps[radius - length + 1 : radius + length])

    def over_taps() -> Array:
        return _over_taps(jnp.pad(lines, ((0, 0), (radius, radius), (0, 0)), constant_values=-np.inf), taps)

    def over_axis() -> Array:
        return _over_axis(lines, jnp.pad(taps, length - 1 - radius, constant_values=-np.inf))

    if len(taps) * _MATRIX_PRODUCT_SPEEDUP <= length:
        return over_taps()
    # A NaN or +inf in the input gives NaN when it is added to the -inf that pads the filter. `over_axis` would
    # therefore make outputs beyond the filter's radius NaN too, so such an input takes `over_taps`.
    return lax.cond(jnp.all(lines < np.inf), over_axis, over_taps)


def _as_axes(axes: int | Sequence[int] | None, rank: int) -> tuple[int, ...]:
    try:
        return np.lib.array_utils.normalize_axis_tuple(range(rank) if axes is None else axes, rank)
    except TypeError:
        raise TypeError(f"`axes` must be an int or a tuple of ints, static under jit, not {axes!r}.") from None
    except ValueError:
        raise ValueError(f"`axes` must be distinct axes of `log_a`, which has {rank}, not {axes!r}.") from None


def _as_filters(log_k: object, count: int) -> list[Array]:
    """Return one filter for each of `count` axes. A flat list of numbers is a single filter, and is repeated."""
    if not (isinstance(log_k, list | tuple) and any(isinstance(k, list | tuple) or np.ndim(k) for k in log_k)):
        return [_as_filter("log_k", log_k)] * count
    if len(log_k) != count:
        raise ValueError(f"`log_k` holds {len(log_k)} filters for {count} axes. Give one each, or choose `axes`.")
    return [_as_filter(f"log_k[{n}]", taps) for n, taps in enumerate(log_k)]


def _as_filter(name: str, value: object) -> Array:
    taps = as_real_array(name, value)
    if np.ndim(taps) != 1:
        raise ValueError(f"`{name}` must be a vector, not of shape {np.shape(taps)}. For one per axis, pass a list.")
    if len(taps) % 2 == 0:
        raise ValueError(f"`{name}` must have an odd length, to have a centre, not {len(taps)}. Pad it with -inf.")
    return taps
