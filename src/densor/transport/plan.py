"""The transport plan, used without being formed."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from densor._common.arguments import as_key
from densor.ops.inputs import as_operand, as_real
from densor.transport.derivatives import row_means
from densor.transport.problem import Problem
from densor.transport.supports import Points

_TERMS_AT_ONCE = 2**18  # in `sample`, so that they stay in the cache


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """The matrix P of the mass that goes from each point of `a` to each point of `b`.

    Values on a measure have the shape of its weights or its density, and then any further axes.
    """

    _problem: Problem
    _f: Array
    _g: Array

    @property
    def T(self) -> "Plan":
        """The plan from `b` to `a`."""
        return Plan(self._problem.flipped, self._g, self._f)

    def apply(self, values: Any) -> Array:
        """`P @ values`, from values on `b` to values on `a`."""
        return _scale_rows(self.marginal(), self.average(values))

    def average(self, values: Any) -> Array:
        """For each point of `a`, even one of no weight, the mean of `values` over where its mass goes."""
        values, shape = as_real("values", values), self._unbatched()._g.shape
        if np.shape(values)[: len(shape)] != shape:
            raise ValueError(
                f"`values` must have a shape that starts with {shape}, that of the second measure, not "
                f"{np.shape(values)}. For values on the first, use `plan.T`."
            )
        with jax.transfer_guard("allow"):  # for values given as a list or a NumPy array
            return _average(self, values)

    def destinations(self) -> Array:
        """The mean position that each point of `a` goes to: the barycentric map."""
        return _destinations(self._unbatched())

    def marginal(self) -> Array:
        """The mass that leaves each point of `a`."""
        return _marginal(self._unbatched())

    def sample(self, key: Array) -> Array:
        """For each point of the cloud `a`, the index of a point of `b`, drawn from its row; -1 if the plan is NaN."""
        if not isinstance(self._problem.a.support, Points):
            raise TypeError("`sample` needs a plan between clouds. Convert small grids with `grid.as_cloud()`.")
        return _sample(lax.stop_gradient(self._unbatched()), as_key(key))

    def dense(self) -> Array:
        """P itself, in quadratic memory, with the axes of `a` and then those of `b`."""
        return _dense(self._unbatched())

    def __repr__(self) -> str:
        return f"Plan({np.shape(self._f)} -> {np.shape(self._g)})"

    def _unbatched(self) -> "Plan":
        if self._problem.epsilon.ndim:
            raise ValueError("This is a batch of plans, from jax.vmap. Call its methods under jax.vmap too.")
        return self


def _scale_rows(factors: Array, values: Array) -> Array:
    return jnp.expand_dims(factors, range(factors.ndim, values.ndim)) * values


@jax.jit
def _average(plan: Plan, values: Array) -> Array:
    problem, g = plan._problem, plan._g
    further = values.shape[g.ndim :]
    channels = problem.b.from_user(as_operand(values, g.dtype)).reshape(*g.shape, math.prod(further))
    means = jax.vmap(row_means(problem, g), -1, -1)(channels)
    return problem.a.to_user(means).reshape(plan._f.shape + further)


@jax.jit
def _destinations(plan: Plan) -> Array:
    b = plan._problem.b
    means = _average(plan, b.to_user(b.support.positions()))
    return means + jnp.broadcast_to(b.centre, means.shape)


@jax.jit
def _marginal(plan: Plan) -> Array:
    return plan._problem.a.to_user(jnp.exp(plan._problem.log_marginal(plan._f, plan._g)))


@jax.jit
def _dense(plan: Plan) -> Array:
    problem = plan._problem
    x, y = (side.to_user(side.support.positions()).reshape(side.weights.size, -1) for side in problem[:2])
    u, v = problem.a.to_user(problem.flipped.logits(plan._f)), problem.b.to_user(problem.logits(plan._g))
    squares = jnp.sum((x[:, None] - y[None]) ** 2, axis=-1)
    return jnp.exp(u.reshape(-1, 1) + v.reshape(1, -1) - squares / problem.epsilon).reshape(u.shape + v.shape)


@jax.jit
def _sample(plan: Plan, key: Array) -> Array:
    """Draw a block of columns and then a column in it, which takes 2 sqrt(M) random numbers in place of M."""
    problem = plan._problem
    x, y, logits = problem.a.support.rows, problem.b.support.rows, problem.logits(plan._g)
    width = math.isqrt(len(y))

    def draw(row: tuple[Array, Array]) -> Array:
        point, (first, second) = row
        terms = logits - jnp.sum((y.T - point[:, None]) ** 2, axis=0) / problem.epsilon
        blocks = jnp.pad(terms, (0, -len(y) % width), constant_values=-np.inf).reshape(-1, width)
        block = jax.random.categorical(first, jax.nn.logsumexp(blocks, axis=1))
        return block * width + jax.random.categorical(second, blocks[block])

    columns = lax.map(draw, (x, jax.random.split(key, (len(x), 2))), batch_size=max(_TERMS_AT_ONCE // len(y), 1))
    partners = problem.b.from_user(jnp.arange(len(y)))[columns]
    return problem.a.to_user(jnp.where(jnp.isnan(plan._f), -1, partners))
