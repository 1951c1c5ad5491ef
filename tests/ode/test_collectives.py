"""A field with a collective couples its devices into one system."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.linalg import expm
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

from densor import ode

pytestmark = pytest.mark.usefixtures("quick_compiles")

Y0, RATES = np.array([1.0, 2]), np.array([1.0, 10])


def coupled(t, y, k):
    return lax.pmean(y, "d") - k * y


def exact(y0, k, t=1):
    return expm((0.5 - jnp.diag(k)) * t) @ y0


def on_two_devices(function, **options):
    mesh = jax.make_mesh((2,), ("d",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    return jax.shard_map(function, mesh=mesh, in_specs=P("d"), out_specs=P("d"), **options)


def unchecked(function):
    return on_two_devices(function, check_vma=False)


def as_batch(function):
    return jax.vmap(function, axis_name="d")


@pytest.mark.parametrize(
    ("split", "options"),
    [
        (on_two_devices, {}),
        (on_two_devices, {"solver": ode.Rodas5P()}),
        (unchecked, {"solver": ode.Kvaerno5()}),
        (unchecked, {"solver": ode.Dop853(), "adjoint": ode.BacksolveAdjoint(), "rtol": 1e-8, "atol": 1e-10}),
        (as_batch, {}),
    ],
)
def test_the_devices_take_the_same_steps(split, options):
    solved = split(lambda y0, k: ode.solve(coupled, y0, 0, 1, k, **options).y1)
    found, wanted = (jax.jit(jax.value_and_grad(lambda k, f=f: f(Y0, k) @ Y0))(RATES) for f in (solved, exact))
    assert_allclose(exact(Y0, RATES), [0.6905, 0.0384], atol=1e-4)
    assert_allclose(np.hstack(found), np.hstack(wanted), atol=1e-4)


def test_an_event_on_one_device_ends_the_solve_on_all():
    def end(k):
        local = on_two_devices(lambda y0, k: ode.solve(coupled, y0, 0, 1, k, event=lambda t, y, _: y[0] - 0.5).t1[None])
        return (times := local(Y0, k))[0], times

    slope, (first, second) = jax.jit(jax.grad(end, has_aux=True))(RATES)
    by_rates, by_time = jax.grad(lambda *x: exact(Y0, *x)[1], (0, 1))(RATES, float(first))
    assert first == second
    assert exact(Y0, RATES, float(first))[1] == pytest.approx(0.5, rel=1e-4)
    assert_allclose(slope, -by_rates / by_time, atol=1e-5)


def test_a_failure_on_one_device_ends_the_solve_on_all():
    def local(y0, t1):
        sol = ode.solve(lambda t, y, _: y * y + 0 * lax.psum(y, "d"), y0, 0, t1[0], throw=False)
        return jax.tree.map(lambda x: x[None], sol)

    solve, y0 = jax.jit(on_two_devices(local)), np.array([0.1, 1])
    assert "2 of 2 solves failed" in (text := solve(y0, np.array([3.0, 3])).explain()) and "blows up" in text
    assert "their times differ" in solve(y0, np.array([0.2, 0.5])).explain()
