"""The gradient of a batch of constant-step solves, which comes from one scan."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

import densor as dn
from densor import ode
from densor.ode import constant_steps

pytestmark = pytest.mark.usefixtures("quick_compiles")

HEUN = ode.RungeKutta(ode.Tableau(a=[[1]], b=[0.5, 0.5], order=2))
RNG = np.random.default_rng(0)
WEIGHTS, Y0 = RNG.normal(size=(2, 4096, 2)) / 32, RNG.uniform(1, 2, (8, 2))


def network(t, y, weights):
    """It is NaN where the state is negative."""
    return jnp.cos(t) * jnp.tanh(weights[0] @ jnp.sqrt(y)) @ weights[1] / 8


def solve(weights, y0, t0=0.0, t1=1.0, field=network, **options):
    options = {"solver": HEUN, "controller": ode.ConstantStep(), "dt0": 0.3} | options
    return ode.solve(field, y0, t0, t1, weights, **options)


@pytest.fixture
def scans(monkeypatch):
    """A list that gets an entry whenever a batch is given to the scan."""
    chosen, suits_batch = [], constant_steps.suits_batch
    monkeypatch.setattr(constant_steps, "suits_batch", lambda *args: suits_batch(*args) and not chosen.append(args))
    return chosen


def assert_same(found, wanted):
    jax.tree.map(lambda *pair: assert_allclose(*pair, rtol=1e-9, atol=1e-12, equal_nan=False), found, wanted)


def test_memory_does_not_grow_as_the_batch_times_the_parameters():
    def field(t, y, matrix):
        return jnp.tanh(matrix @ jnp.resize(y, len(matrix)))[:2]

    def loss(matrix, y0):
        return jax.vmap(lambda y: solve(matrix, y, field=field).y1)(y0).sum()

    matrix, y0 = np.ones((512, 512)), np.ones((64, 2))
    planned = jax.jit(jax.grad(loss)).lower(matrix, y0).compile().memory_analysis().temp_size_in_bytes
    assert planned < len(y0) * matrix.nbytes / 8  # A gradient for each member would take 8 times as much.


def test_it_equals_the_general_adjoint_with_saves_and_a_failed_member(scans):
    def gradient(adjoint):
        def loss(weights, y0, offset, ts):
            def one(y):
                return solve(weights, y + offset, 1.0, -0.3, saveat=ts, throw=False, adjoint=adjoint)

            sol = jax.vmap(one)(y0)
            return jnp.sum(sol.y1**2) + jnp.sum(sol.ys**2)  # The failed member's seeds are NaN.

        y0 = np.concatenate([-Y0[:1], Y0, Y0])
        return jax.jit(jax.grad(loss, (0, 1, 2, 3)))(WEIGHTS, y0, 0.1, np.array([1, 0.55, 0.4, -0.2]))

    wanted = gradient(ode.CheckpointAdjoint(8))
    assert not scans
    assert_same(gradient(ode.CheckpointAdjoint()), wanted)
    assert scans


def test_on_several_devices(scans):
    def loss(weights, y0):
        return jax.vmap(lambda y: solve(weights, y, solver=ode.Euler(), dt0=1).y1)(y0)

    mesh = jax.make_mesh((2,), ("d",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    sharded = jax.shard_map(loss, mesh=mesh, in_specs=(P(), P("d")), out_specs=P("d"))
    found = jax.jit(jax.grad(lambda weights: sharded(weights, Y0).sum()))(WEIGHTS)
    assert_same(found, jax.grad(lambda weights: jax.vmap(network, (None, 0, None))(0.0, Y0, weights).sum())(WEIGHTS))
    assert scans


def test_reverse_mode_over_its_gradient_suggests_the_hessian(scans):
    gradient = jax.grad(lambda scale: jax.vmap(lambda y: solve(scale * WEIGHTS, y).y1)(Y0).sum())
    with pytest.raises(dn.SolveError, match=r"jax\.hessian"):
        jax.eval_shape(jax.grad(gradient), 1.0)
    assert scans
