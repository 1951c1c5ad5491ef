"""`fit`: check the arguments, and start or resume a run."""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from densor._common.arguments import as_count, as_key, check_callable
from densor._common.errors import TrainingError
from densor._common.jax_compat import is_traced, is_tracing
from densor._common.progress import progress_bar
from densor._common.pytrees import (
    in_native_byte_order,
    is_array,
    is_inexact,
    is_key,
    named_leaves,
    numbers_as_arrays,
    partition,
)
from densor.train import checkpoints, guard, nesting
from densor.train.data import Source, as_source, is_stream
from densor.train.devices import (
    first_of_any_process,
    from_all_processes,
    is_first_process,
    local_copy,
    make_mesh,
    own_settings,
    place,
    split_along,
    under_present_settings,
)
from densor.train.loop import Loop
from densor.train.result import FitResult
from densor.train.run import Run
from densor.train.step import AXIS, Carry, Trainer, trainable
from densor.train.storage import Storage


def fit(
    loss_fn: Callable[..., Any],
    model: Any,
    data: Any,
    optimizer: Any,
    *,
    key: Array,
    steps: int,
    batch_size: int | None = None,
    state: Any = None,
    has_aux: bool = False,
    max_consecutive_errors: int = 10,
    callback: Callable[[FitResult], Any] | None = None,
    callback_every: int = 100,
    devices: Sequence[Any] | int | None = None,
    checkpoint_dir: str | os.PathLike | None = None,
    checkpoint_every: int | None = None,
    progress: bool | None = None,
) -> FitResult:
    """Minimise a loss, with each batch shared among the devices and non-finite steps skipped.

    Args:
        loss_fn: `loss_fn(model, batch, key)` gives the batch's mean loss, or `(loss, metrics)` with `has_aux`. With
            `state` it is `loss_fn(model, state, batch, key)`, and gives that and the new state. It sees one device's
            share and key, and may use collectives over the axis "batch".
        model: Any pytree. Its floating-point arrays are trained.
        data: A pytree of arrays, a function of the step number, an iterator, or None.
        optimizer: An optax optimizer whose updates are shaped like the parameters.
        key: The source of the order of the rows, and of the keys of `loss_fn`.
        steps: The number of steps, counting skipped ones and those in a checkpoint.
        batch_size: The rows of `data`'s arrays in each step, over all devices. All of them by default.
        state: What `loss_fn` updates itself, such as batch statistics. It is averaged over the devices.
        has_aux: Whether `loss_fn` gives metrics, which are averaged over the devices.
        max_consecutive_errors: How many bad steps in a row to skip before raising `TrainingError`.
        callback: Called with the result so far, every `callback_every` steps and at the end. It may raise
            `StopIteration` to end the run.
        devices: A list of devices, or a number of them. All by default, in every process.
        checkpoint_dir: A local directory for checkpoints. If it holds one, the run goes on from there.
        checkpoint_every: The steps between checkpoints. By default, a tenth of the run or a minute if that is less.
        progress: Whether to show a bar. By default, in a terminal or a notebook.

    >>> import optax
    >>> def loss(w, x, key):
    ...     return jnp.mean((x - w) ** 2)
    >>> fit(loss, 0.0, jnp.arange(8.0), optax.sgd(0.5), key=jax.random.key(0), steps=3, devices=1)
    FitResult(3 steps, 0 skipped, loss 17.5 -> 5.25)
    """
    check_callable("loss_fn", loss_fn)
    nesting.refuse_if_nested(loss_fn, "fit")
    given = (model, key, state, None if is_stream(data) else data)
    if is_tracing() or any(map(is_traced, jax.tree.leaves(given))):
        raise TypeError("fit is a Python loop that compiles its own steps. Call it outside jit, grad and vmap.")
    if callback is not None:
        check_callable("callback", callback)
        callback = under_present_settings(callback)
    steps, callback_every = as_count("steps", steps), as_count("callback_every", callback_every, 1)
    checkpoint_every = None if checkpoint_every is None else as_count("checkpoint_every", checkpoint_every, 1)
    limit = as_count("max_consecutive_errors", max_consecutive_errors)
    mesh = make_mesh(devices, AXIS)
    if 1 < len({device.process_index for device in mesh.devices.flat}) < jax.process_count():
        raise ValueError("`devices` must be those of one process, or include some of every process.")
    with own_settings(), contextlib.ExitStack() as locks:
        source = as_source(data, batch_size, mesh)
        run = Run(_first_carry(model, state, optimizer, key))
        storage = None if checkpoint_dir is None else Storage(checkpoint_dir)
        if storage:
            _lock(locks, storage, steps, mesh)
            run = _resumed(storage, run, source, steps, mesh)
        run = run._replace(carry=jax.tree.map(lambda x: place(x, split_along(mesh, None)), run.carry))
        trainer = Trainer(loss_fn, optimizer, bool(has_aux), state is not None, min(limit, 2**31 - 1), mesh)
        bar = progress_bar(progress, "fit", steps, "step", run.step)
        return Loop(trainer, source, run, steps, callback, callback_every, storage, checkpoint_every, bar).finish()


def _settled(leaf: Any) -> Any:
    """An array that is tied to no devices and has the type that it will keep."""
    if not is_array(leaf):
        return leaf
    return local_copy(leaf) if is_key(leaf) else jax.device_put(in_native_byte_order(np.asarray(leaf)))


def _first_carry(model: Any, state: Any, optimizer: Any, key: Any) -> Carry:
    model = jax.tree.map(_settled, numbers_as_arrays(model))
    state = jax.tree.map(_settled, numbers_as_arrays(state, (int, float, complex)))
    parameters = [(name, x) for name, x in named_leaves("model", model) if is_inexact(x)]
    if not parameters:
        raise ValueError("`model` holds no floating-point array, so there is nothing to train. Write 0.0 for 0.")
    for name, x in parameters:
        if np.isnan(x).any():
            raise ValueError(f"`{name}` holds NaN before the first step.")
    inner = guard.as_optimizer("optimizer", optimizer).init(trainable(model))
    inner = jax.tree.map(lambda x: _settled(jnp.asarray(x)), inner)
    return Carry(partition(model), partition(state), guard.initial(inner), _settled(as_key(key)))


def _lock(locks: contextlib.ExitStack, storage: Storage, steps: int, mesh: Mesh) -> None:
    """Take the directory for this run, unless the run is finished and will only be read.

    Every process waits here for the one that writes, which may still be saving an earlier run, and shares its refusal.
    """
    refusal = None
    try:
        if is_first_process(mesh) and storage.latest_step() < steps:
            locks.enter_context(storage.locked())
    except TrainingError as error:
        refusal = error
    if error_anywhere := first_of_any_process(mesh, refusal):
        raise error_anywhere


def _resumed(storage: Storage, fresh: Run, source: Source, steps: int, mesh: Mesh) -> Run:
    folders = storage.folders()
    run = checkpoints.load(storage, folders[-1], fresh.carry) if folders else fresh
    found = from_all_processes(mesh, [run.step]).ravel()
    if len(set(found)) > 1:
        raise TrainingError(
            f"The processes found checkpoints of steps {found.tolist()}. `checkpoint_dir` must be one directory that "
            "all of them share."
        )
    if folders:
        checkpoints.check_data(folders[-1], run, source.fingerprint, steps)
    if run.step > steps:
        raise ValueError(
            f"`steps` is {steps}, but the checkpoint {folders[-1]} has done {run.step}. Ask for at least that many, "
            "or use another `checkpoint_dir`."
        )
    return run
