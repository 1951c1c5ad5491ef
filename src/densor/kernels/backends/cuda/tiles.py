"""Tiles in shared memory. A tile is the part of an operand that one load reads within one box.

As in `schedule.py`, a *box* is a range of values of each index. The range's length is the index's *span*, and the box's
first point is its *corner*.

The threads of a block copy a tile together, with coalesced loads, and then all read it from shared memory. A tile's
shape is derived from the strides of the load alone. So in a convolution, the tile of `k(x - p)` is one short window of
`k`, although no rule mentions convolutions.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from densor.kernels.backends.codegen.emitter import Emitter, Point, Position
from densor.kernels.backends.codegen.nest import NO_INDEX, LoopNest, bounds_mask, offset_of
from densor.kernels.ir import expr
from densor.kernels.ir.affine import Affine, Index
from densor.kernels.ir.expr import I32, I64, Node
from densor.kernels.ir.traversal import conjuncts, substitute
from densor.llvm.builder import stored_type
from densor.llvm.gpu import GpuBuilder
from densor.llvm.values import Value, unravel

# A GPU reads memory in sectors of this size.
_SECTOR_BYTES = 32


class TileDim(NamedTuple):
    """One dimension of a tile, which has `length` elements that lie `stride` apart in the operand."""

    stride: int
    length: int
    position: Affine  # the load's subscript into this dimension, with each index counted from the box's corner


@dataclass(frozen=True)
class Tile:
    """The shape of one load's tile. Its dimensions are in order of decreasing stride.

    Indices that reach overlapping elements, as `x` and `p` do in `k(x - p)`, share one dimension.
    """

    load: Node
    dims: tuple[TileDim, ...]
    full_indices: frozenset[Index]  # the indices whose whole range the tile covers, wherever the box is
    padding: int  # the unused elements after each row, which avoid bank conflicts among the threads of a warp

    @property
    def elements(self) -> int:
        return math.prod(dim.length for dim in self.dims)

    @property
    def traffic(self) -> int:
        """An estimate of the bytes of global memory that copying the tile reads. A row costs at least one sector."""
        row, size = self.dims[-1], self.load.dtype.itemsize
        return self.elements // row.length * max(row.length * min(row.stride * size, _SECTOR_BYTES), _SECTOR_BYTES)

    @cached_property
    def pitches(self) -> list[int]:
        """The stride of each dimension in shared memory, in elements."""
        lengths = [dim.length for dim in self.dims[:-1]] + [self.dims[-1].length + self.padding]
        return [math.prod(lengths[n + 1 :]) for n in range(len(lengths))]

    @property
    def size(self) -> int:
        """The number of elements in shared memory, with the padding."""
        return self.dims[0].length * self.pitches[0]

    @property
    def nbytes(self) -> int:
        return self.size * self.load.dtype.itemsize


def tile_of(load: Node, spans: Mapping[Index, int], full_indices: frozenset[Index], lane: Index) -> Tile:
    """Return the tile of a load with an affine offset, for a box with these spans.

    The tile covers the whole range of each of `full_indices`, which are the indices of nested reductions. `lane` is the
    index along which neighbouring threads are laid out.
    """
    dims: list[TileDim] = []
    for index, coefficient in sorted(offset_of(load).terms, key=lambda term: abs(term[1])):
        span = index.extent if index in full_indices else spans[index]
        if span == 1:
            continue
        overlaps = dims and coefficient % dims[-1].stride == 0 and abs(coefficient) < dims[-1].stride * dims[-1].length
        dim = dims.pop() if overlaps else TileDim(abs(coefficient), 1, Affine())
        step = coefficient // dim.stride
        position = dim.position + Affine.of(index) * step + max(-step, 0) * (span - 1)
        dims.append(TileDim(dim.stride, dim.length + abs(step) * (span - 1), position))
    dims = dims[::-1] or [TileDim(1, 1, Affine())]
    # If neighbouring threads read different rows, an odd row length puts their elements in different banks.
    across_rows = any(lane in dim.position.indices for dim in dims[:-1])
    return Tile(load, tuple(dims), full_indices, int(across_rows and dims[-1].length % 2 == 0))


class _Filled(NamedTuple):
    """A tile that has been copied to `memory`, for the box at `corner`."""

    tile: Tile
    memory: Value
    corner: Point


class TiledEmitter(Emitter):
    """Emits the expressions of one thread, whose loads read from tiles where there are any.

    `slots` lists the operands that the kernel takes, in order.
    """

    builder: GpuBuilder

    def __init__(self, builder: GpuBuilder, nest: LoopNest, slots: Sequence[int]) -> None:
        super().__init__(builder, nest, NO_INDEX, 1)
        self.slots = slots
        # The nest's guards, as conditions. Where one of them is false, the term is replaced by the reduction's
        # identity.
        self.guarded = {expr.TRUE, *map(expr.nonneg, nest.guards)}
        self.filled: dict[Node, _Filled] = {}
        self.unrolled: set[Index] = set()  # the indices whose positions are constants, because a thread has them all

    def buffer(self, slot: int) -> Value:
        return self.builder.parameter(f"in{self.slots.index(slot)}")

    def fill(self, tiles: Sequence[Tile], corner: Point, thread: Value, threads: int) -> None:
        """Copy the tiles of the box at `corner` to shared memory. Loads that are emitted later read them from there."""
        if not tiles:
            return
        self.builder.barrier()  # Other threads may still be reading the tiles of the chunk before.
        for tile in tiles:
            start = {index: Position(self.builder.const(0)) for index in tile.full_indices}
            filled = _Filled(tile, self.builder.shared_array(tile.size, tile.load.dtype), {**corner, **start})
            with self.builder.loop(0, -(-tile.elements // threads)) as step:
                number = step.to(I32) * threads + thread
                in_tile = number < tile.elements
                with self.builder.when_all([in_tile] if tile.elements % threads else []):
                    self._copy(filled, unravel(number, [dim.length for dim in tile.dims]))
            self.filled[tile.load] = filled
        self.builder.barrier()

    def _copy(self, filled: _Filled, positions: Sequence[Value]) -> None:
        """Copy the element at `positions` of a tile."""
        tile, memory, corner = filled
        builder, dtype = self.builder, stored_type(tile.load.dtype)
        offset = self.first_lane(offset_of(tile.load), corner)
        for position, dim, pitch in zip(positions, tile.dims, tile.pitches, strict=True):
            offset += (position.to(I64) - dim.position.const) * dim.stride
            memory = builder.element(memory, position * pitch, dtype)
        # A tile may reach outside the operand, but what is loaded from there is always masked or discarded. So such an
        # offset can be clamped to any valid element. The unsigned minimum clamps negative offsets too.
        offset = offset.intrinsic("umin", tile.load.size - 1)
        builder.store(memory, builder.load(builder.element(self.buffer(tile.load.slot), offset, dtype), dtype))

    def _load(self, node: Node, point: Point) -> Value:
        if node in self.filled:
            # The gradient of a distance reads `y[j, c]` for each of its outputs c, and the unrolled distance reads
            # `y[j, 0]`, `y[j, 1]` and so on. If c is a constant at this point, the first read becomes one of the
            # others, so that one load serves both.
            known = {index: expr.affine(point[index].offset) for index in node.free & self.unrolled}
            if known and (same := substitute(node, known)) in self.filled:
                return self.value(same, point)
            value = self._from_tile(self.filled[node], point)
            # The load needs no mask if each of its conditions for being in range is also a guard of the nest. Wherever
            # the load is out of range, a guard is then false, and the whole term is discarded.
            mask = None if self.guarded.issuperset(conjuncts(bounds_mask(node))) else self.mask(node, point)
        else:
            base, mask = self.buffer(node.slot), self.mask(node, point)
            address = self.address(node, point, base)
            # A load that is out of range reads element 0 instead, which avoids a branch. Its value is replaced by 0
            # below.
            value = self.builder.load(mask.select(address, base) if mask else address, node.dtype)
        return mask.select(value, 0) if mask else value

    def _from_tile(self, filled: _Filled, point: Point) -> Value:
        """Load from shared memory the element that the tile's load reads at `point`."""
        builder = self.builder
        tile, address, corner = filled
        offset = sum((dim.position * pitch for dim, pitch in zip(tile.dims, tile.pitches, strict=True)), Affine())
        for index, coefficient in offset.terms:
            address = builder.element(address, (point[index].base - corner[index].base) * coefficient, tile.load.dtype)
        constant = offset.const + sum(point[index].offset * coefficient for index, coefficient in offset.terms)
        return builder.load(builder.element(address, constant, tile.load.dtype), tile.load.dtype)
