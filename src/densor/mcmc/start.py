"""The chains' first points: checked as given, then dispersed."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from densor._common.errors import SamplingError
from densor.mcmc import fisher, noise
from densor.mcmc.adaptation import WindowAdaptation
from densor.mcmc.constraints import free
from densor.mcmc.density import Density
from densor.mcmc.dynamics import Point
from densor.mcmc.metric import Metric, diagonal
from densor.mcmc.program import Program
from densor.mcmc.space import Space

RADII = 0.25 ** np.arange(20)  # in the unconstrained space, tried in turn


def offsets(words: np.ndarray, chain: int, space: Space) -> np.ndarray:
    """One for each of `RADII`, each in a direction of its own, in case the start is on an edge of the support."""
    directions = noise.generator(words, chain, 0).uniform(
        -1, 1, (min(len(RADII), 1 + (1 << 20) // space.size), space.size)
    )
    return directions.astype(space.dtype)


def candidates(x: np.ndarray, directions: np.ndarray) -> Iterator[np.ndarray]:
    for n, radius in enumerate(RADII):
        yield x + (radius * directions[n % len(directions)]).astype(x.dtype)


def is_near(point: Point, given: Point) -> Any:
    """Whether a chain may start at `point`: it is finite, and not absurdly less likely than the given start."""
    xp = point.x.__array_namespace__()
    finite = xp.isfinite(point.log_prob) & xp.isfinite(point.gradient).all()
    return finite & (point.log_prob > given.log_prob - 100 - 10 * len(point.x) - abs(given.log_prob))


def dispersed(evaluate: Callable[[np.ndarray], Point], given: Point, directions: np.ndarray) -> Point:
    return next((point for point in map(evaluate, candidates(given.x, directions)) if is_near(point, given)), given)


def first_metric(program: Program, x: np.ndarray, gradient: np.ndarray) -> Metric:
    """Scales from how the gradient differs between the starts, which are exact for independent Gaussians."""
    space = program.space
    unit = diagonal(np.ones(space.size, space.dtype), program.adaptation.most_rank(space.size))
    return fisher.refit(unit, x, gradient, 0, np.inf)[0] if isinstance(program.adaptation, WindowAdaptation) else unit


def check_values(space: Space, values: list[np.ndarray], whose: str) -> None:
    for leaf, value in zip(space.leaves, values, strict=True):
        if not np.isfinite(value).all():
            raise SamplingError(f"`{leaf.name}`{whose} is not finite: {_brief(value)}.")
        if not leaf.constraint.holds(value.astype(space.dtype)):
            raise ValueError(
                f"`{leaf.name}`{whose} is {_brief(value)}, but its constraint {leaf.constraint} needs it to be "
                f"{leaf.constraint.requirement}. Give `init` in the constrained space, and off its boundary."
            )


def check_point(density: Density, point: Point, evaluate: Callable[[np.ndarray], Point], whose: str) -> None:
    space = density.space
    steep = [f"`{leaf.name}`" for leaf, part in space.parts(point.gradient) if not np.isfinite(part).all()]
    if (steep or not np.isfinite(point.log_prob)) and (failure := density.failure_at(point)):
        what = "The gradient is not finite" if np.isfinite(point.log_prob) else f"The log-density is {point.log_prob}"
        raise SamplingError(f"{what} at the start{whose}, where a solve in `log_prob` failed:\n{failure}")
    if not np.isfinite(point.log_prob):
        raise SamplingError(
            f"The log-density is {point.log_prob} at the start{whose}. {_cause(space, point, evaluate, steep)}"
        )
    if steep:
        raise SamplingError(
            f"The log-density is finite at the start{whose}, but its gradient is not finite in {_listed(steep)}.\n"
            "Look for sqrt, log or a norm at 0, or for a NaN in the branch that a `where` leaves out. Or start nearby."
        )


def _cause(space: Space, point: Point, evaluate: Callable[[np.ndarray], Point], steep: list[str]) -> str:
    """Names the leaves whose change makes the density finite."""
    for change, words, constraint in _REPAIRS:
        names = _repaired_by(space, point.x, change, evaluate)
        if names:
            return (
                f"It is finite with {_listed(names)} {words}.\nStart there, and declare the support with a constraint "
                f"such as dn.mcmc.{constraint} in `constraints`."
            )
    suspects = f"Its gradient is not finite in {_listed(steep)}.\n" if steep else ""
    return (
        f"{suspects}Look for NaNs in the data. If one of "
        f"{_listed([f'`{leaf.name}`' for leaf in space.leaves])} is outside its support, declare a constraint."
    )


def _ramp(x: np.ndarray) -> np.ndarray:
    return np.broadcast_to(np.arange(1, x.shape[-1] + 1) / (x.shape[-1] + 1), x.shape) if x.ndim else np.array(0.5)


_REPAIRS = (
    (lambda x: np.where(x > 0, x, 1 - x), "positive", "positive"),
    (lambda x: np.full_like(x, 0.5), "at 0.5", "interval(lo, hi)"),
    (_ramp, "increasing", "ordered"),
)
_MOST_TRIED = 50  # leaves


def _repaired_by(space: Space, x: np.ndarray, change: Any, evaluate: Callable[[np.ndarray], Point]) -> list[str]:
    def mends(names: list[str]) -> bool:
        parts = [change(part) if leaf.name in names else part for leaf, part in space.parts(x)]
        return bool(np.isfinite(evaluate(np.concatenate([np.ravel(p) for p in parts]).astype(x.dtype)).log_prob))

    names = [leaf.name for leaf in space.leaves if leaf.constraint is free][:_MOST_TRIED]
    if not mends(names):
        return [f"`{name}`" for name in names if mends([name])][:1]
    for name in list(names):
        if mends([other for other in names if other != name]):
            names.remove(name)
    return [f"`{name}`" for name in names]


def _listed(names: list[str]) -> str:
    return ", ".join(names[:5]) + f" and {len(names) - 5} more" * (len(names) > 5)


def _brief(value: np.ndarray) -> str:
    return " ".join(np.array2string(value, threshold=9, edgeitems=2, precision=4).split())
