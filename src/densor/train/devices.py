"""The mesh of devices, and putting arrays on it from one process or several."""

import contextlib
import pickle
from collections.abc import Callable, Hashable, Iterator
from typing import Any, cast

import jax
import numpy as np
from jax import Array
from jax.experimental import multihost_utils
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from densor._common.arguments import as_devices, default_devices
from densor._common.jax_compat import concrete_mesh, is_traced, is_tracing, without_mesh
from densor._common.pytrees import is_key
from densor._common.raising import DEFERRING


def make_mesh(devices: Any, axis_name: Hashable) -> Mesh:
    """`devices` is None for all, a number of them, or a sequence."""
    chosen = default_devices() if devices is None else as_devices(devices)
    return Mesh(np.array(chosen)[:, None], (axis_name, DEFERRING))


@contextlib.contextmanager
def own_settings() -> Iterator[None]:
    """Set aside those of the user's JAX settings under which `fit` and `Parallel` could not do their own work.

    They have their own mesh. Moving data to the devices and results back is their job, so no transfer guard applies.
    They always compile, because under `disable_jit` JAX shares the code of each operation, and so its callbacks,
    between all calls of `shard_map`.
    """
    with without_mesh(), jax.disable_jit(False), jax.transfer_guard("allow"):
        yield


def under_present_settings(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`function`, made to keep the present transfer guards and `disable_jit` when it is called under `own_settings`."""
    names = ["disable_jit", *(f"transfer_guard_{x}" for x in ("host_to_device", "device_to_device", "device_to_host"))]
    values = {name: getattr(jax.config, f"jax_{name}") for name in names}

    def call(argument: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for name, value in values.items():
                stack.enter_context(getattr(jax, name)(value))
            return function(argument)

    return call


def is_first_process(mesh: Mesh) -> bool:
    """Whether this process has the first device of `mesh`, and so writes the checkpoints."""
    return jax.process_index() == mesh.devices.flat[0].process_index


def split_along(mesh: Mesh, axis: int | None) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, mesh.axis_names[0]))


def place(array: Any, sharding: NamedSharding) -> Array:
    """`array` on the mesh. With several processes, each has all of it and contributes its own devices' share."""
    if sharding.is_fully_addressable or not getattr(array, "is_fully_addressable", True):
        return jax.device_put(array, sharding)
    if is_key(array):
        return jax.random.wrap_key_data(place(jax.random.key_data(array), sharding), impl=jax.random.key_impl(array))
    return jax.make_array_from_callback(np.shape(array), sharding, np.asarray(array).__getitem__)


def mesh_in_use(tree: Any) -> Mesh | AbstractMesh | None:
    """The mesh that the user has set, or else a mesh with explicit axes that an array of `tree` is on.

    It is abstract where JAX does not say which devices it has, as under `jit`.
    """
    if not jax.sharding.get_abstract_mesh().empty:
        return jax.sharding.get_abstract_mesh() if is_tracing() or concrete_mesh().empty else concrete_mesh()
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, Array) and jax.typeof(leaf).sharding.mesh.explicit_axes:
            sharding = jax.typeof(leaf).sharding if is_traced(leaf) else leaf.sharding
            return cast(NamedSharding, sharding).mesh
    return None


def replicated_on(mesh: Mesh | AbstractMesh, array: Array) -> Array:
    move = jax.device_put if isinstance(mesh, Mesh) else jax.sharding.reshard
    return move(array, NamedSharding(mesh, PartitionSpec()))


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
