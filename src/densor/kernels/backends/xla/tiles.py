"""Any comprehension as JAX operations, by loop tiling.

A comprehension computes `out[subscripts] op= term` at every point of a *box*, which is the set of all the combinations
of the values of its loop variables (indices). The box is cut into *tiles*, which are smaller boxes of one shape, and
`lax.fori_loop` walks over them. Within a tile, each node of the term becomes one array operation on broadcast arrays.
Those arrays are no larger than a tile, so the memory is bounded whatever XLA chooses to fuse.

`Tile` evaluates expressions on one tile, and `Tiled` runs the loops.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from densor.kernels.backends.xla.folds import State, accumulator_type, filled, fold_for
from densor.kernels.backends.xla.ops import OPS, rounded
from densor.kernels.ir import expr, jax_functions
from densor.kernels.ir.affine import Affine, Index, volume
from densor.kernels.ir.comprehension import Comprehension
from densor.kernels.ir.expr import Node
from densor.kernels.ir.graph import postorder

Carry = TypeVar("Carry")
Integer = int | Array  # An integer is traced if it depends on the counter of a loop.

# A tile has at most this many points. The sizes were chosen by hand, not measured: a larger tile needs more memory, and
# a smaller one spends more of its time on the loop's overhead.
TILE_POINTS = {"cpu": 1 << 18, "cuda": 1 << 24, "gpu": 1 << 24, "tpu": 1 << 22}
_UNROLLED = 8  # A nested reduction of up to this many terms is unrolled. The limit was chosen by hand.
# Some kernels must keep XLA from fusing a multiplication with the addition that follows it (see `exact` in `Tile`).
# They pass every floating result through `rounded`, except the results of these operations, which never end in a
# multiplication. Any other operation may end in one, once XLA has expanded it into simpler ones. A read may too, since
# XLA can fuse the code that computes an operand into its reader.
_NEVER_PRODUCTS = {"const", "add", "sub", "neg", "abs", "min", "max", "select", "cast", "stop", "softmax_weight"}
# For each reduction, the method of `array.at[...]` that scatters with it.
_SCATTERS = {"sum": "add", "prod": "multiply", "max": "max", "min": "min"}


def _has_64_bit_types(platform: str) -> bool:
    return platform != "tpu"


@contextlib.contextmanager
def own_settings(platform: str) -> Iterator[None]:
    """Trace a back end's JAX code under fixed settings, whatever the user has chosen for their own code.

    Offsets and accumulators are 64-bit where the device has such types. `disable_jit` is off, so that loops are not
    unrolled in Python. Promotion follows JAX's default rules, and there is no mesh, since a back end sees only whole
    arrays on one device.
    """
    with (
        jax.enable_x64(_has_64_bit_types(platform)),
        jax.disable_jit(False),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())),
    ):
        yield


class Window(NamedTuple):
    """The part of an index's range that a tile covers.

    `axis` is the axis of the tile's arrays that the index runs along. It is None for an index of a nested reduction,
    which has one value at a time.
    """

    start: Integer
    size: int = 1
    axis: int | None = None


class Tile:
    """An evaluator of expressions on one tile, which remembers the values that it has computed.

    A value is a scalar, or an array with `rank` axes, one for each index of the tile. An axis has size 1 if the value
    does not depend on its index. If `exact` is true, XLA is prevented from fusing multiply-adds and from folding
    constants, so that equal expressions round equally in different kernels.
    """

    def __init__(self, operands: Sequence[Array], windows: Mapping[Index, Window], rank: int, exact: bool) -> None:
        self.operands, self.windows, self.rank, self.exact = operands, windows, rank, exact
        self.values: dict[Node, Array] = {}

    def shape(self, indices: Iterable[Index]) -> tuple[int, ...]:
        """Return the shape of a value that depends on `indices`."""
        sizes = {self.windows[index].axis: self.windows[index].size for index in indices}
        return tuple(sizes.get(axis, 1) for axis in range(self.rank))

    def affine(self, value: Affine) -> Array:
        """Evaluate an affine combination of indices at every point of the tile."""
        # `reach` bounds every partial sum, so the type chosen from it cannot overflow on a device that has int64.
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
        """Evaluate an expression at every point of the tile."""

        def children(node: Node) -> Sequence[Node]:
            if node in self.values or node.op == "reduce" or self._is_slice(node):
                return ()
            return node.args[:2] if node.op == "fallback" else node.args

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
                # The barrier keeps XLA from evaluating functions of an index at compile time, with other rounding.
                return lax.optimization_barrier(value) if self.exact else value
            case "nonneg":
                return self.affine(node.form) >= 0
            case "read":
                return self._slice(node) if self._is_slice(node) else self._gather(node)
            case "reduce":
                return self._reduce(node)
            case "fallback":
                quick, is_valid, slow = map(self.value, node.args)
                return jnp.where(is_valid, quick, slow)
        args = [self.values[arg] for arg in node.args]
        if node.op in ("cast", "ranked"):
            return args[0].astype(node.dtype)
        if node.op == "call":
            return jax_functions.evaluate(node.function, node.partials, *jnp.broadcast_arrays(*args))
        return OPS[node.op](*args)

    def _varying_terms(self, subscript: Affine) -> list[tuple[Index, int]]:
        """Return the pairs (index, coefficient) of `subscript` whose index takes more than one value in this tile."""
        return [(index, c) for index, c in subscript.terms if self.windows[index].size > 1]

    def _is_slice(self, node: Node) -> bool:
        """Return whether `node` is a read that a strided slice can serve, which is faster than a gather.

        The read must always be in range, and its subscripts must be affine. Each subscript may have at most one index
        that varies within the tile, with a positive coefficient, and no two subscripts may have the same such index.
        """
        if node.op != "read" or expr.in_range(node.args, node.shape) is not expr.TRUE:
            return False
        varying = [self._varying_terms(arg.affine) if arg.affine is not None else None for arg in node.args]
        if any(terms is None or len(terms) > 1 for terms in varying):
            return False
        strides = [term for terms in varying for term in terms or ()]
        return all(stride > 0 for _, stride in strides) and len({index for index, _ in strides}) == len(strides)

    def _slice(self, node: Node) -> Array:
        """Evaluate a read as a strided slice, with its axes transposed into the tile's order."""
        starts, spans, strides, indices = [], [], [], []
        for subscript in (arg.affine or Affine() for arg in node.args):
            starts.append(subscript.const + sum(c * self.windows[index].start for index, c in subscript.terms))
            index, stride = next(iter(self._varying_terms(subscript)), (None, 1))
            spans.append((self.windows[index].size - 1) * stride + 1 if index else 1)
            strides.append(stride)
            if index:
                indices.append(index)
        block = lax.dynamic_slice(self.operands[node.slot], starts, spans, allow_negative_indices=False)
        block = lax.slice(block, [0] * len(spans), spans, strides).reshape([self.windows[i].size for i in indices])
        return block.transpose(np.argsort([self.windows[i].axis or 0 for i in indices])).reshape(self.shape(indices))

    def _gather(self, node: Node) -> Array:
        """Evaluate any read as a gather, which gives 0 where a subscript is out of range."""
        operand, shape = self.operands[node.slot], node.shape
        if 0 in shape:
            return jnp.zeros((), node.dtype)
        values = operand.at[self.positions(node.args, shape)].get(mode="clip", wrap_negative_indices=False)
        inside = expr.in_range(node.args, shape)
        return values if inside is expr.TRUE else jnp.where(self.value(inside), values, jnp.zeros((), node.dtype))

    def positions(self, subscripts: Sequence[Node], shape: Sequence[int]) -> tuple[Array, ...]:
        """Evaluate `subscripts` of an array of this `shape`, all in one integer type.

        A subscript that is out of range may wrap to any value, so the caller must test the range separately.
        """
        dtype = expr.I32 if max(shape, default=0) < 1 << 31 else expr.I64
        return tuple(self.value(subscript).astype(dtype) for subscript in subscripts)

    def _reduce(self, node: Node) -> Array:
        """Evaluate a nested reduction one term at a time, in index order."""
        op, indices, term = node.reduction, node.indices, node.args[0]
        extents = [index.extent for index in indices]
        wide = accumulator_type(op, node.dtype, volume(indices))

        def fold(total: Array, point: Sequence[Integer]) -> Array:
            windows = {index: Window(at) for index, at in zip(indices, point, strict=True)}
            inner = Tile(self.operands, {**self.windows, **windows}, self.rank, self.exact)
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


def unravel(number: Integer, counts: Sequence[int]) -> list[Integer]:
    """Return the digits of `number` in the mixed radix `counts`, with the most significant first."""
    digits: list[Integer] = []
    for count in reversed(counts):
        digits.append(lax.rem(number, count) if count > 1 else 0)
        number = lax.div(number, count) if count > 1 else number
    return digits[::-1]


def tile_sizes(indices: Sequence[Index], points: int) -> dict[Index, int]:
    """Return the sides of a tile of at most `points` points, found by halving the longest side repeatedly.

    In choosing the longest, the last index counts as a sixteenth of its length. So the rows of a tile, which are
    contiguous in memory, stay long.
    """
    pieces = dict.fromkeys(indices, 1)
    sizes = {index: index.extent for index in indices}
    while math.prod(sizes.values()) > points:
        longest = max(indices, key=lambda index: (sizes[index] - 1) / (16 if index == indices[-1] else 1))
        pieces[longest] *= 2
        sizes[longest] = -(-longest.extent // pieces[longest])
    return sizes


class Tiled:
    """A `route.Route` that computes a comprehension tile by tile. `reason` says why `cpu` or `cuda` is not used.

    The tiles form a grid. The methods identify a tile by `coords`, which gives its coordinate in that grid along each
    index.
    """

    def __init__(self, comp: Comprehension, platform: str, reason: str = "") -> None:
        self.comp, self.reason = comp, reason
        self.order = (*comp.axes, *comp.reduced)
        self.sizes = tile_sizes(self.order, TILE_POINTS[platform])
        # A derivative compares recomputed terms with the stored result of a max, a min or a logsumexp. So a kernel that
        # computes such a result, and a kernel that compares terms with it, must round the terms identically. A kernel
        # is assumed to be of one of those two kinds if it has one of the operations below, or if its own reduction is
        # not a sum or a product. Its tiles are then `exact` (see `Tile`).
        compares = any(node.op in ("softmax_weight", "eq", "reduce", "stop") for node in comp.nodes)
        self.exact = compares or comp.op not in ("sum", "prod")
        with jax.enable_x64(_has_64_bit_types(platform)):
            self.wide = accumulator_type(comp.op, comp.dtype, volume(comp.reduced))

    @property
    def counts(self) -> dict[Index, int]:
        """The number of tiles along each index."""
        return {index: -(-index.extent // size) for index, size in self.sizes.items()}

    @property
    def scratch_bytes(self) -> int:
        """An estimate of the memory: 12 bytes for each point of a tile, for its term and its offset.

        A scatter that accumulates in a wider type also needs 8 bytes for each element of the output.
        """
        is_widened = not self.comp.is_dense and self.wide != self.comp.dtype
        return 12 * math.prod(self.sizes.values()) + (8 * self.comp.size if is_widened else 0)

    def describe(self) -> list[str]:
        sides = " x ".join(f"{size} of {index.name}" for index, size in self.sizes.items())
        name = f"xla, since {self.reason}" if self.reason else "xla"
        return [name, f"tiles of {sides or 'one point'}; {math.prod(self.counts.values())} in all"]

    def run(self, auxiliary: bool, *operands: Array) -> list[Array]:
        # Without the barrier, XLA would evaluate functions of constant operands at compile time, and round them
        # differently from its compiled code.
        operands = lax.optimization_barrier(operands) if self.exact else operands
        if not self.comp.is_dense:
            return [self._scatter(operands)]

        def write(outputs: list[Array], coords: dict[Index, Integer]) -> list[Array]:
            corner = [self._window(axis, coords[axis]).start for axis in self.comp.axes]
            # The result of a "smallest" has one more axis, for its k terms. Each block covers the whole of that axis.
            corner += [0] * (outputs[0].ndim - len(corner))
            blocks = self._block(operands, coords, auxiliary)[: len(outputs)]
            pairs = zip(outputs, blocks, strict=True)
            return [lax.dynamic_update_slice(*pair, corner, allow_negative_indices=False) for pair in pairs]

        # The zeros only give the outputs their shape, since the loop overwrites every element.
        zeros = [jnp.zeros(self.comp.result_shape, dtype) for dtype in self.comp.result_types(auxiliary)]
        return self._loop(self.comp.axes, write, zeros)

    def _loop(self, indices: Sequence[Index], body: Callable[[Carry, dict], Carry], carry: Carry) -> Carry:
        """Call `body(carry, coords)` for each tile along `indices`, and return the last carry."""
        counts = [self.counts[index] for index in indices]

        def iterate(number: Integer, carry: Carry) -> Carry:
            return body(carry, dict(zip(indices, unravel(number, counts), strict=True)))

        return lax.fori_loop(0, math.prod(counts), iterate, carry) if math.prod(counts) > 1 else iterate(0, carry)

    def _window(self, index: Index, coord: Integer) -> Window:
        """Return the part of `index` that the tile at the coordinate `coord` covers.

        If the tiles do not divide the range evenly, the last tile is moved back to overlap the one before it, so that
        all tiles have one shape.
        """
        size = self.sizes[index]
        start = jnp.minimum(coord * size, index.extent - size) if index.extent % size else coord * size
        return Window(start, size, self.order.index(index))

    def _tile(self, operands: Sequence[Array], coords: dict[Index, Integer]) -> Tile:
        windows = {index: self._window(index, coord) for index, coord in coords.items()}
        return Tile(operands, windows, len(self.order), self.exact)

    def _terms(self, tile: Tile, coords: dict[Index, Integer]) -> Array:
        """Evaluate the terms of a tile.

        Where the tile overlaps the previous one along an index in `coords`, they become the identity of the reduction.
        """
        return jnp.broadcast_to(self._without_overlap(tile, coords, tile.value(self.comp.term)), tile.shape(self.order))

    def _without_overlap(self, tile: Tile, coords: dict[Index, Integer], terms: Array) -> Array:
        """Put the reduction's identity where the tile overlaps the previous one along an index in `coords`."""
        for index, coord in coords.items():
            if index.extent % self.sizes[index]:
                is_new = tile.affine(Affine.of(index)) >= coord * self.sizes[index]
                terms = jnp.where(is_new, terms, filled(self.comp.op, (), terms.dtype))
        return terms

    def _block(self, operands: Sequence[Array], outer: dict[Index, Integer], auxiliary: bool) -> list[Array]:
        """Compute the block of the output at the coordinates `outer`, by a loop over the reduced indices' tiles."""
        comp = self.comp
        if comp.is_pointwise:
            return [self._terms(self._tile(operands, outer), {})]
        if comp.op == "softmax":
            return self._softmax_block(operands, outer)
        fold = fold_for(comp, tuple(range(len(comp.axes), len(self.order))), auxiliary)

        def add(state: State, coords: dict[Index, Integer]) -> State:
            tile = self._tile(operands, outer | coords)
            if comp.op == "smallest":
                positions = self._without_overlap(tile, coords, tile.value(comp.term.args[1]))
            else:
                positions = tile.affine(Affine.of(comp.reduced[0]))
            return fold.fold(state, self._terms(tile, coords), positions)

        return fold.outputs(self._loop(comp.reduced, add, fold.start(tuple(self.sizes[axis] for axis in comp.axes))))

    def _sum(self, tile: Tile, coords: dict[Index, Integer], term: Node) -> Array:
        """Return the sum of `term` over the reduced indices of one tile."""
        terms = jnp.broadcast_to(self._without_overlap(tile, coords, tile.value(term)), tile.shape(self.order))
        return jnp.sum(terms.astype(self.wide), tuple(range(len(self.comp.axes), len(self.order))))

    def _softmax_block(self, operands: Sequence[Array], outer: dict[Index, Integer]) -> list[Array]:
        """Compute a block of the sums of a "softmax" and of its shifts. The sums are rescaled as the shifts grow."""
        comp, (logit, value) = self.comp, self.comp.term.args
        weight, reduced = expr.apply("weight", logit), tuple(range(len(comp.axes), len(self.order)))

        def add(state: State, coords: dict[Index, Integer]) -> State:
            (old_shift, total), tile = state, self._tile(operands, outer | coords)
            logits = jnp.broadcast_to(tile.value(logit), tile.shape(logit.free))
            shift = jnp.maximum(old_shift, logits.max(reduced))
            tile.values[weight] = jnp.exp(logits - jnp.expand_dims(shift, reduced))
            scale = jnp.exp(old_shift.astype(self.wide) - shift.astype(self.wide))
            return shift, total * scale + self._sum(tile, coords, weight * value)

        lowest = jnp.full([self.sizes[a] if a in logit.free else 1 for a in comp.axes], np.finfo(comp.dtype).min)
        zeros = jnp.zeros([self.sizes[axis] for axis in comp.axes], self.wide)
        start: State = lowest, zeros
        shift, total = self._loop(comp.reduced, add, start)
        return [total.astype(comp.dtype), jnp.broadcast_to(shift, total.shape)]

    def _scatter(self, operands: Sequence[Array]) -> Array:
        comp = self.comp

        def add(out: Array, coords: dict[Index, Integer]) -> Array:
            tile = self._tile(operands, coords)
            inside = tile.value(expr.in_range(comp.subscripts, comp.shape))
            # A term that falls outside the output becomes the identity, so it is harmless wherever "clip" puts it.
            terms = jnp.where(inside, self._terms(tile, coords).astype(self.wide), filled(comp.op, (), self.wide))
            at = out.at[tuple(jnp.broadcast_to(p, terms.shape) for p in tile.positions(comp.subscripts, comp.shape))]
            return getattr(at, _SCATTERS[comp.op])(terms, mode="clip", wrap_negative_indices=False)

        out = filled(comp.op, comp.shape, self.wide)
        return self._loop(self.order, add, out).astype(comp.dtype)
