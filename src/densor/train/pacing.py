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

from densor.raising import may_defer
from densor.train.devices import place, split_along

_settle_p = Primitive("settle")


def settled(array: Array, mesh: Mesh) -> Array:
    """`array`, on `mesh` and safe to queue more work behind. The same goes for its cotangent."""
    return _settle_p.bind(array, mesh=mesh)


def _settle(array: Any, mesh: Mesh) -> Array:
    on_mesh = isinstance(array, jax.Array) and array.sharding.device_set == set(mesh.devices.flat)
    if not on_mesh or mesh.is_multi_process:  # where every process must be able to read all of it
        array = place(array, split_along(mesh, None))
    crowded = mesh.size > 1 and mesh.devices.flat[0].platform == "cpu"
    return jax.block_until_ready(array) if crowded or may_defer() else array


_settle_p.def_impl(_settle)
_settle_p.def_abstract_eval(lambda array, mesh: array)
ad.deflinear2(_settle_p, lambda cotangent, _, mesh: [settled(cotangent, mesh)])
batching.primitive_batchers[_settle_p] = lambda arrays, axes, mesh: (settled(arrays[0], mesh), *axes)
mlir.register_lowering(_settle_p, lambda ctx, array, mesh: [array])
