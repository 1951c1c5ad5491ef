"""Compare derivatives with central differences of the dense float64 solver."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from densor.transport import Cloud, Grid, divergence, sinkhorn
from transport import dense_transport as dense

pytestmark = pytest.mark.usefixtures("x64")


def along_a_line(rho):
    """Return a function that maps a number `t` to a value for every argument. Weights of 0 stay 0."""
    start = (*dense.clouds(), 0.1) + (() if rho is None else (rho,))
    rates = [np.random.default_rng(n).normal(size=np.shape(value)) for n, value in enumerate(start)]
    return lambda t: [value * (1 + t * rate) for value, rate in zip(start, rates, strict=True)]


def ours(x, a, y, b, epsilon, rho=None):
    return sinkhorn(Cloud(x, a), Cloud(y, b), epsilon=epsilon, rho=rho, tol=1e-12)


def slope(function, h=1e-5):
    return (function(h) - function(-h)) / (2 * h)  # This is accurate to about 1e-9.


def curvature(function, h=2e-4):
    return (function(h) - 2 * function(0) + function(-h)) / h**2  # This is accurate to about 1e-6.


@pytest.mark.parametrize("rho", [None, 0.5])
def test_the_slope_and_curvature_of_the_cost(rho):
    line = along_a_line(rho)
    first, second = jax.jit(jax.value_and_grad(jax.grad(lambda t: ours(*line(t)).cost)))(0.0)
    assert first == pytest.approx(slope(lambda t: dense.solve(*line(t)).cost), rel=1e-7)
    assert second == pytest.approx(curvature(lambda t: dense.solve(*line(t)).cost), rel=1e-5)


@pytest.mark.parametrize(("rho", "mode"), [(None, jax.jacrev), (0.5, jax.jacfwd)])
def test_derivatives_of_the_potentials_and_the_plan(rho, mode):
    line, values = along_a_line(rho), np.arange(5.0)

    def actual(t):
        r = ours(*line(t))
        return jnp.concatenate([r.f, r.g, r.plan.apply(values)])

    def expected(t):
        r = dense.solve(*line(t))
        return np.concatenate([r.f, r.g, r.plan @ values])

    np.testing.assert_allclose(jax.jit(mode(actual))(0.0), slope(expected), atol=1e-7)


def test_the_hessian_of_a_divergence_between_grids():
    a, b = np.array([1.0, 0, 2, 1]), np.array([0.0, 3, 1])

    def actual(t):
        return divergence(Grid(a ** (1 + t), 0.5 + t, t), Grid(b, 0.6), epsilon=0.3, tol=1e-12)

    def expected(t):
        p, q = (dense.cells(a.shape, 0.5 + t, t), a ** (1 + t)), (dense.cells(b.shape, 0.6), b)
        return dense.solve(*p, *q, 0.3).cost - (dense.solve(*p, *p, 0.3).cost + dense.solve(*q, *q, 0.3).cost) / 2

    assert jax.jit(jax.hessian(actual))(0.0) == pytest.approx(curvature(expected), rel=1e-5)


@pytest.mark.parametrize("rho", [None, 0.5])
def test_the_slope_at_a_weight_of_zero_is_the_one_sided_one(rho):
    x, a, y, b = dense.clouds()
    actual = jax.jit(jax.grad(lambda a: ours(x, a, y, b, 0.1, rho).cost))(a)
    before, after = (dense.solve(x, a + h * (a == 0), y, b, 0.1, rho).cost for h in (0, 1e-8))
    assert actual[1] == pytest.approx((after - before) / 1e-8, abs=1e-5)


def test_a_gradient_runs_no_linear_solve():
    x, a, y, b = dense.clouds()

    def cost(x):
        return ours(x, a, y, b, 0.1).cost

    with_gradient, alone = (jax.jit(f).lower(x).as_text().count("stablehlo.while") for f in (jax.grad(cost), cost))
    assert with_gradient == alone > 0
