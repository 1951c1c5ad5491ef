"""Users' pytrees: the names of their leaves, and the split into arrays and the rest."""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

# Any nest of containers that JAX can flatten. Python's types cannot describe one, so this name only tells the reader.
PyTree: TypeAlias = Any


def named_leaves(root: str, tree: Any) -> list[tuple[str, Any]]:
    """Each leaf with the expression that reaches it, such as `model.layers[0].weight`."""
    return [(root + jax.tree_util.keystr(path), leaf) for path, leaf in jax.tree.leaves_with_path(tree)]


def subtrees(prefix: Any, tree: Any) -> list[Any]:
    """The parts of `tree` at the leaves of the structure `prefix`. Raises `ValueError` if it is no prefix."""
    return prefix.flatten_up_to(tree)


def same_structure(a: Any, b: Any) -> bool:
    structure: Any = jax.tree.structure(a)
    return structure == jax.tree.structure(b)


def is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) or (isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind not in "USOMm")


def in_native_byte_order(leaf: Any) -> Any:
    """Copy a NumPy array into the machine's byte order, the only one that JAX accepts. Other leaves pass unchanged."""
    if isinstance(leaf, np.ndarray) and not leaf.dtype.isnative:
        return leaf.astype(leaf.dtype.newbyteorder("="))
    return leaf


def is_inexact(leaf: Any) -> bool:
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def is_key(leaf: Any) -> bool:
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


class _Fixed:
    """A leaf that is not an array, as a part of `jit`'s cache key. 1 is not True, and the unhashable is itself."""

    def __init__(self, value: Any):
        self.value = value
        self.is_mutable = type(value).__hash__ is object.__hash__ and hasattr(value, "__dict__") and not callable(value)
        try:
            self.key = (type(value), hash(value), value)
        except TypeError:
            self.key, self.is_mutable = (type(value), id(value), None), True

    def __hash__(self) -> int:
        return self.key[1]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Fixed) and self.key == other.key


@dataclasses.dataclass(frozen=True)
class StaticPart:
    """A tree without some of its leaves. It is hashable."""

    structure: Any
    fixed: tuple[_Fixed | None, ...]

    @property
    def is_mutable(self) -> bool:
        """Whether it holds an object that can change and stay equal to what it was."""
        return any(x.is_mutable for x in self.fixed if x)

    def fill(self, leaves: Sequence[Any]) -> Any:
        rest = iter(leaves)
        return jax.tree.unflatten(self.structure, [next(rest) if x is None else x.value for x in self.fixed])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Partitioned:
    """Any tree, in a form that can cross `jit`."""

    leaves: list[Any]
    static: StaticPart = dataclasses.field(metadata={"static": True})

    def combine(self) -> Any:
        return self.static.fill(self.leaves)

    def names(self, root: str) -> list[str]:
        names = [name for name, _ in named_leaves(root, self.combine())]
        return [name for name, fixed in zip(names, self.static.fixed, strict=True) if fixed is None]


def partition(tree: Any, moves: Callable[[Any], bool] = is_array) -> Partitioned:
    """`tree`, with the leaves that `moves` does not accept made static."""
    leaves, structure = jax.tree.flatten(tree)
    fixed = tuple(None if moves(leaf) else _Fixed(leaf) for leaf in leaves)
    moving = [in_native_byte_order(leaf) for leaf, x in zip(leaves, fixed, strict=True) if x is None]
    return Partitioned(moving, StaticPart(structure, fixed))


def numbers_as_arrays(tree: Any, kinds: tuple[type, ...] = (float, complex)) -> Any:
    """Python numbers become weakly typed arrays, except in an Equinox module, where they are settings."""
    module = getattr(sys.modules.get("equinox"), "Module", ())  # importing it is slow
    return jax.tree.map(
        lambda x: jnp.asarray(x) if isinstance(x, kinds) else x, tree, is_leaf=lambda x: isinstance(x, module)
    )
