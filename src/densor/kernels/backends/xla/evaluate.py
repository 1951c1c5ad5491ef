"""An expression over one tile of its indices, as a broadcast JAX array."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from densor.kernels.backends.xla.ops import OPS, rounded
from densor.kernels.ir import expr, jax_functions
from densor.kernels.ir.affine import Affine, Index, volume
from densor.kernels.ir.expr import Node
from densor.kernels.ir.graph import postorder

_UNROLLED = 8  # a nested reduction of up to this many terms needs no loop
# Any other operation may end in a multiplication, once XLA has expanded it. So may a read, since XLA can fuse the
# code that computes an operand into its reader.
_NEVER_PRODUCTS = {"const", "add", "sub", "neg", "abs", "min", "max", "select", "cast", "stop", "share"}


class Window(NamedTuple):
    """The stretch of an index that a tile covers, and the axis that it runs along unless it is one point."""

    start: Any
    size: int = 1
    axis: int | None = None


def accumulator_type(op: str, dtype: np.dtype, num_terms: int) -> np.dtype:
    """Long sums of float32 are kept in float64, on devices that have it."""
    wide = expr.wide_type(op, dtype, num_terms)
    return dtype if wide == dtype else np.dtype(jax.dtypes.canonicalize_dtype(wide))


class Tile:
    """Values are scalars, or have one axis for each index of the tile, of size 1 where they are constant."""

    def __init__(
        self, operands: Sequence[Array], windows: Mapping[Index, Window], rank: int, exact: bool = False
    ) -> None:
        self.operands, self.windows, self.rank, self.exact = operands, windows, rank, exact
        self.values: dict[Node, Array] = {}

    def shape(self, indices: Any) -> tuple[int, ...]:
        sizes = {self.windows[index].axis: self.windows[index].size for index in indices}
        return tuple(sizes.get(axis, 1) for axis in range(self.rank))

    def affine(self, value: Affine) -> Array:
        reach = abs(value.const) + sum(abs(c) * index.extent for index, c in value.terms)
        dtype = jax.dtypes.canonicalize_dtype(expr.I32 if reach < 1 << 31 else expr.I64)
        total = _constant(expr.const(value.const, dtype))
        for index, coefficient in value.terms:
            start, size, axis = self.windows[index]
            position = jnp.asarray(start).astype(dtype)
            if axis is not None and size > 1:
                position += lax.broadcasted_iota(dtype, self.shape([index]), axis)
            total += position * _constant(expr.const(coefficient, dtype))
        return total

    def value(self, root: Node) -> Array:
        def children(node: Node) -> Sequence[Node]:
            return () if node in self.values or node.op == "reduce" or self._is_slice(node) else node.args

        for node in postorder([root], children):
            if node not in self.values:
                value = self._compute(node)
                fusable = self.exact and node.dtype.kind == "f" and node.op not in _NEVER_PRODUCTS
                self.values[node] = rounded(value) if fusable else value
        return self.values[root]

    def _compute(self, node: Node) -> Array:
        match node.op:
            case "const":
                return _constant(node)
            case "affine":
                value = self.affine(node.form).astype(node.dtype)
                return lax.optimization_barrier(value) if self.exact else value
            case "nonneg":
                return self.affine(node.form) >= 0
            case "read":
                return self._slice(node) if self._is_slice(node) else self._gather(node)
            case "reduce":
                return self._reduce(node)
        args = [self.values[arg] for arg in node.args]
        if node.op == "cast":
            return args[0].astype(node.dtype)
        if node.op == "call":
            return jax_functions.evaluate(node.function, node.partials, *jnp.broadcast_arrays(*args))
        return OPS[node.op](*args)

    def _moving(self, subscript: Affine) -> list[tuple[Index, int]]:
        return [(index, c) for index, c in subscript.terms if self.windows[index].size > 1]

    def _is_slice(self, node: Node) -> bool:
        """Whether this is a read in range whose axes each follow at most one index, forwards."""
        if node.op != "read" or expr.in_range(node.args, node.shape) is not expr.TRUE:
            return False
        moving = [self._moving(arg.affine) if arg.affine is not None else None for arg in node.args]
        if any(terms is None or len(terms) > 1 or (terms and terms[0][1] < 0) for terms in moving):
            return False
        indices = [terms[0][0] for terms in moving if terms]
        return len(set(indices)) == len(indices)

    def _slice(self, node: Node) -> Array:
        starts, spans, steps, indices = [], [], [], []
        for subscript in (arg.affine or Affine() for arg in node.args):
            starts.append(subscript.const + sum(c * self.windows[index].start for index, c in subscript.terms))
            index, step = next(iter(self._moving(subscript)), (None, 1))
            spans.append((self.windows[index].size - 1) * step + 1 if index else 1)
            steps.append(step)
            indices += [index] if index else []
        block = lax.dynamic_slice(self.operands[node.slot], starts, spans, allow_negative_indices=False)
        block = lax.slice(block, [0] * len(spans), spans, steps).reshape([self.windows[i].size for i in indices])
        return block.transpose(np.argsort([self.windows[i].axis or 0 for i in indices])).reshape(self.shape(indices))

    def _gather(self, node: Node) -> Array:
        slot, shape = node.slot, node.shape
        if 0 in shape:
            return jnp.zeros((), node.dtype)
        found = self.operands[slot].at[self.positions(node.args, shape)].get(mode="clip", wrap_negative_indices=False)
        inside = expr.in_range(node.args, shape)
        return found if inside is expr.TRUE else jnp.where(self.value(inside), found, jnp.zeros((), node.dtype))

    def positions(self, subscripts: Sequence[Node], shape: Sequence[int]) -> tuple[Array, ...]:
        """The subscripts in one integer type. One that is out of range may come out as any other."""
        dtype = expr.I32 if max(shape, default=0) < 1 << 31 else expr.I64
        return tuple(self.value(subscript).astype(dtype) for subscript in subscripts)

    def _reduce(self, node: Node) -> Array:
        op, indices, term = node.reduction, node.indices, node.args[0]
        extents = [index.extent for index in indices]
        wide = accumulator_type(op, node.dtype, volume(indices))

        def fold(total: Array, point: Sequence[Any]) -> Array:
            windows = {
                **self.windows,
                **{index: Window(at) for index, at in zip(indices, point, strict=True)},
            }
            inner = Tile(self.operands, windows, self.rank, self.exact)
            inner.values = {known: value for known, value in self.values.items() if known.free.isdisjoint(indices)}
            return OPS[expr.COMBINE[op]](total, inner.value(term).astype(wide))

        total = jnp.full(self.shape(node.free), _constant(expr.identity(op, wide)))
        if volume(indices) <= _UNROLLED:
            for point in itertools.product(*map(range, extents)):
                total = fold(total, point)
        else:
            total = lax.fori_loop(0, volume(indices), lambda n, total: fold(total, unravel(n, extents)), total)
        return total.astype(node.dtype)


def _constant(node: Node) -> Array:
    return jnp.asarray(np.array(node.value, node.dtype))


def unravel(number: Any, counts: Sequence[int]) -> list[Any]:
    """The digits of `number` in the mixed radix `counts`, most significant first."""
    digits = []
    for count in reversed(counts):
        digits.append(lax.rem(number, count) if count > 1 else 0)
        number = lax.div(number, count) if count > 1 else number
    return digits[::-1]
