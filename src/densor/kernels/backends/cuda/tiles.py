"""Tiles: the part of an operand that a box of indices reaches, copied to shared memory by a whole block."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from densor.kernels.backends.codegen.emit import Emitter, Point, Position
from densor.kernels.backends.codegen.nest import NO_INDEX, Nest, offset_of
from densor.kernels.backends.cuda.device import Device
from densor.kernels.ir import expr
from densor.kernels.ir.affine import Affine, Index
from densor.kernels.ir.expr import I32, I64, Node
from densor.kernels.ir.rewrite import conjuncts
from densor.llvm.builder import stored_type
from densor.llvm.values import Value, digits

_SECTOR_BYTES = 32  # the least that a GPU brings from memory


class Side(NamedTuple):
    """`length` elements that lie `stride` apart in the operand. `place` says which one a point of the box reads."""

    stride: int
    length: int
    place: Affine


@dataclass(frozen=True)
class Tile:
    """Indices that slide along the same elements, as in `k(x - p)`, share a side. The nearest side comes last."""

    load: Node
    sides: tuple[Side, ...]
    whole: frozenset[Index]  # indices that the tile covers from 0, wherever the box is
    padding: int  # after each row, so that the threads of a warp meet different banks

    @property
    def elements(self) -> int:
        return math.prod(side.length for side in self.sides)

    @property
    def traffic(self) -> int:
        """The bytes of the sectors that it is copied from."""
        (*_, row), size = self.sides, self.load.dtype.itemsize
        return self.elements // row.length * max(row.length * min(row.stride * size, _SECTOR_BYTES), _SECTOR_BYTES)

    @cached_property
    def pitches(self) -> list[int]:
        lengths = [side.length for side in self.sides[:-1]] + [self.sides[-1].length + self.padding]
        return [math.prod(lengths[n + 1 :]) for n in range(len(lengths))]

    @property
    def size(self) -> int:
        return self.sides[0].length * self.pitches[0]

    @property
    def nbytes(self) -> int:
        return self.size * self.load.dtype.itemsize


def tile_of(load: Node, spans: Mapping[Index, int], whole: frozenset[Index], lane: Index) -> Tile:
    """The tile of an affine load for a box with these spans."""
    sides: list[Side] = []
    for index, coefficient in sorted(offset_of(load).terms, key=lambda term: abs(term[1])):
        span = index.extent if index in whole else spans[index]
        if span == 1:
            continue
        overlaps = (
            sides and coefficient % sides[-1].stride == 0 and abs(coefficient) < sides[-1].stride * sides[-1].length
        )
        side = sides.pop() if overlaps else Side(abs(coefficient), 1, Affine())
        step = coefficient // side.stride
        place = side.place + Affine.of(index) * step + max(-step, 0) * (span - 1)
        sides.append(Side(side.stride, side.length + abs(step) * (span - 1), place))
    sides = sides[::-1] or [Side(1, 1, Affine())]
    across_rows = any(lane in side.place.indices for side in sides[:-1])
    return Tile(load, tuple(sides), whole, int(across_rows and sides[-1].length % 2 == 0))


class _Filled(NamedTuple):
    tile: Tile
    memory: Value
    corner: Point


class TiledEmitter(Emitter):
    """One thread's expressions. `slots` are the operands that the kernel takes."""

    def __init__(self, device: Device, nest: Nest, slots: Sequence[int]) -> None:
        super().__init__(device, nest, NO_INDEX, 1)
        self.device, self.slots = device, slots
        self.guarded = {expr.TRUE, *map(expr.nonneg, nest.guards)}
        self.filled: dict[Node, _Filled] = {}

    def buffer(self, slot: int) -> Value:
        return self.device.parameter(f"in{self.slots.index(slot)}")

    def fill(self, tiles: Sequence[Tile], corner: Point, thread: Value, threads: int) -> None:
        """Copy the tiles of the box at `corner`. Loads read them from then on."""
        if not tiles:
            return
        self.device.barrier()  # others may still be reading the last ones
        for tile in tiles:
            start = {index: Position(self.device.const(0)) for index in tile.whole}
            filled = _Filled(tile, self.device.shared(tile.size, tile.load.dtype), {**corner, **start})
            with self.device.loop(0, -(-tile.elements // threads)) as step:
                number = step.to(I32) * threads + thread
                with self.device.when_all([number < tile.elements] * (tile.elements % threads > 0)):
                    self._copy(filled, digits(number, [side.length for side in tile.sides]))
            self.filled[tile.load] = filled
        self.device.barrier()

    def _copy(self, filled: _Filled, places: Sequence[Value]) -> None:
        device, (tile, memory, corner) = self.device, filled
        dtype, slot, size = stored_type(tile.load.dtype), tile.load.slot, tile.load.size
        offset = self.first_lane(offset_of(tile.load), corner)
        for place, side, pitch in zip(places, tile.sides, tile.pitches, strict=True):
            offset += (place.to(I64) - side.place.const) * side.stride
            memory = device.element(memory, place * pitch, dtype)
        # An element outside the operand is read by no term that counts, so any other will do.
        offset = offset.intrinsic("umin", size - 1)
        device.store(memory, device.load(device.element(self.buffer(slot), offset, dtype), dtype))

    def _load(self, node: Node, point: Point) -> Value:
        device = self.device
        if node in self.filled:
            found = self._from_tile(self.filled[node], point)
            # Where a guard of the whole term fails, it does not matter what the load gives.
            mask = None if self.guarded.issuperset(conjuncts(node.args[2])) else self.mask(node, point)
        else:
            base, mask = self.buffer(node.slot), self.mask(node, point)
            address = self.address(node, point, base)
            found = device.load(mask.select(address, base) if mask else address, node.dtype)
        return mask.select(found, 0) if mask else found

    def _from_tile(self, filled: _Filled, point: Point) -> Value:
        device, (tile, address, corner) = self.device, filled
        offset = sum((side.place * pitch for side, pitch in zip(tile.sides, tile.pitches, strict=True)), Affine())
        for index, coefficient in offset.terms:
            address = device.element(address, (point[index].base - corner[index].base) * coefficient, tile.load.dtype)
        shift = offset.const + sum(point[index].shift * coefficient for index, coefficient in offset.terms)
        return device.load(device.element(address, shift, tile.load.dtype), tile.load.dtype)
