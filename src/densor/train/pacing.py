"""Keeping Python from running ahead of several CPU devices.

XLA's CPU runtime deadlocks, and 40 s later ends the process, once about 32 calls are queued behind one that has a
collective. A plain training loop gets there at once.
"""

from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_wait_p = Primitive("wait")


def waited(tree: Any) -> Any:
    """`tree`. Outside `jit` it is ready when this returns, and so is its cotangent on the way back."""
    return jax.tree.map(_wait_p.bind, tree)


_wait_p.def_impl(jax.block_until_ready)
_wait_p.def_abstract_eval(lambda x: x)
ad.deflinear2(_wait_p, lambda cotangent, _: [_wait_p.bind(cotangent)])
batching.primitive_batchers[_wait_p] = lambda xs, axes: (_wait_p.bind(*xs), *axes)
mlir.register_lowering(_wait_p, lambda ctx, x: [x])
