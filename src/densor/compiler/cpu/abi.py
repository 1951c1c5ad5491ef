"""XLA's foreign function interface, as `runtime.ll` and each kernel's handler use it.

All that densor knows of `xla/ffi/api/c_api.h` is here. A test holds it against the installed header.
"""

from collections.abc import Sequence
from importlib import resources
from string import Template

API_VERSION = (0, 3)
METADATA_EXTENSION = 1
# Offsets of fields on a 64-bit machine, as (struct, field).
OFFSETS = {
    ("CallFrame", "extension_start"): 8,
    ("CallFrame", "api"): 16,
    ("CallFrame", "ctx"): 24,
    ("CallFrame", "args"): 40,
    ("CallFrame", "rets"): 80,
    ("Args", "size"): 16,
    ("Args", "args"): 32,
    ("Rets", "size"): 16,
    ("Rets", "rets"): 32,
    ("Buffer", "data"): 24,
    ("Extension_Base", "type"): 8,
    ("Metadata_Extension", "metadata"): 24,
    ("Metadata", "api_version"): 8,
    ("Metadata", "traits"): 32,
    ("Api_Version", "major_version"): 16,
    ("Api_Version", "minor_version"): 20,
    ("Api", "XLA_FFI_Error_Destroy"): 64,
    ("Api", "XLA_FFI_ThreadPool_Schedule"): 136,
    ("Api", "XLA_FFI_ThreadPool_NumThreads"): 144,
}
# The arguments of those three functions: a size, an extension, and then these fields of 8 bytes each.
ARGUMENTS = {
    "Error_Destroy_Args": ("error",),
    "ThreadPool_Schedule_Args": ("ctx", "task", "data"),
    "ThreadPool_NumThreads_Args": ("ctx", "num_threads"),
}
C_FUNCTIONS = ("malloc", "free", "sched_yield", "sin", "cos", "sinf", "cosf", "floor", "floorf")


def runtime() -> str:
    """The LLVM module that all kernels call."""
    fields = {f"{struct}_{field}": offset for (struct, field), offset in OFFSETS.items()}
    major, minor = API_VERSION
    text = resources.files(__package__).joinpath("runtime.ll").read_text(encoding="utf-8")
    return Template(text).substitute(fields, major=major, minor=minor, metadata_extension=METADATA_EXTENSION)


def handler(name: str, tasks: Sequence[int]) -> str:
    """The function that XLA calls, which runs `@stage0`, `@stage1`, ... with so many tasks each."""
    pairs = [f"ptr @stage{n}, i64 {count}" for n, count in enumerate(tasks)] + ["ptr null, i64 0"]
    table = ", ".join(f"{{ ptr, i64 }} {{ {pair} }}" for pair in pairs)
    return f"""
@stages = private constant [{len(pairs)} x {{ ptr, i64 }}] [{table}]
declare ptr @densor_run(ptr, ptr)

define ptr @{name}(ptr %frame) {{
  %error = call ptr @densor_run(ptr %frame, ptr @stages)
  ret ptr %error
}}
"""
