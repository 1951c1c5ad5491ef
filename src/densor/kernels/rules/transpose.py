"""Transposition of linear comprehensions, from which JAX builds reverse-mode differentiation.

The comprehension must be a sum whose term is linear in some operands, as every tangent is. The *cotangent* of the
output is propagated backwards through the term, as in backpropagation, until it reaches the reads of those operands.
The transpose of reading `x[subscripts]` is adding into `x[subscripts]`, so each read gives a scatter over the box:

    y[i] += w[k] * x[i + k]    becomes    x_cotangent[i + k] += w[k] * y_cotangent[i]

`densify` then turns each scatter into a dense reduction where that is cheap.
"""

import functools
import operator
from collections.abc import Collection, Iterator
from typing import NamedTuple

from densor._common.errors import ProgramError
from densor.kernels.ir import expr
from densor.kernels.ir.affine import Index, volume
from densor.kernels.ir.comprehension import Comprehension
from densor.kernels.ir.expr import Node
from densor.kernels.ir.graph import postorder
from densor.kernels.ir.rewrite import next_id, renamed, substitute, walk
from densor.kernels.rewrites.densify import densify

# An adjoint keeps this many factors apart, so that they can be reordered. Beyond that they are multiplied together,
# which keeps the time to transpose linear in the size of the term. The limit is a judgement, not a measurement.
_MAX_FACTORS = 8


class _Adjoint(NamedTuple):
    """The cotangent of one node. It is the product of `factors` where `guard` holds, and 0 elsewhere.

    The guard is applied last, after every factor, so that a branch that is not taken cannot give 0 * NaN.
    """

    guard: Node
    factors: tuple[Node, ...]

    @property
    def value(self) -> Node:
        """The product, with the factors that vary least first, so that a back end can hoist them out of its loops."""
        return functools.reduce(operator.mul, sorted(self.factors, key=lambda factor: volume(factor.free)))

    def times(self, factor: Node) -> "_Adjoint":
        kept = self.factors if len(self.factors) < _MAX_FACTORS else [self.value]
        return _Adjoint(self.guard, (*kept, factor))

    def masked(self) -> Node:
        """Return the adjoint as one expression, with the guard applied."""
        return expr.select(self.guard, self.value, 0)

    def plus(self, other: "_Adjoint") -> "_Adjoint":
        if self.guard is other.guard:
            return _Adjoint(self.guard, (self.value + other.value,))
        return _Adjoint(self.guard | other.guard, (self.masked() + other.masked(),))


def _not_linear() -> ProgramError:
    return ProgramError(
        "This kernel is not linear in the argument being transposed. Use jax.vjp to transpose its derivative."
    )


def _pull_back(node: Node, adjoint: _Adjoint, linear: list[bool]) -> list[_Adjoint]:
    """Return the adjoint of each argument of `node`, given the adjoint of `node`.

    `linear` says which arguments depend on the operands being transposed. The caller ignores the others' adjoints.
    """
    guard, factors = adjoint
    first, last = node.args[0], node.args[-1]
    match node.op, linear:
        case "select", [False, _, _]:
            return [adjoint, _Adjoint(guard & first, factors), _Adjoint(guard & ~first, factors)]
        case "add", _:
            return [adjoint, adjoint]
        case "sub" | "neg", _:
            negated = adjoint.times(expr.const(-1, node.dtype))
            return [adjoint, negated] if node.op == "sub" else [negated]
        case "cast", _ if first.dtype.kind == node.dtype.kind:
            return [_Adjoint(guard, (expr.cast(adjoint.value, first.dtype),))]
        case "mul", [True, False] | [False, True]:
            return [adjoint.times(last), adjoint.times(first)]
        case "div", [True, False]:
            return [_Adjoint(guard, (adjoint.value / last,)), adjoint]
    raise _not_linear()


def _linear_reads(
    term: Node, adjoint: _Adjoint, box: tuple[Index, ...], slots: Collection[int]
) -> Iterator[tuple[Node, _Adjoint, tuple[Index, ...]]]:
    """Yield each read of `slots` in `term`, with its adjoint and its box.

    A read's box is `box`, extended by the indices of the nested sums that enclose the read.
    """
    linear: set[Node] = set()
    for node in walk(term):
        if (node.op == "read" and node.slot in slots) or not linear.isdisjoint(node.args):
            linear.add(node)
    adjoints = {term: adjoint}
    order = postorder(linear & {term}, lambda n: () if n.op == "reduce" else [a for a in n.args if a in linear])
    for node in reversed(order):
        adjoint = adjoints[node]
        if node.op == "read" and linear.isdisjoint(node.args):
            yield node, adjoint, box
        elif node.op == "reduce" and node.reduction == "sum":
            inner, values = renamed(node.indices, next_id([node, adjoint.guard, *adjoint.factors], box))
            yield from _linear_reads(substitute(node.args[0], values), adjoint, (*box, *inner), slots)
        else:
            parts = _pull_back(node, adjoint, [arg in linear for arg in node.args])
            for arg, part in zip(node.args, parts, strict=True):
                if arg in linear:
                    adjoints[arg] = adjoints[arg].plus(part) if arg in adjoints else part


def transpose(comp: Comprehension, slots: Collection[int], cotangent: int) -> dict[int, list[Comprehension]]:
    """Return, for each of `slots`, comprehensions whose sum is the cotangent of that operand.

    `cotangent` is the slot that holds the cotangent of the output. Raise a `ProgramError` if `comp` is not linear.
    """
    if comp.op != "sum":
        raise _not_linear()
    seed = _Adjoint(expr.in_range(comp.subscripts, comp.shape), (comp.read_back(cotangent, comp.dtype),))
    scatters: dict[int, list[Comprehension]] = {slot: [] for slot in slots}
    for read, adjoint, box in _linear_reads(comp.term, seed, comp.indices, slots):
        scatters[read.slot].append(Comprehension("sum", read.shape, read.args, box, adjoint.masked()))
    return {slot: _merge(parts) for slot, parts in scatters.items()}


def _merge(parts: list[Comprehension]) -> list[Comprehension]:
    """Densify `parts`, and add up the terms of those that run over the same box, as the parts of a stencil do."""
    first_id = max((part.next_id for part in parts), default=0)
    merged: dict[tuple, Comprehension] = {}
    for part in parts:
        part = densify(part, first_id)
        earlier = merged.get(key := (part.shape if part.is_dense else part.subscripts, part.reduced))
        if earlier and earlier.is_dense:
            part = part.substitute(dict(zip(part.axes, earlier.subscripts, strict=True)), earlier.indices)
        merged[key] = earlier.with_term("sum", earlier.term + part.term) if earlier else part
    return list(merged.values())
