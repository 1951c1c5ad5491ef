"""Emitting a CUDA kernel, with the loops that are outlined at the top of `schedule.py`.

As in that file, a *box* is one range of consecutive values for each index. A block of threads computes the outputs in
one box of the free indices, and goes through the reduced indices one box at a time. Such a box of the reduced indices
is a *chunk*. In one *step*, a thread computes one term for each of its outputs. A *point* gives a value to each of some
indices.

`GridCodegen` emits the whole kernel. It uses `ThreadLoops` for one thread's loops over a chunk.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass

from densor.kernels.backends.codegen.culling import Culling
from densor.kernels.backends.codegen.emitter import Emitter, Point, Position
from densor.kernels.backends.codegen.nest import LoopNest
from densor.kernels.backends.codegen.reducers import State, Step, combine
from densor.kernels.backends.cuda.accumulators import GroupLoops, KernelCodegen, assign, slots_of, values_of
from densor.kernels.backends.cuda.schedule import Axis, Schedule, count_boxes
from densor.kernels.ir.affine import Index
from densor.llvm.builder import Variable
from densor.llvm.values import I64, Value, split_range, unravel


def _register_points(points: Sequence[Point], axis: Axis, base: Value, stride: int, count: int) -> list[Point]:
    """Extend each of `points` with `count` values of an index, which start at `base` and are `stride` apart."""
    return [{**point, axis.index: Position(base, n * stride)} for point in points for n in range(count)]


@dataclass
class ThreadLoops(GroupLoops):
    """Emits one thread's loops over a chunk. Each iteration holds a group of several unrolled steps."""

    emitter: Emitter
    nest: LoopNest
    axes: Sequence[Axis]  # the reduced axes
    points: Sequence[Point]  # the point of each of the thread's outputs
    corner: Point  # the first point of the chunk
    thread: Value  # the thread's number among those that split the last reduced axis

    def groups(self, body: Callable[[Sequence[Step]], None]) -> None:
        """Emit the loops, and call `body` to emit each group of steps. Each leftover step is a group by itself."""
        builder = self.emitter.builder
        *outer, last = self.axes
        steps: list[Point] = [{}]
        with ExitStack() as loops:
            for axis in outer:
                base = self.corner[axis.index].base
                if axis.passes > 1:
                    base += loops.enter_context(builder.loop(0, self._num_steps(axis, base)))
                steps = _register_points(steps, axis, base, 1, axis.registers)
            self.emitter.hoist(self.nest.term, self._points_at(steps))
            first = self.corner[last.index].base + self.thread
            count, size = self._num_steps(last, first), last.registers

            def group(step: Value, size: int) -> None:
                inside = _register_points(steps, last, first + step * last.threads, last.threads, size)
                self.emitter.emit_nested_reductions(self.nest.term, self._points_at(inside))
                no_masks = [None] * len(self.points)
                body([Step(self.emitter, self.nest, self._points_at([each]), no_masks) for each in inside])

            with builder.loop(0, last.passes if isinstance(count, int) else count / size) as number:
                group(number * size, size)
            if last.index.extent % (size * last.threads) and size > 1:
                with builder.loop(count - count % size, count) as step:
                    group(step, 1)

    def _points_at(self, steps: Sequence[Point]) -> list[Point]:
        """Return the point of each of the thread's outputs at each of `steps`."""
        return [{**point, **step} for step in steps for point in self.points]

    def _num_steps(self, axis: Axis, first: Value) -> Value | int:
        """Return how many values of an axis this thread takes from `first` on. The last chunk may have fewer."""
        full = axis.registers * axis.passes
        if not axis.is_ragged:
            return full
        return ((axis.index.extent + axis.threads - 1 - first) / axis.threads).intrinsic("smin", full)


# Threads merge this many of their outputs at a time, which bounds the shared memory that merging takes.
MERGED_AT_ONCE = 4


class GridCodegen(KernelCodegen):
    """Emits a kernel in which each thread computes its terms by itself."""

    plan: Schedule

    def __init__(self, nest: LoopNest, plan: Schedule, auxiliary: bool = False, culling: Culling | None = None) -> None:
        super().__init__(nest, plan, slots_of(nest), auxiliary, culling)
        positions = unravel(self.thread, [axis.threads for axis in plan.threaded])
        self.thread_index = {axis.index: at.to(I64) for axis, at in zip(plan.threaded, positions, strict=True)}
        split, box = unravel(self.block, [plan.splits, count_boxes(plan.free)])
        # If several blocks split the reduction, `part` says which part this block takes. `unclamped` is the start of
        # the block's box along each free index, before `_clamped` moves it to keep the box in range.
        self.part, self.unclamped = split.to(I64), self._corner(plan.free, box)
        # `corner` is the first point of the block's box, and `points` are the outputs of this thread.
        self.corner = {axis.index: self._clamped(axis) for axis in plan.free}
        self.points = [{}]
        self.emitter.unrolled = {axis.index for axis in plan.free if axis.registers == axis.index.extent}
        for axis in plan.free:
            # Along the index `plan.lane`, neighbouring threads take neighbouring values, so that their accesses to
            # memory are coalesced. Along any other index, each thread takes a run of consecutive values.
            stride, width = (axis.threads, 1) if axis.index == plan.lane else (1, axis.registers)
            base = self.corner[axis.index].base + self.thread_index[axis.index] * width
            self.points = _register_points(self.points, axis, base, stride, axis.registers)

    def _corner(self, axes: Sequence[Axis], number: Value) -> dict[Index, Position]:
        """Return the first point of box `number` over `axes`."""
        boxes = unravel(number, [axis.boxes for axis in axes])
        return {axis.index: Position(box.to(I64) * axis.span) for axis, box in zip(axes, boxes, strict=True)}

    def _clamped(self, axis: Axis) -> Position:
        """Return the start of the block's box along a free axis, moved back if the box would reach past the end."""
        start = self.unclamped[axis.index].base
        return Position(start.intrinsic("smin", axis.index.extent - axis.span) if axis.is_ragged else start)

    def _is_writer(self, point: Point) -> list[Value]:
        """Return the conditions under which this thread is the one that writes the output at `point`.

        Of the threads that split a reduction, only the first writes. If `_clamped` has moved this block's box, the box
        overlaps the previous one. Both blocks then compute the outputs in the overlap, and only the previous block
        writes them.
        """
        firsts = [self.thread_index[axis.index].eq(0) for axis in self.plan.reduced if axis.threads > 1]
        ragged = [axis.index for axis in self.plan.free if axis.is_ragged]
        return firsts + [point[i].base + point[i].offset >= self.unclamped[i].base for i in ragged]

    def _states(self) -> list[State]:
        """Emit the reduction, and return the final accumulator of each of the thread's outputs."""
        builder, plan, term = self.builder, self.plan, self.nest.term
        per_chunk = [tile for tile in plan.tiles if not tile.load.free.isdisjoint(self.nest.reduced)]
        per_block = [tile for tile in plan.tiles if tile not in per_chunk]
        self.emitter.fill(per_block, self.corner, self.thread, plan.threads)
        if not plan.reduced:
            self.emitter.emit_nested_reductions(term, self.points)
            return [[self.emitter.value(term, point)] for point in self.points]
        self.emitter.hoist(term, self.points)
        states = [[builder.variable(part) for part in self.reducer.start()] for _ in self.points]
        self.reducer.begin(len(states))
        fold = self.reducer.fold_out_of_order if self.culling else self.reducer.fold
        with self._chunks(states) as number:
            corner = {**self.corner, **self._corner(plan.reduced, number)}
            with builder.when_all(self._may_pass_guards(corner, {axis.index: axis.span for axis in plan.threaded})):
                self.emitter.fill(per_chunk, corner, self.thread, plan.threads)
                thread = self.thread_index[plan.reduced[-1].index]
                steps = ThreadLoops(self.emitter, self.nest, plan.reduced, self.points, corner, thread)
                assign(states, fold(lambda: values_of(states), len(states), steps))
        self.emitter.filled.clear()
        if plan.reduced[-1].threads > 1:
            self._merge_threads(states)
        return values_of(states)

    def _chunks(self, states: Sequence[Sequence[Variable]]) -> AbstractContextManager[Value]:
        """Loop over the numbers of this block's chunks. Culling skips a chunk if no thread of the block needs it."""
        chunks, culling = split_range(self.part, self.plan.splits, self.plan.num_chunks), self.culling
        if not culling:
            return self.builder.loop(*chunks)
        culling.hoist(self.emitter, self.points)

        def may_count(leaf: Value, shift: Value) -> Value:
            needed = culling.may_count(self.emitter, self.reducer, self.points, values_of(states), leaf, shift)
            return self.builder.any_in_block(needed)

        # The walk orders the chunks to suit one output. All threads of the block must take the chunks in the same
        # order, so they all give it the output in the middle of the block's box.
        middle = {axis.index: Position(self.corner[axis.index].base, axis.span // 2) for axis in self.plan.free}
        return culling.walk(self.emitter, chunks, middle, may_count)

    def _merge_threads(self, states: Sequence[Sequence[Variable]]) -> None:
        """Merge the accumulators of the threads that split the last reduced axis, into the first of those threads.

        This is a tree reduction in shared memory, in which the number of working threads halves at each level.
        """
        builder, plan, axis = self.builder, self.plan, self.plan.reduced[-1]
        stride = math.prod(other.threads for other in plan.threaded[plan.threaded.index(axis) + 1 :])
        rows = [[builder.shared_array(plan.threads, part.dtype) for part in state] for state in states[:MERGED_AT_ONCE]]

        def cells(thread: Value, batch: Sequence[Sequence[Variable]]) -> list[list[Variable]]:
            """Return a thread's elements of the shared arrays, as variables with the types of those in `batch`."""
            return [
                [var._replace(address=builder.element(row, thread, var.dtype)) for row, var in zip(*pair, strict=True)]
                for pair in zip(rows, batch, strict=False)
            ]

        for start in range(0, len(states), MERGED_AT_ONCE):
            batch = states[start : start + MERGED_AT_ONCE]
            assign(cells(self.thread, batch), values_of(batch))
            builder.barrier()
            with builder.loop(1, axis.threads.bit_length()) as level:
                half = builder.const(axis.threads) >> level
                with builder.when(self.thread_index[axis.index] < half):
                    theirs = values_of(cells(self.thread.to(I64) + half * stride, batch))
                    pairs = zip(values_of(batch), theirs, strict=True)
                    assign(batch, [self.reducer.merge(pair, combine) for pair in pairs])
                    assign(cells(self.thread, batch), values_of(batch))
                builder.barrier()
