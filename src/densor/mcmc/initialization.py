"""The first point and the first metric of each chain.

The user's start is checked exactly as given, and a bad one raises an error that gives the likely cause. The chains
are then dispersed: each starts at its own random point nearby. Chains that still depend on their starts then disagree,
which R-hat detects. With `init_per_chain` every chain's start is checked, and the chains are not dispersed.
"""

from collections.abc import Callable, Sequence

import numpy as np
from jax import Array

from densor._common.errors import SamplingError
from densor._common.flattening import AnyArray
from densor.mcmc.adaptation import WindowAdaptation
from densor.mcmc.constraints import free
from densor.mcmc.density import Density
from densor.mcmc.kernel import Point
from densor.mcmc.metric import Metric, diagonal_metric, fit_metric
from densor.mcmc.sampler import Sampler, random_generator
from densor.mcmc.space import Space

Evaluate = Callable[[AnyArray], Point]

# Dispersal adds uniform jitter from -radius to radius to each coordinate of the unconstrained start, and tries these
# radii in turn. The largest was chosen by hand: wider jitter tests convergence better, but lands more often where the
# density is negligible.
RADII = 0.25 ** np.arange(20)
_MAX_SUSPECTS = 50  # The search for a bad start's cause tries at most this many leaves, as each costs an evaluation.


def dispersal_directions(space: Space, key_data: np.ndarray, chain: int) -> np.ndarray:
    """Return a row of uniform numbers from -1 to 1 for each of `RADII`. A row times its radius is the jitter.

    Each radius gets its own row because the start may be on an edge of the support, where one fixed direction could
    point outside the support at every radius. A large space gets fewer rows, which are used in a cycle, so that the
    result holds only about a million numbers.
    """
    count = min(len(RADII), 1 + (1 << 20) // space.size)
    return random_generator(key_data, int(chain), 0).uniform(-1, 1, (count, space.size)).astype(space.dtype)


def is_usable_start(point: Point, given: Point) -> Array:
    """Return whether `point` has a finite log-density and gradient, and is not vastly less likely than `given`.

    `given` is the user's start. In d dimensions, the log-density may fall from there by 100 + 10 d + |given.log_prob|.
    This allowance was chosen by hand. It is generous because its only purpose is to reject jitter that is far wider
    than the density, so that `disperse` goes on to a smaller radius.
    """
    xp = point.x.__array_namespace__()
    finite = xp.isfinite(point.log_prob) & xp.isfinite(point.gradient).all()
    return finite & (point.log_prob > given.log_prob - 100 - 10 * len(point.x) - xp.abs(given.log_prob))


def disperse(evaluate: Evaluate, given: Point, directions: np.ndarray) -> Point:
    """Return a usable start at the largest of `RADII` that gives one, or else `given` itself."""
    offsets = (radius * directions[n % len(directions)] for n, radius in enumerate(RADII))
    points = (evaluate(given.x + offset.astype(given.x.dtype)) for offset in offsets)
    return next((point for point in points if is_usable_start(point, given)), given)


def initial_metric(sampler: Sampler, x: np.ndarray, gradient: np.ndarray) -> Metric:
    """Return the identity or, under `WindowAdaptation`, a diagonal metric fitted to the starts and their gradients.

    The fit is exact if the parameters are independent Gaussians.
    """
    space = sampler.space
    metric = diagonal_metric(np.ones(space.size, space.dtype), sampler.adaptation.rank_limit(space.size))
    if isinstance(sampler.adaptation, WindowAdaptation):
        metric, _ = fit_metric(metric, x, gradient, max_rank=0, cutoff=np.inf)
    return metric


def check_values(space: Space, values: Sequence[AnyArray], suffix: str) -> None:
    """Raise if a leaf of a start is not finite or breaks its constraint.

    `suffix` is the text that names the chain in a message, such as " of chain 2". It is empty without `init_per_chain`.
    """
    for leaf, value in zip(space.leaves, values, strict=True):
        if not np.isfinite(value).all():
            raise SamplingError(f"`{leaf.name}`{suffix} is not finite: {_abbreviate(value)}.")
        if not leaf.constraint.holds(value.astype(space.dtype)):
            raise ValueError(
                f"`{leaf.name}`{suffix} is {_abbreviate(value)}, but its constraint {leaf.constraint} needs it to be "
                f"{leaf.constraint.requirement}. Give `init` in the constrained space, and off its boundary."
            )


def check_point(density: Density, point: Point, evaluate: Evaluate, suffix: str) -> None:
    """Raise a `SamplingError` that gives the likely cause, if the density or its gradient is not finite at a start."""
    space = density.space
    bad_names = [leaf.name for leaf, part in space.parts(point.gradient) if not np.isfinite(part).all()]
    if (bad_names or not np.isfinite(point.log_prob)) and (failure := density.explain_failed_solve(point)):
        what = "The gradient is not finite" if np.isfinite(point.log_prob) else f"The log-density is {point.log_prob}"
        raise SamplingError(f"{what} at the start{suffix}, where a solve in `log_prob` failed:\n{failure}")
    if not np.isfinite(point.log_prob):
        cause = _likely_cause(space, point, evaluate, bad_names)
        raise SamplingError(f"The log-density is {point.log_prob} at the start{suffix}. {cause}")
    if bad_names:
        raise SamplingError(
            f"The log-density is finite at the start{suffix}, but its gradient is not finite in {_list(bad_names)}.\n"
            "Look for sqrt, log or a norm at 0, or for a NaN in the branch that a `where` leaves out. Or start nearby."
        )


def _likely_cause(space: Space, point: Point, evaluate: Evaluate, bad_names: list[str]) -> str:
    """Return the part of an error message that guesses why the log-density at `point` is not finite.

    The usual cause is a missing constraint, which `_TRIAL_CHANGES` tests for. If no trial makes the log-density finite,
    the text gives general advice and `bad_names`, the names of the leaves in which the gradient is not finite.
    """
    for change, description, constraint in _TRIAL_CHANGES:
        if names := _leaves_to_blame(space, point.x, change, evaluate):
            return (
                f"It is finite with {_list(names)} {description}.\nStart there, and declare the support with a "
                f"constraint such as dn.mcmc.{constraint} in `constraints`."
            )
    suspects = f"Its gradient is not finite in {_list(bad_names)}.\n" if bad_names else ""
    leaves = _list(space.layout.names)
    return f"{suspects}Look for NaNs in the data. If one of {leaves} is outside its support, declare a constraint."


def _increasing_like(x: np.ndarray) -> np.ndarray:
    """Return an array shaped like `x` whose values lie between 0 and 1, and increase along the last axis."""
    return np.broadcast_to(np.arange(1, x.shape[-1] + 1) / (x.shape[-1] + 1), x.shape) if x.ndim else np.array(0.5)


# These changes are tried only to diagnose a bad start, and never alter where a chain starts. Each row has a function
# that moves a leaf into a common support, the words for the result in a message, and the constraint to suggest.
_TRIAL_CHANGES = (
    (lambda x: np.where(x > 0, x, 1 - x), "positive", "positive"),
    (lambda x: np.full_like(x, 0.5), "at 0.5", "interval(lo, hi)"),
    (_increasing_like, "increasing", "ordered"),
)


def _leaves_to_blame(space: Space, x: AnyArray, change: Callable, evaluate: Evaluate) -> list[str]:
    """Return the names of a few leaves that make the log-density finite when `change` is applied to them, or [].

    Only leaves without a declared constraint are tried. If changing them all gives a finite log-density, each leaf
    whose change is not needed for that is dropped in turn. Otherwise the result is the first leaf that suffices alone.
    """

    def is_finite_after_changing(names: list[str]) -> bool:
        parts = [change(part) if leaf.name in names else part for leaf, part in space.parts(x)]
        return bool(np.isfinite(evaluate(space.layout.pack(parts, np)).log_prob))

    names = [leaf.name for leaf in space.leaves if leaf.constraint is free][:_MAX_SUSPECTS]
    if not is_finite_after_changing(names):
        return [name for name in names if is_finite_after_changing([name])][:1]
    for name in list(names):
        if is_finite_after_changing([other for other in names if other != name]):
            names.remove(name)
    return names


def _list(names: Sequence[str]) -> str:
    """Quote the first five names, and say how many more there are."""
    return ", ".join(f"`{name}`" for name in names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _abbreviate(value: AnyArray) -> str:
    return " ".join(np.array2string(np.asarray(value), threshold=9, edgeitems=2, precision=4).split())
