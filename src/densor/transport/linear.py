"""The linear solve of implicit differentiation."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from densor._common.control_flow import while_loop
from densor.transport.pace import Limits

Operator = Callable[[Array], Array]

_LEAST_ITERATIONS = 500  # allowed even after a short solve, since a good start helps the solve and not its derivative


class _State(NamedTuple):
    x: Array
    residual: Array
    direction: Array
    square: Array
    steps: Array


def solve_self_adjoint(operator: Operator, target: Array, weights: Array, limits: Limits) -> Array:
    """Solve `operator(x) = target` where `weights` is above 0.

    The operator is self-adjoint in the inner product with those weights, and has its eigenvalues in (0, 1].
    """

    def solve(apply: Operator, right: Array) -> Array:
        return _conjugate_gradients(apply, right, weights, limits)

    def solve_transposed(_: Operator, right: Array) -> Array:
        return weights * solve(operator, jnp.where(weights > 0, right / weights, 0))

    return lax.custom_linear_solve(operator, target, solve, solve_transposed)


def _conjugate_gradients(operator: Operator, target: Array, weights: Array, limits: Limits) -> Array:
    """Hestenes and Stiefel (1952). If the iterations run out, the answer is NaN."""

    def dot(u: Array, v: Array) -> Array:
        return jnp.sum(weights * u * v)

    rounding = 8 * float(jnp.finfo(target.dtype).eps)
    unit = jnp.maximum(jnp.max(weights * jnp.abs(target)), jnp.finfo(target.dtype).tiny)  # squares must not underflow
    target = jnp.where(weights > 0, target / unit, 0)
    goal = jnp.maximum(jnp.where(limits.tol > 0, limits.tol / 10, 1e-4), rounding) ** 2 * dot(target, target)

    def step(state: _State) -> _State:
        # A plan that falls into blocks has eigenvalues below rounding. The ridge keeps those from amplifying noise.
        image = operator(state.direction) + rounding * state.direction
        length = state.square / dot(state.direction, image)
        residual = jnp.where(weights > 0, state.residual - length * image, 0)
        square = dot(residual, residual)
        direction = residual + square / state.square * state.direction
        return _State(state.x + length * state.direction, residual, direction, square, state.steps + 1)

    most = jnp.maximum(limits.max_iterations, _LEAST_ITERATIONS)
    first = _State(jnp.zeros_like(target), target, target, dot(target, target), jnp.zeros_like(unit, np.int32))
    last = while_loop(lambda s: (s.square > goal) & (s.steps < most), step, first, weights)
    return jnp.where(last.square <= goal, unit * last.x, np.nan)
