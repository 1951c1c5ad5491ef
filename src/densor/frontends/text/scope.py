"""Name resolution. Tensors and sizes belong to a whole definition, and lets and indices to one statement.

A *let* is an item `name = expression` of a `where` list. A bare name that is not a tensor, a size, a let, `inf` or
`nan` is an index. A *size* is a `size` parameter, or a dimension such as the `N` of `float(N) x`. A statement's
*target* is the tensor that it writes.
"""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from densor.frontends.text.syntax import Expr, Statement, did_you_mean
from densor.frontends.text.types import Types
from densor.kernels.ir.graph import postorder
from densor.kernels.ir.program import MAX_RANK, Buffer

LITERALS = {"inf": math.inf, "nan": math.nan}


@dataclass
class Scope:
    """The sizes and tensors of a definition, as they stand at the statement that is being lowered.

    `has_real_sizes` is false while `define` checks a program with placeholder sizes. Checks that depend on the sizes
    are then skipped.
    """

    types: Types
    sizes: dict[str, int]
    has_real_sizes: bool
    # The present value of each tensor. Each statement puts its result in a new buffer, and updates this mapping.
    tensors: dict[str, Buffer] = field(default_factory=dict)
    # For each axis of each tensor, its size as a declaration spells it, such as "N" or "3". An undeclared axis inherits
    # the entry of the axis that gave its index a range, or else has None. For example, `t(i) = x(i)` gives `t` the "N"
    # of `float(N) x`. Only the warning about an index that subscripts axes of different sizes uses this.
    declared_sizes: dict[str, tuple[str | None, ...]] = field(default_factory=dict)


class Names:
    """The names that one statement introduces and uses.

    Attributes:
        lets: The expression of each let.
        links: For each occurrence of a let's name, the let's expression.
        ranges: The start and the stop of each index that the `where` list gives a range.
        exists: The expressions of the `exists` items, whose reads limit the ranges of indices but are not evaluated.
        indices: Every index that the statement mentions, with its first occurrence, at which an error can point.
        roots: The expressions that are evaluated, which are the target's subscripts and the right side.
        left: For each subscript of the target, its name if it is a bare index such as `i`, and otherwise None.
        used: The indices in `roots` and in the lets that `roots` use, each with its first use. The statement loops
            over these indices.
        needed: The indices that need a range, which are those of `used` and of the `exists` items.
    """

    def __init__(self, statement: Statement, scope: Scope) -> None:
        self.scope = scope
        self.lets: dict[str, Expr] = {}
        self.links: dict[Expr, Expr] = {}
        self.ranges: dict[str, tuple[Expr, ...]] = {}
        self.exists: list[Expr] = []
        self.indices: dict[str, Expr] = {}
        for kind, name, args in statement.clauses:
            self._link(args)
            if name is None:
                self.exists += args
            elif kind == "let":
                self._check_unused(name, self.indices)
                self.lets[name.text] = args[0]
            else:
                # A range may be given to an index that an earlier item has already used.
                self._check_unused(name, {})
                self.ranges[name.text] = args
                self.indices.setdefault(name.text, name)
        self.roots = [*statement.target.args, *filter(None, [statement.logit, statement.value])]
        self._link(self.roots)
        if len(self.indices) > MAX_RANK:
            raise statement.target.span.error(
                f"this statement has {len(self.indices)} indices, over the limit of {MAX_RANK}.",
                "Split it, or reshape the arguments to merge axes.",
            )
        self.left = [arg.text if self.is_index(arg) else None for arg in statement.target.args]
        self.used = self.indices_in(self.roots)
        self.needed = self.used | self.indices_in(self.exists)

    def children(self, node: Expr) -> Sequence[Expr]:
        """Return the subexpressions of `node`. The name of a let has one, which is the let's expression."""
        return (self.links[node],) if node in self.links else node.args

    def is_index(self, node: Expr) -> bool:
        return node.kind == "name" and node.text in self.indices

    def misspelling(self, index: str) -> str:
        """Suggest the scalar, size or let that `index` may be a misspelling of, or return an empty string."""
        scalars = [tensor.name for tensor in self.scope.tensors.values() if not tensor.shape]
        return did_you_mean(index, [*self.scope.sizes, *scalars, *self.lets])

    def indices_in(self, roots: Sequence[Expr]) -> dict[str, Expr]:
        """Return the indices under `roots` in order of appearance, each with its first use."""
        indices: dict[str, Expr] = {}
        for node in filter(self.is_index, postorder(roots, self.children)):
            indices.setdefault(node.text, node)
        return indices

    def _link(self, roots: Sequence[Expr]) -> None:
        """Resolve the names under `roots` to the lets defined so far, and record unknown names as indices."""
        for node in postorder(roots, lambda node: node.args):
            if node.kind != "name":
                continue
            if node.text in self.lets:
                self.links[node] = self.lets[node.text]
            elif (
                node.text not in self.scope.tensors and node.text not in self.scope.sizes and node.text not in LITERALS
            ):
                self.indices.setdefault(node.text, node)

    def _check_unused(self, name: Expr, indices: dict[str, Expr]) -> None:
        """Raise if `name` already has a meaning, or is among `indices`."""
        meanings: dict[str, Container[str]] = {
            "a tensor": self.scope.tensors, "a size": self.scope.sizes, "a literal": LITERALS,
            "defined in this `where`": self.lets, "given a range": self.ranges, "used as an index": indices,
        }  # fmt: skip
        for meaning, taken in meanings.items():
            if name.text in taken:
                raise name.span.error(
                    f"`{name.text}` is already {meaning}.",
                    "Choose another name. The items of a `where` are read from left to right.",
                )
