"""Emitting the LLVM instructions that compute an expression of a loop nest.

An expression is evaluated at a *point*, which gives a value to each index. A *register block* is a list of nearby
points that one iteration of a loop handles together, as in unroll-and-jam. Each emitted value is recorded under its
node and the values of only those indices that the node depends on (`node.free`). So a subexpression that is the same at
several points of a block is emitted once, and later code in the same loop reuses it too. Such a recorded value is
called *available*.

A *nested reduction* is a `reduce` node inside the term, such as the sum in a squared distance. `nest.py` defines nests
and their loads.
"""

import functools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from densor.kernels.backends.codegen.nest import LoopNest, bounds_mask, dynamic_offset, is_product, offset_of
from densor.kernels.backends.codegen.ops import EXPONENTIALS, OPS
from densor.kernels.ir import expr
from densor.kernels.ir.affine import Affine, Index, volume
from densor.kernels.ir.expr import Node
from densor.kernels.ir.graph import postorder
from densor.llvm import memory
from densor.llvm.builder import Builder
from densor.llvm.target import Target
from densor.llvm.values import Value, unravel
from densor.runtime.cpu_jit import buffer_address

# If a term has more than this many long operations, such as `exp`, they are *outlined*: each is a call of a separate
# function. The term then compiles much faster. The limit is heuristic, and trades the cost of the calls for compile
# time.
_MAX_INLINED = 24
# A long nested sum is added up in chunks (see `chunks_of`). If there are at most this many, their sums are added in the
# term's own type, which contributes less error than the additions inside the chunks do. If there are more, their sums
# are added in float64.
MAX_NARROW_CHUNKS = 16


class Position(NamedTuple):
    """The value `base + offset` of an index.

    `base` is known only at run time. `offset` is a compile-time constant, which tells apart the points of a block.
    """

    base: Value
    offset: int = 0


Point = Mapping[Index, Position]


def point_at(number: Value, indices: Sequence[Index]) -> Point:
    """Return point `number` of the box that `indices` span, counting in row-major order."""
    return dict(zip(indices, map(Position, unravel(number, [index.extent for index in indices])), strict=True))


def identity(builder: Builder, op: str, dtype: np.dtype, lanes: int = 1) -> Value:
    """Return the identity of a reduction as a constant."""
    return builder.const(expr.identity(op, dtype).value, dtype).broadcast(lanes)


def value_args(node: Node) -> Sequence[Node]:
    """Return the arguments to compute before `node`.

    A load's affine offset is omitted, because it goes into the address. Two arguments that are seldom needed are
    omitted too. One is `slow` in `fallback(quick, is_valid, slow)`, a node that means `is_valid ? quick : slow`. The
    other is `label` in `ranked(value, label, k)`, the term of a reduction that keeps the k smallest values.
    """
    return {"load": node.args[1:], "fallback": node.args[:2], "ranked": node.args[:1]}.get(node.op, node.args)


class Chunks(NamedTuple):
    """The division of a nested reduction into `number` chunks, each of up to `size` values of its last index."""

    number: int
    size: int
    wide: np.dtype  # the type in which the chunks' sums are added


def chunks_of(node: Node) -> Chunks:
    """Divide a nested reduction into chunks. There is only one, unless it is a long sum of floats.

    Summing each chunk first is nearly as accurate as adding each term in float64, and several times faster.
    """
    (*outer, last), terms = node.indices, volume(node.indices)
    if node.reduction != "sum" or node.dtype.kind != "f" or terms <= expr.SHORT_SUM:
        return Chunks(1, last.extent, node.dtype)
    pieces = -(-last.extent // expr.chunk_terms("sum", terms))
    count = volume(outer) * pieces
    return Chunks(count, -(-last.extent // pieces), expr.F64 if count > MAX_NARROW_CHUNKS else node.dtype)


def _constant_part(value: Affine, point: Point) -> int:
    """Return the part of `value` at `point` that is a compile-time constant."""
    return value.const + sum(point[index].offset * coefficient for index, coefficient in value.terms)


def _is_long(node: Node, target: Target) -> bool:
    """Return whether an operation takes many instructions.

    `floor`, `ceil` and `trunc` count as long on processors too old to have FMA, where they may call the C library for
    each lane.
    """
    is_call = node.op in ("floor", "ceil", "trunc") and not target.has_fma
    return is_call or (node.op in OPS and OPS[node.op].cost > 10)


def _margin(condition: Node) -> Node | None:
    """Return `high - low` for a comparison `low < high` or `low <= high` of floats, and otherwise None."""
    if condition.op not in ("lt", "le") or condition.args[0].dtype.kind != "f":
        return None
    low, high = condition.args
    # A product with a power of two is exact, so fusing it with the subtraction changes nothing.
    if is_product(low) and low.args[1].op == "const" and math.frexp(low.args[1].value)[0] == 0.5:
        return expr.apply("fma", low.args[0], expr.const(-low.args[1].value, low.dtype), high)
    return high - low


class Emitter:
    """Emits the expressions of one nest into one function.

    The index `vector` is vectorised: where a point gives it the value v, the lanes hold v, v + 1, and so on. An
    expression that does not depend on that index stays a scalar.
    """

    def __init__(self, builder: Builder, nest: LoopNest, vector: Index, lanes: int) -> None:
        self.builder, self.vector, self.lanes = builder, vector, lanes
        self.outlines = sum(_is_long(node, builder.target) for node in nest.nodes) > _MAX_INLINED
        # For each load that `tabulate` has copied to a table, the index that the table runs over.
        self._tabulated: dict[Node, Index] = {}
        # A dummy position, which never appears in emitted code. A table's address is recorded as if it were the value
        # of the tabulated load, at a point where the table's index has this position.
        self._anywhere = Position(Value(builder, "any", expr.I64))
        # If the vectorised index is shorter than a vector, only the first lanes are in use.
        self.active = min(lanes, vector.extent)
        self.active_mask = memory.prefix_mask(builder, self.active, lanes)

    def buffer(self, slot: int) -> Value:
        """Return the address of the operand or result with the number `slot`.

        Make the first call for each buffer before all loops, so that later calls reuse the address that it loads.
        """
        return buffer_address(self.builder, slot)

    @staticmethod
    def key(node: Node, point: Point) -> Hashable:
        """Return the key under which the value of `node` at `point` is recorded."""
        return node, *((point[index].base.ref, point[index].offset) for index in node.free)

    def distinct(self, node: Node, points: Sequence[Point]) -> list[Point]:
        """Return `points` without duplicates, where points are compared only in the indices that `node` depends on."""
        return list({self.key(node, point): point for point in points}.values())

    def remember(self, node: Node, point: Point, value: Value) -> None:
        """Record `value` as the value of `node` at `point`, unless one is available already."""
        self.builder.available.setdefault(self.key(node, point), value)

    def _pending(self, roots: Sequence[Node], point: Point) -> Iterator[Node]:
        """Yield the nodes that `roots` need and that are not yet computed, arguments first.

        The terms of nested reductions are left out, because those are computed inside their own loops.
        """
        available = self.builder.available

        def children(node: Node) -> Sequence[Node]:
            return () if node.op == "reduce" or self.key(node, point) in available else value_args(node)

        return (node for node in postorder(roots, children) if self.key(node, point) not in available)

    def value(self, root: Node, point: Point) -> Value:
        """Return the value of `root` at `point`, emitting whatever is not yet available."""
        for node in self._pending([root], point):
            if node.op in ("reduce", "fallback"):
                self._emit_for_block(node, [point])
            else:
                self.remember(node, point, self._compute(node, point))
        return self.builder.available[self.key(root, point)]

    def emit_nested_reductions(self, root: Node, points: Sequence[Point]) -> None:
        """Emit each nested reduction under `root` as one loop for all `points`, so that they reuse its loads."""
        for node in self._pending([root], points[0]):
            if node.op in ("reduce", "fallback"):
                self._emit_for_block(node, self.distinct(node, points))

    def _emit_for_block(self, node: Node, points: Sequence[Point]) -> None:
        values = self._reduce(node, points) if node.op == "reduce" else self._fallback(node, points)
        for point, value in zip(points, values, strict=True):
            self.remember(node, point, value)

    def is_anywhere_false(self, condition: Node, points: Sequence[Point]) -> Value:
        """Return whether `condition` may be false in some lane of some point, which LLVM is told is unlikely.

        A GPU's thread has only 7 registers for conditions, so it does not keep one for each point. For a comparison
        `low < high`, it takes the minimum of `high - low` over the points, and compares that with 0.
        """
        if self.builder.target.is_gpu and (margin := _margin(condition)):
            least = functools.reduce(OPS["min"].emit, (self.value(margin, point) for point in points))
            holds = least.like(0).compare(condition.op, least)
        else:
            holds = functools.reduce(Value.__and__, (self.value(condition, point) for point in points))
        return (~holds).any().intrinsic("expect", False)

    def hoist(self, root: Node, points: Sequence[Point], inner: Sequence[Index] = ()) -> None:
        """Emit now every subexpression of `root` whose indices are all known already.

        An index is known if `points` give it a value and it is not in `inner`. Called before a loop, this is
        loop-invariant code motion. Floats are also broadcast to vectors here. The builder records each broadcast, so
        the loop reuses it.
        """
        ready = frozenset(points[0]).difference(inner)
        for node in postorder([root], lambda node: () if node.free <= ready else value_args(node)):
            if node.free <= ready:
                self.emit_nested_reductions(node, points)
                for point in points:
                    self.value(node, point).broadcast(self.lanes if node.dtype.kind == "f" else 1)

    def fold(self, op: str, total: Value, term: Node, point: Point) -> Value:
        """Return the accumulator `total` combined with one more term, by the reduction `op`."""
        if op == "sum" and is_product(term) and total.dtype == term.dtype:
            return self.value(term.args[0], point).fma(self.value(term.args[1], point), total)
        return OPS[expr.COMBINE[op]].emit(total, self.value(term, point).to(total.dtype))

    def add_weighted(self, total: Value, term: Node, point: Point) -> Value | None:
        """Return `total + term` if the term is an exponential or a product with one, and otherwise None.

        In a product, the exponential must be a `weight` node, the quick `exp` that `nest.py` describes.

        An exponential is computed as a polynomial times a power of two. Merging that multiplication with the addition
        to `total`, as one multiply-add, saves an instruction. If the exponential has been computed already, there is
        nothing to save, and the result is None too.
        """
        first, *others = sorted(term.args, key=lambda arg: arg.op != "weight") if term.op == "mul" else [term]
        can_fold = first.op == "weight" if others else first.op in EXPONENTIALS
        if not can_fold or self.key(first, point) in self.builder.available:
            return None
        fraction, power = EXPONENTIALS[first.op](self.value(first.args[0], point))
        return fraction.fma(power * self.value(others[0], point) if others else power, total)

    def tabulate(self, load: Node, binder: Index, points: Sequence[Point]) -> None:
        """Copy the vectors that `load` gathers into a contiguous table, with a vector for each value of `binder`.

        `binder` is an index of a nested reduction. Later loops then read the table with plain vector loads.
        """
        builder, step = self.builder, self.lanes * load.dtype.itemsize
        points = self.distinct(load, [{**point, binder: self._anywhere} for point in points])
        tables = [builder.array(binder.extent * step) for _ in points]
        with builder.loop(0, binder.extent) as number:
            for table, point in zip(tables, points, strict=True):
                address = builder.element(table, number * step)
                builder.store(address, self.value(load, {**point, binder: Position(number)}))
        self._tabulated[load] = binder
        for table, point in zip(tables, points, strict=True):
            self.remember(load, point, table)

    def first_lane(self, value: Affine, point: Point) -> Value:
        """Return what `value` is in lane 0, as a 64-bit scalar."""
        parts = (point[index].base * coefficient for index, coefficient in value.terms)
        return sum(parts, self.builder.const(0)) + _constant_part(value, point)

    def address(self, load: Node, point: Point, base: Value) -> Value:
        """Return the address that lane 0 of a load reads, in the buffer at `base`.

        The load's dynamic offset (the part that is not affine) must be the same in all lanes.
        """
        offset = offset_of(load)
        for index, coefficient in offset.terms:
            base = self.builder.element(base, point[index].base * coefficient, load.dtype)
        if not dynamic_offset(load).equals(0):
            base = self.builder.element(base, self.value(dynamic_offset(load), point).to(expr.I64), load.dtype)
        return self.builder.element(base, _constant_part(offset, point), load.dtype)

    def offsets(self, load: Node, point: Point) -> Value:
        """Return the offset of a load in each lane."""
        dynamic = self.value(dynamic_offset(load), point)
        return self._in_lanes(offset_of(load), point, dynamic.dtype) + dynamic

    def mask(self, load: Node, point: Point) -> Value | None:
        """Return the mask of the lanes that are in use and in range for a load, or None if no mask is needed."""
        mask = None if bounds_mask(load) is expr.TRUE else self.value(bounds_mask(load), point)
        return memory.and_masks(mask, self.active_mask if self.vector in load.free else None)

    def _in_lanes(self, value: Affine, point: Point, dtype: np.dtype) -> Value:
        """Return what an affine form is in each lane, or a scalar if it is the same in all."""
        first, step = self.first_lane(value, point).to(dtype), value.coefficient(self.vector)
        return first + self.builder.vector([lane * step for lane in range(self.lanes)], dtype) if step else first

    def _nonneg(self, value: Affine, point: Point) -> Value:
        """Return `value >= 0`.

        It is emitted as `varying >= -constant`, where the constant includes the point's offset within its block. Then
        `varying` is computed once for the whole block, and each point costs one comparison.
        """
        bases = {index: Position(point[index].base) for index in value.indices}
        magnitude = abs(value.const) + sum(abs(c) * (index.extent + self.lanes) for index, c in value.terms)
        varying = self._in_lanes(value - value.const, bases, expr.I32 if magnitude < 1 << 31 else expr.I64)
        return varying >= -_constant_part(value, point)

    def _compute(self, node: Node, point: Point) -> Value:
        """Emit one node, whose arguments are available."""
        match node.op:
            case "const":
                return self.builder.const(node.value, node.dtype)
            case "affine":
                return self._in_lanes(node.form, point, node.dtype)
            case "nonneg":
                return self._nonneg(node.form, point)
            case "load":
                return self._load(node, point)
        args = [self.builder.available[self.key(arg, point)] for arg in value_args(node)]
        if self.outlines and _is_long(node, self.builder.target):
            return self.builder.call_outlined(node.op, OPS[node.op].emit, args)
        return args[0].to(node.dtype) if node.op == "cast" else OPS[node.op].emit(*args)

    def _load(self, node: Node, point: Point) -> Value:
        """Emit a load: from its table if it was tabulated, or else by the cheapest access that its stride allows."""
        binder = self._tabulated.get(node)
        if binder and (table := self.builder.available.get(self.key(node, {**point, binder: self._anywhere}))):
            address = self.builder.element(table, point[binder].base * self.lanes, node.dtype)
            return self.builder.load(address, node.dtype, self.lanes)
        builder, base, mask = self.builder, self.buffer(node.slot), self.mask(node, point)
        stride = offset_of(node).coefficient(self.vector)
        if self.vector not in node.free or self.lanes == 1:
            return memory.load_adjacent(builder, self.address(node, point, base), node.dtype, 1, mask)
        if self.vector not in dynamic_offset(node).free:
            address = self.address(node, point, base)
            if abs(stride) == 1:
                load = memory.load_adjacent if stride == 1 else memory.load_reversed
                return load(builder, address, node.dtype, self.lanes, mask)
            if mask is None and 0 < abs(stride) <= min(memory.MAX_SHUFFLED_STRIDE, self.lanes):
                return memory.load_strided(builder, address, node.dtype, self.lanes, stride)
        return memory.gather(builder, base, self.offsets(node, point), node.dtype, mask)

    def _fallback(self, node: Node, points: Sequence[Point]) -> list[Value]:
        """Emit a `fallback`, with one branch that computes the slow formula for all of `points` if any needs it."""
        quick, is_valid, slow = node.args
        lanes = self.lanes if self.vector in node.free else 1
        results = [self.builder.variable(self.value(quick, point).broadcast(lanes)) for point in points]
        with self.builder.when(self.is_anywhere_false(is_valid, points)):
            self.emit_nested_reductions(slow, points)
            for result, point in zip(results, points, strict=True):
                result.set(self.value(is_valid, point).select(result.get(), self.value(slow, point)))
        return [result.get() for result in results]

    def _reduce(self, node: Node, points: Sequence[Point]) -> list[Value]:
        """Emit the loops of a nested reduction, and return its value at each of `points`."""
        count, _, wide = chunks_of(node)
        if count == 1:
            return self.fold_chunk(node, points, self.builder.const(0))
        totals = [self.builder.variable(self._start(node, wide)) for _ in points]
        self.hoist(node.args[0], points, node.indices)
        with self.builder.loop(0, count) as number:
            for total, part in zip(totals, self.fold_chunk(node, points, number), strict=True):
                total.set(total.get() + part.to(wide))
        return [total.get().to(node.dtype) for total in totals]

    def fold_chunk(self, node: Node, points: Sequence[Point], number: Value) -> list[Value]:
        """Return the result of chunk `number` of a nested reduction (see `chunks_of`) at each of `points`."""
        (*outer, last), (count, size, _) = node.indices, chunks_of(node)
        if count == 1:
            return self._fold_ranges(node, points, {index: (0, index.extent) for index in node.indices})
        *values, chunk = unravel(number, [*(index.extent for index in outer), count // volume(outer)])
        inside = [{**point, **dict(zip(outer, map(Position, values), strict=True))} for point in points]
        bounds = chunk * size, (chunk * size + size).intrinsic("smin", last.extent)
        return self._fold_ranges(node, inside, {last: bounds})

    def _start(self, node: Node, dtype: np.dtype) -> Value:
        return identity(self.builder, node.reduction, dtype, self.lanes if self.vector in node.free else 1)

    def _fold_ranges(
        self, node: Node, points: Sequence[Point], ranges: Mapping[Index, tuple[Value | int, Value | int]]
    ) -> list[Value]:
        """Fold the terms of a nested reduction over `ranges`, in order, with an accumulator for each of `points`."""
        builder, term, indices = self.builder, node.args[0], list(ranges)
        totals = [builder.variable(self._start(node, node.dtype)) for _ in points]
        with ExitStack() as loops:
            for depth, index in enumerate(indices):
                self.hoist(term, points, indices[depth:])
                position = Position(loops.enter_context(builder.loop(*ranges[index])))
                points = [{**point, index: position} for point in points]
            self.emit_nested_reductions(term, points)
            for total, point in zip(totals, points, strict=True):
                total.set(self.fold(node.reduction, total.get(), term, point))
        return [total.get() for total in totals]
