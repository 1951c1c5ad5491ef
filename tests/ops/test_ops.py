"""Compare the operators with SciPy, and their derivatives with those of plain JAX."""

import doctest

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import room_for_tiles
from scipy import ndimage, special, stats

import densor as dn
from densor.ops import convolution, point_clouds, space_filling

ops = dn.ops


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("module", [convolution, point_clouds])
def test_docstrings(module):
    failed, attempted = doctest.testmod(module)
    assert attempted
    assert not failed


@pytest.mark.parametrize(
    ("shape", "taps", "axes"),
    [
        ((40,), 3, None),
        ((40,), 21, None),
        ((5,), 31, 0),
        ((1,), 1, None),
        ((6, 20, 3), 5, None),
        ((4, 9, 7), 7, (-1, 0)),
    ],
)
def test_log_conv_is_the_log_of_a_convolution(rng, shape, taps, axes):
    log_a, log_k = rng.normal(size=shape), rng.normal(size=taps)
    expected = np.exp(log_a)
    for axis in range(len(shape)) if axes is None else np.atleast_1d(axes):
        expected = ndimage.convolve1d(expected, np.exp(log_k), axis, mode="constant")
    np.testing.assert_allclose(ops.log_conv(log_a, log_k, axes=axes), np.log(expected), atol=1e-5)


def test_log_conv_takes_a_filter_for_each_axis_and_does_not_underflow():
    log_a = np.full((3, 3), -np.inf)
    log_a[1, 1] = -1e4
    across, down = np.array([-1e3, 0, -2e3]), np.array([-5.0])
    expected = np.where([False, True, False], across[:, None] - 10005, -np.inf)
    np.testing.assert_array_equal(ops.log_conv(log_a, [across, down]), expected)
    assert np.isfinite(jax.grad(lambda a: ops.log_conv(a, [across, down])[0, 1])(log_a)).all()
    assert ops.log_conv(np.zeros((0, 3)), across).shape == (0, 3)


@pytest.mark.parametrize("taps", [3, 21])
def test_a_nan_reaches_only_as_far_as_the_filter(taps):
    result = ops.log_conv(np.r_[np.nan, np.zeros(39)], np.zeros(taps))
    np.testing.assert_array_equal(np.isnan(result), np.arange(40) <= taps // 2)


def assert_same_gradients(ours, plain, *args):
    actual, expected = (jax.jit(jax.grad(lambda args, f=f: jnp.sum(jnp.sin(f(*args)))))(args) for f in (ours, plain))
    for mine, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(mine, theirs, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("taps", [3, 9])
def test_log_conv_gradients(x64, rng, taps):
    def plain(a, k):
        return jnp.log(jnp.convolve(jnp.exp(a), jnp.exp(k), "same"))

    assert_same_gradients(ops.log_conv, plain, rng.normal(size=16), rng.normal(size=taps))


def test_softmin_gradients(x64, rng):
    def plain(x, y, log_w, epsilon):
        return -epsilon * jax.nn.logsumexp(log_w - jnp.sum((x[:, None] - y) ** 2, -1) / epsilon, 1)

    assert_same_gradients(ops.softmin, plain, rng.normal(size=(7, 3)), rng.normal(size=(5, 3)), rng.normal(size=5), 0.3)


@pytest.mark.parametrize("sorted_first", [False, True])
def test_softmin_is_accurate_in_clusters_far_apart(rng, monkeypatch, sorted_first):
    monkeypatch.setattr(point_clouds, "_MIN_SORTED_POINTS", 1 if sorted_first else 10**9)
    count = 101 if sorted_first else 100  # Each case needs its own shape, so that JAX traces it afresh.
    x, y = (rng.normal(size=(2, count, 2)) + 1e5 * rng.integers(0, 2, (2, count, 1))).astype(np.float32)
    log_w = np.where(rng.random(count) < 0.2, -np.inf, rng.normal(size=count))
    squares = np.sum((x[:, None].astype(float) - y) ** 2, -1)
    expected = -0.03 * special.logsumexp(log_w - squares / 0.03, 1)
    np.testing.assert_allclose(ops.softmin(x, y, log_w, 0.03), expected, rtol=1e-6, atol=1e-6)


def scales_and_covariances(rng, rank):
    scales = rng.uniform(0.5, 1.5, (4, 3, 3)[:rank])
    if rank == 3:
        return scales, np.tril(scales) @ np.tril(scales).mT
    return scales, np.eye(3) * np.broadcast_to(scales.T, (3, 4)).T[:, None] ** 2


@pytest.mark.parametrize("rank", range(4))
def test_mixtures_far_from_the_origin(rng, rank):
    x, means = (np.float32(1e4 + rng.normal(size=shape)) for shape in ((2, 5, 3), (4, 3)))
    (scales, covariances), log_w = scales_and_covariances(rng, rank), np.array([1, 2, -np.inf, 0])
    parts = [stats.multivariate_normal(m, c).logpdf(x.astype(float)) for m, c in zip(means, covariances, strict=True)]
    expected = special.logsumexp(np.stack(parts, -1) + special.log_softmax(log_w), -1)
    np.testing.assert_allclose(ops.mixture_log_prob(x, means, scales, log_w), expected, rtol=1e-5)


@pytest.mark.parametrize("rank", range(4))
def test_mixture_gradients(x64, rng, rank):
    def plain(x, means, scales, log_w):
        factors = jnp.tril(scales) if rank == 3 else jnp.eye(3) * jnp.broadcast_to(scales.T, (3, 4)).T[:, None]
        z = jnp.einsum("krc,nkc->nkr", jnp.linalg.inv(factors), x[:, None] - means)
        log_norm = jnp.log(factors.diagonal(0, 1, 2)).sum(1) + 1.5 * np.log(2 * np.pi)
        return jax.nn.logsumexp(jax.nn.log_softmax(log_w) - log_norm - jnp.sum(z**2, -1) / 2, 1)

    args = rng.normal(size=(6, 3)), rng.normal(size=(4, 3)), scales_and_covariances(rng, rank)[0], rng.normal(size=4)
    assert_same_gradients(ops.mixture_log_prob, plain, *args)


@pytest.mark.parametrize("rank", range(4))
def test_mixture_gradients_take_linear_memory(rank):
    shapes = [(20_000, 3), (20_000, 3), (20_000, 3, 3)[:rank]]
    gradient = jax.jit(jax.grad(lambda args: ops.mixture_log_prob(*args).sum()))
    compiled = gradient.lower([jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 20_000**2 / 10 + room_for_tiles()


def test_tiles_of_sorted_points_are_compact(rng):
    points = rng.random((32 * 64 - 5, 3))
    order = np.asarray(space_filling.spatial_order(jnp.asarray(points)))
    np.testing.assert_array_equal(np.sort(order), np.arange(len(points)))
    # A tile has the volume of a cube of side 1 / 4. It covers parts of about two such cubes, which lie side by side.
    assert np.ptp(points[order][: 32 * 63].reshape(-1, 32, 3), axis=1).mean() < (1 + 1 + 2) / 3 / 4


X = np.zeros((3, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.log_conv(X, np.zeros(4)), "`log_k` must have an odd length"),
        (lambda: ops.log_conv(X, np.zeros((3, 3))), "`log_k` must be a vector"),
        (lambda: ops.log_conv(X, [np.zeros(3)]), "1 filters for 2 axes"),
        (lambda: ops.log_conv(X, [0], axes=(0, -2)), "`axes` must be distinct"),
        (lambda: ops.log_conv(X, [0], axes=2), "`axes`"),
        (lambda: ops.log_conv(X + 1j, [0]), "`log_a` must be an array of real"),
        (lambda: ops.softmin(X, X.T, [0, 0], 1), "`x` is in 2 dimensions"),
        (lambda: ops.softmin(X, X, [0, 0], 1), r"`log_w` must have shape \(3,\)"),
        (lambda: ops.softmin(X, X, [0, 0, 0], 0), "`epsilon` must be above 0"),
        (lambda: ops.mixture_log_prob(X.T, X, 1), "`x` must have shape"),
        (lambda: ops.mixture_log_prob(X, X, [1, 1]), "`scales` must have one of"),
        (lambda: ops.mixture_log_prob(X, X, -1), "`scales` must be above 0"),
        (lambda: ops.mixture_log_prob(X, X, 1, [-np.inf] * 3), "`log_weights` must have a finite"),
    ],
)
def test_invalid_arguments_are_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_the_gradient_with_respect_to_a_tiny_scale_does_not_overflow():
    gradient = jax.grad(lambda scale: ops.mixture_log_prob(2e-12, [0.0], scale))(1e-12)
    assert gradient == pytest.approx(3e12, rel=1e-5)


@pytest.mark.parametrize(
    "convert",
    [lambda x: x.astype(">f4"), lambda x: (pd.DataFrame if x.ndim == 2 else pd.Series)(x, dtype="Float64")],
    ids=["big-endian", "nullable"],
)
def test_big_endian_arrays_and_pandas_tables(rng, convert):
    def results(x, w):
        return ops.log_conv(x, w), ops.softmin(x, x, w, 0.5), ops.mixture_log_prob(x, x, x, w)

    x, w = rng.uniform(1, 2, (3, 2)), rng.normal(size=3)
    assert all(map(np.array_equal, results(convert(x), convert(w)), results(x, w)))


@pytest.mark.parametrize(("shape", "taps"), [((20_000,), 4001), ((20_000,), 20_001), ((20_000, 16), 39_999)])
def test_log_conv_along_a_long_axis_takes_linear_memory(shape, taps):
    gradient = jax.jit(jax.value_and_grad(lambda a, k: ops.log_conv(a, k, axes=0).sum(), (0, 1)))
    compiled = gradient.lower(*(jax.ShapeDtypeStruct(each, np.float32) for each in (shape, (taps,)))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 20_000**2 / 10 + room_for_tiles()
