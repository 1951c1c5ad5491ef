"""The comprehension: `out[subscripts] op= term` at every point of a box of indices."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from densor.kernels.ir import expr
from densor.kernels.ir.affine import Index, volume
from densor.kernels.ir.expr import Node
from densor.kernels.ir.rewrite import next_id, rewrite, substitute, walk

ARG_OPS = ("argmin", "argmax")


@dataclass(frozen=True, repr=False)
class Comprehension:
    """One array, computed from operands that its reads name by slot.

    The output starts from the identity of `op`, and a term whose subscripts are out of range is dropped.
    It is *dense* if its subscripts are distinct indices that span it, and otherwise a scatter. `op` is
    sum, prod, max or min; a dense one may also be logsumexp, argmin or argmax. With nothing to reduce, a
    dense comprehension is its term, and its `op` is sum. `name` says where it came from, for profilers, and is given
    when it is bound to the JAX primitive.
    """

    op: str
    shape: tuple[int, ...]
    subscripts: tuple[Node, ...]
    indices: tuple[Index, ...]
    term: Node
    name: str = ""

    @staticmethod
    def over(axes: Sequence[Index], term: Node, op: str = "sum", reduced: Sequence[Index] = ()) -> Comprehension:
        """The dense comprehension with the given output axes."""
        shape = tuple(axis.extent for axis in axes)
        subscripts = tuple(expr.affine(axis) for axis in axes)
        return Comprehension(op if reduced else "sum", shape, subscripts, (*axes, *reduced), term)

    @property
    def dtype(self) -> np.dtype:
        return expr.I32 if self.op in ARG_OPS else self.term.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def num_terms(self) -> int:
        return volume(self.indices)

    @cached_property
    def plain_axes(self) -> tuple[Index | None, ...]:
        """For each output axis, the index that alone spans it, if there is one."""
        found: list[Index | None] = []
        for subscript, extent in zip(self.subscripts, self.shape, strict=True):
            index = subscript.affine.plain if subscript.affine else None
            found.append(index if index and index.extent == extent and index not in found else None)
        return tuple(found)

    @property
    def is_dense(self) -> bool:
        return None not in self.plain_axes

    @property
    def is_pointwise(self) -> bool:
        return self.is_dense and not self.reduced

    @property
    def axes(self) -> tuple[Index, ...]:
        """The indices that span output axes, in the output's order."""
        return tuple(index for index in self.plain_axes if index)

    @cached_property
    def reduced(self) -> tuple[Index, ...]:
        return tuple(index for index in self.indices if index not in self.plain_axes)

    @cached_property
    def nodes(self) -> list[Node]:
        return walk(*self.subscripts, self.term)

    @cached_property
    def reads(self) -> list[Node]:
        return [node for node in self.nodes if node.op == "read"]

    @cached_property
    def next_id(self) -> int:
        return next_id([*self.subscripts, self.term], self.indices)

    def with_term(self, op: str, term: Node) -> Comprehension:
        """Another reduction over the same box into the same subscripts."""
        return Comprehension("sum" if self.is_pointwise else op, self.shape, self.subscripts, self.indices, term)

    def read_back(self, slot: int, dtype: np.dtype) -> Node:
        """The element of an array shaped like the output that each term goes to."""
        return expr.read(slot, self.shape, dtype, self.subscripts)

    def map_reads(self, rule: Callable[[Node], Node]) -> Comprehension:
        *subscripts, term = rewrite([*self.subscripts, self.term], lambda n: rule(n) if n.op == "read" else n)
        return Comprehension(self.op, self.shape, tuple(subscripts), self.indices, term)

    def substitute(self, values: Mapping[Index, Node], indices: Sequence[Index]) -> Comprehension:
        """A change of variables to the box `indices`."""
        subscripts = tuple(substitute(subscript, values) for subscript in self.subscripts)
        term = expr.cast(substitute(self.term, values), self.term.dtype)
        return Comprehension(self.op, self.shape, subscripts, tuple(indices), term)

    def compact(self) -> tuple[Comprehension, list[int]]:
        """The same with its slots numbered 0, 1, ..., and the slots that those were."""
        slots = list(dict.fromkeys(node.slot for node in self.reads))
        number = {slot: n for n, slot in enumerate(slots)}
        return self.map_reads(lambda n: expr.read(number[n.slot], n.shape, n.dtype, n.args)), slots

    def __repr__(self) -> str:
        return f"{self.op}({', '.join(f'{index.name}:{index.extent}' for index in self.indices)})"
