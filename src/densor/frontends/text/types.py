"""Element types, and the rules by which values of different types are promoted to a common one.

Literals, sizes and indices are *untyped*, like JAX's weakly typed scalars: they get a type only when they are combined
with a typed value. An untyped float is held as a Python float. An untyped integer is held as an `Affine`, which is a
constant plus integer multiples of indices, such as `2*i + 1` or just `3`. It is made of Python ints, and so is exact.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from densor.frontends.text.syntax import Span, did_you_mean
from densor.kernels.ir import expr
from densor.kernels.ir.affine import Affine
from densor.kernels.ir.expr import BOOL, F32, F64, I32, I64, Node

# The value of an expression: a typed node of the IR, an untyped integer or an untyped float.
Value = Node | Affine | float

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
# The type names that do not depend on a call's arguments, which is all of them except `float`. Outside 64-bit mode,
# `Types.named` narrows the 64-bit integers to 32 bits, and refuses float64.
FIXED: dict[str, np.dtype] = {name: np.dtype(name) for name in ("bool", "float32", "float64", *_INTEGERS)} | {
    "int": I32,
    "double": F64,
}
TYPE_NAMES = ("float", *FIXED)


class Types(NamedTuple):
    """The rules for naming and promoting types in one call of a kernel.

    The field `float` is the type that the name `float` stands for in the kernel's text, and `x64` says whether JAX is
    in 64-bit mode. The defaults serve `define`, which checks a program before any call, and so must not refuse a 64-bit
    type.
    """

    float: np.dtype = F32
    x64: bool = True

    def named(self, name: str, span: Span) -> np.dtype:
        """Return the type that `name` stands for. If it is unknown or unavailable, raise an error at `span`."""
        if name not in TYPE_NAMES:
            half = "`float` takes half-precision arrays. " if name in ("half", "float16", "bfloat16") else ""
            raise span.error(
                f"`{name}` is not a type.",
                (half or did_you_mean(name, TYPE_NAMES)) + f"The types are {', '.join(TYPE_NAMES)}.",
            )
        if name != "float" and FIXED[name] == F64 and not self.x64:
            raise span.error(
                f"`{name}` needs JAX's 64-bit mode, which is off.",
                'Call jax.config.update("jax_enable_x64", True) at start-up, or set JAX_ENABLE_X64=1. '
                "Or write `float`, which follows the inputs.",
            )
        return self.float if name == "float" else self.storable(FIXED[name])

    def storable(self, dtype: np.dtype) -> np.dtype:
        """Return the type in which JAX stores `dtype`. Outside 64-bit mode, a 64-bit type is narrowed to 32 bits."""
        return dtype if self.x64 or dtype.itemsize < 8 else np.dtype(f"{dtype.kind}4")

    def common(self, values: Sequence[Value], floating: bool = False) -> np.dtype:
        """Return the type that `values` are promoted to. With `floating`, integers and bools become `float`."""
        typed = [value.dtype for value in values if isinstance(value, Node)]
        dtype: np.dtype = functools.reduce(promote, typed, BOOL)
        if dtype.kind == "f":
            return dtype
        if floating or any(isinstance(value, float) for value in values):
            return self.float
        # An untyped integer widens the type to at least 32 bits, and to int64 if some value of it would not fit.
        for value in values:
            if isinstance(value, Affine):
                at_least_int32 = I32 if dtype.itemsize < 4 else dtype
                dtype = at_least_int32 if expr.fits(value.bounds(), at_least_int32) else I64
        return dtype

    def unify(self, values: Sequence[Value], floating: bool = False) -> list[Node]:
        """Convert `values` to their common type."""
        dtype = self.common(values, floating)
        return [convert(value, dtype) for value in values]

    def numbers(self, values: Sequence[Value]) -> list[Node]:
        """Convert `values` to a common numeric type. This is `unify`, except that bools alone become int32."""
        return [expr.cast(node, I32) if node.dtype == BOOL else node for node in self.unify(values)]


def promote(a: np.dtype, b: np.dtype) -> np.dtype:
    """Return the common type of `a` and `b`, by the rule of Tensor Comprehensions.

    A bool takes the other type, and an integer paired with a float takes the float's type. Otherwise the result has
    the greater width, and is signed if either type is. So uint32 with int8 gives int32, where NumPy gives int64.
    """
    if BOOL in (a, b):
        return b if a == BOOL else a
    if (a.kind == "f") != (b.kind == "f"):
        return a if a.kind == "f" else b
    return np.dtype(f"{a.kind if a.kind == b.kind else 'i'}{max(a.itemsize, b.itemsize)}")


def constant(value: Value) -> int | float | None:
    """Return `value` as a Python number if it is untyped and depends on no index, and otherwise None."""
    if isinstance(value, Affine):
        return None if value.terms else value.const
    return value if isinstance(value, float) else None


def kind(value: Value) -> str:
    """Return "bool", "integer" or "float"."""
    if isinstance(value, Node):
        return {"b": "bool", "f": "float"}.get(value.dtype.kind, "integer")
    return "float" if isinstance(value, float) else "integer"


def convert(value: Value, dtype: np.dtype) -> Node:
    """Convert `value` to a node of type `dtype`. Conversion to bool gives `value != 0`."""
    number = constant(value)
    if isinstance(value, float):
        value = expr.const(value, dtype if dtype.kind == "f" else F64)
    elif isinstance(value, Affine):
        value = expr.affine(value) if number is None else expr.const(number, dtype)
    if dtype == BOOL and value.dtype != BOOL:
        return ~value.eq(0)
    return expr.cast(value, dtype)
