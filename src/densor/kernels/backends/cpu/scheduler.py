"""Choosing the schedule of a dense nest on the CPU, from its strides and sizes alone.

The search tries a few candidates each for the vectorised index, the tiled index, the use of a panel and the shape of
the register block. It estimates the cost of every combination and takes the cheapest. Nothing is timed, so a kernel
always gets the same schedule on the same kind of processor. `schedule.py` defines tile, panel, register block, chunk
and step.

Costs are in units of one simple vector instruction. The constants here, like those of `cost_model.py`, are tuned
estimates. No measurements that support them are on record.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from densor.kernels.backends.codegen.emitter import value_args
from densor.kernels.backends.codegen.nest import NO_INDEX, LoopNest, by_stride
from densor.kernels.backends.codegen.ops import EXPONENTIALS
from densor.kernels.backends.cpu import cost_model, schedule
from densor.kernels.backends.cpu.schedule import Loop, Schedule, count_steps, interleaved_loop, tasks_for
from densor.kernels.ir import expr
from densor.kernels.ir.affine import Index, volume
from densor.kernels.ir.expr import LONG_SUM, Node
from densor.kernels.ir.graph import postorder
from densor.llvm.target import Target

_BUFFER_BYTES = 12 << 10  # the limit for a panel, and for a logsumexp's saved terms, so that both fit the L1 cache
_STATE_BYTES = 48 << 10  # the limit for the accumulators of a tile
# A register block is penalised if one step costs more than this, as a larger block gains nothing and compiles slowly.
_BLOCK_COST = 250
_STREAMS = 16  # the number of separate rows of memory that the hardware can prefetch at once
_STEP_LATENCY = 9  # the least cost of a step, because each update of an accumulator waits for the one before
_SEARCHED_NODES = 1500  # A term with more nodes than this gets no panel, so that scheduling takes linear time.
# More exponentials than this in a register block would push the constants of exp's polynomial out of the registers.
_MAX_EXPONENTIALS = 4
# A register block of a "smallest" has at most this many vectors, since a term that enters any heap interrupts them all.
_MAX_HEAP_VECTORS = 2


def promising_indices(nest: LoopNest, indices: Sequence[Index]) -> list[Index]:
    """Return the few of `indices` that are worth trying: the 3 with the smallest strides, and the 2 longest."""
    nearest = by_stride(nest, indices)[::-1]
    return list(dict.fromkeys([*nearest[:3], *sorted(nearest, key=lambda index: -index.extent)[:2]]))


class _Layout:
    """One choice of vectorised index, tiled index and panel, for which register blocks can be compared."""

    def __init__(self, nest: LoopNest, target: Target, vector: Index, tiled: Index, with_panel: bool) -> None:
        self.nest, self.target, self.vector = nest, target, vector
        self.lanes = nest.lanes(target.vector_bytes) if vector.extent > 1 else 1
        self.free = [*(index for index in by_stride(nest, nest.free) if index != tiled), tiled]
        # `free` and `reduced` are in loop order, outermost first. A vectorised reduced index goes innermost.
        self.reduced = sorted(by_stride(nest, nest.reduced), key=lambda index: index == vector)
        # The index of the innermost reduced loop, if there is one, and then the tiled index.
        self.loops = [*self.reduced[-1:], tiled]
        self.panel = self._panel(tiled) if with_panel else []
        self.per_step = cost_model.work(nest, [nest.term], vector, self.lanes, self.loops, set(self.panel))
        self.per_panel = self._work(self.panel)
        if nest.op == "softmax":
            self.per_step[nest.term.args[0].free | {*nest.reduced}] += cost_model.SOFTMAX_WEIGHT
        # The nodes of the term, without those that are needed only to fill the panel.
        direct = postorder([nest.term], lambda node: () if node in self.panel else value_args(node))
        loads = [node for node in direct if node.op == "load" and node not in self.panel]
        # A load *streams* if each step of the chunk jumps to another row of memory, and successive blocks of the tile
        # continue along those rows. The hardware can then prefetch each row, if a chunk has few enough of them.
        self.streams = any({tiled, vector} <= load.free and cost_model.is_far(load, self.loops[0]) for load in loads)
        # Trimming applies to a sum of terms `exp(exponent) * other factors`, for which `nest.factors` lists the
        # exponential and then the others. It skips the steps at the ends of a chunk whose terms underflow to 0 (see
        # `inner_loops.py`), by a test of the exponent and the other factors. If one of those is used only inside a
        # subexpression that the panel holds, the test would have to compute it again, so trimming is off.
        self.trims = bool(nest.factors) and all(node in direct for node in (*nest.factors, *nest.factors[0].args))
        self.exponentials = [node for node in direct if node.op in EXPONENTIALS and node not in self.panel]
        self.exponentials += nest.term.args[:1] if nest.op == "softmax" else ()
        self.nested = [node for node in direct if node.op == "reduce" and node not in self.panel]
        # `held` is the values that the innermost loop uses but does not change. They compete for the registers.
        moving = [node for node in direct if self.loops[0] in node.free and node not in self.panel]
        self.held = {arg for node in moving for arg in value_args(node) if arg.free and self.loops[0] not in arg.free}
        self.fissioned = self._fissioned()
        # The costs of storing one vector of outputs: its instructions, and its cache misses.
        self.store = cost_model.access_cost(nest.output, vector, self.lanes) + 1
        self.store_miss = cost_model.miss_cost(nest.output, vector, self.lanes, [tiled])

    def _work(self, roots: Sequence[Node]) -> cost_model.Work:
        return cost_model.work(self.nest, roots, self.vector, self.lanes, self.loops)

    def _panel(self, tiled: Index) -> list[Node]:
        """Return the subexpressions to keep in the panel, up to 16.

        The candidates are the outermost subexpressions that do not depend on the tiled index. A candidate is kept if it
        changes at each step, and costs more to compute than to load.
        """

        def is_root(node: Node) -> bool:
            return tiled not in node.free and node.dtype != expr.BOOL

        nodes = postorder([self.nest.term], lambda n: () if is_root(n) or n.op == "reduce" else value_args(n))
        varying = [node for node in nodes if is_root(node) and self.loops[0] in node.free]
        return [node for node in varying if sum(self._work([node]).values()) > 3][:16]

    def _fissioned(self) -> tuple[Node, ...]:
        """Return the subexpressions to compute in loops of their own.

        This applies to a sum whose term has one exponential, `exp(x)`, with a costly `x`. With only 16 vector
        registers, such a term runs faster as three loops with short bodies: one for `x`, one for `exp(x)`, and one for
        the rest.
        """
        plain_sum = self.nest.op == "sum" and not self.nest.guards and not self.nested
        if self.target.registers > 16 or len(self.exponentials) != 1 or not plain_sum:
            return ()
        (node,) = self.exponentials
        work = cost_model.work(self.nest, node.args, self.vector, self.lanes, self.loops, set(self.panel))
        return (node.args[0], node) if sum(cost for free, cost in work.items() if free == node.free) > 6 else ()

    def block_choices(self) -> Iterator[dict[Index, int]]:
        """Yield the register blocks to try. Each extends along the vectorised index, and at most one other index."""
        size = sum(self.per_step.values())
        usual_limit = 3 * _MAX_EXPONENTIALS if self.nested else _MAX_EXPONENTIALS
        limit = 2 if self.fissioned else usual_limit
        along = [n for n in (1, 2, 3, 4, 8) if n == 1 or n * self.lanes <= self.vector.extent]
        others = [index for index in promising_indices(self.nest, self.nest.free) if index != self.vector]
        across = [{index: n} for index in others for n in {2, 3, 4, 6, 8, min(index.extent, 8)} if n <= index.extent]
        for count, other in itertools.product(along, [{}, *across] if size < 50 * _BLOCK_COST else [{}]):
            blocks = {self.vector: count, **other}
            has_room = self.nest.op != "smallest" or math.prod(blocks.values()) <= _MAX_HEAP_VECTORS
            if has_room and all(cost_model.copies(node.free, blocks) <= limit for node in self.exponentials):
                yield blocks

    def schedule(self, blocks: Mapping[Index, int]) -> Schedule:
        """Return the schedule with this register block, with the largest chunks and tiles that fit, and its cost."""
        free, reduced = (
            tuple(Loop(index, blocks.get(index, 1), self.lanes if index == self.vector else 1) for index in kind)
            for kind in (self.free, self.reduced)
        )
        points = math.prod(blocks.values())
        # The reduced loops from `cut` on go inside a chunk. The next loop out is added to the chunk as long as the
        # loops already in it have at most half of `limit` steps in all.
        limit, cut = self._chunk_limit(blocks), len(reduced) - 1
        while cut > 0 and 2 * count_steps(reduced[cut:]) <= limit:
            cut -= 1
        chunk = _balanced_size(reduced[cut].steps, limit // count_steps(reduced[cut + 1 :])) if reduced else 1
        plan = Schedule(self.vector, self.lanes, free, reduced[:cut], reduced[cut:], chunk, tuple(self.panel))
        # Between chunks, each lane of an accumulator takes up to 16 bytes of memory.
        longest = _STATE_BYTES // (points * self.lanes * 16) if plan.num_chunks > 1 else 1 << 14
        tile_blocks = _balanced_size(free[-1].steps, longest)
        plan = replace(plan, streams=self.streams or bool(self.panel), tile_blocks=tile_blocks)
        if reduced and min(plan.chunk_steps, reduced[-1].steps) >= schedule.MIN_TRIMMED_STEPS:
            plan = replace(plan, trims=self.trims, fissioned=self.fissioned)
        return replace(plan, cost=self._cost(plan, blocks))

    def _chunk_limit(self, blocks: Mapping[Index, int]) -> int:
        """Return the most steps that a chunk may have, so that its sum is accurate and its buffers stay cached."""
        nest, size = self.nest, self.target.vector_bytes
        is_long_sum = nest.op in expr.SUMS and volume(nest.reduced) >= LONG_SUM
        accurate_steps = 32 if is_long_sum else 128
        limits = [_STREAMS if self.streams else accurate_steps]
        for buffered in filter(None, (self.panel, self.fissioned)):
            limits.append(_BUFFER_BYTES // (size * sum(cost_model.copies(node.free, blocks) for node in buffered)))
        if nest.op == "logsumexp":
            limits.append(_BUFFER_BYTES // (size * math.prod(blocks.values())))
        return max(min(limits), 8)

    def _cost(self, plan: Schedule, blocks: Mapping[Index, int]) -> float:
        """Return the estimated cost of the whole nest under `plan`.

        A step of the innermost loop costs its instructions and its register spills, or its latency if that is more. To
        that are added the hoisted work and the panel, averaged over the steps that reuse them, and the overheads of
        each chunk and output. A large block is penalised for the size of its code.
        """
        nest, points = self.nest, math.prod(blocks.values())
        reduction = cost_model.REDUCTIONS[nest.op] if plan.inner else cost_model.Reduction(0, 0, 0, 1)
        innermost = plan.inner[-1].index if plan.inner else None
        steps = count_steps(plan.outer + plan.inner)
        repeats = plan.inner[-1].steps if len(plan.inner) > 1 else plan.chunk
        step = hoisted = 0.0
        for indices, cost in self.per_step.items():
            if innermost is None or innermost in indices or cost_model.EVERY_STEP in indices:
                step += cost * cost_model.copies(indices, blocks)
            else:
                hoisted += cost * cost_model.copies(indices, blocks)
        step += reduction.per_term * points
        # `size` measures code rather than time, so the body of a nested reduction counts once.
        size = step / max((volume(node.indices) for node in self.nested), default=1)
        for node in self.nested:  # The accumulators of a nested reduction have a latency too.
            step += volume(node.indices) * (1.5 + max(_STEP_LATENCY - 2 * cost_model.copies(node.free, blocks), 0))
        inside = max((cost_model.copies(node.free, blocks) for node in self.nested), default=0)
        # A step needs registers for its accumulators, for the values that it loads along the shorter side of the
        # register block, and for 2 temporaries.
        needed = max(reduction.registers * points, inside) + (min(blocks.values()) if len(blocks) > 1 else 0) + 2
        held = sum(cost_model.copies(node.free, blocks) for node in self.held) if plan.inner and not self.nested else 0
        spare = self.target.registers - needed
        spills = 2 * max(-spare, 0) + cost_model.LOAD * max(held - max(spare, 0), 0)
        step = max(step + 1.5 + spills, _STEP_LATENCY if plan.inner else 0)
        panel = sum(cost * cost_model.copies(indices, blocks) for indices, cost in self.per_panel.items())
        step += hoisted / repeats + (panel + 2 * len(self.panel)) / plan.tile_blocks
        merging = reduction.per_chunk * points if plan.num_chunks > 1 else 0
        chunks = plan.num_chunks * (merging + (12 if plan.inner else 0))
        total = steps * step + chunks + self._finish_cost(plan, reduction, blocks) + 30 / plan.tile_blocks
        penalty = 1 + 0.003 * points + (max(size / _BLOCK_COST - 1, 0) if points > 1 else 0)
        return count_steps(plan.free) * total * penalty

    def _finish_cost(self, plan: Schedule, reduction: cost_model.Reduction, blocks: Mapping[Index, int]) -> float:
        """Return the cost of turning the accumulators of one register block into outputs, and storing those."""
        outputs = cost_model.copies(self.free, blocks)
        if self.vector in self.reduced:
            merges = math.prod(blocks.values()) * reduction.per_chunk
            return merges + outputs * (reduction.per_output + 5 * math.log2(self.lanes) * reduction.registers + 2)
        interleaved = interleaved_loop(self.nest, plan)
        store = 2 * interleaved.block if interleaved else self.store + self.store_miss
        # Each row of a block is one more stream of writes to memory.
        rows = cost_model.copies([index for index in self.free if cost_model.is_far(self.nest.output, index)], blocks)
        return outputs * (reduction.per_output + store + 0.25 * (rows - 1))


def _balanced_size(total: int, limit: int) -> int:
    """Cut `total` into the fewest pieces of at most `limit`, as evenly as possible, and return the largest size."""
    return -(-total // -(-total // max(limit, 1)))


def _parallelise(plan: Schedule, may_split: bool) -> Schedule:
    """Return `plan` with enough independent work for the threads, by shorter tiles or by splitting the reduction."""
    wanted = tasks_for(plan.cost)
    shortfall = -(-wanted // plan.num_tiles)
    # `plan.streams` says that tiles should stay long, because a load streams (see `_Layout`) or because a tile's blocks
    # share a panel. Shorten the tiles, unless it is set and the reduction has enough chunks to be split instead.
    if shortfall > 1 and not (may_split and plan.streams and plan.num_chunks >= 8 * shortfall):
        floor = min(plan.tile_blocks, 8) if plan.streams else 1
        plan = replace(plan, tile_blocks=_balanced_size(plan.free[-1].steps, max(plan.tile_blocks // shortfall, floor)))
    max_splits = 16 if plan.num_tiles > 1 or plan.tile_blocks > 1 else schedule.MAX_TASKS
    splits = min(wanted // plan.num_tiles, plan.num_chunks // 2, max_splits)
    return replace(plan, splits=max(splits, 1) if may_split else 1)


def choose_schedule(nest: LoopNest, target: Target, splits: bool = True, vector: Index | None = None) -> Schedule:
    """Return the schedule with the least estimated cost.

    `splits` allows the reduction to be split among threads. `vector`, if given, is the index to vectorise.
    """
    small = len(nest.nodes) <= _SEARCHED_NODES
    vectors = [*promising_indices(nest, nest.free), *promising_indices(nest, nest.reduced)[:3]] or [NO_INDEX]
    vectors = [vector] if vector else vectors
    tiled = (promising_indices(nest, nest.free) or [NO_INDEX])[: 3 if small else 1]
    panels = (False, True) if nest.reduced and small and nest.op not in ("smallest", "softmax") else (False,)
    layouts = {choice: _Layout(nest, target, *choice) for choice in itertools.product(vectors, tiled, panels)}
    useful = [layout for (_, _, with_panel), layout in layouts.items() if layout.panel or not with_panel]
    plans = (layout.schedule(blocks) for layout in useful for blocks in layout.block_choices())
    best = min(plans, key=lambda plan: plan.cost)
    return _parallelise(replace(best, cost=best.cost + cost_model.traffic(nest)), splits)
