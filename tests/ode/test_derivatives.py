"""Derivatives in both modes, against analytic ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

import densor as dn
from densor import ode

pytestmark = pytest.mark.usefixtures("quick_compiles")

TIGHT = {"rtol": 1e-9, "atol": 1e-9}
ADJOINTS = pytest.mark.parametrize(
    "adjoint", [ode.CheckpointAdjoint(), ode.BacksolveAdjoint()], ids=["checkpoint", "backsolve"]
)
SOLVERS = [ode.Euler(), ode.RK4(), ode.Dopri5(), ode.Tsit5(), ode.Dop853(), ode.Kvaerno5(), ode.Rodas5P(), ode.Adams()]


def decay(t, y, k):
    return -k * y


@ADJOINTS
@pytest.mark.parametrize("solver", SOLVERS, ids=lambda solver: type(solver).__name__)
def test_every_input_with_every_solver(solver, adjoint):
    """y' = -a c t y^2, where a is in args and c is closed over."""
    constant = {ode.Euler(): 1e-5, ode.RK4(): 1e-2}.get(solver)
    options = {"controller": ode.ConstantStep(), "dt0": constant} if constant else TIGHT
    adjoint = ode.CheckpointAdjoint(30 if constant else 6) if adjoint == ode.CheckpointAdjoint() else adjoint

    def solved(v):
        y0, a, c, t0, t1 = v[:5]
        sol = ode.solve(
            lambda t, y, a: -a * c * t * y * y, y0, t0, t1, a, saveat=v[5:], solver=solver, adjoint=adjoint, **options
        )
        return sol.y1 + sol.t1 + jnp.sum(sol.ys**2)

    def exact(v):
        ys = 1 / (1 / v[0] + v[1] * v[2] * (v[4:] ** 2 - v[3] ** 2) / 2)
        return ys[0] + v[4] + jnp.sum(ys[1:] ** 2)

    v = jnp.array([1.5, 0.7, 2.0, 0.2, 2.0, 0.513, 0.513, 1.777])
    assert_allclose(jax.jit(jax.grad(solved))(v), jax.grad(exact)(v), atol=3e-4 if solver == ode.Euler() else 1e-5)


@pytest.mark.parametrize("solver", [ode.Tsit5(), ode.Kvaerno5(), ode.Rodas5P(), ode.Adams()], ids=repr)
def test_forward_mode(solver):
    def solved(k, t1):
        return ode.solve(decay, 1.0, 0, t1, k, solver=solver, **TIGHT).y1

    assert_allclose(jax.jit(jax.jacfwd(solved, (0, 1)))(0.5, 2.0), np.array([-2, -0.5]) / np.e, rtol=1e-6)


@ADJOINTS
def test_hessian(adjoint):
    hessian = jax.hessian(lambda v: ode.solve(decay, 1.0, 0, v[1], v[0], adjoint=adjoint, **TIGHT).y1)
    assert_allclose(jax.jit(hessian)(jnp.array([0.5, 2.0])), np.array([[4, 0], [0, 0.25]]) / np.e, atol=1e-5)


def test_reverse_mode_over_a_derivative_suggests_the_hessian():
    with pytest.raises(dn.SolveError, match=r"jax\.hessian"):
        jax.eval_shape(jax.grad(jax.grad(lambda k: ode.solve(decay, 1.0, 0, 2, k).y1)), 0.5)


def test_rejected_steps_put_no_nan_in_derivatives():
    def solved(a, y0):
        return ode.solve(lambda t, y, a: -a * jnp.sqrt(y), y0, 0, 0.9, a, dt0=0.9, **TIGHT).y1

    value, gradient = jax.value_and_grad(solved, (0, 1))(2.0, 1.0)
    assert_allclose(
        [value, *gradient, jax.jvp(solved, (2.0, 1.0), (1.0, 0.0))[1]], [0.01, -0.09, 0.1, -0.09], atol=1e-6
    )


@ADJOINTS
def test_a_failed_member_adds_nothing_and_harms_no_other(adjoint):
    def solved(a):
        def one(y0):
            return ode.solve(lambda t, y, a: a * y * y, y0, 0, 1, a, throw=False, adjoint=adjoint, **TIGHT)

        sol = jax.vmap(one)(jnp.array([0.25, 0.5, 2, np.nan]))
        return jnp.sum(jnp.where(sol.ok, sol.y1, 0)), sol

    gradient, sol = jax.jit(jax.grad(solved, has_aux=True))(1.0)
    assert_allclose(sol.y1, [1 / 3, 1, np.nan, np.nan], rtol=1e-7)
    assert gradient == pytest.approx(10 / 9, rel=1e-6)
    assert "2 of 4 solves failed. The first is member 2" in sol.explain()


def test_a_failed_solve_has_derivative_zero_unmasked():
    def solved(a):
        return ode.solve(lambda t, y, a: a * y * y, 2.0, 0, 1, a, saveat=[0.1, 0.9], throw=False).ys.sum()

    assert (jax.grad(solved)(1.0), jax.jvp(solved, (1.0,), (1.0,))[1]) == (0, 0)


@ADJOINTS
def test_the_time_of_an_event(adjoint):
    def landing(h0, g):
        return ode.solve(lambda t, y, g: (y[1], -g), (h0, 0.0), 0, 5, g, event=lambda t, y, _: y[0], adjoint=adjoint).t1

    found = jax.jit(jax.vmap(jax.value_and_grad(landing, (0, 1)), (0, None)))(jnp.array([10.0, 1000.0]), 9.81)
    assert_allclose(
        np.array(jax.tree.leaves(found)).T, [[1.42784312, 0.07139216, -1.42784312 / 19.62], [5, 0, 0]], atol=1e-7
    )


def test_the_second_derivative_of_an_event_time():
    def half_life(k):
        return ode.solve(decay, 1.0, 0, 9, k, event=lambda t, y, _: y - 0.5, **TIGHT).t1

    assert jax.jit(jax.hessian(half_life))(2.0) == pytest.approx(2 * np.log(2) / 8, rel=1e-5)


@ADJOINTS
def test_the_time_of_a_jump(adjoint):
    def solved(time):
        return ode.solve(lambda t, y, _: jnp.where(t < time, 1.0, 0.0), 0.0, 0, 1, jump_ts=[time], adjoint=adjoint).y1

    assert_allclose(jax.value_and_grad(solved)(0.3), [0.3, 1], atol=1e-12)


@ADJOINTS
def test_a_complex_state_backwards_in_time(adjoint):
    def solved(w, t1):
        return ode.solve(lambda t, y, w: -1j * w * y, 1, 0, t1, w, adjoint=adjoint, **TIGHT).y1

    assert solved(2.0, 1.0) == pytest.approx(np.exp(-2j), abs=1e-7)
    gradient = jax.jit(jax.grad(lambda *x: solved(*x).real, (0, 1)))
    assert_allclose([gradient(2.0, 1.0), gradient(2.0, -1.0)], np.sin(2) * np.array([[-1, -2], [-1, 2]]), atol=1e-6)


@ADJOINTS
def test_an_empty_span(adjoint):
    gradient = jax.grad(lambda *x: ode.solve(decay, *x, 2.0, adjoint=adjoint).y1, (0, 1, 2))(3.0, 1.0, 1.0)
    assert_allclose(gradient, [1, 6, -6], rtol=1e-9)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_long_solve_in_fixed_memory(dtype):
    def solved(w, t1):
        return ode.solve(lambda t, y, w: w * jnp.stack([y[1], -y[0]]), np.array([0, 1], dtype), 0, t1, w, rtol=1e-6).y1[
            0
        ]

    gradient = jax.jit(jax.grad(solved)).lower(dtype(1), 1.0).compile()
    assert gradient.memory_analysis().temp_size_in_bytes < 200_000
    assert gradient(dtype(1), 2000 * np.pi) == pytest.approx(2000 * np.pi, rel=2e-2)


def test_inside_scan_checkpoint_and_another_solve():
    def inner(k):
        return jax.checkpoint(lambda k: ode.solve(decay, 1.0, 0, 1, k, **TIGHT).y1)(k)

    def solved(k):
        def step(y, _):
            return ode.solve(
                lambda t, y, k: inner(k), y, 0, 1, k, solver=ode.Euler(), controller=ode.ConstantStep(), dt0=0.5
            ).y1, None

        return jax.lax.scan(step, 0.0, length=3)[0]

    assert jax.jit(jax.grad(solved))(0.5) == pytest.approx(-3 * np.exp(-0.5), rel=1e-7)


@ADJOINTS
def test_shard_map_with_a_replicated_parameter(adjoint):
    mesh = jax.make_mesh((4,), ("d",), axis_types=(AxisType.Auto,), devices=jax.devices("cpu")[:4])

    def local(y0, a, c):
        return ode.solve(lambda t, y, a: -a * jnp.tanh(c) * y * y, y0, 0, 1, a, adjoint=adjoint, **TIGHT).y1

    solved, y0 = (
        jax.shard_map(local, mesh=mesh, in_specs=(P("d"), P(), P()), out_specs=P("d")),
        jnp.array([0.1, 1, 3, 9]),
    )
    expected = jax.grad(lambda a, c: jnp.sum(1 / (1 / y0 + a * jnp.tanh(c))), (0, 1))(0.3, 0.4)
    assert_allclose(jax.jit(jax.grad(lambda *x: solved(y0, *x).sum(), (0, 1)))(0.3, 0.4), expected, rtol=1e-5)


@ADJOINTS
def test_a_nan_cotangent_is_not_lost(adjoint):
    assert np.isnan(jax.grad(lambda k: np.nan * ode.solve(decay, 1.0, 0, 1, k, adjoint=adjoint).y1)(1.0))
