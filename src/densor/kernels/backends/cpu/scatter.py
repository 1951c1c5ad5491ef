"""The code of a scatter: terms are computed a vector at a time, and folded into memory in a fixed order.

Threads never share an element. They divide an index that spans an output axis, or else each part of the
work has a copy of the output, and the copies are merged afterwards.
"""

from collections.abc import Sequence
from contextlib import ExitStack

from densor.kernels.backends.codegen.emit import Emitter, Point
from densor.kernels.backends.codegen.nest import NO_INDEX, Nest, by_stride, offset_of
from densor.kernels.backends.codegen.ops import OPS
from densor.kernels.backends.cpu import costs
from densor.kernels.backends.cpu.schedule import Loop, tasks_for
from densor.kernels.backends.cpu.scheduler import candidates
from densor.kernels.backends.cpu.stage import Stage, fresh_lanes, spread, task_number
from densor.kernels.ir import expr
from densor.kernels.ir.affine import Index, volume
from densor.llvm import memory
from densor.llvm.builder import Builder
from densor.llvm.target import Target
from densor.llvm.values import Value, share

_MAX_COPIES = 8
_TERMS_PER_COPY = 8  # for each of its elements, to pay for filling and merging it


class Scatter:
    """The last buffer holds `copies` outputs of type `wide`, already filled with the identity."""

    def __init__(self, nest: Nest, target: Target) -> None:
        self.nest, self.target, self.size = nest, target, nest.output.size
        self.wide = expr.wide_type(nest.op, nest.term.dtype, volume(nest.reduced))
        self.lanes = nest.lanes(target.vector_bytes)
        self.vector = min(candidates(nest, nest.indices) or [NO_INDEX], key=self._cost)
        self.loops = [Loop(index) for index in by_stride(nest, nest.indices) if index != self.vector]
        self.loops.append(Loop(self.vector, 1, self.lanes))
        self.divided, self.tasks = max(map(self._division, self.loops), key=lambda division: division[1])
        self.copies = 1 if self.divided.index in nest.free else self.tasks

    def _is_adjacent(self, vector: Index) -> bool:
        """Whether the lanes fill a vector of adjacent elements."""
        output, fills = self.nest.output, vector.extent >= self.lanes
        return fills and offset_of(output).coefficient(vector) == 1 and vector not in output.args[1].free

    def _cost(self, vector: Index) -> float:
        nest = self.nest
        work = costs.work(nest, [nest.term, *nest.output.args[1:]], vector, self.lanes, [vector])
        update = 4 if self._is_adjacent(vector) else 5 * min(self.lanes, vector.extent)
        steps = volume(nest.indices) // vector.extent * Loop(vector, 1, self.lanes).steps
        return steps * (sum(work.values()) + update + costs.miss_cost(nest.output, vector, self.lanes, [vector]))

    def _division(self, loop: Loop) -> tuple[Loop, int]:
        """How many tasks dividing `loop` would give."""
        most = min(tasks_for(self._cost(self.vector)), loop.steps)
        if loop.index not in self.nest.free:
            return loop, max(min(most, _MAX_COPIES, volume(self.nest.indices) // (_TERMS_PER_COPY * self.size)), 1)
        # Parts of one row are kept long, or threads would pass its cache lines back and forth.
        row = offset_of(self.nest.output).coefficient(loop.index) * loop.index.extent * self.wide.itemsize
        return loop, max(min(most, row // (4 * costs.LINE_BYTES)), 1)

    def describe(self) -> list[str]:
        how = "a vector" if self._is_adjacent(self.vector) else "a lane"
        copies = ", each with its own copy of the output" if self.copies > 1 else ""
        threads = f"threads share {self.tasks} tasks over {self.divided.index.name}{copies}"
        order = ", ".join(loop.index.name for loop in self.loops)
        vectors = f"vectors of {self.lanes} along {self.vector.name}"
        return [f"{vectors}; loops over {order}; scatters {how} at a time", threads if self.tasks > 1 else "one thread"]

    def stage(self, num_operands: int) -> Stage:
        builder, nest = Builder(self.target), self.nest
        emitter, task = Emitter(builder, nest, self.vector, self.lanes), task_number(builder)
        *_, base = (emitter.buffer(slot) for slot in range(num_operands + 1))
        base = builder.element(base, task * self.size, self.wide) if self.copies > 1 else base
        points: list[Point] = [{}]
        with ExitStack() as nesting:
            for loop in self.loops:
                for root in (nest.term, *nest.output.args[1:]):
                    emitter.hoist(root, points)
                start, stop = share(task, self.tasks if loop is self.divided else 1, loop.steps)
                if loop.index == self.vector:
                    self._vector_loop(emitter, base, points, start, stop)
                else:
                    points = spread(points, loop, nesting.enter_context(builder.loop(start, stop)))
        return Stage(builder, self.tasks)

    def _vector_loop(
        self, emitter: Emitter, base: Value, points: Sequence[Point], start: Value | int, stop: Value | int
    ) -> None:
        builder, loop = emitter.builder, self.loops[-1]
        whole = builder.const(loop.index.extent // loop.span)
        if loop.index.extent >= loop.span:
            with builder.loop(start, whole.intrinsic("smin", stop)) as step:
                self._update(emitter, base, spread(points, loop, step, clamp=False)[0], None)
        if loop.index.extent % loop.span:
            with builder.when((whole >= start) & (whole < stop)):
                (point,) = spread(points, loop, whole)
                self._update(emitter, base, point, fresh_lanes(emitter, loop, point))

    def _update(self, emitter: Emitter, base: Value, point: Point, fresh: Value | None) -> None:
        builder, nest, combine = emitter.builder, self.nest, OPS[expr.COMBINE[self.nest.op]].emit
        output = expr.intern("load", nest.output.args, self.wide, nest.output.payload)
        terms = emitter.value(nest.term, point).to(self.wide)
        mask = memory.both(emitter.mask(output, point), fresh)
        if self._is_adjacent(self.vector):
            address = emitter.address(output, point, base)
            with ExitStack() as guard:
                if mask and mask.lanes == 1:
                    guard.enter_context(builder.when(mask))
                    mask = None
                builder.store(address, combine(builder.load(address, self.wide, self.lanes, mask), terms), mask)
            return
        addresses = builder.element(base, emitter.offsets(output, point), self.wide)
        if mask:  # a dropped term goes to a place that nobody reads
            builder.store(nowhere := builder.array(8), builder.const(0))
            addresses = mask.select(addresses, nowhere)
        for lane in range(emitter.active):
            address = addresses.lane(lane)
            builder.store(address, combine(builder.load(address, self.wide), terms.lane(lane)))
