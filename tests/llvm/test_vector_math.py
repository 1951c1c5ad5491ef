"""The native math functions against extended precision, and the accuracy of long reductions."""

import math

import jax
import numpy as np
import pytest
import scipy.special
from helpers import on_cpu

import densor as dn

LONG = np.longdouble
EXACT = {
    "exp": np.exp, "expm1": np.expm1, "log": np.log, "log1p": np.log1p, "sqrt": np.sqrt, "tanh": np.tanh,
    "sin": np.sin, "cos": np.cos, "rsqrt": lambda x: 1 / np.sqrt(x), "softplus": lambda x: np.logaddexp(x, LONG(0)),
    "sigmoid": lambda x: np.exp(-np.logaddexp(-x, LONG(0))) if LONG is not np.float64 else scipy.special.expit(x),
    "erf": lambda x: np.vectorize(math.erf)(x.astype(float)),
}  # fmt: skip
SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5, 3.0, -3.0, math.inf, -math.inf, math.nan]


def arguments(dtype):
    """Return test inputs at every scale, near the ends of the range of exp, and at the zeros of sin and cos."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    ends = np.log([float(info.tiny), float(info.max)])
    sizes = np.exp(rng.uniform(ends[0] + 1, ends[1] - 2, 20_000))
    near = [end + rng.uniform(-1, 1, 2000) for end in (*ends, 0, 1, -1)]
    spread = [rng.uniform(-scale, scale, 10_000) for scale in (8, ends[1], 2e6)]
    return np.concatenate([sizes, -sizes, *near, *spread, np.arange(2000) * np.pi / 2, SPECIAL]).astype(dtype)


def assert_within_ulps(found, exact, ulps):
    """XLA flushes subnormal numbers to 0, so those need only be that small."""
    found, tiny = np.asarray(found), np.finfo(found.dtype).tiny
    with np.errstate(all="ignore"):
        rounded = exact.astype(found.dtype)
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(found[~finite], rounded[~finite])
        errors = (
            np.abs(found - exact)[finite]
            / np.where(np.abs(rounded) > 2 * tiny, np.spacing(np.abs(rounded)), tiny)[finite]
        )
    assert errors.max() <= ulps, f"{errors.max():.1f} ulp where the answer is {rounded[finite][errors.argmax()]}"


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("name", "backend"), [*((name, "cpu") for name in EXACT), ("exp", "xla"), ("log", "xla")], indirect=["backend"]
)
def test_function_is_within_four_ulp(name, backend, dtype, x64):
    x = arguments(dtype)
    with np.errstate(all="ignore"):
        exact = EXACT[name](x.astype(LONG))
    assert_within_ulps(dn.define(f"def f(float(N) x) -> y {{ y(i) = {name}(x(i)) }}", backend=backend)(x), exact, 4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("name", "exact", "ulps"), [("pow", np.power, 16), ("logaddexp", np.logaddexp, 4)])
@on_cpu()
def test_binary_function(name, exact, ulps, dtype, x64):
    rng = np.random.default_rng(1)
    a = np.concatenate([np.exp(rng.uniform(-20, 20, 150)), rng.uniform(0.5, 2, 100), SPECIAL]).astype(dtype)
    b = np.concatenate([rng.uniform(-40, 40, 150), rng.uniform(-900, 900, 50), np.arange(-9, 9), SPECIAL]).astype(dtype)
    if name == "logaddexp":  # near 0 the answer is a difference of larger numbers
        a = np.where(np.abs(a) <= 1, a + 3, a)
        b = np.where(np.abs(b) <= 1, b + 3, b)
    kernel = dn.define(f"def f(float(N) a, float(M) b) -> y {{ y(i, j) = {name}(a(i), b(j)) }}", backend="cpu")
    with np.errstate(all="ignore"):
        assert_within_ulps(kernel(a, b), exact(a.astype(LONG)[:, None], b.astype(LONG)), ulps)


@pytest.mark.parametrize("kind", ["uniform", "constant"])
@pytest.mark.parametrize(
    "body",
    [
        "s(c) +=! x(i, c)",
        "s(c) +=! x(i, c) * x(i, c) / x(i, c)",
        "s(int(x(i, c) / 2)) +=! x(i, c)",
    ],
)
def test_sum_of_ten_million_terms(body, kind, backend):
    x = np.random.default_rng(2).uniform(0.1, 1, (10**7, 1)) if kind == "uniform" else np.full((10**7, 1), 0.1)
    x = x.astype(np.float32)
    found = dn.define(f"def f(float(N, C) x) -> (float(C) s) {{ {body} }}", backend=backend)(x)
    assert float(found[0]) == pytest.approx(x.sum(dtype=np.float64), rel=1e-6)


@pytest.mark.parametrize("order", ["rising", "falling", "equal"])
def test_long_logsumexp_is_accurate_in_any_order(order, backend):
    x = {"rising": 1, "falling": -1, "equal": 0}[order] * np.linspace(0, 30, 3_000_000, dtype=np.float32)
    x -= np.float32(scipy.special.logsumexp(x.astype(float)) - 1)  # a result near 1 hides no error
    found = dn.define("def f(float(N) x) -> s { s logsumexp=! x(i) }", backend=backend)(x)
    assert float(found) == pytest.approx(scipy.special.logsumexp(x.astype(float)), abs=3e-6)


@pytest.mark.parametrize("scale", [1e4, 1e8, 1e30])
@pytest.mark.parametrize("op", ["logsumexp", "max"])
def test_a_derivative_recomputes_the_terms_bit_for_bit(op, scale, backend):
    """The weights add up to 1 only if each term is recomputed with the same roundings."""
    kernel = dn.define(
        f"""def f(float(N, D) x, float(M, D) y, float(M) g) -> out {{
            d(i, j) +=! x(i, c) * y(j, c)
            out(i) {op}=! (j >= 1 ? g(j - 1) * 0.7 : 0.0) + d(i, j) * 0.3 + g(j)
        }}""",
        backend=backend,
    )
    rng = np.random.default_rng(3)
    x, y, g = (rng.standard_normal(shape, np.float32) for shape in ((67, 3), (301, 3), 301))
    weights = jax.grad(lambda g: kernel(x * np.float32(scale), y, g).sum())(g * np.float32(scale))
    winners = np.argmax(0.3 * x.astype(float) @ y.T + g + 0.7 * np.append(0, g[:-1]), axis=1)
    assert float(weights.sum()) == pytest.approx(np.sum(1 + 0.7 * (winners > 0)), rel=1e-5)


@pytest.mark.parametrize(
    "inner", ["*=! abs(w(k) * b(j) - a(i))", "+=! w(k) * b(j) / 3 + a(i)", "max=! exp10(a(i)) * w(k)"]
)
def test_a_max_over_a_fused_temporary_keeps_its_gradient(inner, backend):
    kernel = dn.define(
        f"""def f(float(M) a, float(N) b, float(N) c, float(K) w) -> o {{
            t(i, j) {inner} where exists b(j)
            o(j) max=! t(i, j) - c(j)
        }}""",
        backend=backend,
    )
    rng = np.random.default_rng(0)
    args = [rng.standard_normal(n, np.float32) for n in (32, 32, 32, 2)]
    np.testing.assert_allclose(jax.grad(lambda *x: kernel(*x).sum(), 2)(*args), -1, rtol=1e-6)


@pytest.mark.parametrize("shape", [(3, 5), (40, 700), (700, 40), (1, 200_003)])
@pytest.mark.parametrize("op", ["+", "*", "max", "min", "logsumexp", "argmax", "argmin"])
def test_special_values_anywhere_in_a_reduction(op, shape, backend):
    exact = {"+": np.sum, "*": np.prod, "logsumexp": np.logaddexp.reduce}.get(op) or getattr(np, op)
    kernels = [
        dn.define(f"def f(float(N, M) x) -> s {{ s(i) {op}=! x({at}) }}", backend=backend) for at in ("i, j", "j, i")
    ]
    rng = np.random.default_rng(4)
    for fill, odd in [(1, [math.nan]), (1, [math.inf]), (1, [math.inf, math.nan]), (-math.inf, []), (-math.inf, [2])]:
        x = np.full(shape, fill, np.float32)
        for value in odd:
            x[np.arange(shape[0]), rng.integers(shape[1], size=shape[0])] = value
        with np.errstate(all="ignore"):
            for found in (kernels[0](x), kernels[1](x.T)):
                np.testing.assert_allclose(found, exact(x.astype(float), axis=1), rtol=1e-6)


def test_a_max_keeps_its_gradient_when_an_operand_is_a_constant(backend):
    kernel = dn.define(
        "def f(float(N) x, float(M) y) -> o { o(i) max=! x(i) + tanh(y(j) + j / 99.0) }", backend=backend
    )
    for seed in range(4):
        y = np.random.default_rng(seed).random(100, np.float32)
        assert jax.grad(jax.jit(lambda x, y=y: kernel(x, y).sum()))(np.zeros(3000, np.float32)).sum() == 3000


@pytest.mark.parametrize("place", [0, 100, 511])
def test_zero_times_infinity_is_nan_wherever_it_stands(place, backend):
    kernel = dn.define("def f(float(N) x, float(M) w) -> o { o(i) logsumexp=! x(i) + log(w(j)) }", backend=backend)
    w = np.ones(512, np.float32)
    w[place] = 0
    assert np.isnan(jax.jvp(lambda w: kernel(np.zeros(64), w), (w,), (np.ones_like(w),))[1]).all()


def test_the_hessian_of_pow_at_exponent_zero(backend):
    hessian = jax.hessian(dn.define("def f(float(2) v) -> o { o = pow(v(0), v(1)) }", backend=backend))
    np.testing.assert_allclose(hessian(np.array([2.0, 0.0])), [[0, 0.5], [0.5, math.log(2) ** 2]], atol=1e-6)


def test_products_of_indices_do_not_wrap(backend):
    total = dn.define("def f(float(N) a) -> y { y +=! a(i) * (i * i) }", backend=backend)(np.ones(100_000))
    assert float(total) == pytest.approx(sum(i * i for i in range(100_000)), rel=1e-6)


def test_a_floating_remainder_has_the_sign_of_its_divisor(backend):
    kernel = dn.define("def f(float(N) a, float b) -> y { y(i) = a(i) % b }", backend=backend)
    a = np.arange(-50, 50, dtype=np.float32) / 10
    for b in (0.1, -0.3):
        assert (np.abs(kernel(a, b) / b - 0.5) <= 0.5).all()
    assert kernel([1.0], math.inf) == 1
