"""The multilayer perceptron inside a normalizing flow's `MLPField` and `MLPPotential`.

It is a function of a time t, one point x, and optionally a *condition*, which is further data that the flow's density
depends on.
"""

import itertools
import pkgutil
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from densor._common.arguments import as_count, as_key, check_callable


class Network(eqx.Module):
    """A perceptron with `depth` hidden layers of `width` units. Its inputs are x, then t, then the condition."""

    layers: tuple[eqx.nn.Linear, ...]
    activation: Callable[[Array], Array]
    dim: int = eqx.field(static=True)
    condition_dim: int = eqx.field(static=True)

    def __init__(
        self,
        dim: int,
        width: int,
        depth: int,
        outputs: int,
        key: Array,
        activation: Callable[[Array], Array],
        condition_dim: int,
        start_at_zero: bool,
    ):
        check_callable("activation", activation)
        self.dim, self.condition_dim = as_count("dim", dim, 1), as_count("condition_dim", condition_dim)
        sizes = [dim + 1 + condition_dim, *[as_count("width", width, 1)] * as_count("depth", depth, 1), outputs]
        pairs = zip(itertools.pairwise(sizes), jax.random.split(as_key(key), depth + 1), strict=True)
        *hidden, last = (eqx.nn.Linear(m, n, key=each) for (m, n), each in pairs)
        self.layers = (*hidden, jax.tree.map(jnp.zeros_like, last) if start_at_zero else last)
        self.activation = activation

    def __getstate__(self) -> dict[str, object]:
        """Store an activation from `jax.nn` or `jnp` by name, because `pickle` cannot store those jitted functions."""
        name = getattr(self.activation, "__name__", "")
        module = next((each for each in (jax.nn, jnp) if getattr(each, name, None) is self.activation), None)
        return vars(self) | ({"activation": f"{module.__name__}:{name}"} if module else {})

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        if isinstance(state["activation"], str):
            vars(self)["activation"] = pkgutil.resolve_name(state["activation"])

    def inputs(self, t: ArrayLike, x: Array, condition: ArrayLike | None) -> Array:
        """Check the point and the condition, and join them with the time into the first layer's input."""
        x, given = jnp.asarray(x), jnp.ravel(jnp.asarray([] if condition is None else condition))
        if x.shape != (self.dim,):
            hint = " For several points, use vmap." if x.ndim > 1 else ""
            raise ValueError(f"`x` has shape {x.shape}, but the network's `dim` is {self.dim}.{hint}")
        if given.size != self.condition_dim:
            raise ValueError(
                f"`condition` has {given.size} numbers for each point, but the network's `condition_dim` is "
                f"{self.condition_dim}. To be sure that it is read as meant, give it a row for each point."
            )
        parts = [x, jnp.reshape(t, 1), given] if given.size else [x, jnp.reshape(t, 1)]
        return jnp.concatenate([part.astype(jnp.result_type(x, 0.0)) for part in parts])

    def __call__(self, t: ArrayLike, x: Array, condition: ArrayLike | None = None) -> Array:
        hidden = self.inputs(t, x, condition)
        for layer in self.layers[:-1]:
            hidden = jax.vmap(self.activation)(layer(hidden))
        return self.layers[-1](hidden)
