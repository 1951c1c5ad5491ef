"""A few fixed Runge-Kutta steps of a whole batch, as plain scans.

Under `vmap`, `ode.solve` keeps a gradient of the parameters for each point. Here that gradient is a few matrix
products, and with nothing to control or diagnose the field is compiled once for each pass.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from densor import ode
from densor._common.jax_compat import vary_like

_MOST_STEPS = 256  # the backward pass keeps the state at every stage
_UNDERSTOOD = {"solver", "controller", "dt0", "rtol", "atol", "throw", "detect_stalls", "adjoint"}


def applies(options: Mapping[str, Any]) -> bool:
    return (
        isinstance(options.get("controller"), ode.ConstantStep)
        and isinstance(options.get("solver", ode.Tsit5()), ode.RungeKutta)
        and isinstance(options.get("dt0"), int | float)
        and 1 / _MOST_STEPS <= options["dt0"] < math.inf
        and options.get("adjoint", ode.CheckpointAdjoint()) == ode.CheckpointAdjoint()
        and options.keys() <= _UNDERSTOOD
    )


def _weights(tableau: ode.Tableau) -> tuple[np.ndarray, np.ndarray]:
    """The rows of a and then b, without the stages that only an error estimate would use; and the stages' times."""
    count = len(np.trim_zeros(np.array(tableau.b), "b"))
    rows = [np.pad(row, (0, count - len(row))) for row in (*tableau.a[: count - 1], tableau.b[:count])]
    return np.array(rows, float), np.array([0, *map(math.fsum, tableau.a[: count - 1])])


def run(
    field: Callable[[Array, Any], Any], state: Any, t0: Any, t1: Any, options: Mapping[str, Any]
) -> tuple[Any, int]:
    """The state at `t1`, which is 1 from `t0`, and the number of evaluations. The last step may be shorter."""
    dtype, dt = state["x"].dtype, options["dt0"]
    rows, times = (x.astype(dtype) for x in _weights(options.get("solver", ode.Tsit5()).tableau))
    num_steps = max(1, math.ceil(1 / dt - 1e-4))
    grid = t0 + (t1 - t0) * np.append(np.arange(num_steps) * dt, 1).astype(dtype)
    field = jax.checkpoint(field, prevent_cse=False)

    def step(y: Any, ends: tuple[Array, Array]) -> tuple[Any, None]:
        t, h = ends[0], ends[1] - ends[0]

        # Row n of `sums` grows into the input of stage n + 1, and the last row into the step's result.
        def stage(carry: tuple[Any, Any], own: tuple[Any, Any, Any]) -> tuple[Any, None]:
            (sums, at), (n, time, column) = carry, own
            slopes = field(t + time * h, at)
            sums = jax.tree.map(lambda x, k: x + (h * column).reshape(-1, *[1] * k.ndim) * k[None], sums, slopes)
            return (sums, jax.tree.map(lambda y, x: y + x[n], y, sums)), None

        zeros = jax.tree.map(lambda x: jnp.zeros((len(rows), *x.shape), dtype), y)
        return lax.scan(stage, vary_like((zeros, y)), (np.arange(len(rows)), times, rows.T))[0][1], None

    state = vary_like(state, field(grid[0], state))  # only for its type, so it is compiled away
    return lax.scan(step, state, (grid[:-1], grid[1:]))[0], len(rows) * num_steps
