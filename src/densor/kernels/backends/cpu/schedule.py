"""The loops of a dense nest.

Every schedule has one shape:

    for each unit                  blocks of the free indices, and perhaps a share of the rounds: the threads' work
      for each round               the outer reduced indices, and the chunks of one more
        fill the panel             costly values that do not depend on the sweep index
        for each block of a sweep  a stretch of one free index, which reuses the panel and the cache
          for each step of a chunk the inner reduced indices; the block's accumulators are in registers

Nothing here depends on the number of threads, so neither do the results.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from densor.kernels.backends.codegen.nest import Nest, offset_of
from densor.kernels.ir.affine import Index
from densor.kernels.ir.expr import Node
from densor.llvm.memory import MAX_SHUFFLED_STRIDE

TASK_COST = 200_000  # less work than this is not worth a thread
MAX_TASKS = 64
TRIMMED_STEPS = 16  # a shorter loop would not repay the look at its ends


@dataclass(frozen=True)
class Loop:
    """An index taken `block` registers of `lanes` values at a time. The last step overlaps the one before."""

    index: Index
    block: int = 1
    lanes: int = 1

    @property
    def span(self) -> int:
        return self.block * self.lanes

    @property
    def steps(self) -> int:
        return -(-self.index.extent // self.span)

    @property
    def overlaps(self) -> bool:
        return self.steps > 1 and self.index.extent % self.span > 0


def count_steps(loops: Sequence[Loop]) -> int:
    return math.prod(loop.steps for loop in loops)


@dataclass(frozen=True)
class Schedule:
    vector: Index
    lanes: int
    free: tuple[Loop, ...]  # the last one is swept
    outer: tuple[Loop, ...] = ()  # reduced, one step in each round
    inner: tuple[Loop, ...] = ()  # reduced, within a chunk; the first one is cut into chunks
    chunk: int = 1
    panel: tuple[Node, ...] = ()
    streams: bool = False  # whether long sweeps save trips to memory
    trims: bool = False  # whether steps whose terms underflow are skipped at the ends of each chunk
    staged: tuple[Node, ...] = ()  # computed by loops of their own, for each block
    sweep: int = 1
    splits: int = 1
    cost: float = 0

    @property
    def blocks(self) -> dict[Index, int]:
        return {loop.index: loop.block for loop in (*self.free, *self.inner) if loop.block > 1}

    @property
    def chunks(self) -> int:
        return -(-self.inner[0].steps // self.chunk) if self.inner else 1

    @property
    def chunk_steps(self) -> int:
        return self.chunk * count_steps(self.inner[1:])

    @property
    def rounds(self) -> int:
        return count_steps(self.outer) * self.chunks

    @property
    def sweeps(self) -> int:
        return -(-self.free[-1].steps // self.sweep)

    @property
    def units(self) -> int:
        return count_steps(self.free[:-1]) * self.sweeps

    @property
    def tasks(self) -> int:
        return min(tasks_for(self.cost), self.units * self.splits)

    def describe(self) -> list[str]:
        def names(loops: Sequence[Loop]) -> str:
            return ", ".join(loop.index.name for loop in loops)

        block = " x ".join(f"{count} of {index.name}" for index, count in self.blocks.items())
        lines = [f"vectors of {self.lanes} along {self.vector.name}; register block of {block or 1}"]
        if self.inner:
            lines.append(f"reduces {names(self.outer + self.inner)} in chunks of {self.chunk_steps} steps")
        panel = f", reusing a panel of {len(self.panel)} precomputed values a step" if self.panel else ""
        lines.append(f"cache tile of {self.sweep} blocks along {self.free[-1].index.name}{panel}")
        shared = [names([loop for loop in self.free if loop.steps > 1])] * (self.units > 1)
        shared += [f"{self.splits} parts of the reduction"] * (self.splits > 1)
        return [
            *lines,
            f"threads share {self.tasks} tasks over {' and '.join(shared)}" if self.tasks > 1 else "one thread",
        ]


def tasks_for(cost: float) -> int:
    """A power of two, which any usual number of cores shares evenly."""
    return min(1 << max(int(cost // TASK_COST).bit_length() - 1, 0), MAX_TASKS)


def interleaved_loop(nest: Nest, plan: Schedule) -> Loop | None:
    """The short last axis of the output, if a block holds all of it and the vector runs along the one before."""
    offset = offset_of(nest.output)
    stride = offset.coefficient(plan.vector)
    whole = (
        loop for loop in plan.free if offset.coefficient(loop.index) == 1 and loop.block == loop.index.extent == stride
    )
    return next(whole, None) if 1 < stride <= 2 * MAX_SHUFFLED_STRIDE and plan.vector.extent >= plan.lanes else None
