"""Forward-mode differentiation. The tangent of every reduction is a sum of weighted tangents of its terms."""

import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from densor.kernels.ir import expr
from densor.kernels.ir.affine import Index, volume
from densor.kernels.ir.comprehension import Comprehension
from densor.kernels.ir.expr import Node, select
from densor.kernels.ir.rewrite import next_id, renamed, substitute
from densor.kernels.rewrites.composite import is_extreme
from densor.kernels.rules.partials import PARTIALS

SHORT_PRODUCT = 16  # up to here, each factor's weight is the product of all the others

Store = Callable[[Comprehension], int]  # computes a comprehension, and gives the slot that holds it


@dataclass(frozen=True)
class _Reduction:
    """What a rule needs of a reduction, be it a whole comprehension or one inside an expression."""

    term: Node
    indices: tuple[Index, ...] | None  # None for a scatter
    result: Node
    # fold(op, term, then): another reduction over the same range, with `then` applied to its result
    fold: Callable[..., Node]


def _sum(r: _Reduction, t: Node) -> Node:
    return t


def _logsumexp(r: _Reduction, t: Node) -> Node:
    return t * expr.apply("share", r.term, r.result)


def _extreme(r: _Reduction, t: Node) -> Node:
    hit = is_extreme(r.term, r.result)
    weight = r.fold("sum", expr.cast(hit, t.dtype), lambda ties: 1 / ties)
    return select(hit, t * weight, 0)


def _product(r: _Reduction, t: Node) -> Node:
    if r.indices is not None and volume(r.indices) <= SHORT_PRODUCT:
        others, values = renamed(r.indices, next_id([r.term, r.result, t], r.indices))
        itself = expr.all_of(expr.same(expr.affine(index), values[index]) for index in r.indices)
        return t * expr.reduce("prod", others, select(~itself, substitute(r.term, values), 1))
    zero = r.term.eq(0)
    count = r.fold("sum", expr.cast(zero, expr.I32))
    zeros = r.fold("sum", select(zero, r.term, 0))  # 0, but with the derivative of the zero factors
    # With three zeros or more, the other zeros' product is flat to first order. So is this power, whose
    # infinite curvature makes a third derivative come out non-finite instead of wrong.
    flat = r.fold("sum", select(zero, r.term, 0), lambda total: expr.apply("pow", total, expr.const(1.5, t.dtype)))
    other_zeros = select(count > 1, select(count > 2, flat, zeros - r.term), 1)
    nonzero = r.fold("prod", select(~zero, r.term, 1))
    return t * select(zero, nonzero * other_zeros, r.result / r.term)


_WEIGHTED = {"sum": _sum, "logsumexp": _logsumexp, "max": _extreme, "min": _extreme, "prod": _product}


def _nested(node: Node, t: Node) -> Node:
    op, indices = node.reduction, node.indices

    def fold(op: str, term: Node, then: Callable[[Node], Node] = lambda x: x) -> Node:
        return then(expr.reduce(op, indices, term))

    return expr.reduce("sum", indices, _WEIGHTED[op](_Reduction(node.args[0], indices, node, fold), t))


def _node_tangent(node: Node, tangents: list[Node | None]) -> Node | None:
    zero = expr.const(0, node.dtype)
    if node.op == "select":
        return select(node.args[0], tangents[1] or zero, tangents[2] or zero)
    if node.op == "reduce":
        return _nested(node, tangents[0] or zero)
    if node.op == "mul" and node.args[0] is node.args[1]:
        return (tangents[0] or zero) * node.args[0] * 2
    if node.op == "call":
        name, partials = node.function, node.partials
        parts = [t * expr.call(name, node.args, (*partials, n)) for n, t in enumerate(tangents) if t]
    else:
        rules = zip(PARTIALS[node.op], tangents, strict=True)
        parts = [rule(t, node, *node.args) for rule, t in rules if rule and t]
    return functools.reduce(operator.add, parts) if parts else None


def term_tangent(comp: Comprehension, slots: Mapping[int, int]) -> Node | None:
    """The tangent of the term, or None for zero. `slots` says where each operand's tangent is."""
    found: dict[Node, Node | None] = {}
    for node in comp.nodes:
        if node.dtype.kind != "f":
            continue
        if node.op == "read" and node.slot in slots:
            found[node] = expr.read(slots[node.slot], node.shape, node.dtype, node.args)
        elif any(tangents := [found.get(arg) for arg in node.args]):
            found[node] = _node_tangent(node, tangents)
    return found.get(comp.term)


def tangent(comp: Comprehension, t: Node, output: int, store: Store) -> Comprehension:
    """The tangent of `comp`, given that of its term and the slot of its result. A logsumexp's lacks the correction."""

    def fold(op: str, term: Node, then: Callable[[Node], Node] | None = None) -> Node:
        slot = store(comp.with_term(op, term))
        if then:
            axes = [Index(axis, extent, f"o{axis}") for axis, extent in enumerate(comp.shape)]
            element = expr.read(slot, comp.shape, term.dtype, [expr.affine(axis) for axis in axes])
            slot = store(Comprehension.over(axes, then(element)))
        return comp.read_back(slot, term.dtype)

    reduction = _Reduction(comp.term, comp.reduced if comp.is_dense else None, comp.read_back(output, t.dtype), fold)
    return comp.with_term("sum", _WEIGHTED[comp.op](reduction, t))
