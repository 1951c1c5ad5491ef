"""Forward-mode automatic differentiation, which is the rule for `jax.jvp`.

A comprehension computes `out[subscripts] op= term`, where the *term* is a scalar expression and `op` is a reduction. A
*tangent* is a directional derivative. `term_tangent` finds the tangent of the term by the chain rule, from the table
`PARTIALS`. The function `tangent` then differentiates the reduction. The tangent of every reduction is a weighted sum
of the tangents of its terms, in which the weight of a term is:

- 1, in a sum;
- `exp(term - out)`, in a logsumexp;
- 1 / (the number of ties) if the term equals the result and otherwise 0, in a max or a min;
- the product of all the other terms, in a product.

That sum is a comprehension with the same loops as the original. It recomputes the terms instead of storing them. A max
or a min that has no ties needs no loop, since only one term has a weight: see `winner_tangent`.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from densor.kernels.ir import expr
from densor.kernels.ir.affine import Index, axes_of, volume
from densor.kernels.ir.comprehension import Comprehension
from densor.kernels.ir.expr import Node, apply, select
from densor.kernels.ir.graph import postorder
from densor.kernels.ir.traversal import conjuncts, next_id, renamed, substitute, walk
from densor.kernels.rewrites.composite import is_extreme
from densor.kernels.rewrites.products import is_wide_sum
from densor.kernels.rules.slopes import asin_slope, atan2_slope, trigamma

# In a product of up to this many factors, each weight is multiplied out from all the other factors. That makes
# derivatives of every order exact even where some factors are 0, but takes quadratic time. The limit was chosen by
# hand.
SHORT_PRODUCT = 16
# The *winner* of a max or a min is the position of its extreme term. The derivative is computed from that term alone if
# each output has at least `MIN_CONTENDERS` terms, and all outputs together have `MIN_WINNER_TERMS`. Below that, the
# time saved would not repay compiling the extra kernels.
MIN_CONTENDERS, MIN_WINNER_TERMS = 64, 1 << 16


def _min_or_max(t: Node, y: Node, a: Node, b: Node) -> Node:
    """Return the contribution of `a` to the tangent of `y`, which is the min or the max of `a` and `b`.

    `t` is the tangent of `a`. The contribution is half of `t` at a tie. Otherwise it is `t` if `y` is `a` or NaN, and 0
    if not.
    """
    fraction = select(a.eq(b), expr.const(0.5, t.dtype), 1)
    return select(a.eq(y) | apply("ne", y, y), t * fraction, 0)


def _logaddexp(t: Node, y: Node, a: Node, b: Node) -> Node:
    # The select avoids a NaN where both arguments are -inf.
    return select(~a.eq(-math.inf), t * apply("sigmoid", a - b), 0)


def _pow_base(t: Node, y: Node, a: Node, b: Node) -> Node:
    # At `pow(0, 0)`, the formula would give 0 * inf.
    return select(~(b.eq(0) & a.eq(0)), t * (b * apply("pow", a, b - 1)), 0)


def _pow_exponent(t: Node, y: Node, a: Node, b: Node) -> Node:
    # At a base of 0, the logarithm is -inf, so the derivative is taken to be 0.
    return select(~a.eq(0), t * (y * apply("log", a)), 0)


def _tanh(t: Node, y: Node, a: Node) -> Node:
    # This form of the derivative keeps its relative accuracy in the tails, where 1 - y^2 would cancel.
    return t * (apply("sigmoid", a * 2) * apply("sigmoid", a * -2) * 4)


# Each elementwise operation has one rule for each of its arguments, or None where the derivative is 0. A rule takes the
# tangent `t` of that argument, the operation's result `y` and all its arguments, and returns the argument's
# contribution to the tangent of `y`. A rule may use only operations that every back end has. Then a derivative runs on
# the same back end as the original kernel, and so recomputes its terms with the same rounding.
PARTIALS: dict[str, tuple[Callable[..., Node] | None, ...]] = {
    "add": (lambda t, *_: t, lambda t, *_: t),
    "sub": (lambda t, *_: t, lambda t, *_: -t),
    "neg": (lambda t, *_: -t,),
    "mul": (lambda t, y, a, b: t * b, lambda t, y, a, b: t * a),
    "div": (lambda t, y, a, b: t / b, lambda t, y, a, b: -t * (y / b)),
    "min": (_min_or_max, lambda t, y, a, b: _min_or_max(t, y, b, a)),
    "max": (_min_or_max, lambda t, y, a, b: _min_or_max(t, y, b, a)),
    "abs": (lambda t, y, a: select(a >= 0, t, -t),),
    "sqrt": (lambda t, y, a: t * (0.5 / y),),
    "exp": (lambda t, y, a: t * y,),
    "expm1": (lambda t, y, a: t * apply("exp", a),),
    "log": (lambda t, y, a: t / a,),
    "exp2": (lambda t, y, a: t * (y * math.log(2)),),
    "log2": (lambda t, y, a: t * (math.log2(math.e) / a),),
    "log10": (lambda t, y, a: t * (math.log10(math.e) / a),),
    "log1p": (lambda t, y, a: t / (a + 1),),
    "tanh": (_tanh,),
    "sin": (lambda t, y, a: t * apply("cos", a),),
    "cos": (lambda t, y, a: -t * apply("sin", a),),
    "erf": (lambda t, y, a: t * (apply("exp", -(a * a)) * (2 / math.sqrt(math.pi))),),
    "erfc": (lambda t, y, a: t * (apply("exp", -(a * a)) * (-2 / math.sqrt(math.pi))),),
    "tan": (lambda t, y, a: t * (y * y + 1),),
    "asin": (lambda t, y, a: t * asin_slope(a),),
    "acos": (lambda t, y, a: -t * asin_slope(a),),
    "atan": (lambda t, y, a: t / (a * a + 1),),
    "atan2": (lambda t, y, a, b: t * atan2_slope(b, a, b), lambda t, y, a, b: -t * atan2_slope(a, a, b)),
    "sinh": (lambda t, y, a: t * apply("cosh", a),),
    "cosh": (lambda t, y, a: t * apply("sinh", a),),
    "lgamma": (lambda t, y, a: t * apply("digamma", a),),
    "digamma": (lambda t, y, a: t * trigamma(a),),
    "sigmoid": (lambda t, y, a: t * (y * apply("sigmoid", -a)),),
    "logaddexp": (_logaddexp, lambda t, y, a, b: _logaddexp(t, y, b, a)),
    "pow": (_pow_base, _pow_exponent),
    # This is the softmax weight of a logsumexp's term. It is `exp(term - out)`, or 0 where that would be NaN. Its
    # arguments are the term and the logsumexp `out`.
    "softmax_weight": (lambda t, y, *_: t * y, lambda t, y, *_: -t * y),
    "cast": (lambda t, y, a: expr.cast(t, y.dtype),),
    "floor": (None,),
    "ceil": (None,),
    "trunc": (None,),
    "stop": (None,),
    "stored": (None, lambda t, *_: t),
    "ranked": (lambda t, *_: t, None),
}


class _Reduction(NamedTuple):
    """What the rules below need to know of a reduction, whether it is a whole comprehension or a `reduce` node."""

    term: Node
    indices: tuple[Index, ...] | None  # The reduced indices, or None for a scatter (see `Comprehension`).
    result: Node
    # `fold(op, term, then)` returns an expression for the reduction `op` of another `term`, over the same indices. The
    # optional function `then` is applied to the result of that reduction.
    fold: Callable[..., Node]


def _extreme(r: _Reduction, t: Node) -> Node:
    """Weight the tangent of a term of a max or a min. The terms that equal the result get equal weights."""
    attains = is_extreme(r.term, r.result)
    weight = r.fold("sum", expr.cast(attains, t.dtype), lambda ties: 1 / ties)
    return select(attains, t * weight, 0)


def _product(r: _Reduction, t: Node) -> Node:
    """Weight the tangent of a factor by the product of all the other factors.

    In a long product or a scatter, that weight is the result divided by the factor. A zero factor cannot be divided by,
    so its weight is the product of the nonzero factors times the product of the other zeros.
    """
    if r.indices is not None and volume(r.indices) <= SHORT_PRODUCT:
        others, values = renamed(r.indices, next_id([r.term, r.result, t], r.indices))
        is_this_factor = expr.all_of(expr.same(expr.affine(index), values[index]) for index in r.indices)
        return t * expr.reduce("prod", others, select(~is_this_factor, substitute(r.term, values), 1))
    zero = r.term.eq(0)
    count = r.fold("sum", expr.cast(zero, expr.I32))
    zeros = r.fold("sum", select(zero, r.term, 0))  # This is 0, but its tangent is the sum of the zeros' tangents.
    # The product of the other zeros is written as an expression, not as 0, so that higher derivatives can differentiate
    # it. With two zeros, the other zero is `zeros - r.term`. With three or more, the product of the other zeros is 0
    # and has a first derivative of 0. `flat`, which is `zeros ** 1.5`, stands in for it because it has both properties.
    # The second derivative of `flat` is infinite, so the product's third derivative is inf or NaN, not silently wrong.
    flat = r.fold("sum", select(zero, r.term, 0), lambda total: apply("pow", total, expr.const(1.5, t.dtype)))
    other_zeros = select(count > 1, select(count > 2, flat, zeros - r.term), 1)
    nonzero = r.fold("prod", select(~zero, r.term, 1))
    return t * select(zero, nonzero * other_zeros, r.result / r.term)


# Each function takes a reduction and the tangent of one of its terms, and returns that tangent times the term's weight.
_WEIGHTED: dict[str, Callable[[_Reduction, Node], Node]] = {
    "sum": lambda r, t: t,
    "logsumexp": lambda r, t: t * apply("softmax_weight", r.term, r.result),
    "max": _extreme,
    "min": _extreme,
    "prod": _product,
}


def _reduce_tangent(node: Node, t: Node) -> Node:
    """Return the tangent of a `reduce` node, a reduction inside an expression, given the tangent `t` of its term."""
    indices = node.indices
    if node.reduction == "array":
        return expr.reduce("array", indices, t)

    def fold(op: str, term: Node, then: Callable[[Node], Node] = lambda x: x) -> Node:
        return then(expr.reduce(op, indices, term))

    return expr.reduce("sum", indices, _WEIGHTED[node.reduction](_Reduction(node.args[0], indices, node, fold), t))


def _node_tangent(node: Node, tangents: list[Node | None]) -> Node | None:
    """Return the tangent of `node`, given the tangent of each of its arguments. None stands for zero."""
    zero = expr.const(0, node.dtype)
    if node.op == "select":
        _, then, otherwise = tangents
        return select(node.args[0], then or zero, otherwise or zero)
    if node.rule:
        return node.rule(node.args[1:], tangents[1:]) if any(tangents[1:]) else None
    if node.op == "reduce":
        return _reduce_tangent(node, tangents[0] or zero)
    if node.op == "mul" and node.args[0] is node.args[1]:
        return (tangents[0] or zero) * node.args[0] * 2
    if node.op == "call":
        parts = [t * expr.call(node.function, node.args, (*node.partials, n)) for n, t in enumerate(tangents) if t]
    else:
        rules = zip(PARTIALS[node.op], tangents, strict=True)
        parts = [rule(t, node, *node.args) for rule, t in rules if rule and t]
    return functools.reduce(operator.add, parts) if parts else None


def term_tangent(comp: Comprehension, tangent_slots: Mapping[int, int]) -> Node | None:
    """Return the tangent of the term of `comp`, or None if it is zero.

    Operands are named by numbers, their *slots*. `tangent_slots` maps the slot of each operand that has a nonzero
    tangent to the slot that holds that tangent.
    """
    known: dict[Node, Node | None] = {}
    for node in comp.nodes:
        if node.dtype.kind != "f":
            continue
        if node.op == "read" and node.slot in tangent_slots:
            known[node] = expr.read(tangent_slots[node.slot], node.shape, node.dtype, node.args)
        elif any(tangents := [known.get(arg) for arg in node.args]):
            known[node] = _node_tangent(node, tangents)
    return known.get(comp.term)


def tangent(comp: Comprehension, t: Node, out_slot: int, store: Callable[[Comprehension], int]) -> Comprehension:
    """Return the comprehension that computes the tangent of `comp`.

    `t` is the tangent of its term, and `out_slot` is the slot that holds the result of `comp`. `store` computes an
    auxiliary comprehension, such as the count of ties, and returns the slot that holds it. For a logsumexp, the caller
    must still multiply the computed tangent by the correction that `primitive.bind` describes.
    """

    def fold(op: str, term: Node, then: Callable[[Node], Node] | None = None) -> Node:
        slot = store(comp.with_term(op, term))
        if then:
            # Apply `then` in a comprehension of its own, so that it runs once for each element, not for each term.
            axes = axes_of(comp.shape)
            element = expr.read_along(slot, axes, term.dtype)
            slot = store(Comprehension.over(axes, then(element)))
        return comp.read_back(slot, term.dtype)

    reduction = _Reduction(comp.term, comp.reduced if comp.is_dense else None, comp.read_back(out_slot, t.dtype), fold)
    return comp.with_term("sum", _WEIGHTED[comp.op](reduction, t))


def _tolerates_rounding(term: Node) -> bool:
    """Return whether the tangent of `term` changes only slightly if its wide sums are rounded differently.

    A wide sum is a nested sum that a back end may compute as a matrix product (see `rewrites/products.py`). The tangent
    tolerates other rounding if each such sum, or its square root, is only added and multiplied. By contrast, take
    `sqrt(d - least)`, where `least` is the stored minimum of a wide sum `d`. If `d` were recomputed slightly lower, the
    result would be NaN.
    """

    def linear_args(node: Node) -> Sequence[Node]:
        if node.op in ("add", "sub", "neg", "mul", "cast"):
            return node.args
        return {"select": node.args[1:], "div": node.args[:1]}.get(node.op, ())

    for node in postorder([term], linear_args):
        if not is_wide_sum(node.args[0] if node.op == "sqrt" else node):
            others = [arg for arg in node.args if arg not in linear_args(node)]
            if any(map(is_wide_sum, walk(*others))):
                return False
    return True


def has_winner(comp: Comprehension) -> bool:
    """Return whether `comp` is a max or a min whose derivative should go by the position of its extreme term.

    Finding that position takes a pass over all the terms. So it is not worthwhile for a term under a condition on its
    indices, such as a band `i - j >= 0`, whose loops would otherwise skip most of the terms. The term must also pass
    `_tolerates_rounding`, because at the winner a nested sum is recomputed on its own, and so may round differently
    from the matrix product that gave it before.
    """
    if comp.op not in ("max", "min") or not comp.is_dense or len(comp.reduced) != 1:
        return False
    is_banded = comp.term.op == "select" and any(part.op == "nonneg" for part in conjuncts(comp.term.args[0]))
    is_long = MIN_CONTENDERS <= comp.reduced[0].extent < 1 << 31 and comp.num_terms >= MIN_WINNER_TERMS
    return is_long and not is_banded and _tolerates_rounding(comp.term)


def winner_tangent(comp: Comprehension, t: Node, winner_slot: int) -> Comprehension:
    """Return the tangent of a max or a min that has no ties: the tangent `t` of the term at the winner's position.

    `comp` may also be the reduction "smallest", which keeps the k least terms, each with an integer label (see
    `expr.ranked`). Each output element then has k winners. Their labels are used as their positions, so a term's label
    must be the reduced index itself.
    """
    (index,) = comp.reduced
    axes = list(comp.axes)
    if comp.op == "smallest":
        assert comp.term.args[1] is expr.affine(index), "terms with labels of their own have no derivative"
        axes.append(Index(next_id([t], comp.indices), comp.term.size, "rank"))
    # Clamping the position shows the back ends that every read is in range.
    low, high = (expr.const(bound, expr.I32) for bound in (0, index.extent - 1))
    position = apply("min", apply("max", expr.read_along(winner_slot, axes, expr.I32), low), high)
    return Comprehension.over(axes, substitute(t, {index: position}))
