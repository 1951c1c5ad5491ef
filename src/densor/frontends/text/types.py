"""Element types, and the rules by which values of different types are promoted to a common one.

Literals, sizes and indices have no type until they meet a typed value, like JAX's weakly typed scalars. Until then an
integer is an exact `Affine`, and a float is a Python float with double precision.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from densor.frontends.text.syntax import Span, did_you_mean
from densor.kernels.ir import expr
from densor.kernels.ir.affine import Affine
from densor.kernels.ir.expr import BOOL, F32, F64, I32, I64, Node

# This is the value of an expression: a typed node of the IR, an untyped integer or an untyped float.
Value = Node | Affine | float

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
# Every type name but `float` always means the same type.
FIXED: dict[str, np.dtype] = {name: np.dtype(name) for name in ("bool", "float32", "float64", *_INTEGERS)} | {
    "int": I32,
    "double": F64,
}
TYPE_NAMES = ("float", *FIXED)


class Types(NamedTuple):
    """The type rules for one call, which depend on what `float` stands for and on whether JAX is in 64-bit mode."""

    float: np.dtype = F32
    x64: bool = True

    def named(self, name: str, span: Span) -> np.dtype:
        """Return the type that a program calls `name`. If there is none, raise an error that points at `span`."""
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
        """Return the type of the JAX array that holds values of `dtype`. It is narrower outside 64-bit mode."""
        return dtype if self.x64 or dtype.itemsize < 8 else np.dtype(f"{dtype.kind}4")

    def common(self, values: Sequence[Value], floating: bool = False) -> np.dtype:
        """Return the type that `values` are promoted to. If `floating` is true, it is a floating type."""
        typed = [value.dtype for value in values if isinstance(value, Node)]
        dtype: np.dtype = functools.reduce(promote, typed, BOOL)
        if dtype.kind == "f":
            return dtype
        if floating or any(isinstance(value, float) for value in values):
            return self.float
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
        """Convert `values` to their common type for arithmetic, which is int32 if they are all bools."""
        return [expr.cast(node, I32) if node.dtype == BOOL else node for node in self.unify(values)]


def promote(a: np.dtype, b: np.dtype) -> np.dtype:
    """Return the common type by the rule of Tensor Comprehensions: a float wins, then the wider, then the signed."""
    if BOOL in (a, b):
        return b if a == BOOL else a
    if (a.kind == "f") != (b.kind == "f"):
        return a if a.kind == "f" else b
    return np.dtype(f"{a.kind if a.kind == b.kind else 'i'}{max(a.itemsize, b.itemsize)}")


def constant(value: Value) -> int | float | None:
    """Return the number that `value` equals if the text and the sizes decide it, and otherwise None."""
    if isinstance(value, Affine):
        return None if value.terms else value.const
    return value if isinstance(value, float) else None


def kind(value: Value) -> str:
    """Return "bool", "integer" or "float"."""
    if isinstance(value, Node):
        return {"b": "bool", "f": "float"}.get(value.dtype.kind, "integer")
    return "float" if isinstance(value, float) else "integer"


def convert(value: Value, dtype: np.dtype) -> Node:
    """Convert `value` to a node of type `dtype`. A number becomes a bool by comparison with 0."""
    number = constant(value)
    if isinstance(value, float):
        value = expr.const(value, dtype if dtype.kind == "f" else F64)
    elif isinstance(value, Affine):
        value = expr.affine(value) if number is None else expr.const(number, dtype)
    if dtype == BOOL and value.dtype != BOOL:
        return ~value.eq(0)
    return expr.cast(value, dtype)
