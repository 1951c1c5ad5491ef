"""A transport problem in the form that the solver wants: centred, sorted, normalised, and NaN if it is invalid.

The dual objective is that of Séjourné, Feydy, Vialard, Trouvé and Peyré, "Sinkhorn divergences for unbalanced optimal
transport" (2019). The plan is `a(x) b(y) exp((f(x) + g(y) - |x - y|^2) / epsilon)`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from densor.ops.inputs import float_type
from densor.ops.ordering import MAX_DIMENSIONS, spatial_order, unsorted
from densor.transport.measures import Cloud, Measure, is_valid, masses_of, support_of
from densor.transport.supports import Points

_WORTH_SORTING = 512  # points


class Side(NamedTuple):
    """One of the two measures."""

    support: Any  # Points or Lattice, relative to `centre`
    weights: Array
    centre: Array
    order: Array | None  # the user's index of each point, if they were sorted
    logs: Array | None = None  # of the weights: kept only during a solve, so that a gradient does not hold them

    @property
    def log_weights(self) -> Array:
        return log_of(self.weights) if self.logs is None else self.logs

    def from_user(self, values: Array) -> Array:
        return values if self.order is None else values[self.order]

    def to_user(self, values: Array) -> Array:
        return values if self.order is None else unsorted(values, self.order)


class Problem(NamedTuple):
    a: Side
    b: Side
    epsilon: Array
    rho: Array | None

    @property
    def flipped(self) -> "Problem":
        return self._replace(a=self.b, b=self.a)

    @property
    def damping(self) -> Array | float:
        return 1.0 if self.rho is None else self.rho / (self.rho + self.epsilon)

    def log_sum(self, h: Array) -> Array:
        return self.a.support.log_sum(self.b.support, h, self.epsilon)

    def logits(self, g: Array) -> Array:
        return self.b.log_weights + g / self.epsilon

    def best_f(self, g: Array) -> Array:
        """The `f` that maximises the dual for this `g`. The other half of a Sinkhorn step is this, `flipped`."""
        return -self.damping * self.epsilon * self.log_sum(self.logits(g))

    def log_marginal(self, f: Array, g: Array) -> Array:
        """The log of the plan's row sums."""
        return self.a.log_weights + f / self.epsilon + self.log_sum(self.logits(g))

    def gain(self, potential: Array) -> Array:
        """What a unit of mass adds to the dual."""
        return potential if self.rho is None else -self.rho * jnp.expm1(self._log_share(potential))

    def share(self, potential: Array) -> Array | float:
        """The ratio of the optimal plan's marginal to the measure."""
        return 1.0 if self.rho is None else jnp.exp(self._log_share(potential))

    def gains(self, f: Array, g: Array) -> Array:
        return jnp.sum(self.a.weights * self.gain(f)) + jnp.sum(self.b.weights * self.gain(g))

    def _log_share(self, potential: Array) -> Array:
        assert self.rho is not None
        # Where the weight is 0 this has no bound, and an overflow would give 0 * inf.
        return jnp.minimum(-potential / self.rho, float(np.log(jnp.finfo(potential.dtype).max)) / 2)


@jax.jit
def make_problem(a: Measure, b: Measure, epsilon: Array, rho: Array | None) -> Problem:
    dtype = float_type(*jax.tree.leaves((a, b)))
    a, b, epsilon, rho = jax.tree.map(lambda x: x.astype(dtype), (a, b, epsilon, rho))
    valid = is_valid(a) & is_valid(b) & is_positive(epsilon) & (rho is None or is_positive(rho))
    spoil = jnp.where(valid, 1, np.nan).astype(dtype)  # a factor, so that it reaches the gradients too
    if rho is None:
        # Moving one measure does not change a balanced plan, so each gets its own centre. However far apart they
        # are, the potentials then stay small enough for float32.
        sides = [_side(m, centre_of(m), spoil / masses_of(m).sum()) for m in (a, b)]
    else:
        sides = [_side(m, (centre_of(a) + centre_of(b)) / 2, spoil) for m in (a, b)]
    return Problem(sides[0], sides[1], epsilon * spoil, rho)


def offsets(problem: Problem) -> tuple[Array, Array]:
    """Functions of x and of y whose sum is what centring the two sides took from `|x - y|^2`."""
    gap = problem.a.centre - problem.b.centre
    half = jnp.sum(gap**2) / 2
    return half + problem.a.support.dot(2 * gap), half - problem.b.support.dot(2 * gap)


def centre_of(measure: Measure) -> Array:
    """The centre of mass, as a constant. It is summed relative to a point that is near it."""
    measure = lax.stop_gradient(measure)
    anchor = measure.points[jnp.argmax(measure.weights)] if isinstance(measure, Cloud) else measure.origin
    return anchor + support_of(measure, anchor).mean(masses_of(measure))


def is_positive(number: Array) -> Array:
    return (number > 0) & jnp.isfinite(number)


def log_of(weights: Array) -> Array:
    """The logarithm, with slope 0 at 0."""
    return jnp.where(weights == 0, -np.inf, jnp.log(jnp.where(weights == 0, 1, weights)))


def _side(measure: Measure, centre: Array, factor: Array) -> Side:
    support, weights, order = support_of(measure, centre), masses_of(measure) * factor, None
    if isinstance(support, Points) and len(weights) >= _WORTH_SORTING and measure.dimensions <= MAX_DIMENSIONS:
        order = spatial_order(support.rows)
        support, weights = Points(support.rows[order]), weights[order]
    return Side(support, weights, centre, order)
