"""LLVM's passes and code generators, for any target."""

import functools
import hashlib
import re
import threading

import llvmlite.binding as llvm

from densor.llvm.target import Target

_HUGE_LINES = 20_000  # LLVM's optimisations take more than linear time, so longer CPU code goes without
_LONGEST_NAME = 120  # enough for any ordinary name, and it still fits on a line of a profile
UNOPTIMISED = "noinline optnone"  # LLVM's attributes for a function
# How a prologue makes room: on x86, on x86 under Windows, and on Arm, where a large frame takes several steps.
_ALLOCATION = re.compile(
    r"subq\s+\$(\d+), %rsp|movl\s+\$(\d+), %eax\n.*__chkstk|sub\s+(?:sp|x9), (?:sp|x9), #(\d+)(, lsl #12)?"
)
lock = threading.RLock()  # LLVM's context is not safe for threads


def symbol(name: str, code: str) -> str:
    """A name for generated code that profilers can show and every assembler accepts.

    It holds `name` in ASCII, and a digest of the code that tells apart kernels of one name, such as those for other
    shapes or the parts of a gradient.
    """
    plain = re.sub(r"\W", "_", name.encode("ascii", "backslashreplace").decode().replace("\\", ""))
    if len(plain) > _LONGEST_NAME:  # The end says which derivative this is.
        plain = plain[: _LONGEST_NAME // 2] + plain[-_LONGEST_NAME // 2 :]
    return f"densor_{plain}_{hashlib.sha256(code.encode()).hexdigest()[:16]}"


def new_machine(target: Target, level: int) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    kind = llvm.Target.from_triple(target.triple)
    options = {"codemodel": "default"} if target.is_gpu else {"codemodel": "jitdefault", "jit": True}
    return kind.create_target_machine(target.cpu, target.features, opt=level, **options)


_shared_machine = functools.cache(new_machine)


def is_unoptimised(text: str) -> bool:
    """Whether a module for a CPU is compiled without optimisation: it is huge, or a function asks for that."""
    return text.count("\n") >= _HUGE_LINES or UNOPTIMISED in text


def optimised(text: str, target: Target, level: int) -> tuple[llvm.ModuleRef, llvm.TargetMachine]:
    """The emitter has hoisted, blocked and vectorised already, so few passes are needed."""
    level = 0 if is_unoptimised(text) and not target.is_gpu else level
    machine, module = _shared_machine(target, level), llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    if level:
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.add_aggressive_dce_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=level)))
    return module, machine


def assembly(text: str, target: Target) -> str:
    with lock:
        module, machine = optimised(text, target, 2)
        return machine.emit_assembly(module)


def frame_bytes(code: str) -> int:
    """The size of the largest stack frame in some assembly for x86-64 or 64-bit Arm, less the saved registers."""

    def allocated(function: str) -> int:
        steps = _ALLOCATION.findall(function)
        return sum(int(x86 or windows or arm) << (12 if shifted else 0) for x86, windows, arm, shifted in steps)

    return max(map(allocated, code.split("-- Begin function")))
