"""Ten everyday kernels, each against the fastest of the usual ways to write it in jitted `jax.numpy`."""

import functools
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import densor as dn
from benchmarks.measure import best_times, duration, error, header, ratio, row

SOURCE = """
def gaussian_sum(float(N, D) x, float(M, D) y, float(M) w) -> (out) {
    d(i, j) +=! (x(i, c) - y(j, c)) * (x(i, c) - y(j, c))
    out(i) +=! exp(-d(i, j)) * w(j)
}
def nearest(float(N, D) x, float(M, D) y) -> (out) {
    d(i, j) +=! (x(i, c) - y(j, c)) * (x(i, c) - y(j, c))
    out(i) argmin=! d(i, j)
}
def softmax(float(N, D) x) -> (out) {
    total(n) logsumexp=! x(n, d)
    out(n, d) = exp(x(n, d) - total(n))
}
def layer_norm(float(N, D) x, float(D) scale, float(D) shift) -> (out) {
    total(n) +=! x(n, d)
    squares(n) +=! pow(x(n, d) - total(n) / D, 2)
    out(n, d) = (x(n, d) - total(n) / D) * rsqrt(squares(n) / D + 1e-5) * scale(d) + shift(d)
}
def pool(float(B, C, H, W) x) -> (out) {
    out(b, c, h, w) max=! x(b, c, 2 * h + i, 2 * w + j) where i in 0:2, j in 0:2
}
def stencil(float(H, W) u) -> (out) {
    out(i, j) = u(i, j + 1) + u(i + 2, j + 1) + u(i + 1, j) + u(i + 1, j + 2) - 4 * u(i + 1, j + 1)
}
def embedding_sum(float(V, D) table, int32(B, L) words) -> (out) {
    out(b, d) +=! table(words(b, l), d)
}
def histogram(int32(N) bins) -> (float(256) out) {
    out(bins(i)) +=! 1
}
def min_plus(float(M, K) a, float(K, N) b) -> (out) {
    out(i, j) min=! a(i, k) + b(k, j)
}
def matmul(float(M, K) a, float(K, N) b) -> (out) {
    out(i, j) +=! a(i, k) * b(k, j)
}
"""


class Case(NamedTuple):
    name: str
    label: str
    inputs: tuple[np.ndarray, ...]
    peers: list[Callable[..., Array]]  # The first also gives the reference values.


def _by_differences(x: Array, y: Array) -> Array:
    return sum((x[:, None, c] - y[None, :, c]) ** 2 for c in range(x.shape[1]))


def _by_product(x: Array, y: Array) -> Array:
    return jnp.sum(x * x, 1)[:, None] + jnp.sum(y * y, 1) - 2 * x @ y.T


def _layer_norm(x: Array, scale: Array, shift: Array) -> Array:
    return (x - x.mean(1, keepdims=True)) * lax.rsqrt(x.var(1, keepdims=True) + 1e-5) * scale + shift


def cases() -> Iterator[Case]:
    rng = np.random.default_rng(0)

    def normal(*shape: int, dtype: type = np.float32) -> np.ndarray:
        return rng.standard_normal(shape, dtype)

    distances = (_by_differences, _by_product)
    points = normal(4096, 3, dtype=np.float64), normal(4096, 3, dtype=np.float64), normal(4096, dtype=np.float64)
    sums = [lambda x, y, w, d=d: jnp.exp(-d(x, y)) @ w for d in distances]
    sums.append(lambda x, y, w: jnp.sum(jnp.exp(-_by_differences(x, y)) * w, 1))
    yield Case("gaussian_sum", "Gaussian kernel sum, 4096 x 4096 in 3-D", points, sums)
    nearest = [lambda x, y, d=d: jnp.argmin(d(x, y), 1) for d in distances]
    yield Case("nearest", "nearest neighbour, 8192 x 8192 in 3-D", (normal(8192, 3), normal(8192, 3)), nearest)
    yield Case("softmax", "softmax, 4096 x 1024", (normal(4096, 1024),), [jax.nn.softmax])
    yield Case("layer_norm", "layer norm, 4096 x 1024", (normal(4096, 1024), normal(1024), normal(1024)), [_layer_norm])
    pools = [
        lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID"),
        lambda x: x.reshape(16, 32, 64, 2, 64, 2).max((3, 5)),
    ]
    yield Case("pool", "2 x 2 max pooling, 16 x 32 x 128 x 128", (normal(16, 32, 128, 128),), pools)
    stencil = [lambda u: u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]]
    yield Case("stencil", "five-point stencil, 1536 x 1536", (normal(1536, 1536, dtype=np.float64),), stencil)
    words = normal(50_000, 64), rng.integers(50_000, size=(4096, 32), dtype=np.int32)
    yield Case("embedding_sum", "embedding sum, 4096 x 32 of 50,000 x 64", words, [lambda t, w: t[w].sum(1)])
    counts = [lambda bins: jnp.zeros(256).at[bins].add(1), lambda bins: jnp.bincount(bins, length=256)]
    yield Case("histogram", "histogram, 10^7 into 256", (rng.integers(256, size=10**7, dtype=np.int32),), counts)
    tropical = [lambda a, b: jnp.min(a[:, :, None] + b, 1), lambda a, b: jnp.min(a[:, None, :] + b.T, 2)]
    yield Case("min_plus", "min-plus product, 512^3", (normal(512, 512), normal(512, 512)), tropical)
    yield Case("matmul", "matrix product, 1024^3", (normal(1024, 1024), normal(1024, 1024)), [jnp.matmul])


def against_jax_numpy() -> None:
    header("kernel", "type", "densor", "jax.numpy", "speed-up", "difference")
    ratios = []
    for name, label, inputs, peers in cases():
        double = inputs[0].dtype == np.float64
        with jax.enable_x64(double):
            arrays = [jnp.asarray(x) for x in inputs]
            calls = [functools.partial(jax.jit(f), *arrays) for f in (dn.define(SOURCE, name), *peers)]
            ours, *others = best_times(calls)
            difference = error(calls[0](), calls[1]())
        ratios.append(min(others) / ours)
        cells = duration(ours), duration(min(others)), ratio(ratios[-1])
        row(label, "float64" if double else "float32", *cells, f"{difference:.0e}")
    row("geometric mean", "", "", "", ratio(statistics.geometric_mean(ratios)), "")
