"""A rough model of what a loop nest costs, in simple vector instructions. Only its comparisons matter."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from densor.kernels.backends.codegen.emit import operands
from densor.kernels.backends.codegen.nest import Nest, offset_of, stride_bytes
from densor.kernels.backends.codegen.ops import OPS
from densor.kernels.ir import expr
from densor.kernels.ir.affine import Index, volume
from densor.kernels.ir.expr import Node
from densor.kernels.ir.graph import postorder
from densor.llvm.memory import MAX_SHUFFLED_STRIDE

LINE_BYTES = 64
CACHED_BYTES = 32 << 10  # an array this small stays in the nearest cache however it is read
_MAX_TABLE, _MAX_TABLES = 512, 8  # these bound the stack that tables take
EVERY_STEP = Index(-2, 1, "step")  # marks work inside a nested loop, which cannot be hoisted out of the innermost one
BYTES_PER_INSTRUCTION = 4
LOAD = 0.7
MISS = 5  # a cache line that the prefetchers do not see coming


class Reduction(NamedTuple):
    per_term: float
    per_chunk: float
    per_output: float
    registers: float  # for each point of a block


REDUCTIONS = {
    "sum": Reduction(1, 6, 2, 1),
    "prod": Reduction(1, 2, 1, 1),
    "max": Reduction(3, 4, 1, 1),
    "min": Reduction(3, 4, 1, 1),
    "logsumexp": Reduction(14, 40, 40, 3.5),
    "argmin": Reduction(5, 4, 1, 2),
    "argmax": Reduction(5, 4, 1, 2),
}

Work = dict[frozenset[Index], float]  # costs, by the indices that they vary with


def reach_bytes(access: Node) -> int:
    low, high = offset_of(access).bounds()
    return (min(high - low + 1, access.size) if access.args[1].equals(0) else access.size) * access.dtype.itemsize


def traffic(nest: Nest) -> float:
    """The cost of bringing the arrays from memory, which is the same for every schedule."""
    accesses = {access.slot: access for access in (*nest.loads, nest.output)}.values()
    return sum(min(reach_bytes(each), LINE_BYTES * volume(each.free)) for each in accesses) / BYTES_PER_INSTRUCTION


def is_far(access: Node, index: Index) -> bool:
    """Whether each step along `index` lands on a new cache line of a large array."""
    return stride_bytes(access, index) > LINE_BYTES and reach_bytes(access) > CACHED_BYTES


def access_cost(access: Node, vector: Index, lanes: int) -> float:
    if vector not in access.free:
        return LOAD
    stride = stride_bytes(access, vector) / access.dtype.itemsize
    masked = access.args[2] is not expr.TRUE or vector.extent < lanes
    if stride == 1:
        return LOAD + masked + 2.5 * (offset_of(access).coefficient(vector) < 0)
    return 2.5 * stride if 0 < stride <= MAX_SHUFFLED_STRIDE and not masked else 2 * lanes


def miss_cost(access: Node, vector: Index, lanes: int, loops: Sequence[Index]) -> float:
    """What an access loses to the caches under `loops`, innermost first."""
    lines = lanes if is_far(access, vector) else 1
    moving = [index for index in loops if index in access.free]
    if not moving or not is_far(access, moving[0]):
        return 0
    # Rows that the next loop walks along are a few streams, which prefetchers can follow.
    streams = len(moving) > 1 and not is_far(access, moving[1])
    return lines * (1 if streams else MISS)


def table_index(nest: Nest, node: Node, vector: Index, loops: Sequence[Index]) -> Index | None:
    """The nested reduction's index, if `node` is a gather under it that `loops` would repeat."""
    inner = node.free.difference(nest.indices)
    if node.op != "load" or len(inner) != 1 or vector not in node.free or not node.free.isdisjoint(loops):
        return None
    (binder,) = inner
    gathered = offset_of(node).coefficient(vector) != 1 or vector in node.args[1].free
    return binder if gathered and loops and binder.extent <= _MAX_TABLE and len(nest.loads) <= _MAX_TABLES else None


def node_cost(node: Node, vector: Index, lanes: int, loops: Sequence[Index]) -> float:
    if node.op == "load":
        return access_cost(node, vector, lanes) + miss_cost(node, vector, lanes, loops)
    if node.op == "reduce":
        return volume(node.indices) * OPS[expr.COMBINE[node.reduction]].cost
    return OPS[node.op].cost if node.op in OPS else node.op != "const"


def work(
    nest: Nest, roots: Iterable[Node], vector: Index, lanes: int, loops: Sequence[Index], given: Collection[Node] = ()
) -> Work:
    """The cost of computing `roots` at one point, when the nodes `given` need only be loaded."""
    found: Work = defaultdict(float)
    nodes = postorder(roots, lambda node: () if node in given else operands(node))
    nested = (node for node in nodes if node.op == "reduce" and loops[0] in node.free)
    repeated = {index for node in nested for index in node.indices}
    for node in nodes:
        inner = node.free.difference(nest.indices)
        cheap = node in given or table_index(nest, node, vector, nest.reduced)
        cost = LOAD if cheap else node_cost(node, vector, lanes, [*inner, *loops])
        found[node.free - inner | ({EVERY_STEP} if inner & repeated else set())] += cost * volume(inner)
    return found


def copies(indices: Iterable[Index], blocks: Mapping[Index, int]) -> int:
    """How many values a register block holds of something that varies with `indices`."""
    return math.prod(blocks.get(index, 1) for index in indices)
