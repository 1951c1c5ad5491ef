"""An order of points in which neighbours in memory are neighbours in space, so that kernels can skip far tiles."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

RUN = 32  # the compiler bounds this many consecutive points with one box
MAX_DIMENSIONS = 4  # beyond this, the boxes overlap whatever the order


def spatial_order(points: Array) -> Array:
    """Sort-tile-recursive packing (Leutenegger, Lopez and Edgington, 1997): slabs, then columns, then runs."""
    count, dimensions = points.shape
    runs = -(-count // RUN)
    cuts = round(runs ** (1 / dimensions))
    order = jnp.arange(count, dtype=np.int32)
    for axis, coordinates in enumerate(lax.stop_gradient(points).T):
        slab_of_run = (np.arange(runs) * cuts**axis // runs).astype(np.int32)
        slabs = jnp.repeat(slab_of_run, RUN)[:count]
        *_, order = lax.sort((slabs, coordinates[order], order), num_keys=2, is_stable=False)
    return order


def unsorted(values: Array, order: Array) -> Array:
    """Undo `values = original[order]`."""
    return jnp.zeros_like(values).at[order].set(values, unique_indices=True)
