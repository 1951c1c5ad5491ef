"""Batching, which is the rule for `jax.vmap`.

A comprehension computes `out[subscripts] op= term` in a nest of loops, whose variables are called indices. Batching
adds one more loop. Its index subscripts a new first axis of the output, and the batch axis of each operand that has
one:

    y[i] += a[i, j] * x[j]    becomes    y[b, i] += a[i, j] * x[j, b]    if only x is batched, along its last axis

So a batched kernel is still a single kernel, and no operand is broadcast or transposed.
"""

from collections.abc import Sequence

from densor.kernels.ir import expr
from densor.kernels.ir.affine import Index
from densor.kernels.ir.comprehension import Comprehension
from densor.kernels.ir.expr import Node


def batch(comp: Comprehension, size: int, axes: Sequence[int | None]) -> Comprehension:
    """Return `comp` mapped over a batch of length `size`. `axes` gives each operand's batch axis, or None."""
    index = Index(comp.next_id, size, "batch")
    subscript = expr.affine(index)

    def batched_read(node: Node) -> Node:
        if (axis := axes[node.slot]) is None:
            return node
        subscripts = (*node.args[:axis], subscript, *node.args[axis:])
        return expr.read(node.slot, (*node.shape[:axis], size, *node.shape[axis:]), node.dtype, subscripts)

    comp = comp.map_reads(batched_read)
    return Comprehension(comp.op, (size, *comp.shape), (subscript, *comp.subscripts), (index, *comp.indices), comp.term)
