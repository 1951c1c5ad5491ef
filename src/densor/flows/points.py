"""Checking points and conditions, and laying them out as one batch."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from densor._common.arguments import as_array, check_finite
from densor._common.jax_compat import unsharded
from densor._common.pytrees import named_leaves


def as_rows(name: str, x: Any, dim: int) -> tuple[Array, tuple[int, ...]]:
    """Points of shape (..., dim) as rows, and their leading shape."""
    x = as_array(name, x)
    shape = x.shape
    if shape[-1:] != (dim,):
        hint = f" For points on a line, pass {name}[..., None]." * (dim == 1)
        raise ValueError(f"`{name}` has shape {shape}, but its last axis must be the flow's dimension, {dim}.{hint}")
    if np.iscomplexobj(x):
        raise TypeError(f"`{name}` must be real.")
    check_finite(name, x)
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.promote_types(jnp.result_type(x, 0.0), np.float32)
    return unsharded(jnp.asarray(x, dtype)).reshape(-1, dim), shape[:-1]


def conditions_for(condition: Any, leading: tuple[int, ...]) -> Any:
    """One for each row. A leaf has one for each point if its shape starts with `leading`, and is otherwise shared."""
    count, leaves = math.prod(leading), []
    for name, leaf in named_leaves("condition", condition):
        leaf = leaf if isinstance(leaf, int | float) else as_array(name, leaf)  # A number keeps its weak type.
        check_finite(name, leaf)
        leaf = unsharded(jnp.asarray(leaf))
        each = leaf.shape[: len(leading)] == leading
        leaves.append(
            leaf.reshape(count, *leaf.shape[len(leading) :]) if each else jnp.broadcast_to(leaf, (count, *leaf.shape))
        )
    return jax.tree.unflatten(jax.tree.structure(condition), leaves)
