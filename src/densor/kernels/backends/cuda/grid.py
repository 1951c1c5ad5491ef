"""Emitting a CUDA kernel, with the loops that are outlined at the top of `schedule.py`.

As in that file, a *box* is one range of consecutive values for each index. A block of threads computes the outputs in
one box of the free indices, and goes through the reduced indices one box at a time. Such a box of the reduced indices
is a *chunk*. In one *step*, a thread computes one term for each of its outputs. A *point* gives a value to each of some
indices.

`GridCodegen` emits the whole kernel. It uses `ThreadLoops` for one thread's loops over a chunk, and `OnlineLogSumExp`
as the accumulator of a logsumexp.
"""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from densor.kernels.backends.codegen import ops, reducers
from densor.kernels.backends.codegen.emitter import Emitter, Point, Position, identity
from densor.kernels.backends.codegen.nest import LoopNest, bounds_mask, with_dtype
from densor.kernels.backends.codegen.reducers import ChunkLoops, LogSumExpReducer, State, Step, combine
from densor.kernels.backends.cuda.schedule import Axis, Schedule, count_boxes
from densor.kernels.backends.cuda.tiles import TiledEmitter
from densor.kernels.ir import expr
from densor.kernels.ir.affine import Affine, Index, volume
from densor.llvm import vector_math
from densor.llvm.builder import Variable
from densor.llvm.gpu import GpuBuilder, GpuKernel
from densor.llvm.values import I64, Value, split_range, unravel


def _register_points(points: Sequence[Point], axis: Axis, base: Value, stride: int, count: int) -> list[Point]:
    """Extend each of `points` with `count` values of an index, which start at `base` and are `stride` apart."""
    return [{**point, axis.index: Position(base, n * stride)} for point in points for n in range(count)]


@dataclass
class ThreadLoops:
    """Emits one thread's loops over a chunk. Each iteration holds a *group* of several unrolled steps.

    A reducer calls this object with a function that emits the code of one step, as `reducers.ChunkLoops` describes.
    """

    emitter: Emitter
    nest: LoopNest
    axes: Sequence[Axis]  # the reduced axes
    points: Sequence[Point]  # the point of each of the thread's outputs
    corner: Point  # the first point of the chunk
    thread: Value  # the thread's number among those that split the last reduced axis

    def __call__(self, body: Callable[[Step], None]) -> None:
        def each(steps: Sequence[Step]) -> None:
            for step in steps:
                body(step)

        self.groups(each)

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


class OnlineLogSumExp(LogSumExpReducer):
    """A logsumexp in one pass over the terms.

    The state is a *shift*, which is a number near the greatest term so far, and the sum of exp(term - shift).
    Subtracting the shift keeps the exponentials from overflowing. When a term exceeds the shift by more than
    `RESCALE_MARGIN`, the shift is raised and the sum is rescaled to match.

    The terms of a group of steps stay in registers while their maximum is compared with the shift. So a group needs
    only one test, and the rescaling is in a branch that is seldom taken. The shift is always finite, so infinite terms
    need no special case: -inf gets a weight of 0, and +inf a weight of inf.
    """

    def start(self) -> State:
        return [self.builder.const(float(np.finfo(self.dtype).min), self.dtype), self._identity("sum", self.wide)]

    def fold(self, states: Callable[[], list[State]], count: int, chunk: ChunkLoops) -> list[State]:
        assert isinstance(chunk, ThreadLoops)
        builder, old = self.builder, states()
        shifts = [builder.variable(shift) for shift, _ in old]
        totals = [builder.variable(self._identity("sum", self.dtype)) for _ in old]

        def body(steps: Sequence[Step]) -> None:
            terms = [[step.term(n) for step in steps] for n in range(count)]
            # `maxnum` ignores a NaN term, which does no harm, because that term's weight makes the sum NaN.
            maxima = [functools.reduce(lambda a, b: a.intrinsic("maxnum", b), each) for each in terms]
            above = [new > shift.get() + reducers.RESCALE_MARGIN for new, shift in zip(maxima, shifts, strict=True)]
            with builder.when(functools.reduce(Value.__or__, above)):
                for moves, maximum, shift, total in zip(above, maxima, shifts, totals, strict=True):
                    moved = moves.select(maximum.intrinsic("minnum", float(np.finfo(self.dtype).max)), shift.get())
                    total.set(total.get() * vector_math.weight(shift.get() - moved, keep_nan=True))
                    shift.set(moved)
            for each, shift, total in zip(terms, shifts, totals, strict=True):
                for term in each:
                    fraction, power = vector_math.weight_factors(term - shift.get(), keep_nan=True)
                    total.set(fraction.fma(power, total.get()))

        chunk.groups(body)
        updated = [(shift.get(), total.get().to(self.wide)) for shift, total in zip(shifts, totals, strict=True)]
        return [[shift, self._rescaled(was, shift) + total] for was, (shift, total) in zip(old, updated, strict=True)]


# Threads merge this many of their outputs at a time, which bounds the shared memory that merging takes.
MERGED_AT_ONCE = 4


class ScatterBuffer(NamedTuple):
    """The result buffer of a scatter, which holds `copies` copies of the output.

    It starts filled with the reduction's identity. Block number b updates the copy `b % copies`.
    """

    dtype: np.dtype
    copies: int


def slots_of(nest: LoopNest) -> list[int]:
    """Return the slots (the operands' numbers) that a nest loads from, in increasing order."""
    return sorted({load.slot for load in nest.loads})


class GridCodegen:
    """Emits one kernel, whose parameters are the operands in `slots_of(nest)` and then its results."""

    def __init__(self, nest: LoopNest, plan: Schedule, auxiliary: bool = False) -> None:
        self.nest, self.plan, self.builder = nest, plan, GpuBuilder()
        self.emitter = TiledEmitter(self.builder, nest, slots_of(nest))
        wide = expr.wide_type(nest.op, nest.term.dtype, volume(nest.reduced))
        self.num_outputs = 1 + auxiliary
        reducer = OnlineLogSumExp if nest.op == "logsumexp" else reducers.reducer_type(nest.op, auxiliary)
        self.reducer = reducer(self.builder, nest.op, nest.term.dtype, wide, 1)
        self.thread = self.builder.grid_index("tid", plan.threads)
        self.block = self.builder.grid_index("ctaid", plan.blocks)
        positions = unravel(self.thread, [axis.threads for axis in plan.threaded])
        self.thread_index = {axis.index: at.to(I64) for axis, at in zip(plan.threaded, positions, strict=True)}
        split, box = unravel(self.block, [plan.splits, count_boxes(plan.free)])
        # If several blocks split the reduction, `split` says which part this block takes. `unclamped` is the start of
        # the block's box along each free index, before `_clamped` moves it to keep the box in range.
        self.split, self.unclamped = split.to(I64), self._corner(plan.free, box)
        # `corner` is the first point of the block's box, and `points` are the outputs of this thread.
        self.corner = {axis.index: self._clamped(axis) for axis in plan.free}
        self.points: list[Point] = [{}]
        for axis in plan.free:
            # Along the index `plan.lane`, neighbouring threads take neighbouring values, so that their accesses to
            # memory are coalesced. Along any other index, each thread takes a run of consecutive values.
            stride, width = (axis.threads, 1) if axis.index == plan.lane else (1, axis.registers)
            base = self.corner[axis.index].base + self.thread_index[axis.index] * width
            self.points = _register_points(self.points, axis, base, stride, axis.registers)

    @property
    def state_types(self) -> list[np.dtype]:
        """The type of each value in an accumulator's state."""
        return [part.dtype for part in self.reducer.start()]

    def dense(self) -> GpuKernel:
        """Emit a kernel that is not a scatter, and writes the result and any auxiliary result.

        If blocks split the reduction, the kernel instead writes the state of each block's accumulators, to one array
        for each of `state_types`.
        """
        # An accumulator is turned into outputs only if it has seen the whole reduction. With no reduced index there is
        # no accumulator: `_states` then returns the terms themselves, which are stored as they are.
        is_final = self.plan.splits == 1 and self.plan.reduced
        rows = [self.reducer.outputs(state)[: self.num_outputs] if is_final else state for state in self._states()]
        for point, row in zip(self.points, rows, strict=True):
            with self.builder.when_all(self._is_writer(point)):
                for n, value in enumerate(row):
                    self.builder.store(self._address(n, self.split, point, value.dtype), value)
        return self.builder.kernel(len(self.emitter.slots), len(rows[0]), self.plan.blocks, self.plan.threads)

    def scatter(self, result: ScatterBuffer) -> GpuKernel:
        """Emit a scatter. The initial contents of `result` are passed as one more operand, which the result aliases."""
        op, copy = self.nest.op, (self.block % result.copies).to(I64)
        for point, (value,) in zip(self.points, self._states(), strict=True):
            inside = self.emitter.value(bounds_mask(self.nest.output), point)
            # A value that equals the identity would change nothing, so its atomic update is skipped.
            conditions = [*self._is_writer(point), inside, ~value.eq(identity(self.builder, op, value.dtype))]
            with self.builder.when_all(conditions):
                address = self._address(0, copy, point, result.dtype)
                self.builder.fold_into(address, op, value.to(result.dtype), ops.OPS[expr.COMBINE[op]].emit)
        return self.builder.kernel(len(self.emitter.slots) + 1, 1, self.plan.blocks, self.plan.threads)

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

    def _address(self, result: int, copy: Value, point: Point, dtype: np.dtype) -> Value:
        """Return the address of the output at `point`, in copy `copy` of the result buffer numbered `result`."""
        output = self.nest.output
        base = self.builder.element(self.builder.parameter(f"out{result}"), copy * output.size, dtype)
        return self.emitter.address(with_dtype(output, dtype), point, base)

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
        with builder.loop(*split_range(self.split, plan.splits, plan.num_chunks)) as number:
            corner = {**self.corner, **self._corner(plan.reduced, number)}
            with builder.when_all(self._may_pass_guards(corner)):
                self.emitter.fill(per_chunk, corner, self.thread, plan.threads)
                thread = self.thread_index[plan.reduced[-1].index]
                steps = ThreadLoops(self.emitter, self.nest, plan.reduced, self.points, corner, thread)
                _assign(states, self.reducer.fold(lambda: _values(states), len(states), steps))
        self.emitter.filled.clear()
        if plan.reduced[-1].threads > 1:
            self._merge_threads(states)
        return _values(states)

    def _may_pass_guards(self, corner: Point) -> list[Value]:
        """Return the conditions for computing the chunk at `corner`. If one is false, no term satisfies `nest.guards`.

        The conditions are the same in all threads of a block, so the code under them may contain barriers.
        """
        spans = {axis.index: axis.span for axis in self.plan.threaded}

        def greatest(guard: Affine) -> Value:
            return self.emitter.first_lane(guard, corner) + sum(max(c, 0) * (spans[i] - 1) for i, c in guard.terms)

        return [greatest(guard) >= 0 for guard in self.nest.guards]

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
            _assign(cells(self.thread, batch), _values(batch))
            builder.barrier()
            with builder.loop(1, axis.threads.bit_length()) as level:
                half = builder.const(axis.threads) >> level
                with builder.when(self.thread_index[axis.index] < half):
                    theirs = _values(cells(self.thread.to(I64) + half * stride, batch))
                    pairs = zip(_values(batch), theirs, strict=True)
                    _assign(batch, [self.reducer.merge(pair, combine) for pair in pairs])
                    _assign(cells(self.thread, batch), _values(batch))
                builder.barrier()


def _values(states: Sequence[Sequence[Variable]]) -> list[State]:
    return [[part.get() for part in state] for state in states]


def _assign(states: Sequence[Sequence[Variable]], values: Sequence[State]) -> None:
    for state, new in zip(states, values, strict=True):
        for part, value in zip(state, new, strict=True):
            part.set(value)
