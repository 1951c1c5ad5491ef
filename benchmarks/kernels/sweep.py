"""Sweep the width and the number of the points, to find any size at which densor falls behind plain JAX."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.stats import gmean

import densor as dn
from benchmarks.kernels.logsumexp import CLOUD, gradient
from benchmarks.measure import best_times, error, fastest, header, ratio, row

GAUSSIAN_SUM = """
def gaussian_sum(float(N, D) x, float(M, D) y, float(M, E) b) -> (out) {
    d(i, j) +=! (x(i, c) - y(j, c)) * (x(i, c) - y(j, c))
    out(i, e) +=! exp(-d(i, j)) * b(j, e)
}"""
ATTENTION = """
def attention(float(N, D) q, float(M, D) k, float(M, E) v) -> (out) {
    s(i, j) +=! q(i, c) * k(j, c)
    z(i) logsumexp=! s(i, j)
    out(i, e) +=! exp(s(i, j) - z(i)) * v(j, e)
}"""
# Pairs of the number of points and their width. Neighbouring pairs lie on the two sides of a threshold: for the outer
# sum (8), the inner product (16), its chunks (64), stored distances (points = 16 widths), fusion in attention (points =
# 12 widths), and expansion (512).
SIZES = [(2048, width) for width in (1, 3, 7, 8, 15, 16, 64, 65, 127, 128, 160, 176, 256, 1024)]
SIZES += [(64, 64), (511, 16), (512, 16), (511, 256), (512, 256), (4096, 512), (8192, 128)]
TILE_HEIGHTS = (128, 512)


def _squared_distances(x: Array, y: Array) -> Array:
    """Return the distances by differences in up to 3 dimensions, which XLA fuses, and else by a matrix product."""
    if x.shape[1] <= 3:
        return sum((x[:, None, c] - y[:, c]) ** 2 for c in range(x.shape[1]))
    return jnp.sum(x * x, 1)[:, None] + jnp.sum(y * y, 1) - 2 * x @ y.T


class Workload(NamedTuple):
    source: str
    dense: Callable[[Array, Array, Array], Array]
    third_shape: Callable[[int, int], tuple[int, ...]]


WORKLOADS = {
    "cloud": Workload(
        CLOUD.replace("100 * ", ""),
        lambda x, y, g: jax.nn.logsumexp(g - _squared_distances(x, y), 1),
        lambda n, _: (n,),
    ),
    "Gaussian sum": Workload(GAUSSIAN_SUM, lambda x, y, b: jnp.exp(-_squared_distances(x, y)) @ b, lambda n, _: (n, 3)),
    "attention": Workload(ATTENTION, lambda q, k, v: jax.nn.softmax(q @ k.T) @ v, lambda n, width: (n, width)),
}


def tiled(dense: Callable, height: int, x: Array, y: Array, third: Array) -> Array:
    tiles = jax.lax.map(jax.checkpoint(lambda part: dense(part, y, third)), x.reshape(-1, height, x.shape[1]))
    return tiles.reshape(len(x), *tiles.shape[2:])


def speed_up(workload: Workload, count: int, width: int, backward: bool) -> float:
    """Return densor's speed-up over the fastest of dense and tiled JAX, after checking that the two agree."""
    rng = np.random.default_rng(0)
    # The scale keeps the squared distances near 8 and the logits near 1, so that no weight is negligible.
    x, y = rng.standard_normal((2, count, width), np.float32) * np.float32(2 / width**0.5)
    inputs = [jnp.asarray(each) for each in (x, y, rng.standard_normal(workload.third_shape(count, width), np.float32))]
    heights = [height for height in TILE_HEIGHTS if count > height and count % height == 0]
    peers = [workload.dense, *(functools.partial(tiled, workload.dense, height) for height in heights)]
    functions = (gradient(each) if backward else each for each in (dn.define(workload.source), *peers))
    ours, *theirs = (functools.partial(jax.jit(function), *inputs) for function in functions)
    best = theirs[fastest(dict(enumerate(theirs)))]
    if not error(ours(), best()) < 1e-3:
        raise RuntimeError(f"densor and JAX disagree for {count} points of width {width}.")
    our_time, their_time = best_times([ours, best], seconds=0.05)
    return their_time / our_time


def widths_and_sizes() -> None:
    header("points x width", *(name + suffix for name in WORKLOADS for suffix in ("", ", gradient")))
    table = []
    for count, width in SIZES:
        table.append(
            [speed_up(each, count, width, backward) for each in WORKLOADS.values() for backward in (False, True)]
        )
        row(f"{count} x {width}", *map(ratio, table[-1]))
        jax.clear_caches()
    row("geometric mean", *map(ratio, gmean(table)))
    print(f"\nOver all {np.size(table)} points, the geometric mean is {ratio(gmean(table, None))}.")
