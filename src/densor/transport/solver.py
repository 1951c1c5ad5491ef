"""Sinkhorn's algorithm in the log domain, and the public function `sinkhorn`.

The algorithm is block coordinate ascent on the dual objective in `dual.py` (Peyré and Cuturi, "Computational Optimal
Transport", 2019). The unknowns are two potentials, `f` on the measure `a` and `g` on `b`. Each step replaces `f` by the
soft c-transform of `g`, which is the best `f` for that `g`, and then replaces `g` by the best `g` for the new `f`. A
c-transform is a sum over all pairs of points, and such a *pass over the pairs* is the unit of work. The objective is
smooth and concave, so the steps converge to its maximum. Working with the potentials and not with their exponentials
avoids underflow when epsilon is small.

Besides the annealing and over-relaxation of `iteration.py`, two cases have a faster update of their own: equal measures
(`_symmetric_update`) and unbalanced problems (`_optimal_translation`), which are those that have a `rho`. The measures
are compared after `dual.py` has centred them. In a balanced problem it moves each measure's own centre of mass to the
origin, so a shifted copy of a measure can count as equal to it.

The inputs of the steps go through `stop_gradient`, and `derivatives.py` differentiates their solution afterwards.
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
            number, the problem is unbalanced: the masses are kept, and the cost gains the penalty
            `rho * KL(marginal | measure)` for each of the two measures.
        tol: The solve stops when the L1 error of the plan's marginals, relative to the plan's mass, is at most this.
            With 0, all `max_iterations` run, and there is no warning about convergence.
        max_iterations: The limit on the number of iterations, including the first few, which use a larger epsilon.
        progress: Whether to show a progress bar. By default, a long solve shows one in a terminal or a notebook. There
            is no bar under `jit`.

    >>> from densor.transport import Grid
    >>> r = sinkhorn(Grid([1, 0, 0]), Grid([0, 1, 1]), epsilon=0.1)
    >>> round(float(r.cost), 4), bool(r.converged)
    (2.5, True)
    """
    with jax.transfer_guard("allow"):  # The options are copied to the device, and the progress is read back from it.
        problem, failures = as_problem(a, b, epsilon, rho)
        constants = as_constants(problem).with_stored_distances
        state = initial_state(constants, as_limits(tol, max_iterations), symmetric=False)
        solution = solution_of(constants, run(step, constants, state, "sinkhorn", progress))
        result = make_result(problem, solution)
        failures[Failure.OVERFLOW] = ~are_finite(result.cost, result.f, result.g)
        return report("sinkhorn", result, failures, {"sinkhorn": solution.control})


class State(NamedTuple):
    """The state of Sinkhorn's algorithm between two steps."""

    f: Array
    g: Array | None  # None under `symmetric_step`, where `g` is `f`.
    best_f: Array  # The c-transform of `g`. It gives both this step's marginal error and the next step's update.
    sides_are_equal: Array  # Whether the two measures are equal after centring (see `are_equal`).
    control: Control


def as_constants(problem: Problem) -> Problem:
    """Prepare a problem for the steps: stop its gradients, and store the logs of its weights for all steps to reuse."""
    problem = lax.stop_gradient(problem)
    a, b = (side._replace(stored_log_weights=_jitted_safe_log(side.weights)) for side in (problem.a, problem.b))
    return problem._replace(a=a, b=b)


@jax.jit(static_argnames="symmetric")
def initial_state(problem: Problem, limits: Limits, symmetric: bool) -> State:
    """Return the first state for `step`, or for `symmetric_step` if `symmetric` is true.

    The first epsilon of the annealing is the sum of the two measures' second moments. The measures are centred, so this
    is about the mean squared distance from a point of one to a point of the other. A solve between equal measures
    converges quickly at any epsilon, so it is not annealed.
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
    # Equal measures take the symmetric update, which converges much faster for them. It also means that the three
    # solves of `divergence` (`a` to `b`, `a` to `a` and `b` to `b`) take the same steps, so that the divergence between
    # equal measures is exactly 0.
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

    The averaging is from Feydy et al., "Interpolating between optimal transport and MMD" (2019). The weight `w` of `f`
    follows from the Jacobian of the c-transform. Its eigenvalues lie in [-damping, 0], where `damping` is 1 in a
    balanced problem and `rho / (rho + epsilon)` otherwise. Near the solution, one update multiplies the error along an
    eigenvector with eigenvalue `e` by the factor `w + (1 - w) * e`.

    - In iteration 0, `f` and `best_f` are both still 0, so `w` has no effect.
    - In iteration 1, most of the error is along eigenvectors with `e` near -damping, so `w` makes their factor 0.
    - After that, `w` makes the factors at the two ends of the interval equal and opposite. Every factor then lies in
      [-1/3, 1/3], so each iteration divides the error by at least 3.
    """
    w = problem.damping / (problem.damping + jnp.where(state.control.iteration > 1, 2, 1).astype(state.f.dtype))
    return state.best_f + w * (state.f - state.best_f)


def _optimal_translation(problem: Problem, f: Array, g: Array) -> Array:
    """Return the constant `c` for which `f + c` and `g - c` maximise an unbalanced dual objective.

    Without this translation, the steps would find `c` slowly: each would cover only a fraction of the remaining
    distance, of the order of `epsilon / rho`. The remedy is from Séjourné, Vialard and Peyré, "Faster unbalanced
    optimal transport" (2022).
    """
    assert problem.rho is not None
    log_mass_a = jax.nn.logsumexp(problem.a.log_weights - f / problem.rho)
    log_mass_b = jax.nn.logsumexp(problem.b.log_weights - g / problem.rho)
    return problem.rho / 2 * (log_mass_a - log_mass_b)


def _error_on_a(problem: Problem, f: Array, best_f: Array) -> tuple[Array, Array]:
    """Return the L1 error of the plan's marginal on `a`, and the second result of `iteration.marginal_error`.

    At the solution, that marginal is `a` if the problem is balanced, and `a * exp(-f / rho)` otherwise. The error is
    measured against this wanted marginal, and is relative to its mass.
    """
    a, rho = problem.a, problem.rho
    wanted = a.weights if rho is None else jax.nn.softmax(a.log_weights - f / rho, axis=None)
    return marginal_error(wanted, f, best_f, problem.epsilon * problem.damping)


@jax.jit
def solution_of(problem: Problem, state: State) -> Solution:
    """Read the potentials and the dual objective from the last state, with no pass over the pairs of points."""
    f = state.best_f
    g = state.f if state.g is None else state.g
    if f.shape == g.shape:
        # Equal measures must get equal potentials, so both are replaced by a weighted mean of `f` and `g`. With the
        # weights 1 for `f` and `damping` for `g`, the replacement leaves `value` below unchanged to first order in
        # `g - f`.
        mean = f + problem.damping / (1 + problem.damping) * (g - f)
        f, g = jnp.where(state.sides_are_equal, mean, f), jnp.where(state.sides_are_equal, mean, g)
    value = problem.marginal_terms(f, g)
    if problem.rho is not None:
        value -= problem.epsilon * jnp.sum(problem.marginal(f))
    return Solution(f, g, value, state.control)


def are_equal(a: Side, b: Side) -> Array:
    """Return whether two measures have exactly the same weights, and the same positions relative to their centres."""
    pairs = zip(jax.tree.leaves((a.support, a.weights)), jax.tree.leaves((b.support, b.weights)), strict=True)
    return jax.tree.reduce(jnp.logical_and, [jnp.array_equal(x, y) for x, y in pairs])
