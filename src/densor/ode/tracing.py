"""The user's functions as jaxprs, with all the arrays that they hold or close over made explicit."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from densor import jax_compat, jaxprs
from densor.arguments import call
from densor.ode.layout import Layout
from densor.trees import Skeleton, pack
from densor.whole_loops.limits import equations


class Traced(NamedTuple):
    """A function of `(constants, t, leaves of y)`. The constants are its own, and then those of `args`."""

    jaxpr: Any
    output: Layout

    @property
    def has_custom_vjp(self) -> bool:
        return any(eqn.primitive.name == "custom_vjp_call" for eqn in equations(self.jaxpr))

    def __call__(self, constants: Sequence[Array], t: Array, leaves: Sequence[Array]) -> list[Array]:
        closed = len(self.jaxpr.constvars)
        found = jax_compat.evaluate(self.jaxpr, constants[:closed], *constants[closed:], t, *leaves)
        return list(map(jax_compat.whole, found))


@functools.lru_cache(maxsize=128)
def _jitted(name: str, skeleton: Skeleton, y_structure: Any) -> Any:
    def traced(arrays: list[Array], t: Array, y: list[Array]) -> Any:
        function, args = skeleton.fill(arrays)
        form = f"{name}(t, y, args), with `args` as one argument"
        found = call(name, form, function, t, jax.tree.unflatten(y_structure, y), args)
        return _as_arrays(found, jax.tree.unflatten(y_structure, y))

    return jax.jit(traced, keep_unused=True)


def _as_arrays(output: Any, y: Any) -> Any:
    """A list may stand for an array, as it does in SciPy."""
    return jnp.asarray(output) if isinstance(output, list | tuple) and isinstance(y, jax.Array) else output


def trace(name: str, function: Callable[..., Any], args: Any, t: Array, y: Any) -> tuple[Traced, list[Array]]:
    """`function` and its constants. Tracing is cached as `jax.jit` caches it, unless an argument may have changed."""
    packed, (y_leaves, y_structure) = pack((function, args)), jax.tree.flatten(y)
    jitted = (_jitted.__wrapped__ if packed.skeleton.is_mutable else _jitted)(name, packed.skeleton, y_structure)
    arrays = jax_compat.vary_like(list(map(jax_compat.whole, packed.leaves)), t)
    jaxpr, closed, output = jax_compat.closure_of(jitted, arrays, t, y_leaves)
    return Traced(jaxprs.interned(jaxpr), Layout.of(output, "y")), [*closed, *arrays]
