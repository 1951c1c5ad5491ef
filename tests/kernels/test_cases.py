"""Small programs that similar tools get wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import room_for_tiles
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import densor

LOG_CONVOLUTION = """
def log_convolution(float(X) log_A, float(Xp) log_K) -> (maxExp, sumExp, LSE, log_B) {
    maxExp(x) max=!      log_A(xp) + log_K(X-1+x-xp)
    sumExp(x)   +=! exp( log_A(xp) + log_K(X-1+x-xp) - maxExp(x) )
    LSE(x)       = log(sumExp(x))
    log_B(x)     = maxExp(x) + LSE(x)
}"""
WITH_MIDDLE_STEP = """
def log_convolution(float(X) log_A, float(Xp) log_K) -> (maxExp, sumExp, LSE, log_B, myExp) {
    maxExp(x) max=!      log_A(xp) + log_K(X-1+x-xp)
    myExp(x,xp)  = exp( log_A(xp) + log_K(X-1+x-xp) - maxExp(x) )
    sumExp(x)   +=! myExp(x,xp)
    LSE(x)       = log(sumExp(x))
    log_B(x)     = maxExp(x) + LSE(x)
}"""
LOGSUMEXP = "def f(float(N) x) -> (y) { y logsumexp=! x(i) }"


def floats(*values):
    return np.array(values, np.float32)


def spike_and_gaussian(size):
    log_a = np.full(size, -1000, np.float32)
    log_a[3] = 0
    return log_a, -((np.arange(-size + 1, size, dtype=np.float32) / 2) ** 2)


@pytest.mark.parametrize("source", [LOG_CONVOLUTION, WITH_MIDDLE_STEP], ids=["fused", "middle step"])
def test_log_convolution(source, backend):
    result = densor.define(source, backend=backend)(*spike_and_gaussian(10))
    assert_allclose(result.log_B, [-2.25, -1, -0.25, 0, -0.25, -1, -2.25, -4, -6.25, -9], atol=1e-6)


@pytest.mark.parametrize("source", [LOG_CONVOLUTION, WITH_MIDDLE_STEP], ids=["fused", "middle step"])
def test_log_convolution_stores_no_square_array(source, backend):
    size, kernel = 20_000, densor.define(source, backend=backend)
    compiled = jax.jit(lambda a, k: kernel(a, k).log_B).lower(*spike_and_gaussian(size)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < size * size / 10 + room_for_tiles()


@pytest.mark.parametrize(
    ("results", "steps"),
    [
        ("", "expSum(n) +=! exp(I(n, d) - maxVal(n))"),
        ("", "e(n, d) = exp(I(n, d) - maxVal(n))  expSum(n) +=! e(n, d)"),
        (", e", "e(n, d) = exp(I(n, d) - maxVal(n))  expSum(n) +=! e(n, d)"),
    ],
)
def test_parts_of_a_softmax(results, steps, backend):
    source = f"def f(float(N, D) I) -> (maxVal, expSum{results}) {{ maxVal(n) max=! I(n, d)  {steps} }}"
    x = np.random.default_rng(0).normal(1000, 3, (5, 37)).astype(np.float32)
    result = densor.define(source, backend=backend)(x)
    assert_array_equal(result.maxVal, x.max(1))
    assert_allclose(1 / result.expSum, special.softmax(x.astype(float), 1).max(1), rtol=1e-6)


@pytest.mark.parametrize("size", [31, 32, 33, 65])
@pytest.mark.parametrize("where", ["", "where k in 0:X"])
def test_convolution_around_a_vector_width(size, where, backend):
    source = f"def f(float(X) a, float(G) g) -> (b) {{ b(x) +=! a(k) * g(X-1+x-k) {where} }}"
    b = densor.define(source, backend=backend)(np.eye(size)[3], np.arange(2.0 * size - 1))
    assert_array_equal(b, size - 4 + np.arange(size))


def test_one_tensor_read_at_two_offsets(backend):
    kernel = densor.define("def f(float(U) u) -> (t) { t(i, j) = u(i) + u(j+2) }", backend=backend)
    assert kernel(floats(1, 2, 4, 8)).tolist() == [[5, 9], [6, 10], [8, 12], [12, 16]]


def test_windows_at_gathered_positions(backend):
    source = "def f(float(U) u, int(L) p, float(K) w) -> (o) { o(l) +=! u(p(l) + k) * w(k) }"
    assert densor.define(source, backend=backend)(floats(1, 2, 4, 8, 16), [3, 0], floats(1, 10)).tolist() == [168, 21]


def test_histogram(backend):
    source = "def histogram(int32(N) ix, size B) -> (float(B) h) { h(ix(i)) +=! 1 }"
    assert densor.define(source, backend=backend)(np.array([2, 0, 2, 2]), 3).tolist() == [1, 0, 3]


def test_sum_of_minima_and_its_gradient(backend):
    source = "def f(float(N) x, float(M) y) -> (s) { m(i) min=! (x(i) - y(j)) * (x(i) - y(j))  s +=! m(i) }"
    value, (dx, dy) = jax.value_and_grad(densor.define(source, backend=backend), (0, 1))(floats(0, 5), floats(1, 3, 9))
    assert (value, dx.tolist(), dy.tolist()) == (5, [-2, 4], [2, -4, 0])


@pytest.mark.parametrize(
    "steps", ["s logsumexp=! x(i)  s logsumexp= c", "t logsumexp=! x(i)  s logsumexp=! k == 0 ? t : c where k in 0:2"]
)
def test_logsumexp_of_an_empty_logsumexp(steps, backend):
    kernel = densor.define(f"def f(float(N) x, float c) -> (s) {{ {steps} }}", backend=backend)
    value, (dx, dc) = jax.value_and_grad(kernel, (0, 1))(floats(-np.inf, -np.inf), 5.0)
    assert (value, dx.tolist(), dc) == (5, [0, 0], 1)


@pytest.mark.parametrize(("terms", "expected"), [((-np.inf, 0), 0), ((np.inf, 0), np.inf), ((), -np.inf)])
def test_logsumexp_of_infinities(terms, expected, backend):
    assert densor.define(LOGSUMEXP, backend=backend)(floats(*terms)) == expected


def test_logsumexp_gradient_at_large_terms(backend):
    gradient = jax.grad(densor.define(LOGSUMEXP, backend=backend))(jnp.full(3, 1e8, jnp.float32))
    assert_allclose(gradient, [1 / 3] * 3, rtol=1e-6)


def test_hessian_of_a_product_with_a_zero(backend):
    product = densor.define("def f(float(N) x) -> (p) { p *=! x(i) }", backend=backend)
    assert jax.hessian(product)(floats(0, 2, 3)).tolist() == [[0, 3, 2], [3, 0, 0], [2, 0, 0]]


def test_pooling_without_a_reset_is_refused():
    with pytest.raises(densor.ProgramError, match=r"Write `\+=!`"):
        densor.define("def pool(float(H, W) x) -> (y) { y(h, w) += x(2*h+a, 2*w+b) / 4 where a in 0:2, b in 0:2 }")
