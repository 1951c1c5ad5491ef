"""Transposition of linear comprehensions, from which JAX builds reverse-mode differentiation.

A comprehension computes `out[subscripts] op= term` at every point of a *box*, which is the set of all the combinations
of the values of its loop variables (indices). Its *term* is a scalar expression, which names each operand by a number,
the operand's *slot*.

To be transposed, a comprehension must be a sum whose term is linear in some operands. Every derivative that forward
mode builds (see `tangent.py`) is such a sum. The *cotangent* of the output, which is the gradient that reverse mode
carries, is propagated from the root of the term down to the reads of those operands. The transpose of reading
`x[subscripts]` is adding into `x[subscripts]`, so each read gives a scatter over the box:

    y[i] += w[k] * x[i + k]    becomes    x_cotangent[i + k] += w[k] * y_cotangent[i]

Where it is cheap to do so, `densify` then rewrites each scatter as a *dense* comprehension, in which each output
subscript is a different index, so that each output element is computed on its own.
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
from densor.kernels.ir.traversal import next_id, renamed, substitute, walk
from densor.kernels.rewrites.densify import densify

# A cotangent holds up to this many factors as a tuple, so that `value` can reorder them. A full tuple is collapsed into
# one product, which keeps the time to transpose proportional to the size of the term. The limit was chosen by hand.
_MAX_FACTORS = 8


class _Cotangent(NamedTuple):
    """The cotangent of one node. It is the product of `factors` where `guard` holds, and 0 elsewhere.

    The guard is the condition that the selects above the node choose it, and that the term lands inside the output. The
    guard is applied last, after every factor, so that a branch that is not taken cannot give 0 * NaN.
    """

    guard: Node
    factors: tuple[Node, ...]

    @property
    def value(self) -> Node:
        """The product of the factors, without the guard.

        The factors are sorted by the number of points in the box of their indices, with the fewest first. So constants
        are multiplied first, and a back end can hoist a partial product out of the loops that it does not depend on.
        """
        return functools.reduce(operator.mul, sorted(self.factors, key=lambda factor: volume(factor.free)))

    def times(self, factor: Node) -> "_Cotangent":
        kept = self.factors if len(self.factors) < _MAX_FACTORS else [self.value]
        return _Cotangent(self.guard, (*kept, factor))

    def masked(self) -> Node:
        """Return the cotangent as one expression, with the guard applied."""
        return expr.select(self.guard, self.value, 0)

    def plus(self, other: "_Cotangent") -> "_Cotangent":
        if self.guard is other.guard:
            return _Cotangent(self.guard, (self.value + other.value,))
        return _Cotangent(self.guard | other.guard, (self.masked() + other.masked(),))


def _not_linear() -> ProgramError:
    return ProgramError(
        "This kernel is not linear in the argument being transposed. Use jax.vjp to transpose its derivative."
    )


def _pull_back(node: Node, cotangent: _Cotangent, is_dependent: list[bool]) -> list[_Cotangent]:
    """Return the cotangent of each argument of `node`, given the cotangent of `node`.

    `is_dependent` says which arguments depend on the operands being transposed. The cotangent that is returned for any
    other argument is meaningless, and the caller ignores it.
    """
    guard, factors = cotangent
    first, last = node.args[0], node.args[-1]
    match node.op, is_dependent:
        case "select", [False, _, _]:
            return [cotangent, _Cotangent(guard & first, factors), _Cotangent(guard & ~first, factors)]
        case "custom", _:  # As with `jax.custom_jvp`, transpose the value (the first argument) and ignore the rule.
            return [cotangent]
        case "add", _:
            return [cotangent, cotangent]
        case "sub" | "neg", _:
            negated = cotangent.times(expr.const(-1, node.dtype))
            return [cotangent, negated] if node.op == "sub" else [negated]
        case "cast", _ if first.dtype.kind == node.dtype.kind:
            return [_Cotangent(guard, (expr.cast(cotangent.value, first.dtype),))]
        case "mul", [True, False] | [False, True]:
            return [cotangent.times(last), cotangent.times(first)]
        case "div", [True, False]:
            return [_Cotangent(guard, (cotangent.value / last,)), cotangent]
    raise _not_linear()


def _backpropagate(
    term: Node, cotangent: _Cotangent, box: tuple[Index, ...], slots: Collection[int]
) -> Iterator[tuple[Node, _Cotangent, tuple[Index, ...]]]:
    """Given the cotangent of `term`, yield each read of `slots` in it, with that read's cotangent and box.

    A read's box is `box`, extended by the indices of the nested sums that enclose the read.
    """
    dependent: set[Node] = set()
    for node in walk(term):
        if (node.op == "read" and node.slot in slots) or not dependent.isdisjoint(node.args):
            dependent.add(node)
    cotangents = {term: cotangent}

    def children(node: Node) -> list[Node]:
        args = {"reduce": (), "custom": node.args[:1]}.get(node.op, node.args)
        return [arg for arg in args if arg in dependent]

    for node in reversed(postorder(dependent & {term}, children)):
        cotangent = cotangents[node]
        if node.op == "read" and dependent.isdisjoint(node.args):
            yield node, cotangent, box
        elif node.op == "reduce" and node.reduction == "sum":
            # The sum's indices join the box. They are renamed, since the box or the cotangent may already use them.
            inner, values = renamed(node.indices, next_id([node, cotangent.guard, *cotangent.factors], box))
            yield from _backpropagate(substitute(node.args[0], values), cotangent, (*box, *inner), slots)
        else:
            parts = _pull_back(node, cotangent, [arg in dependent for arg in node.args])
            for arg, part in zip(node.args, parts, strict=False):
                if arg in dependent:
                    cotangents[arg] = cotangents[arg].plus(part) if arg in cotangents else part


def transpose(comp: Comprehension, slots: Collection[int], cotangent_slot: int) -> dict[int, list[Comprehension]]:
    """Return, for each operand in `slots`, comprehensions whose results add up to the cotangent of that operand.

    `cotangent_slot` holds the cotangent of the output. Raise a `ProgramError` if `comp` is not a sum, or if it applies
    a nonlinear operation to those operands. An addend that does not depend on them, such as the 1 in `x[i] + 1`, is
    ignored and raises no error.
    """
    if comp.op != "sum":
        raise _not_linear()
    seed = _Cotangent(expr.in_range(comp.subscripts, comp.shape), (comp.read_back(cotangent_slot, comp.dtype),))
    scatters: dict[int, list[Comprehension]] = {slot: [] for slot in slots}
    for read, cotangent, box in _backpropagate(comp.term, seed, comp.indices, slots):
        scatters[read.slot].append(Comprehension("sum", read.shape, read.args, box, cotangent.masked()))
    return {slot: _merge(parts) for slot, parts in scatters.items()}


def _merge(parts: list[Comprehension]) -> list[Comprehension]:
    """Make each scatter in `parts` dense if that is cheap, and merge the parts that have the same loops.

    Two parts are merged, by adding their terms, if they write the same elements and reduce over the same indices.

    For example, the two reads in `y[i] = x[i - 1] + x[i + 1]` then give one kernel instead of two.
    """
    first_id = max((part.next_id for part in parts), default=0)
    merged: dict[tuple, Comprehension] = {}
    for part in parts:
        part = densify(part, first_id)
        earlier = merged.get(key := (part.shape if part.is_dense else part.subscripts, part.reduced))
        if earlier and earlier.is_dense:
            part = part.substitute(dict(zip(part.axes, earlier.subscripts, strict=True)), earlier.indices)
        merged[key] = earlier.with_term("sum", earlier.term + part.term) if earlier else part
    return list(merged.values())
