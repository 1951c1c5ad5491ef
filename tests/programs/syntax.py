"""Programs as data, and their source text."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

Box = Mapping[str, range]


@dataclass(frozen=True)
class Affine:
    """A whole-number combination of indices, as a subscript or as a number."""

    terms: tuple[tuple[str, int], ...] = ()
    const: int = 0

    def bounds(self, box: Box) -> tuple[int, int]:
        ends = [(c * box[name].start, c * (box[name].stop - 1), c) for name, c in self.terms]
        low = sum(first if c > 0 else last for first, last, c in ends)
        high = sum(last if c > 0 else first for first, last, c in ends)
        return self.const + low, self.const + high


@dataclass(frozen=True)
class Size:
    """An extent used as a number."""

    extent: int


@dataclass(frozen=True)
class Read:
    tensor: str
    subscripts: tuple["Expr", ...] = ()


@dataclass(frozen=True)
class Padded:
    """The value of `read` where its subscript on `axis` lies in `0:extent`, and `fill` elsewhere."""

    read: Read
    axis: int
    extent: int
    fill: float


@dataclass(frozen=True)
class Apply:
    """An operator, a builtin or a cast. `neg` is the prefix minus and `?` the conditional."""

    op: str
    args: tuple["Expr", ...]


@dataclass(frozen=True)
class Let:
    name: str
    value: "Expr"


Expr = Affine | Size | Read | Padded | Apply | Let | int | float


def apply(op: str, *args: Expr) -> Apply:
    return Apply(op, args)


def index(name: str) -> Affine:
    return Affine(((name, 1),))


def children(node: Expr) -> tuple[Expr, ...]:
    match node:
        case Read(_, args) | Apply(_, args):
            return args
        case Padded(child) | Let(_, child):
            return (child,)
    return ()


def walk(*roots: Expr) -> Iterator[Expr]:
    """Yield every node, with children before their parents."""
    for root in roots:
        yield from walk(*children(root))
        yield root


def indices_of(*roots: Expr) -> list[str]:
    affines = (node for node in walk(*roots) if isinstance(node, Affine))
    return list(dict.fromkeys(name for affine in affines for name, _ in affine.terms))


@dataclass(frozen=True)
class Statement:
    """`target op= term`, where an empty `op` is plain assignment and `resets` is the `!`."""

    target: Read
    op: str
    resets: bool
    term: Expr
    ranges: Box
    exists: tuple[Read, ...] = ()

    @property
    def is_scatter(self) -> bool:
        return any(sub not in map(index, indices_of(sub)) for sub in self.target.subscripts)

    @property
    def reduced(self) -> list[str]:
        return [name for name in indices_of(self.term) if name not in indices_of(self.target)]


@dataclass
class Program:
    """A definition and its inputs. Extents in `named` are written as size symbols, and the rest as numbers."""

    dtype: np.dtype
    inputs: dict[str, np.ndarray] = field(default_factory=dict)
    statements: list[Statement] = field(default_factory=list)
    results: list[str] = field(default_factory=list)
    declared: dict[str, tuple[str, tuple[int, ...]]] = field(default_factory=dict)  # The declared result types.
    named: frozenset[int] = frozenset()

    @property
    def static_sizes(self) -> list[int]:
        """The arguments of the `size` parameters, which follow the tensors."""
        return sorted(self.named - {extent for array in self.inputs.values() for extent in array.shape})

    @property
    def source(self) -> str:
        return _Printer(self.named).program(self)


TYPE_NAMES = {"f": "float", "i": "int32", "b": "bool"}
COMPARISONS = ("<", ">", "<=", ">=", "==", "!=")
_CHOICE, _SUM, _PREFIX, _ATOM = 0, 4, 6, 7
_BINDING = {"||": 1, "&&": 2, **dict.fromkeys(COMPARISONS, 3), "+": _SUM, "-": _SUM, "*": 5, "/": 5, "%": 5}


@dataclass
class _Printer:
    """Writes only the parentheses that the grammar needs, so that precedence is tested too."""

    named: frozenset[int]

    def program(self, program: Program) -> str:
        parameters = [self.typed(name, a.dtype.kind, a.shape) for name, a in program.inputs.items()]
        parameters += [f"size {self.size(extent)}" for extent in program.static_sizes]
        results = [
            self.typed(name, *program.declared[name]) if name in program.declared else name for name in program.results
        ]
        body = "".join(f"    {self.statement(statement)}\n" for statement in program.statements)
        return f"def f({', '.join(parameters)}) -> ({', '.join(results)}) {{\n{body}}}\n"

    def size(self, extent: int) -> str:
        return f"N{extent}" if extent in self.named else str(extent)

    def typed(self, name: str, kind: str, shape: tuple[int, ...]) -> str:
        dims = f"({', '.join(map(self.size, shape))})" if shape else ""
        return f"{TYPE_NAMES[kind]}{dims} {name}"

    def statement(self, statement: Statement) -> str:
        lets = {node.name: node for node in walk(statement.target, statement.term) if isinstance(node, Let)}
        items = [f"{name} in {span.start}:{self.size(span.stop)}" for name, span in statement.ranges.items()]
        items += [f"{name} = {self.text(let.value)}" for name, let in lets.items()]
        items += [f"exists {self.text(read)}" for read in statement.exists]
        operator = f"{statement.op}={'!' if statement.op and statement.resets else ''}"
        where = f" where {', '.join(items)}" if items else ""
        return f"{self.text(statement.target)} {operator} {self.text(statement.term)}{where}"

    def text(self, node: Expr, at_least: int = _CHOICE) -> str:
        text, binding = self.with_binding(node)
        return text if binding >= at_least else f"({text})"

    def with_binding(self, node: Expr) -> tuple[str, int]:
        match node:
            case Affine():
                text = _affine_text(node)
                return text, _ATOM if text.isalnum() else _SUM
            case Size(extent):
                return self.size(extent), _ATOM
            case Let(name) | Read(name, ()):
                return name, _ATOM
            case Padded(read, axis, extent, fill):
                at = read.subscripts[axis]
                inside = apply("&&", apply(">=", at, 0), apply("<", at, Size(extent)))
                return self.with_binding(apply("?", inside, read, fill))
            case Apply("?", (condition, yes, no)):
                return f"{self.text(condition, 1)} ? {self.text(yes, 1)} : {self.text(no)}", _CHOICE
            case Apply("neg" | "!" as op, (a,)):
                return ("-" if op == "neg" else "!") + self.text(a, _ATOM), _PREFIX
            case Apply(op, (a, b)) if op in _BINDING:
                return f"{self.text(a, _BINDING[op])} {op} {self.text(b, _BINDING[op] + 1)}", _BINDING[op]
            case Apply(name, args) | Read(name, args):
                return f"{name}({', '.join(map(self.text, args))})", _ATOM
        return repr(node), _PREFIX if node < 0 else _ATOM


def _affine_text(affine: Affine) -> str:
    parts = [{1: name, -1: f"-{name}"}.get(c, f"{c}*{name}") for name, c in affine.terms]
    if affine.const or not parts:
        parts.append(str(affine.const))
    return " + ".join(parts).replace("+ -", "- ")
