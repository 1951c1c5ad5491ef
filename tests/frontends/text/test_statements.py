"""What statements mean: order, updates, scatter, gather, guards, special values and fused temporaries."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import room_for_tiles
from jax.scipy.special import logsumexp
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import densor

X = np.array([1, 2, 4, 8], np.float32)
P = np.array([2, 0, 2, 2], np.int32)
LOWEST = np.iinfo(np.int32).min


def define(statements, backend="xla", parameters="float(N) x, int(M) p", results="y"):
    return densor.define(f"def f({parameters}) -> ({results}) {{ {statements} }}", backend=backend)


@pytest.mark.parametrize(
    ("statements", "expected"),
    [
        ("y +=! x(i) + 1", 19),
        ("y(i) *=! x(i)", X),
        ("y(i) = x(i) * i", [0, 2, 8, 24]),
        ("y(i) = x(i)  y(i) = y(i) / N", X / 4),
        ("y(i) = x(i)  t(i) = y(i) + 1  y(i) = t(i) * y(i)", X * (X + 1)),
        ("t(i) = x(i)  y(i) = t(i)  t(i) = 0  y(i) += t(i)", X),
        ("y(i) = x(i)  y(i) = y(N-1-i)", [8, 4, 2, 1]),
        ("y(i) = x(i)  y(i) += y(i-1)", [1, 3, 6, 12]),
        ("y(i) = x(i)  y(i) +=! y(j)", [15] * 4),
        ("y +=! x(i)  y +=! x(i)", 15),
        ("y +=! x(i)  y += x(i)", 30),
        ("y = 3  y *= x(i)", 192),
        ("y(i) = 3 where i in 0:N  y(i) max= x(i)", [3, 3, 4, 8]),
        ("y(i) = x(i)  y(i) min= p(j) + 3", [1, 2, 3, 3]),
        ("y = 0  y logsumexp= log(x(i))  y = round(exp(y))", 16),
        ("y(i) = x(i)  y(i) = 0 where i in 1:3", [1, 0, 0, 8]),
        ("y(i) = x(i)  y(i) +=! x(j) where i in 2:4", [1, 2, 15, 15]),
        ("y(i) = x(i)  y(i) = y(i+1)", [2, 4, 8, 8]),
        ("y(i, j) = x(2*i + j) where j in 0:2  y(i, j) = y(j, i)", [[1, 4], [2, 8]]),
        ("y(i, j) = x(j) where i in 0:1  y(i, j) = y(j, i)", X[:, None]),
        ("t(i, j) = x(i) * p(j)  y +=! t(i, i)", 26),
        ("y argmax=! p(i)", 0),
        ("y(i) argmin=! abs(x(j) - 3 * i) where i in 0:3", [0, 1, 2]),
        ("y max=! x(i) > 4", True),
        ("y +=! x(i) > 1", 3),
    ],
)
def test_order_and_updates(statements, expected):
    assert_array_equal(define(statements)(X, P), expected, strict=False)


@pytest.mark.parametrize(
    ("statements", "expected"),
    [
        ("y(p(i)) +=! x(i)", [2, 0, 13, 0]),
        ("y(p(i)) *=! x(i)", [2, 1, 32, 1]),
        ("y(p(i)) max=! x(i)", [2, -inf, 8, -inf]),
        ("y(p(i)) min=! x(i)", [2, inf, 1, inf]),
        ("y(p(i)) logsumexp=! log(x(i)) + 100", [np.log(2) + 100, -inf, np.log(13) + 100, -inf]),
        ("y(p(i)) argmax=! x(i)", [1, -1, 3, -1]),
        ("y(p(i) + k) +=! x(i) where k in 0:2", [2, 2, 13, 13]),
        ("y(int(x(i) / 3)) +=! 1", [2, 1, 1, 0]),
        ("y(i % 2) +=! x(i)", [5, 10, 0, 0]),
        ("y(i + k) +=! x(i) where k in 0:2", [1, 3, 6, 4]),
        ("y(i) = x(i)  y(p(i)) += y(i)", [3, 2, 17, 8]),
        ("y(i) = x(i)  y(p(i)) +=! 1", [1, 0, 3, 0]),
        ("y(i) = x(i)  y(1) += x(i)", [1, 17, 4, 8]),
        ("y(i) = x(i)  y(2*i) +=! 5", [5, 2, 5, 8]),
    ],
)
def test_scatter(statements, expected, backend):
    assert_allclose(define(statements, backend, results="float(N) y")(X, P), expected, rtol=1e-6)


def test_scatter_to_a_diagonal():
    assert_array_equal(define("y(i, i) +=! x(i)", results="float(N, N) y")(X, P), np.diag(X))


@pytest.mark.parametrize("bad", [-1, 4, LOWEST])
def test_a_subscript_out_of_range(bad, backend):
    statements = "a(i) = x(p(i))  b(i) = int(p(p(i) + 0))  h(p(i)) +=! 1"
    kernel, p = define(statements, backend, results="a, b, float(N) h"), np.array([3, bad, 0, 0], np.int32)
    with pytest.raises(densor.ProgramError, match=f"index {bad} is out of range for axis 0 of `x`, of size 4"):
        kernel(X, p)
    a, b, h = jax.jit(kernel)(X, p)
    assert_array_equal(a, [8, nan, 1, 1])
    assert (b.tolist(), h.tolist()) == ([0, LOWEST, 3, 3], [2, 0, 0, 1])


@pytest.mark.parametrize(
    ("statements", "message"),
    [
        ("y(i) = x(i)  y(p(i) - 1) += 1", "index -1 .* of `y`"),
        ("y(i) = x(p(p(i) + 2))", "index 4 .* of `p`"),
        ("y(i) = x(i * i) where i in 0:3", "index 4 .* of `x`"),
        ("y(i) = x(i) > 1 ? x(i + 1) : 0 where i in 0:N", "index 4 .* of `x`"),
        ("y(i) = " + " + ".join(f"x(min(p(i), {n}))" for n in range(20)) + " + p(p(i) * 3)", "index 6 .* of `p`"),
    ],
)
def test_the_first_bad_subscript_is_named(statements, message):
    with pytest.raises(densor.ProgramError, match=message):
        define(statements)(X, P)


def test_many_gathers_in_range():
    kernel = define("y(i) = " + " + ".join(f"x(min(p(i), {n}))" for n in range(20)))
    assert_array_equal(kernel(X, P), sum(X[np.minimum(P, n)] for n in range(20)))


def test_each_axis_of_a_gather_is_checked(backend):
    kernel = define("y(i) = m(0, p(i))", backend, "float(A, B) m, int(M) p")
    assert_array_equal(jax.jit(kernel)(X.reshape(2, 2), P[:2]), [nan, 1])


def test_the_gradient_of_a_gather_is_dense(backend):
    assert jax.grad(define("y +=! x(p(i)) * x(p(i))", backend))(X, P).tolist() == [2, 0, 24, 0]


@pytest.mark.parametrize(
    ("statements", "expected"),
    [
        ("y(i) = i >= 1 && i <= N ? x(i-1) : 0 where i in 0:N+2", [0, 1, 2, 4, 8, 0]),
        ("y(i) = i < 1 || i > N ? 0 : x(i-1) where i in 0:N+2", [0, 1, 2, 4, 8, 0]),
        ("y(i) +=! 0 <= t && t < N ? x(t) : 0 where i in 0:N, k in -1:2, t = i + k", [3, 7, 14, 12]),
        ("y(i) = i < N ? x(i) : p(i-N) where i in 0:N+M", [*X, *P]),
        ("y(i) = i > 0 && x(i-1) > 1 where i in 0:N", [False, False, True, True]),
        ("y(i) = i != 0 ? t : 0 where i in 0:N, t = x(i-1)", [0, 1, 2, 4]),
        ("y(i) = i % 2 == 0 ? x(i/2) : 0 where i in 0:5", [1, 0, 2, 0, 4]),
        ("y(i) = p(i) > 0 ? x(p(i) - 1) : -1", [2, -1, 2, 2]),
        ("y(i) = x(max(min(9 * p(i) - 1, N-1), 0))", [8, 1, 8, 8]),
    ],
)
def test_guards(statements, expected):
    assert define(statements, "auto")(X, P).tolist() == expected


def test_the_branch_not_taken_adds_no_nan(backend):
    kernel = define("y +=! x(i) > 0 ? sqrt(x(i)) * log(x(i)) / x(i) : x(i)", backend, "float(N) x")
    x = np.array([-1, 0, 1], np.float32)
    assert kernel(x) == -1
    assert jax.grad(kernel)(x).tolist() == jax.jacfwd(kernel)(x).tolist() == [1, 1, 1]
    assert_allclose(jax.hessian(kernel)(x), np.diag([0, 0, -2]), atol=1e-6)


ALL_REDUCTIONS = "a +=! x(i)  b *=! x(i)  c max=! x(i)  d min=! x(i)  e logsumexp=! x(i)  g argmin=! x(i)"


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        ([], [0, 1, -inf, inf, -inf, -1]),
        ([-inf, -inf], [-inf, inf, -inf, -inf, -inf, 0]),
        ([inf, -inf], [nan, -inf, inf, -inf, inf, 1]),
        ([inf, nan], [nan] * 5 + [1]),
        ([1] * 70 + [nan, 0, nan], [nan] * 5 + [70]),
    ],
)
def test_special_values(x, expected, backend):
    kernel = define(ALL_REDUCTIONS, backend, "float(N) x", "a, b, c, d, e, g")
    assert_array_equal(kernel(np.array(x, np.float32)), expected)


@pytest.mark.parametrize(
    ("statements", "x", "expected"),
    [
        ("y logsumexp=! x(i)", [-inf, -inf], [0, 0]),
        ("y = x(0)  y logsumexp= x(1)", [-inf, -inf], [0, 0]),
        ("t(i) = -inf where i in 0:1  t(0) logsumexp= x(i)  y = t(0)", [-inf, -inf], [0, 0]),
        ("y = x(0)  y logsumexp= x(i) where i in 1:N", [7] * 4, [0.25] * 4),
        ("y max=! x(i)", [3, 1, 3], [0.5, 0, 0.5]),
        ("y min=! x(i)", [1, 1, 1, 1], [0.25] * 4),
        ("y = max(x(0), x(1))", [2, 2], [0.5, 0.5]),
        ("y *=! x(i)", [0, 2, 3], [6, 0, 0]),
        ("y *=! x(i)", [0, 2, 0], [0, 0, 0]),
        ("n argmax=! x(i)  y = n * x(n)", [1, 2, 5], [0, 0, 2]),
    ],
)
def test_gradients_at_special_points(statements, x, expected, backend):
    assert_allclose(jax.grad(define(statements, backend, "float(N) x"))(np.array(x, np.float32)), expected, rtol=1e-6)


def test_a_long_sum_is_accurate(backend):
    x = np.random.default_rng(0).random(10**7, np.float32)
    assert_allclose(define("y +=! x(i)", backend, "float(N) x")(x), x.sum(dtype=float), rtol=1e-6)


CLOUDS = "float(N, C) x, float(M, C) y, float(M) g"
DISTANCES = "d(i, j) +=! (x(i, c) - y(j, c)) * (x(i, c) - y(j, c))"
READERS = {
    "o(i) logsumexp=! g(j) - d(i, j)": lambda d, g: logsumexp(g - d, 1),
    "d(i, j) = sqrt(d(i, j))  d(i, j) += g(j)  o(i) min=! d(i, j)": lambda d, g: (jnp.sqrt(d) + g).min(1),
    "s(j) +=! exp(-d(i, j))  o(i) +=! d(i, j) * g(j) / s(j)": lambda d, g: d @ (g / jnp.exp(-d).sum(0)),
    "n(i) argmin=! d(i, j)  o(i) = d(i, n(i)) * g(n(i))": lambda d, g: d.min(1) * g[d.argmin(1)],
}


def value_and_gradients(function):
    return jax.jit(jax.value_and_grad(lambda *args: function(*args).sum(), (0, 1, 2)))


@pytest.mark.parametrize("reader", READERS)
def test_a_fused_temporary_gives_the_values_of_a_stored_one(reader):
    rng = np.random.default_rng(0)
    args = [rng.random(shape, np.float32) for shape in [(70, 3), (50, 3), 50]]
    kernel = define(f"{DISTANCES}  {reader}", "auto", CLOUDS, "o")
    assert "fused: its readers recompute it" in kernel.explain(*args)
    expected = value_and_gradients(lambda x, y, g: READERS[reader](((x[:, None] - y) ** 2).sum(2), g))(*args)
    for found, wanted in zip(*map(jax.tree.leaves, (value_and_gradients(kernel)(*args), expected)), strict=True):
        assert_allclose(found, wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("results", "backend"), [("o", "auto"), ("o", "xla"), ("o, d", "auto")])
def test_a_large_temporary_or_unused_result_needs_linear_memory(results, backend):
    kernel = define(f"{DISTANCES}  o(i) logsumexp=! g(j) - d(i, j)", backend, CLOUDS, results)
    n, m = 100_000, 80_000
    args = [jax.ShapeDtypeStruct(shape, np.float32) for shape in [(n, 3), (m, 3), (m,)]]
    compiled = value_and_gradients(lambda *args: jax.tree.leaves(kernel(*args))[0]).lower(*args).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 400 * (n + m) + room_for_tiles()


def test_a_small_temporary_is_stored():
    assert "storage     stored" in define("t(i) +=! x(i) * x(j)  y +=! t(i) * t(j)").explain(X, P)
