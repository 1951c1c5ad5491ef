"""The warning for constant steps that are unstable for the derivative of a solve.

A state at rest stays at rest in steps of any size, so the solution can be right while a perturbation of it, and with
that the derivative, grows in every step. The solve therefore carries a probe, which here is a perturbation of `y0`.

The trapezoidal rule, applied to the probe's slopes at both ends of a step, predicts its change. If that misses by more
than the probe's own size, the step does not resolve the mode that dominates the probe, and growth in such steps is the
method's. A first-order method also amplifies oscillations that it does resolve. For it the miss is the local error, and
the part of that along the probe is the spurious growth.
"""

import math
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from densor._common.control_flow import select
from densor._common.errors import DensorWarning
from densor._common.raising import warn_if
from densor.ode.driver import Observer
from densor.ode.options import ConstantStep
from densor.ode.problem import System
from densor.ode.stepping import Attempt, Point

Tree = TypeVar("Tree")

_HARMFUL_GROWTH = math.log(2)  # A derivative that may have doubled is worth a warning.


class Growth(NamedTuple):
    """Logarithms of the factors by which a perturbation of the state has grown."""

    total: Array
    spurious: Array  # the recent growth that the method made, and not the equation
    is_unstable: Array


def observer(system: System) -> Observer | None:
    """Watch the probe of a solve with constant steps. None for any other solve."""
    problem, solver = system.problem, system.problem.solver
    if not isinstance(problem.controller, ConstantStep) or problem.probing is None:
        return None

    def start(point: Point) -> Growth:
        zero = jnp.zeros((), point.y.dtype)
        return Growth(zero, zero, jnp.array(False))

    def observe(growth: Growth, point: Point, tried: Attempt, counts: Array) -> Growth:
        before, after, h = lax.stop_gradient((point.probes[0], tried.probed.probes[0], tried.end - point.t))
        slope = (solver.slope(before.memory) + solver.slope(after.memory)) / 2
        miss = after.y - before.y - h.astype(slope.dtype) * slope
        old, new = problem.group.rms(before.y), problem.group.rms(after.y)
        change = jnp.log(new / old)
        total, resolved = growth.total + change, jnp.zeros_like(change)
        if solver.order == 1:
            resolved = jnp.where(total > 0, problem.group.mean(jnp.mean(miss * after.y)) / new**2, 0)
        unresolved = problem.group.rms(miss) > jnp.maximum(old, new)
        spurious = jnp.maximum(growth.spurious + jnp.where(unresolved, change, resolved), 0)
        return select(counts, Growth(total, spurious, growth.is_unstable | (spurious > _HARMFUL_GROWTH)), growth)

    return Observer(start, observe)


def _unstable_steps(dt0: Array, solver: str) -> Exception:
    return DensorWarning(
        f"Constant steps of {np.max(dt0):.3g} with {solver} are unstable for the derivative of this ODE solve, so the "
        "derivative may be far off even where the solution is right. Use a smaller `dt0`, or leave the steps to "
        "PIDController, which controls the derivative's error."
    )


def warn_if_unstable(growth: Growth | None, ok: Array, system: System, results: Tree) -> Tree:
    """Warn if the observer saw instability in a solve that was `ok`. Return `results`, made to depend on the check."""
    if growth is None:
        return results
    solver = type(system.problem.solver).__name__
    return warn_if(ok & growth.is_unstable, results, _unstable_steps, system.data.dt0, solver)
