"""Choosing the matrix products that run on tensor cores, and packing their operands.

`rewrites/products.py` defines row, column, features, inner product, outer sum and weight. Tensor cores multiply numbers
of 11 significant bits. To get float32's accuracy, each number is split into a *high* part and a *low* part of 11 bits
each, and three products are added: low times high, high times low, and high times high (Ootomo and Yokota, 2022).

The parts of an inner product's operands are float16, whose range is narrow. So each *point*, which is the vector of
features of one row or one column, is first scaled by its own power of two. Even so, a coordinate that is far smaller
than its point's largest loses bits. Such a point gets a *threshold*, and an inner product with that point that comes
out under the threshold is computed again, by an ordinary float32 loop. The weights of an outer sum are not known in
advance and cannot be scaled. So the parts of an outer sum's operands are in the format tf32, which has 11 significant
bits and the range of float32.

A packed operand is an array of 32-bit words, with the axes [..., step, point, 4, 4]. A *step* is the part of the sum
that one instruction takes. Each of four threads loads four words of a point, two of high parts and two of low parts.
A position along the axis of points is called a *place*, and normally holds one point. But the operand that gives the
rows is stored differently, because an instruction wants the words of two rows in neighbouring registers. In each group
of 16 rows, for g from 0 to 7, place g holds the high parts of rows g and g + 8, and place g + 8 holds their low parts.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from densor.kernels.backends.xla.pair_tiles import PairTile
from densor.kernels.ir import expr
from densor.kernels.ir.affine import Index, volume
from densor.kernels.ir.comprehension import Comprehension
from densor.kernels.ir.expr import F32, I32, Node
from densor.kernels.ir.traversal import rewrite
from densor.kernels.rewrites import distances
from densor.kernels.rewrites.distances import OuterSum, as_outer_sum
from densor.kernels.rewrites.products import MAX_WIDTH, MIN_SIDE, is_small, is_wide_sum

# The indices that this file makes up have negative ids, and so differ from those of any comprehension.
# `NO_ROW` and `NO_COLUMN` stand in for the row or the column if no index can take that role. The rows or the columns of
# a *tile*, which is the group of pairs that a warp computes at once, are then all alike.
NO_ROW, NO_COLUMN = Index(-1, 1, "nothing"), Index(-2, 1, "nothing")
# These are for the axes of a packed operand that run over its steps, its points, and the four threads that load one.
_STEP_ID, _PLACE_ID, QUARTER = -3, -4, Index(-5, 4, "quarter")
TERMS_PER_STEP = {"float16": 16, "tf32": 8}
TILE_COLUMNS, _BLOCK_ROWS = 32, 128  # the most columns in a warp's tile, and the most rows in a block's tiles
# Tensor cores truncate their sums, so the errors add up. A *chunk* of up to this many steps is therefore summed by
# itself, and the chunks are added with ordinary rounding.
_MAX_CHUNK_STEPS = 4
# A warp accumulates at most this many features of an outer sum, which take 88 registers in each thread.
_MAX_FEATURES = 176
_TOP_EXPONENT = 15  # A point's largest coordinate is scaled to just under 2^15, and float16 reaches 2^16.
# A scaled coordinate under `_LEAST_EXACT` may lose bits, because float16 numbers are at least 2^-24 apart. Its error is
# at most 2^-25, and the other operand's coordinate is at most 2^15, so each term errs by at most 2^-10. A point's
# threshold is `_THRESHOLD_PER_TERM` times the number of terms. So in a product that reaches the threshold, the lost
# bits cause a relative error of at most 2^-22.
_LEAST_EXACT, _THRESHOLD_PER_TERM = 2.0**-3, 2.0**12
# Tensor cores take a point only if the binary exponent of its largest coordinate is at most this in magnitude. A result
# is multiplied by the row's scale and then by the column's, and the first of those multiplications can then neither
# overflow nor underflow.
_MAX_EXPONENT = 60
_TF32_MAX = (2 - 2.0**-10) * 2.0**127


def _evenly(total: int, limit: int) -> tuple[int, int]:
    """Return the fewest pieces of at most `limit` that cover `total`, and the least size that they can all have."""
    count = -(-total // limit)
    return count, -(-total // count)


def _eleven_bits(values: Array) -> Array:
    return lax.reduce_precision(values, exponent_bits=8, mantissa_bits=10)


@dataclass(frozen=True)
class Packed:
    """One operand of a matrix product, which is `value` over the indices `others`, `point` and `summed`.

    It is passed to the kernel in `slot`. For float16, the next two slots hold each point's scale and threshold.
    """

    value: Node
    kind: str  # "float16" or "tf32"
    point: Index
    summed: tuple[Index, ...]
    step: Index  # Its extent covers `summed`, padded with zeros.
    place: Index  # Its extent covers `point`, padded with copies of the last point.
    slot: int
    is_rows: bool = False

    @property
    def others(self) -> list[Index]:
        return sorted(self.value.free.difference([self.point, *self.summed]))

    @property
    def words(self) -> Node:
        """A read of the first of the four words that a thread loads."""
        axes = [*self.others, self.step, self.place, QUARTER]
        return expr.read(
            self.slot, (*(axis.extent for axis in axes), 4), I32, [*map(expr.affine, axes), expr.affine(0)]
        )

    def _for_each_point(self, slot: int) -> Node:
        subscripts = [expr.affine(axis if axis in self.value.free else 0) for axis in (*self.others, self.point)]
        return expr.read(slot, tuple(axis.extent for axis in (*self.others, self.point)), F32, subscripts)

    @property
    def scale(self) -> Node:
        """The power of two by which the packed point must be multiplied to get `value` back."""
        return self._for_each_point(self.slot + 1)

    @property
    def threshold(self) -> Node:
        """0 if the point has lost no bits, NaN if tensor cores cannot take it, and otherwise a positive number."""
        return self._for_each_point(self.slot + 2)

    def arrays(self, operands: Sequence[Array]) -> list[Array]:
        """Return the arrays for this operand's slots."""
        values = PairTile(operands, {}, 0, True).matrix(self.value, [*self.others, self.point, *self.summed])
        # The barrier keeps XLA from computing the values twice with different rounding, once for each part.
        values = lax.optimization_barrier(values.reshape(-1, self.point.extent, volume(self.summed)))
        if self.kind == "tf32":
            high = _eleven_bits(jnp.clip(values, -_TF32_MAX, _TF32_MAX))
            return [self._in_words(high, _eleven_bits(values - high))]
        sizes = jnp.abs(values)
        largest = sizes.max(-1)
        exponent = jnp.clip((lax.bitcast_convert_type(largest, I32) >> 23) - 126, -100, 128)
        gain, scale = (
            lax.bitcast_convert_type((127 + sign * (_TOP_EXPONENT - exponent)) << 23, F32) for sign in (1, -1)
        )
        scaled = values * gain[..., None]
        is_lossy = ((sizes > 0) & (jnp.abs(scaled) < _LEAST_EXACT)).any(-1)
        is_usable = jnp.isfinite(values).all(-1) & ((jnp.abs(exponent) <= _MAX_EXPONENT) | (largest == 0))
        threshold = jnp.where(is_usable, jnp.where(is_lossy, _THRESHOLD_PER_TERM * volume(self.summed), 0), jnp.nan)
        # The low part is what remains after subtracting the high part as float16 really stores it. So it also makes up
        # for the bits that a subnormal high part loses.
        high = lax.optimization_barrier(scaled.astype(jnp.float16))
        return [self._in_words(high, (scaled - high.astype(F32)).astype(jnp.float16)), scale, threshold.astype(F32)]

    def _in_words(self, high: Array, low: Array) -> Array:
        """Lay out two arrays with the axes [others, point, summed] as the top of this file describes."""
        parts, steps, places = jnp.stack([high, low]), self.step.extent, self.place.extent
        _, batch, points, terms = parts.shape
        parts = jnp.pad(parts, [(0, 0), (0, 0), (0, 0), (0, steps * TERMS_PER_STEP[self.kind] - terms)])
        parts = jnp.pad(parts, [(0, 0), (0, 0), (0, places - points), (0, 0)], mode="edge")
        words = lax.bitcast_convert_type(parts.reshape(-1, 2) if self.kind == "float16" else parts.ravel(), I32)
        # The letters are: p for the high or low part, b for the batch, x for a group of 16 rows, h for a half of that
        # group, g for the point, s for the step, t for the thread, and w for the word.
        if self.is_rows:
            return jnp.einsum("pbxhgstw->bsxpgtwh", words.reshape(2, batch, -1, 2, 8, steps, 4, 2)).ravel()
        return jnp.einsum("pbgstw->bsgtpw", words.reshape(2, batch, places, steps, 4, 2)).ravel()


class InnerProduct(NamedTuple):
    """An inner product of two scaled operands, which give a tile's rows and its columns.

    `rows` does not depend on the column index, and `columns` does not depend on the row index. In the rewritten
    comprehension, the read `result` stands for the product. No array is passed in that read's slot, because the kernel
    computes the value itself.
    """

    result: Node
    rows: Packed
    columns: Packed
    is_swapped: bool  # whether `rows` is the second factor
    chunks: int


class Features(NamedTuple):
    """The features of an outer sum. They are cut into `groups` groups of `size`, and each warp takes one group."""

    axis: Index
    groups: int
    size: int
    operands: list[Packed]  # one for each of the sum's weights


def runs_on_tensor_cores(node: Node) -> bool:
    """Return whether `node` is a float32 inner product that is large enough for tensor cores.

    The answer depends only on `node`, so a kernel and its derivatives all round the product in the same way.
    """
    if not is_wide_sum(node) or node.in_order or node.dtype != F32 or node.args[0].op != "mul":
        return False
    a, b = node.args[0].args
    own = [max((index.extent for index in indices), default=0) for indices in (a.free - b.free, b.free - a.free)]
    is_large = min(own) >= MIN_SIDE and volume(node.free) >= distances.MIN_TENSOR_PAIRS
    is_matrix = is_small(a) and is_small(b) and set(node.indices) <= a.free & b.free
    return is_large and is_matrix and volume(node.indices) <= MAX_WIDTH


def _row_factor(node: Node, row: Index, column: Index) -> int | None:
    """Return which factor of an inner product can give a tile's rows, with the other giving its columns, if either."""
    factors = node.args[0].args
    return next((n for n in (0, 1) if column not in factors[n].free and row not in factors[1 - n].free), None)


def _roles(comp: Comprehension, products: Sequence[Node], outer: OuterSum | None) -> tuple[Index, Index] | None:
    """Return the best row and column that suit every product, and `outer` if it is given, or None if there are none."""
    features = [outer.feature] if outer else []
    indices = [index for index in comp.indices if index not in features]
    free = {index for subscript in comp.subscripts for index in subscript.free}.intersection(indices)
    largest_read = max((volume(read.free) for read in comp.reads), default=1)

    def suits(row: Index, column: Index) -> bool:
        is_reduced = {index: index in indices and index not in free for index in (row, column)}
        # If the row is reduced, each row keeps a partial result of its own for each output. That is allowed only if the
        # column is reduced too, and the partial results number at most `MIN_SIDE` times the size of the largest read.
        if is_reduced[row] and not (is_reduced[column] and volume(free) * row.extent <= MIN_SIDE * largest_read):
            return False
        if outer and (not is_reduced[column] or any(row in value.free for value in outer.values)):
            return False
        return row != column and all(_row_factor(node, row, column) is not None for node in products)

    def merit(pair: tuple[Index, Index]) -> tuple[int, ...]:
        row, column = pair
        filled = [min(index.extent, TILE_COLUMNS) for index in pair]
        costly = [*products, *(outer.weights if outer else ())]
        used = sum(math.prod(n for index, n in zip(pair, filled, strict=True) if index in c.free) for c in costly)
        # A thread holds neighbouring columns, so a pointwise comprehension should have them along its last axis.
        is_natural = column == comp.axes[-1] if comp.is_pointwise else column not in free
        return used, is_natural, row in free, row.extent * column.extent

    pairs = itertools.product([*indices, NO_ROW], [*indices, NO_COLUMN])
    return max((pair for pair in pairs if suits(*pair)), key=merit, default=None)


class Packing:
    """A comprehension's matrix products. In `comp`, each inner product is replaced by a read of its scaled result."""

    def __init__(self, comp: Comprehension, row: Index, column: Index, outer: OuterSum | None) -> None:
        self.row, self.column, self._indices = row, column, frozenset(comp.indices)
        self.first_slot = self._next_slot = max((read.slot for read in comp.reads), default=-1) + 1
        self.operands: list[Packed] = []
        self.products: list[InnerProduct] = []
        self._normwise: dict[Node, InnerProduct] = {}
        *subscripts, term = rewrite([*comp.subscripts, comp.term], self._replaced)
        self.comp = replace(comp, subscripts=tuple(subscripts), term=term)
        self.features = None
        if outer:
            groups, eights = _evenly(-(-outer.feature.extent // 8), _MAX_FEATURES // 8)
            steps = -(-column.extent // TILE_COLUMNS) * TILE_COLUMNS // TERMS_PER_STEP["tf32"]
            size = 8 * eights
            packed = [self._pack(v, "tf32", outer.feature, (column,), steps, groups * size) for v in outer.values]
            self.features = Features(outer.feature, groups, size, packed)

    def _pack(
        self,
        value: Node,
        kind: str,
        point: Index,
        summed: Sequence[Index],
        steps: int,
        places: int,
        is_rows: bool = False,
    ) -> Packed:
        step, place = Index(_STEP_ID, steps, "step"), Index(_PLACE_ID, places, "place")
        self.operands.append(Packed(value, kind, point, tuple(summed), step, place, self._next_slot, is_rows))
        self._next_slot += 3 if kind == "float16" else 1
        return self.operands[-1]

    def _replaced(self, node: Node) -> Node:
        if node.op == "mul" and node.args[0] in self._normwise and node.args[1].equals(-2):
            # This is the `-2 x . y` of a squared distance that `distances.py` has expanded. Multiplying the row's scale
            # by -2 instead is exact, and can be hoisted out of the loop over the columns.
            result, rows, columns, *_ = self._normwise[node.args[0]]
            return result * (rows.scale * -2) * columns.scale
        if not runs_on_tensor_cores(node) or not node.free <= self._indices:
            return node
        chunks, steps = _evenly(-(-volume(node.indices) // TERMS_PER_STEP["float16"]), _MAX_CHUNK_STEPS)
        factors, first = node.args[0].args, _row_factor(node, self.row, self.column)
        assert first is not None

        def pack(value: Node, role: Index) -> Packed:
            point = role if role in value.free else NO_ROW
            is_rows = role == self.row
            places = point.extent + (-point.extent % _BLOCK_ROWS if is_rows else 0)
            return self._pack(value, "float16", point, node.indices, chunks * steps, places, is_rows)

        rows, columns = pack(factors[first], self.row), pack(factors[1 - first], self.column)
        result = expr.read_along(-2 - len(self.products), sorted(node.free), F32)
        self.products.append(InnerProduct(result, rows, columns, first == 1, chunks))
        value = result * rows.scale * columns.scale
        if node.normwise:
            self._normwise[value] = self.products[-1]
            return value
        is_accurate = expr.apply("abs", result) >= rows.threshold + columns.threshold
        return expr.fallback(value, is_accurate, expr.marked(node, in_order=True))

    @property
    def nbytes(self) -> int:
        return sum(4 * math.prod(each.words.shape) for each in self.operands)

    def extended(self, operands: Sequence[Array]) -> list[Array]:
        """Return the comprehension's operands followed by the packed ones, so that each is at its slot."""
        return [*operands[: self.first_slot], *(array for each in self.operands for array in each.arrays(operands))]


def pack(comp: Comprehension) -> Packing | None:
    """Return the matrix products of `comp`, or None if it has none for tensor cores."""
    products = [node for node in comp.nodes if runs_on_tensor_cores(node) and node.free <= set(comp.indices)]
    for outer in (as_outer_sum(comp), None):
        if (outer or products) and (roles := _roles(comp, products, outer)):
            return Packing(comp, *roles, outer)
    return None
