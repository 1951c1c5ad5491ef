"""The meaning of the language's operators. Integers made of indices and sizes stay exact while they can."""

import math
import operator
from collections.abc import Callable

import numpy as np

from densor.frontends.text.types import Types, Value, constant, convert, kind
from densor.kernels.ir import expr
from densor.kernels.ir.affine import Affine
from densor.kernels.ir.expr import Node, apply

_ARITHMETIC = {"+": "add", "-": "sub", "*": "mul", "/": "div", "%": "mod"}
_ON_FLOATS = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "mod": np.mod,
    "min": np.minimum, "max": np.maximum,
}  # fmt: skip
_ON_INTEGERS: dict[str, Callable[[int, int], int]] = {
    "div": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
}
_EXACT_LIMIT = 1 << 64  # beyond this, integers wrap as they would at run time


def _exact(op: str, a: Affine, b: Affine) -> Affine | None:
    found = None
    if op in ("add", "sub"):
        found = getattr(operator, op)(a, b)
    elif op == "mul" and not (a.terms and b.terms):
        found = a * b.const if a.terms else b * a.const
    elif not a.terms and not b.terms:
        found = Affine.of(_ON_INTEGERS[op](a.const, b.const))
    if found and all(abs(c) < _EXACT_LIMIT for c in (found.const, *(c for _, c in found.terms))):
        return found
    return None


def arithmetic(types: Types, op: str, a: Value, b: Value) -> Value:
    """`op` is add, sub, mul, div, mod, min or max."""
    if isinstance(a, Affine) and isinstance(b, Affine):
        if exact := _exact(op, a, b):
            return exact
    elif (x := constant(a)) is not None and (y := constant(b)) is not None:
        with np.errstate(all="ignore"):
            return float(_ON_FLOATS[op](float(x), float(y)))
    if op in ("min", "max") and kind(a) == kind(b) == "bool":
        return apply("and" if op == "min" else "or", *types.unify([a, b]))
    left, right = types.numbers([a, b])
    if left.dtype.kind != "f":
        return _on_integers("floordiv" if op == "div" else op, left, right)
    return _float_mod(left, right) if op == "mod" else apply(op, left, right)


def _on_integers(op: str, a: Node, b: Node) -> Node:
    """What is known to outgrow int32, such as a product of long indices, is computed in int64."""
    bounded = a.dtype == expr.I32 and expr.limits(expr.I32) not in (a.bounds, b.bounds)
    wide = (
        apply(op, expr.cast(a, expr.I64), expr.cast(b, expr.I64)) if bounded and op in ("add", "sub", "mul") else None
    )
    return wide if wide and not expr.fits(wide.bounds, expr.I32) else apply(op, a, b)


def _float_mod(a: Node, b: Node) -> Node:
    """The quotient may round across a whole number, so the remainder is brought back between 0 and `b`."""
    quotient = apply("floor", a / b)
    rest = expr.select(quotient.eq(0), a, a - b * quotient)
    rest = expr.select(((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), rest + b, rest)
    return expr.select(apply("abs", rest) > apply("abs", b), rest - b, rest)


def _compare(types: Types, symbol: str, a: Value, b: Value) -> Node:
    if symbol in (">", ">="):
        symbol, a, b = symbol.replace(">", "<"), b, a
    if isinstance(a, Affine) and isinstance(b, Affine):
        equal = expr.nonneg(a - b) & expr.nonneg(b - a)
        return {"<": expr.nonneg(b - a - 1), "<=": expr.nonneg(b - a), "==": equal, "!=": ~equal}[symbol]
    return apply({"<": "lt", "<=": "le", "==": "eq", "!=": "ne"}[symbol], *types.numbers([a, b]))


def binary(types: Types, symbol: str, a: Value, b: Value) -> Value:
    if symbol in _ARITHMETIC:
        return arithmetic(types, _ARITHMETIC[symbol], a, b)
    if symbol in ("&&", "||"):
        return apply("and" if symbol == "&&" else "or", *types.unify([a, b]))
    return _compare(types, symbol, a, b)


def unary(types: Types, symbol: str, a: Value) -> Value:
    if symbol == "!":
        return ~types.unify([a])[0]
    return -types.numbers([a])[0] if isinstance(a, Node) else -a


def cast(value: Value, dtype: np.dtype) -> Value:
    """`int(...)` of literals, sizes and indices stays exact, so that it can be a bound or an affine subscript."""
    exact = Affine.of(int(value)) if isinstance(value, float) and math.isfinite(value) else value
    if isinstance(exact, Affine) and dtype == expr.I32 and expr.fits(exact.bounds(), dtype):
        return exact
    return convert(value, dtype)


def ternary(types: Types, condition: Node, a: Value, b: Value) -> Value:
    if condition.op == "const" and type(a) is type(b) and not isinstance(a, Node):
        return a if condition.value else b
    return expr.select(condition, *types.unify([a, b]))
