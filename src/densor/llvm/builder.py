"""The text of one LLVM function: structured control flow, memory, and reuse of equal instructions.

Text is several times quicker to build than `llvmlite.ir` objects, and a kernel's first call pays for that.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from densor.kernels.ir.expr import BOOL, I64
from densor.llvm.machine import UNOPTIMISED
from densor.llvm.spilling import slot_bytes, spill
from densor.llvm.target import Target
from densor.llvm.values import POINTER, Value, literal, together, type_name

BYTE = np.dtype("uint8")
ARRAY_ALIGNMENT = 64  # of the widest vector
# A function's arrays go on the stack up to this total, and in a workspace on the heap beyond it. It holds the buffers
# that the scheduler sizes for the nearest cache, which LLVM then addresses for free or keeps in registers.
STACK_ARRAY_BYTES = 32 << 10
# Without the widths, LLVM splits 512-bit vectors in two on processors that it thinks prefer that.
# Stack probes must stay off: in a large frame, those of LLVM 22 can overwrite a live register.
_ATTRIBUTES = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"'


def stored_type(dtype: np.dtype) -> np.dtype:
    return BYTE if dtype == BOOL else dtype


class Variable(NamedTuple):
    """A value that changes. It lives on the stack until LLVM moves it to a register."""

    builder: "Builder"
    address: Value
    dtype: np.dtype
    lanes: int

    def get(self) -> Value:
        return self.builder.load(self.address, self.dtype, self.lanes)

    def set(self, value: Value) -> None:
        self.builder.store(self.address, value.spread(self.lanes))


class Procedure(NamedTuple):
    """The text of a function that returns nothing, and how much heap memory it needs to be given."""

    text: str
    workspace_bytes: int


class Builder:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.declarations: dict[str, str] = {}  # the other functions and the constants that this one uses
        self.known: dict[Hashable, Value] = {}  # values that dominate this point, oldest first
        self._stack_array_bytes = self._workspace_bytes = 0
        self._values: dict[str, Value] = {}
        self._variables: dict[str, Value] = {}  # the first value of each, by the name of its address
        self._arrays: list[str] = []
        self._lines: list[str] = []
        self._names = itertools.count()

    def body(self, result: Value | None = None) -> str:
        variables = [f"{address} = alloca {first.type}" for address, first in self._variables.items()]
        return self._joined([*variables, *self._lines], result)

    def _joined(self, lines: Sequence[str], result: Value | None = None) -> str:
        return "\n  ".join(["entry:", *self._arrays, *lines, f"ret {result or 'void'}"])

    def definition(self, name: str, parameters: str, result: Value) -> str:
        """The finished function, for a small one that returns a value and has no workspace."""
        return f"define internal {result.type} @{name}({parameters}) {_ATTRIBUTES} {{\n{self.body(result)}\n}}"

    @property
    def most_frame_bytes(self) -> int:
        """About the size of the stack frame if LLVM gave every value a slot of its own."""
        return self._stack_array_bytes + sum(map(slot_bytes, self._values.values()))

    def procedure(self, name: str, parameters: str, spills: bool) -> Procedure:
        """The finished function, which has `%workspace` among its parameters.

        With `spills`, it keeps its long-lived values there, and asks to be compiled without optimisation.
        """
        if spills:
            lines, workspace_bytes = spill(self._lines, self._values, self._variables, self._workspace_bytes)
            attributes, body = f"{_ATTRIBUTES} {UNOPTIMISED}", self._joined(lines)
        else:
            attributes, body, workspace_bytes = _ATTRIBUTES, self.body(), self._workspace_bytes
        text = f"define internal void @{name}({parameters}) {attributes} {{\n{body}\n}}"
        return Procedure(text, workspace_bytes)

    def outlined(self, name: str, emit: Callable[..., Value], args: Sequence[Value]) -> Value:
        """`emit(*args)`, as a call of a function that has the arguments' type."""
        args = together(*args)
        name = f"{name}.{args[0].lanes}.{args[0].dtype}"
        if name not in self.declarations:
            inner = Builder(self.target)
            inner.declarations = self.declarations
            parameters = [Value(inner, f"%p{n}", arg.dtype, arg.lanes) for n, arg in enumerate(args)]
            self.declarations[name] = inner.definition(name, ", ".join(map(str, parameters)), emit(*parameters))
        return self.pure(f"call {args[0].type} @{name}({', '.join(map(str, args))})", args[0].dtype, args[0].lanes)

    def const(self, number: float, dtype: np.dtype = I64) -> Value:
        return Value(self, literal(number, dtype), dtype)

    def vector(self, numbers: Sequence[float], dtype: np.dtype) -> Value:
        if len(numbers) == 1:
            return self.const(numbers[0], dtype)
        scalar = type_name(dtype)
        return Value(self, f"<{', '.join(f'{scalar} {literal(n, dtype)}' for n in numbers)}>", dtype, len(numbers))

    def emit(self, instruction: str, dtype: np.dtype, lanes: int = 1) -> Value:
        value = Value(self, f"%v{next(self._names)}", dtype, lanes)
        self._values[value.ref] = value
        self._lines.append(f"{value.ref} = {instruction}")
        return value

    def pure(self, instruction: str, dtype: np.dtype, lanes: int = 1) -> Value:
        """An instruction whose result depends on nothing but its text."""
        if instruction not in self.known:
            self.known[instruction] = self.emit(instruction, dtype, lanes)
        return self.known[instruction]

    def do(self, instruction: str) -> None:
        """An instruction that has no result."""
        self._lines.append(instruction)

    def _call(self, name: str, result: str, args: Sequence[Value]) -> str:
        # LLVM completes the name of an intrinsic from its types; ours need only differ.
        name = ".".join(["llvm", name, *(f"v{arg.lanes}{type_name(arg.dtype)}" for arg in args)])
        self.declarations[name] = f"declare {result} @{name}({', '.join(arg.type for arg in args)})"
        passed = (f"{arg.type} align 1 {arg.ref}" if arg.dtype == POINTER else str(arg) for arg in args)
        return f"call {result} @{name}({', '.join(passed)})"

    def intrinsic(self, name: str, args: Sequence[Value], dtype: np.dtype, lanes: int) -> Value:
        return self.pure(self._call(name, type_name(dtype, lanes), args), dtype, lanes)

    def array(self, size: int) -> Value:
        """`size` bytes that belong to this call of the function. Their contents start undefined."""
        address = Value(self, f"%s{next(self._names)}", POINTER)
        size += -size % ARRAY_ALIGNMENT
        if self._stack_array_bytes + size <= STACK_ARRAY_BYTES:
            self._arrays.append(f"{address.ref} = alloca [{size} x i8], align {ARRAY_ALIGNMENT}")
            self._stack_array_bytes += size
        else:
            self._arrays.append(f"{address.ref} = getelementptr i8, ptr %workspace, i64 {self._workspace_bytes}")
            self._workspace_bytes += size
        return address

    def variable(self, start: Value) -> Variable:
        address = Value(self, f"%s{next(self._names)}", POINTER)
        self._variables[address.ref] = start
        variable = Variable(self, address, start.dtype, start.lanes)
        variable.set(start)
        return variable

    def element(self, base: Value, offset: Value | int, dtype: np.dtype = BYTE) -> Value:
        """The address `offset` elements past `base`; one for each lane if `offset` is a vector."""
        if offset == 0:
            return base
        offset = offset if isinstance(offset, Value) else self.const(offset)
        return self.pure(f"getelementptr {type_name(stored_type(dtype))}, {base}, {offset}", POINTER, offset.lanes)

    def load(self, address: Value, dtype: np.dtype, lanes: int = 1, mask: Value | None = None) -> Value:
        """Adjacent elements, or a gather if `address` is a vector. Lanes outside `mask` give 0."""
        stored = stored_type(dtype)
        kind = type_name(stored, lanes)
        if mask is None and address.lanes == 1:
            return self.emit(f"load {kind}, {address}, align {stored.itemsize}", stored, lanes).to(dtype)
        mask = self._opaque(mask, stored, lanes) if mask else self.const(True, BOOL).spread(lanes)
        name = "masked.gather" if address.lanes > 1 else "masked.load"
        call = self._call(name, kind, [address, mask, self.const(0, stored).spread(lanes)])
        return self.emit(call, stored, lanes).to(dtype)

    def store(self, address: Value, value: Value, mask: Value | None = None) -> None:
        value = value.to(stored_type(value.dtype))
        if mask is None:
            self._lines.append(f"store {value}, {address}, align {value.dtype.itemsize}")
        else:
            mask = self._opaque(mask, value.dtype, value.lanes)
            self._lines.append(self._call("masked.store", "void", [value, address, mask]))

    def _opaque(self, mask: Value, dtype: np.dtype, lanes: int) -> Value:
        """`mask`, with no lane that LLVM knows, if the access is one that AVX2 splits in two.

        LLVM 22 can turn a half whose mask is all false into a plain load, which then reads past the array.
        """
        if lanes * dtype.itemsize > 32:
            mask |= self.pure("load volatile i8, ptr @zeros", BYTE).to(BOOL)
        return mask.spread(lanes)

    @contextmanager
    def _block(self, label: str, then: str) -> Iterator[None]:
        count = len(self.known)
        self._lines.append(f"{label}:")
        yield
        self._lines.append(f"br label %{then}")
        while len(self.known) > count:
            self.known.popitem()

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        name = f"if{next(self._names)}"
        self._lines.append(f"br {condition}, label %{name}, label %{name}.end")
        with self._block(name, f"{name}.end"):
            yield
        self._lines.append(f"{name}.end:")

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int) -> Iterator[Value]:
        """A counter that runs from `start` up to `stop`."""
        first, end = (self.const(bound) if isinstance(bound, int) else bound for bound in (start, stop))
        if isinstance(start, int) and stop == start + 1:
            yield first
            return
        counter, name = self.variable(first), f"for{next(self._names)}"
        self._lines.append(f"br {first < end}, label %{name}, label %{name}.end")
        with self._block(name, f"{name}.next"):
            yield counter.get()
        self._lines.append(f"{name}.next:")
        counter.set(following := self.emit(f"add nsw {counter.get()}, 1", I64))
        again = self.emit(f"icmp slt {following}, {end.ref}", BOOL)
        self._lines += [f"br {again}, label %{name}, label %{name}.end", f"{name}.end:"]

    def repeat_until(self, attempt: Callable[[], Value]) -> None:
        name = f"again{next(self._names)}"
        self._lines.append(f"br label %{name}")
        with self._block(name, name):
            self._lines += [f"br {attempt()}, label %{name}.end, label %{name}.on", f"{name}.on:"]
        self._lines.append(f"{name}.end:")

    def trimmed(self, start: Value, stop: Value, matters: Callable[[Value], Value]) -> tuple[Value, Value]:
        """A range, less the steps at either end for which `matters` does not hold."""
        low, high = self.variable(start), self.variable(stop)
        for end, inward in ((low, 1), (high, -1)):
            name = f"trim{next(self._names)}"
            self._lines += [f"br label %{name}.test", f"{name}.test:"]
            self._lines.append(f"br {low.get() < high.get()}, label %{name}, label %{name}.end")
            with self._block(name, f"{name}.test"):
                found = matters(end.get() + min(inward, 0))
                self._lines += [f"br {found}, label %{name}.end, label %{name}.on", f"{name}.on:"]
                end.set(end.get() + inward)
            self._lines.append(f"{name}.end:")
        return low.get(), high.get()

    def unless_rarely(self, rare: Value, usual: Value, instead: Callable[[], Value]) -> Value:
        """`usual`, but `instead()` in the lanes where `rare` holds; computed only if there are any."""
        result = self.variable(usual)
        with self.when(rare.any().intrinsic("expect", False)):
            result.set(rare.select(instead(), usual))
        return result.get()
