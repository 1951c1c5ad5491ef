"""The choice of a schedule, from strides and sizes: every likely one is priced, and the cheapest wins."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from densor.kernels.backends.codegen.emit import operands
from densor.kernels.backends.codegen.nest import NO_INDEX, Nest, by_stride
from densor.kernels.backends.codegen.ops import FACTORED
from densor.kernels.backends.cpu import costs
from densor.kernels.backends.cpu.schedule import (
    MAX_TASKS,
    TRIMMED_STEPS,
    Loop,
    Schedule,
    count_steps,
    interleaved_loop,
    tasks_for,
)
from densor.kernels.ir import expr
from densor.kernels.ir.affine import Index, volume
from densor.kernels.ir.expr import LONG_SUM, Node
from densor.kernels.ir.graph import postorder
from densor.llvm.target import Target

_BUFFER_BYTES = 12 << 10  # for a panel, and for a logsumexp's saved terms: both stay in the nearest cache
_STATE_BYTES = 48 << 10  # for the accumulators of a sweep
_BLOCK_COST = 250  # a larger block gains nothing, and compiles slowly
_STREAMS = 16  # rows that the prefetchers follow at once
_STEP_LATENCY = 9  # an accumulator takes a new term only so often
_SEARCHED_NODES = 1500  # a larger term is not searched for panels, so that scheduling stays linear
_EXPONENTIALS = 4  # more of these in a block only crowd their constants out of the registers


def candidates(nest: Nest, indices: Sequence[Index]) -> list[Index]:
    """The few of `indices` worth trying: the nearest in memory, and the longest."""
    nearest = by_stride(nest, indices)[::-1]
    return list(dict.fromkeys([*nearest[:3], *sorted(nearest, key=lambda index: -index.extent)[:2]]))


class _Layout:
    """One choice of vector index, sweep index and panel, under which register blocks are compared."""

    def __init__(self, nest: Nest, target: Target, vector: Index, swept: Index, packs: bool) -> None:
        self.nest, self.target, self.vector = nest, target, vector
        self.lanes = nest.lanes(target.vector_bytes) if vector.extent > 1 else 1
        self.free = [*(index for index in by_stride(nest, nest.free) if index != swept), swept]
        self.reduced = sorted(by_stride(nest, nest.reduced), key=lambda index: index == vector)
        self.loops = [*self.reduced[-1:], swept]
        self.panel = self._panel(swept) if packs else []
        self.per_step = costs.work(nest, [nest.term], vector, self.lanes, self.loops, set(self.panel))
        self.per_panel = self._work(self.panel)
        direct = postorder([nest.term], lambda node: () if node in self.panel else operands(node))
        loads = [node for node in direct if node.op == "load" and node not in self.panel]
        self.streams = any({swept, vector} <= load.free and costs.is_far(load, self.loops[0]) for load in loads)
        self.trims = bool(nest.factors) and all(node in direct for node in (*nest.factors, *nest.factors[0].args))
        self.exponentials = [node for node in direct if node.op in FACTORED and node not in self.panel]
        self.nested = [node for node in direct if node.op == "reduce" and node not in self.panel]
        # Values that the innermost loop uses but does not change stay in registers too.
        moving = [node for node in direct if self.loops[0] in node.free and node not in self.panel]
        self.held = {arg for node in moving for arg in operands(node) if arg.free and self.loops[0] not in arg.free}
        self.staged = self._staged()
        self.store = costs.access_cost(nest.output, vector, self.lanes) + 1
        self.store_miss = costs.miss_cost(nest.output, vector, self.lanes, [swept])

    def _work(self, roots: Sequence[Node]) -> costs.Work:
        return costs.work(self.nest, roots, self.vector, self.lanes, self.loops)

    def _panel(self, swept: Index) -> list[Node]:
        def is_root(node: Node) -> bool:
            return swept not in node.free and node.dtype != expr.BOOL

        found = postorder([self.nest.term], lambda n: () if is_root(n) or n.op == "reduce" else operands(n))
        varying = [node for node in found if is_root(node) and self.loops[0] in node.free]
        return [node for node in varying if sum(self._work([node]).values()) > 3][:16]

    def _staged(self) -> tuple[Node, ...]:
        """With few registers, a long exponent, its exponential and the rest run faster as three short loops."""
        plain_sum = self.nest.op == "sum" and not self.nest.guards and not self.nested
        if self.target.registers > 16 or len(self.exponentials) != 1 or not plain_sum:
            return ()
        (node,) = self.exponentials
        work = costs.work(self.nest, node.args, self.vector, self.lanes, self.loops, set(self.panel))
        return (node.args[0], node) if sum(cost for free, cost in work.items() if free == node.free) > 6 else ()

    def block_choices(self) -> Iterator[dict[Index, int]]:
        size = sum(self.per_step.values())
        along = [n for n in (1, 2, 3, 4, 8) if n == 1 or n * self.lanes <= self.vector.extent]
        others = [index for index in candidates(self.nest, self.nest.free) if index != self.vector]
        across = [{index: n} for index in others for n in {2, 3, 4, 6, 8, min(index.extent, 8)} if n <= index.extent]
        for count, other in itertools.product(along, [{}, *across] if size < 50 * _BLOCK_COST else [{}]):
            blocks = {self.vector: count, **other}
            most = 2 if self.staged else _EXPONENTIALS * (3 if self.nested else 1)
            if all(costs.copies(node.free, blocks) <= most for node in self.exponentials):
                yield blocks

    def schedule(self, blocks: Mapping[Index, int]) -> Schedule:
        free, reduced = (
            tuple(Loop(index, blocks.get(index, 1), self.lanes if index == self.vector else 1) for index in kind)
            for kind in (self.free, self.reduced)
        )
        points = math.prod(blocks.values())
        limit, cut = self._chunk_limit(blocks), len(reduced) - 1
        while cut > 0 and 2 * count_steps(reduced[cut:]) <= limit:
            cut -= 1
        chunk = _even(reduced[cut].steps, limit // count_steps(reduced[cut + 1 :])) if reduced else 1
        plan = Schedule(self.vector, self.lanes, free, reduced[:cut], reduced[cut:], chunk, tuple(self.panel))
        longest = _STATE_BYTES // (points * self.lanes * 16) if plan.rounds > 1 else 1 << 14
        plan = replace(plan, streams=self.streams or bool(self.panel), sweep=_even(free[-1].steps, longest))
        if reduced and min(plan.chunk_steps, reduced[-1].steps) >= TRIMMED_STEPS:
            plan = replace(plan, trims=self.trims, staged=self.staged)
        return replace(plan, cost=self._cost(plan, blocks))

    def _chunk_limit(self, blocks: Mapping[Index, int]) -> int:
        nest, size = self.nest, self.target.vector_bytes
        limits = [_STREAMS if self.streams else 32 if volume(nest.reduced) >= LONG_SUM and nest.op == "sum" else 128]
        if self.panel:
            limits.append(_BUFFER_BYTES // (size * sum(costs.copies(node.free, blocks) for node in self.panel)))
        if self.staged:
            limits.append(_BUFFER_BYTES // (size * sum(costs.copies(node.free, blocks) for node in self.staged)))
        if nest.op == "logsumexp":
            limits.append(_BUFFER_BYTES // (size * math.prod(blocks.values())))
        return max(min(limits), 8)

    def _cost(self, plan: Schedule, blocks: Mapping[Index, int]) -> float:
        nest, points = self.nest, math.prod(blocks.values())
        reduction = costs.REDUCTIONS[nest.op] if plan.inner else costs.Reduction(0, 0, 0, 1)
        innermost = plan.inner[-1].index if plan.inner else None
        steps = count_steps(plan.outer + plan.inner)
        repeats = plan.chunk if len(plan.inner) == 1 else plan.inner[-1].steps if plan.inner else 1
        step = hoisted = 0.0
        for indices, cost in self.per_step.items():
            if innermost is None or innermost in indices or costs.EVERY_STEP in indices:
                step += cost * costs.copies(indices, blocks)
            else:
                hoisted += cost * costs.copies(indices, blocks)
        step += reduction.per_term * points
        size = step / max((volume(node.indices) for node in self.nested), default=1)
        for node in self.nested:  # its accumulators wait for each other as the outer ones do
            step += volume(node.indices) * (1.5 + max(_STEP_LATENCY - 2 * costs.copies(node.free, blocks), 0))
        inside = max((costs.copies(node.free, blocks) for node in self.nested), default=0)
        needed = max(reduction.registers * points, inside) + min(blocks.values()) * (len(blocks) > 1) + 2
        held = sum(costs.copies(node.free, blocks) for node in self.held) if plan.inner and not self.nested else 0
        spare = self.target.registers - needed
        spills = 2 * max(-spare, 0) + costs.LOAD * max(held - max(spare, 0), 0)
        step = max(step + 1.5 + spills, _STEP_LATENCY * bool(plan.inner))
        panel = sum(cost * costs.copies(indices, blocks) for indices, cost in self.per_panel.items())
        step += hoisted / repeats + (panel + 2 * len(self.panel)) / plan.sweep
        chunks = plan.rounds * (reduction.per_chunk * points * (plan.rounds > 1) + 12 * bool(plan.inner))
        total = steps * step + chunks + self._finish_cost(plan, reduction, blocks) + 30 / plan.sweep
        crowded = 1 + 0.003 * points + (points > 1) * max(size / _BLOCK_COST - 1, 0)
        return count_steps(plan.free) * total * crowded

    def _finish_cost(self, plan: Schedule, reduction: costs.Reduction, blocks: Mapping[Index, int]) -> float:
        outputs = costs.copies(self.free, blocks)
        if self.vector in self.reduced:
            merges = math.prod(blocks.values()) * reduction.per_chunk
            return merges + outputs * (reduction.per_output + 5 * math.log2(self.lanes) * reduction.registers + 2)
        interleaved = interleaved_loop(self.nest, plan)
        store = 2 * interleaved.block if interleaved else self.store + self.store_miss
        # Each row of a block is one more stream of writes to memory.
        rows = costs.copies([index for index in self.free if costs.is_far(self.nest.output, index)], blocks)
        return outputs * (reduction.per_output + store + 0.25 * (rows - 1))


def _even(total: int, most: int) -> int:
    """The size of the fewest equal pieces of `total` that are at most `most`."""
    return -(-total // -(-total // max(most, 1)))


def _shared_out(plan: Schedule, may_split: bool) -> Schedule:
    """`plan` cut into enough units for the threads: by shorter sweeps, or by splitting the reduction."""
    wanted = tasks_for(plan.cost)
    short = -(-wanted // plan.units)
    if short > 1 and not (may_split and plan.streams and plan.rounds >= 8 * short):
        floor = min(plan.sweep, 8) if plan.streams else 1
        plan = replace(plan, sweep=_even(plan.free[-1].steps, max(plan.sweep // short, floor)))
    splits = min(wanted // plan.units, plan.rounds // 2, 16 if plan.units > 1 or plan.sweep > 1 else MAX_TASKS)
    return replace(plan, splits=max(splits, 1) if may_split else 1)


def choose_schedule(nest: Nest, target: Target, splits: bool = True, vector: Index | None = None) -> Schedule:
    """The cheapest schedule, by the cost model. `splits` lets threads share the reduction."""
    small = len(nest.nodes) <= _SEARCHED_NODES
    vectors = [*candidates(nest, nest.free), *candidates(nest, nest.reduced)[:3]] or [NO_INDEX]
    vectors = [vector] if vector else vectors
    sweeps = (candidates(nest, nest.free) or [NO_INDEX])[: 3 if small else 1]
    packing = (False, True) if nest.reduced and small else (False,)
    layouts = [_Layout(nest, target, *choice) for choice in itertools.product(vectors, sweeps, packing)]
    useful = [layout for n, layout in enumerate(layouts) if layout.panel or n % len(packing) == 0]
    plans = (layout.schedule(blocks) for layout in useful for blocks in layout.block_choices())
    best = min(plans, key=lambda plan: plan.cost)
    return _shared_out(replace(best, cost=best.cost + costs.traffic(nest)), splits)
