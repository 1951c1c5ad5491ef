"""The factorising and culling shortcuts are right, up to rounding, on any input.

They run at each vector width, between guard pages. Set DENSOR_TEST_PROGRAMS for more programs.
"""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fences import fenced_kernels
from helpers import CLOUD, on_cpu
from programs.exponentials import VALUES, cloud_case, expected, product_case

import densor as dn
from densor.kernels.backends.codegen import culling
from densor.kernels.backends.cpu import backend
from densor.kernels.backends.cpu.backend import Native
from densor.llvm import target
from kernels.backends.cpu.test_schedules import runnable

PROGRAMS = int(os.environ.get("DENSOR_TEST_PROGRAMS") or 24)
CONV = "def conv(float(R, X) a, float(C) k) -> o { o(r, x) logsumexp=! a(r, p) + k(X - 1 + x - p) }"


@pytest.fixture
def small(monkeypatch):
    """Make the shortcuts apply to small inputs."""
    monkeypatch.setattr(backend, "MIN_SHORTCUT_TERMS", 0)
    monkeypatch.setattr(culling, "MIN_EXTENT", 64)
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def check(case, dtype):
    kernel = dn.define(case.source, backend="cpu")
    assert case.shortcut in kernel.explain(**case.inputs), case.source
    exact, error, out_of_range = expected(case, dtype)
    found = np.asarray(kernel(**case.inputs), float)
    with np.errstate(invalid="ignore"):
        right = (np.abs(found - exact) <= error) | (found == exact) | (np.isnan(found) & np.isnan(exact))
    wrong = ~(right | out_of_range)
    assert not wrong.any(), (case.source, found[wrong][:4], exact[wrong][:4], error[wrong][:4])


@pytest.mark.parametrize("make", [product_case, cloud_case])
@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_random_programs_with_hostile_values(make, seed, small, monkeypatch, x64):
    monkeypatch.setattr(target, "host", lambda: runnable(["AVX2", "AVX-512", "SSE2"][seed % 3]))
    dtype = np.float64 if seed % 4 == 3 else np.float32
    with fenced_kernels(monkeypatch, seed):
        check(make(seed, dtype), dtype)


@pytest.mark.parametrize(("make", "seed"), [(product_case, 0), (product_case, 1), (product_case, 2), (cloud_case, 0)])
def test_each_kind_of_value(make, seed, small):
    for first in VALUES:
        for second in ("mild", "a slope", "far below", "mostly -inf"):
            check(make(seed, np.float32, (first, second)), np.float32)


@pytest.mark.parametrize("width", ["AVX2", "AVX-512", "SSE2"])
@pytest.mark.parametrize("dimensions", [2, 17])
def test_masked_lists_and_means_stay_inside_their_arrays(width, dimensions, small, monkeypatch):
    monkeypatch.setattr(target, "host", lambda: runnable(width))
    rng = np.random.default_rng(0)
    x, y = (rng.integers(0, 3, (count, dimensions)).astype(np.float32) for count in (67, 1101))
    s, t = (np.arange(len(points)) * 3 // len(points) for points in (x, y))
    kernel = dn.define("""def f(float(N, D) x, float(M, D) y, int(N) s, int(M) t) -> (n, o) {
        d(i, j) +=! x(i, c) * y(j, c)
        n(i, r) argsmallest=! s(i) == t(j) ? d(i, j) : inf where r in 0:5
        o(i, e) softmax=! (s(i) == t(j) ? d(i, j) : -inf, y(j, e))
    }""")
    assert kernel.explain(x, y, s, t).count("skips each tile") == 2
    with fenced_kernels(monkeypatch, 0):
        found = kernel(x, y, s, t)
    np.testing.assert_array_equal(found.n, np.where(s[:, None] == t, x @ y.T, np.inf).argsort(stable=True)[:, :5])
    np.testing.assert_allclose(found.o, jax.nn.softmax(x @ y.T, where=s[:, None] == t) @ y, 1e-5, 1e-6)


def test_only_outputs_that_meet_a_nan_take_the_exact_path(small, monkeypatch):
    a, k = np.random.default_rng(0).standard_normal((64, 48), np.float32), -((np.arange(-47, 48, dtype="f") / 2) ** 2)
    a[5], a[6, :30] = -np.inf, -np.inf
    marks = []
    with fenced_kernels(monkeypatch, 0):
        call = Native._call

        def recording_call(*args):
            marks.append((results := call(*args))[1][: a.size].reshape(a.shape))
            return results

        monkeypatch.setattr(Native, "_call", recording_call)
        dn.define(CONV)(a, k / 8)
        a[40, 3] = np.nan
        dn.define(CONV)(a, k / 8)
    assert not marks[0].any()
    assert marks[1][40].all()
    assert not marks[1][:32].any()


def plain_conv(a, k):
    size = a.shape[1]
    return jax.nn.logsumexp(a[:, None] + k[np.subtract.outer(np.arange(size), np.arange(size)) + size - 1], 2)


def plain_cloud(x, y, g):
    return jax.nn.logsumexp(g - jnp.sum((x[:, None] - y) ** 2, 2), 1)


def derivatives(function, args, tangents):
    def loss(*args):
        return jnp.sum(jnp.sin(function(*args)))

    gradient = jax.grad(loss, range(len(args)))
    one_tangent = jax.jvp(lambda first: function(first, *args[1:]), args[:1], tangents[:1])[1]
    return one_tangent, *jax.jvp(gradient, args, tangents)


@pytest.mark.parametrize("name", ["conv", "cloud"])
def test_derivatives_to_second_order(name, small, x64):
    rng = np.random.default_rng(0)
    if name == "conv":
        source, plain, args = CONV, plain_conv, (30 * rng.standard_normal((20, 37)), -(np.arange(-36.0, 37) ** 2))
        args[0][3, :20] = -np.inf
    else:
        source, plain = CLOUD, plain_cloud
        args = (*np.sort(60 * rng.random((2, 300, 2)), 1), rng.standard_normal(300))
    tangents = tuple(rng.standard_normal(x.shape) for x in args)
    ours, theirs = (jax.jit(lambda f=f: derivatives(f, args, tangents))() for f in (dn.define(source), plain))
    for found, exact in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(found, exact, atol=1e-11 * np.abs(exact).max())


@pytest.mark.parametrize("level", [0, 5e3, 1e6, 1e8])
def test_weights_add_up_to_one_at_any_level(level, small):
    a, k = np.full((16, 16), level, np.float32), np.zeros(31, np.float32)
    np.testing.assert_allclose(jax.grad(lambda a: dn.define(CONV)(a, k)[:, 0].sum())(a), 1 / 16, rtol=2e-6)


@pytest.mark.parametrize(("operator", "value"), [("/", 0), ("*", np.inf)])
def test_a_nan_between_the_ends_of_a_tile_is_not_skipped(operator, value, small):
    kernel = dn.define(f"""def f(float(N) x, float(N) s) -> o {{
        o(i) +=! exp(-((x(i) - x(j)) * (x(i) - x(j))) {operator} s(i))
    }}""")
    x, s = np.arange(128, dtype=np.float32), np.full(128, value, np.float32)
    assert "skips" in kernel.explain(x, s)
    assert np.isnan(kernel(x, s)).all()


@pytest.mark.parametrize(
    ("name", "reach"),
    [
        *((name, 3) for name in ("exp2", "sinh", "cosh", "atan", "erfc")),
        *((name, reach) for name in ("asin", "acos") for reach in (0.99, 1.01)),
        *((name, reach) for name in ("log2", "log10") for reach in (0.99, 1.01)),
    ],
)
def test_tiles_are_skipped_by_the_bounds_of_a_function(name, reach, small):
    """A reach over 1 takes a few arguments out of the domain, and the NaN that they give must not be skipped."""
    shift = 1 if name.startswith("log") else 0
    source = f"""def f(float(N) x, float(N) w) -> o {{
        o(i) logsumexp=! w(i) * {name}(x(i) + x(j) + {shift})
    }}"""
    x, w = np.linspace(-reach / 2, reach / 2, 256, dtype=np.float32), np.tile(np.repeat(np.float32([300, -300]), 64), 2)
    kernel = dn.define(source, backend="cpu")
    assert "skips" in kernel.explain(x, w)
    np.testing.assert_allclose(kernel(x, w), dn.define(source, backend="xla")(x, w), rtol=1e-5, atol=1e-3)


@on_cpu()
def test_shortcuts_can_be_turned_off(monkeypatch):
    shapes = jax.ShapeDtypeStruct((512, 64), np.float32), jax.ShapeDtypeStruct((127,), np.float32)
    assert "shortcut" in dn.define(CONV, backend="cpu").explain(*shapes)
    monkeypatch.setenv("DENSOR_SHORTCUTS", "0")
    assert "shortcut" not in dn.define(CONV, backend="cpu").explain(*shapes)
