"""Agreement among the processes of a run on several hosts.

Every process must make the same compiled calls in the same order, or some will wait for ever in a collective. So the
processes take each decision together through an all-gather, and before a process leaves the run, it sends the others an
*exit notice* in one more all-gather. With one process, nothing here communicates.
"""

import enum
import pickle
import re

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from densor._common.errors import TrainingError

# A message of `ProcessGroup` is a status and then this many numbers, the most that any caller sends. Shorter messages
# are padded, so that a process's exit notice matches whichever all-gather the others are blocked in.
_MESSAGE_LENGTH = 3


def is_first_process(mesh: Mesh) -> bool:
    """Return whether this process has the first device of `mesh`, and so writes the checkpoints."""
    return jax.process_index() == mesh.devices.flat[0].process_index


def gather_integers(mesh: Mesh, numbers: list[int]) -> np.ndarray:
    """Return an array with one row for each process, which holds the `numbers` that the process passed."""
    row = np.array(numbers, np.int32)
    return multihost_utils.process_allgather(row) if mesh.is_multi_process else row[None]


def error_of_any_process(mesh: Mesh, error: Exception | None) -> Exception | None:
    """Return this process's `error`, or else that of the first process that has one, or else None.

    This is a collective, so every process must call it.
    """
    if not mesh.is_multi_process:
        return error
    pickled = b"" if error is None else pickle.dumps(error)
    sizes = gather_integers(mesh, [len(pickled)])[:, 0]
    if not sizes.any():
        return None
    # An all-gather needs equal lengths, so the pickles are padded. `pickle.loads` ignores the padding.
    rows = multihost_utils.process_allgather(np.frombuffer(pickled.ljust(sizes.max()), np.uint8))
    return error or pickle.loads(rows[np.flatnonzero(sizes)[0]].tobytes())


class EarlyStop(Exception):
    """Ends a run early with no error. It is not `StopIteration`, which the user's own code may raise by mistake."""


class _Status(enum.IntEnum):
    """What a process says about itself at the start of each message."""

    RUNNING = 0
    STOPPED = 1
    FAILED = 2


class ProcessGroup:
    """The processes of one run of `fit`.

    `is_closed` becomes true when `all_gather` fails, or finds that another process has left. No process is then waiting
    for a further message from this one, so `leave` sends no exit notice.
    """

    def __init__(self, mesh: Mesh):
        self.mesh = mesh
        self.is_closed = False

    def all_gather(self, *numbers: int) -> np.ndarray:
        """Return one row for each of `numbers`, with its value in every process.

        Raise `EarlyStop` if another process has stopped, and `TrainingError` if one has failed.
        """
        self.is_closed = True  # It stays closed if anything below raises, including the exchange itself.
        statuses, *rows = self._exchange(_Status.RUNNING, *numbers)
        if statuses.max() == _Status.FAILED:
            raise TrainingError(f"Training stopped because process {statuses.argmax()} failed. Its output says why.")
        if statuses.max() == _Status.STOPPED:
            raise EarlyStop
        self.is_closed = False
        return np.array(rows[: len(numbers)])

    def leave(self, failed: bool) -> None:
        """Send an exit notice to the other processes, which would otherwise wait for this one in their next step."""
        try:
            if not self.is_closed:
                self._exchange(_Status.FAILED if failed else _Status.STOPPED)
        except Exception as error:
            if not self.is_lost_contact(error):  # If contact is lost, no process is left to tell.
                raise

    def is_lost_contact(self, error: BaseException) -> bool:
        """Return whether `error` is a failure on the devices, which probably means that another process has died.

        JAX reports such a failure as a `JaxRuntimeError`, or, if the compiled function has run before, as a
        `ValueError` whose message starts with a status code.
        """
        has_code = type(error) is ValueError and re.match(r"(UNKNOWN|INTERNAL|UNAVAILABLE|ABORTED): ", str(error))
        return self.mesh.is_multi_process and bool(has_code or isinstance(error, jax.errors.JaxRuntimeError))

    def _exchange(self, status: _Status, *numbers: int) -> np.ndarray:
        """Send one message, and return every process's message as a column. Row 0 holds the statuses."""
        padding = [0] * (_MESSAGE_LENGTH - len(numbers))
        return gather_integers(self.mesh, [status, *numbers, *padding]).T
