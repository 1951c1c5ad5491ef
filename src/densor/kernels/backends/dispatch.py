"""Choosing the back end that computes a comprehension on the platform that is being compiled for.

A comprehension is the computation of one array, as `out[subscripts] op= term`. The choice is returned as a `Route`.
*Native* code is the machine code that the `cpu` and `cuda` back ends generate.
"""

import functools
import os
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import Array

from densor._common.errors import DensorError, warn
from densor.kernels.backends.cpu.backend import native
from densor.kernels.backends.cuda import trial
from densor.kernels.backends.cuda.backend import cuda
from densor.kernels.backends.xla import library
from densor.kernels.backends.xla.tiles import Tiled
from densor.kernels.ir import expr
from densor.kernels.ir.comprehension import ARG_OPS, Comprehension
from densor.kernels.rewrites.composite import NO_POSITION
from densor.runtime import cpu_jit

NAMES = ("auto", "cpu", "cuda", "xla")
_REMEDIES = {
    "cpu": 'move the arguments with jax.device_put(x, jax.devices("cpu")[0])',
    "cuda": 'put the arguments on an NVIDIA GPU, which needs `pip install "jax[cuda13]"`',
}


class Route(Protocol):
    """One comprehension together with a back end's plan for computing it."""

    @property
    def scratch_bytes(self) -> int:
        """The temporary memory that `run` needs."""

    def run(self, correction: bool, *operands: Array) -> list[Array]:
        """Return a list that holds the output.

        `correction` may be true only for a logsumexp. The list then has a second array: the factors that make the
        weights exp(term - out) of each output element add up to 1 in spite of rounding.
        """

    def describe(self) -> list[str]:
        """Return the lines that `explain` shows: the back end, any reason for a fallback, and the schedule."""


class Empty:
    """The route for a comprehension with no terms or an empty output.

    The output is filled with the identity of the reduction, or with `NO_POSITION` for an argmin or argmax. A
    logsumexp's correction is 0.
    """

    scratch_bytes = 0

    def __init__(self, comp: Comprehension) -> None:
        self.comp = comp

    def run(self, correction: bool, *operands: Array) -> list[Array]:
        comp = self.comp
        value = NO_POSITION if comp.op in ARG_OPS else expr.identity(comp.op, comp.dtype).value
        return [jnp.full(comp.shape, fill, comp.dtype) for fill in ((value, 0) if correction else (value,))]

    def describe(self) -> list[str]:
        return ["none, since there are no terms"]


def choose(comp: Comprehension, backend: str, platform: str) -> Route:
    """Return the route for `comp`.

    `backend` is the user's choice from `NAMES`. `platform` is what JAX is compiling for: "cpu", "cuda", "tpu", or "gpu"
    for any other device, such as AMD's.
    """
    if backend not in ("auto", "xla", platform):
        raise ValueError(
            f'backend="{backend}" cannot be compiled for a {platform}. Use backend="auto", or {_REMEDIES[backend]}.'
        )
    if comp.num_terms == 0 or comp.size == 0:
        return Empty(comp)
    can_generate = backend != "xla" and platform in ("cpu", "cuda")
    # Unless the user has asked for "cpu" or "cuda", look for an XLA routine, such as a matrix product. On an NVIDIA GPU
    # those routines call NVIDIA's own libraries, so they are preferred at every size. On a CPU they are preferred to
    # native code only for large problems.
    routine = library.match(comp) if backend != platform else None
    if routine and (not can_generate or platform == "cuda" or routine.beats_native_code):
        return routine
    if not can_generate:
        return Tiled(comp, platform)
    # A `call` node applies one of the math functions in `ir/jax_functions.py`. Those are written in JAX, so only the
    # `xla` back end can run them.
    if unsupported := sorted({node.function for node in comp.nodes if node.op == "call"}):
        return Tiled(comp, platform, f"there is no native code for {', '.join(unsupported)}")
    return _on_cpu(comp) if platform == "cpu" else _on_cuda(comp, backend)


def for_export(backend: str) -> str:
    """Return the back end to use in place of `backend` under `jax.export`.

    "auto" becomes "xla", and "cpu" or "cuda" raises an error, because JAX refuses to export a call of generated code.
    The CPU's code exists only in this process. CUDA kernels are launched by a custom call that is internal to XLA, so
    the version of XLA that loads the exported program might not support it.
    """
    if backend in ("auto", "xla"):
        return "xla"
    raise ValueError(
        f'jax.export cannot save a kernel with backend="{backend}", because its generated code is tied to this '
        'process. Define the kernel with backend="xla", or with backend="auto", which exports as "xla".'
    )


def _on_cpu(comp: Comprehension) -> Route:
    if reason := cpu_jit.unavailable_reason():
        _warn_once(f"Kernels use the slower xla back end, because densor cannot run native code: {reason}")
        return Tiled(comp, "cpu", "native code cannot be called here")
    return native(comp)


def _on_cuda(comp: Comprehension, backend: str) -> Route:
    """Return a CUDA route, or fall back to the `xla` back end in the cases that docs/gpu.md lists."""
    setting = os.environ.get("DENSOR_CUDA", "")
    if backend == "auto" and setting.lower() in ("0", "false", "no", "off"):
        return Tiled(comp, "cuda", f"DENSOR_CUDA is {setting}")
    too_old = trial.too_old()
    # A GPU that is too old for the generated code does not mean that anything is broken. So "auto" falls back without a
    # warning, unless the user has asked for CUDA kernels with DENSOR_CUDA=1.
    if too_old and backend == "auto" and setting != "1":
        return Tiled(comp, "cuda", too_old)
    # The trial is a self-test of a few kernels on the card. It runs once in each process.
    if failure := too_old or trial.failure():
        problem = f"densor cannot run CUDA kernels with jax {jax.__version__} on this machine: {failure}."
        if backend == "cuda":
            raise DensorError(f'{problem} Use backend="auto" or "xla".')
        _warn_once(f"{problem} Kernels use the slower xla back end. Set DENSOR_CUDA=0 to choose it without a warning.")
        return Tiled(comp, "cuda", too_old or "CUDA kernels failed their trial")
    route = cuda(comp)
    return route if route.can_launch else Tiled(comp, "cuda", "it has too many operands or blocks for one launch")


_warn_once = functools.cache(warn)
