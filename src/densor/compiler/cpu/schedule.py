"""The loops of a dense nest, chosen from its strides and sizes.

Every schedule has one shape:

    for each unit                  blocks of the free indices, and perhaps a share of the rounds: the threads' work
      for each round               the outer reduced indices, and the chunks of one more
        fill the panel             costly values that do not depend on the sweep index
        for each block of a sweep  a stretch of one free index, which reuses the panel and the cache
          for each step of a chunk the inner reduced indices; the block's accumulators are in registers

Nothing here depends on the number of threads, so neither do the results.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from densor.compiler.cpu import costs
from densor.compiler.cpu.emit import operands
from densor.compiler.cpu.memory import MAX_SHUFFLED_STRIDE
from densor.compiler.cpu.nest import Nest, offset_of
from densor.compiler.cpu.target import Target
from densor.compiler.graph import postorder
from densor.compiler.ir import expr
from densor.compiler.ir.affine import Index, volume
from densor.compiler.ir.expr import Node

TASK_COST = 200_000  # less work than this is not worth a thread
MAX_TASKS = 64
_BUFFER_BYTES = 12 << 10  # for a panel, and for a logsumexp's saved terms: both stay in the nearest cache
_STATE_BYTES = 48 << 10  # for the accumulators of a sweep
_BLOCK_COST = 250  # a larger block gains nothing, and compiles slowly
_LONG_SUM = 1 << 16  # from here on, float32 chunks are short enough for a relative error of 1e-6
TRIMMED_STEPS = 16  # a shorter loop would not repay the look at its ends
_STEP_LATENCY = 9  # an accumulator takes a new term only so often
_SEARCHED_NODES = 1500  # a larger term is not searched for panels, so that scheduling stays linear
NO_INDEX = Index(-1, 1, "nothing")


@dataclass(frozen=True)
class Loop:
    """An index taken `block` registers of `lanes` values at a time. The last step overlaps the one before."""

    index: Index
    block: int = 1
    lanes: int = 1

    @property
    def span(self) -> int:
        return self.block * self.lanes

    @property
    def steps(self) -> int:
        return -(-self.index.extent // self.span)

    @property
    def overlaps(self) -> bool:
        return self.steps > 1 and self.index.extent % self.span > 0


def count_steps(loops: Sequence[Loop]) -> int:
    return math.prod(loop.steps for loop in loops)


@dataclass(frozen=True)
class Schedule:
    vector: Index
    lanes: int
    free: tuple[Loop, ...]  # the last one is swept
    outer: tuple[Loop, ...] = ()  # reduced, one step in each round
    inner: tuple[Loop, ...] = ()  # reduced, within a chunk; the first one is cut into chunks
    chunk: int = 1
    panel: tuple[Node, ...] = ()
    streams: bool = False  # whether long sweeps save trips to memory
    exponent: Node | None = None  # by which the ends of each chunk are trimmed
    sweep: int = 1
    splits: int = 1
    cost: float = 0

    @property
    def blocks(self) -> dict[Index, int]:
        return {loop.index: loop.block for loop in (*self.free, *self.inner) if loop.block > 1}

    @property
    def chunks(self) -> int:
        return -(-self.inner[0].steps // self.chunk) if self.inner else 1

    @property
    def chunk_steps(self) -> int:
        return self.chunk * count_steps(self.inner[1:])

    @property
    def rounds(self) -> int:
        return count_steps(self.outer) * self.chunks

    @property
    def sweeps(self) -> int:
        return -(-self.free[-1].steps // self.sweep)

    @property
    def units(self) -> int:
        return count_steps(self.free[:-1]) * self.sweeps

    @property
    def tasks(self) -> int:
        return min(tasks_for(self.cost), self.units * self.splits)

    def describe(self) -> list[str]:
        def names(loops: Sequence[Loop]) -> str:
            return ", ".join(loop.index.name for loop in loops)

        block = " x ".join(f"{count} of {index.name}" for index, count in self.blocks.items())
        lines = [f"vectors of {self.lanes} along {self.vector.name}; register block of {block or 1}"]
        if self.inner:
            lines.append(f"reduces {names(self.outer + self.inner)} in chunks of {self.chunk_steps} steps")
        panel = f", reusing a panel of {len(self.panel)} precomputed values a step" if self.panel else ""
        lines.append(f"cache tile of {self.sweep} blocks along {self.free[-1].index.name}{panel}")
        shared = [names([loop for loop in self.free if loop.steps > 1])] * (self.units > 1)
        shared += [f"{self.splits} parts of the reduction"] * (self.splits > 1)
        return [
            *lines,
            f"threads share {self.tasks} tasks over {' and '.join(shared)}" if self.tasks > 1 else "one thread",
        ]


def tasks_for(cost: float) -> int:
    """A power of two, which any usual number of cores shares evenly."""
    return min(1 << max(int(cost // TASK_COST).bit_length() - 1, 0), MAX_TASKS)


def by_stride(nest: Nest, indices: Sequence[Index]) -> list[Index]:
    """`indices` in the order that walks memory best, outermost first."""
    accesses = [nest.output, *nest.loads[:64]]

    def distance(index: Index) -> float:
        return sum(math.log2(1 + min(costs.stride_bytes(a, index), 1 << 30)) * a.attr[1] ** 0.5 for a in accesses)

    return sorted(indices, key=distance, reverse=True)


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
        self.streams = any(swept in load.free and costs.is_far(load, self.loops[0]) for load in loads)
        self.exponent = nest.exponent if nest.exponent in direct else None
        self.store = costs.access_cost(nest.output, vector, self.lanes) + 1
        self.store_miss = costs.miss_cost(nest.output, vector, self.lanes, [swept])

    def _work(self, roots: Sequence[Node]) -> costs.Work:
        return costs.work(self.nest, roots, self.vector, self.lanes, self.loops, set())

    def _panel(self, swept: Index) -> list[Node]:
        def is_root(node: Node) -> bool:
            return swept not in node.free and node.dtype != expr.BOOL

        found = postorder([self.nest.term], lambda n: () if is_root(n) or n.op == "reduce" else operands(n))
        varying = [node for node in found if is_root(node) and self.loops[0] in node.free]
        return [node for node in varying if sum(self._work([node]).values()) > 3][:16]

    def block_choices(self) -> Iterator[dict[Index, int]]:
        size = sum(self.per_step.values())
        along = [n for n in (1, 2, 3, 4, 8) if n == 1 or n * self.lanes <= self.vector.extent]
        others = [index for index in candidates(self.nest, self.nest.free) if index != self.vector]
        across = [{index: n} for index in others for n in {2, 3, 4, 6, 8, min(index.extent, 8)} if n <= index.extent]
        for count, other in itertools.product(along, [{}, *across] if size < 50 * _BLOCK_COST else [{}]):
            yield {self.vector: count, **other}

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
            plan = replace(plan, exponent=self.exponent)
        return replace(plan, cost=self._cost(plan, blocks))

    def _chunk_limit(self, blocks: Mapping[Index, int]) -> int:
        nest, size = self.nest, self.target.vector_bytes
        limits = [32 if self.streams or (volume(nest.reduced) >= _LONG_SUM and nest.op == "sum") else 128]
        if self.panel:
            limits.append(_BUFFER_BYTES // (size * sum(costs.copies(node.free, blocks) for node in self.panel)))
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
            if innermost is None or innermost in indices:
                step += cost * costs.copies(indices, blocks)
            else:
                hoisted += cost * costs.copies(indices, blocks)
        step += reduction.per_term * points
        size = step / max(1, *(volume(node.attr[1]) for node in nest.nodes[:_SEARCHED_NODES] if node.op == "reduce"), 1)
        needed = reduction.registers * points + min(blocks.values()) * (len(blocks) > 1) + 2
        step = max(step + 1.5 + 2 * max(needed - self.target.registers, 0), _STEP_LATENCY * bool(plan.inner))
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
        return outputs * (reduction.per_output + store)


def interleaved_loop(nest: Nest, plan: Schedule) -> Loop | None:
    """The short last axis of the output, if a block holds all of it and the vector runs along the one before."""
    offset = offset_of(nest.output)
    stride = offset.coefficient(plan.vector)
    whole = (
        loop for loop in plan.free if offset.coefficient(loop.index) == 1 and loop.block == loop.index.extent == stride
    )
    return next(whole, None) if 1 < stride <= 2 * MAX_SHUFFLED_STRIDE and plan.vector.extent >= plan.lanes else None


def _even(total: int, most: int) -> int:
    """The size of the fewest equal pieces of `total` that are at most `most`."""
    return -(-total // -(-total // max(most, 1)))


def _shared_out(plan: Schedule) -> Schedule:
    """`plan` cut into enough units for the threads: by shorter sweeps, or by splitting the reduction."""
    wanted = tasks_for(plan.cost)
    short = -(-wanted // plan.units)
    if short > 1 and not (plan.streams and plan.rounds >= 8 * short):
        floor = min(plan.sweep, 8) if plan.streams else 1
        plan = replace(plan, sweep=_even(plan.free[-1].steps, max(plan.sweep // short, floor)))
    splits = min(wanted // plan.units, plan.rounds // 2, 16 if plan.units > 1 or plan.sweep > 1 else MAX_TASKS)
    return replace(plan, splits=max(splits, 1))


def schedule(nest: Nest, target: Target) -> Schedule:
    """The cheapest schedule, by the cost model."""
    small = len(nest.nodes) <= _SEARCHED_NODES
    vectors = [*candidates(nest, nest.free), *candidates(nest, nest.reduced)[:3]] or [NO_INDEX]
    sweeps = (candidates(nest, nest.free) or [NO_INDEX])[: 3 if small else 1]
    packing = (False, True) if nest.reduced and small else (False,)
    layouts = [_Layout(nest, target, *choice) for choice in itertools.product(vectors, sweeps, packing)]
    useful = [layout for n, layout in enumerate(layouts) if layout.panel or n % len(packing) == 0]
    plans = (layout.schedule(blocks) for layout in useful for blocks in layout.block_choices())
    return _shared_out(min(plans, key=lambda plan: plan.cost))
