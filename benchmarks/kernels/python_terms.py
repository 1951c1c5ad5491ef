"""Kernels that are written with `map_reduce`: against their text forms, and against tiled JAX."""

import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import densor as dn
from benchmarks.kernels import logsumexp, sweep
from benchmarks.kernels.logsumexp import Inputs
from benchmarks.measure import best_times, duration, error, header, in_new_process, ratio, row


def conv(a: Array, k: Array) -> Array:
    size = a.shape[1]
    kernel = dn.map_reduce(lambda a, x, p: a + k[size - 1 + x - p], "r p, x, p -> r x", "logsumexp")
    return kernel(a, np.arange(size), np.arange(size))


def cloud(x: Array, y: Array, g: Array) -> Array:
    return dn.map_reduce(lambda x, y, g: g - 100 * jnp.sum((x - y) ** 2), "i, j, j -> i", "logsumexp")(x, y, g)


def attention(q: Array, k: Array, v: Array) -> Array:
    return dn.map_reduce(lambda q, k, v: (q @ k, v), "i, j, j -> i", "softmax")(q, k, v)


def _tokens(count: int, width: int) -> Inputs:
    return tuple(np.random.default_rng(0).standard_normal((3, count, width), np.float32) * np.float32(2 / width**0.5))


def _first_call(function: Callable[..., Array], inputs: Inputs) -> float:
    arrays = jax.block_until_ready([jnp.asarray(x) + 0 for x in inputs])
    start = time.perf_counter()
    function(*arrays).block_until_ready()
    return time.perf_counter() - start


def against_text() -> None:
    header("workload", "Python", "text", "time relative to the text", "the same for the gradient", "first call")
    for name, function, source, inputs in [
        ("conv", conv, logsumexp.CONV, logsumexp.conv_inputs()),
        ("cloud", cloud, logsumexp.CLOUD, logsumexp.cloud_inputs()),
        ("attention, 4096 x 64", attention, sweep.ATTENTION, _tokens(4096, 64)),
        ("attention, 8192 x 3", attention, sweep.ATTENTION, _tokens(8192, 3)),
    ]:
        forms = function, dn.define(source)
        calls = [logsumexp.jitted(each, inputs) for each in (*forms, *map(logsumexp.gradient, forms))]
        if not max(error(calls[n](), calls[n + 1]()) for n in (0, 2)) < 1e-4:
            raise RuntimeError(f"The two forms of {name} disagree.")
        ours, text, our_gradient, text_gradient = best_times(calls, rounds=6)
        first = min(in_new_process(_first_call, function, inputs) for _ in range(3))
        cells = duration(ours), duration(text), ratio(ours / text), ratio(our_gradient / text_gradient), duration(first)
        row(name, *cells)


def _by_cosine(cosine: Array) -> Array:
    """Return the exponential kernel of the angle. The cosine is kept off 1 and -1, where the slope is infinite."""
    return jnp.exp(-4 * jnp.arccos(0.99999 * cosine))


def great_circle() -> None:
    """Time the product of a kernel matrix with a vector, for points on the unit sphere."""
    rng = np.random.default_rng(0)
    x, y = (p / np.linalg.norm(p, axis=1, keepdims=True) for p in rng.standard_normal((2, 16384, 3), np.float32))
    inputs = x, y, rng.random(len(y), np.float32)
    kernel = dn.map_reduce(lambda x, y, b: _by_cosine(x @ y) * b, "i, j, j -> i")
    forms = {
        "by products": lambda x, y, b: _by_cosine(x @ y.T) @ b,
        "elementwise": lambda x, y, b: jnp.sum(_by_cosine(sum(x[:, None, c] * y[:, c] for c in range(3))) * b, 1),
    }
    peers = {
        f"tiled JAX {name}, {height} rows": lambda *args, dense=dense, height=height: sweep.tiled(dense, height, *args)
        for name, dense in forms.items()
        for height in logsumexp.CLOUD_TILES
    }
    header(*logsumexp.COLUMNS)
    logsumexp.compare("great circle", kernel, inputs, peers)
    logsumexp.compare("great circle, gradient", kernel, inputs, peers, argument=0)
