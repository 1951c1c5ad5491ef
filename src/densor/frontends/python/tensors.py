"""The arrays inside a term, as scalar expressions of the IR, and JAX's primitives that rearrange or reduce them.

The IR has only scalars. So an array such as the difference `x - y` of two points is represented by the formula for one
of its elements, `x[i, c] - y[j, c]`, in which `c` is a placeholder for the subscript. A slice, a transpose or a
broadcast substitutes other subscripts for the placeholders, and a sum wraps the formula in a nested reduction. Nothing
is ever stored.

`RULES` has a function for each primitive. It takes the `Site` of the equation and then the operands, and returns the
formula of each result.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from densor.kernels.ir import expr
from densor.kernels.ir.affine import Affine, Index
from densor.kernels.ir.expr import Node, apply, select
from densor.kernels.ir.traversal import substitute
from densor.kernels.rewrites.composite import Folded, decompose

Subscripts = Sequence[Node]
Formula = Callable[[Subscripts], Node]  # A function from the subscripts of an element to its value.
_FIRST_PLACEHOLDER = -100  # The placeholders' ids count down from here, so that they differ from all real indices.


class UnsupportedError(Exception):
    """The term cannot be translated to the IR. The message completes the sentence "The term runs on XLA, since ..."."""


def ir_dtype(dtype: Any) -> np.dtype:
    """Return the type in which the IR computes values of JAX's type `dtype`. Narrow floats become float32."""
    if jnp.issubdtype(dtype, jnp.floating):
        return expr.F64 if dtype == np.float64 else expr.F32
    if isinstance(dtype, np.dtype) and dtype.kind in "biu":
        return dtype
    raise UnsupportedError(f"there is no native code for the type {dtype}")


def _placeholders(shape: Sequence[int]) -> list[Index]:
    return [Index(_FIRST_PLACEHOLDER - axis, extent, f"axis {axis}") for axis, extent in enumerate(shape)]


def subscript(index: Index) -> Node:
    """Return `index` as a subscript. An index with one value becomes the constant 0, so that nothing depends on it."""
    return expr.affine(index if index.extent != 1 else 0)


class Tensor(NamedTuple):
    """An array inside a term. `element` is the value of one element, in terms of a placeholder index for each axis."""

    shape: tuple[int, ...]
    element: Node

    @staticmethod
    def of(shape: Sequence[int], formula: Formula) -> "Tensor":
        return Tensor(tuple(shape), formula([subscript(index) for index in _placeholders(shape)]))

    @property
    def dtype(self) -> np.dtype:
        return self.element.dtype

    def at(self, subscripts: Subscripts) -> Node:
        """Return one element. As in NumPy's broadcasting, extra leading subscripts and axes of size 1 are ignored."""
        pairs = zip(reversed(_placeholders(self.shape)), reversed(subscripts), strict=False)
        return expr.cast(substitute(self.element, dict(pairs)), self.dtype)


class Site(NamedTuple):
    """What a rule knows of its equation, apart from the operands."""

    params: Mapping[str, Any]
    shape: tuple[int, ...]  # the shape of the first result
    dtype: np.dtype  # the type of the first result, in the IR
    ids: Iterator[int]  # unused ids for indices

    def indices(self, extents: Sequence[int]) -> list[Index]:
        """Return a new index for each of `extents`."""
        return [Index(number, extent, f"c{number}") for extent, number in zip(extents, self.ids, strict=False)]


def moved(position: Node, scale: int = 1, offset: int | Node = 0) -> Node:
    """Return `position * scale + offset`, as an affine node if both parts are affine."""
    offset = expr.affine(offset) if isinstance(offset, int) else offset
    if position.affine is not None and offset.affine is not None:
        return expr.affine(position.affine * scale + offset.affine)
    position = expr.cast(position, expr.I32)
    return (position if scale == 1 else position * scale) + expr.cast(offset, expr.I32)


def _with(subscripts: Subscripts, axis: int, position: Node) -> list[Node]:
    return [*subscripts[:axis], position, *subscripts[axis + 1 :]]


def _merged(kept: Subscripts, inserted: Mapping[int, Node]) -> list[Node]:
    """Return subscripts that have `inserted` at its keys' axes, and `kept` in order at the other axes."""
    rest = iter(kept)
    return [inserted.get(axis) or next(rest) for axis in range(len(kept) + len(inserted))]


def clamped(position: Node, highest: int) -> Node:
    """Return an int32 position that is moved into the range from 0 to `highest`, as JAX does with a slice's start."""
    if position.op == "const":
        return expr.affine(min(max(position.value, 0), highest))
    low, high = (expr.const(min(end, expr.limits(position.dtype).high), position.dtype) for end in (0, highest))
    return expr.cast(apply("min", apply("max", position, low), high), expr.I32)


def chosen(position: Node, cases: Sequence[Node]) -> Node:
    """Return `cases[position]`, for an integer position."""
    result = cases[-1]
    for number in reversed(range(len(cases) - 1)):
        result = select(expr.same(position, expr.affine(number)), cases[number], result)
    return result


def _digit(flat: Affine, stride: int, extent: int) -> Node:
    """Return `flat // stride % extent`, which is affine unless a reshape has merged this axis with another."""
    kept = Affine(tuple((index, c) for index, c in flat.terms if c % (stride * extent)))
    lower = Affine(tuple((index, c) for index, c in kept.terms if c % stride))
    quotient = Affine(tuple((index, c // stride) for index, c in kept.terms if c % stride == 0))
    if lower.bounds().high < stride and quotient.bounds().high < extent:
        return expr.affine(quotient)
    whole = expr.affine(kept)
    return apply("mod", apply("floordiv", whole, expr.const(stride, whole.dtype)), expr.const(extent, whole.dtype))


def _reshape(site: Site, x: Tensor) -> list[Formula]:
    order = site.params.get("dimensions") or range(len(x.shape))
    shape = [x.shape[axis] for axis in order]

    def formula(at: Subscripts) -> Node:
        flat = Affine()
        for position, extent in zip(at, site.shape, strict=True):
            flat = flat * extent + (position.affine or Affine())
        digits = (_digit(flat, math.prod(shape[n + 1 :]), extent) for n, extent in enumerate(shape))
        return x.at(_merged([], dict(zip(order, digits, strict=True))))

    return [formula]


def _slice(site: Site, x: Tensor) -> list[Formula]:
    strides = site.params["strides"] or [1] * len(x.shape)
    return [lambda at: x.at(list(map(moved, at, strides, map(int, site.params["start_indices"]))))]


def _reverse(site: Site, x: Tensor) -> list[Formula]:
    flipped = site.params["dimensions"]
    return [lambda at: x.at([moved(p, -1, x.shape[n] - 1) if n in flipped else p for n, p in enumerate(at)])]


def _shifted(x: Tensor, axis: int, offset: int) -> Formula:
    """Return the formula of the array whose element 0 along `axis` is element `offset` of `x`."""
    return lambda at: x.at(_with(at, axis, moved(at[axis], 1, offset)))


def _split(site: Site, x: Tensor) -> list[Formula]:
    starts = [0, *itertools.accumulate(map(int, site.params["sizes"]))]
    return [_shifted(x, site.params["axis"], start) for start in starts[:-1]]


def row(x: Tensor, axis: int, number: int) -> Formula:
    """Return the formula of `x` with the subscript of `axis` fixed at `number`."""
    return lambda at: x.at(_merged(at, {axis: expr.affine(number)}))


def stacked(parts: Sequence[Tensor], axis: int) -> Formula:
    return lambda at: chosen(at[axis], [part.at([*at[:axis], *at[axis + 1 :]]) for part in parts])


def _concatenate(site: Site, *parts: Tensor) -> list[Formula]:
    axis = site.params["dimension"]
    starts = [0, *itertools.accumulate(part.shape[axis] for part in parts)]

    def formula(at: Subscripts) -> Node:
        result = _shifted(parts[0], axis, 0)(at)
        for part, start in zip(parts[1:], starts[1:], strict=False):
            is_reached = expr.nonneg((at[axis].affine or Affine()) - start)
            result = select(is_reached, _shifted(part, axis, -start)(at), result)
        return result

    return [formula]


def _remainder(position: Node, modulus: int) -> Node:
    return apply("mod", position, expr.const(modulus, position.dtype))


def _pad(site: Site, x: Tensor, fill: Tensor) -> list[Formula]:
    def formula(at: Subscripts) -> Node:
        inner, is_inside = [], expr.TRUE
        for position, (before, _, between) in zip(at, site.params["padding_config"], strict=True):
            position = moved(position, 1, -int(before))
            if between:
                is_inside &= _remainder(position, between + 1).eq(0)
                position = apply("floordiv", position, expr.const(between + 1, position.dtype))
            inner.append(position)
        return select(is_inside & expr.in_range(inner, x.shape), x.at(inner), fill.element)

    return [formula]


def _starts(starts: Sequence[Node], shape: Sequence[int], sizes: Sequence[int]) -> list[Node]:
    return [clamped(start, extent - size) for start, extent, size in zip(starts, shape, sizes, strict=True)]


def _dynamic_slice(site: Site, x: Tensor, *starts: Tensor) -> list[Formula]:
    corner = _starts([start.element for start in starts], x.shape, site.shape)
    return [lambda at: x.at([moved(position, 1, start) for position, start in zip(at, corner, strict=True)])]


def _dynamic_update_slice(site: Site, x: Tensor, update: Tensor, *starts: Tensor) -> list[Formula]:
    corner = _starts([start.element for start in starts], x.shape, update.shape)

    def formula(at: Subscripts) -> Node:
        inner = [moved(start, -1, position) for position, start in zip(at, corner, strict=True)]
        return select(expr.in_range(inner, update.shape), update.at(inner), x.at(at))

    return [formula]


def _window(
    site: Site, indices: Tensor, batch: Subscripts, axes: Sequence[int], shape: Sequence[int], sizes: Sequence[int]
) -> tuple[list[Node], Node]:
    """Return the corner of one window of a gather or a scatter, and the condition that the window counts.

    The row `batch` of `indices` gives the window's start along each of `axes`, in an array of this `shape`. A window
    that does not fit is moved inside the array, and in JAX's mode "fill" or "drop" it does not count.
    """
    starts = [expr.affine(0)] * len(shape)
    for number, axis in enumerate(axes):
        starts[axis] = indices.at([*batch, expr.affine(number)])
    fits = expr.in_range(starts, [extent - size + 1 for extent, size in zip(shape, sizes, strict=True)])
    may_drop = site.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    return _starts(starts, shape, sizes), fits if may_drop else expr.TRUE


def _gather(site: Site, x: Tensor, indices: Tensor) -> list[Formula]:
    dims, sizes = site.params["dimension_numbers"], site.params["slice_sizes"]

    def formula(at: Subscripts) -> Node:
        batch = [position for axis, position in enumerate(at) if axis not in dims.offset_dims]
        corner, counts = _window(site, indices, batch, dims.start_index_map, x.shape, sizes)
        fixed = dict.fromkeys(dims.collapsed_slice_dims, expr.affine(0))
        fixed |= {
            a: batch[b] for a, b in zip(dims.operand_batching_dims, dims.start_indices_batching_dims, strict=True)
        }
        offsets = _merged([at[axis] for axis in dims.offset_dims], fixed)
        value = x.at([moved(offset, 1, start) for offset, start in zip(offsets, corner, strict=True)])
        return value if counts is expr.TRUE else select(counts, value, site.params["fill_value"])

    return [formula]


def _scatter(adds: bool) -> Callable[..., list[Formula]]:
    """Return the rule for `x.at[...].add` or for `x.at[...].set`.

    Each row of `indices` places one block of `updates`, which is called a window. An element of the result adds up the
    windows that cover it. `set` supports only one window.
    """

    def rule(site: Site, x: Tensor, indices: Tensor, updates: Tensor) -> list[Formula]:
        dims, windows = site.params["dimension_numbers"], site.indices(indices.shape[:-1])
        if dims.operand_batching_dims or not (adds or math.prod(indices.shape[:-1]) == 1):
            raise UnsupportedError("there is no native code for this form of `scatter`")
        spanned = [axis for axis in range(len(x.shape)) if axis not in dims.inserted_window_dims]
        extents = dict(zip(spanned, (updates.shape[axis] for axis in dims.update_window_dims), strict=True))
        sizes, batch = [extents.get(axis, 1) for axis in range(len(x.shape))], [subscript(each) for each in windows]
        corner, fits = _window(site, indices, batch, dims.scatter_dims_to_operand_dims, x.shape, sizes)

        def formula(at: Subscripts) -> Node:
            inner = [moved(start, -1, position) for position, start in zip(at, corner, strict=True)]
            lands = fits & expr.in_range(inner, sizes)
            update = updates.at(
                _merged(batch, {u: inner[a] for u, a in zip(dims.update_window_dims, spanned, strict=True)})
            )
            if not adds:
                return select(lands, update, x.at(at))
            return x.at(at) + reduced("sum", windows, select(lands, update, 0))

        return [formula]

    return rule


def reduced(op: str, indices: Sequence[Index], term: Node) -> Node:
    """Return a nested reduction over those of `indices` that have more than one value. Booleans are reduced as ints."""
    indices = [index for index in indices if index.extent != 1]
    return expr.cast(expr.reduce(op, indices, expr.cast(term, expr.I32) if term.dtype == bool else term), term.dtype)


def _reduction(op: str) -> Callable[[Site, Tensor], list[Formula]]:
    def rule(site: Site, x: Tensor) -> list[Formula]:
        axes = sorted(site.params["axes"])
        indices = site.indices([x.shape[axis] for axis in axes])

        def fold(op: str, term: Node) -> Folded:
            value = reduced(op, indices, term)
            return Folded(value, value)

        def formula(at: Subscripts) -> Node:
            term = x.at(_merged(at, {axis: subscript(index) for axis, index in zip(axes, indices, strict=True)}))
            return decompose(op, term, subscript(indices[0]) if indices else None, fold)

        return [formula]

    return rule


def _logical(op: str) -> Callable[[Site, Tensor], list[Formula]]:
    """Return the rule for `any` or `all`, which are the reduction `op` of booleans."""

    def rule(site: Site, x: Tensor) -> list[Formula]:
        if x.dtype != bool:
            raise UnsupportedError("there is no native code for bitwise operations")
        return _reduction(op)(site, x)

    return rule


def _cumulative(op: str) -> Callable[[Site, Tensor], list[Formula]]:
    def rule(site: Site, x: Tensor) -> list[Formula]:
        axis = site.params["axis"]
        (index,) = site.indices([x.shape[axis]])

        def formula(at: Subscripts) -> Node:
            behind = moved(subscript(index), -1, at[axis]).affine or Affine()
            is_included = expr.nonneg(-behind if site.params["reverse"] else behind)
            term = select(is_included, x.at(_with(at, axis, subscript(index))), expr.identity(op, x.dtype))
            return reduced(op, [index], term)

        return [formula]

    return rule


def _dot(site: Site, a: Tensor, b: Tensor) -> list[Formula]:
    (a_summed, b_summed), (a_batch, b_batch) = site.params["dimension_numbers"]
    indices = site.indices([a.shape[axis] for axis in a_summed])
    split = len(a.shape) - len(a_summed)

    def formula(at: Subscripts) -> Node:
        shared = [*at[: len(a_batch)], *map(subscript, indices)]
        left = a.at(_merged(at[len(a_batch) : split], dict(zip((*a_batch, *a_summed), shared, strict=True))))
        right = b.at(_merged(at[split:], dict(zip((*b_batch, *b_summed), shared, strict=True))))
        if site.dtype == bool:
            return reduced("max", indices, left & right)
        return reduced("sum", indices, expr.cast(left, site.dtype) * expr.cast(right, site.dtype))

    return [formula]


# These primitives only choose or repeat elements, and so cost nothing in the IR.
VIEWS: dict[str, Callable[..., list[Formula]]] = {
    "broadcast_in_dim": lambda site, x: [lambda at: x.at([at[axis] for axis in site.params["broadcast_dimensions"]])],
    "iota": lambda site: [lambda at: at[site.params["dimension"]]],
    "rev": _reverse,
    "slice": _slice,
    "split": _split,
    "squeeze": lambda site, x: [lambda at: x.at(_merged(at, dict.fromkeys(site.params["dimensions"], expr.affine(0))))],
    "transpose": lambda site, x: [lambda at: x.at([at[axis] for axis in np.argsort(site.params["permutation"])])],
    "unstack": lambda site, x: [row(x, site.params["axis"], n) for n in range(x.shape[site.params["axis"]])],
}
RULES: dict[str, Callable[..., list[Formula]]] = {
    **VIEWS,
    **{f"reduce_{op}": _reduction(op) for op in ("sum", "prod", "max", "min")},
    **{f"cum{op}": _cumulative(op) for op in ("sum", "prod", "max", "min")},
    **{op: _reduction(op) for op in ("argmax", "argmin")},
    "concatenate": _concatenate,
    "dot_general": _dot,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "pad": _pad,
    "reduce_and": _logical("min"),
    "reduce_or": _logical("max"),
    "reshape": _reshape,
    "scatter": _scatter(adds=False),
    "scatter-add": _scatter(adds=True),
    "stack": lambda site, *parts: [stacked(parts, site.params["axis"])],
    "tile": lambda site, x: [lambda at: x.at(list(map(_remainder, at, x.shape)))],
}
