"""The host's part of `fit`: feed the devices, and between their calls report, save, and decide whether to go on."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from densor._common.errors import TrainingError, warn
from densor._common.progress import deferred_interrupt, deferred_termination
from densor.train import checkpoints, messages
from densor.train.calls import Steps
from densor.train.data import Chunk, Source
from densor.train.devices import is_first_process
from densor.train.result import FitResult
from densor.train.run import Run, StoredMetrics
from densor.train.step import MOST_STEPS, Trainer
from densor.train.storage import Storage
from densor.train.team import Stopped, Team

_SECONDS_PER_CALL = 0.25  # bounds the wait for Ctrl-C and for the bar
_SECONDS_PER_CHECKPOINT = 60


@dataclasses.dataclass
class Loop:
    trainer: Trainer
    source: Source
    run: Run
    steps: int
    callback: Callable[[FitResult], Any] | None
    callback_every: int
    storage: Storage | None
    checkpoint_every: int | None
    bar: Any

    def __post_init__(self) -> None:
        self.compiled = Steps(self.trainer, self.run.carry)
        self.team = Team(self.trainer.mesh)
        self.length = 1  # of the next chunk
        self.ahead: Chunk | None = None
        self.cause: Exception | None = None  # the latest failure inside the loss when a step was last skipped
        self.dirty: str | None = None  # what was wrong with the batch of the latest skipped step
        self.pressed = threading.Event()  # by Ctrl-C
        self.terminated = threading.Event()  # by SIGTERM
        self.saving = False
        self.saved_step, self.saved_time = self.run.step, time.monotonic()
        self.skipped = int(self.run.records().skipped.sum())
        self.save_interval = self.checkpoint_every or -(-self.steps // 10)

    def finish(self) -> FitResult:
        """Run the remaining steps. A SIGTERM waits until they are saved, if there is somewhere to save them."""
        deferred = deferred_termination(self.terminated, lambda: self.saving)
        with deferred if self.storage else contextlib.nullcontext():
            return self._train_and_save()

    def _train_and_save(self) -> FitResult:
        interrupted, first = False, self.run.step
        try:
            with self.bar, deferred_interrupt() as self.pressed:
                self._train()
        except KeyboardInterrupt:
            interrupted = True
        except Stopped:
            pass
        except (Exception, SystemExit) as error:  # The second may come from the program's own handler of SIGTERM.
            self._save_despite(error)
            raise
        try:
            self._save_last()
        finally:
            if not interrupted:  # which they are all at once, or by a second Ctrl-C that must not wait
                self.team.leave(failed=False)
        if interrupted:
            warn(f"Training was interrupted after {self.run.step} of {self.steps} steps. The result holds them.")
        if self.run.records().skipped[first:].any():
            warn(messages.skipped(self.run, self.dirty, self.cause))
        for failure in self.compiled.failures.values():
            if failure.error is not self.cause:
                warn(messages.reported_by_loss(failure.error))
        return self.run.result(interrupted)

    def _train(self) -> None:
        if self.run.step == self.steps:
            self._inspect_finished_run()
            return
        self.source.seek(self.run.step, self.run.position, self.run.carry.key)
        while self.run.step < self.steps:
            self._one_call()

    def _inspect_finished_run(self) -> None:
        """Read the first batch if it is needed to recognise the data, or to learn what tree the metrics form."""
        run = self.run
        has_stored_metrics = isinstance(run.records().metrics, StoredMetrics)
        if has_stored_metrics or (run.data and not self.source.fingerprint):
            self.source.seek(0, 0, run.carry.key)
            chunk = self._take(1)
            self._recognise_data()
            if has_stored_metrics and chunk.count:
                self.run = run.with_metrics_like(self.compiled.record_types(run.carry, chunk.batches))

    def _recognise_data(self) -> None:
        """Note the fingerprint of the data once it is known, and warn if the steps so far had another."""
        if not self.storage or self.source.fingerprint in (None, self.run.data):
            return
        if self.run.data:
            warn(messages.maybe_other_data(self.run, self.storage.directory))
        self.run = self.run._replace(data=self.source.fingerprint)

    def _one_call(self) -> None:
        start = time.monotonic()
        chunk, self.ahead = self.ahead or self._take(self._until_pause(self.run.step)), None
        self._recognise_data()
        # The data may have ended or failed early in one process only.
        chunk = dataclasses.replace(chunk, count=int(self.team.share(chunk.count).min()))
        if chunk.count:
            self._run_steps(chunk)
        if isinstance(chunk.error, StopIteration):
            self._ran_out()
        if chunk.error:
            raise chunk.error
        now = time.monotonic()
        fitting = int(chunk.count * _SECONDS_PER_CALL / max(now - start, 1e-6))
        overdue = self.checkpoint_every is None and now - self.saved_time > _SECONDS_PER_CHECKPOINT
        lengths, saves, presses = self.team.share(min(fitting, MOST_STEPS), overdue, self._must_stop())
        self.length = max(int(lengths.min()), 1)
        if saves.any() or self.run.step % self.save_interval == 0:
            self._save()
        if presses.any() and self.run.step < self.steps:
            raise KeyboardInterrupt
        if self.callback and (self.run.step % self.callback_every == 0 or self.run.step == self.steps):
            result = self.run.result()
            try:
                self.callback(result)
            except StopIteration:  # Only here is it a request to stop. From the loss or the optimizer it is an error.
                raise Stopped from None

    def _must_stop(self) -> bool:
        return self.pressed.is_set() or self.terminated.is_set()

    def _take(self, count: int) -> Chunk:
        hurried = (lambda: False) if self.trainer.mesh.is_multi_process else self._must_stop
        return self.source.take(min(count, self.length), hurried)

    def _intervals(self) -> list[int]:
        return [self.steps, *[self.callback_every] * bool(self.callback), *[self.save_interval] * bool(self.storage)]

    def _until_pause(self, step: int) -> int:
        return min(interval - step % interval for interval in self._intervals())

    def _read_ahead(self, chunk: Chunk) -> None:
        """The next batches are made while the devices work, but not before a callback that might change them."""
        end = self.run.step + chunk.count
        if not chunk.error and not self._must_stop() and all(end % interval for interval in self._intervals()):
            self.ahead = self._take(self._until_pause(end))

    def _run_steps(self, chunk: Chunk) -> None:
        carry, records = self.compiled.run(
            self.run.carry, chunk.batches, self.run.step, chunk.count, lambda: self._read_ahead(chunk)
        )
        count = len(records.loss)
        self.run = self.run.after(carry, records, self.source.stride)
        self.skipped += int(records.skipped.sum())
        self.bar.set_postfix_str(messages.status(records, self.skipped), refresh=False)
        self.bar.update(count)
        if records.skipped.any():
            self.dirty = messages.dirty_batch(chunk.batches, int(np.flatnonzero(records.skipped)[-1]))
            errors = [error for error, _ in self.compiled.failures.values() if not isinstance(error, Warning)]
            self.cause = errors[-1] if errors else None
        if self._gave_up():
            raise messages.gave_up(self.run, self.dirty, self.cause)

    def _gave_up(self) -> bool:
        return int(self.run.carry.guard.notfinite_count) > self.trainer.max_consecutive_errors

    def _ran_out(self) -> NoReturn:
        if not self.run.step:
            raise ValueError("`data` gave no batch. An iterator can be used only once.") from None
        warn(f"`data` ran out after {self.run.step} of {self.steps} steps, so training ended there.")
        raise Stopped

    def _save(self) -> None:
        if self.storage and self.run.step > self.saved_step and not self._gave_up():
            self.saved_step = self.run.step
            if is_first_process(self.trainer.mesh):
                self.saving = True
                try:
                    checkpoints.save(self.storage, self.run)
                finally:
                    self.saving = False
            self.saved_time = time.monotonic()

    def _save_last(self) -> None:
        try:
            self._save()
        except Exception as error:  # a full disk must not cost the run
            self._attach_result(error)
            raise

    def _save_despite(self, error: BaseException) -> None:
        """Keep the steps that were done before `error`, on the disk and on the error."""
        lost_contact = self.team.lost_contact(error)
        try:
            self._save_last()
        finally:
            if not lost_contact:
                self.team.leave(failed=True)
        if lost_contact:
            raise messages.lost_contact(self.run, error) from error
        self._attach_result(error)

    def _attach_result(self, error: BaseException) -> None:
        if self.run.step and not (isinstance(error, TrainingError) and error.result):
            error.result = self.run.result()  # type: ignore[attr-defined]
            error.add_note(f"fit had done {self.run.step} steps. This error's `result` holds them.")
