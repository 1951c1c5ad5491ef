"""Velocity fields: functions of a time, one point, and perhaps a condition."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from densor._common.arguments import call_user_function, check_callable
from densor.flows.network import Network


class MLPField(eqx.Module):
    """A velocity from a network with `depth` hidden layers of `width`, which also takes `condition_dim` numbers.

    With `start_at_zero` its last layer starts at 0, and so a flow starts as the identity.
    """

    network: Network

    def __init__(
        self,
        dim: int,
        width: int,
        depth: int,
        *,
        key: Array,
        activation: Any = jax.nn.silu,
        condition_dim: int = 0,
        start_at_zero: bool = False,
    ):
        self.network = Network(dim, width, depth, dim, key, activation, condition_dim, start_at_zero)

    def __call__(self, t: Any, x: Array, condition: Any = None) -> Array:
        return self.network(t, x, condition)


class GradientField(eqx.Module):
    """The velocity `-grad_x potential(t, x)`, or with a condition `-grad_x potential(t, x, condition)`."""

    potential: Callable[..., Array]

    def __init__(self, potential: Callable[..., Array]):
        check_callable("potential", potential)
        self.potential = potential

    def __call__(self, t: Any, x: Array, *condition: Any) -> Array:
        def scalar(x: Array) -> Array:
            value = call_user_function(
                "potential", f"potential(t, x{', condition' * len(condition)})", self.potential, t, x, *condition
            )
            if jnp.size(value) != 1:
                raise ValueError(f"`potential` must return a scalar, not an array of shape {jnp.shape(value)}.")
            return jnp.reshape(value, ())

        return -jax.grad(scalar)(x)
