"""Sinkhorn's algorithm in the log domain, and the public function `sinkhorn`.

The algorithm is block coordinate ascent on the dual objective in `dual.py` (Peyré and Cuturi, "Computational Optimal
Transport", 2019). Each step replaces `f` by the soft c-transform of `g`, which is the best `f` for that `g`, and then
does the same for `g`. The objective is smooth and concave, so the steps converge to its maximum. Working with the
potentials and not with their exponentials keeps a small epsilon from underflowing.

Besides the annealing and over-relaxation of `iteration.py`, two cases have a faster update of their own: equal measures
(`_symmetric_update`) and unbalanced problems (`_optimal_translation`). The steps see only constants, and
`derivatives.py` differentiates their solution afterwards.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from densor.transport.diagnostics import Failure, are_finite, report
from densor.transport.dual import Problem, Side, Solution, as_problem, safe_log
from densor.transport.iteration import Control, Limits, as_limits, initial_control, marginal_error, over_relax, run
from densor.transport.measures import Measure
from densor.transport.result import Transport, make_result

_jitted_safe_log = jax.jit(safe_log)


def sinkhorn(
    a: Measure,
    b: Measure,
    *,
    epsilon: float | Array,
    rho: float | Array | None = None,
    tol: float | Array = 1e-3,
    max_iterations: int = 2000,
    progress: bool | None = None,
) -> Transport:
    """Solve entropic optimal transport for the squared Euclidean cost, and warn if the solve does not converge.

    Args:
        a, b: Two `Cloud`s or two `Grid`s, in the same number of dimensions.
        epsilon: The weight of the entropy, in units of squared length. The plan blurs over about `sqrt(epsilon)`.
        rho: With None, each measure is scaled to mass 1, and the plan's marginals must equal the measures. With a
            number, the problem is unbalanced: the masses are kept, and each side pays `rho * KL(marginal | measure)`.
        tol: The marginal error to stop at. With 0, all `max_iterations` run, and there is no warning about convergence.
        max_iterations: The limit on the number of iterations, including those that anneal epsilon.
        progress: Whether to show a progress bar. By default, a long solve shows one in a terminal or a notebook. There
            is no bar under `jit`.

    >>> from densor.transport import Grid
    >>> r = sinkhorn(Grid([1, 0, 0]), Grid([0, 1, 1]), epsilon=0.1)
    >>> round(float(r.cost), 4), bool(r.converged)
    (2.5, True)
    """
    with jax.transfer_guard("allow"):  # The options are copied to the device, and the progress is read back from it.
        problem, failures = as_problem(a, b, epsilon, rho)
        constants = as_constants(problem)
        state = initial_state(constants, as_limits(tol, max_iterations), symmetric=False)
        solution = solution_of(constants, run(step, constants, state, "sinkhorn", progress))
        result = make_result(problem, solution)
        failures[Failure.OVERFLOW] = ~are_finite(result.cost, result.f, result.g)
        return report("sinkhorn", result, failures, {"sinkhorn": solution.control})


class State(NamedTuple):
    """The state of Sinkhorn's algorithm between two steps."""

    f: Array
    g: Array | None  # None in a symmetric solve, where `g` is `f`.
    best_f: Array  # The c-transform of `g`. It gives both this step's marginal error and the next step's update.
    sides_are_equal: Array
    control: Control


def as_constants(problem: Problem) -> Problem:
    """Return the problem as the steps take it: cut off from differentiation, and with its log-weights stored."""
    problem = lax.stop_gradient(problem)
    a, b = (side._replace(stored_log_weights=_jitted_safe_log(side.weights)) for side in (problem.a, problem.b))
    return problem._replace(a=a, b=b)


@jax.jit(static_argnames="symmetric")
def initial_state(problem: Problem, limits: Limits, symmetric: bool) -> State:
    """Return the first state for `step`, or for `symmetric_step` if `symmetric` is true.

    The annealing starts at the sum of the two sides' second moments, which is about the mean squared distance between
    their points. Equal measures converge quickly at any epsilon, so they are not annealed.
    """
    a, b = problem.a, problem.b
    equal = jnp.ones_like(problem.epsilon, bool) if symmetric else are_equal(a, b)
    first_epsilon = jnp.where(equal, 0, sum(s.support.second_moment(s.weights / s.weights.max()) for s in (a, b)))
    f = jnp.zeros_like(a.weights)
    g = None if symmetric else jnp.zeros_like(b.weights)
    return State(f, g, f, equal, initial_control(lax.stop_gradient(limits), first_epsilon, problem.epsilon))


def step(problem: Problem, state: State) -> State:
    """Update `f` and then `g`, in two passes over the pairs of points."""
    f, g, best_f, equal, control = state
    assert g is not None
    problem = problem._replace(epsilon=control.annealed(problem.epsilon))
    scale = problem.epsilon * problem.damping
    # Equal measures take the symmetric update. It is much faster for them, and it makes their divergence exactly 0.
    f = jnp.where(equal, _symmetric_update(problem, state), over_relax(f, best_f, control.omega, scale))
    if problem.rho is not None:
        shift = jnp.where(equal, 0, _optimal_translation(problem, f, g))
        f, g = f + shift, g - shift
    best_g = problem.transposed.c_transform(f)
    g = over_relax(g, best_g, control.omega, scale)
    if f.shape == g.shape:
        g = jnp.where(equal, f, g)
    best_f = problem.c_transform(g)
    error_a, size_a = _error_on_a(problem, f, best_f)
    error_b, size_b = _error_on_a(problem.transposed, g, best_g)
    return State(f, g, best_f, equal, control.updated(error_a + error_b, size_a + size_b))


def symmetric_step(problem: Problem, state: State) -> State:
    """Update the single potential of a problem from a measure to itself, in one pass over the pairs of points."""
    f = _symmetric_update(problem, state)
    best_f = problem.c_transform(f)
    error, size = _error_on_a(problem, f, best_f)
    return State(f, None, best_f, state.sides_are_equal, state.control.updated(2 * error, 2 * size))


def _symmetric_update(problem: Problem, state: State) -> Array:
    """Return a weighted average of `f` and its c-transform, for a problem from a measure to itself.

    The averaging is from Feydy et al., "Interpolating between optimal transport and MMD" (2019). The weights follow
    from the Jacobian of the c-transform, whose eigenvalues lie in [-damping, 0]. Iteration 0 only computes `best_f`.
    Iteration 1 cancels the error at the lower end of that interval, where most of it is. Later iterations centre the
    interval on 0, so that each divides the error by at least 3.
    """
    kept = problem.damping / (problem.damping + jnp.where(state.control.iteration > 1, 2, 1).astype(state.f.dtype))
    return state.best_f + kept * (state.f - state.best_f)


def _optimal_translation(problem: Problem, f: Array, g: Array) -> Array:
    """Return the constant `c` for which `f + c` and `g - c` maximise an unbalanced dual objective.

    Plain steps would remove only about the fraction `epsilon / rho` of this error at a time. The remedy is from
    Séjourné, Vialard and Peyré, "Faster unbalanced optimal transport" (2022).
    """
    assert problem.rho is not None
    log_mass_a = jax.nn.logsumexp(problem.a.log_weights - f / problem.rho)
    log_mass_b = jax.nn.logsumexp(problem.b.log_weights - g / problem.rho)
    return problem.rho / 2 * (log_mass_a - log_mass_b)


def _error_on_a(problem: Problem, f: Array, best_f: Array) -> tuple[Array, Array]:
    """Return the `marginal_error` on `a`, relative to the mass of the plan."""
    a, rho = problem.a, problem.rho
    wanted = a.weights if rho is None else jax.nn.softmax(a.log_weights - f / rho, axis=None)
    return marginal_error(wanted, f, best_f, problem.epsilon * problem.damping)


@jax.jit
def solution_of(problem: Problem, state: State) -> Solution:
    """Read the potentials and the dual objective from the last state, with no pass over the pairs of points."""
    f = state.best_f
    g = state.f if state.g is None else state.g
    if f.shape == g.shape:
        # Equal measures must get equal potentials. This weighted mean of `f` and `g` has the same dual objective as
        # they do, to first order in their difference.
        mean = f + problem.damping / (1 + problem.damping) * (g - f)
        f, g = jnp.where(state.sides_are_equal, mean, f), jnp.where(state.sides_are_equal, mean, g)
    value = problem.marginal_terms(f, g)
    if problem.rho is not None:
        value -= problem.epsilon * jnp.sum(problem.marginal(f))
    return Solution(f, g, value, state.control)


def are_equal(a: Side, b: Side) -> Array:
    """Return whether two sides have exactly the same weights, and the same positions relative to their centres."""
    pairs = zip(jax.tree.leaves((a.support, a.weights)), jax.tree.leaves((b.support, b.weights)), strict=True)
    return jax.tree.reduce(jnp.logical_and, [jnp.array_equal(x, y) for x, y in pairs])
