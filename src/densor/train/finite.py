"""Finding the first leaf that has turned non-finite, and keeping the old values instead."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from densor._common.jax_compat import vary_like
from densor._common.pytrees import is_array, is_inexact, named_leaves

# A name is stored as bytes, so that a state is plain arrays whose structure does not depend on the model.
NAME_BYTES = 128


class Suspect(NamedTuple):
    name: str
    value: Array
    before: Array | None = None  # what was already as bad there does not count


def suspects(root: str, tree: Any) -> list[Suspect]:
    return [Suspect(name, jnp.asarray(x)) for name, x in named_leaves(root, tree) if _is_float(x)]


def changed_suspects(root: str, new: Any, old: Any) -> list[Suspect]:
    pairs = zip(named_leaves(root, new), jax.tree.leaves(old), strict=True)
    return [Suspect(name, jnp.asarray(x), before) for (name, x), before in pairs if _is_float(x) and x is not before]


def _is_float(leaf: Any) -> bool:
    return is_inexact(leaf) or isinstance(leaf, float | complex)


def _is_bad(suspect: Suspect) -> Array:
    _, value, before = suspect
    if before is None:
        return jnp.any(~jnp.isfinite(value))
    return jnp.any(~jnp.isfinite(value) & (jnp.isfinite(before) | (jnp.isnan(value) & ~jnp.isnan(before))))


def _surely_good(among: Sequence[Suspect]) -> Array:
    """Several times cheaper than the exact test. A sum is finite only if all its terms are."""
    good, total = jnp.array(True), jnp.float32(0)
    for suspect in among:
        if suspect.value.ndim == 0:  # where optimizers keep their infinities
            good &= ~_is_bad(suspect)
        else:
            wide = np.float32 if suspect.value.dtype.itemsize < 4 else None
            total += jnp.abs(jnp.sum(suspect.value, dtype=wide)).astype(np.float32)
    return good & jnp.isfinite(total)


def first_bad(among: Sequence[Suspect], axis_name: Hashable | None = None) -> tuple[Array, Array]:
    """Whether all are finite on all devices, and otherwise the encoded name of the first that is not."""
    none = vary_like(jnp.int32(len(among)), [suspect[1:] for suspect in among])

    def search() -> Array:
        index = none
        for n, suspect in reversed(list(enumerate(among))):
            index = jnp.where(_is_bad(suspect), np.int32(n), index)
        return index

    index = lax.cond(_surely_good(among), lambda: none, search)
    if axis_name is not None:
        index = lax.pmin(index, axis_name)
    names = np.stack([*(encode(suspect.name) for suspect in among), encode("")])
    return index == len(among), lax.dynamic_index_in_dim(names, index, keepdims=False)


def encode(name: str) -> np.ndarray:
    text = name.encode()
    if len(text) > NAME_BYTES:
        text = text[:24] + b"..." + text[27 - NAME_BYTES :]
    return np.frombuffer(text.ljust(NAME_BYTES, b"\0"), np.uint8)


def decode(name: Any) -> Any:
    """A string, or None for no name. A batch of names gives a list."""
    name = np.asarray(name, np.uint8)
    return [decode(x) for x in name] if name.ndim > 1 else name.tobytes().rstrip(b"\0").decode(errors="ignore") or None


def keep_if(accept: Array, new: Any, old: Any) -> Any:
    """`new` or `old`, in the types of `new`."""

    def choose(x: Any, before: Any) -> Any:
        if x is before or not (is_array(x) or isinstance(x, int | float | complex)) or _is_void(x):
            return x
        if is_array(x) and jnp.result_type(before) != x.dtype:
            before = jnp.asarray(before).astype(jnp.result_type(x))
        return jnp.where(accept, x, before)

    return jax.tree.map(choose, new, old)


def zero_unless(accept: Array, tree: Any) -> Any:
    return jax.tree.map(lambda x: x if _is_void(x) else jnp.where(accept, x, jnp.zeros_like(x)), tree)


def _is_void(leaf: Any) -> bool:
    """Whether this is the gradient of an integer."""
    return getattr(leaf, "dtype", None) == jax.dtypes.float0
