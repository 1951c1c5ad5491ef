"""Rewriting scatters as loops, because XLA cannot compile a scatter as part of one native function."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, Primitive
from jax.interpreters import mlir

from densor.whole_loops.limits import equations


def _scatter_by_loop(operand: Array, indices: Array, updates: Array, *, adds: bool, **layout: Any) -> Array:
    """Scatter `updates` into `operand`, one element at a time. They are added if `adds` is true, and else overwrite.

    `layout` holds the parameters `dimension_numbers` and `mode` of the original scatter.
    """

    def scatter(values: Array) -> Array:
        return jax.lax.scatter_add(jnp.zeros(operand.shape, np.float32), indices, values, **layout)

    # Number the elements of `operand` from 1. The transpose of a scatter is a gather, so applying it to those numbers
    # gives the number of the element that each update goes to. An update that is dropped for being out of range gets 0.
    # The loop puts a spare element in front of the flattened operand to receive such updates.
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


def with_looped_scatters(value: Any) -> Any:
    """Return `value`, a jaxpr or a parameter of an equation, with a loop for each scatter that adds or sets."""
    if type(value) is tuple:
        return tuple(map(with_looped_scatters, value))
    if not isinstance(value, Jaxpr):
        return value.replace(jaxpr=with_looped_scatters(value.jaxpr)) if isinstance(value, ClosedJaxpr) else value

    def rewritten(eqn: Any) -> Any:
        adds = eqn.primitive.name == "scatter-add"
        # `.at[].apply` is a "scatter" too, but has an `update_jaxpr`, which holds the function to apply.
        sets = eqn.primitive.name == "scatter" and eqn.params["update_jaxpr"] is None
        if not (adds or sets):
            return eqn.replace(params={name: with_looped_scatters(x) for name, x in eqn.params.items()})
        layout = {name: eqn.params[name] for name in ("dimension_numbers", "mode")}
        return eqn.replace(primitive=_looped_scatter_p, params={"adds": adds, **layout})

    has_scatter = any(eqn.primitive.name.startswith("scatter") for eqn in equations(value))
    return value.replace(eqns=list(map(rewritten, value.eqns))) if has_scatter else value
