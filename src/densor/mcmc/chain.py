"""One chain on the host, between compiled calls."""

import dataclasses
import time
from typing import Any

import numpy as np

from densor.mcmc import noise
from densor.mcmc.adaptation import Tuning
from densor.mcmc.compiled import Compiled
from densor.mcmc.dynamics import Point, Rows
from densor.mcmc.metric import Metric
from densor.mcmc.schedule import Schedule

_SECONDS_PER_CALL = 0.1  # bounds the wait for Ctrl-C and for the bar


@dataclasses.dataclass(frozen=True)
class Chain:
    """Never changed, so that a result can be resumed twice and an interrupt finds no chain half updated."""

    index: int
    words: np.ndarray  # of the key
    point: Point
    tuning: Tuning
    metric: Metric
    done: int = 0  # draws, with those of the warm-up
    divergences: int = 0  # after the warm-up
    window: tuple[Rows, ...] = ()  # the latest draws, while the metric is being fitted
    draws: tuple[np.ndarray, ...] = ()  # after the warm-up, and thinned
    stats: tuple[np.ndarray, ...] = ()  # after the warm-up, not thinned
    restarted: bool = False
    pace: int = 16  # draws in the next call
    block: tuple[int, Any] = (-1, None)  # the latest noise, with its number

    def advance(self, compiled: Compiled, schedule: Schedule) -> "Chain":
        """After one more call. The draws do not depend on how they are cut into calls."""
        order, space = schedule.order(self.done, self.pace), schedule.program.space
        number, offset = divmod(self.done, schedule.length)
        block = self.block
        if block[0] != number:
            block = number, compiled.put(noise.block(self.words, self.index, number, space.size, space.dtype))
        began = time.perf_counter()
        point, tuning, rows = compiled.advance(self.point, self.tuning, self.metric, block[1], order)
        rows = Rows(*(np.asarray(x)[offset : offset + order.count] for x in rows))
        pace = int(order.count * _SECONDS_PER_CALL / (time.perf_counter() - began)) + 1
        moved = dataclasses.replace(
            self, point=point, tuning=tuning, done=self.done + order.count, pace=pace, block=block
        )
        return moved._recorded(rows, schedule)._refitted(rows, schedule, compiled)

    def _recorded(self, rows: Rows, schedule: Schedule) -> "Chain":
        first = self.done - len(rows.x) - schedule.num_warmup
        skipped = max(-first, 0)
        if skipped >= len(rows.x):
            return self
        stats = rows.stats[skipped:].copy()
        kept = rows.x[skipped + (-1 - first - skipped) % schedule.thin :: schedule.thin].copy()
        divergences = self.divergences + int(rows.stat("diverging")[skipped:].sum())
        return dataclasses.replace(self, draws=(*self.draws, kept), stats=(*self.stats, stats), divergences=divergences)

    def _refitted(self, rows: Rows, schedule: Schedule, compiled: Compiled) -> "Chain":
        last = max(schedule.windows, default=0)
        if self.done > last:
            return self
        window = (*self.window, Rows(*map(np.copy, rows)))
        if self.done not in schedule.windows:
            return dataclasses.replace(self, window=window)
        used = self.done - schedule.windows[self.done]
        recent = Rows(*(np.concatenate(parts)[-used:] for parts in zip(*window, strict=True)))
        metric, tuning = schedule.program.adaptation.refit(self.metric, self.tuning, recent)
        return dataclasses.replace(self, window=(recent,) * (self.done < last), metric=metric, tuning=tuning)
