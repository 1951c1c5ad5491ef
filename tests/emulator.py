"""A GPU emulator, which runs a CUDA kernel's own LLVM code on the CPU. It also has `ptxas` assemble the PTX.

Each thread is a coroutine that runs alone until it reaches a barrier or a compare-and-swap, so a missing barrier shows
as a wrong result. Blocks run on XLA's threads, and every other block runs its threads in reverse order. Shared memory
starts as NaN, and has a margin of NaN on each side to detect overruns. The instruction `ex2` is given the largest error
that NVIDIA allows.

For an instruction that a warp runs together, each thread posts its operands, pauses, and then collects its result. The
emulated `mma.sync` cuts every addend to 25 bits of the largest and truncates the sum, as the least accurate cards do
(Fasi et al., 2021, "Numerical behavior of NVIDIA tensor cores").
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

FAULTS = (
    "the threads of a block met at different barriers",
    "a thread wrote outside shared memory",
    "the threads of a warp did not run an instruction together",
)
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
  %votes = alloca {[32 x i8], [$warp_bytes x i8]}, align 32
  %warps = getelementptr i8, ptr %votes, i64 32
  call void @llvm.memset.p0.i64(ptr %warps, i8 0, i64 $warp_bytes, i1 false)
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
  %made = call ptr @thread($arguments ptr %shared, i32 %c, i32 %block, ptr %cs, ptr %warps)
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

# A warp has two boards, which its threads use in turn, so that one can post again before the others have collected.
# A board has the 16 rows of `a` and the 8 columns of `b`, of 8 words each, and then each thread's instruction and vote.
_WARP_BYTES = 2 * 4 * (24 * 8 + 2 * 32) + 4 * 32
_WARPS = Template("""
%Board = type {[24 x [8 x i32]], [32 x i32], [32 x i32]}
%warp = type {[2 x %Board], [32 x i32]}

define internal ptr @post(ptr %warps, i32 %tid, i32 %site, i1 %vote) {
  %w = udiv i32 %tid, 32
  %lane = urem i32 %tid, 32
  %turns = getelementptr %warp, ptr %warps, i32 %w, i32 1, i32 %lane
  %turn = load i32, ptr %turns
  %next = xor i32 %turn, 1
  store i32 %next, ptr %turns
  %board = getelementptr %warp, ptr %warps, i32 %w, i32 0, i32 %turn
  %sites = getelementptr %Board, ptr %board, i32 0, i32 1, i32 %lane
  store i32 %site, ptr %sites
  %votes = getelementptr %Board, ptr %board, i32 0, i32 2, i32 %lane
  %wide = zext i1 %vote to i32
  store i32 %wide, ptr %votes
  ret ptr %board
}

define internal i1 @collect(ptr %board) {
  %at = getelementptr %Board, ptr %board, i32 0, i32 1
  %sites = load <32 x i32>, ptr %at, align 4
  %low = call i32 @llvm.vector.reduce.umin.v32i32(<32 x i32> %sites)
  %high = call i32 @llvm.vector.reduce.umax.v32i32(<32 x i32> %sites)
  %together = icmp eq i32 %low, %high
  br i1 %together, label %count, label %apart
apart:
  call void inttoptr (i64 $report to ptr)(i32 2)
  br label %count
count:
  %from = getelementptr %Board, ptr %board, i32 0, i32 2
  %votes = load <32 x i32>, ptr %from, align 4
  %some = call i32 @llvm.vector.reduce.or.v32i32(<32 x i32> %votes)
  %any = trunc i32 %some to i1
  ret i1 %any
}
""")
_MMA = Template("""
define internal void @put.$kind(ptr %board, i32 %tid,
    $word %a0, $word %a1, $word %a2, $word %a3, $word %b0, $word %b1) {
  %lane = urem i32 %tid, 32
  %g = udiv i32 %lane, 4
  %t = urem i32 %lane, 4
  %own = getelementptr [8 x i32], ptr %board, i32 %g, i32 %t
  $stores
  ret void
}

define internal float @dot.$kind(ptr %rows, ptr %columns, i32 %row, i32 %column, float %c) {
  $loads
  %products = fmul <$n x double> %rows.wide, %columns.wide
  %start = fpext float %c to double
  %sizes = call <$n x double> @llvm.fabs.v${n}f64(<$n x double> %products)
  %most = call nnan double @llvm.vector.reduce.fmax.v${n}f64(<$n x double> %sizes)
  %size = call double @llvm.fabs.f64(double %start)
  %either = call double @llvm.maxnum.f64(double %most, double %size)
  %top = fadd double %either, 1.0e-200
  %bits = bitcast double %top to i64
  %exponent = and i64 %bits, -4503599627370496
  %power = bitcast i64 %exponent to double
  %unit = fdiv double %power, 16777216.0
  %per = fdiv double 1.0, %unit
  %first = insertelement <$n x double> poison, double %per, i32 0
  %pers = shufflevector <$n x double> %first, <$n x double> poison, <$n x i32> zeroinitializer
  %units = fmul <$n x double> %products, %pers
  %whole = call <$n x double> @llvm.trunc.v${n}f64(<$n x double> %units)
  %start.units = fmul double %start, %per
  %start.whole = call double @llvm.trunc.f64(double %start.units)
  %count = call reassoc double @llvm.vector.reduce.fadd.v${n}f64(double %start.whole, <$n x double> %whole)
  %sum = fmul double %count, %unit
  %all = bitcast double %sum to i64
  %kept = and i64 %all, -536870912
  %cut = bitcast i64 %kept to double
  %result = fptrunc double %cut to float
  ret float %result
}

define internal $floats @get.$kind(ptr %board, i32 %tid, float %c0, float %c1, float %c2, float %c3) {
  call i1 @collect(ptr %board)
  %lane = urem i32 %tid, 32
  %g = udiv i32 %lane, 4
  %t = urem i32 %lane, 4
  %rows = getelementptr [8 x i32], ptr %board, i32 %g
  %b = getelementptr [8 x i32], ptr %board, i32 16
  %columns = getelementptr [16 x i32], ptr %b, i32 %t
  $dots
  ret $floats %r3
}
""")
_FLOATS = "{float, float, float, float}"


def _mma(kind, word, element, mask):
    """Return the functions that emulate one form of `mma.sync`, with the layout of the PTX ISA's matrix fragments."""
    n = 16 if element == "half" else 8
    # Thread 4 g + t puts each of its words at this row and word, counted from row g and word t.
    places = {"a0": (0, 0), "a1": (8, 0), "a2": (0, 4), "a3": (8, 4), "b0": (16, 0), "b1": (16, 4)}
    stores = (
        f"%{name}.at = getelementptr [8 x i32], ptr %own, i32 {row}, i32 {at}\nstore {word} %{name}, ptr %{name}.at"
        for name, (row, at) in places.items()
    )
    loads = (
        f"""%{side}s.at = getelementptr [8 x i32], ptr %{side}s, i32 %{side}
        %{side}s.words = load <8 x i32>, ptr %{side}s.at, align 4
        %{side}s.bits = and <8 x i32> %{side}s.words, splat (i32 {mask})
        %{side}s.narrow = bitcast <8 x i32> %{side}s.bits to <{n} x {element}>
        %{side}s.wide = fpext <{n} x {element}> %{side}s.narrow to <{n} x double>"""
        for side in ("row", "column")
    )
    dots = (
        f"""%d{k} = call float @dot.{kind}(ptr %rows, ptr %columns, i32 {k // 2 * 8}, i32 {k % 2}, float %c{k})
        %r{k} = insertvalue {_FLOATS} {f"%r{k - 1}" if k else "poison"}, float %d{k}, {k}"""
        for k in range(4)
    )
    lines = {"stores": stores, "loads": loads, "dots": dots}
    return _MMA.substitute(
        {key: "\n".join(each) for key, each in lines.items()}, kind=kind, word=word, n=n, floats=_FLOATS
    )


def _as_coroutine(text):
    """Return the kernel as a coroutine for one thread. Only what is special to a GPU is replaced."""
    numbers = itertools.count(1)

    def pause(status=None):
        n = next(numbers)
        return _PAUSE.substitute(n=n, status=n if status is None else status)

    def together(result, vote, put, get):
        board = f"{result}.board"
        post = f"{board} = call ptr @post(ptr %warps, i32 %tid, i32 {next(numbers)}, i1 {vote})"
        return f"{post}\n{put}\n{pause(0)}{result} = {get}".replace("BOARD", f"ptr {board}")

    def mma(match):
        result, kind, words, floats = match.groups()
        put = f"call void @put.{kind}(BOARD, i32 %tid, {words})"
        return together(result, "false", put, f"call {_FLOATS} @get.{kind}(BOARD, i32 %tid, {floats})")

    def vote_in_block(match):
        """Each thread clears a flag, then adds its vote, and then reads the flag, with a barrier before each step."""
        result, vote = match.groups()
        flag = f"{result}.flag = getelementptr i8, ptr %warps, i64 -1\n"
        add = f"{result}.old = load i1, ptr {result}.flag\n{result}.new = or i1 {result}.old, {vote}\n"
        steps = f"store i1 false, ptr {result}.flag\n", f"{add}store i1 {result}.new, ptr {result}.flag\n"
        return flag + "".join(pause() + step for step in (*steps, f"{result} = load i1, ptr {result}.flag"))

    def head(match):
        parameters = re.sub("noalias|readonly", "", match[1])
        extra = "ptr %shared, i32 %tid, i32 %ctaid, ptr %status, ptr %warps"
        return f"define internal ptr @thread({parameters}, {extra}) presplitcoroutine {{{match[2]}{_START}{pause(0)}"

    before, kernel = text.split("define ptx_kernel")
    rules = {
        r" void @densor\((.*?)\) nounwind .*\{(\nentry:(?:\n.* = alloca .*)*)": head,
        r"call range\(.*?\) i32 @llvm\.nvvm\.read\.ptx\.sreg\.(\w+)\.x\(\)": r"add i32 %\1, 0",
        r"addrspacecast \(ptr addrspace\(3\) @shared to ptr\)": "%shared",
        r"(%\w+) = call i1 @llvm\.nvvm\.barrier.*, i1 (.*)\)": vote_in_block,
        r"call void @llvm\.nvvm\.barrier.*": lambda _: pause(),
        r"(%\w+) = call .*@llvm\.nvvm\.mma\.(\w+)[\w.]*\((.*?), (float .*)\)": mma,
        r"(%\w+) = call .*vote\.any.*, i1 (.*)\)": lambda m: together(m[1], m[2], "", "call i1 @collect(BOARD)"),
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
    report = ctypes.cast(_report, ctypes.c_void_p).value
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
        warp_bytes=-(-kernel.threads // 32) * _WARP_BYTES,
        report=report,
    )
    if re.search(r"nvvm\.(mma|vote)", kernel.llvm_ir):
        block += _WARPS.substitute(report=report)
        block += _mma("m16n8k16", "<2 x half>", "half", -1) + _mma("m16n8k8", "i32", "float", -1 << 13)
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
    monkeypatch.setattr(
        dispatch, "choose", lambda comp, name, on, *rest: choose(comp, name, name if name == "cuda" else on, *rest)
    )
    monkeypatch.setattr(ptx_launch, "call", call)
    monkeypatch.setattr(trial, "failure", lambda: None)
    faults.clear()
    with jax.default_device(jax.devices("cpu")[0]):
        yield
    assert not faults, set(faults)
