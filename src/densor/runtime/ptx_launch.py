"""Launching a CUDA kernel through XLA's custom call for PTX, which is NVIDIA's portable assembly language.

That custom call is internal to XLA and may change, so all that densor assumes about it is in this file. Callers should
run a trial kernel on the real GPU before they rely on the custom call.
"""

import functools
from collections.abc import Mapping, Sequence

import jax
from jax import Array

from densor.llvm import target
from densor.llvm.gpu import NAME, GpuKernel
from densor.llvm.target import CUDA

TARGET = "__gpu$xla.gpu.ptx"  # the name of the custom call
# The most operands that a kernel may read. CUDA limits a kernel's parameters to 4 KiB, which is 512 addresses, and the
# results need a few of those.
MAX_BUFFERS = 500
MAX_BLOCKS = (1 << 31) - 1  # This is CUDA's limit on the first dimension of a grid.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\t": "\\t"})  # for a string literal in MLIR


@functools.lru_cache(maxsize=64)
def ptx(llvm_ir: str) -> str:
    """Compile LLVM text to PTX."""
    return target.assembly(llvm_ir, CUDA)


def entry_name(kernel: GpuKernel) -> str:
    """Return the name under which a profiler shows the kernel."""
    return target.symbol_name(kernel.name, kernel.llvm_ir)


def named_ptx(kernel: GpuKernel) -> str:
    """Return the PTX to launch, in which the entry point and its parameters are named after the kernel."""
    return ptx(kernel.llvm_ir).replace(NAME, entry_name(kernel))


def configuration(kernel: GpuKernel) -> str:
    """Return the custom call's configuration, as the text of an MLIR dictionary.

    `shared_mem_bytes` is 0, because it counts only dynamic shared memory, and these kernels declare all of theirs in
    the PTX.
    """
    texts = {"name": entry_name(kernel), "kernel_type": "ptx", "kernel_data": named_ptx(kernel)}
    sizes = {"grid_x": kernel.blocks, "block_x": kernel.threads, "shared_mem_bytes": 0}
    sizes |= dict.fromkeys(("grid_y", "grid_z", "block_y", "block_z"), 1)
    fields = [f'{key} = "{text.translate(_ESCAPES)}"' for key, text in texts.items()]
    return "{" + ", ".join([*fields, *(f"{key} = {size}" for key, size in sizes.items())]) + "}"


def call(
    kernel: GpuKernel, results: Sequence[jax.ShapeDtypeStruct], buffers: Sequence[Array], aliases: Mapping[int, int]
) -> list[Array]:
    """Launch `kernel` on `buffers`. `aliases` maps an operand's number to the result that reuses its memory."""
    options = {"custom_call_api_version": 2, "legacy_backend_config": configuration(kernel)}
    return list(jax.ffi.ffi_call(TARGET, results, input_output_aliases=dict(aliases), **options)(*buffers))  # type: ignore[call-overload]
