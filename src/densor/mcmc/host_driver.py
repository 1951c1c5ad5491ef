"""The driver that runs the chains from Python, when `sample` is not under a transformation such as `jit`.

A pool has one thread for each core or device, and the chains take turns in it, one segment at a time. A segment is the
consecutive draws that one call of the compiled sampler makes. Between segments the host records the draws, fits the
metric, updates the progress bar and notices Ctrl-C. If the schedule has a `restart_draw`, midway through the warm-up,
the chains wait for each other there so that any chain in a mode of negligible mass can be restarted.
"""

import dataclasses
import threading
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

import jax
import numpy as np

from densor._common.jax_compat import num_cores
from densor._common.progress import deferred_interrupt, progress_bar
from densor.mcmc.adaptation import Draws, StepSizeState
from densor.mcmc.compilation import CompiledSampler, host_settings
from densor.mcmc.kernel import Point
from densor.mcmc.metric import Metric
from densor.mcmc.sampler import RandomBlock, Schedule

# A segment is sized to take about this long. Longer ones have less overhead, but delay Ctrl-C and the progress bar.
_SECONDS_PER_SEGMENT = 0.1
# `_log_mass_estimates` estimates the probability mass of the mode that each chain is in. With d unconstrained
# coordinates, a chain is restarted if its mode has less than exp(-(_RESTART_MARGIN + d)) times the mass of the heaviest
# chain's mode. The margin was chosen by hand. It is wide because the estimates are rough, and a wrong restart would
# lose a mode that matters.
_RESTART_MARGIN = 12


@dataclasses.dataclass(frozen=True)
class Chain:
    """The state of one chain between two segments.

    A chain is immutable, so that a result can be resumed twice and an interrupt never finds a chain half updated.
    """

    index: int
    key_data: np.ndarray  # the run's key, which is the same for all chains
    point: Point
    step_state: StepSizeState
    metric: Metric
    done: int = 0  # the number of transitions so far, including the warm-up
    divergences: int = 0  # the number of divergent transitions since the warm-up
    # The latest draws, for the metric's next fit. A window is the range of the warm-up's draws that one fit uses, and
    # `Schedule.windows` lists them. This field is empty after the last fit.
    window: tuple[Draws, ...] = ()
    draws: tuple[np.ndarray, ...] = ()  # the thinned draws of each segment after the warm-up
    stats: tuple[np.ndarray, ...] = ()  # the statistics of each segment after the warm-up, not thinned
    restarted: bool = False  # whether `_restart_negligible_chains` replaced this chain by a copy of another
    segment_length: int = 16  # the number of draws to ask for in the next segment
    # A cache with one entry: the latest block of random numbers, under its index. A block may serve several segments.
    blocks: dict[int, RandomBlock] = dataclasses.field(default_factory=dict)

    def advance(self, compiled: CompiledSampler, schedule: Schedule) -> "Chain":
        """Return the chain after one more segment."""
        segment = schedule.segment(self.done, self.segment_length)
        block_index, offset = divmod(self.done, schedule.sampler.block_length)
        block = self.blocks.get(block_index) or jax.device_put(
            schedule.sampler.random_block(self.key_data, self.index, block_index), compiled.device
        )
        began = time.perf_counter()
        point, state, draws = compiled.advance(self.point, self.step_state, self.metric, block, segment)
        draws = Draws(*(np.asarray(x)[offset : offset + segment.num_draws] for x in draws))
        length = int(segment.num_draws * _SECONDS_PER_SEGMENT / (time.perf_counter() - began)) + 1
        done = self.done + segment.num_draws
        moved = dataclasses.replace(
            self, point=point, step_state=state, done=done, segment_length=length, blocks={block_index: block}
        )
        return moved._record(draws, schedule)._adapt_metric(draws, schedule)

    def _record(self, latest: Draws, schedule: Schedule) -> "Chain":
        """Return the chain with the `latest` draws added to its output, except any that belong to the warm-up."""
        # The index of the first of `latest`, counted from the end of the warm-up, and so negative during the warm-up.
        first = self.done - len(latest.x) - schedule.num_warmup
        skipped = max(-first, 0)
        if skipped >= len(latest.x):
            return self
        stats = latest.stats[skipped:].copy()
        # Thinning keeps the last draw of each group of `thin`, and a group may have begun in an earlier segment.
        kept = latest.x[skipped + (-1 - first - skipped) % schedule.thin :: schedule.thin].copy()
        divergences = self.divergences + int(latest.stat("diverging")[skipped:].sum())
        return dataclasses.replace(self, draws=(*self.draws, kept), stats=(*self.stats, stats), divergences=divergences)

    def _adapt_metric(self, latest: Draws, schedule: Schedule) -> "Chain":
        """Return the chain with the `latest` draws added to its window, and with a new metric if the window ends."""
        last_end = max(schedule.windows, default=0)
        if self.done > last_end:
            return self
        window = (*self.window, Draws(*map(np.copy, latest)))
        if self.done not in schedule.windows:
            return dataclasses.replace(self, window=window)
        length = self.done - schedule.windows[self.done]
        draws = Draws(*(np.concatenate(parts)[-length:] for parts in zip(*window, strict=True)))
        metric, step_state = schedule.sampler.adaptation.refit(self.metric, self.step_state, draws)
        window = (draws,) if self.done < last_end else ()  # The next window overlaps this one.
        return dataclasses.replace(self, window=window, metric=metric, step_state=step_state)


def run_chains(
    chains: Sequence[Chain], compiled: Sequence[CompiledSampler], schedule: Schedule, progress: bool | None
) -> list[Chain]:
    """Return the chains at the end of the schedule, or as they were when Ctrl-C was pressed."""
    chains = list(chains)
    bar = progress_bar(progress, "sample", len(chains) * schedule.total, "draw", sum(chain.done for chain in chains))
    pool = ThreadPoolExecutor(max(num_cores(), len(compiled)), "densor-chain")

    def advance(chain: Chain) -> Chain:
        with host_settings(compiled[0].x64):
            return chain.advance(compiled[chain.index % len(compiled)], schedule)

    def advance_to(stop: int, interrupted: threading.Event) -> None:
        running: set[Future[Chain]] = set()
        ready = chains
        while True:
            for chain in ready:
                if chain.done < stop and not interrupted.is_set():
                    running.add(pool.submit(advance, chain))
            if not running:
                return
            finished, running = wait(running, 0.2, FIRST_COMPLETED)
            ready = [future.result() for future in finished]
            for chain in ready:
                before, chains[chain.index] = chains[chain.index], chain
                if not bar.disable:
                    bar.set_postfix_str(_progress_text(chains, schedule), refresh=False)
                    bar.update(chain.done - before.done)

    try:
        with bar, deferred_interrupt() as interrupted:
            if schedule.restart_draw and any(chain.done < schedule.restart_draw for chain in chains):
                advance_to(schedule.restart_draw, interrupted)
                if all(chain.done == schedule.restart_draw for chain in chains):
                    chains[:] = _restart_negligible_chains(chains)
            advance_to(schedule.total, interrupted)
    except KeyboardInterrupt:  # A second Ctrl-C does not wait for the segments that are running.
        pass
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return chains


def _progress_text(chains: list[Chain], schedule: Schedule) -> str:
    step = np.median([float(chain.step_state.step_size) for chain in chains])
    phase = "warm-up, " if any(chain.done < schedule.num_warmup for chain in chains) else ""
    return f"{phase}step size={step:.2g}, divergences={sum(chain.divergences for chain in chains)}"


def _restart_negligible_chains(chains: Sequence[Chain]) -> list[Chain]:
    """Replace each chain that is in a mode of negligible mass by a copy of the best chain.

    The best chain is the one whose mode has the most mass, by the second of `_log_mass_estimates`.

    A chain that starts at a random point can land in a negligible mode and never leave it. A restarted chain keeps its
    own random numbers, so it soon becomes independent of the chain that it copied.
    """
    by_metric, by_step = np.array([_log_mass_estimates(chain) for chain in chains]).T
    best = int(np.argmax(by_step))
    # The lesser shortfall counts, so a chain is restarted only if both estimates call for it.
    deficits = np.minimum(by_metric[best] - by_metric, by_step[best] - by_step)
    return [
        dataclasses.replace(chains[best], index=chain.index, blocks=chain.blocks, restarted=True) if restart else chain
        for chain, restart in zip(chains, deficits > _RESTART_MARGIN + len(chains[0].metric.scale), strict=True)
    ]


def _log_mass_estimates(chain: Chain) -> tuple[float, float]:
    """Return two estimates of the log of the probability mass of the mode that a chain is in.

    Each takes the mass to be the median density of the chain's latest draws, times the volume of the mode. The metric
    is fitted to the mode's shape: it is stored as a matrix A for which A A^T approximates the mode's covariance. So the
    first estimate takes the volume to be det A, which is the product of the metric's `scale` and `1 + stretch`.

    That overrates a chain that is stuck on a narrow spike, because a chain that never moves cannot shrink its metric to
    fit. Such a chain does have a tiny step size, so the second estimate also multiplies the volume by the step size
    (its running average), once for each dimension.
    """
    log_probs = np.concatenate([draws.stat("log_prob") for draws in chain.window])
    log_volume = np.sum(np.log(chain.metric.scale), dtype=float) + np.sum(np.log1p(chain.metric.stretch), dtype=float)
    log_mass = np.median(log_probs) + log_volume
    return log_mass, log_mass + len(chain.metric.scale) * float(chain.step_state.log_average)
