"""From the expressions of a statement to IR, checking names, ranks and kinds on the way."""

import math
from collections.abc import Collection, Mapping, Sequence

from densor._common.errors import ProgramError
from densor._common.printing import counted
from densor.frontends.text import builtins, operators
from densor.frontends.text.scope import LITERALS, Names, Tensor
from densor.frontends.text.syntax import Expr, advice_on_constant, nearest
from densor.frontends.text.types import TYPE_NAMES, Value, convert, kind
from densor.kernels.ir import expr
from densor.kernels.ir.affine import Affine
from densor.kernels.ir.expr import Node
from densor.kernels.ir.graph import postorder

_FIXES = {
    "bool": "Compare it with something, as in `x != 0`.",
    "integer": "Cast it, as in `int(x)`, or declare the parameter with an integer type.",
}


def number(node: Expr) -> Affine | float:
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


def _missing(read: Node) -> Node:
    """What a read out of range gives under tracing."""
    dtype = read.dtype
    return expr.const(math.nan if dtype.kind == "f" else 0 if dtype.kind == "b" else expr.limits(dtype)[0], dtype)


class Elaboration:
    """The value of everything under `roots`, given that of each index.

    A read that may be out of range gives a missing value there, unless it is among `safe`.
    """

    def __init__(
        self, names: Names, roots: Sequence[Expr], indices: Mapping[str, Affine], safe: Collection[Expr] = ()
    ) -> None:
        self.names, self.indices, self.safe = names, indices, safe
        self.scope, self.types = names.scope, names.scope.types
        self.values: dict[Expr, Value] = {}
        self.reads: dict[Expr, Tensor] = {}
        self._checked: dict[Node, Node] = {}  # long programs repeat a few reads and subscripts many times
        self._subscripts: dict[Value, Node] = {}
        for node in postorder(roots, names.children):
            self.values[node] = getattr(self, f"_{node.kind}")(node)

    def condition(self, node: Expr) -> Node:
        return self._as(node, "bool", "a condition")

    def subscript(self, node: Expr) -> Node:
        value = self.values[node]
        if kind(value) == "bool":
            return convert(value, expr.I32)
        if value not in self._subscripts:
            self._subscripts[value] = self._as(node, "integer", "a subscript")
        return self._subscripts[value]

    def _as(self, node: Expr, wanted: str, role: str) -> Node:
        value = self.values[node]
        if kind(value) != wanted:
            raise node.span.error(f"{role} must be of {wanted} type, not {kind(value)}.", _FIXES[wanted])
        return self.types.unify([value])[0]

    def _args(self, node: Expr) -> list[Value]:
        return [self.values[arg] for arg in node.args]

    def _number(self, node: Expr) -> Value:
        return number(node)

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
        for arg in node.args if node.text in ("&&", "||") else ():
            self.condition(arg)
        return operators.binary(self.types, node.text, *self._args(node))

    def _ternary(self, node: Expr) -> Value:
        return operators.ternary(self.types, self.condition(node.args[0]), *self._args(node)[1:])

    def _call(self, node: Expr) -> Value:
        name, args = node.text, self._args(node)
        if name in self.scope.tensors:
            return self._read(node)
        arity = 1 if name in TYPE_NAMES else builtins.ARITY.get(name)
        if arity is None:
            raise self._unknown(node)
        if len(args) != arity:
            fix = f"To reduce over an index, write a statement with `{name}=!`." if name in expr.COMBINE else ""
            raise node.span.error(
                f"`{name}` takes {counted(arity, 'argument')}, not {len(args)}.",
                fix or f"Write `{name}({', '.join('abcd'[:arity])})`.",
            )
        if name not in TYPE_NAMES:
            return builtins.call(self.types, name, args)
        return operators.cast(args[0], self.types.named(name, node.span))

    def _read(self, node: Expr) -> Node:
        tensor = self.reads[node] = self.scope.tensors[node.text]
        if len(node.args) != len(tensor.shape):
            hidden = " This tensor hides the builtin of the same name." if node.text in builtins.ARITY else ""
            raise node.span.error(
                f"`{node.text}` has rank {len(tensor.shape)}, but is read with {counted(len(node.args), 'subscript')}.",
                f"Give it one subscript for each axis.{hidden}",
            )
        read = tensor.read([self.subscript(arg) for arg in node.args])
        if node in self.safe:
            return read
        if read not in self._checked:
            self._checked[read] = expr.select(expr.in_range(read.args, tensor.shape), read, _missing(read))
        return self._checked[read]

    def _unknown(self, node: Expr) -> ProgramError:
        name = node.text
        if name in builtins.ABSENT:
            fix = "JAX has no Bessel functions of the second kind. Compute it outside and pass it in."
        elif name in self.scope.sizes or name in self.names.lets or name in self.names.indices:
            fix = f"`{name}` is a single number here, and takes no subscripts. To multiply, write `*`."
        elif name in ("sum", "prod", "logsumexp", "argmin", "argmax"):
            fix = "A reduction is a statement of its own, such as `s(i) +=! a(i, j)` or `s(i) logsumexp=! a(i, j)`."
        elif not node.args and (advice := advice_on_constant(name)):
            fix = f"Leave out the parentheses. {advice}"
        else:
            close = nearest(name, [*builtins.ARITY, *TYPE_NAMES, *self.scope.tensors])
            fix = f"{close}A tensor must be a parameter, or the target of an earlier statement."
        return node.span.error(f"unknown tensor or function `{name}`.", fix)
