"""Kernels with wide features, whose inner sums and outer sums run as matrix products.

Set DENSOR_TEST_PROGRAMS for more random programs.
"""

import os
import re

import emulator
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fences import fenced_kernels
from helpers import CLOUD, on_cpu, room_for_tiles
from programs import check_program
from programs.pairs import POINTS, wide_program
from scipy.special import softmax

import densor as dn
from densor.kernels.backends.cpu import pair_tiles
from densor.kernels.backends.xla import tiles
from densor.kernels.rewrites import averages, distances, fusion
from densor.kernels.rules import tangent
from densor.llvm import target
from kernels.backends.cpu.test_schedules import runnable

REQUESTED = int(os.environ.get("DENSOR_TEST_PROGRAMS") or 0)
DISTANCES = "def f(float(N, D) x, float(M, D) y) -> d { d(i, j) +=! pow(x(i, c) - y(j, c), 2) }"
NEAREST = "def f(float(N, D) x, float(M, D) y) -> o { d(i, j) +=! pow(x(i, c) - y(j, c), 2)  o(i) min=! d(i, j) }"
ATTENTION = """def f(float(N, D) q, float(M, D) k, float(M, E) v) -> o {
    s(i, j) +=! q(i, c) * k(j, c)
    z(i) logsumexp=! s(i, j)
    o(i, e) +=! exp(s(i, j) - z(i)) * v(j, e)
}"""


@pytest.fixture
def small(monkeypatch):
    """Make small inputs take the routes of large ones: fused, expanded, in several tiles and parts."""
    monkeypatch.setattr(fusion, "LARGE", 0.1)
    monkeypatch.setattr(distances, "MIN_POINTS", 16)
    monkeypatch.setattr(distances, "MIN_TENSOR_PAIRS", 0)
    monkeypatch.setattr(distances, "_MAX_STORED", 0)
    monkeypatch.setattr(averages, "MIN_TERMS", 0)
    monkeypatch.setattr(tangent, "MIN_CONTENDERS", 16)
    monkeypatch.setattr(tangent, "MIN_WINNER_TERMS", 0)
    monkeypatch.setattr(pair_tiles, "_MIN_PART", 1)
    monkeypatch.setattr(pair_tiles, "tasks_for", lambda cost: 16)
    monkeypatch.setitem(tiles.TILE_POINTS, "cpu", 1600)


@pytest.fixture(params=range(max(len(POINTS), REQUESTED)), scope="module")
def seed(request):
    yield request.param
    if request.param % 50 == 49:
        jax.clear_caches()  # A long run would otherwise use up the process's memory mappings.


def test_a_random_program_agrees_with_the_interpreter(seed, backend, small, monkeypatch):
    monkeypatch.setattr(distances, "_MAX_STORED", 0 if seed % 3 else np.inf)
    is_turn = bool(REQUESTED) or seed % 4 == ["cpu", "xla", "cuda"].index(backend)
    derivatives = is_turn or backend == "cpu"
    second = is_turn and (backend != "cuda" or seed < 4 or bool(REQUESTED))  # These are slow to build for the emulator.
    check_program(seed, backend, derivatives, second=second, batches=is_turn, make=wide_program)


@pytest.mark.parametrize("number", range(max(6, REQUESTED)))
def test_no_vector_width_reads_outside_its_arrays(number, small, monkeypatch):
    monkeypatch.setattr(target, "host", lambda: runnable(["AVX2", "AVX-512", "SSE2"][number % 3]))
    with on_cpu(), fenced_kernels(monkeypatch, number):
        check_program(1000 + number, "cpu", second=False, batches=False, make=wide_program)


@pytest.mark.parametrize("number", range(max(3, REQUESTED)))
def test_tensor_cores_read_nothing_outside_their_arrays(number, small, monkeypatch):
    with emulator.emulated(monkeypatch), fenced_kernels(monkeypatch, number):
        check_program(2000 + number, "cuda", bool(REQUESTED), second=False, batches=False, make=wide_program)


def points(recipe, width, counts=(520, 512)):
    rng = np.random.default_rng(width)
    return [each.astype(np.float32) for each in POINTS[recipe](rng, *(rng.standard_normal((n, width)) for n in counts))]


def exact_distances(x, y):
    return np.sum((x[:, None].astype(float) - y) ** 2, -1)


@pytest.mark.parametrize("width", [16, 64, 200])
def test_distances_are_within_8_times_the_error_of_differences(width, backend):
    """The reference adds up the squared differences in float32, with NumPy's pairwise summation."""
    kernel = dn.define(DISTANCES, backend=backend)
    assert "centre" in kernel.explain(*points("normal", width))
    for recipe in set(POINTS) - {"NaN"}:
        x, y = points(recipe, width)
        exact = exact_distances(x, y)
        found, reference = np.asarray(kernel(x, y)), np.sum((x[:, None] - y) ** 2, -1)
        assert not found[exact == 0].any()
        ours, theirs = (np.max(np.abs(each - exact)[exact > 0] / exact[exact > 0]) for each in (found, reference))
        assert ours <= 8 * theirs, recipe


def test_points_with_integer_coordinates_have_exact_distances(backend):
    x, y = np.random.default_rng(0).integers(0, 100, (2, 520, 40)).astype(np.float32)
    np.testing.assert_array_equal(dn.define(DISTANCES, backend=backend)(x, y), exact_distances(x, y))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e30, 1e15])
def test_a_wild_coordinate_affects_only_its_own_pairs(value, backend):
    x, y = points("normal", 20)
    x[::4, 3], y[7, 3], y[9, 5] = value, value, value
    with np.errstate(all="ignore"):
        expected = np.sum((x[:, None] - y) ** 2, -1)
    np.testing.assert_allclose(dn.define(DISTANCES, backend=backend)(x, y), expected, rtol=2e-6)


def test_a_masked_nan_reaches_neither_values_nor_gradients(backend, small):
    kernel = dn.define(
        """def f(float(N, D) x, float(M, D) y, float(M, E) v, bool(M) kept) -> o {
            d(i, j) +=! pow(x(i, c) - y(j, c), 2)
            o(i, e) +=! kept(j) ? exp(-d(i, j) / D) * v(j, e) : 0
        }""",
        backend=backend,
    )
    (x, y), kept = points("normal", 20, (40, 60)), np.arange(60) % 7 > 0
    v = y[:, :9].copy()
    y[~kept], v[~kept] = np.nan, np.inf

    def plain(x):
        return jnp.exp(-jnp.sum((x[:, None] - y[kept]) ** 2, -1) / 20) @ v[kept]

    (found, pull), (expected, pull_plain) = jax.vjp(lambda x: kernel(x, y, v, kept), x), jax.vjp(plain, x)
    np.testing.assert_allclose(found, expected, atol=1e-5)
    np.testing.assert_allclose(pull(expected)[0], pull_plain(expected)[0], atol=1e-5)


@pytest.mark.parametrize("recipe", ["normal", "near-duplicates"])
def test_a_gradient_reads_a_small_matrix_of_distances(recipe, backend):
    kernel, (x, y) = dn.define(CLOUD.replace("100 * ", ""), backend=backend), points(recipe, 40)
    gradient = jax.jit(jax.grad(lambda x: kernel(x, y, np.zeros(len(y), np.float32)).sum()))
    assert "f32[512,520]" in str(gradient.trace(x).jaxpr)
    weights = softmax(-exact_distances(x, y), 1)[..., None] * -2 * (x[:, None].astype(float) - y)
    assert np.all(np.abs(gradient(x) - weights.sum(1)) <= 1e-4 * np.abs(weights).sum(1).max(1, keepdims=True))


@pytest.mark.parametrize("bias", ["g(j)", "g(i + j)"])
def test_weights_add_up_to_one_when_the_distances_are_huge(bias, backend, small):
    """The terms are near -4e8, so a distance that the derivative rounded differently would be off by over 32."""
    kernel = dn.define(CLOUD.replace("float(M) g", "float(K) g").replace("g(j)", bias), backend=backend)
    x, y = (3000 * each for each in points("normal", 24, (70, 90)))
    g = np.zeros(90 if bias == "g(j)" else 159, np.float32)
    np.testing.assert_allclose(jax.grad(lambda g: kernel(x, y, g).sum())(g).sum(), 70, rtol=1e-6)


def test_a_sum_inside_another_reduction_rounds_alike_in_its_derivative(backend, small):
    kernel = dn.define(
        """def f(float(B, N, D) x, float(M, D) y) -> o {
            d(b, i, j) +=! pow(x(b, i, c) - y(j, c), 2)
            nearest(b, i, k) min=! d(b, i, j) + k where k in 0:50
            o +=! nearest(b, i, k)
        }""",
        backend=backend,
    )
    x, y = points("normal", 16, (40, 20))
    expected = 100 * (x - y[exact_distances(x, y).argmin(1)])
    np.testing.assert_allclose(jax.grad(kernel)(x[None], y)[0], expected, atol=1e-3)


@pytest.mark.parametrize("width", [2, 20])
def test_the_gradient_of_a_min_goes_to_the_winner_and_is_split_at_a_tie(width, backend, small):
    x, y = points("normal", width, (50, 130))
    gradient = jax.jit(jax.grad(lambda x, y: dn.define(NEAREST, backend=backend)(x, y).sum(), (0, 1)))
    for copy in (None, 0, 64, 129):
        tied = y.copy()
        if copy is not None:
            tied[copy] = y[exact_distances(x, y)[0].argmin()]
        d = exact_distances(x, tied)
        weights = (d == d.min(1, keepdims=True)) / np.sum(d == d.min(1, keepdims=True), 1, keepdims=True)
        pulls = 2 * weights[..., None] * (x[:, None] - tied)
        for found, expected in zip(gradient(x, tied), (pulls.sum(1), -pulls.sum(0)), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_min_whose_terms_cancel_a_stored_distance_has_a_finite_gradient(backend, small):
    kernel = dn.define(
        """def f(float(N, D) x, float(M, D) y, float(M) v) -> o {
            d(i, j) +=! pow(x(i, c) - y(j, c), 2)
            least(i) min=! d(i, j)
            o(i) min=! sqrt(d(i, j) - least(i)) * v(j) + v(j)
        }""",
        backend=backend,
    )
    x, y = points("normal", 17, (60, 50))
    found = jax.grad(lambda v: kernel(x, y, v).sum())(np.ones(50, np.float32))
    np.testing.assert_array_equal(found, np.bincount(exact_distances(x, y).argmin(1), minlength=50))


def test_without_shortcuts_equal_distances_tie(backend, small, monkeypatch):
    monkeypatch.setenv("DENSOR_SHORTCUTS", "0")
    x, y = np.random.default_rng(0).integers(0, 2, (2, 53, 24))
    found = dn.define(NEAREST.replace("min=", "argmin="), backend=backend)(*(np.float32(0.1 * each) for each in (x, y)))
    np.testing.assert_array_equal(found, exact_distances(x, y).argmin(1))


def test_one_query_under_vmap_is_a_matrix_product_too(backend):
    kernel, (x, y) = dn.define(CLOUD, backend=backend), points("normal", 32)
    g = np.zeros(len(y), np.float32)
    batched = jax.jit(jax.vmap(lambda point: kernel(point[None], y, g)[0]))
    assert {"cpu": "_centre", "xla": "dot_general", "cuda": "f16"}[backend] in batched.lower(x).as_text()
    np.testing.assert_allclose(batched(x), np.logaddexp.reduce(-exact_distances(x, y), 1), rtol=1e-6)


@pytest.mark.parametrize("source", [CLOUD, ATTENTION], ids=["cloud", "attention"])
def test_the_memory_of_a_gradient_is_linear(source, backend):
    x = jax.ShapeDtypeStruct((20_000, 64), np.float32)
    third = x if source is ATTENTION else jax.ShapeDtypeStruct((20_000,), np.float32)
    gradient = jax.grad(lambda *args: jnp.sum(dn.define(source, backend=backend)(*args) ** 2), (0, 1, 2))
    used = jax.jit(gradient).lower(x, x, third).compile().memory_analysis().temp_size_in_bytes
    copies = 32 if backend == "cuda" else 16  # Tensor cores take split operands, and leave partial sums in float64.
    assert used < copies * x.size * 4 + room_for_tiles()  # The matrix of pairs is 312 times as large as `x`.


def magnified(rng, shape, spread, axis):
    """Return normal numbers, scaled along `axis` by powers of two of up to `spread`."""
    exponents = rng.integers(-spread, spread + 1, shape[axis])
    return (rng.standard_normal(shape) * np.expand_dims(2.0**exponents, 1 - axis)).astype(np.float32)


@pytest.mark.parametrize("width", [16, 300, 1100])
def test_a_dot_product_is_accurate_at_any_scale(width, backend, small):
    """The error is relative to the sum of the terms' sizes, even where a point's largest coordinates meet zeros."""
    kernel = dn.define(
        "def f(float(N, D) x, float(M, D) y) -> o { s(i, j) +=! x(i, c) * y(j, c)  o(i, j) = max(s(i, j), -inf) }",
        backend=backend,
    )
    rng = np.random.default_rng(width)
    for spread, axis in ((0, 0), (40, 0), (20, 1)):
        x, y = (magnified(rng, (count, width), spread, axis) for count in (37, 45))
        y[::2, np.abs(x).max(0) > 1e3] = 0
        x[5], y[3, 1] = 0, np.inf
        with np.errstate(invalid="ignore"):
            exact, size = (np.sum(f(x[:, None].astype(float) * y), -1) for f in (np.positive, np.abs))
            is_finite, found = np.isfinite(exact), np.asarray(kernel(x, y))
            np.testing.assert_array_equal(found[~is_finite], exact[~is_finite])
            assert np.all(np.abs(found - exact)[is_finite] <= 16 * np.finfo(np.float32).eps * size[is_finite])


# Each body is followed by the same in NumPy, for s = x y' and w = exp(s / 20).
SHAPES_OF_PRODUCTS = {
    "more features than a warp holds": ("o(i, e) +=! exp(s(i, j) / 20) * v(j, e)", lambda s, w, v: w @ v),
    "the row is reduced": ("o(e) +=! exp(s(i, j) / 20) * v(j, e)", lambda s, w, v: w.sum(0) @ v),
    "a scatter": ("o(i % 3) +=! exp(s(i, j) / 20)", lambda s, w, v: np.bincount(np.arange(len(w)) % 3, w.sum(1))),
    "another index is reduced": ("o(i, j) max=! s(i, j) * v(j, e)", lambda s, w, v: (s[..., None] * v).max(-1)),
    "a triangle": ("o(i, e) +=! j <= i ? exp(s(i, j) / 20) * v(j, e) : 0", lambda s, w, v: np.tril(w) @ v),
    "two products with different rows": ("o(i) +=! exp(s(i, j) / 20) * s(k, j)", lambda s, w, v: w @ s.sum(0)),
}


@pytest.mark.parametrize("name", SHAPES_OF_PRODUCTS)
def test_any_statement_around_a_product(name, backend, small):
    body, plain = SHAPES_OF_PRODUCTS[name]
    result = "(float(3) o)" if name == "a scatter" else "o"
    head = f"def f(float(N, D) x, float(M, D) y, float(M, E) v) -> {result}"
    kernel = dn.define(f"{head} {{ s(i, j) +=! x(i, c) * y(j, c)  {body} }}", backend=backend)
    x, y = points("normal", 20, (131, 75))
    v = np.random.default_rng(0).standard_normal((75, 180 if "features" in name else 17), np.float32)
    s = x.astype(float) @ y.T
    expected = plain(s, np.exp(s / 20), v)
    np.testing.assert_allclose(kernel(x, y, v), expected, rtol=0, atol=2e-6 * np.abs(expected).max())


SCORES = "s(i, j) +=! q(i, c) * k(j, c) / 4"
# Each entry has the statements after `SCORES`, the pairs that count, and whether the weights add up to 1.
AVERAGES = {
    "plain": ("z(i) logsumexp=! s(i, j)  o(i, e) +=! exp(s(i, j) - z(i)) * v(j, e)", 99, True),
    "named weights": (
        "z(i) logsumexp=! s(i, j)  p(i, j) = exp(s(i, j) - z(i))  o(i, e) +=! v(j, e) * p(i, j)",
        99,
        True,
    ),
    "causal, with an empty row": (
        "z(i) logsumexp=! j < i ? s(i, j) : -inf  o(i, e) +=! j < i ? exp(s(i, j) - z(i)) * v(j, e) : 0",
        -1,
        True,
    ),
    "masked only after normalising": (
        "z(i) logsumexp=! s(i, j)  o(i, e) +=! j < i ? exp(s(i, j) - z(i)) * v(j, e) : 0",
        -1,
        False,
    ),
}


@pytest.mark.parametrize("name", AVERAGES)
def test_the_gradient_of_an_average_takes_one_pass(name, small, x64):
    body, diagonal, is_average = AVERAGES[name]
    kernel = dn.define(f"def f(float(N, D) q, float(M, D) k, float(M, E) v) -> o {{ {SCORES}  {body} }}")
    (q, k), v = (each.astype(float) for each in points("normal", 16, (40, 33))), np.cos(np.arange(99.0)).reshape(33, 3)
    mask = np.tri(40, 33, diagonal, bool)

    def plain(q, k, v):
        weights = jnp.exp(q @ k.T / 4)
        return (weights * mask) @ v / ((weights * mask if is_average else weights).sum(1, keepdims=True) + 1e-100)

    def derivatives(function):
        gradient = jax.grad(lambda *args: jnp.sin(function(*args)).sum(), (0, 1, 2))
        return jax.jit(lambda *args: jax.jvp(gradient, args, tuple(map(jnp.cos, args))))(q, k, v)

    for found, expected in zip(*map(jax.tree.leaves, map(derivatives, (kernel, plain))), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-12)
    with on_cpu():
        code = jax.jit(jax.grad(lambda q: kernel(q, k, v).sum())).lower(q).as_text()
    assert len(re.findall(r"custom_call @\w+_vjp_", code)) == (1 if is_average else 3)
    np.testing.assert_allclose(
        *(jax.linear_transpose(lambda v, f=f: f(q, k, v), v)(q[:, :3]) for f in (kernel, plain)), atol=1e-12
    )
