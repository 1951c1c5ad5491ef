"""Cost functions, one-sided penalties, warm starts, new points and size classes, against dense solvers and POT."""

import jax
import jax.numpy as jnp
import numpy as np
import ot
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

import densor as dn
from densor.transport import Cloud, Grid, costs, divergence, sinkhorn, size_classes
from transport import dense_transport as dense

pytestmark = pytest.mark.usefixtures("quick_compiles")


def euclidean(x, y):
    return jnp.linalg.norm(x - y)


def uphill(x, y):
    """A cost between different spaces, which forbids some pairs."""
    return jnp.where(x[0] > y[0] + 0.4, jnp.inf, jnp.abs(x[0] - y[0]) + x[1] * y[2])


@pytest.mark.parametrize("cost", [euclidean, uphill])
def test_a_cost_against_pot(cost, x64):
    rng = np.random.default_rng(0)
    x, y = rng.random((30, 2)), rng.random((20, 2 if cost is euclidean else 3))
    a, b = rng.dirichlet(np.ones(30)), rng.dirichlet(np.ones(20))
    matrix = np.minimum(jax.vmap(jax.vmap(cost, (None, 0)), (0, None))(x, y), 1e3)
    expected = ot.sinkhorn(a, b, matrix, 0.05, stopThr=1e-13)
    padded = Cloud(np.vstack([x, [np.nan, 0]]), np.append(a, 0))
    r = sinkhorn(padded, Cloud(y, b), epsilon=0.05, cost=cost, tol=1e-11)
    assert_allclose(r.plan.dense()[:-1], expected, atol=1e-10)
    assert_allclose(r.transport_cost, np.sum(expected * matrix), rtol=1e-9)
    assert_allclose(np.outer(a, b) * np.exp((r.f[:-1, None] + r.g - matrix) / 0.05), expected, atol=1e-10)
    assert_allclose(r.plan.T.destinations(y[:3]), (expected.T @ x / b[:, None])[:3], atol=1e-9)


def test_points_with_few_or_no_allowed_partners(x64):
    def truncated(x, y):
        return jnp.where(jnp.abs(x - y) < 2, (x - y) ** 2, jnp.inf)

    a, b = Cloud([0.0, 5.5, 20], [1, 0, 0.5]), Cloud([0.0, 5], [1, 1e-3])
    r = sinkhorn(a, b, epsilon=0.1, rho=1.0, cost=truncated, tol=1e-11)
    assert_allclose(r.plan.marginal(), [1, 0, 0], atol=1e-10)
    assert_allclose(r.plan.destinations()[:2, 0], [0, 5])
    assert_allclose(r.cost, 0.5 + 1e-3 + 0.1 * (1.5 * 1.001 - 1))  # the destroyed mass, and epsilon times the KL


def test_a_fractional_power_has_a_second_derivative_where_points_coincide():
    cost = costs.as_cost(lambda x, y: jnp.sum(jnp.abs(x - y) ** 1.5), (2, 2), np.float32)
    assert_allclose(jax.hessian(cost)(jnp.array([0.0, 4]), jnp.zeros(2)), [[0, 0], [0, 0.75 / 2]])


def test_the_gradient_of_a_euclidean_divergence_where_points_coincide(x64):
    x, y = np.random.default_rng(0).random((2, 6, 2))
    y[0], weights, scale = x[0], np.full(6, 1 / 6), np.array([1.0, 2.0])

    def loss(x, scale):
        return divergence(Cloud(x), Cloud(y), epsilon=0.3, tol=1e-11, cost=lambda p, q: euclidean(p * scale, q * scale))

    by_x, by_scale = np.zeros_like(x), np.zeros(2)
    for p, q, share, moves in (x, y, 1, 1), (x, x, -0.5, 2), (y, y, -0.5, 0):
        distances, gaps = cdist(p * scale, q * scale), p[:, None] - q
        pulls = ot.sinkhorn(weights, weights, distances, 0.3, stopThr=1e-14) / np.where(
            distances > 0, distances, np.inf
        )
        by_x += share * moves * np.einsum("ij,ijc->ic", pulls, gaps) * scale**2
        by_scale += share * np.einsum("ij,ijc->c", pulls, gaps**2) * scale
    gradient = jax.jit(jax.value_and_grad(loss, (0, 1)))
    for found, expected in zip(gradient(x, scale)[1], (by_x, by_scale), strict=True):
        assert_allclose(found, expected, atol=1e-9)
    assert gradient(y, scale)[0] == 0


@pytest.mark.parametrize("rho", [(None, 0.5), (0.2, None), (0.2, 0.7)])
def test_a_penalty_for_each_marginal(rho, x64):
    x, a, y, b = dense.clouds()

    def found(x):
        r = sinkhorn(Cloud(x, a), Cloud(y, b), epsilon=0.05, rho=rho, tol=1e-11)
        return r.cost, r.plan.dense(), r.transport_cost

    def expected(x):
        exact = dense.solve(x, a, y, b, 0.05, rho)
        return exact.cost, exact.plan, np.sum(exact.plan * cdist(x, y, "sqeuclidean"))

    values, slopes = jax.jit(lambda x: jax.jvp(found, (x,), (x,)))(x)
    for value, slope, middle, above, below in zip(
        values, slopes, *(expected(x * s) for s in (1, 1 + 1e-5, 1 - 1e-5)), strict=True
    ):
        assert_allclose(value, middle, atol=1e-9)
        assert_allclose(slope, (above - below) / 2e-5, atol=1e-7)


@pytest.mark.parametrize("rho", [None, 0.5])
def test_the_potential_and_the_map_at_new_points_on_flipped_grids(rho, x64):
    rng = np.random.default_rng(0)
    a, b, points = rng.random((4, 3)), rng.random((3, 5)), rng.random((600, 2))
    cells = dense.cells(a.shape, [-0.2, 0.3], 1.0), dense.cells(b.shape, [0.3, -0.1], 0.5)
    r = sinkhorn(Grid(a, [-0.2, 0.3], 1.0), Grid(b, [0.3, -0.1], 0.5), epsilon=0.1, rho=rho, tol=1e-11)
    exact = dense.solve(np.vstack([cells[0], points]), np.pad(a.ravel(), (0, 600)), cells[1], b.ravel(), 0.1, rho)
    assert_allclose(r.potential(points), exact.f[a.size :], atol=1e-9)
    assert_allclose(r.transport_cost, np.sum(exact.plan[: a.size] * cdist(*cells, "sqeuclidean")), atol=1e-9)
    rows = b.ravel() * np.exp((exact.g - cdist(points, cells[1], "sqeuclidean")) / 0.1)
    assert_allclose(r.plan.destinations(points), rows @ cells[1] / rows.sum(1, keepdims=True), atol=1e-9)


def test_warm_starts():
    x, y = np.random.default_rng(0).random((2, 40, 2))
    first = sinkhorn(Cloud(x), Cloud(y), epsilon=0.01)
    moved = sinkhorn(Cloud(x[::-1] + 5), Cloud(y), epsilon=0.01, init=first)
    assert moved.iterations == 1 < first.iterations / 10
    assert_allclose(moved.plan.dense()[::-1], first.plan.dense(), atol=1e-3 / 40)
    far = sinkhorn(Cloud(100 * x), Cloud(100 * y), epsilon=10.0)
    assert_allclose(sinkhorn(Cloud(x), Cloud(y), epsilon=0.01, init=far).cost, first.cost, rtol=1e-4)
    with pytest.warns(dn.DensorWarning, match="gave NaN"):
        failed = jax.jit(lambda x: sinkhorn(Cloud(x), Cloud(y), epsilon=0.01))(x * np.nan)
    assert jax.tree.structure(failed) == jax.tree.structure(first)
    assert sinkhorn(Cloud(x), Cloud(y), epsilon=0.01, init=failed).cost == first.cost


def test_a_divergence_carries_its_start_through_a_scan():
    x, y = np.random.default_rng(0).random((2, 40, 2), np.float32)
    value, info = divergence(Cloud(x), Cloud(y), epsilon=0.02, return_info=True)

    def again(info, _):
        value, info = divergence(Cloud(x), Cloud(y), epsilon=0.02, init=info, return_info=True)
        return info, (value, [each.iterations for each in info])

    values, iterations = jax.lax.scan(again, info, length=2)[1]
    assert_allclose(values, value, rtol=1e-4)
    assert np.max(iterations) == 1


def test_clouds_of_many_sizes_compile_one_program_for_each_class(caplog):
    assert len({size_classes._padded_sizes(n, m) for n in range(200, 2001, 9) for m in range(200, 2001, 9)}) <= 6
    rng = np.random.default_rng(0)
    for number, sizes in enumerate([(300, 200), (511, 77), (64, 512)]):
        x, y = (rng.random((count, 2)) for count in sizes)
        with jax.log_compiles(number > 0):
            r = sinkhorn(Cloud(x), Cloud(y), epsilon=0.1, tol=1e-5)
        exact = dense.solve(x, np.ones(len(x)), y, np.ones(len(y)), 0.1)
        assert_allclose(r.f, exact.f, atol=1e-5)
        assert_allclose(r.plan.T.dense(), exact.plan.T, rtol=1e-4)
    assert "Compiling" not in caplog.text


CLOUD, LINE = Cloud([[0.0, 1], [2, 3]]), Grid([1, 2])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sinkhorn(CLOUD, CLOUD, epsilon=1, cost="l1"), TypeError, "`cost` must be a function"),
        (
            lambda: sinkhorn(CLOUD, CLOUD, epsilon=1, cost=jnp.subtract),
            ValueError,
            "`cost` must return one real number",
        ),
        (
            lambda: sinkhorn(CLOUD, CLOUD, epsilon=1, cost=lambda x, y: jnp.log(x[0] - y[0])),
            ValueError,
            "`cost` is NaN",
        ),
        (lambda: sinkhorn(LINE, LINE, epsilon=1, cost=euclidean), TypeError, "`cost` needs clouds"),
        (lambda: sinkhorn(CLOUD, CLOUD, epsilon=1, rho=(1, 2, 3)), ValueError, "`rho` must be None, a number"),
        (lambda: sinkhorn(CLOUD, CLOUD, epsilon=1, rho=(None, 0)), ValueError, r"`rho\[1\]`"),
        (lambda: sinkhorn(CLOUD, CLOUD, epsilon=1, init=sinkhorn(LINE, LINE, epsilon=1)), ValueError, "`init` is a"),
        (lambda: sinkhorn(LINE, LINE, epsilon=1, init=np.zeros(2)), TypeError, "`init` must hold an earlier result"),
        (lambda: divergence(LINE, LINE, epsilon=1, init=sinkhorn(LINE, LINE, epsilon=1)), TypeError, "the triple"),
        (lambda: sinkhorn(LINE, LINE, epsilon=1).potential(np.ones((3, 2))), ValueError, r"shape \(K, 1\)"),
        (lambda: sinkhorn(LINE, LINE, epsilon=1).plan.destinations([np.nan]), ValueError, "`points"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
