"""Derivatives of a solution, attached after the solve: no iteration is ever differentiated.

Each rule is written in terms of `potentials`, which has a rule of its own, so derivatives of every order are right.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from densor.transport.linear import solve_self_adjoint
from densor.transport.problem import Problem
from densor.transport.solver import Solution


@jax.custom_jvp
def potentials(problem: Problem, solution: Solution) -> tuple[Array, Array]:
    """`f` and `g`. If the problem is balanced, their tangents are known only up to opposite constants."""
    return solution.f, solution.g


@jax.custom_jvp
def optimum(problem: Problem, solution: Solution) -> Array:
    """`solution.value`."""
    return solution.value


def row_means(problem: Problem, g: Array) -> Callable[[Array], Array]:
    """The linear map that averages values on `b` over each row of the plan."""
    return jax.linearize(problem.log_sum, problem.logits(g))[1]


def _potentials_jvp(primals: tuple[Problem, Solution], tangents: tuple[Problem, Solution]) -> tuple[Any, Any]:
    """Differentiate the fixed point: `df = p - rows(dg)` and `dg = q - columns(df)`, and eliminate `df`."""
    problem, solution = primals
    f, g = potentials(problem, solution)
    p, q = _tangent(lambda moved: (moved.best_f(g), moved.flipped.best_f(f)), problem, tangents[0])
    rows, columns, damping = row_means(problem, g), row_means(problem.flipped, f), problem.damping
    marginal = lax.stop_gradient(jax.nn.softmax(problem.flipped.log_marginal(g, f), axis=None))

    def operator(dg: Array) -> Array:
        image = dg - damping**2 * columns(rows(dg))
        # A balanced problem leaves a constant free. This gives it the eigenvalue 1 in place of 0.
        return image + jnp.sum(marginal * dg) if problem.rho is None else image

    dg = solve_self_adjoint(operator, q - damping * columns(p), marginal, solution.pace.limits)
    df = p - damping * rows(dg)
    # The solve ignores points of no weight, and this last substitution fills them in.
    return (f, g), (df, q - damping * columns(df))


def _optimum_jvp(primals: tuple[Problem, Solution], tangents: tuple[Problem, Solution]) -> tuple[Array, Array]:
    """The envelope theorem: differentiate the dual objective with the potentials held."""
    (problem, solution), change = primals, tangents[0]
    f, g = potentials(problem, solution)

    def dual(parts: tuple) -> Array:
        x, y, epsilon, rho = parts
        moved = Problem(problem.a._replace(support=x), problem.b._replace(support=y), epsilon, rho)
        mass = jnp.sum(jnp.exp(moved.log_marginal(f, g)))
        return moved.gains(f, g) - epsilon * (mass - 1 if rho is None else mass)

    slope = _tangent(dual, *((p.a.support, p.b.support, p.epsilon, p.rho) for p in (problem, change)))
    # The weights' part needs no pass over the pairs, and in this form it is right at a weight of 0.
    for facing, potential, weights in ((problem, f, change.a.weights), (problem.flipped, g, change.b.weights)):
        if not isinstance(weights, SymbolicZero):
            entropic = 0 if problem.rho is None else problem.epsilon * facing.share(potential)
            slope += jnp.sum(weights * (facing.gain(potential) - entropic))
    return optimum(problem, solution), slope


def _tangent(function: Callable[[Any], Any], primal: Any, tangent: Any) -> Any:
    """The tangent of `function(primal)`, with no work for the leaves that do not move."""
    leaves, structure = jax.tree.flatten(primal)
    moving = {n: leaf for n, leaf in enumerate(jax.tree.leaves(tangent)) if not isinstance(leaf, SymbolicZero)}
    if not moving:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(function, primal))

    def of_moving(values: dict[int, Array]) -> Any:
        return function(jax.tree.unflatten(structure, [values.get(n, leaf) for n, leaf in enumerate(leaves)]))

    return jax.jvp(of_moving, ({n: leaves[n] for n in moving},), (moving,))[1]


potentials.defjvp(_potentials_jvp, symbolic_zeros=True)
optimum.defjvp(_optimum_jvp, symbolic_zeros=True)
