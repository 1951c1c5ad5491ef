"""From rows of unconstrained draws and statistics to what the user gets."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from densor._common import jaxprs
from densor._common.jax_compat import is_traced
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


class Finisher:
    """Makes the constrained draws, their statistics and the trace from the unconstrained draws.

    The constraints and `trace_fn` are traced for one draw when this is made. So a mistake in `trace_fn` shows before
    the sampling, and it sees the data of that moment, as the density does.
    """

    def __init__(self, space: Space, trace_fn: Callable[..., Any] | None, transformed: bool):
        """`transformed` says whether a transformation such as `jit` is around `sample`."""
        self.space = space
        per_draw = _traced_in_place if transformed else _PerDraw
        self._constrain = None
        if any(leaf.constraint is not free for leaf in space.leaves):
            one_draw = np.zeros(space.size, space.dtype), np.zeros((), space.dtype)
            self._constrain = per_draw(functools.partial(_constrain, space), one_draw, vectorised=True)
        self._trace = None
        if trace_fn is not None:
            leaves = [np.zeros(leaf.shape, leaf.dtype) for leaf in space.leaves]
            stats = {name: np.zeros((), _TYPES.get(name, space.dtype)) for name in Stats._fields}
            example = jax.tree.unflatten(space.structure, leaves), stats
            # One draw at a time, so that a large intermediate is not held for all of them.
            self._trace = per_draw(jaxprs.always_fresh(trace_fn), example, vectorised=False)

    def __call__(self, x: Any, stats: dict[str, Any]) -> tuple[Any, dict[str, Any], Any]:
        """From arrays of (chain, draw, ...). The Jacobian is taken out of the statistic "log_prob"."""
        if self._constrain is None:  # there is nothing to compile
            parts = [part.astype(leaf.dtype) for leaf, part in self.space.parts(x)]
            draws = jax.tree.unflatten(self.space.structure, parts)
        else:
            draws, log_prob = self._constrain(x, stats["log_prob"])
            stats = {**stats, "log_prob": log_prob}
        draws, stats = jax.device_put((draws, stats))
        return draws, stats, None if self._trace is None else self._trace(draws, stats)


def _constrain(space: Space, x: Array, log_prob: Array) -> tuple[Any, Array]:
    position, log_jacobian = space.constrain(x)
    return position, log_prob - log_jacobian


class _PerDraw:
    """A function of one draw, traced now and applied later to arrays of (chain, draw, ...)."""

    def __init__(self, function: Callable[..., Any], example: tuple, vectorised: bool):
        traced = jax.jit(function).trace(*example)
        self.template, constants = jaxprs.split(traced.lojax.jaxpr)
        # An array that is committed to a device would pull the results there, away from the default device.
        self.constants = jax.tree.map(lambda x: jax.device_get(x) if _is_committed(x) else x, constants)
        self.structure, self.vectorised = jax.tree.structure(traced.out_info), vectorised

    def __call__(self, *arrays: Any) -> Any:
        results = _map_draws(self.template, self.vectorised, self.constants, jax.tree.leaves(arrays))
        return jax.tree.unflatten(self.structure, results)


def _is_committed(value: object) -> bool:
    return isinstance(value, Array) and not is_traced(value) and value.committed


@functools.partial(jax.jit, static_argnums=(0, 1))
def _map_draws(
    template: jaxprs.Template, vectorised: bool, constants: jaxprs.Constants, arrays: list[Array]
) -> list[Array]:
    return _for_each_draw(template.bind(constants), vectorised, *arrays)


def _traced_in_place(function: Callable[..., Any], _example: tuple, vectorised: bool) -> Callable[..., Any]:
    """The counterpart of `_PerDraw` under a transformation, where the types of the draws are not known ahead."""
    return jax.jit(functools.partial(_for_each_draw, function, vectorised))


def _for_each_draw(function: Callable[..., Any], vectorised: bool, *arrays: Any) -> Any:
    if vectorised:
        return jax.vmap(jax.vmap(function))(*arrays)
    return lax.map(lambda chain: lax.map(lambda draw: function(*draw), chain), arrays)
