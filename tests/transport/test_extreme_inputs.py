"""Test extreme weights, padding points, very long axes, and unusual types of array."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import room_for_tiles

import densor as dn
from densor.transport import Cloud, Grid, barycenter, divergence, sinkhorn
from transport import dense_transport as dense

X, A, Y, B = dense.clouds()


@jax.jit(static_argnames="rho")
def solve(x, a, y, b, rho=None):
    """Return the result, and the gradient of its cost with respect to the first cloud."""

    def cost(cloud):
        r = sinkhorn(cloud, Cloud(y, b), epsilon=0.05, rho=rho, tol=1e-5)
        return r.cost, r

    return jax.grad(cost, has_aux=True)(Cloud(x, a))[::-1]


@pytest.mark.parametrize("scale", [1e-42, 1e-37, 1e-25, 1e25, 1e37, 5e38])
def test_the_scale_of_balanced_weights_does_not_matter(scale):
    a, b = np.float32(A * scale), np.float32(B * scale)
    (r, slope), exact = solve(X, a, Y, b), dense.solve(X, np.float64(a), Y, np.float64(b), 0.05)
    assert r.converged
    assert r.cost == pytest.approx(exact.cost, rel=1e-5)
    np.testing.assert_allclose(r.plan.dense(), exact.plan, atol=2e-5)
    if 1e-30 < scale < 1e30:  # At other scales, the gradient itself is out of float32's range.
        by_weights = (exact.f - A @ exact.f / A.sum()) / A.sum()
        np.testing.assert_allclose(slope.weights * scale, by_weights, atol=1e-4)


@pytest.mark.parametrize("scale", [2.0**-140, 2.0**126])
def test_the_scale_of_a_barycentres_masses_does_not_matter(scale):
    def density(scale):
        left, right, weights = (np.float32(np.array(x) * scale) for x in ([3, 2, 1, 0], [0, 1, 3, 3], [3, 2]))
        return barycenter([Grid(left), Grid(right)], weights, epsilon=0.5).density

    np.testing.assert_allclose(density(scale), density(1), atol=1e-6)


@pytest.mark.parametrize("rho", [None, 0.5])
@pytest.mark.parametrize("far", [1e8, 1e20, -np.inf, np.nan])
def test_a_point_of_no_weight_may_be_anywhere(far, rho):
    x, y = np.where(A[:, None] > 0, X, far), np.where(B[:, None] > 0, Y, far)
    (r, slope), exact = solve(x, A, y, B, rho), dense.solve(X, A, Y, B, 0.05, rho)
    assert r.converged
    assert r.cost == pytest.approx(exact.cost, rel=1e-5)
    np.testing.assert_allclose(slope.points, 2 * (exact.plan.sum(1)[:, None] * X - exact.plan @ Y), atol=1e-4)
    assert all(np.isfinite(each).all() for each in (r.f, r.g, r.plan.destinations(), slope.weights))


def test_padding_does_not_change_a_divergence():
    x, y = np.where(A[:, None] > 0, X, np.nan), np.where(B[:, None] > 0, Y, 1e20)
    padded, plain = (divergence(Cloud(p, A), Cloud(q, B), epsilon=0.05, rho=0.5) for p, q in ((x, y), (X, Y)))
    assert padded == pytest.approx(float(plain), rel=1e-6)


@pytest.mark.parametrize(
    ("x", "scale", "rho", "message"),
    [
        (X, 1e20, 0.5, "overflowed float32.*the product of the two masses"),
        (X, 1e-42, 0.5, "so small that an unbalanced cost underflows"),
        (X + 1e20, 1, None, "overflowed float32"),
        (X * 1e20, 1, None, "overflowed float32"),
        (X * np.nan, 1, None, "`a` is not a valid measure"),
    ],
)
def test_a_cost_that_cannot_be_computed_is_reported_under_jit(x, scale, rho, message):
    with pytest.warns(dn.DensorWarning, match=message):
        r, _ = jax.block_until_ready(solve(x, np.float32(A * scale), Y, np.float32(B * scale), rho))
    assert not r.converged


def test_a_divergence_is_finite_where_its_unbalanced_costs_overflow():
    a, b = Cloud(X, A * 1e20), Cloud(Y, B * 1e20)
    with pytest.warns(dn.DensorWarning, match="overflowed"):
        assert not sinkhorn(a, b, epsilon=0.05, rho=0.5).converged
    exact = dense.divergence(X[A > 0], A[A > 0], Y[B > 0], B[B > 0], 0.05, 0.5)[0]
    assert divergence(a, b, epsilon=0.05, rho=0.5) == pytest.approx(exact * 1e20 ** (1.1 / 1.05), rel=1e-4)


@pytest.mark.parametrize("scale", [1e-60, 1e60])
def test_masses_that_float32_cannot_hold_are_refused(scale):
    with pytest.raises(ValueError, match=r"`density` is .*out of the range of float32"):
        Grid(A * scale)


@pytest.mark.parametrize("shapes", [[(20_000,)] * 2, [(20_000, 2), (3, 20_000)]], ids=["line", "crossed"])
def test_grids_with_a_long_axis_take_linear_memory(shapes):
    def everything(a, b, spacing, epsilon):
        def loss(a, spacing, epsilon):
            r = sinkhorn(Grid(a, spacing), Grid(b), epsilon=epsilon)
            return r.cost, (r.plan.apply(b), r.plan.T.destinations())

        if a.ndim > 1:
            return loss(a, spacing, epsilon)
        centre = barycenter([Grid(a), Grid(a**2)], epsilon=epsilon).density
        return jax.grad(loss, (0, 1, 2), has_aux=True)(a, spacing, epsilon), centre

    arguments = [jax.ShapeDtypeStruct(shape, np.float32) for shape in (*shapes, (), ())]
    memory = jax.jit(everything).lower(*arguments).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 20_000**2 / 10 + room_for_tiles()


def test_a_long_axis_against_dense_sinkhorn(x64):
    rng = np.random.default_rng(0)
    a, b = rng.random(600), rng.random(520)
    x, y = dense.cells(a.shape, 1 / 600), dense.cells(b.shape, 1 / 400)

    def cost(spacing):
        return sinkhorn(Grid(a, spacing), Grid(b, 1 / 400), epsilon=0.1, tol=1e-10).cost

    (value, slope), exact = jax.value_and_grad(cost)(1 / 600), dense.solve(x, a, y, b, 0.1)
    assert value == pytest.approx(exact.cost, rel=1e-9)
    assert slope == pytest.approx(1200 * np.sum(x * (exact.plan.sum(1)[:, None] * x - exact.plan @ y)), rel=1e-7)


@pytest.mark.parametrize(
    "convert",
    [lambda x: x.astype(">f8"), lambda x: (pd.DataFrame if x.ndim == 2 else pd.Series)(x, dtype="Float64")],
    ids=["big-endian", "nullable"],
)
def test_big_endian_arrays_and_pandas_tables(convert):
    def results(convert):
        plan = sinkhorn(Cloud(convert(X), convert(A)), Cloud(convert(Y), convert(B)), epsilon=0.05).plan
        grid = Grid(convert(X), convert(Y[0]), convert(Y[1]))
        return jax.tree.leaves((plan.apply(convert(Y)), grid))

    assert all(map(jnp.array_equal, results(convert), results(np.asarray)))
