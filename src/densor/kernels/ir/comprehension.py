"""Comprehensions, which are the unit of work that a back end computes, and their form as text.

A comprehension computes one array as `out[subscripts] op= term` at every point of a *box*, which is the set of all the
combinations of the values of some loop variables (*indices*). For example, a matrix product is
`out[i, j] += a[i, k] * b[k, j]` over the box of `i`, `j` and `k`. The name and the form come from the language Tensor
Comprehensions.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from densor.kernels.ir import expr
from densor.kernels.ir.affine import Index, volume
from densor.kernels.ir.expr import Node
from densor.kernels.ir.traversal import next_id, rewrite, substitute, walk

ARG_OPS = ("argmin", "argmax")
RANKED_OPS = ("smallest", "argsmallest")


def spanning_index(subscript: Node, extent: int) -> Index | None:
    """Return the index that *spans* an axis of length `extent`, or None if there is none.

    An index spans an axis if it is the whole of `subscript` and has the same extent as the axis.
    """
    index = form.plain if (form := subscript.affine) else None
    return index if index and index.extent == extent else None


@dataclass(frozen=True, repr=False)
class Comprehension:
    """The computation of one array from other arrays, its operands. The term names each operand by a number, its slot.

    The output starts from the identity of `op`, and a term that would go to a position outside the output is dropped. A
    comprehension is *dense* if its subscripts are distinct indices that each span a whole axis of the output, and
    otherwise it is a *scatter*. A dense comprehension that reduces over no index is *pointwise*: each output element is
    one term.

    Three reductions of dense comprehensions take a pair of expressions as their term:

    - "smallest" takes `ranked(value, label, k)`, and gives each output element a list of its `k` least values in
      ascending order. "argsmallest" gives their labels. The label is usually the one reduced index. Of equal values,
      the one with the lesser label comes first, and NaN comes before every number.
    - "softmax" takes `weighted(logit, value)`, and gives the sum of `exp(logit - shift) * value`. The back end chooses
      the *shift*, near the greatest logit, and derivatives treat it as a constant. So only a quotient of two such sums
      with the same logits has a meaning (see `rewrites/averages.py`).

    Attributes:
        op: The reduction, which is sum, prod, max or min. In a dense comprehension it may also be logsumexp, argmin,
            argmax or one of the three above. In a pointwise comprehension it is always sum.
        shape: The shape of the output, without the axis of the lists of a "smallest" or an "argsmallest".
        subscripts: For each axis of the output, the position that a term goes to.
        indices: All the indices of the box.
        term: The value that each point of the box contributes.
        name: The name that a profiler shows. It is set when the comprehension is bound to the JAX primitive.
    """

    op: str
    shape: tuple[int, ...]
    subscripts: tuple[Node, ...]
    indices: tuple[Index, ...]
    term: Node
    name: str = ""

    @staticmethod
    def over(axes: Sequence[Index], term: Node, op: str = "sum", reduced: Sequence[Index] = ()) -> Comprehension:
        """Return the dense comprehension that has the output axes `axes`, and reduces `term` over `reduced`.

        If `reduced` is empty, `op` is ignored, since a pointwise comprehension is always a sum.
        """
        shape = tuple(axis.extent for axis in axes)
        subscripts = tuple(expr.affine(axis) for axis in axes)
        return Comprehension(op if reduced else "sum", shape, subscripts, (*axes, *reduced), term)

    @property
    def dtype(self) -> np.dtype:
        """The type of the output. An argmin or an argmax gives positions, whatever the type of its term."""
        return expr.I32 if self.op in (*ARG_OPS, "argsmallest") else self.term.dtype

    @property
    def result_shape(self) -> tuple[int, ...]:
        """The shape of each array that computing this comprehension gives."""
        return (*self.shape, self.term.size) if self.op in RANKED_OPS else self.shape

    @property
    def has_two_results(self) -> bool:
        """Whether the auxiliary result (see `result_types`) is always computed."""
        return self.op in ("smallest", "softmax")

    def result_types(self, auxiliary: bool) -> list[np.dtype]:
        """Return the dtype of each array that computing this comprehension gives.

        The first is the output. With `auxiliary` there is a second, which a derivative needs: the position of the
        extreme term for a max or a min, the labels for a "smallest", and otherwise an array of the term's type (see
        `primitive.bind`).
        """
        second = expr.I32 if self.op in ("max", "min", "smallest") else self.term.dtype
        return [self.dtype, second] if auxiliary or self.has_two_results else [self.dtype]

    @property
    def size(self) -> int:
        """The number of elements of the output."""
        return math.prod(self.shape)

    @property
    def num_terms(self) -> int:
        return volume(self.indices)

    @cached_property
    def plain_axes(self) -> tuple[Index | None, ...]:
        """For each output axis, the index that spans it, or None.

        If one index spans several axes, as in `out[i, i]`, only the first axis gets it, and the others get None.
        """
        axes: list[Index | None] = []
        for index in map(spanning_index, self.subscripts, self.shape):
            axes.append(None if index in axes else index)
        return tuple(axes)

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
        """The indices that span no output axis."""
        return tuple(index for index in self.indices if index not in self.plain_axes)

    @cached_property
    def nodes(self) -> list[Node]:
        """Every node of the subscripts and of the term, with arguments before the nodes that use them."""
        return walk(*self.subscripts, self.term)

    @cached_property
    def reads(self) -> list[Node]:
        return [node for node in self.nodes if node.op == "read"]

    @cached_property
    def next_id(self) -> int:
        """An index id that is above all those that this comprehension uses."""
        return next_id([*self.subscripts, self.term], self.indices)

    def with_term(self, op: str, term: Node) -> Comprehension:
        """Return the reduction `op` of another term, over the same box and into the same subscripts."""
        return Comprehension("sum" if self.is_pointwise else op, self.shape, self.subscripts, self.indices, term)

    def read_back(self, slot: int, dtype: np.dtype) -> Node:
        """Return a read, at the output's subscripts, of the array in `slot`, which must have the output's shape."""
        return expr.read(slot, self.shape, dtype, self.subscripts)

    def map_reads(self, rule: Callable[[Node], Node]) -> Comprehension:
        """Return a copy in which each read is replaced by `rule(read)`."""
        *subscripts, term = rewrite([*self.subscripts, self.term], lambda n: rule(n) if n.op == "read" else n)
        return Comprehension(self.op, self.shape, tuple(subscripts), self.indices, term)

    def substitute(self, values: Mapping[Index, Node], indices: Sequence[Index]) -> Comprehension:
        """Change variables: replace old indices by `values`, which are expressions of the new `indices`."""
        subscripts = tuple(substitute(subscript, values) for subscript in self.subscripts)
        # A substitution can turn an int32 term into an int64 one or the reverse, but the output must keep its type.
        term = expr.cast(substitute(self.term, values), self.term.dtype)
        return Comprehension(self.op, self.shape, subscripts, tuple(indices), term)

    def without_rules(self) -> Comprehension:
        """Return a copy in which each `custom` node, a value with its own derivative rule, is replaced by that value.

        The copy no longer reads the slots that only those rules needed.
        """
        if all(node.op != "custom" for node in self.nodes):
            return self
        *subscripts, term = rewrite([*self.subscripts, self.term], lambda n: n.args[0] if n.op == "custom" else n)
        return Comprehension(self.op, self.shape, tuple(subscripts), self.indices, term, self.name)

    def compact(self) -> tuple[Comprehension, list[int]]:
        """Return a copy whose slots are renumbered 0, 1, ..., and the old slot for each new number."""
        slots = list(dict.fromkeys(node.slot for node in self.reads))
        number = {slot: n for n, slot in enumerate(slots)}
        return self.map_reads(lambda n: expr.read(number[n.slot], n.shape, n.dtype, n.args)), slots

    def __repr__(self) -> str:
        return f"{self.op}({', '.join(f'{index.name}:{index.extent}' for index in self.indices)})"


_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "/", "mod": "%",
    "lt": "<", "le": "<=", "eq": "==", "ne": "!=", "and": "&&", "or": "||",
}  # fmt: skip
_ASSIGN = {"sum": "+", "prod": "*"}
_MAX_WIDTH = 70  # A subexpression whose text is longer than this gets a line of its own.


def _format_box(indices: Sequence[Index]) -> str:
    return ", ".join(f"{index.name} in 0:{index.extent}" for index in indices)


def _bare(text: str) -> str:
    """Remove the parentheses that `_format_node` puts round a whole expression."""
    return text[1:-1] if text.startswith("(") else text


def _format_node(node: Node, args: list[str], names: Sequence[str]) -> str:
    """Return the text of `node`, given the text of each argument and the name of each slot."""
    listed = ", ".join(map(_bare, args))
    match node.op:
        case "const":
            return str(node.dtype.type(node.value))
        case "affine":
            return str(node.form) if node.form.plain else f"({node.form})"
        case "nonneg":
            return f"({node.form} >= 0)"
        case "read":
            return f"{names[node.slot]}({listed})"
        case "select":
            return f"({args[0]} ? {args[1]} : {args[2]})"
        case "cast":
            return f"{node.dtype}({listed})"
        case "reduce":
            return f"{node.reduction}({listed} for {_format_box(node.indices)})"
        case "call":
            return f"{node.function}({listed})"
    return f"({args[0]} {_INFIX[node.op]} {args[1]})" if node.op in _INFIX else f"{node.op}({listed})"


def format_comprehension(comp: Comprehension, target: str, names: Sequence[str]) -> list[str]:
    """Return lines of text that show `comp`, with its output called `target` and its slots called `names`.

    The syntax is that of the kernel language, where the `!` of `+=!` means that the output starts from the identity. A
    subexpression that is long, or is used more than once, is written once and named `%0`, `%1` and so on, so the text
    is linear in the number of nodes.
    """
    uses = Counter(arg for node in comp.nodes for arg in node.args)
    text: dict[Node, str] = {}
    lines: list[str] = []
    for node in comp.nodes:
        text[node] = _format_node(node, [text[arg] for arg in node.args], names)
        if node.args and node is not comp.term and (uses[node] > 1 or len(text[node]) > _MAX_WIDTH):
            lines.append(f"%{len(lines)} = {_bare(text[node])}")
            text[node] = f"%{len(lines) - 1}"
    assign = "=" if comp.is_pointwise else f"{_ASSIGN.get(comp.op, comp.op)}=!"
    subscripts = ", ".join(_bare(text[subscript]) for subscript in comp.subscripts)
    where = f" where {_format_box(comp.indices)}" if comp.indices else ""
    return [*lines, f"{target}({subscripts}) {assign} {_bare(text[comp.term])}{where}"]
