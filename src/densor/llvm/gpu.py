"""The builder of a CUDA kernel, which adds threads, shared memory, atomics and tensor cores to `Builder`.

A CUDA kernel is the function that every thread runs. It is launched on a one-dimensional grid of blocks, each of which
has the same number of threads. Only the threads of one block can use the same shared memory or wait at a barrier. A
*warp* is 32 consecutive threads of a block, which run some instructions together.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from densor.llvm.builder import Builder
from densor.llvm.target import CUDA
from densor.llvm.values import BOOL, F32, I32, POINTER, Value

# Every kernel has this name in LLVM text, so that kernels that differ only in name are compiled once.
# `runtime/ptx_launch.py` puts the real name into the compiled PTX.
NAME = "densor"
# This alignment of shared memory lets a thread read four floats with one instruction.
_ALIGNMENT = 16
_ORDER = 'syncscope("device") monotonic'  # Atomics are relaxed, and are atomic among all the threads of the GPU.
# The GPU's atomic instructions, by reduction and then by NumPy's `dtype.kind`. Products, and the max and min of floats,
# are not listed.
_ATOMICS = {"sum": {"f": "fadd", "i": "add", "u": "add"}, **{op: {"i": op, "u": f"u{op}"} for op in ("max", "min")}}
# The matrix instruction for each format of operands, and LLVM's type for one register of them.
_MMA = {"float16": ("m16n8k16.row.col.f32.f32", "<2 x half>"), "tf32": ("m16n8k8.row.col.tf32", "i32")}


class GpuKernel(NamedTuple):
    """A finished kernel and the size of its grid. Its parameters are the buffers `%in0`, ... and then `%out0`, ..."""

    llvm_ir: str
    blocks: int
    threads: int  # in each block
    name: str = ""  # what a profiler shows


class GpuBuilder(Builder):
    """One CUDA kernel under construction."""

    def __init__(self) -> None:
        super().__init__(CUDA)
        self.shared_bytes = 0  # the shared memory allocated so far

    def grid_index(self, register: str, count: int) -> Value:
        """Return the thread's number in its block if `register` is "tid", or the block's number if it is "ctaid".

        LLVM is told that the number is below `count`.
        """
        name = f"llvm.nvvm.read.ptx.sreg.{register}.x"
        self.declarations[name] = f"declare i32 @{name}()"
        return self.emit(f"call range(i32 0, {count}) i32 @{name}()", I32)

    def parameter(self, name: str) -> Value:
        """Return the address of a buffer, by a name such as "in0" or "out1"."""
        return Value(self, f"%{name}", POINTER)

    def shared_array(self, count: int, dtype: np.dtype) -> Value:
        """Allocate `count` elements of shared memory, and return their address."""
        start = self.shared_bytes
        self.shared_bytes += -(-count * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        return self.element(Value(self, "addrspacecast (ptr addrspace(3) @shared to ptr)", POINTER), start)

    def barrier(self) -> None:
        """Wait for all threads of the block. Every one of them must reach this same barrier."""
        name = "llvm.nvvm.barrier.cta.sync.aligned.all"
        self.declarations[name] = f"declare void @{name}(i32)"
        self.emit_void(f"call void @{name}(i32 0)")

    def any_in_block(self, condition: Value) -> Value:
        """Return whether `condition` is true in some thread of the block. This is a barrier too."""
        name = "llvm.nvvm.barrier.cta.red.or.aligned.all"
        self.declarations[name] = f"declare i1 @{name}(i32, i1)"
        return self.emit(f"call i1 @{name}(i32 0, {condition})", BOOL)

    def load_words(self, address: Value) -> list[Value]:
        """Load four 32-bit words of a read-only buffer with one instruction. `address` must be a multiple of 16."""
        words = self.pure(f"load <4 x i32>, {address}, align {_ALIGNMENT}", I32, 4)
        return [words.lane(n) for n in range(4)]

    def any_in_warp(self, condition: Value) -> Value:
        """Return whether `condition` is true in some thread of the warp. All of its threads must run this together."""
        name = "llvm.nvvm.vote.any.sync"
        self.declarations[name] = f"declare i1 @{name}(i32, i1)"
        return self.emit(f"call i1 @{name}(i32 -1, {condition})", BOOL)

    def scheduling_fence(self) -> None:
        """Keep `ptxas` from moving instructions across this point. All threads of a warp must run this together.

        The fence is a loop that ends at once, which neither LLVM nor `ptxas` can tell.
        """
        self.repeat_until(lambda: self.any_in_warp(self.const(True, BOOL)))

    def mma(self, kind: str, a: Sequence[Value], b: Sequence[Value], c: Sequence[Value]) -> list[Value]:
        """Return the 16 x 8 matrix `a @ b + c`, by the instruction `mma.sync`. All threads of a warp must run it.

        `kind` is the format of `a` and `b`, which is "float16" or "tf32". Each thread holds four words of `a`, two of
        `b`, and four floats of `c`. Thread `4 * g + t` of the warp holds these elements, by the PTX ISA's section on
        matrix fragments, where a word is one tf32 number or two float16 numbers that are neighbours in the sum:

            a   words t and t + 4 of rows g and g + 8, in the order (g, t), (g + 8, t), (g, t + 4), (g + 8, t + 4)
            b   words t and t + 4 of column g
            c   (g, 2t), (g, 2t + 1), (g + 8, 2t) and (g + 8, 2t + 1)

        The products are exact, but their sum is truncated and not rounded.
        """
        suffix, register = _MMA[kind]
        name, result = f"llvm.nvvm.mma.{suffix}", "{float, float, float, float}"
        self.declarations[name] = f"declare {result} @{name}({', '.join([register] * 6 + ['float'] * 4)})"
        # NumPy has no dtype for a pair of float16 or for a struct, so the dtypes of those two values are placeholders.
        words = (f"{register} {self.pure(f'bitcast {word} to {register}', I32).ref}" for word in (*a, *b))
        # LLVM does not know by itself that this call must stay out of branches that only some threads take.
        matrix = self.pure(f"call {result} @{name}({', '.join([*words, *map(str, c)])}) convergent", F32)
        return [self.pure(f"extractvalue {result} {matrix.ref}, {n}", F32) for n in range(4)]

    def when_all(self, conditions: Sequence[Value]) -> AbstractContextManager[None]:
        """Run the code emitted in the `with` block only if all of `conditions` are true."""
        return self.when(functools.reduce(Value.__and__, conditions, self.const(True, BOOL)))

    def fold_into(self, address: Value, op: str, value: Value, combine: Callable[[Value, Value], Value]) -> None:
        """Atomically combine `value`, of 4 or 8 bytes, with the element of global memory at `address`.

        `op` names the reduction, and `combine` emits its binary operation. If the GPU has no atomic instruction for
        `op`, then `combine` runs in a compare-and-swap loop.
        """
        if name := _ATOMICS.get(op, {}).get(value.dtype.kind):
            self.emit(f"atomicrmw {name} {address}, {value} {_ORDER}", value.dtype)
            return
        bits = value.bitcast("u")
        current = self.emit(f"load atomic {bits.type}, {address} {_ORDER}, align {bits.dtype.itemsize}", bits.dtype)
        seen = self.variable(current)

        def swap() -> Value:
            old = seen.get()
            new = combine(old.bitcast(value.dtype.kind), value).bitcast("u")
            with self.when(~new.eq(old)):  # Most updates of a max leave it unchanged, and so need no swap.
                # `cmpxchg` gives a pair of the value found and a success flag, so the dtype here is a placeholder.
                pair = self.emit(f"cmpxchg {address}, {old}, {new} {_ORDER} monotonic", old.dtype)
                seen.set(self.emit(f"extractvalue {{{old.type}, i1}} {pair.ref}, 0", old.dtype))
            return seen.get().eq(old)

        self.repeat_until(swap)

    def kernel(self, inputs: int, outputs: int, blocks: int, threads: int) -> GpuKernel:
        """Return the finished kernel, which takes `inputs` read-only buffers and then `outputs` writable ones."""
        parameters = [f"ptr noalias readonly %in{n}" for n in range(inputs)]
        parameters += [f"ptr noalias %out{n}" for n in range(outputs)]
        shared = f"@shared = internal addrspace(3) global [{self.shared_bytes} x i8] undef, align {_ALIGNMENT}"
        head = f'define ptx_kernel void @{NAME}({", ".join(parameters)}) nounwind "nvvm.maxntid"="{threads}"'
        parts = [*self.declarations.values(), f"{head} {{\n{self.body()}\n}}"]
        return GpuKernel("\n".join([shared, *parts] if self.shared_bytes else parts), blocks, threads)
