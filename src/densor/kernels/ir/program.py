"""Programs: comprehensions that run in order over numbered buffers. Every front end produces one.

A *buffer* is an array that is written once, and its *slot* is its number. A buffer is either an input or the result of
a *step*, which is a comprehension (see `comprehension.py`) that reads earlier buffers by their slots. This program sums
the rows of a matrix:

    program = Program("row_sums")
    x = program.add_input("x", (3, 5), F32)
    (i,), j = axes_of([3]), program.new_index(5, "j")
    program.outputs.append(program.add_step("y", Comprehension.over([i], x.at([i, j]), "sum", [j])))

An index that one step reduces over must not appear in any other step. The reason is that fusion substitutes one step
into another, and the inner step's reduction would then capture the outer step's uses of that index. To obey this rule,
take the indices of a step's output axes from `axes_of`, and every other index from `Program.new_index`.
"""

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from densor.kernels.ir import expr
from densor.kernels.ir.affine import Index
from densor.kernels.ir.comprehension import Comprehension
from densor.kernels.ir.expr import Node

MAX_RANK = 32  # A step's output has at most this many axes. The index ids below it are reserved for those axes.


class Buffer(NamedTuple):
    """The description of one array of a program. The name appears only in reports, and need not be unique."""

    name: str
    slot: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def read(self, subscripts: Sequence[Node]) -> Node:
        """Return the element at `subscripts`, which are integer expressions."""
        return expr.read(self.slot, self.shape, self.dtype, subscripts)

    def at(self, indices: Sequence[Index]) -> Node:
        """Return the element whose subscripts are `indices` themselves."""
        return self.read([expr.affine(index) for index in indices])


class Program:
    """A sequence of steps over buffers, which a front end builds up and then leaves unchanged.

    Attributes:
        name: The name of the user's function.
        buffers: Every buffer, in the order of their slots.
        steps: The comprehension that computes each slot that is not an input, in the order of execution.
        outputs: The buffers that the user asked for.
        diagnostics: Further buffers that are computed and returned, such as the least and greatest value of a subscript
            whose range is checked at run time. Fusion ignores them when it chooses which steps to inline.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.buffers: list[Buffer] = []
        self.steps: dict[int, Comprehension] = {}
        self.outputs: list[Buffer] = []
        self.diagnostics: list[Buffer] = []
        self.index_ids = itertools.count(MAX_RANK)  # the ids that no index of this program has yet

    @property
    def inputs(self) -> list[Buffer]:
        """The buffers that the caller supplies, in the order in which they were added."""
        return [buffer for buffer in self.buffers if buffer.slot not in self.steps]

    def add_input(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> Buffer:
        """Append a buffer and return it. It is an input, unless `add_step` has just recorded a step for its slot."""
        self.buffers.append(Buffer(name, len(self.buffers), shape, dtype))
        return self.buffers[-1]

    def add_step(self, name: str, comp: Comprehension) -> Buffer:
        """Append a step, and return the buffer that holds its result."""
        self.steps[len(self.buffers)] = comp
        return self.add_input(name, comp.result_shape, comp.dtype)

    def new_index(self, extent: int, name: str) -> Index:
        """Return an index that differs from every other index of this program."""
        return Index(next(self.index_ids), extent, name)

    def step_name(self, slot: int) -> str:
        """Return the name under which a profiler shows the step that computes `slot`."""
        return f"{self.name}_{self.buffers[slot].name}"


def live_steps(steps: dict[int, Comprehension], outputs: Collection[int]) -> dict[int, Comprehension]:
    """Return the steps that the slots `outputs` depend on. This is dead code elimination."""
    needed = set(outputs)
    for slot in reversed(steps):
        if slot in needed:
            needed.update(read.slot for read in steps[slot].reads)
    return {slot: comp for slot, comp in steps.items() if slot in needed}
