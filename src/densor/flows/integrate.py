"""Solving the ODEs of a batch of points, so that no point's result depends on the others."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from densor import ode
from densor.errors import SolveError
from densor.flows.dynamics import Dynamics, Given
from densor.jax_compat import is_traced, is_tracing
from densor.raising import raise_if, warn_if

_HUGE = 1e30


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
    explicit = isinstance(options.get("solver", ode.Tsit5()), ode.RungeKutta)
    in_step = explicit and isinstance(options.get("controller"), ode.ConstantStep) and len(x) > 0
    return (_together if in_step else _each_alone)(dynamics, state, given, t0, t1, options)


_compiled = eqx.filter_jit(_integrate)


def _each_alone(dynamics: Dynamics, state: Any, given: Given, t0: float, t1: float, options: Mapping[str, Any]) -> Ends:
    def one(state: Any, given: Given) -> Ends:
        solution = ode.solve(dynamics, state, t0, t1, given, **options)
        return Ends(solution.ys if "saveat" in options else solution.y1, solution.stats["num_evaluations"])

    return jax.vmap(one)(state, given)


def _all_points(t: Array, state: Any, args: tuple[Dynamics, Given]) -> Any:
    """A point whose rates are not finite stands still, and counts the time for which it has."""
    dynamics, given = args

    def one(state: Any, given: Given) -> Any:
        rates = dynamics(t, state, given)
        fine = jnp.less(sum(jnp.sum(jnp.abs(rate)) for rate in rates.values()), _HUGE)
        return {name: jnp.where(fine, rate, 0) for name, rate in rates.items()}, (~fine).astype(state["x"].dtype)

    return jax.vmap(one)(state[0], given)


def _together(dynamics: Dynamics, state: Any, given: Given, t0: float, t1: float, options: Mapping[str, Any]) -> Ends:
    """With fixed steps the batch is one ODE, whose gradient by the parameters is then a few matrix products."""
    broken = ~jnp.isfinite(state["x"]).all(1)
    start = {**state, "x": jnp.where(broken[:, None], 0, state["x"])}, jnp.zeros(len(broken), state["x"].dtype)
    solution = ode.solve(_all_points, start, t0, t1, (dynamics, given), **options)
    failed = broken | (jnp.abs(solution.y1[1]) > 0)
    ends = jax.tree.map(lambda x: jnp.moveaxis(x, 0, 1), solution.ys[0]) if "saveat" in options else solution.y1[0]
    ends = jax.tree.map(lambda x: jnp.where(failed.reshape(-1, *[1] * (x.ndim - 1)), jnp.nan, x), ends)
    if throw := options.get("throw", True):
        ends = (warn_if if throw == "warn" else raise_if)(failed.any(), ends, _not_finite, (failed, broken))
    return Ends(ends, jnp.full(len(failed), solution.stats["num_evaluations"]))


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
