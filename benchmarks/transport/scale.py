"""Time transport between large clouds, with warm starts, and over a data set of unequal clouds."""

import functools
import time

import jax
import numpy as np
from jax import Array

from benchmarks.measure import best_times, bytes_in_use, duration, header, in_new_process, ratio, row, time_once
from benchmarks.transport import solvers, workloads
from benchmarks.transport.speed import Contender, loosest_accurate_setting
from densor.transport import Cloud, divergence, sinkhorn


def _print_solve(count: int, epsilon: float, tol: float, is_repeated: bool) -> None:
    work = workloads.clouds(count, epsilon)
    call = functools.partial(sinkhorn, Cloud(work.a), Cloud(work.b), epsilon=epsilon, tol=tol, progress=False)
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    first, later = duration(time.perf_counter() - start), duration(time_once(call)) if is_repeated else ""
    memory = f"{bytes_in_use(peak=True) / 1e9:.2f} GB"
    row(f"{count:,}", f"{epsilon:g}", f"{tol:g}", str(result.iterations), first, later, memory)


def large_clouds() -> None:
    header("points", "epsilon", "`tol`", "iterations", "first call", "later call", "peak memory")
    in_new_process(_print_solve, 131_072, 0.0025, 5e-3, True)
    in_new_process(_print_solve, 131_072, 0.0002, 1e-2, True)
    in_new_process(_print_solve, 1_000_000, 0.0025, 5e-3, False)


def against_geomloss() -> None:
    """Give GeomLoss ever finer annealing, until its cost is as accurate as densor's or a call takes too long."""
    work = workloads.clouds(131_072, 0.0025)
    exact, ours = solvers.densor(work, 2e-4)(), solvers.densor(work, 5e-3)
    error, seconds = abs(ours() / exact - 1), time_once(ours)
    contender = Contender(solvers.geomloss, "scaling", (0.5, 0.8, 0.9, 0.95))
    attempt = in_new_process(loosest_accurate_setting, contender, work, exact, error)
    prefix = "" if attempt.error <= error else "over "
    header(f"{work.name}, epsilon {work.epsilon:g}", "setting", "error of the cost", "time", "densor's speed-up")
    row("densor", "tol 0.005", f"{error:.1e}", duration(seconds), "")
    cells = f"{attempt.error:.1e}", prefix + duration(attempt.seconds), prefix + ratio(attempt.seconds / seconds)
    row("GeomLoss, multiscale", f"scaling {attempt.value:g}", *cells)


def warm_starts() -> None:
    """Time the steps of `examples/cloud_flow.py`, each from a cold start and from the results of the step before."""
    rng = np.random.default_rng(0)
    radius = np.sqrt(rng.uniform(0.02, 1, (5000, 1)))
    spiral = 0.5 * radius * np.hstack([np.cos(12 * radius), np.sin(12 * radius)]) + rng.normal(0, 0.012, (5000, 2))
    x = jax.device_put(rng.uniform(-1.1, -0.6, (5000, 2)))

    @jax.jit
    def step(x: Array, init: tuple | None) -> tuple[Array, tuple]:
        def loss(x: Array) -> tuple:
            return divergence(Cloud(x), Cloud(spiral), epsilon=1e-3, tol=1e-2, init=init, return_info=True)

        gradient, info = jax.grad(loss, has_aux=True)(x)
        return x - 0.2 * len(x) * gradient, info

    times, (x, info) = [], step(x, None)
    for _ in range(12):
        times.append(best_times([functools.partial(step, x, init) for init in (None, info)], rounds=1))
        x, info = step(x, info)
    header("step", "cold", "warm", "speed-up")
    rows = {str(n): times[n - 1] for n in (1, 3, 6, 9, 12)} | {"all 12": np.sum(times, 0)}
    for name, (cold, warm) in rows.items():
        row(name, duration(cold), duration(warm), ratio(cold / warm))


def unequal_clouds() -> None:
    """Solve 50 pairs of clouds of 200 to 2000 points. The section has a new process, so nothing is compiled yet."""
    events: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, seconds, **_: events.append(name))
    rng, start = np.random.default_rng(0), time.perf_counter()
    for sizes in rng.integers(200, 2001, (50, 2)):
        sinkhorn(*(Cloud(rng.random((count, 3))) for count in sizes), epsilon=0.01).cost.block_until_ready()
    header("pairs", "time", "XLA compilations")
    row("50", duration(time.perf_counter() - start), str(sum("backend_compile" in name for name in events)))
