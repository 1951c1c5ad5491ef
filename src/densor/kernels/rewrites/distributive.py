"""Moving factors out of sums, by the distributive law.

The gradient of attention contains a sum of this form, which has a term for every i, j, e and c:

    out[i, c] += g[i, e] * v[j, e] * w(i, j) * k[j, c]

Only two of its factors depend on e. So the sum over e can be taken first, once for each pair (i, j):

    out[i, c] += sum(g[i, e] * v[j, e] for e) * w(i, j) * k[j, c]

That divides the work by the extent of e or of c, and leaves two matrix products. The method is known as variable
elimination, or the generalised distributive law (Aji and McEliece, 2000). It changes the order of the multiplications
and additions, and so the rounding, but every rounding error is still relative to the sum of the terms' magnitudes.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from densor.kernels.ir import expr
from densor.kernels.ir.affine import Index, volume
from densor.kernels.ir.comprehension import Comprehension
from densor.kernels.ir.expr import Node
from densor.kernels.ir.graph import postorder
from densor.kernels.ir.traversal import substitute, walk

# An expression is split into at most this many monomials, each of at most this many factors and coefficients, so that
# the rewrite takes linear time. The limit was chosen by hand, and is enough for third derivatives of a Gaussian.
_MAX_PARTS = 16
# Each of these operations takes about one instruction. Any other operation is *costly*, so it pays to avoid repeating
# it.
_CHEAP = {"const", "affine", "nonneg", "read", "cast", "add", "sub", "mul", "neg", "abs", "min", "max", "select"}
_CHEAP |= {"stop", "and", "or", "not", *expr.COMPARISONS}


class Monomial(NamedTuple):
    """The product of `coefficients` and `factors` where `guard` holds, and 0 elsewhere.

    A monomial is taken with respect to some indices. Each factor depends on at least one of them, and the guard and the
    coefficients depend on none.
    """

    factors: tuple[Node, ...]
    coefficients: tuple[Node, ...] = ()
    guard: Node = expr.TRUE

    def times(self, value: Node) -> Node:
        """Return the monomial with `value` in place of the product of its factors."""
        return expr.select(self.guard, product(self.coefficients) * value if self.coefficients else value, 0)

    def scaled(self, coefficient: Node) -> "Monomial":
        return self._replace(coefficients=(*self.coefficients, coefficient))


def product(nodes: Iterable[Node]) -> Node:
    """Multiply `nodes`, starting with those that take the fewest values, so that partial products can be hoisted."""
    return functools.reduce(operator.mul, sorted(nodes, key=lambda node: volume(node.free)))


def total(nodes: Iterable[Node]) -> Node:
    return functools.reduce(operator.add, nodes)


def is_costly(node: Node) -> bool:
    """Return whether the operation `node` takes many instructions, as `exp` or a nested reduction does."""
    return node.op not in _CHEAP


def _split(node: Node, parts: Sequence[list[Monomial] | None]) -> list[Monomial] | None:
    """Return `node` as monomials, or None if it must stay one factor.

    `parts` holds the monomials of each argument, or None for an argument that does not depend on the indices.
    """
    first, last = node.args[0], node.args[-1]
    minus_one = expr.const(-1, node.dtype)

    def unguarded(part: list[Monomial], arg: Node) -> list[Monomial]:
        # A guard cannot move out of a product. Where the guard is false and `b` is NaN, `(guard ? a : 0) * b` is NaN,
        # but `guard ? a * b : 0` is 0.
        return part if all(each.guard is expr.TRUE for each in part) else [Monomial((arg,))]

    match node.op, parts:
        case "neg", [list(part)]:
            return [each.scaled(minus_one) for each in part]
        case "mul", [list(part), None]:
            return [each.scaled(last) for each in unguarded(part, first)]
        case "mul", [None, list(part)]:
            return [each.scaled(first) for each in unguarded(part, last)]
        case "div", [list(part), None]:
            return [each.scaled(1 / last) for each in unguarded(part, first)]
        case "mul", [list(left), list(right)]:
            pairs = (unguarded(left, first), first), (unguarded(right, last), last)
            a, b = (part[0] if len(part) == 1 else Monomial((arg,)) for part, arg in pairs)
            return [Monomial(a.factors + b.factors, a.coefficients + b.coefficients)]
        case "select", [None, list(part), None] if last.equals(0):
            return [each._replace(guard=first & each.guard) for each in part]
        case "add" | "sub", [list(left), list(right)]:
            # A difference such as `x[i, c] - y[j, c]` is exact if its two sides are close, and summing the sides
            # separately would lose that accuracy. So it must stay one factor. Addends that are products have been
            # rounded anyway, so nothing is lost by summing them separately.
            if all(len(each.factors) > 1 or any(c.free for c in each.coefficients) for each in left + right):
                return left + [each.scaled(minus_one) if node.op == "sub" else each for each in right]
    return None


def monomials(term: Node, indices: Collection[Index]) -> list[Monomial]:
    """Return monomials with respect to `indices` that add up to `term`, which must depend on one of those indices."""

    def children(node: Node) -> list[Node]:
        is_arithmetic = node.op in ("neg", "mul", "div", "select", "add", "sub")
        return [arg for arg in node.args if not arg.free.isdisjoint(indices)] if is_arithmetic else []

    known: dict[Node, list[Monomial]] = {}
    for node in postorder([term], children):
        parts = _split(node, [known.get(arg) for arg in node.args]) if children(node) else None
        sizes = [len(parts), *(len(each.factors) + len(each.coefficients) for each in parts)] if parts else []
        known[node] = parts if parts and max(sizes) <= _MAX_PARTS else [Monomial((node,))]
    return known[term]


def sum_over(indices: Sequence[Index], term: Node) -> Node:
    """Return the sum of `term` over `indices`, with everything that does not depend on them moved outside the sum."""
    parts = monomials(term, indices)
    return total(each.times(expr.reduce("sum", indices, product(each.factors))) for each in parts)


def _inner_work(comp: Comprehension, indices: Sequence[Index]) -> int | None:
    """Return the number of terms in the sums over `indices`, or None if taking those sums first would save nothing.

    There is one sum for each monomial of the term. Taking a sum first saves work under two conditions. First, no single
    read depends on all the indices of the sum's factors, just as none does in a matrix product. Second, either the sum
    is the same for all the values of some other index, or it has a costly coefficient, which is then computed once and
    not for each term. A sum whose terms each need a nested reduction is left alone, since back ends look for matrix
    products only among the outermost nested reductions (see `products.py`).
    """
    work = 0
    for each in monomials(comp.term, indices):
        nodes = walk(*each.factors)
        free = product(each.factors).free.union(indices)
        is_reused = volume(free) < comp.num_terms
        has_costly_coefficient = any(map(is_costly, walk(each.guard, *each.coefficients)))
        if any(node.op == "read" and node.free == free for node in nodes) or not (is_reused or has_costly_coefficient):
            return None
        if any(node.op == "reduce" and not node.free.isdisjoint(indices) for node in nodes):
            return None
        work += volume(free)
    return work


def nest_sums(comp: Comprehension) -> Comprehension:
    """Return `comp` with some of its reduced indices summed first, inside the term, where that saves work.

    Indices that occur in the same reads are summed together. At least one reduced index is left to the comprehension.
    """
    units = [index for index in comp.reduced if index.extent == 1]
    if comp.op == "sum" and comp.is_dense and 0 < len(units) < len(comp.reduced):  # A sum of one term is that term.
        term = expr.cast(substitute(comp.term, dict.fromkeys(units, expr.affine(0))), comp.dtype)
        comp = replace(comp, indices=tuple(index for index in comp.indices if index not in units), term=term)
    while comp.op == "sum" and comp.dtype.kind == "f":
        groups = defaultdict(list)
        for index in comp.reduced:
            if index in comp.term.free and not any(index in subscript.free for subscript in comp.subscripts):
                groups[frozenset(read for read in comp.reads if index in read.free)].append(index)
        proper = [group for group in groups.values() if 1 < volume(group) < volume(comp.reduced)]
        options = [(work, volume(group), group) for group in proper if (work := _inner_work(comp, group))]
        if not options:
            break
        *_, inner = min(options)
        indices = tuple(index for index in comp.indices if index not in inner)
        comp = Comprehension("sum", comp.shape, comp.subscripts, indices, sum_over(inner, comp.term), comp.name)
    return comp
