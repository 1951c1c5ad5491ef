"""The transport plan, as an operator whose matrix is not stored.

A `Plan` holds only its problem and the two potentials `f` and `g` (see `dual.py`), from which each method recomputes
the entries that it needs. The problem's points may be sorted, so each method converts its arguments and results from
and to the user's order.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from densor._common.arguments import as_key, check_finite
from densor._common.jax_compat import vary_like
from densor.frontends.python.api import map_reduce
from densor.ops.inputs import as_operand, as_points, as_real_array
from densor.transport.derivatives import row_means
from densor.transport.dual import Problem, sorted_side
from densor.transport.geometry import Points


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """The matrix P of the mass that goes from each point of `a` to each point of `b`.

    `a` and `b` are the two measures that were given to the solver. An array of values on a measure has the shape of
    that measure's weights or density, followed by any further axes.
    """

    _problem: Problem
    _f: Array
    _g: Array

    @property
    def T(self) -> "Plan":
        """The plan from `b` to `a`."""
        return Plan(self._problem.transposed, self._g, self._f)

    def apply(self, values: ArrayLike) -> Array:
        """Return `P @ values`, which maps values on `b` to values on `a`."""
        marginal, means = self.marginal(), self.average(values)
        return jnp.expand_dims(marginal, range(marginal.ndim, means.ndim)) * means

    def average(self, values: ArrayLike) -> Array:
        """Return, for each point of `a`, the mean of `values` over the points of `b` that its mass goes to.

        This is `apply` with each row of P scaled to sum to 1. It is defined even for a point of weight 0.
        """
        values = as_real_array("values", values)
        shape = self._unbatched()._g.shape
        if np.shape(values)[: len(shape)] != shape:
            raise ValueError(
                f"`values` must have a shape that starts with {shape}, that of the second measure, not "
                f"{np.shape(values)}. For values on the first, use `plan.T`."
            )
        with jax.transfer_guard("allow"):  # Values in a list or a NumPy array must be copied to the device.
            return _average(self, values)

    def destinations(self, points: ArrayLike | None = None) -> Array:
        """Return the mean position that each point of `a` goes to. This is known as the barycentric map.

        With `points`, of shape (K, D), return instead where a little mass at each of those would go.
        """
        if points is None:
            return _destinations(self._unbatched())
        with jax.transfer_guard("allow"):  # Points in a list or a NumPy array must be copied to the device.
            return _destinations(plan_from(self, self._checked_points(points)))

    def marginal(self) -> Array:
        """Return the mass that leaves each point of `a`, that is, the row sums of P."""
        return _marginal(self._unbatched())

    def sample(self, key: Array) -> Array:
        """Draw a partner in `b` for each point of the cloud `a`, with probabilities proportional to its row of P.

        The result holds each partner's index in `b`, or -1 if the plan is NaN.
        """
        if not isinstance(self._problem.a.support, Points):
            raise TypeError("`sample` needs a plan between clouds. Convert small grids with `grid.as_cloud()`.")
        return _sample(lax.stop_gradient(self._unbatched()), as_key(key))

    def dense(self) -> Array:
        """Return P itself, with the axes of `a` and then those of `b`. This takes quadratic memory."""
        return _dense(self._unbatched())

    def __repr__(self) -> str:
        return f"Plan({np.shape(self._f)} -> {np.shape(self._g)})"

    def _unbatched(self) -> "Plan":
        """Return `self`, or raise if it is a batch of plans."""
        if self._problem.epsilon.ndim:
            raise ValueError("This is a batch of plans, from jax.vmap. Call its methods under jax.vmap too.")
        return self

    def _checked_points(self, points: ArrayLike) -> Array | np.ndarray:
        """Return `points` as a matrix, or raise unless they are finite and lie in the space of `a`."""
        dimensions, points = len(self._unbatched()._problem.a.centre), as_points("points", points)
        if points.shape[1] != dimensions:
            raise ValueError(
                f"`points` must have shape (K, {dimensions}), like the first measure's, not {points.shape}."
            )
        check_finite("points", points)
        return points


@jax.jit
def plan_from(plan: Plan, points: Array) -> Plan:
    """Return the plan from `points`, in place of `a`, that has the same `g`. It treats a grid `b` as a cloud."""
    problem, g = plan._problem, plan._g.ravel()
    b = problem.b._replace(support=Points(problem.b.support.positions().reshape(len(g), -1)))
    b = b._replace(weights=b.weights.ravel())
    centred = Points(as_operand(points, g.dtype)).shifted(-problem.a.centre)
    problem = problem._replace(a=sorted_side(centred, jnp.ones(len(points), g.dtype), problem.a.centre), b=b)
    return Plan(problem, problem.c_transform(g), g)


@jax.jit
def _average(plan: Plan, values: Array) -> Array:
    problem, g = plan._problem, plan._g
    channel_shape = values.shape[g.ndim :]
    channels = problem.b.from_user_order(as_operand(values, g.dtype)).reshape(*g.shape, math.prod(channel_shape))
    means = jax.vmap(row_means(problem, g), -1, -1)(channels)
    return problem.a.to_user_order(means).reshape(plan._f.shape + channel_shape)


@jax.jit
def _destinations(plan: Plan) -> Array:
    b = plan._problem.b
    means = _average(plan, b.to_user_order(b.support.positions()))
    return means + jnp.broadcast_to(b.centre, means.shape)


@jax.jit
def _marginal(plan: Plan) -> Array:
    return plan._problem.a.to_user_order(jnp.exp(plan._problem.log_row_sums(plan._f, plan._g)))


@jax.jit
def _dense(plan: Plan) -> Array:
    problem = plan._problem
    a, b = problem.a, problem.b
    x, y = (side.to_user_order(side.support.positions()).reshape(side.weights.size, -1) for side in (a, b))
    u, v = a.to_user_order(problem.transposed.logits(plan._f)), b.to_user_order(problem.logits(plan._g))
    exponents = u.reshape(-1, 1) + v.reshape(1, -1) - problem.costs(x, y) / problem.epsilon
    return jnp.exp(exponents).reshape(u.shape + v.shape)


@jax.jit
def _sample(plan: Plan, key: Array) -> Array:
    """Draw one of the M columns of P for each row, by bisection.

    Each row has a range of columns, which starts as all of them. A step sums the row over each half of its range, and
    keeps one half with a probability in proportion to its sum. The sums are masked kernels, so they skip the blocks of
    points that are out of range or far away.
    """
    problem = plan._problem
    x, y, logits = problem.a.support.positions(), problem.b.support.positions(), problem.logits(plan._g)
    columns, steps = jnp.arange(len(y), dtype=np.int32), (len(y) - 1).bit_length()

    def sample_term(x: Array, start: Array, y: Array, logit: Array, column: Array, length: Array) -> Array:
        exponent = logit - problem.pair_cost(x, y) * (1 / problem.epsilon)
        return jnp.where((start <= column) & (column < start + length), exponent, -np.inf)

    log_sum = map_reduce(sample_term, "i, i, j, j, j, _ -> i", "logsumexp")

    def halve(starts: Array, step: tuple[Array, Array]) -> tuple[Array, None]:
        length, key = step
        first, second = (log_sum(x, each, y, logits, columns, length) for each in (starts, starts + length))
        takes_second = jax.random.bernoulli(key, jax.nn.sigmoid(second - first))
        return jnp.where(takes_second, starts + length, starts), None

    lengths = jnp.asarray(1 << np.arange(steps, dtype=np.int32)[::-1])
    starts = vary_like(jnp.zeros(len(x), np.int32), plan, key)
    chosen, _ = lax.scan(halve, starts, (lengths, jax.random.split(key, steps)))
    partners = problem.b.from_user_order(jnp.arange(len(y)))[chosen]
    return problem.a.to_user_order(jnp.where(jnp.isnan(plan._f), -1, partners))
