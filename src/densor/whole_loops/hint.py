"""Giving XLA the hint to compile a call as one native function, and the compiler options that go with the hint.

The *hint* is an internal attribute of XLA that is set on a call, and the *emitter* is the part of XLA that compiles a
call that has the hint. XLA normally hands large reductions and matrix products to *libraries* of optimised routines,
such as YNNPACK. The emitter cannot call those libraries.
"""

import contextlib
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun

from densor.whole_loops.limits import MEDIUM_SIZE, SMALL_SIZE, can_emit, equations, fits, is_library_product
from densor.whole_loops.scatters import with_looped_scatters

try:
    from jax.experimental.xla_metadata import set_xla_metadata
except ImportError:
    set_xla_metadata = None  # type: ignore[assignment]

# These compiler options turn off XLA's use of YNNPACK, and the pass that rewrites a long reduction as a tree.
_NO_LIBRARIES: dict[str, str | bool] = {
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_disable_hlo_passes": "tree_reduction_rewriter",
}


def _suits_one_function(jaxpr: Jaxpr, size: int) -> bool:
    return set_xla_metadata is not None and os.environ.get("DENSOR_WHOLE_LOOPS") != "0" and can_emit(jaxpr, size)


def as_one_function(jaxpr: ClosedJaxpr, *args: Array) -> list[Array]:
    """Run `jaxpr`, as one native function if the emitter can compile it (see `limits.py`), and else in the usual way.

    This is for use inside a larger program for the CPU, in which XLA's libraries may be on. So `jaxpr` gets the hint
    only if its operations are too small for XLA to hand them to a library.
    """
    suits = _suits_one_function(jaxpr.jaxpr, SMALL_SIZE) and not any(map(is_library_product, equations(jaxpr.jaxpr)))
    return _hinted(jaxpr, *args) if suits else jaxpr_as_fun(jaxpr)(*args)


def _hinted(jaxpr: ClosedJaxpr, *args: Array) -> list[Array]:
    """Run `jaxpr` in a call that has the hint. The hint is set on the call by way of its first result."""

    def run(*filled: Array) -> tuple[list[Array], tuple[Array, ...]]:
        rest = iter(filled)
        inputs = [next(rest) if x.size else jnp.zeros(x.shape, x.dtype) for x in args]
        return jaxpr_as_fun(jaxpr)(*inputs), jax.lax.optimization_barrier(filled)

    # The emitter aborts if the call has a parameter that nothing uses. Three measures prevent that. `run` returns each
    # parameter as an extra result. The barrier on the arguments keeps XLA from moving a constant argument into the
    # call, which would leave its parameter unused. Empty arrays are not passed at all, so `filled` holds only the
    # arguments that have elements.
    (first, *rest), filled = jax.jit(run)(*jax.lax.optimization_barrier([x for x in args if x.size]))
    first = set_xla_metadata(first, xla_cpu_small_call="true", inlineable="false")
    # This barrier uses the extra results, which JAX would otherwise remove from the call as dead code.
    return jax.lax.optimization_barrier(([first, *rest], filled))[0]


def one_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function of pytrees so that it runs through `as_one_function`. It must not close over a tracer."""

    def call(*args: Any) -> Any:
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        return jax.tree.unflatten(jax.tree.structure(shapes), as_one_function(jaxpr, *jax.tree.leaves(args)))

    return call


def compile_whole(function: Callable[..., Any], *args: Any) -> Any:
    """Compile `function` for the CPU as one native function, for arguments like `args`. Return None if that fails.

    Here `function` is the whole program, so compiler options can turn off XLA's libraries. This therefore accepts
    larger arrays than `as_one_function` does. It also accepts scatters, if they are inside a `jit` or a loop.
    """
    try:
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        jaxpr = with_looped_scatters(jaxpr)
        if not _suits_one_function(jaxpr.jaxpr, MEDIUM_SIZE):
            return None

        def whole(*args: Any) -> Any:
            return jax.tree.unflatten(jax.tree.structure(shapes), _hinted(jaxpr, *jax.tree.leaves(args)))

        return jax.jit(whole).lower(*args).compile(_NO_LIBRARIES)
    except jax.errors.JaxRuntimeError:
        return None


def compile_in_parts(function: Callable[..., Any], *args: Any) -> Any:
    """Compile `function` for the CPU, with the hint only on those parts of it that use `one_function` themselves.

    XLA's libraries are turned off if all the arrays are too small to repay the cost of calling a library.
    """
    traced = jax.jit(function).trace(*args)
    if all(fits(eqn, MEDIUM_SIZE) for eqn in equations(traced.jaxpr.jaxpr)):
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            return traced.lower().compile(_NO_LIBRARIES)
    return traced.lower().compile()
