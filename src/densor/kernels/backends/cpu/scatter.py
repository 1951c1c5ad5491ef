"""Scheduling and emitting a scatter on the CPU.

In a scatter, such as `h(bins(i)) += x(i)`, a subscript of the output may be any expression, and not only a loop index.
So the element that a term goes to may not be known until run time. The terms are computed a vector at a time, and
folded into memory in a fixed order.

No two threads ever update the same element, so there are no atomics and the result is deterministic. There are two ways
to ensure that:

- The tasks divide among them an index that spans an axis of the output, as `b` does in `h(b, bins(i)) += x(b, i)`. They
  then write to different elements.
- Each task has a private copy of the output, and the copies are merged afterwards.
"""

from contextlib import ExitStack

from densor.kernels.backends.codegen.emitter import Emitter, Point
from densor.kernels.backends.codegen.nest import NO_INDEX, LoopNest, by_stride, dynamic_offset, offset_of
from densor.kernels.backends.codegen.ops import OPS
from densor.kernels.backends.cpu import cost_model
from densor.kernels.backends.cpu.schedule import Loop, block_points, describe_tasks, tasks_for, unvisited_lanes
from densor.kernels.backends.cpu.scheduler import promising_indices
from densor.kernels.ir import expr
from densor.kernels.ir.affine import Index, volume
from densor.llvm import memory
from densor.llvm.builder import Builder
from densor.llvm.target import Target
from densor.llvm.values import Value, split_range
from densor.runtime.cpu_jit import Stage, task_number

# These two limits are heuristic, and trade parallelism for the work of filling and merging copies of the output.
_MAX_COPIES = 8
_TERMS_PER_COPY = 8  # There must be at least this many terms for each element of each copy.


class ScatterCodegen:
    """The schedule of a scatter, and the emitter of its one stage.

    The buffer after the operands holds `copies` copies of the output in the accumulator's type `wide`, already filled
    with the reduction's identity.
    """

    def __init__(self, nest: LoopNest, target: Target) -> None:
        self.nest, self.target, self.size = nest, target, nest.output.size
        self.wide = expr.wide_type(nest.op, nest.term.dtype, volume(nest.reduced))
        self.lanes = nest.lanes(target.vector_bytes)
        self.vector = min(promising_indices(nest, nest.indices) or [NO_INDEX], key=self._cost)
        self.loops = [Loop(index) for index in by_stride(nest, nest.indices) if index != self.vector]
        self.loops.append(Loop(self.vector, 1, self.lanes))
        self.parallel = max(self.loops, key=self._tasks_along)  # the loop that is split among the tasks
        self.tasks = self._tasks_along(self.parallel)
        self.copies = 1 if self.parallel.index in nest.free else self.tasks

    def _is_adjacent(self, vector: Index) -> bool:
        """Return whether vectorising this index gives full vectors of adjacent output elements."""
        output, fills = self.nest.output, vector.extent >= self.lanes
        return fills and offset_of(output).coefficient(vector) == 1 and vector not in dynamic_offset(output).free

    def _cost(self, vector: Index) -> float:
        """Return the estimated cost of the whole scatter if this index is vectorised."""
        nest = self.nest
        work = cost_model.work(nest, [nest.term, *nest.output.args[1:]], vector, self.lanes, [vector])
        update = 4 if self._is_adjacent(vector) else 5 * min(self.lanes, vector.extent)
        steps = volume(nest.indices) // vector.extent * Loop(vector, 1, self.lanes).steps
        return steps * (sum(work.values()) + update + cost_model.miss_cost(nest.output, vector, self.lanes, [vector]))

    def _tasks_along(self, loop: Loop) -> int:
        """Return the number of tasks that `loop` can usefully be split into."""
        limit = min(tasks_for(self._cost(self.vector)), loop.steps)
        if loop.index not in self.nest.free:
            return max(min(limit, _MAX_COPIES, volume(self.nest.indices) // (_TERMS_PER_COPY * self.size)), 1)
        # Each task gets at least 4 cache lines of the output along this index, so that the cores do not pass lines back
        # and forth.
        row = offset_of(self.nest.output).coefficient(loop.index) * loop.index.extent * self.wide.itemsize
        return max(min(limit, row // (4 * cost_model.LINE_BYTES)), 1)

    def describe(self) -> list[str]:
        how = "a vector" if self._is_adjacent(self.vector) else "a lane"
        copies = ", each with its own copy of the output" if self.copies > 1 else ""
        threads = describe_tasks(self.tasks, f"{self.parallel.index.name}{copies}")
        order = ", ".join(loop.index.name for loop in self.loops)
        vectors = f"vectors of {self.lanes} along {self.vector.name}"
        return [f"{vectors}; loops over {order}; scatters {how} at a time", threads]

    def stage(self, num_operands: int) -> Stage:
        """Emit the scatter's loops, as the one parallel stage of the custom call."""
        builder, nest = Builder(self.target), self.nest
        emitter, task = Emitter(builder, nest, self.vector, self.lanes), task_number(builder)
        # Load the address of every buffer before the loops. The last buffer is the output.
        *_, base = (emitter.buffer(slot) for slot in range(num_operands + 1))
        base = builder.element(base, task * self.size, self.wide) if self.copies > 1 else base
        points: list[Point] = [{}]
        with ExitStack() as nesting:
            for loop in self.loops:
                for root in (nest.term, *nest.output.args[1:]):
                    emitter.hoist(root, points)
                start, stop = split_range(task, self.tasks if loop is self.parallel else 1, loop.steps)
                if loop.index == self.vector:
                    self._vector_loop(emitter, base, points[0], start, stop)
                else:
                    points = block_points(points, loop, nesting.enter_context(builder.loop(start, stop)))
        return Stage(builder, self.tasks)

    def _vector_loop(self, emitter: Emitter, base: Value, outer: Point, start: Value | int, stop: Value | int) -> None:
        """Emit the steps from `start` to `stop` of the innermost loop: full vectors, then any masked last one."""
        builder, loop = emitter.builder, self.loops[-1]
        full_steps = builder.const(loop.index.extent // loop.span)
        if loop.index.extent >= loop.span:
            with builder.loop(start, full_steps.intrinsic("smin", stop)) as step:
                self._update(emitter, base, block_points([outer], loop, step, clamp=False)[0], None)
        if loop.index.extent % loop.span:
            with builder.when((full_steps >= start) & (full_steps < stop)):
                (point,) = block_points([outer], loop, full_steps)
                self._update(emitter, base, point, unvisited_lanes(emitter, loop, point))

    def _update(self, emitter: Emitter, base: Value, point: Point, unvisited: Value | None) -> None:
        """Fold one vector of terms into the output at `base`.

        The loop's last vector may overlap the one before it, or reach past the end of the index. The mask `unvisited`
        is false in the lanes that do so, and their terms are left out. If the lanes go to consecutive elements of the
        output, one vector update serves them all. Otherwise the update is done lane by lane, because two lanes may go
        to the same element.
        """
        builder, nest, combine = emitter.builder, self.nest, OPS[expr.COMBINE[self.nest.op]].emit
        # This is `nest.output` with the type that the buffer has.
        output = expr.intern("load", nest.output.args, self.wide, nest.output.payload)
        terms = emitter.value(nest.term, point).to(self.wide)
        mask = memory.and_masks(emitter.mask(output, point), unvisited)
        if self._is_adjacent(self.vector):
            address = emitter.address(output, point, base)
            with ExitStack() as guard:
                # A scalar mask becomes a branch around the whole update.
                if mask and mask.lanes == 1:
                    guard.enter_context(builder.when(mask))
                    mask = None
                builder.store(address, combine(builder.load(address, self.wide, self.lanes, mask), terms), mask)
            return
        addresses = builder.element(base, emitter.offsets(output, point), self.wide)
        if mask:  # A masked term goes to a dummy element, which avoids a branch.
            builder.store(nowhere := builder.array(8), builder.const(0))
            addresses = mask.select(addresses, nowhere)
        for lane in range(emitter.active):
            address = addresses.lane(lane)
            builder.store(address, combine(builder.load(address, self.wide), terms.lane(lane)))
