"""Events, which end an ODE solve where the user's *event function* g(t, y) changes sign, and the search for that root.

The solve's loop (`driver.py`) only detects the change of sign, and stops before the step that contains it. That step is
then taken again outside the loop, and cut at the root, which bisection finds on the step's interpolant. Bisection has
no useful derivative, so iterations of Newton's method follow. The root keeps the value that bisection gave, but takes
its derivative from those iterations. That derivative is the one that the implicit function theorem gives. So JAX can
differentiate the cut step without a custom rule.
"""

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

# At the start, the event function counts as 0 if a relative change in the state of this many machine epsilons could
# make it 0. The number is small because a larger one makes a float32 solve miss real events.
_ROUNDINGS = 2


def crosses(system: System, before: Array, now: Array) -> Array:
    """Return whether the event fires as its function goes from the value `before` to the value `now`."""
    rises, falls = (before < 0) & (now >= 0), (before > 0) & (now <= 0)
    return {1: rises, -1: falls, 0: rises | falls}[system.problem.event_direction]


def value_at_start(system: System, point: Point) -> tuple[Array, Array]:
    """Return the event function's value at the start, and its rounding noise. A value within the noise becomes 0.

    A solve that is restarted from an event begins within rounding of the zero, on either side. The noise is the largest
    change in the function when the state is nudged by `_ROUNDINGS` epsilons. Three directions are tried, since any
    single one might leave the function unchanged.
    """
    t, y, h, slope = lax.stop_gradient((point.t, point.y, point.h, system.solver.slope(point.memory)))
    h = jnp.minimum(h, lax.stop_gradient(system.data.t1) - t).astype(y.dtype)
    alternating = 1 - 2 * (jnp.arange(len(y)) % 2).astype(y.dtype)
    nudges = jnp.stack([0 * y, y, alternating * y, jnp.sign(slope) * jnp.abs(y) + h * slope])
    states = y[None] + _ROUNDINGS * jnp.finfo(y.dtype).eps * nudges
    values = lax.stop_gradient(lax.map(lambda state: system.event(t, state), states))
    changes = jnp.abs(values - values[0])
    noise = jnp.max(jnp.where(jnp.isfinite(changes), changes, 0))
    return jnp.where(jnp.abs(values[0]) <= noise, 0, values[0]), noise


def _project_onto_root(system: System, elsewhere: Array, t: Array, h: Array, y: Array, velocity: Array) -> Array:
    """Move the state `y` along its path by Newton's method, to make the event function 0 to within `y`'s rounding.

    The interpolant has the rounding error of the state at the start of the step, and that state may be far larger than
    `y`. A solve that is restarted from `y` could not tell such an error from a real distance to the zero. If several
    devices each hold a part of the state, `elsewhere` is true on those whose own event function did not change sign.
    `velocity` is the state's derivative in time.
    """
    t, h, y, velocity = lax.stop_gradient((t, h, y, velocity))
    limit = (jnp.finfo(y.dtype).eps ** 0.5 * h + 4 * resolution(t)).astype(y.dtype)
    for _ in range(2):
        value_and_slope = lax.stop_gradient(jax.jvp(lambda y: system.event(t, y), (y,), (velocity,)))
        value, slope = system.group.from_lowest_score(elsewhere, value_and_slope)
        y = jnp.where(jnp.abs(value) < limit * jnp.abs(slope), y - value / slope * velocity, y)
    return y


def _cut_step(problem: Problem, data: Data, outputs: Outputs, termination: Termination) -> Outputs:
    """Take the step that contains the event again, and return the outputs with that step cut at the root."""
    system, solver = system_of(problem, data), problem.solver
    t, y = outputs.t, outputs.y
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
    # These iterations of Newton's method change only the root's derivatives, and not its value. After one iteration the
    # first derivative is right, and after two the second and third derivatives are right as well.
    for _ in range(2):
        value, slope = group.from_lowest_score(elsewhere, jax.jvp(event, (elapsed,), (jnp.ones_like(h),)))
        shift = (value - lax.stop_gradient(value)) / jnp.where(slope == 0, jnp.inf, slope)
        elapsed = with_tangent(root, elapsed - shift.astype(h.dtype))
    end, last = t + elapsed, termination.report.accepted - 1  # `last` is this step's index among the recorded steps.
    y1, velocity = jax.jvp(state, (elapsed,), (jnp.ones_like(h),))
    y1 = materialize(y1)  # Otherwise XLA may compute it twice, and round it in two ways.
    outputs = outputs._replace(t=end, y=with_tangent(_project_onto_root(system, elsewhere, end, h, y1, velocity), y1))
    if data.ts is not None and outputs.ys is not None:
        inside = (jnp.arange(len(data.ts)) >= termination.saved) & (data.ts <= end)
        ys = jax.vmap(state)(jnp.where(inside, data.ts - t, 0))
        outputs = outputs._replace(ys=jnp.where(inside[:, None], ys, outputs.ys))
    # The interpolant is a polynomial in the fraction of the step, so it is rescaled to the shortened step.
    shrunk = jnp.stack([row * (elapsed / h).astype(y.dtype) ** k for k, row in enumerate(rows)])
    return outputs.with_step(last, end, outputs.y, shrunk)


def end_at_event(problem: Problem, data: Data, outputs: Outputs, termination: Termination) -> Outputs:
    """Return the loop's outputs, continued up to the event if one has ended the solve."""
    fired = termination.report.status == Status.EVENT
    # Under `vmap`, a solve with no event also runs `_cut_step`, and may get NaNs there. Stopping the gradient keeps
    # those NaNs out of that solve's cotangents.
    gated = select(fired, (data, outputs), lax.stop_gradient((data, outputs)))
    return compute_if(fired, lambda: _cut_step(problem, *gated, termination), outputs)
