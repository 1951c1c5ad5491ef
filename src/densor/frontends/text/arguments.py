"""The arguments of a call, which are checked against the parameters and reduced to sizes and element types.

A *size* is a named integer of the kernel: a `size` parameter, or a dimension such as the `N` of `float(N) x`.

A kernel's call runs `in_order` if it must match keywords, and then `prepared` on each argument, both outside `jit`. It
runs `signature` inside `jit`, so `signature` costs time only when JAX traces the kernel, and not at every call.
"""

import inspect
import math
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from densor._common import jax_compat
from densor._common.arguments import as_array, as_count
from densor._common.errors import ProgramError
from densor._common.printing import counted
from densor.frontends.text.definitions import dimension
from densor.frontends.text.parser import normalized
from densor.frontends.text.syntax import Declaration, Definition, did_you_mean
from densor.frontends.text.types import FIXED, Types
from densor.kernels.ir import expr

# `prepared` turns an argument into one of these. A `ShapeDtypeStruct` is of use only to `Kernel.explain`.
Argument: TypeAlias = jax.Array | np.ndarray | np.generic | int | float | jax.ShapeDtypeStruct

# Each kind of parameter (floating, integer or bool) accepts arrays of these kinds.
_KINDS = {"f": (jnp.floating, jnp.integer, jnp.bool), "i": (jnp.integer, jnp.bool), "b": (jnp.bool,)}


class Signature(NamedTuple):
    """Everything about a call's arguments that the lowering depends on. Lowered definitions are cached by it."""

    sizes: tuple[tuple[str, int], ...]  # The name and the value of each size.
    dtypes: tuple[np.dtype, ...]  # The type in which each tensor parameter is computed.
    types: Types
    half: np.dtype | None  # The inputs' half-precision type, if float32 results must be converted back to it.


def in_order(definition: Definition, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
    """Match positional and keyword arguments to the parameters, and return one argument for each, in order."""
    names = [parameter.name for parameter in definition.parameters]
    usage = f"Call it as `{definition.name}({', '.join(names)})`."
    kwargs = {normalized(name): value for name, value in kwargs.items()}
    for name in kwargs:
        if name not in names:
            fix = did_you_mean(name, names) + usage
            raise definition.span.error(f"`{definition.name}` has no parameter `{name}`.", fix)
        if name in names[: len(args)]:
            raise definition.span.error(f"`{name}` is given both by position and by name.", usage)
    if len(args) + len(kwargs) != len(names):
        missing = "".join(f" `{name}` is missing." for name in names[len(args) :] if name not in kwargs)
        raise definition.span.error(
            f"`{definition.name}` takes {counted(len(names), 'argument')}, not {len(args) + len(kwargs)}.{missing}",
            usage,
        )
    return [*args, *(kwargs[name] for name in names[len(args) :])]


def _size(parameter: Declaration, value: object) -> int:
    """Convert the argument of a `size` parameter to an int, or raise."""
    if jax_compat.is_traced(value):
        raise parameter.span.error(
            f"the size `{parameter.name}` must be a Python int, but it is being traced.",
            "Under `jit`, close over it or list it in `static_argnums`.",
        )
    try:
        size = as_count(parameter.name, value)
    except (TypeError, ValueError):
        size = -1  # This fails the test below, so that every bad size gets the same error.
    if not 0 <= size < 1 << 62:
        raise parameter.span.error(
            f"the size `{parameter.name}` must be a Python int of at least 0, not {value!r:.60}.", "Pass one."
        )
    return size


def prepared(parameter: Declaration, value: object) -> Argument:
    """Convert an argument to something that `jit` accepts. Raise for an integer that the conversion would wrap."""
    if parameter.type == "size":
        return _size(parameter, value)
    if isinstance(value, jax.Array):
        return value
    if not isinstance(value, int | float | jax.ShapeDtypeStruct):  # A Python number keeps its weak type.
        value = _converted(parameter, value)
    if isinstance(value, int) and not isinstance(value, bool) and _kind(parameter) == "f":
        infinity = math.inf if value > 0 else -math.inf
        return float(value) if abs(value) <= sys.float_info.max else infinity
    if type(value) is int and _kind(parameter) == "i" and not expr.fits((value, value), FIXED[parameter.type or ""]):
        # The int does not fit the declared type. Make it an array, because `_element_type` would narrow a Python int to
        # that type, but lets an array keep its own wider type.
        value = np.array(value)
    if isinstance(value, np.ndarray | np.generic) and not _is_real(value.dtype):
        raise _wrong_type(parameter, f"an array of {value.dtype}")
    return _checked_width(parameter, value)


def _is_real(dtype: np.dtype) -> bool:
    """Return whether `dtype` is a real or bool type that JAX has. NumPy gives bfloat16 the kind "V"."""
    return dtype.itemsize <= 8 and (dtype.kind in "biuf" or (dtype.kind == "V" and jnp.issubdtype(dtype, jnp.number)))


def _converted(parameter: Declaration, value: object) -> jax.Array | np.ndarray:
    """Convert an argument to an array, and point at the parameter's declaration if that fails."""
    try:
        array = as_array(parameter.name, value)
    except TypeError as error:
        raise parameter.span.error(str(error), f"It is declared {parameter.type}.") from None
    # An empty list becomes a bool array, which every kind of parameter accepts. NumPy would make it a float array,
    # which an integer parameter would refuse.
    return array if array.size or hasattr(value, "dtype") else array.astype(bool)


def _checked_width(parameter: Declaration, value: Argument) -> Argument:
    """Return `value`, or raise if it holds an integer that JAX would wrap because 64-bit mode is off.

    For a floating parameter, return such integers as floats instead of raising.
    """
    dtype = expr.I64 if type(value) is int else getattr(value, "dtype", expr.F32)
    if dtype.kind not in "iu" or isinstance(value, jax.ShapeDtypeStruct):
        return value
    stored = np.dtype(jax.dtypes.canonicalize_dtype(dtype))
    if (stored == dtype and type(value) is not int) or not np.size(value):
        return value
    low, high = int(np.min(value)), int(np.max(value))
    if expr.fits((low, high), stored):
        return value
    if _kind(parameter) == "f":
        return np.asarray(value, np.float64)
    raise parameter.span.error(
        f"`{parameter.name}` holds {max(low, high, key=abs)}, which does not fit in {stored}.",
        'For 64-bit integers, call jax.config.update("jax_enable_x64", True) at start-up.',
    )


def _kind(parameter: Declaration) -> str:
    """Return "f", "i" or "b" for a parameter of floating, integer or bool type."""
    return "f" if parameter.type == "float" else FIXED[parameter.type or ""].kind.replace("u", "i")


def _wrong_type(parameter: Declaration, actual: str) -> ProgramError:
    wanted = {"f": "real", "i": "integer", "b": "bool"}[_kind(parameter)]
    return parameter.span.error(
        f"`{parameter.name}` is declared {parameter.type}, but the argument is {actual}.",
        f"Pass {wanted} values, converting with `.astype` if need be, or change the declaration.",
    )


def _sizes(pairs: Sequence[tuple[Declaration, Argument]]) -> dict[str, int]:
    """Return the value of every size. Raise if an argument has a wrong rank, or if a size gets two values."""
    sizes = {parameter.name: _size(parameter, value) for parameter, value in pairs if parameter.type == "size"}
    # For errors, `origins` says where each size got its value.
    origins = {name: f"the argument `{name}`" for name in sizes}
    for parameter, value in pairs:
        dims, shape = parameter.dims or (), getattr(value, "shape", ())
        if len(dims) != len(shape):
            raise parameter.span.error(
                f"`{parameter.name}` has rank {len(dims)}, but the argument has shape {shape}.",
                "Reshape it, or use `jax.vmap` for a batch axis.",
            )
        for axis, (node, extent) in enumerate(zip(dims, shape, strict=True)):
            here, wanted = f"axis {axis} of `{parameter.name}`", dimension(node, sizes)
            if not isinstance(extent, int):
                raise node.span.error(f"{here} has the symbolic size {extent}.", "Kernels need concrete shapes.")
            if wanted is None:
                sizes[node.text], origins[node.text] = extent, here
            elif wanted != extent:
                earlier = f"`{node.text}` is {wanted} in {origins[node.text]}" if node.text in origins else ""
                raise node.span.error(
                    f"{earlier}, but {extent} in {here}."
                    if earlier
                    else f"{here} must have size {wanted}, not {extent}.",
                    f"`{parameter.name}` has shape {shape}. If that is right, give this axis a size name of its own.",
                )
    return sizes


def _float_type(pairs: Sequence[tuple[Declaration, Argument]]) -> np.dtype:
    """Return the type that `float` stands for: the common type of the floating arrays given for `float` parameters.

    Weakly typed values, such as Python floats, do not count. With no such array, the result is the widest floating
    type that another parameter declares, or else JAX's default.
    """
    given = [jax.typeof(value) for parameter, value in pairs if parameter.type == "float"]
    floats = [aval.dtype for aval in given if jnp.issubdtype(aval.dtype, jnp.floating) and not aval.weak_type]
    floats = floats or [FIXED[p.type or ""] for p, _ in pairs if p.type != "float" and _kind(p) == "f"]
    widest = max(floats, key=lambda dtype: dtype.itemsize, default=expr.F64)
    mixed_halves = widest.itemsize < 4 and len(set(floats)) > 1  # Neither float16 nor bfloat16 can hold the other.
    return expr.F32 if mixed_halves else np.dtype(jax.dtypes.canonicalize_dtype(widest))


def _element_type(parameter: Declaration, value: Argument, types: Types) -> np.dtype:
    """Return the type in which a tensor argument is computed, or raise if it does not suit its parameter."""
    declared, aval = types.named(parameter.type or "", parameter.span), jax.typeof(value)
    if not any(jnp.issubdtype(aval.dtype, kind) for kind in _KINDS[_kind(parameter)]):
        raise _wrong_type(parameter, str(aval.dtype))
    # An integer array is never narrowed: an int32 array that is passed for an `int8` parameter stays int32.
    narrows = declared.kind in "iu" and aval.dtype.kind in "iu" and not np.can_cast(aval.dtype, declared)
    return np.dtype(aval.dtype) if narrows and not aval.weak_type else declared


def signature(definition: Definition, values: Sequence[Argument]) -> Signature:
    """Check the prepared arguments `values` against the parameters, and return their sizes and types."""
    pairs = list(zip(definition.parameters, values, strict=True))
    sizes = _sizes(pairs)
    tensors = [(parameter, value) for parameter, value in pairs if parameter.type != "size"]
    given = _float_type(tensors)
    # Half-precision arguments are computed in float32.
    types = Types(given if given.itemsize >= 4 else expr.F32, jax.dtypes.canonicalize_dtype(expr.F64) == expr.F64)
    dtypes = tuple(_element_type(parameter, value, types) for parameter, value in tensors)
    declares_float32 = any(parameter.type == "float32" for parameter, _ in tensors)
    half = given if given != types.float and not declares_float32 else None
    return Signature(tuple(sizes.items()), dtypes, types, half)


def python_signature(definition: Definition) -> inspect.Signature | None:
    """Return the signature that `help` and `jax.jit` see, or None if a parameter's name is a Python keyword."""
    try:
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        return inspect.Signature([inspect.Parameter(parameter.name, kind) for parameter in definition.parameters])
    except ValueError:
        return None
