"""From rows of unconstrained draws and statistics to what the user gets."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from densor.mcmc.constraints import free
from densor.mcmc.dynamics import Stats
from densor.mcmc.space import Space

_TYPES = {"is_accepted": bool, "diverging": bool, "num_steps": np.int32}
# How the draws between two kept ones count. Any other statistic is the kept draw's.
_POOLED = {
    "is_accepted": "any",
    "diverging": "any",
    "num_steps": "sum",
    "acceptance_rate": "mean",
    "max_energy_error": "max",
}


def named_stats(rows: Any, thin: int) -> dict[str, Any]:
    """From an array of (chain, draw, statistic)."""
    groups = rows.reshape(len(rows), rows.shape[1] // thin, thin, rows.shape[2])
    columns = {name: groups[..., n] for n, name in enumerate(Stats._fields)}
    pooled = {name: getattr(x, _POOLED[name])(-1) if name in _POOLED else x[..., -1] for name, x in columns.items()}
    return {name: x.astype(_TYPES.get(name, rows.dtype)) for name, x in pooled.items()}


def constrained(space: Space, x: Any, stats: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The positions, and the statistics with the Jacobian taken out of "log_prob"."""
    if all(leaf.constraint is free for leaf in space.leaves):  # nothing to compile
        return jax.tree.unflatten(space.structure, [part.astype(leaf.dtype) for leaf, part in space.parts(x)]), stats
    draws, log_prob = _constrain(space, x, stats["log_prob"])
    return draws, {**stats, "log_prob": log_prob}


@functools.partial(jax.jit, static_argnums=0)
def _constrain(space: Space, x: Array, log_prob: Array) -> tuple[Any, Array]:
    draws, log_jacobian = jax.vmap(jax.vmap(space.constrain))(x)
    return draws, log_prob - log_jacobian


@functools.lru_cache(maxsize=16)
def tracer(trace_fn: Callable[..., Any]) -> Any:
    """One draw at a time, so that a large intermediate is not held for all of them."""
    return jax.jit(lambda *chains: lax.map(lambda chain: lax.map(lambda draw: trace_fn(*draw), chain), chains))
