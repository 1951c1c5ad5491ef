"""Finding the matrix products inside a comprehension.

Many comprehensions have a term for each *pair* of a *row* i and a *column* j, and wide vectors of *features* for each
row and each column. They can hold matrix products of two kinds. Attention has both:

    out[i, e] += exp(sum(q[i, c] * k[j, c] for c) - z[i]) * v[j, e]

- An *inner product* is a *wide* sum inside the term, meaning one of at least `MIN_WIDTH` terms. It depends on the row
  and on the column, but none of the reads that it sums depends on both. Here it is the sum over c. A squared distance
  is an inner product too.
- An *outer sum* is a sum over the columns whose output has axes, here e, that the costly part of the term does not
  depend on. That part is the pair's *weight*.

A back end that knows this computes the inner products for a tile of pairs, turns them into weights, and multiplies that
tile of weights by the columns' features, as FlashAttention does (Dao et al., 2022). Derivatives of every order have the
same form, once `distributive.nest_sums` has nested their sums.

A back end may compute an inner product with other rounding than an ordinary nested sum has. But the derivative of a max
or a logsumexp must see exactly the terms that the reduction saw. So a sum may be computed as a matrix product only if
that also happens in every kernel that is derived from its program, such as the gradient. `pin_irregular_sums` marks the
sums for which that is not certain.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from densor.kernels.ir import expr
from densor.kernels.ir.affine import Index, volume
from densor.kernels.ir.comprehension import Comprehension, spanning_index
from densor.kernels.ir.expr import Node
from densor.kernels.ir.graph import postorder
from densor.kernels.ir.traversal import rewrite, walk
from densor.kernels.rewrites.distributive import is_costly, monomials, product, sum_over, total

# A nested sum is wide if it has at least this many terms. A narrower one is unrolled by the native back ends.
MIN_WIDTH = 16
# A product needs at least this many rows and columns, or else too little is reused to repay packing its operands.
MIN_SIDE = 16
# Without an inner product, an outer sum needs at least this many features. With fewer, the ordinary loops (those that a
# back end uses for any other comprehension) keep the sums of all the features in registers at once, and so also compute
# each weight only once.
MIN_FEATURES = 8
# A back end copies the features of a block of rows into a buffer. If an inner product had more terms than this, or an
# outer sum more features, that buffer would not fit in a core's cache, so the ordinary loops are used.
MAX_WIDTH = 1 << 14
# A comprehension that is just a matrix product is left to the ordinary loops if it has fewer output elements than this,
# because those loops can split its sum among threads.
_MIN_PRODUCT_SIZE = 1 << 14


def is_wide_sum(node: Node) -> bool:
    is_sum = node.op == "reduce" and node.reduction == "sum" and node.dtype.kind == "f"
    return is_sum and volume(node.indices) >= MIN_WIDTH


def outermost(*roots: Node) -> list[Node]:
    """Return the nodes under `roots` that are not inside a nested reduction, with arguments before their users."""
    return postorder(roots, lambda node: () if node.op == "reduce" else node.args)


def summed_reads(node: Node) -> list[Node]:
    """Return the reads in the nested reduction `node` that depend on one of its indices."""
    return [each for each in walk(node) if each.op == "read" and not each.free.isdisjoint(node.indices)]


def is_plain(read: Node) -> bool:
    """Return whether each subscript of `read` is a different index that spans its axis."""
    indices = set(map(spanning_index, read.args, read.shape))
    return None not in indices and len(indices) == len(read.args)


def is_small(value: Node) -> bool:
    """Return whether `value` has a read that depends on all of its indices.

    An array of `value` over those indices then has no more elements than that read covers, so it is cheap to store.
    """
    return any(node.op == "read" and node.free == value.free for node in walk(value))


def pin_irregular_sums(steps: Mapping[int, Comprehension]) -> dict[int, Comprehension]:
    """Return the steps of a program, in which every wide sum is marked `in_order` if any of them is irregular.

    A back end adds up an `in_order` sum as it is written, and never as a matrix product. A wide sum is irregular if it
    is inside another nested reduction, or has a read that `is_plain` rejects. Differentiation could move the sum out of
    that reduction, or make the read plain. The sum might then be a matrix product in the derivative but not in the
    original kernel, and the two would round differently. All the sums are marked together, because two steps may spell
    out the same sum and rely on getting the same value.
    """
    reductions = [node for comp in steps.values() for node in outermost(comp.term) if node.op == "reduce"]
    is_nested = any(map(is_wide_sum, walk(*(node.args[0] for node in reductions))))
    if not is_nested and all(is_plain(read) for node in filter(is_wide_sum, reductions) for read in summed_reads(node)):
        return dict(steps)

    def pin(node: Node) -> Node:
        return expr.marked(node, in_order=True) if is_wide_sum(node) else node

    return {slot: replace(comp, term=rewrite([comp.term], pin)[0]) for slot, comp in steps.items()}


class Pairs(NamedTuple):
    """The roles of the indices of a comprehension that holds matrix products. Any other index is a batch index.

    Attributes:
        row: An output axis if possible, and otherwise a reduced index.
        column: A reduced index, unless the comprehension is *pointwise*, which means that it reduces over no index.
        features: The output axes of an outer sum that its weights do not depend on, or () if there is no outer sum.
        width: The total number of terms of the inner products of one pair, or 0 if there are none.
    """

    row: Index
    column: Index
    features: tuple[Index, ...]
    width: int


def find_pairs(comp: Comprehension) -> Pairs | None:
    """Return the roles of the indices of `comp`, or None if it has neither an inner product nor an outer sum."""
    if not comp.is_dense:
        return None
    # Of a `fallback` node (see `expr.fallback`), only the quick formula is searched, since the slow one seldom runs.
    nodes = postorder([comp.term], lambda node: {"reduce": (), "fallback": node.args[:1]}.get(node.op, node.args))
    nodes = [node for node in nodes if node.op != "fallback"]
    sums = {node: summed_reads(node) for node in nodes if is_wide_sum(node) and volume(node.indices) <= MAX_WIDTH}
    found = []
    long = [index for index in comp.indices if index.extent >= MIN_SIDE]
    for row, column in itertools.permutations(long, 2):
        if comp.reduced and column not in comp.reduced:
            continue
        pair = {row, column}
        products = [
            node for node, reads in sums.items() if pair <= node.free and not any(pair <= r.free for r in reads)
        ]
        weights = products or [node for node in nodes if is_costly(node) and pair <= node.free]
        if comp.op == "softmax":
            weights = [*products, comp.term.args[0]] if products or pair <= comp.term.args[0].free else []
        features = tuple(axis for axis in comp.axes if not any(axis in node.free for node in weights))
        is_outer_sum = comp.op in expr.SUMS and comp.dtype.kind == "f" and not comp.term.free.isdisjoint(features)
        features = features if is_outer_sum and comp.reduced else ()
        if products or (weights and row in comp.axes and MIN_FEATURES <= volume(features) <= MAX_WIDTH):
            found.append(Pairs(row, column, features, sum(volume(node.indices) for node in products)))

    def merit(pairs: Pairs) -> tuple[int, ...]:
        # The rows are vectorised, so a pointwise comprehension should have them along the last axis of its output.
        is_contiguous = comp.is_pointwise and pairs.row == comp.axes[-1]
        return pairs.width, pairs.row in comp.axes, is_contiguous, pairs.row.extent * pairs.column.extent

    return max(found, key=merit, default=None)


def _is_inner_product(comp: Comprehension) -> bool:
    """Return whether a sum is best computed as an inner product for each output element.

    That is so for a squared distance, for a dot product times a costly factor that does not depend on the summed
    indices, and for a comprehension that is just a matrix product, with enough output elements to divide among threads.
    """
    is_sum = comp.op == "sum" and comp.is_dense and comp.dtype.kind == "f"
    if not is_sum or volume(comp.reduced) < MIN_WIDTH or not comp.term.free >= set(comp.reduced):
        return False
    parts = monomials(comp.term, comp.reduced)
    if any(is_costly(node) for each in parts for node in walk(*each.factors)):
        return False
    if comp.size >= _MIN_PRODUCT_SIZE and all(f.op == "read" and is_plain(f) for each in parts for f in each.factors):
        return True
    has_difference = any(factor.op == "sub" for each in parts for factor in each.factors)
    return has_difference or any(is_costly(node) for each in parts for node in walk(*each.coefficients))


def may_hold_products(comp: Comprehension) -> bool:
    """Return whether `expose_products` or `distances.py` could change `comp`, or `find_pairs` finds products in it."""
    return any(map(is_wide_sum, comp.nodes)) or _is_inner_product(comp) or find_pairs(comp) is not None


def _regrouped(term: Node, features: Sequence[Index]) -> Node:
    """Return the term of an outer sum as a sum of products, each of a weight and the factors that have features."""
    return total(each.times(product(each.factors)) for each in monomials(term, features))


def expose_products(comp: Comprehension) -> Comprehension:
    """Return `comp` with its sums and products regrouped, so that back ends can find its matrix products.

    For example, a factor that does not depend on the index of a wide sum is moved out of the sum. Whether a nested sum
    is regrouped depends only on that sum, so it rounds in the same way in every kernel.
    """

    def without_coefficients(node: Node) -> Node:
        if not is_wide_sum(node) or node.in_order or node.args[0].free.isdisjoint(node.indices):
            return node
        return sum_over(node.indices, node.args[0])

    comp = replace(comp, term=rewrite([comp.term], without_coefficients)[0])
    if _is_inner_product(comp):
        pointwise = replace(comp, indices=comp.axes, term=sum_over(comp.reduced, comp.term))
        if find_pairs(pointwise):
            return pointwise
    pairs = find_pairs(comp)
    return (
        replace(comp, term=_regrouped(comp.term, pairs.features))
        if pairs and pairs.features and comp.op == "sum"
        else comp
    )
