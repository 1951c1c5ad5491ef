"""Running chains at once: one thread for each core or device, and the chains take turns."""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

import numpy as np

from densor._common.progress import deferred_interrupt, progress_bar
from densor.mcmc import strays
from densor.mcmc.chain import Chain
from densor.mcmc.compiled import Compiled, on_host
from densor.mcmc.schedule import Schedule


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run(
    chains: Sequence[Chain], compiled: Sequence[Compiled], schedule: Schedule, progress: bool | None
) -> list[Chain]:
    """The chains at the end of the schedule, or where Ctrl-C found them."""
    chains = list(chains)
    bar = progress_bar(progress, "sample", len(chains) * schedule.total, "draw", sum(chain.done for chain in chains))
    pool = ThreadPoolExecutor(max(cores(), len(compiled)), "densor-chain")

    def advance(chain: Chain) -> Chain:
        with on_host(compiled[0].x64):
            return chain.advance(compiled[chain.index % len(compiled)], schedule)

    def advance_to(stop: int, pressed: threading.Event) -> None:
        running: set[Future[Chain]] = set()
        ready = chains
        while True:
            for chain in ready:
                if chain.done < stop and not pressed.is_set():
                    running.add(pool.submit(advance, chain))
            if not running:
                return
            finished, running = wait(running, 0.2, FIRST_COMPLETED)
            ready = [future.result() for future in finished]
            for chain in ready:
                before, chains[chain.index] = chains[chain.index], chain
                if not bar.disable:
                    bar.set_postfix_str(_status(chains, schedule), refresh=False)
                    bar.update(chain.done - before.done)

    try:
        with bar, deferred_interrupt() as pressed:
            if schedule.meeting and any(chain.done < schedule.meeting for chain in chains):
                advance_to(schedule.meeting, pressed)
                if all(chain.done == schedule.meeting for chain in chains):
                    chains[:] = strays.gathered(chains)
            advance_to(schedule.total, pressed)
    except KeyboardInterrupt:
        pass
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return chains


def _status(chains: list[Chain], schedule: Schedule) -> str:
    step = np.median([float(chain.tuning.step_size) for chain in chains])
    warming = "warm-up, " * any(chain.done < schedule.num_warmup for chain in chains)
    return f"{warming}step size={step:.2g}, divergences={sum(chain.divergences for chain in chains)}"
