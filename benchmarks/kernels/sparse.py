"""Reductions in which few of the terms count: nearest neighbours, and masked sums."""

import functools
import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.spatial import cKDTree

import densor as dn
from benchmarks.kernels import logsumexp
from benchmarks.measure import Call, best_times, duration, error, fastest, header, on_gpu, ratio, row

K = 10


def _by_tree(x: np.ndarray, y: np.ndarray, sorts_queries: bool) -> np.ndarray:
    """Search a k-d tree on all cores. Queries that come in the order of a tree of their own miss the cache less."""
    build = functools.partial(cKDTree, balanced_tree=False, compact_nodes=False)
    order, squares = build(x, 256).indices if sorts_queries else slice(None), np.empty((len(x), K))
    squares[order] = build(y).query(x[order], K, workers=-1)[0] ** 2
    return squares


def _by_scikit_learn(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    from sklearn.neighbors import NearestNeighbors

    return NearestNeighbors(algorithm="brute", metric="sqeuclidean").fit(y).kneighbors(x, K)[0]


@functools.partial(jax.jit, static_argnums=2)
def _by_top_k(x: Array, y: Array, height: int) -> tuple[Array, Array]:
    half_norms = jnp.sum(y * y, 1) / 2
    scores, indices = lax.map(lambda point: lax.top_k(y @ point - half_norms, K), x, batch_size=height)
    return jnp.sum(x * x, 1, keepdims=True) - 2 * scores, indices


def _by_keops(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    from pykeops.numpy import LazyTensor

    return LazyTensor(x[:, None]).sqdist(LazyTensor(y[None])).Kmin_argKmin(K, axis=1)[0]


def _peers(x: np.ndarray, y: np.ndarray) -> list[dict[str, Call]]:
    """Return the groups of peers. Each peer gives the squared distances."""
    arrays = jnp.asarray(x), jnp.asarray(y)
    top_k = {f"tiled `lax.top_k`, {n} rows": lambda n=n: _by_top_k(*arrays, n)[0] for n in (100, 1000)}
    if on_gpu():
        return [top_k, *([{"KeOps": lambda: _by_keops(x, y)}] if importlib.util.find_spec("pykeops") else [])]
    if x.shape[1] > 16:
        return [{"scikit-learn": lambda: _by_scikit_learn(x, y)}, top_k]
    return [{"cKDTree": lambda: _by_tree(x, y, False), "cKDTree, sorted queries": lambda: _by_tree(x, y, True)}]


def neighbours() -> None:
    rng = np.random.default_rng(0)
    count = 200_000 if on_gpu() else 1_000_000
    cases = {
        f"{count:,} x 3, uniform": rng.random((2, count, 3), np.float32),
        f"{count:,} x 3, heavy tails": rng.standard_t(2, (2, count, 3)).astype(np.float32),
        "10,000 x 3": rng.random((2, 10_000, 3), np.float32),
        "200,000 x 2": rng.random((2, 200_000, 2), np.float32),
        "100,000 x 8": rng.random((2, 100_000, 8), np.float32),
        "50,000 x 64": rng.standard_normal((2, 50_000, 64), np.float32),
    }
    header("points x dimensions", "densor", "peer", "its time", "speed-up", "difference")
    for name, (x, y) in cases.items():
        ours = functools.partial(dn.ops.nearest, jnp.asarray(x), jnp.asarray(y), K)
        for group in _peers(x, y):
            with jax.default_matmul_precision("highest"):
                peer = fastest(group)
                our_time, peer_time = best_times([ours, group[peer]], rounds=2)
                difference = f"{error(ours()[0], group[peer]()):.0e}"
            row(name, duration(our_time), peer, duration(peer_time), ratio(peer_time / our_time), difference)


def _gauss(x: Array, y: Array, b: Array) -> Array:
    return jnp.exp(-jnp.sum((x - y) ** 2)) * b


def _padded(values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    batch = np.zeros((len(sizes), sizes.max(), *values.shape[1:]), values.dtype)
    batch[np.arange(sizes.max()) < sizes[:, None]] = values
    return batch


def masks() -> None:
    """Time a sum within each of 100 blocks of points: by a mask, and as a batch that is padded to its largest block."""
    rng = np.random.default_rng(0)
    masked = dn.map_reduce(lambda x, s, y, b, t: jnp.where(s == t, _gauss(x, y, b), 0), "i, i, j, j, j -> i")
    batched = dn.map_reduce(_gauss, "n i, n j, n j -> n i")
    header("points in a block", "masked", "padded", "time relative to the padded batch", "the same for the gradient")
    for least, most in (500, 1500), (900, 1100), (100, 300), (20, 60):
        sizes = rng.integers(least, most + 1, 100)
        block, (x, y) = np.repeat(np.arange(100), sizes), rng.random((2, sizes.sum(), 3), np.float32)
        b = rng.random(len(y), np.float32)
        forms = [(masked, (x, block, y, b, block)), (batched, tuple(_padded(each, sizes) for each in (x, y, b)))]
        calls = [logsumexp.jitted(f, inputs) for f, inputs in forms]
        calls += [logsumexp.jitted(logsumexp.gradient(f), inputs) for f, inputs in forms]
        if not error(calls[0](), calls[1]()[np.arange(sizes.max()) < sizes[:, None]]) < 1e-5:
            raise RuntimeError("The masked sum and the padded batch disagree.")
        ours, padded, our_gradient, padded_gradient = best_times(calls)
        cells = duration(ours), duration(padded), ratio(ours / padded), ratio(our_gradient / padded_gradient)
        row(f"{least} to {most}", *cells)
