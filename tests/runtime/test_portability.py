"""Native code needs only a small stack, and a few functions that every operating system has."""

import random
import re
import struct

import jax
import llvmlite.binding as llvm
import numpy as np
import pytest
from helpers import CLOUD, on_cpu, run_python
from kernels.backends.cpu.test_schedules import TARGETS

import densor as dn
from densor.kernels.backends import dispatch
from densor.kernels.backends.cpu import schedule, scheduler
from densor.kernels.backends.cpu.backend import Native
from densor.llvm import target
from densor.runtime import cpu_jit, ffi

LOG_MATMUL = "def f(float(N, K) a, float(K, M) b) -> o { o(i, j) logsumexp=! a(i, k) + b(k, j) }"
DISTANCES = [(999, 3), (1001, 3), (1001,)]
# On Windows llvmlite appends "-elf" to the triple, because LLVM's JIT links only ELF there.
WINDOWS = target.make_target("x86_64-pc-windows-msvc-elf", "x86-64-v3", "+avx2,+fma")
MACOS = target.make_target("arm64-apple-darwin23.0.0", "apple-m1", "")


def modules(monkeypatch, cpu, source, dims, dtype=np.float32, gradient=False):
    """Return the LLVM modules of a program or its gradient for a processor, without compiling them."""
    assert cpu_jit.unavailable_reason() is None
    texts, kernel = [], dn.define(source, backend="cpu")
    function = jax.grad(lambda *args: kernel(*args).sum()) if gradient else kernel
    with monkeypatch.context() as patch:
        patch.setattr(target, "host", lambda: cpu)
        patch.setattr(cpu_jit, "register", lambda text, *_: texts.append(text) or "unused")
        traced = jax.jit(function).trace(*(jax.ShapeDtypeStruct(shape, dtype) for shape in dims))
        traced.lower(lowering_platforms=("cpu",))
    assert texts
    return texts


def frame(text, cpu):
    return target.frame_bytes(target.assembly(text, cpu))


@pytest.mark.parametrize("cpu", [*TARGETS.values(), WINDOWS, MACOS], ids=[*TARGETS, "Windows", "macOS"])
@pytest.mark.parametrize("size", [1000, 20_000, 20_000_000])
def test_a_frame_of_known_size_is_measured(size, cpu):
    text = f"""declare void @use(ptr)
        define void @f() {{ %a = alloca [{size} x i8], align 64  call void @use(ptr %a)  ret void }}"""
    assert size <= frame(text, cpu) <= size + 256


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize(
    ("source", "dims"),
    [
        (LOG_MATMUL, [(32, 3800), (3800, 32)]),
        (CLOUD, [(999, 250), (777, 250), (777,)]),
        ("def f(float(N, M) a) -> o { o(j) +=! a(i, j) * a(i, j) }", [(5000, 5000)]),
    ],
    ids=["packed blocks", "tables", "accumulators"],
)
def test_the_frame_is_bounded_under_any_schedule(source, dims, name, monkeypatch):
    rng = random.Random(f"{name}{dims}")
    monkeypatch.setattr(scheduler._Layout, "_cost", lambda *_: rng.uniform(1, 2) * 8 * schedule.TASK_COST)
    for text in modules(monkeypatch, TARGETS[name], source, dims, gradient=True):
        assert frame(text, TARGETS[name]) <= cpu_jit.MAX_FRAME_BYTES


def many_live_values(count):
    """Return a program that computes a chain of values, and needs every one of them again after the last."""
    links = "".join(f", t{n + 1} = t{n} * 0.999" for n in range(count))
    total = " + ".join(f"t{n}" for n in reversed(range(count + 1)))
    return f"def f(float(N, M) x) -> y {{ y(i) +=! {total} where t0 = x(i, j){links} }}"


def many_constants(count):
    """Return a program with many constants, each of which LLVM would hoist out of the loop as a vector, and spill."""
    return f"def f(float(N, M) x) -> y {{ y(i, j) = {' + '.join(f'(x(i, j) - {n}.5)' for n in range(count))} }}"


@pytest.mark.parametrize("source", [many_live_values, many_constants])
def test_values_that_would_overflow_the_frame_go_to_the_heap(source, monkeypatch):
    cpu = TARGETS["AVX-512"]
    (text,) = modules(monkeypatch, cpu, source(2400), [(64, 640)])
    assert frame(text, cpu) <= cpu_jit.MAX_FRAME_BYTES


@on_cpu()
@pytest.mark.parametrize("shortcuts", ["0", "1"])
def test_code_that_spills_to_the_heap_gives_the_same_bits(shortcuts, monkeypatch):
    monkeypatch.setenv("DENSOR_SHORTCUTS", shortcuts)
    args = [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in DISTANCES]
    expected = dn.define(CLOUD)(*args)
    texts, llvm_ir = [], Native.llvm_ir
    monkeypatch.setattr(Native, "llvm_ir", lambda *args: texts.append(llvm_ir(*args)) or texts[-1])
    monkeypatch.setattr(cpu_jit, "MAX_FRAME_BYTES", 0)
    np.testing.assert_array_equal(dn.define(CLOUD)(*args), expected)
    assert target.UNOPTIMISED in texts[0]


def test_a_log_matrix_product_runs_in_a_thread_with_a_small_stack():
    output = run_python(
        f"""
import threading, jax, numpy as np, scipy.special, densor as dn
jax.config.update("jax_cpu_enable_async_dispatch", False)  # so that the calling thread runs the kernel
a, b = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((32, 3800), (3800, 32)))
compiled = jax.jit(dn.define({LOG_MATMUL!r})).lower(a, b).compile()
expected = scipy.special.logsumexp(a[:, :, None].astype(float) + b, axis=1)
threading.stack_size(256 << 10)
thread = threading.Thread(target=lambda: print(np.abs(compiled(a, b) - expected).max()))
thread.start()
thread.join()
""",
        JAX_PLATFORMS="cpu",
    )
    assert float(output) < 1e-5


@on_cpu()
def test_a_workspace_that_cannot_be_allocated_is_an_error(monkeypatch):
    handler = ffi.handler
    monkeypatch.setattr(ffi, "handler", lambda name, tasks, size: handler(name, tasks, 1 << 62))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="could not allocate the workspace"):
        dn.define("def f(float(N) x) -> s { s +=! x(i) }")(np.ones(3)).block_until_ready()


def undefined_symbols(code):
    """Return the names that a 64-bit ELF or Mach-O object leaves for the linker to find."""
    if code.startswith(b"\x7fELF"):
        sections = {section.name(): section.data() for section in llvm.ObjectFileRef.from_data(code).sections()}
        names = sections[b".strtab"]
        starts = [start for start, section in struct.iter_unpack("<I2xH16x", sections[b".symtab"]) if not section]
    else:
        at = 32
        while struct.unpack_from("<I", code, at)[0] != 2:  # Load commands follow the header, and 2 is LC_SYMTAB.
            at += struct.unpack_from("<I", code, at + 4)[0]
        table, count, strings = struct.unpack_from("<3I", code, at + 8)
        names, entries = code[strings:], struct.iter_unpack("<IxB10x", code[table : table + 16 * count])
        starts = [start + 1 for start, section in entries if not section]  # A name in C gets a leading underscore.
    return {names[start : names.index(b"\0", start)].decode() for start in starts} - {""}


EVERY_FUNCTION = """def f(float(N, M) x) -> (y) {
    a(i) +=! sin(x(i, j)) + cos(x(i, j)) + floor(x(i, j)) + ceil(x(i, j)) + round(x(i, j)) + x(i, j) % 3
    b(i) max=! pow(x(i, j), erf(a(i))) + tanh(log1p(x(i, j))) + sqrt(x(i, j)) + int(x(i, j)) / int(a(i))
    n(i) argmin=! x(i, j) * b(i)
    y(j) = x(0, j)
    y(n(i)) += b(i)
}"""


@pytest.mark.parametrize(
    ("cpu", "magic"),
    [(WINDOWS, b"\x7fELF"), (MACOS, b"\xcf\xfa\xed\xfe"), (TARGETS["SSE2"], b"\x7fELF")],
    ids=["Windows", "macOS", "Linux"],
)
def test_code_for_each_system_calls_only_what_that_system_has(cpu, magic, monkeypatch, x64):
    texts = [
        ffi.runtime(cpu),
        *modules(monkeypatch, cpu, LOG_MATMUL, [(32, 3800), (3800, 32)]),
        *modules(monkeypatch, cpu, CLOUD, DISTANCES),
        *modules(monkeypatch, cpu, EVERY_FUNCTION, [(99, 99)], np.float32),
        *modules(monkeypatch, cpu, EVERY_FUNCTION, [(99, 99)], np.float64),
    ]
    called = set()
    for text in texts:
        with target.lock:
            module, generator = target.parse_and_optimise(text, cpu, 2)
            code = generator.emit_object(module)
        assert code.startswith(magic)
        called |= undefined_symbols(code)
    assert {"malloc", "densor_run"} <= called <= {"densor_run", *ffi.system_functions(cpu)}
    assert ("sched_yield" in called) != (cpu is WINDOWS)
    assert ("__chkstk" in called) == (cpu is WINDOWS)


def refuse_executable_memory():
    raise OSError("cannot allocate executable memory")


@pytest.mark.parametrize(
    ("module", "name", "replacement", "cause"),
    [
        (llvm, "check_jit_execution", refuse_executable_memory, "executable memory"),
        (ffi, "system_functions", lambda cpu: ["malloc", "absent_function"], "libraries lack absent_function)"),
    ],
)
def test_the_warning_gives_the_true_cause(module, name, replacement, cause, monkeypatch):
    monkeypatch.setattr(module, name, replacement)
    monkeypatch.setattr(cpu_jit, "_engine", cpu_jit._engine.__wrapped__)
    monkeypatch.setattr(cpu_jit, "_addresses", {})
    monkeypatch.setattr(cpu_jit, "unavailable_reason", cpu_jit.unavailable_reason.__wrapped__)
    dispatch._warn_once.cache_clear()
    kernel = dn.define("def f(float(N) x) -> s { s +=! x(i) }", backend="cpu")
    with pytest.warns(dn.DensorWarning, match=re.escape(cause)) as caught:
        assert "native code cannot be called here" in kernel.explain(np.ones(3))
    assert "jax" not in str(caught[0].message)
