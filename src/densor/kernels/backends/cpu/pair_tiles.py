"""Emitting a nest that holds matrix products, one tile of pairs at a time.

`rewrites/products.py` defines row, column, features, inner product, outer sum and weight. The rows are vectorised. A
*row block* is a few vectors of rows, and a *tile* is a row block together with `TILE_COLUMNS` columns. A column's
*place* is its position in its tile. A *panel* is a buffer that holds the features of a row block, with one vector after
another in the order in which they are used. A *point* maps indices to their values, and stands for one vector of rows.

    for each row block                        in parallel; the columns may also be split into parallel parts
      pack the rows' features into panels
      for each tile
        compute each inner product into a buffer of the tile's size
        fold the terms into the accumulators of the reduction
        or, for an outer sum, compute the weights into a buffer and add their product with the columns' features

Both kinds of product have the innermost loop of BLIS (Van Zee and van de Geijn, 2015). It keeps a *register block* of
results in registers, loads the row block's vectors from a packed buffer, and broadcasts the other operand's elements
straight from where they are. For an inner product the register block spans a few columns, and for an outer sum a few
features. The loop's body is whatever expression the nest has there, so it need not be a plain product.

Each inner product is added up in the same order as `Emitter` uses in any other kernel, and so has the same value.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import numpy as np

from densor.kernels.backends.codegen.culling import Culling
from densor.kernels.backends.codegen.emitter import Emitter, Point, Position, chunks_of, identity, point_at, value_args
from densor.kernels.backends.codegen.nest import LoopNest, bounds_mask, dynamic_offset, load_at, offset_of
from densor.kernels.backends.codegen.ops import OPS
from densor.kernels.backends.codegen.reducers import SoftmaxReducer, State, Step, combine, reducer_type
from densor.kernels.backends.codegen.smallest import SmallestReducer
from densor.kernels.backends.cpu.inner_loops import TwoPassLogSumExp
from densor.kernels.backends.cpu.schedule import Loop, block_points, describe_tasks, tasks_for
from densor.kernels.ir import expr
from densor.kernels.ir.affine import Affine, Index, volume
from densor.kernels.ir.expr import Node
from densor.kernels.ir.graph import postorder
from densor.kernels.ir.traversal import replaced, walk
from densor.kernels.rewrites.products import Pairs, outermost
from densor.llvm import memory, vector_math
from densor.llvm.builder import Builder, Variable
from densor.llvm.target import Target
from densor.llvm.values import Value, split_range, unravel
from densor.runtime.cpu_jit import Stage, task_loop

# A tile of this many columns and 64 rows takes 12 KiB in float32, so its buffers fit in the L1 cache beside the part of
# a panel that is in use. The number is a multiple of every vector's length. 96 columns were no faster on Zen 5.
TILE_COLUMNS = 48
_MAX_HEIGHT = 6  # the most columns or features in a register block, each of which needs an address register
_AHEAD = 24  # An outer sum prefetches each column's data this many features ahead of those in use.
_MIN_PART = 8  # the fewest tiles in one part of the columns, since each part packs the rows again
# The position of a column in its tile. The last register block may reach past the tile's end.
_PLACE = Index(-3, TILE_COLUMNS + _MAX_HEIGHT, "place")


@dataclass(frozen=True)
class PairSchedule:
    """The sizes of the loops. `splits` is the number of parts that the columns are divided into for the threads."""

    pairs: Pairs
    rows: Loop
    batch: tuple[Index, ...]  # the output axes other than the row, the column and the features
    outer: tuple[Index, ...]  # the reduced indices other than the row and the column
    splits: int
    tasks: int

    @property
    def tiles(self) -> int:
        return -(-self.pairs.column.extent // TILE_COLUMNS)

    def describe(self) -> list[str]:
        row, column, features, width = self.pairs
        tile = f"{self.rows.span} of {row.name} x {TILE_COLUMNS} of {column.name}"
        lines = [f"vectors of {self.rows.lanes} along {row.name}; tiles of {tile}"]
        if width:
            lines.append(f"a matrix product gives each tile's inner sums, of {width} terms a pair")
        if features:
            lines.append(f"each tile's weights serve all of {', '.join(index.name for index in features)}")
        parts = f" and {self.splits} parts of {column.name}" if self.splits > 1 else ""
        return [*lines, describe_tasks(self.tasks, ", ".join(index.name for index in (*self.batch, row)) + parts)]


def schedule_pairs(nest: LoopNest, pairs: Pairs, cpu: Target) -> PairSchedule:
    row, column, features, width = pairs
    lanes = nest.lanes(cpu.vector_bytes)
    rows = Loop(row, min(cpu.registers // 8, row.extent // lanes), lanes)
    batch, outer = (
        tuple(index for index in kind if index not in (row, column, *features)) for kind in (nest.free, nest.reduced)
    )
    # Each vector of pairs takes an instruction for each term of its inner products and for each feature of an outer
    # sum, and about 20 for its weight.
    wanted = tasks_for(volume((*batch, *outer, row, column)) / lanes * (width + volume(features) + 20))
    blocks = volume(batch) * rows.steps
    splits = max(min(wanted // (4 * blocks), column.extent // (_MIN_PART * TILE_COLUMNS)), 1)
    # A "smallest" keeps each row's least terms in one heap (see `codegen/smallest.py`), which must see all the columns.
    splits = 1 if nest.op == "smallest" else splits
    return PairSchedule(pairs, rows, batch, outer, splits, min(wanted, blocks * splits))


def _outermost_that(root: Node, qualifies: Callable[[Node], bool]) -> list[Node]:
    """Return the outermost subexpressions of `root` that qualify, apart from `affine` and `nonneg` nodes."""
    nodes = postorder([root], lambda node: () if qualifies(node) else value_args(node))
    return [node for node in nodes if qualifies(node) and node.op not in ("affine", "nonneg")]


class _BufferedEmitter(Emitter):
    """An emitter whose loads may read buffers of its own, which hold a value for each row of the current row block."""

    def __init__(self, builder: Builder, nest: LoopNest, rows: Loop) -> None:
        super().__init__(builder, nest, rows.index, rows.lanes)
        self.span = rows.span
        self.local: dict[int, Value] = {}  # the address of each buffer, by a negative slot

    def allocate(self, dtype: np.dtype, indices: Sequence[Index]) -> Node:
        """Allocate a buffer with a row block for each value of `indices`, and return a load from it."""
        offset = Affine()
        for index in indices:
            offset = offset * index.extent + Affine.of(index) * self.span
        slot, size = -2 - len(self.local), volume(indices) * self.span
        # `PairCodegen._transpose` writes `lanes` row blocks at a time, so its last write may need room past the end.
        self.local[slot] = self.builder.array((size + self.lanes * self.span) * dtype.itemsize)
        return load_at(slot, size, dtype, offset + self.vector)

    def buffer(self, slot: int) -> Value:
        return self.local.get(slot) or super().buffer(slot)

    def address(self, load: Node, point: Point, base: Value) -> Value:
        if load.slot in self.local:
            point = {**point, self.vector: Position(self.builder.const(0), point[self.vector].offset)}
        return super().address(load, point, base)

    def cell(self, load: Node, point: Point) -> Value:
        return self.address(load, point, self.local[load.slot])

    def save(self, loads: Mapping[Node, Node], points: Sequence[Point]) -> None:
        """Compute each key of `loads` at `points`, and store it where its load reads."""
        for node, load in loads.items():
            self.emit_nested_reductions(node, points)
            for point in points:
                self.builder.store(self.cell(load, point), self.value(node, point).broadcast(self.lanes))


class PairCodegen:
    """Emits the one stage of a nest that holds matrix products.

    An output element may have several accumulators, and `parts` is their number. If it is over 1, the kernel writes
    their unfinished states, with a leading axis of length `parts`, and the caller merges them. `auxiliary` is as in
    `route.Route.run`.
    """

    def __init__(
        self, nest: LoopNest, plan: PairSchedule, cpu: Target, auxiliary: bool = False, culling: Culling | None = None
    ) -> None:
        self.nest, self.plan, self.culling, self.builder = nest, plan, culling, Builder(cpu)
        self.row, self.column, self.features, _ = plan.pairs
        self.emitter = _BufferedEmitter(self.builder, nest, plan.rows)
        # Each of these maps an expression to the load from the buffer that holds it.
        self.panels: dict[Node, Node] = {}
        self.products: dict[Node, Node] = {}
        self.transposes: dict[Node, Node] = {}
        self.term = self._with_transposes(self._with_products(self._with_panels(nest.term)))
        op, dtype, lanes = nest.op, nest.term.dtype, plan.rows.lanes
        wide = expr.wide_type(op, dtype, 2 * plan.tiles * volume(plan.outer))
        self.reducer = reducer_type(op, auxiliary)(self.builder, op, dtype, wide, lanes)
        if op == "smallest":
            self.reducer = SmallestReducer(self.builder, op, dtype, wide, lanes, nest.term.size)
        if op == "logsumexp":
            self.reducer = TwoPassLogSumExp(
                self.builder, op, dtype, wide, lanes, TILE_COLUMNS, volume(nest.reduced), False
            )

    @property
    def parts(self) -> int:
        """The number of accumulators of each output element.

        There is one for each part of the columns. If the row index is reduced too, each row has its own for each part.
        """
        if not self.nest.reduced:
            return 1
        return self.plan.splits * (self.row.extent if self.row in self.nest.reduced else 1)

    def _buffered(self, nodes: Iterable[Node], indices: Sequence[Index]) -> dict[Node, Node]:
        return {node: self.emitter.allocate(node.dtype, indices) for node in nodes}

    def _is_product(self, node: Node) -> bool:
        return node.op == "reduce" and {self.row, self.column} <= node.free and node.free.isdisjoint(self.features)

    def _with_panels(self, term: Node) -> Node:
        """Return `term` with the rows' features replaced by loads from *panels*, filled once for each row block.

        A panel holds a subexpression that depends on the row but not on the column, and also on an index that an inner
        product sums over or on a feature of an outer sum.
        """
        slow = [node.args[2] for node in outermost(term) if node.op == "fallback"]
        scopes = [(node.args[0], node.indices) for node in outermost(term) if self._is_product(node)]
        for root, inner in scopes + [(root, self.features) for root in (term, *slow)]:
            allowed = {*self.nest.indices, *inner} - {self.column}

            def qualifies(node: Node, inner: Sequence[Index] = inner, allowed: set[Index] = allowed) -> bool:
                return self.row in node.free and node.free <= allowed and not node.free.isdisjoint(inner)

            for node in _outermost_that(root, qualifies):
                if node not in self.panels:
                    self.panels |= self._buffered([node], [index for index in inner if index in node.free])
        return replaced(term, self.panels)

    def _with_products(self, term: Node) -> Node:
        """Return `term` with each inner product replaced by a load from a buffer, which is filled once for each tile.

        A sum that occurs only in the slow formula of a `fallback` (see `expr.fallback`) is seldom needed, and so is
        left in place.
        """
        nodes = postorder([term], lambda node: () if node.op == "reduce" else value_args(node))
        loads = {
            node: self.emitter.allocate(chunks_of(node).wide, [_PLACE]) for node in nodes if self._is_product(node)
        }
        self.products = loads
        return replaced(term, {node: expr.cast(load, node.dtype) for node, load in loads.items()})

    def _with_transposes(self, term: Node) -> Node:
        """Return `term` with each load like `m[row, column]` replaced by a load from a transposed tile of `m`.

        Vectors run across the rows, so loading from the matrix itself would need a gather.
        """
        known = set(self.nest.indices).difference(self.features)
        loads = (node for node in outermost(term) if node.free <= known and self._is_row_major(node, self.column))
        self.transposes = self._buffered(loads, [_PLACE])
        return replaced(term, self.transposes)

    def _is_row_major(self, node: Node, index: Index) -> bool:
        """Return whether `node` loads a matrix that is contiguous along `index`, and not along the row."""
        if node.op != "load" or bounds_mask(node) is not expr.TRUE or not dynamic_offset(node).equals(0):
            return False
        strides = [offset_of(node).coefficient(each) for each in (index, self.row)]
        return self.plan.rows.lanes > 1 and strides[0] == 1 < strides[1]

    def stage(self, outputs: range) -> Stage:
        """Emit the stage. `outputs` is the range of the output buffers' numbers."""
        builder, plan = self.builder, self.plan
        self.outputs = [self.emitter.buffer(slot) for slot in range(outputs.stop)][outputs.start :]
        counts = [plan.splits, volume(plan.batch), plan.rows.steps]
        with task_loop(builder, plan.tasks, int(np.prod(counts))) as number:
            self.split, batch, step = unravel(number, counts)
            points = block_points([point_at(batch, plan.batch)], plan.rows, step)
            if self.features:
                self._outer_sum(points)
            else:
                (self._reduction if self.nest.reduced else self._pointwise)(points)
        return Stage(builder, plan.tasks)

    @contextmanager
    def _tiles(self, points: Sequence[Point], states: Callable[[], list[State]]) -> Iterator["_Tile"]:
        """Loop over the tiles of a row block, and yield each one once its inner products are in their buffers.

        `states` gives the present states of the rows' accumulators, with which a culling compares its bounds.
        """
        builder, plan = self.builder, self.plan
        with builder.loop(0, volume(plan.outer)) as number:
            points = [{**point, **point_at(number, plan.outer)} for point in points]
            for node, load in self.panels.items():
                self._pack(node, load, points)
            self.emitter.hoist(self.term, points)
            with self._tile_numbers(points, states) as number:
                tile = _Tile(self.column, points, number * TILE_COLUMNS)
                with self._unless_masked(tile):
                    for node, load in self.products.items():
                        self._multiply(node, load, tile)
                    for node, load in self.transposes.items():
                        self._transpose(node, load, tile.at, tile.width, self.column.extent)
                    yield tile

    def _tile_numbers(
        self, points: Sequence[Point], states: Callable[[], list[State]]
    ) -> AbstractContextManager[Value]:
        tiles, culling = split_range(self.split, self.plan.splits, self.plan.tiles), self.culling
        if not culling:
            return self.builder.loop(*tiles)
        culling.hoist(self.emitter, points)

        def may_count(leaf: Value, shift: Value) -> Value:
            return culling.may_count(self.emitter, self.reducer, points, states(), leaf, shift)

        return culling.walk(self.emitter, tiles, points[(len(points) - 1) // 2], may_count)

    def _multiply(self, node: Node, buffer: Node, tile: "_Tile") -> None:
        """Compute the inner product `node` for a tile, into `buffer`.

        A long sum is cut into chunks (see `chunks_of`). The loop over chunks is the outer one, so the part of the
        panels that a chunk reads serves all the columns while it is in the cache.
        """
        builder, emitter = self.builder, self.emitter
        height, (count, _, wide) = self._height(node.args[0], node.indices), chunks_of(node)
        with builder.loop(0, count) as chunk, builder.loop(0, (tile.width + (height - 1)) / height) as block:
            points = [point for n in range(height) for point in tile.at(block * height + n, height)]
            for point, part in zip(points, emitter.fold_chunk(node, points, chunk), strict=True):
                cell = emitter.cell(buffer, point)
                before = (chunk > 0).select(builder.load(cell, wide, part.lanes), 0) if count > 1 else None
                builder.store(cell, before + part.to(wide) if before else part)

    def _prefetch(self, term: Node, point: Point) -> None:
        """Prefetch what `term` loads from the columns' features at `point`, which may be past the last feature.

        A register block reads a few features of each of many columns. Those short reads are far apart in memory, so the
        hardware's prefetcher does not foresee them.
        """
        for node in walk(term):
            is_column = node.op == "load" and self.column in node.free and self.row not in node.free
            if is_column and node.free <= point.keys() and dynamic_offset(node).equals(0):
                memory.prefetch(self.builder, self.emitter.address(node, point, self.emitter.buffer(node.slot)))

    def _pack(self, node: Node, panel: Node, points: Sequence[Point]) -> None:
        """Fill the panel of `node` for the row block at `points`."""
        inner = sorted(panel.free - {self.row}, key=offset_of(panel).coefficient, reverse=True)

        def at(place: Value) -> list[Point]:
            return [{**point, **point_at(place, inner)} for point in points]

        if len(inner) == 1 and self._is_row_major(node, inner[0]):
            self._transpose(node, panel, at, self.builder.const(inner[0].extent), inner[0].extent)
        else:
            with self.builder.loop(0, volume(inner)) as place:
                self.emitter.save({node: panel}, at(place))

    def _transpose(
        self, load: Node, buffer: Node, at: Callable[[Value], list[Point]], count: Value, extent: int
    ) -> None:
        """Copy `count` elements of each row of the block into a buffer, in squares that are transposed in registers.

        `at(n)` gives the row block's points at the nth of those elements. `extent` is the full length of a row of the
        matrix that `load` reads.
        """
        builder, emitter, rows = self.builder, self.emitter, self.plan.rows
        lanes = rows.lanes
        with builder.loop(0, rows.block) as vector, builder.loop(0, (count + (lanes - 1)) / lanes) as square:
            corner = at(square * lanes)[0]
            mask = builder.vector(range(lanes), expr.I64) < count - square * lanes if extent % lanes else None
            first = corner[self.row].base + vector * lanes
            starts = ({**corner, self.row: Position(first, n)} for n in range(lanes))
            addresses = (emitter.address(load, start, emitter.buffer(load.slot)) for start in starts)
            columns = memory.transposed([builder.load(address, load.dtype, lanes, mask) for address in addresses])
            cell = builder.element(emitter.cell(buffer, corner), vector * lanes, load.dtype)
            for n, column in enumerate(columns):
                builder.store(builder.element(cell, n * rows.span, load.dtype), column)

    def _unless_masked(self, tile: "_Tile") -> AbstractContextManager[None]:
        """Return a context whose code is skipped if a guard of the nest is false for every pair of the tile.

        A guard is an affine condition, such as `i - j >= 0`, outside which a term does not count.
        """
        corner, spans = tile.at(self.builder.const(0))[0], {self.row: self.plan.rows.span, self.column: TILE_COLUMNS}
        needed = self.builder.const(True, expr.BOOL)
        for guard in self.nest.guards if self.nest.reduced else ():
            known = Affine(tuple(term for term in guard.terms if term[0] in corner))
            reach = (
                sum(max(c, 0) * (spans.get(index, 1) - 1) for index, c in known.terms) + (guard - known).bounds().high
            )
            needed &= self.emitter.first_lane(known, corner) + reach >= 0
        return self.builder.when(needed)

    def _height(self, term: Node, inner: Sequence[Index]) -> int:
        """Return how many columns or features fit in a register block whose loop over `inner` evaluates `term`.

        Each column or feature needs an accumulator for each vector of the row block. Besides those, a step of the loop
        needs registers for the row block's vectors from each buffer that it reads, and for two temporaries. A term with
        a long operation, such as `exp`, needs many more registers, and gains little from reusing its loads.
        """
        nodes = [node for node in walk(term) if not node.free.isdisjoint(inner)]
        if any(node.op == "reduce" or (node.op in OPS and OPS[node.op].cost > 10) for node in nodes):
            return 1
        held = sum(node.op == "load" and node.slot in self.emitter.local for node in nodes)
        return max(min((self.builder.target.registers - 2) // self.plan.rows.block - held, _MAX_HEIGHT), 2)

    def _pointwise(self, points: Sequence[Point]) -> None:
        with self._tiles(points, list) as tile, self.builder.loop(0, tile.width) as place:
            inside = tile.at(place)
            self.emitter.emit_nested_reductions(self.term, inside)
            for point in inside:
                self._write(point, [self.emitter.value(self.term, point)])

    def _reduction(self, points: Sequence[Point]) -> None:
        builder, nest = (
            self.builder,
            LoopNest(self.nest.op, self.nest.free, self.nest.reduced, self.term, self.nest.output),
        )
        variables = [[builder.variable(part) for part in self.reducer.start()] for _ in points]

        def states() -> list[State]:
            return [[part.get() for part in state] for state in variables]

        self.reducer.begin(len(points))
        fold = self.reducer.fold_out_of_order if self.culling else self.reducer.fold
        with self._tiles(points, states) as tile:

            def chunk(consume: Callable[[Step], None]) -> None:
                with builder.loop(0, tile.width) as place:
                    inside = tile.at(place)
                    self.emitter.emit_nested_reductions(self.term, inside)
                    consume(Step(self.emitter, nest, inside, [None] * len(inside)))

            for state, new in zip(variables, fold(states, len(points), chunk), strict=True):
                for part, value in zip(state, new, strict=True):
                    part.set(value)
        for n, (point, final) in enumerate(zip(points, states(), strict=True)):
            if isinstance(self.reducer, SmallestReducer):
                offset = offset_of(self.nest.output)
                first = self.emitter.first_lane(offset, point)
                self.reducer.write(n, self.outputs, first, offset.coefficient(self.row), self.plan.rows.lanes)
            else:
                self._finish(point, final)

    def _outer_sum(self, points: Sequence[Point]) -> None:
        """Emit an outer sum.

        The term may be a `fallback` between a quick formula and a slow one, as `rewrites/distances.py` builds it. The
        quick formula is then 0 for the pairs that need the slow one. The columns with such pairs are listed, and a
        second product adds the slow formula for those alone.
        """
        builder, emitter, lanes, wide = self.builder, self.emitter, self.plan.rows.lanes, self.reducer.wide
        totals = emitter.allocate(wide, self.features)
        with self._each_feature(points) as inside:
            for point in inside:
                builder.store(emitter.cell(totals, point), identity(builder, "sum", wide, lanes))

        def weights(term: Node) -> dict[Node, Node]:
            def is_weight(node: Node) -> bool:
                return self.column in node.free or _PLACE in node.free if node.free <= known else False

            return self._buffered(
                (node for node in _outermost_that(term, is_weight) if self.row in node.free and node is not buffer),
                [_PLACE],
            )

        known = {*self.nest.indices, _PLACE}.difference(self.features)
        # A softmax has a shift for each vector of rows, and its weights are put in a buffer by `_softmax_weights`.
        shifts = [builder.variable(self.reducer.start()[0]) for _ in points if self.nest.op == "softmax"]
        buffer = emitter.allocate(self.term.dtype, [_PLACE]) if shifts else None
        term = buffer * self.term.args[1] if buffer else self.term
        is_split = term.op == "fallback" and term.args[1].free <= known
        quick, is_safe, slow = term.args if is_split else (term, expr.TRUE, term)
        slow = expr.select(~is_safe, slow, 0)
        quick_weights, slow_weights = weights(quick), weights(slow)
        listed = builder.array(TILE_COLUMNS * expr.I64.itemsize)

        def shift_states() -> list[State]:
            return [[shift.get()] for shift in shifts] or [[]] * len(points)

        with self._tiles(points, shift_states) as tile:
            if buffer:
                self._softmax_weights(tile, buffer, shifts, totals)
            count = builder.variable(builder.const(0))
            with builder.loop(0, tile.width) as place:
                emitter.save(quick_weights, inside := tile.at(place))
                if is_split:
                    with builder.when(emitter.is_anywhere_false(is_safe, inside)):
                        emitter.save(slow_weights, inside)
                        builder.store(builder.element(listed, count.get(), expr.I64), place)
                        count.set(count.get() + 1)
            self._add_product(replaced(quick, quick_weights), totals, tile, tile.width, lambda n: n)
            if is_split:
                with builder.when(count.get() > 0):
                    self._add_product(
                        replaced(slow, slow_weights),
                        totals,
                        tile,
                        count.get(),
                        lambda n: builder.load(builder.element(listed, n, expr.I64), expr.I64),
                    )
        with self._each_feature(points) as inside:
            for point, shift in zip(inside, shift_states(), strict=True):
                self._finish(point, [*shift, builder.load(emitter.cell(totals, point), wide, lanes)])

    def _softmax_weights(self, tile: "_Tile", buffer: Node, shifts: Sequence[Variable], totals: Node) -> None:
        """Put a tile's weights in `buffer`. If its logits need higher shifts, first rescale the rows' `totals`."""
        builder, emitter, reducer, lanes = self.builder, self.emitter, self.reducer, self.plan.rows.lanes
        assert isinstance(reducer, SoftmaxReducer)
        maxima = [builder.variable(shift.get()) for shift in shifts]
        with builder.loop(0, tile.width) as place:
            emitter.save({self.term.args[0]: buffer}, inside := tile.at(place))
            for maximum, point in zip(maxima, inside, strict=True):
                maximum.set(maximum.get().at_least(emitter.value(self.term.args[0], point)))
        moves = [reducer.raised(shift.get(), maximum.get()) for shift, maximum in zip(shifts, maxima, strict=True)]
        has_moved = combine("or", [moved > shift.get() for shift, (moved, _) in zip(shifts, moves, strict=True)])
        with builder.when(has_moved.any()), self._each_feature(tile.points) as inside:
            for point, (_, factor) in zip(inside, moves, strict=True):
                cell = emitter.cell(totals, point)
                builder.store(cell, builder.load(cell, reducer.wide, lanes) * factor.to(reducer.wide))
        for shift, (moved, _) in zip(shifts, moves, strict=True):
            shift.set(moved)
        with builder.loop(0, tile.width) as place:
            for point, (moved, _) in zip(tile.at(place), moves, strict=True):
                cell = emitter.cell(buffer, point)
                builder.store(cell, vector_math.weight(builder.load(cell, buffer.dtype, lanes) - moved, keep_nan=True))

    @contextmanager
    def _each_feature(self, points: Sequence[Point]) -> Iterator[list[Point]]:
        with self.builder.loop(0, volume(self.features)) as number:
            yield [{**point, **point_at(number, self.features)} for point in points]

    def _add_product(
        self, term: Node, totals: Node, tile: "_Tile", count: Value, place_of: Callable[[Value], Value]
    ) -> None:
        """Add to `totals` the sum of `term` over `count` columns of a tile. The nth is at place `place_of(n)`."""
        builder, emitter, wide, lanes = self.builder, self.emitter, self.reducer.wide, self.plan.rows.lanes

        def register_block(first: Value, height: int) -> None:
            if len(self.features) == 1:
                features: list[Point] = [{self.features[0]: Position(first, n)} for n in range(height)]
            else:
                features = [point_at(first + n, self.features) for n in range(height)]
            sums = [
                builder.variable(identity(builder, "sum", term.dtype, lanes)) for _ in range(height * len(tile.points))
            ]
            with builder.loop(0, count) as number:
                points = [{**point, **each} for each in features for point in tile.at(place_of(number))]
                if volume(self.features) > 2 * _AHEAD:
                    self._prefetch(term, {**points[0], **point_at(first + _AHEAD, self.features)})
                emitter.emit_nested_reductions(term, points)
                for partial, point in zip(sums, points, strict=True):
                    partial.set(self._added(partial.get(), term, point))
            cells = [emitter.cell(totals, {**point, **each}) for each in features for point in tile.points]
            for partial, cell in zip(sums, cells, strict=True):
                builder.store(cell, builder.load(cell, wide, lanes) + partial.get().to(wide))

        height = self._height(term, [_PLACE])
        full, rest = divmod(volume(self.features), height)
        with builder.loop(0, full) as block:
            register_block(block * height, height)
        if rest:
            register_block(builder.const(full * height), rest)

    def _added(self, total: Value, term: Node, point: Point) -> Value:
        """Return `total + term`, with one multiply-add for each product if the term is a sum of products."""
        while term.op == "fma":
            a, b = (self.emitter.value(arg, point) for arg in term.args[:2])
            total, term = a.fma(b, total), term.args[2]
        return self.emitter.fold("sum", total, term, point)

    def _finish(self, point: Point, state: State) -> None:
        self._write(point, state if self.parts > 1 else self.reducer.outputs(state))

    def _write(self, point: Point, values: Sequence[Value]) -> None:
        """Store a vector of rows in each output buffer."""
        size, lanes = self.nest.output.size, self.plan.rows.lanes
        offset = offset_of(self.nest.output) + Affine.of(self.row) * (size if self.row in self.nest.reduced else 0)
        for base, value in zip(self.outputs, values, strict=False):
            if self.parts > 1:
                base = self.builder.element(base, self.split * (self.parts // self.plan.splits * size), value.dtype)
            address = self.emitter.address(load_at(0, self.parts * size, value.dtype, offset), point, base)
            memory.store_strided(self.builder, address, value.broadcast(lanes), offset.coefficient(self.row), lanes)


@dataclass
class _Tile:
    """The pairs of a row block, whose vectors are at `points`, and the columns from `first` on."""

    column: Index
    points: Sequence[Point]
    first: Value

    @property
    def width(self) -> Value:
        """The number of columns, which may be smaller in the last tile."""
        return (self.column.extent - self.first).intrinsic("smin", TILE_COLUMNS)

    def at(self, place: Value, height: int = 1) -> list[Point]:
        """Return the row block's points at the column in `place`.

        A register block of `height` columns may reach past the end of the column index. The last column is then
        repeated.
        """
        column = self.first + place
        if self.column.extent % height or TILE_COLUMNS % height:
            column = column.intrinsic("smin", self.column.extent - 1)
        return [{**point, self.column: Position(column), _PLACE: Position(place)} for point in self.points]
