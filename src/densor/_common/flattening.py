"""Flattening a pytree of real and complex arrays into one real vector, and back.

The ODE solvers and the samplers work on one vector, whatever the structure of the user's state. Unlike
`jax.flatten_util.ravel_pytree`, a `FlatLayout` is hashable, accepts leading batch axes, and can name each scalar
component of the vector for an error message.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from densor._common.pytrees import PyTree, named_leaves

# A JAX array, or a NumPy array on the host.
AnyArray = Array | np.ndarray


@dataclass(frozen=True)
class FlatLayout:
    """The place of each leaf of a pytree in one real vector.

    The leaves follow each other in JAX's order. A complex leaf is stored as its real parts and then its imaginary
    parts, so a function of the vector can be differentiated even if it is not holomorphic.
    """

    tree: PyTreeDef
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[np.dtype, ...]
    names: tuple[str, ...]  # the expression that reaches each leaf, such as y['mass']

    @staticmethod
    def of(tree: PyTree, name: str) -> "FlatLayout":
        """Return the layout of `tree`, which messages call `name`."""
        leaves, structure = jax.tree.flatten(tree)
        names = tuple(leaf_name for leaf_name, _ in named_leaves(name, tree))
        return FlatLayout(structure, tuple(x.shape for x in leaves), tuple(np.dtype(x.dtype) for x in leaves), names)

    @property
    def dtype(self) -> np.dtype:
        """The vector's dtype: the widest float among the leaves and their real parts, and at least float32."""
        return max([np.dtype("float32"), *(jnp.finfo(d).dtype for d in self.dtypes)], key=lambda dtype: dtype.itemsize)

    @property
    def sizes(self) -> list[int]:
        """The number of components that each leaf has in the vector."""
        return [math.prod(s) * (2 if d.kind == "c" else 1) for s, d in zip(self.shapes, self.dtypes, strict=True)]

    def pack(self, leaves: Sequence[ArrayLike], xp: ModuleType = jnp) -> Array:
        """Concatenate the leaves into one vector. With `xp=numpy` the work and the result stay on the host."""
        parts, flat_dtype = [], self.dtype
        for leaf, dtype in zip(leaves, self.dtypes, strict=True):
            parts += [xp.real(leaf), xp.imag(leaf)] if dtype.kind == "c" else [leaf]
        return xp.concatenate([xp.ravel(part).astype(flat_dtype) for part in parts] or [xp.zeros(0, flat_dtype)])

    def spread(self, leaves: Sequence[ArrayLike]) -> Array:
        """Expand one real scalar or array per leaf, such as a tolerance, into a vector with this layout.

        Each is broadcast to its leaf's shape. For a complex leaf it serves both the real and the imaginary parts.
        """
        parts = [jnp.broadcast_to(x, shape).astype(self.dtype) for x, shape in zip(leaves, self.shapes, strict=True)]
        return self.pack([lax.complex(x, x) if d.kind == "c" else x for x, d in zip(parts, self.dtypes, strict=True)])

    def leaves(self, flat: Array) -> list[Array]:
        """Return the leaves in `flat`, each in its own dtype. Leading axes of `flat` stay in front of each leaf."""
        leaves = []
        parts = lax.split(flat, self.sizes, flat.ndim - 1) if len(self.sizes) > 1 else [flat] * len(self.sizes)
        for part, shape, dtype in zip(parts, self.shapes, self.dtypes, strict=True):
            part = lax.complex(*jnp.split(part, 2, -1)) if dtype.kind == "c" else part
            leaves.append(part.reshape((*flat.shape[:-1], *shape)).astype(dtype))
        return leaves

    def slices(self, flat: AnyArray) -> Iterator[AnyArray]:
        """Yield the slice of `flat` for each leaf, in the leaf's shape. Every leaf must be real.

        Unlike `leaves`, this keeps the dtype of `flat`, and gives views of a NumPy array without involving JAX.
        """
        start = 0
        for size, shape in zip(self.sizes, self.shapes, strict=True):
            yield flat[..., start : start + size].reshape((*flat.shape[:-1], *shape))
            start += size

    def unpack(self, flat: Array) -> PyTree:
        """Return the pytree that `flat` holds."""
        return jax.tree.unflatten(self.tree, self.leaves(flat))

    def name(self, component: int) -> str:
        """Return the expression for the entry at index `component` of the vector, such as y['z'][2].imag."""
        for name, shape, dtype, size in zip(self.names, self.shapes, self.dtypes, self.sizes, strict=True):
            if component < size:
                is_imaginary, offset = divmod(component, math.prod(shape))
                index = f"[{', '.join(map(str, np.unravel_index(offset, shape)))}]" if shape else ""
                part = ".imag" if is_imaginary else ".real"
                return name + index + (part if dtype.kind == "c" else "")
            component -= size
        return "the state"
