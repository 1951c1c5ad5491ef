"""The exceptions and the warning that densor raises."""

import sys
import warnings
from typing import Any


class DensorError(Exception):
    """The base of densor's errors."""


class ProgramError(DensorError):
    """A kernel's text, or the arguments given to it, were refused."""


class SolveError(DensorError):
    """A differential equation could not be solved, or its solution could not be differentiated."""


class SamplingError(DensorError):
    """A density cannot be sampled from the start that was given."""


class ParallelError(DensorError):
    """A parallel function was nested, or its arguments or results cannot be shared among the devices."""


class TrainingError(DensorError):
    """Training could not go on.

    Attributes:
        step: The step that failed, counted from 0, if one did.
        leaf: The name of the leaf that was not finite, if one was not.
        result: What `fit` would have returned for the steps so far.
    """

    def __init__(self, message: str, *, step: int | None = None, leaf: str | None = None, result: Any = None):
        super().__init__(message)
        self.step, self.leaf, self.result = step, leaf, result

    @property
    def model(self) -> Any:
        """The last good model, or None."""
        return getattr(self.result, "model", None)

    @property
    def state(self) -> Any:
        """The last good state, or None."""
        return getattr(self.result, "state", None)


class DensorWarning(UserWarning):
    """The category of densor's warnings."""


_LIBRARIES = ("contextlib", "densor", "equinox", "jax")


def warn(message: str) -> None:
    """A `DensorWarning` that points at the nearest caller outside densor and JAX."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, DensorWarning, stacklevel=level)
