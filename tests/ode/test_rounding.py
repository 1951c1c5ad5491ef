"""Solves on which rounding would pile up or mislead."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from densor import ode


@pytest.mark.parametrize(
    "options",
    [
        *(
            {"solver": s, "controller": ode.PIDController(dtmax=1e-4)}
            for s in (ode.Tsit5(), ode.Adams(), ode.Rodas5P())
        ),
        {"solver": ode.Euler(), "controller": ode.ConstantStep(), "dt0": 1e-4},
    ],
    ids=lambda options: repr(options["solver"]),
)
def test_small_increments_of_a_large_state_add_up(options):
    sol = ode.solve(lambda t, y, _: 1.0, np.float32(1e4), 0, 10, saveat=[5], **options)
    assert_allclose([sol.ys[0], sol.y1], [10005, 10010], rtol=1e-6)


def test_constant_steps_leave_no_sliver_in_either_direction():
    @jax.jit
    def count(t0, t1, dt0):
        sol = ode.solve(lambda t, y, _: -y, np.float32(1), t0, t1, controller=ode.ConstantStep(), dt0=dt0)
        return sol.stats["num_steps"]

    for t0, t1 in [(1, 0), (0, 1), (-1, 0), (10, 0), (3, -1), (-7, 0)]:
        for dt0 in (1e-4, 1e-3, 0.01, 0.1):
            assert count(*np.float32([t0, t1, dt0])) == round(abs(t1 - t0) / dt0)


def fall(t, y, floor):
    return jnp.array([y[1], -2], y.dtype)


def height(t, y, floor):
    return y[0] - floor


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("dt0", [None, 50.0])
def test_a_ball_that_is_restarted_from_each_bounce(dtype, dt0):
    exact = np.cumsum([1, *2 * 0.8 ** np.arange(1, 12)])
    for floor in np.array([0, 0.1, -3], dtype):
        t, y, times = dtype(0), np.array([floor + 1, 0], dtype), []
        for _ in exact:
            sol = ode.solve(fall, y, t, 100, floor, event=height, dt0=dt0)
            t, y = sol.t1, sol.y1 * np.array([1, -0.8], dtype)
            times.append(t)
        assert_allclose(times, exact, rtol=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_restart_that_passes_through_a_curved_surface(dtype):
    def circle(t, y, _):
        return jnp.array([-y[1], y[0]])

    def distance(t, y, _):
        return (y[0] - 1) ** 2 + y[1] ** 2 - 1

    t, y, times = dtype(0), np.array([1, 0], dtype), []
    for _ in range(8):
        sol = ode.solve(circle, y, t, 100, event=distance)
        t, y = sol.t1, sol.y1
        times.append(t)
    assert_allclose(times, np.pi / 3 * np.array([1, 5, 7, 11, 13, 17, 19, 23]), rtol=1e-3)


def test_an_event_that_is_close_to_the_start_but_not_by_rounding():
    sol = ode.solve(fall, np.array([1e-12, -1]), 0, 100, 0.0, event=height)
    assert sol.t1 == pytest.approx(1e-12, rel=1e-6)
    sol = ode.solve(lambda t, y, _: 1.0, np.float32(1000), 0, 5, event=lambda t, y, _: y - 1000.0005)
    assert sol.t1 == pytest.approx(5e-4, abs=1e-4)  # which is 8 roundings of the state away
