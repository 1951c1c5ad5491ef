"""Emitting a CUDA kernel whose matrix products run on tensor cores.

The kernel has a term for each pair of a row and a column, and up to two kinds of matrix product. An *inner product* is
a sum over the features inside a pair's term. An *outer sum* adds up the columns' features, with a *weight* for each
pair. `rewrites/products.py` gives an example of both.

`packing.py` has chosen the row and column indices, and says how the operands are laid out. Each warp works alone, on
one *tile* of pairs at a time. It loads through the cache, so there is no shared memory and no barrier:

    for each warp                    in parallel: 16 or 32 rows, the other free indices, and a part of the reduction
      for each run of tiles          a run is added up in float32, and the runs in float64
        for each tile of 32 columns
          multiply the rows by the columns
          compute the terms, and fold them into the accumulators

A *quad* is four consecutive threads of a warp. In the result of the tensor cores' instruction `mma`, they hold
different columns of the same rows (see `GpuBuilder.mma`). They do not merge their accumulators: each writes out its
own, as one more part of the reduction, and `backend.py` merges the parts. In an outer sum, the tile of weights is
instead the first operand of a second product, as in FlashAttention-2 (Dao, 2023), and the threads of a quad accumulate
different features.

A row or column past the end of its index is computed as a copy of the last one, and then left out. The sizes here are
estimates, and were not tuned by measurement.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from densor.kernels.backends.codegen.culling import Culling
from densor.kernels.backends.codegen.emitter import MAX_NARROW_CHUNKS, Point, Position, point_at
from densor.kernels.backends.codegen.nest import LoopNest, lowered
from densor.kernels.backends.codegen.reducers import State, Step
from densor.kernels.backends.cuda import schedule
from densor.kernels.backends.cuda.accumulators import GroupLoops, KernelCodegen, assign, slots_of, values_of
from densor.kernels.backends.cuda.packing import QUARTER, TERMS_PER_STEP, TILE_COLUMNS, InnerProduct, Packed, Packing
from densor.kernels.backends.cuda.schedule import THREADS, WARP
from densor.kernels.ir import expr
from densor.kernels.ir.affine import Index, volume
from densor.kernels.rewrites.distances import as_outer_sum
from densor.llvm.gpu import GpuKernel
from densor.llvm.values import F32, F64, I64, Value, split_range, unravel

_QUAD = 4
_KEPT_WORDS = 64  # A thread keeps up to this many words of its packed rows in registers, for all the columns.
# One `mma` of an outer sum takes an *eight*, which is 8 consecutive features. The loads of at most this many eights are
# in progress at once. With no limit, NVIDIA's assembler `ptxas` starts so many loads early that it must spill
# registers.
_EIGHTS_AT_ONCE = 4
_TF32_MASK = -1 << 13  # the bits of a float32 that a tf32 has
# `packing.py` splits each number into a high part (0) and a low part (1). These are the three products of parts that
# are added. The small ones come first, while the sum is still small and truncating it loses little.
_PRODUCTS = ((1, 0), (0, 1), (0, 0))

# One thread's 32-bit words of an operand of `mma`, indexed by the step of the sum and then by the high or low part.
Fragments = list[list[list[Value]]]


class WarpSchedule:
    """The sizes of a kernel's tiles and launch. It implements `accumulators.Launch`."""

    def __init__(self, nest: LoopNest, packing: Packing) -> None:
        self.packing, self.row, self.column, features = packing, packing.row, packing.column, packing.features
        in_tile = {self.row, self.column, features and features.axis}
        self.free, self.reduced = ([i for i in kind if i not in in_tile] for kind in (nest.free, nest.reduced))
        self.reduces_row, self.reduces_column = self.row in nest.reduced, self.column in nest.reduced
        # If the nest is a reduction but not over the column, each pair of a tile has accumulators of its own. Only the
        # smallest tile then fits in registers.
        is_crowded = bool(nest.reduced) and not self.reduces_column
        self.rows = 16 if features or is_crowded or self.row.extent <= 16 else 32
        self.columns = 8 if is_crowded else TILE_COLUMNS
        self.threads = min(THREADS, WARP * -(-self.row.extent // self.rows))
        terms = expr.chunk_terms(nest.op, volume(nest.reduced))
        # A run may add `terms` numbers to a float32 accumulator. In an outer sum each tile adds one number, and
        # otherwise it adds one for each of the tile's columns that the thread holds.
        self.run_tiles = terms if features else terms * _QUAD // self.columns
        tiles = -(-self.column.extent // self.columns)
        self.column_runs = -(-tiles // self.run_tiles) if self.reduces_column else 1
        self.runs = volume(self.reduced) * self.column_runs
        # Besides its part of the reduction, a block has four coordinates: the other free indices, the group of
        # features, the tile of columns if the column is not reduced, and the block of rows.
        row_blocks = -(-self.row.extent // (self.rows * self.threads // WARP))
        self.grid = [volume(self.free), features.groups if features else 1, 1 if self.reduces_column else tiles]
        self.grid.append(row_blocks)
        unsplit = math.prod(self.grid)
        self.splits = max(min(schedule.BUSY_THREADS // (unsplit * self.threads), self.runs), 1)
        self.splits = min(self.splits, schedule.max_splits(nest))
        self.blocks = unsplit * self.splits
        self.quad_parts = _QUAD if self.reduces_column and not features else 1
        self.parts = self.splits * self.quad_parts * (self.row.extent if self.reduces_row else 1)

    def describe(self) -> list[str]:
        tile = f"{self.rows} of {self.row.name} x {self.columns} of {self.column.name}"
        lines = [f"launches {self.blocks} blocks of {self.threads} threads, and each warp takes tiles of {tile}"]
        if self.packing.products:
            lines.append("a matrix product on tensor cores gives each tile's inner sums")
        if features := self.packing.features:
            count = min(features.size, features.axis.extent)
            lines.append(f"each tile's weights serve {count} of {features.axis.name}, on tensor cores")
        return lines + ([f"the reduction is split among {self.splits} blocks"] if self.splits > 1 else [])


def buffer_slots(nest: LoopNest, packing: Packing) -> list[int]:
    """Return the slots of the operands that the kernel takes. The results of inner products have negative slots."""
    return sorted({slot for slot in slots_of(nest) if slot >= 0} | {each.slot for each in packing.operands})


class Tile(NamedTuple):
    """One thread's share of the pairs of a tile.

    Attributes:
        fixed: The values of the indices that are the same in the whole tile.
        columns: The columns whose pairs this thread holds, or [] before the loop over the columns.
        loaded: The columns whose packed words this thread loads, one for each two of `columns`.
        masks: For each of `columns`, whether it is in range, or None if it always is.
    """

    fixed: Point
    columns: Sequence[Position] = ()
    loaded: Sequence[Position] = ()
    masks: Sequence[Value | None] = ()


def _clamped(index: Index, first: Value, offsets: Sequence[int], may_overrun: bool) -> list[Position]:
    """Return the positions `first + offset`, each moved back to the last value of `index` if it is past that."""
    if not may_overrun:
        return [Position(first, offset) for offset in offsets]
    return [Position((first + offset).intrinsic("smin", index.extent - 1)) for offset in offsets]


class WarpCodegen(KernelCodegen):
    """Emits a kernel whose inner products run on tensor cores."""

    plan: WarpSchedule

    def __init__(
        self, nest: LoopNest, plan: WarpSchedule, auxiliary: bool = False, culling: Culling | None = None
    ) -> None:
        super().__init__(nest, plan, buffer_slots(nest, plan.packing), auxiliary, culling)
        # `group` is the warp's group of features. Its threads form 8 quads, and `quarter` is a thread's place in one.
        numbers = [*unravel(self.block, [plan.splits, *plan.grid]), *unravel(self.thread, [THREADS // WARP, 8, _QUAD])]
        self.split, free, self.group, column_tile, row_block, warp, self.quad, self.quarter = (
            number.to(I64) for number in numbers
        )
        self.part = self.split * plan.quad_parts + self.quarter % plan.quad_parts
        self.first_row = (row_block * (plan.threads // WARP) + warp) * plan.rows
        offsets, may_overrun = range(0, plan.rows, 8), plan.row.extent % (plan.rows * plan.threads // WARP) > 0
        self.rows = _clamped(plan.row, self.first_row + self.quad, offsets, may_overrun)
        is_row = [self.first_row + self.quad + offset < plan.row.extent for offset in offsets]
        # For each position of the row or the column, the condition that it is not a copy of the last.
        self.is_real: dict[tuple[Index, Position], Value | None] = {
            (plan.row, row): each if may_overrun else None for row, each in zip(self.rows, is_row, strict=True)
        }
        self.first_column = column_tile * plan.columns
        # This tile has what is known before the loops of the reduction.
        self.start = Tile(point_at(free, plan.free))
        if not plan.reduces_column:
            self.start = self._tile(self.start.fixed, self.first_column, plan.column.extent % plan.columns > 0)
            self.is_real |= {(plan.column, at): m for at, m in zip(self.start.columns, self.start.masks, strict=True)}
        self.points = self._points(self.start)

    def _tile(self, fixed: Point, first: Value, may_overrun: bool) -> Tile:
        """Return the tile whose columns start at `first`."""
        column, eights = self.plan.column, range(0, self.plan.columns, 8)
        own, offsets = first + self.quarter * 2, [start + n for start in eights for n in (0, 1)]
        masks = [own + offset < column.extent if may_overrun else None for offset in offsets]
        columns = _clamped(column, own, offsets, may_overrun)
        return Tile(fixed, columns, _clamped(column, first + self.quad, eights, may_overrun), masks)

    def _points(self, tile: Tile) -> list[Point]:
        """Return this thread's points of a tile, one column after another."""
        columns = [{self.plan.column: at} for at in tile.columns] or [{}]
        return [{**tile.fixed, **column, self.plan.row: row} for column in columns for row in self.rows]

    def _is_writer(self, point: Point) -> list[Value]:
        return [mask for item in point.items() if (mask := self.is_real.get(item))]

    def _part_at(self, point: Point) -> Value:
        row = point[self.plan.row]
        return self.part * self.plan.row.extent + row.base + row.offset if self.plan.reduces_row else self.part

    def _load(self, operand: Packed, fixed: Point, place: Position, step: Position) -> list[Value]:
        """Load this thread's four words at one place of a packed operand."""
        point = {**fixed, operand.place: place, operand.step: step, QUARTER: Position(self.quarter)}
        (load,) = lowered([operand.words])
        return self.builder.load_words(self.emitter.address(load, point, self.emitter.buffer(operand.slot)))

    def _column_words(self, operand: Packed, fixed: Point, at: Position, steps: Sequence[Position]) -> Fragments:
        """Load the second operand of `_multiply`, which covers 8 columns or 8 features.

        Each thread loads words of only one of the 8, and `at` is the position of this thread's one.
        """
        at = at if operand.point.extent > 1 else Position(self.builder.const(0))
        return [[words[:2], words[2:]] for words in (self._load(operand, fixed, at, step) for step in steps)]

    def _row_words(self, operand: Packed, fixed: Point, steps: Sequence[Position]) -> list[Fragments]:
        """Load the first operand of `_multiply`, for each group of 16 rows."""
        first = self.first_row + self.quad if operand.point.extent > 1 else self.quad
        return [
            [[self._load(operand, fixed, Position(first, start + part), step) for part in (0, 8)] for step in steps]
            for start in range(0, self.plan.rows, 16)
        ]

    def _multiply(self, kind: str, a: Fragments, b: Fragments, is_swapped: bool = False) -> list[Value]:
        """Return this thread's four elements of the product of 16 rows and 8 columns.

        With `is_swapped`, the additions come in the order that they would have with `a` and `b` exchanged. So a pair
        gets the same value whichever of its indices is the row.
        """
        total = [self.builder.const(0, F32)] * 4
        for parts, (a_step, b_step) in itertools.product(_PRODUCTS, zip(a, b, strict=True)):
            a_part, b_part = parts[::-1] if is_swapped else parts
            total = self.builder.mma(kind, a_step[a_part], b_step[b_part], total)
        return total

    def _steps(self, product: InnerProduct, chunk: Value) -> list[Position]:
        count = product.rows.step.extent // product.chunks
        return [Position(chunk * count, n) for n in range(count)]

    def _chunk(self, product: InnerProduct, tile: Tile, number: Value) -> list[Value]:
        """Return one chunk of an inner product, at each of the tile's points."""
        steps, values = self._steps(product, number), []
        rows = self._row_words(product.rows, tile.fixed, steps)
        for column in tile.loaded or self.rows[:1]:  # If the tile has no columns, the product depends on none.
            words = self._column_words(product.columns, tile.fixed, column, steps)
            results = [self._multiply("float16", each, words, product.is_swapped) for each in rows]
            values += [result[2 * half + n] for n in (0, 1) for result in results for half in (0, 1)]
        return values[: len(self._points(tile))]

    def _emit_products(self, tile: Tile) -> None:
        """Compute the inner products whose indices are all known in `tile`, and make them available to the emitter."""
        builder, emitter, points = self.builder, self.emitter, self._points(tile)
        for product in self.plan.packing.products:
            (result,) = lowered([product.result])
            if not result.free <= points[0].keys() or emitter.key(result, points[0]) in builder.available:
                continue
            if product.chunks == 1:
                values = self._chunk(product, tile, builder.const(0))
            else:
                wide = F64 if product.chunks > MAX_NARROW_CHUNKS else F32
                totals = [builder.variable(builder.const(0, wide)) for _ in points]
                with builder.loop(0, product.chunks, may_unroll=False) as number:
                    for total, value in zip(totals, self._chunk(product, tile, number), strict=True):
                        total.set(total.get() + value.to(wide))
                values = [total.get().to(F32) for total in totals]
            for point, value in zip(points, values, strict=True):
                emitter.remember(result, point, value)

    def _hoist(self, tile: Tile) -> None:
        """Compute what depends only on the indices of `tile`, and load the rows that can stay in registers."""
        self._emit_products(tile)
        self.emitter.hoist(self.nest.term, self._points(tile))
        words = 0
        for product in self.plan.packing.products:
            words += product.rows.step.extent * _QUAD * len(self.rows)
            if product.chunks == 1 and words <= _KEPT_WORDS and set(product.rows.others) <= tile.fixed.keys():
                self._row_words(product.rows, tile.fixed, self._steps(product, self.builder.const(0)))

    @contextmanager
    def _runs(self) -> Iterator["Run"]:
        """Emit the loop over this warp's runs of tiles."""
        plan = self.plan
        self._hoist(self.start)
        if self.culling:
            self.culling.hoist(self.emitter, self.points)
        with self.builder.loop(*split_range(self.split, plan.splits, plan.runs)) as number:
            others, run = unravel(number, [volume(plan.reduced), plan.column_runs])
            tile = self.start._replace(fixed={**self.start.fixed, **point_at(others, plan.reduced)})
            self._hoist(tile)
            shift = self.culling.shift_for(plan.run_tiles) if self.culling else 0
            with self.builder.when_all(self._may_count(run * plan.run_tiles, shift) if shift else []):
                yield Run(self, tile, run)

    def _may_count(self, tile: Value, shift: int) -> list[Value]:
        """Return the conditions for computing the group of `2 ** shift` tiles that holds the tile numbered `tile`.

        Culling cannot bound the value of an inner product, so it can skip tiles only where a condition in the term
        masks all of their pairs. That does not depend on the terms so far, so the test is given the accumulators'
        initial values in place of their current ones.
        """
        if not self.culling:
            return []
        states, level = [self.reducer.start()] * len(self.points), self.builder.const(shift)
        return [
            self.builder.any_in_warp(
                self.culling.may_count(self.emitter, self.reducer, self.points, states, tile, level)
            )
        ]

    def _states(self) -> list[State]:
        if not self.nest.reduced:
            self._hoist(self.start)
            return [[self.emitter.value(self.nest.term, point)] for point in self.points]
        states = [[self.builder.variable(part) for part in self.reducer.start()] for _ in self.points]
        self.reducer.begin(len(states))
        with self._runs() as run:
            assign(states, self.reducer.fold(lambda: values_of(states), len(states), run))
        return values_of(states)


@dataclass
class Run(GroupLoops):
    """Emits the loop over the tiles of run `number`. If the column is not reduced, `start` is the only tile."""

    codegen: WarpCodegen
    start: Tile
    number: Value

    def tiles(self, body: Callable[[Tile, Value], None]) -> None:
        """Call `body` with a tile whose inner products are available, and with its first column."""
        codegen, builder, plan = self.codegen, self.codegen.builder, self.codegen.plan

        def visit(first: Value, may_overrun: bool) -> None:
            corner = {**self.start.fixed, plan.row: Position(codegen.first_row), plan.column: Position(first)}
            guards = codegen._may_pass_guards(corner, {plan.row: plan.rows, plan.column: plan.columns})
            with builder.when_all(
                [*guards, *codegen._may_count(first.binary("udiv", plan.columns), 0)] if codegen.culling else guards
            ):
                tile = codegen._tile(self.start.fixed, first, may_overrun)
                codegen._emit_products(tile)
                body(tile, first)

        if not plan.reduces_column:
            body(self.start, codegen.first_column)
            return
        full, rest = divmod(plan.column.extent, plan.columns)
        if full:
            start = self.number * plan.run_tiles
            with builder.loop(start, (start + plan.run_tiles).intrinsic("smin", full)) as number:
                visit(number * plan.columns, False)
        if rest:
            with builder.when(self.number.eq(plan.column_runs - 1)):
                visit(builder.const(full * plan.columns), True)

    def groups(self, body: Callable[[Sequence[Step]], None]) -> None:
        emitter, nest, count = self.codegen.emitter, self.codegen.nest, len(self.codegen.points)

        def group(tile: Tile, _: Value) -> None:
            points = self.codegen._points(tile)
            emitter.emit_nested_reductions(nest.term, points)
            masks = tile.masks if self.codegen.plan.reduces_column else [None]
            body([Step(emitter, nest, points[n * count :][:count], [mask] * count) for n, mask in enumerate(masks)])

        self.tiles(group)


class OuterSumCodegen(WarpCodegen):
    """Emits a kernel for an outer sum, in the form that `distances.as_outer_sum` recognises.

    In that form, a pair for which `is_safe` holds adds its weights times its column's features, on tensor cores. Any
    other pair has weights of 0, and its term is computed separately from the expression `slow`, the *slow formula*.

    The kernel writes float64 sums with the axes [part, the other free indices..., row, feature], where the features are
    padded to whole groups. The row has that axis even if it is reduced. Each element belongs to one thread, which adds
    to it after each run of tiles, and for each pair that needs the slow formula.
    """

    def __init__(self, nest: LoopNest, plan: WarpSchedule, culling: Culling | None = None) -> None:
        super().__init__(nest, plan, culling=culling)
        outer, features = as_outer_sum(plan.packing.comp), plan.packing.features
        assert outer and features
        self.features, self.first_feature = features, self.group * features.size
        self.is_safe, self.slow, *self.weights = lowered([outer.is_safe, outer.slow, *outer.weights])
        self.shape = (plan.splits, *(i.extent for i in (*plan.free, plan.row)), features.groups * features.size)

    def _sums_at(self, point: Point) -> Value:
        """Return the address of the first of this thread's sums for the row of `point`."""
        offset = self.split
        for index in (*self.plan.free, self.plan.row):
            offset = offset * index.extent + point[index].base + point[index].offset
        offset = offset * self.shape[-1] + self.first_feature + self.quarter * 2
        return self.builder.element(self.builder.parameter("out0"), offset, F64)

    def _add_to(self, address: Value, value: Value) -> None:
        self.builder.store(address, self.builder.load(address, F64) + value.to(F64))

    def _each_sum(self, visit: Callable[[Value, int, int], None]) -> None:
        """Call `visit` for each of this thread's sums.

        The arguments are the sum's address, the number of its eight of features, and its position among the four values
        that the thread gets from the `mma` for that eight.
        """
        for half, point in enumerate(self.points):
            with self.builder.when_all(self._is_writer(point)):
                for eight, n in itertools.product(range(self.features.size // 8), (0, 1)):
                    visit(self.builder.element(self._sums_at(point), 8 * eight + n, F64), eight, 2 * half + n)

    def _split_weights(self, weight: expr.Node, points: Sequence[Point]) -> list[list[list[Value]]]:
        """Return the tile's weights as the first operand of `_multiply`.

        Of each 8 columns, thread t of a quad has the weights of columns 2t and 2t + 1, but `mma` expects it to have
        terms t and t + 4 of the sum. The terms of a sum may come in any order, so the weights need not move:
        `packing.py` packs the other operand's columns in the matching order.
        """
        values = [self.emitter.value(weight, point) for point in points]
        high = [value.bitcast("i") & _TF32_MASK for value in values]
        low = [(value - part.bitcast("f")).bitcast("i") for value, part in zip(values, high, strict=True)]
        return [[high[n : n + 4], low[n : n + 4]] for n in range(0, len(points), 4)]

    def _add_slowly(self, fixed: Point, first: Value) -> None:
        """Add, by the slow formula, the terms of the pairs in a tile for which `is_safe` is false.

        The four threads of a quad hold the sums of different features, so each of them needs every such pair. The loop
        therefore gives all four the same column.
        """
        builder, emitter, plan, feature = self.builder, self.emitter, self.plan, self.features.axis
        with builder.loop(first, (first + plan.columns).intrinsic("smin", plan.column.extent)) as column:
            tile = Tile(fixed, [Position(column)], [Position(column)])
            self._emit_products(tile)
            for point in self._points(tile):
                with builder.when_all([*self._is_writer(point), ~emitter.value(self.is_safe, point)]):
                    emitter.hoist(self.slow, [point])
                    with builder.loop(0, self.features.size // _QUAD, may_unroll=False) as number:
                        offset = (number >> 1) * 8 + (number & 1)
                        position = self.first_feature + self.quarter * 2 + offset
                        with builder.when(position < feature.extent):
                            term = emitter.value(self.slow, {**point, feature: Position(position)})
                            self._add_to(builder.element(self._sums_at(point), offset, F64), term)

    def dense(self) -> GpuKernel:
        builder, emitter, eights = self.builder, self.emitter, range(0, self.features.size, 8)
        places = [Position(self.first_feature + self.quad, start) for start in eights]
        self._each_sum(lambda address, *_: builder.store(address, builder.const(0, F64)))
        with self._runs() as run:
            totals = [[builder.variable(builder.const(0, F32)) for _ in range(4)] for _ in eights]

            def add(tile: Tile, first: Value) -> None:
                points, size = self._points(tile), TERMS_PER_STEP["tf32"]
                steps = [Position(first.binary("udiv", size), n) for n in range(self.plan.columns // size)]
                emitter.emit_nested_reductions(self.is_safe, points)
                needs_slow = builder.any_in_warp(emitter.is_anywhere_false(self.is_safe, points))
                all_weights = [self._split_weights(weight, points) for weight in self.weights]
                # This branch comes before the additions below. If it came after them, LLVM would delay them until after
                # the branch, and spill registers.
                with builder.when(needs_slow.intrinsic("expect", False)):
                    self._add_slowly(tile.fixed, first)
                for weights, operand in zip(all_weights, self.features.operands, strict=True):
                    for n, (place, four) in enumerate(zip(places, totals, strict=True)):
                        if n and n % _EIGHTS_AT_ONCE == 0:
                            builder.scheduling_fence()
                        words = self._column_words(operand, tile.fixed, place, steps)
                        for total, value in zip(four, self._multiply("tf32", weights, words), strict=True):
                            total.set(total.get() + value)

            run.tiles(add)
            self._each_sum(lambda address, eight, n: self._add_to(address, totals[eight][n].get()))
        return builder.kernel(len(emitter.slots), 1, self.plan.blocks, self.plan.threads)
