"""Arrays on their way into and out of a parallel call that is not under `jit`.

XLA's CPU runtime deadlocks, and 40 s later ends the process, once about 32 calls are queued behind one that has a
collective. A plain training loop gets there at once. So on several CPU devices each call is waited for, and so is its
backward pass.
"""

from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import Mesh

from densor.train.devices import place, split_along

_settle_p = Primitive("settle")


def settled(array: Array, mesh: Mesh, wait: bool = False) -> Array:
    """`array`, on `mesh` and safe to queue more work behind. The same goes for its cotangent.

    With `wait`, it has been computed by the time that this returns, on any kind of device and under `grad` or `vmap`.
    """
    return _settle_p.bind(array, mesh=mesh, wait=wait)


def _settle(array: Any, mesh: Mesh, wait: bool) -> Array:
    on_mesh = isinstance(array, jax.Array) and array.sharding.device_set == set(mesh.devices.flat)
    if not on_mesh or mesh.is_multi_process:  # where every process must be able to read all of it
        array = place(array, split_along(mesh, None))
    crowded = mesh.size > 1 and mesh.devices.flat[0].platform == "cpu"
    return jax.block_until_ready(array) if crowded or wait else array


_settle_p.def_impl(_settle)
_settle_p.def_abstract_eval(lambda array, **_: array)
ad.deflinear2(_settle_p, lambda cotangent, _, mesh, wait: [settled(cotangent, mesh)])
batching.primitive_batchers[_settle_p] = lambda arrays, axes, **params: (settled(arrays[0], **params), *axes)
mlir.register_lowering(_settle_p, lambda ctx, array, **_: [array])
