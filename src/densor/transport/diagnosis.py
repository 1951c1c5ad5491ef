"""Telling the user why a transport result cannot be trusted, from Python and from compiled code alike.

Concrete arguments are refused before the solve. Traced ones cannot be, so they make the result NaN. Each call ends with
one `report`, which names that cause, or an overflow, or a solve that did not converge.
"""

import enum
import functools
import operator
from typing import TypeVar

import jax
import numpy as np
from jax import Array, lax

from densor._common.errors import DensorWarning
from densor._common.raising import warn_if
from densor.transport.pace import Pace

Results = TypeVar("Results")


class Flaw(enum.IntEnum):
    """What can be wrong besides convergence. Of several, the one with the lowest number is reported."""

    INVALID_A = enum.auto()
    INVALID_B = enum.auto()
    INVALID_GRIDS = enum.auto()
    INVALID_WEIGHTS = enum.auto()
    INVALID_EPSILON = enum.auto()
    INVALID_RHO = enum.auto()
    UNDERFLOW = enum.auto()
    OVERFLOW = enum.auto()
    ROUNDING = enum.auto()


Flaws = dict[Flaw, Array]  # whether each is present

_MEASURE_RULES = (
    "Masses must be finite, at least 0 and not all 0, their positions must be finite, and a spacing must be above 0."
)
_MESSAGES = {
    Flaw.INVALID_A: "gave NaN, because `a` is not a valid measure. " + _MEASURE_RULES,
    Flaw.INVALID_B: "gave NaN, because `b` is not a valid measure. " + _MEASURE_RULES,
    Flaw.INVALID_GRIDS: "gave NaN, because `grids` are not valid measures on the same cells. " + _MEASURE_RULES,
    Flaw.INVALID_WEIGHTS: "gave NaN, because `weights` must be finite, at least 0 and not all 0.",
    Flaw.INVALID_EPSILON: "gave NaN, because `epsilon` must be above 0 and finite in {dtype}.",
    Flaw.INVALID_RHO: "gave NaN, because `rho` must be above 0 and finite in {dtype}.",
    Flaw.UNDERFLOW: (
        "gave NaN, because the weights of `a` or `b` are so small that an unbalanced cost underflows in {dtype}. "
        "Scale both measures by one factor to masses near 1{or_wider}."
    ),
    Flaw.OVERFLOW: (
        "overflowed {dtype}, so its result is not finite. The squared distances over `epsilon` are too large, or with "
        "`rho` the product of the two masses is. Rescale the positions or the weights{or_wider}."
    ),
    Flaw.ROUNDING: (
        "is inaccurate: `epsilon` is so large beside the measures' squared width that the cost is lost in the "
        "rounding of {dtype}. Lower `epsilon`{or_wider}."
    ),
}


def any_flaw(flaws: Flaws) -> Array:
    return functools.reduce(operator.or_, flaws.values())


def report(name: str, results: Results, flaws: Flaws, solves: dict[str, Pace]) -> Results:
    """Warn if the function `name` met a flaw, or if one of its named `solves` fell short. Return `results`."""
    evidence = lax.stop_gradient((flaws, solves))
    return warn_if(_has_failed(evidence), results, _explain, evidence, name)


@jax.jit
def _has_failed(evidence: tuple[Flaws, dict[str, Pace]]) -> Array:
    flaws, solves = evidence
    return functools.reduce(operator.or_, (pace.fell_short for pace in solves.values()), any_flaw(flaws))


def _explain(evidence: tuple[Flaws, dict[str, Pace]], name: str) -> DensorWarning:
    """Write the warning, on the host. Under `vmap` the evidence is a batch, and one failed member is described."""
    flaws, solves = evidence
    dtype = next(iter(solves.values())).error.dtype
    or_wider = ", or use float64" if dtype == np.float32 else ""
    for flaw in sorted(flaws):
        if np.any(flaws[flaw]):
            return DensorWarning(f"{name} {_MESSAGES[flaw].format(dtype=dtype, or_wider=or_wider)}")
    shortfalls = (_shortfall(solve, pace, or_wider) for solve, pace in solves.items() if np.any(pace.fell_short))
    return DensorWarning(" ".join(shortfalls))


def _shortfall(name: str, batch: Pace, or_wider: str) -> str:
    failed = np.asarray(batch.fell_short)
    pace = jax.tree.map(lambda leaf: np.asarray(leaf)[failed][0], batch)
    wanted = f"`tol` is {pace.limits.tol:.2g}"
    if pace.goal < pace.limits.tol:
        wanted = f"measures as close as these need {pace.goal:.2g} at this `tol`"
    remedy = "Raise `max_iterations`, `tol` or `epsilon`."
    if pace.stalled:
        remedy = f"{pace.error.dtype} cannot resolve less at this `epsilon`. Raise `tol` or `epsilon`{or_wider}."
    return (
        f"{name} did not converge: after {pace.iteration} iterations the marginal error is {pace.error:.2g}, and "
        f"{wanted}. {remedy}"
    )
