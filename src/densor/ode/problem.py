"""A solve as a static `Problem` and arrays of `Data`, and the flat, forward-running `System` that they make."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from densor.ode.layout import Layout
from densor.ode.loops import with_tangent
from densor.ode.options import BacksolveAdjoint, CheckpointAdjoint, ConstantStep, PIDController
from densor.ode.solvers.base import Context, Solver
from densor.ode.tracing import Traced


@dataclass(frozen=True)
class Problem:
    layout: Layout
    field: Traced
    event: Traced | None
    event_direction: int
    solver: Solver
    controller: PIDController | ConstantStep
    adjoint: CheckpointAdjoint | BacksolveAdjoint
    max_steps: int | None
    capacity: int  # how many steps are recorded
    dense: bool
    detect_stalls: bool
    throw: bool | str


class Data(NamedTuple):
    """Times are multiplied by `direction`, so that they increase. An input that was not given is None."""

    y0: Array
    t0: Array
    t1: Array
    ts: Array | None
    jumps: Array | None
    constants: list[Array]
    event_constants: list[Array]
    direction: Array
    dt0: Array | None
    rtol: Array
    atol: Array


def rms(x: Array) -> Array:
    return jnp.sqrt(jnp.mean(jnp.square(x)))


def gap(t: Array) -> Array:
    """Between one and two times the distance from `t` to the next number."""
    info = jnp.finfo(t.dtype)
    return jnp.maximum(jnp.abs(lax.stop_gradient(t)) * info.eps, 4 * info.tiny)


@dataclass(frozen=True)
class System:
    problem: Problem
    data: Data
    field: Callable[[Array, Array], Array]
    event: Callable[[Array, Array], Array] | None = None

    def scale(self, *states: Array) -> Array:
        """The tolerance of each component."""
        size = jnp.abs(states[0]) if len(states) == 1 else jnp.maximum(*map(jnp.abs, states))
        return jnp.maximum(self.data.atol + self.data.rtol * size, jnp.finfo(size.dtype).tiny)

    def stop_after(self, t: Array) -> Array:
        """The next time that a step must end at."""
        jumps, t1 = self.data.jumps, self.data.t1
        return t1 if jumps is None else jnp.where((jump := self._jump_after(t)) < t1, jump, t1)

    def _jump_after(self, t: Array) -> Array:
        assert self.data.jumps is not None
        return jnp.min(jnp.where(self.data.jumps > t, self.data.jumps, jnp.finfo(t.dtype).max))

    def field_from(self, t: Array) -> Callable[[Array, Array], Array]:
        """The field as a step from `t` sees it: times are kept strictly between the jumps on either side."""
        if self.data.jumps is None:
            return self.field
        low = jnp.max(jnp.where(self.data.jumps <= t, self.data.jumps, jnp.finfo(t.dtype).min))
        high = self._jump_after(t)
        return lambda s, y: self.field(with_tangent(jnp.clip(s, low + gap(low), high - gap(high)), s), y)

    def context(self, t: Array, y: Array) -> Context:
        def norm(error: Array, y1: Array) -> Array:
            error, *ends = lax.stop_gradient((error, y, y1))
            return rms(error / self.scale(*ends))

        interpolates = self.data.ts is not None or self.problem.dense or self.event is not None
        return Context(self.field_from(t), norm, interpolates)


# Jitted, so that all the stages of all the passes share one trace, one derivative and one lowering.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _slope(field: Traced, layout: Layout, constants: list[Array], direction: Array, t: Array, y: Array) -> Array:
    return direction.astype(y.dtype) * layout.pack(field(constants, direction * t, layout.leaves(y)))


def system_of(problem: Problem, data: Data) -> System:
    def event(t: Array, y: Array) -> Array:
        assert problem.event is not None
        (value,) = problem.event(data.event_constants, data.direction * t, problem.layout.leaves(y))
        return jnp.reshape(value, ()).astype(y.dtype)

    field = functools.partial(_slope, problem.field, problem.layout, data.constants, data.direction)
    return System(problem, data, field, event if problem.event else None)
