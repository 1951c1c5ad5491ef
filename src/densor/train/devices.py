"""The mesh of devices, and putting arrays on it from one process or several."""

import contextlib
import pickle
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from densor.arguments import as_devices, default_devices
from densor.jax_compat import is_tracing
from densor.raising import DEFERRING
from densor.trees import is_key


def make_mesh(devices: Any, axis_name: Hashable) -> Mesh:
    """`devices` is None for all, a number of them, or a sequence."""
    chosen = default_devices() if devices is None else as_devices(devices)
    return Mesh(np.array(chosen)[:, None], (axis_name, DEFERRING))


def apart_from_any_mesh() -> contextlib.AbstractContextManager:
    """Sets aside a mesh that the user has set, which would clash with ours. Under `jit` that cannot be done."""
    return contextlib.nullcontext() if jax.sharding.get_abstract_mesh().empty or is_tracing() else jax.set_mesh(None)


def split_along(mesh: Mesh, axis: int | None) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, mesh.axis_names[0]))


def place(array: Any, sharding: NamedSharding) -> Array:
    """`array` on the mesh. With several processes, each has all of it and contributes its own devices' share."""
    if sharding.is_fully_addressable or not getattr(array, "is_fully_addressable", True):
        return jax.device_put(array, sharding)
    if is_key(array):
        return jax.random.wrap_key_data(place(jax.random.key_data(array), sharding), impl=jax.random.key_impl(array))
    return jax.make_array_from_callback(np.shape(array), sharding, np.asarray(array).__getitem__)


def local_copy(array: Array) -> Array:
    """A replicated array as an ordinary one, which is tied to no device and mixes with any other."""
    if is_key(array):
        return jax.random.wrap_key_data(local_copy(jax.random.key_data(array)), impl=jax.random.key_impl(array))
    return jax.device_put(np.asarray(array))


def own_stream(keys: Array, axis_name: Hashable) -> Array:
    """An array of keys, each folded with the index of this device."""
    fold = jax.vmap(jax.random.fold_in, (0, None))
    return fold(keys.reshape(-1), jax.lax.axis_index(axis_name)).reshape(keys.shape)


def from_all_processes(mesh: Mesh, numbers: list[int]) -> np.ndarray:
    """One row of `numbers` from each process."""
    row = np.array(numbers, np.int32)
    return multihost_utils.process_allgather(row) if mesh.is_multi_process else row[None]


def first_of_any_process(mesh: Mesh, error: Exception | None) -> Exception | None:
    """The `error` of the first process that has one. A process that has its own keeps it."""
    if not mesh.is_multi_process:
        return error
    pickled = b"" if error is None else pickle.dumps(error)
    sizes = from_all_processes(mesh, [len(pickled)])[:, 0]
    if not sizes.any():
        return None
    rows = multihost_utils.process_allgather(np.frombuffer(pickled.ljust(sizes.max()), np.uint8))
    return error or pickle.loads(rows[np.flatnonzero(sizes)[0]].tobytes())
