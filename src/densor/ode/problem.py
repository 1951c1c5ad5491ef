"""The user's functions as jaxprs, with all the arrays that they hold or close over made explicit."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from densor._common import jax_compat, jaxprs
from densor._common.arguments import call_user_function
from densor._common.flattening import FlatLayout
from densor._common.pytrees import StaticPart, partition
from densor.ode.lockstep import DeviceGroup, with_tangent
from densor.ode.options import BacksolveAdjoint, CheckpointAdjoint, ConstantStep, PIDController
from densor.ode.solvers.base import Context, Solver
from densor.whole_loops.limits import equations


class TracedFunction(NamedTuple):
    """A function of `(constants, t, leaves of y)`. The constants are its own, and then those of `args`."""

    jaxpr: Any
    output: FlatLayout

    @property
    def has_custom_vjp(self) -> bool:
        return any(eqn.primitive.name == "custom_vjp_call" for eqn in equations(self.jaxpr))

    def __call__(self, constants: Sequence[Array], t: Array, leaves: Sequence[Array]) -> list[Array]:
        closed = len(self.jaxpr.constvars)
        found = jax_compat.evaluate(self.jaxpr, constants[:closed], *constants[closed:], t, *leaves)
        return list(map(jax_compat.unsharded, found))


@functools.lru_cache(maxsize=128)
def _jitted(name: str, skeleton: StaticPart, y_structure: Any) -> Any:
    def traced(arrays: list[Array], t: Array, y: list[Array]) -> Any:
        function, args = skeleton.fill(arrays)
        form = f"{name}(t, y, args), with `args` as one argument"
        found = call_user_function(name, form, function, t, jax.tree.unflatten(y_structure, y), args)
        return _as_arrays(found, jax.tree.unflatten(y_structure, y))

    return jax.jit(traced, keep_unused=True)


def _as_arrays(output: Any, y: Any) -> Any:
    """A list may stand for an array, as it does in SciPy."""
    return jnp.asarray(output) if isinstance(output, list | tuple) and isinstance(y, jax.Array) else output


def trace_function(
    name: str, function: Callable[..., Any], args: Any, t: Array, y: Any
) -> tuple[TracedFunction, list[Array]]:
    """`function` and its constants. Tracing is cached as `jax.jit` caches it, unless an argument may have changed."""
    packed, (y_leaves, y_structure) = partition((function, args)), jax.tree.flatten(y)
    jitted = (_jitted.__wrapped__ if packed.static.is_mutable else _jitted)(name, packed.static, y_structure)
    arrays = jax_compat.vary_like(list(map(jax_compat.unsharded, packed.leaves)), t)
    jaxpr, closed, output = jax_compat.closure_of(jitted, arrays, t, y_leaves)
    return TracedFunction(jaxprs.interned(jaxpr), FlatLayout.of(output, "y")), [*closed, *arrays]


class Inputs(NamedTuple):
    """One value for each of the entries of `Data` that the steps can be differentiated by."""

    y0: Any
    t0: Any
    t1: Any
    jumps: Any
    constants: tuple[Any, ...]

    @staticmethod
    def of(data: "Data") -> "Inputs":
        return Inputs(data.y0, data.t0, data.t1, data.jumps, tuple(data.constants))

    @property
    def any_time(self) -> bool:
        """Where the values are flags: whether that of `t0`, `t1` or the jumps is set."""
        return any(jax.tree.leaves((self.t0, self.t1, self.jumps)))


class Perturbation(NamedTuple):
    """What is constant about the probes of one solve."""

    inputs: Inputs  # None for an input that is not differentiated
    noise: Array  # random numbers, of which each step takes a window as long as the state
    unit: Array  # the least size of a differentiated parameter, or 1 if that is more


@dataclass(frozen=True)
class Probing:
    """Which derivatives of a solve have their error controlled. See `probes.py`."""

    order: int
    perturbed: Inputs  # whether each input is differentiated
    is_nested: bool = False  # whether the loop that carries the probes is itself differentiated
    lacks_forward_mode: bool = False  # whether the field holds a `custom_vjp`

    @property
    def is_timed(self) -> bool:
        return self.perturbed.any_time


@dataclass(frozen=True)
class Problem:
    layout: FlatLayout
    field: TracedFunction
    event: TracedFunction | None
    event_direction: int
    solver: Solver
    controller: PIDController | ConstantStep
    adjoint: CheckpointAdjoint | BacksolveAdjoint
    max_steps: int | None
    capacity: int  # how many steps are recorded
    dense: bool
    detect_stalls: bool
    throw: bool | str
    group: DeviceGroup
    probing: Probing | None = None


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


def resolution(t: Array) -> Array:
    """Between one and two times the distance from `t` to the next number."""
    info = jnp.finfo(t.dtype)
    return jnp.maximum(jnp.abs(lax.stop_gradient(t)) * info.eps, 4 * info.tiny)


@dataclass(frozen=True)
class System:
    problem: Problem
    data: Data
    slope: Callable[[Data, Array, Array], Array]  # the field, for any data
    perturbation: Perturbation | None = None  # set by `probes.with_perturbation`

    def field(self, t: Array, y: Array) -> Array:
        return self.slope(self.data, t, y)

    def event(self, t: Array, y: Array) -> Array:
        assert self.problem.event is not None
        (value,) = self.problem.event(self.data.event_constants, self.data.direction * t, self.problem.layout.leaves(y))
        return jnp.reshape(value, ()).astype(y.dtype)

    def norm(self, error: Array, y0: Array, y1: Array) -> Array:
        """The size in tolerances of an error in the step from `y0` to `y1`."""
        error, *ends = lax.stop_gradient((error, y0, y1))
        return self.problem.group.rms(error / self.scale(*ends))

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

    def clamp_from(self, t: Array, roundings: int = 1) -> Callable[[Array], Array]:
        """The function that keeps the times of a step from `t` strictly between the jumps on either side."""
        if self.data.jumps is None:
            return lambda s: s
        low = jnp.max(jnp.where(self.data.jumps <= t, self.data.jumps, jnp.finfo(t.dtype).min))
        high = self._jump_after(t)
        return lambda s: with_tangent(
            jnp.clip(s, low + roundings * resolution(low), high - roundings * resolution(high)), s
        )

    def field_from(self, t: Array) -> Callable[[Array, Array], Array]:
        """The field as a step from `t` sees it."""
        clamp = self.clamp_from(t)
        return lambda s, y: self.field(clamp(s), y)

    def context(self, t: Array, y: Array) -> Context:
        interpolates = self.data.ts is not None or self.problem.dense or self.problem.event is not None
        return Context(self.field_from(t), lambda error, y1: self.norm(error, y, y1), interpolates, self.problem.group)


# Jitted, so that all the stages of all the passes share one trace, one derivative and one lowering.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _slope(
    field: TracedFunction, layout: FlatLayout, constants: list[Array], direction: Array, t: Array, y: Array
) -> Array:
    return direction.astype(y.dtype) * layout.pack(field(constants, direction * t, layout.leaves(y)))


def system_of(problem: Problem, data: Data) -> System:
    def slope(data: Data, t: Array, y: Array) -> Array:
        return _slope(problem.field, problem.layout, list(data.constants), data.direction, t, y)

    return System(problem, data, slope)
