"""Where each expression is evaluated, given the `?:`, `&&` and `||` around it, and what that proves."""

from collections.abc import Sequence
from typing import NamedTuple

from densor.frontends.text.elaborate import Elaboration
from densor.frontends.text.syntax import Expr
from densor.kernels.ir import expr
from densor.kernels.ir.affine import Affine
from densor.kernels.ir.expr import Node
from densor.kernels.ir.graph import postorder

_MAX_FACTS = 64  # keeps long chains of conditions linear; a read left unproved is checked at run time


class Guard(NamedTuple):
    """The exact condition, and some affine values that it shows to be at least 0."""

    condition: Node = expr.TRUE
    facts: tuple[Affine, ...] = ()
    is_branch: bool = False

    def implies(self, value: Affine) -> bool:
        """Whether the facts show that `value >= 0`."""
        for fact in self.facts:
            index, coefficient = fact.terms[0]
            for factor in {1, max(value.coefficient(index) // coefficient, 1)}:
                if (value - fact * factor).bounds()[0] >= 0:
                    return True
        return self.condition is expr.FALSE

    def under(self, condition: Node) -> "Guard":
        return Guard(self.condition & condition, (self.facts + _facts(condition))[-_MAX_FACTS:], True)

    def union(self, other: "Guard") -> "Guard":
        facts = tuple(fact for fact in self.facts if fact in other.facts)
        condition = self.condition | other.condition
        return Guard(condition, facts, self.is_branch and other.is_branch)


def _facts(condition: Node) -> tuple[Affine, ...]:
    found: list[Affine] = []
    pending = [(condition, True)]
    for _ in range(4 * _MAX_FACTS):
        if not pending:
            break
        node, holds = pending.pop()
        if node.op == "nonneg":
            found.append(node.form if holds else -node.form - 1)
        elif node.op in ("not", "and" if holds else "or"):
            pending += [(arg, holds != (node.op == "not")) for arg in node.args]
    return tuple(found)


def _of_children(node: Expr, guard: Guard, done: Elaboration) -> list[Guard]:
    if node.kind == "ternary" or (node.kind == "binary" and node.text in ("&&", "||")):
        first = done.condition(node.args[0])
        return [guard, *map(guard.under, {"?": (first, ~first), "&&": (first,), "||": (~first,)}[node.text])]
    return [guard] * len(done.names.children(node))


def guards(done: Elaboration, roots: Sequence[Expr]) -> dict[Expr, Guard]:
    """The guard of each expression under `roots`."""
    found = dict.fromkeys(roots, Guard())
    for node in reversed(postorder(roots, done.names.children)):
        for child, guard in zip(done.names.children(node), _of_children(node, found[node], done), strict=True):
            found[child] = found[child].union(guard) if child in found else guard
    return found
