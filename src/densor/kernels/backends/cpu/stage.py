"""What the loop emitters share: the tasks of a stage, and the points of a register block."""

from collections.abc import Sequence
from typing import NamedTuple

from densor.kernels.backends.codegen.emit import Emitter, Point, Position
from densor.kernels.backends.cpu.schedule import Loop
from densor.kernels.ir.expr import BOOL, I64
from densor.llvm.builder import ARRAY_ALIGNMENT, Builder
from densor.llvm.values import Value

# The table of XLA's buffers, the number of a task, and heap memory that belongs to the calling thread.
PARAMETERS = f"ptr %buffers, i64 %task, ptr noalias align {ARRAY_ALIGNMENT} %workspace"


class Stage(NamedTuple):
    """The body of a function with `PARAMETERS`. All its tasks end before the next stage starts."""

    builder: Builder
    tasks: int


def task_number(builder: Builder) -> Value:
    return Value(builder, "%task", I64)


def spread(points: Sequence[Point], loop: Loop, step: Value, clamp: bool = True) -> list[Point]:
    """Each of `points`, with each register of one step of `loop`."""
    base = step * loop.span
    base = base.intrinsic("smin", loop.index.extent - loop.span) if loop.overlaps and clamp else base
    return [{**point, loop.index: Position(base, n * loop.lanes)} for point in points for n in range(loop.block)]


def fresh_lanes(emitter: Emitter, loop: Loop, point: Point) -> Value | None:
    """In the last step of a vector loop, the lanes of `point` that no earlier step has covered."""
    if not loop.overlaps:
        return emitter.active_mask
    repeated = loop.steps * loop.span - loop.index.extent - point[loop.index].shift
    if repeated <= 0:
        return None
    return emitter.builder.vector([lane >= repeated for lane in range(loop.lanes)], BOOL)
