"""Transposition of a sum that is linear in some operands: each read becomes a sum into its subscripts."""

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

_MAX_FACTORS = 8  # a longer product is multiplied out as it comes, which keeps transposition linear


class _Adjoint(NamedTuple):
    """A cotangent, the product of `factors`, that counts only where `guard` holds.

    The guard is applied last, after every factor, so a branch that is not taken cannot give 0 * NaN.
    """

    guard: Node
    factors: tuple[Node, ...]

    @property
    def value(self) -> Node:
        """Factors that vary least come first, so that loops can multiply them outside."""
        return functools.reduce(operator.mul, sorted(self.factors, key=lambda factor: volume(factor.free)))

    def times(self, factor: Node) -> "_Adjoint":
        return _Adjoint(self.guard, (*(self.factors if len(self.factors) < _MAX_FACTORS else [self.value]), factor))

    def masked(self) -> Node:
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
    """The adjoint of each argument of `node`; those of arguments that are not `linear` go unused."""
    guard, factors = adjoint
    first, last = node.args[0], node.args[-1]
    match node.op, linear:
        case "select", [False, _, _]:
            return [adjoint, _Adjoint(guard & first, factors), _Adjoint(guard & ~first, factors)]
        case "add", _:
            return [adjoint, adjoint]
        case "sub" | "neg", _:
            return [adjoint, adjoint.times(expr.const(-1, node.dtype))][-len(linear) :]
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
    """Each read of `slots` with its adjoint, and its box, which takes in the nested sums around it."""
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
    """For each of `slots`, comprehensions that add up to its cotangent. The output's is in slot `cotangent`."""
    if comp.op != "sum":
        raise _not_linear()
    seed = _Adjoint(expr.in_range(comp.subscripts, comp.shape), (comp.read_back(cotangent, comp.dtype),))
    scatters: dict[int, list[Comprehension]] = {slot: [] for slot in slots}
    for read, adjoint, box in _linear_reads(comp.term, seed, comp.indices, slots):
        slot, shape = read.slot, read.shape
        scatters[slot].append(Comprehension("sum", shape, read.args, box, adjoint.masked()))
    return {slot: _merge(parts) for slot, parts in scatters.items()}


def _merge(parts: list[Comprehension]) -> list[Comprehension]:
    """One kernel for all the parts that run over the same box, as those of a stencil do."""
    first_id = max((part.next_id for part in parts), default=0)
    merged: dict[tuple, Comprehension] = {}
    for part in parts:
        part = densify(part, first_id)
        twin = merged.get(key := (part.shape if part.is_dense else part.subscripts, part.reduced))
        if twin and twin.is_dense:
            part = part.substitute(dict(zip(part.axes, twin.subscripts, strict=True)), twin.indices)
        merged[key] = twin.with_term("sum", twin.term + part.term) if twin else part
    return list(merged.values())
