"""How a nest is laid over a grid. Every schedule has one shape:

    for each block                 a box of the free indices, and perhaps a share of the rounds
      for each round               a box of the reduced indices
        fill the tiles             all threads copy to shared memory what several of them will read
        for each group of steps    a thread's terms for all its outputs, which are in registers
      merge the threads that divide a reduced index
      write the outputs, or a share's states; a scatter folds them into memory atomically

A block that would reach past the end of a free index starts earlier, and leaves alone what it repeats.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from densor.kernels.backends.cuda.tiles import Tile
from densor.kernels.ir.affine import Index


@dataclass(frozen=True)
class Axis:
    """An index in a box: `threads` divide it, each holds `registers` values at once, and does so `passes` times."""

    index: Index
    threads: int = 1
    registers: int = 1
    passes: int = 1

    @property
    def span(self) -> int:
        return self.threads * self.registers * self.passes

    @property
    def boxes(self) -> int:
        return -(-self.index.extent // self.span)

    @property
    def is_ragged(self) -> bool:
        return self.index.extent % self.span > 0


def count_boxes(axes: Sequence[Axis]) -> int:
    return math.prod(axis.boxes for axis in axes)


def count_registers(axes: Sequence[Axis]) -> int:
    return math.prod(axis.registers for axis in axes)


@dataclass(frozen=True)
class Schedule:
    """Only the last reduced axis may have threads, or registers that do not hold all of it."""

    lane: Index  # neighbouring threads take neighbouring values of this
    free: tuple[Axis, ...]
    reduced: tuple[Axis, ...] = ()
    tiles: tuple[Tile, ...] = ()
    splits: int = 1

    @cached_property
    def threaded(self) -> list[Axis]:
        """The axes in the order of a thread's digits, the lane last."""
        return sorted((*self.reduced, *self.free), key=lambda axis: axis.index == self.lane)

    @property
    def threads(self) -> int:
        return math.prod(axis.threads for axis in self.threaded)

    @property
    def blocks(self) -> int:
        return count_boxes(self.free) * self.splits

    @property
    def rounds(self) -> int:
        return count_boxes(self.reduced)

    def describe(self) -> list[str]:
        def counted(field: str, axes: Sequence[Axis]) -> str:
            return " x ".join(f"{n} of {a.index.name}" for a in axes if (n := getattr(a, field)) > 1) or "1"

        lines = [
            f"launches {self.blocks} blocks of {self.threads} threads: {counted('threads', self.threaded)}",
            f"outputs for each thread: {counted('registers', self.free)}",
        ]
        if self.reduced:
            parts = f", split among {self.splits} blocks" * (self.splits > 1)
            lines.append(f"reduces in {self.rounds} rounds of {counted('span', self.reduced)}{parts}")
        if self.tiles:
            sizes = ", ".join(" x ".join(str(side.length) for side in tile.sides) for tile in self.tiles)
            lines.append(f"tiles in shared memory: {sizes}")
        return lines
