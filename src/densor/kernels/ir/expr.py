"""Scalar expressions: one node type, and the constructors that simplify nodes as they build them.

A node's `op` is one of the following. `Payload` lists the fields that each kind has besides its arguments.

- `const` is a number. `affine` is a combination of loop variables (*indices*) with integer coefficients, such as
  `2*i + k - 1`. `nonneg` tests whether such a combination is at least 0.
- `read` is an element of an operand, and its arguments are the subscripts. An *operand* is an array that the expression
  names by a number, its *slot*. The *native* back ends, `cpu` and `cuda`, replace each `read` by a `load` from a flat
  address. A load's arguments are the affine part of the offset, the rest of the offset, and the condition that the read
  is in range.
- `reduce` is a reduction of its argument over some indices. It lets fusion inline a temporary array, such as a matrix
  of squared distances, into the expressions that read it. An index is *free* in an expression if no `reduce` in the
  expression runs over it.
- `cast` converts its argument to the node's type, and `select` is `condition ? then : otherwise`.
- `fallback` is a select between a quick formula and a slow one that is seldom needed. Only back ends see it.
- `stored` has two arguments with the same value: a read, which gives its value, and a formula, which gives its
  derivative.
- `call` applies a function of `jax_functions.py`.
- `custom` has the value of its first argument, and a derivative that its own rule computes from the other arguments.
  One of those other arguments may be a whole array, written as a `reduce` node whose reduction is "array". Back ends
  see neither `custom` nodes nor "array" reductions.
- `ranked` and `weighted` each pair two expressions as the term of a reduction that needs both. See `comprehension.py`.
- Every other operation is elementwise. `backends/xla/ops.py` lists them, each with its meaning in JAX. The native back
  ends add a few of their own, such as `fma`.

The rest of the compiler relies on three rules.

- Every operation is defined for every input. A read out of range gives 0, and so does an integer division by 0. So a
  back end may evaluate both branches of a select, and no expression can touch memory outside its operands.
- Nodes are interned (hash-consed): equal expressions are one object. So a repeated subexpression costs nothing extra.
- The constructors never rearrange floating-point arithmetic. The derivative of a max finds the greatest term by
  recomputing the terms and comparing them with the result, so the max and its derivative must round each term in the
  same way.
"""

from __future__ import annotations

import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from densor.kernels.ir.affine import Affine, Bounds, Index, volume

BOOL, I32, I64 = np.dtype("bool"), np.dtype("int32"), np.dtype("int64")
F32, F64 = np.dtype("float32"), np.dtype("float64")

# `SHORT_SUM` and `LONG_SUM` keep the relative error of a long float32 sum under 1e-6. Lower values would be more
# accurate, but slower.
SHORT_SUM = 64  # A float32 sum of more terms than this is accumulated in float64.
# Native code adds up a chunk of terms in float32 before it adds that sum to the float64 total. A sum of at least this
# many terms uses shorter chunks.
LONG_SUM = 1 << 16
SUMS = ("sum", "softmax")  # These reductions add up their terms, with or without weights.
COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
COMBINE = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}  # The binary operation of each reduction.


# The rule of a `custom` node takes the node's arguments after the first and their tangents, of which some may be None
# for zero, and returns the node's tangent.
TangentRule = Callable[[Sequence["Node"], Sequence["Node | None"]], "Node"]


class Payload(NamedTuple):
    """What a node holds besides its arguments. Each field is set only for the operations that its comment names."""

    value: Any = None  # const: a Python bool, int or float, according to the node's dtype
    form: Affine = Affine.of(0)  # affine: the combination of indices; nonneg: the combination that is compared with 0
    slot: int = -1  # read and load: the slot of the operand
    shape: tuple[int, ...] = ()  # read: the shape of the operand
    size: int = 0  # load: the number of elements of the operand; ranked: the number of terms to keep
    reduction: str = ""  # reduce: sum, prod, max or min, or "array" in an argument of a `custom` node
    indices: tuple[Index, ...] = ()  # reduce: the indices that it runs over
    # reduce: whether a sum must be added up as written, and never as a matrix product (see `rewrites/products.py`)
    in_order: bool = False
    # reduce: whether this is a dot product of finite vectors whose error need only be small compared with the product
    # of their norms (see `rewrites/distances.py`)
    normwise: bool = False
    function: str = ""  # call: the function's name in `jax_functions.py`
    partials: tuple[int, ...] = ()  # call: the positions of the arguments to differentiate with respect to
    rule: TangentRule | None = None  # custom: the derivative


NO_PAYLOAD = Payload()
_NO_BOUNDS = Bounds(0, 0)  # A placeholder for the bounds of a float or a bool node. It says nothing of the value.


class Node:
    """An immutable scalar expression. Build one with the functions of this module, or with Python's operators.

    Equal expressions are one object, so `is` and `==` compare structure. Use `eq` to build a comparison. The fields of
    `payload` are also attributes of the node itself. `free` is the set of its free indices. For an integer node,
    `bounds` holds a lower and an upper bound on its value.
    """

    __slots__ = ("__weakref__", "args", "bounds", "dtype", "free", "op", "payload", *Payload._fields)

    def __init__(self, op: str, args: tuple[Node, ...], dtype: np.dtype, payload: Payload) -> None:
        self.op, self.args, self.dtype, self.payload = op, args, dtype, payload
        self.value, self.form, self.slot, self.shape, self.size = payload[:5]
        self.reduction, self.indices, self.in_order, self.normwise, self.function, self.partials = payload[5:-1]
        self.rule = payload.rule
        self.free: frozenset[Index] = _free_indices(op, args, payload)
        self.bounds: Bounds = _integer_bounds(self) if dtype.kind in "iu" else _NO_BOUNDS

    @property
    def affine(self) -> Affine | None:
        """This node as an affine combination of indices, or None if it is not one. An integer constant counts."""
        if self.op == "affine":
            return self.form
        return Affine.of(self.value) if self.op == "const" and self.dtype.kind in "iu" else None

    def equals(self, value: float) -> bool:
        """Return whether this node is the constant `value`."""
        return self.op == "const" and self.value == value

    def _as_node(self, other: Node | float) -> Node:
        """Convert a Python number to a constant of this node's type."""
        return other if isinstance(other, Node) else const(other, self.dtype)

    def __add__(self, other: Node | float) -> Node:
        return apply("add", self, self._as_node(other))

    def __sub__(self, other: Node | float) -> Node:
        return apply("sub", self, self._as_node(other))

    def __mul__(self, other: Node | float) -> Node:
        return apply("mul", self, self._as_node(other))

    def __truediv__(self, other: Node | float) -> Node:
        return apply("div", self, self._as_node(other))

    def __rsub__(self, other: float) -> Node:
        return self._as_node(other) - self

    def __rtruediv__(self, other: float) -> Node:
        return self._as_node(other) / self

    def __neg__(self) -> Node:
        return apply("neg", self)

    def __lt__(self, other: Node | float) -> Node:
        return apply("lt", self, self._as_node(other))

    def __gt__(self, other: Node | float) -> Node:
        return apply("lt", self._as_node(other), self)

    def __ge__(self, other: Node | float) -> Node:
        return apply("le", self._as_node(other), self)

    def eq(self, other: Node | float) -> Node:
        return apply("eq", self, self._as_node(other))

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


@functools.cache
def limits(dtype: np.dtype) -> Bounds:
    """Return the lowest and the highest value of an integer type."""
    bits = 8 * dtype.itemsize
    return Bounds(0, (1 << bits) - 1) if dtype.kind == "u" else Bounds(-(1 << bits - 1), (1 << bits - 1) - 1)


def fits(bounds: tuple[int, int], dtype: np.dtype) -> bool:
    """Return whether an integer type can hold every value between the two `bounds`."""
    (low, high), allowed = bounds, limits(dtype)
    return allowed.low <= low and high <= allowed.high


# These rules of interval arithmetic give the bounds of a result from the bounds of its arguments, or None if unknown.
_BOUNDS: dict[str, Callable[..., Bounds | None]] = {
    "add": lambda a, b: Bounds(a.low + b.low, a.high + b.high),
    "sub": lambda a, b: Bounds(a.low - b.high, a.high - b.low),
    "mul": lambda a, b: Bounds(min(x * y for x in a for y in b), max(x * y for x in a for y in b)),
    "min": lambda a, b: Bounds(min(a.low, b.low), min(a.high, b.high)),
    "max": lambda a, b: Bounds(max(a.low, b.low), max(a.high, b.high)),
    "mod": lambda a, b: Bounds(0, b.high - 1) if b.low > 0 else None,
    "floordiv": lambda a, b: Bounds(a.low // b.low, a.high // b.low) if b.low == b.high > 0 else None,
    "select": lambda _, a, b: Bounds(min(a.low, b.low), max(a.high, b.high)),
}


def _integer_bounds(node: Node) -> Bounds:
    """Return bounds on the value of `node`. They show that a subscript like `min(i, n - 1)` is always in range."""
    bounds = None
    if (form := node.affine) is not None:
        bounds = form.bounds()
    elif node.op == "cast" and node.args[0].dtype.kind in "iu":
        bounds = node.args[0].bounds
    elif node.op in _BOUNDS:
        bounds = _BOUNDS[node.op](*(arg.bounds for arg in node.args))
    return bounds if bounds and fits(bounds, node.dtype) else limits(node.dtype)


_nodes: weakref.WeakValueDictionary[tuple, Node] = weakref.WeakValueDictionary()
_lock = threading.RLock()


def intern(op: str, args: tuple[Node, ...], dtype: np.dtype, payload: Payload = NO_PAYLOAD) -> Node:
    """Return the unique node that has these parts, creating it on first use. Nothing is simplified."""
    # The key holds the ids of the arguments, so that the table does not keep the arguments alive. A constant is keyed
    # by its repr, which tells -0.0 from 0.0 and makes NaN equal to itself. The empty payload is left out to save
    # hashing it.
    fields = None if payload is NO_PAYLOAD else payload
    key = (op, tuple(map(id, args)), dtype, repr(payload.value) if op == "const" else fields)
    with _lock:
        node = _nodes.get(key)
        if node is None:
            node = _nodes[key] = Node(op, args, dtype, payload)
    return node


def const(value: float, dtype: np.dtype) -> Node:
    """Return a constant of the given type. An integer that does not fit wraps, and a float is rounded."""
    if dtype.kind in "iu":
        low, high = limits(dtype)
        return intern("const", (), dtype, Payload(value=(int(value) - low) % (high - low + 1) + low))
    with np.errstate(over="ignore"):
        return intern("const", (), dtype, Payload(value=dtype.type(value).item()))


TRUE, FALSE = const(True, BOOL), const(False, BOOL)


def affine(value: Affine | Index | int) -> Node:
    """Return an integer node that holds `value` exactly. Its type is int32 if that is wide enough, or else int64."""
    value = Affine.of(value)
    dtype = I32 if fits(value.bounds(), I32) else I64
    return intern("affine", (), dtype, Payload(form=value)) if value.terms else const(value.const, dtype)


def nonneg(value: Affine) -> Node:
    """Return the condition `value >= 0`, which is a constant if it is always true or always false."""
    low, high = value.bounds()
    return const(low >= 0, BOOL) if low >= 0 or high < 0 else intern("nonneg", (), BOOL, Payload(form=value))


def read(slot: int, shape: tuple[int, ...], dtype: np.dtype, subscripts: Sequence[Node]) -> Node:
    """Return an element of the operand in `slot`, whose shape and type are `shape` and `dtype`."""
    return intern("read", tuple(subscripts), dtype, Payload(slot=slot, shape=shape))


def read_along(slot: int, axes: Sequence[Index], dtype: np.dtype) -> Node:
    """Return an element of the operand in `slot`, which has one axis for each index in `axes`."""
    return read(slot, tuple(axis.extent for axis in axes), dtype, [affine(axis) for axis in axes])


def cast(node: Node, dtype: np.dtype) -> Node:
    """Return `node` converted to `dtype`. A constant is converted at once, except from a float to an integer."""
    if node.dtype == dtype:
        return node
    if node.op == "const" and not (node.dtype.kind == "f" and dtype.kind in "iu"):
        return const(node.value, dtype)
    return intern("cast", (node,), dtype)


def select(condition: Node, then: Node, otherwise: Node | float) -> Node:
    """Return the expression `condition ? then : otherwise`."""
    otherwise = then._as_node(otherwise)
    if condition is TRUE or then is otherwise:
        return then
    if condition is FALSE:
        return otherwise
    return intern("select", (condition, then, otherwise), then.dtype)


def fallback(quick: Node, is_valid: Node, slow: Node) -> Node:
    """Return `is_valid ? quick : slow`, in which back ends compute `slow` only if it is needed."""
    return intern("fallback", (quick, is_valid, slow), quick.dtype)


def _fold_logic(op: str, args: tuple[Node, ...]) -> Node | None:
    """Return a simpler equivalent of an `and`, an `or` or a `not`, or None if there is none."""
    a, b = args[0], args[-1]
    if op == "not":
        if a.op == "nonneg":
            return nonneg(-a.form - 1)
        if a.op == "const":
            return const(not a.value, BOOL)
        return a.args[0] if a.op == "not" else None
    neutral, absorbing = (TRUE, FALSE) if op == "and" else (FALSE, TRUE)
    if absorbing in args:
        return absorbing
    if a is neutral or a is b:
        return b
    return a if b is neutral else None


def _fold_order(op: str, a: Node, b: Node) -> Node | None:
    """Return TRUE or FALSE if the bounds of two integers decide `op`, which is `lt` or `le`, and otherwise None."""
    margin = 1 if op == "lt" else 0
    if a.bounds.high + margin <= b.bounds.low:
        return TRUE
    return FALSE if a.bounds.low + margin > b.bounds.high else None


def apply(op: str, *args: Node) -> Node:
    """Return the elementwise operation `op` on arguments that all have one type.

    Only `and`, `or` and `not`, and `lt` and `le` of integers, are simplified.
    """
    folded = None
    if op in ("and", "or", "not"):
        folded = _fold_logic(op, args)
    elif op in ("lt", "le") and args[0].dtype.kind in "iu":
        folded = _fold_order(op, *args)
    return folded or intern(op, args, BOOL if op in COMPARISONS else args[0].dtype)


def call(name: str, args: Sequence[Node], partials: tuple[int, ...] = ()) -> Node:
    """Return a call of a function in `jax_functions.py`, or of its derivative with respect to arguments `partials`."""
    return intern("call", tuple(args), args[0].dtype, Payload(function=name, partials=partials))


def custom(value: Node, args: Sequence[Node], rule: TangentRule) -> Node:
    """Return `value`, with the derivative that `rule` computes from `args` in place of its own."""
    return intern("custom", (value, *args), value.dtype, Payload(rule=rule))


def ranked(value: Node, label: Node, k: int) -> Node:
    """Return the term of a reduction that keeps the `k` smallest values, each with its integer label."""
    return intern("ranked", (value, cast(label, I32)), value.dtype, Payload(size=k))


def identity(op: str, dtype: np.dtype) -> Node:
    """Return the identity of the reduction `op`: a term that leaves the result unchanged, such as 0 for a sum."""
    low, high = (-math.inf, math.inf) if dtype.kind == "f" else limits(dtype)
    values = {"sum": 0, "prod": 1, "max": low, "argmax": low, "logsumexp": low, "min": high, "argmin": high}
    return const({**values, "softmax": 0, "smallest": high}[op], dtype)


def chunk_terms(op: str, num_terms: int) -> int:
    """Return how many terms may be combined in float32 before they join the total of a reduction of `num_terms`."""
    return SHORT_SUM // 2 if op in SUMS and num_terms >= LONG_SUM else SHORT_SUM


def wide_type(op: str, dtype: np.dtype, num_terms: int) -> np.dtype:
    """Return the type of the accumulator for a reduction of `num_terms` terms of type `dtype`."""
    return F64 if op in (*SUMS, "logsumexp") and dtype == F32 and num_terms > SHORT_SUM else dtype


def reduce(op: str, indices: Sequence[Index], term: Node) -> Node:
    """Return a reduction inside an expression. `op` is sum, prod, max or min, and terms are combined in index order."""
    if volume(indices) == 0:
        return identity(op, term.dtype)
    return intern("reduce", (term,), term.dtype, Payload(reduction=op, indices=tuple(indices))) if indices else term


def marked(node: Node, **fields: Any) -> Node:
    """Return `node` with some fields of its payload replaced."""
    return intern(node.op, node.args, node.dtype, node.payload._replace(**fields))


def all_of(conditions: Iterable[Node]) -> Node:
    return functools.reduce(Node.__and__, conditions, TRUE)


def within(subscript: Node, extent: int) -> Node:
    """Return the condition `0 <= subscript < extent`."""
    if subscript.affine is not None:
        return nonneg(subscript.affine) & nonneg(-subscript.affine + (extent - 1))
    # Compare in int64 if `extent` would wrap in the subscript's own type.
    wide = subscript if fits((0, extent), subscript.dtype) else cast(subscript, I64)
    return (wide >= 0) & (wide < extent)


def in_range(subscripts: Sequence[Node], shape: Sequence[int]) -> Node:
    """Return the condition that `subscripts` name an element of an array of this shape."""
    return all_of(within(subscript, extent) for subscript, extent in zip(subscripts, shape, strict=True))


def same(a: Node, b: Node) -> Node:
    """Return the condition that two subscripts are equal. Their types may differ."""
    if a.affine is not None and b.affine is not None:
        return nonneg(a.affine - b.affine) & nonneg(b.affine - a.affine)
    dtype = np.promote_types(a.dtype, b.dtype)
    return cast(a, dtype).eq(cast(b, dtype))
