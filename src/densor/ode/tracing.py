"""The user's functions as jaxprs, with all the arrays that they hold or close over made explicit."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from densor import jax_compat
from densor.ode.layout import Layout


class Traced(NamedTuple):
    """A function of `(constants, t, leaves of y)`. The constants are its own, and then those of `args`."""

    jaxpr: Any
    output: Layout

    def __call__(self, constants: Sequence[Array], t: Array, leaves: Sequence[Array]) -> list[Array]:
        closed = len(self.jaxpr.constvars)
        return jax_compat.evaluate(self.jaxpr, constants[:closed], *constants[closed:], t, *leaves)


class _Static:
    """A value that is part of a cache key. One that may have changed since matches nothing."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.key = 0, type(value), object()
        mutable = type(value).__hash__ is object.__hash__ and hasattr(value, "__dict__") and not callable(value)
        with contextlib.suppress(TypeError):
            self.key = self.key if mutable else (hash(value), type(value), value)

    def __hash__(self) -> int:
        return self.key[0]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and self.key == other.key


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) or (isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biufc")


def with_traced_numbers(args: Any) -> Any:
    """`args`, with its Python floats as arrays, so that a new value compiles nothing. Modules keep theirs."""
    return jax.tree.map(
        lambda x: jnp.asarray(x) if type(x) in (float, complex) else x, args, is_leaf=dataclasses.is_dataclass
    )


def arrays_in(tree: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree) if _is_array(leaf)]


@functools.lru_cache(maxsize=128)
def _jitted(structure: Any, statics: tuple[_Static | None, ...], y_structure: Any) -> Any:
    def call(arrays: list[Array], t: Array, y: list[Array]) -> Any:
        remaining = iter(arrays)
        function, args = jax.tree.unflatten(
            structure, [static.value if static else next(remaining) for static in statics]
        )
        return _as_arrays(function(t, jax.tree.unflatten(y_structure, y), args), jax.tree.unflatten(y_structure, y))

    return jax.jit(call, keep_unused=True)


def _as_arrays(output: Any, y: Any) -> Any:
    """A list may stand for an array, as it does in SciPy."""
    return jnp.asarray(output) if isinstance(output, list | tuple) and isinstance(y, jax.Array) else output


def trace(function: Callable[..., Any], args: Any, t: Array, y: Any) -> tuple[Traced, list[Array]]:
    """`function` and its constants. Tracing is cached as `jax.jit` caches it."""
    leaves, structure = jax.tree.flatten((function, args))
    y_leaves, y_structure = jax.tree.flatten(y)
    jitted = _jitted(structure, tuple(None if _is_array(x) else _Static(x) for x in leaves), y_structure)
    arrays = jax_compat.vary_like([leaf for leaf in leaves if _is_array(leaf)], t)
    jaxpr, closed, output = jax_compat.closure_of(jitted, arrays, t, y_leaves)
    return Traced(jaxpr, Layout.of(output, "y")), [*closed, *arrays]
