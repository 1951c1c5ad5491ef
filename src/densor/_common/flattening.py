"""A pytree of real and complex arrays as one real vector, and back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def real_type(dtype: Any) -> np.dtype:
    return np.dtype(jnp.finfo(dtype).dtype)


@dataclass(frozen=True)
class FlatLayout:
    """A complex leaf takes its real parts and then its imaginary ones, so that a field need not be holomorphic."""

    tree: Any
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[np.dtype, ...]
    names: tuple[str, ...]

    @staticmethod
    def of(tree: Any, name: str) -> "FlatLayout":
        pairs, structure = jax.tree.flatten_with_path(tree)
        names = tuple(name + jax.tree_util.keystr(path) for path, _ in pairs)
        return FlatLayout(
            structure, tuple(x.shape for _, x in pairs), tuple(np.dtype(x.dtype) for _, x in pairs), names
        )

    @property
    def dtype(self) -> np.dtype:
        """Half precision is integrated in float32."""
        return max([np.dtype("float32"), *map(real_type, self.dtypes)], key=lambda dtype: dtype.itemsize)

    @property
    def sizes(self) -> list[int]:
        return [math.prod(s) * (1 + (d.kind == "c")) for s, d in zip(self.shapes, self.dtypes, strict=True)]

    def pack(self, leaves: Sequence[Any]) -> Array:
        parts = []
        for leaf, dtype in zip(leaves, self.dtypes, strict=True):
            parts += [jnp.real(leaf), jnp.imag(leaf)] if dtype.kind == "c" else [leaf]
        return jnp.concatenate([jnp.ravel(part).astype(self.dtype) for part in parts] or [jnp.zeros(0, self.dtype)])

    def spread(self, leaves: Sequence[Any]) -> Array:
        """One number for each component, from a number or an array for each leaf."""
        parts = [
            jnp.broadcast_to(leaf, shape).astype(self.dtype) for leaf, shape in zip(leaves, self.shapes, strict=True)
        ]
        return self.pack([lax.complex(x, x) if d.kind == "c" else x for x, d in zip(parts, self.dtypes, strict=True)])

    def leaves(self, flat: Array) -> list[Array]:
        """Leading axes of `flat` stay in front of each leaf."""
        found = []
        parts = lax.split(flat, self.sizes, flat.ndim - 1) if len(self.sizes) > 1 else [flat] * len(self.sizes)
        for part, shape, dtype in zip(parts, self.shapes, self.dtypes, strict=True):
            part = lax.complex(*jnp.split(part, 2, -1)) if dtype.kind == "c" else part
            found.append(part.reshape((*flat.shape[:-1], *shape)).astype(dtype))
        return found

    def unpack(self, flat: Array) -> Any:
        return jax.tree.unflatten(self.tree, self.leaves(flat))

    def name(self, component: int) -> str:
        """Where a component of the vector is in the tree."""
        for name, shape, dtype, size in zip(self.names, self.shapes, self.dtypes, self.sizes, strict=True):
            if component < size:
                imaginary, place = divmod(component, math.prod(shape))
                index = f"[{', '.join(map(str, np.unravel_index(place, shape)))}]" if shape else ""
                return name + index + ((".real", ".imag")[imaginary] if dtype.kind == "c" else "")
            component -= size
        return "the state"
