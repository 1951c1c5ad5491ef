"""The driver that runs the chains when `sample` is under a transformation such as `jit` or `vmap`.

It calls the same sampler as `host_driver.py` does, once for each *segment* of consecutive draws, but inside a `scan`.
The chains run one after another. The *metric* is the mass matrix. It is fitted anew at the end of each *window*, which
is a run of warm-up draws. The random numbers and the fits of the metric come from the NumPy code that the host driver
uses too, which is reached through `pure_callback` between segments.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from densor._common.control_flow import select, while_loop
from densor._common.jax_compat import vary_like
from densor._common.pytrees import PyTree
from densor.mcmc.adaptation import Draws, StepSizeState, initial_step_state
from densor.mcmc.density import Density
from densor.mcmc.initialization import RADII, dispersal_directions, initial_metric, is_usable_start
from densor.mcmc.kernel import Point
from densor.mcmc.metric import Metric
from densor.mcmc.sampler import Schedule
from densor.mcmc.space import Space, ValueAndGradient

_EXAMPLE_KEY_DATA = np.zeros(1, np.uint32)  # This key serves only to find the shapes of a callback's results.


def run_chains(
    schedule: Schedule, target: Density, starts: Array, num_chains: int, key_data: Array
) -> tuple[Array, Array]:
    """Return the thinned unconstrained draws, and the statistics of every transition after the warm-up.

    `starts` has one row for each chain, or is one vector around which the chains are dispersed.
    """
    sampler, space = schedule.sampler, schedule.sampler.space
    density = jax.jit(lambda x: target.value_and_gradient(x))
    # Under `shard_map`, a value's type lists the mesh axes along which the value varies between devices, and a loop's
    # carry must keep its type. The chains will come to vary as the key and the data do, so they are marked so at once.
    starts, indices = vary_like((starts, np.arange(num_chains, dtype=np.int32)), key_data, target.args)

    def evaluate(x: Array) -> Point:
        return Point(x, *density(x))

    if starts.ndim == 1:
        given = evaluate(starts)
        points = lax.map(lambda index: _disperse(space, evaluate, given, key_data, index), indices)
        evaluated = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), given, points)
    else:
        points = evaluated = lax.map(evaluate, starts)
    fit = functools.partial(initial_metric, sampler)
    blank = np.zeros((1, space.size), space.dtype)
    # The fit to `blank` only gives the shapes and types of the result.
    metric = _call_on_host(fit, fit(blank, blank), evaluated.x, evaluated.gradient)
    # The step size may be traced, and `initial_step_state` uses NumPy. So that function gets a placeholder of 1.
    step = jnp.asarray(sampler.kernel.step_size, space.dtype)
    log_step = jnp.log(step)
    step_state = initial_step_state(1, space.dtype)._replace(step_size=step, log_centre=log_step, log_average=log_step)
    run_chain = functools.partial(_run_chain, schedule, density, key_data, step_state, metric)
    return lax.map(lambda chain: run_chain(*chain), (indices, points))


def _call_on_host(function: Callable[..., PyTree], like: PyTree, *args: PyTree) -> PyTree:
    """Call the NumPy code `function(*args)` through a callback. Its result has the shapes and types of `like`.

    `jax.enable_x64` is not in force on a callback's thread, so JAX would round a float64 array to float32 there. Every
    argument and result is therefore passed as its bits, in an array of uint32.
    """
    arg_types, result_types = jax.eval_shape(lambda *trees: trees, args, like)

    def call(words: PyTree) -> PyTree:
        values = jax.tree.map(lambda x, to: np.asarray(x).ravel().view(to.dtype).reshape(to.shape), words, arg_types)
        result = function(*values)
        return jax.tree.map(lambda x, to: np.asarray(x, to.dtype).ravel().view(np.uint32), result, result_types)

    def from_words(words: Array, to: jax.ShapeDtypeStruct) -> Array:
        return lax.bitcast_convert_type(words.reshape((*to.shape, 2) if to.dtype.itemsize == 8 else to.shape), to.dtype)

    words = jax.tree.map(lambda x: lax.bitcast_convert_type(x, np.uint32), args)
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct((x.size * x.dtype.itemsize // 4,), np.uint32), result_types)
    result = jax.pure_callback(call, types, words, vmap_method="sequential")
    return vary_like(jax.tree.map(from_words, result, result_types), args)


def _disperse(space: Space, evaluate: Callable[[Array], Point], given: Point, key_data: Array, index: Array) -> Point:
    """Return the first point of chain `index`. This is `initialization.disperse` as a traced loop."""
    draw_directions = functools.partial(dispersal_directions, space)
    directions = _call_on_host(draw_directions, draw_directions(_EXAMPLE_KEY_DATA, 0), key_data, index)
    radii = jnp.asarray(RADII, given.x.dtype)

    def should_retry(carry: tuple[Array, Array, Point]) -> Array:
        n, is_usable, _ = carry
        return (n < len(radii)) & ~is_usable

    def attempt(carry: tuple[Array, Array, Point]) -> tuple[Array, Array, Point]:
        n, _, _ = carry
        point = evaluate(given.x + radii[n] * directions[n % len(directions)])
        is_usable = is_usable_start(point, given)
        return n + 1, is_usable, select(is_usable, point, given)

    _, _, point = while_loop(should_retry, attempt, (jnp.int32(0), jnp.array(False), given))
    return point


def _run_chain(
    schedule: Schedule,
    density: ValueAndGradient,
    key_data: Array,
    step_state: StepSizeState,
    metric: Metric,
    index: Array,
    point: Point,
) -> tuple[Array, Array]:
    """Return the thinned draws and the unthinned statistics of chain `index`, which starts at `point`."""
    sampler, length = schedule.sampler, schedule.sampler.block_length

    def refit(done: int, metric: Metric, step_state: StepSizeState, history: Draws) -> tuple[Metric, StepSizeState]:
        # Under `vmap` both branches of the `cond` below may run, so this can be called when no window ends.
        if int(done) not in schedule.windows:
            return metric, step_state
        window = slice(schedule.windows[int(done)], int(done))
        return sampler.adaptation.refit(metric, step_state, Draws(*(x[window] for x in history)))

    def run_segment(carry: tuple, segment: Array) -> tuple[tuple, tuple]:
        point, step_state, metric, history = carry  # `history` holds every draw up to the metric's last fit.
        first, num_draws, *_ = segment
        example = sampler.random_block(_EXAMPLE_KEY_DATA, 0, 0)
        block = _call_on_host(sampler.random_block, example, key_data, index, first // length)
        point, step_state, draws = sampler.advance(density, None, point, step_state, metric, block, segment)
        if schedule.windows:
            # Copy the draws into `history`. `draws` has a row for each draw of the whole block of random numbers, and
            # the rows outside this segment hold zeros. The earlier rows would erase real draws, so they get an index
            # that is out of range, and are dropped. The later rows are copied, and later segments overwrite them.
            rows = first - first % length + np.arange(length, dtype=np.int32)
            rows = jnp.where(rows >= first, rows, len(history.x))
            history = jax.tree.map(lambda xs, x: xs.at[rows].set(x, mode="drop"), history, draws)
            metric, step_state = lax.cond(
                jnp.any(first + num_draws == np.array(list(schedule.windows), np.int32)),
                lambda: _call_on_host(refit, (metric, step_state), first + num_draws, metric, step_state, history),
                lambda: (metric, step_state),
            )
        return (point, step_state, metric, history), (draws.x, draws.stats)

    # The segments are planned while tracing, each as long as the schedule allows.
    segments = [schedule.segment(0, length)]
    while (done := segments[-1].first + segments[-1].num_draws) < schedule.total:
        segments.append(schedule.segment(done, length))
    start = vary_like((point, step_state, metric, sampler.blank_draws(max(schedule.windows, default=0))))
    _, (x, stats) = lax.scan(run_segment, start, jnp.asarray(np.array(segments, np.int32)))
    # Draw n is in row `n % length` of the output of the segment that made it.
    indices = np.arange(schedule.num_warmup, schedule.total)
    made_by = np.searchsorted([segment.first for segment in segments], indices, "right") - 1
    kept = slice(schedule.thin - 1, None, schedule.thin)
    return x[made_by[kept], indices[kept] % length], stats[made_by, indices % length]
