"""Time a potential flow's gradient against Diffrax, and measure how well flows learn eight Gaussians."""

import functools
import time
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import densor as dn
from benchmarks.measure import best_times, duration, error, header, in_new_process, ratio, row, time_once

STEPS = 8
MAX_ADAPTIVE_STEPS = 8  # Diffrax's bound and number of checkpoints. The column of differences shows that it is enough.
BEST_LOSS = 2.832  # the entropy of the eight Gaussians, in nats
TIME_LIMIT = 290  # seconds for one training run
FIXED = {"controller": dn.ode.ConstantStep(), "dt0": 1 / STEPS}


def potential_flow(dim, **options):
    return dn.flows.CNF(
        dn.flows.GradientField(dn.flows.MLPPotential(dim, 64, 2, key=jax.random.key(0))), dim, **options
    )


def by_densor(flow, x):
    return -jnp.mean(flow.log_prob(x))


def with_trace_of_jacobian(t, y, field):
    """Return one point's velocity and its divergence, which is computed in the usual way, by forward mode."""
    jacobian, velocity = jax.jacfwd(lambda x: (field(t, x),) * 2, has_aux=True)(y[0])
    return velocity, jnp.trace(jacobian)


def with_densors_laplacian(t, y, field):
    """Return the same from densor's formula for this network, so that the two libraries differ only in the solver."""
    gradient, laplacian = field.potential.gradient_and_laplacian(t, y[0])
    return -gradient, -laplacian


def by_diffrax(flow, x, point=with_trace_of_jacobian, adaptive=False):
    """Return the same loss from Diffrax, with a checkpoint for every step so that no step is computed twice.

    With fixed steps the batch is one solve. With adaptive steps each point has its own, as it does in densor.
    """
    import diffrax

    def solve(field, x, dt0, steps, **options):
        problem = diffrax.ODETerm(field), diffrax.Tsit5(), 1, 0, dt0, (x, jnp.zeros(x.shape[:-1])), flow.field
        adjoint = diffrax.RecursiveCheckpointAdjoint(checkpoints=steps)
        return diffrax.diffeqsolve(*problem, adjoint=adjoint, max_steps=steps, throw=False, **options).ys

    def solve_adaptively(x):
        return solve(point, x, None, MAX_ADAPTIVE_STEPS, stepsize_controller=diffrax.PIDController(1e-5, 1e-5))

    if adaptive:
        z, change = jax.vmap(solve_adaptively, out_axes=1)(x)
    else:
        z, change = solve(jax.vmap(point, (None, 0, None)), x, -1 / STEPS, STEPS)
    return -jnp.mean(jax.scipy.stats.norm.logpdf(z).sum(-1) + change)


def _gradient(loss, dim, **options):
    x = jax.random.normal(jax.random.key(1), (512, dim))
    return functools.partial(eqx.filter_jit(eqx.filter_grad(loss)), potential_flow(dim, **options), x)


def _first_call(loss):
    import diffrax  # noqa: F401  Imports are not timed.

    return time_once(_gradient(loss, 2, **FIXED))


def against_diffrax():
    header("gradient", "densor", "Diffrax", "speed-up", "Diffrax with densor's Laplacian", "speed-up", "difference")
    points = with_trace_of_jacobian, with_densors_laplacian

    def beside_peers(ours, *peers):
        return duration(ours), *(cell for theirs in peers for cell in (duration(theirs), ratio(theirs / ours)))

    for name, dim, adaptive in [
        ("2 dimensions", 2, False),
        ("32 dimensions", 32, False),
        ("2 dimensions, adaptive steps", 2, True),
    ]:
        losses = by_densor, *(functools.partial(by_diffrax, point=point, adaptive=adaptive) for point in points)
        calls = [_gradient(loss, dim, **({} if adaptive else FIXED)) for loss in losses]
        times = best_times(calls)
        ours, *peers = (np.concatenate([np.ravel(x) for x in jax.tree.leaves(call())]) for call in calls)
        row(name, *beside_peers(*times), f"{max(error(ours, theirs) for theirs in peers):.0e}")
    losses = by_densor, *(functools.partial(by_diffrax, point=point) for point in points)
    row("first call, 2 dimensions", *beside_peers(*(in_new_process(_first_call, loss) for loss in losses)), "")


def eight_gaussians(seed, count):
    rng = np.random.default_rng(seed)
    angles = rng.integers(8, size=count) * np.pi / 4
    centres = 2.828 * np.column_stack([np.cos(angles), np.sin(angles)])
    return (centres + 0.3536 * rng.standard_normal((count, 2))).astype(np.float32)


def _train(loss, flow, steps, rate, batch_size):
    """Train for at most `TIME_LIMIT`, and return the run and its time, which includes compilation."""
    start = time.perf_counter()

    def stop_when_late(run):
        if time.perf_counter() - start > TIME_LIMIT:
            raise StopIteration

    optimizer = optax.chain(optax.clip_by_global_norm(5), optax.adam(optax.cosine_decay_schedule(rate, steps), b2=0.99))
    options = {"steps": steps, "batch_size": batch_size, "callback": stop_when_late, "progress": False}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dn.DensorWarning)  # The table counts the skipped steps.
        run = dn.train.fit(loss, flow, eight_gaussians(0, 200_000), optimizer, key=jax.random.key(0), **options)
    return run, time.perf_counter() - start


def _report(name, run, seconds):
    # The test uses adaptive steps, since a flow that is trained with fixed ones could learn to exploit their error.
    gap = by_densor(dn.flows.CNF(run.model.field, 2), eight_gaussians(1, 50_000)) - BEST_LOSS
    finite = all(np.isfinite(x).all() for x in jax.tree.leaves(eqx.filter(run.model, eqx.is_array)))
    row(name, str(run.step), str(run.skipped.sum()), duration(seconds), f"{gap:.3f}" if finite else "NaN")


def learning():
    header("flow and loss", "steps", "skipped", "time", "nats above the best")
    free = dn.flows.CNF(dn.flows.MLPField(2, 64, 3, key=jax.random.key(0)), 2)
    _report("`MLPField`, flow matching", *_train(dn.flows.flow_matching_loss, free, 20_000, 1e-2, 256))
    potential = potential_flow(2, **FIXED)
    _report("potential, likelihood", *_train(dn.flows.likelihood_loss, potential, 3000, 2e-2, 128))


def endurance():
    """Check that a long training run with adaptive steps ends with no NaN, for each adjoint."""
    header("flow and loss", "steps", "skipped", "time", "nats above the best")
    for adjoint in (dn.ode.CheckpointAdjoint(), dn.ode.BacksolveAdjoint()):
        flow = potential_flow(2, adjoint=adjoint, rtol=1e-4, atol=1e-4)
        name = f"potential, adaptive steps, `{type(adjoint).__name__}`"
        _report(name, *_train(dn.flows.likelihood_loss, flow, 2000, 1e-2, 16))
