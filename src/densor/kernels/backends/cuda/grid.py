"""The code of a kernel, in the loops that `schedule.py` lays out."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from densor.kernels.backends.codegen.emit import Point, Position
from densor.kernels.backends.codegen.nest import Nest
from densor.kernels.backends.codegen.reducers import Extreme, Simple, State, combine
from densor.kernels.backends.cuda.device import Device, Launch
from densor.kernels.backends.cuda.rounds import OnePass, Round, spread
from densor.kernels.backends.cuda.schedule import Axis, Schedule, count_boxes
from densor.kernels.backends.cuda.tiles import TiledEmitter
from densor.kernels.ir import expr
from densor.kernels.ir.affine import Affine, Index, volume
from densor.kernels.ir.expr import I64
from densor.llvm.builder import Variable
from densor.llvm.values import Value, digits, share

MERGED_AT_ONCE = 4  # outputs of a thread; this bounds the shared memory that merging takes
_REDUCERS = {"logsumexp": OnePass, "argmin": Extreme, "argmax": Extreme}


class Scattered(NamedTuple):
    """A scatter's result, which starts from the identity. Blocks take turns among its copies, to collide less."""

    dtype: np.dtype
    copies: int


def slots_of(nest: Nest) -> list[int]:
    return sorted({load.slot for load in nest.loads})


class Grid:
    """The kernel takes the operands in `slots_of(nest)`, and then its results."""

    def __init__(self, nest: Nest, plan: Schedule) -> None:
        self.nest, self.plan, self.device = nest, plan, Device()
        self.emitter = TiledEmitter(self.device, nest, slots_of(nest))
        wide = expr.wide_type(nest.op, nest.term.dtype, volume(nest.reduced))
        self.reducer = _REDUCERS.get(nest.op, Simple)(self.device, nest.op, nest.term.dtype, wide, 1)
        self.thread, self.block = self.device.number("tid", plan.threads), self.device.number("ctaid", plan.blocks)
        places = digits(self.thread, [axis.threads for axis in plan.threaded])
        self.places = {axis.index: place.to(I64) for axis, place in zip(plan.threaded, places, strict=True)}
        split, box = digits(self.block, [plan.splits, count_boxes(plan.free)])
        self.split, self.unclamped = split.to(I64), self._corner(plan.free, box)
        self.corner = {axis.index: self._clamped(axis) for axis in plan.free}
        self.points: list[Point] = [{}]
        for axis in plan.free:
            # Along the lane a thread's values are a warp apart, so that each access is coalesced.
            apart, width = (axis.threads, 1) if axis.index == plan.lane else (1, axis.registers)
            base = self.corner[axis.index].base + self.places[axis.index] * width
            self.points = spread(self.points, axis, base, apart, axis.registers)

    @property
    def state_types(self) -> list[np.dtype]:
        return [part.dtype for part in self.reducer.start()]

    def dense(self, outputs: int) -> Launch:
        """The results are the finished outputs, or if the reduction is split the parts of the state of each share."""
        finished = self.plan.splits == 1 and self.plan.reduced
        rows = [self.reducer.finish(state)[:outputs] if finished else state for state in self._states()]
        for point, row in zip(self.points, rows, strict=True):
            with self.device.when_all(self._owns(point)):
                for n, value in enumerate(row):
                    self.device.store(self._address(n, self.split, point, value.dtype), value)
        return self.device.launch(len(self.emitter.slots), len(rows[0]), self.plan.blocks, self.plan.threads)

    def scatter(self, result: Scattered) -> Launch:
        """The result's start is one more operand, in the same memory."""
        op, copy = self.nest.op, (self.block % result.copies).to(I64)
        for point, (value,) in zip(self.points, self._states(), strict=True):
            inside = self.emitter.value(self.nest.output.args[2], point)
            with self.device.when_all([*self._owns(point), inside, ~value.eq(expr.identity(op, value.dtype).value)]):
                self.device.fold_into(self._address(0, copy, point, result.dtype), op, value.to(result.dtype))
        return self.device.launch(len(self.emitter.slots) + 1, 1, self.plan.blocks, self.plan.threads)

    def _corner(self, axes: Sequence[Axis], number: Value) -> dict[Index, Position]:
        boxes = digits(number, [axis.boxes for axis in axes])
        return {axis.index: Position(box.to(I64) * axis.span) for axis, box in zip(axes, boxes, strict=True)}

    def _clamped(self, axis: Axis) -> Position:
        start = self.unclamped[axis.index].base
        return Position(start.intrinsic("smin", axis.index.extent - axis.span) if axis.is_ragged else start)

    def _owns(self, point: Point) -> list[Value]:
        """Conditions for this thread to be the one that writes an output."""
        firsts = [self.places[axis.index].eq(0) for axis in self.plan.reduced if axis.threads > 1]
        ragged = [axis.index for axis in self.plan.free if axis.is_ragged]
        return firsts + [point[i].base + point[i].shift >= self.unclamped[i].base for i in ragged]

    def _address(self, result: int, copy: Value, point: Point, dtype: np.dtype) -> Value:
        output = self.nest.output
        base = self.device.element(self.device.parameter(f"out{result}"), copy * output.size, dtype)
        return self.emitter.address(expr.intern("load", output.args, dtype, output.payload), point, base)

    def _states(self) -> list[State]:
        device, plan, term = self.device, self.plan, self.nest.term
        moving = [tile for tile in plan.tiles if not tile.load.free.isdisjoint(self.nest.reduced)]
        self.emitter.fill([tile for tile in plan.tiles if tile not in moving], self.corner, self.thread, plan.threads)
        if not plan.reduced:
            self.emitter.share_loops(term, self.points)
            return [[self.emitter.value(term, point)] for point in self.points]
        self.emitter.hoist(term, self.points)
        states = [[device.variable(part) for part in self.reducer.start()] for _ in self.points]
        with device.loop(*share(self.split, plan.splits, plan.rounds)) as number:
            corner = {**self.corner, **self._corner(plan.reduced, number)}
            with device.when_all(self._may_count(corner)):
                self.emitter.fill(moving, corner, self.thread, plan.threads)
                place = self.places[plan.reduced[-1].index]
                steps = Round(self.emitter, self.nest, plan.reduced, self.points, corner, place)
                _assign(states, self.reducer.fold(lambda: _values(states), len(states), steps))
        self.emitter.filled.clear()
        if plan.reduced[-1].threads > 1:
            self._merge_threads(states)
        return _values(states)

    def _may_count(self, corner: Point) -> list[Value]:
        """Conditions, the same in all threads, without which every term of a round is the identity."""
        spans = {axis.index: axis.span for axis in self.plan.threaded}

        def most(guard: Affine) -> Value:
            return self.emitter.first_lane(guard, corner) + sum(max(c, 0) * (spans[i] - 1) for i, c in guard.terms)

        return [most(guard) >= 0 for guard in self.nest.guards]

    def _merge_threads(self, states: Sequence[Sequence[Variable]]) -> None:
        """Leave in the first thread along the last reduced axis the merged states of all, by halving."""
        device, plan, axis = self.device, self.plan, self.plan.reduced[-1]
        apart = math.prod(other.threads for other in plan.threaded[plan.threaded.index(axis) + 1 :])
        rows = [[device.shared(plan.threads, part.dtype) for part in state] for state in states[:MERGED_AT_ONCE]]

        def cells(thread: Value, batch: Sequence[Sequence[Variable]]) -> list[list[Variable]]:
            return [
                [
                    part._replace(address=device.element(row, thread, part.dtype))
                    for row, part in zip(*pair, strict=True)
                ]
                for pair in zip(rows, batch, strict=False)
            ]

        for start in range(0, len(states), MERGED_AT_ONCE):
            batch = states[start : start + MERGED_AT_ONCE]
            _assign(cells(self.thread, batch), _values(batch))
            device.barrier()
            with device.loop(1, axis.threads.bit_length()) as level:
                half = device.const(axis.threads) >> level
                with device.when(self.places[axis.index] < half):
                    theirs = _values(cells(self.thread.to(I64) + half * apart, batch))
                    _assign(
                        batch, [self.reducer.merge(two, combine) for two in zip(_values(batch), theirs, strict=True)]
                    )
                    _assign(cells(self.thread, batch), _values(batch))
                device.barrier()


def _values(states: Sequence[Sequence[Variable]]) -> list[State]:
    return [[part.get() for part in state] for state in states]


def _assign(states: Sequence[Sequence[Variable]], values: Sequence[State]) -> None:
    for state, new in zip(states, values, strict=True):
        for part, value in zip(state, new, strict=True):
            part.set(value)
