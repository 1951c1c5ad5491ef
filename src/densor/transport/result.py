"""The result of a transport solve, converted back from the centred and sorted problem to the user's measures."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from densor._common import printing
from densor.transport.derivatives import dual_value, potentials
from densor.transport.diagnostics import are_finite
from densor.transport.dual import Problem, Solution
from densor.transport.geometry import Lattice, Points
from densor.transport.plan import Plan, plan_from


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Transport:
    """A solved transport problem.

    Attributes:
        cost: The minimum of `<P, C> + epsilon * KL(P | a x b)` over plans P, where C is the cost function, or `|x -
            y|^2` by default. If the problem is unbalanced (`rho` was given), the cost includes the penalties on the
            marginals.
        f, g: The dual potentials, with the shapes of the weights of `a` and of `b`. If the problem is balanced, the
            two have the same weighted mean.
        plan: The transport plan, which can be applied without forming its matrix.
        converged: Whether `marginal_error` is at most `tol`, and the cost and the potentials are finite. If the two
            measures are close for their size, the solve aims at an error below `tol`, and converges only if it reaches
            that or comes as near as rounding allows.
        iterations: The number of iterations that ran, including the first few, which used a larger epsilon. Those on
            coarser versions of the problem are not counted.
        marginal_error: A bound on the L1 error of the plan's two marginals together, relative to the plan's mass.
    """

    cost: Array
    f: Array
    g: Array
    plan: Plan
    converged: Array
    iterations: Array
    marginal_error: Array

    @property
    def transport_cost(self) -> Array:
        """The cost of the plan alone, `<P, C>`, without the entropy and the penalties on the marginals.

        Each use takes a pass over the pairs of points.
        """
        return _transport_cost(self.plan._unbatched())

    def potential(self, points: ArrayLike) -> Array:
        """Return the potential `f` at any points, of shape (K, D). At the points of `a` it equals the attribute `f`."""
        with jax.transfer_guard("allow"):  # Points in a list or a NumPy array must be copied to the device.
            return _potential(self.plan, self.plan._checked_points(points))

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


def _cost_of_centring(problem: Problem) -> Array | float:
    """Return the mean of the amount that centring removed from the costs (see `Problem.gap`)."""
    a, b, gap = problem.a, problem.b, problem.gap
    if gap is None:
        return 0.0
    # `mean_gap`, the mean of `x - y`, is 0 apart from rounding. It is there for its derivative, because the centres
    # themselves are cut off from differentiation.
    mean_gap = a.support.mean(a.weights) - b.support.mean(b.weights)
    return jnp.sum(gap * (gap + 2 * mean_gap))


@jax.jit
def cost_without_mass_term(problem: Problem, solution: Solution) -> Array:
    """Return the differentiable cost, but leave out the term `epsilon * mass(a) * mass(b)` if it is unbalanced."""
    return dual_value(problem, solution) + _cost_of_centring(problem)


def _offset(problem: Problem, f: Array, g: Array, support: Points | Lattice) -> Array | float:
    """Return what turns the centred problem's `f` into the user's, at the centred positions `support`."""
    if problem.rho is not None:
        return 0.0
    a, b, gap = problem.a, problem.b, problem.gap
    # Balanced potentials are unique only up to a constant, which is chosen to make their means equal.
    constant = (jnp.sum(b.weights * g) - jnp.sum(a.weights * f)) / 2
    if gap is None:
        return constant
    # Of the amount that centring removed from each cost, the part in x goes to `f`, and the part in y to `g`.
    means = a.support.mean(a.weights) + b.support.mean(b.weights)
    return support.dot(2 * gap) + (constant + jnp.sum(gap * (gap / 2 - means)))


@jax.jit
def make_result(problem: Problem, solution: Solution) -> Transport:
    """Attach the derivatives to a solution, and undo the centring and the sorting of its problem."""
    a, b, control = problem.a, problem.b, solution.control
    cost = cost_without_mass_term(problem, solution)
    if problem.rho is not None:
        cost += problem.epsilon * a.weights.sum() * b.weights.sum()
    f, g = potentials(problem, solution)
    plan = Plan(problem, f, g)
    f, g = f + _offset(problem, f, g, a.support), g + _offset(problem.transposed, g, f, b.support)
    converged = control.converged & are_finite(cost, f, g)
    return Transport(cost, a.to_user_order(f), b.to_user_order(g), plan, converged, control.iteration, control.error)


@jax.jit
def _potential(plan: Plan, points: Array) -> Array:
    moved = plan_from(plan, points)
    a = moved._problem.a
    return a.to_user_order(moved._f + _offset(plan._problem, plan._f, plan._g, a.support))


@jax.jit
def _transport_cost(plan: Plan) -> Array:
    problem, logits = plan._problem, plan._problem.logits(plan._g)

    def log_sums(epsilon: Array) -> Array:
        return problem._replace(epsilon=epsilon).apply_log_kernel(logits)

    # The derivative of a row's log-sum with respect to log(epsilon) is the row's mean cost, divided by epsilon.
    _, slopes = jax.jvp(log_sums, (problem.epsilon,), (problem.epsilon,))
    return problem.epsilon * jnp.sum(problem.marginal(plan._f) * slopes) + _cost_of_centring(problem)
