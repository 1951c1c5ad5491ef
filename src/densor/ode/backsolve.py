"""Reverse mode by the continuous adjoint: the state, its adjoint and the gradients are solved backwards together."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from densor._common.control_flow import row, select, with_row
from densor._common.flattening import FlatLayout
from densor.ode.diagnosis import Finding, first_evidence
from densor.ode.driver import integrate
from densor.ode.lockstep import while_any
from densor.ode.options import ConstantStep
from densor.ode.problem import Data, Inputs, Probing, Problem, System, resolution, system_of
from densor.ode.status import Cause, Outputs, Report, Status, Termination


class _Walk(NamedTuple):
    """Backwards from one break to the next. Breaks are save times, jumps and the start."""

    t: Array
    z: Array  # the state, its adjoint and the constants' cotangents
    saved: Array
    by_ts: Array
    by_jumps: Array | None
    report: Report
    running: Array


def observer(problem: Problem) -> None:
    """The forward pass stores nothing."""


class _Backward:
    def __init__(self, problem: Problem, data: Data, wanted: Data, outputs: Outputs, seeds: Outputs) -> None:
        self.problem, self.data, self.outputs, self.seeds = problem, data, outputs, seeds
        self.system, self.size = system_of(problem, data), len(data.y0)
        self.numbers = [n for n, want in enumerate(wanted.constants) if want]
        self.layout = FlatLayout.of([data.constants[n] for n in self.numbers], "constants")
        self.extra = sum(self.layout.sizes)
        self.ts = jnp.concatenate([data.t0[None], *([] if data.ts is None else [data.ts])])

    def _field(self, back: Data, s: Array, z: Array) -> Array:
        """In the time s = -t."""

        def field(y: Array, constants: list[Array]) -> Array:
            merged = dict(enumerate(back.constants)) | dict(zip(self.numbers, constants, strict=True))
            return system_of(self.problem, self.data._replace(constants=list(merged.values()))).field(-s, y)

        slope, pull = jax.vjp(field, z[: self.size], [back.constants[n] for n in self.numbers])
        by_y, by_constants = pull(z[self.size : 2 * self.size])
        return jnp.concatenate([-slope, by_y, self.layout.pack(by_constants).astype(z.dtype)])

    def _tolerance(self, given: Array) -> Array:
        """Each of the three parts is held to the tolerance, however much longer another is."""
        total, tightest = 2 * self.size + self.extra, jnp.min(given)
        parts = [(given, self.size), (tightest, self.size), (tightest, self.extra)]
        return jnp.concatenate([jnp.broadcast_to(x * (size / total) ** 0.5, (size,)) for x, size in parts])

    def _probing(self) -> Probing | None:
        """The adjoint is part of the backward state, so only derivatives of the gradient need probes."""
        probing = self.problem.probing
        if probing is None or probing.order == 1:
            return None
        perturbed = Inputs(True, False, False, probing.perturbed.jumps, probing.perturbed.constants)
        return Probing(probing.order - 1, perturbed, is_nested=True)

    def _solve(self, t: Array, z: Array, stop: Array) -> tuple[Array, Report]:
        data = self.data
        problem = dataclasses.replace(self.problem, event=None, probing=self._probing())
        back = data._replace(
            y0=z, t0=-t, t1=-stop, ts=None, jumps=None if data.jumps is None else -data.jumps,
            direction=-data.direction, rtol=self._tolerance(data.rtol), atol=self._tolerance(data.atol),
        )  # fmt: skip
        outputs, termination, _ = integrate(System(problem, back, self._field))
        return outputs.y, termination.report

    def _stray(self, y: Array, expected: Array, report: Report) -> Report:
        """The report, as a failure if the state is too far from the forward pass's to trust the gradient."""
        data, group = self.data, self.problem.group
        size = jnp.maximum(jnp.abs(expected), group.rms(expected))
        relative = 0.05 if isinstance(self.problem.controller, ConstantStep) else jnp.sqrt(data.rtol)
        misses = (y - expected) / (relative * size + 1000 * data.atol + 1000 * jnp.finfo(y.dtype).eps * size)
        found = first_evidence([Finding(jnp.array(True), Cause.DRIFTED, misses, expected)], y, group)
        strayed = report._replace(status=jnp.int32(Status.PRECISION), evidence=found)
        return select(
            (report.status == Status.SUCCESS) & (group.rms(jnp.where(y == expected, 0, misses)) > 1), strayed, report
        )

    def to_next_break(self, walk: _Walk) -> _Walk:
        data, size = self.data, self.size
        save_time = stop = row(self.ts, walk.saved)
        if data.jumps is not None:
            stop = jnp.maximum(stop, jnp.max(jnp.where(data.jumps < walk.t, data.jumps, -jnp.inf)))
        z, report = self._solve(walk.t, walk.z, jnp.where(walk.running, stop, walk.t))
        y, adjoint, by_jumps = z[:size], z[size : 2 * size], walk.by_jumps
        if data.jumps is not None and by_jumps is not None:
            step = self.system.field_from(stop - resolution(stop))(stop, y) - self.system.field_from(stop)(stop, y)
            here = (data.jumps == stop) & (stop < walk.t) & (stop > data.t0)
            by_jumps = jnp.where(here, (jnp.sum(adjoint * step) / jnp.sum(here)).astype(stop.dtype), by_jumps)
        # At a save time the forward state is known: check against it, go on from it, and take in its seed.
        known, number = stop == save_time, jnp.maximum(walk.saved - 1, 0)
        expected, seed = data.y0, jnp.zeros_like(y)
        if self.outputs.ys is not None and self.seeds.ys is not None:
            expected, seed = select(
                walk.saved > 0, (row(self.outputs.ys, number), row(self.seeds.ys, number)), (expected, seed)
            )
        report = select(known, self._stray(y, expected, report), report)
        z = jnp.where(known, jnp.concatenate([expected, adjoint + seed, z[2 * size :]]), z)
        by_time = jnp.sum(seed * self.system.field_from(stop)(stop, expected)).astype(stop.dtype)
        by_ts = with_row(walk.by_ts, jnp.where(known & walk.running, walk.saved, 0), by_time)
        running = (report.status == Status.SUCCESS) & ~(known & (walk.saved == 0))
        moved = _Walk(stop, z, jnp.where(known, number, walk.saved), walk.by_ts, by_jumps, report, running)
        return select(walk.running, moved, walk)._replace(by_ts=by_ts)


def backward(
    problem: Problem, data: Data, wanted: Data, outputs: Outputs, termination: Termination, _: None, seeds: Outputs
) -> tuple[Data, Report]:
    """The cotangents of `data` given `seeds` for `outputs`, and the report of the backward pass."""
    # The adjoint is solved at size 1, where the absolute tolerance means something.
    parts = [jnp.max(jnp.abs(x)) for x in (seeds.y, seeds.ys) if x is not None]
    scale = problem.group.max(jnp.max(jnp.stack(parts)))
    needed, scale = (scale > 0) & jnp.isfinite(scale), jnp.where(scale == 0, 1, scale)  # a NaN seed spoils all
    unit = seeds._replace(y=seeds.y / scale, ys=None if seeds.ys is None else seeds.ys / scale)
    back, size, ok = (
        _Backward(problem, data, wanted, outputs, unit),
        len(data.y0),
        termination.report.status <= Status.EVENT,
    )
    z = jnp.concatenate([outputs.y, unit.y, jnp.zeros(back.extra, data.y0.dtype)])
    by_jumps = None if data.jumps is None else jnp.zeros_like(data.jumps)
    fine = termination.report._replace(status=jnp.int32(Status.SUCCESS))
    walk = _Walk(outputs.t, z, termination.saved, jnp.zeros_like(back.ts), by_jumps, fine, ok & needed)
    walk = while_any(lambda walk: walk.running, back.to_next_break, walk, data.y0)

    by_y0, time = scale * walk.z[size : 2 * size], data.t0.dtype
    arrival = back.system.field_from(outputs.t - resolution(outputs.t))(outputs.t, outputs.y)
    by_constants: list[Any] = [None] * len(data.constants)
    for number, leaf in zip(back.numbers, back.layout.leaves(scale * walk.z[2 * size :]), strict=True):
        by_constants[number] = leaf
    found = jax.tree.map(lambda _: None, data)._replace(
        y0=by_y0,
        t0=-jnp.sum(by_y0 * back.system.field_from(data.t0)(data.t0, data.y0)).astype(time),
        t1=jnp.where(termination.report.status == Status.SUCCESS, seeds.t + jnp.sum(seeds.y * arrival).astype(time), 0),
        ts=None if data.ts is None else scale.astype(time) * walk.by_ts[1:],
        jumps=None if walk.by_jumps is None else scale.astype(time) * walk.by_jumps,
        constants=by_constants,
    )
    return jax.tree.map(lambda x: jnp.where(walk.report.status == Status.SUCCESS, x, jnp.nan), found), walk.report
