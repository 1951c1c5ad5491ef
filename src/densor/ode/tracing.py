"""The user's functions as jaxprs, with all the arrays that they hold or close over made explicit."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from densor._common import jax_compat, jaxprs
from densor._common.arguments import call_user_function
from densor._common.flattening import FlatLayout
from densor._common.pytrees import StaticPart, partition
from densor.whole_loops.limits import equations


class Traced(NamedTuple):
    """A function of `(constants, t, leaves of y)`. The constants are its own, and then those of `args`."""

    jaxpr: Any
    output: FlatLayout

    @property
    def has_custom_vjp(self) -> bool:
        return any(eqn.primitive.name == "custom_vjp_call" for eqn in equations(self.jaxpr))

    def __call__(self, constants: Sequence[Array], t: Array, leaves: Sequence[Array]) -> list[Array]:
        closed = len(self.jaxpr.constvars)
        found = jax_compat.evaluate(self.jaxpr, constants[:closed], *constants[closed:], t, *leaves)
        return list(map(jax_compat.unsharded, found))


@functools.lru_cache(maxsize=128)
def _jitted(name: str, skeleton: StaticPart, y_structure: Any) -> Any:
    def traced(arrays: list[Array], t: Array, y: list[Array]) -> Any:
        function, args = skeleton.fill(arrays)
        form = f"{name}(t, y, args), with `args` as one argument"
        found = call_user_function(name, form, function, t, jax.tree.unflatten(y_structure, y), args)
        return _as_arrays(found, jax.tree.unflatten(y_structure, y))

    return jax.jit(traced, keep_unused=True)


def _as_arrays(output: Any, y: Any) -> Any:
    """A list may stand for an array, as it does in SciPy."""
    return jnp.asarray(output) if isinstance(output, list | tuple) and isinstance(y, jax.Array) else output


def trace(name: str, function: Callable[..., Any], args: Any, t: Array, y: Any) -> tuple[Traced, list[Array]]:
    """`function` and its constants. Tracing is cached as `jax.jit` caches it, unless an argument may have changed."""
    packed, (y_leaves, y_structure) = partition((function, args)), jax.tree.flatten(y)
    jitted = (_jitted.__wrapped__ if packed.static.is_mutable else _jitted)(name, packed.static, y_structure)
    arrays = jax_compat.vary_like(list(map(jax_compat.unsharded, packed.leaves)), t)
    jaxpr, closed, output = jax_compat.closure_of(jitted, arrays, t, y_leaves)
    return Traced(jaxprs.interned(jaxpr), FlatLayout.of(output, "y")), [*closed, *arrays]
