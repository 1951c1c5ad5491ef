"""Running an iteration to its end, and saying so if it fell short."""

import contextlib
import math
import time
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array, lax

from densor.arguments import as_count, as_number
from densor.errors import DensorWarning, warn
from densor.jax_compat import is_traced, vary_like
from densor.progress import progress_bar
from densor.raising import warn_if
from densor.transport.pace import Limits, Pace

State = TypeVar("State", bound=Any)  # anything with a `pace`

_SLICE_SECONDS = 0.25  # between returns to Python, for the bar and for Ctrl-C
_QUIET_SECONDS = 2.0  # before a bar appears unasked
_MOST = 2**30  # iterations, which are counted in int32


def as_limits(tol: Any, max_iterations: Any) -> Limits:
    is_number = isinstance(tol, int | float | np.integer | np.floating)
    if is_number and tol < 0:
        raise ValueError(f"`tol` must be at least 0, not {tol}.")
    tol = 0.0 if is_number and tol == 0 else as_number("tol", tol)
    return Limits(tol, min(as_count("max_iterations", max_iterations, 1), _MOST))


def run(step: Callable[[Any, State], State], problem: Any, state: State, name: str, progress: bool | None) -> State:
    """Apply `step` until the pace says to stop. This uses up the arrays of `state`."""
    if any(map(is_traced, jax.tree.leaves((problem, state)))):
        state, _ = _advance_traced(step, problem, vary_like(state, problem), _MOST)
        return warn_if(_fell_short(state.pace), state, _shortfall, state.pace, name)
    state = _in_slices(step, problem, state, name, progress)
    if _fell_short(jax.device_get(state.pace)):
        warn(str(_shortfall(state.pace, name)))
    return state


def _advance(step: Callable[[Any, State], State], problem: Any, state: State, until: Array) -> tuple[State, Array]:
    state = lax.while_loop(lambda s: s.pace.running & (s.pace.iteration < until), lambda s: step(problem, s), state)
    return state, state.pace.running


_advance_traced = jax.jit(_advance, static_argnums=0)
_advance_in_place = jax.jit(_advance, static_argnums=0, donate_argnums=2)


def _in_slices(step: Callable[[Any, State], State], problem: Any, state: State, name: str, show: bool | None) -> State:
    began, done, count, running, bar = time.perf_counter(), 0, 1, True, None
    with contextlib.ExitStack() as stack:
        while running:
            start = time.perf_counter()
            state, running = _advance_in_place(step, problem, state, min(done + count, _MOST))
            before, done = done, int(state.pace.iteration)
            now = time.perf_counter()
            count = math.ceil(count * min(_SLICE_SECONDS / max(now - start, 1e-6), 32))
            if bar is None and (show or now - began > _QUIET_SECONDS):
                bar = stack.enter_context(
                    progress_bar(show, name, int(state.pace.limits.max_iterations), "iteration", before)
                )
            if bar is not None:
                bar.set_postfix_str(f"error={float(state.pace.error):.1e}", refresh=False)
                bar.update(done - before)
    return state


def _fell_short(pace: Pace) -> Array:
    """Invalid input shows as NaN instead, and `tol=0` asks for a fixed number of iterations."""
    return (pace.error > pace.limits.tol) & (pace.limits.tol > 0)


def _shortfall(pace: Pace, name: str) -> DensorWarning:
    """The warning for a solve that fell short. Under `vmap`, it describes the first member that did."""
    pace = jax.device_get(pace)
    failed = np.asarray(_fell_short(pace))
    pace = jax.tree.map(lambda x: np.broadcast_to(x, failed.shape)[failed][0], pace)
    if pace.stalled:
        wider = ", or use float64" if pace.error.dtype == np.float32 else ""
        remedy = f"{pace.error.dtype} cannot resolve less at this `epsilon`. Raise `tol` or `epsilon`{wider}."
    else:
        remedy = "Raise `max_iterations`, `tol` or `epsilon`."
    return DensorWarning(
        f"{name} did not converge: after {pace.iteration} iterations the marginal error is {pace.error:.2g}, and "
        f"`tol` is {pace.limits.tol:.2g}. {remedy}"
    )
