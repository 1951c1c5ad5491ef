"""A transport problem in the form that the solver wants: centred, sorted, normalised, and NaN if it is invalid.

The dual objective is that of Séjourné, Feydy, Vialard, Trouvé and Peyré, "Sinkhorn divergences for unbalanced optimal
transport" (2019). The plan is `a(x) b(y) exp((f(x) + g(y) - |x - y|^2) / epsilon)`.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from densor.ops.inputs import as_operand, float_type
from densor.ops.ordering import MAX_DIMENSIONS, spatial_order, unsorted
from densor.transport.diagnosis import Flaw, Flaws, any_flaw
from densor.transport.measures import Grid, Measure, is_valid, masses_of, normalised, support_of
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

    def gain(self, f: Array) -> Array:
        """What a unit of mass on `a` adds to the dual."""
        return f if self.rho is None else -self.rho * jnp.expm1(self._log_share(f))

    def share(self, f: Array) -> Array | float:
        """The ratio of the optimal plan's marginal on `a` to that measure."""
        return 1.0 if self.rho is None else jnp.exp(self._log_share(f))

    def marginal(self, f: Array) -> Array:
        """The optimal plan's marginal on `a`."""
        return self.a.weights * self.share(f)

    def gains(self, f: Array, g: Array) -> Array:
        return jnp.sum(self.a.weights * self.gain(f)) + jnp.sum(self.b.weights * self.flipped.gain(g))

    def _log_share(self, f: Array) -> Array:
        assert self.rho is not None
        # Where the weight is 0 this has no bound, and an overflow would give 0 * inf.
        ceiling = math.log(jnp.finfo(f.dtype).max) / 2
        return jnp.where(self.a.weights == 0, jnp.minimum(-f / self.rho, ceiling), -f / self.rho)


@jax.jit
def make_problem(a: Measure, b: Measure, epsilon: Array, rho: Array | None) -> tuple[Problem, Flaws]:
    """The problem, and what is wrong with the arguments. An invalid argument makes `epsilon` and the weights NaN."""
    dtype = float_type(*jax.tree.leaves((a, b)))
    fractions = [normalised(masses_of(measure), dtype) for measure in (a, b)]
    a, b, epsilon, rho = jax.tree.map(lambda x: as_operand(x, dtype), (a, b, epsilon, rho))
    flaws = {
        Flaw.INVALID_A: ~is_valid(a, fractions[0]),
        Flaw.INVALID_B: ~is_valid(b, fractions[1]),
        Flaw.INVALID_EPSILON: ~is_positive(epsilon),
    }
    if rho is not None:
        # XLA takes subnormal numbers for 0. Above this mass, those are lost in the rounding of a cost anyway.
        least = float(jnp.finfo(dtype).tiny / jnp.finfo(dtype).eps)
        flaws[Flaw.INVALID_RHO] = ~is_positive(rho)
        flaws[Flaw.UNDERFLOW] = jnp.minimum(masses_of(a).max(), masses_of(b).max()) < least
    # This is a factor, so that it reaches the gradients too.
    spoil = jnp.where(any_flaw(flaws), np.nan, 1).astype(dtype)
    centres, weights = [centre_of(a, fractions[0]), centre_of(b, fractions[1])], fractions
    # Moving one measure does not change a balanced plan, so there each keeps its own centre. However far apart they
    # are, the potentials then stay small enough for float32.
    if rho is not None:
        centres, weights = [(centres[0] + centres[1]) / 2] * 2, [masses_of(a), masses_of(b)]
    sides = [_side(*each, epsilon) for each in zip((a, b), centres, (w * spoil for w in weights), strict=True)]
    problem = Problem(sides[0], sides[1], epsilon * spoil, rho)
    return problem, flaws | {Flaw.ROUNDING: _is_lost_in_rounding(problem)}


def offsets(problem: Problem) -> tuple[Array, Array]:
    """Functions of x and of y whose sum is what centring the two sides took from `|x - y|^2`."""
    gap = problem.a.centre - problem.b.centre
    half = jnp.sum(gap**2) / 2
    return half + problem.a.support.dot(2 * gap), half - problem.b.support.dot(2 * gap)


def centre_of(measure: Measure, fractions: Array) -> Array:
    """The centre of mass, as a constant. It is summed relative to a point that is near it."""
    measure, fractions = lax.stop_gradient((measure, fractions))
    if isinstance(measure, Grid):
        return measure.origin + support_of(measure, measure.origin).mean(fractions)
    anchor = measure.points[jnp.argmax(fractions)]
    return anchor + Points(jnp.where(fractions[:, None] > 0, measure.points - anchor[None], 0)).mean(fractions)


def is_positive(number: Array) -> Array:
    return (number > 0) & jnp.isfinite(number)


def log_of(weights: Array) -> Array:
    """The logarithm, with slope 0 at 0."""
    return jnp.where(weights == 0, -np.inf, jnp.log(jnp.where(weights == 0, 1, weights)))


def _side(measure: Measure, centre: Array, weights: Array, epsilon: Array) -> Side:
    support, order = support_of(measure, centre), None
    if isinstance(support, Points):
        support = _with_finite_padding(support, weights, epsilon)
        if len(weights) >= _WORTH_SORTING and measure.dimensions <= MAX_DIMENSIONS:
            order = spatial_order(support.rows)
            support, weights = Points(support.rows[order]), weights[order]
    return Side(support, weights, centre, order)


def _with_finite_padding(points: Points, weights: Array, epsilon: Array) -> Points:
    """Bring each point of weight 0 near enough that its potential is finite, so that it adds 0 to sums and not NaN.

    A coordinate that is NaN counts as infinite. In units of the blur, the limit is 5e7 in float32. That is beyond what
    the type resolves, and its fourth power, which second derivatives need, is still finite.
    """
    largest = float(jnp.finfo(epsilon.dtype).max)
    limit = jnp.minimum(largest**0.2 * jnp.sqrt(lax.stop_gradient(epsilon)), largest**0.4)
    is_kept = (weights[:, None] != 0) | (jnp.abs(points.rows) <= limit)
    return Points(jnp.where(is_kept, points.rows, jnp.where(points.rows < 0, -limit, limit)))


def _is_lost_in_rounding(problem: Problem) -> Array:
    """Whether rounding is over 1% of the squared width of the measures.

    A potential is epsilon times a logarithm, so it carries that many times the logarithm's rounding.
    """
    width = jnp.maximum(*(side.support.width(side.weights) for side in (problem.a, problem.b)))
    rounding = 10 * float(jnp.finfo(width.dtype).eps) * problem.epsilon
    return (width > 0) & (width**2 < 100 * rounding)
