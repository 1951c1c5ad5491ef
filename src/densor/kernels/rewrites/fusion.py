"""Fusion: the choice of which steps of a program are stored, and which are recomputed inside their readers.

This is producer-consumer fusion by inlining. A *step* computes one array, or *buffer*, whose number is its *slot* (see
`ir/program.py`). To inline a step, it is rewritten as a *formula*, an expression for one of its elements, in which any
reduction is a `reduce` node. That formula then replaces every read of the step. Two kinds of step are inlined:

- A step whose result is far larger than the program's inputs and outputs, such as a matrix of pairwise distances. This
  repeats work, but keeps the memory linear.
- A pointwise step (no reduction and no scatter) that is not an output, and whose elements are each read at most once on
  average. This saves a pass over memory.

A first pass, from the last step to the first, finds the steps that qualify. A second pass, from the first to the last,
inlines a qualifying step if its formula is small enough. The second pass also compensates for the rounding error of
each logsumexp, which is called its *residual* (see `residuals.py`).
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from densor.kernels.ir import expr
from densor.kernels.ir.affine import Index, axes_of, volume
from densor.kernels.ir.comprehension import RANKED_OPS, Comprehension
from densor.kernels.ir.expr import Node
from densor.kernels.ir.program import Program, live_steps
from densor.kernels.ir.traversal import substitute, walk
from densor.kernels.rewrites.averages import Average, as_average
from densor.kernels.rewrites.composite import Folded, decompose, residual
from densor.kernels.rewrites.distances import is_distance_matrix
from densor.kernels.rewrites.products import MIN_WIDTH, pin_irregular_sums
from densor.kernels.rewrites.residuals import compensated

# Except for `_HUGE`, these limits were chosen by hand. They trade memory against repeated work and compile time.
# A buffer is large if its number of elements exceeds this multiple of a baseline, which is the total size of the inputs
# plus the size of the smallest other output that depends on the buffer.
LARGE = 4
# A sum of at least `MIN_WIDTH` terms for each element, with one reader, has a lower bar: if it has at least this many
# elements, it is large once it exceeds the baseline itself. That size is 32 MiB of float32, beyond which the C library
# maps fresh pages for the buffer in every call. Touching those pages took as long as computing the buffer by a matrix
# product with 400 terms for each element.
_HUGE = 1 << 23
# Even a large buffer is stored if inlining it would exceed one of these limits.
MAX_DEPTH = 6  # The depth of the nested reductions in its formula.
MAX_NODES = 4000  # The number of nodes in its formula.
MAX_SCATTERED_TERMS = 256  # For a scatter, the number of terms that its formula goes through to compute one element.
MAX_REREADS = 16  # The number of reads of each element, if the buffer is a long reduction such as a matrix product.
_CHEAP_NODES = 200  # This replaces `MAX_NODES` for a buffer that is inlined only to save a pass over memory.


class FusedProgram(NamedTuple):
    """A program after fusion, ready for `primitive.run`.

    Attributes:
        program: The program before fusion, which describes the buffers.
        steps: The comprehension for each slot that is stored, in the order of execution.
        inlined: The slots whose readers recompute them. An output may be both inlined and stored.
        residuals: For each stored logsumexp whose rounding error later steps read, the extra slot that holds the error.
        averages: For each step that is an average under softmax weights, the form in which it is differentiated.
        twins: For each "smallest" or "argsmallest" step that has the same terms as an earlier one, that earlier step.
            One pass computes both.
    """

    program: Program
    steps: dict[int, Comprehension]
    inlined: set[int]
    residuals: dict[int, int]
    averages: dict[int, Average]
    twins: dict[int, int]


class _Formula(NamedTuple):
    """One element of a buffer, as an expression of the indices `axes`."""

    axes: Sequence[Index]
    value: Node

    def at(self, read: Node) -> Node:
        """Return the element that `read` asks for."""
        return expr.cast(substitute(self.value, dict(zip(self.axes, read.args, strict=True))), read.dtype)


def _formula(comp: Comprehension) -> _Formula:
    """Return the formula of `comp`. A scatter's formula reduces all the terms, and masks those for other elements."""
    axes = [plain or axis for plain, axis in zip(comp.plain_axes, axes_of(comp.shape), strict=True)]
    lands_here = expr.all_of(expr.same(s, expr.affine(axis)) for s, axis in zip(comp.subscripts, axes, strict=True))

    def fold(op: str, term: Node) -> Folded:
        term = term if comp.is_dense else expr.select(lands_here, term, expr.identity(op, term.dtype))
        value = expr.reduce(op, comp.reduced, term)
        return Folded(value, value)

    position = expr.affine(comp.reduced[0]) if comp.reduced else None
    return _Formula(axes, decompose(comp.op, comp.term, position, fold))


class _Cost(NamedTuple):
    """The number of nodes in a formula, and the depth to which its reductions nest."""

    nodes: int
    depth: int

    def within(self, max_nodes: int) -> bool:
        return self.nodes <= max_nodes and self.depth <= MAX_DEPTH


def _cost(value: Node) -> _Cost:
    """Measure the formula whose expression is `value`."""
    depth: dict[Node, int] = {}
    for node in walk(value):
        depth[node] = max((depth[arg] for arg in node.args), default=0) + (node.op == "reduce")
    return _Cost(len(depth), depth[value])


def _estimate(comp: Comprehension, costs: dict[int, _Cost]) -> _Cost:
    """Estimate the cost of `comp` with the slots in `costs` inlined, as if their formulas had no node in common."""
    outer = _cost(_formula(comp).value)
    parts = [costs[read.slot] for read in comp.reads if read.slot in costs]
    return _Cost(outer.nodes + sum(p.nodes for p in parts), outer.depth + max((p.depth for p in parts), default=0))


def _node_limits(program: Program) -> dict[int, int]:
    """Return the slots that are worth inlining, each with the greatest number of nodes that its formula may have."""
    input_size = sum(math.prod(buffer.shape) for buffer in program.inputs)
    outputs = {buffer.slot for buffer in program.outputs}
    # For each slot, this holds the size of the smallest other output that depends on it. An output is not compared with
    # its own size, so a large one is inlined into its readers too, and `jit` can drop it if the caller ignores it.
    smallest: dict[int, float] = defaultdict(lambda: math.inf)
    num_reads: dict[int, int] = defaultdict(int)  # The total number of reads of the elements of each slot.
    readers: dict[int, set[tuple[int, Node]]] = defaultdict(set)  # The steps that read each slot, and how.
    limits = {}
    for slot, comp in reversed(live_steps(program.steps, outputs).items()):
        is_wide_sum = comp.op == "sum" and volume(comp.reduced) >= MIN_WIDTH
        is_streamed = is_wide_sum and len(readers[slot]) == 1 and num_reads[slot] <= LARGE * comp.size
        is_large = comp.size > (1 if is_streamed and comp.size >= _HUGE else LARGE) * (input_size + smallest[slot])
        # A matrix of squared distances with one reader is inlined too. If it were stored, its gradient would have to
        # subtract the points of each pair. That is slower than recomputing the matrix, which lets the gradient use
        # matrix products (see `distances.py`).
        is_large = is_large or (is_streamed and is_distance_matrix(comp))
        # A long reduction that is read many times is stored. For example, if a matrix product were inlined into
        # another, it would be recomputed for each term of the second product. A reduction counts as long if its number
        # of terms for each element is at least 1 / LARGE of the length of its longest output axis.
        is_long_reduction = LARGE * volume(comp.reduced) >= max(comp.shape, default=0)
        is_costly = is_long_reduction and num_reads[slot] > MAX_REREADS * comp.size
        has_formula = comp.op not in (*RANKED_OPS, "softmax")
        if (
            is_large
            and not is_costly
            and has_formula
            and (comp.is_dense or volume(comp.reduced) <= MAX_SCATTERED_TERMS)
        ):
            limits[slot] = MAX_NODES
        elif comp.is_pointwise and slot not in outputs and num_reads[slot] <= comp.size:
            limits[slot] = _CHEAP_NODES
        # Estimate how often this step's term is evaluated. An inlined step is evaluated again for each read of it.
        evaluations = max(comp.num_terms, num_reads[slot] if slot in limits else 0)
        for read in comp.reads:
            smallest[read.slot] = min(smallest[read.slot], smallest[slot], comp.size if slot in outputs else math.inf)
            num_reads[read.slot] += evaluations
            readers[read.slot].add((slot, read))
    return limits


def _twins(steps: dict[int, Comprehension]) -> dict[int, int]:
    """Return the field `twins` of `FusedProgram`. Steps with the same terms match, whatever their indices' names."""
    first: dict[Comprehension, int] = {}
    twins = {}
    for slot, comp in steps.items():
        if comp.op in RANKED_OPS:
            indices = [Index(-1 - n, index.extent, "") for n, index in enumerate(comp.indices)]
            unnamed = comp.substitute(dict(zip(comp.indices, map(expr.affine, indices), strict=True)), indices)
            twins[slot] = first.setdefault(unnamed.with_term("smallest", unnamed.term), slot)
    return {slot: earlier for slot, earlier in twins.items() if earlier != slot}


def fuse(program: Program) -> FusedProgram:
    """Inline the large and the cheap steps of `program` into their readers, and drop the steps that nothing needs."""
    limits = _node_limits(program)
    formulas: dict[int, _Formula] = {}
    costs: dict[int, _Cost] = {}
    steps: dict[int, Comprehension] = {}

    def inline(read: Node) -> Node:
        return formulas[read.slot].at(read) if read.slot in formulas else read

    def residual_slot(slot: int) -> int:
        """Return the slot for the residual of `slot`. It comes after the slots of all the program's buffers."""
        return len(program.buffers) + slot

    def residual_of(read: Node) -> Node | None:
        """Return the rounding error of the element that `read` asks for, or None if no logsumexp computed it."""
        slot = read.slot
        if slot not in steps:
            return None
        # A pointwise step can hold a logsumexp too. The text front end splits a scatter that reduces by logsumexp into
        # a max, a sum, and a pointwise step that combines the two.
        if slot in formulas or steps[slot].is_pointwise:
            axes, value = formulas.get(slot) or _formula(steps[slot])
            return _Formula(axes, error).at(read) if (error := residual(value)) else None
        is_logsumexp = steps[slot].op == "logsumexp"
        return expr.read(residual_slot(slot), read.shape, read.dtype, read.args) if is_logsumexp else None

    outputs = {buffer.slot for buffer in (*program.outputs, *program.diagnostics)}
    for slot, comp in live_steps(program.steps, outputs).items():
        steps[slot] = compensated(comp, residual_of).map_reads(inline)
        if slot not in limits:
            continue
        formula, cost = _formula(steps[slot]), _estimate(comp, costs)
        # Measure the formula only if the estimate is over the limit. In a long chain of steps, each formula contains
        # all the earlier ones, so measuring every one would take quadratic time.
        if not cost.within(limits[slot]):
            cost = _cost(formula.value)
        if cost.within(limits[slot]):
            formulas[slot], costs[slot] = formula, cost
    steps = pin_irregular_sums(live_steps(steps, outputs))
    read_slots = {read.slot for comp in steps.values() for read in comp.reads}
    residuals = {slot: residual_slot(slot) for slot in steps if residual_slot(slot) in read_slots}
    spare = residual_slot(len(program.buffers))
    averages = {slot: form for slot, comp in steps.items() if (form := as_average(comp, steps, residuals, spare))}
    return FusedProgram(program, steps, set(formulas), residuals, averages, _twins(steps))
