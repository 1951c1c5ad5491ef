"""A run between two steps: what is on the devices, and the history on the host."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from densor._common.pytrees import named_leaves
from densor.train.data import Fingerprint
from densor.train.devices import local_copy
from densor.train.result import FitResult
from densor.train.step import Carry, Record

_ROOT = "history.metrics"


class StoredMetrics(NamedTuple):
    """Metrics from a checkpoint by name, until the loss has shown what tree they form."""

    by_name: dict[str, np.ndarray]


class Run(NamedTuple):
    """Replaced as a whole, so that an interrupt never finds it half updated."""

    carry: Carry
    step: int = 0
    position: int = 0  # in the data
    history: tuple[Record, ...] = ()
    data: Fingerprint | None = None  # of the data that the steps were made with, if that is known

    def after(self, carry: Carry, records: Record, stride: int) -> "Run":
        history = [*self.with_metrics_like(records).history, records]
        while len(history) > 1 and len(history[-1].loss) >= len(history[-2].loss):  # merged like a binary counter
            history[-2:] = [_joined(history[-2:])]
        count = len(records.loss)
        return Run(carry, self.step + count, self.position + count * stride, tuple(history), self.data)

    def with_metrics_like(self, like: Record) -> "Run":
        """A metric that the steps so far did not have is NaN for them."""
        if not self.history or _form(self.history[-1]) == _form(like):
            return self
        old = self.records()
        known = (
            old.metrics.by_name if isinstance(old.metrics, StoredMetrics) else dict(named_leaves(_ROOT, old.metrics))
        )

        def find(name: str, leaf: Any) -> np.ndarray:
            shape = (self.step, *leaf.shape[1:])
            return known[name] if name in known and known[name].shape == shape else np.full(shape, np.nan, leaf.dtype)

        leaves = [find(*each) for each in named_leaves(_ROOT, like.metrics)]
        return self._replace(
            history=(old._replace(metrics=jax.tree.unflatten(jax.tree.structure(like.metrics), leaves)),)
        )

    def records(self) -> Record:
        return _joined(self.history) if self.history else Record(np.zeros(0, np.float32), None, np.zeros(0, bool))

    def result(self, interrupted: bool = False) -> FitResult:
        model, state, inner = jax.tree.map(local_copy, (*self.carry[:2], self.carry.guard.inner_state))
        return FitResult(model.combine(), state.combine(), inner, *self.records(), interrupted)


def _form(records: Record) -> Any:
    leaves, structure = jax.tree.flatten(records.metrics)
    return structure, [x.shape[1:] for x in leaves]


def _joined(parts: Sequence[Record]) -> Record:
    return jax.tree.map(lambda *x: np.concatenate(x), *parts)
