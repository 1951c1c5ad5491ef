"""Separable convolution in the log domain."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from densor.frontends.text.kernel import define
from densor.ops.inputs import as_operand, as_real, float_type

_over_axis = define("""
def over_axis(float(U, X, W) a, float(T) k) -> (out) {
    out(u, x, w) logsumexp=! a(u, p, w) + k(X - 1 + x - p)
}""")

_over_taps = define("""
def over_taps(float(U, P, W) a, float(T) k) -> (out) {
    out(u, x, w) logsumexp=! a(u, x + t, w) + k(T - 1 - t)
}""")

# A sum over the whole axis becomes a matrix product, whose terms are about this much cheaper.
_MATRIX_ADVANTAGE = 4


def log_conv(log_a: Any, log_k: Any, *, axes: int | Sequence[int] | None = None) -> Array:
    """`log(convolve(exp(log_a), exp(log_k)))` along each axis in turn, with no overflow or underflow.

    Args:
        log_a: An array of any rank, taken to be -inf outside. The result has its shape.
        log_k: One centred filter of odd length for all the axes, or a list with one for each.
        axes: The axes to convolve. By default, all.

    >>> log_conv([-jnp.inf, 0, -jnp.inf, -jnp.inf], [-1000, 0, -2000]).tolist()
    [-1000.0, 0.0, -2000.0, -inf]
    """
    log_a = as_real("log_a", log_a)
    chosen = _as_axes(axes, np.ndim(log_a))
    with jax.transfer_guard("allow"):  # for filters given as lists
        return _convolve(log_a, _as_filters(log_k, len(chosen)), chosen)


def as_lines(array: Array, axis: int) -> Array:
    """A view with three axes, of which `axis` is the middle one."""
    return array.reshape(math.prod(array.shape[:axis]), array.shape[axis], math.prod(array.shape[axis:][1:]))


@functools.partial(jax.jit, static_argnums=2)
def _convolve(log_a: Array, filters: list[Array], axes: tuple[int, ...]) -> Array:
    dtype = float_type(log_a, *filters)
    result = as_operand(log_a, dtype)
    for axis, taps in zip(axes, filters, strict=True):
        if result.size:
            result = _along_lines(as_lines(result, axis), as_operand(taps, dtype)).reshape(result.shape)
    return result


def _along_lines(lines: Array, taps: Array) -> Array:
    length, reach = lines.shape[1], len(taps) // 2
    if reach >= length - 1:
        return _over_axis(lines, taps[reach - length + 1 : reach + length])

    def over_taps() -> Array:
        return _over_taps(jnp.pad(lines, ((0, 0), (reach, reach), (0, 0)), constant_values=-np.inf), taps)

    def over_axis() -> Array:
        return _over_axis(lines, jnp.pad(taps, length - 1 - reach, constant_values=-np.inf))

    if len(taps) * _MATRIX_ADVANTAGE <= length:
        return over_taps()
    # The padding of the filter would carry a NaN or +inf beyond the filter's reach.
    return lax.cond(jnp.all(lines < np.inf), over_axis, over_taps)


def _as_axes(axes: Any, rank: int) -> tuple[int, ...]:
    try:
        return np.lib.array_utils.normalize_axis_tuple(range(rank) if axes is None else axes, rank)
    except TypeError:
        raise TypeError(f"`axes` must be an int or a tuple of ints, static under jit, not {axes!r}.") from None
    except ValueError:
        raise ValueError(f"`axes` must be distinct axes of `log_a`, which has {rank}, not {axes!r}.") from None


def _as_filters(log_k: Any, count: int) -> list[Array]:
    if not (isinstance(log_k, list | tuple) and any(isinstance(k, list | tuple) or np.ndim(k) for k in log_k)):
        return [_as_filter("log_k", log_k)] * count
    if len(log_k) != count:
        raise ValueError(f"`log_k` holds {len(log_k)} filters for {count} axes. Give one each, or choose `axes`.")
    return [_as_filter(f"log_k[{n}]", taps) for n, taps in enumerate(log_k)]


def _as_filter(name: str, value: Any) -> Array:
    taps = as_real(name, value)
    if np.ndim(taps) != 1:
        raise ValueError(f"`{name}` must be a vector, not of shape {np.shape(taps)}. For one per axis, pass a list.")
    if len(taps) % 2 == 0:
        raise ValueError(f"`{name}` must have an odd length, to have a centre, not {len(taps)}. Pad it with -inf.")
    return taps
