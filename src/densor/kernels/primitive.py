"""The one JAX primitive. Its rules bind it again, so every derivative is another fused kernel."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from densor._common import jax_compat
from densor.kernels.backends import dispatch
from densor.kernels.backends.xla.tiles import own_settings
from densor.kernels.ir.comprehension import Comprehension
from densor.kernels.rules.batch import batch
from densor.kernels.rules.tangent import tangent, term_tangent
from densor.kernels.rules.transpose import transpose

comprehension_p = Primitive("comprehension")
comprehension_p.multiple_results = True


def bind(comp: Comprehension, slots: Any, backend: str, name: str, correction: bool = False) -> list[Array]:
    """Compute `comp`, whose reads name the arrays in `slots`. A profiler shows the kernel under `name`.

    With `correction`, a logsumexp also gives the factor that makes its weights `exp(term - out)` add up to 1.
    It is far from 1 when the terms are so large that `out` has lost the logarithm of their sum to rounding.
    Where a term is NaN or +inf it is NaN, and so are the derivatives.
    """
    comp, used = comp.compact()
    operands = jax_compat.unify_sharding([slots[slot] for slot in used])
    return comprehension_p.bind(*operands, comp=replace(comp, name=name), backend=backend, correction=correction)


def _abstract_eval(*operands: Any, comp: Comprehension, backend: str, correction: bool) -> list[Any]:
    return [jax_compat.result_type(operands, comp.shape, comp.dtype)] * (1 + correction)


@functools.partial(jax.jit, static_argnames=("comp", "backend", "correction"))
def _compiled(*operands: Array, comp: Comprehension, backend: str, correction: bool) -> list[Array]:
    return comprehension_p.bind(*operands, comp=comp, backend=backend, correction=correction)


def _impl(*operands: Array, **params: Any) -> list[Array]:
    with jax.disable_jit(False):
        return _compiled(*operands, **params)


def _zero(array: Array) -> ad.Zero:
    return ad.Zero(jax.typeof(array).to_tangent_aval())


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, comp: Comprehension, backend: str, correction: bool
) -> tuple[list[Array], list[Any]]:
    slots = list(primals)

    def keep(array: Array) -> int:
        slots.append(array)
        return len(slots) - 1

    moving = {n: keep(t) for n, t in enumerate(tangents) if not isinstance(t, ad.Zero)}
    t = term_tangent(comp, moving) if comp.dtype.kind == "f" else None
    results = bind(comp, slots, backend, comp.name, correction or (t is not None and comp.op == "logsumexp"))
    wanted = results[: 1 + correction]
    if t is None:
        return wanted, [_zero(result) for result in wanted]
    name = f"{comp.name}_jvp"
    derivative = tangent(comp, t, keep(results[0]), lambda part: keep(bind(part, slots, backend, name)[0]))
    scaled = functools.reduce(operator.mul, [*bind(derivative, slots, backend, name), *results[1:]])
    return wanted, [scaled, *map(_zero, wanted[1:])]


def _transpose(
    cotangents: Sequence[Any], *operands: Any, comp: Comprehension, backend: str, correction: bool
) -> list[Any]:
    linear = [n for n, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
    parts = {} if isinstance(cotangents[0], ad.Zero) else transpose(comp, linear, len(operands))
    slots = [*operands, cotangents[0]]
    name = f"{comp.name.removesuffix('_jvp')}_vjp"
    sums = [[bind(part, slots, backend, name)[0] for part in parts.get(n, ())] for n in range(len(operands))]
    return [
        jax_compat.as_cotangent(functools.reduce(operator.add, terms), operand.aval) if terms else None
        for terms, operand in zip(sums, operands, strict=True)
    ]


def _batch(
    operands: Sequence[Array],
    axes: Sequence[int | None],
    *,
    comp: Comprehension,
    backend: str,
    correction: bool,
) -> tuple[list[Array], list[int]]:
    size = jax_compat.batch_size(operands, axes)
    results = bind(batch(comp, size, axes), operands, backend, comp.name, correction)
    return results, [0] * len(results)


def _lower(platform: str, ctx: Any, *operands: Any, comp: Comprehension, backend: str, correction: bool) -> Any:
    route = dispatch.choose(comp, dispatch.for_export(backend) if jax_compat.is_export(ctx) else backend, platform)
    with own_settings(platform):
        return jax_compat.lower_locally(functools.partial(route.run, correction), ctx, operands)


comprehension_p.def_impl(_impl)
comprehension_p.def_abstract_eval(_abstract_eval)
ad.primitive_jvps[comprehension_p] = _jvp
ad.primitive_transposes[comprehension_p] = _transpose
batching.primitive_batchers[comprehension_p] = _batch
mlir.register_lowering(comprehension_p, functools.partial(_lower, "gpu"))
for _platform in ("cpu", "cuda", "tpu"):
    mlir.register_lowering(comprehension_p, functools.partial(_lower, _platform), platform=_platform)
