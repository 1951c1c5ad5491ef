"""What `fit` returns."""

import dataclasses
from typing import Any

import numpy as np

from densor._common import printing


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class FitResult:
    """A run of `fit`, or its part so far.

    Attributes:
        model, state, opt_state: As they were after the last step that was not skipped.
        losses: The loss of each step, before its update.
        metrics: The metrics, with the step as their first axis. None without `has_aux`.
        skipped: Whether each step was skipped.
        interrupted: Whether Ctrl-C ended the run.
    """

    model: Any
    state: Any
    opt_state: Any
    losses: np.ndarray
    metrics: Any
    skipped: np.ndarray
    interrupted: bool = False

    @property
    def step(self) -> int:
        """The number of steps done, skipped ones included."""
        return len(self.losses)

    def __repr__(self) -> str:
        good = self.losses[~self.skipped]
        loss = f"loss {float(good[0]):.4g} -> {float(good[-1]):.4g}" if len(good) else ""
        steps, skipped = printing.counted(self.step, "step"), f"{self.skipped.sum()} skipped"
        return printing.one_line(self, steps, skipped, loss, "interrupted" * self.interrupted)
