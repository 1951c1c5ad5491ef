"""The parts of JAX's type system that a primitive must handle and that JAX does not promise to keep.

Where an attribute is gone, arrays are taken to be unsharded, and only `shard_map`'s checks are lost.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.core import ShapedArray, Tracer
from jax.interpreters import mlir
from jax.sharding import PartitionSpec


def is_traced(value: object) -> bool:
    return isinstance(value, Tracer)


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
    axes = frozenset().union(*(_varying(jax.typeof(operand)) for operand in operands))
    return [_vary(_whole(operand), axes) for operand in operands]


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
    return mlir.lower_fun(function, multiple_results=True)(ctx.replace(avals_in=plain), *operands)
