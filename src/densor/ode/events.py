"""The last step of a solve that an event ends: taken again, and cut at the root. Plain JAX differentiates it."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from densor._common.control_flow import select
from densor._common.jax_compat import vary_like
from densor.ode.lockstep import compute_if, with_tangent
from densor.ode.problem import Data, Problem, System, resolution, system_of
from densor.ode.solvers.base import interpolate, materialize
from densor.ode.status import Outputs, Status, Termination
from densor.ode.stepping import Point

_ROUNDINGS = 2


def crosses(system: System, before: Array, now: Array) -> Array:
    """Whether the event fires as its function goes from the value `before` to the value `now`."""
    rises, falls = (before < 0) & (now >= 0), (before > 0) & (now <= 0)
    return {1: rises, -1: falls, 0: rises | falls}[system.problem.event_direction]


def value_at_start(system: System, point: Point) -> tuple[Array, Array]:
    """The event function's value at the start, and the size below which rounding leaves its sign open.

    A solve that is restarted from an event begins within rounding of the zero, on either side. The function is tried on
    states that are a few roundings away, in three patterns since any one of them might leave it unchanged.
    """
    t, y, h, slope = lax.stop_gradient((point.t, point.y, point.h, system.problem.solver.slope(point.memory)))
    h = jnp.minimum(h, lax.stop_gradient(system.data.t1) - t).astype(y.dtype)
    alternating = 1 - 2 * (jnp.arange(len(y)) % 2).astype(y.dtype)
    nudges = jnp.stack([0 * y, y, alternating * y, jnp.sign(slope) * jnp.abs(y) + h * slope])
    states = y[None] + _ROUNDINGS * jnp.finfo(y.dtype).eps * nudges
    values = lax.stop_gradient(lax.map(lambda state: system.event(t, state), states))
    changes = jnp.abs(values - values[0])
    noise = jnp.max(jnp.where(jnp.isfinite(changes), changes, 0))
    return jnp.where(jnp.abs(values[0]) <= noise, 0, values[0]), noise


def _onto_the_zero(system: System, elsewhere: Array, t: Array, h: Array, y: Array, velocity: Array) -> Array:
    """Move the state along its path by Newton's steps, to remove what rounding has left of the event function.

    The interpolant has the rounding error of the state at the start of the step, which may be far larger than `y`. A
    solve that is restarted from here could not tell that from a real distance to the zero.
    """
    t, h, y, velocity = lax.stop_gradient((t, h, y, velocity))
    limit = (jnp.finfo(y.dtype).eps ** 0.5 * h + 4 * resolution(t)).astype(y.dtype)
    for _ in range(2):
        found = lax.stop_gradient(jax.jvp(lambda y: system.event(t, y), (y,), (velocity,)))
        value, slope = system.problem.group.from_lowest_rank(elsewhere, found)
        y = jnp.where(jnp.abs(value) < limit * jnp.abs(slope), y - value / slope * velocity, y)
    return y


def _cut_step(problem: Problem, data: Data, outputs: Outputs, termination: Termination) -> Outputs:
    system, solver, (t, y) = system_of(problem, data), problem.solver, outputs[:2]
    context, h, group = system.context(t, y), lax.stop_gradient(termination.event_end - t), problem.group
    rows = solver.interpolant(context, t, y, h, solver.step(context, t, y, h, solver.start(context, t, y)).stages)

    def state(elapsed: Array) -> Array:
        return interpolate(rows, y, h.astype(y.dtype), elapsed.astype(y.dtype))

    def event(elapsed: Array) -> Array:
        return system.event(t + elapsed, state(elapsed))

    def has_crossed(elapsed: Array) -> Array:
        return crosses(system, termination.event_sign, lax.stop_gradient(event(elapsed)))

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        return select(group.any(has_crossed(middle)), (ends[0], middle), (middle, ends[1]))

    root = elapsed = lax.fori_loop(0, jnp.finfo(t.dtype).nmant + 8, halve, vary_like((jnp.zeros_like(h), h)))[1]
    elsewhere = ~has_crossed(root)  # whether the event is that of another device
    # Newton's steps from the root do not move it, and each doubles the order of its derivatives that is right.
    for _ in range(2):
        value, slope = group.from_lowest_rank(elsewhere, jax.jvp(event, (elapsed,), (jnp.ones_like(h),)))
        shift = (value - lax.stop_gradient(value)) / jnp.where(slope == 0, jnp.inf, slope)
        elapsed = with_tangent(root, elapsed - shift.astype(h.dtype))
    end, last = t + elapsed, termination.report.accepted - 1
    y1, velocity = jax.jvp(state, (elapsed,), (jnp.ones_like(h),))
    y1 = materialize(y1)  # or XLA may round it in two ways
    outputs = outputs._replace(t=end, y=with_tangent(_onto_the_zero(system, elsewhere, end, h, y1, velocity), y1))
    if data.ts is not None and outputs.ys is not None:
        inside = (jnp.arange(len(data.ts)) >= termination.saved) & (data.ts <= end)
        outputs = outputs._replace(
            ys=jnp.where(inside[:, None], jax.vmap(state)(jnp.where(inside, data.ts - t, 0)), outputs.ys)
        )
    shrunk = jnp.stack([row * (elapsed / h).astype(y.dtype) ** k for k, row in enumerate(rows)])
    return outputs.with_step(last, end, outputs.y, shrunk)


def end_at_event(problem: Problem, data: Data, outputs: Outputs, termination: Termination) -> Outputs:
    fired = termination.report.status == Status.EVENT
    # A member with no event may compute NaNs here, and none of them may reach its cotangents.
    gated = select(fired, (data, outputs), lax.stop_gradient((data, outputs)))
    return compute_if(fired, lambda: _cut_step(problem, *gated, termination), outputs)
