"""Which steps are stored, and which are recomputed inside their readers."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from densor.frontends.text.plan import Plan
from densor.kernels.ir import expr
from densor.kernels.ir.affine import Index, volume
from densor.kernels.ir.comprehension import Comprehension
from densor.kernels.ir.expr import Node
from densor.kernels.ir.rewrite import substitute, walk
from densor.kernels.rewrites.composite import Folded, by_parts, residual
from densor.kernels.rewrites.residuals import compensated

LARGE = 4  # a tensor this many times the inputs and results is recomputed
# Recomputing multiplies work and code. Past these limits a tensor is stored, however large it is.
MAX_DEPTH, MAX_NODES, MAX_SCATTERED_TERMS, MAX_REREADS = 6, 4000, 256, 16
_CHEAP_NODES = 200  # the limit for an expression that is fused only to save a pass over memory


class Fused(NamedTuple):
    """The steps to run, and the slots whose readers recompute them. A result may be both.

    `residuals` maps the slot of a stored logsumexp to a further slot, from which later steps read its rounding error.
    """

    steps: dict[int, Comprehension]
    inlined: set[int]
    residuals: dict[int, int]


class _Formula(NamedTuple):
    """An element of a tensor, as an expression of the indices along its axes."""

    axes: Sequence[Index]
    value: Node

    def at(self, read: Node) -> Node:
        """The element that `read` asks for."""
        return expr.cast(substitute(self.value, dict(zip(self.axes, read.args, strict=True))), read.dtype)


def _formula(comp: Comprehension) -> _Formula:
    pairs = enumerate(zip(comp.plain_axes, comp.shape, strict=True))
    axes = [plain or Index(axis, extent, f"o{axis}") for axis, (plain, extent) in pairs]
    lands = expr.all_of(expr.same(s, expr.affine(axis)) for s, axis in zip(comp.subscripts, axes, strict=True))

    def fold(op: str, term: Node) -> Folded:
        term = term if comp.is_dense else expr.select(lands, term, expr.identity(op, term.dtype))
        value = expr.reduce(op, comp.reduced, term)
        return Folded(value, value)

    position = expr.affine(comp.reduced[0]) if comp.reduced else None
    return _Formula(axes, by_parts(comp.op, comp.term, position, fold))


class _Cost(NamedTuple):
    """The size of a formula, and how deep its reductions nest."""

    nodes: int
    depth: int

    def within(self, max_nodes: int) -> bool:
        return self.nodes <= max_nodes and self.depth <= MAX_DEPTH


def _cost(value: Node) -> _Cost:
    depth: dict[Node, int] = {}
    for node in walk(value):
        depth[node] = max((depth[arg] for arg in node.args), default=0) + (node.op == "reduce")
    return _Cost(len(depth), depth[value])


def _estimate(comp: Comprehension, costs: dict[int, _Cost]) -> _Cost:
    """The cost of `comp` with the slots in `costs` inlined, if they shared nothing."""
    own, parts = _cost(_formula(comp).value), [costs[read.slot] for read in comp.reads if read.slot in costs]
    return _Cost(own.nodes + sum(p.nodes for p in parts), own.depth + max((p.depth for p in parts), default=0))


def _live(steps: dict[int, Comprehension], outputs: Collection[int]) -> dict[int, Comprehension]:
    needed = set(outputs)
    for slot in reversed(steps):
        if slot in needed:
            needed.update(read.slot for read in steps[slot].reads)
    return {slot: comp for slot, comp in steps.items() if slot in needed}


def _allowances(plan: Plan) -> dict[int, int]:
    """For each slot that a result depends on, the most nodes that its formula may have to be inlined."""
    inputs = sum(math.prod(tensor.shape) for tensor in plan.tensors if tensor.slot not in plan.steps)
    results = {tensor.slot for tensor in plan.results}
    steps = _live(plan.steps, results)
    # Measuring against the smallest result lets `jit` drop a large one that the caller ignores.
    smallest: dict[int, float] = defaultdict(lambda: math.inf)
    visits: dict[int, int] = defaultdict(int)  # how many times an element of a slot is read, in all
    allowed = {}
    for slot, comp in reversed(steps.items()):
        large = comp.size > LARGE * (inputs + smallest[slot])
        # A matrix product that feeds another would be worked out anew for each of that one's terms.
        chained = visits[slot] > MAX_REREADS * comp.size and LARGE * volume(comp.reduced) >= max(comp.shape, default=0)
        if large and not chained and (comp.is_dense or volume(comp.reduced) <= MAX_SCATTERED_TERMS):
            allowed[slot] = MAX_NODES
        elif comp.is_pointwise and slot not in results and visits[slot] <= comp.size:
            allowed[slot] = _CHEAP_NODES
        repeats = max(comp.num_terms, visits[slot] if slot in allowed else 0)
        for read in comp.reads:
            source = read.slot
            smallest[source] = min(smallest[source], smallest[slot], comp.size if slot in results else math.inf)
            visits[source] += repeats
    return allowed


def fuse(plan: Plan) -> Fused:
    """The plan's steps with large and with cheap tensors inlined, and unused ones dropped."""
    allowed = _allowances(plan)
    formulas: dict[int, _Formula] = {}
    costs: dict[int, _Cost] = {}

    steps: dict[int, Comprehension] = {}

    def inline(read: Node) -> Node:
        return formulas[read.slot].at(read) if read.slot in formulas else read

    def residual_slot(slot: int) -> int:
        return len(plan.tensors) + slot

    def residual_of(read: Node) -> Node | None:
        slot, shape = read.slot, read.shape
        if slot not in steps:
            return None
        if slot in formulas or steps[slot].is_pointwise:  # A scatter's logsumexp ends in a pointwise step.
            axes, value = formulas.get(slot) or _formula(steps[slot])
            return _Formula(axes, found).at(read) if (found := residual(value)) else None
        return expr.read(residual_slot(slot), shape, read.dtype, read.args) if steps[slot].op == "logsumexp" else None

    outputs = {tensor.slot for tensor in plan.results}
    outputs.update(slot for check in plan.checks for slot in (check.least, check.greatest))
    for slot, comp in _live(plan.steps, outputs).items():
        steps[slot] = compensated(comp, residual_of).map_reads(inline)
        if slot not in allowed:
            continue
        formula, cost = _formula(steps[slot]), _estimate(comp, costs)
        if not cost.within(allowed[slot]):  # measuring every link of a long chain would take quadratic time
            cost = _cost(formula.value)
        if cost.within(allowed[slot]):
            formulas[slot], costs[slot] = formula, cost
    steps = _live(steps, outputs)
    read_slots = {read.slot for comp in steps.values() for read in comp.reads}
    residuals = {slot: residual_slot(slot) for slot in steps if residual_slot(slot) in read_slots}
    return Fused(steps, set(formulas), residuals)
