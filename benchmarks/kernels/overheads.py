"""The costs of a kernel besides its arithmetic: memory, compilation and the call itself."""

import functools
import subprocess
import sys
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import densor as dn
from benchmarks.kernels import logsumexp
from benchmarks.measure import best_times, bytes_in_use, duration, header, in_new_process, row


def _volumes(with_gradient: bool) -> tuple[float, float, float]:
    """Return the memory that XLA plans and the growth of the peak, both in units of the input, and the time."""
    kernels, k = [logsumexp.along(axis) for axis in range(3)], jnp.asarray(logsumexp.gaussian_filter(256))

    def smooth(a: jax.Array) -> jax.Array:
        return functools.reduce(lambda a, kernel: kernel(a, k), kernels, a)

    shape = jax.ShapeDtypeStruct((256, 256, 256), jnp.float32)
    compiled = jax.jit(logsumexp.gradient(smooth) if with_gradient else smooth).lower(shape).compile()
    a = jax.jit(lambda: 3 * jnp.sin(jnp.arange(256**3, dtype=jnp.float32)).reshape(shape.shape))().block_until_ready()
    before, start = bytes_in_use(peak=False), time.perf_counter()
    compiled(a).block_until_ready()
    seconds, plan = time.perf_counter() - start, compiled.memory_analysis()
    planned = plan.temp_size_in_bytes + plan.output_size_in_bytes
    return planned / a.nbytes, (bytes_in_use(peak=True) - before) / a.nbytes, seconds


def memory() -> None:
    header("256^3, 511 taps, three axes", "time", "volumes planned by XLA", "volumes of peak memory")
    for name, with_gradient in (("forward", False), ("with its gradient", True)):
        planned, peak, seconds = in_new_process(_volumes, with_gradient)
        row(name, duration(seconds), f"{planned:.1f}", f"{peak:.1f}")


def _first_call(source: str, inputs: tuple[np.ndarray, ...]) -> float:
    """Return the time from `define` to the result, in a process in which only JAX has started."""
    arrays = jax.block_until_ready([jnp.asarray(x) + 0 for x in inputs])
    start = time.perf_counter()
    dn.define(source)(*arrays).block_until_ready()
    return time.perf_counter() - start


def _import_seconds() -> float:
    code = "import time, jax; start = time.perf_counter(); import densor; print(time.perf_counter() - start)"
    return float(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)


def _hundred_times(call: Callable[[], jax.Array]) -> None:
    for _ in range(100):
        call().block_until_ready()


def latency() -> None:
    header("call", "time")
    seconds = min(_import_seconds() for _ in range(3))
    row("`import densor`, after `import jax`", duration(seconds))
    for name, source, inputs in [
        ("conv", logsumexp.CONV, logsumexp.conv_inputs()),
        ("cloud", logsumexp.CLOUD, logsumexp.cloud_inputs()),
    ]:
        seconds = min(in_new_process(_first_call, source, inputs) for _ in range(3))
        row(f"first call of {name}, with imports, compilation and the run", duration(seconds))
    a, k = jnp.ones((2, 4)), jnp.ones(7)
    calls = [functools.partial(f, a, k) for f in (dn.define(logsumexp.CONV), jax.jit(lambda a, k: a + 1))]
    ours, trivial = (seconds / 100 for seconds in best_times([functools.partial(_hundred_times, f) for f in calls]))
    row("a later call of conv on 2 x 4 values", duration(ours))
    row("a jitted `a + 1` on the same values", duration(trivial))
