"""Solves whose field uses collectives such as `lax.pmean`, so that several devices hold the parts of one system.

A collective waits until every device along its axes has reached it. Those devices must therefore evaluate the field
equally often and at the same times, which they do if every decision of the solve is made from values that they have
agreed on. The members of a `vmap` with an `axis_name` need the same, or a collective would mix different times.
"""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Jaxpr, jaxprs_in_params

from densor._common.jax_compat import vary_like

Tree = TypeVar("Tree")

_WITHOUT_COMMUNICATION = ("axis_index", "pvary")


@functools.lru_cache(maxsize=256)
def collective_axes(jaxpr: Jaxpr) -> frozenset[Hashable]:
    """The named axes, bound outside `jaxpr`, along which it communicates."""
    found: set[Hashable] = set()
    for eqn in jaxpr.eqns:
        if eqn.primitive.name not in _WITHOUT_COMMUNICATION:
            axes = eqn.params.get("axis_name", eqn.params.get("axes")) or ()
            found.update(axis for axis in (axes if isinstance(axes, tuple | list) else [axes]) if type(axis) is not int)
        bound = eqn.params["mesh"].axis_names if eqn.primitive.name == "shard_map" else ()
        for inner in jaxprs_in_params(eqn.params):
            found.update(collective_axes(inner).difference(bound))
    return frozenset(found)


@dataclass(frozen=True)
class Group:
    """The devices that share their steps. With no axes a solve is alone, and no method communicates."""

    axes: tuple[Hashable, ...] = ()

    @property
    def size(self) -> int:
        return lax.axis_size(self.axes) if self.axes else 1

    def _reduce(self, collective: Callable[..., Array], x: Array) -> Array:
        return vary_like(collective(x, self.axes), x) if self.axes else x

    def mean(self, x: Array) -> Array:
        return self._reduce(lax.pmean, x)

    def min(self, x: Array) -> Array:
        return self._reduce(lax.pmin, lax.stop_gradient(x))

    def max(self, x: Array) -> Array:
        return self._reduce(lax.pmax, lax.stop_gradient(x))

    def any(self, flag: Array) -> Array:
        return self.max(flag.astype(jnp.int32)) > 0 if self.axes else flag

    def all(self, flag: Array) -> Array:
        return ~self.any(~flag) if self.axes else flag

    def rms(self, x: Array) -> Array:
        """The root mean square over the components of all devices."""
        return jnp.sqrt(self.mean(jnp.mean(jnp.square(x))))

    def from_least(self, rank: Array, tree: Tree) -> Tree:
        """The `tree` of the first device whose `rank` is least."""
        if not self.axes:
            return tree
        chosen = jnp.argmin(self.gather(rank[None]))
        return jax.tree.map(lambda x: self.gather(x[None])[chosen], tree)

    def gather(self, part: Array) -> Array:
        """Join the devices' parts along their first axis."""
        return lax.all_gather(part, self.axes, tiled=True) if self.axes else part

    def own(self, whole: Array) -> Array:
        """This device's part of a vector that `gather` has joined."""
        return whole.reshape(self.size, -1)[lax.axis_index(self.axes)] if self.axes else whole

    def jacobian(self, function: Callable[[Array], Array], y: Array) -> Array:
        """The Jacobian of the whole system, on every device, where `function` maps a device's part to its part."""
        return jax.jacfwd(lambda whole: self.gather(function(self.own(whole))))(self.gather(y))
