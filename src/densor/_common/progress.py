"""Support for long loops on the host: a progress bar, and handlers that delay Ctrl-C and SIGTERM until a safe point.

A safe point is a place between two iterations where the loop can stop without losing its results so far.
"""

import contextlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import jax

from densor._common.arguments import check_choice

if TYPE_CHECKING:
    from tqdm import tqdm

# How long a loop is given, after SIGTERM, to reach a safe point before it is interrupted. Kubernetes and Slurm send
# SIGKILL after 30 s by default, and Docker after 10 s, so this leaves time to save a checkpoint.
_GRACE_SECONDS = 5.0


def progress_bar(progress: bool | None, name: str, total: int, unit: str, done: int = 0) -> "tqdm":
    """Return a tqdm bar that starts at `done` out of `total`, or a disabled one if no progress is to be shown.

    With `progress=None` the bar shows only in a terminal or a notebook. If JAX runs in several processes, only process
    0 then shows it.
    """
    check_choice("progress", progress, (None, True, False))
    if progress is None:
        interactive = "ipykernel" in sys.modules or getattr(sys.stderr, "isatty", bool)()
        progress = interactive and jax.process_index() == 0
    if not progress:
        from tqdm import tqdm as plain_tqdm  # `tqdm.auto` would look for notebook widgets, and might warn.

        return plain_tqdm(disable=True)
    from tqdm.auto import tqdm as auto_tqdm

    return auto_tqdm(desc=name, total=total, initial=done, unit=unit, dynamic_ncols=True)


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """Yield an event that the first Ctrl-C sets, so that a loop can stop at a safe point.

    A second Ctrl-C raises `KeyboardInterrupt` as usual. Outside the main thread, or if the program has its own handler
    of SIGINT, no handler is installed and the event is never set.
    """
    pressed = threading.Event()

    def handle(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        pressed.set()

    in_main = threading.current_thread() is threading.main_thread()
    takes_over = in_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if takes_over:
        signal.signal(signal.SIGINT, handle)
    try:
        yield pressed
    finally:
        if takes_over:
            signal.signal(signal.SIGINT, signal.default_int_handler)


@contextlib.contextmanager
def deferred_termination(stop: threading.Event, is_saving: Callable[[], bool]) -> Iterator[None]:
    """Make SIGTERM set `stop` at once, and end the process only when the `with` block is left.

    If the block is still running `_GRACE_SECONDS` after the signal, for example because it waits for data, a
    `KeyboardInterrupt` is raised in it, though never while `is_saving()` says that it is writing a checkpoint. Outside
    the main thread, or if the program has its own handler of SIGTERM, this context does nothing.
    """
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    received, overdue, finished = False, threading.Event(), threading.Event()
    owner = os.getpid()

    def repeat_signal() -> None:
        while not finished.wait(_GRACE_SECONDS):
            overdue.set()
            os.kill(owner, signal.SIGTERM)  # Only a signal can wake the main thread from a blocking call.

    def handle(*_: object) -> None:
        nonlocal received
        if os.getpid() != owner:  # A forked child, such as a data loader's worker, has inherited this handler.
            _terminate()
        if not received:
            received = True
            stop.set()
            threading.Thread(target=repeat_signal, daemon=True).start()
        elif overdue.is_set() and not finished.is_set() and not is_saving():
            overdue.clear()
            raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, handle)
    try:
        yield
    except Exception:
        if received:  # The process ends below, before any caller could report the exception.
            traceback.print_exc()
        raise
    finally:
        finished.set()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if received:
            _terminate()


def _terminate() -> None:
    """End the process as an unhandled SIGTERM would."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)
    # Linux ignores an unhandled SIGTERM in process 1 of a container, so that process is still running here. It exits
    # with the status that a shell reports for a process that SIGTERM has ended.
    raise SystemExit(128 + signal.SIGTERM)
