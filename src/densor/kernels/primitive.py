"""The JAX primitive that computes one comprehension, and `run`, which computes a whole program with it.

A *comprehension* is `out[subscripts] op= term` in a nest of loops (see `ir/comprehension.py`). It refers to each array
that it reads by a number, the array's *slot*.

The primitive's rules for differentiation, transposition and batching bind the same primitive again, so every derivative
is another fused kernel. The back end is chosen only when JAX lowers the primitive, because the platform is not known
before then.

In a program with sharded arrays, the devices divide each kernel's terms among them (see `backends/split.py`). That too
is decided during lowering, so the rules know nothing of it. Along explicit mesh axes, where sharding is part of an
array's type, the operands may be sharded in any way and the results are never sharded.
"""

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir
from jax.interpreters.mlir import LoweringRuleContext
from jax.typing import ArrayLike

from densor._common import jax_compat
from densor.kernels.backends import dispatch
from densor.kernels.backends.xla.tiles import own_settings
from densor.kernels.ir.comprehension import RANKED_OPS, Comprehension
from densor.kernels.rewrites.averages import Average, with_known_shift
from densor.kernels.rewrites.composite import NO_POSITION
from densor.kernels.rewrites.distances import with_stored_distances
from densor.kernels.rewrites.fusion import FusedProgram
from densor.kernels.rules.batch import batch
from densor.kernels.rules.tangent import has_winner, tangent, term_tangent, winner_tangent
from densor.kernels.rules.transpose import transpose

comprehension_p = Primitive("comprehension")
comprehension_p.multiple_results = True


def run(fused: FusedProgram, inputs: Sequence[ArrayLike], backend: str) -> dict[int, Array]:
    """Run a program. `inputs` has one array for each of the program's inputs, and each is cast to that input's type.

    Return the arrays by slot. They include all the program's outputs, and its diagnostics, which are the extra results
    that a front end needs for run-time checks. `backend` is one of `dispatch.NAMES`. Call this under `jit`, or else
    each comprehension is compiled and dispatched separately.
    """
    pairs = zip(fused.program.inputs, inputs, strict=True)
    slots = {buffer.slot: jnp.asarray(array).astype(buffer.dtype) for buffer, array in pairs}
    # This holds the values and the labels from each reduction that keeps the k smallest terms. A step in `fused.twins`
    # has the same terms as an earlier step, so it reuses that step's entry.
    lists: dict[int, list[Array]] = {}
    for slot, comp in fused.steps.items():
        name = fused.program.step_name(slot)
        if slot in fused.residuals:
            slots[slot], correction = bind(comp, slots, backend, name, auxiliary=True)
            # The residual is the rounding error of the logsumexp, and the correction (see `bind`) is exp(-residual).
            # Where the logsumexp is not finite, the correction is 0 or NaN, and the residual is set to 0.
            slots[fused.residuals[slot]] = -jnp.log(jnp.where(correction > 0, correction, 1))
        elif slot in fused.averages:
            slots[slot] = _average(comp, fused.averages[slot], slots, backend, name)
        elif comp.op in RANKED_OPS:
            if slot not in fused.twins:
                lists[slot] = bind(replace(comp, op="smallest"), slots, backend, name)
            slots[slot] = lists[fused.twins.get(slot, slot)][comp.op == "argsmallest"]
        else:
            slots[slot] = bind(comp, slots, backend, name)[0]
    return slots


def _average(comp: Comprehension, form: Average, slots: Mapping[int, Array], backend: str, name: str) -> Array:
    """Compute `comp`, which is an average under softmax weights.

    Its derivatives are taken from `form`, an equal quotient that is cheaper to differentiate (see
    `rewrites/averages.py`).
    """

    def quotient(operands: dict[int, Array]) -> Array:
        (values,) = bind(form.values, operands, backend, name)
        with_ones = jnp.concatenate([values, jnp.ones_like(values[..., :1])], -1)
        (sums,) = bind(form.sums, {**operands, form.slot: with_ones}, backend, name)
        numerator, denominator = jnp.split(sums, [values.shape[-1]], form.axis)
        return numerator / jnp.where(denominator == 0, 1, denominator)  # It is 0 if a mask has removed every term.

    def rule(primals: tuple[dict[int, Array]], tangents: tuple[dict[int, Array]]) -> tuple[Array, Array]:
        moving = {slot: t for slot, t in tangents[0].items() if not isinstance(t, SymbolicZero)}
        at = {slot: primals[0][slot] for slot in moving}
        return jax.jvp(lambda varied: quotient(primals[0] | varied), (at,), (moving,))

    compute = jax.custom_jvp(lambda operands: bind(comp, operands, backend, name)[0])
    compute.defjvp(rule, symbolic_zeros=True)
    return compute({read.slot: slots[read.slot] for read in comp.reads})


def bind(
    comp: Comprehension, slots: Mapping[int, Array] | Sequence[Array], backend: str, name: str, auxiliary: bool = False
) -> list[Array]:
    """Compute `comp` from the arrays in `slots`, and return a list that holds the result. A profiler shows `name`.

    If `auxiliary` is true, the list has a second array, which the derivative needs:

    - For a logsumexp it is the *correction*: the factor that makes the weights `exp(term - out)` of each output element
      add up to 1. A logsumexp is its greatest term plus the logarithm of a sum, and that logarithm is rounded away if
      the term is huge. For example, three float32 terms of 1e8 give `out` = 1e8, so each has a weight of 1, and the
      correction is 1/3. Where a term is NaN or +inf, the correction and the derivatives are NaN.
    - For a max or a min over one index it is the *winner*: the position of the extreme term, or `NO_POSITION` if there
      is a tie.

    Two reductions always have a second array. For "smallest" it holds the labels, and for "softmax" the shifts.
    """
    auxiliary = auxiliary or comp.has_two_results
    comp, used = comp.compact()
    operands = jax_compat.vary_like([slots[slot] for slot in used])
    return comprehension_p.bind(*operands, comp=replace(comp, name=name), backend=backend, auxiliary=auxiliary)


def _abstract_eval(*operands: ShapedArray, comp: Comprehension, backend: str, auxiliary: bool) -> list[ShapedArray]:
    return [jax_compat.result_type(operands, comp.result_shape, dtype) for dtype in comp.result_types(auxiliary)]


@functools.partial(jax.jit, static_argnames=("comp", "backend", "auxiliary"))
def _compiled(*operands: Array, comp: Comprehension, backend: str, auxiliary: bool) -> list[Array]:
    return comprehension_p.bind(*operands, comp=comp, backend=backend, auxiliary=auxiliary)


def _impl(*operands: Array, comp: Comprehension, **params: object) -> list[Array]:
    """Evaluate the primitive eagerly. It can run only as compiled code, so compile it even under `disable_jit`."""
    with jax.disable_jit(False):
        return _compiled(*operands, comp=comp.without_rules(), **params)


def _zero(array: Array) -> ad.Zero:
    return ad.Zero(jax.typeof(array).to_tangent_aval())


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array], *, comp: Comprehension, backend: str, auxiliary: bool
) -> tuple[list[Array], list[Array | ad.Zero]]:
    """Return the results and their tangents.

    The auxiliary result's tangent is always an `ad.Zero`. The output's tangent is an `ad.Zero` if the output is not
    floating, or if the term's tangent is zero.
    """
    if comp.dtype.kind == "f" and not has_winner(comp) and comp.op != "smallest":
        comp, matrices = with_stored_distances(comp, len(primals))
        name = f"{comp.name}_distances"
        primals = [*primals, *(bind(each, lax.stop_gradient(primals), backend, name)[0] for each in matrices)]
    if comp.op == "softmax":
        sums, shifts = bind(comp, primals, backend, comp.name)
        plain = replace(with_known_shift(comp, len(primals)), name=comp.name)
        _, (derivative,) = _jvp([*primals, shifts], tangents, comp=plain, backend=backend, auxiliary=False)
        return [sums, shifts], [derivative, _zero(shifts)]
    nonzero = {n: t for n, t in enumerate(tangents) if not isinstance(t, ad.Zero)}
    tangent_slots = {n: len(primals) + k for k, n in enumerate(nonzero)}
    t = term_tangent(comp, tangent_slots) if comp.dtype.kind == "f" else None
    # The tangent may need the auxiliary result, even if the caller has not asked for it. `extras` is a list that holds
    # that one array, or is empty.
    is_needed = t is not None and (comp.op == "logsumexp" or has_winner(comp))
    out, *extras = bind(comp, primals, backend, comp.name, auxiliary or is_needed)
    results = [out, *extras] if auxiliary else [out]
    if t is None:
        return results, [_zero(result) for result in results]
    name, operands = f"{comp.name}_jvp", [*primals, *nonzero.values()]

    def over_all_terms() -> Array:
        slots = [*operands, out]

        def store(part: Comprehension) -> int:
            slots.extend(bind(part, slots, backend, name))
            return len(slots) - 1

        return bind(tangent(comp, t, len(operands), store), slots, backend, name)[0]

    def at_winner() -> Array:
        return bind(winner_tangent(comp, t, len(operands)), [*operands, *extras], backend, name)[0]

    if comp.op == "logsumexp":
        # The correction is the same for all the terms of an output element, so it multiplies their sum, outside the
        # kernel's loops.
        derivative = over_all_terms() * extras[0]
    elif comp.op == "smallest":
        derivative = at_winner()
    elif extras:
        derivative = lax.cond(jnp.any(extras[0] == NO_POSITION), over_all_terms, at_winner)
    else:
        derivative = over_all_terms()
    return results, [derivative, *map(_zero, results[1:])]


def _transpose(
    cotangents: Sequence[Array], *operands: Array, comp: Comprehension, backend: str, auxiliary: bool
) -> list[Array | None]:
    """Return the cotangent of each operand that JAX passes as an undefined primal, and None for the others."""
    linear_slots = [n for n, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
    parts = {} if isinstance(cotangents[0], ad.Zero) else transpose(comp, linear_slots, len(operands))
    # The output's cotangent goes in the slot after the operands, as `transpose` was told.
    slots = [*operands, cotangents[0]]
    name = f"{comp.name.removesuffix('_jvp')}_vjp"
    sums = [[bind(part, slots, backend, name)[0] for part in parts.get(n, ())] for n in range(len(operands))]
    return [
        jax_compat.as_cotangent(functools.reduce(operator.add, terms), operand.aval) if terms else None
        for terms, operand in zip(sums, operands, strict=True)
    ]


def _batch(
    operands: Sequence[Array], axes: Sequence[int | None], *, comp: Comprehension, backend: str, auxiliary: bool
) -> tuple[list[Array], list[int]]:
    size = jax_compat.batch_size(operands, axes)
    results = bind(batch(comp, size, axes), operands, backend, comp.name, auxiliary)
    return results, [0] * len(results)


def _lower(
    platform: str, ctx: LoweringRuleContext, *operands: ir.Value, comp: Comprehension, backend: str, auxiliary: bool
) -> Sequence[ir.Value]:
    """Choose a back end for `platform`, and lower the JAX code with which it computes `comp`."""
    backend = dispatch.for_export(backend) if jax_compat.is_export(ctx) else backend
    plain, used = comp.without_rules().compact()
    devices = jax_compat.devices_to_divide_among(comprehension_p, ctx)
    compute = dispatch.computation(replace(plain, name=comp.name), backend, platform, auxiliary, devices)
    with own_settings(platform):
        return jax_compat.lower_locally(lambda *arrays: compute(*(arrays[slot] for slot in used)), ctx, operands)


comprehension_p.def_impl(_impl)
comprehension_p.def_abstract_eval(_abstract_eval)
ad.primitive_jvps[comprehension_p] = _jvp
ad.primitive_transposes[comprehension_p] = _transpose
batching.primitive_batchers[comprehension_p] = _batch
# The default rule serves every platform that is not listed below it, such as AMD's GPUs.
mlir.register_lowering(comprehension_p, functools.partial(_lower, "gpu"))
for _platform in ("cpu", "cuda", "tpu"):
    mlir.register_lowering(comprehension_p, functools.partial(_lower, _platform), platform=_platform)
