"""The inverse trigonometric, hyperbolic, gamma and related functions: accuracy, special values and derivatives."""

import functools
import math

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from helpers import on_cpu
from kernels.backends.cpu.test_schedules import runnable
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import densor as dn
from densor.llvm import target
from llvm.test_vector_math import LONG, SPECIAL, arguments, assert_within_ulps

DTYPES = [np.float32, np.float64]
ELEMENTARY = {
    "acos": np.arccos, "asin": np.arcsin, "atan": np.arctan, "tan": np.tan, "sinh": np.sinh, "cosh": np.cosh,
    "exp2": np.exp2, "log2": np.log2, "log10": np.log10,
}  # fmt: skip
PRECISE = {
    **{name: getattr(mpmath, name) for name in ("acos", "asin", "atan", "tan", "sinh", "cosh", "erfc", "log10")},
    "exp2": lambda x: 2**x,
    "log2": lambda x: mpmath.log(x, 2),
    "lgamma": lambda x: mpmath.loggamma(x).real,
    "digamma": mpmath.digamma,
}


@pytest.fixture(params=["host", "SSE2", "cuda"])
def native(request, monkeypatch):
    """The name of a native back end. SSE2 has no fused multiply-add, so it rounds differently from the others."""
    if request.param == "cuda":
        request.getfixturevalue("cuda")
        yield "cuda"
        return
    if request.param == "SSE2":
        processor = runnable(request.param)._replace(has_fma=False)
        monkeypatch.setattr(target, "host", lambda: processor)
    with on_cpu():
        yield "cpu"


def elementwise(name, backend):
    return dn.define(f"def f(float(N) x) -> y {{ y(i) = {name}(x(i)) }}", backend=backend)


def atan2(backend):
    return dn.define("def f(float(N) y, float(N) x) -> a { a(i) = atan2(y(i), x(i)) }", backend=backend)


def assert_same_signs(found, exact):
    assert_array_equal(np.signbit(found)[exact == 0], np.signbit(exact)[exact == 0])


def near(rng, *points):
    """Return numbers at every small distance from each of the points."""
    return np.concatenate([point + rng.choice([-1, 1], 60) * 10 ** rng.uniform(-16, -1, 60) for point in points])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ELEMENTARY)
def test_elementary_function_is_within_four_ulp(name, dtype, native, x64):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    ends = np.add.outer([info.minexp, info.maxexp], rng.uniform(-1, 1, 500)).ravel()
    x = np.concatenate([arguments(dtype), near(rng, 1, -1), ends, [info.max, -info.max]]).astype(dtype)
    with np.errstate(all="ignore"):
        exact = ELEMENTARY[name](x.astype(LONG))
    found = np.asarray(elementwise(name, native)(x))
    assert_within_ulps(found, exact, 4)
    assert_same_signs(found, exact)


@pytest.mark.parametrize("dtype", DTYPES)
def test_atan2_is_within_four_ulp(dtype, native, x64):
    rng = np.random.default_rng(0)
    pairs = [rng.permutation(arguments(dtype))[:20_000].reshape(2, -1), rng.standard_normal((2, 10_000))]
    y, x = np.hstack([*pairs, np.reshape(np.meshgrid(SPECIAL, SPECIAL), (2, -1))]).astype(dtype)
    found, exact = np.asarray(atan2(native)(y, x)), np.arctan2(y.astype(LONG), x.astype(LONG))
    assert_within_ulps(found, exact, 4)
    assert_same_signs(found, exact)


@functools.cache
def special_function_cases(name, dtype):
    """Return arguments and the exact results. SciPy is precise enough for float32, and float64 needs mpmath."""
    rng, count = np.random.default_rng(0), 20_000 if dtype == np.float32 else 300
    sizes = np.exp(rng.uniform(-0.98, 0.98, count // 3) * math.log(np.finfo(dtype).max))
    spread = [rng.uniform(-scale / 2, scale, count) for scale in (2, 6, 28)]
    x = np.concatenate([sizes, -sizes[sizes < 100], *spread, near(rng, 1, 2, 1.4616321449683623, -1, -4)]).astype(dtype)
    x = x[((x > 0) | (x != np.rint(x))) & ((x < 100) | (name != "erfc"))]
    if dtype == np.float32:
        return x, getattr(special, name.replace("lgamma", "gammaln"))(x.astype(float))
    with mpmath.workdps(40):
        values = [PRECISE[name](mpmath.mpf(each)) for each in x]
        return x, np.array([LONG(float(value)) + float(value - float(value)) for value in values])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["erfc", "lgamma", "digamma"])
def test_special_function_is_within_four_ulp(name, dtype, native, x64):
    x, exact = special_function_cases(name, dtype)
    found = np.asarray(elementwise(name, native)(x))
    cancels = (x < 0) & (dtype == np.float64) & (name != "erfc")  # The reflection formula is a difference.
    assert_within_ulps(found[~cancels], exact[~cancels], 4)
    assert (abs(found - exact) <= 12 * np.finfo(dtype).eps * np.maximum(abs(exact), 1))[cancels].all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_special_arguments(dtype, native, x64):
    largest = np.finfo(dtype).max
    x = np.array([0, -0.0, -1, -2, -(2**23) - 1, -largest, -inf, inf, nan], dtype)
    assert_array_equal(elementwise("lgamma", native)(np.append(x, largest)), [*[inf] * 8, nan, inf])
    assert_array_equal(elementwise("lgamma", native)(np.resize(dtype([1, 2]), 10)), 0)
    assert_array_equal(elementwise("digamma", native)(x), [-inf, inf, *[nan] * 5, inf, nan])
    assert_array_equal(elementwise("erfc", native)(np.delete(x, [2, 3])), [1, 1, 2, 2, 2, 0, nan])


def check_exact_powers(dtype, backend):
    info = np.finfo(dtype)
    n = np.arange(info.minexp, info.maxexp)
    assert_array_equal(elementwise("exp2", backend)(n.astype(dtype)), np.ldexp(1.0, n))
    assert_array_equal(elementwise("log2", backend)(np.ldexp(1.0, n).astype(dtype)), n)
    n = np.arange(math.ceil(math.log10(info.tiny)), math.log10(info.max), dtype=int)
    n = n[(n >= 0) & (n <= 10)] if backend == "xla" else n  # The other powers of 10 are rounded.
    assert_array_equal(elementwise("log10", backend)(np.array([float(f"1e{k}") for k in n], dtype)), n)


@pytest.mark.parametrize("dtype", DTYPES)
def test_powers_of_the_base_are_exact(dtype, native, x64):
    check_exact_powers(dtype, native)


def test_powers_of_the_base_are_exact_on_xla():
    check_exact_powers(np.float32, "xla")
    for name in ("log2", "log10"):
        assert_array_equal(elementwise(name, "xla")(np.float32([0, -1, inf, nan])), [-inf, nan, inf, nan])


DERIVATIVE_POINTS = {
    **dict.fromkeys(["acos", "asin"], (-1 + 2**-20, -0.7, 1e-9, 0.3, 1 - 2**-23)),
    **dict.fromkeys(["atan", "tan", "sinh", "cosh", "exp2"], (-30.1, -1.57, 1e-9, 0.4, 11.3)),
    **dict.fromkeys(["log2", "log10"], (1e-9, 0.3, 1, 8, 1e9)),
    **dict.fromkeys(["lgamma", "digamma"], (-20.3, -2.999, -0.6, 1e-5, 0.9, 2.1, 3.5, 7.7, 1e6)),
    "erfc": (-3, -0.4, 1e-9, 1.3, 8),
}


@pytest.mark.parametrize("name", PRECISE)
@pytest.mark.parametrize(("dtype", "backend"), [(np.float32, "cpu"), (np.float64, "xla")])
@on_cpu()
def test_derivatives_to_third_order(name, dtype, backend, x64):
    x, functions = np.array(DERIVATIVE_POINTS[name], dtype), [elementwise(name, backend)]
    for _ in range(3):
        functions.append(jax.grad(lambda x, function=functions[-1]: function(x).sum()))
    found = jax.jit(lambda x: [function(x) for function in functions])(x)
    with mpmath.workdps(40):
        exact = np.array([list(mpmath.diffs(PRECISE[name], mpmath.mpf(each), 3)) for each in x.tolist()], float)
    assert_allclose(found, exact.T, rtol=(1e4 if backend == "xla" else 100) * np.finfo(dtype).eps, atol=1e-37)


@on_cpu()
def test_derivatives_of_atan2_at_any_scale():
    y, x = np.float32([[3, -3, 1e-3, 0], [4, -4, -1, 2]])
    gradient = jax.jit(jax.grad(lambda y, x: atan2("cpu")(y, x).sum(), (0, 1)))
    for scale in np.float32([1e-34, 1e-15, 1, 1e15, 1e34]):
        assert_allclose(np.array(gradient(y * scale, x * scale)) * scale, [x, -y] / (x * x + y * y), rtol=1e-6)
    found = jax.jit(jax.hessian(lambda v: atan2("cpu")(v[:1], v[1:])[0]))(np.float32([3, 4]))
    assert_allclose(found, np.array([[-24, -7], [-7, 24]]) / 625, rtol=1e-5)


@on_cpu()
def test_a_max_over_lgamma_keeps_its_third_derivative():
    """The derivative finds the greatest term by recomputing it, so every order must run on the same back end."""
    kernel = dn.define("def f(float s, float(N) x) -> y { y max=! lgamma(s + x(i)) }", backend="cpu")
    found = jax.jit(jax.grad(jax.grad(jax.grad(kernel))))(0.0, np.float32([0.7, 2.9, 1.3]))
    assert_allclose(found, special.polygamma(2, 2.9), rtol=1e-5)


def test_a_term_with_many_functions_calls_them_out_of_line(native):
    term = " + ".join(f"{name}(x(i) + {k})" for name in ("lgamma", "digamma", "tan") for k in range(9))
    x = np.linspace(-3.9, -3.1, 21, dtype=np.float32)
    shifted = (x + np.arange(9, dtype=np.float32)[:, None]).astype(float)
    found = dn.define(f"def f(float(N) x) -> y {{ y(i) = {term} }}", backend=native)(x)
    assert_allclose(found, (special.gammaln(shifted) + special.digamma(shifted) + np.tan(shifted)).sum(0), atol=1e-3)


def test_integer_arguments_become_floats(backend):
    kernel = dn.define("def f(int(N) n) -> y { y(i) = lgamma(n(i)) + atan2(n(i), 2) + log2(i + 1) }", backend=backend)
    n = np.arange(1, 6, dtype=np.int32)
    assert kernel(n).dtype == jnp.float32
    assert_allclose(kernel(n), special.gammaln(n) + np.arctan2(n, 2) + np.log2(n), rtol=1e-5)
