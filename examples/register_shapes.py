"""Bend an ellipse onto a flower: a kernel inside an ODE inside a Sinkhorn divergence, trained on four devices.

The points move along a velocity field that is a sum of Gaussians. Each Gaussian has a fixed centre and a trainable
vector, its momentum. The loss compares the two shapes as clouds, so it needs no correspondence between their points.
The velocity is smooth, so the resulting map never tears or folds the plane.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from _shared import options, save
from matplotlib.figure import Figure
from scipy.stats import qmc

import densor as dn
from densor.transport import Cloud

gaussian_sum = dn.define("""
def gaussian_sum(float(N, D) x, float(M, D) centres, float(M, D) momenta, float width) -> (v) {
    distance2(i, j) +=! pow(x(i, c) - centres(j, c), 2)
    v(i, d) +=! exp(-distance2(i, j) / (2 * width * width)) * momenta(j, d)
}""")


def lattice(side):
    """Return the points of a square lattice that has `side` points along each edge."""
    axis = np.linspace(-1.3, 1.3, side)
    return np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)


CENTRES, WIDTH = lattice(14), 0.2


def velocity(t, x, momenta):
    return gaussian_sum(x, CENTRES, momenta, WIDTH)


def deform(momenta, points):
    """Move the points along the velocity field for one unit of time."""
    return dn.ode.solve(velocity, points, 0.0, 1.0, momenta, rtol=1e-3, atol=1e-3).y1


def loss(momenta, batch, key):
    source, target = batch  # Each device gets its own shard of both shapes.
    mismatch = dn.transport.divergence(Cloud(deform(momenta, source)), Cloud(target), epsilon=0.005, tol=1e-2)
    roughness = jnp.vdot(momenta, velocity(0, CENTRES, momenta))  # This is the field's squared kernel norm.
    return mismatch + 3e-4 * roughness


def shapes(count):
    """Return `count` points in an ellipse, and as many in a flower.

    Any run of consecutive points of a Halton sequence is evenly spread, so each device's shard covers the whole shape.
    """
    points = 2.4 * qmc.Halton(2, scramble=False).random(4 * count) - 1.2
    x, y = points.T
    ellipse, flower = np.hypot(x, y / 0.7) < 1, np.hypot(x, y) < 0.85 + 0.3 * np.sin(5 * np.arctan2(y, x))
    return points[ellipse][:count], points[flower][:count]


def draw(target, start, end, run):
    figure = Figure(figsize=(12, 4), layout="constrained")
    before, after, curve = figure.subplots(1, 3)
    colours = np.arctan2(*start[: len(target)].T)
    for ax, points, title in (before, start, "before"), (after, end, "after"):
        shape, mesh = points[: len(target)], points[len(target) :].reshape(105, 105, 2)
        for lines in mesh[::4], mesh.swapaxes(0, 1)[::4]:
            ax.plot(*lines.T, color="0.3", linewidth=0.4)
        ax.scatter(*target.T, s=8e4 / len(target), color="0.85", linewidths=0)
        ax.scatter(*shape.T, s=1.5e4 / len(target), c=colours, cmap="hsv", linewidths=0)
        ax.set(title=f"{title}, with the target in grey", aspect=1, xlim=(-1.45, 1.45), ylim=(-1.45, 1.45))
        ax.set_axis_off()
    dn.plot.losses(run, ax=curve)
    return figure


def main(small):
    count, steps = (800, 40) if small else (4000, 120)
    source, target = shapes(count)
    optimizer = optax.adam(optax.cosine_decay_schedule(0.03, steps))
    run = dn.train.fit(loss, jnp.zeros(CENTRES.shape), (source, target), optimizer, key=jax.random.key(0), steps=steps)
    print(run)
    start = np.concatenate([source, lattice(105)])  # A mesh is deformed too, to show the map.
    end = np.asarray(deform(run.model, start))
    save(draw(target, start, end, run), "build/register_shapes.png")
    return source, target, end[:count], run


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    main(**options())
