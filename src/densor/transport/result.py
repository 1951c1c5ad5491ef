"""The result of a transport solve, converted back from the centred and sorted problem to the user's measures."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from densor._common import printing
from densor.transport.derivatives import dual_value, potentials
from densor.transport.diagnostics import are_finite
from densor.transport.dual import Problem, Solution
from densor.transport.plan import Plan


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Transport:
    """A solved transport problem.

    Attributes:
        cost: The minimum of `<P, |x - y|^2> + epsilon * KL(P | a x b)` over plans P. If the problem is unbalanced
            (`rho` was given), the cost includes the penalties on the marginals.
        f, g: The dual potentials, with the shapes of the weights of `a` and of `b`. If the problem is balanced, the
            two have the same weighted mean.
        plan: The transport plan, which can be applied without forming its matrix.
        converged: Whether `marginal_error` is at most `tol`, and the cost and the potentials are finite. If the two
            measures are nearly equal, the solves of `divergence` aim at an error below `tol`.
        iterations: The number of iterations that ran, including the first few, which used a larger epsilon.
        marginal_error: A bound on the L1 error of the plan's two marginals together, relative to the plan's mass.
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
        return printing.one_line(self, cost, *describe_solve(self.converged, self.iterations, self.marginal_error))


def describe_solve(converged: Array, iterations: Array, marginal_error: Array) -> list[str]:
    """Return the phrases that say how a solve ended, for the repr of a `Transport` or a `Barycenter`."""
    if reason := printing.why_no_values(converged, iterations, marginal_error):
        return [reason]
    if shape := np.shape(converged):
        return [printing.format_batch(shape), f"{np.count_nonzero(converged)} converged"]
    ending = "converged in" if converged else "NOT converged after"
    return [f"{ending} {printing.counted(iterations, 'iteration')}", f"marginal error {marginal_error:.2g}"]


@jax.jit
def cost_without_mass_term(problem: Problem, solution: Solution) -> Array:
    """Return the differentiable cost, but leave out the term `epsilon * mass(a) * mass(b)` if it is unbalanced."""
    if problem.rho is not None:
        return dual_value(problem, solution)
    # A balanced problem was solved with each measure's own centre moved to the origin. That removed
    # `|gap|^2 + 2 gap . (x - y)` from the cost of each pair of centred points x and y, so the mean of that amount is
    # added back. `mean_gap`, the mean of `x - y`, is 0 apart from rounding. It is there for its derivative, because the
    # centres themselves are cut off from differentiation.
    a, b = problem.a, problem.b
    gap = a.centre - b.centre
    mean_gap = a.support.mean(a.weights) - b.support.mean(b.weights)
    return dual_value(problem, solution) + jnp.sum(gap * (gap + 2 * mean_gap))


@jax.jit
def make_result(problem: Problem, solution: Solution) -> Transport:
    """Attach the derivatives to a solution, and undo the centring and the sorting of its problem."""
    a, b, control = problem.a, problem.b, solution.control
    cost = cost_without_mass_term(problem, solution)
    f, g = potentials(problem, solution)
    plan = Plan(problem, f, g)
    if problem.rho is None:
        # Centring removed `|gap|^2 + 2 gap . (x - y)` from the cost of each pair of centred points x and y. Adding the
        # part in x to `f` and the part in y to `g` gives the potentials of the original points.
        gap = a.centre - b.centre
        half = jnp.sum(gap**2) / 2
        offset_a, offset_b = half + a.support.dot(2 * gap), half - b.support.dot(2 * gap)
        f, g = f + offset_a, g + offset_b
        # Balanced potentials are unique only up to a constant, which is chosen here to make their means equal.
        shift = (jnp.sum(a.weights * f) - jnp.sum(b.weights * g)) / 2
        f, g = f - shift, g + shift
    else:
        cost += problem.epsilon * a.weights.sum() * b.weights.sum()
    converged = control.converged & are_finite(cost, f, g)
    return Transport(cost, a.to_user_order(f), b.to_user_order(g), plan, converged, control.iteration, control.error)
