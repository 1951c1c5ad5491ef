"""A run as a checkpoint, and back.

The arrays are numbered in the order of the notes' "leaves", which give each one's name and type. The history's arrays
follow them. Everything is whole, so the number of devices does not matter.

Format version 2 added the note "data", the fingerprint of the data. A checkpoint of version 1 has none, so it is
resumed with whatever data it is given.
"""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from densor._common.errors import TrainingError, warn
from densor._common.pytrees import is_key, named_leaves
from densor.train.data import Fingerprint
from densor.train.run import Run, StoredMetrics
from densor.train.step import Carry, Record
from densor.train.storage import Storage


def _leaves(carry: Carry) -> list[tuple[str, Any]]:
    """In the order of `jax.tree.leaves`."""
    names = [*carry.model.names("model"), *carry.state.names("state")]
    names += [name.replace("guard.inner_state", "opt_state") for name, _ in named_leaves("guard", carry.guard)]
    return list(zip([*names, "key"], jax.tree.leaves(carry), strict=True))


def _types(carry: Carry) -> list[list[str]]:
    return [[name, f"{x.dtype}{list(x.shape)}"] for name, x in _leaves(carry)]


def _functions(carry: Carry) -> dict[str, str]:
    """Those among the model's leaves, such as its activations."""
    leaves = named_leaves("model", carry.model.combine())
    return {name: x.__name__ for name, x in leaves if callable(x) and hasattr(x, "__name__")}


def _on_host(leaf: Any) -> np.ndarray:
    return np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)


def save(storage: Storage, run: Run) -> None:
    history = named_leaves("history", run.records())
    arrays = [_on_host(x) for _, x in (*_leaves(run.carry), *history)]
    notes = {
        "step": run.step,
        "position": run.position,
        "data": run.data and run.data._asdict(),
        "leaves": _types(run.carry),
        "functions": _functions(run.carry),
        "history": [name for name, _ in history],
        "empty": {str(n): [x.shape, x.dtype.name] for n, x in enumerate(arrays) if not x.size},  # Orbax refuses them
    }
    storage.write(run.step, {str(n): x for n, x in enumerate(arrays) if x.size}, notes)


def load(storage: Storage, folder: Path, fresh: Carry) -> Run:
    """The run in `folder`, on the host. `fresh` is how a new run would start."""
    notes = storage.notes(folder)
    _check_model(folder, notes, fresh)
    found = {**storage.arrays(folder), **{n: np.zeros(shape, jnp.dtype(x)) for n, (shape, x) in notes["empty"].items()}}
    arrays = [np.asarray(found[str(n)]) for n in range(len(found))]
    stored = dict(zip([name for name, _ in notes["leaves"]] + notes["history"], arrays, strict=True))
    leaves = [
        jax.random.wrap_key_data(stored[name], impl=jax.random.key_impl(like)) if is_key(like) else stored[name]
        for name, like in _leaves(fresh)
    ]
    carry = jax.tree.unflatten(jax.tree.structure(fresh), leaves)
    if not np.array_equal(_on_host(carry.key), _on_host(fresh.key)):
        warn(f"The checkpoint {folder} was made with another `key`, and the run goes on with that one.")
    metrics = {name: stored[name] for name in notes["history"] if name.startswith("history.metrics")}
    history = Record(stored["history.loss"], StoredMetrics(metrics) if metrics else None, stored["history.skipped"])
    data = Fingerprint(**notes["data"]) if notes.get("data") else None
    return Run(carry, notes["step"], notes["position"], (history,), data)


def check_data(folder: Path, run: Run, data: Fingerprint | None, steps: int) -> None:
    """Refuse to resume `run` with other arrays than those that it was trained on.

    There are two exceptions, which get a warning in the loop instead. A stream may be random, so another first batch
    proves nothing. And a run that skipped steps may go on with data that has been cleaned, as its warning advised.
    """
    if not (run.data and data) or run.data == data or {run.data.of, data.of} != {"arrays"}:
        return
    if run.step < steps and run.records().skipped.any():
        return
    raise TrainingError(
        f"The checkpoint {folder} belongs to a run on other `data`. It was left as it is.\nUse another "
        "`checkpoint_dir` for this run. To start it from the model in that checkpoint, pass this error's `model`.",
        result=dataclasses.replace(run.result(), metrics=None),
    )


def _check_model(folder: Path, notes: dict[str, Any], fresh: Carry) -> None:
    there, here = dict(notes["leaves"]), dict(_types(fresh))
    for name, function in _functions(fresh).items():
        there[name], here[name] = notes["functions"].get(name, function), function
    for name in {**here, **there}:
        if there.get(name) != here.get(name):
            kind = "optimizer" if name.startswith("opt_state") else "model"
            raise TrainingError(
                f"The checkpoint {folder} belongs to another {kind}: `{name}` is {there.get(name, 'absent')} there and "
                f"{here.get(name, 'absent')} here. It was left as it is.\nUse another `checkpoint_dir` for this run."
            )
