"""`nearest` against SciPy's k-d tree and against a stable sort."""

import doctest

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial import cKDTree

import densor as dn
from densor.ops import neighbours, space_filling


def test_the_docstring():
    assert doctest.testmod(neighbours) == (0, 2)


@pytest.mark.parametrize(("count", "dimensions", "k"), [(50, 2, 50), (5000, 1, 3), (5000, 3, 128), (600, 40, 10)])
def test_against_a_tree(count, dimensions, k, x64):
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((count, dimensions)), rng.standard_cauchy((count + 7, dimensions))
    (distances, indices), (expected, positions) = dn.ops.nearest(x, y, k), cKDTree(y).query(x, k)
    np.testing.assert_array_equal(indices, positions)
    np.testing.assert_allclose(distances, expected**2, rtol=1e-13)


def test_ties_and_duplicates_go_by_index_even_in_a_cloud_that_is_sorted():
    points = np.random.default_rng(0).integers(0, 30, (2500, 2))
    squares = ((points[:, None] - points) ** 2).sum(2)
    distances, indices = dn.ops.nearest(points, points, 12)
    np.testing.assert_array_equal(indices, np.argsort(squares, 1, stable=True)[:, :12])
    np.testing.assert_array_equal(distances, np.sort(squares, 1)[:, :12])


@pytest.mark.parametrize("count", [30, 2100])
def test_derivatives_under_vmap(count, x64):
    x, y = np.random.default_rng(0).random((2, 2, count, 2))
    positions = np.stack([cKDTree(b).query(a, 3)[1] for a, b in zip(x, y, strict=True)])

    def second(distances):
        gradient = jax.grad(lambda x, y: jnp.sin(50 * distances(x, y)).sum(), (0, 1))
        return jax.jit(lambda: jax.jvp(gradient, (x, y), (y, x)))()

    found = second(jax.vmap(lambda x, y: dn.ops.nearest(x, y, 3)[0]))
    expected = second(lambda x, y: ((x[:, :, None] - y[np.arange(2)[:, None, None], positions]) ** 2).sum(3))
    np.testing.assert_allclose(np.array(found), np.array(expected), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (([0.0], [1.0, 2.0], 3), "`k` is 3, but `y` has only 2 points"),
        (([10**9 + 10], [10**9, 10**9 + 10]), "`x` holds integers that float32 would round"),
        (([0.0], [1.0], 0), "`k`"),
        (([[0.0, 1]], [1.0]), "`x` is in 2 dimensions, but `y` in 1"),
        (([0.0], [1.0, np.nan]), r"`y\[1.*` is nan"),
    ],
)
def test_bad_input_is_refused(args, message):
    with pytest.raises(ValueError, match=message):
        dn.ops.nearest(*args)


@pytest.mark.parametrize("dimensions", [2, 3])
def test_the_hilbert_curve_steps_between_adjacent_cells(dimensions):
    cells = np.indices((8,) * dimensions, np.uint32).reshape(dimensions, -1)
    places = np.asarray(space_filling._hilbert_index(list(jnp.asarray(cells)), 3))
    assert sorted(places) == list(range(8**dimensions))
    assert (np.abs(np.diff(cells.astype(int)[:, np.argsort(places)])).sum(0) == 1).all()


def test_an_outlier_or_a_flat_axis_leaves_the_runs_compact():
    points = np.random.default_rng(0).random((4096, 3)) * [1, 1, 1e-4]
    points[0] = 1e20
    runs = points[np.asarray(space_filling.spatial_order(jnp.asarray(points)))].reshape(-1, 16, 3)
    assert np.median(np.ptp(runs, axis=1).max(1)) < 2 / 16  # A square of 16 points has a side of 1 / 16.
