"""The derivatives of a solution, by implicit differentiation. No iteration of the solver is ever differentiated.

`potentials` and `dual_value` only return fields of a finished `Solution`, which has no derivatives. Their JVP rules say
how those fields depend on the problem. `dual.py` defines the potentials `f` and `g`, the dual objective, and the
c-transform, which gives the best `f` for a `g` or the best `g` for an `f`.

- The potentials are a fixed point of the two c-transforms. By the implicit function theorem, their tangents solve a
  linear system. The system is self-adjoint and positive definite, so the method of conjugate gradients solves it.
- The dual value is a maximum over the potentials. By the envelope theorem, its derivative is that of the dual objective
  with the potentials held fixed. The gradient of a cost therefore needs no linear solve.

Both rules get the potentials by calling `potentials`. When JAX differentiates a rule, it thus applies the rule of
`potentials` in turn, and so derivatives of every order are right.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from densor._common.control_flow import while_loop
from densor.transport.dual import Problem, Solution
from densor.transport.iteration import Limits

LinearMap = Callable[[Array], Array]
Arguments = tuple[Problem, Solution]  # The arguments of the two functions that have a JVP rule.
Potentials = tuple[Array, Array]
Input = TypeVar("Input")
Output = TypeVar("Output")

# Conjugate gradients may take this many steps even if `max_iterations` is smaller, because a good starting point can
# make the Sinkhorn iteration short without helping the linear solve. The number was chosen by hand. With a larger one,
# a linear solve that cannot converge takes longer to return NaN.
_MIN_CG_STEP_LIMIT = 500


@jax.custom_jvp
def potentials(problem: Problem, solution: Solution) -> Potentials:
    """Return the solution's `f` and `g` as differentiable functions of `problem`.

    If the problem is balanced, their tangents are determined only up to a constant that is added to one and subtracted
    from the other.
    """
    return solution.f, solution.g


@jax.custom_jvp
def dual_value(problem: Problem, solution: Solution) -> Array:
    """Return `solution.value` as a differentiable function of `problem`."""
    return solution.value


def row_means(problem: Problem, g: Array) -> LinearMap:
    """Return the linear map that averages values on `b` over each row of the plan.

    The plan has a row for each point of the measure `a`, and a column for each point of `b`. The tangent of a logsumexp
    is a mean weighted by the softmax of its terms, and here that softmax is a row of the plan, scaled to sum to 1.
    """
    return jax.linearize(problem.apply_log_kernel, problem.logits(g))[1]


def _potentials_jvp(primals: Arguments, tangents: Arguments) -> tuple[Potentials, Potentials]:
    """Differentiate the fixed point of the two c-transforms.

    Let `p` and `q` be the tangents of the c-transforms with the potentials held fixed. Let `rows` and `columns` average
    over each row and each column of the plan. The `damping` of a measure is 1 if its marginal must be exact, and
    otherwise `rho / (rho + epsilon)`. The potentials' tangents satisfy `df = p - damping_a * rows(dg)` and `dg = q -
    damping_b * columns(df)`. Eliminating `df` leaves one system for `dg`. Its operator is self-adjoint in the inner
    product that is weighted by `marginal`, the plan's column sums scaled to add up to 1.
    """
    problem, solution = primals
    problem_tangent, _ = tangents
    f, g = potentials(problem, solution)
    p, q = _tangent(lambda varied: (varied.c_transform(g), varied.transposed.c_transform(f)), problem, problem_tangent)
    rows, columns = row_means(problem, g), row_means(problem.transposed, f)
    damping_a, damping_b = problem.damping, problem.transposed.damping
    marginal = lax.stop_gradient(jax.nn.softmax(problem.transposed.log_row_sums(g, f), axis=None))

    def schur_complement(dg: Array) -> Array:
        product = dg - damping_a * damping_b * columns(rows(dg))
        # Averaging leaves a constant vector unchanged, so in a balanced problem that vector has eigenvalue 0. Adding
        # the weighted mean of `dg` changes that eigenvalue to 1, and leaves the others as they are.
        return product + jnp.sum(marginal * dg) if problem.rho is None else product

    dg = _solve_self_adjoint(schur_complement, q - damping_b * columns(p), marginal, solution.control.limits)
    df = p - damping_a * rows(dg)
    # The linear solve ignores points of weight 0. Substituting `df` back gives their entries of `dg` too.
    return (f, g), (df, q - damping_b * columns(df))


def _dual_value_jvp(primals: Arguments, tangents: Arguments) -> tuple[Array, Array]:
    """Differentiate the dual objective with the potentials held fixed, as the envelope theorem allows."""
    problem, solution = primals
    change, _ = tangents  # `change` is the tangent of `problem`.
    f, g = potentials(problem, solution)

    def dual_objective(all_but_weights: tuple) -> Array:
        x, y, epsilon, rho, cost = all_but_weights
        varied = Problem(problem.a._replace(support=x), problem.b._replace(support=y), epsilon, rho, cost=cost)
        mass = jnp.sum(jnp.exp(varied.log_row_sums(f, g)))
        return varied.marginal_terms(f, g) - epsilon * (mass - 1 if rho is None else mass)

    parts = ((p.a.support, p.b.support, p.epsilon, p.rho, p.cost) for p in (problem, change))
    tangent = _tangent(dual_objective, *parts)
    # The derivative with respect to the weights is written by hand. For one point it is the `m(f)` of `dual.py`, minus
    # epsilon times the ratio of the plan's marginal to the weight. In a balanced problem that ratio is 1 everywhere and
    # the weights always sum to 1, so the second part adds up to 0 and is left out. This form needs no sum over the
    # pairs of points. It is also right at a weight of 0, where automatic differentiation would go through the log of
    # the weight.
    for oriented, potential, d_weights in ((problem, f, change.a.weights), (problem.transposed, g, change.b.weights)):
        if not isinstance(d_weights, SymbolicZero):
            entropic = 0 if problem.rho is None else problem.epsilon * oriented.marginal_ratio(potential)
            tangent += jnp.sum(d_weights * (oriented.unit_value(potential) - entropic))
    return dual_value(problem, solution), tangent


potentials.defjvp(_potentials_jvp, symbolic_zeros=True)
dual_value.defjvp(_dual_value_jvp, symbolic_zeros=True)


def _tangent(function: Callable[[Input], Output], primal: Input, tangent: Input) -> Output:
    """Return the tangent of `function(primal)`, and do no work for the leaves whose tangents are symbolic zeros."""
    leaves, structure = jax.tree.flatten(primal)
    nonzero = {n: leaf for n, leaf in enumerate(jax.tree.leaves(tangent)) if not isinstance(leaf, SymbolicZero)}
    if not nonzero:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(function, primal))

    def of_varied_leaves(varied: dict[int, Array]) -> Output:
        return function(jax.tree.unflatten(structure, [varied.get(n, leaf) for n, leaf in enumerate(leaves)]))

    return jax.jvp(of_varied_leaves, ({n: leaves[n] for n in nonzero},), (nonzero,))[1]


def _solve_self_adjoint(operator: LinearMap, rhs: Array, weights: Array, limits: Limits) -> Array:
    """Solve `operator(x) = rhs` on the entries where `weights` is above 0, in a way that JAX can differentiate.

    The operator must be self-adjoint in the inner product `sum(weights * u * v)`, with its eigenvalues in (0, 1]. Its
    transpose is then `weights * operator(x / weights)`, so the same solver serves forward and reverse mode.
    """

    def solve(matvec: LinearMap, b: Array) -> Array:
        return _conjugate_gradients(matvec, b, weights, limits)

    def solve_transposed(_: LinearMap, b: Array) -> Array:
        return weights * solve(operator, jnp.where(weights > 0, b / weights, 0))

    return lax.custom_linear_solve(operator, rhs, solve, solve_transposed)


class _CGState(NamedTuple):
    x: Array
    residual: Array
    direction: Array
    squared_norm: Array  # The squared norm of the residual.
    steps: Array


def _conjugate_gradients(operator: LinearMap, rhs: Array, weights: Array, limits: Limits) -> Array:
    """Solve `operator(x) = rhs` by the method of Hestenes and Stiefel (1952), or return NaN if the steps run out.

    The solve stops at a relative residual of `tol / 10`. With `tol=0` it stops at 1e-4, as it would at the default
    `tol`. It never aims below 8 times the machine precision.
    """

    def dot(u: Array, v: Array) -> Array:
        return jnp.sum(weights * u * v)

    rounding = 8 * float(jnp.finfo(rhs.dtype).eps)
    # The right-hand side is rescaled so that its squared norm does not underflow.
    scale = jnp.maximum(jnp.max(weights * jnp.abs(rhs)), jnp.finfo(rhs.dtype).tiny)
    rhs = jnp.where(weights > 0, rhs / scale, 0)
    threshold = jnp.maximum(jnp.where(limits.tol > 0, limits.tol / 10, 1e-4), rounding) ** 2 * dot(rhs, rhs)

    def step(state: _CGState) -> _CGState:
        # A plan that is nearly block diagonal gives eigenvalues below the rounding error. Adding a small multiple of
        # the identity keeps those eigenvalues from amplifying noise.
        product = operator(state.direction) + rounding * state.direction
        step_size = state.squared_norm / dot(state.direction, product)
        residual = jnp.where(weights > 0, state.residual - step_size * product, 0)
        squared_norm = dot(residual, residual)
        direction = residual + squared_norm / state.squared_norm * state.direction
        return _CGState(state.x + step_size * state.direction, residual, direction, squared_norm, state.steps + 1)

    max_steps = jnp.maximum(limits.max_iterations, _MIN_CG_STEP_LIMIT)
    first = _CGState(jnp.zeros_like(rhs), rhs, rhs, dot(rhs, rhs), jnp.zeros_like(scale, np.int32))
    last = while_loop(lambda s: (s.squared_norm > threshold) & (s.steps < max_steps), step, first, weights)
    return jnp.where(last.squared_norm <= threshold, scale * last.x, np.nan)
