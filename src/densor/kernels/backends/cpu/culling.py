"""Skipping the tiles of a long reduction whose terms cannot count.

The term must be built, by operations that have interval rules, from parts that depend on the longest output index or
on the reduced index but not on both, as a distance between two points is. The ranges of the latter over each tile give
an upper bound of the exponent for each output. A tile is skipped for a block of outputs if for all of them

- in a logsumexp, that bound is so far under one of the terms that all such tiles together are under one rounding;
- in a sum, the exponential underflows, and the other factors are finite.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from densor.kernels.backends.codegen.emit import Emitter, Position
from densor.kernels.backends.codegen.nest import NO_INDEX, Nest, load_at, offset_of
from densor.kernels.backends.codegen.ops import OPS
from densor.kernels.backends.cpu.dense import Gate
from densor.kernels.backends.cpu.stage import Stage
from densor.kernels.ir import expr
from densor.kernels.ir.affine import Affine, Index, volume
from densor.kernels.ir.expr import Node
from densor.kernels.ir.graph import postorder
from densor.kernels.ir.rewrite import next_id, substitute
from densor.kernels.rewrites.intervals import RULES, Interval
from densor.llvm.builder import Builder
from densor.llvm.target import Target
from densor.llvm.values import digits

TILES = {"logsumexp": 32, "sum": 64}  # a sum has a longer test, and passes it less often
LEAST_EXTENT = 512  # of both indices. With less, finding the ranges costs more than it can save
_MOST_NODES, _MOST_PARTS = 200, 16


class _Range(NamedTuple):
    """A part that varies along the reduction, and where its least and greatest value over each tile are kept."""

    part: Node
    others: tuple[Index, ...]
    stored: Interval
    may_be_infinite: bool  # as a mere addend may, without a NaN arising that its bounds do not show


@dataclass(frozen=True)
class Culling:
    """Its own buffers come from `first_slot` on: the ranges, and for a logsumexp the samples."""

    nest: Nest
    vector: Index
    tile: Index
    ranges: tuple[_Range, ...]
    gate: Gate
    samples: Nest | None  # for each output, the greatest of the tiles' first terms

    @property
    def sizes(self) -> list[int]:
        of_ranges = sum(2 * volume(each.others) * self.tile.extent for each in self.ranges)
        return [of_ranges, *[self.nest.output.size] * bool(self.samples)]

    def range_stage(self, target: Target) -> Stage:
        builder, (reduced,) = Builder(target), self.nest.reduced
        emitter, length = Emitter(builder, self.nest, NO_INDEX, 1), TILES[self.nest.op]
        for part, others, stored, may_be_infinite in self.ranges:
            indices = (*others, self.tile)
            with builder.loop(0, volume(indices)) as number:
                point = dict(zip(indices, map(Position, digits(number, [i.extent for i in indices])), strict=True))
                ends = {
                    op: builder.variable(builder.const(expr.identity(op, part.dtype).value, part.dtype))
                    for op in ("min", "max")
                }
                first = point[self.tile].base * length
                with builder.loop(first, (first + length).intrinsic("smin", reduced.extent)) as at:
                    value = emitter.value(part, {**point, reduced: Position(at)})
                    value = value if may_be_infinite else value + (value - value)
                    for op, end in ends.items():
                        end.set(OPS[op].emit(end.get(), value))
                for load, end in zip(stored, ends.values(), strict=True):
                    builder.store(emitter.address(load, point, emitter.buffer(load.slot)), end.get())
        return Stage(builder, 1)


def _strict(roots: list[Node], mixed: list[Node]) -> set[Node]:
    """The nodes that reach a root through more than sums and differences."""
    strict = set(roots[1:])
    for node in reversed(mixed):
        additive = {"add": 0, "sub": 0, "neg": 0, "fma": 2}.get(node.op, 3)
        strict.update(node.args if node in strict else node.args[:additive])
    return strict


def _ranges(parts: list[Node], strict: set[Node], nest: Nest, tile: Index, slot: int) -> tuple[_Range, ...]:
    found, start = [], 0
    for part in parts:
        others, offset = tuple(index for index in nest.free if index in part.free), Affine()
        for index in (*others, tile):
            offset = offset * index.extent + index
        size = 2 * volume(others) * tile.extent
        stored = Interval(*(load_at(slot, start + size, part.dtype, offset * 2 + start + n) for n in (0, 1)))
        found.append(_Range(part, others, stored, part not in strict))
        start += size
    return tuple(found)


def _needed(exponent: Interval, factors: list[Interval], sample: Node | None, terms: int) -> Node:
    info = np.finfo(exponent.high.dtype)
    if sample:
        return ~(exponent.high - sample < -math.log(terms / float(info.eps)))
    needed = ~(exponent.high < (info.minexp - 2) * math.log(2))
    for end in (end for factor in factors for end in factor.ends):
        needed |= ~(end - end).eq(0)
    return needed


def find_culling(nest: Nest, first_slot: int) -> Culling | None:
    (reduced,), vector = nest.reduced, max(nest.free, key=lambda index: index.extent, default=NO_INDEX)
    if min(vector.extent, reduced.extent) < LEAST_EXTENT or len(nest.nodes) > _MOST_NODES:
        return None

    def is_mixed(node: Node) -> bool:
        return {vector, reduced} <= node.free

    roots = [nest.term] if nest.op == "logsumexp" else [nest.factors[0].args[0], *nest.factors[1:]]
    nodes = postorder(roots, lambda node: node.args if is_mixed(node) else ())
    mixed, parts = list(filter(is_mixed, nodes)), [n for n in nodes if reduced in n.free and not is_mixed(n)]
    if not is_mixed(roots[0]) or any(node.op not in RULES for node in mixed) or len(parts) > _MOST_PARTS:
        return None
    tile = Index(next_id([nest.term], nest.indices), -(-reduced.extent // TILES[nest.op]), f"tile of {reduced.name}")
    ranges = _ranges(parts, _strict(roots, mixed), nest, tile, first_slot)
    bounds = {node: Interval(node, node) for node in nodes} | {each.part: each.stored for each in ranges}
    for node in mixed:
        found = RULES[node.op](node, *(bounds[arg] for arg in node.args))
        if found is None:
            return None
        bounds[node] = found
    samples = sample = None
    if nest.op == "logsumexp":
        term = substitute(nest.term, {reduced: expr.affine(Affine.of(tile) * TILES[nest.op])})
        samples = replace(nest, op="max", reduced=(tile,), term=term)
        sample = load_at(first_slot + 1, nest.output.size, term.dtype, offset_of(nest.output))
    needed = _needed(bounds[roots[0]], [bounds[root] for root in roots[1:]], sample, reduced.extent)
    return Culling(nest, vector, tile, ranges, Gate(needed, chunk=tile), samples)
