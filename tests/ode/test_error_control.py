"""The error of derivatives, where steps that suit the state alone would not suit them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import densor as dn
from densor import ode

pytestmark = pytest.mark.usefixtures("quick_compiles")

RTOL, ATOL = 1e-5, 1e-7  # the defaults
ADAPTIVE = [ode.Tsit5(), ode.Dopri5(), ode.Dop853(), ode.Adams(), ode.Rodas5P(), ode.Kvaerno5()]
KINDS = ["at rest", "decaying", "oscillating", "mildly stiff", "all zero"]


def assert_within_tolerance(found, exact):
    assert_allclose(found, exact, rtol=0, atol=100 * RTOL * np.linalg.norm(exact) + ATOL)


def linear_system(rng, kind):
    """Return A, b, y0 and the span for y' = A y + b in four dimensions. Rates are drawn in units of the span."""
    span = 10 ** rng.uniform(-3, 4)
    rates = 10 ** (rng.uniform(0, 3, 4) if kind in ("at rest", "decaying") else rng.uniform(-1, 1.5, 4))
    if kind == "mildly stiff":
        rates[0] = 10 ** rng.uniform(2, 3.5)
    modes = -np.diag(rates)
    if kind == "oscillating" or rng.random() < 0.3:
        frequency, damping = 10 ** rng.uniform(0, 2), rng.choice([0, 0.1, 1])
        modes[2:, 2:] = [[-damping, frequency], [-frequency, -damping]]
    rotation = np.eye(4) if rng.random() < 0.4 else np.linalg.qr(rng.normal(size=(4, 4)))[0]
    a, b, y0 = rotation @ modes @ rotation.T / span, rng.normal(size=4) / span, rng.normal(size=4)
    if kind == "all zero":
        return a, 0 * b, 0 * y0, span
    return a, b, -np.linalg.solve(a, b) if kind == "at rest" else y0, span


def exact_gradients(a, b, y0, span):
    """Return the gradients of the first final component by A, b and y0, from the exponential's Frechet derivative."""
    matrix = np.block([[a, b[:, None]], [np.zeros(5)]]) * span
    exponential, by_matrix = scipy.linalg.expm_frechet(matrix.T, np.outer(np.eye(5)[0], [*y0, 1]))
    return span * by_matrix[:4, :4], span * by_matrix[:4, 4], exponential[:4, 0]


def first_component(a, b, y0, span, **options):
    return ode.solve(lambda t, y, ab: ab[0] @ y + ab[1], y0, 0.0, span, (a, b), **options).y1[0]


@pytest.mark.parametrize(
    ("solver", "mode", "argument"),
    [*((solver, jax.grad, 1) for solver in ADAPTIVE), (ode.Tsit5(), jax.grad, 2), (ode.Tsit5(), jax.jacfwd, 0)],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_a_family_of_250_systems(solver, mode, argument):
    rng = np.random.default_rng(0)
    gradient = jax.jit(mode(lambda *system: first_component(*system, solver=solver), argument))
    for kind in KINDS * 50:
        system = linear_system(rng, kind)
        assert_within_tolerance(gradient(*system), exact_gradients(*system)[argument])


def steady_state(p, **options):
    """Solve a system whose second component tends to sqrt(p0 / p1)."""
    return ode.solve(
        lambda t, y, p: jnp.array([p[0] - p[1] * y[0], y[0] - y[1] ** 2]), np.ones(2), 0, 1e4, p, **options
    )


def test_a_steady_state_in_both_modes_and_for_any_seed():
    p, end = jnp.array([2.0, 0.5]), lambda p: steady_state(p).y1[1]
    pull, push = jax.jit(lambda seed: jax.vjp(end, p)[1](seed)[0]), jax.jit(lambda v: jax.jvp(end, (p,), (v,))[1])
    gradient = pull(1.0)
    assert_within_tolerance(gradient, [0.5, -2])
    for scale in (1e-200, 1e200):
        assert_allclose(pull(scale) / scale, gradient, rtol=1e-12)
        assert_allclose([push(scale * v) / scale for v in np.eye(2)], gradient, rtol=1e-9)


def test_the_hessian_of_a_steady_state_over_more_steps_than_checkpoints():
    assert_within_tolerance(
        jax.hessian(lambda p: steady_state(p).y1[1])(np.array([2, 0.5])), [[-1 / 8, -0.5], [-0.5, 6]]
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"adjoint": ode.BacksolveAdjoint()}, {"solver": ode.Rodas5P()}],
    ids=["default", "backsolve", "stiff"],
)
def test_a_hessian_whose_term_leaves_no_trace_in_the_gradient(options):
    gradient = jax.jit(jax.grad(lambda p: ode.solve(lambda t, y, p: p * p * jnp.cos(9 * t), 0, 0, 5, p, **options).y1))
    assert_within_tolerance(jax.jvp(gradient, (0.0,), (1.0,))[1], 2 * np.sin(45) / 9)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_state_at_rest(dtype):
    gradient = jax.vmap(jax.grad(lambda u: ode.solve(lambda t, y, u: u - y, dtype(0), 0, 20, u).y1))
    assert_allclose(gradient(np.array([0, 1e-9, 1e-7], dtype)), 1, rtol=100 * RTOL)


def test_a_large_parameter_that_is_trained_by_its_logarithm():
    def end(log_k):
        return ode.solve(lambda t, y, k: 1e6 - k * y, 1.0, 0, 1e-4, jnp.exp(log_k)).y1

    assert_within_tolerance(jax.grad(end)(np.log(1e6)), -1)


def test_a_neural_field_whose_last_layer_is_zero():
    first, y0 = np.random.default_rng(0).normal(size=(8, 3)), np.array([0.5, -1])

    def end(last):
        return ode.solve(lambda t, y, w: w @ jnp.tanh(first @ jnp.append(y, t)), y0, 0, 10, last).y1[0]

    def integral(t):
        return np.log(np.cosh(first @ [*y0, t])) / first[:, 2]

    assert_within_tolerance(jax.grad(end)(np.zeros((2, 8))), [integral(10) - integral(0), np.zeros(8)])


def with_rule(backward):
    identity = jax.custom_vjp(lambda y: y)
    identity.defvjp(lambda y: (y, None), lambda _, seed: (backward(seed),))
    return jax.grad(lambda u: ode.solve(lambda t, y, u: u - identity(y), 0.0, 0, 20, u).y1)


def test_a_field_with_a_reverse_mode_only():
    assert_within_tolerance(with_rule(lambda seed: seed)(0.0), 1)
    with pytest.warns(dn.DensorWarning, match="cannot be controlled.*BacksolveAdjoint"):
        jax.eval_shape(with_rule(lambda seed: jnp.clip(seed, -1, 1)), 0.0)


def test_a_batch_of_solves_whose_field_has_a_reverse_mode_only():
    identity = jax.custom_vjp(lambda y: y)
    identity.defvjp(lambda y: (y, None), lambda _, seed: (seed,))
    starts = np.array([1.0, 2.0, 3.0])

    def total(rate):
        return jax.vmap(lambda y0: ode.solve(lambda t, y, k: -k * identity(y), y0, 0, 1, rate).y1)(starts).sum()

    assert_within_tolerance(jax.grad(total)(0.5), -starts.sum() * np.exp(-0.5))


def test_a_field_with_no_derivative_by_time():
    def field(t, y, u):
        return u * jax.pure_callback(np.cos, jax.ShapeDtypeStruct((), np.float32), t.astype(np.float32))

    assert_within_tolerance(jax.grad(lambda u: ode.solve(field, 0.0, 0, 20, u).y1)(0.0), np.sin(20))


def test_a_derivative_that_does_not_exist_spoils_no_other():
    def end(u):
        return ode.solve(lambda t, y, u: (u - y[0], jnp.sqrt(y[1])), (0.0, 0.0), 0, 20, u).y1[0]

    assert_within_tolerance(jax.jvp(end, (0.0,), (1.0,))[1], 1)


def oscillator(t, y, u):
    return jnp.array([y[1], u - 1e4 * y[0]])


@pytest.mark.parametrize(
    ("solver", "field", "stable", "unstable"),
    [
        (ode.RK4(), lambda t, y, u: u - 100 * y, 0.02, 0.03),
        (ode.RK4(), oscillator, 0.005, 0.03),
        (ode.Euler(), lambda t, y, u: u - 100 * y, 0.015, 0.022),
        (ode.Euler(), oscillator, 1e-5, 0.002),
        (ode.Adams(4), lambda t, y, u: u - 100 * y, 0.005, 0.03),
    ],
)
def test_constant_steps_that_are_unstable_for_the_derivative_warn(solver, field, stable, unstable):
    def end(u, dt0):
        return ode.solve(field, np.zeros(2), 0, 1, u, solver=solver, controller=ode.ConstantStep(), dt0=dt0).y1[0]

    gradient = jax.jit(jax.grad(end))
    assert 0 < gradient(0.0, stable) < 0.011
    with pytest.warns(dn.DensorWarning, match=f"steps of {unstable} with .* are unstable for the derivative"):
        gradient(0.0, unstable).block_until_ready()


@pytest.mark.parametrize(
    ("field", "options"),
    [
        (lambda t, y, s: jnp.where(y < 1, 1.0, 3.0) + s, {}),
        (lambda t, y, s: jnp.where(t < s, 1.0, 3.0), {}),
        (lambda t, y, s: jnp.where(t < s, 1.0, 3.0), {"jump_ts": [0.4]}),  # The listed time does not move with s.
        (lambda t, y, s: jax.lax.cond(y < 1, lambda: s + 1, lambda: s + 1.01), {"adjoint": ode.BacksolveAdjoint()}),
        (
            lambda t, y, s: jnp.array([1.0, 3, 2, 2])[(y + s).astype(int)],
            {"controller": ode.ConstantStep(), "dt0": 0.1},
        ),
        (lambda t, y, s: 2 + (t + s) % 1, {}),
        (lambda t, y, s: s + 2 + (y - 1) / jnp.abs(y - 1), {}),
        (lambda t, y, s: jnp.where(t < s, 1.0, 3.0) + 1e-6 * jnp.abs(y - 0.79), {"jump_ts": [0.4]}),  # after a kink
        (lambda t, y, s: jax.lax.fori_loop(1, 3, lambda n, total: total + (t > n * s), 0.0), {}),
    ],
)
def test_a_jump_that_moves_with_the_inputs_warns(field, options):
    with pytest.warns(dn.DensorWarning, match=r"(?s)jumps in y near t = 0\.[1-6].*jump_ts.*event") as caught:
        jax.grad(lambda s: ode.solve(field, 0.4, 0, 1, s, **options).y1)(0.4)
    assert [each.filename for each in caught] == [__file__]


def test_kinks_and_jumps_that_stay_do_not_warn():
    def field(t, y, s):
        return jnp.array([s, jnp.where(y[0] > 1, y[0] - 1, 0), jnp.where(t < 0.3, s, 0), jax.nn.leaky_relu(1 - y[0])])

    jacobian = jax.jacfwd(lambda s: ode.solve(field, np.zeros(4), 0, 1, s).y1)(2.0)
    assert_within_tolerance(jacobian, [1, 3 / 8, 0.3, -1 / 8 - 0.01 * 3 / 8])


def test_jumps_in_time_when_the_start_is_differentiated():
    def staircase(t0):
        return ode.solve(lambda t, y, _: jnp.floor(10 * t), 0.0, t0, 1, jump_ts=np.arange(1, 10) * 0.1).y1

    def end(t0, s):
        return ode.solve(lambda t, y, s: jnp.where(t < s, 1.0, 3.0), 0.0, t0, 1, s, jump_ts=[0.4]).y1

    assert_within_tolerance(jax.grad(staircase)(0.15), -1)
    with pytest.warns(dn.DensorWarning, match="jumps in y near t = 0.4"):
        jax.grad(end, (0, 1))(0.0, 0.4)


def test_an_event_at_a_jump_gives_its_true_derivative():
    def field(t, y, _):
        return jnp.where(y < 1, 1.0, 3.0)

    def end(y0):
        first = ode.solve(lambda t, y, _: 1.0, y0, 0, 1, event=lambda t, y, _: y - 1)
        return ode.solve(field, first.y1, first.t1, 1).y1

    assert_within_tolerance(jax.grad(end)(0.4), 3)
