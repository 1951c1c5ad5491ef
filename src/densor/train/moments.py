"""Statistics of a batch that is shared among devices."""

from collections.abc import Hashable, Sequence

import jax.numpy as jnp
from jax import Array, lax


def batch_moments(x: Array, axis: int | Sequence[int] = 0, *, axis_name: Hashable = "batch") -> tuple[Array, Array]:
    """The mean and variance of the whole batch, inside `Parallel` or a loss of `fit`.

    The mean of the devices' own variances would leave out the spread between them.
    """
    mean = lax.pmean(jnp.mean(x, axis, keepdims=True), axis_name)
    return jnp.squeeze(mean, axis), lax.pmean(jnp.mean(jnp.abs(x - mean) ** 2, axis), axis_name)
