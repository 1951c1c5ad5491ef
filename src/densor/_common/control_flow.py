"""Building blocks for compiled loops, which are cheap on a CPU and pass the type checks of `shard_map`.

Inside `shard_map`, a value's type lists the mesh axes along which it "varies", that is, may differ between devices. JAX
requires the same list for all operands of a select, and for a loop's state before and after an iteration. `select` and
`while_loop` add the casts that make the lists agree.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax import Array, lax

from densor._common.jax_compat import vary_like

Tree = TypeVar("Tree")


def row(array: Array, index: Array | int) -> Array:
    """Return `array[index]`, without the code that wraps a negative index. An index out of range is clamped."""
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def with_row(array: Array, index: Array, value: Array) -> Array:
    """Return `array` with row `index` set to `value`. The index is clamped into range, as in `row`."""
    return lax.dynamic_update_index_in_dim(array, value, index, 0, allow_negative_indices=False)


def select(condition: Array, then: Tree, otherwise: Tree) -> Tree:
    """Return `then` if the scalar `condition` is true, and else `otherwise`. The two pytrees must match in type."""
    return jax.tree.map(lambda a, b: a if a is b else lax.select(*vary_like((condition, a, b))), then, otherwise)


def while_loop(cond: Callable[[Tree], Array], body: Callable[[Tree], Tree], start: Tree, *like: object) -> Tree:
    """Run `lax.while_loop`, with a state that varies along every mesh axis along which `start` or `like` does.

    `like` holds the arrays that `body` reads from outside the state, since they can make the state vary too.
    """
    start = vary_like(start, *like)
    return lax.while_loop(cond, lambda carry: vary_like(body(carry), start), start)
