"""The last step of a solve that an event ends: taken again, and cut at the root. Plain JAX differentiates it."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from densor._common.control_flow import select
from densor._common.jax_compat import vary_like
from densor.ode.driver import Ending, Outputs, crosses
from densor.ode.loops import when, with_tangent
from densor.ode.problem import Data, Problem, System, gap, system_of
from densor.ode.solvers.base import interpolate, settled
from densor.ode.status import Status


def _onto_the_zero(system: System, elsewhere: Array, t: Array, h: Array, y: Array, velocity: Array) -> Array:
    """Move the state along its path by Newton's steps, to remove what rounding has left of the event function.

    The interpolant has the rounding error of the state at the start of the step, which may be far larger than `y`. A
    solve that is restarted from here could not tell that from a real distance to the zero.
    """
    t, h, y, velocity = lax.stop_gradient((t, h, y, velocity))
    limit = (jnp.finfo(y.dtype).eps ** 0.5 * h + 4 * gap(t)).astype(y.dtype)
    for _ in range(2):
        found = lax.stop_gradient(jax.jvp(lambda y: system.event(t, y), (y,), (velocity,)))
        value, slope = system.problem.group.from_least(elsewhere, found)
        y = jnp.where(jnp.abs(value) < limit * jnp.abs(slope), y - value / slope * velocity, y)
    return y


def _cut_step(problem: Problem, data: Data, outputs: Outputs, ending: Ending) -> Outputs:
    system, solver, (t, y) = system_of(problem, data), problem.solver, outputs[:2]
    context, h, group = system.context(t, y), lax.stop_gradient(ending.event_end - t), problem.group
    rows = solver.interpolant(context, t, y, h, solver.step(context, t, y, h, solver.start(context, t, y)).stages)

    def state(elapsed: Array) -> Array:
        return interpolate(rows, y, h.astype(y.dtype), elapsed.astype(y.dtype))

    def event(elapsed: Array) -> Array:
        return system.event(t + elapsed, state(elapsed))

    def has_crossed(elapsed: Array) -> Array:
        return crosses(system, ending.event_sign, lax.stop_gradient(event(elapsed)))

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        return select(group.any(has_crossed(middle)), (ends[0], middle), (middle, ends[1]))

    root = elapsed = lax.fori_loop(0, jnp.finfo(t.dtype).nmant + 8, halve, vary_like((jnp.zeros_like(h), h)))[1]
    elsewhere = ~has_crossed(root)  # whether the event is that of another device
    # Newton's steps from the root do not move it, and each doubles the order of its derivatives that is right.
    for _ in range(2):
        value, slope = group.from_least(elsewhere, jax.jvp(event, (elapsed,), (jnp.ones_like(h),)))
        shift = (value - lax.stop_gradient(value)) / jnp.where(slope == 0, jnp.inf, slope)
        elapsed = with_tangent(root, elapsed - shift.astype(h.dtype))
    end, last = t + elapsed, ending.report.accepted - 1
    y1, velocity = jax.jvp(state, (elapsed,), (jnp.ones_like(h),))
    y1 = settled(y1)  # or XLA may round it in two ways
    outputs = outputs._replace(t=end, y=with_tangent(_onto_the_zero(system, elsewhere, end, h, y1, velocity), y1))
    if data.ts is not None and outputs.ys is not None:
        inside = (jnp.arange(len(data.ts)) >= ending.saved) & (data.ts <= end)
        outputs = outputs._replace(
            ys=jnp.where(inside[:, None], jax.vmap(state)(jnp.where(inside, data.ts - t, 0)), outputs.ys)
        )
    shrunk = jnp.stack([row * (elapsed / h).astype(y.dtype) ** k for k, row in enumerate(rows)])
    return outputs.with_step(last, end, outputs.y, shrunk)


def finish(problem: Problem, data: Data, outputs: Outputs, ending: Ending) -> Outputs:
    fired = ending.report.status == Status.EVENT
    # A member with no event may compute NaNs here, and none of them may reach its cotangents.
    gated = select(fired, (data, outputs), lax.stop_gradient((data, outputs)))
    return when(fired, lambda: _cut_step(problem, *gated, ending), outputs)
