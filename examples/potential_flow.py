"""Train a continuous normalizing flow on a mixture of eight Gaussians, and draw its density, field and samples.

The flow's velocity is the gradient of a scalar potential, which is a small neural network.
"""

import functools

import jax
import numpy as np
import optax
from _shared import options, save
from matplotlib.figure import Figure

import densor as dn


def eight_gaussians(count):
    """Return `count` draws from eight Gaussians that are evenly spaced on a circle."""
    rng = np.random.default_rng(0)
    angles = rng.integers(8, size=count) * np.pi / 4
    centres = 2.828 * np.column_stack([np.cos(angles), np.sin(angles)])
    return (centres + 0.3536 * rng.standard_normal((count, 2))).astype(np.float32)


def train(steps):
    field = dn.flows.GradientField(dn.flows.MLPPotential(2, 64, 2, key=jax.random.key(0)))
    # Training is fastest with fixed ODE steps. The penalty on kinetic energy keeps the paths simple enough that eight
    # steps suffice.
    flow = dn.flows.CNF(field, 2, controller=dn.ode.ConstantStep(), dt0=1 / 8)
    loss = functools.partial(dn.flows.likelihood_loss, kinetic=0.01)
    optimizer = optax.chain(optax.clip_by_global_norm(5), optax.adam(optax.cosine_decay_schedule(2e-2, steps), b2=0.99))
    return dn.train.fit(
        loss, flow, eight_gaussians(100_000), optimizer, key=jax.random.key(1), steps=steps, batch_size=128
    )


def draw(flow, run):
    figure = Figure(figsize=(13, 4.2), layout="constrained")
    density, samples, curve = figure.subplots(1, 3)
    dn.plot.flow(flow, t=0.8, limits=(-4.5, 4.5), ax=density)
    samples.plot(*flow.sample(3000, key=jax.random.key(2)).T, ".", markersize=2)
    samples.set(title="samples", xlim=(-4.5, 4.5), ylim=(-4.5, 4.5), aspect=1)
    dn.plot.losses(run, ax=curve)
    return figure


def main(small):
    run = train(300 if small else 1500)
    # Evaluate with adaptive steps, so that the error of the fixed steps cannot flatter the likelihood.
    flow = run.model.with_options(controller=dn.ode.PIDController(), dt0=None)
    nats = -flow.log_prob(eight_gaussians(10_000)).mean()
    print(f"{nats:.3f} nats, where the best possible is 2.832")
    save(draw(flow, run), "build/potential_flow.png")
    return nats


if __name__ == "__main__":
    main(**options())
