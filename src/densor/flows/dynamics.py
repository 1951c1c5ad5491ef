"""The ODE of one point of a continuous normalizing flow (`cnf.py`), and its solution for a batch of points.

The ODE moves the point, and accumulates the integrals that are wanted along its path. A batch is normally a `vmap` of
`ode.solve`. With a small number of steps of constant size, the batch is instead one `lax.scan` from
`ode/constant_steps.py`. Either way, no point's result depends on the others.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from densor import ode
from densor._common.arguments import call_user_function
from densor._common.errors import SolveError
from densor._common.jax_compat import is_traced, is_tracing
from densor._common.pytrees import Partitioned, PyTree, partition
from densor._common.raising import raise_if, warn_if
from densor.flows.fields import GradientField
from densor.flows.potential import MLPPotential
from densor.ode import constant_steps
from densor.ode.status import batch_heading

Time = float | Array


class PointArgs(NamedTuple):
    """The arguments of one point's ODE."""

    condition: PyTree
    signs: Array | None  # the random vector of Hutchinson's estimate (`cnf.py`), or None for the exact divergence


class Dynamics(eqx.Module):
    """The right-hand side of one point's ODE. `field` is the user's velocity field.

    The ODE's state is a dict with the position "x" and each of `integrals`, which may be "divergence", "kinetic" and
    "jacobian". Those are the integrals of the field's divergence, of the squared speed, and of the squared Frobenius
    norm of the field's Jacobian.
    """

    field: Callable[..., Array]
    integrals: tuple[str, ...] = eqx.field(static=True)

    def __call__(self, t: Array, state: dict[str, Array], given: PointArgs) -> dict[str, Array]:
        # Matrix products get full precision, unless the user has chosen a precision. By default a GPU rounds their
        # factors to 11 bits (TF32), and that rounding error is far above a solve's tolerance.
        chosen = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
        with jax.default_matmul_precision(chosen or "highest"):
            rates = self._rates(t, state["x"], given)
        rates["kinetic"] = jnp.sum(rates["x"] ** 2)
        return {name: rates[name].astype(state[name].dtype) for name in state}

    def _rates(self, t: Array, x: Array, given: PointArgs) -> dict[str, Array]:
        signs = given.signs
        potential = self.field.potential if type(self.field) is GradientField else None
        if isinstance(potential, MLPPotential) and signs is None and "jacobian" not in self.integrals:
            gradient, laplacian = potential.gradient_and_laplacian(t, x, given.condition)
            return {"x": -gradient, "divergence": -laplacian}

        def velocity(x: Array) -> Array:
            return velocity_at(self.field, t, x, given.condition)

        if not self.integrals:
            return {"x": velocity(x)}
        # `pushed` holds the Jacobian's product with each of `vectors`: the unit vectors, or Hutchinson's one vector.
        vectors = jnp.eye(len(x), dtype=x.dtype) if signs is None else signs[None]
        value, pushed = jax.vmap(lambda vector: jax.jvp(velocity, (x,), (vector,)), out_axes=(None, 0))(vectors)
        return {"x": value, "divergence": jnp.sum(vectors * pushed), "jacobian": jnp.sum(pushed**2)}


def velocity_at(field: Callable[..., Array], t: ArrayLike, x: Array, condition: PyTree) -> Array:
    """Call the user's field on one point, and check the shape of the result."""
    form, given = ("field(t, x)", ()) if condition is None else ("field(t, x, condition)", (condition,))
    velocity = jnp.asarray(call_user_function("field", form, field, t, x, *given))
    if velocity.shape != x.shape:
        raise ValueError(f"`field` must return a velocity of the point's shape, {x.shape}, not {velocity.shape}.")
    return velocity


class Ends(NamedTuple):
    """The results of a batch.

    The first axis of each array is for the points. If the solve has `saveat`, the second axis of each array in `state`
    is for those times.

    If a point's solve failed, its state is NaN at the times that were not reached.
    """

    state: dict[str, Array]
    num_evaluations: Array


def integrate(dynamics: Dynamics, x: Array, given: PointArgs, t0: Time, t1: Time, options: Mapping[str, Any]) -> Ends:
    """Solve the ODE of each row of `x` from `t0` to `t1`, with the keyword arguments `options` of `ode.solve`."""
    if is_tracing() or any(map(is_traced, jax.tree.leaves((dynamics, x, given, t0, t1, options)))):
        return _integrate(dynamics, x, given, t0, t1, options)
    # The batch is solved in one compiled call that does not raise, and again by an eager `vmap` only if a point has
    # failed. The compiled call is far quicker, but if it were allowed to raise, the user would get JAX's run-time error
    # in place of `SolveError`.
    start, end, throw = jnp.asarray(t0, x.dtype), jnp.asarray(t1, x.dtype), options.get("throw", True)
    ends = _compiled(partition((dynamics, x, given, start, end, {**options, "throw": False})))
    if is_traced(ends.state["x"]) or (throw and np.isnan(ends.state["x"]).any()):
        return _integrate(dynamics, x, given, t0, t1, options)
    return ends


def _integrate(dynamics: Dynamics, x: Array, given: PointArgs, t0: Time, t1: Time, options: Mapping[str, Any]) -> Ends:
    state = {"x": x, **{name: jnp.zeros(len(x), x.dtype) for name in dynamics.integrals}}
    if num_steps := _count_constant_steps(options):
        grid = t0 + (t1 - t0) * np.append(np.arange(num_steps) * options["dt0"], 1).astype(x.dtype)
        return _scan_batch(dynamics, state, given, jnp.asarray(grid), options)

    def solve_point(state: PyTree, given: PointArgs) -> Ends:
        solution = ode.solve(dynamics, state, t0, t1, given, **options)
        return Ends(solution.ys if "saveat" in options else solution.y1, solution.stats["num_evaluations"])

    return jax.vmap(solve_point)(state, given)


@jax.jit
def _compiled(arguments: Partitioned) -> Ends:
    return _integrate(*arguments.combine())


def _count_constant_steps(options: Mapping[str, Any]) -> int:
    """Return the number of constant steps between t = 0 and 1, or 0 if `options` need the general `ode.solve`."""
    dt0, solver = options.get("dt0"), options.get("solver", ode.Tsit5())
    if not (isinstance(dt0, int | float) and 0 < dt0 < np.inf) or options.keys() & {"saveat", "jump_ts", "max_steps"}:
        return 0
    count = constant_steps.count_steps(1, dt0) if isinstance(options.get("controller"), ode.ConstantStep) else 0
    return count if constant_steps.can_scan(solver, options.get("adjoint", ode.CheckpointAdjoint()), count) else 0


def _scan_batch(dynamics: Dynamics, state: PyTree, given: PointArgs, grid: Array, options: Mapping[str, Any]) -> Ends:
    """Integrate every point of the batch, with one solver step from each time in `grid` to the next."""
    bad_start, solver = ~jnp.isfinite(state["x"]).all(1), options.get("solver", ode.Tsit5())

    def scan_point(state: PyTree, given: PointArgs) -> tuple[PyTree, Array]:
        y, unravel = ravel_pytree(state)
        y, _ = constant_steps.scan_steps(lambda t, y: ravel_pytree(dynamics(t, unravel(y), given))[0], y, grid, solver)
        return unravel(jnp.where(jnp.isfinite(y).all(), y, jnp.nan)), ~jnp.isfinite(y).all()

    ends, failed = jax.vmap(scan_point)(state, given)
    if throw := options.get("throw", True):
        ends = (warn_if if throw == "warn" else raise_if)(failed.any(), ends, _not_finite, (failed, bad_start))
    return Ends(ends, jnp.full(len(failed), (len(grid) - 1) * constant_steps.count_stages(solver)))


def _not_finite(evidence: tuple[np.ndarray, np.ndarray]) -> SolveError:
    failed, bad_start = evidence
    on_the_way = "The field or its divergence is not finite on its way."
    cause = "It is not finite to begin with." if bad_start[failed][0] else on_the_way
    advice = "Check the data, or leave out ConstantStep() to have the solver find out where and why."
    return SolveError(f"{batch_heading(failed)}\n{cause} {advice}")
