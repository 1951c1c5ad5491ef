"""Running an iteration to its end: as one compiled loop if it is traced, and otherwise in slices from Python."""

import contextlib
import functools
import math
import operator
import time
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array, lax

from densor._common.arguments import as_count, as_positive
from densor._common.control_flow import while_loop
from densor._common.jax_compat import is_traced, vary_like
from densor._common.progress import progress_bar
from densor.transport.pace import Limits

State = TypeVar("State", bound=Any)  # anything with a `pace`
States = TypeVar("States", bound=tuple)

_SLICE_SECONDS = 0.25  # between returns to Python, for the bar and for Ctrl-C
_QUIET_SECONDS = 2.0  # before a bar appears unasked
_MOST = 2**30  # iterations, which are counted in int32


def as_limits(tol: Any, max_iterations: Any) -> Limits:
    is_number = isinstance(tol, int | float | np.integer | np.floating)
    if is_number and tol < 0:
        raise ValueError(f"`tol` must be at least 0, not {tol}.")
    tol = 0.0 if is_number and tol == 0 else as_positive("tol", tol)
    return Limits(tol, min(as_count("max_iterations", max_iterations, 1), _MOST))


def run(step: Callable[[Any, State], State], problem: Any, state: State, name: str, progress: bool | None) -> State:
    """Apply `step` until the pace says to stop. This uses up the arrays of `state`."""
    if any(map(is_traced, jax.tree.leaves((problem, state)))):
        return _advance_traced(step, problem, vary_like(state, problem), _MOST)[0]
    return _in_slices(step, problem, state, name, progress)


def repeat(advance: Callable[[States], States], problem: Any, states: States) -> States:
    """Apply `advance`, which may call `run`, until none of the `states` has iterations left to do."""
    if any(map(is_traced, jax.tree.leaves((problem, states)))):
        return while_loop(_any_running, advance, states, problem)
    while _any_running(states):
        states = advance(states)
    return states


@jax.jit
def _any_running(states: tuple) -> Array:
    return functools.reduce(operator.or_, (state.pace.running for state in states))


def _advance(step: Callable[[Any, State], State], problem: Any, state: State, until: Array) -> tuple[State, Array]:
    state = lax.while_loop(lambda s: s.pace.running & (s.pace.iteration < until), lambda s: step(problem, s), state)
    return state, state.pace.running


_advance_traced = jax.jit(_advance, static_argnums=0)
_advance_in_place = jax.jit(_advance, static_argnums=0, donate_argnums=2)


def _in_slices(step: Callable[[Any, State], State], problem: Any, state: State, name: str, show: bool | None) -> State:
    began, done, count, running, bar = time.perf_counter(), int(state.pace.iteration), 1, True, None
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
