"""The ODE of one point: where it goes, and the integrals that are wanted along its way."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from densor import ode
from densor._common.arguments import call_user_function
from densor._common.errors import SolveError
from densor._common.jax_compat import is_traced, is_tracing
from densor._common.raising import raise_if, warn_if
from densor.flows import fixed_steps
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


class Ends(NamedTuple):
    """For each point, NaN if its solve failed. With save times, a state has them on its second axis."""

    state: dict[str, Array]
    num_evaluations: Array


def integrate(dynamics: Dynamics, x: Array, given: Given, t0: float, t1: float, options: Mapping[str, Any]) -> Ends:
    if is_tracing() or any(map(is_traced, jax.tree.leaves((dynamics, x, given, t0, t1, options)))):
        return _integrate(dynamics, x, given, t0, t1, options)
    # One compiled call is far quicker than an eager `vmap`, but only that can raise a plain SolveError.
    start, end, throw = jnp.asarray(t0, x.dtype), jnp.asarray(t1, x.dtype), options.get("throw", True)
    ends = _compiled(dynamics, x, given, start, end, {**options, "throw": False})
    if is_traced(ends.state["x"]) or (throw and np.isnan(ends.state["x"]).any()):
        return _integrate(dynamics, x, given, t0, t1, options)
    return ends


def _integrate(dynamics: Dynamics, x: Array, given: Given, t0: Any, t1: Any, options: Mapping[str, Any]) -> Ends:
    state = {"x": x, **{name: jnp.zeros(len(x), x.dtype) for name in dynamics.integrals}}
    return (_together if fixed_steps.applies(options) else _each_alone)(dynamics, state, given, t0, t1, options)


_compiled = eqx.filter_jit(_integrate)


def _each_alone(dynamics: Dynamics, state: Any, given: Given, t0: float, t1: float, options: Mapping[str, Any]) -> Ends:
    def one(state: Any, given: Given) -> Ends:
        solution = ode.solve(dynamics, state, t0, t1, given, **options)
        return Ends(solution.ys if "saveat" in options else solution.y1, solution.stats["num_evaluations"])

    return jax.vmap(one)(state, given)


def _together(dynamics: Dynamics, state: Any, given: Given, t0: float, t1: float, options: Mapping[str, Any]) -> Ends:
    broken = ~jnp.isfinite(state["x"]).all(1)
    ends, count = fixed_steps.run(lambda t, y: jax.vmap(dynamics, (None, 0, 0))(t, y, given), state, t0, t1, options)
    failed = ~jnp.isfinite(jnp.column_stack(list(ends.values()))).all(1)
    ends = jax.tree.map(lambda x: jnp.where(failed.reshape(-1, *[1] * (x.ndim - 1)), jnp.nan, x), ends)
    if throw := options.get("throw", True):
        ends = (warn_if if throw == "warn" else raise_if)(failed.any(), ends, _not_finite, (failed, broken))
    return Ends(ends, jnp.full(len(failed), count))


def _not_finite(evidence: tuple[Array, Array]) -> SolveError:
    failed, broken = map(np.asarray, evidence)
    first = tuple(np.argwhere(failed)[0].tolist())
    cause = (
        "It is not finite to begin with." if broken[first] else "The field or its divergence is not finite on its way."
    )
    return SolveError(
        f"{failed.sum()} of {failed.size} solves failed. The first is member {', '.join(map(str, first))}.\n"
        f"{cause} Check the data, or leave out ConstantStep() to have the solver find out where and why."
    )
