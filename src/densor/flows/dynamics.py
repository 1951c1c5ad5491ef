"""The ODE of one point: where it goes, and the integrals that are wanted along its way."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from densor._common.arguments import call_user_function
from densor.flows.fields import GradientField
from densor.flows.potential import MLPPotential


class Given(NamedTuple):
    """What a point has beside its position."""

    condition: Any
    probe: Array | None  # for Hutchinson's estimate


class Dynamics(eqx.Module):
    """The state is a dict of "x" and of each of `integrals`: "divergence", "kinetic" and "jacobian"."""

    field: Any
    integrals: tuple[str, ...] = eqx.field(static=True)

    def __call__(self, t: Array, state: dict[str, Array], given: Given) -> dict[str, Array]:
        # By default a GPU rounds a product's factors to 11 bits, which is noise far above a solve's tolerance.
        chosen = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
        with jax.default_matmul_precision(chosen or "highest"):
            rates = self._rates(t, state["x"], given)
        rates["kinetic"] = jnp.sum(rates["x"] ** 2)
        return {name: rates[name].astype(state[name].dtype) for name in state}

    def _rates(self, t: Array, x: Array, given: Given) -> dict[str, Array]:
        condition, probe = () if given.condition is None else (given.condition,), given.probe
        potential = self.field.potential if type(self.field) is GradientField else None
        if isinstance(potential, MLPPotential) and probe is None and "jacobian" not in self.integrals:
            gradient, laplacian = potential.gradient_and_laplacian(t, x, *condition)
            return {"x": -gradient, "divergence": -laplacian}

        def velocity(x: Array) -> Array:
            return velocity_at(self.field, t, x, given.condition)

        if not self.integrals:
            return {"x": velocity(x)}
        probes = jnp.eye(len(x), dtype=x.dtype) if probe is None else probe[None]
        value, pushed = jax.vmap(lambda probe: jax.jvp(velocity, (x,), (probe,)), out_axes=(None, 0))(probes)
        return {"x": value, "divergence": jnp.sum(probes * pushed), "jacobian": jnp.sum(pushed**2)}


def velocity_at(field: Any, t: Any, x: Array, condition: Any) -> Array:
    form, given = ("field(t, x)", ()) if condition is None else ("field(t, x, condition)", (condition,))
    velocity = jnp.asarray(call_user_function("field", form, field, t, x, *given))
    if velocity.shape != x.shape:
        raise ValueError(f"`field` must return a velocity of the point's shape, {x.shape}, not {velocity.shape}.")
    return velocity
