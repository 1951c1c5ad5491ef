"""Lowering a comprehension to a loop nest, which is the form that the code generators work on.

A comprehension is `out[subscripts] op= term`, where the *term* is a scalar expression of the loop indices. Lowering
fuses multiply-adds, unrolls short reductions, and replaces the subscripts of each read by one flat offset. It then
removes indices of extent 1, and merges two indices into one where they always appear as `outer * inner.extent + inner`,
so that the loops are few and long.

A nest uses four operations that the IR does not otherwise have:

- `load` reads an operand as a flat buffer. Its first two arguments add up to the offset: one is affine in the indices,
  like `3*i + j + 1`, and the other is any expression. The third is a mask that is true where the subscripts are in
  range.
- `fma` is a fused multiply-add.
- `weight` is a quick `exp` for the weights `exp(term - out)` of a logsumexp. It gives 0 for a NaN argument.
- `quick_exp` is a GPU's own exponential, with the error of one more rounding of its argument. See `with_quick_exp`.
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
from densor.kernels.ir.traversal import conjuncts, rewrite, substitute, walk

# These four limits are heuristic, not measured. A nested reduction (a `reduce` node inside the term) is unrolled if it
# has at most `_UNROLLED_TERMS` terms, with at most `_UNROLLED_NODES` nodes in all. Higher limits save more loop
# overhead, but compile more slowly.
_UNROLLED_TERMS, _UNROLLED_NODES = 16, 400
# In the worst case, LLVM spills one vector to memory for each node of the term. `LoopNest.lanes` uses fewer lanes if
# those vectors would take more than this many bytes.
_SPILLED_BYTES = 1 << 19
_MAX_GUARDS = 8  # the most conditions in `LoopNest.guards`, since each adds code before the loops that it shortens
OUTPUT = -1  # the slot (operand number) of the `load` node that stands for the output
NO_INDEX = Index(-1, 1, "nothing")  # a placeholder index, for when there is none to vectorise or tile


@dataclass(frozen=True)
class LoopNest:
    """The loops of `output op= term`, in no particular order yet.

    The `free` indices each span an axis of the output, and the `reduced` indices are all the others. (A node's `free`
    is different: it is the set of indices that the node depends on.) `output` is a `load` node that gives the address
    of the element which a term is folded into.
    """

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
        """Affine forms that are at least 0 wherever the term differs from the reduction's identity.

        A term `select(i - j >= 0, x, identity)` gives the form `i - j`, and a loop may then skip the iterations in
        which that form is negative. A form that could overflow 64-bit arithmetic is left out. For an argmin or argmax
        the list is empty.
        """
        forms, term, allowed = [], self.term, self.term.free
        # A `fallback` node is `is_valid ? quick : slow`. When `rewrites/distances.py` makes one the whole term, it puts
        # the original term, with its guards, in `slow`. It may also append extra features (coordinates) to the points,
        # and `slow` then tests that the feature is an original one. That test is not a guard, because `quick` is not 0
        # at the extra features. `is_valid` does not depend on the feature, so the test is excluded by counting only the
        # conditions whose indices all occur in `is_valid`.
        if term.op == "fallback":
            term, allowed = term.args[2], term.args[1].free
        while self.op not in ARG_OPS and term.op == "select" and term.args[2] is expr.identity(self.op, term.dtype):
            forms += [part.form for part in conjuncts(term.args[0]) if part.op == "nonneg" and part.free <= allowed]
            term = term.args[1]
        return [guard for guard in forms if max(map(abs, guard.bounds())) < 1 << 60][:_MAX_GUARDS]

    @cached_property
    def factors(self) -> list[Node]:
        """For a sum whose term has an exponential as a factor, the term's factors. For any other nest, an empty list.

        The exponential comes first, so the term `a * exp(x) * b` gives `[exp(x), a, b]`. A condition around the
        product, as in `select(condition, product, 0)`, is ignored.
        """
        term = self.term
        while term.op == "select" and term.args[2].equals(0):
            term = term.args[1]
        # This collects the first exponential, and every product that has it as a direct or indirect factor.
        with_exp: set[Node] = set()
        for node in (nodes := postorder([term], lambda node: node.args if node.op == "mul" else ())):
            is_first_exp = node.op in ("exp", "weight") and not with_exp
            if is_first_exp or (node.op == "mul" and not with_exp.isdisjoint(node.args)):
                with_exp.add(node)
        products = [node for node in nodes if node in with_exp and node.op == "mul"]
        others = [arg for node in products for arg in node.args if arg not in with_exp]
        return [next(node for node in nodes if node in with_exp), *others] if with_exp and self.op == "sum" else []

    def lanes(self, vector_bytes: int) -> int:
        """Return the number of lanes to use with vector registers of `vector_bytes` bytes.

        A lane takes at least 4 bytes. It must be wide enough for the term's own type, and for every float that the nest
        loads or computes.
        """
        sizes = [node.dtype.itemsize for node in self.nodes if node.dtype.kind == "f" and node.op != "const"]
        # Any value may be spilled to memory, so an enormous term gets narrower vectors.
        affordable = 1 << (_SPILLED_BYTES // len(self.nodes)).bit_length() >> 1
        return max(min(vector_bytes, affordable) // max(4, self.term.dtype.itemsize, *sizes), 1)


def offset_of(load: Node) -> Affine:
    """Return the part of a load's offset that is affine in the indices."""
    return load.args[0].affine or Affine()


def dynamic_offset(load: Node) -> Node:
    """Return the part of a load's offset that comes from subscripts that are not affine. It is usually 0."""
    return load.args[1]


def bounds_mask(load: Node) -> Node:
    """Return the condition that a load's subscripts are in range."""
    return load.args[2]


def stride_bytes(access: Node, index: Index) -> float:
    """Return how far the address of a `load` moves when `index` grows by 1, or infinity if it may move irregularly."""
    if index in dynamic_offset(access).free:
        return math.inf
    return abs(offset_of(access).coefficient(index)) * access.dtype.itemsize


def by_stride(nest: LoopNest, indices: Sequence[Index]) -> list[Index]:
    """Return `indices` in a loop order with good locality, from the largest strides to the smallest.

    An index is ranked by the sum of the logarithms of its strides in all arrays. As a heuristic, each array is weighted
    by the square root of its size.
    """
    accesses = [nest.output, *nest.loads[:64]]

    def distance(index: Index) -> float:
        return sum(math.log2(1 + min(stride_bytes(a, index), 1 << 30)) * a.size**0.5 for a in accesses)

    return sorted(indices, key=distance, reverse=True)


def is_product(node: Node) -> bool:
    """Return whether `node` multiplies floats, so that it can be fused with an addition."""
    return node.op == "mul" and node.dtype.kind == "f"


def _contract(node: Node) -> Node:
    """Turn `a * b + c` into an `fma`, and `softmax_weight(term, out)` into `weight(term - out)`.

    Which product is fused depends only on the structure of the expression, so a derivative kernel rounds a term exactly
    as the original kernel did. A subtraction is never fused, because `term - max` must be exactly 0 for the greatest
    term. If that term were a product, an `fma` would subtract the rounded product from the unrounded one.
    """
    for product, addend in itertools.permutations(node.args) if node.op == "add" else ():
        if is_product(product):
            return expr.apply("fma", *product.args, addend)
    return expr.apply("weight", node.args[0] - node.args[1]) if node.op == "softmax_weight" else node


def _unroll(node: Node, max_terms: int) -> Node:
    """Unroll a nested reduction of up to `max_terms` terms, with the same roundings that its loop would have."""
    if node.op != "reduce":
        return node
    op, indices, term = node.reduction, node.indices, node.args[0]
    if volume(indices) > max_terms or volume(indices) * len(walk(term)) > _UNROLLED_NODES:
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
    """Return the `load` of the element at `subscripts` of a row-major array."""
    size = math.prod(shape)
    # A 32-bit offset can overflow only where the subscripts are out of range, and there the load is masked.
    offset_type = expr.I32 if size < 1 << 31 else expr.I64
    offset, dynamic = Affine(), None
    for axis, subscript in enumerate(subscripts):
        stride = math.prod(shape[axis + 1 :])
        if subscript.affine is not None:
            offset += subscript.affine * stride
        else:
            part = expr.cast(subscript, offset_type) * stride
            dynamic = dynamic + part if dynamic else part
    args = (expr.affine(offset), dynamic or expr.const(0, offset_type), expr.in_range(subscripts, shape))
    return expr.intern("load", args, dtype, expr.Payload(slot=slot, size=size))


def load_at(slot: int, size: int, dtype: np.dtype, offset: Affine) -> Node:
    """Return a `load` from a flat buffer of `size` elements, at an offset that is always in range."""
    args = (expr.affine(offset), expr.const(0, expr.I64), expr.TRUE)
    return expr.intern("load", args, dtype, expr.Payload(slot=slot, size=size))


def with_dtype(load: Node, dtype: np.dtype) -> Node:
    """Return a copy of `load` that has the same offset, but addresses a buffer whose elements are of type `dtype`."""
    return expr.intern("load", load.args, dtype, load.payload)


def _flatten(node: Node) -> Node:
    """Turn a `read` into a `load`, or into 0 if it is never in range."""
    if node.op != "read":
        return node
    load = _load(node.slot, node.shape, node.dtype, node.args)
    return load if load.size and bounds_mask(load) is not expr.FALSE else expr.const(0, node.dtype)


def _substituted(nest: LoopNest, values: dict[Index, Node], free: list[Index], reduced: list[Index]) -> LoopNest:
    """Return the nest after a change of variables, with the new indices `free` and `reduced`."""
    term = expr.cast(substitute(nest.term, values), nest.term.dtype)
    return replace(nest, free=tuple(free), reduced=tuple(reduced), term=term, output=substitute(nest.output, values))


def _merge_pair(nest: LoopNest) -> LoopNest | None:
    """Merge two indices that always appear as `outer * inner.extent + inner`, or return None if no pair does."""
    forms = [node.form for node in nest.nodes if node.op in ("affine", "nonneg")]
    for outer, inner in itertools.chain(*(itertools.permutations(kind, 2) for kind in (nest.free, nest.reduced))):
        if all(form.coefficient(outer) == form.coefficient(inner) * inner.extent for form in forms):
            merged = Index(inner.id, outer.extent * inner.extent, f"{outer.name}*{inner.name}")
            kinds = [[merged if i == inner else i for i in kind if i != outer] for kind in (nest.free, nest.reduced)]
            return _substituted(nest, {outer: expr.affine(0), inner: expr.affine(merged)}, *kinds)
    return None


def with_quick_exp(nest: LoopNest) -> LoopNest:
    """Return a GPU's nest with `quick_exp` in place of each float32 `exp` that is a factor of a sum's term.

    An `exp` is replaced only if its argument is the result of arithmetic. The argument has then been rounded once
    already, so the extra rounding in `quick_exp` at most doubles the error. An `exp` anywhere else in the term is left
    alone, because a derivative may compare it with the value that another kernel computed.
    """

    def quick(node: Node) -> Node:
        if node.op == "exp" and node.dtype == expr.F32 and _is_rounded(node.args[0]):
            return expr.apply("quick_exp", *node.args)
        if node.op == "select":
            return expr.select(node.args[0], *(made[arg] for arg in node.args[1:]))
        return expr.apply(node.op, *(made[arg] for arg in node.args)) if node.op in ("mul", "neg") else node

    if nest.op != "sum" or not nest.reduced:
        return nest
    made: dict[Node, Node] = {}
    for node in postorder([nest.term], lambda node: node.args if node.op in ("mul", "neg", "select") else ()):
        made[node] = quick(node)
    return replace(nest, term=made[nest.term])


def _is_rounded(node: Node) -> bool:
    return _is_rounded(node.args[0]) if node.op == "neg" else node.op in ("add", "sub", "mul", "div", "fma", "reduce")


def lowered(roots: list[Node], unrolled_terms: int = _UNROLLED_TERMS) -> list[Node]:
    """Lower expressions of a comprehension: fuse multiply-adds, unroll short reductions, and turn reads into loads."""
    for rule in (_contract, lambda node: _unroll(node, unrolled_terms), _flatten):
        roots = rewrite(roots, rule)
    return roots


def literal_nest(comp: Comprehension, unrolled_terms: int = _UNROLLED_TERMS) -> LoopNest:
    """Lower a comprehension to a loop nest that has the same indices."""
    roots = lowered([comp.term, *comp.subscripts], unrolled_terms)
    return LoopNest(comp.op, comp.axes, comp.reduced, roots[0], _load(OUTPUT, comp.shape, comp.dtype, roots[1:]))


def nest_of(comp: Comprehension) -> LoopNest:
    """Lower a comprehension to a loop nest with as few indices as possible."""
    # A short reduction is moved inside the term as a `reduce` node, so that `_unroll` can unroll it. Only the output's
    # indices are then left to vectorise, so this is done only if the output has enough elements.
    if comp.is_dense and comp.op in expr.COMBINE and volume(comp.reduced) <= _UNROLLED_TERMS <= comp.size:
        comp = Comprehension.over(comp.axes, expr.reduce(comp.op, comp.reduced, comp.term))
    nest, reduced = literal_nest(comp), comp.reduced
    single = {index for index in nest.indices if index.extent == 1}
    if reduced and volume(reduced) == 1:  # Keep one reduced index, so that the nest is still a reduction.
        single.remove(reduced[0])
    kinds = [[index for index in kind if index not in single] for kind in (nest.free, nest.reduced)]
    nest = _substituted(nest, dict.fromkeys(single, expr.affine(0)), *kinds)
    while merged := _merge_pair(nest):
        nest = merged
    return nest
