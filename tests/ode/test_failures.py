"""Every solve ends, a failure names its cause, and a healthy solve is left alone."""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import densor as dn
from benchmarks.ode.problems import STIFF
from densor import ode
from densor.ode import Status

TIGHT = {"rtol": 1e-8, "atol": 1e-8}
ROBER = STIFF["ROBER"]
NO_NEWTON = {"solver": ode.Kvaerno5(), "controller": ode.ConstantStep(), "dt0": 1.0}

# The field, y0, t1, options; then the status, the time, and words of the explanation.
FAILURES = {
    "sign": (lambda t, y, _: -jnp.sign(y), 1.0, 1e4, TIGHT, Status.DISCONTINUOUS, 1, "trapped"),
    "sign, by default": (lambda t, y, _: 0.3 - jnp.sign(y), 0.7, 1e4, {}, Status.DISCONTINUOUS, 1, "trapped"),
    "sign, implicitly": (
        lambda t, y, _: -jnp.sign(y),
        1.0,
        1e4,
        {"solver": ode.Rodas5P()},
        Status.DISCONTINUOUS,
        1,
        "trapped",
    ),
    "cube root": (lambda t, y, _: -jnp.cbrt(y), 1.0, 1e6, TIGHT, Status.DISCONTINUOUS, 1.5, "Lipschitz"),
    "pole": (lambda t, y, _: -1 / y, 1.0, 1, {}, Status.DISCONTINUOUS, 0.5, "y"),
    "jump": (lambda t, y, _: jnp.where(t < 1e3, 0, 1e3), np.float32(0), 2e3, {}, Status.DISCONTINUOUS, 1e3, "jump_ts"),
    "sqrt at t0": (
        lambda t, y, _: {"u": jnp.sqrt(y["u"])},
        {"u": np.array([1, -1.0])},
        1,
        {},
        Status.NONFINITE,
        0,
        r"y\['u'\]\[1\] is nan at t0",
    ),
    "sqrt later": (
        lambda t, y, _: (-1.0, jnp.sqrt(y[0])),
        (1.0, 0.0),
        2,
        {},
        Status.NONFINITE,
        1,
        r"y\[1\] becomes nan",
    ),
    "square": (lambda t, y, _: y * y, 1.0, 2, {}, Status.BLOW_UP, 1, "blows up"),
    "square in float32": (lambda t, y, _: y * y, np.float32(1), 2, {}, Status.BLOW_UP, 1, "blows up"),
    "exp": (lambda t, y, _: jnp.exp(y), 0.0, 2, {}, Status.BLOW_UP, 1, "blows up"),
    "overflow": (lambda t, y, _: y, 1.0, 1e3, {}, Status.BLOW_UP, 708, "blows up"),
    "rober": (ROBER.field, np.array([1.0, 0, 0]), 1e11, {}, Status.STIFF, None, "Rodas5P"),
    "rober, tightly": (
        ROBER.field,
        np.array([1.0, 0, 0]),
        1e11,
        {"solver": ode.Dopri5(), "rtol": 1e-8, "atol": 1e-14},
        Status.STIFF,
        None,
        "Rodas5P",
    ),
    "tolerance": (lambda t, y, _: -y, np.float32(1), 1, {"rtol": 1e-12, "atol": 1e-12}, Status.PRECISION, 0, "float64"),
    "newton": (lambda t, y, _: 1 + y * y, 10.0, 5, NO_NEWTON, Status.NEWTON, 0, "Newton"),
    "dtmin": (
        lambda t, y, _: y * y,
        1.0,
        2,
        {"controller": ode.PIDController(dtmin=0.01)},
        Status.MIN_STEP,
        None,
        "dtmin",
    ),
    "budget": (lambda t, y, _: jnp.cos(t), 0.0, 1e3, {"max_steps": 50}, Status.MAX_STEPS, None, "healthy"),
    "stiff budget": (ROBER.field, np.array([1.0, 0, 0]), 40, {"max_steps": 3000}, Status.MAX_STEPS, None, "Rodas5P"),
    "without stall detection": (
        lambda t, y, _: -jnp.sign(y),
        1.0,
        1e4,
        {"detect_stalls": False, "max_steps": 10**5},
        Status.MAX_STEPS,
        None,
        "max_steps",
    ),
}


@pytest.mark.parametrize("name", FAILURES)
def test_a_failure_is_named(name):
    f, y0, t1, options, status, time, words = FAILURES[name]
    sol = ode.solve(f, y0, 0, t1, **({"max_steps": 10**6} | options), throw=False)
    assert sol.status == status, sol.explain()
    assert time is None or sol.t1 == pytest.approx(time, rel=0.05), sol.explain()
    assert re.search(words, sol.explain()), sol.explain()
    assert "Try this" in sol.explain()
    assert not sol.ok
    assert all(np.isnan(leaf).all() for leaf in jax.tree.leaves(sol.y1))


def test_throwing_gives_the_same_text_inside_jit():
    def solve(y0, throw):
        return ode.solve(lambda t, y, _: y * y, y0, 0, 2, saveat=[0.5, 1.5], throw=throw)

    sol = solve(1.0, False)
    np.testing.assert_allclose(sol.ys, [2, np.nan], rtol=1e-4)
    with pytest.raises(dn.SolveError) as error:
        solve(1.0, True)
    assert str(error.value) == sol.explain()
    assert "step sizes were" in sol.explain()
    batched = jax.jit(jax.vmap(lambda y0: solve(y0, True).y1))
    np.testing.assert_allclose(batched(jnp.array([0.1, 0.25])), [0.125, 0.5], rtol=1e-4)
    with pytest.raises(Exception, match=r"(?s)member 1.*blows up"):
        batched(jnp.array([0.1, 1.0])).block_until_ready()


def test_the_resolution_of_time():
    with jax.enable_x64(False):
        with pytest.raises(dn.SolveError, match="resolution of time"):
            ode.solve(lambda t, y, _: -y, 1.0, 1e8, 1e8 + 16)
        with pytest.raises(ValueError, match="resolution of time"):
            ode.solve(lambda t, y, _: -y, 1.0, 1e8, 1e8 + 1)


HEALTHY = {
    "10^5 periods": (
        lambda t, y, _: jnp.stack([y[1], -y[0]]),
        [1.0, 0],
        2e5 * np.pi,
        {"rtol": 1e-9, "atol": 1e-9},
        [1, 0],
    ),
    "a stiff start": (lambda t, y, _: -1e7 * jnp.exp(-50 * t) * (y - 1), [0.0], 1e3, {}, [1]),
    "a stiff spell": (lambda t, y, _: -jnp.where(t < 0.01, 1e7, 1) * (y - 1), [0.0], 100, {}, [1]),
    "a square wave": (
        lambda t, y, _: jnp.sign(jnp.sin(np.pi * t))[None],
        [0.0],
        2e4,
        {"rtol": 1e-9, "atol": 1e-9, "controller": ode.PIDController(dtmax=0.4)},
        [0],
    ),
    "a relay": (
        lambda t, y, _: jnp.stack([y[1], -jnp.sign(y[0])]),
        [0.5, 0],
        2e4,
        {"rtol": 1e-12, "atol": 1e-12},
        [0.5, 0],
    ),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_long_healthy_solve_is_not_stopped(name):
    f, y0, t1, options, y1 = HEALTHY[name]
    sol = ode.solve(f, np.array(y0), 0, t1, **options)
    assert sol.stats["num_steps"] > 20_000
    np.testing.assert_allclose(sol.y1, y1, atol=1e-2)


def kinked(t, y, sign):
    """The gradient of a ReLU network whose valley has a kink along its floor."""
    weights = np.array([[1.0, 0.5], [-1.0, -0.5], [0.2, -0.1]])
    return -sign * jax.grad(lambda y: jnp.sum(jax.nn.relu(weights @ y + np.array([0, 0, 9]))))(y)


def test_a_kink_stalls_the_forward_pass():
    with pytest.raises(dn.SolveError, match=r"forward pass.*DISCONTINUOUS"):
        ode.solve(kinked, np.array([1.0, 0]), 0, 30, 1.0, **TIGHT)


def test_a_kink_stalls_the_backward_pass():
    """The flow leaves the kink that it starts on at t = 1, so the way back is trapped there."""

    def solved(y0, throw):
        def f(t, y, _):
            return jnp.where(t > 1, 1.0, 0) * 0.5 + jnp.sign(y)

        return ode.solve(f, y0, 0, 2, jump_ts=[1.0], adjoint=ode.BacksolveAdjoint(), throw=throw, **TIGHT).y1

    with pytest.raises(dn.SolveError, match=r"backward pass.*DISCONTINUOUS"):
        jax.grad(solved)(0.0, True)
    assert np.isnan(jax.grad(solved)(0.0, False))


def test_a_backward_pass_that_drifts_is_reported():
    def solved(k):
        return ode.solve(lambda t, y, k: -k * (y - jnp.cos(t)), 1.0, 0, 2, k, adjoint=ode.BacksolveAdjoint()).y1

    with pytest.raises(dn.SolveError, match=r"(?s)backward pass.*drifted.*CheckpointAdjoint"):
        jax.grad(solved)(20.0)
    with pytest.raises(Exception, match="drifted"):
        jax.jit(jax.grad(solved))(20.0).block_until_ready()


def test_a_pole_is_never_taken_for_stiffness():
    """The state at which the diagnosis runs is a matter of chance, so this tries many starts."""
    status = jax.jit(lambda y: ode.solve(lambda t, y, _: -1 / y, y, 0, 2, throw=False).status)
    assert {int(status(y)) for y in np.linspace(0.5, 1.5, 40)} == {Status.DISCONTINUOUS}


@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize("throw", [True, "warn", False])
def test_a_backward_pass_that_cannot_repeat_the_steps_says_so(throw):
    forcing = [1.0]

    def field(t, y, rate):
        return jax.pure_callback(lambda _: np.float32(forcing[0]), jax.ShapeDtypeStruct((), np.float32), t) - rate * y

    def end(rate):
        options = {"solver": ode.Euler(), "controller": ode.ConstantStep(), "adjoint": ode.CheckpointAdjoint(4)}
        return ode.solve(field, 0.0, 0, 1, rate, dt0=0.1, throw=throw, **options).y1

    _, pullback = jax.block_until_ready(jax.vjp(end, 0.0))
    assert pullback(1.0)[0] == pytest.approx(-0.45)
    forcing[0], message = np.nan, "(?s)backward pass.*could not repeat.*more checkpoints"
    told = {True: pytest.raises(dn.SolveError, match=message), "warn": pytest.warns(dn.DensorWarning, match=message)}
    with told.get(throw, contextlib.nullcontext()):
        assert np.isnan(pullback(1.0)[0])
