"""The warnings that tell the user why a transport result cannot be trusted. They work under `jit` too.

An invalid concrete argument raises an error before the solve. A traced argument cannot be checked then, so if it is
invalid the result is NaN instead. Each public function ends with one call of `report`. Its warning names the invalid
argument, or a limit of the floating type (underflow, overflow or rounding), or the solves that did not converge.
"""

import enum
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from densor._common.errors import DensorWarning
from densor._common.jax_compat import is_traced
from densor._common.raising import warn_if
from densor.transport.iteration import Control

Results = TypeVar("Results")

_MEASURE_RULES = (
    "Masses must be finite, at least 0 and not all 0, their positions must be finite, and a spacing must not be 0."
)


class Failure(enum.StrEnum):
    """The ways in which a call can fail, other than by not converging. Only the first that applies is reported.

    Each value is the text of the warning, which follows the name of the function that the user called.
    """

    INVALID_A = "gave NaN, because `a` is not a valid measure. " + _MEASURE_RULES
    INVALID_B = "gave NaN, because `b` is not a valid measure. " + _MEASURE_RULES
    INVALID_GRIDS = "gave NaN, because `grids` are not valid measures on the same cells. " + _MEASURE_RULES
    INVALID_WEIGHTS = "gave NaN, because `weights` must be finite, at least 0 and not all 0."
    INVALID_EPSILON = "gave NaN, because `epsilon` must be above 0 and finite in {dtype}."
    INVALID_RHO = "gave NaN, because `rho` must be above 0 and finite in {dtype}."
    UNDERFLOW = (
        "gave NaN, because the weights of `a` or `b` are so small that an unbalanced cost underflows in {dtype}. "
        "Scale both measures by one factor to masses near 1{or_float64}."
    )
    INVALID_COST = (
        "gave NaN, because `cost` is NaN for some pair of points, is infinite for all the partners of some point whose "
        "mass must move, or overflows {dtype} when it is divided by `epsilon`."
    )
    OVERFLOW = (
        "overflowed {dtype}, so its result is not finite. The squared distances over `epsilon` are too large, or with "
        "`rho` the product of the two masses is. Rescale the positions or the weights{or_float64}."
    )
    ROUNDING = (
        "is inaccurate: `epsilon` is so large beside the measures' squared width that the cost is lost in the "
        "rounding of {dtype}. Lower `epsilon`{or_float64}."
    )
    BLURRED = (
        "did not converge: its density may be blurred, because the grids have detail that is slow to recover at this "
        "`epsilon`. Lower `epsilon` towards the squared spacing, or raise `max_iterations` or `tol`."
    )


# This maps each failure that a call checks for to a boolean that says whether it happened.
Failures = dict[Failure, Array]


def is_positive(number: Array) -> Array:
    """Return whether `number` is above 0 and finite."""
    return (number > 0) & jnp.isfinite(number)


@jax.jit
def are_finite(*arrays: Array) -> Array:
    return jax.tree.reduce(jnp.logical_and, [jnp.isfinite(array).all() for array in arrays])


def any_failure(failures: Failures) -> Array:
    return jax.tree.reduce(jnp.logical_or, failures)


def report(name: str, results: Results, failures: Failures, solves: dict[str, Control]) -> Results:
    """Warn if any of the `failures` happened or any of the `solves` did not converge, and return `results` unchanged.

    `name` is the public function that the user called. `solves` maps the name of each solve to its final
    `iteration.Control`, which says how the solve ended.
    """
    evidence = lax.stop_gradient((failures, solves))
    # A cost's values are known only after the solve. If they are concrete, refuse them as any other argument would be.
    if Failure.INVALID_COST in failures and not any(map(is_traced, failures.values())):
        first = next((failure for failure in Failure if failures.get(failure, False)), None)
        if first is Failure.INVALID_COST:
            raise ValueError(str(_make_warning(evidence, name)))
    return warn_if(_has_failed(*evidence), results, _make_warning, evidence, name)


@jax.jit
def _has_failed(failures: Failures, solves: dict[str, Control]) -> Array:
    return jax.tree.reduce(jnp.logical_or, [control.failed for control in solves.values()], any_failure(failures))


def _make_warning(evidence: tuple[Failures, dict[str, Control]], name: str) -> DensorWarning:
    """Write the warning. This runs on the host, with concrete values that have batch axes under `vmap`."""
    failures, solves = evidence
    dtype = next(iter(solves.values())).error.dtype
    or_float64 = ", or use float64" if dtype == np.float32 else ""
    for failure in Failure:
        if np.any(failures.get(failure, False)):
            return DensorWarning(f"{name} {failure.value.format(dtype=dtype, or_float64=or_float64)}")
    messages = (_why_not_converged(solve, batch, or_float64) for solve, batch in solves.items() if np.any(batch.failed))
    return DensorWarning(" ".join(messages))


def _why_not_converged(name: str, batch: Control, or_float64: str) -> str:
    """Describe a solve that did not converge, and say what to try. In a batch, describe the first such solve."""
    failed = np.asarray(batch.failed)
    control = jax.tree.map(lambda leaf: np.asarray(leaf)[failed][0], batch)
    wanted = f"`tol` is {control.limits.tol:.2g}"
    if control.target_error < control.limits.tol:
        wanted = f"measures as close as these, for their size, need {control.target_error:.2g} at this `tol`"
    remedy = "Raise `max_iterations`, `tol` or `epsilon`."
    if control.stalled:
        remedy = f"{control.error.dtype} cannot resolve less at this `epsilon`. Raise `tol` or `epsilon`{or_float64}."
    return (
        f"{name} did not converge: after {control.iteration} iterations the marginal error is {control.error:.2g}, and "
        f"{wanted}. {remedy}"
    )
