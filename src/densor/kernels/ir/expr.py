"""Scalar expressions: one interned node type, and the constructors that fold it.

Every operation is total. A read out of range gives 0, as does an integer division by 0, so a back end
may evaluate anything anywhere and no expression can touch memory outside its operands.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from densor.kernels.ir.affine import Affine, Index, volume

BOOL, I32, I64 = np.dtype("bool"), np.dtype("int32"), np.dtype("int64")
F32, F64 = np.dtype("float32"), np.dtype("float64")

SHORT_SUM = 64  # a float32 sum of more terms than this is accumulated in float64
LONG_SUM = 1 << 16  # from here on its float32 chunks are half as long, for a relative error of 1e-6
COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
COMBINE = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}  # a reduction's binary operation


class Payload(NamedTuple):
    """What a node holds besides its arguments. Each field is set only for the operations that its comment names."""

    value: Any = None  # const: a Python bool, int or float
    form: Affine = Affine.of(0)  # affine: the combination of indices; nonneg: the combination that is compared with 0
    slot: int = -1  # read and load: the number of the operand
    shape: tuple[int, ...] = ()  # read: the shape of the operand
    size: int = 0  # load: the number of elements of the operand
    reduction: str = ""  # reduce: sum, prod, max or min
    indices: tuple[Index, ...] = ()  # reduce: the indices that it runs over
    function: str = ""  # call: the name of a builtin that has no native code
    partials: tuple[int, ...] = ()  # call: the positions of the arguments by which the builtin is differentiated


NO_PAYLOAD = Payload()


class Node:
    """An expression. Equal expressions are one object, so `is` compares them.

    The fields of its `payload` are also attributes of the node itself.
    """

    __slots__ = ("__weakref__", "args", "bounds", "dtype", "free", "op", "payload", *Payload._fields)

    def __init__(self, op: str, args: tuple[Node, ...], dtype: np.dtype, payload: Payload) -> None:
        self.op, self.args, self.dtype, self.payload = op, args, dtype, payload
        self.value, self.form, self.slot, self.shape, self.size = payload[:5]
        self.reduction, self.indices, self.function, self.partials = payload[5:]
        self.free: frozenset[Index] = _free_indices(op, args, payload)
        self.bounds: tuple[int, int] = _integer_bounds(self) if dtype.kind in "iu" else (0, 0)

    @property
    def affine(self) -> Affine | None:
        """This integer as a combination of indices, if it is one."""
        if self.op == "affine":
            return self.form
        return Affine.of(self.value) if self.op == "const" and self.dtype.kind in "iu" else None

    def equals(self, value: float) -> bool:
        return self.op == "const" and self.value == value

    def _like(self, other: Node | float) -> Node:
        return other if isinstance(other, Node) else const(other, self.dtype)

    def __add__(self, other: Node | float) -> Node:
        return apply("add", self, self._like(other))

    def __sub__(self, other: Node | float) -> Node:
        return apply("sub", self, self._like(other))

    def __mul__(self, other: Node | float) -> Node:
        return apply("mul", self, self._like(other))

    def __truediv__(self, other: Node | float) -> Node:
        return apply("div", self, self._like(other))

    def __rsub__(self, other: float) -> Node:
        return self._like(other) - self

    def __rtruediv__(self, other: float) -> Node:
        return self._like(other) / self

    def __neg__(self) -> Node:
        return apply("neg", self)

    def __lt__(self, other: Node | float) -> Node:
        return apply("lt", self, self._like(other))

    def __gt__(self, other: Node | float) -> Node:
        return apply("lt", self._like(other), self)

    def __ge__(self, other: Node | float) -> Node:
        return apply("le", self._like(other), self)

    def eq(self, other: Node | float) -> Node:
        return apply("eq", self, self._like(other))

    def __and__(self, other: Node) -> Node:
        return apply("and", self, other)

    def __or__(self, other: Node) -> Node:
        return apply("or", self, other)

    def __invert__(self) -> Node:
        return apply("not", self)


def _free_indices(op: str, args: tuple[Node, ...], payload: Payload) -> frozenset[Index]:
    if op in ("affine", "nonneg"):
        return frozenset(payload.form.indices)
    free: frozenset[Index] = frozenset()
    for arg in args:
        free = arg.free if free <= arg.free else free | arg.free
    return free.difference(payload.indices) if op == "reduce" else free


def limits(dtype: np.dtype) -> tuple[int, int]:
    """The lowest and the highest value of an integer type."""
    bits = 8 * dtype.itemsize
    return (0, (1 << bits) - 1) if dtype.kind == "u" else (-(1 << bits - 1), (1 << bits - 1) - 1)


def fits(bounds: tuple[int, int], dtype: np.dtype) -> bool:
    low, high = limits(dtype)
    return low <= bounds[0] and bounds[1] <= high


_BOUNDS: dict[str, Any] = {
    "add": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "sub": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "mul": lambda a, b: (min(x * y for x in a for y in b), max(x * y for x in a for y in b)),
    "min": lambda a, b: (min(a[0], b[0]), min(a[1], b[1])),
    "max": lambda a, b: (max(a[0], b[0]), max(a[1], b[1])),
    "mod": lambda a, b: (0, b[1] - 1) if b[0] > 0 else None,
    "floordiv": lambda a, b: (a[0] // b[0], a[1] // b[0]) if b[0] == b[1] > 0 else None,
    "select": lambda _, a, b: (min(a[0], b[0]), max(a[1], b[1])),
}


def _integer_bounds(node: Node) -> tuple[int, int]:
    """Bounds that let clamped and wrapped subscripts go unchecked."""
    found = None
    if node.affine is not None:
        found = node.affine.bounds()
    elif node.op == "cast" and node.args[0].dtype.kind in "iu":
        found = node.args[0].bounds
    elif node.op in _BOUNDS:
        found = _BOUNDS[node.op](*(arg.bounds for arg in node.args))
    return found if found and fits(found, node.dtype) else limits(node.dtype)


_nodes: weakref.WeakValueDictionary[tuple, Node] = weakref.WeakValueDictionary()
_lock = threading.RLock()


def intern(op: str, args: tuple[Node, ...], dtype: np.dtype, payload: Payload = NO_PAYLOAD) -> Node:
    """The one node with these parts."""
    # Ids keep the table from holding children alive; repr tells -0.0 from 0.0 and makes NaN equal itself.
    key = (op, tuple(map(id, args)), dtype, repr(payload.value) if op == "const" else payload is NO_PAYLOAD or payload)
    with _lock:
        node = _nodes.get(key)
        if node is None:
            node = _nodes[key] = Node(op, args, dtype, payload)
    return node


def const(value: float, dtype: np.dtype) -> Node:
    if dtype.kind in "iu":
        low, high = limits(dtype)
        return intern("const", (), dtype, Payload(value=(int(value) - low) % (high - low + 1) + low))
    with np.errstate(over="ignore"):
        return intern("const", (), dtype, Payload(value=dtype.type(value).item()))


TRUE, FALSE = const(True, BOOL), const(False, BOOL)


def affine(value: Affine | Index | int) -> Node:
    """An integer node that holds `value` exactly."""
    value = Affine.of(value)
    dtype = I32 if fits(value.bounds(), I32) else I64
    return intern("affine", (), dtype, Payload(form=value)) if value.terms else const(value.const, dtype)


def nonneg(value: Affine) -> Node:
    """Whether `value >= 0`."""
    low, high = value.bounds()
    return const(low >= 0, BOOL) if low >= 0 or high < 0 else intern("nonneg", (), BOOL, Payload(form=value))


def read(slot: int, shape: tuple[int, ...], dtype: np.dtype, subscripts: Sequence[Node]) -> Node:
    return intern("read", tuple(subscripts), dtype, Payload(slot=slot, shape=shape))


def cast(node: Node, dtype: np.dtype) -> Node:
    if node.dtype == dtype:
        return node
    if node.op == "const" and not (node.dtype.kind == "f" and dtype.kind in "iu"):
        return const(node.value, dtype)
    return intern("cast", (node,), dtype)


def select(condition: Node, then: Node, otherwise: Node | float) -> Node:
    otherwise = then._like(otherwise)
    if condition is TRUE or then is otherwise:
        return then
    if condition is FALSE:
        return otherwise
    return intern("select", (condition, then, otherwise), then.dtype)


def _fold_logic(op: str, args: tuple[Node, ...]) -> Node | None:
    a, b = args[0], args[-1]
    if op == "not":
        if a.op == "nonneg":
            return nonneg(-a.form - 1)
        return const(not a.value, BOOL) if a.op == "const" else a.args[0] if a.op == "not" else None
    neutral, absorbing = (TRUE, FALSE) if op == "and" else (FALSE, TRUE)
    if absorbing in args:
        return absorbing
    return b if a is neutral or a is b else a if b is neutral else None


def _fold_order(op: str, a: Node, b: Node) -> Node | None:
    margin = 1 if op == "lt" else 0
    if a.bounds[1] + margin <= b.bounds[0]:
        return TRUE
    return FALSE if a.bounds[0] + margin > b.bounds[1] else None


def apply(op: str, *args: Node) -> Node:
    """An elementwise operation on arguments of one type.

    Floating arithmetic is never rewritten: a derivative kernel must recompute a term bit for bit.
    """
    folded = None
    if op in ("and", "or", "not"):
        folded = _fold_logic(op, args)
    elif op in ("lt", "le") and args[0].dtype.kind in "iu":
        folded = _fold_order(op, *args)
    return folded or intern(op, args, BOOL if op in COMPARISONS else args[0].dtype)


def call(name: str, args: Sequence[Node], partials: tuple[int, ...] = ()) -> Node:
    return intern("call", tuple(args), args[0].dtype, Payload(function=name, partials=partials))


def identity(op: str, dtype: np.dtype) -> Node:
    """What a reduction gives over an empty range, and so a term that changes nothing."""
    low, high = (-math.inf, math.inf) if dtype.kind == "f" else limits(dtype)
    values = {"sum": 0, "prod": 1, "max": low, "argmax": low, "logsumexp": low, "min": high, "argmin": high}
    return const(values[op], dtype)


def wide_type(op: str, dtype: np.dtype, num_terms: int) -> np.dtype:
    """The type that a reduction is accumulated in."""
    return F64 if op in ("sum", "logsumexp") and dtype == F32 and num_terms > SHORT_SUM else dtype


def reduce(op: str, indices: Sequence[Index], term: Node) -> Node:
    """A reduction inside an expression: a sum, prod, max or min, folded in index order."""
    if volume(indices) == 0:
        return identity(op, term.dtype)
    return intern("reduce", (term,), term.dtype, Payload(reduction=op, indices=tuple(indices))) if indices else term


def all_of(conditions: Iterable[Node]) -> Node:
    result = TRUE
    for condition in conditions:
        result &= condition
    return result


def within(subscript: Node, extent: int) -> Node:
    """Whether `0 <= subscript < extent`."""
    if subscript.affine is not None:
        return nonneg(subscript.affine) & nonneg(-subscript.affine + (extent - 1))
    wide = subscript if fits((0, extent), subscript.dtype) else cast(subscript, I64)
    return (wide >= 0) & (wide < extent)


def in_range(subscripts: Sequence[Node], shape: Sequence[int]) -> Node:
    return all_of(within(subscript, extent) for subscript, extent in zip(subscripts, shape, strict=True))


def same(a: Node, b: Node) -> Node:
    """Whether two subscripts are equal."""
    if a.affine is not None and b.affine is not None:
        return nonneg(a.affine - b.affine) & nonneg(b.affine - a.affine)
    dtype = np.promote_types(a.dtype, b.dtype)
    return cast(a, dtype).eq(cast(b, dtype))
