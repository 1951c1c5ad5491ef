"""Small parts of compiled loops, which stay cheap on a CPU and well typed under `shard_map`."""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax import Array, lax

from densor._common.jax_compat import vary_like

Tree = TypeVar("Tree")


def row(array: Array, index: Array | int) -> Array:
    """`array[index]` for an index that is never negative, which spares a loop the check."""
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def with_row(array: Array, index: Array, value: Array) -> Array:
    return lax.dynamic_update_index_in_dim(array, value, index, 0, allow_negative_indices=False)


def select(condition: Array, then: Tree, otherwise: Tree) -> Tree:
    """`jnp.where` for trees of equal types and a scalar condition."""
    return jax.tree.map(lambda a, b: a if a is b else lax.select(*vary_like((condition, a, b))), then, otherwise)


def while_loop(going: Callable[[Tree], Array], body: Callable[[Tree], Tree], start: Tree, *like: object) -> Tree:
    """`lax.while_loop`, whose state varies among devices wherever it or any of `like` does."""
    start = vary_like(start, *like)
    return lax.while_loop(going, lambda carry: vary_like(body(carry), start), start)
