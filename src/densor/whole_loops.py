"""XLA's internal hint to compile a call for the CPU as one native function, and the options that go with it.

Otherwise XLA dispatches each operation of a loop by itself, which costs more than its arithmetic. Where the hint is
gone, refused, or turned off by `DENSOR_WHOLE_LOOPS=0`, loops are slower and nothing else changes.
"""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Primitive, jaxpr_as_fun, jaxprs_in_params, subjaxprs
from jax.interpreters import mlir

try:
    from jax.experimental.xla_metadata import set_xla_metadata
except ImportError:
    set_xla_metadata = None  # type: ignore[assignment]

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
    "log1p", "logistic", "looped_scatter", "lt", "max", "min", "mul", "ne", "neg", "not", "one_minus_square",
    "optimization_barrier", "or", "own_turn", "pad", "polynomial", "pow", "pvary", "real", "reduce_and", "reduce_max",
    "reduce_min", "reduce_or", "reduce_prod", "reduce_sum", "rem", "reshape", "rev", "round", "rsqrt", "select_n",
    "shift_right_arithmetic", "shift_right_logical", "sign", "sin", "sinh", "sinpi", "slice", "split", "sqrt", "square",
    "squeeze", "stack", "stop_gradient", "sub", "tan", "tanh", "tile", "transpose", "unstack", "xor",
}  # fmt: skip
_SMALL_SIZE = 1024  # XLA may hand a larger reduction or product to a library, which that emitter cannot call
_SMALL_SIDE = 7  # and so it does a product of matrices with a longer side
_MEDIUM_SIZE = 1 << 17  # the limit under the options below. Beyond it, libraries and threads are faster
_LONGEST_SUM = 1 << 15  # which those options leave to be added up in order, and not as a tree
_NO_LIBRARIES: dict[str, str | bool] = {
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_disable_hlo_passes": "tree_reduction_rewriter",
}


def _equations(jaxpr: Jaxpr) -> Iterator[Any]:
    yield from jaxpr.eqns
    for inner in subjaxprs(jaxpr):
        yield from _equations(inner)


def _fits(eqn: Any, size: int) -> bool:
    avals = [var.aval for var in (*eqn.invars, *eqn.outvars)]
    if eqn.primitive.name == "dot_general" and min(aval.ndim for aval in avals) > 1:
        size = _SMALL_SIZE  # a product of matrices has a library of its own
    if eqn.primitive.name == "reduce_sum" and avals[0].size > _LONGEST_SUM * avals[1].size:
        return False
    return eqn.primitive.name in _UNSIZED or all(getattr(aval, "size", 0) <= size for aval in avals)


def _is_library_product(eqn: Any) -> bool:
    if eqn.primitive.name != "dot_general":
        return False
    (summed, _), (batch, _) = eqn.params["dimension_numbers"]
    left, right = (var.aval for var in eqn.invars)
    inner, count = (math.prod(left.shape[axis] for axis in axes) or 1 for axes in (summed, batch))
    sides = left.size // (inner * count), right.size // (inner * count)
    return min(sides) > 1 and max(inner, *sides) > _SMALL_SIDE


def _is_small(jaxpr: Jaxpr, size: int) -> bool:
    return all(eqn.primitive.name in _SMALL_OPERATIONS and _fits(eqn, size) for eqn in _equations(jaxpr))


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


def _suits_one_function(jaxpr: Jaxpr, size: int) -> bool:
    if set_xla_metadata is None or os.environ.get("DENSOR_WHOLE_LOOPS") == "0":
        return False
    return _is_small(jaxpr, size) and _branchings(jaxpr)[1] <= _MAX_BRANCHINGS


def as_one_function(jaxpr: ClosedJaxpr, *args: Array) -> list[Array]:
    """Run `jaxpr`, compiled for the CPU as one native function if it is all small, plain operations."""
    suits = _suits_one_function(jaxpr.jaxpr, _SMALL_SIZE) and not any(map(_is_library_product, _equations(jaxpr.jaxpr)))
    return _hinted(jaxpr, *args) if suits else jaxpr_as_fun(jaxpr)(*args)


def _hinted(jaxpr: ClosedJaxpr, *args: Array) -> list[Array]:
    def run(*filled: Array) -> tuple[list[Array], tuple[Array, ...]]:
        rest = iter(filled)
        inputs = [next(rest) if x.size else jnp.zeros(x.shape, x.dtype) for x in args]
        return jaxpr_as_fun(jaxpr)(*inputs), jax.lax.optimization_barrier(filled)

    # The emitter aborts on a parameter that nothing uses. So each is also a result, none is a constant that XLA could
    # move inside, and none is empty.
    (first, *rest), filled = jax.jit(run)(*jax.lax.optimization_barrier([x for x in args if x.size]))
    first = set_xla_metadata(first, xla_cpu_small_call="true", inlineable="false")
    return jax.lax.optimization_barrier(([first, *rest], filled))[0]  # or JAX would drop those results again


def one_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """`as_one_function` for a function of pytrees that closes over nothing traced."""

    def call(*args: Any) -> Any:
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        return jax.tree.unflatten(jax.tree.structure(shapes), as_one_function(jaxpr, *jax.tree.leaves(args)))

    return call


def compile_whole(function: Callable[..., Any], *args: Any) -> Any:
    """`function` compiled for the CPU as one native function, or None if it cannot be.

    With the whole program in hand XLA's libraries can be turned off, so this takes more than `as_one_function` does.
    """
    try:
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        jaxpr = _with_looped_scatters(jaxpr)
        if not _suits_one_function(jaxpr.jaxpr, _MEDIUM_SIZE):
            return None

        def whole(*args: Any) -> Any:
            return jax.tree.unflatten(jax.tree.structure(shapes), _hinted(jaxpr, *jax.tree.leaves(args)))

        return jax.jit(whole).lower(*args).compile(_NO_LIBRARIES)
    except jax.errors.JaxRuntimeError:
        return None


def compile_in_parts(function: Callable[..., Any], *args: Any) -> Any:
    """`function` compiled for the CPU, without the libraries if its arrays are too small to repay calling them."""
    traced = jax.jit(function).trace(*args)
    if all(_fits(eqn, _MEDIUM_SIZE) for eqn in _equations(traced.jaxpr.jaxpr)):
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            return traced.lower().compile(_NO_LIBRARIES)
    return traced.lower().compile()


def _scatter_by_loop(operand: Array, indices: Array, updates: Array, *, adds: bool, **layout: Any) -> Array:
    def scatter(values: Array) -> Array:
        return jax.lax.scatter_add(jnp.zeros(operand.shape, np.float32), indices, values, **layout)

    # The transpose of a scatter tells each update its place. Place 0 is for those that are dropped.
    places = jnp.arange(1, operand.size + 1, dtype=np.float32).reshape(operand.shape)
    (places,) = jax.linear_transpose(scatter, jax.ShapeDtypeStruct(updates.shape, np.float32))(places)

    def write(flat: Array, update: tuple[Array, Array]) -> tuple[Array, None]:
        place, value = update
        before = jax.lax.dynamic_index_in_dim(flat, place, keepdims=False) if adds else 0
        return jax.lax.dynamic_update_index_in_dim(flat, (value + before).astype(flat.dtype), place, 0), None

    flat, _ = jax.lax.scan(write, jnp.pad(operand.ravel(), (1, 0)), (places.astype(np.uint32).ravel(), updates.ravel()))
    return flat[1:].reshape(operand.shape)


_looped_scatter_p = Primitive("looped_scatter")
mlir.register_lowering(_looped_scatter_p, mlir.lower_fun(_scatter_by_loop, multiple_results=False))


def _with_looped_scatters(value: Any) -> Any:
    """A jaxpr, or a parameter of an equation, with each scatter as a loop: the emitter has no scatter."""
    if type(value) is tuple:
        return tuple(map(_with_looped_scatters, value))
    if not isinstance(value, Jaxpr):
        return value.replace(jaxpr=_with_looped_scatters(value.jaxpr)) if isinstance(value, ClosedJaxpr) else value

    def rewritten(eqn: Any) -> Any:
        adds = eqn.primitive.name == "scatter-add"
        sets = eqn.primitive.name == "scatter" and eqn.params["update_jaxpr"] is None  # `.at[].apply` has one
        if not (adds or sets):
            return eqn.replace(params={name: _with_looped_scatters(x) for name, x in eqn.params.items()})
        layout = {name: eqn.params[name] for name in ("dimension_numbers", "mode")}
        return eqn.replace(primitive=_looped_scatter_p, params={"adds": adds, **layout})

    has_scatter = any(eqn.primitive.name.startswith("scatter") for eqn in _equations(value))
    return value.replace(eqns=list(map(rewritten, value.eqns))) if has_scatter else value
