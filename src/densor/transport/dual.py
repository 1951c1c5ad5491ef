"""The dual problem of entropic optimal transport, and its construction from the user's arguments.

The unknowns are two potentials: `f` on the points of the measure `a`, and `g` on those of `b`. They define the plan

    P(x, y) = a(x) b(y) exp((f(x) + g(y) - |x - y|^2) / epsilon)

and the optimal ones maximise the concave dual objective

    <a, m(f)> + <b, m(g)> - epsilon * (mass(P) - mass(a) * mass(b)).

A problem is *balanced* if the marginals of P must equal `a` and `b`, and then `m(f)` is `f`. It is *unbalanced* if a
mismatch is only penalised, with the weight `rho`, and then `m(f)` is `rho * (1 - exp(-f / rho))`. Each measure may have
a `rho` of its own, or none, and a user's cost function may replace `|x - y|^2`. By duality, the maximum is the
transport cost. The source is Séjourné, Feydy, Vialard, Trouvé and Peyré, "Sinkhorn divergences for unbalanced optimal
transport" (2019).

`make_problem` puts the measures into the form that the solvers need. Unless there is a cost function, it centres them,
so that the potentials stay small enough for float32. It sorts large clouds in space, so that a sum over all pairs of
points (a *pass over the pairs*) can skip blocks of points that are too far away to matter. If the problem is balanced,
`make_problem` also scales each measure to mass 1.
"""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from densor.ops.inputs import as_operand, float_dtype
from densor.ops.point_clouds import MAX_SORTED_DIMENSIONS
from densor.ops.space_filling import spatial_order, undo_order
from densor.transport.costs import Cost
from densor.transport.diagnostics import Failure, Failures, any_failure, is_positive
from densor.transport.geometry import Lattice, Points, StoredDistances
from densor.transport.iteration import Control
from densor.transport.measures import Grid, Measure, is_valid, masses_of, normalised, support_of

# The CPU back end skips no blocks of points between clouds with fewer points than this, so sorting them would gain
# nothing.
MIN_SORTED_POINTS = 512
_HUGE_EXPONENT = 1000.0  # The exponential of minus this number is 0, even in float64.

# The weight of the penalties on the marginals: one for both, or one for each. None keeps a marginal exact.
Rho = Array | tuple[Array | None, Array | None] | None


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

    @property
    def is_sorted(self) -> bool:
        return self.order is not None

    def sample(self) -> Array:
        """Return up to 64 points of a cloud, taken at equal intervals of its array.

        A chosen point whose weight is 0 is replaced by the cloud's heaviest point.
        """
        points, every = self.support.positions(), slice(None, None, -(-len(self.weights) // 64))
        return jnp.where((self.weights[every] > 0)[:, None], points[every], points[jnp.argmax(self.weights)][None])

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
    rho: Rho
    distances: StoredDistances | None = None  # These are stored only during a solve, and only for some clouds.
    cost: Cost | None = None  # None stands for `|x - y|^2`.

    @property
    def with_stored_distances(self) -> Self:
        """The problem with its distances stored, if that is worthwhile. The result must not be differentiated."""
        if self.cost is not None:
            return self
        return self._replace(distances=StoredDistances.between(self.a.support, self.b.support, self.epsilon))

    @property
    def transposed(self) -> Self:
        """The problem from `b` to `a`."""
        rho = (self.rho[1], self.rho[0]) if isinstance(self.rho, tuple) else self.rho
        distances, cost = self.distances and self.distances.transposed, self.cost and self.cost.transposed
        return self._replace(a=self.b, b=self.a, rho=rho, distances=distances, cost=cost)

    @property
    def rho_a(self) -> Array | None:
        """The weight of the penalty on the marginal on `a`, or None if that marginal must be exact."""
        return self.rho[0] if isinstance(self.rho, tuple) else self.rho

    @property
    def damping(self) -> Array | float:
        """The factor by which `c_transform` shrinks its result. It is 1 if the marginal on `a` must be exact."""
        return 1.0 if self.rho_a is None else self.rho_a / (self.rho_a + self.epsilon)

    @property
    def gap(self) -> Array | None:
        """The centre of `a` minus that of `b`, or None if the two measures were not centred separately.

        Centring removed `|gap|^2 + 2 gap . (x - y)` from the cost of each pair of centred points x and y.
        """
        return self.a.centre - self.b.centre if self.rho is None and self.cost is None else None

    def typical_cost(self) -> Array:
        """Return about the mean cost of a pair of centred points, or for a user's cost the range of its values."""
        a, b = self.a, self.b
        if self.cost is not None:
            costs = lax.stop_gradient(self.costs(a.sample(), b.sample()))
            is_finite = jnp.isfinite(costs)
            highest, lowest = costs.max(where=is_finite, initial=-np.inf), costs.min(where=is_finite, initial=np.inf)
            return jnp.maximum(highest - lowest, 0)
        return a.support.second_moment(a.weights / a.weights.max()) + b.support.second_moment(
            b.weights / b.weights.max()
        )

    def pair_cost(self, x: Array, y: Array) -> Array:
        """Return the cost from the point `x` of `a` to the point `y` of `b`, each given relative to its `centre`."""
        return jnp.sum((x - y) ** 2) if self.cost is None else self.cost(x, y)

    def costs(self, x: Array, y: Array) -> Array:
        """Return the matrix of `pair_cost` from each row of `x` to each row of `y`."""
        return jax.vmap(jax.vmap(self.pair_cost, (None, 0)), (0, None))(x, y)

    def apply_log_kernel(self, h: Array) -> Array:
        """Return `log(sum_y exp(h(y) - |x - y|^2 / epsilon))` at each point x of `a`, for y in `b`."""
        if self.distances:
            return self.distances.apply_log_kernel(h, self.epsilon)
        if self.cost is not None:
            return self.cost.apply_log_kernel(self.a.support.positions(), self.b.support.positions(), h, self.epsilon)
        # The two supports have the same type, which the annotations cannot express.
        return self.a.support.apply_log_kernel(self.b.support, h, self.epsilon)  # type: ignore[arg-type]

    def logits(self, g: Array) -> Array:
        """Return the part of the log of the plan that depends only on the point of `b`."""
        return self.b.log_weights + g / self.epsilon

    def c_transform(self, g: Array) -> Array:
        """Return the `f` that maximises the dual objective for this `g`.

        At each point x, it is `damping` times a soft minimum of `|x - y|^2 - g(y)` over the points y of `b`. That soft
        minimum is known as the soft c-transform of `g`, where c stands for the cost `|x - y|^2`.
        """
        f = -self.damping * self.epsilon * self.apply_log_kernel(self.logits(g))
        if self.cost is None:
            return f
        # A user's cost may forbid all the partners of a point, which makes `f` infinite. That is no failure if the
        # point has no mass, or if its mass may be destroyed. It then gets a value that is large, but safe to multiply
        # by 0.
        if self.rho_a is None:
            return jnp.where((f == np.inf) & (self.a.weights == 0), _HUGE_EXPONENT * self.epsilon, f)
        return jnp.where(f == np.inf, _HUGE_EXPONENT * self.rho_a, f)

    def log_row_sums(self, f: Array, g: Array) -> Array:
        """Return the log of the plan's marginal on `a`, for any potentials. This takes a pass over the pairs."""
        return self.a.log_weights + f / self.epsilon + self.apply_log_kernel(self.logits(g))

    def marginal(self, f: Array) -> Array:
        """Return the plan's marginal on `a` without a pass over the pairs, given that `f` is `c_transform(g)`."""
        return self.a.weights * self.marginal_ratio(f)

    def marginal_ratio(self, f: Array) -> Array | float:
        """Return the ratio of `marginal(f)` to the weights of `a`."""
        return 1.0 if self.rho_a is None else jnp.exp(self._log_marginal_ratio(f))

    def unit_value(self, f: Array) -> Array:
        """Return `m(f)` of the module's docstring: what a unit of mass at each point of `a` adds to `<a, m(f)>`."""
        return f if self.rho_a is None else -self.rho_a * jnp.expm1(self._log_marginal_ratio(f))

    def marginal_terms(self, f: Array, g: Array) -> Array:
        """Return `<a, m(f)> + <b, m(g)>`, which is the dual objective without its term in epsilon."""
        return jnp.sum(self.a.weights * self.unit_value(f)) + jnp.sum(self.b.weights * self.transposed.unit_value(g))

    def _log_marginal_ratio(self, f: Array) -> Array:
        assert self.rho_a is not None
        # The ratio `exp(-f / rho)` is unbounded where the weight is 0. It is capped there, since an overflow would make
        # its product with the weight `0 * inf`, which is NaN.
        ceiling = math.log(jnp.finfo(f.dtype).max) / 2
        return jnp.where(self.a.weights == 0, jnp.minimum(-f / self.rho_a, ceiling), -f / self.rho_a)


class Extension(NamedTuple):
    """The potential `f` of a solved problem as a function on all of space, which is the c-transform of `g`.

    It holds everything of the problem except the measure `a`, of which it keeps only the `centre`. `source` is `b`.
    """

    source: Side
    g: Array
    centre: Array
    epsilon: Array
    rho: Rho
    cost: Cost | None

    @staticmethod
    def of(problem: Problem, g: Array) -> "Extension":
        return Extension(problem.b, g, problem.a.centre, problem.epsilon, problem.rho, problem.cost)

    def problem_at(self, support: Points | Lattice) -> Problem:
        """Return the problem with other points in place of those of `a`.

        They are relative to `centre`, and have no mass.
        """
        a = Side(support, jnp.zeros((), self.g.dtype), self.centre, None)
        return Problem(a, self.source, self.epsilon, self.rho, cost=self.cost)

    def for_problem(self, problem: Problem) -> Array:
        """Return the function at the points of another problem, up to a constant, to serve as that problem's `f`.

        If both problems centre their measures separately, the function moves with the centre of `a`. A translation of a
        measure then changes nothing.
        """
        support = problem.a.support
        old_gap, new_gap = self.problem_at(support).gap, problem.gap
        if old_gap is not None and new_gap is not None:
            return self.problem_at(support).c_transform(self.g)
        f = self.problem_at(support.shifted(problem.a.centre - self.centre)).c_transform(self.g)
        f = f if old_gap is None else f + support.dot(2 * old_gap)
        return f if new_gap is None else f - support.dot(2 * new_gap)


class Solution(NamedTuple):
    """The outcome of a solve, without derivatives, for the centred and sorted points of its `Problem`."""

    f: Array
    g: Array
    value: Array  # The dual objective. If unbalanced, it omits the term `epsilon * mass(a) * mass(b)`.
    control: Control


@jax.jit
def make_problem(a: Measure, b: Measure, epsilon: Array, rho: Rho, cost: Cost | None) -> tuple[Problem, Failures]:
    """Build the problem of the user's arguments.

    A traced argument could not be checked before this point, so the second result holds flags that say what is wrong.
    If an argument is invalid, or if the masses of an unbalanced problem would underflow, a flag is set and the
    problem's epsilon and weights are NaN. One more flag says whether epsilon is so large that rounding will make the
    cost inaccurate, but that flag causes no NaN.
    """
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
        failures[Failure.INVALID_RHO] = ~jnp.all(is_positive(jnp.stack(jax.tree.leaves(rho))))
        failures[Failure.UNDERFLOW] = jnp.minimum(masses_of(a).max(), masses_of(b).max()) < min_mass
    # Multiplying by NaN makes the gradients NaN too, whereas selecting NaN with `where` would make them 0.
    nan_if_invalid = jnp.where(any_failure(failures), np.nan, 1).astype(dtype)
    # Translating one measure does not change a balanced plan, so in a balanced problem each measure is centred on its
    # own mean. The potentials then stay small however far apart the measures are. An unbalanced plan needs one common
    # centre.
    centre_a, centre_b = _centre_of_mass(a, weights_a), _centre_of_mass(b, weights_b)
    if cost is not None:  # A user's cost may depend on the positions themselves.
        centre_a, centre_b = jnp.zeros_like(centre_a), jnp.zeros_like(centre_b)
    elif rho is not None:
        centre_a = centre_b = (centre_a + centre_b) / 2
    if rho is not None:
        weights_a, weights_b = masses_of(a), masses_of(b)
    side_a = _make_side(a, centre_a, weights_a * nan_if_invalid, epsilon)
    side_b = _make_side(b, centre_b, weights_b * nan_if_invalid, epsilon)
    problem = Problem(side_a, side_b, epsilon * nan_if_invalid, rho, cost=cost)
    if cost is not None:
        problem = _with_usable_padding(_with_usable_padding(problem).transposed).transposed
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
    support = support_of(measure, centre)
    if isinstance(support, Lattice):
        return Side(support, weights, centre, None)
    return sorted_side(_with_finite_padding(support, weights, epsilon), weights, centre)


def sorted_side(points: Points, weights: Array, centre: Array) -> Side:
    """Return the side of a cloud, with its points sorted in space if that lets the kernels skip blocks of them."""
    if len(weights) < MIN_SORTED_POINTS or len(centre) > MAX_SORTED_DIMENSIONS:
        return Side(points, weights, centre, None)
    order = spatial_order(points.rows)
    return Side(Points(points.rows[order]), weights[order], centre, order)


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


def _with_usable_padding(problem: Problem) -> Problem:
    """Move the unusable points of weight 0 in `a` onto its heaviest point.

    A point is unusable if the user's cost from it to the heaviest point of `b` is NaN or -inf.
    """
    a, b = problem.a, problem.b
    x, partner = a.support.positions(), b.support.positions()[jnp.argmax(b.weights)]
    is_kept = (a.weights != 0) | (problem.costs(x, partner[None])[:, 0] > -np.inf)
    rows = jnp.where(is_kept[:, None], x, lax.stop_gradient(x)[jnp.argmax(a.weights)][None])
    return problem._replace(a=a._replace(support=Points(rows)))


def _is_lost_in_rounding(problem: Problem) -> Array:
    """Return whether the cost's rounding error may be over 1% of the squared width of the measures.

    The width is the longest side of either measure's bounding box, and for a user's cost the root of its range. A
    potential is epsilon times a logarithm, so its error is epsilon times that of the logarithm. The logarithm is
    assumed to have an error of ten times the machine precision.
    """
    width = jnp.maximum(*(side.support.width(side.weights) for side in (problem.a, problem.b)))
    width = width if problem.cost is None else jnp.sqrt(problem.typical_cost())
    rounding = 10 * float(jnp.finfo(width.dtype).eps) * problem.epsilon
    return (width > 0) & (width**2 < 100 * rounding)
