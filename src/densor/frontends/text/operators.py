"""The meaning of the language's operators and builtin functions, as operations of the IR.

Literals, sizes and indices are *untyped*: they have no element type until they are combined with a typed value (see
`types.py`). Integer arithmetic on them is done here, exactly, for as long as the result is *affine*: a constant plus
constant multiples of indices. That keeps subscripts such as `2*i + N - 1` in the form that range inference and the back
ends need. Arithmetic on untyped floats is done here too, in float64.

A builtin is an operation of the IR, a short formula over such operations, or a call of a JAX function.
"""

import inspect
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from densor.frontends.text.types import Types, Value, constant, convert, kind
from densor.kernels.ir import expr, formulas
from densor.kernels.ir.affine import Affine
from densor.kernels.ir.expr import Node, apply, select
from densor.kernels.ir.jax_functions import JAX_FUNCTIONS

_ARITHMETIC = {"+": "add", "-": "sub", "*": "mul", "/": "div", "%": "mod"}
# These two tables evaluate an operation on untyped constants. `_exact` adds, subtracts and multiplies integers itself.
# An integer division by 0 gives 0, as it does at run time.
_FLOAT_CONSTANT_OPS = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "mod": np.mod,
    "min": np.minimum, "max": np.maximum,
}  # fmt: skip
_INTEGER_CONSTANT_OPS: dict[str, Callable[[int, int], int]] = {
    "div": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
}
# A result is not kept exact if its constant or a coefficient reaches this magnitude. The operation is then left to run
# time, where it is done in a fixed-width type and may wrap.
_EXACT_LIMIT = 1 << 64


def _exact(op: str, a: Affine, b: Affine) -> Affine | None:
    """Return the result of `op` as an exact affine combination, or None if it is not affine or is too large."""
    result = None
    if op in ("add", "sub"):
        result = getattr(operator, op)(a, b)
    elif op == "mul" and not (a.terms and b.terms):
        result = a * b.const if a.terms else b * a.const
    elif not a.terms and not b.terms:
        result = Affine.of(_INTEGER_CONSTANT_OPS[op](a.const, b.const))
    if result and all(abs(c) < _EXACT_LIMIT for c in (result.const, *(c for _, c in result.terms))):
        return result
    return None


def arithmetic(types: Types, op: str, a: Value, b: Value) -> Value:
    """Apply `op`, which is add, sub, mul, div, mod, min or max, to two values of any types."""
    if isinstance(a, Affine) and isinstance(b, Affine):
        if exact := _exact(op, a, b):
            return exact
    elif (x := constant(a)) is not None and (y := constant(b)) is not None:
        with np.errstate(all="ignore"):
            return float(_FLOAT_CONSTANT_OPS[op](float(x), float(y)))
    if op in ("min", "max") and kind(a) == kind(b) == "bool":
        return apply("and" if op == "min" else "or", *types.unify([a, b]))
    left, right = types.numbers([a, b])
    if left.dtype.kind != "f":
        return _integer_arithmetic("floordiv" if op == "div" else op, left, right)
    return _float_mod(left, right) if op == "mod" else apply(op, left, right)


def _integer_arithmetic(op: str, a: Node, b: Node) -> Node:
    """Apply `op` to two integer nodes of the same type.

    An int32 sum, difference or product is computed in int64 if the operands' bounds show that it may overflow, as
    `i * j` may. If an operand can be any int32, such as an element of an int32 array, the result wraps instead.
    """
    has_known_bounds = a.dtype == expr.I32 and expr.limits(expr.I32) not in (a.bounds, b.bounds)
    if has_known_bounds and op in ("add", "sub", "mul"):
        wide = apply(op, expr.cast(a, expr.I64), expr.cast(b, expr.I64))
        if not expr.fits(wide.bounds, expr.I32):
            return wide
    return apply(op, a, b)


def _float_mod(a: Node, b: Node) -> Node:
    """Return `a - b * floor(a / b)`.

    Rounding in `a / b` can make the floor off by one. So if the remainder is not between 0 and `b`, `b` is added to it
    or subtracted from it.
    """
    quotient = apply("floor", a / b)
    rest = select(quotient.eq(0), a, a - b * quotient)  # For an infinite `b`, `b * 0` would be NaN.
    rest = select(((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), rest + b, rest)
    return select(apply("abs", rest) > apply("abs", b), rest - b, rest)


def _compare(types: Types, symbol: str, a: Value, b: Value) -> Node:
    if symbol in (">", ">="):
        symbol, a, b = symbol.replace(">", "<"), b, a
    if isinstance(a, Affine) and isinstance(b, Affine):
        # Untyped integers are compared exactly, in the form `... >= 0`, which bounds checking can use in its proofs.
        equal = expr.nonneg(a - b) & expr.nonneg(b - a)
        return {"<": expr.nonneg(b - a - 1), "<=": expr.nonneg(b - a), "==": equal, "!=": ~equal}[symbol]
    return apply({"<": "lt", "<=": "le", "==": "eq", "!=": "ne"}[symbol], *types.numbers([a, b]))


def binary(types: Types, symbol: str, a: Value, b: Value) -> Value:
    """Apply the infix operator that is written `symbol`."""
    if symbol in _ARITHMETIC:
        return arithmetic(types, _ARITHMETIC[symbol], a, b)
    if symbol in ("&&", "||"):
        return apply("and" if symbol == "&&" else "or", *types.unify([a, b]))
    return _compare(types, symbol, a, b)


def unary(types: Types, symbol: str, a: Value) -> Value:
    """Apply the prefix operator `!` or `-`."""
    if symbol == "!":
        return ~types.unify([a])[0]
    return -types.numbers([a])[0] if isinstance(a, Node) else -a


def cast(value: Value, dtype: np.dtype) -> Value:
    """Apply a cast.

    `int(...)` of an untyped value stays untyped if it fits in int32. So `int(N * 0.5)` can be the bound of a `where`
    range, or a part of an affine subscript.
    """
    exact = Affine.of(int(value)) if isinstance(value, float) and math.isfinite(value) else value
    if isinstance(exact, Affine) and dtype == expr.I32 and expr.fits(exact.bounds(), dtype):
        return exact
    return convert(value, dtype)


def ternary(types: Types, condition: Node, a: Value, b: Value) -> Value:
    """Return `condition ? a : b`.

    If the condition is constant, and `a` and `b` are both untyped integers or both untyped floats, the result stays
    untyped.
    """
    if condition.op == "const" and type(a) is type(b) and not isinstance(a, Node):
        return a if condition.value else b
    return select(condition, *types.unify([a, b]))


def _ignoring_nan(op: str) -> Callable[[Node, Node], Node]:
    """Return C's `fmin` or `fmax`, which gives the other argument where one is NaN."""
    return lambda a, b: select(formulas.is_nan(a), b, select(formulas.is_nan(b), a, apply(op, a, b)))


def _unary_op(op: str) -> Callable[[Node], Node]:
    return lambda a: apply(op, a)


# Each of these builtins is the IR's operation of the same name, which every back end implements itself.
_NATIVE = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "sigmoid", "floor", "ceil", "trunc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "erf", "erfc", "lgamma", "digamma"),
)
# These builtins convert their arguments to a floating type.
_FLOATING: dict[str, Callable[..., Node]] = {
    **{op: _unary_op(op) for op in _NATIVE},
    "fabs": _unary_op("abs"),
    "pow": formulas.power,
    "round": formulas.rounded,
    "logaddexp": lambda a, b: apply("logaddexp", a, b),
    "atan2": lambda y, x: apply("atan2", y, x),
    "softplus": lambda a: apply("logaddexp", a, expr.const(0, a.dtype)),
    "rsqrt": lambda a: 1 / apply("sqrt", a),
    "isnan": formulas.is_nan,
    "isinf": lambda a: apply("abs", a).eq(math.inf),
    "isfinite": formulas.is_finite,
    "fma": lambda a, b, c: a * b + c,
    "fmax": _ignoring_nan("max"),
    "fmin": _ignoring_nan("min"),
    "fdim": lambda a, b: select(b >= a, expr.const(0, a.dtype), a - b),
    "fdivide": lambda a, b: a / b,
}
# On untyped constants, these builtins are evaluated here in float64, and give an untyped float. So `sqrt(2.0) * x` has
# the full precision of `x`, even if `x` is a double and `float` stands for float32.
_CONSTANT_BUILTINS = {
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "pow": np.power,
    "floor": np.floor,
    "ceil": np.ceil,
}

# The number of arguments of every builtin.
ARITY = {"min": 2, "max": 2, "abs": 1} | {
    name: len(inspect.signature(function).parameters) for name, function in (_FLOATING | JAX_FUNCTIONS).items()
}
UNSUPPORTED = ("y0", "y1")  # Tensor Comprehensions has these builtins, but JAX does not.


def _abs(types: Types, a: Value) -> Value:
    if (number := constant(a)) is not None:
        return Affine.of(abs(number)) if isinstance(number, int) else abs(number)
    (node,) = types.numbers([a])
    if kind(a) == "float":
        return apply("abs", node)
    return node if node.dtype.kind == "u" else apply("max", node, -node)


def builtin(types: Types, name: str, args: Sequence[Value]) -> Value:
    """Apply the builtin `name`. The caller has checked that there are `ARITY[name]` arguments."""
    if name in ("min", "max"):
        return arithmetic(types, name, *args)
    if name == "abs":
        return _abs(types, *args)
    numbers = [float(number) for arg in args if (number := constant(arg)) is not None]
    if name in _CONSTANT_BUILTINS and len(numbers) == len(args):
        with np.errstate(all="ignore"):
            return float(_CONSTANT_BUILTINS[name](*numbers))
    nodes = types.unify(args, floating=True)
    return _FLOATING[name](*nodes) if name in _FLOATING else expr.call(name, nodes)
