"""Element types, and how values of different types combine."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from densor.frontends.text.syntax import Span, nearest
from densor.kernels.ir import expr
from densor.kernels.ir.affine import Affine
from densor.kernels.ir.expr import BOOL, F32, F64, I32, I64, Node

# Literals, sizes and indices have no type until they meet one: integers stay exact, floats stay double.
Value = Node | Affine | float

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FIXED: dict[str, np.dtype] = {name: np.dtype(name) for name in ("bool", "float32", "float64", *_INTEGERS)} | {
    "int": I32,
    "double": F64,
}
TYPE_NAMES = ("float", *FIXED)


class Types(NamedTuple):
    """What depends on the call: the type that `float` stands for, and whether JAX has 64-bit types."""

    float: np.dtype = F32
    x64: bool = True

    def named(self, name: str, span: Span) -> np.dtype:
        """The type that a program calls `name`."""
        if name not in TYPE_NAMES:
            half = "`float` takes half-precision arrays. " if name in ("half", "float16", "bfloat16") else ""
            raise span.error(
                f"`{name}` is not a type.",
                (half or nearest(name, TYPE_NAMES)) + f"The types are {', '.join(TYPE_NAMES)}.",
            )
        if name != "float" and FIXED[name] == F64 and not self.x64:
            raise span.error(
                f"`{name}` needs JAX's 64-bit mode, which is off.",
                'Call jax.config.update("jax_enable_x64", True) at start-up, or set JAX_ENABLE_X64=1. '
                "Or write `float`, which follows the inputs.",
            )
        return self.float if name == "float" else self.storable(FIXED[name])

    def storable(self, dtype: np.dtype) -> np.dtype:
        """The type of the JAX array that holds values of `dtype`."""
        return dtype if self.x64 or dtype.itemsize < 8 else np.dtype(f"{dtype.kind}4")

    def common(self, values: Sequence[Value], floating: bool = False) -> np.dtype:
        """The type in which `values` meet; a floating one if asked."""
        strong = [value.dtype for value in values if isinstance(value, Node)]
        dtype: np.dtype = functools.reduce(promote, strong, BOOL)
        if dtype.kind == "f":
            return dtype
        if floating or any(isinstance(value, float) for value in values):
            return self.float
        for value in values:
            if isinstance(value, Affine):
                dtype = I32 if dtype.itemsize < 4 else dtype
                dtype = dtype if expr.fits(value.bounds(), dtype) else I64
        return dtype

    def unify(self, values: Sequence[Value], floating: bool = False) -> list[Node]:
        dtype = self.common(values, floating)
        return [convert(value, dtype) for value in values]

    def numbers(self, values: Sequence[Value]) -> list[Node]:
        """`values` in one type that has arithmetic."""
        return [expr.cast(node, I32) if node.dtype == BOOL else node for node in self.unify(values)]


def promote(a: np.dtype, b: np.dtype) -> np.dtype:
    """The rule of Tensor Comprehensions: floats win, then the wider, then the signed."""
    if BOOL in (a, b):
        return b if a == BOOL else a
    if (a.kind == "f") != (b.kind == "f"):
        return a if a.kind == "f" else b
    return np.dtype(f"{a.kind if a.kind == b.kind else 'i'}{max(a.itemsize, b.itemsize)}")


def constant(value: Value) -> int | float | None:
    """The number that `value` is, if it is known from the text and the sizes."""
    if isinstance(value, Affine):
        return None if value.terms else value.const
    return value if isinstance(value, float) else None


def kind(value: Value) -> str:
    """One of bool, integer and float."""
    if isinstance(value, Node):
        return {"b": "bool", "f": "float"}.get(value.dtype.kind, "integer")
    return "float" if isinstance(value, float) else "integer"


def convert(value: Value, dtype: np.dtype) -> Node:
    number = constant(value)
    if isinstance(value, float):
        value = expr.const(value, dtype if dtype.kind == "f" else F64)
    elif isinstance(value, Affine):
        value = expr.affine(value) if number is None else expr.const(number, dtype)
    if dtype == BOOL and value.dtype != BOOL:
        return ~value.eq(0)
    return expr.cast(value, dtype)
