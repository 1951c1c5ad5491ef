"""A comprehension in the form that loops are made from: flat addresses, and as few indices as possible.

This adds three operations to the IR. `load(affine offset, dynamic offset, mask)` reads the operand whose
`(slot, size)` it holds, `fma` is the processor's, and `weight` is a quick `exp` that gives 0 for NaN.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from densor.kernels.ir import expr
from densor.kernels.ir.affine import Affine, Index, volume
from densor.kernels.ir.comprehension import ARG_OPS, Comprehension
from densor.kernels.ir.expr import Node
from densor.kernels.ir.graph import postorder
from densor.kernels.ir.rewrite import conjuncts, rewrite, substitute, walk

_UNROLLED_TERMS, _UNROLLED_NODES = 16, 400  # limits for writing a reduction out term by term
_SPILLED_BYTES = 1 << 19
_MAX_GUARDS = 8
OUTPUT = -1  # the slot in the output's address
NO_INDEX = Index(-1, 1, "nothing")


@dataclass(frozen=True)
class Nest:
    """`free` indices span output axes, and `output` is a `load` of the element that a term goes to."""

    op: str
    free: tuple[Index, ...]
    reduced: tuple[Index, ...]
    term: Node
    output: Node

    @property
    def indices(self) -> tuple[Index, ...]:
        return (*self.free, *self.reduced)

    @cached_property
    def nodes(self) -> list[Node]:
        return walk(self.term, *self.output.args)

    @cached_property
    def loads(self) -> list[Node]:
        return [node for node in self.nodes if node.op == "load"]

    @cached_property
    def guards(self) -> list[Affine]:
        """Some values that are at least 0 wherever the term is not the identity."""
        found, term = [], self.term
        while self.op not in ARG_OPS and term.op == "select" and term.args[2] is expr.identity(self.op, term.dtype):
            found += [part.form for part in conjuncts(term.args[0]) if part.op == "nonneg"]
            term = term.args[1]
        return [guard for guard in found if max(map(abs, guard.bounds())) < 1 << 60][:_MAX_GUARDS]

    @cached_property
    def factors(self) -> list[Node]:
        """If this sums a product with an exponential in it: that, and then the other factors."""
        term = self.term
        while term.op == "select" and term.args[2].equals(0):
            term = term.args[1]
        scaled: set[Node] = set()
        for node in (nodes := postorder([term], lambda node: node.args if node.op == "mul" else ())):
            if (node.op in ("exp", "weight") and not scaled) or (node.op == "mul" and not scaled.isdisjoint(node.args)):
                scaled.add(node)
        others = [
            arg for node in nodes if node in scaled and node.op == "mul" for arg in node.args if arg not in scaled
        ]
        return [next(node for node in nodes if node in scaled), *others] if scaled and self.op == "sum" else []

    def lanes(self, vector_bytes: int) -> int:
        sizes = [node.dtype.itemsize for node in self.nodes if node.dtype.kind == "f" and node.op != "const"]
        # Any value may need a place in memory, so an enormous term gets narrower vectors.
        affordable = 1 << (_SPILLED_BYTES // len(self.nodes)).bit_length() >> 1
        return max(min(vector_bytes, affordable) // max(4, self.term.dtype.itemsize, *sizes), 1)


def offset_of(load: Node) -> Affine:
    return load.args[0].affine or Affine()


def stride_bytes(access: Node, index: Index) -> float:
    if index in access.args[1].free:
        return math.inf
    return abs(offset_of(access).coefficient(index)) * access.dtype.itemsize


def by_stride(nest: Nest, indices: Sequence[Index]) -> list[Index]:
    """`indices` in the order that walks memory best, outermost first."""
    accesses = [nest.output, *nest.loads[:64]]

    def distance(index: Index) -> float:
        return sum(math.log2(1 + min(stride_bytes(a, index), 1 << 30)) * a.size**0.5 for a in accesses)

    return sorted(indices, key=distance, reverse=True)


def is_product(node: Node) -> bool:
    return node.op == "mul" and node.dtype.kind == "f"


def _contract(node: Node) -> Node:
    """Fuse by structure alone, so that a derivative kernel rounds a term as its function did.

    A difference is left alone: `term - max` must be exactly 0 for the greatest term.
    """
    for product, addend in itertools.permutations(node.args) if node.op == "add" else ():
        if is_product(product):
            return expr.apply("fma", *product.args, addend)
    return expr.apply("weight", node.args[0] - node.args[1]) if node.op == "share" else node


def _unroll(node: Node) -> Node:
    """A short nested reduction, term by term, with the roundings that its loop would have."""
    if node.op != "reduce":
        return node
    op, indices, term = node.reduction, node.indices, node.args[0]
    if volume(indices) > _UNROLLED_TERMS or volume(indices) * len(walk(term)) > _UNROLLED_NODES:
        return node
    total = None
    for point in itertools.product(*(range(index.extent) for index in indices)):
        values = {index: expr.affine(at) for index, at in zip(indices, point, strict=True)}
        each = expr.cast(substitute(term, values), term.dtype)
        if total and op == "sum" and is_product(term):
            total = expr.apply("fma", *each.args, total)
        else:
            total = expr.apply(expr.COMBINE[op], total, each) if total else each
    assert total is not None
    return total


def _load(slot: int, shape: Sequence[int], dtype: np.dtype, subscripts: Sequence[Node]) -> Node:
    size = math.prod(shape)
    counter = expr.I32 if size < 1 << 31 else expr.I64  # an offset may wrap, but only where it is masked
    offset, dynamic = Affine(), None
    for axis, subscript in enumerate(subscripts):
        stride = math.prod(shape[axis + 1 :])
        if subscript.affine is not None:
            offset += subscript.affine * stride
        else:
            part = expr.cast(subscript, counter) * stride
            dynamic = dynamic + part if dynamic else part
    args = (expr.affine(offset), dynamic or expr.const(0, counter), expr.in_range(subscripts, shape))
    return expr.intern("load", args, dtype, expr.Payload(slot=slot, size=size))


def load_at(slot: int, size: int, dtype: np.dtype, offset: Affine) -> Node:
    """A load from a flat buffer, at an offset that is always in range."""
    return expr.intern(
        "load", (expr.affine(offset), expr.const(0, expr.I64), expr.TRUE), dtype, expr.Payload(slot=slot, size=size)
    )


def _flatten(node: Node) -> Node:
    if node.op != "read":
        return node
    load = _load(node.slot, node.shape, node.dtype, node.args)
    return load if load.size and load.args[2] is not expr.FALSE else expr.const(0, node.dtype)


def _substituted(nest: Nest, values: dict[Index, Node], free: Sequence[Index], reduced: Sequence[Index]) -> Nest:
    term = expr.cast(substitute(nest.term, values), nest.term.dtype)
    return replace(nest, free=tuple(free), reduced=tuple(reduced), term=term, output=substitute(nest.output, values))


def _merge_pair(nest: Nest) -> Nest | None:
    """Make one index of two that always appear as `outer * extent + inner`."""
    leaves = [node.form for node in nest.nodes if node.op in ("affine", "nonneg")]
    for outer, inner in itertools.chain(*(itertools.permutations(kind, 2) for kind in (nest.free, nest.reduced))):
        if all(leaf.coefficient(outer) == leaf.coefficient(inner) * inner.extent for leaf in leaves):
            both = Index(inner.id, outer.extent * inner.extent, f"{outer.name}*{inner.name}")
            kinds = [[both if i == inner else i for i in kind if i != outer] for kind in (nest.free, nest.reduced)]
            return _substituted(nest, {outer: expr.affine(0), inner: expr.affine(both)}, *kinds)
    return None


def nest_of(comp: Comprehension) -> Nest:
    term, reduced = comp.term, comp.reduced
    if comp.is_dense and comp.op in expr.COMBINE and volume(reduced) <= _UNROLLED_TERMS <= comp.size:
        term, reduced = expr.reduce(comp.op, reduced, term), ()
    roots = [term, *comp.subscripts]
    for rule in (_contract, _unroll, _flatten):
        roots = rewrite(roots, rule)
    nest = Nest(comp.op, comp.axes, reduced, roots[0], _load(OUTPUT, comp.shape, comp.dtype, roots[1:]))
    # A reduction keeps one index, so that it stays one.
    single = {index for index in nest.indices if index.extent == 1}.difference(reduced[:1] * (volume(reduced) == 1))
    kinds = [[index for index in kind if index not in single] for kind in (nest.free, nest.reduced)]
    nest = _substituted(nest, dict.fromkeys(single, expr.affine(0)), *kinds)
    while merged := _merge_pair(nest):
        nest = merged
    return nest
