"""Velocity fields for a continuous normalizing flow (`cnf.py`).

A field is a function of a time, one point, and optionally a *condition*, which is further data that the flow's density
depends on.
"""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from densor._common.arguments import call_user_function, check_callable
from densor._common.pytrees import PyTree
from densor.flows.network import Network


class MLPField(eqx.Module):
    """A velocity given by a network with `depth` hidden layers of `width` units.

    The network also takes a condition of `condition_dim` numbers. With `start_at_zero`, its last layer starts at 0, so
    that a flow starts as the identity.
    """

    network: Network

    def __init__(
        self,
        dim: int,
        width: int,
        depth: int,
        *,
        key: Array,
        activation: Callable[[Array], Array] = jax.nn.silu,
        condition_dim: int = 0,
        start_at_zero: bool = False,
    ):
        self.network = Network(dim, width, depth, dim, key, activation, condition_dim, start_at_zero)

    def __call__(self, t: ArrayLike, x: Array, condition: ArrayLike | None = None) -> Array:
        return self.network(t, x, condition)


class GradientField(eqx.Module):
    """The velocity `-grad_x potential(t, x)`, or with a condition `-grad_x potential(t, x, condition)`."""

    potential: Callable[..., Array]

    def __init__(self, potential: Callable[..., Array]):
        check_callable("potential", potential)
        self.potential = potential

    def __call__(self, t: ArrayLike, x: Array, *condition: PyTree) -> Array:
        def scalar(x: Array) -> Array:
            form = "potential(t, x, condition)" if condition else "potential(t, x)"
            value = call_user_function("potential", form, self.potential, t, x, *condition)
            if jnp.size(value) != 1:
                raise ValueError(f"`potential` must return a scalar, not an array of shape {jnp.shape(value)}.")
            return jnp.reshape(value, ())

        return -jax.grad(scalar)(x)
