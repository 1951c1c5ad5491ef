"""Compare costs, potentials, plans and barycentres with independent references."""

import jax
import numpy as np
import pytest

import densor as dn
from densor.transport import Cloud, Grid, barycenter, divergence, sinkhorn
from transport import dense_transport as dense

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.mark.parametrize("rho", [None, 0.5])
@pytest.mark.parametrize("sizes", [(7, 5), (530, 40)], ids=["small", "sorted"])
def test_clouds_against_dense_sinkhorn(x64, sizes, rho):
    x, a, y, b = dense.clouds(*sizes)
    r, exact = sinkhorn(Cloud(x, a), Cloud(y, b), epsilon=0.05, rho=rho, tol=1e-11), dense.solve(x, a, y, b, 0.05, rho)
    assert r.converged
    for actual, expected in [
        (r.cost, exact.cost),
        (r.f, exact.f),
        (r.g, exact.g),
        (r.plan.dense(), exact.plan),
        (r.plan.apply(y), exact.plan @ y),
        (r.plan.T.marginal(), exact.plan.sum(0)),
        (exact.plan.sum(0)[:, None] * r.plan.T.destinations(), exact.plan.T @ x),
    ]:
        np.testing.assert_allclose(actual, expected, atol=1e-9)


def test_wide_clouds_whose_distances_are_stored(x64):
    rng = np.random.default_rng(0)
    x, y, a, b = rng.random((30, 40)), rng.random((21, 40)), rng.random(30), rng.random(21)
    first, second = Cloud(x, a), Cloud(y, b)
    r, exact = sinkhorn(first, second, epsilon=0.5, tol=1e-11), dense.solve(x, a, y, b, 0.5, None)
    np.testing.assert_allclose(r.plan.dense(), exact.plan, atol=1e-9)
    own = dense.solve(x, a, x, a, 0.5, None).cost + dense.solve(y, b, y, b, 0.5, None).cost
    np.testing.assert_allclose(divergence(first, second, epsilon=0.5, tol=1e-11), exact.cost - own / 2, atol=1e-9)


@pytest.mark.parametrize(
    ("shapes", "rho"), [([(6,), (9,)], None), ([(4, 5), (3, 6)], 2.0), ([(3, 4, 2), (2, 3, 5)], None)]
)
def test_grids_against_dense_sinkhorn(x64, shapes, rho):
    rng, spacing = np.random.default_rng(0), [0.3, 0.2, 0.4][: len(shapes[0])]
    a, b = (rng.integers(0, 4, shape).astype(np.uint8) for shape in shapes)
    x, y = dense.cells(a.shape, spacing), dense.cells(b.shape, 0.25, -0.2)
    exact = dense.solve(x, a.ravel() * 1.0, y, b.ravel() * 1.0, 0.1, rho)
    r = sinkhorn(Grid(a, spacing), Grid(b, 0.25, -0.2), epsilon=0.1, rho=rho, tol=1e-11)
    np.testing.assert_allclose(r.cost, exact.cost, rtol=1e-10)
    np.testing.assert_allclose(r.f, exact.f.reshape(a.shape), atol=1e-9)
    np.testing.assert_allclose(r.plan.apply(y.reshape(*b.shape, -1)).reshape(x.shape), exact.plan @ y, atol=1e-9)
    np.testing.assert_allclose(Grid(a, spacing).as_cloud().points, x)


def test_against_pot(x64, monkeypatch):
    for library in ("PYTORCH", "JAX"):
        monkeypatch.setenv(f"POT_BACKEND_DISABLE_{library}", "1")
    ot = pytest.importorskip("ot")
    x, a, y, b = dense.clouds()
    a, b = a + 0.1, b + 0.1
    options = {"stopThr": 1e-13, "numItermax": 10_000}
    plans = {
        None: ot.sinkhorn(a / a.sum(), b / b.sum(), ot.dist(x, y), 0.05, **options),
        0.5: ot.sinkhorn_unbalanced(a, b, ot.dist(x, y), 0.05, 0.5, reg_type="kl", **options),
    }
    for rho, plan in plans.items():
        r = sinkhorn(Cloud(x, a), Cloud(y, b), epsilon=0.05, rho=rho, tol=1e-11)
        np.testing.assert_allclose(r.plan.dense(), plan, atol=1e-9)


def gaussian(mean, sigma):
    return Grid(np.exp(-0.5 * ((np.linspace(-8, 8, 161) - mean) / sigma) ** 2), 0.1, -8)


def test_the_closed_form_for_gaussians():
    """The optimal plan is Gaussian, and its covariance c solves 2 (s^2 t^2 - c^2) = epsilon c."""
    s, t, epsilon = 0.7, 1.2, 0.2
    c = np.sqrt((s * t) ** 2 + epsilon**2 / 16) - epsilon / 4
    exact = 1.5**2 + s**2 + t**2 - 2 * c - epsilon / 2 * np.log(1 - (c / s / t) ** 2)
    assert sinkhorn(gaussian(-1, s), gaussian(0.5, t), epsilon=epsilon).cost == pytest.approx(exact, rel=1e-5)


def test_the_barycentre_of_translates_is_a_translate_with_no_blur():
    r = barycenter([gaussian(-2, 0.5), gaussian(2, 0.5)], [1, 3], epsilon=0.2, tol=1e-4)
    expected = gaussian(1, 0.5).density
    assert r.converged
    assert np.abs(r.density - expected / expected.sum()).sum() < 2e-3


def test_the_barycentre_of_sparse_images_converges():
    a, b = np.zeros((2, 64, 64), np.uint8)
    a[3, 4], a[60, 60], b[30, 2], b[5, 50] = 255, 255, 1, 200
    assert barycenter([Grid(a), Grid(b)], epsilon=1, max_iterations=400).converged


def test_a_numpy_zero_is_a_tolerance():
    assert sinkhorn(Cloud([0, 1]), Cloud([2]), epsilon=1, tol=np.float32(0), max_iterations=3).iterations == 3


def test_a_barycentre_is_stationary_for_the_divergences(x64):
    grids = [Grid(density) for density in np.random.default_rng(0).uniform(0.2, 1, (2, 4, 5))]
    centre = barycenter(grids, epsilon=0.7, tol=1e-10).density
    slope = jax.grad(lambda d: sum(divergence(Grid(d), grid, epsilon=0.7, tol=1e-10) for grid in grids))(centre)
    np.testing.assert_allclose(slope, 0, atol=1e-7)


def test_empty_cells_in_float32():
    def cost(a, b):
        return sinkhorn(Grid(a), Grid(b), epsilon=0.1).cost

    value, slopes = jax.value_and_grad(cost, (0, 1))(np.array([1.0, 0, 0]), np.array([0, 0.5, 0.5]))
    assert value == pytest.approx(2.5)
    assert np.isfinite(slopes).all()


@pytest.mark.parametrize("rho", [None, 0.5])
def test_a_measure_against_itself(rho):
    x, a, _, _ = dense.clouds()
    value, slope = jax.value_and_grad(lambda c: divergence(c, Cloud(x, a), epsilon=0.05, rho=rho))(Cloud(x, a))
    assert abs(value) < 1e-7
    np.testing.assert_allclose(slope.points, 0, atol=1e-6)
    np.testing.assert_allclose(slope.weights, 0, atol=1e-6)


@pytest.mark.parametrize(("start", "shift"), [(0, [0.5, -1]), (0, [3000, 4000]), (1e4, [0.5, -1])])
def test_a_cloud_against_its_translate(start, shift):
    x, a, _, _ = dense.clouds()
    x = start + np.round(x * 256) / 256  # These points are exact in float32.
    value = divergence(Cloud(x, a), Cloud(x + shift, a), epsilon=0.01)
    assert value == pytest.approx(np.sum(np.square(shift)), rel=1e-5)


def test_the_unbalanced_divergence_of_two_masses_at_one_point():
    power = 2 / 3  # (rho + epsilon) / (2 rho + epsilon)
    value = divergence(Cloud([0], [8]), Cloud([0], [27]), epsilon=1, rho=1)
    assert value == pytest.approx(1.5 * (8**power - 27**power) ** 2, rel=1e-4)


def test_the_unbalanced_divergence_and_its_slope_are_those_of_the_three_costs_and_the_mass_term(x64):
    x, a, y, b = dense.clouds()

    def excess(a, epsilon):
        value, (ab, aa, bb) = divergence(Cloud(x, a), Cloud(y, 3 * b), epsilon=epsilon, rho=0.5, return_info=True)
        return value - (ab.cost - aa.cost / 2 - bb.cost / 2 + epsilon / 2 * (a.sum() - 3 * b.sum()) ** 2)

    gap, slopes = jax.value_and_grad(excess, (0, 1))(a, 0.1)
    np.testing.assert_allclose(np.hstack([gap, *slopes]), 0, atol=1e-10)


def test_single_points():
    r = sinkhorn(Cloud([[0, 0]]), Cloud([[3, 4]]), epsilon=1e-6)
    assert (r.cost, r.converged) == (25, True)


def test_a_hard_problem_takes_few_iterations_and_meets_its_bound():
    x, a, y, b = dense.clouds(530, 40)
    r = sinkhorn(Cloud(x, a), Cloud(y, b), epsilon=1e-3)
    plan = np.asarray(r.plan.dense(), float)
    error = np.abs(plan.sum(1) - a / a.sum()).sum() + np.abs(plan.sum(0) - b / b.sum()).sum()
    assert error <= r.marginal_error + 1e-5
    assert r.iterations < 200


def test_partners_follow_the_plan():
    x, a, y, b = dense.clouds(530, 40)
    plan, draws = sinkhorn(Cloud(x, a), Cloud(y, b), epsilon=0.05).plan.T, 500
    partners = np.asarray(jax.vmap(plan.sample)(jax.random.split(jax.random.key(0), draws)))
    assert (a[partners] > 0).all()
    assert (np.abs(x[partners].mean(0) - plan.destinations()) < 4.5 * x[partners].std(0) / draws**0.5).all()


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_an_epsilon_so_large_that_rounding_hides_the_cost_warns(wrap):
    a, b = (dn.transport.Cloud(np.float32(points)) for points in ([0, 1], [0.2, 0.5]))
    with pytest.warns(dn.DensorWarning, match="`epsilon` is so large"):
        wrap(lambda a: sinkhorn(a, b, epsilon=1e6).cost)(a).block_until_ready()
