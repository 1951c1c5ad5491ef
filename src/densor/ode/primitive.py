"""A primitive that runs a function with unbounded loops, which JAX may batch and push tangents through.

JAX cannot transpose such a loop. A call that is linear in its last operands may carry its own transpose, and any other
attempt at reverse mode gets an error that says what to do.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from densor._common import jax_compat
from densor._common.errors import SolveError
from densor.whole_loops import as_one_function

Function = Callable[..., list[Array]]  # from arrays to arrays; equal ones share their compiled code

_call_p = Primitive("ode_loop")
_call_p.multiple_results = True


@functools.lru_cache(maxsize=256)
def _jitted(function: Function) -> Any:
    def ode_loop(*args: Array) -> list[Array]:
        return jax_compat.vary_like(function(*args), args)

    return jax.jit(ode_loop)


@functools.lru_cache(maxsize=256)
def _compiled(function: Function) -> Any:
    return jax.jit(lambda *args: _bind(function, args, ()))


@jax.disable_jit(False)  # which would unroll loops whose conditions are traced
def _trace(function: Function, args: Sequence[Any]) -> Any:
    return jax.make_jaxpr(_jitted(function))(*args)


@functools.lru_cache(maxsize=256)
def _hidden_trace(function: Function, types: tuple, _context: Hashable) -> Callable[[], Any]:
    """The function's jaxpr, which is kept even under `jaxprs.fresh_traces`, since it reads no data of the user's.

    JAX looks inside any jaxpr among a primitive's parameters, and expects rules for what it finds. So it is hidden.
    """
    traced = _trace(function, types)
    return lambda: traced


def _bind(function: Function, args: Sequence[Array], axis_names: tuple, transpose: Any = None) -> list[Array]:
    sizes = frozenset((name, lax.axis_size(name)) for name in axis_names)
    context = jax.dtypes.canonicalize_dtype(int), jax.sharding.get_abstract_mesh(), sizes
    traced = _hidden_trace(function, tuple(map(jax.typeof, args)), context)
    types, effects = tuple(traced().out_avals), frozenset(traced().effects)
    return _call_p.bind(
        *args,
        function=function,
        traced=traced,
        types=types,
        side_effects=effects,
        axis_names=axis_names,
        transpose=transpose,
    )


def call(function: Function, axis_names: tuple, *args: Array) -> list[Array]:
    """`function(*args)`, whose collectives use the axes in `axis_names`."""
    if not axis_names and not any(map(jax_compat.is_traced, args)):
        return _impl(*args, function=function)
    return _bind(function, jax_compat.unify_sharding(args), axis_names)


def linear_call(
    function: Function,
    transpose: Function | None,
    fixed: Sequence[Array],
    tangents: Sequence[Array],
    like: Sequence[Array],
    effects: frozenset,
    axis_names: tuple,
) -> list[Array]:
    """`function(*fixed, *tangents)`, typed as tangents of `like`. It is not traced unless it is run.

    `transpose(*fixed, *cotangents)` gives a cotangent for each of `tangents`. It is called as it is.
    """
    types = tuple(jax.typeof(x).to_tangent_aval() for x in like)
    args = jax_compat.unify_sharding([*fixed, *tangents])
    return _call_p.bind(
        *args,
        function=function,
        traced=None,
        types=types,
        side_effects=effects,
        axis_names=axis_names,
        transpose=transpose and (transpose, len(fixed)),
    )


def _differentiated(function: Function, perturbed: tuple[bool, ...]) -> Function:
    """The function to run in place of `function` when its `moving` arguments are differentiated.

    A function may offer one, with results of the same types, through a method `differentiated`. A solve does so to take
    steps that also suit the new derivative.
    """
    return function.differentiated(perturbed) if hasattr(function, "differentiated") else function


def is_inexact(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


@dataclass(frozen=True)
class Tangent:
    """The tangents of a function's inexact results, from its arguments and the tangents of the `moving` ones."""

    function: Function
    perturbed: tuple[bool, ...]

    def differentiated(self, perturbed: tuple[bool, ...]) -> "Tangent":
        return Tangent(_differentiated(self.function, perturbed[: len(self.perturbed)]), self.perturbed)

    def __call__(self, *args: Array) -> list[Array]:
        primals, tangents = args[: len(self.perturbed)], args[len(self.perturbed) :]

        def partial(*moved: Array) -> list[Array]:
            remaining = iter(moved)
            results = self.function(
                *(next(remaining) if m else x for m, x in zip(self.perturbed, primals, strict=True))
            )
            return list(filter(is_inexact, results))

        return jax.jvp(partial, tuple(x for m, x in zip(self.perturbed, primals, strict=True) if m), tangents)[1]


@dataclass(frozen=True)
class _Batched:
    function: Function
    axes: tuple[int | None, ...]  # any further arguments are batched along their first
    size: int
    name: Hashable | None  # of the batch's axis, if the function's collectives use it

    def differentiated(self, perturbed: tuple[bool, ...]) -> "_Batched":
        return dataclasses.replace(self, function=_differentiated(self.function, perturbed))

    def __call__(self, *args: Array) -> list[Array]:
        axes = (*self.axes, *[0] * (len(args) - len(self.axes)))
        return jax.vmap(self.function, axes, axis_size=self.size, axis_name=self.name)(*args)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[list[Array], list[Any]]:
    perturbed = tuple(not isinstance(t, ad.Zero) for t in tangents)
    function = _differentiated(params["function"], perturbed)
    if params["traced"]:
        results = _bind(function, primals, params["axis_names"], params["transpose"])
    else:
        results = _call_p.bind(*primals, **{**params, "function": function})
    tangents = [t for t in tangents if not isinstance(t, ad.Zero)]
    inexact = list(filter(is_inexact, results))
    function = Tangent(function, perturbed)
    found = iter(linear_call(function, None, primals, tangents, inexact, params["side_effects"], params["axis_names"]))
    return results, [next(found) if is_inexact(x) else ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]


def _transpose(cotangents: Sequence[Any], *args: Any, transpose: Any, **_: Any) -> list[Any]:
    if transpose is None:
        raise SolveError(
            "Reverse mode cannot differentiate a derivative of an ODE solve, as in jax.grad of jax.grad.\n"
            "Put forward mode outside: use jax.hessian, or jax.jvp of jax.grad for its product with a vector."
        )
    function, count = transpose
    found = function(*args[:count], *map(ad.instantiate_zeros, cotangents))
    return [None] * count + [
        x if ad.is_undefined_primal(arg) else None for x, arg in zip(found, args[count:], strict=True)
    ]


def _batch(batch: Any, args: Sequence[Array], axes: Sequence[int | None], **params: Any) -> Any:
    function, transpose, size = params["function"], params["transpose"], batch.size
    name = batch.name if batch.name in params["axis_names"] else None
    if name is None and all(axis is None for axis in axes):
        return _call_p.bind(*args, **params), [None] * len(params["types"])
    count = len(args) if transpose is None else transpose[1]
    # Each member gets a tangent of its own. JAX transposes that to a sum over the members.
    tangents = [batching.bdim_at_front(x, axis, size) for x, axis in zip(args[count:], axes[count:], strict=True)]
    args, batched = (
        jax_compat.unify_sharding([*args[:count], *tangents]),
        _Batched(function, tuple(axes[:count]), size, name),
    )
    transpose = transpose and (dataclasses.replace(batched, function=transpose[0]), count)
    results = _bind(batched, args, tuple(axis for axis in params["axis_names"] if axis != name), transpose)
    return [jax_compat.split_as_batch(x, batch) for x in results], [0] * len(results)


def _impl(*args: Array, function: Function, **_: Any) -> list[Array]:
    with jax.disable_jit(False), jax.debug_nans(False):
        return _compiled(function)(*args)


def _lower(on_cpu: bool, ctx: Any, *args: Any, function: Function, traced: Any, **_: Any) -> Any:
    def run(*args: Array) -> list[Array]:
        jaxpr = traced() if traced else _trace(function, args)
        # On jax 0.10, XLA loses the one function's symbol when it partitions a program among devices.
        return (
            as_one_function(jaxpr, *args)
            if on_cpu and not jax_compat.is_partitioned(ctx)
            else jaxpr_as_fun(jaxpr)(*args)
        )

    return mlir.lower_fun(run)(ctx, *args)


_call_p.def_impl(_impl)
_call_p.def_effectful_abstract_eval(lambda *_, types, side_effects, **__: (types, side_effects))
ad.primitive_jvps[_call_p] = _jvp
ad.primitive_transposes[_call_p] = _transpose
batching.fancy_primitive_batchers[_call_p] = _batch
mlir.register_lowering(_call_p, functools.partial(_lower, False))
mlir.register_lowering(_call_p, functools.partial(_lower, True), platform="cpu")
