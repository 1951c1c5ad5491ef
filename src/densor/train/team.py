"""The processes of a run. They must make the same calls, so they decide together, and none leaves unannounced."""

import enum
import re

import jax
import numpy as np
from jax.sharding import Mesh

from densor._common.errors import TrainingError
from densor.train.devices import from_all_processes

_MOST_NUMBERS = 3  # all messages have one size, so that a farewell answers whichever the others wait for


class Stopped(Exception):
    """Ends a run early with no error. It is not `StopIteration`, which the user's own code may raise by mistake."""


class _Plan(enum.IntEnum):
    STAY = 0
    STOP = 1
    FAIL = 2


class Team:
    def __init__(self, mesh: Mesh):
        self.mesh, self.parted = mesh, False

    def share(self, *numbers: int) -> np.ndarray:
        """Each of `numbers`, from every process. Raises `Stopped` or `TrainingError` if one has left."""
        self.parted = True  # also if the exchange fails
        plans, *columns = self._exchange(_Plan.STAY, *numbers)
        if plans.max() == _Plan.FAIL:
            raise TrainingError(f"Training stopped because process {plans.argmax()} failed. Its output says why.")
        if plans.max() == _Plan.STOP:
            raise Stopped
        self.parted = False
        return np.array(columns[: len(numbers)])

    def leave(self, failed: bool) -> None:
        """Tell the others, who would otherwise wait for this process in their next step."""
        try:
            if not self.parted:
                self._exchange(_Plan.FAIL if failed else _Plan.STOP)
        except Exception as error:
            if not self.lost_contact(error):  # then there is no one left to tell
                raise

    def lost_contact(self, error: BaseException) -> bool:
        """Whether `error` is a failure on the devices. For a function that has run before, JAX gives a ValueError."""
        has_status = type(error) is ValueError and re.match(r"(UNKNOWN|INTERNAL|UNAVAILABLE|ABORTED): ", str(error))
        return self.mesh.is_multi_process and bool(has_status or isinstance(error, jax.errors.JaxRuntimeError))

    def _exchange(self, plan: _Plan, *numbers: int) -> np.ndarray:
        return from_all_processes(self.mesh, [plan, *numbers, *[0] * (_MOST_NUMBERS - len(numbers))]).T
