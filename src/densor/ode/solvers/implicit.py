"""Linear systems for the implicit methods. Small ones avoid LAPACK, whose call costs more than they do."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from densor._common.control_flow import row, select, with_row
from densor._common.jax_compat import vary_like
from densor.ode.lockstep import DeviceGroup, compute_if, while_any
from densor.ode.solvers import coefficients
from densor.ode.solvers.base import Context, Solver, Step, combine, interpolate, materialize
from densor.ode.solvers.tableau import order_conditions, square

SMALL = 16


def _product(a: Array, b: Array) -> Array:
    return jnp.sum(a[:, :, None] * b[None], axis=1)


@jax.custom_jvp
def _inverse(matrix: Array) -> Array:
    """Gauss-Jordan elimination with partial pivoting."""
    size = len(matrix)
    numbers = np.arange(size, dtype=np.int32)

    def eliminate(k: Array, both: Array) -> Array:
        column = row(both.T, k)
        best = lax.argmax(jnp.where(numbers >= k, jnp.abs(column), -1), 0, jnp.int32)
        pivot = materialize(row(both, best) / row(column, best))
        swapped = jnp.where((numbers == best)[:, None], row(both, k)[None], both)
        factors = jnp.where(numbers == best, row(column, k), column)
        return jnp.where((numbers == k)[:, None], pivot[None], swapped - factors[:, None] * pivot[None])

    both = jnp.concatenate([matrix, jnp.eye(size, dtype=matrix.dtype)], axis=1)
    return lax.fori_loop(jnp.int32(0), jnp.int32(size), eliminate, both)[:, size:]


@_inverse.defjvp
def _inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _inverse(*primals)
    return inverse, -_product(_product(inverse, *tangents), inverse)


def solver_for(jacobian: Array, h: Array | float, group: DeviceGroup) -> Callable[[Array], Array]:
    """The function that solves (I - h jacobian) x = b, where each device of `group` has its part of x and of b."""
    solve = _factored(jnp.eye(len(jacobian), dtype=jacobian.dtype) - h * jacobian)
    return lambda b: group.local_part(solve(group.gather(b)))


def _factored(matrix: Array) -> Callable[[Array], Array]:
    if len(matrix) > SMALL:
        return functools.partial(jax.scipy.linalg.lu_solve, jax.scipy.linalg.lu_factor(matrix))
    inverse = _inverse(matrix)
    return lambda b: jnp.sum(inverse * b[None, :], axis=1)


def _with_inner_error(
    solver: Solver, context: Context, t: Array, y: Array, h: Array, step: Step, damped: Callable[[Array], Array]
) -> Step:
    """`step`, also judged by how far its interpolant misses the equation halfway.

    A very stiff component can be exact at the end of a long step, and wrong all through it.
    """
    if not context.interpolates:
        return step
    rows, dt = solver.interpolant(context, t, y, h, step.stages), h.astype(y.dtype)
    slope = combine([(k + 1) / 2**k for k in range(len(rows))], list(rows))
    miss = damped(context.field(t + h / 2, interpolate(rows, y, dt, dt / 2)) - slope)
    return step._replace(errors=(*step.errors, miss), evaluations=step.evaluations + 1)


def _finite(derivative: Array) -> Array:
    """Where a derivative is not finite, as that of sqrt at 0, the step is explicit, and its error estimate holds."""
    return jnp.where(jnp.isfinite(derivative), derivative, 0)


def _jacobian(context: Context, t: Array, y: Array) -> Array:
    return _finite(context.group.jacobian(lambda y: context.field(t, y), y))


def _at_the_end(
    context: Context, t: Array, y: Array, dt: Array, slope: Array, solve: Callable[[Array], Array]
) -> tuple[Array, Array]:
    """The field at a step's end, and any error that the Jacobian in `solve` has hidden, if `slope` should equal it.

    A Jacobian far stiffer than the field has become damps every correction and every estimate to nothing. It shows
    in a correction that does not help: the next one is the same.
    """
    found = context.field(t, y)
    t, y, dt, miss = lax.stop_gradient((t, y, dt, dt * (found - slope)))
    first = materialize(solve(miss))
    change = _finite(jax.jvp(lambda y: context.field(t, y), (y,), (first,))[1])
    second = solve(materialize(miss - first + dt * change))
    return found, jnp.where(jnp.abs(second - first) < 0.1 * jnp.abs(first), miss, 0)


@dataclass(frozen=True)
class Rodas5P(Solver):
    """Steinebach's Rosenbrock method of order 5, with an interpolant of order 4.

    It takes one Jacobian and 9 evaluations a step, and never iterates. The first choice for a small stiff problem.
    """

    order, interpolant_order, error_order = 5, 4, 5
    gains = (0.3, 0.7, 0.0)
    max_growth = 6.0
    is_implicit = True

    def step(self, context: Context, t: Array, y: Array, h: Array, memory: Array) -> Step:
        gamma, dt = coefficients.RODAS5P_GAMMA, h.astype(y.dtype)
        solve = solver_for(materialize(_jacobian(context, t, y)), gamma * dt, context.group)
        drift = dt * _finite(jax.jvp(lambda t: context.field(t, y), (t,), (jnp.ones_like(t),))[1])
        stages = [materialize(gamma * solve(memory + coefficients.RODAS5P_D[0] * drift))]
        for n, (a, c) in enumerate(zip(coefficients.RODAS5P_A, coefficients.RODAS5P_C, strict=True), 1):
            at = materialize(y + dt * combine(a, stages))
            slope = context.field(t + coefficients.RODAS5P_TIMES[n] * h, at)
            stages.append(
                materialize(
                    gamma * solve(materialize(slope + combine([*c, coefficients.RODAS5P_D[n]], [*stages, drift])))
                )
            )
        y1, increment = at + dt * stages[-1], dt * combine([*a, 1], stages)
        arrival = combine(np.arange(1, 5) @ _RODAS_DENSE, stages)
        slope, hidden = _at_the_end(context, t + h, y1, gamma * dt, arrival, solve)
        step = Step(y1, increment, (dt * stages[-1], hidden), slope, stages, len(stages) + 1)
        return _with_inner_error(self, context, t, y, h, step, lambda miss: gamma * dt * solve(miss))

    def interpolant(self, context: Context, t: Array, y: Array, h: Array, stages: list[Array]) -> Array:
        return jnp.stack([combine(weights, stages) for weights in _RODAS_DENSE])


_RODAS_DENSE = np.diff([np.negative([*coefficients.RODAS5P_A[-1], 1]), *coefficients.RODAS5P_DENSE, [0] * 8], axis=0)
_KVAERNO = square(coefficients.KVAERNO5_A, coefficients.KVAERNO5_GAMMA)


@functools.cache
def _kvaerno_dense() -> np.ndarray:
    """An interpolant of order 4 made of the stage values alone, so that it stays bounded on stiff components."""
    orders, vectors, values = map(np.array, zip(*order_conditions(_KVAERNO), strict=True))
    wanted = np.array([values * (orders == k) for k in range(1, 5)])
    wanted[0] -= values
    dense = wanted @ np.linalg.pinv(_KVAERNO @ vectors.T, rcond=1e-10) @ _KVAERNO
    dense[0] += _KVAERNO[-1]
    return dense


@functools.cache
def _kvaerno_guesses() -> np.ndarray:
    """Weights that guess each stage's slope from the two earlier ones nearest to it in time."""
    times, guesses = _KVAERNO.sum(1), np.zeros_like(_KVAERNO)
    guesses[1, 0] = guesses[-1, -2] = 1
    for n in range(2, len(times) - 1):
        a, b = np.argsort(np.abs(times[:n] - times[n]))[:2]
        guesses[n, b] = (times[n] - times[a]) / (times[b] - times[a])
        guesses[n, a] = 1 - guesses[n, b]
    return guesses


class _Memory(NamedTuple):
    slope: Array
    jacobian: Array
    is_stale: Array  # 1 or 0


class _Newton(NamedTuple):
    slope: Array
    change: Array  # in tolerances
    iterations: Array
    converged: Array
    running: Array


@dataclass(frozen=True)
class Kvaerno5(Solver):
    """Kvaerno's diagonally implicit method of order 5, with an interpolant of order 4.

    Its six stages are solved by Newton's iteration, with one Jacobian for as long as that converges quickly. Prefer it
    to `Rodas5P` when the Jacobian is costly. It evaluates the field up to a quarter of a step ahead.

    Attributes:
        newton_tol: the error left in a stage, as a fraction of the solve's tolerances.
        max_iterations: for each stage, before the step is tried again.
    """

    newton_tol: float = 0.01
    max_iterations: int = 10

    order, interpolant_order, error_order = 5, 4, 5
    gains = (0.3, 0.7, 0.0)
    max_growth = 6.0
    probe_tolerance = 0.25  # its global error on oscillators is about four times Tsit5's at the same tolerance
    is_implicit = True

    def __post_init__(self) -> None:
        if not self.newton_tol > 0:
            raise ValueError(f"`newton_tol` must be above 0, not {self.newton_tol!r}.")
        if not isinstance(self.max_iterations, int) or self.max_iterations < 2:
            raise ValueError(f"`max_iterations` must be an int of at least 2, not {self.max_iterations!r}.")

    def start(self, context: Context, t: Array, y: Array) -> _Memory:
        size = context.group.size * len(y)
        return vary_like(_Memory(context.field(t, y), jnp.zeros((size, size), y.dtype), jnp.ones((), y.dtype)))

    def slope(self, memory: _Memory) -> Array:
        return memory.slope

    def _stage(
        self, context: Context, t: Array, base: Array, dt: Array, guess: Array, solve: Callable[[Array], Array]
    ) -> tuple[Array, Array]:
        """The k with k = field(t, base + dt k), and the iterations that it took, negated if they failed."""

        def residual(slope: Array) -> Array:
            return slope - context.field(t, base + dt * slope)

        def iterate(residual: Callable[[Array], Array], guess: Array) -> tuple[Array, Array]:
            def body(old: _Newton) -> _Newton:
                update = solve(materialize(residual(old.slope)))
                slope, count = old.slope - update, old.iterations + 1
                change = context.norm(dt * update, base + dt * slope)
                rate = jnp.where(count > 1, change / old.change, 0.9)
                noise = context.norm(4 * jnp.finfo(base.dtype).eps * (jnp.abs(base) + jnp.abs(dt * slope)), base)
                converged = (change <= noise) | ((rate < 1) & (change * rate < self.newton_tol * (1 - rate)))
                running = ~converged & (rate < 1) & jnp.isfinite(change) & (count < self.max_iterations)
                return select(old.running, _Newton(slope, change, count, converged, running), old)

            zero = jnp.zeros((), base.dtype)
            done = while_any(
                lambda s: s.running, body, _Newton(guess, zero, zero, jnp.array(False), jnp.array(True)), base
            )
            return done.slope, jnp.where(done.converged, done.iterations, -done.iterations)

        def solve_tangent(linear: Callable[[Array], Array], b: Array) -> Array:
            return solver_for(context.group.jacobian(lambda k: k - linear(k), jnp.zeros_like(b)), 1, context.group)(b)

        return lax.custom_root(residual, lax.stop_gradient(guess), iterate, solve_tangent, has_aux=True)

    def step(self, context: Context, t: Array, y: Array, h: Array, memory: _Memory) -> Step:
        dt, fresh = h.astype(y.dtype), memory.is_stale > 0
        at = lax.stop_gradient((t, y))
        jacobian = compute_if(fresh, lambda: lax.stop_gradient(_jacobian(context, *at)), memory.jacobian)
        implicit = coefficients.KVAERNO5_GAMMA * dt
        solve = solver_for(lax.stop_gradient(jacobian), lax.stop_gradient(implicit), context.group)

        def stage(stages: Array, rows: Any) -> tuple[Array, Array]:
            number, weights, guess, time = rows
            base = y + dt * jnp.sum(weights[:, None] * stages, 0)
            slope, count = self._stage(
                context, t + time * h, base, implicit, jnp.sum(guess[:, None] * stages, 0), solve
            )
            return with_row(stages, number, slope), count

        rows = [np.arange(7, dtype=np.int32), np.tril(_KVAERNO, -1).astype(y.dtype), _kvaerno_guesses().astype(y.dtype)]
        rows.append(_KVAERNO.sum(1).round(14).astype(t.dtype))
        stacked, counts = lax.scan(stage, jnp.pad(memory.slope[None], ((0, 6), (0, 0))), tuple(r[1:] for r in rows))
        stages, counts = list(stacked), lax.stop_gradient(counts)
        increment = dt * combine(_KVAERNO[-1], stages)
        y1 = y + increment
        _, hidden = _at_the_end(context, t + h, y1, implicit, stages[-1], solve)
        converged, total = jnp.all(counts > 0) & ~(context.norm(hidden, y1) > self.newton_tol), jnp.sum(jnp.abs(counts))
        error = dt * combine(_KVAERNO[-1] - _KVAERNO[-2], stages)
        kept = _Memory(stages[-1], jacobian, (total > 3 * len(counts)).astype(y.dtype))
        retry = _Memory(memory.slope, jacobian, (~fresh).astype(y.dtype))
        step = Step(y1, increment, (error,), kept, stages, total.astype(jnp.int32) + 2, converged, retry)
        return _with_inner_error(self, context, t, y, h, step, lambda miss: implicit * solve(miss))

    def interpolant(self, context: Context, t: Array, y: Array, h: Array, stages: list[Array]) -> Array:
        return jnp.stack([combine(weights, stages) for weights in _kvaerno_dense()])
