"""`sample` under `jit` or `vmap`: the same calls as on the host, in a `scan`.

The noise and the metric's fits come from the same NumPy code, through callbacks between the calls.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from densor._common.control_flow import select, while_loop
from densor._common.jax_compat import vary_like
from densor.mcmc import noise, start
from densor.mcmc.adaptation import tuning_from
from densor.mcmc.density import Density
from densor.mcmc.dynamics import Point, Rows
from densor.mcmc.program import Order, Program
from densor.mcmc.schedule import Schedule


def _on_host(function: Callable[..., Any], like: Any, *args: Any) -> Any:
    """All crosses as 32-bit words: a callback's thread, where `jax.enable_x64` is not in force, would round float64."""
    given, wanted = jax.eval_shape(lambda *trees: trees, args, like)

    def call(words: Any) -> Any:
        found = function(
            *jax.tree.map(lambda x, to: np.asarray(x).ravel().view(to.dtype).reshape(to.shape), words, given)
        )
        return jax.tree.map(lambda x, to: np.asarray(x, to.dtype).ravel().view(np.uint32), found, wanted)

    def from_words(words: Array, to: Any) -> Array:
        return lax.bitcast_convert_type(words.reshape(to.shape + (2,) * (to.dtype.itemsize == 8)), to.dtype)

    words = jax.tree.map(lambda x: lax.bitcast_convert_type(x, np.uint32), args)
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct((x.size * x.dtype.itemsize // 4,), np.uint32), wanted)
    found = jax.pure_callback(call, types, words, vmap_method="sequential")
    return vary_like(jax.tree.map(from_words, found, wanted), args)


def run(schedule: Schedule, target: Density, starts: Array, num_chains: int, words: Array) -> tuple:
    """The thinned unconstrained draws and all their statistics. One start is dispersed, unless `starts` has rows."""
    program, space = schedule.program, schedule.program.space
    density = jax.jit(lambda x: target.value_and_gradient(x))
    starts, indices = vary_like((starts, np.arange(num_chains, dtype=np.int32)), words, target.args)

    def evaluate(x: Array) -> Point:
        return Point(x, *density(x))

    if starts.ndim == 1:
        given = evaluate(starts)
        points = lax.map(lambda index: _dispersed(program, evaluate, given, words, index), indices)
        seen = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), given, points)
    else:
        points = seen = lax.map(evaluate, starts)
    first_metric = functools.partial(start.first_metric, program)
    blank = np.zeros((1, space.size), space.dtype)
    metric = _on_host(first_metric, first_metric(blank, blank), seen.x, seen.gradient)
    step = jnp.asarray(program.kernel.step_size, space.dtype)
    log = jnp.log(step)
    tuning = tuning_from(1, space.dtype)._replace(step_size=step, centre=log, log_average=log)
    return lax.map(
        lambda chain: _chain(schedule, chain[0], chain[1], tuning, metric, words, density), (indices, points)
    )


def _dispersed(program: Program, evaluate: Callable[[Array], Point], given: Point, words: Array, index: Array) -> Point:
    def offsets(words: np.ndarray, index: Any) -> np.ndarray:
        return start.offsets(words, int(index), program.space)

    directions = _on_host(offsets, offsets(np.zeros(1, np.uint32), 0), words, index)
    radii = jnp.asarray(start.RADII, given.x.dtype)

    def attempt(carry: tuple[Array, Array, Point]) -> tuple[Array, Array, Point]:
        n = carry[0]
        point = evaluate(given.x + radii[n] * directions[n % len(directions)])
        near = start.is_near(point, given)
        return n + 1, near, select(near, point, given)

    return while_loop(
        lambda carry: (carry[0] < len(radii)) & ~carry[1], attempt, (jnp.int32(0), jnp.array(False), given)
    )[2]


def _orders(schedule: Schedule) -> np.ndarray:
    orders = [schedule.order(0, schedule.length)]
    while (done := orders[-1].first + orders[-1].count) < schedule.total:
        orders.append(schedule.order(done, schedule.length))
    return np.array(orders, np.int32)


def _chain(schedule: Schedule, index: Array, point: Point, tuning: Any, metric: Any, words: Array, density: Any) -> Any:
    program, space, length = schedule.program, schedule.program.space, schedule.length

    def block(words: np.ndarray, index: Any, number: Any) -> noise.Noise:
        return noise.block(words, int(index), int(number), space.size, space.dtype)

    def refit(done: Any, metric: Any, tuning: Any, history: Rows) -> Any:
        if int(done) not in schedule.windows:  # under `vmap` both branches of a `cond` run
            return metric, tuning
        used = slice(schedule.windows[int(done)], int(done))
        return program.adaptation.refit(metric, tuning, Rows(*(x[used] for x in history)))

    def call(carry: tuple, order: Array) -> tuple[tuple, Rows]:
        point, tuning, metric, history = carry
        first, count, *_ = Order(*order)
        random = _on_host(block, block(np.zeros(1, np.uint32), 0, 0), words, index, first // length)
        point, tuning, rows = program.advance(density, None, point, tuning, metric, random, order)
        if schedule.windows:
            at = first - first % length + np.arange(length, dtype=np.int32)
            at = jnp.where(at >= first, at, len(history[0]))
            history = jax.tree.map(lambda xs, x: xs.at[at].set(x, mode="drop"), history, rows)
            metric, tuning = lax.cond(
                jnp.any(first + count == np.array(list(schedule.windows), np.int32)),
                lambda: _on_host(refit, (metric, tuning), first + count, metric, tuning, history),
                lambda: (metric, tuning),
            )
        return (point, tuning, metric, history), rows._replace(gradient=None)

    orders = _orders(schedule)
    empty = program.blank_rows(max(schedule.windows, default=0))
    _, rows = lax.scan(call, vary_like((point, tuning, metric, empty)), jnp.asarray(orders))
    draws = np.arange(schedule.num_warmup, schedule.total)
    calls, kept = np.searchsorted(orders[:, 0], draws, "right") - 1, slice(schedule.thin - 1, None, schedule.thin)
    return rows.x[calls[kept], draws[kept] % length], rows.stats[calls, draws % length]
