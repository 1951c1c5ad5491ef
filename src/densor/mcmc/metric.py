"""The metric, as a factor A of the inverse mass matrix: position moves along A p, for a standard normal momentum p."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from densor._common.control_flow import while_loop

BLOCK = 4  # directions that are applied together
SMALL = 24  # dimensions up to which one matrix is cheaper than a loop over directions


class Maps(NamedTuple):
    velocity: Callable[[Array], Array]  # A p
    force: Callable[[Array], Array]  # A^T gradient


class Metric(NamedTuple):
    """A = diag(scale) (I + directions^T diag(stretch) directions).

    The rows of `directions` are orthonormal, and those from `rank` on are 0. So the rank can change, and sets the
    cost, without anything being compiled again.
    """

    scale: Any
    directions: Any
    stretch: Any
    rank: Any

    def maps(self) -> Maps:
        rows, size = self.directions.shape
        if not rows:
            return Maps(self.scale.__mul__, self.scale.__mul__)
        if size <= SMALL:
            bend = jnp.matmul(self.directions.T * self.stretch[None], self.directions, precision="highest")
            factor = self.scale[:, None] * (np.eye(size, dtype=self.scale.dtype) + bend)
            return Maps(lambda p: jnp.sum(factor * p[None], 1), lambda g: jnp.sum(factor * g[:, None], 0))
        return Maps(lambda p: self.scale * self._stretched(p), lambda g: self._stretched(self.scale * g))

    def _stretched(self, vector: Array) -> Array:
        def add_block(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            row, total = carry
            block, stretch = (
                lax.dynamic_slice_in_dim(x, row, BLOCK, allow_negative_indices=False)
                for x in (self.directions, self.stretch)
            )
            weights = jnp.sum(block * vector[None], 1) * stretch
            return row + BLOCK, total + sum(weights[n] * block[n] for n in range(BLOCK))

        return while_loop(lambda carry: carry[0] < self.rank, add_block, (jnp.int32(0), vector), self)[1]


def diagonal(scale: np.ndarray, most_rank: int) -> Metric:
    """With room for `most_rank` directions."""
    rows = -(-most_rank // BLOCK) * BLOCK
    return Metric(scale, np.zeros((rows, len(scale)), scale.dtype), np.zeros(rows, scale.dtype), np.int32(0))


IDENTITY = Maps(lambda p: p, lambda g: g)
