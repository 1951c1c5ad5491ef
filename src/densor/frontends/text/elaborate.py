"""Elaboration: the translation of a statement's expressions into the IR, with checks of names, ranks and types.

This file also finds the *guard* of each expression, which is the condition under which the `?:`, `&&` and `||` around
it let it be evaluated. A read has to be in range only where its guard holds. In `i > 0 ? x(i - 1) : 0`, the guard of
the read gives the *fact* `i - 1 >= 0`, and that proves the subscript's lower bound. A fact always has the form
`a >= 0`, and is stored as `a`, which is an `Affine`: a constant plus integer multiples of indices. A *branch* is an arm
of `?:`, or the right side of `&&` or `||`.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from densor._common.errors import ProgramError
from densor._common.printing import counted
from densor.frontends.text import operators
from densor.frontends.text.scope import LITERALS, Names
from densor.frontends.text.syntax import Expr, advice_on_constant, did_you_mean
from densor.frontends.text.types import TYPE_NAMES, Value, convert, kind
from densor.kernels.ir import expr
from densor.kernels.ir.affine import Affine
from densor.kernels.ir.expr import Node
from densor.kernels.ir.graph import postorder
from densor.kernels.ir.program import Buffer

# A guard keeps at most this many facts, so that a long chain of conditions takes linear time. The limit was picked by
# hand. Dropping a fact is safe, since a read that is left unproved is checked at run time.
_MAX_FACTS = 64
# The advice for a value that is not a bool, or not an integer, where one is required. The keys are from `types.kind`.
_FIXES = {
    "bool": "Compare it with something, as in `x != 0`.",
    "integer": "Cast it, as in `int(x)`, or declare the parameter with an integer type.",
}


def number(node: Expr) -> Affine | float:
    """Return the value of a number literal: an exact integer, or a float."""
    text = node.text.lower()
    hexadecimal = text.startswith("0x")
    if hexadecimal and ("." in text or "p" in text):
        try:
            return float.fromhex(text)
        except OverflowError:
            return math.inf
    if not hexadecimal and not text.isdigit():
        return float(text)
    digits = text.removeprefix("0x").lstrip("0") or "0"
    if len(digits) > 20 or (value := int(digits, 16 if hexadecimal else 10)) >= 1 << 64:
        raise node.span.error("this integer does not fit in 64 bits.", "Write it with a decimal point.")
    return Affine.of(value)


def _fill_value(read: Node) -> Node:
    """Return the value of `read` where a subscript is out of range: NaN, the lowest integer, or false."""
    if read.dtype.kind == "b":
        return expr.FALSE
    return expr.const(math.nan if read.dtype.kind == "f" else expr.limits(read.dtype).low, read.dtype)


class Guard(NamedTuple):
    """The condition under which an expression is evaluated.

    `facts` are affine combinations that are known to be at least 0 wherever `condition` holds. `is_branch` says whether
    every use of the expression is inside a branch, even if the branch's condition is always true.
    """

    condition: Node = expr.TRUE
    facts: tuple[Affine, ...] = ()
    is_branch: bool = False

    def implies(self, value: Affine) -> bool:
        """Return whether the facts prove that `value >= 0`. False means only that no proof was found."""
        # If `value - factor * fact` is never negative, then `value >= factor * fact >= 0`. The factors tried are 1,
        # and the one that would cancel the fact's first index.
        for fact in self.facts:
            index, coefficient = fact.terms[0]
            for factor in {1, max(value.coefficient(index) // coefficient, 1)}:
                if (value - fact * factor).bounds().low >= 0:
                    return True
        return self.condition is expr.FALSE  # Anything holds in a branch that is never taken.

    def under(self, condition: Node) -> "Guard":
        """Return the guard of a branch that is inside this guard, and is taken where `condition` holds."""
        return Guard(self.condition & condition, (self.facts + _facts(condition))[-_MAX_FACTS:], True)

    def union(self, other: "Guard") -> "Guard":
        """Return the guard of an expression that is evaluated under either of two guards."""
        facts = tuple(fact for fact in self.facts if fact in other.facts)
        return Guard(self.condition | other.condition, facts, self.is_branch and other.is_branch)


def _facts(condition: Node) -> tuple[Affine, ...]:
    """Return some affine combinations that are at least 0 wherever `condition` holds."""
    facts: list[Affine] = []
    # Each entry is a condition and its known truth value. If an `and` is true, both its operands are true, and if an
    # `or` is false, both are false.
    pending = [(condition, True)]
    # The number of visits is limited, so that a huge condition takes bounded time.
    for _ in range(4 * _MAX_FACTS):
        if not pending:
            break
        node, holds = pending.pop()
        if node.op == "nonneg":  # This is the IR's condition `node.form >= 0`, where `node.form` is an `Affine`.
            facts.append(node.form if holds else -node.form - 1)
        elif node.op in ("not", "and" if holds else "or"):
            pending += [(arg, holds != (node.op == "not")) for arg in node.args]
    return tuple(facts)


class Elaboration:
    """The translation of the expressions `roots` and of all their subexpressions.

    `indices` maps the name of each index in the source to its value in terms of the IR's indices.

    `values` holds the value of each expression, and `reads` holds the buffer that each read of a tensor refers to. A
    read is wrapped in a range test, and gives `_fill_value` where that fails. The test is left out for the reads in
    `safe`, which the caller has proved to be in range.
    """

    def __init__(
        self, names: Names, roots: Sequence[Expr], indices: Mapping[str, Affine], safe: Collection[Expr] = ()
    ) -> None:
        self.names, self.indices, self.safe = names, indices, safe
        self.scope, self.types = names.scope, names.scope.types
        self.values: dict[Expr, Value] = {}
        self.reads: dict[Expr, Buffer] = {}
        # These two are caches. Long programs repeat a few reads and subscripts many times.
        self._tested_reads: dict[Node, Node] = {}
        self._subscripts: dict[Value, Node] = {}
        for node in postorder(roots, names.children):
            # Each `Expr.kind` has its own method: `_binary` for "binary", and so on.
            self.values[node] = getattr(self, f"_{node.kind}")(node)

    def condition(self, node: Expr) -> Node:
        """Return the value of `node`, or raise if it is not a bool."""
        return self._require(node, "bool", "a condition")

    def subscript(self, node: Expr) -> Node:
        """Return the value of `node` as an integer node. A bool is converted, and a float is refused."""
        value = self.values[node]
        if kind(value) == "bool":
            return convert(value, expr.I32)
        if value not in self._subscripts:
            self._subscripts[value] = self._require(node, "integer", "a subscript")
        return self._subscripts[value]

    def guards(self, roots: Sequence[Expr]) -> dict[Expr, Guard]:
        """Return the guard of each expression under `roots`.

        An expression that a `where` list names may be used in several places, and gets the union of their guards.
        """
        guards = dict.fromkeys(roots, Guard())
        for node in reversed(postorder(roots, self.names.children)):
            for child, guard in zip(self.names.children(node), self._child_guards(node, guards[node]), strict=True):
                guards[child] = guards[child].union(guard) if child in guards else guard
        return guards

    def _child_guards(self, node: Expr, guard: Guard) -> list[Guard]:
        if node.kind == "ternary" or (node.kind == "binary" and node.text in ("&&", "||")):
            first = self.condition(node.args[0])
            return [guard, *map(guard.under, {"?": (first, ~first), "&&": (first,), "||": (~first,)}[node.text])]
        return [guard] * len(self.names.children(node))

    def _require(self, node: Expr, wanted: str, role: str) -> Node:
        """Return the value of `node`, or raise if its `types.kind` is not `wanted`. `role` names `node` in errors."""
        value = self.values[node]
        if kind(value) != wanted:
            raise node.span.error(f"{role} must be of {wanted} type, not {kind(value)}.", _FIXES[wanted])
        return self.types.unify([value])[0]

    def _args(self, node: Expr) -> list[Value]:
        return [self.values[arg] for arg in node.args]

    _number = staticmethod(number)

    def _name(self, node: Expr) -> Value:
        if node in self.names.links:
            return self.values[self.names.links[node]]
        if node.text in self.scope.tensors:
            return self._read(node)
        if node.text in self.scope.sizes:
            return Affine.of(self.scope.sizes[node.text])
        return LITERALS[node.text] if node.text in LITERALS else self.indices[node.text]

    def _unary(self, node: Expr) -> Value:
        if node.text == "!" and kind(self.values[node.args[0]]) != "bool":
            raise node.span.error(
                f"`!` negates a bool, not a value of {kind(self.values[node.args[0]])} type.",
                f"{_FIXES['bool']} A reduction is written with no space inside, as `+=!` or `max=!`.",
            )
        return operators.unary(self.types, node.text, *self._args(node))

    def _binary(self, node: Expr) -> Value:
        if node.text in ("&&", "||"):
            for arg in node.args:
                self.condition(arg)
        return operators.binary(self.types, node.text, *self._args(node))

    def _ternary(self, node: Expr) -> Value:
        return operators.ternary(self.types, self.condition(node.args[0]), *self._args(node)[1:])

    def _call(self, node: Expr) -> Value:
        """Translate `name(...)`, which is a read, a cast or a builtin."""
        name, args = node.text, self._args(node)
        if name in self.scope.tensors:
            return self._read(node)
        arity = 1 if name in TYPE_NAMES else operators.ARITY.get(name)
        if arity is None:
            raise self._unknown_name_error(node)
        if len(args) != arity:
            fix = f"To reduce over an index, write a statement with `{name}=!`." if name in expr.COMBINE else ""
            raise node.span.error(
                f"`{name}` takes {counted(arity, 'argument')}, not {len(args)}.",
                fix or f"Write `{name}({', '.join('abcd'[:arity])})`.",
            )
        if name not in TYPE_NAMES:
            return operators.builtin(self.types, name, args)
        return operators.cast(args[0], self.types.named(name, node.span))

    def _read(self, node: Expr) -> Node:
        tensor = self.reads[node] = self.scope.tensors[node.text]
        if len(node.args) != len(tensor.shape):
            shadowing = " This tensor hides the builtin of the same name." if node.text in operators.ARITY else ""
            raise node.span.error(
                f"`{node.text}` has rank {len(tensor.shape)}, but is read with {counted(len(node.args), 'subscript')}.",
                f"Give it one subscript for each axis.{shadowing}",
            )
        read = tensor.read([self.subscript(arg) for arg in node.args])
        if node in self.safe:
            return read
        if read not in self._tested_reads:
            self._tested_reads[read] = expr.select(expr.in_range(read.args, tensor.shape), read, _fill_value(read))
        return self._tested_reads[read]

    def _unknown_name_error(self, node: Expr) -> ProgramError:
        name = node.text
        if name in operators.UNSUPPORTED:
            fix = "JAX has no Bessel functions of the second kind. Compute it outside and pass it in."
        elif name in self.scope.sizes or name in self.names.lets or name in self.names.indices:
            fix = f"`{name}` is a single number here, and takes no subscripts. To multiply, write `*`."
        elif name in ("sum", "prod", "logsumexp", "argmin", "argmax"):
            fix = "A reduction is a statement of its own, such as `s(i) +=! a(i, j)` or `s(i) logsumexp=! a(i, j)`."
        elif not node.args and (advice := advice_on_constant(name)):
            fix = f"Leave out the parentheses. {advice}"
        else:
            close = did_you_mean(name, [*operators.ARITY, *TYPE_NAMES, *self.scope.tensors])
            fix = f"{close}A tensor must be a parameter, or the target of an earlier statement."
        return node.span.error(f"unknown tensor or function `{name}`.", fix)
