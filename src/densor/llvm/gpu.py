"""The builder of a CUDA kernel, which adds thread numbers, shared memory, barriers and atomics to `Builder`.

A CUDA kernel is the function that every thread runs. It is launched on a one-dimensional grid of blocks, each of which
has the same number of threads. Only the threads of one block can use the same shared memory or wait at a barrier.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from densor.llvm.builder import Builder
from densor.llvm.target import CUDA
from densor.llvm.values import BOOL, I32, POINTER, Value

# Every kernel has this name in LLVM text, so that kernels that differ only in name are compiled once.
# `runtime/ptx_launch.py` puts the real name into the compiled PTX.
NAME = "densor"
# This alignment of shared memory lets a thread read four floats with one instruction.
_ALIGNMENT = 16
_ORDER = 'syncscope("device") monotonic'  # Atomics are relaxed, and are atomic among all the threads of the GPU.
# The GPU's atomic instructions, by reduction and then by NumPy's `dtype.kind`. Products, and the max and min of floats,
# are not listed.
_ATOMICS = {"sum": {"f": "fadd", "i": "add", "u": "add"}, **{op: {"i": op, "u": f"u{op}"} for op in ("max", "min")}}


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
