"""A GPU emulator, which runs a CUDA kernel's own LLVM code on the CPU. It also has `ptxas` assemble the PTX.

Each thread is a coroutine that runs alone until it reaches a barrier or a compare-and-swap, so a missing barrier shows
as a wrong result. Blocks run on XLA's threads, and every other block runs its threads in reverse order. Shared memory
starts as NaN, and has a margin of NaN on each side to detect overruns. The instruction `ex2` is given the largest error
that NVIDIA allows.
"""

import contextlib
import ctypes
import functools
import hashlib
import itertools
import re
from string import Template

import jax
import llvmlite.binding as llvm

from benchmarks.kernels import instructions
from densor.kernels.backends import dispatch
from densor.kernels.backends.cuda import trial
from densor.llvm import target
from densor.runtime import cpu_jit, ffi, ptx_launch

FAULTS = ("the threads of a block met at different barriers", "a thread wrote outside shared memory")
MARGIN = 4096
faults = []
_report = ctypes.CFUNCTYPE(None, ctypes.c_int32)(lambda number: faults.append(FAULTS[number]))

# A thread's status is 0 while it can run, the number of its barrier while it waits, and -1 at its end.
_START = """
  %id = call token @llvm.coro.id(i32 0, ptr null, ptr null, ptr null)
  %size = call i64 @llvm.coro.size.i64()
  %frame = call ptr @malloc(i64 %size)
  %handle = call ptr @llvm.coro.begin(token %id, ptr %frame)
"""
_PAUSE = Template("""store i32 $status, ptr %status
  %pause$n = call i8 @llvm.coro.suspend(token none, i1 false)
  switch i8 %pause$n, label %leave [i8 0, label %resume$n  i8 1, label %leave]
  resume$n:
  """)
_END = """unreachable
  leave:
  call void @llvm.coro.end(ptr %handle, i1 false, token none)
  ret ptr %handle"""
_BLOCK = Template("""
declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @memcmp(ptr, ptr, i64)

define internal float @ex2(float %x) {
  %exact = call float @llvm.exp2.f32(float %x)
  %bits = bitcast float %x to i32
  %odd = trunc i32 %bits to i1
  %error = select i1 %odd, float 0x3FF0000020000000, float 0x3FEFFFFFC0000000
  %rough = fmul float %exact, %error
  %tiny = fcmp olt float %rough, 0x3810000000000000
  %flushed = select i1 %tiny, float 0.0, float %rough
  %zero = fcmp oeq float %x, 0.0
  %result = select i1 %zero, float 1.0, float %flushed
  ret float %result
}

define internal void @stage0(ptr %buffers, i64 %task, ptr %workspace) {
entry:
  %handles = alloca [$threads x ptr]
  %statuses = alloca [$threads x i32]
  %memory = alloca [$total x i8], align 16
  %fresh = alloca [$margin x i8]
  call void @llvm.memset.p0.i64(ptr %memory, i8 -1, i64 $total, i1 false)
  call void @llvm.memset.p0.i64(ptr %fresh, i8 -1, i64 $margin, i1 false)
  %shared = getelementptr i8, ptr %memory, i64 $margin
  %beyond = getelementptr i8, ptr %shared, i64 $shared
  %block = trunc i64 %task to i32
  %backwards = trunc i64 %task to i1
  $loads
  br label %create
create:
  %c = phi i32 [0, %entry], [%c1, %create]
  %cs = getelementptr i32, ptr %statuses, i32 %c
  %ch = getelementptr ptr, ptr %handles, i32 %c
  %made = call ptr @thread($arguments ptr %shared, i32 %c, i32 %block, ptr %cs)
  store ptr %made, ptr %ch
  %c1 = add i32 %c, 1
  %cmore = icmp slt i32 %c1, $threads
  br i1 %cmore, label %create, label %sweep
sweep:
  br label %visit
visit:
  %v = phi i32 [0, %sweep], [%v1, %visited]
  %busy = phi i1 [false, %sweep], [%busy1, %visited]
  %mirror = sub i32 $last, %v
  %t = select i1 %backwards, i32 %mirror, i32 %v
  %vs = getelementptr i32, ptr %statuses, i32 %t
  %state = load i32, ptr %vs
  %ready = icmp eq i32 %state, 0
  br i1 %ready, label %run, label %visited
run:
  %vh = getelementptr ptr, ptr %handles, i32 %t
  %handle = load ptr, ptr %vh
  call void @llvm.coro.resume(ptr %handle)
  br label %visited
visited:
  %busy1 = or i1 %busy, %ready
  %v1 = add i32 %v, 1
  %vmore = icmp slt i32 %v1, $threads
  br i1 %vmore, label %visit, label %swept
swept:
  br i1 %busy1, label %sweep, label %met
met:
  %second = getelementptr i32, ptr %statuses, i32 1
  %unequal = call i32 @memcmp(ptr %statuses, ptr %second, i64 $last_bytes)
  %apart = icmp ne i32 %unequal, 0
  br i1 %apart, label %diverged, label %together
diverged:
  call void inttoptr (i64 $report to ptr)(i32 0)
  ret void
together:
  %where = load i32, ptr %statuses
  %ended = icmp eq i32 %where, -1
  call void @llvm.memset.p0.i64(ptr %statuses, i8 0, i64 $status_bytes, i1 false)
  br i1 %ended, label %release, label %sweep
release:
  %r = phi i32 [0, %together], [%r1, %release]
  %rh = getelementptr ptr, ptr %handles, i32 %r
  %frame = load ptr, ptr %rh
  call void @free(ptr %frame)
  %r1 = add i32 %r, 1
  %rmore = icmp slt i32 %r1, $threads
  br i1 %rmore, label %release, label %margins
margins:
  %below = call i32 @memcmp(ptr %memory, ptr %fresh, i64 $margin)
  %above = call i32 @memcmp(ptr %beyond, ptr %fresh, i64 $margin)
  %either = or i32 %below, %above
  %spoilt = icmp ne i32 %either, 0
  br i1 %spoilt, label %overrun, label %done
overrun:
  call void inttoptr (i64 $report to ptr)(i32 1)
  br label %done
done:
  ret void
}
""")


def _as_coroutine(text):
    """Return the kernel as a coroutine for one thread. Only what is special to a GPU is replaced."""
    numbers = itertools.count(1)

    def pause(status=None):
        n = next(numbers)
        return _PAUSE.substitute(n=n, status=n if status is None else status)

    def head(match):
        parameters = re.sub("noalias|readonly", "", match[1])
        extra = "ptr %shared, i32 %tid, i32 %ctaid, ptr %status"
        return f"define internal ptr @thread({parameters}, {extra}) presplitcoroutine {{{match[2]}{_START}{pause(0)}"

    before, kernel = text.split("define ptx_kernel")
    rules = {
        r" void @densor\((.*?)\) nounwind .*\{(\nentry:(?:\n.* = alloca .*)*)": head,
        r"call range\(.*?\) i32 @llvm\.nvvm\.read\.ptx\.sreg\.(\w+)\.x\(\)": r"add i32 %\1, 0",
        r"addrspacecast \(ptr addrspace\(3\) @shared to ptr\)": "%shared",
        r"call void @llvm\.nvvm\.barrier.*": lambda _: pause(),
        r"%\w+ = cmpxchg": lambda match: pause(0) + match[0],
        r'syncscope\("device"\)': "",
        r"ret void": lambda _: pause(-1) + _END,
    }
    for pattern, replacement in rules.items():
        kernel = re.sub(pattern, replacement, kernel)
    before = re.sub(r"^(@shared = |declare .*@llvm\.nvvm).*", "", before, flags=re.MULTILINE)
    return re.sub(r"@llvm\.nvvm\.ex2[\w.]*", "@ex2", before + kernel)


def shared_bytes(kernel):
    return int(match[1]) if (match := re.search(r"@shared = .*\[(\d+) x i8\]", kernel.llvm_ir)) else 0


def _module(kernel, name):
    """Return a CPU module that runs each block of the kernel as one task."""
    count = len(re.search(r"@densor\((.*?)\)", kernel.llvm_ir)[1].split(","))
    loads = (
        f"%at{n} = getelementptr ptr, ptr %buffers, i64 {n}\n%buffer{n} = load ptr, ptr %at{n}" for n in range(count)
    )
    block = _BLOCK.substitute(
        threads=kernel.threads,
        last=kernel.threads - 1,
        last_bytes=4 * (kernel.threads - 1),
        status_bytes=4 * kernel.threads,
        shared=shared_bytes(kernel),
        margin=MARGIN,
        total=shared_bytes(kernel) + 2 * MARGIN,
        loads="\n".join(loads),
        arguments="".join(f"ptr %buffer{n}, " for n in range(count)),
        report=ctypes.cast(_report, ctypes.c_void_p).value,
    )
    return _as_coroutine(kernel.llvm_ir) + block + ffi.handler(name, [kernel.blocks])


@functools.cache
def _host():
    host = target.make_target(
        llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    )
    return host, target.new_machine(host, 0)


def compile_for_host(kernel):
    """Return the name of a custom call that runs the kernel on the CPU, and the address of its handler."""
    assert cpu_jit.unavailable_reason() is None
    assert 1 <= kernel.threads <= 1024
    name = f"emulated_{hashlib.sha256(repr(kernel).encode()).hexdigest()[:24]}"
    with target.lock:
        host, generator = _host()
        module, _ = target.parse_and_optimise(_module(kernel, name), host, 0)
        passes = llvm.create_pass_builder(generator, llvm.create_pipeline_tuning_options(speed_level=0))
        passes.getModulePassManager().run(module, passes)  # These passes turn coroutines into functions.
        cpu_jit._engine().add_object_file(llvm.ObjectFileRef.from_data(generator.emit_object(module)))
        cpu_jit._engine().finalize_object()
        return name, cpu_jit._engine().get_function_address(name)


@functools.cache
def registered(kernel):
    """Check the kernel's PTX, register its emulation with XLA, and return the name and the address of that."""
    ptx = ptx_launch.named_ptx(kernel)
    assert shared_bytes(kernel) <= 48 << 10
    for architecture in instructions.ARCHITECTURES if instructions.tool("ptxas") else ():
        instructions.assemble(ptx, architecture)
    # ptxas may fuse a multiplication and an addition unless their rounding is named.
    assert not re.search(r"\b(add|sub|mul)(\.ftz)?\.f(32|64)", ptx.replace("global.add", ""))
    name, address = compile_for_host(kernel)
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(ctypes.c_void_p(address)), platform="cpu")
    return name, address


def call(kernel, results, buffers, aliases):
    """Emulate `ptx_launch.call`."""
    return list(jax.ffi.ffi_call(registered(kernel)[0], results, input_output_aliases=dict(aliases))(*buffers))


@contextlib.contextmanager
def emulated(monkeypatch):
    """Make `backend="cuda"` run in the emulator, and fail afterwards if a kernel misused barriers or shared memory."""
    choose = dispatch.choose
    monkeypatch.setattr(dispatch, "choose", lambda comp, name, on: choose(comp, name, name if name == "cuda" else on))
    monkeypatch.setattr(ptx_launch, "call", call)
    monkeypatch.setattr(trial, "failure", lambda: None)
    faults.clear()
    with jax.default_device(jax.devices("cpu")[0]):
        yield
    assert not faults, set(faults)
