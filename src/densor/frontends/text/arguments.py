"""The arguments of a call: checked against the parameters, and turned into sizes and element types."""

import inspect
import math
import operator
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from densor._common import jax_compat
from densor._common.arguments import as_array
from densor._common.printing import counted
from densor.frontends.text.parser import normalized
from densor.frontends.text.program import dimension
from densor.frontends.text.syntax import Declaration, Definition, nearest
from densor.frontends.text.types import FIXED, Types
from densor.kernels.ir import expr

_KINDS = {"f": (jnp.floating, jnp.integer, jnp.bool), "i": (jnp.integer, jnp.bool), "b": (jnp.bool,)}


class Signature(NamedTuple):
    """All that a plan depends on."""

    sizes: tuple[tuple[str, int], ...]
    dtypes: tuple[np.dtype, ...]  # as computed, for each tensor parameter
    types: Types
    half: np.dtype | None  # the type of the inputs, where float32 only stands in for it


def in_order(definition: Definition, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """One argument for each parameter."""
    names = [parameter.name for parameter in definition.parameters]
    usage = f"Call it as `{definition.name}({', '.join(names)})`."
    kwargs = {normalized(name): value for name, value in kwargs.items()}
    for name in kwargs:
        if name not in names:
            raise definition.span.error(f"`{definition.name}` has no parameter `{name}`.", nearest(name, names) + usage)
        if name in names[: len(args)]:
            raise definition.span.error(f"`{name}` is given both by position and by name.", usage)
    if len(args) + len(kwargs) != len(names):
        missing = "".join(f" `{name}` is missing." for name in names[len(args) :] if name not in kwargs)
        raise definition.span.error(
            f"`{definition.name}` takes {counted(len(names), 'argument')}, not {len(args) + len(kwargs)}.{missing}",
            usage,
        )
    return [*args, *(kwargs[name] for name in names[len(args) :])]


def _size(parameter: Declaration, value: Any) -> int:
    if jax_compat.is_traced(value):
        raise parameter.span.error(
            f"the size `{parameter.name}` must be a Python int, but it is being traced.",
            "Under `jit`, close over it or list it in `static_argnums`.",
        )
    try:
        size = -1 if isinstance(value, bool) else operator.index(value)
    except TypeError:
        size = -1
    if not 0 <= size < 1 << 62:
        raise parameter.span.error(
            f"the size `{parameter.name}` must be a Python int of at least 0, not {value!r:.60}.", "Pass one."
        )
    return size


def prepared(parameter: Declaration, value: Any) -> Any:
    """`value` as something that `jit` takes, without the silent wrapping of integers that are too wide."""
    if parameter.type == "size":
        return _size(parameter, value)
    if isinstance(value, jax.Array):
        return value
    if not isinstance(value, int | float | jax.ShapeDtypeStruct):  # A Python number keeps its weak type.
        value = _converted(parameter, value)
    if isinstance(value, int) and not isinstance(value, bool) and _kind(parameter) == "f":
        return float(value) if abs(value) <= sys.float_info.max else math.inf if value > 0 else -math.inf
    if type(value) is int and _kind(parameter) == "i" and not expr.fits((value, value), FIXED[parameter.type or ""]):
        value = np.array(value)  # with a type of its own, it is not converted to the declared one
    if isinstance(value, np.ndarray | np.generic) and not _is_real(value.dtype):
        raise _wrong_type(parameter, f"an array of {value.dtype}")
    return _narrowed(parameter, value)


def _is_real(dtype: np.dtype) -> bool:
    return dtype.itemsize <= 8 and (dtype.kind in "biuf" or (dtype.kind == "V" and jnp.issubdtype(dtype, jnp.number)))


def _converted(parameter: Declaration, value: object) -> jax.Array | np.ndarray:
    """Convert an argument to an array, and point at the parameter's declaration if that fails."""
    try:
        array = as_array(parameter.name, value)
    except TypeError as error:
        raise parameter.span.error(str(error), f"It is declared {parameter.type}.") from None
    return array if array.size or hasattr(value, "dtype") else array.astype(bool)  # `[]` suits every type


def _narrowed(parameter: Declaration, value: Any) -> Any:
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
        return value.astype(np.float64)
    raise parameter.span.error(
        f"`{parameter.name}` holds {max(low, high, key=abs)}, which does not fit in {stored}.",
        'For 64-bit integers, call jax.config.update("jax_enable_x64", True) at start-up.',
    )


def _kind(parameter: Declaration) -> str:
    return "f" if parameter.type == "float" else FIXED[parameter.type or ""].kind.replace("u", "i")


def _wrong_type(parameter: Declaration, found: str) -> Exception:
    wanted = {"f": "real", "i": "integer", "b": "bool"}[_kind(parameter)]
    return parameter.span.error(
        f"`{parameter.name}` is declared {parameter.type}, but the argument is {found}.",
        f"Pass {wanted} values, converting with `.astype` if need be, or change the declaration.",
    )


def _sizes(pairs: Sequence[tuple[Declaration, Any]]) -> dict[str, int]:
    sizes = {parameter.name: value for parameter, value in pairs if parameter.type == "size"}
    origins = {name: f"the argument `{name}`" for name in sizes}
    for parameter, value in pairs:
        dims, shape = parameter.dims or (), np.shape(value)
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
                said = f"`{node.text}` is {wanted} in {origins[node.text]}" if node.text in origins else ""
                raise node.span.error(
                    f"{said}, but {extent} in {here}." if said else f"{here} must have size {wanted}, not {extent}.",
                    f"`{parameter.name}` has shape {shape}. If that is right, give this axis a size name of its own.",
                )
    return sizes


def _float_type(pairs: Sequence[tuple[Declaration, Any]]) -> np.dtype:
    """What `float` stands for: the common type of the floating arrays given for it."""
    given = [jax.typeof(value) for parameter, value in pairs if parameter.type == "float"]
    floats = [aval.dtype for aval in given if jnp.issubdtype(aval.dtype, jnp.floating) and not aval.weak_type]
    floats = floats or [FIXED[p.type or ""] for p, _ in pairs if p.type != "float" and _kind(p) == "f"]
    widest = max(floats, key=lambda dtype: dtype.itemsize, default=expr.F64)
    mixed_halves = widest.itemsize < 4 and len(set(floats)) > 1
    return expr.F32 if mixed_halves else np.dtype(jax.dtypes.canonicalize_dtype(widest))


def _element_type(parameter: Declaration, value: Any, types: Types) -> np.dtype:
    declared, aval = types.named(parameter.type or "", parameter.span), jax.typeof(value)
    if not any(jnp.issubdtype(aval.dtype, kind) for kind in _KINDS[_kind(parameter)]):
        raise _wrong_type(parameter, str(aval.dtype))
    # A declared integer type never narrows the data.
    narrows = declared.kind in "iu" and aval.dtype.kind in "iu" and not np.can_cast(aval.dtype, declared)
    return np.dtype(aval.dtype) if narrows and not aval.weak_type else declared


def signature(definition: Definition, values: Sequence[Any]) -> Signature:
    pairs = list(zip(definition.parameters, values, strict=True))
    sizes = _sizes(pairs)
    tensors = [(parameter, value) for parameter, value in pairs if parameter.type != "size"]
    given = _float_type(tensors)
    types = Types(given if given.itemsize >= 4 else expr.F32, jax.dtypes.canonicalize_dtype(expr.F64) == expr.F64)
    dtypes = tuple(_element_type(parameter, value, types) for parameter, value in tensors)
    pinned = any(parameter.type == "float32" for parameter, _ in tensors)
    return Signature(tuple(sizes.items()), dtypes, types, given if given != types.float and not pinned else None)


def python_signature(definition: Definition) -> inspect.Signature | None:
    """What `help` and `jit`'s `static_argnames` see, unless a parameter's name is a keyword of Python."""
    try:
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        return inspect.Signature([inspect.Parameter(parameter.name, kind) for parameter in definition.parameters])
    except ValueError:
        return None
