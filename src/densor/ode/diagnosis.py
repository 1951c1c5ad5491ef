"""Why steps have become so small: probes of the field around the point where they did."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from densor.jax_compat import vary_like
from densor.ode.loops import row, select
from densor.ode.options import ConstantStep
from densor.ode.problem import System, gap, rms
from densor.ode.status import Cause, Evidence

_HALVINGS, _POWERS = 14, 6
_HOPELESS_TOLERANCE = 0.01  # of the state's own rounding


class Symptoms(NamedTuple):
    """What the recent attempts showed."""

    h: Array  # a typical size
    stuck: Array  # whether no further step is possible
    nonfinite: Array
    unconverged: Array


def evidence(cause: Cause, size: Array, measure: Array) -> Evidence:
    """`cause`, at the component where `size` is greatest."""
    component = lax.argmax(jnp.where(jnp.isnan(size), jnp.inf, jnp.abs(size)), 0, jnp.int32)
    return Evidence(jnp.int32(cause), component, measure.astype(size.dtype))


def no_evidence(y: Array) -> Evidence:
    return Evidence(jnp.int32(Cause.NONE), jnp.int32(0), jnp.zeros((), y.dtype))


def first_of(findings: list[tuple[Array, Evidence]], otherwise: Evidence) -> Evidence:
    for holds, found in reversed(findings):
        otherwise = select(holds, found, otherwise)
    return otherwise


def nonfinite_in(cause: Cause, values: Array) -> tuple[Array, Evidence]:
    found = evidence(cause, (~jnp.isfinite(values)).astype(values.dtype), values[0])
    return ~jnp.all(jnp.isfinite(values)), found._replace(measure=row(values, found.component))


def tolerance_too_fine(system: System, y: Array) -> tuple[Array, Evidence]:
    roundings = jnp.finfo(y.dtype).eps * jnp.abs(y) / system.scale(y)
    hopeless = (_HOPELESS_TOLERANCE * rms(roundings) > 1) & (not isinstance(system.problem.controller, ConstantStep))
    return hopeless, evidence(Cause.TOLERANCE, roundings, jnp.max(roundings))


class _Probe:
    """The field near a point. Differences are in tolerances."""

    def __init__(self, system: System, t: Array, y: Array, h: Array) -> None:
        self.field, self.t, self.y, self.scale = system.field_from(t), t, y, system.scale(y)
        self.h = jnp.maximum(h, gap(t))
        self.dt = self.h.astype(y.dtype)
        # Here; just before and after; and ahead along the slope, ever further.
        self.slope = self.field(t, y)
        times = t + self.h * np.array([-4, 4, 1, 8, 64], t.dtype)
        states = y[None] + self.dt * np.array([0, 0, 1, 8, 64], y.dtype)[:, None] * self.slope[None]
        self.before, self.later, *self.ahead = lax.map(lambda at: self.field(*at), (times, states))

    def size(self, x: Array) -> Array:
        return jnp.max(jnp.abs(x / self.scale))

    def kink(self) -> tuple[Array, Evidence]:
        """Halve a stretch of the path towards the greatest change. A smooth field's change halves with it."""
        reach = 4 * self.dt * self.slope

        def halve(_: int, ends: tuple[Array, ...]) -> tuple[Array, ...]:
            low, high, f_low, f_high = ends
            middle = low + (high - low) / 2
            f_middle = self.field(self.t, middle)
            first = self.size(f_middle - f_low) > self.size(f_high - f_middle)
            halved = select(first, (low, middle, f_low, f_middle), (middle, high, f_middle, f_high))
            resolved = self.size(high - low) > 4 * jnp.finfo(low.dtype).eps * self.size(low)
            return select(resolved, halved, ends)

        far = self.field(self.t, self.y + reach)
        low, high, f_low, f_high = lax.fori_loop(
            0, _HALVINGS, halve, vary_like((self.y, self.y + reach, self.slope, far))
        )
        jump = self.size(f_high - f_low)
        steepening = (jump / self.size(high - low)) / (self.size(far - self.slope) / self.size(reach))
        # A path that merely crosses a switch is healthy. One that is pushed back onto it is trapped.
        back = self.field(self.t, high + self.dt * f_high)
        trapped = self.size(back - f_low) < self.size(back - f_high)
        found = evidence(Cause.KINK, (f_high - f_low) / self.scale, jump)
        found = found._replace(measure=jnp.abs(row(f_high - f_low, found.component)))
        return (steepening > 16) & (jump * self.dt > 1e-3) & trapped, found

    def stiffness(self) -> tuple[Array, Evidence]:
        """The fastest rate of the field by power iteration, against the step and against the solution's own pace."""
        nudge = self.scale + 1000 * jnp.finfo(self.y.dtype).eps * jnp.abs(self.y)

        def power(_: int, pair: tuple[Array, Array]) -> tuple[Array, Array]:
            image = (self.field(self.t, self.y + nudge * pair[0]) - self.slope) / nudge
            rate = jnp.max(jnp.abs(image))
            return jnp.where(rate > 0, image / rate, 0), jnp.stack([rate, pair[1][0]])

        start = np.cos(2.4 * np.arange(len(self.y))).astype(self.y.dtype), jnp.zeros(2, self.y.dtype)
        direction, rates = lax.fori_loop(0, _POWERS, power, vary_like(start, self.y))
        rate = jnp.sqrt(rates[0]) * jnp.sqrt(rates[1])  # two in a row, since a complex pair makes them swing
        quiet = rms(self.dt * self.slope / (0.01 * jnp.abs(self.y) + 30 * self.scale)) < 1
        return (rate * self.dt > 0.2) & quiet, evidence(Cause.STIFF, direction, rate)

    def jump_in_time(self) -> tuple[Array, Evidence]:
        change = self.later - self.slope
        found = evidence(Cause.JUMP, change / self.scale, self.dt)
        sudden = self.size(change) > 100 * self.size(self.slope - self.before)
        return sudden & (self.size(change) * self.dt > 0.1), found._replace(
            measure=jnp.abs(row(change, found.component))
        )


def _runaway(system: System, probe: _Probe, stuck: Array) -> list[tuple[Array, Evidence]]:
    """The slope has grown far past its mean, towards an infinite state or towards a singular one."""
    y, y0, slope = probe.y, system.data.y0, probe.slope
    elapsed = (probe.t - system.data.t0).astype(y.dtype)
    fastest = evidence(
        Cause.BLOW_UP, slope / (probe.scale + system.scale(y0)) * jnp.abs(y - y0) / system.scale(y0), elapsed
    )
    at, start, rate = (row(x, fastest.component) for x in (y, y0, slope))
    sudden = stuck & (jnp.abs(rate) * elapsed > 100 * jnp.abs(at - start)) & (at != start)
    growing = (jnp.abs(at) > 2 * jnp.abs(start)) & (jnp.sign(at) == jnp.sign(rate))
    overflows = stuck & (jnp.max(jnp.abs(y)) > jnp.finfo(y.dtype).max ** 0.45)
    fastest = fastest._replace(measure=rate)
    return [
        (overflows, evidence(Cause.BLOW_UP, y, rate)),
        (sudden & growing, fastest),
        (sudden, fastest._replace(cause=jnp.int32(Cause.SINGULAR))),
    ]


def diagnose(system: System, t: Array, y: Array, symptoms: Symptoms) -> Evidence:
    """The cause of the symptoms. A solve that is not stuck may have none."""
    probe = _Probe(system, t, y, symptoms.h)
    overflow, blow_up, singular = _runaway(system, probe, symptoms.stuck)
    ahead = [nonfinite_in(Cause.BAD_FIELD_AHEAD, slope) for slope in probe.ahead]
    stiff, jump = probe.stiffness(), probe.jump_in_time()
    nowhere = no_evidence(y)
    findings = [
        overflow,
        blow_up,
        *((symptoms.nonfinite & holds, found) for holds, found in ahead),
        tolerance_too_fine(system, y),
        probe.kink(),
        (symptoms.stuck & jump[0], jump[1]),
        singular,
        (stiff[0] & (not system.problem.solver.is_implicit), stiff[1]),
        (symptoms.unconverged, nowhere._replace(cause=jnp.int32(Cause.NEWTON))),
        (symptoms.nonfinite, nowhere._replace(cause=jnp.int32(Cause.BAD_STAGE))),
        (symptoms.stuck, nowhere._replace(cause=jnp.int32(Cause.TIME), measure=gap(t).astype(y.dtype))),
    ]
    return first_of(findings, nowhere)
