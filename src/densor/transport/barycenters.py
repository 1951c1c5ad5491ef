"""The debiased Sinkhorn barycentre of grids.

The barycentre is the density that minimises a weighted mean of Sinkhorn divergences to the grids. This is algorithm 1
of Janati, Cuturi and Gramfort, "Debiased Sinkhorn barycenters" (2020), in the log domain and with the annealing and
over-relaxation of `iteration.py`. With `a_k` for the density of grid `k`, and `f_k` and `g_k` for its two dual
potentials, the plan from that grid to the barycentre is

    a_k(x) d(y) exp((f_k(x) + g_k(y) - |x - y|^2) / epsilon),

where the weighted mean of the `g_k` is 0. The debiasing factor `d` is the function for which
`d(x) d(y) exp(-|x - y|^2 / epsilon)` is the plan from the barycentre to itself. It removes the blur that the entropy
would otherwise add. At the fixed point, every plan has its grid as the first marginal and the barycentre as the second.
The gradient of the mean divergence is then 0.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from densor._common import printing
from densor._common.arguments import as_positive
from densor._common.jax_compat import is_traced
from densor._common.pytrees import PyTree
from densor.ops.inputs import as_operand, as_real_array, check_length, float_dtype
from densor.transport import iteration
from densor.transport.diagnostics import Failure, Failures, any_failure, are_finite, is_positive, report
from densor.transport.dual import safe_log
from densor.transport.geometry import Lattice
from densor.transport.iteration import Control, Limits, marginal_error, over_relax
from densor.transport.measures import Grid, check_masses, is_valid, normalised, support_of
from densor.transport.result import describe_solve

# Over-relaxation multiplies each change of a potential by a factor omega between 1 and 2. `over_relax` limits the
# overshoot so that the dual objective rises for a fixed `d`, but takes no account of the changes in `d`. With a high
# omega, the error can oscillate for ever, as it does for sparse images. Omega therefore has a ceiling. Whenever the
# error rises to over `_OSCILLATION_RATIO` times the best error so far, the ceiling's excess over 1 is multiplied by
# `_CEILING_DECAY`. Both values were chosen by hand. A faster decay ends an oscillation sooner, but gives up more of the
# speed of over-relaxation.
_OSCILLATION_RATIO, _CEILING_DECAY = 1.2, 0.99


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Barycenter:
    """The result of `barycenter`.

    Attributes:
        density: The barycentre, which has mass 1 and lies on the same cells as the grids.
        converged, iterations, marginal_error: These say how the solve ended, as they do in a `Transport`.
    """

    density: Array
    converged: Array
    iterations: Array
    marginal_error: Array

    def __repr__(self) -> str:
        return printing.one_line(self, *describe_solve(self.converged, self.iterations, self.marginal_error))


class _Problem(NamedTuple):
    lattice: Lattice
    log_densities: Array  # The logs of the grids' densities, stacked along a leading axis.
    weights: Array  # One weight for each grid, shaped to broadcast against `log_densities`.
    epsilon: Array


class _State(NamedTuple):
    f: Array  # The potentials on the grids, stacked along a leading axis.
    g: Array  # The potentials on the barycentre, one for each grid.
    best_f: Array  # The update of `f` before over-relaxation, which the next step uses.
    log_d: Array  # The log of the debiasing factor.
    log_density: Array  # The log of the barycentre.
    omega_ceiling: Array
    control: Control


def barycenter(
    grids: Sequence[Grid],
    weights: ArrayLike | None = None,
    *,
    epsilon: float | Array,
    tol: float | Array = 1e-3,
    max_iterations: int = 2000,
    progress: bool | None = None,
) -> Barycenter:
    """Return the density that minimises the weighted mean `divergence` to the grids. It cannot be differentiated.

    Args:
        grids: `Grid`s that all have the same shape, spacing and origin. Each is scaled to mass 1.
        weights: One weight for each grid. They need not sum to 1, and by default they are equal.
        epsilon, tol, max_iterations, progress: These mean the same as in `sinkhorn`.
    """
    _check_grids(grids)
    weights = np.ones(len(grids), bool) if weights is None else as_real_array("weights", weights)
    check_length("weights", weights, len(grids), "grid")
    check_masses("weights", weights)
    with jax.transfer_guard("allow"):  # The options are copied to the device, and the progress is read back from it.
        inputs = _not_differentiable((list(grids), weights, as_positive("epsilon", epsilon)))
        problem, state, failures = _setup(*inputs, iteration.as_limits(tol, max_iterations))
        state = iteration.run(_step, problem, state, "barycenter", progress)
        density = jax.nn.softmax(state.log_density, axis=None)
        is_finite = are_finite(density)
        result = Barycenter(density, state.control.converged & is_finite, state.control.iteration, state.control.error)
        return report("barycenter", result, failures | {Failure.OVERFLOW: ~is_finite}, {"barycenter": state.control})


@jax.jit
def _setup(grids: list[Grid], weights: Array, epsilon: Array, limits: Limits) -> tuple[_Problem, _State, Failures]:
    """Return the problem, the first state, and flags that say which arguments are invalid.

    Traced arguments could not be checked before this point. If any argument is invalid, the problem's epsilon is NaN,
    and so the result is NaN too.
    """
    dtype = float_dtype(*(grid.density for grid in grids))
    densities = jnp.stack([normalised(grid.density, dtype) for grid in grids])
    weights = normalised(weights, dtype)
    grids, epsilon = jax.tree.map(lambda x: as_operand(x, dtype), (grids, epsilon))
    are_valid = [
        is_valid(grid, density) & _same_cells(grid.spacing, grid.origin, grids[0].spacing, grids[0].origin)
        for grid, density in zip(grids, densities, strict=True)
    ]
    failures = {
        Failure.INVALID_GRIDS: ~jax.tree.reduce(jnp.logical_and, are_valid),
        Failure.INVALID_WEIGHTS: ~jnp.all(weights >= 0),
        Failure.INVALID_EPSILON: ~is_positive(epsilon),
    }
    epsilon = jnp.where(any_failure(failures), np.nan, epsilon)
    lattice, pooled = support_of(grids[0], grids[0].origin), densities.mean(0)
    assert isinstance(lattice, Lattice)
    variance = lattice.second_moment(pooled) - jnp.sum(lattice.mean(pooled) ** 2)
    problem = _Problem(lattice, safe_log(densities), jnp.expand_dims(weights, range(1, densities.ndim)), epsilon)
    stacked_zeros, zeros = jnp.zeros_like(densities), jnp.zeros_like(pooled)
    ceiling = jnp.full_like(epsilon, iteration.MAX_OMEGA)
    # The first epsilon of the annealing is the mean squared distance between two points drawn from `pooled`, the mean
    # of the densities. That distance is twice the variance.
    control = iteration.initial_control(limits, 2 * variance, epsilon)
    return problem, _State(stacked_zeros, stacked_zeros, stacked_zeros, zeros, zeros, ceiling, control), failures


def _step(problem: _Problem, state: _State) -> _State:
    """Update the potentials `f`, then the barycentre and the potentials `g`, and then the debiasing factor."""
    control, weights = state.control, problem.weights
    epsilon = control.annealed(problem.epsilon)

    def apply_log_kernel(h: Array) -> Array:
        return problem.lattice.apply_log_kernel(problem.lattice, h, epsilon)

    f = over_relax(state.f, state.best_f, control.omega, epsilon)
    # These are the logs of the plans' second marginals, without the factors in `d` and `g`. The barycentre is `d` times
    # their weighted geometric mean, and the best `g` makes each plan's second marginal equal to the barycentre.
    log_columns = apply_log_kernel(problem.log_densities + f / epsilon)
    log_mean = jnp.sum(weights * log_columns, axis=0)
    best_g = epsilon * (log_mean[None] - log_columns)
    g = over_relax(state.g, best_g, control.omega, epsilon)
    log_density = state.log_d + log_mean
    # The plan from the barycentre to itself has the marginal `d * K(d)`, where K multiplies by the matrix
    # `exp(-|x - y|^2 / epsilon)`. So `d` must solve `d * K(d) = barycentre`. As in a symmetric Sinkhorn step, the new
    # `d` is the geometric mean of the old `d` and `barycentre / K(d)`.
    log_blurred_d = apply_log_kernel(state.log_d)
    log_d = state.log_d + (log_mean - log_blurred_d) / 2
    best_f = -epsilon * apply_log_kernel(state.log_d[None] + g / epsilon)
    density = jnp.exp(log_density)
    error_f, size_f = marginal_error(weights * jnp.exp(problem.log_densities), f, best_f, epsilon)
    error_g, size_g = marginal_error(weights * density[None], g, best_g, epsilon)
    error_d, size_d = marginal_error(density, log_blurred_d, log_mean, jnp.ones_like(epsilon))
    control = control.updated(error_f + error_g + error_d, size_f + size_g + size_d)
    oscillates = control.error > jnp.maximum(state.control.error, _OSCILLATION_RATIO * state.control.best_error)
    ceiling = jnp.where(oscillates, 1 + _CEILING_DECAY * (state.omega_ceiling - 1), state.omega_ceiling)
    control = control._replace(omega=jnp.minimum(control.omega, ceiling))
    return _State(f, g, best_f, log_d, log_density, ceiling, control)


@jax.custom_jvp
def _not_differentiable(inputs: PyTree) -> PyTree:
    """Return `inputs` unchanged, but raise if JAX differentiates through them."""
    return inputs


@_not_differentiable.defjvp
def _refuse_derivative(*_: object) -> NoReturn:
    raise NotImplementedError(
        "`barycenter` has no derivative. Pass its arguments through jax.lax.stop_gradient, or minimise a weighted sum "
        "of `divergence`s, which has one."
    )


def _check_grids(grids: object) -> None:
    """Raise unless `grids` is a list of valid grids on the same cells. Traced values are checked in `_setup`."""
    if not isinstance(grids, list | tuple) or not all(isinstance(grid, Grid) for grid in grids):
        raise TypeError("`grids` must be a list of Grids. Wrap each image as Grid(image).")
    if not grids:
        raise ValueError("`grids` must hold at least one Grid.")
    for n, grid in enumerate(grids):
        grid.check(f"grids[{n}].")
        cells = grid.spacing, grid.origin, grids[0].spacing, grids[0].origin
        traced = any(map(is_traced, cells))
        if grid.density.shape != grids[0].density.shape or not (traced or _same_cells(*jax.device_get(cells))):
            raise ValueError(f"`grids[{n}]` is {grid}, but `grids[0]` is {grids[0]}. Resample them to the same cells.")


def _same_cells(spacing: Array, origin: Array, other_spacing: Array, other_origin: Array) -> Array:
    """Return whether two grids have the same spacing and origin, to within tolerances that allow for rounding."""
    return ((abs(spacing - other_spacing) <= 1e-5 * spacing) & (abs(origin - other_origin) <= 1e-3 * spacing)).all()
