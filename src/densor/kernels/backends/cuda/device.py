"""What a GPU adds to LLVM text: the numbers of threads and blocks, shared memory, barriers and atomics."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from densor.kernels.backends.codegen.ops import OPS
from densor.kernels.ir import expr
from densor.kernels.ir.expr import BOOL, I32
from densor.llvm.builder import Builder
from densor.llvm.target import CUDA
from densor.llvm.values import POINTER, Value

NAME = "densor"  # of every kernel in LLVM text, so that equal kernels are compiled once. `launch.py` renames them.
_ALIGNMENT = 16  # lets a thread read four floats with one instruction
_ORDER = 'syncscope("device") monotonic'
# The processor's own atomics, by reduction and kind of type. The others compare and swap.
_ATOMICS = {"sum": {"f": "fadd", "i": "add", "u": "add"}, **{op: {"i": op, "u": f"u{op}"} for op in ("max", "min")}}


class Launch(NamedTuple):
    """A kernel whose parameters are the buffers `%in0`, ... and then `%out0`, ..., and its one-dimensional grid."""

    llvm_ir: str
    blocks: int
    threads: int
    name: str = ""  # of the comprehension


class Device(Builder):
    def __init__(self) -> None:
        super().__init__(CUDA)
        self.shared_bytes = 0

    def number(self, register: str, count: int) -> Value:
        """The thread's number in its block ("tid"), or the block's ("ctaid"), which is under `count`."""
        name = f"llvm.nvvm.read.ptx.sreg.{register}.x"
        self.declarations[name] = f"declare i32 @{name}()"
        return self.emit(f"call range(i32 0, {count}) i32 @{name}()", I32)

    def parameter(self, name: str) -> Value:
        return Value(self, f"%{name}", POINTER)

    def shared(self, count: int, dtype: np.dtype) -> Value:
        """New memory that the threads of a block share."""
        start = self.shared_bytes
        self.shared_bytes += -(-count * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        return self.element(Value(self, "addrspacecast (ptr addrspace(3) @shared to ptr)", POINTER), start)

    def barrier(self) -> None:
        """Every thread of the block must get here."""
        name = "llvm.nvvm.barrier.cta.sync.aligned.all"
        self.declarations[name] = f"declare void @{name}(i32)"
        self.do(f"call void @{name}(i32 0)")

    @contextmanager
    def when_all(self, conditions: Sequence[Value]) -> Iterator[None]:
        condition = self.const(True, BOOL)
        for each in conditions:
            condition &= each
        with self.when(condition):
            yield

    def fold_into(self, address: Value, op: str, value: Value) -> None:
        """Fold `value`, of 4 or 8 bytes, into global memory that other threads fold into too."""
        if name := _ATOMICS.get(op, {}).get(value.dtype.kind):
            self.emit(f"atomicrmw {name} {address}, {value} {_ORDER}", value.dtype)
            return
        bits = value.bits("u")
        seen = self.variable(
            self.emit(f"load atomic {bits.type}, {address} {_ORDER}, align {bits.dtype.itemsize}", bits.dtype)
        )

        def swap() -> Value:
            old = seen.get()
            new = OPS[expr.COMBINE[op]].emit(old.bits(value.dtype.kind), value).bits("u")
            with self.when(~new.eq(old)):  # most terms of a max change nothing
                pair = self.emit(f"cmpxchg {address}, {old}, {new} {_ORDER} monotonic", old.dtype)
                seen.set(self.emit(f"extractvalue {{{old.type}, i1}} {pair.ref}, 0", old.dtype))
            return seen.get().eq(old)

        self.repeat_until(swap)

    def launch(self, inputs: int, outputs: int, blocks: int, threads: int) -> Launch:
        parameters = [f"ptr noalias readonly %in{n}" for n in range(inputs)]
        parameters += [f"ptr noalias %out{n}" for n in range(outputs)]
        shared = f"@shared = internal addrspace(3) global [{self.shared_bytes} x i8] undef, align {_ALIGNMENT}"
        head = f'define ptx_kernel void @{NAME}({", ".join(parameters)}) nounwind "nvvm.maxntid"="{threads}"'
        parts = [shared] * bool(self.shared_bytes) + [*self.declarations.values(), f"{head} {{\n{self.body()}\n}}"]
        return Launch("\n".join(parts), blocks, threads)
