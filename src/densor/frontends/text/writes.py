"""The steps that put a statement's terms into its target: all of it, a block of it, or scattered."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from densor.frontends.text.plan import Plan, at, axes_of
from densor.frontends.text.scope import Tensor
from densor.frontends.text.types import convert, promote
from densor.kernels.ir import expr
from densor.kernels.ir.affine import Affine, Index, volume
from densor.kernels.ir.comprehension import ARG_OPS, Comprehension
from densor.kernels.ir.expr import BOOL, Node
from densor.kernels.rewrites.composite import Folded, by_parts
from densor.kernels.rewrites.densify import densify

_BYTE = np.dtype("uint8")  # bools are reduced as these
_FOLD_IN = expr.COMBINE | {"logsumexp": "logaddexp"}


def retyped(plan: Plan, tensor: Tensor, dtype: np.dtype) -> Tensor:
    if tensor.dtype == dtype:
        return tensor
    axes = axes_of(tensor.shape)
    return plan.add(tensor.name, Comprehension.over(axes, convert(tensor.read(at(axes)), dtype)))


@dataclass
class Write:
    """`comp` is the statement as written, and `position` the value of an argmin's or argmax's index."""

    plan: Plan
    name: str
    comp: Comprehension
    position: Node | None
    old: Tensor | None
    resets: bool

    def block(self) -> Tensor:
        """A write whose subscripts are distinct indices, each perhaps over a part of its axis."""
        comp = self.comp
        subscripts = [subscript.affine or Affine() for subscript in comp.subscripts]
        inner = [subscript.indices[0] for subscript in subscripts]
        reduced = [index for index in comp.indices if index not in inner]
        part = self._dense(inner, reduced)
        if self.old is None or (self.resets and part.shape == comp.shape):
            return part
        axes = axes_of(comp.shape, [index.name for index in inner])
        shifted = [expr.affine(Affine.of(axis) - s.const) for axis, s in zip(axes, subscripts, strict=True)]
        return self._update(axes, part.read(shifted), expr.in_range(shifted, part.shape))

    def scatter(self) -> Tensor:
        comp, axes = self.comp, axes_of(self.comp.shape)

        def fold(op: str, term: Node) -> Folded:
            part = self._add(self._densified(replace(comp, op=op, term=term)))
            return Folded(part.read(comp.subscripts), part.read(at(axes)))

        value = by_parts(comp.op, self._numeric_term(), self.position, fold)
        value = convert(value, comp.dtype)
        if self.old is None:
            whole = value.op == "read"
            return self.plan.tensors[value.slot] if whole else self._add(Comprehension.over(axes, value))
        return self._update(axes, value, self._touched(axes) if self.resets else expr.TRUE)

    def _add(self, comp: Comprehension) -> Tensor:
        return self.plan.add(self.name, comp)

    def _numeric_term(self) -> Node:
        term = self.comp.term
        return expr.cast(term, _BYTE) if term.dtype == BOOL else term

    def _dense(self, axes: Sequence[Index], reduced: Sequence[Index]) -> Tensor:
        comp = self.comp
        if not reduced:
            return self._add(Comprehension.over(axes, comp.term))
        part = self._add(Comprehension.over(axes, self._numeric_term(), comp.op, reduced))
        if comp.op in ARG_OPS and self.position and self.position.bounds[0] and volume(reduced):
            part = self._add(Comprehension.over(axes, part.read(at(axes)) + self.position.bounds[0]))
        return retyped(self.plan, part, comp.dtype)

    def _densified(self, comp: Comprehension) -> Comprehension:
        """`comp` as a dense reduction where that is cheap, with the index ids that a plan's steps have."""
        dense = densify(comp, comp.next_id)
        spanning = dict(zip(dense.plain_axes, range(len(dense.shape)), strict=True))
        fresh = [
            index._replace(id=spanning[index]) if index in spanning else self.plan.index(index.extent, index.name)
            for index in dense.indices
        ]
        return dense.substitute(dict(zip(dense.indices, at(fresh), strict=True)), fresh)

    def _touched(self, axes: Sequence[Index]) -> Node:
        """Where a scatter with `!` resets: the elements that its subscripts could reach on any data."""
        comp = self.comp
        exact = [n for n, sub in enumerate(comp.subscripts) if sub.affine is not None]
        subscripts = tuple(comp.subscripts[n] for n in exact)
        indices = tuple(sorted({index for subscript in subscripts for index in subscript.free}))
        marks = Comprehension("max", tuple(comp.shape[n] for n in exact), subscripts, indices, expr.const(1, _BYTE))
        if marks.is_dense:
            return expr.TRUE
        return self._add(self._densified(marks)).read([expr.affine(axes[n]) for n in exact]) > 0

    def _update(self, axes: Sequence[Index], value: Node, covered: Node) -> Tensor:
        assert self.old is not None
        dtype = promote(self.old.dtype, value.dtype)
        present, value = convert(self.old.read(at(axes)), dtype), convert(value, dtype)
        if not self.resets:
            op = _FOLD_IN[self.comp.op]
            value = expr.apply({"max": "or", "min": "and"}[op] if dtype == BOOL else op, present, value)
        return self._add(Comprehension.over(axes, expr.select(covered, value, present)))
