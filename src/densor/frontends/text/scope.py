"""What each name means: tensors and sizes in a definition, lets and indices in a statement."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from densor.frontends.text.syntax import Expr, Statement, nearest
from densor.frontends.text.types import Types
from densor.kernels.ir import expr
from densor.kernels.ir.expr import Node
from densor.kernels.ir.graph import postorder

MAX_INDICES = 32
LITERALS = {"inf": math.inf, "nan": math.nan}


class Tensor(NamedTuple):
    """One value of a named array. Each statement puts its result in a new slot."""

    name: str
    slot: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def read(self, subscripts: Sequence[Node]) -> Node:
        return expr.read(self.slot, self.shape, self.dtype, subscripts)


@dataclass
class Scope:
    """The names that a statement can see. Unless `sized`, the sizes are stand-ins and prove nothing."""

    types: Types
    sizes: dict[str, int]
    sized: bool
    tensors: dict[str, Tensor] = field(default_factory=dict)
    # For each axis of a tensor, the declared size that it has, such as "N" or "3", or None if it has some other extent.
    declared_sizes: dict[str, tuple[str | None, ...]] = field(default_factory=dict)

    def __contains__(self, name: str) -> bool:
        return name in self.tensors or name in self.sizes


class Names:
    """The names of one statement: where each use of a let leads, and which are indices."""

    def __init__(self, statement: Statement, scope: Scope) -> None:
        self.scope = scope
        self.lets: dict[str, Expr] = {}
        self.links: dict[Expr, Expr] = {}
        self.ranges: dict[str, tuple[Expr, ...]] = {}
        self.exists: list[Expr] = []
        self.indices: dict[str, Expr] = {}  # with the first use of each
        for kind, name, args in statement.clauses:
            self._link(args)
            if name is None:
                self.exists += args
            elif kind == "let":
                self._claim(name, self.indices)
                self.lets[name.text] = args[0]
            else:
                self._claim(name, {})
                self.ranges[name.text] = args
                self.indices.setdefault(name.text, name)
        self.roots = [*statement.target.args, statement.value]
        self._link(self.roots)
        if len(self.indices) > MAX_INDICES:
            raise statement.target.span.error(
                f"this statement has {len(self.indices)} indices, over the limit of {MAX_INDICES}.",
                "Split it, or reshape the arguments to merge axes.",
            )
        self.left = [arg.text if self.is_index(arg) else None for arg in statement.target.args]
        self.used = self.indices_in(self.roots)
        self.needed = self.used | self.indices_in(self.exists)

    def children(self, node: Expr) -> Sequence[Expr]:
        return (self.links[node],) if node in self.links else node.args

    def is_index(self, node: Expr) -> bool:
        return node.kind == "name" and node.text in self.indices

    def misspelling(self, index: str) -> str:
        """Any unknown name becomes an index. This suggests the scalar, size or let that was meant, if any."""
        scalars = [tensor.name for tensor in self.scope.tensors.values() if not tensor.shape]
        return nearest(index, [*self.scope.sizes, *scalars, *self.lets])

    def indices_in(self, roots: Sequence[Expr]) -> dict[str, Expr]:
        """The indices under `roots`, in order of appearance."""
        found: dict[str, Expr] = {}
        for node in filter(self.is_index, postorder(roots, self.children)):
            found.setdefault(node.text, node)
        return found

    def _link(self, roots: Sequence[Expr]) -> None:
        for node in postorder(roots, lambda node: node.args):
            if node.kind != "name":
                continue
            if node.text in self.lets:
                self.links[node] = self.lets[node.text]
            elif node.text not in self.scope and node.text not in LITERALS:
                self.indices.setdefault(node.text, node)

    def _claim(self, name: Expr, indices: dict[str, Expr]) -> None:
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
