"""One attempt at a step: its size, whether it is accepted, and the size of the next."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from densor._common.control_flow import select
from densor.ode.lockstep import compute_if, with_tangent
from densor.ode.options import ConstantStep, PIDController
from densor.ode.probes import ProbeUpdate, StepState, first_probes, for_next_step, step_with_probes
from densor.ode.problem import System, resolution
from densor.ode.solvers.base import Step

_SAFETY, _MAX_SHRINK = 0.9, 0.2
_STRETCH = 1.01  # a step may grow this much to reach a stop, rather than leave a sliver


class Point(NamedTuple):
    """All that the steps from here on depend on, and so what a checkpoint holds."""

    t: Array
    y: Array
    memory: Any
    h: Array  # the size to try
    errors: tuple[Array, Array]  # the logarithms of the last two accepted errors
    taken: Array  # of accepted steps
    compensation: Array | None  # what rounding has left out of `y`, in float32 only
    probes: tuple[StepState, ...]  # one for each order of the derivatives whose error is controlled


class Attempt(NamedTuple):
    end: Array
    step: Step
    memory: Any  # at the end, after any jump
    compensation: Array | None
    probed: ProbeUpdate
    error: Array  # of the state or of a probe, whichever is larger, in tolerances
    accepted: Array
    finite: Array
    evaluations: Any


def first_point(system: System) -> tuple[Point, int]:
    """The start, and the evaluations spent on it."""
    data, solver = system.data, system.problem.solver
    memory = solver.start(system.context(data.t0, data.y0), data.t0, data.y0)
    h = _first_size(system, solver.slope(memory)) if data.dt0 is None else data.dt0
    h, zero = _limited(system, lax.stop_gradient(h)), jnp.zeros((), data.y0.dtype)
    compensation = jnp.zeros_like(data.y0) if data.y0.dtype == np.float32 else None
    point = Point(data.t0, data.y0, memory, h, (zero, zero), jnp.int32(0), compensation, first_probes(system))
    return point, 2 if data.dt0 is None else 1


def _first_size(system: System, slope: Array) -> Array:
    """Hairer, Norsett and Wanner's estimate (section II.4), with times measured against the span, not against 1."""
    t, y, slope = lax.stop_gradient((system.data.t0, system.data.y0, slope))
    span, scale = (system.stop_after(t) - t).astype(y.dtype), system.scale(y)
    rms = system.problem.group.rms
    size, speed = rms(y / scale), rms(slope / scale)
    trial = jnp.minimum(jnp.where((size > 1e-5) & (speed * span > 1e-5), 0.01 * size / speed, 1e-6 * span), span)
    change = rms((system.field_from(t)(t + trial.astype(t.dtype), y + trial * slope) - slope) / scale)
    # A step's error is about its motion times (h / the time in which the slope changes) to the order less one.
    order = system.problem.solver.error_order or 1
    h = trial * (speed / change) ** (1 - 1 / order) / (100 * trial * speed) ** (1 / order)
    h = jnp.where(h > 0, jnp.minimum(h, 100 * trial), jnp.where(trial > 0, trial, 1e-6 * span))
    return jnp.maximum(h.astype(t.dtype), 4 * resolution(t))


def _limited(system: System, h: Array) -> Array:
    controller = system.problem.controller
    return jnp.clip(h, controller.dtmin, controller.dtmax) if isinstance(controller, PIDController) else h


def _next_end(system: System, point: Point) -> Array:
    data, controller, stop = system.data, system.problem.controller, system.stop_after(point.t)
    if isinstance(controller, ConstantStep):
        # From the start, so that rounding does not pile up, and so that a jump does not shift the grid.
        # A time on the grid has the rounding error of `t0` too, which is the larger one on the way to 0.
        here, there = (4 * jnp.maximum(resolution(data.t0), resolution(t)) for t in (point.t, stop))
        whole = jnp.floor((point.t - data.t0 + jnp.minimum(here, point.h / 2)) / point.h + 1e-3) + 1
        end = data.t0 + whole * point.h
        return jnp.where(end >= stop - jnp.minimum(1e-4 * point.h + there, point.h / 4), stop, end)
    return jnp.where(point.t + _limited(system, _STRETCH * point.h) >= stop, stop, point.t + point.h)


def take_step(system: System, t: Array, y: Array, memory: Any, end: Array) -> tuple[Array, Step, Any, Any]:
    """The step to `end`: its end, the step, the memory after it, and its evaluations.

    Step sizes are constants to differentiation. So an end moves with the stop that it reaches, and else with `t`.
    """
    solver, stop = system.problem.solver, system.stop_after(t)
    end = with_tangent(end, jnp.where(end == stop, stop, t))
    step = solver.step(system.context(t, y), t, y, end - t, memory)
    if system.data.jumps is None:
        return end, step, step.memory, step.evaluations
    jumps = (end == stop) & (stop < system.data.t1)
    memory = compute_if(jumps, lambda: solver.start(system.context(end, step.y), end, step.y), step.memory)
    return end, step, memory, step.evaluations + jumps.astype(jnp.int32)


def _compensated(point: Point, step: Step) -> tuple[Step, Array | None]:
    """Add the step's increment to the state by Kahan's compensated summation, and return the new residue too.

    In float32, small increments of a large state are rounded away or all to the same side. In float64 it takes about
    10^9 times as many steps for that to matter, so the residue is not worth its cost there.
    """
    if point.compensation is None:
        return step, None
    increment = step.increment + point.compensation
    y = point.y + increment
    return step._replace(y=y), increment - (y - point.y)


def attempt_step(system: System, point: Point) -> Attempt:
    problem, start, end = system.problem, StepState(point.t, point.y, point.memory), _next_end(system, point)
    if point.probes:
        (end, step, memory, evaluations), probed = step_with_probes(take_step, system, start, point.probes, end)
    else:
        (end, step, memory, evaluations), probed = take_step(system, *start, end), ProbeUpdate()
    step, compensation = _compensated(point, step)
    finite = problem.group.all(jnp.all(jnp.isfinite(step.y) & jnp.isfinite(problem.solver.slope(step.memory))))
    accepted, error = finite & step.converged, jnp.zeros((), point.y.dtype)
    if isinstance(problem.controller, PIDController):
        error = problem.solver.error_size([system.norm(estimate, point.y, step.y) for estimate in step.errors])
        error = error if probed.error is None else jnp.maximum(error, probed.error)
        accepted &= error <= 1
    return Attempt(end, step, memory, compensation, probed, error, accepted, finite, evaluations)


def _next_size(system: System, point: Point, attempt: Attempt) -> tuple[Array, Array]:
    """The size to try next, and the logarithm of this attempt's error."""
    solver, controller = system.problem.solver, system.problem.controller
    error = jnp.log(jnp.maximum(attempt.error, 1e-10))
    if isinstance(controller, ConstantStep):
        return point.h, error
    given = controller.pcoeff, controller.icoeff, controller.dcoeff
    p, i, d = (own if value is None else value for value, own in zip(given, solver.gains, strict=True))
    filtered = (p + i + d) * error - (p + 2 * d) * point.errors[0] + d * point.errors[1]
    change = math.log(_SAFETY) - jnp.where(attempt.accepted, filtered, error) / (solver.error_order or 1)
    # Far inside the tolerance no filter may shrink the step, or a small `icoeff` would shrink it for ever.
    change = jnp.where(attempt.accepted & (error < -5), jnp.maximum(change, 0.1), change)
    factor = jnp.clip(jnp.exp(change), _MAX_SHRINK, solver.max_growth)
    factor = jnp.where(attempt.finite & (error == error), jnp.where(attempt.step.converged, factor, 0.5), _MAX_SHRINK)
    taken = lax.stop_gradient(attempt.end - point.t)
    h = factor.astype(taken.dtype) * jnp.minimum(taken, point.h)
    h = h if attempt.probed.longest is None else jnp.minimum(h, attempt.probed.longest)
    cut_short = attempt.accepted & (taken < point.h / 2) & (attempt.end == system.stop_after(point.t))
    return _limited(system, jnp.where(cut_short, point.h, h)), jnp.maximum(error, math.log(1e-4))


def advance(system: System, point: Point, attempt: Attempt, active: Array) -> tuple[Point, Array]:
    """The point that an attempt leads to where it is `active`, and whether no further step is possible."""
    h, error = _next_size(system, point, attempt)
    errors, probes = (error, point.errors[0]), for_next_step(system, point.taken, attempt.step.y, attempt.probed.probes)
    moved = Point(attempt.end, attempt.step.y, attempt.memory, h, errors, point.taken + 1, attempt.compensation, probes)
    stayed = point._replace(h=h, memory=point.memory if attempt.step.retry is None else attempt.step.retry)
    point_after = select(active & attempt.accepted, moved, select(active, stayed, point))
    controller = system.problem.controller
    if isinstance(controller, ConstantStep):
        # A second attempt can differ only by a fresh Jacobian.
        hopeless = ~attempt.accepted & (attempt.step.retry is None or attempt.step.retry.is_stale == 0)
        return point_after, hopeless | (point.h < 2 * resolution(point_after.t))
    hopeless = ~attempt.accepted & (point.h <= (controller.dtmin or 0))
    return point_after, hopeless | ~(point_after.t + h > point_after.t)
