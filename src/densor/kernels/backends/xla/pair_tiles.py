"""Tiles whose matrix products are computed by XLA's `dot_general`.

`rewrites/products.py` defines row, column, features, inner product, outer sum and weight. This file extends `tiles.py`
in three ways:

- An inner product is one `dot_general` for each tile, and not a loop over its terms.
- A `fallback` node, which means `is_valid ? quick : slow`, computes its slow formula only in the tiles where `is_valid`
  is false for some pair of a row and a column.
- The features of an outer sum are not cut into tiles, so each weight is computed once. The tile of weights is then
  multiplied by the columns' features.

The rounding of `dot_general` may depend on the shapes of its operands. But a kernel and its derivatives must round an
inner product in the same way. So the tile's sizes along the product's indices are chosen from those indices alone,
whatever other indices the kernel has.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from densor.kernels.backends.xla.folds import accumulator_type
from densor.kernels.backends.xla.library import MAX_DEPTH, PRECISION
from densor.kernels.backends.xla.tiles import TILE_POINTS, Integer, Tile, Tiled, Window, tile_sizes, unravel
from densor.kernels.ir import expr
from densor.kernels.ir.affine import Index, volume
from densor.kernels.ir.comprehension import Comprehension
from densor.kernels.ir.expr import Node
from densor.kernels.ir.graph import postorder
from densor.kernels.ir.traversal import walk
from densor.kernels.rewrites.distributive import monomials, product
from densor.kernels.rewrites.products import MIN_SIDE, find_pairs, is_wide_sum, outermost


class _Sides(NamedTuple):
    """The free indices of an inner product: those of both factors, of the first alone, and of the second alone."""

    batch: list[Index]
    left: list[Index]
    right: list[Index]


def sides_of(node: Node) -> _Sides | None:
    """Return the free indices of `node`, each list in order of first use, or None if it is not a matrix product."""
    if not is_wide_sum(node) or node.in_order or node.args[0].op != "mul" or volume(node.indices) > MAX_DEPTH:
        return None
    a, b = node.args[0].args
    leaves = (each for each in walk(node) if not each.args)
    used = [index for index in dict.fromkeys(i for leaf in leaves for i in sorted(leaf.free)) if index in node.free]
    sides = _Sides(
        *([index for index in used if index in part] for part in (a.free & b.free, a.free - b.free, b.free - a.free))
    )
    return sides if min(volume(sides.left), volume(sides.right)) >= MIN_SIDE else None


def _contracted(a: Array, a_axes: Sequence[Index], b: Array, b_axes: Sequence[Index], axes: Sequence[Index]) -> Array:
    """Multiply two arrays whose axes run over indices, and sum over those that are not among `axes`."""
    number = {index: n for n, index in enumerate(dict.fromkeys([*a_axes, *b_axes]))}
    a_labels, b_labels, labels = ([number[index] for index in each] for each in (a_axes, b_axes, axes))
    # The barriers keep XLA from merging the product with its neighbours, which differ from one kernel to another.
    a, b = lax.optimization_barrier((a, b))
    return lax.optimization_barrier(jnp.einsum(a, a_labels, b, b_labels, labels, precision=PRECISION))


def _contracted_in_chunks(
    a: Array, a_axes: Sequence[Index], b: Array, b_axes: Sequence[Index], axes: Sequence[Index]
) -> Array:
    """Multiply two arrays as `_contracted` does, but in chunks of their shared last axis, and add up the results.

    XLA may add up all the terms in one running sum. In a squared distance that is computed as `|x|^2 + |y|^2 - 2 x . y`
    (see `rewrites/distances.py`), cancellation would magnify the error of that sum too much.
    """
    count = -(-a.shape[-1] // expr.SHORT_SUM)
    if count == 1:
        return _contracted(a, a_axes, b, b_axes, axes)

    def chunks(x: Array) -> Array:
        padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % count)])
        return jnp.moveaxis(padded.reshape(*x.shape[:-1], count, -1), -2, 0)

    def add(total: Array, pair: tuple[Array, Array]) -> tuple[Array, None]:
        return total + _contracted(pair[0], a_axes, pair[1], b_axes, axes), None

    sizes = dict(zip((*a_axes, *b_axes), (*a.shape, *b.shape), strict=True))
    zeros = jnp.zeros([sizes[axis] for axis in axes], accumulator_type("sum", a.dtype, count))
    return lax.scan(add, zeros, (chunks(a), chunks(b)))[0].astype(a.dtype)


class PairTile(Tile):
    """A tile that computes inner products as matrix products, and the slow formula of a `fallback` only if needed."""

    def fork(self, windows: Mapping[Index, Window]) -> "PairTile":
        """Return a copy of this tile in which some indices have new `windows`.

        A window is the part of an index's range that a tile covers. The copy keeps each value that has been computed so
        far, unless the value depends on an index with a new window.
        """
        tile = PairTile(self.operands, {**self.windows, **windows}, self.rank, self.exact)
        tile.values = {node: value for node, value in self.values.items() if node.free.isdisjoint(windows)}
        return tile

    def matrix(self, node: Node, axes: Sequence[Index]) -> Array:
        """Evaluate `node` as an array with one axis for each of `axes`. An index with no window is taken whole."""
        windows = {
            index: self.windows.get(index, Window(0, index.extent))._replace(axis=n) for n, index in enumerate(axes)
        }
        tile = Tile(self.operands, {**self.windows, **windows}, len(axes), self.exact)
        return jnp.broadcast_to(tile.value(node), tile.shape(axes))

    def _compute(self, node: Node) -> Array:
        if node.op == "fallback":
            shape = self.shape(node.free)
            quick, is_valid = (jnp.broadcast_to(self.values[arg], shape) for arg in node.args[:2])
            return lax.cond(
                is_valid.all(), lambda: quick, lambda: jnp.where(is_valid, quick, self.fork({}).value(node.args[2]))
            )
        if not (sides := sides_of(node)):
            return super()._compute(node)
        a_axes, b_axes = ([*sides.batch, *own, *node.indices] for own in (sides.left, sides.right))
        a, b = map(self.matrix, node.args[0].args, (a_axes, b_axes))
        axes = [*sides.batch, *sides.left, *sides.right]
        order = sorted(range(len(axes)), key=lambda n: self.windows[axes[n]].axis or 0)
        multiply = _contracted_in_chunks if node.normwise else _contracted
        return multiply(a, a_axes, b, b_axes, axes).transpose(order).reshape(self.shape(axes))


class TiledPairs(Tiled):
    """A `route.Route` for a comprehension that holds matrix products, or that prepares the operands of one."""

    def __init__(self, comp: Comprehension, platform: str, reason: str = "") -> None:
        super().__init__(comp, platform, reason)
        self.exact = True
        pairs = find_pairs(comp)
        self.features: tuple[Index, ...] = pairs.features if pairs else ()
        self.row = pairs.row if pairs else None
        self.products = [sides for node in outermost(comp.term) if (sides := sides_of(node))]
        # The tile is sized for the product with the fewest indices, so that a derivative gets the same sizes as the
        # original kernel. The products that differentiation adds may have more indices than the original ones, but
        # never fewer.
        batch, *own = min(self.products, key=lambda sides: sum(map(len, sides)), default=_Sides([], [], []))
        smaller, larger = sorted(own, key=volume)
        points = TILE_POINTS[platform]
        sizes = tile_sizes(smaller, math.isqrt(points))
        for indices in (larger, batch, self.order):
            rest = [index for index in indices if index not in sizes and index not in self.features]
            sizes |= tile_sizes(rest, points // math.prod(sizes.values()))
        self.sizes = {index: sizes.get(index, index.extent) for index in self.order}

    @property
    def scratch_bytes(self) -> int:
        return super().scratch_bytes // volume(self.features)

    def describe(self) -> list[str]:
        inner = ["a matrix product gives each tile's inner sums"] if self.products else []
        features = ", ".join(index.name for index in self.features)
        return [*super().describe(), *inner, *([f"each tile's weights serve all of {features}"] if features else [])]

    def _tile(self, operands: Sequence[Array], coords: dict[Index, Integer]) -> PairTile:
        return PairTile(operands, super()._tile(operands, coords).windows, len(self.order), self.exact)

    def _block(self, operands: Sequence[Array], outer: dict[Index, Integer], auxiliary: bool) -> list[Array]:
        if not self.features or self.comp.op != "sum":
            return super()._block(operands, outer, auxiliary)
        term, shape = self.comp.term, tuple(self.sizes[axis] for axis in self.comp.axes)
        is_split = term.op == "fallback" and term.args[1].free.isdisjoint(self.features)

        def add(total: Array, coords: dict[Index, Integer]) -> Array:
            tile = self._tile(operands, outer | coords)
            if not is_split:
                return total + self._sum(tile, coords, term)
            # `rewrites/distances.py` makes the quick formula 0 for the pairs that need the slow one, so the sums of the
            # two formulas can be added.
            quick, is_safe, slow = term.args
            total += self._sum(tile, coords, quick)
            slow = expr.select(~is_safe, slow, 0)
            return lax.cond(
                tile.value(is_safe).all(), lambda: total, lambda: total + self._sum(tile.fork({}), coords, slow)
            )

        return [self._loop(self.comp.reduced, add, jnp.zeros(shape, self.wide)).astype(self.comp.dtype)]

    def _sum(self, tile: Tile, coords: dict[Index, Integer], term: Node) -> Array:
        """Return what one tile adds to an outer sum: for each row and feature, the sum of `term` over the columns."""
        if not self.features:
            return super()._sum(tile, coords, term)
        assert isinstance(tile, PairTile)
        comp, pair_axes = self.comp, [index for index in self.order if index not in self.features]
        parts = monomials(term, self.features) if not term.free.isdisjoint(self.features) else []
        values = [product(part.factors) for part in parts]
        are_columns = all(set(self.features) <= value.free and self.row not in value.free for value in values)
        if not parts or not are_columns or any(part.guard is not expr.TRUE for part in parts):
            return self._sum_by_feature(tile, coords, term)
        total = jnp.zeros((), self.wide)
        for part, value in zip(parts, values, strict=True):
            weights = self._without_overlap(tile, coords, tile.value(part.times(expr.const(1, comp.dtype))))
            weights = jnp.broadcast_to(weights, tile.shape(pair_axes)).reshape(
                [self.sizes[index] for index in pair_axes]
            )
            axes = [index for index in self.order if index in value.free]
            columns = self._without_overlap(tile, {i: c for i, c in coords.items() if i in axes}, tile.value(value))
            columns = jnp.broadcast_to(columns, tile.shape(axes)).reshape([self.sizes[index] for index in axes])
            total += _contracted(weights, pair_axes, columns, axes, comp.axes).astype(self.wide)
        return total

    def _sum_by_feature(self, tile: PairTile, coords: dict[Index, Integer], term: Node) -> Array:
        """Return what one tile adds to an outer sum, for a term that is not a weight times a column's features.

        No matrix product applies, so a loop takes one feature at a time. The weights are computed once, before it.
        """
        comp, features = self.comp, self.features
        nodes = postorder(
            [term], lambda node: () if node.free.isdisjoint(features) or node.op == "reduce" else node.args
        )
        for node in nodes:
            if node.free.isdisjoint(features):
                tile.value(node)
        other_axes = [axis for axis in comp.axes if axis not in features]

        def one_feature(number: Array) -> Array:
            positions = unravel(number, [index.extent for index in features])
            each = tile.fork({index: Window(at) for index, at in zip(features, positions, strict=True)})
            return Tiled._sum(self, each, coords, term).reshape([self.sizes[axis] for axis in other_axes])

        axes = [*features, *other_axes]
        sums = lax.map(one_feature, jnp.arange(volume(features))).reshape([self.sizes[axis] for axis in axes])
        return sums.transpose([axes.index(axis) for axis in comp.axes])
