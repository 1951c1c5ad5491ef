"""A cloud of points flows onto a spiral, by gradient descent on the Sinkhorn divergence."""

import argparse
import time
from pathlib import Path

import jax
import numpy as np
from jax import Array

from densor.transport import Cloud, divergence


def shapes(count: int) -> tuple[np.ndarray, np.ndarray]:
    """A square, and a spiral beside it."""
    rng = np.random.default_rng(0)
    radius = np.sqrt(rng.uniform(0.02, 1, (count, 1)))
    spiral = 0.5 * radius * np.hstack([np.cos(12 * radius), np.sin(12 * radius)]) + rng.normal(0, 0.012, (count, 2))
    return rng.uniform(-1.1, -0.6, (count, 2)), spiral


def flow(points: np.ndarray, target: np.ndarray, steps: int, epsilon: float) -> tuple[list[np.ndarray], list[float]]:
    """The points before each step, and their divergence from the target."""

    @jax.jit
    def step(x: Array) -> tuple[Array, Array]:
        value, slope = jax.value_and_grad(lambda x: divergence(Cloud(x), Cloud(target), epsilon=epsilon, tol=1e-2))(x)
        # A point has mass 1 / N and the cost is a square, so a rate of N / 2 would go all the way.
        return x - 0.2 * len(x) * slope, value

    path, values = [], []
    for _ in range(steps + 1):
        path.append(np.asarray(points))
        points, value = step(points)
        values.append(float(value))
    return path, values


def draw(path: list[np.ndarray], values: list[float], target: np.ndarray, picture: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 3.6), layout="constrained")
    colours = np.arctan2(*(path[0] - path[0].mean(0)).T)
    for ax, n in zip(figure.subplots(1, 4, sharex=True, sharey=True), (0, 2, 5, len(path) - 1), strict=True):
        ax.scatter(*target.T, s=1, color="0.8", linewidths=0)
        ax.scatter(*path[n].T, s=1, c=colours, cmap="hsv", linewidths=0)
        ax.set(title=f"step {n}: divergence {values[n]:.1e}", aspect=1, xticks=[], yticks=[])
    picture.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(picture, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=5000)
    parser.add_argument("--epsilon", type=float, default=1e-3)
    parser.add_argument("--picture", type=Path, default=Path("build/cloud_flow.png"))
    options = parser.parse_args()
    points, target = shapes(options.points)
    start = time.perf_counter()
    path, values = flow(points, target, 20, options.epsilon)
    print(f"The divergence fell from {values[0]:.2g} to {values[-1]:.2g} in {time.perf_counter() - start:.1f} s.")
    draw(path, values, target, options.picture)
    print(f"Saved {options.picture}")


if __name__ == "__main__":
    main()
