"""The dual problem of entropic optimal transport, and its construction from the user's arguments.

The unknowns are two potentials: `f` on the points of the measure `a`, and `g` on those of `b`. They define the plan

    P(x, y) = a(x) b(y) exp((f(x) + g(y) - |x - y|^2) / epsilon)

and the optimal ones maximise the concave dual objective

    <a, m(f)> + <b, m(g)> - epsilon * (mass(P) - mass(a) * mass(b)).

A problem is *balanced* if the marginals of P must equal `a` and `b`, and then `m(f)` is `f`. It is *unbalanced* if a
mismatch is only penalised, with the weight `rho`, and then `m(f)` is `rho * (1 - exp(-f / rho))`. By duality, the
maximum is the transport cost. The source is Séjourné, Feydy, Vialard, Trouvé and Peyré, "Sinkhorn divergences for
unbalanced optimal transport" (2019).

`as_problem` puts the measures into the form that the solvers need. It centres them, so that the potentials stay small
enough for float32. It sorts large clouds in space, so that a sum over all pairs of points (a *pass over the pairs*) can
skip blocks of points that are too far away to matter. If the problem is balanced, `as_problem` also scales each measure
to mass 1.
"""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from densor._common.arguments import as_positive
from densor.ops.inputs import as_operand, float_dtype
from densor.ops.point_clouds import MAX_SORTED_DIMENSIONS
from densor.ops.space_filling import spatial_order, undo_order
from densor.transport.diagnostics import Failure, Failures, any_failure, is_positive
from densor.transport.geometry import Lattice, Points, StoredDistances
from densor.transport.iteration import Control
from densor.transport.measures import Cloud, Grid, Measure, is_valid, masses_of, normalised, support_of

# The CPU back end skips no blocks of points between clouds with fewer points than this, so sorting them would gain
# nothing.
_MIN_SORTED_POINTS = 512


class Side(NamedTuple):
    """One of the two measures of a `Problem`, centred and possibly sorted."""

    support: Points | Lattice  # The positions, relative to `centre`.
    weights: Array
    centre: Array
    order: Array | None  # The user's index of each point, or None if the points were not sorted.
    # The logs of the weights are stored only during a solve. At other times they are recomputed, so that reverse mode
    # does not keep them in memory.
    stored_log_weights: Array | None = None

    @property
    def log_weights(self) -> Array:
        return safe_log(self.weights) if self.stored_log_weights is None else self.stored_log_weights

    def from_user_order(self, values: Array) -> Array:
        return values if self.order is None else values[self.order]

    def to_user_order(self, values: Array) -> Array:
        return values if self.order is None else undo_order(values, self.order)


class Problem(NamedTuple):
    """A transport problem from `a` to `b`. It is balanced if `rho` is None.

    A method that returns a value for each point does so for the points of `a`. For the same quantity on `b`, call the
    method of the `transposed` problem with `f` and `g` exchanged.
    """

    a: Side
    b: Side
    epsilon: Array
    rho: Array | None
    distances: StoredDistances | None = None  # These are stored only during a solve, and only for some clouds.

    @property
    def with_stored_distances(self) -> Self:
        """The problem with its distances stored, if that is worthwhile. The result must not be differentiated."""
        return self._replace(distances=StoredDistances.between(self.a.support, self.b.support, self.epsilon))

    @property
    def transposed(self) -> Self:
        """The problem from `b` to `a`."""
        return self._replace(a=self.b, b=self.a, distances=self.distances and self.distances.transposed)

    @property
    def damping(self) -> Array | float:
        """The factor by which `c_transform` shrinks its result in an unbalanced problem. It is 1 if balanced."""
        return 1.0 if self.rho is None else self.rho / (self.rho + self.epsilon)

    def apply_log_kernel(self, h: Array) -> Array:
        """Return `log(sum_y exp(h(y) - |x - y|^2 / epsilon))` at each point x of `a`, for y in `b`."""
        if self.distances:
            return self.distances.apply_log_kernel(h, self.epsilon)
        # The two supports have the same type, which `as_problem` checks but the annotations cannot express.
        return self.a.support.apply_log_kernel(self.b.support, h, self.epsilon)  # type: ignore[arg-type]

    def logits(self, g: Array) -> Array:
        """Return the part of the log of the plan that depends only on the point of `b`."""
        return self.b.log_weights + g / self.epsilon

    def c_transform(self, g: Array) -> Array:
        """Return the `f` that maximises the dual objective for this `g`.

        At each point x, it is `damping` times a soft minimum of `|x - y|^2 - g(y)` over the points y of `b`. That soft
        minimum is known as the soft c-transform of `g`, where c stands for the cost `|x - y|^2`.
        """
        return -self.damping * self.epsilon * self.apply_log_kernel(self.logits(g))

    def log_row_sums(self, f: Array, g: Array) -> Array:
        """Return the log of the plan's marginal on `a`, for any potentials. This takes a pass over the pairs."""
        return self.a.log_weights + f / self.epsilon + self.apply_log_kernel(self.logits(g))

    def marginal(self, f: Array) -> Array:
        """Return the plan's marginal on `a` without a pass over the pairs, given that `f` is `c_transform(g)`."""
        return self.a.weights * self.marginal_ratio(f)

    def marginal_ratio(self, f: Array) -> Array | float:
        """Return the ratio of `marginal(f)` to the weights of `a`."""
        return 1.0 if self.rho is None else jnp.exp(self._log_marginal_ratio(f))

    def unit_value(self, f: Array) -> Array:
        """Return `m(f)` of the module's docstring: what a unit of mass at each point of `a` adds to `<a, m(f)>`."""
        return f if self.rho is None else -self.rho * jnp.expm1(self._log_marginal_ratio(f))

    def marginal_terms(self, f: Array, g: Array) -> Array:
        """Return `<a, m(f)> + <b, m(g)>`, which is the dual objective without its term in epsilon."""
        return jnp.sum(self.a.weights * self.unit_value(f)) + jnp.sum(self.b.weights * self.transposed.unit_value(g))

    def _log_marginal_ratio(self, f: Array) -> Array:
        assert self.rho is not None
        # The ratio `exp(-f / rho)` is unbounded where the weight is 0. It is capped there, since an overflow would make
        # its product with the weight `0 * inf`, which is NaN.
        ceiling = math.log(jnp.finfo(f.dtype).max) / 2
        return jnp.where(self.a.weights == 0, jnp.minimum(-f / self.rho, ceiling), -f / self.rho)


class Solution(NamedTuple):
    """The outcome of a solve, without derivatives, for the centred and sorted points of its `Problem`."""

    f: Array
    g: Array
    value: Array  # The dual objective. If unbalanced, it omits the term `epsilon * mass(a) * mass(b)`.
    control: Control


def as_problem(a: Measure, b: Measure, epsilon: float | Array, rho: float | Array | None) -> tuple[Problem, Failures]:
    """Check the user's arguments and build their problem.

    An invalid concrete argument raises an error. A traced argument cannot be checked in that way, so the second result
    holds flags that say what is wrong. If an argument is invalid, or if the masses of an unbalanced problem would
    underflow, a flag is set and the problem's epsilon and weights are NaN. One more flag says whether epsilon is so
    large that rounding will make the cost inaccurate, but that flag causes no NaN.
    """
    for name, measure in (("a", a), ("b", b)):
        if not isinstance(measure, Cloud | Grid):
            raise TypeError(
                f"`{name}` must be a measure, not {type(measure).__name__}. Wrap points as Cloud({name}), or an image "
                f"as Grid({name})."
            )
        measure.check(f"{name}.")
    if type(a) is not type(b):
        raise TypeError("`a` and `b` must both be clouds or both be grids. Convert the grid with `.as_cloud()`.")
    if a.dimensions != b.dimensions:
        raise ValueError(f"`a` is in {a.dimensions} dimensions, but `b` in {b.dimensions}: they must share a space.")
    return _make_problem(a, b, as_positive("epsilon", epsilon), None if rho is None else as_positive("rho", rho))


@jax.jit
def _make_problem(a: Measure, b: Measure, epsilon: Array, rho: Array | None) -> tuple[Problem, Failures]:
    dtype = float_dtype(*jax.tree.leaves((a, b)))
    weights_a, weights_b = normalised(masses_of(a), dtype), normalised(masses_of(b), dtype)
    a, b, epsilon, rho = jax.tree.map(lambda x: as_operand(x, dtype), (a, b, epsilon, rho))
    failures = {
        Failure.INVALID_A: ~is_valid(a, weights_a),
        Failure.INVALID_B: ~is_valid(b, weights_b),
        Failure.INVALID_EPSILON: ~is_positive(epsilon),
    }
    if rho is not None:
        # XLA flushes subnormal numbers to 0. If a measure's largest mass is above this limit, a subnormal mass is less
        # than the machine precision times the largest, so flushing it does no more harm than rounding.
        min_mass = float(jnp.finfo(dtype).tiny / jnp.finfo(dtype).eps)
        failures[Failure.INVALID_RHO] = ~is_positive(rho)
        failures[Failure.UNDERFLOW] = jnp.minimum(masses_of(a).max(), masses_of(b).max()) < min_mass
    # Multiplying by NaN makes the gradients NaN too, whereas selecting NaN with `where` would make them 0.
    nan_if_invalid = jnp.where(any_failure(failures), np.nan, 1).astype(dtype)
    # Translating one measure does not change a balanced plan, so in a balanced problem each measure is centred on its
    # own mean. The potentials then stay small however far apart the measures are. An unbalanced plan needs one common
    # centre.
    centre_a, centre_b = _centre_of_mass(a, weights_a), _centre_of_mass(b, weights_b)
    if rho is not None:
        centre_a = centre_b = (centre_a + centre_b) / 2
        weights_a, weights_b = masses_of(a), masses_of(b)
    side_a = _make_side(a, centre_a, weights_a * nan_if_invalid, epsilon)
    side_b = _make_side(b, centre_b, weights_b * nan_if_invalid, epsilon)
    problem = Problem(side_a, side_b, epsilon * nan_if_invalid, rho)
    return problem, failures | {Failure.ROUNDING: _is_lost_in_rounding(problem)}


def safe_log(weights: Array) -> Array:
    """Return the logarithm of `weights`, with a derivative of 0 in place of infinity at a weight of 0."""
    return jnp.where(weights == 0, -np.inf, jnp.log(jnp.where(weights == 0, 1, weights)))


def _centre_of_mass(measure: Measure, fractions: Array) -> Array:
    """Return the centre of mass, cut off from differentiation. `fractions` are the measure's normalised masses.

    Positions are summed relative to a point of the measure, so that a measure far from the origin loses no accuracy.
    """
    measure, fractions = lax.stop_gradient((measure, fractions))
    if isinstance(measure, Grid):
        return measure.origin + support_of(measure, measure.origin).mean(fractions)
    anchor = measure.points[jnp.argmax(fractions)]
    return anchor + Points(jnp.where(fractions[:, None] > 0, measure.points - anchor[None], 0)).mean(fractions)


def _make_side(measure: Measure, centre: Array, weights: Array, epsilon: Array) -> Side:
    support, order = support_of(measure, centre), None
    if isinstance(support, Points):
        support = _with_finite_padding(support, weights, epsilon)
        if len(weights) >= _MIN_SORTED_POINTS and measure.dimensions <= MAX_SORTED_DIMENSIONS:
            order = spatial_order(support.rows)
            support, weights = Points(support.rows[order]), weights[order]
    return Side(support, weights, centre, order)


def _with_finite_padding(points: Points, weights: Array, epsilon: Array) -> Points:
    """Clip the coordinates of each point of weight 0, so that its potential is finite and it adds 0 to sums, not NaN.

    A coordinate that is NaN counts as infinite. Coordinates are clipped at `sqrt(epsilon)` times the fifth root of the
    largest float, a root that is 5e7 in float32. That far out, neighbouring floats are more than `sqrt(epsilon)` apart,
    so no useful position is clipped. Second derivatives need the fourth power of a distance in units of
    `sqrt(epsilon)`, and the fourth power of a fifth root is still finite. For a huge epsilon, the limit is lowered so
    that its square stays finite too.
    """
    largest = float(jnp.finfo(epsilon.dtype).max)
    limit = jnp.minimum(largest**0.2 * jnp.sqrt(lax.stop_gradient(epsilon)), largest**0.4)
    is_kept = (weights[:, None] != 0) | (jnp.abs(points.rows) <= limit)
    return Points(jnp.where(is_kept, points.rows, jnp.where(points.rows < 0, -limit, limit)))


def _is_lost_in_rounding(problem: Problem) -> Array:
    """Return whether the cost's rounding error may be over 1% of the squared width of the measures.

    The width is the longest side of either measure's bounding box. A potential is epsilon times a logarithm, so its
    error is epsilon times that of the logarithm. The logarithm is assumed to have an error of ten times the machine
    precision.
    """
    width = jnp.maximum(*(side.support.width(side.weights) for side in (problem.a, problem.b)))
    rounding = 10 * float(jnp.finfo(width.dtype).eps) * problem.epsilon
    return (width > 0) & (width**2 < 100 * rounding)
