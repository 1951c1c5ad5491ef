"""The reference: plain Sinkhorn on the whole cost matrix, in NumPy and float64, with the primal cost."""

from typing import NamedTuple

import numpy as np
from scipy.special import kl_div


class Dense(NamedTuple):
    cost: float
    plan: np.ndarray
    f: np.ndarray
    g: np.ndarray


def solve(x, a, y, b, epsilon, rho=None):
    if rho is None:
        a, b = a / a.sum(), b / b.sum()
    squares = np.sum((x[:, None] - y) ** 2, axis=-1)
    gibbs, power, v = np.exp(-squares / epsilon), 1 if rho is None else rho / (rho + epsilon), np.ones(len(y))
    for _ in range(100_000):
        u = (gibbs @ (b * v)) ** -power
        v, before = ((a * u) @ gibbs) ** -power, v
        if np.max(np.abs(v / before - 1)) < 1e-14:
            break
    plan, f, g = np.outer(a * u, b * v) * gibbs, epsilon * np.log(u), epsilon * np.log(v)
    cost = np.sum(plan * squares) + epsilon * kl_div(plan, np.outer(a, b)).sum()
    if rho is not None:
        return Dense(cost + rho * (kl_div(plan.sum(1), a).sum() + kl_div(plan.sum(0), b).sum()), plan, f, g)
    excess = (a @ f - b @ g) / 2
    return Dense(cost, plan, f - excess, g + excess)


def clouds(n=7, m=5, seed=0):
    """Points and weights for two clouds. The second weight of each is 0."""
    rng = np.random.default_rng(seed)
    a, b = rng.uniform(0.5, 1.5, n) / n, rng.uniform(0.5, 2, m) / m
    a[1] = b[1] = 0
    return rng.random((n, 2)), a, rng.random((m, 2)) + 0.3, b


def cells(shape, spacing=1.0, origin=0.0):
    return np.indices(shape).reshape(len(shape), -1).T * np.asarray(spacing) + origin
