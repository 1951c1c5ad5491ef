"""Gaussian-process regression on 100,000 points, by conjugate gradients.

The covariance matrix would take 40 GB. Conjugate gradients need only its products with vectors, and each product is one
call of a kernel that stores no matrix. The points are sorted in space, so the kernel skips the pairs whose covariance
underflows to 0. The data are noisy samples of a known surface.
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
from _shared import options, save
from matplotlib.figure import Figure
from scipy.spatial import KDTree

import densor as dn

NOISE = 0.3  # the standard deviation of the measurements
TOLERANCE = 1e-3  # the greatest relative residual of the linear system


def covariance(x, y, length):
    return jnp.exp(-jnp.sum((x - y) ** 2) / (2 * length**2))


times_covariance = dn.map_reduce(lambda x, y, b, length: covariance(x, y, length) * b, "i, j, j, _ -> i")


@jax.jit
def fit(points, values, length):
    """Solve `(K + NOISE**2 I) weights = values`. Return the weights and the relative residual."""

    def system(b):
        return times_covariance(points, points, b, length) + NOISE**2 * b

    weights, _ = jax.scipy.sparse.linalg.cg(system, values, tol=TOLERANCE / 2, maxiter=1000)
    return weights, jnp.linalg.norm(system(weights) - values) / jnp.linalg.norm(values)


def surface(points):
    """Return ripples that get closer together away from the origin."""
    return np.sin(25 * np.sum(points**2, axis=-1)) * np.cos(9 * points[..., 0])


def in_spatial_order(points):
    return points[KDTree(points).indices]


def draw(points, values, queries, mean):
    figure = Figure(figsize=(13, 4.2), layout="constrained")
    panels = {
        "the data": (points, values),
        "the posterior mean": (queries, mean),
        "its error": (queries, mean - surface(queries)),
    }
    for ax, (title, (at, colours)) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        dots = ax.scatter(*at.T, c=colours, s=1e5 / len(at), cmap="RdBu", vmin=-1.5, vmax=1.5, linewidths=0)
        ax.set(title=title, aspect="equal", xlim=(0, 1), ylim=(0, 1))
    figure.colorbar(dots)
    return figure


def main(small):
    count, length = (2000, 0.04) if small else (100_000, 0.012)
    rng = np.random.default_rng(0)
    points, queries = (in_spatial_order(rng.random((count, 2), np.float32)) for _ in range(2))
    values = surface(points) + NOISE * rng.standard_normal(count, np.float32)
    start = time.perf_counter()
    weights, residual = fit(points, values, length)
    if not residual < TOLERANCE:  # JAX's solver does not say whether it has converged.
        raise RuntimeError(f"Conjugate gradients stopped at a relative residual of {residual:.1e}.")
    print(f"Solved for {count:,} weights in {time.perf_counter() - start:.1f} s, to a residual of {residual:.1e}.")
    mean = np.asarray(times_covariance(queries, points, weights, length))
    print(f"The noise is {NOISE}, and the error of the posterior mean is {np.std(mean - surface(queries)):.3f}.")
    save(draw(points, values, queries, mean), "build/gaussian_process.png")
    return points, values, length, queries, mean


if __name__ == "__main__":
    main(**options())
