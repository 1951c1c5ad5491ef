"""Why steps have become so small: evaluations of the field around the point where they did."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from densor._common.control_flow import row, select
from densor._common.jax_compat import vary_like
from densor.ode.lockstep import DeviceGroup, compute_if
from densor.ode.options import ConstantStep, PIDController
from densor.ode.problem import System, resolution
from densor.ode.status import RUNNING, STATUS_OF, STUCK, Cause, Evidence, Status
from densor.ode.stepping import Point

_HALVINGS, _POWERS, _REACH = 14, 6, 4
_HOPELESS_TOLERANCE = 0.01  # of the state's own rounding


class Symptoms(NamedTuple):
    """What the recent attempts showed."""

    h: Array  # a typical size
    stuck: Array  # whether no further step is possible
    nonfinite: Array
    unconverged: Array


class Finding(NamedTuple):
    """If it `holds`, a cause in the component where `size` is greatest. `measure` is one number or one for each."""

    holds: Array
    cause: Cause
    size: Any = 0
    measure: Any = 0


def no_evidence(y: Array) -> Evidence:
    return Evidence(jnp.int32(Cause.NONE), jnp.int32(0), *[jnp.zeros((), y.dtype)] * 2)


def first_evidence(findings: list[Finding], y: Array, group: DeviceGroup) -> Evidence:
    """The evidence of the first finding that holds, on any device of `group`."""
    found = jnp.int32(Cause.NONE), jnp.zeros_like(y), jnp.zeros_like(y)
    for holds, cause, *vectors in reversed(findings):
        size, measure = (
            lax.broadcast_in_dim(lax.convert_element_type(x, y.dtype), y.shape, range(np.ndim(x))) for x in vectors
        )
        found = select(holds, (jnp.int32(cause), size, measure), found)
    component = lax.argmax(jnp.abs(found[1]), 0, jnp.int32)
    evidence = Evidence(found[0], component, row(y, component), row(found[2], component))
    return group.from_lowest_rank(jnp.where(evidence.cause == Cause.NONE, len(Cause), evidence.cause), evidence)


def nonfinite_in(cause: Cause, values: Array, provided: Any = True) -> Finding:
    bad = ~jnp.isfinite(values)
    return Finding(provided & jnp.any(bad), cause, bad, values)


def tolerance_too_fine(system: System, y: Array) -> Finding:
    roundings = jnp.finfo(y.dtype).eps * jnp.abs(y) / system.scale(y)
    adaptive = not isinstance(system.problem.controller, ConstantStep)
    hopeless = (_HOPELESS_TOLERANCE * system.problem.group.rms(roundings) > 1) & adaptive
    return Finding(hopeless, Cause.TOLERANCE, roundings, roundings)


class _Neighbourhood:
    """The field near a point. Differences are in tolerances."""

    def __init__(self, system: System, t: Array, y: Array, h: Array) -> None:
        self.field, self.t, self.y, self.scale = system.field_from(t), t, y, system.scale(y)
        self.h, self.group = jnp.maximum(h, resolution(t)), system.problem.group
        self.dt = self.h.astype(y.dtype)
        self.slope = self.field(t, y)
        # Just before and after in time, and then ahead along the slope, ever further.
        times = t + self.h * np.array([-4, 4, 1, 8, 64, 0], t.dtype)
        states = y[None] + self.dt * np.array([0, 0, 1, 8, 64, _REACH], y.dtype)[:, None] * self.slope[None]
        self.before, self.later, *ahead, self.far = lax.map(lambda at: self.field(*at), (times, states))
        self.ahead = functools.reduce(lambda near, far: jnp.where(jnp.all(jnp.isfinite(near)), far, near), ahead)

    def size(self, x: Array) -> Array:
        return jnp.max(jnp.abs(x / self.scale))

    def kink(self) -> Finding:
        """Halve a stretch of the path towards the greatest change. A smooth field's change halves with it."""
        reach, far = _REACH * self.dt * self.slope, self.far

        def halve(_: int, ends: tuple[Array, ...]) -> tuple[Array, ...]:
            low, high, f_low, f_high = ends
            middle = low + (high - low) / 2
            f_middle = self.field(self.t, middle)
            first = self.size(f_middle - f_low) > self.size(f_high - f_middle)
            halved = select(first, (low, middle, f_low, f_middle), (middle, high, f_middle, f_high))
            resolved = self.size(high - low) > 4 * jnp.finfo(low.dtype).eps * self.size(low)
            return select(resolved, halved, ends)

        low, high, f_low, f_high = lax.fori_loop(
            0, _HALVINGS, halve, vary_like((self.y, self.y + reach, self.slope, far))
        )
        jump = self.size(f_high - f_low)
        steepening = (jump / self.size(high - low)) / (self.size(far - self.slope) / self.size(reach))
        # A path that merely crosses a switch is healthy. One that is pushed back onto it is trapped.
        back = self.field(self.t, high + self.dt * f_high)
        trapped = self.size(back - f_low) < self.size(back - f_high)
        holds = (steepening > 16) & (jump * self.dt > 1e-3) & trapped
        return Finding(holds, Cause.KINK, (f_high - f_low) / self.scale, jnp.abs(f_high - f_low))

    def fastest_mode(self) -> list[Finding]:
        """The fastest rate of the field by power iteration, against the step and against the solution's own pace."""
        nudge = self.scale + 1000 * jnp.finfo(self.y.dtype).eps * jnp.abs(self.y)

        def power(_: int, last: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            image = (self.field(self.t, self.y + nudge * last[0]) - self.slope) / nudge
            rate = self.group.max(jnp.max(jnp.abs(image)))
            return jnp.where(rate > 0, image / rate, 0), last[0], jnp.stack([rate, last[2][0]])

        guess = np.cos(2.4 * np.arange(len(self.y))).astype(self.y.dtype)
        start = vary_like((guess, guess, jnp.zeros(2, self.y.dtype)), self.y)
        direction, before, rates = lax.fori_loop(0, _POWERS, power, start)
        rate = jnp.sqrt(rates[0]) * jnp.sqrt(rates[1])  # two in a row, since a complex pair makes them swing
        quiet = self.group.rms(self.dt * self.slope / (0.01 * jnp.abs(self.y) + 30 * self.scale)) < 1
        limiting = (rate * self.dt > 0.2) & quiet
        # A mode that grows is no stiffness. If the state stays all the same, it is being thrown across a pole.
        grows = jnp.max(jnp.abs(direction - before)) < 0.1
        return [
            Finding(limiting & grows, Cause.SINGULAR, direction, self.slope),
            Finding(limiting, Cause.STIFF, direction, rate),
        ]

    def jump_in_time(self, stuck: Array) -> Finding:
        change = self.later - self.slope
        sudden = self.size(change) > jnp.maximum(100 * self.size(self.slope - self.before), 0.1 / self.dt)
        return Finding(stuck & sudden, Cause.JUMP, change / self.scale, jnp.abs(change))


def _runaway(system: System, around: _Neighbourhood, stuck: Array) -> tuple[Finding, Finding]:
    """A slope has grown far past its mean: towards an infinite state, or towards a singular one."""
    y, y0, slope = around.y, system.data.y0, around.slope
    sudden = (jnp.abs(slope) * (around.t - system.data.t0).astype(y.dtype) > 100 * jnp.abs(y - y0)) & (y != y0)
    growing = sudden & (jnp.abs(y) > 2 * jnp.abs(y0)) & (jnp.sign(y) == jnp.sign(slope))
    growing |= jnp.abs(y) > jnp.finfo(y.dtype).max ** 0.45
    return (
        Finding(stuck & jnp.any(growing), Cause.BLOW_UP, jnp.where(growing, y, 0), slope),
        Finding(stuck & jnp.any(sudden), Cause.SINGULAR, jnp.where(sudden, slope / around.scale, 0), slope),
    )


def diagnose(system: System, t: Array, y: Array, symptoms: Symptoms) -> Evidence:
    """The cause of the symptoms. A solve that is not stuck may have none."""
    around = _Neighbourhood(system, t, y, symptoms.h)
    blow_up, singular = _runaway(system, around, symptoms.stuck)
    findings = [
        blow_up,
        nonfinite_in(Cause.BAD_FIELD_AHEAD, around.ahead, symptoms.nonfinite),
        tolerance_too_fine(system, y),
        around.kink(),
        around.jump_in_time(symptoms.stuck),
        singular,
        *(
            [Finding(symptoms.unconverged, Cause.NEWTON)]
            if system.problem.solver.is_implicit
            else around.fastest_mode()
        ),
        Finding(symptoms.nonfinite, Cause.BAD_STAGE),
        Finding(symptoms.stuck, Cause.TIME, 0, resolution(t)),
    ]
    return first_evidence(findings, y, system.problem.group)


WINDOW = 256  # attempts
_MIN_STREAK = 4 * WINDOW
# The steps to go that count as huge, and the product of those with the steps spent that ends the waiting.
# Stiffness gets more patience, since it often passes and its steps are at least right.
_LIMITS, _STIFF_LIMITS = (1e5, 1e9), (1e7, 1e14)
_ENDLESS = 1e12, 256 * WINDOW  # so many steps to go, for so long, need no cause


class Window(NamedTuple):
    t: Array  # at its start
    attempts: Array
    nonfinite: Array
    unconverged: Array


class StallMonitor(NamedTuple):
    slow: Array  # attempts in a row with a huge number to go
    first_h: Array  # the mean size when they began
    streak: Array  # roughly, those of them with a cause
    evidence: Evidence


def start_monitor(point: Point) -> StallMonitor:
    zero = jnp.zeros((), jnp.float32)
    return StallMonitor(zero, jnp.zeros_like(point.t), zero, no_evidence(point.y))


def status_of(cause: Array) -> Array:
    return row(jnp.asarray(np.array([STATUS_OF[each] for each in Cause], np.int32)), cause)


def check(
    system: System, watch: StallMonitor, window: Window, point: Point, last: Symptoms, status: Array
) -> tuple[StallMonitor, Array]:
    """The watch and the status after a window. `last` is what its last attempt showed."""
    problem, (t, y, t1) = system.problem, lax.stop_gradient((point.t, point.y, system.data.t1))
    running, attempts = status == RUNNING, window.attempts.astype(jnp.float32)
    h = lax.stop_gradient(t - window.t) / jnp.maximum(window.attempts, 1).astype(t.dtype)
    first_h = jnp.where(watch.slow > 0, watch.first_h, h)
    growth = (h / first_h - 1).astype(jnp.float32)
    to_go = jnp.minimum(((t1 - t) / h).astype(jnp.float32), jnp.where(growth > 0, 2 * watch.slow / growth, jnp.inf))
    watched = problem.detect_stalls and isinstance(problem.controller, PIDController)
    slow = running & watched & ((t1 - t) > _LIMITS[0] * h)

    stuck = status == STUCK
    often = Symptoms(h, stuck, 10 * window.nonfinite > window.attempts, 10 * window.unconverged > window.attempts)
    ended = (window.attempts > 0) & (stuck | (status == Status.MAX_STEPS) | (status == Status.MIN_STEP))
    symptoms = select(ended & (status != Status.MAX_STEPS), last._replace(stuck=stuck), often)
    found = compute_if(slow | ended, lambda: lax.stop_gradient(diagnose(system, t, y, symptoms)), no_evidence(y))

    caused = slow & (found.cause != Cause.NONE)
    streak = jnp.where(caused, watch.streak + attempts, 0.9 * watch.streak)
    huge, patience = (jnp.where(found.cause == Cause.STIFF, *pair) for pair in zip(_STIFF_LIMITS, _LIMITS, strict=True))
    stalled = caused & (streak >= _MIN_STREAK) & (to_go > huge) & (streak * to_go > patience)
    endless = slow & ~caused & (to_go > _ENDLESS[0]) & (watch.slow > _ENDLESS[1])
    found = select(endless, found._replace(cause=jnp.int32(Cause.ENDLESS)), found)

    # A state can outgrow its absolute tolerance.
    fails = (stuck & ended) | stalled | endless | (slow & (found.cause == Cause.TOLERANCE))
    watch_after = StallMonitor(jnp.where(slow, watch.slow + attempts, 0), first_h, streak, found)
    return select(running | ended, watch_after, watch), jnp.where(fails, status_of(found.cause), status)
