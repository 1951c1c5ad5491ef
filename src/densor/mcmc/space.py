"""A position as the user sees it, and as the one unconstrained vector that the kernels move."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from densor._common.arguments import as_array, call_user_function
from densor._common.jax_compat import is_traced, unify_sharding
from densor._common.printing import counted
from densor._common.pytrees import in_native_byte_order, is_array, named_leaves, subtrees
from densor.mcmc.constraints import Constraint, Shape, free

Result = TypeVar("Result")


class Leaf(NamedTuple):
    name: str  # such as init['mu']
    label: str  # such as mu
    shape: Shape
    dtype: np.dtype
    constraint: Constraint
    free_shape: Shape


@dataclasses.dataclass(frozen=True)
class Space:
    structure: Any
    leaves: tuple[Leaf, ...]

    @property
    def size(self) -> int:
        return sum(math.prod(leaf.free_shape) for leaf in self.leaves)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float64 if any(leaf.dtype == np.float64 for leaf in self.leaves) else np.float32)

    def parts(self, vector: Any) -> Iterator[tuple[Leaf, Any]]:
        """Each leaf with its part of `vector`, whose axes before the last are kept."""
        start = 0
        for leaf in self.leaves:
            stop = start + math.prod(leaf.free_shape)
            yield leaf, vector[..., start:stop].reshape((*vector.shape[:-1], *leaf.free_shape))
            start = stop

    def constrain(self, vector: Array) -> tuple[Any, Array]:
        """The position, and the log of the Jacobian: -inf where rounding has taken a leaf off the real line."""
        values, total = [], jnp.zeros((), self.dtype)
        for leaf, value in self.parts(vector):
            if leaf.constraint is not free:
                value, log_jacobian = leaf.constraint.constrain(value)
                total += jnp.where(jnp.isfinite(value).all(), log_jacobian, -jnp.inf)
            values.append(value.astype(leaf.dtype))
        return jax.tree.unflatten(self.structure, values), total

    def unconstrain(self, values: list[Any]) -> Any:
        """From the leaves of a position, as all NumPy or all JAX arrays."""
        pairs = zip(self.leaves, values, strict=True)
        parts = [leaf.constraint.unconstrain(value.astype(self.dtype)).reshape(-1) for leaf, value in pairs]
        return values[0].__array_namespace__().concatenate(parts).astype(self.dtype)

    def log_density(self, log_prob: Callable[..., Any], args: tuple, vector: Array) -> Array:
        """The log-density of an unconstrained vector."""
        position, log_jacobian = self.constrain(vector)
        form = f"log_prob(position, *args), here with {counted(len(args), 'item')} in `args`"
        return _scalar(call_user_function("log_prob", form, log_prob, position, *args), self.dtype) + log_jacobian

    def density(self, log_prob: Callable[..., Any], args: tuple) -> Callable[[Array], tuple[Array, Array]]:
        """The unconstrained log-density and its gradient."""
        return jax.value_and_grad(functools.partial(self.log_density, log_prob, args))


def _scalar(value: Any, dtype: np.dtype) -> Array:
    if not is_array(value) and not isinstance(value, int | float):
        raise TypeError(f"`log_prob` must return a scalar, not {type(value).__name__}.")
    if np.shape(value):
        raise ValueError(f"`log_prob` must return a scalar, not an array of shape {np.shape(value)}. Sum its terms.")
    if jnp.iscomplexobj(value):
        raise TypeError("`log_prob` must return a real scalar, not a complex one.")
    return jnp.asarray(value, dtype)


def as_values(root: str, position: Any) -> list[Any]:
    """The leaves as floating-point arrays: NumPy's, unless one is traced. None is split along a mesh."""
    values = [_floating(name, leaf) for name, leaf in named_leaves(root, position)]
    return unify_sharding([jnp.asarray(x) for x in values]) if any(map(is_traced, values)) else values


def using_args(use: Callable[[tuple], Result], args: Sequence[Any]) -> Result:
    """Call `use` on a density's `args`, in a form that the density accepts.

    A density may take columns from a pandas table, so it gets the table itself first. If it fails with that, it may be
    treating the table as an array, which JAX's operations do not allow, so it gets the table's values.
    """
    args = jax.tree.map(in_native_byte_order, tuple(args))
    try:
        return use(args)
    except Exception:
        if not any(map(_is_table, jax.tree.leaves(args))):
            raise
        leaves = [jnp.asarray(as_array(name, x)) if _is_table(x) else x for name, x in named_leaves("args", args)]
        return use(jax.tree.unflatten(jax.tree.structure(args), leaves))


def _is_table(leaf: object) -> bool:
    """Whether `leaf` is a container such as a pandas DataFrame or Series, which NumPy can convert and JAX cannot."""
    return hasattr(leaf, "__array__") and not isinstance(leaf, Array | np.ndarray | np.generic)


def _floating(name: str, leaf: Any) -> Any:
    if _is_table(leaf) or (isinstance(leaf, np.ndarray) and is_array(leaf)):
        leaf = as_array(name, leaf)
    if isinstance(leaf, int | float) and not isinstance(leaf, bool):
        return np.asarray(leaf, jax.dtypes.canonicalize_dtype(float))
    if is_traced(leaf) and leaf.weak_type and leaf.dtype.kind == "i":  # a Python int that has crossed `jit`
        return leaf.astype(float)
    if not is_array(leaf) or not jnp.issubdtype(leaf.dtype, jnp.floating):
        kind = f"an array of {leaf.dtype}" if is_array(leaf) else f"a {type(leaf).__name__}"
        raise TypeError(
            f"`{name}` is {kind}, but only real numbers can be sampled by gradients. Make it floating-point, pass it "
            "in `args` if it is fixed (for a module, see eqx.partition), or sum it out if it is a discrete unknown."
        )
    return leaf if is_traced(leaf) else np.asarray(leaf, jax.dtypes.canonicalize_dtype(leaf.dtype))


def make_space(root: str, position: Any, values: list[Any], constraints: Any = None) -> Space:
    """The space of `position`'s tree, with the shapes and types of `values`."""
    leaves = []
    paths = [path for path, _ in jax.tree.leaves_with_path(position)]
    labels = distinct_names([_label(path) for path in paths])
    for path, label, value, constraint in zip(paths, labels, values, _spread(constraints, position, ""), strict=True):
        name, free_shape = root + jax.tree_util.keystr(path), constraint.free_shape(value.shape)
        if free_shape is None:
            raise ValueError(
                f"`{name}` has shape {value.shape}, which does not suit its constraint {constraint}: it must be "
                f"{constraint.requirement}."
            )
        if not value.size:  # there is nothing to constrain
            constraint, free_shape = free, value.shape
        leaves.append(Leaf(name, label, value.shape, value.dtype, constraint, free_shape))
    space = Space(jax.tree.structure(position), tuple(leaves))
    if not space.size:
        raise ValueError(f"`{root}` holds no number that is free to vary, so there is nothing to sample.")
    return space


def _label(path: tuple) -> str:
    label = jax.tree_util.keystr(path, simple=True, separator=".")
    return label if label and not label[0].isdigit() else f"x.{label}".rstrip(".")


def distinct_names(wanted: Sequence[str], reserved: Iterable[str] = ()) -> list[str]:
    """Make the `wanted` names distinct, by appending underscores to any that is reserved or already taken."""
    names: list[str] = []
    taken, others = set(reserved), set(wanted)
    for first_choice in wanted:
        name = first_choice
        while name in taken or (name != first_choice and name in others):
            name += "_"
        names.append(name)
        taken.add(name)
    return names


def _children(tree: Any) -> tuple[list[tuple[Any, Any]], Any]:
    """One level of `tree`."""
    pairs, structure = jax.tree.flatten_with_path(tree, is_leaf=lambda node: node is not tree)
    return [(path[0], child) for path, child in pairs if path], structure


def _spread(constraints: Any, position: Any, where: str) -> list[Constraint]:
    """A constraint for each leaf of `position`."""
    if constraints is None or isinstance(constraints, Constraint):
        return [constraints or free] * len(jax.tree.leaves(position))
    if jax.tree_util.all_leaves([constraints]):
        raise TypeError(
            f"`constraints{where}` must be a constraint such as dn.mcmc.positive or dn.mcmc.interval(0, 1), or None, "
            f"not {constraints!r}."
        )
    children, structure = _children(position)
    if isinstance(constraints, Mapping):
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
    return [each for (key, child), part in pairs for each in _spread(part, child, f"{where}{key}")]
