"""`solve`."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from densor._common import jax_compat
from densor._common.arguments import check_callable, check_choice
from densor._common.control_flow import select
from densor._common.flattening import FlatLayout
from densor._common.pytrees import numbers_as_arrays, partition
from densor._common.raising import is_throw_forced
from densor.ode import derivatives, events, inputs
from densor.ode.lockstep import DeviceGroup, collective_axes, with_tangent
from densor.ode.options import BacksolveAdjoint, CheckpointAdjoint, ConstantStep, Event, PIDController, SaveAt
from densor.ode.problem import Data, Problem, TracedFunction, resolution, trace_function
from densor.ode.solution import Dense, Solution
from densor.ode.solvers.base import Solver
from densor.ode.solvers.explicit import Tsit5
from densor.ode.status import Outputs, SolveDescription, Status, Termination, raise_if_failed


@jax.disable_jit(False)  # A solve is always compiled, since its loops have no Python form.
@jax.transfer_guard("allow")  # Times and tolerances are usually Python numbers.
def solve(
    f: Callable[..., Any],
    y0: Any,
    t0: Any,
    t1: Any,
    args: Any = None,
    *,
    solver: Solver = Tsit5(),
    rtol: Any = 1e-5,
    atol: Any = 1e-7,
    controller: PIDController | ConstantStep = PIDController(),
    dt0: Any = None,
    saveat: Any = None,
    max_steps: int | None = None,
    adjoint: CheckpointAdjoint | BacksolveAdjoint = CheckpointAdjoint(),
    event: Any = None,
    jump_ts: Any = None,
    detect_stalls: bool = True,
    throw: bool | Literal["warn"] = True,
) -> Solution:
    """Solve y' = f(t, y, args) from y(t0) = y0 to t1, which may be before t0.

    The result can be differentiated in either mode, with respect to `y0`, `args`, the arrays that `f` holds or closes
    over, and all times. A differentiated solve controls the error of its derivatives too, and so takes more steps.

    >>> round(float(solve(lambda t, y, k: -k * y, 1.0, 0.0, 2.0, 0.5).y1), 4)
    0.3679

    Args:
        f: returns a pytree shaped like `y`. As under `jax.jit`, it is traced once for each set of shapes.
        y0: a pytree of real or complex arrays or Python numbers.
        args: any pytree, passed on to `f` and to the event.
        solver: the method. For a stiff problem, use `Rodas5P()` or `Kvaerno5()`.
        rtol, atol: each step's error is kept under `atol + rtol * abs(y)`, in the root mean square. Each is a number,
            or a pytree with a number or an array for each part of `y0`.
        controller: `PIDController()`, or `ConstantStep()` with `dt0`.
        dt0: the size of the first step. By default it is chosen from the field.
        saveat: an array of times, or a `SaveAt`.
        max_steps: a bound on accepted and rejected steps together. None is needed.
        adjoint: how reverse mode works.
        event: a function `g(t, y, args)` or an `Event`, which ends the solve where it changes sign.
        jump_ts: times at which `f` is discontinuous. No step crosses one.
        detect_stalls: whether to end a solve whose steps have collapsed for a reason that can be shown.
        throw: whether a failure raises `SolveError`. If not, it shows in `ok`, `status` and `explain()`, values not
            reached are NaN, and the solve adds nothing to gradients. "warn" is False with a warning.
    """
    save = saveat if isinstance(saveat, SaveAt) else SaveAt(ts=saveat)
    event = event if event is None or isinstance(event, Event) else Event(event)
    check_callable("f", f)
    _check_settings(solver, controller, adjoint, max_steps, dt0, throw)
    throw = is_throw_forced() or throw
    if isinstance(adjoint, BacksolveAdjoint) and (save.steps or save.dense):
        raise ValueError("BacksolveAdjoint cannot differentiate steps or a dense solution. Give `saveat` as times.")
    args = numbers_as_arrays(args)
    given = {"t0": t0, "t1": t1, "dt0": dt0, "saveat": save.ts, "jump_ts": jump_ts}
    y, times, field, constants = _trace_field(f, y0, args, given)
    layout = FlatLayout.of(y, "y")
    inputs.check_field(field.output, layout)
    condition, event_constants = (None, []) if event is None else trace_function("event", event.g, args, times["t0"], y)
    if condition is not None:
        inputs.check_event(condition.output)
    axes = frozenset().union(*(collective_axes(each.jaxpr) for each in (field, condition) if each))
    problem = Problem(
        layout, field, condition, event.direction if event else 0, solver, controller, adjoint,
        None if max_steps is None else int(max_steps), 0, False, bool(detect_stalls),
        throw if throw == "warn" else bool(throw), DeviceGroup(tuple(sorted(axes, key=str))),
    )  # fmt: skip
    tolerances = inputs.tolerance("rtol", rtol, layout), inputs.tolerance("atol", atol, layout)
    if all(isinstance(x, float) and x == 0 for x in tolerances):
        raise ValueError("`rtol` and `atol` cannot both be 0.")
    # The devices of a `shard_map` may each take their own steps, so all that is in the loop varies among them.
    data = jax_compat.vary_like(
        _data(layout, y, times, *tolerances)._replace(constants=constants, event_constants=event_constants)
    )
    if save.steps or save.dense:
        problem = dataclasses.replace(problem, dense=bool(save.dense))
        problem = dataclasses.replace(problem, capacity=problem.max_steps or _count_steps(problem, data))
    with jax.debug_nans(False):  # NaN marks what was not reached
        solution = _solution(problem, bool(save.steps), data, times["saveat"], *derivatives.run(problem, data))
    if throw:
        solution = raise_if_failed(solution, solution._report, solution._description, throw)
    return _trimmed(solution) if save.steps else solution


def check_options(options: Mapping[str, Any]) -> None:
    """What can be told of keyword arguments of `solve` before there is a state."""
    given = {**inspect.unwrap(solve).__kwdefaults__, **options}
    _check_settings(*(given[name] for name in ("solver", "controller", "adjoint", "max_steps", "dt0", "throw")))
    for name in ("rtol", "atol"):
        if isinstance(given[name], int | float):
            inputs.checked_tolerance(name, given[name], ())


def _check_settings(solver: Any, controller: Any, adjoint: Any, max_steps: Any, dt0: Any, throw: Any) -> None:
    check_choice("throw", throw, (True, False, "warn"))
    kinds: list[tuple[str, Any, Any, str]] = [
        ("solver", solver, Solver, "a solver such as dn.ode.Tsit5()"),
        ("controller", controller, PIDController | ConstantStep, "PIDController() or ConstantStep()"),
        ("adjoint", adjoint, CheckpointAdjoint | BacksolveAdjoint, "CheckpointAdjoint() or BacksolveAdjoint()"),
        ("max_steps", max_steps, int | np.integer | None, "a Python int or None"),
    ]
    for name, value, kind, wanted in kinds:
        if not isinstance(value, kind):
            raise TypeError(f"`{name}` must be {wanted}, not {value!r:.80}.")
    if max_steps is not None and not 1 <= max_steps < 2**31:
        raise ValueError(f"`max_steps` must be from 1 to 2^31 - 1, not {max_steps}. Leave it out for no bound.")
    if isinstance(controller, ConstantStep) and dt0 is None:
        raise ValueError("ConstantStep needs `dt0`, the size of its steps.")
    if isinstance(controller, PIDController) and solver.error_order is None:
        raise ValueError(f"{type(solver).__name__} has no error estimate. Pass controller=ConstantStep() and `dt0`.")


def _trace_field(f: Any, y0: Any, args: Any, given: dict[str, Any]) -> tuple[Any, dict[str, Any], TracedFunction, list]:
    """The state and the times in their types, and the field traced for those."""
    leaves, structure = inputs.state_leaves(y0)

    def traced_for(dtypes: list[np.dtype]) -> tuple[Any, dict[str, Any], TracedFunction, list]:
        y = jax.tree.unflatten(structure, list(map(inputs.as_type, leaves, dtypes)))
        times = inputs.times(given, FlatLayout.of(y, "y").dtype)
        y, times = jax_compat.vary_like((y, times), partition((f, args)).leaves)
        return y, times, *trace_function("f", f, args, times["t0"], y)

    dtypes = inputs.state_types(leaves)
    found = traced_for(dtypes)
    if found[2].output.tree == structure:  # a Python number becomes complex if its derivative is
        triples = zip(leaves, dtypes, found[2].output.dtypes, strict=True)
        wider = [
            np.promote_types(d, np.complex64) if o.kind == "c" and inputs.is_untyped(x) else d for x, d, o in triples
        ]
        found = found if wider == dtypes else traced_for(wider)
    return found


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _data(layout: FlatLayout, y: Any, times: dict[str, Any], rtol: Any, atol: Any) -> Data:
    direction = jnp.where(times["t1"] < times["t0"], -1, 1).astype(times["t0"].dtype)
    t0, t1 = direction * times["t0"], direction * times["t1"]
    ts, jumps = (None if x is None or not x.size else direction * x for x in (times["saveat"], times["jump_ts"]))
    if ts is not None:  # a save time that is outside only by rounding counts as the end
        clipped = jnp.clip(ts, t0, t1)
        ts = jnp.where(
            jnp.abs(clipped - ts) <= 4 * jnp.maximum(resolution(t0), resolution(t1)), with_tangent(clipped, ts), ts
        )
    dt0 = None if times["dt0"] is None else jnp.abs(times["dt0"])
    tolerances = [layout.spread(x) if isinstance(x, list) else jnp.asarray(x, layout.dtype) for x in (rtol, atol)]
    fixed: Any = lax.stop_gradient((direction, dt0, *tolerances))
    return Data(layout.pack(jax.tree.leaves(y)), t0, t1, ts, jumps, [], [], *fixed)


def _count_steps(problem: Problem, data: Data) -> int:
    """Room for the steps of a concrete solve. A power of two, so that similar solves share their code."""
    accepted = (
        None
        if any(map(jax_compat.is_traced, jax.tree.leaves(data)))
        else derivatives.run(problem, data)[1].report.accepted
    )
    if accepted is None or jax_compat.is_traced(accepted):
        raise ValueError("Under jit, grad or vmap, SaveAt(steps=True) and SaveAt(dense=True) need max_steps.")
    return 1 << (int(accepted) * 9 // 8 + 32).bit_length()


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _solution(
    problem: Problem, steps: bool, data: Data, ts: Array | None, outputs: Outputs, termination: Termination
) -> Solution:
    outputs = events.end_at_event(problem, data, outputs, termination) if problem.event else outputs
    layout, ok, t1 = problem.layout, termination.report.status <= Status.EVENT, data.direction * outputs.t
    y1, dense = jnp.where(ok, outputs.y, jnp.nan), None
    ts, ys = (t1[None], y1[None]) if ts is None else (ts, y1[None][:0] if outputs.ys is None else outputs.ys)
    if outputs.step_ts is not None and outputs.step_ys is not None:
        t0, y0 = select(ok, (data.t0, data.y0), lax.stop_gradient((data.t0, data.y0)))
        step_ts, step_ys = jnp.concatenate([t0[None], outputs.step_ts]), jnp.concatenate([y0[None], outputs.step_ys])
        ts, ys = (data.direction * step_ts, step_ys) if steps else (ts, ys)
        dense = None if outputs.step_rows is None else Dense(data.direction, step_ts, step_ys, outputs.step_rows)
    report = termination.report._replace(t=lax.stop_gradient(t1))
    y1, ys, last_y = map(layout.unpack, (y1, ys, outputs.y))
    return Solution(t1, y1, ts, ys, last_y, report, dense, SolveDescription.of(problem), steps)


def _trimmed(solution: Solution) -> Solution:
    """A concrete solution without the room for steps that it did not take."""
    if any(map(jax_compat.is_traced, jax.tree.leaves(solution))):
        return solution
    ts, ys = jax.tree.map(lambda x: x[: int(solution._report.accepted) + 1], (solution.ts, solution.ys))
    return dataclasses.replace(solution, ts=ts, ys=ys)
