"""Debiased barycentres of grids: algorithm 1 of Janati, Cuturi and Gramfort, "Debiased Sinkhorn barycenters" (2020).

Plan k is `a_k(x) d(y) exp((f_k(x) + g_k(y) - |x - y|^2) / epsilon)`, where the weighted mean of the `g_k` is 0, and
`d` scales the barycentre's plan to itself.
"""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from densor._common import printing
from densor._common.arguments import as_positive
from densor._common.jax_compat import is_traced
from densor.ops.inputs import as_operand, as_real, check_one_each, float_type
from densor.transport import driver
from densor.transport.diagnosis import Flaw, Flaws, any_flaw, report
from densor.transport.measures import Grid, check_masses, is_valid, normalised, support_of
from densor.transport.pace import MAX_OMEGA, Limits, Pace, first_pace, misfit, relax
from densor.transport.problem import is_positive, log_of
from densor.transport.result import are_finite, convergence
from densor.transport.supports import Lattice

# The limit in `relax` does not allow for `d`, and with a high omega the error can swing for ever. So omega has a
# ceiling, whose excess over 1 shrinks by _RETREAT in each iteration that takes the error further above _SWING * least.
_SWING, _RETREAT = 1.2, 0.99


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Barycenter:
    """The barycentre's `density`, of mass 1 on the grids' cells, and how its solve went."""

    density: Array
    converged: Array
    iterations: Array
    marginal_error: Array

    def __repr__(self) -> str:
        return printing.one_line(self, *convergence(self))


class _Problem(NamedTuple):
    lattice: Lattice
    log_densities: Array  # (grid, *cells), as are the potentials
    weights: Array  # (grid, 1, ...)
    epsilon: Array


class _State(NamedTuple):
    f: Array
    g: Array
    best_f: Array
    log_d: Array
    log_density: Array
    ceiling: Array  # of omega
    pace: Pace


def barycenter(
    grids: Sequence[Grid],
    weights: Any = None,
    *,
    epsilon: Any,
    tol: Any = 1e-3,
    max_iterations: int = 2000,
    progress: bool | None = None,
) -> Barycenter:
    """The density that has the least weighted mean `divergence` to the grids. It cannot be differentiated.

    Args:
        grids: `Grid`s of one shape, spacing and origin. Each is scaled to mass 1.
        weights: One for each grid, normalised here. By default they are equal.
        epsilon, tol, max_iterations, progress: As for `sinkhorn`.
    """
    _check_grids(grids)
    weights = np.ones(len(grids), bool) if weights is None else as_real("weights", weights)
    check_one_each("weights", weights, len(grids), "grid")
    check_masses("weights", weights)
    with jax.transfer_guard("allow"):  # for the options, and for reading the progress of the solve
        inputs = _constant((list(grids), weights, as_positive("epsilon", epsilon)))
        problem, state, flaws = _start(*inputs, driver.as_limits(tol, max_iterations))
        state = driver.run(_step, problem, state, "barycenter", progress)
        pace, density = state.pace, jax.nn.softmax(state.log_density, axis=None)
        is_finite = are_finite(density)
        result = Barycenter(density, pace.converged & is_finite, pace.iteration, pace.error)
        return report("barycenter", result, flaws | {Flaw.OVERFLOW: ~is_finite}, {"barycenter": pace})


@jax.jit
def _start(grids: list[Grid], weights: Array, epsilon: Array, limits: Limits) -> tuple[_Problem, _State, Flaws]:
    dtype = float_type(*(grid.density for grid in grids))
    densities, weights = jnp.stack([normalised(grid.density, dtype) for grid in grids]), normalised(weights, dtype)
    grids, epsilon = jax.tree.map(lambda x: as_operand(x, dtype), (grids, epsilon))
    first = grids[0]
    are_valid = [
        is_valid(grid, density) & _coincide((grid.spacing, grid.origin), (first.spacing, first.origin))
        for grid, density in zip(grids, densities, strict=True)
    ]
    flaws = {
        Flaw.INVALID_GRIDS: ~functools.reduce(operator.and_, are_valid),
        Flaw.INVALID_WEIGHTS: ~jnp.all(weights >= 0),
        Flaw.INVALID_EPSILON: ~is_positive(epsilon),
    }
    epsilon = jnp.where(any_flaw(flaws), np.nan, epsilon)
    lattice, pooled = support_of(first, first.origin), densities.mean(0)
    assert isinstance(lattice, Lattice)
    spread = lattice.spread(pooled) - jnp.sum(lattice.mean(pooled) ** 2)
    problem = _Problem(lattice, log_of(densities), jnp.expand_dims(weights, range(1, densities.ndim)), epsilon)
    each, one = jnp.zeros_like(densities), jnp.zeros_like(pooled)
    ceiling = jnp.full_like(epsilon, MAX_OMEGA)
    return problem, _State(each, each, each, one, one, ceiling, first_pace(limits, 2 * spread, epsilon)), flaws


def _step(problem: _Problem, state: _State) -> _State:
    pace, weights = state.pace, problem.weights
    epsilon = pace.anneal(problem.epsilon)

    def blur(h: Array) -> Array:
        return problem.lattice.log_sum(problem.lattice, h, epsilon)

    f = relax(state.f, state.best_f, pace.omega, epsilon)
    arrived = blur(problem.log_densities + f / epsilon)
    mean = jnp.sum(weights * arrived, axis=0)
    best_g = epsilon * (mean[None] - arrived)
    g = relax(state.g, best_g, pace.omega, epsilon)
    log_density, own = state.log_d + mean, blur(state.log_d)
    log_d = state.log_d + (mean - own) / 2
    best_f = -epsilon * blur(state.log_d[None] + g / epsilon)
    density = jnp.exp(log_density)
    error_f, size_f = misfit(weights * jnp.exp(problem.log_densities), f, best_f, epsilon)
    error_g, size_g = misfit(weights * density[None], g, best_g, epsilon)
    error_d, size_d = misfit(density, own, mean, jnp.ones_like(epsilon))
    pace = pace.after(error_f + error_g + error_d, size_f + size_g + size_d)
    swinging = pace.error > jnp.maximum(state.pace.error, _SWING * state.pace.least)
    ceiling = jnp.where(swinging, 1 + _RETREAT * (state.ceiling - 1), state.ceiling)
    return _State(f, g, best_f, log_d, log_density, ceiling, pace._replace(omega=jnp.minimum(pace.omega, ceiling)))


@jax.custom_jvp
def _constant(inputs: Any) -> Any:
    return inputs


@_constant.defjvp
def _refuse(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "`barycenter` has no derivative. Pass its arguments through jax.lax.stop_gradient, or minimise a weighted sum "
        "of `divergence`s, which has one."
    )


def _check_grids(grids: Any) -> None:
    if not isinstance(grids, list | tuple) or not all(isinstance(grid, Grid) for grid in grids):
        raise TypeError("`grids` must be a list of Grids. Wrap each image as Grid(image).")
    if not grids:
        raise ValueError("`grids` must hold at least one Grid.")
    for n, grid in enumerate(grids):
        grid.check(f"grids[{n}].")
        cells = [(each.spacing, each.origin) for each in (grid, grids[0])]
        traced = any(map(is_traced, jax.tree.leaves(cells)))
        if grid.density.shape != grids[0].density.shape or not (traced or _coincide(*jax.device_get(cells))):
            raise ValueError(f"`grids[{n}]` is {grid}, but `grids[0]` is {grids[0]}. Resample them to the same cells.")


def _coincide(a: tuple[Array, Array], b: tuple[Array, Array]) -> Array:
    """Whether two pairs of spacing and origin are the same, but for rounding."""
    (step, start), (other_step, other_start) = a, b
    return ((abs(step - other_step) <= 1e-5 * step) & (abs(start - other_start) <= 1e-3 * step)).all()
