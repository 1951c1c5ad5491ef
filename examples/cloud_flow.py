"""Move a cloud of points onto a spiral, by gradient descent on the Sinkhorn divergence."""

import time

import jax
import numpy as np
from _shared import options, save
from matplotlib.figure import Figure

from densor.transport import Cloud, divergence


def shapes(count):
    """Return `count` random points in a square, and as many on a spiral beside it."""
    rng = np.random.default_rng(0)
    radius = np.sqrt(rng.uniform(0.02, 1, (count, 1)))
    spiral = 0.5 * radius * np.hstack([np.cos(12 * radius), np.sin(12 * radius)]) + rng.normal(0, 0.012, (count, 2))
    return rng.uniform(-1.1, -0.6, (count, 2)), spiral


def flow(points, target, steps, epsilon):
    """Run gradient descent. Return the points before each step and at the end, and their divergences from `target`."""

    def loss(x, init):
        return divergence(Cloud(x), Cloud(target), epsilon=epsilon, tol=1e-2, init=init, return_info=True)

    @jax.jit
    def step(x, init):
        (value, info), grad = jax.value_and_grad(loss, has_aux=True)(x, init)
        # Each point has mass 1 / N and the cost is a squared distance, so a step size of N / 2 would move the points
        # all the way to the target. This step moves them 40% of the way.
        return x - 0.2 * len(x) * grad, value, info

    path, values, info = [], [], None
    for _ in range(steps + 1):
        path.append(np.asarray(points))
        points, value, info = step(points, info)  # Each step's solves start from those of the step before.
        values.append(float(value))
    return path, values


def draw(path, values, target):
    figure = Figure(figsize=(13, 3.6), layout="constrained")
    colours = np.arctan2(*(path[0] - path[0].mean(0)).T)
    for ax, n in zip(figure.subplots(1, 4, sharex=True, sharey=True), (0, 2, 5, len(path) - 1), strict=True):
        ax.scatter(*target.T, s=1, color="0.8", linewidths=0)
        ax.scatter(*path[n].T, s=1, c=colours, cmap="hsv", linewidths=0)
        ax.set(title=f"step {n}: divergence {values[n]:.1e}", aspect=1, xticks=[], yticks=[])
    return figure


def main(small):
    points, target = shapes(1000 if small else 5000)
    start = time.perf_counter()
    path, values = flow(points, target, steps=12, epsilon=1e-3)
    print(f"The divergence fell from {values[0]:.2g} to {values[-1]:.2g} in {time.perf_counter() - start:.1f} s.")
    save(draw(path, values, target), "build/cloud_flow.png")
    return path[-1], target


if __name__ == "__main__":
    main(**options())
