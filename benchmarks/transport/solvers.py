"""The Sinkhorn solvers of densor, OTT-JAX, POT and GeomLoss behind one interface.

Each function takes a workload and a setting, and returns a call that gives the entropic cost in densor's convention.
"""

import functools
import math
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.transport.workloads import Workload, as_measure
from densor.transport import sinkhorn

Call = Callable[[], float]


def densor(work: Workload, tol: float, iterations: int = 2000) -> Call:
    options = {"epsilon": work.epsilon, "tol": tol, "max_iterations": iterations, "progress": False}
    return lambda: float(sinkhorn(as_measure(work.a), as_measure(work.b), **options).cost)


def ott(work: Workload, tol: float, iterations: int = 2000, float64: bool = False, **options: object) -> Call:
    """With a `tol` of 0, run exactly `iterations` iterations. The options are those of `_ott_cost`."""
    check_every = iterations if tol == 0 else 4  # Each check of the error costs OTT-JAX a pass.
    options |= {"epsilon": work.epsilon, "iterations": iterations, "check_every": check_every}
    cost = _jitted_ott_cost(**options)

    def call() -> float:
        with jax.enable_x64(float64):
            return float(cost(*(x.astype(np.float64 if float64 else np.float32) for x in (work.a, work.b)), tol))

    return call


@functools.cache
def _jitted_ott_cost(**options: object) -> Callable[..., jax.Array]:
    return jax.jit(functools.partial(_ott_cost, **options))


def _ott_cost(
    a: jax.Array, b: jax.Array, tol: jax.Array, *, epsilon: float, iterations: int, check_every: int,
    momentum: float = 1.0, lse_mode: bool = True, stored: bool = False, batch_size: int | None = None,
) -> jax.Array:  # fmt: skip
    """With `stored`, compute the matrix of costs or the Gibbs kernel once. Otherwise it is made in each pass."""
    from jax._src.interpreters import batching

    vars(jax.interpreters.batching).setdefault("is_vmappable", batching.is_vmappable)  # OTT-JAX 0.6.0 needs it.
    from ott.geometry import grid, pointcloud
    from ott.geometry.geometry import Geometry
    from ott.problems.linear.linear_problem import LinearProblem
    from ott.solvers.linear import acceleration
    from ott.solvers.linear.sinkhorn import Sinkhorn

    @jax.tree_util.register_pytree_node_class
    class StoredKernel(Geometry):
        """This skips the power to which `Geometry` raises its whole kernel in each pass, in case epsilon varies."""

        def apply_kernel(self, vec: jax.Array, eps: float | None = None, axis: int = 0) -> jax.Array:
            return self._kernel_matrix @ vec if axis == 1 else vec @ self._kernel_matrix

    if a.ndim == 3:
        geometry = grid.Grid(x=[jnp.arange(size) / size for size in a.shape], epsilon=epsilon)
        problem = LinearProblem(geometry, a.ravel(), b.ravel())
    else:
        geometry = pointcloud.PointCloud(a, b, epsilon=epsilon, batch_size=batch_size)
        if stored and lse_mode:
            geometry = Geometry(geometry.cost_matrix, epsilon=epsilon)
        elif stored:
            geometry = StoredKernel(None, geometry.kernel_matrix, epsilon=epsilon)
        problem = LinearProblem(geometry)
    solver = Sinkhorn(
        lse_mode=lse_mode,
        threshold=tol,
        inner_iterations=check_every,
        max_iterations=iterations,
        momentum=acceleration.Momentum(value=momentum),
    )
    return solver(problem).reg_ot_cost


def pot(work: Workload, iterations: int) -> Call:
    """Store the Gibbs kernel, which is POT's fastest way. PyTorch builds it on all the cores."""
    import ot
    import torch

    torch.set_flush_denormal(True)
    x, y = torch.from_numpy(work.a), torch.from_numpy(work.b)
    a, b = (torch.full((len(points),), 1 / len(points)) for points in (x, y))

    def call() -> float:
        with warnings.catch_warnings(action="ignore"):
            _, log = ot.sinkhorn(a, b, ot.dist(x, y), work.epsilon, numItermax=iterations, stopThr=0, log=True)
        return work.epsilon * float(a @ (log["u"] / a).log() + b @ (log["v"] / b).log())

    return call


def geomloss(work: Workload, scaling: float) -> Call:
    """Use the multiscale solvers, on KeOps. GeomLoss defines the cost as half of densor's."""
    import geomloss
    import torch

    a, b = torch.from_numpy(work.a), torch.from_numpy(work.b)
    options = {"p": 2, "blur": math.sqrt(work.epsilon / 2), "scaling": scaling, "debias": False}
    if work.on_grid:
        return lambda: 2 * float(geomloss.sinkhorn_divergence(a[None, None], b[None, None], **options))
    loss = geomloss.SamplesLoss("sinkhorn", backend="multiscale", diameter=float(np.sqrt(3)), **options)
    return lambda: 2 * float(loss(a, b))
