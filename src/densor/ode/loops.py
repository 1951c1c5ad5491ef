"""Control flow that stays cheap under `vmap` and well typed under `shard_map`.

A batched `lax.while_loop` copies all that it carries at every step, and a batched `lax.cond` runs both branches.
Here the batch decides together, and a member that has nothing to do ignores the result.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from densor._common.control_flow import select, while_loop
from densor._common.jax_compat import vary_like

Tree = TypeVar("Tree")

_any_member_p = Primitive("any_member")


def any_member(flag: Array) -> Array:
    """Whether the scalar `flag` holds for any member of any `vmap` around this."""
    return _any_member_p.bind(flag)


_any_member_p.def_impl(lambda flag: flag)
_any_member_p.def_abstract_eval(lambda flag: flag)
batching.primitive_batchers[_any_member_p] = lambda flags, axes: (any_member(jnp.any(flags[0])), None)
mlir.register_lowering(_any_member_p, lambda ctx, flag: [flag])


_own_turn_p = Primitive("own_turn")


def own_turn(active: Array) -> Array:
    """`active`, inside a loop that runs while it holds for any member. With no batch that is a constant."""
    return _own_turn_p.bind(active)


_own_turn_p.def_abstract_eval(lambda active: active)
batching.primitive_batchers[_own_turn_p] = lambda flags, axes: (flags[0], axes[0])
mlir.register_lowering(_own_turn_p, lambda ctx, active: [mlir.ir_constant(np.True_)])


def repeat(active: Callable[[Tree], Array], body: Callable[[Tree], Tree], start: Tree, like: Any) -> Tree:
    """Run `body` while any member is `active`. It must leave the others unchanged. `like` is any of the inputs."""
    return while_loop(lambda carry: any_member(active(carry)), body, start, like)


def when(condition: Array, compute: Callable[[], Tree], otherwise: Tree) -> Tree:
    """`compute()` where `condition` holds. It runs only if some member needs it."""
    otherwise = vary_like(otherwise, condition)
    return lax.cond(
        any_member(condition), lambda: vary_like(select(condition, compute(), otherwise), otherwise), lambda: otherwise
    )


def with_tangent(value: Array, source: Array) -> Array:
    """`value`, with the derivative of `source`."""
    return lax.stop_gradient(value) + (source - lax.stop_gradient(source))
