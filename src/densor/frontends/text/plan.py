"""A plan: the comprehensions that a definition comes to for given arguments, in order."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from densor.frontends.text.bounds import Gather
from densor.frontends.text.ranges import Range
from densor.frontends.text.scope import MAX_INDICES, Tensor
from densor.frontends.text.syntax import Statement
from densor.kernels.ir import expr
from densor.kernels.ir.affine import Index
from densor.kernels.ir.comprehension import Comprehension


class Check(NamedTuple):
    """A gather, and the slots that hold the least and the greatest value of its subscript."""

    gather: Gather
    least: int
    greatest: int


class Summary(NamedTuple):
    """What a statement came to, for `explain`."""

    statement: Statement
    ranges: dict[str, Range]
    result: Tensor
    slots: range


@dataclass
class Plan:
    """The parameters fill the first slots, and each step the next one."""

    tensors: list[Tensor]
    steps: dict[int, Comprehension] = field(default_factory=dict)
    results: list[Tensor] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    summaries: list[Summary] = field(default_factory=list)
    _ids: "itertools.count[int]" = field(default_factory=lambda: itertools.count(MAX_INDICES))

    def add(self, name: str, comp: Comprehension) -> Tensor:
        tensor = Tensor(name, len(self.tensors), comp.shape, comp.dtype)
        self.tensors.append(tensor)
        self.steps[tensor.slot] = comp
        return tensor

    def index(self, extent: int, name: str) -> Index:
        """A new index. Those that span axes are numbered by axis instead, so a reduced one is never captured."""
        return Index(next(self._ids), extent, name)


def axes_of(shape: Sequence[int], names: Sequence[str | None] = ()) -> list[Index]:
    pairs = itertools.zip_longest(shape, names)
    return [Index(axis, extent, name or f"o{axis}") for axis, (extent, name) in enumerate(pairs)]


def at(axes: Sequence[Index]) -> list[expr.Node]:
    return [expr.affine(axis) for axis in axes]
