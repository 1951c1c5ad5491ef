"""A potential flow's gradient against Diffrax, and how well flows learn eight Gaussians."""

import functools
import time
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import densor as dn
from benchmarks.measure import best_times, duration, error, header, in_new_process, row, verdict

STEPS, BEST_LOSS, MINUTES = 8, 2.832, 5
FIXED = {"controller": dn.ode.ConstantStep(), "dt0": 1 / STEPS}


def potential_flow(dim, **options):
    return dn.flows.CNF(
        dn.flows.GradientField(dn.flows.MLPPotential(dim, 64, 2, key=jax.random.key(0))), dim, **options
    )


def by_densor(flow, x):
    return -jnp.mean(flow.log_prob(x))


def by_diffrax(flow, x, adaptive=False):
    """With fixed steps the batch is one solve, and there is a checkpoint for each step, so nothing is rerun."""
    import diffrax

    def point(t, y, field):
        jacobian, velocity = jax.jacfwd(lambda x: (field(t, x),) * 2, has_aux=True)(y[0])
        return velocity, jnp.trace(jacobian)

    def solve(field, x, dt0, **options):
        start = x, jnp.zeros(x.shape[:-1])
        return diffrax.diffeqsolve(diffrax.ODETerm(field), diffrax.Tsit5(), 1, 0, dt0, start, flow.field, **options).ys

    if adaptive:
        controller = diffrax.PIDController(1e-5, 1e-5)
        z, change = jax.vmap(lambda x: solve(point, x, None, stepsize_controller=controller, max_steps=64), out_axes=1)(
            x
        )
    else:
        adjoint = diffrax.RecursiveCheckpointAdjoint(checkpoints=STEPS)
        z, change = solve(jax.vmap(point, (None, 0, None)), x, -1 / STEPS, adjoint=adjoint, max_steps=STEPS)
    return -jnp.mean(jax.scipy.stats.norm.logpdf(z).sum(-1) + change)


def _gradient(loss, dim, **options):
    x = jax.random.normal(jax.random.key(1), (512, dim))
    return functools.partial(eqx.filter_jit(eqx.filter_grad(loss)), potential_flow(dim, **options), x)


def first_call(loss, dim):
    import diffrax  # noqa: F401  Imports are not timed.

    call, start = _gradient(loss, dim, **FIXED), time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def against_diffrax():
    header("gradient", "densor", "Diffrax", "speed-up", "target", "difference")
    adaptive = functools.partial(by_diffrax, adaptive=True)
    for name, dim, peer, options, target in [
        ("2 dimensions", 2, by_diffrax, FIXED, 2),
        ("32 dimensions", 32, by_diffrax, FIXED, 3),
        ("2 dimensions, adaptive steps", 2, adaptive, {}, None),
    ]:
        calls = [_gradient(loss, dim, **options) for loss in (by_densor, peer)]
        ours, theirs = best_times(calls, rounds=3)
        found = [np.concatenate([np.ravel(x) for x in jax.tree.leaves(call())]) for call in calls]
        cells = duration(ours), duration(theirs), f"{theirs / ours:.1f}", verdict(theirs / ours, at_least=target)
        row(name, *cells, f"{error(*found):.0e}")
    ours, theirs = (in_new_process(first_call, loss, 2) for loss in (by_densor, by_diffrax))
    row("first call", duration(ours), duration(theirs), f"{theirs / ours:.1f}", verdict(theirs / ours, at_least=2), "")


def eight_gaussians(seed, count):
    rng = np.random.default_rng(seed)
    angles = rng.integers(8, size=count) * np.pi / 4
    centres = 2.828 * np.column_stack([np.cos(angles), np.sin(angles)])
    return (centres + 0.3536 * rng.standard_normal((count, 2))).astype(np.float32)


def _train(loss, flow, steps, rate, batch_size):
    """At most `MINUTES`, with compilation."""
    start = time.perf_counter()

    def stop_when_late(run):
        if time.perf_counter() - start > 60 * MINUTES - 10:
            raise StopIteration

    optimizer = optax.chain(optax.clip_by_global_norm(5), optax.adam(optax.cosine_decay_schedule(rate, steps), b2=0.99))
    options = {"steps": steps, "batch_size": batch_size, "callback": stop_when_late, "progress": False}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dn.DensorWarning)  # skipped steps are counted in the table
        run = dn.train.fit(loss, flow, eight_gaussians(0, 200_000), optimizer, key=jax.random.key(0), **options)
    return run, time.perf_counter() - start


def _report(name, run, seconds, target):
    # Always with adaptive steps, since a flow that is trained with fixed ones could learn to exploit their error.
    gap = by_densor(dn.flows.CNF(run.model.field, 2), eight_gaussians(1, 50_000)) - BEST_LOSS
    finite = all(np.isfinite(x).all() for x in jax.tree.leaves(eqx.filter(run.model, eqx.is_array)))
    cells = str(run.step), str(run.skipped.sum()), duration(seconds), f"{gap:.3f}" if finite else "NaN"
    row(name, *cells, verdict(gap, at_most=target) if target else "ends, with no NaN" + ": MISSED" * (not finite))


def quality():
    header("flow and loss", "steps", "skipped", "time", "nats above the best", "target")
    free = dn.flows.CNF(dn.flows.MLPField(2, 64, 3, key=jax.random.key(0)), 2)
    _report("`MLPField`, flow matching", *_train(dn.flows.flow_matching_loss, free, 20_000, 1e-2, 256), 0.08)
    potential = potential_flow(2, **FIXED)
    _report("potential, likelihood", *_train(dn.flows.likelihood_loss, potential, 3000, 2e-2, 128), 0.15)


def endurance():
    header("flow and loss", "steps", "skipped", "time", "nats above the best", "target")
    for adjoint in (dn.ode.CheckpointAdjoint(), dn.ode.BacksolveAdjoint()):
        flow = potential_flow(2, adjoint=adjoint, rtol=1e-4, atol=1e-4)
        name = f"potential, adaptive steps, `{type(adjoint).__name__}`"
        _report(name, *_train(dn.flows.likelihood_loss, flow, 2000, 1e-2, 16), None)
