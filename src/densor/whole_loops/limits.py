"""Which jaxprs XLA can compile for the CPU as one native function."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend.core import Jaxpr, Literal, jaxprs_in_params, subjaxprs

# What XLA's whole-function emitter for the CPU is known to handle. Anything else makes it fail.
_UNSIZED = frozenset((
    "broadcast_in_dim", "closed_call", "cond", "custom_jvp_call", "dynamic_slice", "dynamic_update_slice", "jit",
    "scan", "while",
))  # fmt: skip
_SMALL_OPERATIONS = _UNSIZED | {
    "abs", "acos", "acosh", "add", "add_any", "and", "any_member", "argmax", "argmin", "asin", "asinh", "atan", "atan2",
    "atanh", "bitcast_convert_type", "cbrt", "ceil", "clamp", "complex", "concatenate", "conj", "convert_element_type",
    "copy", "cos", "cosh", "cospi", "cumsum", "digamma", "div", "dot_general", "empty2", "eq", "erf", "erfc", "exp",
    "exp2", "expm1", "floor", "gather", "ge", "gt", "imag", "integer_pow", "iota", "is_finite", "le", "lgamma", "log",
    "log1p", "logistic", "looped_scatter", "lt", "max", "member_is_active", "min", "mul", "ne", "neg", "not",
    "one_minus_square", "optimization_barrier", "or", "pad", "polynomial", "pow", "pvary", "real", "reduce_and",
    "reduce_max", "reduce_min", "reduce_or", "reduce_prod", "reduce_sum", "rem", "reshape", "rev", "round", "rsqrt",
    "select_n", "shift_right_arithmetic", "shift_right_logical", "sign", "sin", "sinh", "sinpi", "slice", "split",
    "sqrt", "square", "squeeze", "stack", "stop_gradient", "sub", "tan", "tanh", "tile", "transpose", "unstack", "xor",
}  # fmt: skip
SMALL_SIZE = 1024  # XLA may hand a larger reduction or product to a library, which that emitter cannot call
_SMALL_SIDE = 7  # and so it does a product of matrices with a longer side
MEDIUM_SIZE = 1 << 17  # the limit with its libraries turned off. Beyond it, libraries and threads are faster
_LONGEST_SUM = 1 << 15  # which is then added up in order, and not as a tree


def equations(jaxpr: Jaxpr) -> Iterator[Any]:
    yield from jaxpr.eqns
    for inner in subjaxprs(jaxpr):
        yield from equations(inner)


def fits(eqn: Any, size: int) -> bool:
    avals = [var.aval for var in (*eqn.invars, *eqn.outvars)]
    if eqn.primitive.name == "dot_general" and min(aval.ndim for aval in avals) > 1:
        size = SMALL_SIZE  # a product of matrices has a library of its own
    if eqn.primitive.name == "reduce_sum" and avals[0].size > _LONGEST_SUM * avals[1].size:
        return False
    return eqn.primitive.name in _UNSIZED or all(getattr(aval, "size", 0) <= size for aval in avals)


def is_library_product(eqn: Any) -> bool:
    if eqn.primitive.name != "dot_general":
        return False
    (summed, _), (batch, _) = eqn.params["dimension_numbers"]
    left, right = (var.aval for var in eqn.invars)
    inner, count = (math.prod(left.shape[axis] for axis in axes) or 1 for axes in (summed, batch))
    sides = left.size // (inner * count), right.size // (inner * count)
    return min(sides) > 1 and max(inner, *sides) > _SMALL_SIDE


_BRANCHING = ("concatenate", "pad", "rev", "stack", "tile")
_UNFUSED = ("cond", "dot_general", "optimization_barrier", "scan", "while")
_MAX_BRANCHINGS = 4  # the emitter copies all that feeds each of them, so code grows exponentially with a chain


def _branchings(jaxpr: Jaxpr, given: Sequence[int] = ()) -> tuple[list[int], int]:
    """The longest chain of branching operations that XLA may fuse into each result, and into anything."""
    depths: dict[Any, int] = dict(zip(jaxpr.invars, given, strict=False))
    most = 0

    def read(atoms: Sequence[Any]) -> list[int]:
        return [0 if isinstance(atom, Literal) else depths.get(atom, 0) for atom in atoms]

    for eqn in jaxpr.eqns:
        name, inputs = eqn.primitive.name, read(eqn.invars)
        inner = [_branchings(each, () if name in _UNFUSED else inputs) for each in jaxprs_in_params(eqn.params)]
        own = 0 if name in _UNFUSED else max(inputs, default=0) + (name in _BRANCHING)
        outputs = inner[0][0] if inner and name not in _UNFUSED else [own] * len(eqn.outvars)
        depths.update(zip(eqn.outvars, outputs, strict=True))
        most = max(most, own, *(deepest for _, deepest in inner))
    return read(jaxpr.outvars), most


def can_emit(jaxpr: Jaxpr, size: int) -> bool:
    plain = all(eqn.primitive.name in _SMALL_OPERATIONS and fits(eqn, size) for eqn in equations(jaxpr))
    return plain and _branchings(jaxpr)[1] <= _MAX_BRANCHINGS
