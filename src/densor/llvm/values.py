"""LLVM values with Python's operators. As in NumPy, a scalar that meets a vector is broadcast."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from densor.kernels.ir.expr import BOOL

if TYPE_CHECKING:
    from densor.llvm.builder import Builder

POINTER = np.dtype(object)

# By kind of type: floating, signed, unsigned.
_ARITHMETIC = {"add": ("fadd", "add", "add"), "sub": ("fsub", "sub", "sub"), "mul": ("fmul", "mul", "mul")}
_ARITHMETIC |= {"div": ("fdiv", "sdiv", "udiv"), "rem": ("frem", "srem", "urem"), "shr": ("", "ashr", "lshr")}
_ORDERS = {
    "lt": ("olt", "slt", "ult"),
    "le": ("ole", "sle", "ule"),
    "eq": ("oeq", "eq", "eq"),
    "ne": ("une", "ne", "ne"),
}


def type_name(dtype: np.dtype, lanes: int = 1) -> str:
    special = {"b": "i1", "O": "ptr", "f": "float" if dtype.itemsize == 4 else "double"}
    scalar = special.get(dtype.kind, f"i{8 * dtype.itemsize}")
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def literal(number: float, dtype: np.dtype) -> str:
    if dtype.kind == "f":
        return "0x" + struct.pack(">d", dtype.type(number)).hex()
    return str(bool(number)).lower() if dtype == BOOL else str(int(number) % (1 << 8 * dtype.itemsize))


@dataclass(frozen=True, slots=True)
class Value:
    builder: Builder = field(compare=False, repr=False)
    ref: str
    dtype: np.dtype
    lanes: int = 1

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"

    def like(self, other: Value | float) -> Value:
        return other if isinstance(other, Value) else self.builder.const(other, self.dtype)

    def spread(self, lanes: int) -> Value:
        """This value in each of `lanes` lanes, if it is a scalar."""
        if self.lanes >= lanes:
            return self
        if not self.ref.startswith(("%", "@")):
            return Value(self.builder, f"splat ({self})", self.dtype, lanes)
        first = f"insertelement {type_name(self.dtype, lanes)} poison, {self}, i32 0"
        return self.builder.pure(first, self.dtype, lanes).shuffle([0] * lanes)

    def shuffle(self, picks: list[int], other: Value | None = None) -> Value:
        """The lanes `picks` of this vector followed by `other`."""
        mask = self.builder.vector(picks, np.dtype("int32"))
        return self.builder.pure(f"shufflevector {self}, {other or self}, {mask}", self.dtype, len(picks))

    def lane(self, number: int) -> Value:
        return self.builder.pure(f"extractelement {self}, i32 {number}", self.dtype) if self.lanes > 1 else self

    def binary(self, op: str, other: Value | float) -> Value:
        a, b = together(self, self.like(other))
        name = _ARITHMETIC[op]["fiu".index(a.dtype.kind)] if op in _ARITHMETIC else op
        return self.builder.pure(f"{name} {a}, {b.ref}", a.dtype, a.lanes)

    def compare(self, op: str, other: Value | float) -> Value:
        """`op` is lt, le, eq or ne as in the IR, or any predicate of LLVM's."""
        a, b = together(self, self.like(other))
        predicate = _ORDERS[op]["fiu".index(a.dtype.kind)] if op in _ORDERS else op
        return self.builder.pure(f"{'f' if a.dtype.kind == 'f' else 'i'}cmp {predicate} {a}, {b.ref}", BOOL, a.lanes)

    def select(self, then: Value, otherwise: Value | float) -> Value:
        a, b = (each.spread(self.lanes) for each in together(then, then.like(otherwise)))
        return self.builder.pure(f"select {self}, {a}, {b}", a.dtype, a.lanes)

    def intrinsic(self, name: str, *others: Value | float) -> Value:
        args = together(self, *map(self.like, others))
        return self.builder.intrinsic(name, args, self.dtype, args[0].lanes)

    def bits(self, kind: str) -> Value:
        """The same bits, as a type of another kind."""
        dtype = np.dtype(f"{kind}{self.dtype.itemsize}")
        return self.builder.pure(f"bitcast {self} to {type_name(dtype, self.lanes)}", dtype, self.lanes)

    def to(self, dtype: np.dtype) -> Value:
        """A conversion of the number. A float saturates as an integer, and NaN gives 0."""
        if dtype == self.dtype:
            return self
        sign, wider = "s" if self.dtype.kind == "i" else "u", dtype.itemsize > self.dtype.itemsize
        if dtype.kind == "f":
            op = f"{sign}itofp" if self.dtype.kind != "f" else "fpext" if wider else "fptrunc"
        elif dtype == BOOL:
            return self.compare("ne", 0)
        elif self.dtype.kind == "f":
            return self._saturated(dtype)
        elif wider or self.dtype == BOOL:
            op = "sext" if sign == "s" else "zext"
        else:
            op = "trunc" if dtype.itemsize < self.dtype.itemsize else "bitcast"
        return self.builder.pure(f"{op} {self} to {type_name(dtype, self.lanes)}", dtype, self.lanes)

    def _saturated(self, dtype: np.dtype) -> Value:
        # LLVM's own saturating conversion is done lane by lane on x86.
        info = np.iinfo(dtype)
        above = self >= float(info.max + 1)
        safe = (above | self.is_nan()).select(self.like(0), self.at_least(float(info.min)))
        op = "fptosi" if dtype.kind == "i" else "fptoui"
        whole = self.builder.pure(f"{op} {safe} to {type_name(dtype, self.lanes)}", dtype, self.lanes)
        return above.select(whole.like(info.max), whole)

    def at_least(self, low: Value | float) -> Value:
        """The greater of the two. If either is NaN it is `self`, which x86 does in one instruction."""
        return (self < low).select(self.like(low), self)

    def at_most(self, high: Value | float) -> Value:
        return (self > high).select(self.like(high), self)

    def fma(self, factor: Value | float, addend: Value | float) -> Value:
        """`self * factor + addend`, rounded once where the target can."""
        return self.intrinsic("fma", factor, addend) if self.builder.target.has_fma else self * factor + addend

    def is_nan(self) -> Value:
        return self.compare("uno", self)

    def eq(self, other: Value | float) -> Value:
        return self.compare("eq", other)

    def any(self) -> Value:
        return self.builder.intrinsic("vector.reduce.or", [self], BOOL, 1) if self.lanes > 1 else self

    def __add__(self, other: Value | float) -> Value:
        return self if self.dtype.kind != "f" and other == 0 else self.binary("add", other)

    def __sub__(self, other: Value | float) -> Value:
        return self.binary("sub", other)

    def __mul__(self, other: Value | float) -> Value:
        return self if other == 1 else self.binary("mul", other)

    def __truediv__(self, other: Value | float) -> Value:
        """Of integers, this rounds toward zero."""
        return self.binary("div", other)

    def __mod__(self, other: Value | float) -> Value:
        return self.binary("rem", other)

    def __and__(self, other: Value | float) -> Value:
        return self.binary("and", other)

    def __or__(self, other: Value | float) -> Value:
        return self.binary("or", other)

    def __xor__(self, other: Value | float) -> Value:
        return self.binary("xor", other)

    def __lshift__(self, other: Value | int) -> Value:
        return self.binary("shl", other)

    def __rshift__(self, other: Value | int) -> Value:
        return self.binary("shr", other)

    def __lt__(self, other: Value | float) -> Value:
        return self.compare("lt", other)

    def __le__(self, other: Value | float) -> Value:
        return self.compare("le", other)

    def __gt__(self, other: Value | float) -> Value:
        return self.like(other) < self

    def __ge__(self, other: Value | float) -> Value:
        return self.like(other) <= self

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __neg__(self) -> Value:
        return self.builder.pure(f"fneg {self}", self.dtype, self.lanes) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Value:
        return self ^ True

    def __abs__(self) -> Value:
        return self.intrinsic("fabs")


def together(*values: Value) -> list[Value]:
    lanes = max(value.lanes for value in values)
    return [value.spread(lanes) for value in values]


def share(number: Value, parts: int, total: int) -> tuple[Value | int, Value | int]:
    """The bounds of part `number`, when `total` things are cut into nearly equal `parts`."""
    if parts == 1:
        return 0, total
    size, extra = divmod(total, parts)
    start, stop = (n * size + n * extra / parts for n in (number, number + 1))
    return start, stop


def digits(number: Value, counts: Sequence[int]) -> list[Value]:
    """`number` in the mixed radix `counts`, most significant first."""
    found = []
    for count in reversed(counts):
        found.append(number.binary("urem", count))
        number = number.binary("udiv", count)
    return found[::-1]
