"""Reverse mode through a loop of unknown length, in fixed memory.

Going forwards, every `stride`-th step is stored, and the stride doubles when the store is full. Going backwards, the
store is a stack: the step on top is reversed if it is the last one left, and otherwise the solve is run again from
it, pushing steps at the spacing of Griewank's binomial scheme. "Last" is judged by time and not by count, so a rerun
that rounds differently, and takes slightly different steps, still meets the part that has been reversed.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from densor._common.control_flow import row, select, with_row
from densor.ode.driver import Observer, interpolant_if
from densor.ode.lockstep import member_is_active, while_any
from densor.ode.options import CheckpointAdjoint, ConstantStep
from densor.ode.probes import extended, with_perturbation
from densor.ode.problem import Data, Inputs, Problem, System, system_of
from densor.ode.solvers.base import interpolate
from densor.ode.status import Outputs, Status, Termination
from densor.ode.stepping import Attempt, Point, advance, attempt_step, take_step

_BUDGET_BYTES, _FEWEST, _MOST = 8 << 20, 24, 512


class Checkpoint(NamedTuple):
    point: Point
    end: Array  # of the step that was accepted from there


class Store(NamedTuple):
    """Step n of the first pass is in slot n modulo an odd number, so doubling the stride moves nothing."""

    slots: Checkpoint  # the last is spare
    stride: Array


def _sizes(problem: Problem, point: Point) -> tuple[int, int]:
    """The slots of the first pass, and all of them."""
    if problem.capacity:  # outputs are indexed by step, so nothing may be rerun
        return problem.capacity | 1, (problem.capacity | 1) + 2
    assert isinstance(problem.adjoint, CheckpointAdjoint)
    each = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(point))
    total = problem.adjoint.checkpoints or min(max(_BUDGET_BYTES // each, _FEWEST), _MOST)
    return (2 * total // 3 - 1) | 1, total + 1


def _put(slots: Checkpoint, slot: Array, checkpoint: Checkpoint) -> Checkpoint:
    return jax.tree.map(lambda buffer, value: with_row(buffer, slot, value), slots, checkpoint)


def observer(problem: Problem) -> Observer:
    """What fills the store during the forward pass."""

    def stored(point: Point) -> Point:
        # Constant steps do not depend on the probe. And the store's type must not change when a gradient that has been
        # traced is differentiated again, so it has no room for probes of higher order.
        return point._replace(probes=() if isinstance(problem.controller, ConstantStep) else point.probes[:1])

    def start(point: Point) -> Store:
        point = stored(point)
        slots = _sizes(problem, point)[1]
        return Store(
            jax.tree.map(lambda x: jnp.zeros((slots, *x.shape), x.dtype), Checkpoint(point, point.t)), jnp.int32(1)
        )

    def observe(store: Store, point: Point, attempt: Attempt, counts: Array) -> Store:
        point = stored(point)
        first, slots = _sizes(problem, point)
        stride = jnp.where(counts & (point.taken >= first * store.stride), 2 * store.stride, store.stride)
        keeps = counts & (point.taken & (stride - 1) == 0)
        slot = jnp.where(keeps, lax.rem(point.taken, jnp.int32(first)), slots - 1)
        return Store(_put(store.slots, slot, Checkpoint(point, attempt.end)), stride)

    return Observer(start, observe)


def _spacing(steps: Array, free: Array) -> Array:
    """How far to go before the next checkpoint, with `steps` to reverse and `free` slots."""
    steps, free = steps.astype(jnp.float32), free.astype(jnp.float32)
    counts = np.arange(1, 12, dtype=np.float32)
    # With so many passes, (free + passes) choose passes steps can be reversed.
    log_reach = jnp.sum(np.tri(11, dtype=np.float32) * jnp.log1p(free / counts)[None], 1)
    passes = 1 + jnp.sum(log_reach < jnp.log(steps) - 1e-4, dtype=jnp.float32)
    return jnp.where(free > 0, jnp.ceil(steps * passes / (free + passes)), 2**30).astype(jnp.int32)


class _Stack(NamedTuple):
    slots: Checkpoint
    top: Array
    t: Array  # all after this has been reversed
    taken: Array  # the steps before it
    lost: Array  # whether a rerun has failed


class _Adjoint(NamedTuple):
    t: Array
    y: Array
    memory: Any
    inputs: Any
    ts: Array | None
    saved: Array  # the save times not yet reversed


class _Backward:
    def __init__(
        self, system_for: Callable[[Any], System], inputs: Any, timed: bool, store: Store, seeds: Outputs
    ) -> None:
        self.system_for, self.inputs, self.timed, self.seeds = system_for, inputs, timed, seeds
        self.system, points = with_perturbation(system_for(inputs)), store.slots.point
        self.first, self.size = _sizes(self.system.problem, jax.tree.map(lambda x: row(x, 0), points))
        probing = self.system.problem.probing
        if points.probes and probing and probing.order > 1:  # a rerun starts the probes of higher order anew
            probes = lax.map(lambda point: extended(self.system, point.t, point.y, point.probes), points)
            points = points._replace(probes=probes)
        self.store = store._replace(slots=store.slots._replace(point=points))

    def _slot(self, position: Array) -> Array:
        first = jnp.int32(self.first)
        wrapped = (
            position if self.system.problem.capacity else lax.rem(position * lax.rem(self.store.stride, first), first)
        )
        return jnp.where(position < first, wrapped, position)

    def _top(self, stack: _Stack) -> Checkpoint:
        slot = self._slot(jnp.maximum(stack.top, 0))
        return jax.tree.map(lambda buffer: row(buffer, slot), stack.slots)

    @staticmethod
    def _is_last(stack: _Stack, t: Array, end: Array) -> Array:
        return end + 0.05 * (end - t) >= stack.t

    def refill(self, stack: _Stack) -> _Stack:
        """Run again from the top, until the last step is on top."""
        top = self._top(stack)

        def next_push(stack: _Stack, point: Point) -> Array:
            return point.taken + _spacing(jnp.maximum(stack.taken - point.taken, 2), self.size - 3 - stack.top)

        def body(carry: tuple[_Stack, Point, Array, Array]) -> tuple[_Stack, Point, Array, Array]:
            stack, point, due, running = *carry[:3], member_is_active(carry[3])
            attempt = attempt_step(self.system, point)
            last = attempt.accepted & self._is_last(stack, point.t, attempt.end)
            first = point.taken == top.point.taken  # which replaces itself
            pushes = running & attempt.accepted & (last | first | (point.taken >= due))
            position = stack.top + (pushes & ~first).astype(jnp.int32)
            slots = _put(
                stack.slots, jnp.where(pushes, self._slot(position), self.size - 1), Checkpoint(point, attempt.end)
            )
            point_after, stuck = advance(self.system, point, attempt, running)
            stack = stack._replace(slots=slots, top=position, lost=stack.lost | (running & stuck & ~last))
            return stack, point_after, jnp.where(pushes, next_push(stack, point), due), running & ~last & ~stuck

        running = (stack.top >= 0) & ~self._is_last(stack, top.point.t, top.end)
        return while_any(lambda carry: carry[3], body, (stack, top.point, top.point.taken, running), top.point.y)[0]

    def _saves(self, adjoint: _Adjoint, active: Array, point: Point) -> Callable[[Array], Array]:
        ts = self.system.data.ts
        if ts is None:
            return lambda _: jnp.array(False)
        return lambda saved: (
            active & (saved > 0) & ((row(ts, jnp.maximum(saved - 1, 0)) > point.t) | (point.taken == 0))
        )

    def _reverse_saves(self, adjoint: _Adjoint, is_due: Callable[[Array], Array], step: tuple) -> tuple[Any, ...]:
        """The cotangents that the save times inside a step give to `step`: its rows, start, and both its times."""
        ts, seeds = self.system.data.ts, self.seeds.ys
        zeros = jax.tree.map(jnp.zeros_like, step)
        if ts is None or seeds is None:
            return zeros, adjoint.ts, adjoint.saved

        def value(step: tuple, at: Array) -> Array:
            rows, y, t, end = step
            return interpolate(rows, y, (end - t).astype(y.dtype), (at - t).astype(y.dtype))

        def body(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            total, by_time, saved = carry
            due, number = member_is_active(is_due(saved)), jnp.maximum(saved - 1, 0)
            part, slope = jax.vjp(value, step, row(ts, number))[1](row(seeds, number))
            total = select(due, jax.tree.map(jnp.add, total, part), total)
            return total, with_row(by_time, jnp.where(due, number, len(ts)), slope), saved - due.astype(jnp.int32)

        return while_any(lambda carry: is_due(carry[2]), body, (zeros, adjoint.ts, adjoint.saved), step[1])

    def reverse(self, stack: _Stack, adjoint: _Adjoint) -> tuple[_Stack, _Adjoint]:
        """Reverse the step on top, and pop it."""
        point, active, problem = (
            self._top(stack).point,
            member_is_active((stack.top >= 0) & ~stack.lost),
            self.system.problem,
        )
        is_due = self._saves(adjoint, active, point)
        interpolates = self.seeds.ys is not None or problem.dense

        def step_from(inputs: Any, t: Array, y: Array, memory: Any) -> tuple[Any, ...]:
            system, t = self.system_for(inputs), t if self.timed else point.t
            end, step, memory, _ = take_step(system, t, y, memory, stack.t)
            rows = interpolant_if(is_due(adjoint.saved), system, t, y, end - t, step) if interpolates else None
            return end, step.y, memory, rows

        (end, _, _, rows), pull = jax.vjp(step_from, self.inputs, point.t, point.y, point.memory)
        (by_rows, by_y, by_t, by_end), by_ts, saved = self._reverse_saves(
            adjoint, is_due, (rows, point.y, point.t, end)
        )
        recorded = (self.seeds.step_ts, self.seeds.step_ys, self.seeds.step_rows)
        by_end, by_y1, by_rows = (
            total if seeds is None else total + row(seeds, point.taken)
            for total, seeds in zip((adjoint.t + by_end, adjoint.y, by_rows), recorded, strict=True)
        )
        inputs, t, y, memory = pull((by_end, by_y1, adjoint.memory, by_rows))
        moved = _Adjoint(t + by_t, y + by_y, memory, jax.tree.map(jnp.add, adjoint.inputs, inputs), adjoint.ts, saved)
        stack = select(active, stack._replace(top=stack.top - 1, t=point.t, taken=point.taken), stack)
        return stack, select(active, moved, adjoint)._replace(ts=by_ts)


def backward(
    problem: Problem, data: Data, wanted: Any, outputs: Outputs, termination: Termination, store: Store, seeds: Outputs
) -> tuple[Data, None]:
    """The cotangents of the leaves of `data` that are true in `wanted`, given `seeds` for `outputs`."""
    timed = Inputs.of(wanted).any_time
    inputs = jax.tree.map(
        lambda want, x: x if want else None, wanted._replace(y0=False, t0=False, ts=None), data._replace(ts=None)
    )

    def system_for(inputs: Data) -> System:
        merged = jax.tree.map(lambda new, old: old if new is None else new, inputs, data, is_leaf=lambda x: x is None)
        return system_of(problem, merged)

    def start(inputs: Data, t: Array, y: Array) -> Any:
        t = t if timed else data.t0
        return problem.solver.start(system_for(inputs).context(t, y), t, y)

    walk, report = _Backward(system_for, inputs, timed, store, seeds), termination.report
    count = report.accepted - (report.status == Status.EVENT).astype(jnp.int32)
    top = jnp.where(report.status <= Status.EVENT, (count - 1) // store.stride, -1)
    memory, pull = jax.vjp(start, inputs, data.t0, data.y0)
    by_ts = None if data.ts is None else jnp.zeros(len(data.ts) + 1, data.ts.dtype)
    by_memory, by_inputs = jax.tree.map(jnp.zeros_like, (memory, inputs))
    adjoint = _Adjoint(seeds.t, seeds.y, by_memory, by_inputs, by_ts, termination.saved)
    stack, adjoint = while_any(
        lambda carry: (carry[0].top >= 0) & ~carry[0].lost,
        lambda carry: walk.reverse(walk.refill(carry[0]), carry[1]),
        (_Stack(walk.store.slots, top, outputs.t, count, jnp.array(False)), adjoint),
        data.y0,
    )
    by_inputs, by_t0, by_y0 = jax.tree.map(jnp.add, pull(adjoint.memory), (adjoint.inputs, adjoint.t, adjoint.y))
    found = by_inputs._replace(y0=by_y0, t0=by_t0, ts=None if adjoint.ts is None else adjoint.ts[:-1])
    return jax.tree.map(lambda x: jnp.where(stack.lost, math.nan, x), found), None
