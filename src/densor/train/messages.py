"""What `fit` says."""

from pathlib import Path
from typing import Any

import numpy as np

from densor._common.errors import TrainingError
from densor._common.pytrees import is_inexact, named_leaves
from densor.train.run import Run
from densor.train.step import Record

_PUNCTUATION = "[].'"


def status(records: Record, skipped: int) -> str:
    """For the progress bar: means over the latest steps."""
    good = ~records.skipped
    scalars = [("loss", records.loss), *named_leaves("", records.metrics)]
    parts = [
        f"{name.strip(_PUNCTUATION) or 'metric'}={float(np.real(values[good]).mean()):.4g}"
        for name, values in scalars[:4]
        if values.ndim == 1 and good.any()
    ]
    return ", ".join(parts + [f"skipped={skipped}"] * bool(skipped))


def skipped(run: Run, dirty: str | None, cause: Exception | None) -> str:
    steps = np.flatnonzero(run.records().skipped)
    listed = ", ".join(map(str, steps[:5])) + ", ..." * (len(steps) > 5)
    return (
        f"{len(steps)} of {run.step} steps were skipped as not finite (step {listed}); `skipped` marks them. In the "
        f"last, `{run.carry.guard.bad_leaf}` was not finite. "
        f"{dirty or 'Check those batches, or lower the learning rate.'}{_latest(cause)}"
    )


def _latest(cause: Exception | None) -> str:
    return f"\nThe latest failure inside the loss: {cause}" if cause else ""


def reported_by_loss(error: Exception) -> str:
    """For a warning from inside the loss, or a failure there that no other message has named."""
    what = "The loss warned" if isinstance(error, Warning) else "Something failed inside the loss"
    return f"{what} in one or more steps. In the latest: {error}"


def gave_up(run: Run, dirty: str | None, cause: Exception | None) -> TrainingError:
    step, count, leaf = run.step - 1, int(run.carry.guard.notfinite_count), run.carry.guard.bad_leaf
    loss = float(run.records().loss[-1])
    kept = f"the model from before step {run.step - count}"
    return TrainingError(
        f"Training gave up at step {step}, after {count} bad steps in a row: `{leaf}` was not finite, and the loss was "
        f"{loss:.4g}.\n{dirty or _advice(loss, leaf, count == run.step)}\nThis error's `model` is {kept}."
        f"{_latest(cause)}",
        step=step,
        leaf=leaf,
        result=run.result(),
    )


def dirty_batch(batches: Any, number: int) -> str | None:
    """What is not finite in one of the batches of a call, if anything is. The last batch repeats."""
    for name, x in named_leaves("batch", batches):
        shares = (np.asarray(shard.data)[min(number, len(x) - 1)] for shard in x.addressable_shards)
        if is_inexact(x) and not all(np.isfinite(share).all() for share in shares):
            return f"`{name}` holds values that are not finite. Clean the data."
    return None


def _advice(loss: float, leaf: str, from_the_start: bool) -> str:
    if np.isfinite(loss) and leaf.startswith("gradient"):
        return "Look for sqrt, log or a norm at 0, or for a NaN in the branch that a `where` leaves out."
    if from_the_start:
        return "No step was good, so call `loss_fn` on the first model and one batch to find the cause."
    return "Lower the learning rate, or clip the gradients with optax.clip_by_global_norm."


def lost_contact(run: Run, error: BaseException) -> TrainingError:
    return TrainingError(
        f"Training stopped after {run.step} steps, probably because another process has died: "
        f"{str(error).splitlines()[0][:300]}\nStart all the processes again. With `checkpoint_dir` they resume.",
        step=run.step,
        result=run.result(),
    )


def maybe_other_data(run: Run, directory: Path) -> str:
    return (
        f"The {run.step} steps in the checkpoint in {directory} were made with other `data`, or with batches in "
        "another order, and the result builds on them. For a new run, use another `checkpoint_dir`."
    )
