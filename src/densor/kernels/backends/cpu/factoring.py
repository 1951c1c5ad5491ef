"""Finding the reductions that are a matrix product of exponentials: exp(a + k) = exp(a) exp(k).

A term qualifies if its exponent's addends, its factors and its guards fall on two sides, so that two output indices
never meet in a part that varies along the reduction. Each exponential then serves a whole row or column of outputs.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from densor.kernels.backends.codegen.nest import Nest, offset_of
from densor.kernels.backends.cpu.schedule import Loop
from densor.kernels.ir import expr
from densor.kernels.ir.affine import Index, volume
from densor.kernels.ir.expr import Node
from densor.kernels.ir.rewrite import conjuncts
from densor.llvm.target import Target

_MOST_NODES = 200
_BLOCK_BYTES, _SCRATCH_BYTES = 1 << 19, 1 << 22
_LEAST_REUSE = 16  # outputs that share an exponential


class Part(NamedTuple):
    """`guard ? factor * exp(exponent) : 0`."""

    exponent: Node
    factor: Node | None
    guard: Node


class Side(NamedTuple):
    part: Part
    lead: Loop  # the output index along which the side is packed in vectors
    others: tuple[Index, ...]  # the rest of the output indices that only this side has

    @property
    def blocks(self) -> int:
        return volume(self.others) * self.lead.steps


@dataclass(frozen=True)
class Factoring:
    rows: Side  # broadcast, one output index at a time
    columns: Side  # in the vectors' lanes
    batch: tuple[Index, ...]  # output indices that both sides have
    rest: Part | None  # what does not vary along the reduction, and so multiplies the finished sum
    reduced: Index
    forgiving: bool  # whether a NaN exponent counts as -inf, as in a logsumexp's weights

    @property
    def tile(self) -> int:
        """Terms under one shift. A short axis is usually a coarse one, along which exponents change fast."""
        return 8 if self.reduced.extent <= 128 else 16

    @property
    def tiles(self) -> int:
        return -(-self.reduced.extent // self.tile)

    @property
    def small_and_large(self) -> list[Side]:
        return sorted((self.columns, self.rows), key=lambda side: side.blocks)

    def block_bytes(self, side: Side) -> int:
        """Of a side's packed block: for each tile, its values and then its shifts."""
        return self.tiles * (self.tile + 1) * side.lead.span * side.part.exponent.dtype.itemsize

    @property
    def shared_bytes(self) -> int:
        small = self.small_and_large[0]
        return volume(self.batch) * small.blocks * self.block_bytes(small)


class _Piece(NamedTuple):
    kind: str  # a field of Part
    node: Node


def _is_identity(op: str, node: Node) -> bool:
    value = -node.args[0].value if node.op == "neg" and node.args[0].op == "const" else node.value
    return node.op in ("const", "neg") and value == expr.identity(op, node.dtype).value


def _addends(node: Node, whole: Callable[[Node], bool], negated: bool = False) -> Iterator[_Piece]:
    if whole(node) or node.op not in ("add", "sub", "neg", "fma"):
        yield _Piece("exponent", -node if negated else node)
        return
    args = (node.args[0] * node.args[1], node.args[2]) if node.op == "fma" else node.args
    for n, arg in enumerate(args):
        yield from _addends(arg, whole, negated ^ (node.op in ("sub", "neg") and n == len(args) - 1))


def _pieces(op: str, term: Node, whole: Callable[[Node], bool], outermost: bool = True) -> Iterator[_Piece]:
    """`term` taken apart, down to what `whole` accepts. A piece that it does not accept is the caller's to refuse."""
    if outermost and term.op == "select" and _is_identity(op, term.args[2]):
        yield from (_Piece("guard", condition) for condition in conjuncts(term.args[0]))
        yield from _pieces(op, term.args[1], whole)
    elif op == "logsumexp":
        yield from _addends(term, whole)
    elif term.op in ("exp", "weight") and not whole(term):
        yield from _addends(term.args[0], whole)
    elif term.op == "mul" and not whole(term):
        for arg in term.args:
            yield from _pieces(op, arg, whole, outermost=False)
    else:
        yield _Piece("factor", term)


def _joined(pieces: list[_Piece], like: Node) -> Part:
    exponents, factors, guards = ([piece.node for piece in pieces if piece.kind == kind] for kind in Part._fields)
    exponent = functools.reduce(operator.add, exponents) if exponents else expr.const(0, like.dtype)
    return Part(exponent, functools.reduce(operator.mul, factors) if factors else None, expr.all_of(guards))


def _split(nest: Nest, row: Index, column: Index, lanes: int) -> Factoring | None:
    (reduced,) = nest.reduced

    def whole(node: Node) -> bool:
        return not {row, column, reduced} <= node.free

    pieces = list(itertools.islice(_pieces(nest.op, nest.term, whole), _MOST_NODES + 1))
    if len(pieces) > _MOST_NODES or not all(whole(piece.node) for piece in pieces):
        return None
    rest = [piece for piece in pieces if {row, column} <= piece.node.free]
    of_columns = [piece for piece in pieces if column in piece.node.free and piece not in rest]
    of_rows = [piece for piece in pieces if column not in piece.node.free]
    if (rest and nest.op == "logsumexp") or not any(piece.kind == "exponent" for piece in pieces):
        return None
    in_rows, in_columns = (frozenset().union(*(piece.node.free for piece in each)) for each in (of_rows, of_columns))
    others = [index for index in nest.free if index not in (row, column)]

    def side(pieces: list[_Piece], lead: Index, own: list[Index]) -> Side:
        return Side(_joined(pieces, nest.term), Loop(lead, min(2, lead.extent // lanes), lanes), tuple(own))

    return Factoring(
        side(of_rows, row, [index for index in others if index not in in_columns]),
        side(of_columns, column, [index for index in others if index in in_columns - in_rows]),
        tuple(index for index in others if index in in_rows & in_columns),
        _joined(rest, nest.term) if rest else None,
        reduced,
        forgiving=bool(nest.factors) and nest.factors[0].op == "weight",
    )


def _pays(nest: Nest, found: Factoring) -> bool:
    small, large = found.small_and_large
    arrays = sum(access.size * access.dtype.itemsize for access in (nest.output, *nest.loads))
    return (
        volume(small.others) * small.lead.index.extent >= _LEAST_REUSE
        and found.block_bytes(large) <= _BLOCK_BYTES
        and found.shared_bytes <= max(_SCRATCH_BYTES, 2 * arrays)  # so that memory stays linear
    )


def find_factoring(nest: Nest, target: Target) -> Factoring | None:
    lanes = nest.lanes(target.vector_bytes)
    if len(nest.nodes) > _MOST_NODES or nest.reduced[0].extent < 16 or lanes < 2:
        return None
    long = [index for index in nest.free if index.extent >= lanes]
    long.sort(key=lambda index: abs(offset_of(nest.output).coefficient(index)) or math.inf)
    splits = (_split(nest, row, column, lanes) for column, row in itertools.permutations(long[:4], 2))
    return next((found for found in splits if found and _pays(nest, found)), None)
