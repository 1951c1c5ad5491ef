"""Tuning: of the step size after each draw, in compiled code, and of the metric between windows, on the host."""

import dataclasses
from typing import Any, Literal, NamedTuple, final

import jax.numpy as jnp
import numpy as np
from jax import Array

from densor._common.arguments import as_count, as_positive, check_choice
from densor._common.control_flow import select
from densor.mcmc import fisher
from densor.mcmc.dynamics import Rows
from densor.mcmc.metric import Metric

_METRICS = ("auto", "diagonal", "low_rank", "dense")
_LOG_STEPS = (-60, 14)  # so that the step stays finite on a density that is flat, or finite at one point only
# Stan's gain is 20. Its wide swings leave the average step too short, so the gain drops once the metric has settled.
_QUICK, _STEADY, _SETTLED = 12.0, 3.3, 100
# An energy error above 20 is a near divergence. As their share of a window's draws rises, so does the default target.
_NEAR_DIVERGENCE, _SHARES, _TARGETS = 20, (0.005, 0.035), (0.8, 0.95)


class Tuning(NamedTuple):
    """The next step size, and the state of dual averaging."""

    step_size: Any
    centre: Any
    shortfall: Any
    log_average: Any
    count: Any
    gain: Any
    default_target: Any


def tuning_from(step_size: Any, dtype: np.dtype, gain: float = _QUICK, target: float = _TARGETS[0]) -> Tuning:
    log = np.clip(np.log(step_size), *_LOG_STEPS)
    return Tuning(*(np.asarray(x, dtype) for x in (step_size, log, 0, log, 0, gain, target)))


class Adaptation:
    """No adaptation, and the base of the others."""

    def update(self, tuning: Tuning, acceptance: Array, draw: Array, num_warmup: Array) -> Tuning:
        """After the draw with this number, counted from 0."""
        return tuning

    def most_rank(self, size: int) -> int:
        """The most directions that the metric of a position of this size may have beside its diagonal."""
        return 0

    def windows(self, num_warmup: int) -> dict[int, int]:
        """The draws at which the metric is fitted anew, each with the first draw that the fit uses."""
        return {}

    def refit(self, metric: Metric, tuning: Tuning, rows: Rows) -> tuple[Metric, Tuning]:
        """At the end of a window, from its draws."""
        return metric, tuning


NONE = Adaptation()


@final
@dataclasses.dataclass(frozen=True)
class SimpleStepSizeAdaptation(Adaptation):
    """Multiply the step size by `1 + adaptation_rate` after a draw whose acceptance rate is above the target, and
    otherwise divide it, for the first `num_adaptation_steps` draws. The metric stays the identity.
    """

    num_adaptation_steps: int
    target_accept: float = 0.75
    adaptation_rate: float = 0.01

    def __post_init__(self) -> None:
        as_count("num_adaptation_steps", self.num_adaptation_steps)
        object.__setattr__(self, "target_accept", as_positive("target_accept", self.target_accept, below=1))
        object.__setattr__(self, "adaptation_rate", as_positive("adaptation_rate", self.adaptation_rate))

    def update(self, tuning: Tuning, acceptance: Array, draw: Array, num_warmup: Array) -> Tuning:
        step, factor = tuning.step_size, 1 + self.adaptation_rate
        changed = jnp.where(acceptance > self.target_accept, step * factor, step / factor)
        return tuning._replace(step_size=jnp.where(draw < self.num_adaptation_steps, changed, step))


@final
@dataclasses.dataclass(frozen=True)
class WindowAdaptation(Adaptation):
    """Dual averaging of the step size, and a metric fitted to draws and gradients in growing windows of the warm-up.

    Args:
        target_accept: The mean acceptance rate to aim for. Higher gives smaller steps and fewer divergences.
            By default 0.8, rising to at most 0.95 if the warm-up meets large errors in the energy.
        metric: "diagonal"; "low_rank", which adds the directions that the diagonal misses most; "dense", which adds
            them all; or "auto", which adds as many as the draws call for, from none to all.
        max_rank: The most directions for "low_rank" and "auto". By default 256, or fewer in over 4096 dimensions.
    """

    target_accept: float | None = None
    metric: Literal["auto", "diagonal", "low_rank", "dense"] = "auto"
    max_rank: int | None = None

    def __post_init__(self) -> None:
        if self.target_accept is not None:
            object.__setattr__(self, "target_accept", as_positive("target_accept", self.target_accept, below=1))
        check_choice("metric", self.metric, _METRICS)
        if self.max_rank is not None:
            as_count("max_rank", self.max_rank, 1)

    def update(self, tuning: Tuning, acceptance: Array, draw: Array, num_warmup: Array) -> Tuning:
        """Nesterov's dual averaging, as Hoffman and Gelman (2014) apply it."""
        count, target = tuning.count + 1, tuning.default_target if self.target_accept is None else self.target_accept
        shortfall = tuning.shortfall + (target - acceptance - tuning.shortfall) / (count + 10)
        root = jnp.sqrt(count)
        log_step = jnp.clip(tuning.centre - root * tuning.gain * shortfall, *_LOG_STEPS)
        log_average = tuning.log_average + (log_step - tuning.log_average) / (root * jnp.sqrt(root))
        step = jnp.exp(jnp.where(draw + 1 < num_warmup, log_step, log_average))
        new = tuning._replace(step_size=step, shortfall=shortfall, log_average=log_average, count=count)
        return select(draw < num_warmup, new, tuning)

    def most_rank(self, size: int) -> int:
        limit = self.max_rank or int(np.clip((1 << 20) // size, 8, 256))
        return {"diagonal": 0, "dense": size}.get(self.metric, min(size, limit))

    def windows(self, num_warmup: int) -> dict[int, int]:
        """Each ends 1.6 times as late as the one before. The last quarter of the warm-up tunes the step size alone."""
        ends, end = [], num_warmup * 0.75 if num_warmup >= 20 else 0
        while end >= 8:
            ends.append(round(end))
            end /= 1.6
        return {end: end // 3 for end in reversed(ends)}

    def refit(self, metric: Metric, tuning: Tuning, rows: Rows) -> tuple[Metric, Tuning]:
        cutoff = {"dense": 1.0, "low_rank": 2.0}.get(self.metric)
        metric, ratio = fisher.refit(metric, rows.x, rows.gradient, self.most_rank(len(metric.scale)), cutoff)
        step = np.exp(float(tuning.log_average)) * ratio
        if len(rows.x) < _SETTLED:
            return metric, tuning_from(step, metric.scale.dtype)
        target = np.interp(np.mean(rows.stat("max_energy_error") > _NEAR_DIVERGENCE), _SHARES, _TARGETS)
        return metric, tuning_from(step, metric.scale.dtype, _STEADY, float(target))
