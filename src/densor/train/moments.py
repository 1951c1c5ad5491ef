"""Statistics of a batch that is shared among devices."""

from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from densor._common.arguments import as_array


@jax.transfer_guard("allow")  # Outside `jit`, every constant in the code is a transfer to the device.
def batch_moments(x: Array, axis: int | Sequence[int] = 0, *, axis_name: Hashable = "batch") -> tuple[Array, Array]:
    """The mean and variance of the whole batch, inside `Parallel` or a loss of `fit`.

    The mean of the devices' own variances would leave out the spread between them.

    Sums are taken in float32 or wider. The results have the type of `x` if that can hold a variance. For float16, whose
    largest value is 256 squared, they are float32, and for integers and booleans they have JAX's default float type.
    """
    x = jnp.asarray(as_array("x", x))
    if jnp.issubdtype(x.dtype, jnp.integer):
        return _integer_moments(x, axis, axis_name)
    if x.dtype.itemsize >= 4:
        return _moments(x, axis, axis_name)
    mean, variance = _moments(x.astype(float if x.dtype == bool else np.float32), axis, axis_name)
    if x.dtype == jnp.bfloat16:  # It has the range of float32.
        return mean.astype(x.dtype), variance.astype(x.dtype)
    return mean, variance


def _moments(x: Array, axis: int | Sequence[int], axis_name: Hashable) -> tuple[Array, Array]:
    mean = lax.pmean(jnp.mean(x, axis, keepdims=True), axis_name)
    return jnp.squeeze(mean, axis), lax.pmean(jnp.mean(jnp.abs(x - mean) ** 2, axis), axis_name)


def _integer_moments(x: Array, axis: int | Sequence[int], axis_name: Hashable) -> tuple[Array, Array]:
    """Subtract the least value exactly first, since converting large integers could round their differences away."""
    least = lax.pmin(jnp.min(x, axis, keepdims=True), axis_name)
    unsigned = np.dtype(f"uint{jnp.iinfo(x.dtype).bits}")  # The difference may not fit the signed type.
    _, variance = _moments((x - least).astype(unsigned).astype(float), axis, axis_name)
    return lax.pmean(jnp.mean(x.astype(float), axis), axis_name), variance
