"""Batching: one more index, on the output's first axis and on each batched operand's own."""

from collections.abc import Sequence

from densor.kernels.ir import expr
from densor.kernels.ir.affine import Index
from densor.kernels.ir.comprehension import Comprehension
from densor.kernels.ir.expr import Node


def batch(comp: Comprehension, size: int, axes: Sequence[int | None]) -> Comprehension:
    """`comp` for a batch of `size`; `axes` gives each operand's batch axis, or None if it has none."""
    index = Index(comp.next_id, size, "batch")
    position = expr.affine(index)

    def widen(node: Node) -> Node:
        slot, shape = node.slot, node.shape
        axis = axes[slot]
        if axis is None:
            return node
        subscripts = (*node.args[:axis], position, *node.args[axis:])
        return expr.read(slot, (*shape[:axis], size, *shape[axis:]), node.dtype, subscripts)

    comp = comp.map_reads(widen)
    return Comprehension(comp.op, (size, *comp.shape), (position, *comp.subscripts), (index, *comp.indices), comp.term)
