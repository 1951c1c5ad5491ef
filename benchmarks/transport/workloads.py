"""Pairs of measures in the unit cube, in float32."""

from typing import NamedTuple

import numpy as np

from densor.transport import Cloud, Grid


class Workload(NamedTuple):
    name: str
    a: np.ndarray  # points of equal weight, or a density of mass 1
    b: np.ndarray
    epsilon: float

    @property
    def on_grid(self) -> bool:
        return self.a.ndim == 3


def as_measure(array: np.ndarray) -> Cloud | Grid:
    return Grid(array, 1 / len(array)) if array.ndim == 3 else Cloud(array)


def clouds(count: int, epsilon: float) -> Workload:
    """Return points in the whole cube, and points in a thick spherical shell."""
    rng = np.random.default_rng(0)
    directions = rng.normal(size=(count, 3))
    shell = 0.5 + directions / np.linalg.norm(directions, axis=1, keepdims=True) * rng.uniform(0.3, 0.5, (count, 1))
    return Workload(f"clouds of {count:,}", rng.random((count, 3), np.float32), shell.astype(np.float32), epsilon)


def grids(size: int, epsilon: float) -> Workload:
    """Return a density of two blobs and that of a shell, each on a faint uniform background."""
    axes = np.meshgrid(*[np.arange(size, dtype=np.float32) / size] * 3, indexing="ij", sparse=True)

    def bump(centre: tuple[float, ...], radius: float, width: float) -> np.ndarray:
        distance = np.sqrt(sum((x - c) ** 2 for x, c in zip(axes, centre, strict=True)))
        return np.exp(-0.5 * ((distance - radius) / width) ** 2) + 1e-4

    a, b = bump((0.3, 0.3, 0.4), 0, 0.12) + bump((0.7, 0.6, 0.6), 0, 0.08), bump((0.5, 0.5, 0.5), 0.3, 0.05)
    return Workload(f"grids of {size}^3", a / a.sum(), b / b.sum(), epsilon)
