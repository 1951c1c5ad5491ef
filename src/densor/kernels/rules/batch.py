"""Batching, which is the rule for `jax.vmap`.

A batch is one more index. It is the subscript of a new first axis of the output, and of the batch axis of each operand
that has one. So a batched kernel is still a single kernel, and no operand is broadcast or transposed.
"""

from collections.abc import Sequence

from densor.kernels.ir import expr
from densor.kernels.ir.affine import Index
from densor.kernels.ir.comprehension import Comprehension
from densor.kernels.ir.expr import Node


def batch(comp: Comprehension, size: int, axes: Sequence[int | None]) -> Comprehension:
    """Return `comp` for a batch of `size`. `axes` gives each operand's batch axis, or None if it has none."""
    index = Index(comp.next_id, size, "batch")
    position = expr.affine(index)

    def batched_read(node: Node) -> Node:
        if (axis := axes[node.slot]) is None:
            return node
        subscripts = (*node.args[:axis], position, *node.args[axis:])
        return expr.read(node.slot, (*node.shape[:axis], size, *node.shape[axis:]), node.dtype, subscripts)

    comp = comp.map_reads(batched_read)
    return Comprehension(comp.op, (size, *comp.shape), (position, *comp.subscripts), (index, *comp.indices), comp.term)
