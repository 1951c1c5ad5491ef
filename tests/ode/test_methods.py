"""The methods: their orders, their accuracy on published problems, and tableaus of one's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.ode.problems import NONSTIFF, STIFF
from densor import ode

pytestmark = pytest.mark.usefixtures("quick_compiles")

HEUN = ode.Tableau(a=[[1]], b=[0.5, 0.5], order=2, b_embedded=[1, 0], c=[0, 1])
# Each method with a step at which its error is far above rounding, and already follows its order.
STEPS = {
    ode.Euler(): 1 / 64, ode.RungeKutta(HEUN): 1 / 64, ode.RK4(): 1 / 32, ode.Dopri5(): 1 / 64, ode.Tsit5(): 1 / 64,
    ode.Dop853(): 1 / 16, ode.Kvaerno5(): 1 / 32, ode.Rodas5P(): 1 / 32, ode.Adams(3): 1 / 64, ode.Adams(): 1 / 64,
}  # fmt: skip


def exact(t):
    return jnp.stack([jnp.exp(jnp.sin(t * t)), jnp.cos(t * t), 1 / (2 + jnp.sin(3 * t))], -1)


def field(t, y, args):
    """Nonlinear and time-dependent, with the solution `exact`."""
    return jnp.stack([2 * t * y[0] * y[1], -2 * t * jnp.log(y[0]), -3 * jnp.cos(3 * t) * y[2] ** 2])


def constant_steps(solver, h, t0, t1, saveat):
    options = {"controller": ode.ConstantStep(), "dt0": h, "rtol": 1e-13, "atol": 1e-13}
    return ode.solve(field, exact(t0), t0, t1, solver=solver, saveat=saveat, **options)


@pytest.mark.parametrize("solver", STEPS, ids=lambda solver: f"{type(solver).__name__}{solver.order}")
def test_measured_orders(solver):
    h = STEPS[solver]

    def errors(h):
        """Return the largest error at the ends of steps, and the largest that the interpolant adds inside a step."""
        ts = np.linspace(0, 2, 1025)
        wrong = np.asarray(constant_steps(solver, h, 0.0, 2.0, ts).ys - exact(ts))
        per_step = round(512 * h)
        ends = wrong[::per_step]
        inside = wrong[per_step // 4 :: per_step] - 0.75 * ends[:-1] - 0.25 * ends[1:]
        skipped = solver.order if isinstance(solver, ode.Adams) else 0  # Its first steps are another method's.
        return np.abs(ends).max(), np.abs(inside[skipped:]).max()

    orders = np.log2(np.divide(errors(h), errors(h / 2)))
    assert orders[0] == pytest.approx(solver.order, abs=0.3)
    assert orders[1] == pytest.approx(solver.interpolant_order + 1, abs=0.3)


@pytest.mark.parametrize(
    ("name", "solver"),
    [(name, solver) for name in STIFF for solver in (ode.Rodas5P(), ode.Kvaerno5())]
    + [(name, solver) for name in NONSTIFF for solver in (ode.Tsit5(), ode.Dop853(), ode.Adams(8))]
    + [("ARENSTORF", ode.Dopri5()), ("PLEIADES", ode.Rodas5P())],
    ids=lambda x: x if isinstance(x, str) else type(x).__name__,
)
def test_published_values(name, solver):
    problem = (STIFF | NONSTIFF)[name]
    rtol = 1e-10 if name in STIFF else 1e-12  # the orbits amplify errors a million times
    sol = ode.solve(
        problem.field, np.array(problem.y0, float), 0, problem.t1, solver=solver, rtol=rtol, atol=rtol * problem.floor
    )
    np.testing.assert_allclose(sol.y1, problem.y1, rtol=1e-6, atol=1e-6 if name in NONSTIFF else 0)


@pytest.mark.parametrize("solver", [ode.Rodas5P(), ode.Kvaerno5()], ids=repr)
def test_a_very_stiff_component_is_right_between_steps(solver):
    ts = np.linspace(0, 10, 101)
    sol = ode.solve(lambda t, y, _: -1e8 * (y - jnp.sin(t)) + jnp.cos(t), 0.0, 0, 10, solver=solver, saveat=ts)
    np.testing.assert_allclose(sol.ys, np.sin(ts), atol=1e-4)
    assert sol.stats["num_steps"] < 500


def test_adams_needs_fewer_evaluations_than_runge_kutta():
    sols = [ode.solve(field, exact(0.0), 0, 3, solver=s, rtol=1e-10, atol=1e-10) for s in (ode.Adams(8), ode.Tsit5())]
    np.testing.assert_allclose(sols[0].y1, exact(3.0), atol=1e-7)
    assert sols[0].stats["num_evaluations"] < 0.7 * sols[1].stats["num_evaluations"]


@pytest.mark.parametrize("solver", [ode.Tsit5(), ode.Dop853(), ode.Kvaerno5(), ode.Adams()], ids=repr)
def test_evaluations_are_counted(solver):
    calls = []

    def counted(t, y, args):
        jax.debug.callback(lambda t: calls.append(t), t)
        return -y * y

    sol = ode.solve(counted, 1.0, 0, 5, solver=solver, saveat=[1.0, 2.0], jump_ts=[3.0])
    jax.effects_barrier()
    jacobians = len(calls) - int(sol.stats["num_evaluations"])
    assert 1 <= jacobians < sol.stats["num_steps"] if solver.is_implicit else jacobians == 0


def test_an_own_tableau_adapts_its_steps():
    sol = ode.solve(field, exact(0.0), 0, 1, solver=ode.RungeKutta(HEUN), rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(sol.y1, exact(1.0), atol=2e-5)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"a": [[1]], "b": [0.5, 0.4], "order": 1}, "condition of order 1"),
        ({"a": [[1]], "b": [0.5, 0.5], "order": 3}, "condition of order 3"),
        ({"a": [[0.5, 0], [0, 0.5]], "b": [0.5, 0.5], "order": 1}, "only explicit"),
        ({"a": [[1]], "b": [0.5, 0.5], "order": 2, "c": [0, 0.5]}, "sums of the rows"),
        ({"a": [], "b": [0.5, 0.5], "order": 2}, "must have 1 rows"),
    ],
)
def test_a_wrong_tableau_is_refused(parts, message):
    with pytest.raises(ValueError, match=message):
        ode.Tableau(**parts)


@pytest.mark.parametrize("solver", [ode.Rodas5P(), ode.Kvaerno5()], ids=repr)
def test_a_jacobian_that_is_too_stiff_hides_no_error(solver):
    def f(t, y, strength):
        fading = -(1 + strength * jnp.exp(-300 * t)) * (y[0] - 1) + jnp.sin(t)
        return jnp.stack([fading, -jnp.where(t < 1, strength, 1) * (y[1] - jnp.cos(t)), 1 - jnp.sqrt(y[2])])

    switched = (np.cos(5) + np.sin(5)) / 2 + (np.cos(1) - np.sin(1)) / 2 * np.exp(-4)
    for strength, start in [(1e9, 0.0), (1e12, 1e-20)]:
        y = ode.solve(f, np.array([1, 1, start]), 0, 5, strength, solver=solver).y1
        time = -2 * (np.sqrt(y[2]) + np.log(1 - np.sqrt(y[2])))  # the time that y' = 1 - sqrt(y) takes to reach y
        np.testing.assert_allclose([y[0], y[1], time], [0.3821, switched, 5], rtol=2e-3)
        alone = ode.solve(lambda t, y, a: f(t, jnp.stack([y, y, 1.0]), a)[0], 1.0, 0, 5, strength, solver=solver)
        assert alone.y1 == pytest.approx(0.3821, rel=2e-3)


def test_a_tighter_newton_tolerance_iterates_more():
    loose, tight = (ode.solve(field, exact(0.0), 0, 2, solver=ode.Kvaerno5(newton_tol=tol)) for tol in (0.1, 1e-6))
    np.testing.assert_allclose([loose.y1, tight.y1], [exact(2.0)] * 2, atol=1e-3)
    assert tight.stats["num_evaluations"] > loose.stats["num_evaluations"]


def test_a_smaller_integral_gain_takes_more_careful_steps():
    controllers = ode.PIDController(0, 1, 0), ode.PIDController(0.3, 0.2, 0.05)
    plain, careful = (ode.solve(field, exact(0.0), 0, 3, controller=c, rtol=1e-9, atol=1e-9) for c in controllers)
    np.testing.assert_allclose([plain.y1, careful.y1], [exact(3.0)] * 2, atol=1e-6)
    assert careful.stats["num_accepted_steps"] > plain.stats["num_accepted_steps"]
