"""The builtin functions: operations of the IR, short formulas over those, and rare ones left to JAX."""

import inspect
import math
from collections.abc import Callable, Sequence

import numpy as np

from densor.frontends.text.operators import arithmetic
from densor.frontends.text.types import Types, Value, constant, kind
from densor.kernels.ir import expr
from densor.kernels.ir.affine import Affine
from densor.kernels.ir.expr import Node, apply, select
from densor.kernels.ir.jax_functions import RARE

_MAX_POWER = 8  # whole powers up to this are products


def _isnan(a: Node) -> Node:
    return apply("ne", a, a)


def _power(base: Node, exponent: Node) -> Node:
    if exponent.op != "const" or exponent.value not in range(-_MAX_POWER, _MAX_POWER + 1):
        return apply("pow", base, exponent)
    n = int(exponent.value)
    if n <= 0:
        return _power(1 / base, expr.const(-n, base.dtype)) if n else expr.const(1, base.dtype)
    if n == 1:
        return base
    half = _power(base, expr.const(n // 2, base.dtype))
    return half * half * base if n % 2 else half * half


def _round(a: Node) -> Node:
    """Halves go away from zero, as in C."""
    whole = apply("trunc", a)
    step = apply("trunc", (a - whole) * 2)
    return select(apply("abs", step).eq(1), whole + step, whole)


def _ignoring_nan(op: str) -> Callable[[Node, Node], Node]:
    return lambda a, b: select(_isnan(a), b, select(_isnan(b), a, apply(op, a, b)))


def _native(op: str) -> Callable[[Node], Node]:
    return lambda a: apply(op, a)


_NATIVE = ("exp", "log", "log1p", "expm1", "sqrt", "tanh", "sin", "cos", "erf", "sigmoid", "floor", "ceil", "trunc")
_FLOATING: dict[str, Callable[..., Node]] = {
    **{op: _native(op) for op in _NATIVE},
    "fabs": _native("abs"),
    "pow": _power,
    "round": _round,
    "logaddexp": lambda a, b: apply("logaddexp", a, b),
    "softplus": lambda a: apply("logaddexp", a, expr.const(0, a.dtype)),
    "rsqrt": lambda a: 1 / apply("sqrt", a),
    "isnan": _isnan,
    "isinf": lambda a: apply("abs", a).eq(math.inf),
    "isfinite": lambda a: apply("abs", a) < math.inf,
    "fma": lambda a, b, c: a * b + c,
    "fmax": _ignoring_nan("max"),
    "fmin": _ignoring_nan("min"),
    "fdim": lambda a, b: select(b >= a, expr.const(0, a.dtype), a - b),
    "fdivide": lambda a, b: a / b,
}
# Of literals, these stay literals, so that `sqrt(2.0)` is as precise as what it meets.
_ON_LITERALS = {"exp": np.exp, "log": np.log, "sqrt": np.sqrt, "pow": np.power, "floor": np.floor, "ceil": np.ceil}

ARITY = {"min": 2, "max": 2, "abs": 1} | {
    name: len(inspect.signature(function).parameters) for name, function in (_FLOATING | RARE).items()
}
ABSENT = ("y0", "y1")  # builtins of Tensor Comprehensions that JAX lacks


def _abs(types: Types, a: Value) -> Value:
    if (number := constant(a)) is not None:
        return Affine.of(abs(number)) if isinstance(number, int) else abs(number)
    (node,) = types.numbers([a])
    if kind(a) == "float":
        return apply("abs", node)
    return node if node.dtype.kind == "u" else apply("max", node, -node)


def call(types: Types, name: str, args: Sequence[Value]) -> Value:
    """The builtin `name` of `ARITY[name]` arguments."""
    if name in ("min", "max"):
        return arithmetic(types, name, *args)
    if name == "abs":
        return _abs(types, *args)
    numbers = [float(number) for arg in args if (number := constant(arg)) is not None]
    if name in _ON_LITERALS and len(numbers) == len(args):
        with np.errstate(all="ignore"):
            return float(_ON_LITERALS[name](*numbers))
    nodes = types.unify(args, floating=True)
    return _FLOATING[name](*nodes) if name in _FLOATING else expr.call(name, nodes)
