"""densor's solvers beside Diffrax's and SciPy's, in float64 unless marked."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import scipy.integrate

from benchmarks.measure import best_times, duration, error, header, in_new_process, row, verdict
from benchmarks.ode.problems import STIFF, Problem, lotka_volterra
from densor import ode
from densor.ode import derivatives

# The targets are set for jax 0.10. On later ones, where Diffrax is faster, densor must not fall behind it.
HAS_TARGETS = jax.__version_info__ < (0, 11)
RATES, SAVES = np.array([1.5, 1, 1, 3]), np.linspace(0, 10, 21)


def ours(f: Callable, y0: Any, t1: float, args: Any, rtol: float, atol: float, ts: Any = None, **options: Any) -> Any:
    return ode.solve(f, y0, 0.0, t1, args, rtol=rtol, atol=atol, saveat=ts, **options).ys


def theirs(
    f: Callable, y0: Any, t1: float, args: Any, rtol: float, atol: float, ts: Any = None, *,
    solver: Any = None, gains: tuple[float, float] = (0, 1), **options: Any,
) -> Any:  # fmt: skip
    controller = diffrax.PIDController(rtol, atol, pcoeff=gains[0], icoeff=gains[1])
    saveat = diffrax.SaveAt(t1=True) if ts is None else diffrax.SaveAt(ts=ts)
    problem = diffrax.ODETerm(f), solver or diffrax.Tsit5(), 0.0, t1, None, y0, args
    return diffrax.diffeqsolve(*problem, stepsize_controller=controller, saveat=saveat, **options).ys


def _populations(solve: Callable, tolerance: float, rates: Any) -> Any:
    return solve(lotka_volterra, jnp.ones(2), 10.0, rates, tolerance, tolerance, SAVES)


def _gradient(solve: Callable, tolerance: float, rates: Any) -> Any:
    return jax.grad(lambda p: solve(lotka_volterra, jnp.ones(2), 10.0, p, tolerance, tolerance).sum())(rates)


def _batch(solve: Callable, tolerance: float, rates: Any) -> Any:
    return jax.vmap(functools.partial(_populations, solve, tolerance))(rates)


def _network(solve: Callable, tolerance: float, inputs: Any) -> Any:
    """The weights' gradient for 128 states of 64 values, under a field with two hidden layers of 256."""
    weights, y0 = inputs

    def field(t: Any, y: Any, weights: list) -> Any:
        return jnp.tanh(jnp.tanh(y @ weights[0]) @ weights[1]) @ weights[2]

    def loss(weights: list) -> Any:
        return jnp.mean(solve(field, y0, 4.0, weights, tolerance, tolerance / 100) ** 2)

    return jax.value_and_grad(loss)(weights)[1][1]


def _race(name: str, work: Callable, inputs: Any, tolerance: float, target: float) -> None:
    """Diffrax runs at `tolerance`, and densor at the loosest one, in steps of 2, at which its error is no greater."""

    def call(solve: Callable, tolerance: float, inputs: Any = inputs) -> Callable[[], Any]:
        return functools.partial(jax.jit(functools.partial(work, solve, tolerance)), jax.tree.map(jnp.asarray, inputs))

    exact = call(theirs, tolerance / 1e4, jax.tree.map(np.float64, inputs))()
    peer = call(theirs, tolerance)
    candidates = (call(ours, tolerance * 2.0**-n) for n in range(-2, 8))
    mine = next(candidate for candidate in candidates if error(candidate(), exact) <= error(peer(), exact))
    seconds, others = best_times([mine, peer])
    errors = ", ".join(f"{error(each(), exact):.1e}" for each in (mine, peer))
    row(
        name,
        duration(seconds),
        duration(others),
        f"{others / seconds:.1f}",
        verdict(others / seconds, at_least=target if HAS_TARGETS else 1),
        errors,
    )


def _first_gradient(solve: Callable) -> float:
    jax.config.update("jax_enable_x64", True)
    rates, start = (jnp.asarray(RATES) + 0).block_until_ready(), time.perf_counter()
    jax.jit(functools.partial(_gradient, solve, 1e-8))(rates).block_until_ready()
    return time.perf_counter() - start


def _weights(rng: np.random.Generator) -> list[np.ndarray]:
    shapes = [(64, 256), (256, 256), (256, 64)]
    return [1.5 * rng.standard_normal(shape, np.float32) / shape[0] ** 0.5 for shape in shapes]


@jax.enable_x64(True)
def error_control() -> None:
    """Gradients at equal tolerances, with their error controlled and with steps for the state alone."""
    rng = np.random.default_rng(0)
    network = _weights(rng), rng.standard_normal((128, 64), np.float32)
    header("gradient", "with error control", "without", "ratio", "target")
    for name, work, inputs, tolerance in (
        ("Lotka-Volterra", _gradient, RATES, 1e-8),
        ("a neural field in float32", _network, network, 1e-5),
    ):
        inputs = jax.tree.map(jnp.asarray, inputs)
        calls = [jax.jit(functools.partial(work, ours, tolerance)).lower(inputs).compile()]
        with mock.patch.object(derivatives, "_with_first_probe", lambda problem, *_: problem):
            calls.append(jax.jit(functools.partial(work, ours, tolerance)).lower(inputs).compile())
        controlled, plain = best_times([functools.partial(call, inputs) for call in calls], rounds=10)
        ratio = controlled / plain
        row(name, duration(controlled), duration(plain), f"{ratio:.2f}", verdict(ratio, at_most=1.7))


@jax.enable_x64(True)
def nonstiff() -> None:
    rng = np.random.default_rng(0)
    weights = _weights(rng)
    header("workload", "densor", "Diffrax", "speed-up", "target", "errors: densor, Diffrax")
    _race("Lotka-Volterra", _populations, RATES, 1e-8, 2)
    _race("1000 of them under `vmap`", _batch, RATES * rng.uniform(0.9, 1.1, (1000, 4)), 1e-8, 2)
    _race("its gradient", _gradient, RATES, 1e-8, 5)
    _race(
        "a neural field in float32, value and gradient",
        _network,
        (weights, rng.standard_normal((128, 64), np.float32)),
        1e-5,
        1.2,
    )
    mine, peer = (min(in_new_process(_first_gradient, solve) for _ in range(2)) for solve in (ours, theirs))
    row(
        "first call of the gradient",
        duration(mine),
        duration(peer),
        f"{peer / mine:.1f}",
        verdict(peer / mine, at_least=2 if HAS_TARGETS else 1),
        "",
    )


def stiff_solvers(problem: Problem) -> dict[str, Callable[[float], Any]]:
    """Each contender, from a relative tolerance to the state at the end."""

    def compiled(solve: Callable, **options: Any) -> Callable[[float], Any]:
        y0 = np.array(problem.y0, float)
        return jax.jit(
            lambda rtol: solve(problem.field, y0, problem.t1, None, rtol, rtol * problem.floor, **options)[0]
        )

    def lsoda(rtol: float) -> Any:  # odeint, which has far less overhead than solve_ivp
        options = {"rtol": rtol, "atol": rtol * problem.floor, "mxstep": 10**6}
        return scipy.integrate.odeint(lambda y, t: problem.rates(y), problem.y0, [0, problem.t1], **options)[1]

    tuned = {"gains": (0.3, 0.4), "max_steps": 10**5, "throw": False}
    return {
        "Rodas5P": compiled(ours, solver=ode.Rodas5P()),
        "Kvaerno5": compiled(ours, solver=ode.Kvaerno5()),
        "Diffrax Kvaerno5": compiled(theirs, solver=diffrax.Kvaerno5(), **tuned),
        "Diffrax Kvaerno4": compiled(theirs, solver=diffrax.Kvaerno4(), **tuned),
        "LSODA": lsoda,
    }


def relative_error(found: Any, problem: Problem) -> float:
    return float(np.max(np.abs(np.asarray(found) / np.array(problem.y1) - 1)))


@jax.enable_x64(True)
def stiff() -> None:
    header("to a relative error of 1e-6", "densor's best", "Diffrax's best", "speed-up", "LSODA", "speed-up", "target")
    ratios = []
    for name, problem in STIFF.items():
        calls = {}
        for label, solve in stiff_solvers(problem).items():
            good = (rtol for rtol in np.logspace(-3, -11, 17).tolist() if relative_error(solve(rtol), problem) <= 1e-6)
            if rtol := next(good, None):
                calls[label] = functools.partial(solve, rtol)
        times = dict(zip(calls, best_times(list(calls.values()), rounds=3), strict=True))
        lsoda, peer = times.pop("LSODA"), min(times.pop(label) for label in calls if "Diffrax" in label)
        best = min(times, key=times.__getitem__)
        ratios.append(peer / times[best])
        cells = f"{duration(times[best])} ({best})", duration(peer), f"{ratios[-1]:.1f}", duration(lsoda)
        row(name, *cells, f"{lsoda / times[best]:.1f}", verdict(lsoda / times[best], at_least=1))
    mean = statistics.geometric_mean(ratios)
    row("geometric mean", "", "", f"{mean:.1f}", "", "", verdict(mean, at_least=10))


@jax.enable_x64(True)
def long_gradients() -> None:
    def end(rates: Any, t1: Any) -> Any:
        sol = ode.solve(lotka_volterra, jnp.ones(2), 0.0, t1, rates, rtol=1e-8, atol=1e-8)
        return sol.y1.sum(), sol.stats["num_steps"]

    gradient = jax.jit(jax.grad(end, has_aux=True))
    rates = jnp.asarray(RATES)
    spans = [jnp.asarray(1000 * steps / gradient(rates, jnp.asarray(1000.0))[1], float) for steps in (10**5, 10**6)]
    times = best_times([functools.partial(gradient, rates, t1) for t1 in spans], rounds=3)
    header("gradient of Lotka-Volterra over", "memory", "time", "ratio", "target")
    for t1, seconds in zip(spans, times, strict=True):
        memory = gradient.lower(rates, t1).compile().memory_analysis().temp_size_in_bytes
        cells = f"{memory / 1024:.0f} KiB", duration(seconds), f"{seconds / times[0]:.1f}"
        row(f"{int(gradient(rates, t1)[1]):,} steps", *cells, verdict(seconds / times[0], at_most=15))
