"""The parameter space: the map between the user's position and the vector that HMC and NUTS move.

A position is a pytree of arrays, each of which may have a constraint. The sampler sees one unconstrained vector, which
joins the flattened unconstrained forms of the leaves. Such a form may be smaller than its leaf: a simplex of n entries
has n - 1 coordinates. By the change of variables formula, the log-density of the vector is the user's log-density plus
the log of the Jacobian determinant of the constraints' maps.

A pickled `Samples` holds a `Space`, so renaming this module, `Space` or `Leaf` would keep old pickles from loading.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import KeyPath, PyTreeDef
from jax.typing import ArrayLike

from densor._common.arguments import as_array, call_user_function
from densor._common.flattening import AnyArray, FlatLayout
from densor._common.jax_compat import is_traced, unify_sharding
from densor._common.printing import counted
from densor._common.pytrees import PyTree, in_native_byte_order, is_array, named_leaves, subtrees
from densor.mcmc.constraints import Constraint, Shape, free

Result = TypeVar("Result")
LogProb = Callable[..., ArrayLike]  # the user's `log_prob(position, *args)`
ValueAndGradient = Callable[[AnyArray], tuple[Array, Array]]  # the log-density of a vector, and its gradient


class Leaf(NamedTuple):
    """The description of one array of a position."""

    name: str  # the name in errors, such as init['mu']
    label: str  # the name in summaries and warnings, such as mu
    shape: Shape
    dtype: np.dtype
    constraint: Constraint
    free_shape: Shape  # the shape of the unconstrained form


@dataclasses.dataclass(frozen=True)
class Space:
    """The parameter space of a model: the structure of a position, and the description of each leaf."""

    structure: PyTreeDef
    leaves: tuple[Leaf, ...]

    @functools.cached_property
    def layout(self) -> FlatLayout:
        """The places of the leaves in the unconstrained vector."""
        shapes, dtypes, names = zip(*((leaf.free_shape, leaf.dtype, leaf.name) for leaf in self.leaves), strict=True)
        return FlatLayout(self.structure, shapes, dtypes, names)

    @functools.cached_property
    def size(self) -> int:
        """The length of the unconstrained vector."""
        return sum(self.layout.sizes)

    @functools.cached_property
    def dtype(self) -> np.dtype:
        """The dtype of the unconstrained vector: float64 if any leaf has that dtype, and otherwise float32."""
        return self.layout.dtype

    def parts(self, vector: AnyArray) -> Iterator[tuple[Leaf, AnyArray]]:
        """Pair each leaf with its part of the last axis of `vector`. Leading axes stay in front of each part."""
        return zip(self.leaves, self.layout.slices(vector), strict=True)

    def constrain(self, vector: AnyArray) -> tuple[PyTree, Array]:
        """Return the position for `vector`, and the log of the Jacobian determinant.

        That logarithm is -inf if a constrained leaf is not finite, as after an overflow, so that the point is rejected.
        """
        values, total = [], jnp.zeros((), self.dtype)
        for leaf, value in self.parts(vector):
            if leaf.constraint is not free:
                value, log_jacobian = leaf.constraint.constrain(jnp.asarray(value))
                total += jnp.where(jnp.isfinite(value).all(), log_jacobian, -jnp.inf)
            values.append(value.astype(leaf.dtype))
        return jax.tree.unflatten(self.structure, values), total

    def unconstrain(self, values: list[AnyArray]) -> AnyArray:
        """Return the vector for the leaves of a position, which must be all NumPy arrays or all JAX arrays."""
        pairs = zip(self.leaves, values, strict=True)
        parts = [leaf.constraint.unconstrain(value.astype(self.dtype)) for leaf, value in pairs]
        return self.layout.pack(parts, values[0].__array_namespace__())

    def log_density(self, log_prob: LogProb, args: tuple, vector: Array) -> Array:
        """Return the log-density of an unconstrained vector."""
        position, log_jacobian = self.constrain(vector)
        form = f"log_prob(position, *args), here with {counted(len(args), 'item')} in `args`"
        return _as_scalar(call_user_function("log_prob", form, log_prob, position, *args), self.dtype) + log_jacobian

    def density(self, log_prob: LogProb, args: tuple) -> ValueAndGradient:
        """Return the function that gives the log-density of an unconstrained vector, and its gradient."""
        return jax.value_and_grad(functools.partial(self.log_density, log_prob, args))


def _as_scalar(value: ArrayLike, dtype: np.dtype) -> Array:
    """Convert what `log_prob` returned to `dtype`, or raise if it is not a real scalar."""
    if not is_array(value) and not isinstance(value, int | float):
        raise TypeError(f"`log_prob` must return a scalar, not {type(value).__name__}.")
    if np.shape(value):
        raise ValueError(f"`log_prob` must return a scalar, not an array of shape {np.shape(value)}. Sum its terms.")
    if jnp.iscomplexobj(value):
        raise TypeError("`log_prob` must return a real scalar, not a complex one.")
    return jnp.asarray(value, dtype)


def as_values(root: str, position: PyTree) -> list[AnyArray]:
    """Return the leaves of `position` as floating-point arrays. `root` is the position's name in errors.

    The results are all NumPy arrays, unless a leaf is traced. Then they are all JAX arrays, and none is sharded.
    """
    values = [_as_floating(name, leaf) for name, leaf in named_leaves(root, position)]
    return list(unify_sharding([jnp.asarray(x) for x in values])) if any(map(is_traced, values)) else values


def call_with_args(function: Callable[[tuple], Result], args: Sequence[object]) -> Result:
    """Call `function` on a density's `args`, in a form that the density accepts.

    A density may take columns from a pandas table in `args`, so the first call passes each table as it is. But a
    density may instead hand the table to a JAX operation, which refuses it. So if the first call raises, a second call
    passes each table's values as an array.
    """
    args = jax.tree.map(in_native_byte_order, tuple(args))
    try:
        return function(args)
    except Exception:
        if not any(map(_is_table, jax.tree.leaves(args))):
            raise
        leaves = [jnp.asarray(as_array(name, x)) if _is_table(x) else x for name, x in named_leaves("args", args)]
        return function(jax.tree.unflatten(jax.tree.structure(args), leaves))


def _is_table(leaf: object) -> bool:
    """Return whether `leaf` is a container such as a pandas DataFrame, which NumPy can convert and JAX cannot."""
    return hasattr(leaf, "__array__") and not isinstance(leaf, Array | np.ndarray | np.generic)


def _as_floating(name: str, leaf: PyTree) -> AnyArray:
    """Convert one leaf to a floating-point array. A Python int is accepted, but an array of integers is refused."""
    if _is_table(leaf) or (isinstance(leaf, np.ndarray) and is_array(leaf)):
        leaf = as_array(name, leaf)
    if isinstance(leaf, int | float) and not isinstance(leaf, bool):
        return np.asarray(leaf, jax.dtypes.canonicalize_dtype(float))
    if is_traced(leaf) and leaf.weak_type and leaf.dtype.kind == "i":  # A Python int looks like this inside `jit`.
        return leaf.astype(float)
    if not is_array(leaf) or not jnp.issubdtype(leaf.dtype, jnp.floating):
        kind = f"an array of {leaf.dtype}" if is_array(leaf) else f"a {type(leaf).__name__}"
        raise TypeError(
            f"`{name}` is {kind}, but only real numbers can be sampled by gradients. Make it floating-point, pass it "
            "in `args` if it is fixed (for a module, see eqx.partition), or sum it out if it is a discrete unknown."
        )
    return leaf if is_traced(leaf) else np.asarray(leaf, jax.dtypes.canonicalize_dtype(leaf.dtype))


def make_space(root: str, position: PyTree, values: list[AnyArray], constraints: PyTree = None) -> Space:
    """Return the space that has the structure of `position`, and the shapes and types of the leaves `values`."""
    leaves = []
    paths = [path for path, _ in jax.tree.leaves_with_path(position)]
    labels = distinct_names([_label(path) for path in paths])
    leaf_constraints = _broadcast_constraints(constraints, position, "")
    for path, label, value, constraint in zip(paths, labels, values, leaf_constraints, strict=True):
        name, free_shape = root + jax.tree_util.keystr(path), constraint.free_shape(value.shape)
        if free_shape is None:
            raise ValueError(
                f"`{name}` has shape {value.shape}, which does not suit its constraint {constraint}: it must be "
                f"{constraint.requirement}."
            )
        if not value.size:  # An empty leaf has nothing to constrain.
            constraint, free_shape = free, value.shape
        leaves.append(Leaf(name, label, value.shape, value.dtype, constraint, free_shape))
    space = Space(jax.tree.structure(position), tuple(leaves))
    if not leaves or not space.size:
        raise ValueError(f"`{root}` holds no number that is free to vary, so there is nothing to sample.")
    return space


def _label(path: KeyPath) -> str:
    """Return a leaf's name in a summary, such as a.b. A lone array is named x, and a tuple's first item x.0."""
    label = jax.tree_util.keystr(path, simple=True, separator=".")
    return label if label and not label[0].isdigit() else f"x.{label}".rstrip(".")


def distinct_names(wanted: Sequence[str], reserved: Iterable[str] = ()) -> list[str]:
    """Make the `wanted` names distinct, by appending underscores to any that is reserved or already taken."""
    names: list[str] = []
    taken, first_choices = set(reserved), set(wanted)
    for first_choice in wanted:
        name = first_choice
        # A name with added underscores must also differ from every name in `wanted`, which a later entry may need.
        while name in taken or (name != first_choice and name in first_choices):
            name += "_"
        names.append(name)
        taken.add(name)
    return names


def _children(tree: PyTree) -> tuple[list[tuple[object, PyTree]], PyTreeDef]:
    """Return the direct children of `tree` with their keys, and the structure of that one level."""
    pairs, structure = jax.tree.flatten_with_path(tree, is_leaf=lambda node: node is not tree)
    return [(path[0], child) for path, child in pairs if path], structure


def _broadcast_constraints(constraints: PyTree, position: PyTree, where: str) -> list[Constraint]:
    """Return the constraint of each leaf of `position`, given a tree prefix. `where` is the path so far, for errors."""
    if constraints is None or isinstance(constraints, Constraint):
        return [constraints or free] * len(jax.tree.leaves(position))
    if jax.tree_util.all_leaves([constraints]):
        raise TypeError(
            f"`constraints{where}` must be a constraint such as dn.mcmc.positive or dn.mcmc.interval(0, 1), or None, "
            f"not {constraints!r}."
        )
    children, structure = _children(position)
    if isinstance(constraints, Mapping):
        # A mapping can name a dict's keys, an object's attributes or a sequence's indices.
        names = [getattr(key, "key", getattr(key, "name", getattr(key, "idx", None))) for key, _ in children]
        for unknown in (name for name in constraints if name not in names):
            has = f"has only {', '.join(map(repr, names))}" if names else "is one array"
            raise ValueError(f"`constraints{where}` names {unknown!r}, but `init{where}` {has}.")
        parts = [constraints.get(name) for name in names]
    elif (
        type(constraints) in (tuple, list) and isinstance(position, tuple | list) and len(constraints) == len(position)
    ):
        parts = list(constraints)
    elif children and _children(constraints)[1] == structure:
        parts = subtrees(structure, constraints)
    else:
        raise ValueError(
            f"`constraints{where}` is {constraints!r}, which does not match `init{where}`: "
            f"{jax.tree.structure(position)}."
        )
    pairs = zip(children, parts, strict=True)
    return [each for (key, child), part in pairs for each in _broadcast_constraints(part, child, f"{where}{key}")]
