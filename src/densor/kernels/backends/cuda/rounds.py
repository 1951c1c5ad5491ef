"""A thread's loops over one round of a reduction, and the logsumexp that takes them in one pass."""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from densor.kernels.backends.codegen.emit import Emitter, Point, Position
from densor.kernels.backends.codegen.nest import Nest
from densor.kernels.backends.codegen.reducers import SLACK, Chunk, LogSumExp, State, Step
from densor.kernels.backends.cuda.schedule import Axis
from densor.llvm import vector_math
from densor.llvm.values import Value


def spread(points: Sequence[Point], axis: Axis, base: Value, apart: int, count: int) -> list[Point]:
    """Each of `points`, with each of `count` values of an index."""
    return [{**point, axis.index: Position(base, n * apart)} for point in points for n in range(count)]


@dataclass
class Round:
    """A `Chunk` whose steps come in groups that are written out. `place` is the thread's along the last axis."""

    emitter: Emitter
    nest: Nest
    axes: Sequence[Axis]
    points: Sequence[Point]
    corner: Point
    place: Value

    def __call__(self, body: Callable[[Step], None]) -> None:
        def each(steps: Sequence[Step]) -> None:
            for step in steps:
                body(step)

        self.groups(each)

    def groups(self, body: Callable[[Sequence[Step]], None]) -> None:
        builder, (*outer, last) = self.emitter.builder, self.axes
        steps: list[Point] = [{}]
        with ExitStack() as loops:
            for axis in outer:
                base = self.corner[axis.index].base
                if axis.passes > 1:
                    base += loops.enter_context(builder.loop(0, self._count(axis, base)))
                steps = spread(steps, axis, base, 1, axis.registers)
            self.emitter.hoist(self.nest.term, self._with(steps))
            first = self.corner[last.index].base + self.place
            count, size = self._count(last, first), last.registers

            def group(step: Value, size: int) -> None:
                inside = spread(steps, last, first + step * last.threads, last.threads, size)
                self.emitter.share_loops(self.nest.term, self._with(inside))
                body([Step(self.emitter, self.nest, self._with([each]), [None] * len(self.points)) for each in inside])

            with builder.loop(0, last.passes if isinstance(count, int) else count / size) as number:
                group(number * size, size)
            if last.index.extent % (size * last.threads) and size > 1:
                with builder.loop(count - count % size, count) as step:
                    group(step, 1)

    def _with(self, steps: Sequence[Point]) -> list[Point]:
        return [{**point, **step} for step in steps for point in self.points]

    def _count(self, axis: Axis, first: Value) -> Value | int:
        """How many values of an axis this thread takes, from `first` on."""
        most = axis.registers * axis.passes
        if not axis.is_ragged:
            return most
        return ((axis.index.extent + axis.threads - 1 - first) / axis.threads).intrinsic("smin", most)


class OnePass(LogSumExp):
    """A group of terms waits in registers while its maximum is compared with the shift, which seldom has to move.

    The shift is always finite, so infinite terms need no care: their weights are 0 and inf.
    """

    def start(self) -> State:
        return [self.builder.const(float(np.finfo(self.dtype).min), self.dtype), self._filled("sum", self.wide)]

    def fold(self, states: Callable[[], list[State]], count: int, chunk: Chunk) -> list[State]:
        assert isinstance(chunk, Round)
        builder, old = self.builder, states()
        shifts = [builder.variable(state[0]) for state in old]
        totals = [builder.variable(self._filled("sum", self.dtype)) for _ in old]

        def body(steps: Sequence[Step]) -> None:
            terms = [[step.term(n) for step in steps] for n in range(count)]
            tops = [functools.reduce(lambda a, b: a.intrinsic("maxnum", b), each) for each in terms]
            above = [top > shift.get() + SLACK for top, shift in zip(tops, shifts, strict=True)]
            with builder.when(functools.reduce(Value.__or__, above)):
                for moves, top, shift, total in zip(above, tops, shifts, totals, strict=True):
                    moved = moves.select(top.intrinsic("minnum", float(np.finfo(self.dtype).max)), shift.get())
                    total.set(total.get() * vector_math.weight(shift.get() - moved, keep_nan=True))
                    shift.set(moved)
            for each, shift, total in zip(terms, shifts, totals, strict=True):
                for term in each:
                    fraction, power = vector_math.weight_factors(term - shift.get(), keep_nan=True)
                    total.set(fraction.fma(power, total.get()))

        chunk.groups(body)
        news = [(shift.get(), total.get().to(self.wide)) for shift, total in zip(shifts, totals, strict=True)]
        return [[shift, self._rescaled(state, shift) + total] for state, (shift, total) in zip(old, news, strict=True)]
