"""What `sinkhorn` returns, in the user's order and coordinates."""

import dataclasses
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from densor._common import printing
from densor.transport.derivatives import optimum, potentials
from densor.transport.plan import Plan
from densor.transport.problem import Problem, offsets
from densor.transport.solver import Solution


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Transport:
    """A solved transport problem.

    Attributes:
        cost: The least `<P, |x - y|^2> + epsilon * KL(P | a x b)` over plans P, with the penalties if unbalanced.
        f, g: The dual potentials, shaped like the weights of `a` and of `b`. If balanced, their means are equal.
        plan: The plan, which can be applied without being formed.
        converged: Whether `marginal_error` is at most `tol`, and the cost and the potentials are finite.
        iterations: How many were run, with those that anneal.
        marginal_error: A bound on the L1 error of the plan's two marginals together, relative to its mass.
    """

    cost: Array
    f: Array
    g: Array
    plan: Plan
    converged: Array
    iterations: Array
    marginal_error: Array

    def __repr__(self) -> str:
        cost = "" if printing.why_no_values(self.cost) or np.ndim(self.cost) else f"cost {self.cost:.6g}"
        return printing.one_line(self, cost, *convergence(self))


def convergence(result: Any) -> list[str]:
    """How the iterations of a `Transport` or a `Barycenter` ended, as facts to print."""
    if reason := printing.why_no_values(result.converged, result.iterations, result.marginal_error):
        return [reason]
    if shape := np.shape(result.converged):
        return [printing.format_batch(shape), f"{np.count_nonzero(result.converged)} converged"]
    ending = "converged in" if result.converged else "NOT converged after"
    return [
        f"{ending} {printing.counted(result.iterations, 'iteration')}",
        f"marginal error {result.marginal_error:.2g}",
    ]


@jax.jit
def reduced_cost(problem: Problem, solution: Solution) -> Array:
    """The cost, less epsilon times the product of the masses if unbalanced."""
    if problem.rho is not None:
        return optimum(problem, solution)
    gap, (a, b) = problem.a.centre - problem.b.centre, problem[:2]
    # The mean of the `offsets`. The means are 0 but for rounding, and are here for their derivatives.
    drift = a.support.mean(a.weights) - b.support.mean(b.weights)
    return optimum(problem, solution) + jnp.sum(gap * (gap + 2 * drift))


@jax.jit
def make_result(problem: Problem, solution: Solution) -> Transport:
    a, b, pace = problem.a, problem.b, solution.pace
    cost, (f, g) = reduced_cost(problem, solution), potentials(problem, solution)
    plan = Plan(problem, f, g)
    if problem.rho is None:
        on_a, on_b = offsets(problem)
        f, g = f + on_a, g + on_b
        excess = (jnp.sum(a.weights * f) - jnp.sum(b.weights * g)) / 2
        f, g = f - excess, g + excess
    else:
        cost += problem.epsilon * a.weights.sum() * b.weights.sum()
    converged = pace.converged & are_finite(cost, f, g)
    return Transport(cost, a.to_user(f), b.to_user(g), plan, converged, pace.iteration, pace.error)


@jax.jit
def are_finite(*arrays: Array) -> Array:
    return functools.reduce(operator.and_, (jnp.isfinite(array).all() for array in arrays))
