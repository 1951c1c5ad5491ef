"""Sorting points along a Hilbert curve, so that points that are close in memory are close in space.

A kernel skips a run of consecutive points if the run's bounding box is too far away to matter. Along a Hilbert curve,
every run has a small box, whatever its length. So one order serves all the levels of the kernel's tree of boxes.

The curve visits the cells of a grid, and a point's place on it is computed by the method of Skilling (2004,
"Programming the Hilbert curve"). The order affects only speed and the rounding of sums.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# These numbers were chosen by hand.
_SAMPLES = 1024  # The quantiles of each coordinate are taken from at most this many points.
_PIECES = 16  # The map from a coordinate to the grid has this many linear pieces, which meet at quantiles.
_MAX_STRETCH = 4  # A piece is shortened to this many times the length of a typical piece of the widest coordinate.


def _grid_cells(points: Array, bits: int) -> list[Array]:
    """Return each coordinate of the points as an integer of `bits` bits.

    The cells are cubes, except that wide gaps are closed up. Without that, one far outlier would put all the other
    points in a single cell.
    """
    sample = jnp.sort(jnp.nan_to_num(points[:: -(-len(points) // _SAMPLES)]), 0)
    knots = sample[np.linspace(0, len(sample) - 1, _PIECES + 1).astype(int)]
    widths = jnp.diff(knots, axis=0)
    typical = jnp.sort(widths, 0)[_PIECES // 2].max()
    lengths = jnp.minimum(widths, _MAX_STRETCH * jnp.where(typical > 0, typical, jnp.inf))
    slopes = jnp.where(widths > 0, lengths / widths, 0) * ((1 << bits) - 1) / lengths.sum(0).max()
    cells = []
    for axis, x in enumerate(points.T):
        pieces = (jnp.clip(x - knots[n, axis], 0, widths[n, axis]) * slopes[n, axis] for n in range(_PIECES))
        cells.append(jnp.minimum(jnp.asarray(sum(pieces)).astype(np.uint32), (1 << bits) - 1))
    return cells


def _hilbert_index(cells: list[Array], bits: int) -> Array:
    """Return the position of each cell along the Hilbert curve through a grid with `2 ** bits` cells a side."""

    def descend(level: Array, state: tuple[list[Array], Array]) -> tuple[list[Array], Array]:
        """Append bit number `level` of each coordinate to the code, counting from the highest bit.

        Those bits say which orthant (in two dimensions, which quadrant) of the current cube holds the cell. The lower
        bits are then exchanged between axes and reflected, to match the orientation of the curve inside that orthant.
        """
        (cells, code), bit = state, np.uint32(1 << bits - 1) >> level.astype(np.uint32)
        for axis in range(len(cells)):
            is_upper = (cells[axis] & bit) != 0
            code = code << 1 | is_upper.astype(np.uint32)
            exchanged = jnp.where(is_upper, 0, (cells[0] ^ cells[axis]) & (bit - 1))
            cells[axis] ^= exchanged
            cells[0] ^= jnp.where(is_upper, bit - 1, exchanged)
        return cells, code

    _, code = lax.fori_loop(np.int32(0), np.int32(bits), descend, (cells, jnp.zeros_like(cells[0])))
    for shift in (1, 2, 4, 8, 16):  # The code is the Gray code of the position, and this inverts it.
        code ^= code >> shift
    return code


def spatial_order(points: Array) -> Array:
    """Return the permutation that sorts points of shape (count, dimensions) along a Hilbert curve."""
    points, bits = lax.stop_gradient(points), 32 // points.shape[1]
    key = points[:, 0] if points.shape[1] == 1 else _hilbert_index(_grid_cells(points, bits), bits)
    return lax.sort((key, jnp.arange(len(points), dtype=np.int32)), is_stable=False)[1]


def undo_order(values: Array, order: Array) -> Array:
    """Return the array `original` for which `values` is `original[order]`."""
    inverse = jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=order.dtype), unique_indices=True)
    return values.at[inverse].get(unique_indices=True, mode="promise_in_bounds", wrap_negative_indices=False)
