"""Tools for timing calls, measuring memory and errors, and printing Markdown tables."""

import contextlib
import importlib.metadata
import multiprocessing
import os
import platform
import re
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

import jax
import numpy as np
from numpy.typing import ArrayLike

Call = Callable[[], object]
Name = TypeVar("Name")
Result = TypeVar("Result")

PACKAGES = (
    "densor jax jaxlib diffrax blackjax numpyro nutpie ott-jax pot geomloss pykeops torch halide scipy optax "
    "scikit-learn"
)


def time_once(call: Call) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def best_times(calls: Sequence[Call], rounds: int = 3, seconds: float = 0.15) -> list[float]:
    """Return the least time of each call, after one untimed call that compiles it.

    The calls take turns, so that a noisy spell affects them alike. In each round a call is repeated for `seconds`.
    """
    best = [float("inf")] * len(calls)
    for call in calls:
        time_once(call)
    for _ in range(rounds):
        for n, call in enumerate(calls):
            deadline = time.perf_counter() + seconds
            while time.perf_counter() < deadline:
                best[n] = min(best[n], time_once(call))
    return best


def fastest(calls: Mapping[Name, Call]) -> Name:
    """Return the name of the call that is fastest in a short pilot run."""
    names = list(calls)
    if len(names) == 1:
        return names[0]
    return names[np.argmin(best_times(list(calls.values()), rounds=1, seconds=0.1))]


def in_new_process(function: Callable[..., Result], *args: object) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def bytes_in_use(peak: bool) -> float:
    """Return the process's present or peak memory: on the GPU if there is one, or else resident memory on Linux."""
    if on_gpu():
        return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use" if peak else "bytes_in_use", np.nan)
    status, field = Path("/proc/self/status"), "VmHWM" if peak else "VmRSS"
    match = re.search(rf"{field}:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return 1024 * int(match[1]) if match else float("nan")


def error(actual: ArrayLike, exact: ArrayLike) -> float:
    """Return the greatest difference, relative to the greatest exact value."""
    actual, exact = np.asarray(actual, np.float64), np.asarray(exact, np.float64)
    return float(np.max(np.abs(actual - exact)) / np.max(np.abs(exact)))


def read_cpuinfo() -> str:
    """Return Linux's description of the processor, or an empty string on other systems."""
    path = Path("/proc/cpuinfo")
    return path.read_text() if path.exists() else ""


def describe_hardware() -> str:
    cpuinfo = read_cpuinfo()
    model = re.search(r"model name\s*: (.*)", cpuinfo)
    text = f"{os.cpu_count()} cores of {model[1] if model else platform.processor() or platform.machine()}"
    if "avx512f" in cpuinfo:
        text += " with AVX-512"
    elif "avx2" in cpuinfo:
        text += " with AVX2"
    return f"{text}; JAX runs on {jax.devices()[0].device_kind}"


def describe_versions() -> str:
    versions = [f"Python {platform.python_version()}"]
    for name in PACKAGES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{name} {importlib.metadata.version(name)}")
    return ", ".join(versions)


def _three_digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{_three_digits(seconds)} s"
    if seconds >= 1e-3:
        return f"{_three_digits(1e3 * seconds)} ms"
    return f"{_three_digits(1e6 * seconds)} µs"


def ratio(value: float) -> str:
    return f"{value:.2f}" if value < 2 else f"{value:.1f}"


def header(*names: str) -> None:
    row(*names)
    print("|" + "---|" * len(names), flush=True)


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
