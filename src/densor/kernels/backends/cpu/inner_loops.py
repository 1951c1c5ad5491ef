"""Emitting the innermost loops of a dense nest on the CPU, which run over one chunk of the reduction.

`schedule.py` defines chunk, step, panel and register block. A *point* maps indices to their values.

Steps at either end of a loop are skipped in two ways, if all of their terms are exactly the reduction's identity.
Neither way changes any bit of the result.

- *Narrowing* computes the loop's bounds from the guards, which are affine conditions such as `i - j >= 0` outside which
  the term is the identity.
- *Trimming*, if the schedule asks for it, tests steps from each end inwards. In a sum of products with an exponential,
  it skips them while the exponential underflows to 0 and the other factors are finite.

`TwoPassLogSumExp` trims its second pass in a similar way.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from densor.kernels.backends.codegen.emitter import Emitter, Point, value_args
from densor.kernels.backends.codegen.nest import LoopNest
from densor.kernels.backends.codegen.reducers import RESCALE_MARGIN, ChunkLoops, LogSumExpReducer, State, Step, combine
from densor.kernels.backends.cpu.cost_model import table_index
from densor.kernels.backends.cpu.schedule import Loop, Schedule, block_points, count_steps, unvisited_lanes
from densor.kernels.ir.affine import Affine
from densor.kernels.ir.expr import Node
from densor.kernels.ir.graph import postorder
from densor.llvm import vector_math
from densor.llvm.values import Value

# A function that emits the body of the loops. It gets the points of a step, the step's number in the chunk, and whether
# the step is a last, partial one of the vectorised loop, whose lanes need a mask.
_Body = Callable[[list[Point], Value, bool], None]


class _ChunkBuffer:
    """An array that holds the values of `nodes` at each step of a chunk. The panel is one of these."""

    def __init__(self, emitter: Emitter, nodes: Sequence[Node], steps: int) -> None:
        self.emitter, self.nodes, self.steps = emitter, nodes, steps
        self.memory: Value | None = None

    def _lanes(self, node: Node) -> int:
        return self.emitter.lanes if self.emitter.vector in node.free else 1

    def _addresses(self, points: list[Point], number: Value) -> Iterator[tuple[Node, Point, Value]]:
        """Yield the node, point and address of each value of a step. The widest come first, for alignment."""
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
        """Compute and store the values of step `number`."""
        for node, point, address in self._addresses(points, number):
            self.emitter.builder.store(address, self.emitter.value(node, point).broadcast(self._lanes(node)))

    def load(self, points: list[Point], number: Value) -> None:
        """Load the values of step `number`, so that the emitter uses them and does not compute them again."""
        for node, point, address in self._addresses(points, number):
            self.emitter.remember(node, point, self.emitter.builder.load(address, node.dtype, self._lanes(node)))


class InnerLoops:
    """Emits loops over one chunk: those that fill buffers, and those that compute the terms."""

    def __init__(self, emitter: Emitter, nest: LoopNest, plan: Schedule) -> None:
        self.emitter, self.builder, self.nest, self.plan = emitter, emitter.builder, nest, plan
        self.spans = {loop.index: loop.span for loop in (*plan.free, *plan.outer, *plan.inner)}
        self.filled: list[_ChunkBuffer] = []  # the buffers that `save` has filled so far

    def save(self, nodes: Sequence[Node], points: Sequence[Point], chunk: Value) -> None:
        """Emit loops that compute `nodes` for a whole chunk into a buffer. Loops emitted later read them from there."""
        buffer = _ChunkBuffer(self.emitter, nodes, self.plan.chunk_steps)

        def body(points: list[Point], number: Value, ragged: bool) -> None:
            self._prepare(nodes, points, number)
            buffer.save(points, number)

        if nodes is self.plan.panel:
            self._tabulate(nodes, points)
        self._loops(points, chunk, nodes, body, narrow=False)
        self.filled.append(buffer)

    def terms(self, points: Sequence[Point], chunk: Value, consume: Callable[[Step], None]) -> None:
        """Emit the loops over a chunk for the register block `points`, and call `consume` to emit each step's fold."""

        def body(points: list[Point], number: Value, ragged: bool) -> None:
            self._prepare([self.nest.term], points, number)
            masks = [unvisited_lanes(self.emitter, self.plan.inner[-1], point) if ragged else None for point in points]
            consume(Step(self.emitter, self.nest, points, masks))

        self._tabulate([self.nest.term], points)
        for node in self.plan.fissioned:
            self.save([node], points, chunk)
        self._loops(points, chunk, [self.nest.term], body, narrow=True)

    def _tabulate(self, roots: Sequence[Node], points: Sequence[Point]) -> None:
        """Gather into tables the loads under `roots` that every step would gather again. See `Emitter.tabulate`."""
        saved = {node for buffer in self.filled for node in buffer.nodes}
        loops = [loop.index for loop in self.plan.inner]
        for node in postorder(roots, lambda node: () if node in saved else value_args(node)):
            if binder := table_index(self.nest, node, self.plan.vector, loops):
                self.emitter.tabulate(node, binder, points)

    def _prepare(self, roots: Sequence[Node], points: list[Point], number: Value) -> None:
        """Begin step `number`: load the buffered values, and emit the nested reductions under `roots`."""
        for buffer in self.filled:
            buffer.load(points, number)
        for root in roots:
            self.emitter.emit_nested_reductions(root, points)

    def _may_be_nonzero(self, points: list[Point], number: Value) -> Value:
        """Return whether a step may have a nonzero term: an exponential is not 0, or another factor is not finite."""
        exponential, *others = self.nest.factors
        self._prepare([exponential.args[0], *others], points, number)

        def values(node: Node) -> list[Value]:
            return [self.emitter.value(node, point) for point in self.emitter.distinct(node, points)]

        # For floats, LLVM's "ugt" is also true for NaN, so a NaN exponent keeps its step.
        tests = [value.compare("ugt", vector_math.underflow(value)) for value in values(exponential.args[0])]
        unchecked = [node for node in others if node.op != "const" or not math.isfinite(node.value)]
        factors = [value for node in unchecked for value in values(node)]
        if not factors:
            return combine("or", tests).any()
        # One test serves for all factors: `total - total` is NaN if any factor is not finite. If the sum of finite
        # factors overflows, the step is computed needlessly, which does no harm.
        total = combine("add", factors)
        return combine("or", tests).any() | (total - total).is_nan().any()

    def _loops(self, points: Sequence[Point], chunk: Value, roots: Sequence[Node], body: _Body, narrow: bool) -> None:
        """Emit the inner loops around `body`, hoisting out of each loop the parts of `roots` that it does not change.

        With `narrow`, the loops are narrowed, and the innermost is also trimmed if the schedule says so.
        """
        builder, loops = self.builder, self.plan.inner

        # `number` counts the steps of the chunk before this loop. `ragged` is true in a last, partial step.
        def descend(depth: int, points: list[Point], number: Value, ragged: bool = False) -> None:
            if depth == len(loops):
                body(points, number, ragged)
                return
            loop = loops[depth]
            full_steps = loop.index.extent // loop.span
            for root in roots:
                self.emitter.hoist(root, points)
            first = builder.const(0) if depth else chunk * self.plan.chunk
            end = builder.const(loop.steps) if depth else (first + self.plan.chunk).intrinsic("smin", loop.steps)
            start, stop = self._narrowed(loop, first, end, points[0]) if narrow else (first, end)

            def at(step: Value, clamp: bool = False) -> tuple[list[Point], Value]:
                """Return the points of a step, and its number in the chunk."""
                inside = block_points(points, loop, step, clamp)
                return inside, number + (step - first) * count_steps(loops[depth + 1 :])

            if full_steps:
                bounds = start, stop.intrinsic("smin", full_steps)
                if narrow and self.plan.trims and loop is loops[-1]:
                    bounds = builder.trim_range(*bounds, lambda step: self._may_be_nonzero(*at(step)))
                with builder.loop(*bounds) as step:
                    descend(depth + 1, *at(step))
            if full_steps < loop.steps:
                with builder.when((start <= full_steps) & (stop > full_steps)):
                    descend(depth + 1, *at(builder.const(full_steps), clamp=True), ragged=True)

        descend(0, list(points), builder.const(0))

    def _narrowed(self, loop: Loop, start: Value, stop: Value, corner: Point) -> tuple[Value, Value]:
        """Narrow `start` and `stop` to the steps of `loop` in which the guards can hold.

        `corner` is the first point of the register block. A guard holds where its affine form is at least 0.
        """
        for guard in self.nest.guards:
            slope = guard.coefficient(loop.index)
            rest = guard - Affine.of(loop.index) * slope
            # `known` is the part of `rest` in the indices that `corner` sets. `reach` is the most that `rest` can
            # exceed the value of `known` at `corner`.
            known = Affine(tuple(term for term in rest.terms if term[0] in corner))
            reach = sum(max(c, 0) * (self.spans[index] - 1) for index, c in known.terms) + (rest - known).bounds()[1]
            greatest = self.emitter.first_lane(known, corner) + reach
            # `greatest` is the maximum of `rest` over the block and the inner loops. So the guard can hold only where
            # slope * index + greatest >= 0.
            if slope > 0:
                start = start.intrinsic("smax", (-greatest).intrinsic("smax", 0) / (slope * loop.span))
            else:
                limit = greatest / (-slope * loop.span) + 1 if slope else stop
                stop = (greatest >= 0).select(stop.intrinsic("smin", limit), 0)
        return start, stop


class _SavedTerms:
    """An array that holds the terms of a chunk, with `count` vectors for each step."""

    def __init__(self, reducer: "TwoPassLogSumExp", count: int) -> None:
        self.builder, self.dtype, self.lanes, self.count = reducer.builder, reducer.dtype, reducer.lanes, count
        self.memory = self.builder.array(reducer.chunk * count * self.lanes * self.dtype.itemsize)
        self.steps = self.builder.variable(self.builder.const(0))

    def _address(self, step: Value, n: int) -> Value:
        row = self.builder.element(self.memory, step * (self.count * self.lanes), self.dtype)
        return self.builder.element(row, n * self.lanes, self.dtype)

    def append(self, terms: Sequence[Value]) -> None:
        step = self.steps.get()
        for n, term in enumerate(terms):
            self.builder.store(self._address(step, n), term.broadcast(self.lanes))
        self.steps.set(step + 1)

    def term(self, step: Value, n: int) -> Value:
        return self.builder.load(self._address(step, n), self.dtype, self.lanes)


@dataclass
class TwoPassLogSumExp(LogSumExpReducer):
    """A logsumexp that takes each chunk in two passes, so that the loop of exponentials has nothing else in it.

    The first pass computes the terms, saves them and finds their maximum. The second adds up their weights. A weight is
    exp(term - shift), for a shift near the maximum. The maximum may ignore a NaN term, which does no harm, because that
    term's weight makes the sum NaN.
    """

    chunk: int  # the most steps in a chunk
    num_terms: int  # the number of terms of each output
    trims: bool  # whether the second pass skips negligible terms at the ends of a chunk

    def fold(self, states: Callable[[], list[State]], count: int, chunk: ChunkLoops) -> list[State]:
        saved = _SavedTerms(self, count)
        maxima = [self.builder.variable(self._identity("max", self.dtype)) for _ in range(count)]

        def body(step: Step) -> None:
            saved.append([step.term(n) for n in range(count)])
            for n, maximum in enumerate(maxima):
                maximum.set(maximum.get().at_least(step.term(n)))

        chunk(body)
        old = states()
        pairs = zip(old, maxima, strict=True)
        shifts = [(new.get() > shift + RESCALE_MARGIN).select(new.get(), shift) for (shift, _), new in pairs]
        updates = zip(old, shifts, self._weights(saved, shifts), strict=True)
        return [[shift, self._rescaled(state, shift) + total.to(self.wide)] for state, shift, total in updates]

    def _weights(self, saved: _SavedTerms, shifts: list[Value]) -> list[Value]:
        """Emit the second pass, and return the sum of exp(term - shift) for each point of the block."""
        builder, info = self.builder, np.finfo(self.dtype)
        # A shift of -inf is raised to a finite number, so that a term of -inf gets the weight 0 and not NaN.
        finite = [shift.at_least(float(info.min)) for shift in shifts]
        # A weight under 2^-bits is negligible: all such weights together are less than a sixteenth of one rounding
        # error of the sum. Such a weight is flushed to exactly 0 even in a step that is computed, so the result does
        # not depend on which steps are trimmed.
        bits = info.nmant + 6 + self.num_terms.bit_length()
        floors = [shift - bits * math.log(2) for shift in finite]

        def is_needed(step: Value) -> Value:
            return combine("or", [saved.term(step, n).compare("uge", floor) for n, floor in enumerate(floors)]).any()

        bounds = builder.const(0), saved.steps.get()
        totals = [builder.variable(self._identity("sum", self.dtype)) for _ in shifts]
        if self.trims:
            bounds = builder.trim_range(*bounds, is_needed)
        with builder.loop(*bounds) as step:
            for n, total in enumerate(totals):
                fraction, power = vector_math.weight_factors(saved.term(step, n) - finite[n], keep_nan=True, bits=bits)
                total.set(fraction.fma(power, total.get()))
        scale = vector_math.weight_scale(shifts[0], bits)
        slow_paths = [functools.partial(self._sum_with_infinite_shift, saved, n) for n in range(len(shifts))]
        cases = zip(shifts, totals, slow_paths, strict=True)
        return [builder.with_slow_path(shift.eq(math.inf), total.get() * scale, slow) for shift, total, slow in cases]

    def _sum_with_infinite_shift(self, saved: _SavedTerms, n: int) -> Value:
        """Return the sum for a shift of +inf: NaN if a term is NaN, and otherwise 1.

        The ordinary sum is of no use there, because inf - inf has made it NaN. Any positive number would serve in place
        of 1, since the output, shift + log(sum), is +inf.
        """
        total = self.builder.variable(self._identity("prod", self.dtype))
        with self.builder.loop(0, saved.steps.get()) as step:
            term = saved.term(step, n)
            total.set(term.is_nan().select(term, total.get()))
        return total.get()
