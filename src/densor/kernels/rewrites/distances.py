"""Turning differences of points into matrix products, without losing accuracy.

A squared distance is a matrix product once it is expanded: `|x - y|^2 = |x|^2 + |y|^2 - 2 x . y`. So is its gradient
with respect to x, which is a sum over the points y with a weight w for each pair: `sum(w (x - y)) = x sum(w) - sum(w
y)`. The expanded forms need half as many operations, but their rounding errors are relative to the norms of x and y,
and not to the distance. Two measures keep them accurate.

First, both sets of points are moved by a common *centre*, which makes the norms about as small as they can be. Each
coordinate of the centre is the median of a sample of the points. A median ignores outliers, and is itself one of the
values, so integer coordinates are still integers after the move, and their distances stay exact.

Second, every pair is tested. It is *far* if its squared distance is over `1 / _MAX_CANCELLATION` of the sum of the two
squared norms. Relative to the squared distance, the rounding errors then grow by at most a factor of
`_MAX_CANCELLATION`. Any other pair is computed from differences, as it was written. That covers a point against itself,
near-duplicates, tight clusters and values that are not finite. The choice is a `fallback` node, whose *quick* formula
is the expanded one and whose *slow* formula takes differences. The choice depends only on the operands and the pair, so
every kernel makes the same choice.

A derivative needs the distances again. If their matrix is not much larger than the points, `with_stored_distances` has
it computed once and read after that.

`products.py` defines row, column, features, inner product, outer sum and weight.
"""

import itertools
import math
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from densor.kernels.ir import expr, formulas
from densor.kernels.ir.affine import Affine, Index, axes_of, volume
from densor.kernels.ir.comprehension import Comprehension
from densor.kernels.ir.expr import Node
from densor.kernels.ir.graph import postorder
from densor.kernels.ir.program import Buffer, Program
from densor.kernels.ir.traversal import replaced, rewrite, substitute
from densor.kernels.rewrites.distributive import Monomial, monomials, product, total
from densor.kernels.rewrites.products import MIN_WIDTH, Pairs, find_pairs, is_plain, is_small, is_wide_sum

# With 4, a pair is far if the angle between the centred points is over 41 degrees. A smaller number is more accurate,
# but sends more pairs to the slow path: with 4, that is 1 in 5000 for uniform points in 16 dimensions.
_MAX_CANCELLATION = 4
# The centre is the median of this many points. For uniform points, the sampling error of that median adds about 5% to
# the squared norms.
_SAMPLES = 63
# Both sets need at least this many points, or else centring them costs more than the expansion saves. With 256 points
# of 256 coordinates, the expanded form took twice as long on Zen 5.
MIN_POINTS = 512
# Tensor cores are used for at least this many pairs. For fewer, the launches that pack the operands would take longer
# than the product. The number is an estimate.
MIN_TENSOR_PAIRS = 1 << 16
# A derivative stores a matrix of distances that has at most this many times as many elements as the smaller of the two
# arrays of points. At this limit, storing and recomputing took about the same time on Zen 3.
_MAX_STORED = 16


class _Points(NamedTuple):
    """One side of a difference: an operand, whose axes are `axes`, cast to the difference's type."""

    value: Node
    axes: tuple[Index, ...]


class _Difference(NamedTuple):
    """The difference of two sets of points, whose coordinates run along `features`."""

    left: _Points
    right: _Points
    features: tuple[Index, ...]

    def own_axes(self, side: _Points) -> list[Index]:
        """Return the axes that tell the points of one side apart. The axes that both sides have are batch axes."""
        return [axis for axis in side.axes if axis not in self.left.axes or axis not in self.right.axes]


def _as_difference(node: Node, features: Sequence[Index]) -> _Difference | None:
    """Return `node` as the difference of two large sets of points, or None if it is not one or must stay as it is."""
    if os.environ.get("DENSOR_SHORTCUTS") == "0":
        return None
    reads = [arg.args[0] if arg.op == "cast" else arg for arg in node.args] if node.op == "sub" else []
    if not reads or not all(read.op == "read" and is_plain(read) and read.free >= set(features) for read in reads):
        return None
    axes = (tuple(index for subscript in read.args for index in subscript.free) for read in reads)
    left, right = map(_Points, node.args, axes)
    found = _Difference(left, right, tuple(features))
    return found if min(volume(found.own_axes(side)) for side in (left, right)) >= MIN_POINTS else None


def _squared_difference(term: Node, features: Sequence[Index]) -> _Difference | None:
    """Return the difference that `term` is the square of, if the sum of `term` over `features` would be expanded."""
    is_wide_square = term.op == "mul" and term.args[0] is term.args[1] and volume(features) >= MIN_WIDTH
    return _as_difference(term.args[0], features) if is_wide_square else None


def is_distance_matrix(comp: Comprehension) -> bool:
    """Return whether `comp` is a matrix of squared distances that would be expanded."""
    return comp.op == "sum" and _squared_difference(comp.term, comp.reduced) is not None


def with_stored_distances(comp: Comprehension, slot: int) -> tuple[Comprehension, list[Comprehension]]:
    """Return `comp` with its small matrices of distances read from new slots, and the comprehensions of those slots.

    The slots are numbered from `slot`. Each distance becomes a `stored` node, which keeps the formula beside the read,
    so that a derivative can still be taken and expanded. A term with a condition on its indices, such as `i >= j`, is
    left alone, since its loops may skip most pairs.
    """
    if any(node.op == "nonneg" for node in comp.nodes):
        return comp, []
    new: dict[Node, Node] = {}
    matrices: list[Comprehension] = []
    for node in postorder([comp.term], lambda node: () if node.op in ("reduce", "stored") else node.args):
        found = _squared_difference(node.args[0], node.indices) if is_wide_sum(node) and not node.in_order else None
        if found and volume(node.free) <= _MAX_STORED * min(volume(found.left.axes), volume(found.right.axes)):
            # The output's axes come last, because the back ends vectorise along them.
            matrix = Comprehension.over([index for index in (*comp.reduced, *comp.axes) if index in node.free], node)
            new[node] = expr.apply("stored", matrix.read_back(slot + len(matrices), node.dtype), node)
            matrices.append(matrix)
    return replace(comp, term=replaced(comp.term, new)), matrices


def _is_moderate(value: Node) -> Node:
    """Return the condition that `value` is under 1/256 of the square root of its type's largest number.

    Up to 65,536 products of two values that meet this condition can be added without overflow.
    """
    return expr.apply("abs", value) < math.sqrt(np.finfo(value.dtype).max) / 256


class _Expansion(NamedTuple):
    """The centred coordinates of the two sides, the expanded squared distance, and the condition that a pair is far.

    A centred coordinate that is not finite is replaced by 0. No pair with such a point is far.
    """

    left: Node
    right: Node
    distance: Node
    is_far: Node


class _Split(NamedTuple):
    """The product of a monomial's factors (see `distributive.py`) in an outer sum, written as `row + column`.

    `row` does not depend on the column, and `column` does not depend on the row. For `x[i, c] - y[j, c]` they are the
    centred x and minus the centred y. The split is valid for a pair if `is_safe` holds.
    """

    row: Node | None
    column: Node
    is_safe: Node


class _Expander:
    """Rewrites one comprehension, and collects in `program` the steps that prepare its new operands."""

    def __init__(self, comp: Comprehension, every_difference: bool, tensor_cores: bool) -> None:
        self.program, self.every_difference, self.tensor_cores = Program(comp.name), every_difference, tensor_cores
        for slot, (shape, dtype) in sorted({read.slot: (read.shape, read.dtype) for read in comp.reads}.items()):
            self.program.add_input(f"operand {slot}", shape, dtype)
        self.first_id = comp.next_id
        self.stored: dict[Comprehension, Buffer] = {}
        self.main: Buffer | None = None  # the step that goes through the pairs, if it is not the last
        # The term computes these expanded distances anyway, so testing whether their pairs are far costs no product.
        self.tested: set[Node] = set()
        self.known: dict[Node, Node] = {}  # for an expanded distance that is stored, the read that gives it

    def accepts(self, dtype: np.dtype) -> bool:
        return dtype == expr.F32 or not self.tensor_cores

    def store(self, name: str, axes: Sequence[Index], term: Node, op: str = "sum", over: Sequence[Index] = ()) -> Node:
        """Add a step that reduces `term` over the indices `over`, unless there is one already, and return a read of it.

        The step's indices are renumbered, so that the same step in a kernel and in its derivative is compiled once.
        """
        indices = axes_of([index.extent for index in (*axes, *over)])
        values = {old: expr.affine(new) for old, new in zip((*axes, *over), indices, strict=True)}
        step = Comprehension.over(indices[: len(axes)], substitute(term, values), op, indices[len(axes) :])
        if step not in self.stored:
            self.stored[step] = self.program.add_step(name, replace(step, name=name))
        return self.stored[step].at(axes)

    def _centre(self, difference: _Difference) -> Node:
        """Return the median of evenly spaced points of the larger side, for each coordinate and batch."""
        side = max(difference.left, difference.right, key=lambda side: volume(side.axes))
        own = difference.own_axes(side)
        # Any negative ids will do here. They cannot collide with those that `store` assigns, which start at 0.
        candidate, other = (Index(-n, _SAMPLES, "sample") for n in (10, 11))

        def sample(number: Index) -> Node:
            position, values = expr.affine(Affine.of(number) * (volume(own) // _SAMPLES)), {}
            for axis in reversed(own[1:]):
                extent = expr.const(axis.extent, position.dtype)
                position, values[axis] = (expr.apply(op, position, extent) for op in ("floordiv", "mod"))
            return substitute(side.value, {**values, own[0]: position})

        value = sample(candidate)
        rank = expr.reduce("sum", [other], expr.cast(sample(other) < value, expr.I32))
        in_lower_half = expr.select(formulas.is_finite(value) & (rank < (_SAMPLES + 1) // 2), value, -math.inf)
        return self.store("centre", [axis for axis in side.axes if axis not in own], in_lower_half, "max", [candidate])

    def expand(self, difference: _Difference) -> _Expansion:
        centre, features = self._centre(difference), difference.features
        coordinates, norms = [], []
        for side in (difference.left, difference.right):
            centred, points = side.value - centre, [axis for axis in side.axes if axis not in features]
            coordinates.append(
                self.store("centred", [*points, *features], expr.select(formulas.is_finite(centred), centred, 0))
            )
            norms.append(self.store("norms", points, centred * centred, "sum", features))
        left, right = coordinates
        # The sum's indices have fixed ids, so that every expansion of the same two sets of points gives the same node,
        # which `tested` and `known` look up.
        summed = [Index(self.first_id + 1 + n, index.extent, "c") for n, index in enumerate(features)]
        term = substitute(left * right, dict(zip(features, map(expr.affine, summed), strict=True)))
        distance = expr.marked(expr.reduce("sum", summed, term), normwise=True) * -2 + total(norms)
        is_far = self.known.get(distance, distance) > total(norms) * (1 / _MAX_CANCELLATION)
        return _Expansion(left, right, distance, is_far)

    def inner_product(self, node: Node) -> Node:
        """Expand `node` if it is a squared distance, or read it if it is stored.

        With `every_difference`, the derivatives of a squared distance are expanded too.
        """
        if node.op == "stored":
            read, formula = node.args
            if formula.op == "fallback":
                self.known[formula.args[0]] = read
            return read
        if not is_wide_sum(node) or node.in_order or node.args[0].op != "mul" or not self.accepts(node.dtype):
            return node
        factors = node.args[0].args
        differences = [_as_difference(factor, node.indices) for factor in factors]
        if differences[0] and factors[0] is factors[1]:
            expansion = self.expand(differences[0])
            self.tested.add(expansion.distance)
            return expr.fallback(expansion.distance, expansion.is_far, node)
        if not self.every_difference or not any(differences):
            return node
        expansions = [difference and self.expand(difference) for difference in differences]
        # Each factor becomes a list of addends, each with its sign.
        addends = [[(1, e.left), (-1, e.right)] if e else [(1, f)] for e, f in zip(expansions, factors, strict=True)]
        pairs = itertools.product(*addends)
        value = total(self._dot(a, b, node.indices) * (m * n) for (m, a), (n, b) in pairs)
        return expr.fallback(value, expr.all_of(expansion.is_far for expansion in expansions if expansion), node)

    def _dot(self, a: Node, b: Node, features: Sequence[Index]) -> Node:
        """Return the sum of `a * b` over `features`. It is stored if it has one number for each point."""
        if not (a.free <= b.free or b.free <= a.free) or {a.op, b.op} != {"read"}:
            return expr.reduce("sum", features, a * b)
        return self.store("dots", sorted((a.free | b.free).difference(features)), a * b, "sum", features)

    def _split(self, part: Monomial, comp: Comprehension, pairs: Pairs) -> _Split | None:
        """Split the factors of a monomial into a row's part and a column's, or return None if that cannot be done."""
        value = product(part.factors)
        if difference := _as_difference(value, pairs.features):
            row_sides = [side for side in (difference.left, difference.right) if pairs.row in side.axes]
            if len(row_sides) != 1 or not row_sides[0].value.free.isdisjoint(comp.reduced):
                return None
            left, right, distance, is_far = self.expand(difference)
            if not self.every_difference and distance not in self.tested:
                return None
            return _Split(left, -right, is_far) if row_sides[0] is difference.left else _Split(-right, left, is_far)
        is_row = pairs.row in value.free
        if not is_small(value) or (is_row and not value.free.isdisjoint(comp.reduced)):
            return None
        points = [index for index in comp.indices if index in value.free and index not in pairs.features]
        count = self.store("unsafe", points, expr.cast(~_is_moderate(value), expr.I32), "sum", pairs.features)
        finite, zero = expr.select(_is_moderate(value), value, 0), expr.const(0, value.dtype)
        return _Split(finite, zero, count.eq(0)) if is_row else _Split(None, finite, count.eq(0))

    def outer_sum(self, comp: Comprehension, pairs: Pairs) -> Comprehension:
        """Rewrite an outer sum as weights times the columns' features, if its term does not have that form yet.

        A term lacks that form if it has a difference of points, or a guard as in `condition ? ... : 0`.

        For example, `out[i, c] += w * (x[i, c] - y[j, c])` over C features becomes, with centred points:

            features[j, e] = e < C ? -y[j, e] : 1                   for e up to C
            sums[i, e] += is_safe ? w * features[j, e] : (e < C ? w * (x[i, e] - y[j, e]) : 0)
            out[i, c] = sums[i, c] + x[i, c] * sums[i, C]

        A pair is *safe* if it is far and its weight is small enough to rule out overflow. For those pairs, the row's
        part, x, is factored out of the sum over j, and is multiplied by the sum of their weights. The extra feature C
        is always 1, so the matrix product that computes `sums` also gives the sum of the weights, as `sums[i, C]`. The
        outer `?:` in `sums` is a `fallback`. Its quick formula gives an unsafe pair a weight of 0, so that a back end
        can multiply all the pairs, and add the slow terms separately. The last of these steps is returned.
        """
        parts = monomials(comp.term, pairs.features)
        is_product = all(part.guard is expr.TRUE and pairs.row not in product(part.factors).free for part in parts)
        if (is_product and not self.tensor_cores) or len(pairs.features) > 1:
            return comp
        splits = [split for part in parts if (split := self._split(part, comp, pairs))]
        if len(splits) < len(parts):
            return comp
        (feature,) = pairs.features
        rows = {n: split.row for n, split in enumerate(splits) if split.row}
        # For each monomial that has a row's part, the position of its feature of ones.
        ones = {n: expr.affine(feature.extent + k) for k, n in enumerate(rows)}
        wider = Index(self.first_id, feature.extent + len(rows), feature.name)

        def widened(value: Node, otherwise: Node | float) -> Node:
            position = expr.affine(wider)
            return expr.select(expr.within(position, feature.extent), substitute(value, {feature: position}), otherwise)

        weights = [part.times(expr.const(1, comp.dtype)) for part in parts]
        conditions = [split.is_safe for split in splits]
        # A weight is used only where all of `conditions` hold. So a `fallback` inside it that tests one of them can be
        # replaced by its quick formula.
        weights = rewrite(weights, lambda n: n.args[0] if n.op == "fallback" and n.args[1] in conditions else n)
        is_safe = expr.all_of([*conditions, *map(_is_moderate, weights)])
        products = []
        for n, (split, weight) in enumerate(zip(splits, weights, strict=True)):
            value = widened(
                split.column, expr.cast(expr.same(expr.affine(wider), ones[n]), comp.dtype) if n in ones else 0
            )
            points = [index for index in comp.indices if index in value.free]
            products.append(expr.select(is_safe, weight, 0) * self.store("features", [*points, wider], value))
        term = expr.fallback(total(products), is_safe, widened(comp.term, 0))
        axes = [wider if axis == feature else axis for axis in comp.axes]
        main = replace(Comprehension.over(axes, term, "sum", comp.reduced), name=comp.name)
        if not rows:
            return main
        self.main = self.program.add_step(comp.name, main)
        sums = self.main.at(comp.axes)
        added = (row * substitute(sums, {feature: ones[n]}) for n, row in rows.items())
        return replace(Comprehension.over(comp.axes, total([sums, *added])), name="rows")


class OuterSum(NamedTuple):
    """The term `is_safe ? sum of weights[n] * values[n] : slow`. The weights are finite, and 0 unless `is_safe` holds.

    `values` are the columns' features, and are finite too. Only `values` and `slow` depend on the index `feature`.
    """

    feature: Index
    weights: list[Node]
    values: list[Node]
    is_safe: Node
    slow: Node


def as_outer_sum(comp: Comprehension) -> OuterSum | None:
    """Return the parts of an outer sum that `expand_distances` has rewritten, or None for any other comprehension."""
    if comp.term.op != "fallback":
        return None
    quick, is_safe, slow = comp.term.args
    addends = []
    while quick.op == "add":
        quick, last = quick.args
        addends.append(last)
    addends.append(quick)
    if not all(
        each.op == "mul" and each.args[0].op == "select" and each.args[0].args[0] is is_safe for each in addends
    ):
        return None
    weights, values = ([each.args[n] for each in addends] for n in (0, 1))
    (feature,) = values[0].args[-1].free
    return OuterSum(feature, weights, values, is_safe, slow)


def expand_distances(comp: Comprehension, every_difference: bool, tensor_cores: bool = False) -> tuple[Program, int]:
    """Return a program that computes `comp` with its distances expanded, and the slot of its step over the pairs.

    The operands of `comp` must be numbered 0, 1, ... without gaps, and are the program's inputs. The program may have
    steps that the result does not need. Testing whether the pairs of a difference are far takes one matrix product. So
    unless `every_difference` is true, a difference is expanded only if the term has its squared distance anyway.

    Tensor cores multiply only finite float32 numbers, and along one axis of features. So with `tensor_cores`, other
    types are left as they are. An outer sum with no difference in it also gets a `fallback`, for its values that are
    huge or not finite. With `tensor_cores`, an outer sum also keeps only its longest feature index as a feature, and
    the others become batch indices.
    """
    expander = _Expander(comp, every_difference, tensor_cores)
    comp = replace(comp, term=rewrite([comp.term], expander.inner_product)[0])
    pairs = find_pairs(comp) if comp.op == "sum" else None
    if pairs and pairs.features and tensor_cores:
        feature = max(pairs.features, key=lambda index: index.extent)
        is_wide = pairs.width or feature.extent >= MIN_WIDTH
        if is_wide and expander.accepts(comp.dtype) and comp.num_terms // feature.extent >= MIN_TENSOR_PAIRS:
            comp = expander.outer_sum(comp, pairs._replace(features=(feature,)))
    elif pairs and pairs.features and (pairs.width or expander.known or every_difference):
        comp = expander.outer_sum(comp, pairs)
    result = expander.program.add_step(comp.name, comp)
    expander.program.outputs.append(result)
    return expander.program, (expander.main or result).slot
