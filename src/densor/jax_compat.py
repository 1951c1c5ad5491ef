"""All that densor uses of JAX and XLA without a promise that it will stay.

Where an attribute of a type is gone, arrays are taken to be unsharded, and only `shard_map`'s checks are lost.
Where a hint to XLA is gone, loops are slower.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.core import ShapedArray, Tracer
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxpr_as_fun, jaxprs_in_params, subjaxprs
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir
from jax.sharding import PartitionSpec

try:
    from jax.experimental.xla_metadata import set_xla_metadata
except ImportError:
    set_xla_metadata = None  # type: ignore[assignment]


def is_traced(value: object) -> bool:
    return isinstance(value, Tracer)


def is_tracing() -> bool:
    """Whether operations are being staged, as inside `jit`, even if they have no traced input."""
    return is_traced(jax.device_put(np.zeros(())))


def _varying(aval: Any) -> frozenset:
    """The axes of `shard_map` along which a value differs."""
    return getattr(getattr(aval, "manual_axis_type", None), "varying", frozenset())


def _is_split(aval: Any) -> bool:
    """Whether the type says that the array is split along an explicit mesh axis."""
    return any(getattr(getattr(aval, "sharding", None), "spec", ()))


def _vary(array: Array, axes: frozenset) -> Array:
    missing = axes - _varying(jax.typeof(array))
    return jax.lax.pcast(array, tuple(sorted(missing, key=str)), to="varying") if missing else array


def _whole(array: Array) -> Array:
    aval = jax.typeof(array)
    return jax.sharding.reshard(array, aval.sharding.update(spec=PartitionSpec())) if _is_split(aval) else array


def alike(operands: Sequence[Array]) -> list[Array]:
    """The operands, each whole on every device and all varying along the same axes."""
    return vary_like([_whole(operand) for operand in operands])


def vary_like(tree: Any, *others: Any) -> Any:
    """`tree`, with every leaf varying along all the axes that any of its own or of `others` does."""
    axes = frozenset().union(*(_varying(jax.typeof(leaf)) for leaf in jax.tree.leaves((tree, others))))
    return jax.tree.map(lambda leaf: _vary(leaf, axes), tree) if axes else tree


def closure_of(jitted: Any, *args: Any) -> tuple[Jaxpr, list[Any], Any]:
    """The jaxpr that `jit` has cached for `args`, the values that it closes over, and the shapes of its result."""
    outer, shapes = jax.make_jaxpr(jitted, return_shape=True)(*args)
    call = outer.jaxpr.eqns[-1]
    known = dict(zip(outer.jaxpr.constvars, outer.consts, strict=True))
    leading = call.invars[: len(call.invars) - len(jax.tree.leaves(args))]
    inner = call.params["jaxpr"]
    return inner.jaxpr, [*inner.consts, *(x.val if isinstance(x, Literal) else known[x] for x in leading)], shapes


def evaluate(jaxpr: Jaxpr, consts: Sequence[Any], *args: Any) -> list[Any]:
    """Run `jaxpr`, whose constants may now vary along more axes of `shard_map` than when it was traced."""
    pairs = list(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
    if all(_varying(var.aval) == _varying(jax.typeof(value)) for var, value in pairs):
        return jax.core.eval_jaxpr(jaxpr, consts, *args)
    values = dict(pairs)

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for eqn in jaxpr.eqns:
        operands = read(eqn.invars)
        if eqn.primitive.name == "pvary":
            results = [_vary(operand, frozenset(eqn.params["axes"])) for operand in operands]
        elif eqn.primitive.name == "jit":
            results = evaluate(eqn.params["jaxpr"].jaxpr, eqn.params["jaxpr"].consts, *operands)
        else:
            results = eqn.primitive.bind(*vary_like(operands), **eqn.primitive.get_bind_params(eqn.params))
            results = results if eqn.primitive.multiple_results else [results]
        values.update(zip(eqn.outvars, results, strict=True))
    return read(jaxpr.outvars)


# What XLA's whole-function emitter for the CPU is known to handle. Anything else makes it fail.
_UNSIZED = frozenset((
    "broadcast_in_dim", "closed_call", "cond", "custom_jvp_call", "dynamic_slice", "dynamic_update_slice", "jit",
    "scan", "while",
))  # fmt: skip
_SMALL_OPERATIONS = _UNSIZED | {
    "abs", "add", "add_any", "and", "any_member", "argmax", "argmin", "atan2", "cbrt", "ceil", "clamp", "complex",
    "concatenate", "conj", "convert_element_type", "copy", "cos", "cosh", "div", "dot_general", "eq", "erf", "exp",
    "exp2", "expm1", "floor", "ge", "gt", "imag", "integer_pow", "iota", "is_finite", "le", "log", "log1p", "logistic",
    "lt", "max", "min", "mul", "ne", "neg", "not", "optimization_barrier", "or", "own_turn", "pad", "pow", "pvary",
    "real", "reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_prod", "reduce_sum", "rem", "reshape", "rev",
    "round", "rsqrt", "shift_right_arithmetic", "shift_right_logical", "select_n", "sign", "sin", "sinh", "slice", "split", "sqrt", "square", "squeeze", "stack",
    "stop_gradient", "sub", "tan", "tanh", "tile", "transpose", "unstack", "xor",
}  # fmt: skip
_SMALL_SIZE = 1024  # XLA may hand a larger reduction or product to a library, which that emitter cannot call


def _is_small(jaxpr: Jaxpr) -> bool:
    def fits(eqn: Any) -> bool:
        sizes = (getattr(var.aval, "size", 0) for var in (*eqn.invars, *eqn.outvars))
        return eqn.primitive.name in _UNSIZED or max(sizes, default=0) <= _SMALL_SIZE

    plain = all(eqn.primitive.name in _SMALL_OPERATIONS and fits(eqn) for eqn in jaxpr.eqns)
    return plain and all(map(_is_small, subjaxprs(jaxpr)))


_BRANCHING = ("concatenate", "pad", "stack", "tile")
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


def _suits_one_function(jaxpr: Jaxpr) -> bool:
    if set_xla_metadata is None or os.environ.get("DENSOR_WHOLE_LOOPS") == "0":
        return False
    return (
        all(getattr(var.aval, "size", 0) for var in jaxpr.invars)
        and _is_small(jaxpr)
        and _branchings(jaxpr)[1] <= _MAX_BRANCHINGS
    )


def as_one_function(jaxpr: ClosedJaxpr, *args: Array) -> list[Array]:
    """Run `jaxpr`, compiled for the CPU as one native function if it is all small, plain operations.

    Otherwise XLA dispatches each operation of a loop by itself, which costs more than its arithmetic.
    """
    run = jaxpr_as_fun(jaxpr)
    if not _suits_one_function(jaxpr.jaxpr):
        return run(*args)
    # The emitter aborts on a parameter that nothing uses. So each is also a result, and none is a constant that
    # XLA could move inside.
    args = jax.lax.optimization_barrier(args)
    (first, *rest), _ = jax.jit(lambda *args: (run(*args), jax.lax.optimization_barrier(args)))(*args)
    return [set_xla_metadata(first, xla_cpu_small_call="true", inlineable="false"), *rest]


def as_cotangent(array: Array, aval: Any) -> Array:
    return _vary(array, _varying(aval))


def result_type(operands: Sequence[Any], shape: tuple[int, ...], dtype: np.dtype) -> ShapedArray:
    """The type of a result of operands that are `alike`."""
    on_mesh = next((aval for aval in operands if hasattr(aval, "sharding") and not aval.sharding.mesh.empty), None)
    if on_mesh is None:
        return ShapedArray(shape, dtype)
    sharding = on_mesh.sharding.update(spec=PartitionSpec(*[None] * len(shape)))
    return on_mesh.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)


def lower_locally(function: Callable[..., Sequence[Array]], ctx: Any, operands: Sequence[Any]) -> Any:
    """Lower `function` on plain arrays: by now each device has its own share, and types need no mesh."""
    plain = [ShapedArray(aval.shape, aval.dtype) for aval in ctx.avals_in]
    # An export for several platforms passes their number to each function, in the integer type of the present mode.
    number = ir.RankedTensorType.get((), mlir.dtype_to_ir_type(np.dtype(jax.dtypes.canonicalize_dtype(int))))
    numbers = [stablehlo.convert(number, value) for value in ctx.dim_var_values]
    return mlir.lower_fun(function)(ctx.replace(avals_in=plain, dim_var_values=numbers), *operands)
