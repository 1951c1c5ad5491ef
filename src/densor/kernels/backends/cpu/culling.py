"""The culling shortcut, which skips the tiles of a long reduction whose terms are too small to affect the result.

This is branch and bound with interval arithmetic. It applies if the term is built from *parts*, which are
subexpressions that may depend on the longest output index or on the reduced index, but not on both. The operations that
combine the parts must have rules in `rewrites/intervals.py`. The distance between two points is an example, whose parts
are the points' coordinates.

The reduced index is cut into *tiles* of consecutive values, which become the chunks of `schedule.py`. A first stage
finds the range of each part over each tile, and those ranges give an upper bound of the exponent for any output and
tile. The ordinary loops then skip a tile for a register block if the following holds for every output of the block:

- In a logsumexp, the exponent is the term itself. Its bound is so far below the output's *sample* that all skipped
  tiles together add less than one rounding error. The sample is a lower bound of the greatest term: it is the greatest
  of the tiles' first terms, which a second stage finds.
- In a sum, the exponential of the bound underflows to 0, and the other factors are finite.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from densor.kernels.backends.codegen.emitter import Emitter, Position, identity, point_at
from densor.kernels.backends.codegen.nest import NO_INDEX, LoopNest, load_at, offset_of
from densor.kernels.backends.codegen.ops import OPS
from densor.kernels.backends.cpu.dense import Gate
from densor.kernels.ir import expr
from densor.kernels.ir.affine import Affine, Index, volume
from densor.kernels.ir.expr import Node
from densor.kernels.ir.graph import postorder
from densor.kernels.ir.traversal import next_id, substitute
from densor.kernels.rewrites.intervals import RULES, Interval
from densor.llvm.builder import Builder
from densor.llvm.target import Target
from densor.runtime.cpu_jit import Stage

# `TILES` is the length of a tile for each reduction. These numbers are tuned estimates, with no measurements on record.
# A shorter tile has tighter bounds but more tests to pay for. A sum has longer tiles, because its test costs more and
# skips a tile less often.
TILES = {"logsumexp": 32, "sum": 64}
MIN_EXTENT = 512  # If the output index or the reduced one is shorter, finding the ranges does not pay.
_MAX_NODES, _MAX_PARTS = 200, 16  # A term with more nodes, or more parts that need ranges, is not culled.


class _Range(NamedTuple):
    """A part that depends on the reduced index, and where its range over each tile is stored."""

    part: Node
    others: tuple[Index, ...]  # the free indices that the part also depends on
    stored: Interval  # the loads of its least and greatest value
    # Whether an infinite value of the part is harmless, which it is if the part is only added to the exponent or
    # subtracted from it. In any other part, an infinity could cause a NaN that the bounds do not show, as in 0 * inf.
    # So there an infinity makes the stored range NaN, and the tile is not skipped.
    may_be_infinite: bool


@dataclass(frozen=True)
class Culling:
    """How a nest is culled. It needs a scratch buffer for the ranges, and for a logsumexp another for the samples."""

    nest: LoopNest
    vector: Index  # the longest output index
    tile: Index  # a new index, which numbers the tiles
    ranges: tuple[_Range, ...]
    gate: Gate  # the test by which the ordinary loops skip a tile
    samples: LoopNest | None  # the nest that finds, for each output, the greatest of the tiles' first terms

    @property
    def sizes(self) -> list[int]:
        """The number of elements of each scratch buffer."""
        of_ranges = sum(2 * volume(each.others) * self.tile.extent for each in self.ranges)
        return [of_ranges, self.nest.output.size] if self.samples else [of_ranges]

    def range_stage(self, target: Target) -> Stage:
        """Emit the stage that finds the least and the greatest value of each part over each tile."""
        builder, (reduced,) = Builder(target), self.nest.reduced
        emitter, length = Emitter(builder, self.nest, NO_INDEX, 1), TILES[self.nest.op]
        for part, others, stored, may_be_infinite in self.ranges:
            indices = (*others, self.tile)
            with builder.loop(0, volume(indices)) as number:
                point = point_at(number, indices)
                ends = {op: builder.variable(identity(builder, op, part.dtype)) for op in ("min", "max")}
                first = point[self.tile].base * length
                with builder.loop(first, (first + length).intrinsic("smin", reduced.extent)) as at:
                    value = emitter.value(part, {**point, reduced: Position(at)})
                    value = value if may_be_infinite else value + (value - value)  # This turns inf into NaN.
                    for op, end in ends.items():
                        end.set(OPS[op].emit(end.get(), value))
                for load, end in zip(stored, ends.values(), strict=True):
                    builder.store(emitter.address(load, point, emitter.buffer(load.slot)), end.get())
        return Stage(builder, 1)


def _must_be_finite(roots: list[Node], mixed: list[Node]) -> set[Node]:
    """Return the nodes that must be finite for the bounds to hold.

    A node may be infinite only if it is the exponent, or is only added to the exponent or subtracted from it. `roots`
    are the exponent and then the other factors. `mixed` are the nodes that depend on both the longest output index and
    the reduced index, in postorder.
    """
    finite = set(roots[1:])
    for node in reversed(mixed):
        if node in finite or node.op not in ("add", "sub", "neg", "fma"):
            finite.update(node.args)
        elif node.op == "fma":
            finite.update(node.args[:2])
    return finite


def _ranges(parts: list[Node], finite: set[Node], nest: LoopNest, tile: Index, slot: int) -> tuple[_Range, ...]:
    """Lay out the ranges of `parts` one after another in the buffer numbered `slot`."""
    ranges, start = [], 0
    for part in parts:
        others, offset = tuple(index for index in nest.free if index in part.free), Affine()
        for index in (*others, tile):
            offset = offset * index.extent + index
        size = 2 * volume(others) * tile.extent
        stored = Interval(*(load_at(slot, start + size, part.dtype, offset * 2 + start + n) for n in (0, 1)))
        ranges.append(_Range(part, others, stored, part not in finite))
        start += size
    return tuple(ranges)


def _needed(exponent: Interval, factors: list[Interval], sample: Node | None, terms: int) -> Node:
    """Return the condition that a tile must be computed.

    `sample` is None for a sum, and `terms` is the length of the reduction. Each test is written as the negation of a
    test for skipping, so that a NaN bound makes the tile needed.
    """
    info = np.finfo(exponent.high.dtype)
    if sample:
        return ~(exponent.high - sample < -math.log(terms / float(info.eps)))
    needed = ~(exponent.high < (info.minexp - 2) * math.log(2))
    for end in (end for factor in factors for end in factor.ends):
        needed |= ~(end - end).eq(0)  # `end - end` is 0 only if `end` is finite.
    return needed


def find_culling(nest: LoopNest, first_slot: int) -> Culling | None:
    """Return how to cull a nest with one reduced index, or None. The scratch buffers are numbered from `first_slot`."""
    (reduced,) = nest.reduced
    vector = max(nest.free, key=lambda index: index.extent, default=NO_INDEX)
    if min(vector.extent, reduced.extent) < MIN_EXTENT or len(nest.nodes) > _MAX_NODES:
        return None

    def is_mixed(node: Node) -> bool:
        return {vector, reduced} <= node.free

    roots = [nest.term] if nest.op == "logsumexp" else [nest.factors[0].args[0], *nest.factors[1:]]
    nodes = postorder(roots, lambda node: node.args if is_mixed(node) else ())
    mixed = [node for node in nodes if is_mixed(node)]
    parts = [node for node in nodes if reduced in node.free and not is_mixed(node)]
    if not is_mixed(roots[0]) or any(node.op not in RULES for node in mixed) or len(parts) > _MAX_PARTS:
        return None
    tile = Index(next_id([nest.term], nest.indices), -(-reduced.extent // TILES[nest.op]), f"tile of {reduced.name}")
    ranges = _ranges(parts, _must_be_finite(roots, mixed), nest, tile, first_slot)
    # A node that does not depend on the reduced index is its own bound. The loop fills in the mixed nodes.
    bounds = {node: Interval(node, node) for node in nodes} | {each.part: each.stored for each in ranges}
    for node in mixed:
        interval = RULES[node.op](node, *(bounds[arg] for arg in node.args))
        if interval is None:
            return None
        bounds[node] = interval
    samples = sample = None
    if nest.op == "logsumexp":
        term = substitute(nest.term, {reduced: expr.affine(Affine.of(tile) * TILES[nest.op])})
        samples = replace(nest, op="max", reduced=(tile,), term=term)
        sample = load_at(first_slot + 1, nest.output.size, term.dtype, offset_of(nest.output))
    needed = _needed(bounds[roots[0]], [bounds[root] for root in roots[1:]], sample, reduced.extent)
    return Culling(nest, vector, tile, ranges, Gate(needed, chunk=tile), samples)
