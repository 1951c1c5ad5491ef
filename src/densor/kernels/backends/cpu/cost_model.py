"""A rough model of what the parts of a loop nest cost on a CPU, in units of one simple vector instruction.

The model serves to rank schedules and to size tasks, and does not predict times. Its constants are tuned estimates,
with no measurements on record. A wrong constant can make a kernel slower, but never incorrect.

An *access* is a read of an operand or the write of the output, both of which a nest represents by `load` nodes. A
*nested reduction* is a `reduce` node inside the term, such as the sum in a squared distance, and has a loop of its own.
`vector` is always the vectorised index. A *step* is one iteration of a loop. `schedule.py` defines chunk and register
block.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from densor.kernels.backends.codegen.emitter import value_args
from densor.kernels.backends.codegen.nest import LoopNest, bounds_mask, dynamic_offset, offset_of, stride_bytes
from densor.kernels.backends.codegen.ops import OPS
from densor.kernels.ir import expr
from densor.kernels.ir.affine import Index, volume
from densor.kernels.ir.expr import Node
from densor.kernels.ir.graph import postorder
from densor.llvm.memory import MAX_SHUFFLED_STRIDE

LINE_BYTES = 64  # the size of a cache line
CACHED_BYTES = 32 << 10  # An array this small stays in the L1 cache, in whatever order it is read.
# A table (see `table_index`) holds at most `_MAX_TABLE` vectors, and a nest with over `_MAX_TABLES` loads gets no
# tables.
_MAX_TABLE, _MAX_TABLES = 512, 8
# The scheduler assumes that work is hoisted out of the innermost loop unless it depends on that loop's index. That does
# not hold inside a nested reduction that runs again at every step. `work` marks the cost of such work by adding this
# dummy index to the set of indices that it depends on.
EVERY_STEP = Index(-2, 1, "step")
BYTES_PER_INSTRUCTION = 4  # the memory bandwidth, as the bytes that arrive in the time of one instruction
LOAD = 0.7  # the cost of a load from the L1 cache
MISS = 5  # the cost of a cache line that the hardware has not prefetched


class Reduction(NamedTuple):
    """The costs of one kind of reduction, and the registers that it needs, for each accumulator of a register block."""

    per_term: float
    per_chunk: float
    per_output: float
    registers: float


REDUCTIONS = {
    "sum": Reduction(1, 6, 2, 1),
    "prod": Reduction(1, 2, 1, 1),
    "max": Reduction(3, 4, 1, 1),
    "min": Reduction(3, 4, 1, 1),
    "logsumexp": Reduction(14, 40, 40, 3.5),
    "argmin": Reduction(5, 4, 1, 2),
    "argmax": Reduction(5, 4, 1, 2),
    "smallest": Reduction(3, 0, 1, 1),
    "softmax": Reduction(1, 12, 2, 1.5),
}
SOFTMAX_WEIGHT = 16  # the cost of testing one vector of a softmax's logits against the shift, and of their weights

# Costs, grouped by the set of indices that the computed values depend on.
Work = dict[frozenset[Index], float]


def footprint_bytes(access: Node) -> int:
    """Return the size of the range of memory that a load or store can touch."""
    low, high = offset_of(access).bounds()
    return (
        min(high - low + 1, access.size) if dynamic_offset(access).equals(0) else access.size
    ) * access.dtype.itemsize


def traffic(nest: LoopNest) -> float:
    """Return the cost of bringing the arrays from memory, which is taken to be the same for every schedule."""
    accesses = {access.slot: access for access in (*nest.loads, nest.output)}.values()
    return sum(min(footprint_bytes(each), LINE_BYTES * volume(each.free)) for each in accesses) / BYTES_PER_INSTRUCTION


def is_far(access: Node, index: Index) -> bool:
    """Return whether the stride along `index` exceeds a cache line, in a range of memory too large for the L1 cache."""
    return stride_bytes(access, index) > LINE_BYTES and footprint_bytes(access) > CACHED_BYTES


def access_cost(access: Node, vector: Index, lanes: int) -> float:
    """Return the cost of the instructions for one vector access: a plain load, loads and shuffles, or a gather."""
    if vector not in access.free:
        return LOAD
    stride = stride_bytes(access, vector) / access.dtype.itemsize
    masked = bounds_mask(access) is not expr.TRUE or vector.extent < lanes
    if stride == 1:
        is_reversed = offset_of(access).coefficient(vector) < 0
        return LOAD + (1 if masked else 0) + (2.5 if is_reversed else 0)
    return 2.5 * stride if 0 < stride <= MAX_SHUFFLED_STRIDE and not masked else 2 * lanes


def miss_cost(access: Node, vector: Index, lanes: int, loops: Sequence[Index]) -> float:
    """Return the cost of an access's cache misses inside `loops`, which are listed innermost first."""
    lines = lanes if is_far(access, vector) else 1
    moving = [index for index in loops if index in access.free]
    if not moving or not is_far(access, moving[0]):
        return 0
    # The innermost loop jumps from row to row. If the next loop out moves along those rows, each row is read in order,
    # which a prefetcher can follow.
    streams = len(moving) > 1 and not is_far(access, moving[1])
    return lines * (1 if streams else MISS)


def table_index(nest: LoopNest, node: Node, vector: Index, loops: Sequence[Index]) -> Index | None:
    """Decide whether `node` is a load to copy into a table, and return the index that the table runs over, or None.

    A load inside a nested reduction may need a slow gather for each value of that reduction's index. If the load does
    not depend on the indices `loops`, every step of those loops would repeat the same gathers. So `Emitter.tabulate`
    does them once, before the loops, and stores the vectors in a contiguous table.
    """
    inner = node.free.difference(nest.indices)
    if node.op != "load" or len(inner) != 1 or vector not in node.free or not node.free.isdisjoint(loops):
        return None
    (binder,) = inner
    gathered = offset_of(node).coefficient(vector) != 1 or vector in dynamic_offset(node).free
    return binder if gathered and loops and binder.extent <= _MAX_TABLE and len(nest.loads) <= _MAX_TABLES else None


def node_cost(node: Node, vector: Index, lanes: int, loops: Sequence[Index]) -> float:
    """Return the cost of one node, without its arguments."""
    if node.op == "load":
        return access_cost(node, vector, lanes) + miss_cost(node, vector, lanes, loops)
    if node.op == "reduce":
        return volume(node.indices) * OPS[expr.COMBINE[node.reduction]].cost
    return OPS[node.op].cost if node.op in OPS else float(node.op != "const")


def work(
    nest: LoopNest,
    roots: Iterable[Node],
    vector: Index,
    lanes: int,
    loops: Sequence[Index],
    given: Collection[Node] = (),
) -> Work:
    """Return the cost of computing one vector of each of `roots`.

    `loops` lists the indices of the enclosing loops, innermost first. The nodes `given` have been computed into a
    buffer already, so each costs one load.
    """
    costs: Work = defaultdict(float)
    nodes = postorder(roots, lambda node: () if node in given else value_args(node))
    nested = (node for node in nodes if node.op == "reduce" and loops[0] in node.free)
    repeated = {index for node in nested for index in node.indices}
    for node in nodes:
        inner = node.free.difference(nest.indices)
        cheap = node in given or table_index(nest, node, vector, nest.reduced)
        cost = LOAD if cheap else node_cost(node, vector, lanes, [*inner, *loops])
        costs[node.free - inner | ({EVERY_STEP} if inner & repeated else set())] += cost * volume(inner)
    return costs


def copies(indices: Iterable[Index], blocks: Mapping[Index, int]) -> int:
    """Return how many times a register block must compute an expression that depends on `indices`.

    `blocks` gives the size of the register block along each index. For example, a block of 6 along i and 2 along j
    computes `a(i)` 6 times, and `a(i) * b(j)` 12 times.
    """
    return math.prod(blocks.get(index, 1) for index in indices)
