"""Runs a program the slow way: every term of every statement, as an array over the whole index box."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from programs import jets, ranges
from programs.jets import Ball, Jet, Unspecified
from programs.syntax import Affine, Apply, Box, Expr, Let, Padded, Program, Read, Size, Statement, indices_of

Value = Jet | np.ndarray  # A float is a `Jet`, and an int64 or a bool is a plain array.
Arrays = Mapping[str, np.ndarray]
LARGEST = 2.0**22  # This bound keeps integers exact as floats, and floats far from overflow.
_INT32 = np.iinfo(np.int32)
_MAX_TABLE = 1 << 21

_IDENTITY = {
    "f": {"": 0.0, "+": 0.0, "*": 1.0, "min": np.inf, "max": -np.inf, "logsumexp": -np.inf},
    "i": {"": 0, "+": 0, "*": 1, "min": _INT32.max, "max": _INT32.min},
    "b": {"": False, "min": True, "max": False},
}
_FLOAT_FOLDS = {
    "": lambda table: table.map(lambda a: a[..., 0]),
    "+": jets.total,
    "*": jets.product,
    "min": jets.least,
    "max": jets.greatest,
    "logsumexp": jets.logsumexp,
}
_EXACT_FOLDS = {"": np.max, "+": np.sum, "*": np.prod, "min": np.min, "max": np.max}
_COMPARE = {
    "<": operator.lt,
    ">": operator.gt,
    "<=": operator.le,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
_INTEGER = _COMPARE | {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.floor_divide,  # NumPy too gives 0 for a divisor of 0.
    "%": np.mod,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "int32": lambda a: a.astype(np.int64),
    "!": np.logical_not,
}
_FLOAT: dict[str, Callable[..., Value]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": lambda a, b: a * jets.reciprocal(b),
    "neg": operator.neg,
    "float": lambda a: a,
    "fma": lambda a, b, c: a * b + c,
    "min": lambda a, b: jets.least(jets.side_by_side(a, b)),
    "max": lambda a, b: jets.greatest(jets.side_by_side(a, b)),
    "logaddexp": lambda a, b: jets.logsumexp(jets.side_by_side(a, b)),
    "atan2": lambda y, x: jets.unary("atan", y * jets.reciprocal(x)),  # The generator keeps x positive.
    "softplus": lambda a: jets.logsumexp(jets.side_by_side(a, a.constant(a.value.exact(0.0)))),
    "isnan": lambda a: np.isnan(a.value.mid),
    "isinf": lambda a: np.isinf(a.value.mid),
    "isfinite": lambda a: np.isfinite(a.value.mid),
}
_STEPS = {
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "int32": np.trunc,
    "round": lambda a: np.trunc(a + np.copysign(0.5, a)),
}


def numbers(value: Value) -> np.ndarray:
    return value.value.mid if isinstance(value, Jet) else value


def kind_of(value: Value) -> str:
    return numbers(value).dtype.kind


def _arranged(move: Callable[..., np.ndarray], *values: Value) -> Value:
    return jets.combine(move, *values) if isinstance(values[0], Jet) else move(*values)


def _where(condition: np.ndarray, yes: Value, no: Value) -> Value:
    return _arranged(lambda a, b: np.where(condition, a, b), yes, no)


def _fold(op: str, table: Value) -> Value:
    if isinstance(table, Jet):
        return _FLOAT_FOLDS[op](table)
    if op in ("+", "*") and np.any(_EXACT_FOLDS[op](np.maximum(abs(table), 1.0), -1) > LARGEST):
        raise Unspecified("an integer reduction that may overflow")
    return _EXACT_FOLDS[op](table, -1)


@dataclass
class State:
    """The tensors after some statements, and what happened on the way."""

    zero: Jet
    tensors: dict[str, Value]
    declared: dict[str, tuple[int, ...]] = field(default_factory=dict)
    boxes: tuple[Box, ...] = ()
    out_of_range: frozenset[str] = frozenset()  # Holds "read" or "write" if such an access was out of range.

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self.declared | {name: numbers(tensor).shape for name, tensor in self.tensors.items()}

    def as_float(self, value: Value | float) -> Jet:
        return value if isinstance(value, Jet) else self.zero.constant(self.zero.value.exact(value))

    def filled(self, kind: str, shape: Sequence[int], number: float) -> Value:
        return self.as_float(np.full(shape, number)) if kind == "f" else np.full(shape, number)

    def after(self, statement: Statement) -> "State":
        box = ranges.infer(statement, self.shapes)
        evaluation = _Evaluation(self, box)
        with np.errstate(all="ignore"):
            tensor = _arranged(np.asarray, evaluation.write(statement))
        return replace(
            self,
            tensors=self.tensors | {statement.target.tensor: tensor},
            boxes=(*self.boxes, box),
            out_of_range=self.out_of_range | evaluation.out_of_range,
        )


class _Evaluation:
    """The evaluation of one statement. A `live` mask marks the points of the box at which an expression counts."""

    def __init__(self, state: State, box: Box) -> None:
        self.state, self.box = state, box
        self.shape = tuple(map(len, box.values()))
        self.grid = dict(zip(box, np.ix_(*(np.arange(r.start, r.stop) for r in box.values())), strict=True))
        self.everywhere = np.asarray(all(self.shape))
        self.out_of_range: set[str] = set()

    def value(self, node: Expr, live: np.ndarray) -> Value:
        match node:
            case Affine(terms, const):
                return np.asarray(sum((c * self.grid[name] for name, c in terms), const))
            case Size(number) | int(number):
                return np.asarray(number)
            case float(number):
                exact = self.state.zero.value.exact(number)
                rounded = np.isfinite(number) and float(np.float32(number)) != number
                return self.state.zero.constant(exact.widened(exact.unit * abs(number) if rounded else 0.0))
            case Let(_, value):
                return self.value(value, live)
            case Read():
                return self.read(node, live)
            case Padded(read, axis, extent, fill):
                at = self.value(read.subscripts[axis], live)
                return self.choose((at >= 0) & (at < extent), read, fill, live)
            case Apply("?", (condition, yes, no)):
                return self.choose(self.value(condition, live), yes, no, live)
            case Apply("&&", (a, b)):
                return (first := self.value(a, live)) & self.value(b, live & first)
            case Apply("||", (a, b)):
                return (first := self.value(a, live)) | self.value(b, live & ~first)
            case Apply(op, args):
                values = [self.checked(self.value(arg, live), live) for arg in args]
                return self.checked(self.apply(op, values, live), live)
        raise TypeError(node)

    def choose(self, condition: np.ndarray, yes: Expr, no: Expr, live: np.ndarray) -> Value:
        branches = [self.value(yes, live & condition), self.value(no, live & ~condition)]
        if any(isinstance(branch, Jet) for branch in branches):
            branches = list(map(self.state.as_float, branches))
        return _where(condition, *branches)

    def checked(self, value: Value, live: np.ndarray) -> Value:
        is_unsafe = abs(numbers(value) * 1.0) > LARGEST
        if isinstance(value, Jet):
            is_unsafe = is_unsafe | ~(value.value.radius <= 0.05 * np.fmax(abs(value.value.mid), 1))
        if np.any(live & is_unsafe):
            raise Unspecified("a number too large or too uncertain to compute with")
        return value

    def apply(self, op: str, args: Sequence[Value], live: np.ndarray) -> Value:
        if op in _INTEGER and not any(isinstance(arg, Jet) for arg in args):
            return np.asarray(_INTEGER[op](*args))
        floats = list(map(self.state.as_float, args))
        x = floats[0].value
        if op in _COMPARE:
            y = floats[1].value
            if np.any(live & (abs(x.mid - y.mid) < x.radius + y.radius)):
                raise Unspecified("a comparison that rounding decides")
            return np.asarray(_COMPARE[op](x.mid, y.mid))
        if op in _STEPS:
            return self.step(op, x, live)
        if op == "pow":
            return self.power(*floats, args[1])
        return jets.unary(op, *floats) if op in jets.UNARY else _FLOAT[op](*floats)

    def step(self, op: str, x: Ball, live: np.ndarray) -> Value:
        if np.any(live & (_STEPS[op](x.mid - x.radius) < _STEPS[op](x.mid + x.radius))):
            raise Unspecified("a step that rounding decides")
        if op != "int32":
            return self.state.as_float(_STEPS[op](x.mid))
        if np.any(live & np.isnan(x.mid)):
            raise Unspecified("NaN as an integer")
        return np.asarray(x.mid).astype(np.int64)

    def power(self, base: Jet, exponent: Jet, as_given: Value) -> Jet:
        if isinstance(as_given, Jet):
            return jets.unary("exp", exponent * jets.unary("log", base))
        result = base
        for _ in range(int(as_given) - 1):
            result = result * base
        return Jet((result.value.widened(result.value.unit * abs(result.value.mid)), *result.parts[1:]))

    def cells(self, access: Read, shape: Sequence[int], live: np.ndarray, what: str) -> np.ndarray:
        """Return row-major positions in a tensor. A subscript out of range gives the position just past the end."""
        position, inside = np.asarray(0), np.asarray(True)
        for subscript, extent in zip(access.subscripts, shape, strict=True):
            at = self.value(subscript, live)
            position, inside = position * extent + at, inside & (at >= 0) & (at < extent)
        if np.any(live & ~inside):
            self.out_of_range.add(what)
        return np.where(inside, position, math.prod(shape))

    def read(self, read: Read, live: np.ndarray) -> Value:
        tensor = self.state.tensors[read.tensor]
        cells = self.cells(read, numbers(tensor).shape, live, "read")
        missing = self.state.filled(kind_of(tensor), (), {"f": np.nan, "i": _INT32.min, "b": False}[kind_of(tensor)])
        return _arranged(lambda a, b: np.asarray(np.append(a, b)[cells]), tensor, missing)

    def flat(self, array: np.ndarray) -> np.ndarray:
        return np.broadcast_to(array, self.shape).ravel()

    def rows(self, cells: np.ndarray, size: int) -> np.ndarray:
        """Return, for each cell, the points of the box that land in it, in order and padded with -1."""
        points = np.argsort(cells, kind="stable")[: np.count_nonzero(cells < size)]
        counts = np.bincount(cells[points], minlength=size)
        if size * counts.max(initial=1) > _MAX_TABLE:
            raise Unspecified("a scatter too uneven to tabulate")
        rows = np.full((size, counts.max(initial=1)), -1)
        rows[np.arange(rows.shape[1]) < counts[:, None]] = points
        return rows

    def position(self, statement: Statement, table: Value) -> np.ndarray:
        (span,) = (self.box[name] for name in statement.reduced)
        if not span:
            return np.full(len(numbers(table)), -1)
        x = self.state.as_float(table).value
        x = -x if statement.op == "argmin" else x
        if np.isnan(x.mid).any() or jets.contenders(x)[1].any():
            raise Unspecified("a position that rounding or NaN decides")
        return span.start + x.mid.argmax(-1)

    def write(self, statement: Statement) -> Value:
        """Return the target's new value."""
        target, op = statement.target, statement.op
        left = [] if statement.is_scatter else [self.box[name] for name in indices_of(target)]
        shape = self.state.shapes.get(target.tensor, tuple(map(len, left)))
        term = self.value(statement.term, self.everywhere)
        rows = self.rows(self.flat(self.cells(target, shape, self.everywhere, "write")), math.prod(shape))
        identity = self.state.filled(kind_of(term), (), _IDENTITY[kind_of(term)][op.removeprefix("arg")])
        table = _arranged(lambda a, b: np.append(self.flat(a), b)[rows], term, identity)
        new = self.position(statement, table) if op.startswith("arg") else _fold(op, table)
        new = _arranged(lambda a: np.reshape(a, shape), new)
        if (old := self.state.tensors.get(target.tensor)) is None:
            return new
        if not statement.resets:
            new = _fold(op, _arranged(lambda a, b: np.stack([a, b], -1), old, new))
        covered = np.zeros(shape, bool)
        covered[tuple(slice(span.start, span.stop) for span in left)] = True
        return _where(covered, new, old)


def as_value(array: np.ndarray, dtype: np.dtype, directions: Sequence[np.ndarray] = ()) -> Value:
    if array.dtype.kind != "f":
        return array if array.dtype == bool else array.astype(np.int64)
    value = Ball(array.astype(np.float64), np.zeros(array.shape), jets.rounding_unit(dtype))
    # A direction is never taken as exact, since reverse mode rounds in other places than this does.
    slopes = [value.exact(each).widened(value.unit * abs(each)) for each in directions]
    return Jet((value, *slopes, value.exact(0.0)) if slopes else (value,))


def initial(program: Program, inputs: Arrays, directions: Sequence[Arrays] = ()) -> State:
    zero = as_value(np.zeros(()), program.dtype, [np.zeros(()) for _ in directions])
    tensors = {
        name: as_value(array, program.dtype, [each.get(name, np.zeros(array.shape)) for each in directions])
        for name, array in inputs.items()
    }
    return State(zero, tensors, {name: shape for name, (_, shape) in program.declared.items()})


def run(program: Program, inputs: Arrays, directions: Sequence[Arrays] = ()) -> State:
    """Return every tensor's final value. Given two directions, add its derivatives along each and along both."""
    return functools.reduce(State.after, program.statements, initial(program, inputs, directions))
