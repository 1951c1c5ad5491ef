"""Working with users' pytrees: naming their leaves, and splitting them into arrays and a static remainder.

`partition` lets any pytree be an argument of a jitted function. It resembles `equinox.partition`, but its static part
is always hashable and distinguishes 1 from True. It also avoids importing Equinox, which is slow to import.
"""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

# A pytree is any nest of containers that JAX can flatten. Python's types cannot describe one, so this alias serves
# only as documentation, and a type checker accepts any value for it.
PyTree: TypeAlias = Any


def named_leaves(root: str, tree: PyTree) -> list[tuple[str, Any]]:
    """Return each leaf with the Python expression that reaches it from `root`, such as `model.layers[0].weight`."""
    return [(root + jax.tree_util.keystr(path), leaf) for path, leaf in jax.tree.leaves_with_path(tree)]


def subtrees(prefix: Any, tree: PyTree) -> list[PyTree]:
    """Flatten `tree` only as deep as `prefix`, a `PyTreeDef`, and return one subtree for each leaf of `prefix`.

    If `prefix` is the structure of `(0, 0)`, the tree `([a, b], c)` gives `[[a, b], c]`. Raise a `ValueError` if the
    outer containers of `tree` differ from those of `prefix`.
    """
    return prefix.flatten_up_to(tree)


def same_structure(a: PyTree, b: PyTree) -> bool:
    structure: Any = jax.tree.structure(a)
    return structure == jax.tree.structure(b)


def is_array(leaf: object) -> bool:
    """Return whether `leaf` is a JAX array, or a NumPy array or scalar that holds numbers or booleans."""
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "USTOMm"  # These are the kinds of strings, objects and times.
    return isinstance(leaf, jax.Array)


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
        # An instance of an ordinary class hashes by identity and has attributes that can be assigned, so it can change
        # while its key stays the same. Callables are assumed not to change, as `jit` assumes of a function.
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
    """The hashable part of a pytree, which is its structure and its static leaves.

    `leaves` has an entry for every leaf of the pytree. The entry is None for a leaf that is not static.
    """

    structure: PyTreeDef
    leaves: tuple[_StaticLeaf | None, ...]

    @property
    def is_mutable(self) -> bool:
        """Whether a static leaf is unhashable, or is an ordinary object that compares by identity and is not callable.

        Such a leaf can change in place and still compare equal. A cache that uses this `StaticPart` as its key could
        then return a trace that was made before the change.
        """
        return any(x.is_mutable for x in self.leaves if x)

    def fill(self, leaves: Sequence[Any]) -> PyTree:
        """Rebuild the pytree, with `leaves` in the places of the leaves that are not static."""
        rest = iter(leaves)
        return jax.tree.unflatten(self.structure, [next(rest) if x is None else x.value for x in self.leaves])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Partitioned:
    """The two halves of a pytree, as `partition` returns them.

    JAX sees only `leaves`, by default the arrays, and treats `static` as part of the tree structure. So this object can
    be an argument or a result of `jit` even if the original pytree holds strings or functions.
    """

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

    Numbers inside an `equinox.Module` are left alone. By Equinox's convention they are fixed settings, such as a
    dropout rate, and as arrays they would be traced and trained like the module's parameters.
    """
    # If nobody has imported Equinox, `tree` holds no `equinox.Module`. The empty tuple then matches no instance.
    equinox_module = getattr(sys.modules.get("equinox"), "Module", ())
    return jax.tree.map(
        lambda x: jnp.asarray(x) if isinstance(x, kinds) else x, tree, is_leaf=lambda x: isinstance(x, equinox_module)
    )
