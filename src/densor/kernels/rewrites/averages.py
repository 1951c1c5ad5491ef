"""Recognising an average under softmax weights, so that its derivative need not go through the logsumexp.

Attention is such an average:

    z[i] = logsumexp(s[i, j] for j)
    out[i, e] += exp(s[i, j] - z[i]) * v[j, e]

Differentiated step by step, the gradient with respect to `s` takes three passes over the pairs (i, j): one through
`out`, and two through `z`. But `out` also equals `sum(w * v) / sum(w)`, with `w = exp(s - z)`, and that quotient is the
same for any `z`. So `z` can be held constant. The values of e are called *features*. If `v` gets one more feature that
is always 1, a single sum gives both the numerator and the denominator, and the gradient takes one pass. It is the
backward pass of FlashAttention (Dao et al., 2022).

`add_softmax_mean` builds that quotient directly, for a front end whose user has asked for such an average by name. Its
sum is the "softmax" reduction, which finds its own shift as it goes. So `z` is not needed, and the forward pass takes
one pass too (Milakov and Gimelshein, 2018).
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from densor.kernels.ir import expr
from densor.kernels.ir.affine import Index, axes_of, volume
from densor.kernels.ir.comprehension import Comprehension
from densor.kernels.ir.expr import Node
from densor.kernels.ir.program import Buffer, Program
from densor.kernels.ir.traversal import replaced, substitute, walk
from densor.kernels.rewrites.distributive import Monomial, monomials, product
from densor.kernels.rewrites.products import MIN_SIDE, is_plain, is_small

# For an average with fewer terms than this, the passes saved would not repay the extra steps. The limit was chosen by
# hand.
MIN_TERMS = 1 << 16


def add_softmax_mean(
    program: Program, name: str, axes: Sequence[Index], reduced: Sequence[Index], logit: Node, value: Node
) -> Buffer:
    """Add the steps that compute the mean of `value` over `reduced`, weighted by the softmax of `logit`.

    The mean is NaN where every logit is -inf, and it then adds nothing to any gradient.
    """
    # The feature of ones goes on an axis that the weights do not depend on, or else on a new axis.
    features = [axis for axis in axes if axis in value.free and axis not in logit.free]
    feature = max(features, key=lambda axis: axis.extent, default=Index(len(axes), 1, "feature"))
    wider = feature._replace(extent=feature.extent + 1)
    wide_axes = [wider if axis == feature else axis for axis in axes] if features else [*axes, wider]
    position = expr.affine(wider)
    with_ones = expr.select(expr.within(position, feature.extent), substitute(value, {feature: position}), 1)
    if is_small(value) and MIN_SIDE * volume(value.free) <= volume([*axes, *reduced]):
        points = [*(index for index in (*axes, *reduced) if index in value.free and index != feature), wider]
        own = axes_of([index.extent for index in points], [index.name for index in points])
        step = Comprehension.over(own, substitute(with_ones, dict(zip(points, map(expr.affine, own), strict=True))))
        with_ones = program.add_step(f"{name}_values", step).at(points)
    step = Comprehension.over(wide_axes, expr.apply("weighted", logit, with_ones), "softmax", reduced)
    sums = program.add_step(f"{name}_sums", step).at(wide_axes)
    numerator = substitute(sums, {wider: expr.affine(feature if features else 0)})
    denominator = substitute(sums, {wider: expr.affine(feature.extent)})
    mean = expr.select(~denominator.eq(0), numerator / denominator, math.nan)
    return program.add_step(name, Comprehension.over(axes, mean))


def with_known_shift(comp: Comprehension, slot: int) -> Comprehension:
    """Return a "softmax" comprehension as an ordinary sum. `slot` holds the shifts, in the shape of the output.

    Outputs with the same logits must have the same shift, so that their weights are computed only once.
    """
    logit, value = comp.term.args
    shift = expr.read(slot, comp.shape, comp.dtype, [expr.affine(a if a in logit.free else 0) for a in comp.axes])
    return comp.with_term("sum", expr.apply("softmax_weight", logit, shift) * value)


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

    The weight is the one coefficient of `part`. An earlier rewrite (`residuals.py`) has subtracted the rounding error
    `r` of `z` too, so the expression to match is `exp((s - z) - r)`. Weights of that form add up to 1. For any other
    weight, return None.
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
