"""The schedule of a dense nest on the CPU, which says how its loops are ordered, blocked and split among threads.

Every schedule has the same structure, which is that of a blocked matrix product:

    for each tile of the output              in parallel; a split reduction also runs its parts in parallel
      for each chunk of the reduction
        fill the panel
        for each register block of the tile
          for each step of the chunk         the block's accumulators stay in registers
            fold one vector of terms into each accumulator

- The *free* indices span the output, and the *reduced* indices are the others. A *step* is one iteration of a loop.
- A *register block* is the group of vectors of terms that one step of the innermost loop computes.
- A *tile* is a row of register blocks along one free index, the *tiled* index. All of its blocks finish one chunk
  before any starts the next, so that they reuse that chunk's data from the cache.
- A *chunk* is a run of at most 128 steps of the reduced indices.
- The *panel* is a buffer for the costly subexpressions that do not depend on the tiled index. They are computed once
  for each chunk, and read by every block of the tile. This generalises the packing of an operand in BLAS.

If a block's length does not divide the extent of an index, the last block is moved back so that it overlaps the one
before. For example, blocks of 4 values over an index of extent 10 start at 0, 4 and 6. Along a free index, that only
computes some outputs twice. Along a reduced index, the repeated lanes are masked, so that no term counts twice.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from densor._common.printing import counted
from densor.kernels.backends.codegen.emitter import Emitter, Point, Position
from densor.kernels.backends.codegen.nest import LoopNest, offset_of
from densor.kernels.ir.affine import Index
from densor.kernels.ir.expr import BOOL, Node
from densor.llvm.memory import MAX_SHUFFLED_STRIDE
from densor.llvm.values import Value

# These three numbers were chosen by hand, not measured. Each weighs an overhead against what it can save.
TASK_COST = 200_000  # the least work, in vector instructions, that repays starting a task on another thread
MAX_TASKS = 64  # the most tasks in one parallel loop
# To *trim* a loop is to skip the steps at its ends whose terms are negligible. Shorter loops than this are not trimmed.
MIN_TRIMMED_STEPS = 16


@dataclass(frozen=True)
class Loop:
    """A loop over an index, each step of which covers `block` vectors of `lanes` values each."""

    index: Index
    block: int = 1
    lanes: int = 1

    @property
    def span(self) -> int:
        """The number of values of the index that one step covers."""
        return self.block * self.lanes

    @property
    def steps(self) -> int:
        return -(-self.index.extent // self.span)

    @property
    def overlaps(self) -> bool:
        """Whether the last step repeats some values of the step before."""
        return self.steps > 1 and self.index.extent % self.span > 0


def count_steps(loops: Sequence[Loop]) -> int:
    return math.prod(loop.steps for loop in loops)


@dataclass(frozen=True)
class Schedule:
    """The choices that the scheduler makes for one nest."""

    vector: Index  # the vectorised index, which may be free or reduced
    lanes: int
    free: tuple[Loop, ...]  # the loops over the output; the last is over the tiled index
    outer: tuple[Loop, ...] = ()  # the reduced loops that are outside a chunk
    inner: tuple[Loop, ...] = ()  # the reduced loops that are inside a chunk; the first is cut into chunks
    chunk: int = 1  # the steps of the first inner loop in one chunk
    panel: tuple[Node, ...] = ()  # the subexpressions that the panel holds
    streams: bool = False  # whether tiles should stay long, since they read memory in order or reuse a panel
    trims: bool = False  # whether steps whose terms underflow are skipped at the ends of each chunk
    fissioned: tuple[Node, ...] = ()  # subexpressions that get a loop of their own over each chunk (loop fission)
    tile_blocks: int = 1  # the register blocks in one tile
    splits: int = 1  # the parts that the reduction is split into, to give the threads more tasks
    cost: float = 0  # the estimated total, in vector instructions

    @property
    def blocks(self) -> dict[Index, int]:
        """The size of the register block along each index, with sizes of 1 left out."""
        return {loop.index: loop.block for loop in (*self.free, *self.inner) if loop.block > 1}

    @property
    def inner_chunks(self) -> int:
        """The number of chunks that the first inner loop is cut into."""
        return -(-self.inner[0].steps // self.chunk) if self.inner else 1

    @property
    def chunk_steps(self) -> int:
        """The iterations of the innermost loop in a full chunk."""
        return self.chunk * count_steps(self.inner[1:])

    @property
    def num_chunks(self) -> int:
        """The number of chunks in the whole reduction."""
        return count_steps(self.outer) * self.inner_chunks

    @property
    def tiles_per_row(self) -> int:
        """The number of tiles along the tiled index."""
        return -(-self.free[-1].steps // self.tile_blocks)

    @property
    def num_tiles(self) -> int:
        return count_steps(self.free[:-1]) * self.tiles_per_row

    @property
    def tasks(self) -> int:
        return min(tasks_for(self.cost), self.num_tiles * self.splits)

    def describe(self) -> list[str]:
        """Return the lines that `explain` shows."""

        def names(loops: Sequence[Loop]) -> str:
            return ", ".join(loop.index.name for loop in loops)

        block = " x ".join(f"{count} of {index.name}" for index, count in self.blocks.items())
        lines = [f"vectors of {self.lanes} along {self.vector.name}; register block of {block or 1}"]
        if self.inner:
            lines.append(f"reduces {names(self.outer + self.inner)} in chunks of {self.chunk_steps} steps")
        panel = f", reusing a panel of {len(self.panel)} precomputed values a step" if self.panel else ""
        lines.append(f"cache tile of {counted(self.tile_blocks, 'block')} along {self.free[-1].index.name}{panel}")
        parallel = [names([loop for loop in self.free if loop.steps > 1])] if self.num_tiles > 1 else []
        if self.splits > 1:
            parallel.append(f"{self.splits} parts of the reduction")
        return [*lines, describe_tasks(self.tasks, " and ".join(parallel))]


def describe_tasks(tasks: int, over: str) -> str:
    """Return the line of `explain` that says how the work is split among threads."""
    return f"threads run {tasks} tasks over {over}" if tasks > 1 else "one thread"


def tasks_for(cost: float) -> int:
    """Return the number of tasks for work of this cost. It is a power of two, to suit the usual core counts."""
    return min(1 << max(int(cost // TASK_COST).bit_length() - 1, 0), MAX_TASKS)


def interleaved_loop(nest: LoopNest, plan: Schedule) -> Loop | None:
    """Return the loop over a short last axis of the output if the stores can be interleaved, or else None.

    An example is an output of shape (n, 3) that is vectorised along its first axis. If one register block holds all 3
    columns, shuffles can interleave its three vectors, and whole-vector stores replace a store for each lane.
    """
    offset = offset_of(nest.output)
    stride = offset.coefficient(plan.vector)
    if not 1 < stride <= 2 * MAX_SHUFFLED_STRIDE or plan.vector.extent < plan.lanes:
        return None
    last_axes = (loop for loop in plan.free if offset.coefficient(loop.index) == 1)
    return next((loop for loop in last_axes if loop.block == loop.index.extent == stride), None)


def block_points(points: Sequence[Point], loop: Loop, step: Value, clamp: bool = True) -> list[Point]:
    """Return a copy of each of `points` for each vector in step `step` of `loop`, with the loop's index set.

    A point maps indices to their values. With `clamp`, a last step that would run past the end of the index is moved
    back to overlap the step before.
    """
    base = step * loop.span
    base = base.intrinsic("smin", loop.index.extent - loop.span) if loop.overlaps and clamp else base
    return [{**point, loop.index: Position(base, n * loop.lanes)} for point in points for n in range(loop.block)]


def unvisited_lanes(emitter: Emitter, loop: Loop, point: Point) -> Value | None:
    """Return the mask of the lanes whose values no earlier step has covered, or None if no lane needs masking.

    `point` is a vector in the last step of the vectorised loop, which may overlap the step before. Lanes beyond the
    index's extent are masked too.
    """
    if not loop.overlaps:
        return emitter.active_mask
    repeated = loop.steps * loop.span - loop.index.extent - point[loop.index].offset
    if repeated <= 0:
        return None
    return emitter.builder.vector([lane >= repeated for lane in range(loop.lanes)], BOOL)
