"""From LLVM text to a custom call that XLA knows.

Code is never freed: a compiled JAX function may call it at any later time. Equal kernels share theirs.
"""

import ctypes
import functools
import hashlib
from collections.abc import Sequence

import jax
import llvmlite.binding as llvm

from densor._common.errors import warn
from densor.kernels.backends.cpu.stage import PARAMETERS, Stage
from densor.llvm import memory, target
from densor.llvm.machine import assembly, frame_bytes, is_unoptimised, lock, new_machine, optimised, symbol
from densor.llvm.target import Target
from densor.runtime import ffi

MAX_FRAME_BYTES = 128 << 10  # a quarter of the stack that macOS gives a thread
_HANDLER = "densor_kernel"
_registered: set[str] = set()
_addresses: dict[str, int] = {}  # of the handlers, by a digest of their code


def module_text(stages: Sequence[Stage], cpu: Target) -> str:
    """The LLVM module of a kernel, in which no stack frame is over `MAX_FRAME_BYTES`.

    Large arrays are in the workspace already, so only LLVM's own spills can exceed that. They are measured if a stage
    has enough values to do so. In the rare case that they do, the stages spill to the workspace instead.
    """
    called = {name: text for stage in stages for name, text in stage.builder.declarations.items()}

    def module(spills: bool) -> str:
        functions = [stage.builder.procedure(f"stage{n}", PARAMETERS, spills) for n, stage in enumerate(stages)]
        workspace_bytes = max((function.workspace_bytes for function in functions), default=0)
        handler = ffi.handler(_HANDLER, [stage.tasks for stage in stages], workspace_bytes)
        return "\n".join([memory.ZEROS, *called.values(), *(function.text for function in functions), handler])

    text = module(spills=False)
    if all(stage.builder.most_frame_bytes <= MAX_FRAME_BYTES for stage in stages):
        return text
    # A huge module is not optimised in any case, so it loses nothing by spilling, and need not be compiled twice.
    return module(spills=True) if is_unoptimised(text) or _frame_bytes(text, cpu) > MAX_FRAME_BYTES else text


@functools.lru_cache(maxsize=16)
def _frame_bytes(text: str, cpu: Target) -> int:
    return frame_bytes(assembly(text, cpu))


@functools.cache
def _engine() -> llvm.ExecutionEngine:
    """LLVM's linker, with the runtime loaded. An `OSError` says why this machine cannot have one."""
    if ctypes.sizeof(ctypes.c_void_p) != 8:
        raise OSError("this is not a 64-bit Python")
    llvm.check_jit_execution()
    host = target.host()
    module, _ = optimised(ffi.runtime(host), host, 0)
    engine = llvm.create_mcjit_compiler(module, new_machine(host, 0))  # which owns that machine
    # Making an engine lets LLVM search the process's libraries. Linking would end the process over a missing function.
    if missing := [name for name in ffi.system_functions(host) if not llvm.address_of_symbol(name)]:
        raise OSError(f"the system's libraries lack {', '.join(missing)}")
    engine.finalize_object()
    return engine


def handler_address(text: str, cpu: Target) -> int:
    """Compile a module, unless an equal one has been compiled, and give the address of its handler."""
    name = f"densor_{hashlib.sha256(f'{cpu}{text}'.encode()).hexdigest()[:24]}"
    with lock:
        if name not in _addresses:
            module, machine = optimised(text.replace(_HANDLER, name), cpu, 2)
            engine = _engine()
            engine.add_object_file(llvm.ObjectFileRef.from_data(machine.emit_object(module)))
            engine.finalize_object()
            _addresses[name] = engine.get_function_address(name)
        return _addresses[name]


def register(text: str, cpu: Target, name: str) -> str:
    """Make a module known to XLA, and give the name of its custom call, which has `name` in it."""
    call = symbol(name, f"{cpu}{text}")
    with lock:
        if call not in _registered:
            capsule = jax.ffi.pycapsule(ctypes.c_void_p(handler_address(text, cpu)))
            jax.ffi.register_ffi_target(call, capsule, platform="cpu")
            _registered.add(call)
    return call


def _obstacle() -> str | None:
    """Why native code cannot run here, or None if it can. LLVM is tried before XLA, to put the blame where it lies."""
    text = module_text([], target.host())
    try:
        handler_address(text, target.host())
    except (OSError, RuntimeError) as error:
        return f"LLVM cannot load code on this machine ({error})."
    try:
        jax.devices("cpu")  # until XLA is running, it only queues a registration
    except RuntimeError as error:
        return f"JAX has no CPU back end in this process ({error}). Add `cpu` to JAX_PLATFORMS."
    try:
        register(text, target.host(), "handshake")
    except (RuntimeError, AttributeError, TypeError, ValueError) as error:
        return f"jax {jax.__version__} refuses to call it ({error}). A newer densor or an older jax may mend this."
    return None


@functools.cache
def is_available() -> bool:
    """Whether native code can run here. If not, this warns once."""
    if obstacle := _obstacle():
        warn(f"Kernels use the slower xla back end, because densor cannot run native code: {obstacle}")
    return obstacle is None
