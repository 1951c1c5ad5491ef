"""Sinkhorn's iteration in the log domain, as a state and a pure step. Nothing here is differentiated."""

import functools
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from densor.transport import driver
from densor.transport.pace import Limits, Pace, first_pace, misfit, relax
from densor.transport.problem import Problem, Side, log_of

_logs = jax.jit(log_of)


class State(NamedTuple):
    f: Array
    g: Array | None  # None if the two sides are known to be one
    best_f: Array  # for this g: it gives the marginal error now, and the update in the next step
    alike: Array  # whether the two sides are equal
    pace: Pace


class Solution(NamedTuple):
    f: Array
    g: Array
    value: Array  # the dual objective, less epsilon times the product of the masses if unbalanced
    pace: Pace


def solve(problem: Problem, limits: Limits, name: str, progress: bool | None) -> Solution:
    problem = as_constants(problem)
    return finish(problem, driver.run(step, problem, start(problem, limits, False), name, progress))


def as_constants(problem: Problem) -> Problem:
    """The problem as the steps take it: cut off from differentiation, and with the logarithms of its weights."""
    problem = lax.stop_gradient(problem)
    a, b = (side._replace(logs=_logs(side.weights)) for side in (problem.a, problem.b))
    return problem._replace(a=a, b=b)


@jax.jit(static_argnums=2)
def start(problem: Problem, limits: Limits, symmetric: bool) -> State:
    """The first state for `step`, or for `symmetric_step` if the two sides are known to be one."""
    a, b = problem.a, problem.b
    alike = jnp.ones_like(problem.epsilon, bool) if symmetric else are_equal(a, b)
    spread = jnp.where(alike, 0, sum(side.support.spread(side.weights / side.weights.max()) for side in (a, b)))
    f, g = jnp.zeros_like(a.weights), None if symmetric else jnp.zeros_like(b.weights)
    return State(f, g, f, alike, first_pace(lax.stop_gradient(limits), spread, problem.epsilon))


def step(problem: Problem, state: State) -> State:
    f, g, best_f, alike, pace = state
    assert g is not None
    problem = problem._replace(epsilon=pace.anneal(problem.epsilon))
    scale = problem.epsilon * problem.damping
    # Equal measures take the symmetric step: it is much faster for them, and makes their divergence exactly 0.
    f = jnp.where(alike, _averaged(problem, state), relax(f, best_f, pace.omega, scale))
    if problem.rho is not None:
        shift = jnp.where(alike, 0, _best_shift(problem, f, g))
        f, g = f + shift, g - shift
    best_g = problem.flipped.best_f(f)
    g = relax(g, best_g, pace.omega, scale)
    if f.shape == g.shape:
        g = jnp.where(alike, f, g)
    best_f = problem.best_f(g)
    (error_a, size_a), (error_b, size_b) = _misfit(problem, f, best_f), _misfit(problem.flipped, g, best_g)
    return State(f, g, best_f, alike, pace.after(error_a + error_b, size_a + size_b))


def symmetric_step(problem: Problem, state: State) -> State:
    f = _averaged(problem, state)
    best_f = problem.best_f(f)
    error, size = _misfit(problem, f, best_f)
    return State(f, None, best_f, state.alike, state.pace.after(2 * error, 2 * size))


def _averaged(problem: Problem, state: State) -> Array:
    """The symmetric update of Feydy et al., "Interpolating between optimal transport and MMD" (2019).

    The Jacobian of `best_f` has its eigenvalues in [-damping, 0]. The first real update removes the error at the lower
    end, where most of it is, and the later ones centre that interval on 0, so they divide the error by 3.
    """
    kept = problem.damping / (problem.damping + jnp.where(state.pace.iteration > 1, 2, 1).astype(state.f.dtype))
    return state.best_f + kept * (state.f - state.best_f)


def _best_shift(problem: Problem, f: Array, g: Array) -> Array:
    """The constant to move from g to f, which plain steps find only at the rate epsilon / rho.

    From Séjourné, Vialard and Peyré, "Faster unbalanced optimal transport" (2022).
    """
    assert problem.rho is not None
    mass_a = jax.nn.logsumexp(problem.a.log_weights - f / problem.rho)
    mass_b = jax.nn.logsumexp(problem.b.log_weights - g / problem.rho)
    return problem.rho / 2 * (mass_a - mass_b)


def _misfit(problem: Problem, f: Array, best_f: Array) -> tuple[Array, Array]:
    a, rho = problem.a, problem.rho
    wanted = a.weights if rho is None else jax.nn.softmax(a.log_weights - f / rho, axis=None)
    return misfit(wanted, f, best_f, problem.epsilon * problem.damping)


@jax.jit
def finish(problem: Problem, state: State) -> Solution:
    """Read the potentials and the dual objective off the last state, with no pass over the pairs."""
    f, g = state.best_f, state.f if state.g is None else state.g
    if f.shape == g.shape:
        # For equal measures, this mean of the two has the same dual objective to first order in their difference.
        mean = f + problem.damping / (1 + problem.damping) * (g - f)
        f, g = jnp.where(state.alike, mean, f), jnp.where(state.alike, mean, g)
    value = problem.gains(f, g)
    if problem.rho is not None:
        value -= problem.epsilon * jnp.sum(problem.marginal(f))
    return Solution(f, g, value, state.pace)


def are_equal(a: Side, b: Side) -> Array:
    pairs = zip(jax.tree.leaves((a.support, a.weights)), jax.tree.leaves((b.support, b.weights)), strict=True)
    return functools.reduce(operator.and_, (jnp.array_equal(x, y) for x, y in pairs))
