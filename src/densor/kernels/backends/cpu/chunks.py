"""The loops over one chunk of a reduction, and the panel of values that a sweep shares."""

import math
from collections.abc import Callable, Iterator, Sequence

from densor.kernels.backends.codegen.emit import Emitter, Point, operands
from densor.kernels.backends.codegen.nest import Nest
from densor.kernels.backends.codegen.reducers import Step, combine
from densor.kernels.backends.cpu.costs import table_index
from densor.kernels.backends.cpu.schedule import Loop, Schedule, count_steps
from densor.kernels.backends.cpu.stage import fresh_lanes, spread
from densor.kernels.ir.affine import Affine
from densor.kernels.ir.expr import Node
from densor.kernels.ir.graph import postorder
from densor.llvm import vector_math
from densor.llvm.values import Value

# Given the points of a step, its number in the chunk, and whether it is the vector loop's ragged last one.
_Body = Callable[[list[Point], Value, bool], None]


class _Buffer:
    """The values of `nodes` at each step of a chunk, in an array."""

    def __init__(self, emitter: Emitter, nodes: Sequence[Node], steps: int) -> None:
        self.emitter, self.nodes, self.steps = emitter, nodes, steps
        self.memory: Value | None = None

    def _lanes(self, node: Node) -> int:
        return self.emitter.lanes if self.emitter.vector in node.free else 1

    def _places(self, points: list[Point], number: Value) -> Iterator[tuple[Node, Point, Value]]:
        """Where each value of one step is. The widest come first, which aligns them all."""
        builder = self.emitter.builder
        cells = [(node, point) for node in self.nodes for point in self.emitter.distinct(node, points)]
        cells.sort(key=lambda cell: -self._lanes(cell[0]) * cell[0].dtype.itemsize)
        sizes = [self._lanes(node) * node.dtype.itemsize for node, _ in cells]
        row = -(-sum(sizes) // sizes[0]) * sizes[0]
        self.memory = self.memory or builder.array(row * self.steps)
        start = builder.element(self.memory, number * row)
        for n, (node, point) in enumerate(cells):
            yield node, point, builder.element(start, sum(sizes[:n]))

    def save(self, points: list[Point], number: Value) -> None:
        for node, point, address in self._places(points, number):
            self.emitter.builder.store(address, self.emitter.value(node, point).spread(self._lanes(node)))

    def recall(self, points: list[Point], number: Value) -> None:
        for node, point, address in self._places(points, number):
            self.emitter.remember(node, point, self.emitter.builder.load(address, node.dtype, self._lanes(node)))


class Chunks:
    def __init__(self, emitter: Emitter, nest: Nest, plan: Schedule) -> None:
        self.emitter, self.builder, self.nest, self.plan = emitter, emitter.builder, nest, plan
        self.spans = {loop.index: loop.span for loop in (*plan.free, *plan.outer, *plan.inner)}
        self.filled: list[_Buffer] = []

    def save(self, nodes: Sequence[Node], points: Sequence[Point], chunk: Value) -> None:
        """Compute `nodes` for a whole chunk. Later loops over it read them back."""
        buffer = _Buffer(self.emitter, nodes, self.plan.chunk_steps)

        def body(points: list[Point], number: Value, ragged: bool) -> None:
            self._prepare(nodes, points, number)
            buffer.save(points, number)

        if nodes is self.plan.panel:
            self._tabulate(nodes, points)
        self._loops(points, chunk, nodes, body, narrow=False)
        self.filled.append(buffer)

    def terms(self, points: Sequence[Point], chunk: Value, consume: Callable[[Step], None]) -> None:
        def body(points: list[Point], number: Value, ragged: bool) -> None:
            self._prepare([self.nest.term], points, number)
            masks = [fresh_lanes(self.emitter, self.plan.inner[-1], point) if ragged else None for point in points]
            consume(Step(self.emitter, self.nest, points, masks))

        self._tabulate([self.nest.term], points)
        for node in self.plan.staged:
            self.save([node], points, chunk)
        self._loops(points, chunk, [self.nest.term], body, narrow=True)

    def _tabulate(self, roots: Sequence[Node], points: Sequence[Point]) -> None:
        saved = {node for buffer in self.filled for node in buffer.nodes}
        loops = [loop.index for loop in self.plan.inner]
        for node in postorder(roots, lambda node: () if node in saved else operands(node)):
            if binder := table_index(self.nest, node, self.plan.vector, loops):
                self.emitter.tabulate(node, binder, points)

    def _prepare(self, roots: Sequence[Node], points: list[Point], number: Value) -> None:
        for buffer in self.filled:
            buffer.recall(points, number)
        for root in roots:
            self.emitter.share_loops(root, points)

    def _any_term(self, points: list[Point], number: Value) -> Value:
        """Whether a term of a step may differ from 0: its exponential does, or another factor is not finite."""
        exponential, *others = self.nest.factors
        self._prepare([exponential.args[0], *others], points, number)

        def values(node: Node) -> list[Value]:
            return [self.emitter.value(node, point) for point in self.emitter.distinct(node, points)]

        tests = [value.compare("ugt", vector_math.underflow(value)) for value in values(exponential.args[0])]
        factors = [
            value for node in others if node.op != "const" or not math.isfinite(node.value) for value in values(node)
        ]
        if not factors:
            return combine("or", tests).any()
        total = combine("add", factors)  # if it overflows, the step is merely computed
        return combine("or", tests).any() | (total - total).is_nan().any()

    def _loops(self, points: Sequence[Point], chunk: Value, roots: Sequence[Node], body: _Body, narrow: bool) -> None:
        """With `narrow`, leave out the steps at the ends of each loop whose terms are all masked or 0."""
        builder, loops = self.builder, self.plan.inner

        def descend(depth: int, points: list[Point], number: Value, ragged: bool = False) -> None:
            if depth == len(loops):
                body(points, number, ragged)
                return
            loop, whole = loops[depth], loops[depth].index.extent // loops[depth].span
            for root in roots:
                self.emitter.hoist(root, points)
            first = builder.const(0) if depth else chunk * self.plan.chunk
            end = builder.const(loop.steps) if depth else (first + self.plan.chunk).intrinsic("smin", loop.steps)
            start, stop = self._narrowed(loop, first, end, points[0]) if narrow else (first, end)

            def at(step: Value, clamp: bool = False) -> tuple[list[Point], Value]:
                return spread(points, loop, step, clamp), number + (step - first) * count_steps(loops[depth + 1 :])

            if whole:
                bounds = start, stop.intrinsic("smin", whole)
                if narrow and self.plan.trims and loop is loops[-1]:
                    bounds = builder.trimmed(*bounds, lambda step: self._any_term(*at(step)))
                with builder.loop(*bounds) as step:
                    descend(depth + 1, *at(step))
            if whole < loop.steps:
                with builder.when((start <= whole) & (stop > whole)):
                    descend(depth + 1, *at(builder.const(whole), clamp=True), ragged=True)

        descend(0, list(points), builder.const(0))

    def _narrowed(self, loop: Loop, start: Value, stop: Value, corner: Point) -> tuple[Value, Value]:
        """The steps of `loop` in which the term's guards can hold, for any point of the block at `corner`."""
        for guard in self.nest.guards:
            slope = guard.coefficient(loop.index)
            rest = guard - Affine.of(loop.index) * slope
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
