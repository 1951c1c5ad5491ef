"""Expressions as LLVM instructions, for a vector of values of one index at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from densor.kernels.backends.codegen.nest import Nest, is_product, offset_of
from densor.kernels.backends.codegen.ops import FACTORED, OPS
from densor.kernels.ir import expr
from densor.kernels.ir.affine import Affine, Index, volume
from densor.kernels.ir.expr import Node
from densor.kernels.ir.graph import postorder
from densor.llvm import memory
from densor.llvm.builder import Builder
from densor.llvm.target import Target
from densor.llvm.values import POINTER, Value

_MAX_INLINED = 24  # a term with more math functions than this calls them, and so compiles far sooner


class Position(NamedTuple):
    """The value of an index: a loop's, plus a constant within a register block."""

    base: Value
    shift: int = 0


Point = Mapping[Index, Position]


def operands(node: Node) -> Sequence[Node]:
    """The arguments that are computed as values before `node` is."""
    return node.args[1:] if node.op == "load" else node.args


def _shift(value: Affine, point: Point) -> int:
    """The part of `value` at `point` that no loop changes."""
    return value.const + sum(point[index].shift * coefficient for index, coefficient in value.terms)


def _is_long(node: Node, target: Target) -> bool:
    """Whether an operation takes many instructions. On the oldest processors, rounding is a C call for each lane."""
    is_call = node.op in ("floor", "ceil", "trunc") and not target.has_fma
    return is_call or (node.op in OPS and OPS[node.op].cost > 10)


class Emitter:
    """The lanes hold `vector`, `vector + 1`, and so on. What does not depend on it stays a scalar."""

    def __init__(self, builder: Builder, nest: Nest, vector: Index, lanes: int) -> None:
        self.builder, self.vector, self.lanes = builder, vector, lanes
        self.outlines = sum(_is_long(node, builder.target) for node in nest.nodes) > _MAX_INLINED
        self._tabulated: dict[Node, Index] = {}
        self._anywhere = Position(Value(builder, "any", expr.I64))  # under this key a load has its table
        self.active = min(lanes, vector.extent)
        self.active_mask = memory.first_lanes(builder, self.active, lanes)

    def buffer(self, slot: int) -> Value:
        """The data of an operand or a result. Ask once outside all loops, and it is loaded there."""
        table = self.builder.element(Value(self.builder, "%buffers", POINTER), slot, POINTER)
        return self.builder.pure(f"load ptr, {table}", POINTER)

    @staticmethod
    def key(node: Node, point: Point) -> tuple:
        return node, *((point[index].base.ref, point[index].shift) for index in node.free)

    def distinct(self, node: Node, points: Sequence[Point]) -> list[Point]:
        """One of `points` for each value that `node` takes on them."""
        return list({self.key(node, point): point for point in points}.values())

    def remember(self, node: Node, point: Point, value: Value) -> None:
        self.builder.known.setdefault(self.key(node, point), value)

    def _pending(self, roots: Sequence[Node], point: Point) -> Iterator[Node]:
        known = self.builder.known

        def children(node: Node) -> Sequence[Node]:
            return () if node.op == "reduce" or self.key(node, point) in known else operands(node)

        return (node for node in postorder(roots, children) if self.key(node, point) not in known)

    def value(self, root: Node, point: Point) -> Value:
        for node in self._pending([root], point):
            if node.op == "reduce":
                self._reduce(node, [point])
            else:
                self.remember(node, point, self._compute(node, point))
        return self.builder.known[self.key(root, point)]

    def share_loops(self, root: Node, points: Sequence[Point]) -> None:
        """Run each nested reduction once for all the points of a block, so that they share its loads."""
        for node in self._pending([root], points[0]):
            if node.op == "reduce":
                self._reduce(node, self.distinct(node, points))

    def hoist(self, root: Node, points: Sequence[Point], inner: Sequence[Index] = ()) -> None:
        """Compute now all that `points` already determine, leaving out what depends on `inner`."""
        ready = frozenset(points[0]).difference(inner)
        for node in postorder([root], lambda node: () if node.free <= ready else operands(node)):
            if node.free <= ready:
                self.share_loops(node, points)
                for point in points:
                    self.value(node, point).spread(self.lanes if node.dtype.kind == "f" else 1)

    def fold(self, op: str, total: Value, term: Node, point: Point) -> Value:
        """`total` with one more term."""
        if op == "sum" and is_product(term) and total.dtype == term.dtype:
            return self.value(term.args[0], point).fma(self.value(term.args[1], point), total)
        return OPS[expr.COMBINE[op]].emit(total, self.value(term, point).to(total.dtype))

    def add_weighted(self, total: Value, term: Node, point: Point) -> Value | None:
        """`total + term` by one multiplication fewer, if the term is an exponential or a multiple of a weight."""
        first, *others = sorted(term.args, key=lambda arg: arg.op != "weight") if term.op == "mul" else [term]
        if first.op not in (("weight",) if others else FACTORED) or self.key(first, point) in self.builder.known:
            return None
        fraction, power = FACTORED[first.op](self.value(first.args[0], point))
        return fraction.fma(power * self.value(others[0], point) if others else power, total)

    def tabulate(self, load: Node, binder: Index, points: Sequence[Point]) -> None:
        """Gather a load once for every value of a nested reduction's index, into adjacent vectors."""
        builder, step = self.builder, self.lanes * load.dtype.itemsize
        points = self.distinct(load, [{**point, binder: self._anywhere} for point in points])
        tables = [builder.array(binder.extent * step) for _ in points]
        with builder.loop(0, binder.extent) as number:
            for table, point in zip(tables, points, strict=True):
                builder.store(
                    builder.element(table, number * step), self.value(load, {**point, binder: Position(number)})
                )
        self._tabulated[load] = binder
        for table, point in zip(tables, points, strict=True):
            self.remember(load, point, table)

    def first_lane(self, value: Affine, point: Point) -> Value:
        """`value` in lane 0, as a 64-bit scalar."""
        parts = (point[index].base * coefficient for index, coefficient in value.terms)
        return sum(parts, self.builder.const(0)) + _shift(value, point)

    def address(self, load: Node, point: Point, base: Value) -> Value:
        """Where lane 0 of a load is, given that its dynamic offset is the same in all lanes."""
        offset = offset_of(load)
        for index, coefficient in offset.terms:
            base = self.builder.element(base, point[index].base * coefficient, load.dtype)
        if not load.args[1].equals(0):
            base = self.builder.element(base, self.value(load.args[1], point).to(expr.I64), load.dtype)
        return self.builder.element(base, _shift(offset, point), load.dtype)

    def offsets(self, load: Node, point: Point) -> Value:
        """The offset of a load in each lane."""
        dynamic = self.value(load.args[1], point)
        return self._in_lanes(offset_of(load), point, dynamic.dtype) + dynamic

    def mask(self, load: Node, point: Point) -> Value | None:
        """The lanes in which a load is in range, or None for all."""
        mask = None if load.args[2] is expr.TRUE else self.value(load.args[2], point)
        return memory.both(mask, self.active_mask if self.vector in load.free else None)

    def _in_lanes(self, value: Affine, point: Point, dtype: np.dtype) -> Value:
        first, step = self.first_lane(value, point).to(dtype), value.coefficient(self.vector)
        return first + self.builder.vector([lane * step for lane in range(self.lanes)], dtype) if step else first

    def _nonneg(self, value: Affine, point: Point) -> Value:
        # Comparing a shared part with a constant leaves one instruction for each point of a block.
        bases = {index: Position(point[index].base) for index in value.indices}
        reach = abs(value.const) + sum(abs(c) * (index.extent + self.lanes) for index, c in value.terms)
        shared = self._in_lanes(value - value.const, bases, expr.I32 if reach < 1 << 31 else expr.I64)
        return shared >= -_shift(value, point)

    def _compute(self, node: Node, point: Point) -> Value:
        match node.op:
            case "const":
                return self.builder.const(node.value, node.dtype)
            case "affine":
                return self._in_lanes(node.form, point, node.dtype)
            case "nonneg":
                return self._nonneg(node.form, point)
            case "load":
                return self._load(node, point)
        args = [self.builder.known[self.key(arg, point)] for arg in node.args]
        if self.outlines and _is_long(node, self.builder.target):
            return self.builder.outlined(node.op, OPS[node.op].emit, args)
        return args[0].to(node.dtype) if node.op == "cast" else OPS[node.op].emit(*args)

    def _load(self, node: Node, point: Point) -> Value:
        if binder := self._tabulated.get(node):
            table = self.builder.known.get(self.key(node, {**point, binder: self._anywhere}))
            if table:
                place = self.builder.element(table, point[binder].base * self.lanes, node.dtype)
                return self.builder.load(place, node.dtype, self.lanes)
        builder, base, mask = self.builder, self.buffer(node.slot), self.mask(node, point)
        stride = offset_of(node).coefficient(self.vector)
        loaders: dict[int, Callable[..., Value]] = {1: memory.load_adjacent, -1: memory.load_reversed}
        if self.vector not in node.free or self.lanes == 1:
            return memory.load_adjacent(builder, self.address(node, point, base), node.dtype, 1, mask)
        if self.vector not in node.args[1].free:
            address = self.address(node, point, base)
            if stride in loaders:
                return loaders[stride](builder, address, node.dtype, self.lanes, mask)
            if mask is None and 0 < abs(stride) <= min(memory.MAX_SHUFFLED_STRIDE, self.lanes):
                return memory.load_strided(builder, address, node.dtype, self.lanes, stride)
        return memory.gather(builder, base, self.offsets(node, point), node.dtype, mask)

    def _reduce(self, node: Node, points: Sequence[Point]) -> None:
        op, indices, term, builder = node.reduction, node.indices, node.args[0], self.builder
        wide = expr.wide_type(op, node.dtype, volume(indices))
        start = builder.const(expr.identity(op, wide).value, wide).spread(self.lanes if self.vector in node.free else 1)
        totals = [builder.variable(start) for _ in points]
        inside = points
        with ExitStack() as loops:
            for depth, index in enumerate(indices):
                self.hoist(term, inside, indices[depth:])
                position = Position(loops.enter_context(builder.loop(0, index.extent)))
                inside = [{**point, index: position} for point in inside]
            self.share_loops(term, inside)
            for total, point in zip(totals, inside, strict=True):
                total.set(self.fold(op, total.get(), term, point))
        for total, point in zip(totals, points, strict=True):
            self.remember(node, point, total.get().to(node.dtype))
