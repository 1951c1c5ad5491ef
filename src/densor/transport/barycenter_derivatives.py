"""The first derivatives of a barycentre, by implicit differentiation, with a check of their accuracy.

`barycenter_iteration.py` defines the terms. The unknowns are `h_k = log(d) + g_k / epsilon`, whose weighted mean is
`log(d)`. At the fixed point, the second marginal of each plan equals `d * K(d)`, except in cells where `d` is 0. The
tangents of the `h_k` solve the linearisation of those equations. As in an interior-point method, the *slack*
`|log(K(d) / m)|` is added to the diagonal for `log(d)`. It is nearly 0 in a cell that has mass, and it keeps a cell
empty if the iteration was emptying it.

The system is symmetric. It is positive definite in the `g_k` and negative definite in `log(d)`, because the fixed point
is a saddle, and conjugate gradients can break down on it. Reversing the sign of the second part gives a matrix that is
not symmetric, but whose symmetric part is positive definite. Orthomin(1) converges for any such matrix, as Eisenstat,
Elman and Schultz show in "Variational iterative methods for nonsymmetric systems of linear equations" (1983).

The system contains the deconvolution, so a small residual does not imply a small error. Every derivative is therefore
computed twice, the second time with more slack and a looser solve. The slack is as large as the error of the fixed
point, so the difference between the two results is an estimate of their error. Where a cell is about to fill or to
empty there is no derivative, and the two results differ there too. If the estimate is too large, the derivative is NaN
and a warning says so.
"""

from collections.abc import Callable
from typing import NamedTuple, NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from densor._common.control_flow import while_loop
from densor._common.errors import DensorWarning
from densor._common.jax_compat import vary_like
from densor._common.raising import warn_if
from densor.transport.barycenter_iteration import Problem
from densor.transport.iteration import Control

LinearMap = Callable[[Array], Array]
Tree = TypeVar("Tree")
# This maps the names of some fields of a `Problem` to their tangents or cotangents. Those of `spacing` and `epsilon`
# refer to their logs, so that all are free of units.
Changes = dict[str, Array]

_LOGARITHMIC_FIELDS = ("spacing", "epsilon")
# With `tol=0`, derivatives are held to the accuracy that the default `tol` asks for.
_DEFAULT_TOL = 1e-3
# A linear solve may take this many steps even if `max_iterations` is smaller.
_MIN_STEP_LIMIT = 500
# The second, rough solve multiplies the slack and the allowed residual by these factors. In tests against finite
# differences on noise, Gaussians and discs, a factor of 2 on the slack underestimated the error, and one of 10 refused
# accurate derivatives.
_ROUGH_FACTORS = (4, 10)


class Solution(NamedTuple):
    """The end of a solve. It has no derivatives."""

    density: Array
    g: Array
    log_d: Array
    converged: Array
    control: Control


@jax.custom_jvp
def density_of(problem: Problem, solution: Solution) -> Array:
    """Return `solution.density` as a differentiable function of `problem`."""
    return solution.density


def _density_jvp(primals: tuple[Problem, Solution], tangents: tuple[Problem, Solution]) -> tuple[Array, Array]:
    problem, solution = _differentiable_once(primals)
    # The barycentre does not depend on `centres`.
    varied = {name: x for name, x in tangents[0]._asdict().items() if not isinstance(x, SymbolicZero)}
    varied.pop("centres", None)
    if not varied:
        return solution.density, jnp.zeros_like(solution.density)
    return solution.density, _density_tangent(problem, solution, varied)


density_of.defjvp(_density_jvp, symbolic_zeros=True)


@jax.custom_jvp
def _differentiable_once(primals: Tree) -> Tree:
    """Return the arguments of a JVP rule unchanged, but raise if JAX differentiates that rule."""
    return primals


@_differentiable_once.defjvp
def _refuse_second_derivative(*_: object) -> NoReturn:
    raise NotImplementedError(
        "`barycenter` has only first derivatives. For the curvature of a loss, form a Gauss-Newton matrix from "
        "jax.jacfwd of the density."
    )


@jax.jit
def _density_tangent(problem: Problem, solution: Solution, tangents: dict[str, Array]) -> Array:
    """Return the density's tangent, as a linear function of the `tangents` of the problem's fields."""
    problem, solution, tangents = vary_like((problem, solution, tangents))
    changes = {name: x / getattr(problem, name) if name in _LOGARITHMIC_FIELDS else x for name, x in tangents.items()}
    jacobian = _Jacobian(problem, solution, tuple(changes))
    # The checks of accuracy are not linear, so JAX cannot transpose them. `custom_linear_solve` is the one operation
    # that accepts a linear map together with its transpose and can also be batched. The map must be square, so it acts
    # on pairs. Its argument `matvec` is a placeholder, which only second derivatives would use. jax 0.10 transposes the
    # operation only if every leaf depends on a tangent, and adding `zero` makes each do so.
    zero = 0 * sum(x.ravel()[0] for x in changes.values())
    return lax.custom_linear_solve(
        lambda pair: pair,
        jax.tree.map(lambda x: x + zero, (changes, jnp.zeros_like(solution.density))),
        solve=lambda _, pair: (pair[0], pair[1] + jacobian.forward(pair[0])),
        transpose_solve=lambda _, pair: (jax.tree.map(jnp.add, pair[0], jacobian.backward(pair[1])), pair[1]),
    )[1]


class _Jacobian:
    """The derivative of the density by the fields `names` of the problem."""

    def __init__(self, problem: Problem, solution: Solution, names: tuple[str, ...]) -> None:
        self.problem, self.solution = problem, solution
        self.no_changes = {name: jnp.zeros_like(getattr(problem, name)) for name in names}
        limits, self.rounding = solution.control.limits, solution.control.resolution
        self.tol = jnp.where(limits.tol > 0, limits.tol, _DEFAULT_TOL)
        self.is_solved = jnp.where(limits.tol > 0, solution.converged, solution.control.error <= self.tol)
        self.max_steps = jnp.maximum(limits.max_iterations, _MIN_STEP_LIMIT)
        self.residual = jnp.maximum(self.tol / 100, 8 * float(jnp.finfo(self.tol.dtype).eps))

        self.g = solution.g / problem.epsilon
        self.h = solution.log_d[None] + self.g
        # The tangent of a logsumexp is a weighted mean. `round_trip` averages over the rows of each plan and then over
        # its columns, with the sign reversed. `self_mean` averages over the plan from the barycentre to itself.
        log_columns, self.round_trip = jax.linearize(problem.log_columns, self.h)
        log_blurred_d, self.self_mean = jax.linearize(problem.blur, solution.log_d)
        self.slack = jnp.abs(log_blurred_d - problem.mean(log_columns)) + self.rounding
        self.marginals, self.self_marginal = jnp.exp(self.h + log_columns), jnp.exp(solution.log_d + log_blurred_d)

    def forward(self, changes: Changes) -> Array:
        """Return the tangent of the density."""
        rhs, direct = self._at_fixed_unknowns(changes)
        tangent, rough = self._twice(lambda solve: self._normalise(direct + self._through_unknowns(solve(rhs))))
        error = jnp.abs(tangent - rough).sum()
        sizes = dict(changes)
        if "log_densities" in changes:
            error += self._erased_detail(changes["log_densities"])
            sizes["log_densities"] *= self.problem.weighted(jnp.exp(self.problem.log_densities))
        size = jnp.abs(tangent).sum() + sum(jnp.abs(x).sum() for x in sizes.values())
        return self._checked(tangent, error <= jnp.sqrt(self.tol) * size)

    def backward(self, cotangent: Array) -> Changes:
        """Return the cotangents of the fields. The linear system is symmetric, so it is its own transpose."""
        density = self.solution.density
        direct = density * (cotangent - jnp.sum(density * cotangent))
        (rhs,) = jax.linear_transpose(self._through_unknowns, self.h)(direct)
        pull_back = jax.linear_transpose(self._at_fixed_unknowns, self.no_changes)
        changes, rough = self._twice(lambda solve: pull_back((solve(rhs), direct))[0])
        is_accurate = [
            jnp.abs(x - rough[name]).sum() <= jnp.sqrt(self.tol) * (jnp.abs(x).sum() + jnp.abs(direct).sum())
            for name, x in changes.items()
        ]
        return self._checked(changes, jax.tree.reduce(jnp.logical_and, is_accurate))

    def _at_fixed_unknowns(self, changes: Changes) -> tuple[Array, Array]:
        """Return the system's right-hand side, and the tangent of the log density while the `h_k` are held fixed."""

        def logs(fields: dict[str, Array]) -> tuple[Array, Array]:
            varied = self.problem._replace(**fields)
            # The weighted mean of the `g_k` is 0, but it changes with the weights.
            log_d = self.solution.log_d + varied.mean(self.g)
            log_columns = varied.log_columns(self.h)
            return (log_d + varied.blur(log_d))[None] - log_columns, log_d + varied.mean(log_columns)

        fields = {name: getattr(self.problem, name) for name in changes}
        tangents = {name: x * fields[name] if name in _LOGARITHMIC_FIELDS else x for name, x in changes.items()}
        mismatch, direct = jax.linearize(logs, fields)[1](tangents)
        return self.problem.weighted(self.solution.density[None] * mismatch), direct

    def _through_unknowns(self, x: Array) -> Array:
        """Return the tangent of the log density for the tangent `x` of the `h_k`."""
        return self.problem.mean(x + self.round_trip(x))

    def _normalise(self, log_tangent: Array) -> Array:
        """Return the tangent of the density, whose mass stays 1, from that of its log."""
        density = self.solution.density
        return density * (log_tangent - jnp.sum(density * log_tangent))

    def _twice(self, derivative: Callable[[LinearMap], Tree]) -> tuple[Tree, Tree]:
        """Return `derivative(solve)` for the best solver of the linear system, and for a rougher one."""

        def attempt(factors: Array) -> Tree:
            return derivative(lambda rhs: self._solve(rhs, factors[0], factors[1] * self.residual))

        both = lax.map(attempt, np.array([(1, 1), _ROUGH_FACTORS], self.h.dtype))
        return jax.tree.map(lambda x: x[0], both), jax.tree.map(lambda x: x[1], both)

    def _solve(self, rhs: Array, slack_factor: Array, residual: Array) -> Array:
        """Return the tangents of the `h_k`.

        Each term of the system is multiplied by the marginal of its own plan. The marginals are equal only to within
        `tol`, and this choice keeps the system exactly symmetric.
        """
        problem, marginals, cells = self.problem, self.marginals, tuple(range(1, rhs.ndim))

        def operator(x: Array) -> Array:
            log_d = problem.mean(x)
            g = x - log_d[None]
            # A constant can move between `f_k` and `g_k`. Adding the mean of `g_k` removes that freedom.
            of_g = marginals * ((1 + slack_factor * self.rounding) * g + jnp.sum(marginals * g, cells, keepdims=True))
            of_d = self.self_marginal * (self.self_mean(log_d) + slack_factor * self.slack * log_d)
            return problem.weighted(of_g - (problem.mean(of_g) + of_d)[None] + marginals * self.round_trip(x))

        masses = problem.weighted(jnp.maximum(marginals.max(0), self.self_marginal)[None])
        # The preconditioner makes the module docstring's change of sign. It keeps the part of `x` that belongs to the
        # `g_k`, and multiplies the weighted mean, which belongs to `log(d)`, by -1/2. The half is the step size of the
        # iteration's own update of `log(d)`.
        return _orthomin(operator, rhs, masses, lambda x: x - 1.5 * problem.mean(x)[None], residual, self.max_steps)

    def _erased_detail(self, change: Array) -> Array:
        """Return the L1 size of the detail in a `change` of the log densities that the linear solve cannot recover.

        Detail that K erases is missing from the right-hand side, so both solves would agree in leaving it out. As in
        the trial run of `barycenter_iteration.py`, it is measured by blurring the change and deconvolving it again.
        """
        log_d = self.problem.own_log_d()
        log_m, average = jax.linearize(self.problem.blur, log_d)
        masses = self.problem.weighted(jnp.exp(log_d + log_m))
        slack = jnp.sum(self.solution.density * self.slack)

        def operator(x: Array) -> Array:
            return masses * (average(x) + slack * x)

        rhs = masses * average(change)
        recovered = _orthomin(operator, rhs, masses, lambda x: x, self.residual, self.max_steps)
        return jnp.sum(masses * jnp.abs(recovered - change))

    def _checked(self, derivative: Tree, is_accurate: Array) -> Tree:
        failed = ~(is_accurate & self.is_solved)
        derivative = jax.tree.map(lambda x: jnp.where(failed, np.nan, x), derivative)
        return warn_if(failed, derivative, _make_warning, self.tol)


def _make_warning(tol: np.ndarray) -> DensorWarning:
    or_float64 = ", or use float64" if tol.dtype == np.float32 else ""
    return DensorWarning(
        "A derivative of barycenter is NaN, because it could not be computed to a relative error of "
        f"{np.sqrt(tol.max()):.2g}, the square root of `tol`. Lower `epsilon` towards the squared spacing, or raise "
        f"`max_iterations`{or_float64}. For shapes with sharp edges a lower `tol` may help, or there may be no "
        "derivative."
    )


class _OrthominState(NamedTuple):
    x: Array
    residual: Array
    direction: Array
    image: Array  # The operator applied to `direction`.
    steps: Array


def _orthomin(
    operator: LinearMap, rhs: Array, masses: Array, signs: LinearMap, tolerance: Array, max_steps: Array
) -> Array:
    """Solve `operator(x) = rhs` to a relative residual of `tolerance`, or return NaN if the steps run out.

    Each step minimises the norm of the residual along the direction `signs(residual / masses)`, after the image of that
    direction has been made orthogonal to the previous image. Cells whose mass is near underflow are left out.
    """
    info = jnp.finfo(rhs.dtype)
    inverse_masses = jnp.where(masses > float(info.tiny / info.eps), 1 / masses, 0)

    def dot(u: Array, v: Array) -> Array:
        return jnp.sum(u * (inverse_masses * v))

    def step(state: _OrthominState) -> _OrthominState:
        direction = signs(inverse_masses * state.residual)
        image = operator(direction)
        overlap = jnp.where(state.steps > 0, dot(image, state.image) / dot(state.image, state.image), 0)
        direction, image = direction - overlap * state.direction, image - overlap * state.image
        size = dot(state.residual, image) / dot(image, image)
        return _OrthominState(
            state.x + size * direction, state.residual - size * image, direction, image, state.steps + 1
        )

    # The right-hand side is rescaled so that its squared norm does not underflow.
    scale = jnp.where(jnp.any(rhs), jnp.abs(rhs).max(), 1)
    rhs, zeros = rhs / scale, jnp.zeros_like(rhs)
    threshold = tolerance**2 * dot(rhs, rhs)
    first = _OrthominState(zeros, rhs, zeros, zeros, jnp.zeros_like(scale, np.int32))
    last = while_loop(lambda s: (dot(s.residual, s.residual) > threshold) & (s.steps < max_steps), step, first, masses)
    return jnp.where(dot(last.residual, last.residual) <= threshold, scale * last.x, np.nan)
