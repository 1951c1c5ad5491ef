"""From LLVM text to a custom call that XLA knows.

Code is never freed: a compiled JAX function may call it at any later time. Equal kernels share theirs.
"""

import ctypes
import functools
import hashlib
import threading
import warnings
from collections.abc import Sequence

import jax
import llvmlite.binding as llvm

from densor.compiler.cpu import abi, memory, target
from densor.compiler.cpu.stage import Stage
from densor.compiler.cpu.target import Target
from densor.errors import DensorWarning

_HANDLER = "densor_kernel"
_HUGE_LINES = 20_000  # LLVM's optimisations take more than linear time, so longer code goes without
_lock = threading.RLock()  # LLVM's context is not safe for threads
_registered: set[str] = set()


def module_text(stages: Sequence[Stage]) -> str:
    functions = [stage.builder.definition(f"stage{n}", "ptr %buffers, i64 %task") for n, stage in enumerate(stages)]
    called = {name: text for stage in stages for name, text in stage.builder.declarations.items()}
    return "\n".join([memory.ZEROS, *called.values(), *functions, abi.handler(_HANDLER, [s.tasks for s in stages])])


def _machine(cpu: Target, level: int) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    kind = llvm.Target.from_triple(cpu.triple)
    return kind.create_target_machine(cpu.cpu, cpu.features, opt=level, codemodel="jitdefault", jit=True)


_shared_machine = functools.cache(_machine)


def _optimised(text: str, cpu: Target, level: int) -> tuple[llvm.ModuleRef, llvm.TargetMachine]:
    """The emitter has hoisted, blocked and vectorised already, so few passes are needed."""
    level = level if text.count("\n") < _HUGE_LINES else 0
    machine, module = _shared_machine(cpu, level), llvm.parse_assembly(text)
    module.triple, module.data_layout = cpu.triple, str(machine.target_data)
    module.verify()
    if level:
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.add_aggressive_dce_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=level)))
    return module, machine


def assembly(text: str, cpu: Target) -> str:
    with _lock:
        module, machine = _optimised(text, cpu, 2)
        return machine.emit_assembly(module)


@functools.cache
def _engine() -> llvm.ExecutionEngine:
    module, _ = _optimised(abi.runtime(), target.host(), 0)
    engine = llvm.create_mcjit_compiler(module, _machine(target.host(), 0))  # which owns that machine
    engine.finalize_object()
    return engine


def register(text: str, cpu: Target) -> str:
    """Compile a module, and give the name of its custom call."""
    name = f"densor_{hashlib.sha256(f'{cpu}{text}'.encode()).hexdigest()[:24]}"
    with _lock:
        if name not in _registered:
            module, machine = _optimised(text.replace(_HANDLER, name), cpu, 2)
            engine = _engine()
            engine.add_object_file(llvm.ObjectFileRef.from_data(machine.emit_object(module)))
            engine.finalize_object()
            capsule = jax.ffi.pycapsule(ctypes.c_void_p(engine.get_function_address(name)))
            jax.ffi.register_ffi_target(name, capsule, platform="cpu")
            _registered.add(name)
    return name


def _handshake() -> None:
    if ctypes.sizeof(ctypes.c_void_p) != 8:
        raise OSError("this is not a 64-bit machine")
    process = ctypes.CDLL(None)
    for function in abi.C_FUNCTIONS:  # LLVM would end the process over a missing one
        getattr(process, function)
    llvm.check_jit_execution()
    jax.devices("cpu")  # until XLA is running, it only queues a registration
    register(module_text([]), target.host())


@functools.cache
def is_available() -> bool:
    """Whether XLA takes our code here. If not, this warns once."""
    try:
        _handshake()
    except (OSError, RuntimeError, AttributeError, TypeError, ValueError) as error:
        warnings.warn(
            f"densor cannot run native code with jax {jax.__version__} on this machine ({error}), so kernels use "
            "the slower xla back end. A newer densor or an older jax may mend this.",
            DensorWarning,
            stacklevel=1,
        )
        return False
    return True
