"""A neural potential, whose gradient and exact Laplacian take one pass forwards and one backwards through the network.

A *potential* is a scalar function of a time and a point x. A normalizing flow can use minus its gradient as the
velocity, and then needs its Laplacian for the density (`cnf.py`).

The activations are the only parts of the network whose second derivative is not 0. So by the chain rule, the Laplacian
is a sum over the hidden units (Onken et al., "OT-Flow", 2021). For a potential P and an activation s, a unit with input
z and output a = s(z) contributes `dP/da * s''(z) * |grad_x z|^2`. No Hessian is formed.
"""

from collections.abc import Callable
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from densor.flows.network import Network


@jax.custom_jvp
def _softplus(x: Array) -> Array:
    """Compute softplus with the sigmoid as its derivative, which is cheaper than differentiating `jax.nn.softplus`."""
    return jnp.maximum(x, 0) + jnp.log1p(jnp.exp(-jnp.abs(x)))


_softplus.defjvps(lambda tangent, _, x: tangent * jax.nn.sigmoid(x))


def _with_derivatives(activation: Callable[[Array], Array], z: Array) -> tuple[Array, Array, Array]:
    """Return the activation of each entry of `z`, and its first and second derivatives."""
    function = jax.vmap(_softplus if activation is jax.nn.softplus else activation)
    ones = jnp.ones_like(z)
    (value, slope), (_, curvature) = jax.jvp(lambda z: jax.jvp(function, (z,), (ones,)), (z,), (ones,))
    return value, slope, curvature


@final
class MLPPotential(eqx.Module):
    """A scalar given by a network with `depth` hidden layers of `width` units.

    The network also takes a condition of `condition_dim` numbers. `activation` acts on one number, and must be twice
    differentiable. With `start_at_zero`, the last layer starts at 0, so that a flow starts as the identity.
    """

    network: Network

    def __init__(
        self,
        dim: int,
        width: int,
        depth: int,
        *,
        key: Array,
        activation: Callable[[Array], Array] = jax.nn.softplus,
        condition_dim: int = 0,
        start_at_zero: bool = False,
    ):
        self.network = Network(dim, width, depth, 1, key, activation, condition_dim, start_at_zero)

    def __call__(self, t: ArrayLike, x: Array, condition: ArrayLike | None = None) -> Array:
        return self.network(t, x, condition)[0]

    def gradient_and_laplacian(self, t: ArrayLike, x: Array, condition: ArrayLike | None = None) -> tuple[Array, Array]:
        """Return the gradient and the Laplacian with respect to `x`, without forming the Hessian."""
        network = self.network
        *layers, last = network.layers
        hidden, slopes, curvatures = network.inputs(t, x, condition), [], []
        for layer in layers:
            hidden, slope, curvature = _with_derivatives(network.activation, layer(hidden))
            slopes.append(slope)
            curvatures.append(curvature)
        cotangent, laplacian = last.weight[0], jnp.zeros((), hidden.dtype)
        lengths = _squared_lengths([layer.weight for layer in layers], slopes, network.dim)
        for n in reversed(range(len(layers))):
            laplacian += jnp.sum(cotangent * curvatures[n] * lengths[n])
            cotangent = (cotangent * slopes[n]) @ layers[n].weight
        return cotangent[: network.dim], laplacian


def _squared_lengths(weights: list[Array], slopes: list[Array], dim: int) -> list[Array]:
    """Return, for each hidden unit, the squared norm of its input's gradient with respect to x."""
    jacobian = weights[0][:, :dim].T
    lengths = [jnp.sum(jacobian**2, 0)]
    for n, weight in enumerate(weights[1:]):
        if n == 0:
            # The first layer's Jacobian is the same for all points, so it is combined with `weight` once. Under `vmap`,
            # that avoids making a copy of the Jacobian, scaled by the slopes, for each point.
            jacobian = jnp.tensordot(slopes[0], jacobian.T[:, :, None] * weight.T[:, None, :], 1)
        else:
            jacobian = (jacobian * slopes[n][None]) @ weight.T
        lengths.append(jnp.sum(jacobian**2, 0))
    return lengths
