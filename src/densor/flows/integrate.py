"""Solving the ODEs of a batch of points, so that no point's result depends on the others."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from densor import ode
from densor._common.errors import SolveError
from densor._common.jax_compat import is_traced, is_tracing
from densor._common.raising import raise_if, warn_if
from densor.flows import fixed_steps
from densor.flows.dynamics import Dynamics, Given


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
