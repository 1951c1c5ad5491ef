"""A neural potential, with its gradient and exact Laplacian in one pass."""

from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from densor.flows.network import Network

Scalar = Callable[[Array], Array]


@jax.custom_jvp
def _softplus(x: Array) -> Array:
    """With the sigmoid as its slope, which costs less than that of `jax.nn.softplus`."""
    return jnp.maximum(x, 0) + jnp.log1p(jnp.exp(-jnp.abs(x)))


_softplus.defjvps(lambda tangent, _, x: tangent * jax.nn.sigmoid(x))


def _with_derivatives(activation: Scalar, z: Array) -> tuple[Array, Array, Array]:
    function = jax.vmap(_softplus if activation is jax.nn.softplus else activation)
    ones = jnp.ones_like(z)
    (value, slope), (_, curvature) = jax.jvp(lambda z: jax.jvp(function, (z,), (ones,)), (z,), (ones,))
    return value, slope, curvature


@final
class MLPPotential(eqx.Module):
    """A scalar from a network with `depth` hidden layers of `width`, which also takes `condition_dim` numbers.

    `activation` acts on one number, and must be twice differentiable. With `start_at_zero` the last layer starts at 0,
    and so a flow starts as the identity.
    """

    network: Network

    def __init__(
        self,
        dim: int,
        width: int,
        depth: int,
        *,
        key: Array,
        activation: Any = jax.nn.softplus,
        condition_dim: int = 0,
        start_at_zero: bool = False,
    ):
        self.network = Network(dim, width, depth, 1, key, activation, condition_dim, start_at_zero)

    def __call__(self, t: Any, x: Array, condition: Any = None) -> Array:
        return self.network(t, x, condition)[0]

    def gradient_and_laplacian(self, t: Any, x: Array, condition: Any = None) -> tuple[Array, Array]:
        """Both with respect to `x`, without forming the Hessian.

        The Laplacian is a sum over the hidden units: the potential's slope by a unit's value, times the activation's
        curvature, times the squared length of the gradient of the unit's input (Onken et al., "OT-Flow", 2021).
        """
        network = self.network
        *layers, last = network.layers
        hidden, slopes, curvatures = network.inputs(t, x, condition), [], []
        for layer in layers:
            hidden, slope, curvature = _with_derivatives(network.activation, layer(hidden))
            slopes.append(slope)
            curvatures.append(curvature)
        back, laplacian = last.weight[0], jnp.zeros((), hidden.dtype)
        lengths = _squared_lengths([layer.weight for layer in layers], slopes, network.dim)
        for n in reversed(range(len(layers))):
            laplacian += jnp.sum(back * curvatures[n] * lengths[n])
            back = (back * slopes[n]) @ layers[n].weight
        return back[: network.dim], laplacian


def _squared_lengths(weights: list[Array], slopes: list[Array], dim: int) -> list[Array]:
    """For each hidden unit, of the gradient of its input."""
    jacobian = weights[0][:, :dim].T
    lengths = [jnp.sum(jacobian**2, 0)]
    for n, weight in enumerate(weights[1:]):
        if n == 0:  # the first Jacobian is the same for all points, so under `vmap` this is one matrix product
            jacobian = jnp.tensordot(slopes[0], jacobian.T[:, :, None] * weight.T[:, None, :], 1)
        else:
            jacobian = (jacobian * slopes[n][None]) @ weight.T
        lengths.append(jnp.sum(jacobian**2, 0))
    return lengths
