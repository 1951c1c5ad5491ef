"""Comprehensions as text, for `explain`."""

from collections import Counter
from collections.abc import Sequence

from densor.kernels.ir.affine import Index
from densor.kernels.ir.comprehension import Comprehension
from densor.kernels.ir.expr import Node

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "/", "mod": "%",
    "lt": "<", "le": "<=", "eq": "==", "ne": "!=", "and": "&&", "or": "||",
}  # fmt: skip
_ASSIGN = {"sum": "+", "prod": "*"}
_LONGEST = 70  # a longer subexpression gets a line of its own


def _box(indices: Sequence[Index]) -> str:
    return ", ".join(f"{index.name} in 0:{index.extent}" for index in indices)


def _bare(text: str) -> str:
    """Without the parentheses that `_format` puts round a whole expression."""
    return text[1:-1] if text.startswith("(") else text


def _format(node: Node, args: list[str], names: Sequence[str]) -> str:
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
            return f"{node.reduction}({listed} for {_box(node.indices)})"
        case "call":
            return f"{node.function}({listed})"
    return f"({args[0]} {_INFIX[node.op]} {args[1]})" if node.op in _INFIX else f"{node.op}({listed})"


def format_comprehension(comp: Comprehension, target: str, names: Sequence[str]) -> list[str]:
    """Lines that show `comp`. Shared subexpressions are named, so the text is linear in the graph."""
    uses = Counter(arg for node in comp.nodes for arg in node.args)
    text: dict[Node, str] = {}
    lines: list[str] = []
    for node in comp.nodes:
        text[node] = _format(node, [text[arg] for arg in node.args], names)
        if node.args and node is not comp.term and (uses[node] > 1 or len(text[node]) > _LONGEST):
            lines.append(f"%{len(lines)} = {_bare(text[node])}")
            text[node] = f"%{len(lines) - 1}"
    assign = "=" if comp.is_pointwise else f"{_ASSIGN.get(comp.op, comp.op)}=!"
    left = ", ".join(_bare(text[subscript]) for subscript in comp.subscripts)
    where = f" where {_box(comp.indices)}" if comp.indices else ""
    return [*lines, f"{target}({left}) {assign} {_bare(text[comp.term])}{where}"]
