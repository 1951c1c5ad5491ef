"""Train a flow along the gradient of a potential on eight Gaussians, and draw its density, field and samples."""

import functools
from pathlib import Path

import jax
import numpy as np
import optax

import densor as dn


def eight_gaussians(count):
    rng = np.random.default_rng(0)
    angles = rng.integers(8, size=count) * np.pi / 4
    centres = 2.828 * np.column_stack([np.cos(angles), np.sin(angles)])
    return (centres + 0.3536 * rng.standard_normal((count, 2))).astype(np.float32)


def train(steps=1500):
    field = dn.flows.GradientField(dn.flows.MLPPotential(2, 64, 2, key=jax.random.key(0)))
    # Fixed steps train fastest. The penalty keeps the paths simple enough for eight of them.
    flow = dn.flows.CNF(field, 2, controller=dn.ode.ConstantStep(), dt0=1 / 8)
    loss = functools.partial(dn.flows.likelihood_loss, kinetic=0.01)
    optimizer = optax.chain(optax.clip_by_global_norm(5), optax.adam(optax.cosine_decay_schedule(2e-2, steps), b2=0.99))
    return dn.train.fit(
        loss, flow, eight_gaussians(100_000), optimizer, key=jax.random.key(1), steps=steps, batch_size=128
    )


def draw(flow, path):
    import matplotlib.pyplot as plt

    axis = np.linspace(-4.5, 4.5, 120, dtype=np.float32)
    grid = np.stack(np.meshgrid(axis, axis), -1)
    figure, (density, field, samples) = plt.subplots(1, 3, figsize=(12, 4.2), layout="constrained")
    density.pcolormesh(axis, axis, np.exp(flow.log_prob(grid)))
    coarse = grid[3::6, 3::6].reshape(-1, 2)
    field.contourf(axis, axis, jax.vmap(jax.vmap(lambda x: flow.field.potential(0.8, x)))(grid), 20, cmap="coolwarm")
    field.quiver(*coarse.T, *jax.vmap(lambda x: flow.field(0.8, x))(coarse).T)
    samples.plot(*flow.sample(3000, key=jax.random.key(2)).T, ".", markersize=2)
    for axes, title in zip(figure.axes, ("density", "potential and field at t = 0.8", "samples"), strict=True):
        axes.set(title=title, xlim=(-4.5, 4.5), ylim=(-4.5, 4.5), aspect="equal")
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path)


if __name__ == "__main__":
    flow = dn.flows.CNF(train().model.field, 2)  # with adaptive steps, whose error is controlled
    print(f"{-flow.log_prob(eight_gaussians(10_000)).mean():.3f} nats, where the best possible is 2.832")
    draw(flow, Path("build/potential_flow.png"))
    print("Saved build/potential_flow.png")
