"""Which jaxprs XLA can compile for the CPU as one native function.

The *emitter* is the part of XLA that compiles such a function. It cannot call the *libraries* of optimised routines to
which XLA normally hands large reductions and matrix products, so most limits here are on the sizes of arrays.
`hint.py` can turn some of the libraries off with compiler options, and the emitter then takes larger arrays.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend.core import Jaxpr, Literal, jaxprs_in_params, subjaxprs

# The emitter handles these primitives on arrays of any size.
_UNSIZED = frozenset((
    "broadcast_in_dim", "closed_call", "cond", "custom_jvp_call", "dynamic_slice", "dynamic_update_slice", "jit",
    "scan", "while",
))  # fmt: skip
# These are all the primitives that the emitter is known to handle. Any other may make it fail.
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
# The most elements that an array may have while the libraries are on. XLA may hand a reduction or a product of larger
# arrays to a library.
SMALL_SIZE = 1024
# XLA also hands a product of two matrices to a library if either matrix has more rows or columns than this.
_SMALL_SIDE = 7
# The most elements that an array may have while the libraries are off. For larger arrays, XLA's libraries and threads
# are faster than one native function.
MEDIUM_SIZE = 1 << 17
# The most terms that one sum may have. The options that turn off the libraries also make XLA add the terms in order and
# not as a tree, so the rounding error grows faster with their number.
_LONGEST_SUM = 1 << 15


def equations(jaxpr: Jaxpr) -> Iterator[Any]:
    """Yield the equations of `jaxpr` and of all the jaxprs inside it."""
    yield from jaxpr.eqns
    for inner in subjaxprs(jaxpr):
        yield from equations(inner)


def fits(eqn: Any, size: int) -> bool:
    """Return whether the arrays of `eqn` are small enough for the emitter, given a limit of `size` elements on each."""
    avals = [var.aval for var in (*eqn.invars, *eqn.outvars)]
    if eqn.primitive.name == "dot_general" and min(aval.ndim for aval in avals) > 1:
        size = SMALL_SIZE  # Products of matrices have a library of their own, which `hint.py` does not turn off.
    if eqn.primitive.name == "reduce_sum" and avals[0].size > _LONGEST_SUM * avals[1].size:
        return False
    return eqn.primitive.name in _UNSIZED or all(getattr(aval, "size", 0) <= size for aval in avals)


def is_library_product(eqn: Any) -> bool:
    """Return whether `eqn` multiplies two matrices, neither a mere vector, with a side longer than `_SMALL_SIDE`."""
    if eqn.primitive.name != "dot_general":
        return False
    (summed, _), (batch, _) = eqn.params["dimension_numbers"]
    left, right = (var.aval for var in eqn.invars)
    inner, count = (math.prod(left.shape[axis] for axis in axes) or 1 for axes in (summed, batch))
    sides = left.size // (inner * count), right.size // (inner * count)
    return min(sides) > 1 and max(inner, *sides) > _SMALL_SIDE


# The emitter copies all the fused code that feeds one of these *branching* operations. So the code grows exponentially
# with the length of a chain of them, in which each depends on the one before.
_BRANCHING = ("concatenate", "pad", "rev", "stack", "tile")
# XLA fuses nothing across these operations, so they end a chain.
_UNFUSED = ("cond", "dot_general", "optimization_barrier", "scan", "while")
_MAX_BRANCHINGS = 4  # The most branching operations that a chain may have.


def _branchings(jaxpr: Jaxpr, given: Sequence[int] = ()) -> tuple[list[int], int]:
    """Return the length of the longest chain of branching operations that XLA may fuse into each result of `jaxpr`.

    Also return the length of the longest such chain anywhere in `jaxpr`. `given` holds the lengths of the chains that
    lead to its inputs, which are 0 by default.
    """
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
    """Return whether the emitter can compile `jaxpr`, given a limit of `size` elements on an array (see `fits`)."""
    plain = all(eqn.primitive.name in _SMALL_OPERATIONS and fits(eqn, size) for eqn in equations(jaxpr))
    return plain and _branchings(jaxpr)[1] <= _MAX_BRANCHINGS
