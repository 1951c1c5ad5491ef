"""The loops over one chunk of a reduction, and the panel of values that a sweep shares."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from densor.compiler.cpu.emit import Emitter, Point
from densor.compiler.cpu.nest import Nest
from densor.compiler.cpu.reducers import Step
from densor.compiler.cpu.schedule import Loop, Schedule, count_steps
from densor.compiler.cpu.stage import fresh_lanes, spread
from densor.compiler.cpu.values import Value
from densor.compiler.ir import expr
from densor.compiler.ir.affine import Affine
from densor.compiler.ir.expr import Node

_MAX_GUARDS = 8
# Given the points of a step, its number in the chunk, and whether it is the vector loop's ragged last one.
_Body = Callable[[list[Point], Value, bool], None]


@dataclass
class _Terms:
    emitter: Emitter
    nest: Nest
    points: list[Point]
    masks: list[Value | None]

    def term(self, n: int) -> Value:
        value, mask = self.emitter.value(self.nest.term, self.points[n]), self.masks[n]
        return mask.select(value, expr.identity(self.nest.op, value.dtype).attr) if mask else value

    def position(self, n: int) -> Value:
        return self.emitter.value(expr.affine(self.nest.reduced[0]), self.points[n]).to(expr.I32)

    def fold(self, op: str, total: Value, n: int) -> Value:
        folded, mask = self.emitter.fold(op, total, self.nest.term, self.points[n]), self.masks[n]
        return mask.select(folded, total) if mask else folded


class Chunks:
    def __init__(self, emitter: Emitter, nest: Nest, plan: Schedule) -> None:
        self.emitter, self.builder, self.nest, self.plan = emitter, emitter.builder, nest, plan
        self.spans = {loop.index: loop.span for loop in (*plan.free, *plan.outer, *plan.inner)}
        self.panel_memory: Value | None = None

    def fill_panel(self, points: Sequence[Point], chunk: Value) -> None:
        """`points` need not have the sweep index."""

        def body(points: list[Point], number: Value, ragged: bool) -> None:
            for node in self.plan.panel:
                self.emitter.share_loops(node, points)
            for node, point, address in self._panel_places(points, number):
                self.builder.store(address, self.emitter.value(node, point).spread(self._lanes(node)))

        self._loops(points, chunk, self.plan.panel, [], body)

    def terms(self, points: Sequence[Point], chunk: Value, consume: Callable[[Step], None]) -> None:
        def body(points: list[Point], number: Value, ragged: bool) -> None:
            for node, point, address in self._panel_places(points, number):
                self.emitter.remember(node, point, self.builder.load(address, node.dtype, self._lanes(node)))
            self.emitter.share_loops(self.nest.term, points)
            masks = [fresh_lanes(self.emitter, self.plan.inner[-1], point) if ragged else None for point in points]
            consume(_Terms(self.emitter, self.nest, points, masks))

        self._loops(points, chunk, [self.nest.term], self.nest.guards[:_MAX_GUARDS], body)

    def _lanes(self, node: Node) -> int:
        return self.plan.lanes if self.plan.vector in node.free else 1

    def _panel_places(self, points: list[Point], number: Value) -> Iterator[tuple[Node, Point, Value]]:
        """Where each value of one step is in the panel. The widest come first, which aligns them all."""
        cells = [(node, point) for node in self.plan.panel for point in self.emitter.distinct(node, points)]
        cells.sort(key=lambda cell: -self._lanes(cell[0]) * cell[0].dtype.itemsize)
        sizes = [self._lanes(node) * node.dtype.itemsize for node, _ in cells]
        if not cells:
            return
        row = -(-sum(sizes) // sizes[0]) * sizes[0]
        self.panel_memory = self.panel_memory or self.builder.array(row * self.plan.chunk_steps)
        start = self.builder.element(self.panel_memory, number * row)
        for n, (node, point) in enumerate(cells):
            yield node, point, self.builder.element(start, sum(sizes[:n]))

    def _loops(
        self, points: Sequence[Point], chunk: Value, roots: Sequence[Node], guards: list[Affine], body: _Body
    ) -> None:
        builder, loops = self.builder, self.plan.inner

        def descend(depth: int, points: list[Point], number: Value, ragged: bool) -> None:
            if depth == len(loops):
                body(points, number, ragged)
                return
            loop, weight = loops[depth], count_steps(loops[depth + 1 :])
            for root in roots:
                self.emitter.hoist(root, points)
            first = chunk * self.plan.chunk if depth == 0 else builder.const(0)
            end = (first + self.plan.chunk).intrinsic("smin", loop.steps) if depth == 0 else builder.const(loop.steps)
            start, stop = self._narrowed(loop, first, end, guards, points[0])
            whole = loop.index.extent // loop.span
            if whole:
                with builder.loop(start, stop.intrinsic("smin", whole)) as step:
                    descend(depth + 1, spread(points, loop, step, clamp=False), number + (step - first) * weight, False)
            if whole < loop.steps:
                with builder.when((start <= whole) & (stop > whole)):
                    last = builder.const(whole)
                    descend(depth + 1, spread(points, loop, last), number + (last - first) * weight, True)

        descend(0, list(points), builder.const(0), False)

    def _narrowed(
        self, loop: Loop, start: Value, stop: Value, guards: list[Affine], corner: Point
    ) -> tuple[Value, Value]:
        """The steps of `loop` in which the term's guards can hold, for any point of the block at `corner`."""
        for guard in guards:
            slope = guard.coefficient(loop.index)
            rest = guard - Affine.of(loop.index) * slope
            if max(map(abs, guard.bounds())) >= 1 << 60:
                continue
            known = Affine(tuple(term for term in rest.terms if term[0] in corner))
            reach = sum(max(c, 0) * (self.spans[index] - 1) for index, c in known.terms) + (rest - known).bounds()[1]
            most = self.emitter.first_lane(known, corner) + reach
            # The guard can hold where slope * index + most >= 0.
            if slope > 0:
                start = start.intrinsic("smax", (-most).intrinsic("smax", 0) / (slope * loop.span))
            else:
                limit = most / (-slope * loop.span) + 1 if slope else stop
                stop = (most >= 0).select(stop.intrinsic("smin", limit), 0)
        return start, stop
