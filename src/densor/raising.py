"""Raising an error on a condition: from Python where it is concrete, and from a callback inside compiled code."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from densor import jax_compat

Tree = TypeVar("Tree")

# It takes a flag and the leaves of the evidence, batched along leading axes, and gives True or does not return.
_check_p = Primitive("check")


def _check(failed: Any, *leaves: Any, structure: Any, error: Callable[..., Exception], context: tuple) -> np.ndarray:
    if np.any(np.asarray(failed)):
        raise error(jax.tree.unflatten(structure, leaves), *context)
    return np.array(True)


def _compiled_check(*leaves: Array, **params: Any) -> Array:
    def fail() -> Array:
        return jax.pure_callback(functools.partial(_check, **params), jax.ShapeDtypeStruct((), bool), *leaves)

    return lax.cond(jnp.any(leaves[0]), fail, lambda: jnp.array(True))


def _batch(leaves: Sequence[Array], axes: Sequence[int | None], **params: Any) -> tuple[Array, None]:
    size = next(x.shape[axis] for x, axis in zip(leaves, axes, strict=True) if axis is not None)
    return _check_p.bind(
        *(batching.bdim_at_front(x, axis, size) for x, axis in zip(leaves, axes, strict=True)), **params
    ), None


def _lower(ctx: Any, *leaves: Any, **params: Any) -> Any:
    return jax_compat.lower_locally(lambda *x: [_compiled_check(*x, **params)], ctx, leaves)


_check_p.def_impl(lambda *leaves, **params: jnp.asarray(_check(*leaves, **params)))
_check_p.def_abstract_eval(lambda *leaves, **_: jax_compat.result_type(leaves, (), np.dtype(bool)))
batching.primitive_batchers[_check_p] = _batch
mlir.register_lowering(_check_p, _lower)


def raise_if(failed: Array, results: Tree, error: Callable[..., Exception], evidence: Any, *context: Any) -> Tree:
    """Raise `error(evidence, *context)` if `failed`, in any member of any `vmap`. `context` is static.

    Returns `results`, made to depend on the check so that it is not compiled away.
    """
    leaves, structure = jax.tree.flatten(lax.stop_gradient(evidence))
    passed = _check_p.bind(*jax_compat.alike([failed, *leaves]), structure=structure, error=error, context=context)
    if not jax_compat.is_traced(passed):
        return results
    return jax.tree.map(lambda x: jnp.where(passed, x, jnp.zeros_like(x)), results)
