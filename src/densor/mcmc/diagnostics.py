"""R-hat, effective sample sizes and Monte Carlo errors, on the host.

The definitions are those of Vehtari, Gelman, Simpson, Carpenter and Bürkner, "Rank-normalization, folding, and
localization: an improved R-hat" (2021). Inside, arrays are (quantity, chain, draw). A quantity that never changes, is
not finite, or has under four draws in a chain gives NaN.
"""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from scipy import fft, special

from densor._common.arguments import as_array
from densor.mcmc.pool import cores

_BATCH = 1 << 16  # numbers at a time, which stay in the cache


class Chains:
    """Some quantities' draws, with what several diagnostics share."""

    def __init__(self, x: np.ndarray):
        self.x, self.halves = x, _split(x)

    @functools.cached_property
    def _sorted(self) -> tuple[np.ndarray, np.ndarray]:
        return _sort(self.halves)

    @functools.cached_property
    def _scores(self) -> np.ndarray:
        return _normal_scores(*self._sorted).reshape(self.halves.shape)

    def r_hat(self) -> np.ndarray:
        order, ordered = self._sorted
        size = ordered.shape[1]
        folded = np.abs(ordered - (ordered[:, [size // 2]] + ordered[:, [size // 2 - 1]]) / 2)
        again = np.argsort(folded, axis=1, kind="stable")  # two runs, which it merges in linear time
        scores = _normal_scores(_pick(order, again), _pick(folded, again))
        return np.fmax(_r_hat(self._scores), _r_hat(scores.reshape(self.halves.shape)))

    def distinct(self) -> np.ndarray:
        """The number of different values."""
        return 1 + np.count_nonzero(np.diff(self._sorted[1]), axis=1)

    def ess_bulk(self) -> np.ndarray:
        return _ess(self._scores)

    def ess_tail(self) -> np.ndarray:
        odd = self.x.shape[2] % 2
        ordered = np.sort(self.x.reshape(len(self.x), -1)) if odd else self._sorted[1]
        edges = [ordered[:, int(share * (ordered.shape[1] - 1)), None, None] for share in (0.05, 0.95)]
        return np.fmin(*(_ess((self.halves <= edge).astype(np.float32)) for edge in edges))

    def mcse_mean(self) -> np.ndarray:
        return self.x.std((1, 2), ddof=1) / np.sqrt(_ess(self.halves))

    def mcse_sd(self) -> np.ndarray:
        squares = (self.x - self.x.mean((1, 2), keepdims=True)) ** 2
        return np.sqrt(squares.var((1, 2)) / _ess(_split(squares)) / squares.mean((1, 2)) / 4)


def measure(draws: Any, *diagnostics: Callable[[Chains], np.ndarray]) -> list[np.ndarray]:
    """Each diagnostic of each quantity in an array of (chain, draw, ...)."""
    draws = np.asarray(as_array("draws", draws))
    if draws.ndim < 2:
        raise ValueError(f"`draws` must have the axes (chain, draw, ...), not shape {draws.shape}.")
    found = np.full((len(diagnostics), *draws.shape[2:]), np.nan)
    if draws.shape[1] < 4 or not draws.size:
        return list(found)
    columns, results = draws.reshape(*draws.shape[:2], -1), found.reshape(len(diagnostics), -1)
    width = max(_BATCH // (draws.shape[0] * draws.shape[1]), 1)

    def batch(start: int) -> None:
        x = np.ascontiguousarray(np.moveaxis(columns[..., start : start + width], 2, 0), np.float64)
        with np.errstate(all="ignore"):
            spread = np.ptp(x, (1, 2))
            usable = np.flatnonzero(np.isfinite(spread) & (spread > 0))
            if len(usable):
                chains = Chains(x[usable])
                results[:, start + usable] = [diagnostic(chains) for diagnostic in diagnostics]

    starts = range(0, columns.shape[2], width)
    with ThreadPoolExecutor(cores()) as pool:
        list((pool.map if len(starts) > 1 else map)(batch, starts))
    return list(found)


def r_hat(draws: Any) -> np.ndarray:
    """The rank-normalised split R-hat of an array of (chain, draw, ...): the greater of its bulk and folded forms."""
    return measure(draws, Chains.r_hat)[0]


def ess_bulk(draws: Any) -> np.ndarray:
    """The effective sample size of the ranks of an array of (chain, draw, ...)."""
    return measure(draws, Chains.ess_bulk)[0]


def ess_tail(draws: Any) -> np.ndarray:
    """The lesser effective sample size for the 5% and 95% quantiles of an array of (chain, draw, ...)."""
    return measure(draws, Chains.ess_tail)[0]


def mcse_mean(draws: Any) -> np.ndarray:
    """The Monte Carlo standard error of the mean of an array of (chain, draw, ...)."""
    return measure(draws, Chains.mcse_mean)[0]


def mcse_sd(draws: Any) -> np.ndarray:
    """The Monte Carlo standard error of the standard deviation of an array of (chain, draw, ...)."""
    return measure(draws, Chains.mcse_sd)[0]


def e_bfmi(energy: np.ndarray) -> np.ndarray:
    """For each chain, how far a draw moves the energy, relative to its spread (Betancourt, 2016)."""
    energy = energy.astype(np.float64)
    with np.errstate(all="ignore"):
        return np.mean(np.diff(energy) ** 2, 1) / energy.var(1, ddof=1)


def _split(x: np.ndarray) -> np.ndarray:
    half = x.shape[2] // 2
    whole = x if x.shape[2] == 2 * half else np.delete(x, half, 2)
    return whole.reshape(len(x), -1, half)


def _pick(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return rows.take(columns + rows.shape[1] * np.arange(len(rows))[:, None])


def _sort(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    flat = x.reshape(len(x), -1)
    order = np.argsort(flat, axis=1)
    return order, _pick(flat, order)


@functools.lru_cache(maxsize=2)
def _score_of_rank(size: int) -> np.ndarray:
    """Blom's normal scores, at twice the rank from 0, since ties share a mean rank."""
    return special.ndtri((np.arange(2 * size - 1) / 2 + 5 / 8) / (size + 1 / 4)).astype(np.float32)


def _normal_scores(order: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    count, size = order.shape
    fresh = np.ones(order.shape, bool)
    fresh[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    starts = np.flatnonzero(fresh)
    lengths = np.diff(starts, append=fresh.size)
    scores = np.empty(order.size, np.float32)
    tied = _score_of_rank(size)[2 * (starts % size) + lengths - 1]
    scores[(order + size * np.arange(count)[:, None]).ravel()] = np.repeat(tied, lengths)
    return scores


def _r_hat(x: np.ndarray) -> np.ndarray:
    length = x.shape[2]
    return np.sqrt(x.mean(2).var(1, ddof=1) / x.var(2, ddof=1).mean(1) + (length - 1) / length)


def _ess(x: np.ndarray) -> np.ndarray:
    """By Geyer's initial monotone sequence of the sums of pairs of autocorrelations."""
    count, chains, length = x.shape
    means, padded = x.mean(2, keepdims=True), fft.next_fast_len(2 * length, real=True)
    spectrum = fft.rfft(x - means, padded)
    covariance = fft.irfft((spectrum.real**2 + spectrum.imag**2).mean(1), padded)[:, :length].astype(float) / length
    total = covariance[:, :1] + means.var(1, ddof=1)
    correlation = 1 - (covariance[:, :1] * length / (length - 1) - covariance) / total
    correlation[:, 0] = 1
    pairs = max((length - 1) // 2, 1)
    even = correlation[:, : 2 * pairs : 2]
    sums = even + correlation[:, 1 : 2 * pairs : 2]
    stop = np.where((sums > 0).all(1), pairs - 1, np.argmin(sums > 0, 1))
    counted = np.where(np.arange(pairs) < stop[:, None], np.minimum.accumulate(sums, 1), 0).sum(1)
    last, last_sum = even[np.arange(count), stop], sums[np.arange(count), stop]
    time = 2 * counted - 1 + np.where((last > 0) | (last_sum >= 0), last, 0)  # the last term steadies antithetic chains
    return chains * length / np.maximum(time, 1 / np.log10(chains * length))
