"""The log-convolution and the point-cloud logsumexp as an expert writes them without densor."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.measure import read_cpuinfo

if TYPE_CHECKING:
    from torch import Tensor


def plain_conv(a: Array, k: Array) -> Array:
    return jax.nn.logsumexp(a[:, None, :] + _filter_matrix(k, a.shape[1]), axis=-1)


def plain_cloud(x: Array, y: Array, g: Array) -> Array:
    return jax.nn.logsumexp(g - 100 * sum((x[:, None, c] - y[:, c]) ** 2 for c in range(x.shape[1])), axis=1)


def torch_conv(a: "Tensor", k: "Tensor") -> "Tensor":
    return (a[:, None, :] + k.unfold(0, a.shape[1], 1).flip(1)).logsumexp(-1)


def torch_cloud(x: "Tensor", y: "Tensor", g: "Tensor") -> "Tensor":
    return (g - 100 * sum((x[:, None, c] - y[:, c]) ** 2 for c in range(x.shape[1]))).logsumexp(1)


def _filter_matrix(k: Array, size: int) -> Array:
    return k[size - 1 + jnp.arange(size)[:, None] - jnp.arange(size)]


def tiled_conv(a: Array, k: Array, tile: int = 16) -> Array:
    size = a.shape[1]
    table = _filter_matrix(k, size)
    rows = jax.checkpoint(lambda part: jax.nn.logsumexp(part[:, None, :] + table, axis=-1))
    return jax.lax.map(rows, a.reshape(-1, tile, size)).reshape(a.shape)


def matmul_conv(a: Array, k: Array) -> Array:
    """Convolve by a matrix product of exponentials. The result is wrong if a row spans more than float32's range."""
    shift = jax.lax.stop_gradient(a.max(1, keepdims=True))
    return shift + jnp.log(jnp.exp(a - shift) @ jnp.exp(_filter_matrix(k, a.shape[1])).T)


def tiled_cloud(x: Array, y: Array, g: Array, tile: int = 64, scale: float = 100) -> Array:
    """Reduce `tile` rows at a time, with the distances from a matrix product."""
    shifted = g - scale * jnp.sum(y * y, axis=1)

    @jax.checkpoint
    def points(part: Array) -> Array:
        return jax.nn.logsumexp(shifted + (2 * scale * part) @ y.T, axis=1) - scale * jnp.sum(part * part, axis=1)

    return jax.lax.map(points, x.reshape(-1, tile, x.shape[1])).reshape(-1)


def tiled_cloud_by_differences(x: Array, y: Array, g: Array, tile: int) -> Array:
    """Reduce `tile` rows at a time with no matrix product, so that XLA can fuse a whole tile."""
    points = jax.checkpoint(lambda part: plain_cloud(part, y, g))
    return jax.lax.map(points, x.reshape(-1, tile, x.shape[1])).reshape(-1)


def halide_convs(a: np.ndarray, k: np.ndarray) -> dict[str, Callable[[], np.ndarray]]:
    """Return schedules that split the rows among threads and keep several vectors of outputs in registers."""
    import halide as hl

    target, cpuinfo = hl.get_host_target(), read_cpuinfo()
    if cpuinfo and "avx512f" not in cpuinfo:  # Halide infers AVX-512 from the model, but a virtual machine may hide it.
        target = hl.Target("-".join(part for part in str(target).split("-") if "avx512" not in part))
    target = target.with_feature(hl.TargetFeature.NoAsserts)
    size, lanes = a.shape[1], target.natural_vector_size(hl.Float(32))

    def scheduled(vectors: int) -> Callable[[], np.ndarray]:
        x, r, tile = hl.Var("x"), hl.Var("r"), hl.Var("tile")
        p, top, total, out = hl.RDom([(0, size)]), hl.Func("top"), hl.Func("total"), hl.Func("out")
        term = hl.Buffer(a)[p.x, r] + hl.Buffer(k)[size - 1 + x - p.x]
        top[x, r] = hl.Float(32).min()
        top[x, r] = hl.max(top[x, r], term)
        total[x, r] = hl.f32(0)
        total[x, r] += hl.fast_exp(hl.max(term - top[x, r], -87))
        out[x, r] = top[x, r] + hl.log(total[x, r])
        out.bound(x, 0, size).split(x, tile, x, vectors * lanes).vectorize(x).parallel(r, 32)
        for stage in (top, total):
            stage.compute_at(out, tile).vectorize(x)
            stage.update().reorder(x, p.x).vectorize(x)
        result = np.empty_like(a)
        buffer = hl.Buffer(result)
        return lambda: (out.realize(buffer, target), result)[1]

    return {f"Halide, {vectors} vectors": scheduled(vectors) for vectors in (2, 4, 8)}
