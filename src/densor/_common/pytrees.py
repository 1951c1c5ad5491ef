"""Working with users' pytrees: naming their leaves, and splitting them into arrays and a static remainder.

`partition` lets any pytree be an argument of a jitted function. It resembles `equinox.partition`, but its static part
is always hashable, tells 1 from True, and needs no import of Equinox, which is slow.
"""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

# Any nest of containers that JAX can flatten. Python's types cannot describe one, so this name only tells the reader.
PyTree: TypeAlias = Any


def named_leaves(root: str, tree: PyTree) -> list[tuple[str, Any]]:
    """Return each leaf with the Python expression that reaches it from `root`, such as `model.layers[0].weight`."""
    return [(root + jax.tree_util.keystr(path), leaf) for path, leaf in jax.tree.leaves_with_path(tree)]


def subtrees(prefix: Any, tree: PyTree) -> list[Any]:
    """Return the subtrees of `tree` that stand at the leaves of the tree structure `prefix`.

    Raise a `ValueError` if `prefix` is not a prefix of the structure of `tree`.
    """
    return prefix.flatten_up_to(tree)


def same_structure(a: PyTree, b: PyTree) -> bool:
    structure: Any = jax.tree.structure(a)
    return structure == jax.tree.structure(b)


def is_array(leaf: object) -> bool:
    """Return whether `leaf` is a JAX array, or a NumPy array or scalar that holds numbers or booleans."""
    return isinstance(leaf, jax.Array) or (isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind not in "USOMm")


def in_native_byte_order(leaf: Any) -> Any:
    """Copy a NumPy array into the machine's byte order, the only one that JAX accepts. Other leaves pass unchanged."""
    if isinstance(leaf, np.ndarray) and not leaf.dtype.isnative:
        return leaf.astype(leaf.dtype.newbyteorder("="))
    return leaf


def is_inexact(leaf: Any) -> bool:
    """Return whether `leaf` is an array of floating-point or complex numbers."""
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def is_key(leaf: Any) -> bool:
    """Return whether `leaf` is an array of typed random keys."""
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


class _StaticLeaf:
    """A static leaf, wrapped so that it can be part of the cache key of `jit`.

    Leaves compare by type and value, so that 1 and True differ. Unhashable values compare by identity.
    """

    def __init__(self, value: object):
        self.value = value
        self.is_mutable = type(value).__hash__ is object.__hash__ and hasattr(value, "__dict__") and not callable(value)
        try:
            self.key = (type(value), hash(value), value)
        except TypeError:
            self.key, self.is_mutable = (type(value), id(value), None), True

    def __hash__(self) -> int:
        return self.key[1]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _StaticLeaf) and self.key == other.key


@dataclasses.dataclass(frozen=True)
class StaticPart:
    """The hashable remainder of a pytree: its structure and its static leaves, with None for each other leaf."""

    structure: PyTreeDef
    leaves: tuple[_StaticLeaf | None, ...]

    @property
    def is_mutable(self) -> bool:
        """Whether a static leaf could be changed in place and still compare equal, which makes a cached trace stale."""
        return any(x.is_mutable for x in self.leaves if x)

    def fill(self, leaves: Sequence[Any]) -> PyTree:
        """Rebuild the pytree, with `leaves` in the places of the leaves that are not static."""
        rest = iter(leaves)
        return jax.tree.unflatten(self.structure, [next(rest) if x is None else x.value for x in self.leaves])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Partitioned:
    """A pytree whose only leaves are arrays, which stands for any pytree as an argument or a result of `jit`."""

    leaves: list[Any]
    static: StaticPart = dataclasses.field(metadata={"static": True})

    def combine(self) -> PyTree:
        """Rebuild the original pytree."""
        return self.static.fill(self.leaves)

    def names(self, root: str) -> list[str]:
        """Return the name of each of `leaves`, as `named_leaves` gives it."""
        names = [name for name, _ in named_leaves(root, self.combine())]
        return [name for name, static in zip(names, self.static.leaves, strict=True) if static is None]


def partition(tree: PyTree, is_dynamic: Callable[[Any], bool] = is_array) -> Partitioned:
    """Split `tree` into the leaves that satisfy `is_dynamic`, and a static part that holds everything else."""
    leaves, structure = jax.tree.flatten(tree)
    static = tuple(None if is_dynamic(leaf) else _StaticLeaf(leaf) for leaf in leaves)
    dynamic = [in_native_byte_order(leaf) for leaf, x in zip(leaves, static, strict=True) if x is None]
    return Partitioned(dynamic, StaticPart(structure, static))


def numbers_as_arrays(tree: PyTree, kinds: tuple[type, ...] = (float, complex)) -> PyTree:
    """Convert the Python numbers of the given `kinds` in `tree` to weakly typed arrays.

    Numbers inside an Equinox module are left alone, because there they are settings and not parameters.
    """
    module = getattr(sys.modules.get("equinox"), "Module", ())  # Without the import, there can be no module.
    return jax.tree.map(
        lambda x: jnp.asarray(x) if isinstance(x, kinds) else x, tree, is_leaf=lambda x: isinstance(x, module)
    )
