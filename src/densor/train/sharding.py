"""The device mesh of `fit` and `Parallel`, and how arrays get onto it and off it.

An array on the mesh is either *replicated*, so that every device has all of it, or *split* along one axis, so that each
device has one *shard*, an equal slice. This file also checks that a batch can be split in that way.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import jax
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from densor._common.arguments import as_devices, default_devices
from densor._common.errors import ParallelError
from densor._common.jax_compat import concrete_mesh, is_traced, is_tracing, without_mesh
from densor._common.pytrees import PyTree, in_native_byte_order, is_array, is_key
from densor._common.raising import DEFERRING

Argument = TypeVar("Argument")


def make_mesh(devices: Sequence[jax.Device] | int | None, axis_name: Hashable) -> Mesh:
    """Return a mesh with the devices along `axis_name`. `devices` is a sequence, a number, or None for all.

    The mesh has a second axis, `DEFERRING`, of size 1, which serves only as a marker for `raising.raise_if`. That
    function raises errors from compiled code. On a marked mesh it defers an error until every device has finished,
    because a device that raised at once would leave the others waiting in a collective.
    """
    chosen = default_devices() if devices is None else as_devices(devices)
    return Mesh(np.array(chosen)[:, None], (axis_name, DEFERRING))


def mesh_in_use(tree: PyTree) -> Mesh | AbstractMesh | None:
    """Return the mesh that the user has set, or else the mesh of an array in `tree` that has explicit axes.

    Return None if there is neither. Where JAX does not reveal the devices, as under `jit`, the mesh is an
    `AbstractMesh`.
    """
    if not jax.sharding.get_abstract_mesh().empty:
        return jax.sharding.get_abstract_mesh() if is_tracing() or concrete_mesh().empty else concrete_mesh()
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, Array) and jax.typeof(leaf).sharding.mesh.explicit_axes:
            sharding = jax.typeof(leaf).sharding if is_traced(leaf) else leaf.sharding
            return cast(NamedSharding, sharding).mesh
    return None


@contextlib.contextmanager
def internal_settings() -> Iterator[None]:
    """Suspend the user's JAX settings that would keep `fit` and `Parallel` from working.

    Both make a mesh of their own, so the user's mesh is unset. Moving data to the devices and results back is their
    job, so `jax.transfer_guard` is lifted.

    `disable_jit` is lifted because an error could otherwise reach the wrong caller. Compiled code reports a failure to
    the `raising.Collector` that was active when the code was compiled. Without `jit`, `shard_map` would compile each
    operation separately. A later call with another collector would reuse that code, and so report its failures to the
    earlier call's collector.
    """
    with without_mesh(), jax.disable_jit(False), jax.transfer_guard("allow"):
        yield


def with_current_settings(function: Callable[[Argument], object]) -> Callable[[Argument], object]:
    """Wrap `function` so that it keeps the current `transfer_guard` and `disable_jit` inside `internal_settings`."""
    names = ["disable_jit", *(f"transfer_guard_{x}" for x in ("host_to_device", "device_to_device", "device_to_host"))]
    values = {name: getattr(jax.config, f"jax_{name}") for name in names}

    def call(argument: Argument) -> object:
        with contextlib.ExitStack() as stack:
            for name, value in values.items():
                stack.enter_context(getattr(jax, name)(value))
            return function(argument)

    return call


def sharding_along(mesh: Mesh, axis: int | None) -> NamedSharding:
    """Return the sharding that splits an array along its `axis`, or that replicates the array if `axis` is None."""
    return NamedSharding(mesh, PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, mesh.axis_names[0]))


def place(array: Array | np.ndarray, mesh: Mesh, axis: int | None = None) -> Array:
    """Put `array` on the mesh, split along `axis` or else replicated.

    With several processes, each passes the whole array and transfers only the shards of its own devices.
    """
    sharding = sharding_along(mesh, axis)
    if sharding.is_fully_addressable or not getattr(array, "is_fully_addressable", True):
        return jax.device_put(array, sharding)
    if is_key(array):
        return map_key_data(lambda data: place(data, mesh, axis), array)
    return jax.make_array_from_callback(np.shape(array), sharding, np.asarray(array).__getitem__)


def replicated_on(mesh: Mesh | AbstractMesh, array: Array) -> Array:
    """Replicate `array` on a user's mesh, which may be abstract."""
    move = jax.device_put if isinstance(mesh, Mesh) else jax.sharding.reshard
    return move(array, NamedSharding(mesh, PartitionSpec()))


def local_copy(leaf: PyTree) -> PyTree:
    """Copy an array into an uncommitted JAX array, which is tied to no device and so combines with any other.

    An array on the mesh must be replicated. A leaf that is not an array is returned as it is.
    """
    if is_key(leaf):
        return map_key_data(local_copy, leaf)
    return jax.device_put(in_native_byte_order(np.asarray(leaf))) if is_array(leaf) else leaf


def map_key_data(function: Callable[[Array], Array], keys: Array | np.ndarray) -> Array:
    """Apply a function that does not accept typed random keys to the integers behind them, and return typed keys."""
    return jax.random.wrap_key_data(function(jax.random.key_data(keys)), impl=jax.random.key_impl(keys))


def place_and_wait(array: Array, mesh: Mesh, always_wait: bool = False) -> Array:
    """Replicate `array` on `mesh` if it is elsewhere, and wait for its value if queuing more work behind it is unsafe.

    XLA's CPU runtime deadlocks, and 40 s later ends the process, once about 32 calls are queued behind one that has a
    collective. A Python loop that reads no results soon queues that many. So on several CPU devices this waits for the
    array. With `always_wait` it waits on any devices.

    This is a JAX primitive so that it also acts under `grad` and `vmap`, and on the cotangent in a backward pass. Under
    `jit` it does nothing.
    """
    return _place_and_wait_p.bind(array, mesh=mesh, always_wait=always_wait)


def _place_and_wait_impl(array: Array, mesh: Mesh, always_wait: bool) -> Array:
    on_mesh = isinstance(array, jax.Array) and array.sharding.device_set == set(mesh.devices.flat)
    if not on_mesh or mesh.is_multi_process:  # With several processes, each must be able to read the whole array.
        array = place(array, mesh)
    may_deadlock = mesh.size > 1 and mesh.devices.flat[0].platform == "cpu"
    return jax.block_until_ready(array) if may_deadlock or always_wait else array


_place_and_wait_p = Primitive("place_and_wait")
_place_and_wait_p.def_impl(_place_and_wait_impl)
_place_and_wait_p.def_abstract_eval(lambda array, **_: array)
ad.deflinear2(_place_and_wait_p, lambda cotangent, _, mesh, always_wait: [place_and_wait(cotangent, mesh)])
batching.primitive_batchers[_place_and_wait_p] = lambda xs, axes, **params: (place_and_wait(xs[0], **params), *axes)
mlir.register_lowering(_place_and_wait_p, lambda ctx, array, **_: [array])


class BatchLeaf(NamedTuple):
    """A leaf that is to be split along `axis`, with its name for error messages.

    `value` may be anything that the user passed. `describe` needs an array, which `common_size` checks for.
    """

    name: str
    value: Any
    axis: int = 0

    def describe(self) -> str:
        size = self.value.shape[self.axis]
        return f"`{self.name}` has {size} " + ("rows" if self.axis == 0 else f"entries along axis {self.axis}")


def common_size(leaves: Sequence[BatchLeaf], advice: str) -> int:
    """Return the size of the axis to be split, and raise `ParallelError` unless all the leaves have that same size.

    `advice` ends each message. It tells the user what to do with a leaf that is not meant to be split.
    """
    for name, value, axis in leaves:
        if not is_array(value) or value.ndim == 0:
            is_scalar = is_array(value) or isinstance(value, int | float | complex)
            kind = "scalar" if is_scalar else type(value).__name__
            raise ParallelError(f"`{name}` is a {kind}, where a batch is expected to split among the devices. {advice}")
        if not -value.ndim <= axis < value.ndim:
            raise ParallelError(f"`{name}` has shape {value.shape}, so it has no axis {axis} to split. {advice}")
    sizes = [leaf.value.shape[leaf.axis] for leaf in leaves]
    for leaf, size in zip(leaves, sizes, strict=True):
        if size != sizes[0]:
            raise ParallelError(
                f"{leaf.describe()}, but {leaves[0].describe()}. The leaves of a batch must agree in size: give "
                f"both {sizes[0]}, or both {size}. {advice}"
            )
    return sizes[0]


def check_divisible(subject: str, size: int, num_devices: int) -> None:
    """Raise `ParallelError` unless `size` is a positive multiple of `num_devices`. `subject` starts the message."""
    if size and size % num_devices == 0:
        return
    below = size // num_devices * num_devices
    sizes = f"{below} or {below + num_devices}" if below else str(num_devices)
    divisors = [str(n) for n in range(1, num_devices) if size and size % n == 0]
    fewer_devices = f", or set `devices` to {' or '.join(divisors[-3:])}" if divisors else ""
    raise ParallelError(
        f"{subject}, which cannot be split equally among {num_devices} devices. Use a multiple of {num_devices}, such "
        f"as {sizes}{fewer_devices}."
    )


def check_splittable(leaves: Sequence[BatchLeaf], num_devices: int, advice: str) -> None:
    """Raise `ParallelError` unless the leaves agree in size, and each device would get an equal shard of them."""
    if leaves:
        size = common_size(leaves, advice)
        check_divisible(leaves[0].describe(), size, num_devices)
