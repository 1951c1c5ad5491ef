"""Flows against exact Gaussian densities, the Hessian's trace, and each other."""

import functools
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import on_cpu, or_one
from numpy.testing import assert_allclose
from scipy.linalg import expm
from scipy.stats import multivariate_normal

import densor as dn
from densor.flows import CNF, GradientField, MLPField, MLPPotential, flow_matching_loss, likelihood_loss

pytestmark = pytest.mark.usefixtures("quick_compiles")

KEY = jax.random.key(0)
A = np.array([[0.3, -0.8], [0.5, -0.4]], np.float32)
POINTS = np.random.default_rng(0).standard_normal((8, 2), np.float32)
FIXED = {"controller": dn.ode.ConstantStep(), "dt0": 0.125}
BOTH = pytest.mark.parametrize("options", [{}, FIXED], ids=["adaptive", "fixed"])
CLOSE = {"rtol": 0, "atol": 3e-4}  # some tens of times the solves' tolerance


def linear(t, x, shift=0.0):
    """Return a linear velocity whose flow from 0 to 1 is expm(A), since 2 t integrates to 1."""
    return 2 * t * A @ (x - shift * t) + shift


def gaussian(x, mean=0):
    return multivariate_normal(cov=expm(A) @ expm(A).T).logpdf(x - mean)


def with_doubled_weights(module):
    return jax.tree.map(lambda x: 2 * x if eqx.is_array(x) else x, module)


def potential_flow(**options):
    return CNF(GradientField(with_doubled_weights(MLPPotential(2, 8, 2, key=KEY))), 2, **options)


def flat(tree):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(eqx.filter(tree, eqx.is_array))])


@BOTH
def test_a_linear_field_gives_its_gaussian(options):
    flow = CNF(linear, 2, **options)
    assert_allclose(flow.log_prob(POINTS.reshape(2, 4, 2)), gaussian(POINTS).reshape(2, 4), **CLOSE)
    x, log_prob = flow.sample_and_log_prob(8, key=KEY)
    assert_allclose(log_prob, gaussian(x), **CLOSE)
    assert_allclose(flow.sample(8, key=KEY), x, **CLOSE)
    assert_allclose(flow.forward(POINTS), POINTS @ expm(A).T, **CLOSE)
    assert_allclose(flow.trajectory(POINTS, [0, 0.5, 1]), [POINTS @ expm(A * t**2).T for t in (0, 0.5, 1)], **CLOSE)
    assert_allclose(flow.trajectory(POINTS, [1, 0.5, 0])[-1], POINTS @ expm(-A).T, **CLOSE)


def test_a_mean_and_a_scale_change_only_the_units():
    mean, scale = np.array([300, 0.02]), np.array([40, 0.001])
    flow = CNF(linear, 2, mean=mean, scale=scale).with_options(**FIXED)
    points, log_volume = mean + scale * POINTS, np.log(scale).sum()
    assert_allclose(flow.log_prob(points), gaussian(POINTS) - log_volume, **CLOSE)
    x, log_prob = flow.sample_and_log_prob(8, key=KEY)
    assert_allclose(log_prob, gaussian((x - mean) / scale) - log_volume, **CLOSE)
    assert_allclose(flow.inverse(points), POINTS @ expm(-A).T, **CLOSE)
    for moved in flow.forward(POINTS), flow.trajectory(points, [0, 0.5, 1])[-1]:
        assert_allclose((moved - mean) / scale, POINTS @ expm(A).T, **CLOSE)
    assert_allclose(flow.velocity(0.5, points) / scale, POINTS @ A.T, **CLOSE)
    assert_allclose(flow_matching_loss(flow, points, KEY), flow_matching_loss(CNF(linear, 2), POINTS, KEY), **CLOSE)
    assert not any(map(eqx.is_array, jax.tree.leaves(flow)))  # so no optimizer moves them


def test_a_fixed_step_longer_than_the_span_is_one_step():
    flow = CNF(lambda t, x: x, 2, solver=dn.ode.Euler(), controller=dn.ode.ConstantStep(), dt0=1e5)
    assert_allclose(flow.forward(POINTS), 2 * POINTS)


def test_a_weight_of_zero_may_be_an_array():
    loss = functools.partial(likelihood_loss, CNF(linear, 2, **FIXED), kinetic=np.float32(0), with_metrics=True)
    assert "kinetic" not in jax.eval_shape(loss, POINTS, KEY)[1]


def test_conditions_for_each_point_or_for_all():
    flow, shifts = CNF(linear, 2), POINTS[::-1]
    assert_allclose(flow.log_prob(POINTS, condition=shifts), gaussian(POINTS, shifts), **CLOSE)
    assert_allclose(flow.log_prob(POINTS, condition=shifts[0]), gaussian(POINTS, shifts[0]), **CLOSE)
    assert_allclose(flow.log_prob(POINTS[0], condition=shifts[0]), gaussian(POINTS[0], shifts[0]), **CLOSE)


def test_a_stiff_solver_and_the_score(x64):
    score = jax.jit(jax.grad(CNF(linear, 2, solver=dn.ode.Rodas5P()).log_prob))(POINTS[0].astype(float))
    assert_allclose(score, -np.linalg.solve(expm(A) @ expm(A).T, POINTS[0]), atol=1e-3)


@pytest.mark.parametrize("make", [potential_flow, lambda: CNF(with_doubled_weights(MLPField(2, 8, 2, key=KEY)), 2)])
def test_the_density_integrates_to_one_and_the_maps_invert(make):
    flow, axis = make(), np.arange(-12, 12.1, 0.2, dtype=np.float32)
    assert np.exp(flow.log_prob(np.stack(np.meshgrid(axis, axis), -1))).sum() * 0.2**2 == pytest.approx(1, abs=1e-3)
    assert np.abs(flow.forward(POINTS) - POINTS).max() > 0.1
    assert_allclose(flow.inverse(flow.forward(POINTS)), POINTS, **CLOSE)


def test_a_point_does_not_depend_on_the_others():
    flow, others = potential_flow(), np.concatenate([POINTS[:1], 30 * POINTS[1:]])
    assert flow.log_prob(others)[0] == flow.log_prob(POINTS)[0]


@pytest.mark.parametrize(("depth", "activation"), [(1, jnp.tanh), (2, jax.nn.softplus), (4, jax.nn.silu)])
def test_the_fast_laplacian_is_the_hessians_trace(depth, activation, x64):
    potential = with_doubled_weights(MLPPotential(5, 7, depth, key=KEY, activation=activation, condition_dim=2))
    x, condition = jax.random.normal(KEY, (5,)), jnp.array([0.3, -1])
    gradient, laplacian = eqx.filter_jit(potential.gradient_and_laplacian)(0.4, x, condition)
    assert_allclose(gradient, jax.jit(jax.grad(lambda x: potential(0.4, x, condition)))(x), rtol=1e-11)
    assert_allclose(laplacian, np.trace(jax.jit(jax.hessian(lambda x: potential(0.4, x, condition)))(x)), rtol=1e-11)


def test_hutchinsons_estimate_is_unbiased():
    flow = CNF(linear, 2, divergence="hutchinson")
    estimates = np.asarray(flow.log_prob(np.tile(POINTS[0], (4000, 1)), key=KEY))
    assert estimates.std() == pytest.approx(abs(A[0, 1] + A[1, 0]), rel=0.01)
    assert abs(estimates.mean() - gaussian(POINTS[0])) < 4 * estimates.std() / 4000**0.5


def test_the_adjoints_and_fixed_steps_agree_on_the_gradient():
    gradient = eqx.filter_jit(eqx.filter_grad(likelihood_loss))
    ways = ({}, {"adjoint": dn.ode.BacksolveAdjoint()}, FIXED)
    first, *others = (flat(gradient(potential_flow(**options), POINTS, KEY)) for options in ways)
    for other in others:
        assert_allclose(other, first, atol=1e-3 * np.abs(first).max())


def test_the_penalties_of_a_uniform_stretch():
    loss, metrics = likelihood_loss(CNF(lambda t, x: x / 2, 2), POINTS, KEY, kinetic=0.1, jacobian=3, with_metrics=True)
    kinetic = np.mean(np.sum(POINTS**2, 1)) * (1 - np.exp(-1)) / 4
    assert_allclose([metrics["kinetic"], metrics["jacobian"]], [kinetic, 0.5], **CLOSE)
    assert_allclose(loss, -multivariate_normal(cov=np.e * np.eye(2)).logpdf(POINTS).mean() + 0.1 * kinetic + 1.5, 1e-4)
    assert metrics["num_evaluations"] >= 7


@pytest.mark.parametrize(
    "potential",
    [
        MLPPotential(2, 4, 2, key=KEY, activation=jax.nn.relu),
        MLPPotential(2, 4, 2, key=KEY, activation=jax.nn.elu),
        lambda t, x: jnp.sum(jnp.abs(x)),
        lambda t, x: jnp.max(x),
        lambda t, x: jnp.sum(jnp.clip(x, -1, 1) ** 2),
        lambda t, x: jax.lax.scan(lambda h, _: (jnp.maximum(h, 0) + 1, None), x, length=2)[0].sum(),
    ],
)
def test_a_kink_is_warned_of_before_training(potential):
    with pytest.warns(dn.DensorWarning, match="not smooth.*softplus"):
        CNF(GradientField(potential), 2)


@pytest.mark.parametrize(
    "potential",
    [
        MLPPotential(2, 4, 1, key=KEY, activation=jax.nn.relu, condition_dim=1),
        lambda t, x, c=None: c.sum() * jnp.abs(x).sum(),
        lambda t, x, c=None: x @ x if c is None else jnp.abs(x - c).sum(),
    ],
)
def test_a_kink_in_a_conditional_potential_is_warned_of_at_its_first_use(potential):
    flow = CNF(GradientField(potential), 2)
    with pytest.warns(dn.DensorWarning, match="not smooth"):
        jax.eval_shape(lambda: flow_matching_loss(flow, (POINTS, POINTS[:, :1]), KEY))


@pytest.mark.parametrize(
    "potential",
    [
        *(MLPPotential(2, 4, 2, key=KEY, activation=f) for f in (jax.nn.softplus, jax.nn.gelu, jax.nn.silu, jnp.tanh)),
        lambda t, x: jax.nn.logsumexp(x),
        lambda t, x: jax.nn.relu(t - 0.5) * jnp.sum(jax.nn.softmax(x) * x),
    ],
)
def test_a_smooth_potential_gives_no_warning(potential):
    assert CNF(GradientField(potential), 2).dim == 2  # a warning would be an error here


class Root(eqx.Module):
    """A field that is not finite where the first coordinate is above 5."""

    rate: jax.Array

    def __call__(self, t, x):
        return self.rate * jnp.sqrt(5 - x[0]) * jnp.ones(2)


@BOTH
def test_a_failed_solve_names_its_sample_and_is_a_skipped_step(options):
    flow, bad = CNF(Root(jnp.array(0.1)), 2, **options), POINTS.copy()
    bad[3, 0] = 9
    with pytest.raises(dn.SolveError, match=r"(?s)member 3.*not finite"):
        flow.log_prob(bad)
    assert np.flatnonzero(np.isnan(flow.with_options(throw=False).log_prob(bad))).tolist() == [3]
    with pytest.warns(dn.DensorWarning, match="(?s)1 of 3 steps.*member 3.*not finite"):
        run = dn.train.fit(
            likelihood_loss,
            flow,
            lambda n: bad if n == 1 else POINTS,
            optax.sgd(0.01),
            key=KEY,
            steps=3,
            devices=or_one(2),
        )
    assert run.skipped.tolist() == [False, True, False]
    assert np.isfinite(run.model.field.rate)


def test_a_trap_on_a_kink_ends():
    with pytest.warns(dn.DensorWarning, match="not smooth"):
        flow = CNF(GradientField(lambda t, x: 9 * jnp.sum(jnp.abs(x))), 2, rtol=1e-7, atol=1e-9)
    with pytest.raises(dn.SolveError, match="DISCONTINUOUS"):
        flow.forward(POINTS)


@on_cpu()
def test_likelihood_training_on_four_devices_matches_one():
    loss = functools.partial(likelihood_loss, with_metrics=True)
    options = {"key": KEY, "steps": 5, "has_aux": True}
    one, four = (dn.train.fit(loss, potential_flow(), POINTS, optax.sgd(0.02), devices=n, **options) for n in (1, 4))
    assert_allclose(flat(four.model), flat(one.model), atol=1e-4)
    assert one.losses[-1] < one.losses[0]
    assert (one.metrics["num_evaluations"] >= 7).all()


@pytest.mark.parametrize("pairing", [None, 0.05])
def test_flow_matching_learns_a_gaussian(pairing):
    data = (np.array([2, -1]) + 0.5 * np.random.default_rng(0).standard_normal((4000, 2))).astype(np.float32)
    loss, optimizer = (
        functools.partial(flow_matching_loss, pairing=pairing),
        optax.adam(optax.linear_schedule(0.02, 0, 600)),
    )
    run = dn.train.fit(
        loss, CNF(MLPField(2, 16, 2, key=KEY), 2), data, optimizer, key=KEY, steps=600, batch_size=64, devices=1
    )
    entropy = np.log(2 * np.pi * np.e * 0.25)
    assert -run.model.log_prob(data).mean() < entropy + 0.15  # the untrained flow is 3 nats above
    # Independent pairs leave the paths' variance, which for a scale of s is pi s / 2 in each dimension.
    assert (
        run.losses[-100:].mean() == pytest.approx(np.pi / 2, rel=0.1)
        if pairing is None
        else run.losses[-100:].mean() < 0.8
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: CNF(linear, 2).log_prob(np.zeros((4, 3))), ValueError, r"`x` has shape \(4, 3\).*dimension, 2"),
        (lambda: CNF(linear, 2).log_prob([[0, 0], [np.nan, 0]]), ValueError, r"`x\[1, 0\]` is nan"),
        (lambda: CNF(linear, 2).forward(POINTS, condition=np.nan), ValueError, "`condition` is nan"),
        (lambda: likelihood_loss(CNF(linear, 3), POINTS, KEY), ValueError, "`batch` has shape"),
        (lambda: likelihood_loss(CNF(linear, 2), POINTS, KEY, kinetic=-1), ValueError, "`kinetic`"),
        (lambda: flow_matching_loss(CNF(linear, 2), (POINTS, POINTS), KEY, pairing=1), ValueError, "`pairing`"),
        (lambda: CNF(linear, 2, divergence="hutchinson").log_prob(POINTS), ValueError, "`key` is needed"),
        (lambda: CNF(linear, 2, divergence="trace"), ValueError, "`divergence`"),
        (lambda: CNF(linear, 2, scale=[1, 0]), ValueError, "`scale` must be above 0, but is 0 on axis 1"),
        (lambda: CNF(linear, 2, mean=POINTS), ValueError, "`mean` must be a number or one for each of 2 axes"),
        (lambda: CNF(linear, 2, mean=np.nan), ValueError, "`mean` must be finite"),
        (lambda: CNF(linear, 2, scale=None), TypeError, "`scale` must be real"),
        (lambda: jax.jit(lambda s: CNF(linear, 2, scale=s).dim)(1.0), TypeError, "`scale` is fixed"),
        (lambda: flow_matching_loss(CNF(linear, 2), {"a": POINTS}, KEY), TypeError, "as_matrix"),
        (lambda: CNF(linear, 2, tol=1), TypeError, "`tol` is not an option"),
        (lambda: CNF(lambda t, x: x[:1], 2).log_prob(POINTS), ValueError, "`field` must return"),
        (lambda: CNF(GradientField(linear), 2).log_prob(POINTS), ValueError, "`potential` must return a scalar"),
        (lambda: CNF(MLPField(2, 4, 1, key=KEY), 2).log_prob(POINTS, condition=1.0), ValueError, "`condition_dim`"),
        (lambda: CNF(linear, 2).integrals(POINTS, conditon=1), TypeError, "`conditon` is not an option"),
        (lambda: CNF(MLPField(3, 4, 1, key=KEY), 2).log_prob(POINTS), ValueError, "network's `dim` is 3"),
        (lambda: MLPField(2, 4, 0, key=KEY), ValueError, "`depth`"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@BOTH
def test_a_kink_is_warned_of_again_when_likelihood_training_starts(options):
    with pytest.warns(dn.DensorWarning, match="not smooth"):
        flow = CNF(GradientField(MLPPotential(2, 4, 2, key=KEY, activation=jax.nn.relu)), 2, **options)
    with pytest.warns(dn.DensorWarning, match="ReLU.*training by likelihood will exploit that"):
        eqx.filter_eval_shape(eqx.filter_grad(likelihood_loss), flow, POINTS, KEY)


@pytest.mark.parametrize(
    "activation", [jax.nn.softplus, jax.nn.gelu, jax.nn.relu, jnp.tanh, functools.partial(pow, exp=2)]
)
def test_a_network_can_be_pickled(activation):
    field = MLPField(2, 4, 1, key=KEY, activation=activation)
    assert_allclose(pickle.loads(pickle.dumps(field))(0.5, POINTS[0]), field(0.5, POINTS[0]), rtol=0)


def test_a_flow_can_start_as_the_identity_and_has_the_right_gradient_there():
    potential = MLPPotential(2, 8, 2, key=KEY, start_at_zero=True)
    assert not np.any(jax.grad(potential, 1)(0.5, POINTS[0]))
    flow = CNF(with_doubled_weights(MLPField(2, 8, 2, key=KEY, start_at_zero=True)), 2)
    assert_allclose(flow.forward(POINTS), POINTS, atol=1e-7)
    gradient = eqx.filter_jit(eqx.filter_grad(likelihood_loss))
    found, wanted = (flat(gradient(each, POINTS, KEY)) for each in (flow, flow.with_options(**FIXED)))
    assert_allclose(found, wanted, atol=1e-4 * np.linalg.norm(wanted))
