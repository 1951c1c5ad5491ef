"""Time densor's ODE solvers against Diffrax's and SciPy's, at equal accuracy.

Equal tolerances do not give equal errors. So each solver gets the loosest tolerance at which its error is within a
common bound, and a pilot run then picks each library's fastest solver.
"""

import functools
import statistics
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from benchmarks.measure import Call, best_times, duration, error, fastest, header, in_new_process, ratio, row, time_once
from benchmarks.ode import solvers
from benchmarks.ode.problems import STIFF, lotka_volterra
from benchmarks.ode.solvers import Solve, SolveToTolerance, by_densor, by_diffrax
from densor import ode

RATES, SAVES = np.array([1.5, 1, 1, 3]), np.linspace(0, 10, 21)
ACCURACY, FLOAT32_ACCURACY = 1e-6, 1e-5
COLUMNS = "densor", "Diffrax", "speed-up", "errors: densor, Diffrax"
# Diffrax's bounds on the steps. Each leaves some room, but not much, since it is also the number of checkpoints.
TSIT5_STEPS, DOPRI8_STEPS, NETWORK_STEPS = 384, 128, 32


class Choice(NamedTuple):
    """A library's fastest way to reach the accuracy."""

    name: Hashable
    call: Call
    error: float


def _choose(
    candidates: Mapping[Hashable, SolveToTolerance],
    error_of: Callable[[ArrayLike], float],
    accuracy: float,
    tolerances: Sequence[float],
) -> Choice:
    """Give each candidate the first tolerance that is accurate enough, and return the fastest."""
    calls = {}
    for name, solve in candidates.items():
        if tolerance := next((each for each in tolerances if error_of(solve(each)) <= accuracy), None):
            calls[name] = functools.partial(solve, tolerance)
    if not calls:
        raise RuntimeError(f"None of {list(candidates)} reaches an error of {accuracy:g}.")
    best = fastest(calls)
    return Choice(best, calls[best], error_of(calls[best]()))


def _jitted(work: Callable, solve: Solve, inputs: object) -> SolveToTolerance:
    return functools.partial(jax.jit(functools.partial(work, solve)), jax.tree.map(jnp.asarray, inputs))


def _compare(
    name: str, work: Callable, inputs: object, libraries: Sequence[Mapping[str, Solve]], exact: Array, accuracy: float
) -> None:
    """Print a row for `work(solve, inputs, tolerance)`, with densor's solvers and then Diffrax's in `libraries`."""
    tolerances, error_of = [accuracy * 2.0**n for n in range(7, -14, -1)], functools.partial(error, exact=exact)
    candidates = ({label: _jitted(work, solve, inputs) for label, solve in each.items()} for each in libraries)
    choices = [_choose(each, error_of, accuracy, tolerances) for each in candidates]
    times = best_times([choice.call for choice in choices])
    cells = (f"{duration(seconds)} ({choice.name})" for choice, seconds in zip(choices, times, strict=True))
    row(name, *cells, ratio(times[1] / times[0]), ", ".join(f"{choice.error:.0e}" for choice in choices))


def _populations(solve: Solve, rates: Array, tolerance: float) -> Array:
    return solve(lotka_volterra, jnp.ones(2), 10.0, rates, tolerance, tolerance, SAVES)


def _gradient(solve: Solve, rates: Array, tolerance: float, differentiate: Callable = jax.grad) -> Array:
    return differentiate(lambda p: solve(lotka_volterra, jnp.ones(2), 10.0, p, tolerance, tolerance).sum())(rates)


def _vmapped(work: Callable) -> Callable:
    return lambda solve, rates, tolerance: jax.vmap(lambda each: work(solve, each, tolerance))(rates)


def _explicit_solvers(reverse: bool) -> tuple[dict[str, Solve], dict[str, Solve]]:
    """Return the fifth-order and eighth-order solvers of densor, and those of Diffrax."""
    ours = {"Tsit5": by_densor(ode.Tsit5()), "Dop853": by_densor(ode.Dop853())}
    tsit5, dopri8 = (
        by_diffrax(diffrax.Tsit5(), TSIT5_STEPS, reverse),
        by_diffrax(diffrax.Dopri8(), DOPRI8_STEPS, reverse),
    )
    return ours, {"Tsit5": tsit5, "Dopri8": dopri8}


def _first_call(work: Callable, use_diffrax: bool) -> float:
    jax.config.update("jax_enable_x64", True)
    ours, theirs = _explicit_solvers(reverse=work is _gradient)
    solve = (theirs if use_diffrax else ours)["Tsit5"]
    rates = (jnp.asarray(RATES) + 0).block_until_ready()  # This starts JAX's compiler, which is not timed.
    return time_once(lambda: jax.jit(functools.partial(work, solve))(rates, 1e-8))


@jax.enable_x64(True)
def small_system() -> None:
    ensemble = RATES * np.exp(0.1 * np.random.default_rng(0).standard_normal((1024, 4)))
    precise = by_diffrax(diffrax.Dopri8(), 4096)
    forward = functools.partial(_gradient, differentiate=jax.jacfwd)
    # The first member of each reference is for `RATES`.
    states, gradients = (
        _jitted(_vmapped(work), precise, np.vstack([RATES, ensemble]))(1e-12) for work in (_populations, forward)
    )
    header("Lotka-Volterra", *COLUMNS)
    for name, work, inputs, reverse, exact in [
        ("one solve", _populations, RATES, False, states[0]),
        ("its gradient, reverse mode", _gradient, RATES, True, gradients[0]),
        ("its gradient, forward mode", forward, RATES, False, gradients[0]),
        ("1024 solves under `vmap`", _vmapped(_populations), ensemble, False, states[1:]),
        ("their gradients, reverse mode", _vmapped(_gradient), ensemble, True, gradients[1:]),
        ("their gradients, forward mode", _vmapped(forward), ensemble, False, gradients[1:]),
    ]:
        _compare(name, work, inputs, _explicit_solvers(reverse), exact, ACCURACY)
    for name, work in (("first call of one solve", _populations), ("first call of its gradient", _gradient)):
        ours, theirs = (in_new_process(_first_call, work, use_diffrax) for use_diffrax in (False, True))
        row(name, f"{duration(ours)} (Tsit5)", f"{duration(theirs)} (Tsit5)", ratio(theirs / ours), "")


def _network_inputs(count: int, size: int, width: int) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the weights of a network with two hidden layers of `width`, and `count` states of `size` values."""
    rng, shapes = np.random.default_rng(0), [(size, width), (width, width), (width, size)]
    weights = [1.5 * rng.standard_normal(shape, np.float32) / shape[0] ** 0.5 for shape in shapes]
    return weights, rng.standard_normal((count, size), np.float32)


def _network(t: Array, y: Array, weights: list[Array]) -> Array:
    return jnp.tanh(jnp.tanh(y @ weights[0]) @ weights[1]) @ weights[2]


def _weight_gradient(last_state: Callable[[list[Array]], Array], weights: list[Array]) -> Array:
    """Return the gradient of the mean squared last state with respect to all the weights, as one vector."""
    gradients = jax.grad(lambda weights: jnp.mean(last_state(weights) ** 2))(weights)
    return jnp.concatenate([each.ravel() for each in gradients])


def _adaptive_gradient(solve: Solve, inputs: tuple[list[Array], Array], tolerance: float) -> Array:
    weights, y0 = inputs
    return _weight_gradient(lambda weights: solve(_network, y0, 4.0, weights, tolerance, tolerance / 100), weights)


def _constant_steps(steps: int = 16) -> None:
    def ours(y0: Array, weights: list[Array]) -> Array:
        options = {"controller": ode.ConstantStep(), "dt0": 1 / steps, "throw": False}
        return ode.solve(_network, y0, 0.0, 1.0, weights, **options).y1

    def theirs(y0: Array, weights: list[Array]) -> Array:
        options = {"adjoint": diffrax.RecursiveCheckpointAdjoint(steps), "max_steps": steps, "throw": False}
        term = diffrax.ODETerm(_network)
        return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0.0, 1.0, 1 / steps, y0, weights, **options).ys[0]

    def gradient(solve: Callable) -> Call:
        function = jax.jit(lambda weights, y0: _weight_gradient(functools.partial(solve, y0), weights))
        return functools.partial(function, *jax.tree.map(jnp.asarray, _network_inputs(256, 8, 64)))

    candidates = {"vmapped": gradient(jax.vmap(theirs, (0, None))), "as one state": gradient(theirs)}
    best = fastest(candidates)
    calls = gradient(jax.vmap(ours, (0, None))), candidates[best]
    our_time, peer_time = best_times(calls)
    cells = f"{duration(our_time)} (Tsit5)", f"{duration(peer_time)} (Tsit5, {best})", ratio(peer_time / our_time)
    row(f"256 vmapped solves of {steps} constant steps", *cells, f"they differ by {error(calls[0](), calls[1]()):.0e}")


def neural_fields() -> None:
    inputs = _network_inputs(128, 64, 256)
    with jax.enable_x64(True):
        precise = by_diffrax(diffrax.Tsit5(), 128, reverse=True)
        exact = np.asarray(_jitted(_adaptive_gradient, precise, jax.tree.map(np.float64, inputs))(1e-8))
    header("gradient of a neural ODE", *COLUMNS)
    libraries = {"Tsit5": by_densor(ode.Tsit5())}, {"Tsit5": by_diffrax(diffrax.Tsit5(), NETWORK_STEPS, reverse=True)}
    _compare("one adaptive solve of 128 x 64 values", _adaptive_gradient, inputs, libraries, exact, FLOAT32_ACCURACY)
    _constant_steps()


@jax.enable_x64(True)
def stiff() -> None:
    header("to a relative error of 1e-6", "densor", "Diffrax", "speed-up", "LSODA", "speed-up")
    tolerances, ratios = np.logspace(-3, -11, 17).tolist(), []
    for name, problem in STIFF.items():
        libraries = solvers.densor_stiff(problem), solvers.diffrax_stiff(problem), {"LSODA": solvers.lsoda(problem)}
        ours, peer, lsoda = (_choose(each, problem.relative_error, ACCURACY, tolerances) for each in libraries)
        our_time, peer_time, lsoda_time = best_times([ours.call, peer.call, lsoda.call])
        ratios.append((peer_time / our_time, lsoda_time / our_time))
        peer_name, _ = peer.name
        cells = f"{duration(our_time)} ({ours.name})", f"{duration(peer_time)} ({peer_name})"
        row(name, *cells, ratio(peer_time / our_time), duration(lsoda_time), ratio(lsoda_time / our_time))
    on_diffrax, on_lsoda = (ratio(statistics.geometric_mean(column)) for column in zip(*ratios, strict=True))
    row("geometric mean", "", "", on_diffrax, "", on_lsoda)


@jax.enable_x64(True)
def long_gradients() -> None:
    """Show that a gradient's memory does not grow with the number of steps, and what that costs in time."""

    def end(rates: Array, t1: Array) -> tuple[Array, Array]:
        sol = ode.solve(lotka_volterra, jnp.ones(2), 0.0, t1, rates, rtol=1e-8, atol=1e-8)
        return sol.y1.sum(), sol.stats["num_steps"]

    gradient, rates = jax.jit(jax.grad(end, has_aux=True)), jnp.asarray(RATES)
    steps_per_time = int(gradient(rates, np.float64(1000))[1]) / 1000
    spans = [np.float64(steps / steps_per_time) for steps in (10**5, 10**6)]
    times = best_times([functools.partial(gradient, rates, t1) for t1 in spans], rounds=2)
    header("gradient of Lotka-Volterra over", "memory", "time", "time relative to the first row")
    for t1, seconds in zip(spans, times, strict=True):
        memory = gradient.lower(rates, t1).compile().memory_analysis().temp_size_in_bytes
        cells = f"{memory / 1024:.0f} KiB", duration(seconds), ratio(seconds / times[0])
        row(f"{int(gradient(rates, t1)[1]):,} steps", *cells)
