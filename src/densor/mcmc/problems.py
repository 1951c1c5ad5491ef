"""Reasons not to trust the draws: one message for each kind, with a parameter and a remedy."""

import dataclasses
import math
from typing import Any

import numpy as np

from densor._common.printing import counted
from densor.mcmc import diagnostics
from densor.mcmc.adaptation import SimpleStepSizeAdaptation, WindowAdaptation
from densor.mcmc.diagnostics import Chains
from densor.mcmc.nuts import NUTS
from densor.mcmc.schedule import Schedule
from densor.mcmc.summary import as_columns, column_names

_R_HAT = 1.01
_ESS_PER_CHAIN = 100
_E_BFMI = 0.3
_STUCK = 0.01  # the share of draws that moved
_SATURATED = 0.01  # the share of draws at the greatest depth
# Draws of a normal span about 7 standard deviations, so this many values are 1/40 of one apart. That is about the
# Monte Carlo error of a quantile from a few thousand draws.
_FEWEST_VALUES = 256
_COARSEST_LOG_PROB = 0.5  # a rounding error of this size changes acceptance probabilities by tens of percent
_FAR_BOUND = 1e20  # N(2, 0.1) is sampled well between bounds of this size, and not at all between bounds of 1e30
_REPARAMETRISE = "write a hierarchy in non-centred form (theta = mu + tau * z)"


@dataclasses.dataclass
class _Evidence:
    schedule: Schedule
    x: np.ndarray  # (chain, draw, quantity)
    free: np.ndarray  # the same, unconstrained
    stats: dict[str, np.ndarray]  # of every draw, thinned away or not

    def __post_init__(self) -> None:
        measures = Chains.r_hat, Chains.ess_bulk, Chains.ess_tail, Chains.distinct
        *self.measured, self.distinct = diagnostics.measure(self.x, *measures)

    def name(self, scores: np.ndarray) -> str:
        """Of the quantity with the highest score."""
        return f"`{column_names(self.schedule.program.space)[np.argmax(np.nan_to_num(scores, nan=-np.inf))]}`"

    def slowest(self) -> str:
        return self.name(-self.measured[1])

    def step_size(self, chains: Any = slice(None)) -> str:
        return f"{np.median(self.stats['step_size'][chains, -1]):.3g}"

    def smaller_steps(self) -> str:
        adaptation = self.schedule.program.adaptation
        if not isinstance(adaptation, WindowAdaptation):
            return "Lower the kernel's `step_size`, or use adaptation=WindowAdaptation()"
        if self.schedule.num_warmup < 100:
            return "Raise `num_warmup`"
        return f"Use WindowAdaptation(target_accept={1 - (1 - (adaptation.target_accept or 0.92)) / 4:.3g})"


def _stuck(e: _Evidence) -> str | None:
    if e.x.shape[1] < 4:
        return None
    changed = e.free[:, 1:] != e.free[:, :-1]
    moves = changed.any(2).sum(1)
    chains = np.flatnonzero(moves <= _STUCK * e.x.shape[1])
    if len(chains):
        which = f"Chain{'s' * (len(chains) > 1)} {', '.join(map(str, chains))}"
        how = "hardly moved" if moves[chains].any() else "never moved"
        return (
            f"{which} {how} with step size {e.step_size(chains)}: {e.slowest()} is stuck, like every other parameter. "
            f"{e.smaller_steps()}, and check that the density is finite and smooth around the start.{_far_bound(e)}"
        )
    for leaf, part in e.schedule.program.space.parts(changed.any(1)):
        if not part.all():
            return (
                f"A part of `{leaf.label}` is stuck: it never moved in some chain, though others did. Steps of size "
                f"{e.step_size()} are lost in rounding there. Centre and rescale it, or use float64."
            )
    return None


def _far_bound(e: _Evidence) -> str:
    leaf = max(e.schedule.program.space.leaves, key=lambda leaf: leaf.constraint.farthest_bound())
    if leaf.constraint.farthest_bound() < _FAR_BOUND:
        return ""
    return (
        f" `{leaf.label}` has a bound of size {leaf.constraint.farthest_bound():.3g}, which may need smaller steps "
        "than the warm-up can find. If it stands for no bound, write np.inf."
    )


def _coarse_draws(e: _Evidence) -> str | None:
    """Rounding, in a parameter's own type or in its constraint's map, has left it far fewer values than moves."""
    if e.x.shape[1] < 4:
        return None
    space = e.schedule.program.space
    moves = (e.free[:, 1:] != e.free[:, :-1]).any(2).sum()
    varies = np.concatenate([leaf.constraint.varies(leaf.shape).ravel() for leaf in space.leaves])
    distinct = np.where(np.ptp(e.x, (0, 1)) == 0, 1, e.distinct)
    coarse = varies & (distinct < min(moves / 2, _FEWEST_VALUES))
    if not coarse.any():
        return None
    scores = np.where(coarse, -distinct, -np.inf)
    worst = np.argmax(scores)
    dtype = [leaf.dtype for leaf in space.leaves for _ in range(math.prod(leaf.shape))][worst]
    return (
        f"{e.name(scores)}{_others(coarse)} took only {counted(int(distinct[worst]), 'distinct value')} in "
        f"{e.x[..., 0].size} draws: {dtype} is too coarse for its spread near {np.median(e.x[..., worst]):.6g}. "
        f"Sample its offset from that value, in units of its spread{_or_float64(dtype)}."
    )


def _coarse_density(e: _Evidence) -> str | None:
    size = np.median(np.abs(e.stats["log_prob"]))
    if not np.spacing(size) >= _COARSEST_LOG_PROB:
        return None
    return (
        f"The log-density is about {np.median(e.stats['log_prob']):.3g}, which {size.dtype} rounds to multiples of "
        f"{np.spacing(size):.3g}, so the draws may be biased. Leave out its constant terms{_or_float64(size.dtype)}."
    )


def _or_float64(dtype: np.dtype) -> str:
    return "" if dtype == np.float64 else ', or give `init` in float64 after jax.config.update("jax_enable_x64", True)'


def _divergences(e: _Evidence) -> str | None:
    diverging = e.stats["diverging"]
    if not diverging.any():
        return None
    at = diverging.reshape(*e.x.shape[:2], -1).any(2)
    # The quantity that is most unusual, by rank, at the draws that diverged.
    there = np.median(e.x[at], 0)
    rank = (e.x < there).mean((0, 1)) + (e.x == there).mean((0, 1)) / 2
    worst = np.argmax(np.abs(rank - 0.5))
    return (
        f"{diverging.sum()} of {diverging.size} transitions diverged, most of all where {e.name(np.abs(rank - 0.5))} "
        f"is near {there[worst]:.3g}, so the draws may be biased. {e.smaller_steps()}; {_REPARAMETRISE}; or, if the "
        "density is not finite there, declare a constraint."
    )


def _tree_depth(e: _Evidence) -> str | None:
    kernel = e.schedule.program.kernel
    saturated = e.stats["num_steps"] >= kernel.most_steps
    if not isinstance(kernel, NUTS) or saturated.mean() <= _SATURATED:
        return None
    return (
        f"{saturated.sum()} of {saturated.size} transitions reached the maximum tree depth, {kernel.max_tree_depth}, "
        f"and {e.slowest()} moves slowest. Check that it has a proper prior: an improper density does this. Otherwise "
        f"use NUTS(max_tree_depth={kernel.max_tree_depth + 2}), or a longer warm-up with WindowAdaptation."
    )


def _r_hat(e: _Evidence) -> str | None:
    r_hat, ess, _ = e.measured
    # Among many quantities some exceed 1.01 by chance. R-hat^2 - 1 is about chi-squared(halves - 1) / ESS.
    halves, log_odds = 2 * len(e.x), np.log(len(r_hat) * 1000)
    by_chance = np.sqrt(1 + (halves + 2 * np.sqrt(halves * log_odds) + 2 * log_odds) / np.fmin(ess, e.measured[2]))
    high = r_hat > np.clip(np.nan_to_num(by_chance), _R_HAT, 1.05 if len(r_hat) > 100 else _R_HAT)
    if not high.any():
        return None
    return (
        f"R-hat is {r_hat[high].max():.3f} for {e.name(np.where(high, r_hat, 0))}{_others(high)}, where at most "
        f"{_R_HAT} is wanted: the chains, or their halves, disagree. Raise `num_warmup` and `num_draws`. If that "
        "does not help, the density may have several modes or be improper."
    )


def _ess(e: _Evidence) -> str | None:
    ess, wanted = np.fmin(*e.measured[1:]), _ESS_PER_CHAIN * len(e.x)
    if e.x.shape[1] < 4:
        return (
            f"{e.x.shape[1]} draws a chain are too few to measure R-hat or the ESS of {e.slowest()}. Raise `num_draws`."
        )
    if not (ess < wanted).any():
        return None
    return (
        f"The effective sample size (ESS) is {np.nanmin(ess):.0f} for {e.name(-ess)}{_others(ess < wanted)}, where at "
        f"least {wanted} is wanted, so means and quantiles are unreliable. Draw more with `resume`, or reparametrise."
    )


def _e_bfmi(e: _Evidence) -> str | None:
    energy = e.stats["energy"]
    fractions = diagnostics.e_bfmi(energy) if e.x.shape[1] >= 20 else np.ones(1)
    if not (fractions < _E_BFMI).any():
        return None
    kept = energy[:, e.schedule.thin - 1 :: e.schedule.thin]
    pull = np.abs(np.einsum("cd,cdq->q", kept - kept.mean(), e.x - e.x.mean((0, 1)))) / e.x.std((0, 1))
    return (
        f"E-BFMI is {np.nanmin(fractions):.2f} in chain {np.nanargmin(fractions)}, where at least {_E_BFMI} is wanted: "
        f"the tails are poorly explored. The energy follows {e.name(pull)} most. Give it a lighter-tailed prior, or "
        f"{_REPARAMETRISE}."
    )


def _still_adapting(e: _Evidence) -> str | None:
    adaptation, num_warmup = e.schedule.program.adaptation, e.schedule.num_warmup
    if not isinstance(adaptation, SimpleStepSizeAdaptation) or adaptation.num_adaptation_steps <= num_warmup:
        return None
    return (
        f"The step size was still adapting after the warm-up, which can bias the draws. Make `num_adaptation_steps` "
        f"({adaptation.num_adaptation_steps}) at most `num_warmup` ({num_warmup})."
    )


def _others(flags: np.ndarray) -> str:
    return f" (and bad for {flags.sum() - 1} more)" * bool(flags.sum() > 1)


def find(schedule: Schedule, draws: Any, free: np.ndarray, stats: dict[str, np.ndarray]) -> list[str]:
    evidence = _Evidence(schedule, as_columns(schedule.program.space, draws), free, stats)
    with np.errstate(all="ignore"):
        checks = (_coarse_density, _divergences, _tree_depth, _r_hat, _ess, _e_bfmi, _still_adapting)
        messages = [_stuck(evidence) or _coarse_draws(evidence), *(check(evidence) for check in checks)]
    return [message for message in messages if message]
