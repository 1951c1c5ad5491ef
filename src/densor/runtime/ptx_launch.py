"""XLA's call that launches PTX. It is internal, so all that densor knows of it is here, and `trial.py` tries it."""

import functools
from collections.abc import Mapping, Sequence

import jax
from jax import Array

from densor.kernels.backends.cuda.device import NAME, Launch
from densor.llvm import machine
from densor.llvm.target import CUDA

TARGET = "__gpu$xla.gpu.ptx"
MAX_BUFFERS = 500  # a kernel's parameters have 4 KiB
MAX_BLOCKS = (1 << 31) - 1
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\t": "\\t"})


@functools.lru_cache(maxsize=64)
def ptx(llvm_ir: str) -> str:
    return machine.assembly(llvm_ir, CUDA)


def entry_name(kernel: Launch) -> str:
    """The name under which a profiler shows the kernel."""
    return machine.symbol(kernel.name, kernel.llvm_ir)


def named_ptx(kernel: Launch) -> str:
    """The PTX that is launched. Its entry point and that function's parameters take the kernel's own name."""
    return ptx(kernel.llvm_ir).replace(NAME, entry_name(kernel))


def configuration(kernel: Launch) -> str:
    """An MLIR dictionary. `shared_mem_bytes` counts only what the PTX does not declare."""
    texts = {"name": entry_name(kernel), "kernel_type": "ptx", "kernel_data": named_ptx(kernel)}
    sizes = {"grid_x": kernel.blocks, "block_x": kernel.threads, "shared_mem_bytes": 0}
    sizes |= dict.fromkeys(("grid_y", "grid_z", "block_y", "block_z"), 1)
    fields = [f'{key} = "{text.translate(_ESCAPES)}"' for key, text in texts.items()]
    return "{" + ", ".join([*fields, *(f"{key} = {size}" for key, size in sizes.items())]) + "}"


def call(
    kernel: Launch, results: Sequence[jax.ShapeDtypeStruct], buffers: Sequence[Array], aliases: Mapping[int, int]
) -> list[Array]:
    options = {"custom_call_api_version": 2, "legacy_backend_config": configuration(kernel)}
    return list(jax.ffi.ffi_call(TARGET, results, input_output_aliases=dict(aliases), **options)(*buffers))  # type: ignore[call-overload]
