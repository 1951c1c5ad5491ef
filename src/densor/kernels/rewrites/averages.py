"""Recognising an average under softmax weights, so that its derivative need not go through the logsumexp.

Attention is such an average:

    z[i] = logsumexp(s[i, j] for j)
    out[i, e] += exp(s[i, j] - z[i]) * v[j, e]

Differentiated step by step, the gradient with respect to `s` takes three passes over the pairs (i, j): one through
`out`, and two through `z`. But `out` also equals `sum(w * v) / sum(w)`, with `w = exp(s - z)`, and that quotient is the
same for any `z`. So `z` can be held constant. The values of e are called *features*. If `v` gets one more feature that
is always 1, a single sum gives both the numerator and the denominator, and the gradient takes one pass. It is the
backward pass of FlashAttention (Dao et al., 2022).
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from densor.kernels.ir import expr
from densor.kernels.ir.affine import Index, volume
from densor.kernels.ir.comprehension import Comprehension
from densor.kernels.ir.expr import Node
from densor.kernels.ir.traversal import replaced, substitute, walk
from densor.kernels.rewrites.distributive import Monomial, monomials, product
from densor.kernels.rewrites.products import MIN_SIDE, is_plain, is_small

# For an average with fewer terms than this, the passes saved would not repay the extra steps. The limit was chosen by
# hand.
MIN_TERMS = 1 << 16


class Average(NamedTuple):
    """An average as a quotient.

    Attributes:
        values: The array that is averaged, `v` above, with the features along the last axis.
        sums: The weighted sums. Along its axis number `axis`, it holds the numerator of each feature and then the
            denominator. It reads the operand `slot`, which must hold the result of `values` with a feature of ones
            appended.
    """

    values: Comprehension
    sums: Comprehension
    slot: int
    axis: int


def _normaliser(
    part: Monomial, column: Index, steps: Mapping[int, Comprehension], residuals: Mapping[int, int]
) -> Node | None:
    """Return the read of `z` if the weight in `part` is `exp(s - z)`, with `z` the logsumexp of `s` over `column`.

    The weight is the one coefficient of `part`. By now it also subtracts the rounding error of `z` (see
    `residuals.py`). Weights of that form add up to 1. For any other weight, return None.
    """
    (weight,) = part.coefficients
    for z in walk(weight):
        if z.op != "read" or z.slot not in residuals or not is_plain(z) or column in z.free:
            continue
        step = steps[z.slot]
        if [index.extent for index in step.reduced] != [column.extent]:
            continue
        logit = substitute(
            step.term, dict(zip((*step.axes, *step.reduced), (*z.args, expr.affine(column)), strict=True))
        )
        if part.guard is not expr.TRUE:
            if logit.op != "select" or logit.args[0] is not part.guard or not logit.args[2].equals(-math.inf):
                continue
            logit = logit.args[1]
        residual = expr.apply("stop", expr.read(residuals[z.slot], z.shape, z.dtype, z.args))
        if logit.dtype == weight.dtype and weight is expr.apply("exp", (logit - z) - residual):
            return z
    return None


def as_average(
    comp: Comprehension, steps: Mapping[int, Comprehension], residuals: Mapping[int, int], slot: int
) -> Average | None:
    """Return the step `comp` as a quotient, or None if it is not a large average.

    `steps` and `residuals` are as in `fusion.FusedProgram`, and `slot` must be unused.
    """
    if not residuals or comp.op != "sum" or not comp.is_dense:
        return None
    if len(comp.reduced) != 1 or comp.num_terms < MIN_TERMS:
        return None
    (column,) = comp.reduced
    for axis, feature in enumerate(comp.axes):
        parts = monomials(comp.term, [feature]) if feature in comp.term.free else []
        if len(parts) != 1 or len(parts[0].coefficients) != 1:
            continue
        factors, (weight,), guard = parts[0]
        value, z = product(factors), _normaliser(parts[0], column, steps, residuals)
        if not z or not is_small(value) or MIN_SIDE * volume(value.free) > comp.num_terms:
            continue
        points, wider = sorted(value.free - {feature}), Index(comp.next_id, feature.extent + 1, feature.name)
        stored = expr.read_along(slot, [*points, wider], value.dtype)
        term = expr.select(guard, replaced(weight, {z: expr.apply("stop", z)}) * stored, 0)
        sums = Comprehension.over([wider if each == feature else each for each in comp.axes], term, "sum", [column])
        return Average(Comprehension.over([*points, feature], value), sums, slot, axis)
    return None
