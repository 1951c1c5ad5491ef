"""The Sinkhorn divergence, computed so that it stays accurate as the two measures approach each other.

The divergence is the cost from `a` to `b`, less half the cost from each measure to itself (Feydy et al., "Interpolating
between optimal transport and MMD", 2019). An unbalanced one also has the term `epsilon / 2 * (mass(a) - mass(b))^2` of
Séjourné et al., "Sinkhorn divergences for unbalanced optimal transport" (2019). That term cancels the products of
masses in the three costs exactly, so neither is computed here.

For close measures the difference is far smaller than the error that `tol` allows in each cost. So the two symmetric
problems are solved first. With their potentials `p` and `q` put into the dual objective from `a` to `b`, the divergence
comes out as `epsilon / 2` times a squared kernel norm of `a exp(p / epsilon) - b exp(q / epsilon)`. That is at least 0,
and it is a lower bound, since the true potentials maximise the dual. If the bound is small beside `epsilon`:

- The solve from `a` to `b` starts at `p` and `q`, without annealing. Its error is then proportional to the difference
  between the measures, even in the modes that converge slowly.
- All three solves aim at a marginal error that shrinks with the square root of the bound. The error of a cost is of
  second order in the marginal error, so the divergence and its gradient keep their relative accuracy.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from densor.transport import driver, solver
from densor.transport.pace import Limits
from densor.transport.problem import Problem
from densor.transport.result import reduced_cost
from densor.transport.solver import Solution, State

NAMES = ("divergence (a to b)", "divergence (a to a)", "divergence (b to b)")

# Measures are close if the lower bound is under this fraction of epsilon, for each unit of mass. The marginal error at
# `p` and `q` is about the square root of that fraction, so the default `tol` asks close measures to divide it by 100.
_CLOSE = 1e-2


def three_problems(ab: Problem) -> tuple[Problem, Problem, Problem]:
    """The problems from `a` to `b`, from `a` to itself and from `b` to itself."""
    return ab, ab._replace(b=ab.a), ab._replace(a=ab.b)


def solve_three(problem: Problem, limits: Limits, progress: bool | None) -> tuple[Solution, Solution, Solution]:
    """Solve the `three_problems`, as accurately as their divergence needs."""
    ab, aa, bb = three_problems(solver.as_constants(problem))

    def solve_symmetric(states: tuple[State, State]) -> tuple[State, State]:
        """Solve both, and then lower their goal if the measures turn out to be close."""
        on_a = driver.run(solver.symmetric_step, aa, states[0], NAMES[1], progress)
        on_b = driver.run(solver.symmetric_step, bb, states[1], NAMES[2], progress)
        goal_a, goal_b = _goals(ab, on_a, on_b)
        return on_a._replace(pace=on_a.pace._replace(goal=goal_a)), on_b._replace(pace=on_b.pace._replace(goal=goal_b))

    first = solver.start(aa, limits, True), solver.start(bb, limits, True)
    on_a, on_b = driver.repeat(solve_symmetric, ab, first)
    own_a, own_b = solver.finish(aa, on_a), solver.finish(bb, on_b)
    del first, on_a, on_b  # to free their arrays before the largest solve
    across = driver.run(solver.step, ab, _start_across(ab, limits, own_a, own_b), NAMES[0], progress)
    return solver.finish(ab, across), own_a, own_b


@jax.jit
def divergence_of(problem: Problem, solutions: tuple[Solution, Solution, Solution]) -> Array:
    """The divergence. Its derivatives are those of the three costs, but its value is summed with less rounding."""
    ab, aa, bb = map(reduced_cost, three_problems(problem), solutions)
    by_costs = ab - (aa + bb) / 2
    problem, (across, own_a, own_b) = lax.stop_gradient((problem, solutions))
    value = _from_potentials(problem, across.f, across.g, own_a.f, own_b.f)
    return value + (by_costs - lax.stop_gradient(by_costs))


@jax.jit
def _goals(problem: Problem, on_a: State, on_b: State) -> tuple[Array, Array]:
    """The marginal error that the two symmetric solves must reach, from the lower bound that they give now."""
    _, aa, bb = three_problems(problem)
    p, q = solver.finish(aa, on_a).f, solver.finish(bb, on_b).f
    mass = 1.0 if problem.rho is None else (problem.marginal(p).sum() + problem.flipped.marginal(q).sum()) / 2
    bound = _from_potentials(problem, problem.best_f(q), q, p, q) / mass / problem.epsilon
    factor = jnp.sqrt(jnp.clip(bound, jnp.finfo(bound.dtype).eps, _CLOSE) / _CLOSE)
    # Equal measures take the same steps in all three solves, so that their errors cancel at any tolerance.
    is_close = (bound < _CLOSE) & ~solver.are_equal(problem.a, problem.b)
    goal = on_a.pace.limits.tol * jnp.where(is_close, factor, 1)
    return goal, goal


@jax.jit
def _start_across(problem: Problem, limits: Limits, own_a: Solution, own_b: Solution) -> State:
    cold, goal = solver.start(problem, limits, False), own_a.pace.goal
    is_close = goal < cold.pace.goal
    f, g = jnp.where(is_close, own_a.f, 0), jnp.where(is_close, own_b.f, 0)
    pace = cold.pace._replace(goal=jnp.minimum(goal, cold.pace.goal), stages=jnp.where(is_close, 0, cold.pace.stages))
    return cold._replace(f=f, g=g, best_f=f, pace=pace)


def _from_potentials(problem: Problem, f: Array, g: Array, p: Array, q: Array) -> Array:
    """The divergence if `f` and `g` are optimal, and otherwise a lower bound on it."""
    # Only rounding, or a solve that has not converged, can leave the excess below 0.
    excess = jnp.maximum(_excess(problem, f, g, p, q), 0)
    return excess + jnp.sum((problem.a.centre - problem.b.centre) ** 2)


def _excess(problem: Problem, f: Array, g: Array, p: Array, q: Array) -> Array:
    """The dual objective at `f` and `g`, less the mean of the symmetric ones at `p` and at `q`.

    `f` must be the best one for `g`. The potentials are subtracted point by point, so that the sums are small.
    """
    if problem.rho is None:
        return jnp.sum(problem.a.weights * (f - p)) + jnp.sum(problem.b.weights * (g - q))
    rho, epsilon, flipped = problem.rho, problem.epsilon, problem.flipped

    def mass_lost(problem: Problem, own: Array, across: Array) -> Array:
        """How much less mass the plan across has on the first side than the symmetric plan, without cancellation."""
        larger = problem.marginal(jnp.minimum(own, across))
        return jnp.sum(jnp.sign(own - across) * larger * jnp.expm1(-jnp.abs(own - across) / rho))

    imbalance = flipped.marginal(q).sum() - problem.marginal(p).sum()
    return (rho + epsilon) * mass_lost(problem, p, f) + rho * mass_lost(flipped, q, g) + epsilon / 2 * imbalance
