"""The two headline workloads at full size on a GPU, against `jax.numpy`, tiled JAX and `torch.compile`."""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import densor as dn
from benchmarks.kernels import logsumexp, peers
from benchmarks.measure import best_times, duration, error, header, in_new_process, on_gpu, row

SAMPLE = 64  # the number of rows that are checked against float64
TILE_TERMS = (1 << 23, 1 << 26, 1 << 29)  # The least fits in a GPU's cache, and the greatest needs few launches.


class Workload(NamedTuple):
    """A kernel with its inputs and peers.

    Each row of the result, and of the gradient, depends only on the same row of the first input. So a sample of the
    rows can be checked on its own.
    """

    name: str
    source: str
    inputs: tuple[np.ndarray, ...]
    terms: int
    plain: Callable[..., jax.Array]
    tiled: list[Callable[..., jax.Array]]  # Each takes `tile`, a number of rows.

    @property
    def sample(self) -> slice:
        return slice(None, None, max(len(self.inputs[0]) // SAMPLE, 1))


class Timing(NamedTuple):
    seconds: float
    sample: np.ndarray


def conv(side: int) -> Workload:
    a = 3 * np.random.default_rng(0).standard_normal((side * side, side), np.float32)
    inputs = a, logsumexp.gaussian_filter(side)
    return Workload(f"conv, {side}^3", logsumexp.CONV, inputs, side**4, peers.plain_conv, [peers.tiled_conv])


def cloud(count: int) -> Workload:
    rng = np.random.default_rng(0)
    inputs = *rng.random((2, count, 3), np.float32), rng.standard_normal(count, np.float32)
    tiled = [peers.tiled_cloud, peers.tiled_cloud_by_differences]
    return Workload(f"cloud, {count:,} points", logsumexp.CLOUD, inputs, count**2, peers.plain_cloud, tiled)


def _tiles(work: Workload) -> set[int]:
    """Return the tile heights that divide the number of rows and come nearest to `TILE_TERMS` terms."""
    rows = len(work.inputs[0])
    divisors = np.flatnonzero(rows % np.arange(1, rows + 1) == 0) + 1
    return {int(divisors[np.argmin(np.abs(np.log(divisors * (work.terms / rows / terms))))]) for terms in TILE_TERMS}


def _time(function: Callable[..., jax.Array], work: Workload) -> Timing:
    call = functools.partial(jax.jit(function), *map(jnp.asarray, work.inputs))
    return Timing(best_times([call], rounds=3)[0], np.asarray(call())[work.sample])


def _best_that_fits(functions: Sequence[Callable[..., jax.Array]], work: Workload) -> Timing | str:
    timings = []
    for function in functions:
        try:
            timings.append(_time(function, work))
        except (jax.errors.JaxRuntimeError, ValueError) as failure:
            if "RESOURCE_EXHAUSTED" not in str(failure):
                raise
    return min(timings, key=lambda timing: timing.seconds) if timings else "out of memory"


def _time_torch(work: Workload, device: str) -> Timing | str:
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        return "this torch cannot use the GPU"
    compiled = torch.compile(peers.torch_conv if work.source == logsumexp.CONV else peers.torch_cloud)
    inputs = [torch.from_numpy(x).to(device) for x in work.inputs]

    def call() -> torch.Tensor:
        result = compiled(*inputs)
        getattr(torch, device).synchronize()
        return result

    return Timing(best_times([call], rounds=3)[0], call().cpu().numpy()[work.sample])


def _by_torch(work: Workload) -> Timing | str:
    """Time PyTorch in a process of its own, so that its memory is released. Return the reason if it cannot run."""
    if importlib.util.find_spec("torch") is None:
        return "not installed"
    try:
        return in_new_process(_time_torch, work, "cuda" if on_gpu() else "cpu")
    except Exception as failure:  # It needs a C compiler, and may run out of memory.
        return f"{type(failure).__name__}: {' '.join(str(failure).split())[:100]}"


def _exact(function: Callable[..., jax.Array], work: Workload) -> np.ndarray:
    first, *rest = work.inputs
    return logsumexp.in_float64(function, (first[work.sample], *rest))


def _compare(work: Workload, backend: str) -> list[str]:
    """Print the workload's rows, and return why any peer is missing from them."""
    kernel, exact = dn.define(work.source, backend=backend), _exact(work.plain, work)
    ours, gradient = _time(kernel, work), _time(logsumexp.gradient(kernel), work)

    def report(what: str, timing: Timing, figure: str, exact: np.ndarray = exact) -> None:
        row(f"{work.name}: {what}", duration(timing.seconds), f"{error(timing.sample, exact):.0e}", figure)

    rate, cost = work.terms / ours.seconds, gradient.seconds / ours.seconds
    report("densor", ours, f"{rate:.2g} terms a second")
    exact_gradient = _exact(logsumexp.gradient(work.plain), work)
    report("its gradient", gradient, f"{cost:.1f} times the forward time", exact_gradient)
    tiled = [functools.partial(function, tile=tile) for function in work.tiled for tile in _tiles(work)]
    absent = []
    for peer, measure in [  # PyTorch goes first, since JAX never releases the memory that it takes.
        ("torch.compile", lambda: _by_torch(work)),
        ("tiled JAX", lambda: _best_that_fits(tiled, work)),
        ("jax.numpy", lambda: _best_that_fits([work.plain], work)),
    ]:
        if isinstance(theirs := measure(), str):
            absent.append(f"{peer} on {work.name} ({theirs})")
        else:
            ratio = theirs.seconds / ours.seconds
            report(peer, theirs, f"densor is {ratio:.1f} times as fast")
    return absent


def against_peers(side: int = 256, points: int = 200_000, backend: str = "cuda") -> None:
    if backend == "cuda" and not on_gpu():
        print("Skipped: JAX sees no GPU.")
        return
    header("workload", "time", "error against float64", "speed")
    with jax.default_matmul_precision("highest"):  # Otherwise distances by matrix product keep only three digits.
        absent = [line for work in (conv(side), cloud(points)) for line in _compare(work, backend)]
    for line in absent:
        print(f"\nNot measured: {line}")
