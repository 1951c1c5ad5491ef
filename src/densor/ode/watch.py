"""The check between windows of steps, which ends a solve that is stuck or has stalled.

A stall needs all of: a huge number of steps still to go, even if they keep growing as they have; a cause that the
diagnosis can show; and both for a long time. The more steps there are to go, the less time is long.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from densor._common.control_flow import row, select
from densor.ode.diagnosis import Symptoms, diagnose, no_evidence
from densor.ode.loops import when
from densor.ode.options import PIDController
from densor.ode.problem import System
from densor.ode.status import RUNNING, STATUS_OF, STUCK, Cause, Evidence, Status
from densor.ode.stepping import Point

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


class Watch(NamedTuple):
    slow: Array  # attempts in a row with a huge number to go
    first_h: Array  # the mean size when they began
    streak: Array  # roughly, those of them with a cause
    evidence: Evidence


def start_watch(point: Point) -> Watch:
    zero = jnp.zeros((), jnp.float32)
    return Watch(zero, jnp.zeros_like(point.t), zero, no_evidence(point.y))


def status_of(cause: Array) -> Array:
    return row(jnp.asarray(np.array([STATUS_OF[each] for each in Cause], np.int32)), cause)


def check(
    system: System, watch: Watch, window: Window, point: Point, last: Symptoms, status: Array
) -> tuple[Watch, Array]:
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
    found = when(slow | ended, lambda: lax.stop_gradient(diagnose(system, t, y, symptoms)), no_evidence(y))

    caused = slow & (found.cause != Cause.NONE)
    streak = jnp.where(caused, watch.streak + attempts, 0.9 * watch.streak)
    huge, patience = (jnp.where(found.cause == Cause.STIFF, *pair) for pair in zip(_STIFF_LIMITS, _LIMITS, strict=True))
    stalled = caused & (streak >= _MIN_STREAK) & (to_go > huge) & (streak * to_go > patience)
    endless = slow & ~caused & (to_go > _ENDLESS[0]) & (watch.slow > _ENDLESS[1])
    found = select(endless, found._replace(cause=jnp.int32(Cause.ENDLESS)), found)

    # A state can outgrow its absolute tolerance.
    fails = (stuck & ended) | stalled | endless | (slow & (found.cause == Cause.TOLERANCE))
    watch_after = Watch(jnp.where(slow, watch.slow + attempts, 0), first_h, streak, found)
    return select(running | ended, watch_after, watch), jnp.where(fails, status_of(found.cause), status)
