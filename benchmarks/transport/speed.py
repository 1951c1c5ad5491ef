"""Time Sinkhorn's iterations, the solve for a cost of a given accuracy, and divergences at full size."""

import functools
import os
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.measure import (
    best_times,
    bytes_in_use,
    duration,
    fastest,
    header,
    in_new_process,
    on_gpu,
    ratio,
    row,
    time_once,
)
from benchmarks.transport import solvers, workloads
from benchmarks.transport.workloads import Workload
from densor.transport import Cloud, divergence, sinkhorn

ITERATIONS, PILOT_ITERATIONS = 20, 2
ACCURACY = 1e-3  # the relative error allowed in the cost
PATIENCE = 6  # A solver whose call takes more seconds than this is given no stricter setting.
TOLERANCES = (0.4, 0.2, 0.1, 0.05, 0.02, 0.01, 0.003, 0.001)


class Contender(NamedTuple):
    """A solver, and the values of its accuracy setting from the loosest to the strictest."""

    solver: Callable[[Workload, float], solvers.Call]
    setting: str
    values: Sequence[float]


class Attempt(NamedTuple):
    value: float  # of the setting
    error: float
    seconds: float


def _log_domain_options(work: Workload) -> dict[str, dict]:
    """Return OTT-JAX's ways to iterate in the log domain, which is safe at any epsilon, as densor is."""
    if work.on_grid or on_gpu():  # Small batches would leave a GPU idle.
        return {"log domain": {}}
    batched = {f"log domain, batches of {rows}": {"batch_size": rows} for rows in (16, 64, 256)}
    return batched | {"log domain, stored cost": {"stored": True}}


def _kernel_options(work: Workload) -> tuple[str, dict]:
    """Return OTT-JAX's way to multiply by the Gibbs kernel. On the grids its scalings overflow in float32."""
    if work.on_grid:
        return "kernel mode in float64", {"lse_mode": False, "float64": True}
    return "stored kernel", {"lse_mode": False, "stored": True}


def iterations() -> None:
    """Time whole calls, so that densor's time includes its checks, its sorts and its annealing."""
    header(f"{ITERATIONS} iterations", "epsilon", "densor", "OTT-JAX's mode", "its time", "speed-up", "its cost")
    for work in (workloads.clouds(10_000, 0.01), workloads.grids(64, 0.001)):
        modes = _log_domain_options(work)
        best = fastest({name: solvers.ott(work, 0, PILOT_ITERATIONS, **options) for name, options in modes.items()})
        (ours,) = best_times([solvers.densor(work, 0, ITERATIONS)])
        for name, options in ((best, modes[best]), _kernel_options(work)):
            call = solvers.ott(work, 0, ITERATIONS, **options)
            cost = call()
            theirs = min(time_once(call) for _ in range(2))
            cells = duration(ours), name, duration(theirs), ratio(theirs / ours), f"{cost:.5f}"
            row(work.name, f"{work.epsilon:g}", *cells)


def converged_clouds() -> None:
    _time_to_accuracy(workloads.clouds(10_000, 0.01))


def converged_grids() -> None:
    _time_to_accuracy(workloads.grids(64, 0.001))


def _contenders(work: Workload) -> dict[str, Contender]:
    mode, options = _kernel_options(work)
    ott = functools.partial(solvers.ott, momentum=1.6, **options)
    contenders = {
        "densor": Contender(solvers.densor, "tol", TOLERANCES),
        f"OTT-JAX, {mode}, momentum 1.6": Contender(ott, "threshold", TOLERANCES),
    }
    if on_gpu():  # POT and GeomLoss are set up for the CPU.
        return contenders
    if not work.on_grid:  # POT has no solver for 3-D grids.
        contenders["POT, stored kernel"] = Contender(solvers.pot, "iterations", (4, 6, 9, 13, 20, 30, 45, 70, 100, 150))
    contenders["GeomLoss, multiscale"] = Contender(solvers.geomloss, "scaling", (0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99))
    return contenders


def _time_to_accuracy(work: Workload) -> None:
    with jax.enable_x64(True):
        exact = solvers.densor(work._replace(a=work.a.astype(np.float64), b=work.b.astype(np.float64)), 1e-4)()
    header(f"{work.name}, epsilon {work.epsilon:g}", "setting", "error of the cost", "time", "densor's speed-up")
    seconds = {}
    for name, contender in _contenders(work).items():
        attempt = in_new_process(loosest_accurate_setting, contender, work, exact, ACCURACY)
        seconds[name], prefix = attempt.seconds, "" if attempt.error <= ACCURACY else "over "
        speed_up = "" if name == "densor" else prefix + ratio(attempt.seconds / seconds["densor"])
        setting = f"{contender.setting} {attempt.value:g}"
        row(name, setting, f"{attempt.error:.1e}", prefix + duration(attempt.seconds), speed_up)


def loosest_accurate_setting(contender: Contender, work: Workload, exact: float, accuracy: float) -> Attempt:
    os.environ["KEOPS_VERBOSE"] = os.environ["PYKEOPS_VERBOSE"] = "0"
    contender.solver(work, contender.values[0])()  # This call compiles.
    for value in contender.values:
        call, start = contender.solver(work, value), time.perf_counter()
        attempt = Attempt(value, abs(call() / exact - 1), time.perf_counter() - start)
        if attempt.error <= accuracy or attempt.seconds > PATIENCE:
            break
    if attempt.seconds > 2:
        return attempt
    return attempt._replace(seconds=best_times([call])[0])


def _dense_sinkhorn(x: jax.Array, y: jax.Array, epsilon: float, count: int) -> jax.Array:
    """Return the cost between two uniform clouds after `count` iterations in the log domain, with a stored matrix."""
    exponents = (2 * x @ y.T - jnp.sum(x * x, 1)[:, None] - jnp.sum(y * y, 1)) / epsilon

    def update(_: int, potentials: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        f = np.log(len(y)) - jax.nn.logsumexp(exponents + potentials[1], 1)
        return f, np.log(len(x)) - jax.nn.logsumexp(exponents + f[:, None], 0)

    f, g = jax.lax.fori_loop(0, count, update, (jnp.zeros(len(x)), jnp.zeros(len(y))))
    return epsilon * (f.mean() + g.mean())


def wide_clouds() -> None:
    """Time 30 iterations between clouds whose points are as wide as small images."""
    x, y = jnp.asarray(np.random.default_rng(0).random((2, 2000, 784), np.float32))
    dense = functools.partial(jax.jit(_dense_sinkhorn, static_argnums=3), x, y, 2.0, 30)

    def ours() -> jax.Array:
        return sinkhorn(Cloud(x), Cloud(y), epsilon=2.0, tol=0, max_iterations=30, progress=False).cost

    header("30 iterations", "densor", "dense JAX", "speed-up", "costs")
    our_time, dense_time = best_times([ours, dense])
    cells = duration(our_time), duration(dense_time), ratio(dense_time / our_time), f"{ours():.3f}, {dense():.3f}"
    row("clouds of 2000 x 784, epsilon 2", *cells)


def full_size() -> None:
    """Time a first call in a new process, with its compilation, and then a second.

    The memory is that of the whole process.
    """
    header("divergence and gradient", "epsilon", "first call", "later call", "peak memory")
    in_new_process(_print_divergence_row, workloads.grids, 256, 0.001)
    in_new_process(_print_divergence_row, workloads.clouds, 100_000, 0.01)


def _print_divergence_row(make: Callable[[int, float], Workload], size: int, epsilon: float) -> None:
    work = make(size, epsilon)

    def loss(a: jax.Array, b: jax.Array) -> jax.Array:
        return divergence(workloads.as_measure(a), workloads.as_measure(b), epsilon=epsilon, progress=False)

    times = [duration(time_once(lambda: jax.value_and_grad(loss, (0, 1))(work.a, work.b))) for _ in range(2)]
    row(work.name, f"{epsilon:g}", *times, f"{bytes_in_use(peak=True) / 1e9:.2f} GB")
