"""The loop of a solve: steps until the end, an event or a failure, with what is saved on the way."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from densor._common.control_flow import row, select, with_row
from densor.ode import diagnosis, events
from densor.ode.diagnosis import Finding, Symptoms, Window, first_evidence, nonfinite_in, tolerance_too_fine
from densor.ode.lockstep import compute_if, member_is_active, while_any
from densor.ode.options import ConstantStep, PIDController
from densor.ode.probes import with_perturbation
from densor.ode.problem import System, resolution
from densor.ode.solvers.base import Step, interpolate
from densor.ode.status import RUNNING, STUCK, Cause, Evidence, Outputs, Report, Status, Termination
from densor.ode.stepping import Attempt, Point, advance, attempt_step, first_point

_RECENT = 5


class Observer(NamedTuple):
    """Something that follows a solve with a state of its own."""

    start: Callable[[Point], Any]  # makes that state from the first point
    observe: Callable[[Any, Point, Attempt, Array], Any]  # updates it from an attempt, and whether that counts


_NO_OBSERVER = Observer(lambda _: None, lambda *_: None)


class _Loop(NamedTuple):
    point: Point
    status: Array
    outputs: Outputs  # each buffer has a spare last row, for the members that have nothing to write
    saved: Array
    sign: Array  # the event function's value, or 0 while that is within rounding of a zero at the start
    end: Array
    recent: tuple[Array, ...]
    last: Symptoms
    rejected: Array
    evaluations: Array
    window: Window
    observed: list[Any]


def interpolant_if(needed: Array, system: System, t: Array, y: Array, h: Array, step: Step) -> Array:
    solver = system.problem.solver

    def compute() -> Array:
        return solver.interpolant(system.context(t, y), t, y, h, step.stages)

    return (
        compute() if system.problem.dense else compute_if(needed, compute, jnp.zeros((solver.degree, len(y)), y.dtype))
    )


def _save(system: System, loop: _Loop, attempt: Attempt, counts: Array) -> tuple[Outputs, Array, Any]:
    """The outputs after a step, how many save times have been passed, and the evaluations that this took."""
    problem, ts, point, outputs = system.problem, system.data.ts, loop.point, loop.outputs
    h, saved, dtype = attempt.end - point.t, loop.saved, point.y.dtype

    def is_due(number: Array) -> Array:
        return jnp.array(False) if ts is None else counts & (number < len(ts)) & (row(ts, number) <= attempt.end)

    def save_one(carry: tuple[Any, Array]) -> tuple[Any, Array]:
        assert ts is not None
        ys, number = carry
        due = member_is_active(is_due(number))
        value = interpolate(rows, point.y, h.astype(dtype), (row(ts, number) - point.t).astype(dtype))
        return with_row(ys, jnp.where(due, number, len(ts)), value), number + due.astype(jnp.int32)

    due = is_due(saved)
    rows = (
        interpolant_if(due, system, point.t, point.y, h, attempt.step) if ts is not None or problem.dense else point.y
    )
    if ts is not None:
        ys, saved = while_any(lambda carry: is_due(carry[1]), save_one, (outputs.ys, saved), point.y)
        outputs = outputs._replace(ys=ys)
    place = jnp.where(counts, point.taken, problem.capacity)
    evaluations = problem.solver.interpolant_evaluations * (due | problem.dense).astype(jnp.int32)
    return outputs.with_step(place, attempt.end, attempt.step.y, rows), saved, evaluations


def _status(system: System, loop: _Loop, finished: Array, fires: Array, stuck: Array) -> Array:
    problem, controller = system.problem, system.problem.controller
    endings: list[tuple[Array, int]] = [(fires, Status.EVENT), (finished, Status.SUCCESS)]
    if isinstance(controller, PIDController) and controller.dtmin:
        endings.append((stuck & (loop.point.h <= controller.dtmin), Status.MIN_STEP))
    endings.append((stuck, STUCK))
    if problem.max_steps is not None:
        endings.append((loop.point.taken + loop.rejected + 1 >= problem.max_steps, Status.MAX_STEPS))
    status = jnp.int32(RUNNING)
    for holds, code in reversed(endings):
        status = jnp.where(holds, jnp.int32(code), status)
    return status


def _is_active(loop: _Loop) -> Array:
    return (loop.status == RUNNING) & (loop.window.attempts < diagnosis.WINDOW)


def _iterate(system: System, observers: Sequence[Observer], noise: Array, loop: _Loop) -> _Loop:
    point, active, window = loop.point, member_is_active(_is_active(loop)), loop.window
    attempt, sign, fires = attempt_step(system, point), loop.sign, jnp.array(False)
    if system.problem.event is not None:
        value, group = lax.stop_gradient(system.event(attempt.end, attempt.step.y)), system.problem.group
        defined = group.all(~jnp.isnan(value))
        attempt = attempt._replace(accepted=attempt.accepted & defined, finite=attempt.finite & defined)
        fires = attempt.accepted & group.any(events.crosses(system, sign, value))
        # A function with a jump, such as a sign, may never exceed its noise. A few steps on, it is trusted anyway.
        has_left = (sign != 0) | (jnp.abs(value) >= noise) | (point.taken >= 8)
        sign = jnp.where(attempt.accepted & ~fires & has_left, value, sign)
    counts = active & attempt.accepted & ~fires
    outputs, saved, evaluations = _save(system, loop, attempt, counts)
    point_after, stuck = advance(system, point, attempt, active & ~fires)
    h, unconverged = lax.stop_gradient(attempt.end - point.t), ~jnp.asarray(attempt.step.converged)
    changed = loop._replace(
        status=_status(system, loop, attempt.accepted & (attempt.end >= system.data.t1), fires, stuck),
        sign=sign,
        end=lax.stop_gradient(attempt.end),
        recent=(*loop.recent[1:], h),
        last=Symptoms(h, stuck, ~attempt.finite, unconverged),
        rejected=loop.rejected + (~attempt.accepted).astype(jnp.int32),
        evaluations=loop.evaluations + attempt.evaluations + evaluations,
        window=Window(
            window.t,
            window.attempts + 1,
            window.nonfinite + (~attempt.finite).astype(jnp.int32),
            window.unconverged + unconverged.astype(jnp.int32),
        ),
    )
    observed = [
        each.observe(state, point, attempt, counts) for each, state in zip(observers, loop.observed, strict=True)
    ]
    return select(active, changed, loop)._replace(point=point_after, outputs=outputs, saved=saved, observed=observed)


def _refusal(system: System, point: Point, sign: Array) -> Evidence:
    """What is wrong before the first step. Concrete arguments were checked earlier, with better messages."""
    data = system.data
    times = jnp.concatenate([jnp.ravel(t) for t in (data.t0, data.ts, data.t1) if t is not None])
    flags = {
        Cause.BAD_TIME: ~jnp.isfinite(data.t1 - data.t0) | (data.jumps is not None and jnp.isnan(data.jumps).any()),
        Cause.BAD_SAVES: ~jnp.all(times[:-1] <= times[1:]),
        Cause.BAD_SETTING: ~jnp.all((data.rtol >= 0) & (data.atol >= 0) & (data.rtol + data.atol > 0))
        | (data.dt0 is not None and ~(data.dt0 > 0)),
    }
    if isinstance(system.problem.controller, ConstantStep) and system.problem.max_steps is None:
        flags[Cause.ENDLESS] = data.t1 - data.t0 > 2.0**31 * point.h
    if (group := system.problem.group).axes:
        shared = jnp.concatenate([jnp.ravel(t) for t in (times, data.direction, data.dt0, data.jumps) if t is not None])
        flags[Cause.BAD_GROUP] = jnp.any(group.min(shared) != group.max(shared))
    findings = [
        *(Finding(holds, cause) for cause, holds in flags.items()),
        nonfinite_in(Cause.BAD_STATE, point.y),
        nonfinite_in(Cause.BAD_FIELD, system.problem.solver.slope(point.memory)),
        Finding(jnp.isnan(sign), Cause.BAD_EVENT),
        tolerance_too_fine(system, point.y),
    ]
    return lax.stop_gradient(first_evidence(findings, point.y, group))


def _buffers(system: System, point: Point) -> Outputs:
    problem, ts, y = system.problem, system.data.ts, point.y

    def buffer(length: int, shape: tuple[int, ...], dtype: Any) -> Array | None:
        return jnp.full((length + 1, *shape), jnp.nan, dtype) if length else None

    return Outputs(
        point.t,
        y,
        buffer(0 if ts is None else len(ts), y.shape, y.dtype),
        buffer(problem.capacity, (), point.t.dtype),
        buffer(problem.capacity, y.shape, y.dtype),
        buffer(problem.capacity * problem.dense, (problem.solver.degree, *y.shape), y.dtype),
    )


def _ending(system: System, loop: _Loop, found: Evidence) -> Termination:
    data, point = system.data, loop.point
    t, t0, t1 = (data.direction * t for t in (point.t, data.t0, data.t1))
    accepted = point.taken + (loop.status == Status.EVENT).astype(jnp.int32)
    report = Report(loop.status, found, t, t0, t1, jnp.stack(loop.recent), accepted, loop.rejected, loop.evaluations)
    return lax.stop_gradient(Termination(report, loop.end, loop.sign, loop.saved))


def integrate(system: System, *observers: Observer | None) -> tuple[Outputs, Termination, list[Any]]:
    """Solve, and also return the last state of each observer."""
    system, present = with_perturbation(system), [observer or _NO_OBSERVER for observer in observers]
    point, evaluations = first_point(system)
    t, zero, no = lax.stop_gradient(point.t), jnp.int32(0), jnp.array(False)
    sign = noise = jnp.zeros((), point.y.dtype)
    if system.problem.event is not None:
        sign, noise = events.value_at_start(system, point)
        if isinstance(system.problem.controller, PIDController) and system.data.dt0 is not None:
            # From a zero, a long first step could pass the next one unseen. Steps soon grow back.
            short = jnp.maximum(1e-4 * jnp.minimum(point.h, lax.stop_gradient(system.data.t1) - t), 4 * resolution(t))
            point = point._replace(h=jnp.where(system.problem.group.any(sign == 0), short, point.h))
    refusal = _refusal(system, point, sign)
    status = jnp.where(refusal.cause == Cause.NONE, jnp.int32(RUNNING), diagnosis.status_of(refusal.cause))
    loop = _Loop(
        point, status, _buffers(system, point), zero, sign, t, (jnp.zeros_like(t),) * _RECENT, Symptoms(t, no, no, no),
        zero, jnp.int32(evaluations), Window(t, zero, zero, zero), [each.start(point) for each in present],
    )  # fmt: skip

    def run_window(carry: tuple[_Loop, diagnosis.StallMonitor]) -> tuple[_Loop, diagnosis.StallMonitor]:
        loop, watched = carry
        loop = loop._replace(window=Window(lax.stop_gradient(loop.point.t), zero, zero, zero))
        loop = while_any(_is_active, lambda loop: _iterate(system, present, noise, loop), loop, point.y)
        watched, status = diagnosis.check(system, watched, loop.window, loop.point, loop.last, loop.status)
        return loop._replace(status=status), watched

    watched = diagnosis.start_monitor(point)._replace(evidence=refusal)
    loop, watched = while_any(lambda carry: carry[0].status == RUNNING, run_window, (loop, watched), point.y)
    outputs = Outputs(loop.point.t, loop.point.y, *(x if x is None else x[:-1] for x in loop.outputs[2:]))
    return outputs, _ending(system, loop, watched.evidence), loop.observed
