"""Many steps of `fit` in one compiled call.

A small model's step keeps the old values beside the new and chooses. For a large one that is a third of all the memory
traffic, so it is updated in place instead, and after a bad step the good ones since the start of the call run again.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from densor._common.arguments import call_cached
from densor._common.control_flow import row, with_row
from densor._common.pytrees import is_inexact
from densor._common.raising import Collector, Failure
from densor.train.step import AXIS, MOST_STEPS, Carry, Record, Trainer

_LARGE = 1 << 17  # parameters, from where they and their optimizer's state outgrow the cache


class _Progress(NamedTuple):
    carry: Carry
    records: Record
    end: Array


def _run(trainer: Trainer, carry: Carry, batches: Any, first: Array, start: Array, stop: Array) -> _Progress:
    """Steps from `first + start` to `first + stop`, or to one that needs the host. The last batch repeats."""
    step = jax.jit(trainer.step)  # traced once, for its shapes and for the loop
    stream = jax.random.fold_in(carry.key, lax.axis_index(AXIS))
    keys = jax.vmap(jax.random.fold_in, (None, 0))(stream, first + jnp.arange(MOST_STEPS, dtype=first.dtype))

    def inputs(n: Array) -> Any:
        return jax.tree.map(lambda x: row(x, n), (batches, keys))

    def going(progress: _Progress) -> Array:
        guard = progress.carry.guard
        intact = guard.last_finite | (progress.end == start) | (not trainer.in_place)
        return (progress.end < stop) & intact & (guard.notfinite_count <= trainer.max_consecutive_errors)

    def advance(progress: _Progress) -> _Progress:
        carry, records, n = progress
        carry, record = step(carry, *inputs(n))
        records = jax.tree.map(lambda xs, x: with_row(xs, n, x), records, record)
        return _Progress(carry, records, n + 1)

    _, record = step.eval_shape(carry, *inputs(start))
    records = jax.tree.map(lambda x: jnp.zeros((MOST_STEPS, *x.shape), x.dtype), record)
    return lax.while_loop(going, advance, _Progress(carry, records, start))


@functools.lru_cache(maxsize=4)  # bounded, because a loss may hold on to its data
def _compile(trainer: Trainer) -> tuple[Any, Collector]:
    def run(*args: Any) -> _Progress:
        return _run(trainer, *args)

    whole = PartitionSpec()
    specs = (whole, PartitionSpec(None, AXIS), whole, whole, whole)
    mapped = jax.shard_map(run, mesh=trainer.mesh, in_specs=specs, out_specs=whole, check_vma=False)
    return jax.jit(mapped), Collector(keep="latest")


def _suits_in_place(carry: Carry) -> bool:
    arrays = (np.asarray(x) for x in jax.tree.leaves(carry) if is_inexact(x) and x.ndim)
    return sum(x.size for x in carry.model.leaves) >= _LARGE and all(np.isfinite(x).all() for x in arrays)


class Steps:
    """The compiled steps of a run that starts from `carry`.

    Attributes:
        failures: The latest failure of each check inside the loss, such as a solve's, with the most recent last.
    """

    def __init__(self, trainer: Trainer, carry: Carry):
        self.trainer = dataclasses.replace(trainer, in_place=_suits_in_place(carry))
        self.compiled, self.collector = call_cached(_compile, self.trainer)
        self.failures: dict[Hashable, Failure] = {}

    def record_types(self, carry: Carry, batches: Any) -> Record:
        return self.compiled.eval_shape(carry, batches, np.uint32(0), np.int32(0), np.int32(0)).records

    def run(
        self, carry: Carry, batches: Any, first: int, count: int, meanwhile: Callable[[], None]
    ) -> tuple[Carry, Record]:
        """The carry after `count` steps, or after the one at which the guard gave up, and their records."""
        launch = functools.partial(self._launch, batches, first)
        start, parts = 0, []
        found = launch(carry, start, count)
        meanwhile()
        while True:
            found = self._repaired(launch, carry, start, found)
            carry, end = found.carry, int(found.end)
            parts.append(jax.tree.map(functools.partial(_rows, start=start, end=end), found.records))
            if end == count or int(carry.guard.notfinite_count) > self.trainer.max_consecutive_errors:
                return carry, jax.tree.map(lambda *x: np.concatenate(x), *parts)
            start, found = end, launch(carry, end, count)

    def _launch(self, batches: Any, first: int, carry: Carry, start: int, stop: int) -> _Progress:
        with self.collector.collecting() as failures:
            found = self.compiled(carry, batches, np.uint32(first), np.int32(start), np.int32(stop))
            if self.collector.has_checks:
                jax.block_until_ready(found)
        self.failures = {check: x for check, x in self.failures.items() if check not in failures} | failures
        return found

    def _repaired(self, launch: Callable[..., _Progress], before: Carry, start: int, found: _Progress) -> _Progress:
        """`found`, with the arrays from before its last step if that spoiled them."""
        if not self.trainer.in_place or found.carry.guard.last_finite:
            return found
        good = int(found.end) - 1
        if good > start:
            again = launch(before, start, good)
            if not again.carry.guard.last_finite:  # a GPU need not round alike twice
                return self._repaired(launch, before, start, again)
            before = again.carry
        guard = found.carry.guard._replace(inner_state=before.guard.inner_state)
        return found._replace(carry=before._replace(guard=guard))


def _rows(array: Array, start: int, end: int) -> np.ndarray:
    return np.asarray(array)[start:end]
