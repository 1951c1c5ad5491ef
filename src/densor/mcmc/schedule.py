"""Which draws come next, for the driver on the host and the traced one alike."""

import dataclasses
import functools

from densor.mcmc import noise
from densor.mcmc.nuts import NUTS
from densor.mcmc.program import Order, Program

_EARLY = ((12, 31), (40, 63), (100, 255))  # for a window that ends by this draw, the most steps


@dataclasses.dataclass(frozen=True)
class Schedule:
    program: Program
    num_warmup: int
    num_draws: int
    thin: int
    dispersed: bool

    @property
    def total(self) -> int:
        return self.num_warmup + self.num_draws * self.thin

    @functools.cached_property
    def windows(self) -> dict[int, int]:
        return self.program.adaptation.windows(self.num_warmup)

    @functools.cached_property
    def meeting(self) -> int | None:
        """The draw at which the chains wait for each other and strays are restarted: the last window's start."""
        ends = list(self.windows)
        return ends[-2] if self.dispersed and self.num_warmup >= 100 and ends else None

    @functools.cached_property
    def length(self) -> int:
        return noise.block_length(self.program.space.size)

    def order(self, first: int, most: int) -> Order:
        """As many draws from `first` as one call can make, and at most `most`."""
        window_end = min((end for end in self.windows if end > first), default=self.total)
        stop = min(first + most, window_end, self.total, (first // self.length + 1) * self.length)
        return Order(first, stop - first, self.num_warmup, self._limit(window_end))

    def _limit(self, window_end: int) -> int:
        """Long trajectories are wasted on an early metric, which a few short ones improve just as well."""
        kernel = self.program.kernel
        early = isinstance(kernel, NUTS) and window_end < max(self.windows, default=0)
        return min([kernel.most_steps, *(steps for before, steps in _EARLY if early and window_end <= before)])
