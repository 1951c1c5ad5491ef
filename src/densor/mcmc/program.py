"""The one compiled function of a model: some draws of one chain.

Warm-up, sampling and the checks of the start all use it, so the density is compiled once.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from densor._common.control_flow import row, select, while_loop, with_row
from densor.mcmc.adaptation import Adaptation, Tuning
from densor.mcmc.dynamics import Hamiltonian, Point, Rows, Stats
from densor.mcmc.kernel import Kernel
from densor.mcmc.metric import Metric
from densor.mcmc.noise import Noise
from densor.mcmc.space import Space


class Order(NamedTuple):
    """What one call is to do. It travels as one array of integers."""

    first: Any  # the number of the first draw
    count: Any
    num_warmup: Any
    limit: Any  # of leapfrog steps in a draw
    probe: Any = 0  # whether to return where the density was last evaluated, and not the draw


@dataclasses.dataclass(frozen=True)
class Program:
    """The sampler's settings. They are a key of the compiled code, for which `space` matters only by its types."""

    space: Space = dataclasses.field(compare=False)
    kernel: Kernel
    adaptation: Adaptation

    def advance(
        self, density: Any, fuse: Any, point: Point, tuning: Tuning, metric: Metric, noise: Noise, order: Array
    ) -> tuple[Point, Tuning, Rows]:
        """Each draw has the row of its number modulo the length of `noise`, there and in the result."""
        first, count, num_warmup, limit, probe = Order(*order)
        system = Hamiltonian(density, metric.maps(), fuse)
        length = len(noise.momenta)

        def draw(carry: tuple[Array, Point, Tuning, Rows]) -> tuple[Array, Point, Tuning, Rows]:
            n, point, tuning, rows = carry
            index = jax.lax.rem(n, np.int32(length))
            found = self.kernel.transition(
                system, point, row(noise.momenta, index), row(noise.seeds, index), tuning.step_size, limit
            )
            point = select(probe > 0, found.last, found.point)
            new = Rows(point.x, point.gradient, jnp.stack([x.astype(point.x.dtype) for x in found.stats]))
            rows = jax.tree.map(lambda xs, x: with_row(xs, index, x), rows, new)
            return n + 1, point, self.adaptation.update(tuning, found.stats.acceptance_rate, n, num_warmup), rows

        return while_loop(
            lambda carry: carry[0] < first + count, draw, (first, point, tuning, self.blank_rows(length))
        )[1:]

    def blank_rows(self, length: int) -> Rows:
        widths = (self.space.size, self.space.size, len(Stats._fields))
        return Rows(*(jnp.zeros((length, width), self.space.dtype) for width in widths))
