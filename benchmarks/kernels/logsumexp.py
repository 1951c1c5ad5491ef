"""The two headline workloads: a log-convolution, and a logsumexp between point clouds."""

import functools
import importlib.util
import os
from collections.abc import Callable, Mapping
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import densor as dn
from benchmarks.kernels import peers
from benchmarks.measure import Call, best_times, duration, error, fastest, header, ratio, row

CONV = """
def conv(float(R, X) a, float(C) k) -> (out) {
    out(r, x) logsumexp=! a(r, p) + k(X - 1 + x - p)
}"""
TWO_PASS = """
def two_pass(float(R, X) a, float(C) k) -> (out) {
    top(r, x) max=! a(r, p) + k(X - 1 + x - p)
    total(r, x) +=! exp(a(r, p) + k(X - 1 + x - p) - top(r, x))
    out(r, x) = top(r, x) + log(total(r, x))
}"""
CLOUD = """
def cloud(float(N, D) x, float(M, D) y, float(M) g) -> (out) {
    d(i, j) +=! (x(i, c) - y(j, c)) * (x(i, c) - y(j, c))
    out(i) logsumexp=! g(j) - 100 * d(i, j)
}"""


# The tile heights that the pilot run tries for tiled JAX.
CONV_TILES, CLOUD_TILES, MANY_DIMENSION_TILES = (4, 16, 64), (16, 64, 256), (64, 256, 1024)
COLUMNS = "workload", "densor", "peer", "its time", "speed-up", "errors: densor, peer"

Inputs = tuple[np.ndarray, ...]


def gaussian_filter(size: int) -> np.ndarray:
    return -((np.arange(1 - size, size, dtype=np.float32) / 4) ** 2)


def conv_inputs() -> tuple[np.ndarray, np.ndarray]:
    return 3 * np.random.default_rng(0).standard_normal((8192, 256), np.float32), gaussian_filter(256)


def cloud_inputs(count: int = 16384, dim: int = 3) -> Inputs:
    rng = np.random.default_rng(0)
    return *rng.random((2, count, dim), np.float32), rng.standard_normal(count, np.float32)


def along(axis: int) -> dn.Kernel:
    """Return the log-convolution of a volume along one axis."""
    left, right = (", ".join(index if n == axis else "uvw"[n] for n in range(3)) for index in "xp")
    return dn.define(f"""def conv(float(S0, S1, S2) a, float(C) k) -> (out) {{
        out({left}) logsumexp=! a({right}) + k(S{axis} - 1 + x - p)
    }}""")


def gradient(function: Callable, argument: int = 0) -> Callable:
    """Return the gradient of the sum of the function's squared result."""
    return jax.grad(lambda *args: jnp.sum(function(*args) ** 2), argument)


def in_float64(function: Callable, inputs: Inputs) -> np.ndarray:
    with jax.enable_x64(True):
        return np.asarray(jax.jit(function)(*(x.astype(np.float64) for x in inputs)))


def jitted(function: Callable, inputs: Inputs) -> Call:
    return functools.partial(jax.jit(function), *map(jnp.asarray, inputs))


def _tiled(function: Callable, tiles: tuple[int, ...], name: str = "tiled JAX") -> dict[str, Callable]:
    return {f"{name}, {tile} rows": functools.partial(function, tile=tile) for tile in tiles}


def _print_row(name: str, ours: Call, candidates: Mapping[str, Call], exact: np.ndarray) -> None:
    """Time densor against the fastest of the candidates."""
    peer = fastest(candidates)
    our_time, peer_time = best_times([ours, candidates[peer]])
    errors = ", ".join(f"{error(call(), exact):.0e}" for call in (ours, candidates[peer]))
    row(name, duration(our_time), peer, duration(peer_time), ratio(peer_time / our_time), errors)


def compare(
    name: str, kernel: Callable, inputs: Inputs, *groups: Mapping[str, Callable], argument: int | None = None
) -> None:
    """Print a row for each group of peers. With `argument`, time the gradient with respect to that input."""

    def timed(function: Callable) -> Callable:
        return function if argument is None else gradient(function, argument)

    ours, exact = jitted(timed(kernel), inputs), in_float64(timed(next(iter(groups[0].values()))), inputs)
    for group in groups:
        _print_row(name, ours, {label: jitted(timed(peer), inputs) for label, peer in group.items()}, exact)


def against_peers() -> None:
    conv, cloud, rows, points = dn.define(CONV), dn.define(CLOUD), conv_inputs(), cloud_inputs()
    convs, matmul = _tiled(peers.tiled_conv, CONV_TILES), {"unchecked matrix product": peers.matmul_conv}
    clouds = _tiled(peers.tiled_cloud, CLOUD_TILES)
    clouds |= _tiled(peers.tiled_cloud_by_differences, (64,), "tiled JAX by differences")
    header(*COLUMNS)
    compare("conv", conv, rows, convs, matmul)
    if importlib.util.find_spec("halide") and jax.default_backend() == "cpu":
        _print_row("conv", jitted(conv, rows), peers.halide_convs(*rows), in_float64(peers.tiled_conv, rows))
    compare("conv, gradient", conv, rows, convs, matmul, argument=0)
    compare("conv, filter's gradient", conv, rows, convs, argument=1)
    compare("conv, with a Gaussian 16 times as wide", conv, (rows[0], rows[1] / 16**2), convs)
    compare("conv in two passes", dn.define(TWO_PASS), rows, convs)
    compare("cloud", cloud, points, clouds)
    compare("cloud, gradient", cloud, points, clouds, argument=0)


def in_many_dimensions() -> None:
    """Time clouds whose distances are most of the work. The scale falls with the dimension, as distances grow."""
    header(*COLUMNS)
    for count, dim, scale in ((8192, 16, 10), (8192, 64, 3), (4096, 512, 0.5)):
        kernel, points = dn.define(CLOUD.replace("100", str(scale))), cloud_inputs(count, dim)
        clouds = _tiled(functools.partial(peers.tiled_cloud, scale=scale), MANY_DIMENSION_TILES)
        compare(f"cloud, {count} x {dim}", kernel, points, clouds)
        compare(f"cloud, {count} x {dim}, gradient", kernel, points, clouds, argument=0)


def shortcuts() -> None:
    (a, k), (x, y, g) = conv_inputs(), cloud_inputs()
    near = [10 * points[np.argsort(points[:, 0])] for points in (x, y)]
    header("input", "with the shortcuts", "without", "speed-up")
    for name, source, inputs, differentiated in [
        ("conv", CONV, (a, k), False),
        ("cloud, spread 10 times as wide and sorted along one axis", CLOUD, (*near, g), False),
        ("conv, values near 10^6: none applies", CONV, (3e5 * a, k), False),
        ("its gradient", CONV, (3e5 * a, k), True),
        ("conv, too steep to certify", CONV, (300 * a, 30 * k), False),
        ("cloud, in random order: none applies", CLOUD, (x, y, g), False),
        ("its gradient", CLOUD, (x, y, g), True),
    ]:
        calls, inputs = [], list(map(jnp.asarray, inputs))
        for setting in "10":
            with mock.patch.dict(os.environ, DENSOR_SHORTCUTS=setting):
                function = gradient(dn.define(source)) if differentiated else dn.define(source)
                calls.append(functools.partial(jax.jit(function).lower(*inputs).compile(), *inputs))
        on, off = best_times(calls)
        row(name, duration(on), duration(off), ratio(off / on))


def along_each_axis() -> None:
    cases = [((128, 128, 256), 2), ((256, 128, 128), 0), ((128, 256, 128), 1)]
    cases += [((197, 233, 189), axis) for axis in range(3)]
    calls, terms = [], []
    for shape, axis in cases:
        a = 3 * np.random.default_rng(0).standard_normal(shape, np.float32)
        calls.append(functools.partial(along(axis), jnp.asarray(a), jnp.asarray(gaussian_filter(shape[axis]))))
        terms.append(a.size * shape[axis])
    each = np.array(best_times(calls)) / terms
    header("volume", "axis", "billion terms a second", "time per term, relative to the first row")
    for (shape, axis), seconds in zip(cases, each, strict=True):
        row(" x ".join(map(str, shape)), str(axis), f"{1e-9 / seconds:.1f}", ratio(seconds / each[0]))
