"""The schedule of a nest on a GPU, and the rules that choose it from the nest's strides and sizes.

Every schedule has the structure below. The *free* indices span the output, and the *reduced* indices are the others. In
this package, a *box* is a rectangular piece of the loops' domain: one range of consecutive values for each index. In
one *step*, a thread computes one term for each of its outputs.

    for each block of threads          in parallel: a box of the free indices, and perhaps a part of the reduction
      for each chunk                   a box of the reduced indices
        fill the tiles                 the threads copy to shared memory what several of them will read
        for each group of steps        unrolled; a thread folds terms into all its accumulators, which are in registers
      merge the accumulators of threads that have split a reduced index
      write the outputs                a split reduction writes partial results, and a scatter updates atomically

Neighbouring threads take neighbouring values of one index, which this package calls the *lane*. That index is chosen,
among both the free and the reduced ones, to have a small stride in memory, so that accesses are coalesced.

A box that would reach past the end of a free index is moved back to overlap the box before. For example, boxes of 4
values over an index of extent 10 start at 0, 4 and 6. The last block computes the outputs 6 and 7 again, but does not
write them.

The constants are estimates for a card with about 130 multiprocessors. They were not tuned by measurement.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from densor.kernels.backends.codegen.emitter import value_args
from densor.kernels.backends.codegen.nest import NO_INDEX, LoopNest, by_stride, dynamic_offset, offset_of, stride_bytes
from densor.kernels.backends.codegen.ops import OPS
from densor.kernels.backends.cuda.tiles import Tile, tile_of
from densor.kernels.ir.affine import Index, volume
from densor.kernels.ir.expr import SHORT_SUM, Node, chunk_terms
from densor.kernels.ir.graph import postorder

WARP, THREADS = 32, 128  # the threads in a warp, and the most threads in a block
BUSY_THREADS = 1 << 17  # the number of threads that keeps the whole card at work
MAX_TILE_BYTES = 40 << 10  # This leaves room for merging accumulators in the 48 KiB that a block has on any card.
_SHORT = 4  # An index with at most this extent may be held entirely in one thread's registers.
_GROUP_TERMS, _GROUP_COST = 32, 1200  # the most terms and instructions to unroll in the innermost loop
_LIVE_VALUES = 64  # the most values that a thread keeps throughout its loops, accumulators included
_MIN_REUSE = 4  # A tile counts as reused if a block reads each of its elements at least this often, on average.
_MIN_STEPS = 8  # Splitting a reduction among threads pays only if each thread is left with at least this many steps.
# A "smallest" keeps the k least terms of each output in a heap. It is split among blocks only if each part has at least
# k times this many terms. With fewer, insertions into the heaps would take most of the time.
_TERMS_PER_KEPT = 256
_MAX_TILES, _SEARCHED_NODES = 24, 1500  # These limits on loads and nodes bound the time to schedule a huge term.


@dataclass(frozen=True)
class Axis:
    """How a box covers one index: each of `threads` threads takes `registers` values at once, `passes` times over."""

    index: Index
    threads: int = 1
    registers: int = 1
    passes: int = 1

    @property
    def span(self) -> int:
        """The number of values of the index in one box."""
        return self.threads * self.registers * self.passes

    @property
    def boxes(self) -> int:
        return -(-self.index.extent // self.span)

    @property
    def is_ragged(self) -> bool:
        """Whether the last box would reach past the end of the index."""
        return self.index.extent % self.span > 0


def count_boxes(axes: Sequence[Axis]) -> int:
    return math.prod(axis.boxes for axis in axes)


def count_registers(axes: Sequence[Axis]) -> int:
    return math.prod(axis.registers for axis in axes)


@dataclass(frozen=True)
class Schedule:
    """The choices that the scheduler makes for one nest.

    Of the reduced axes, only the last may have several threads. Each other reduced axis is either unrolled entirely
    (`registers` is its extent) or not at all (`registers` is 1).
    """

    lane: Index
    free: tuple[Axis, ...]
    reduced: tuple[Axis, ...] = ()
    tiles: tuple[Tile, ...] = ()
    splits: int = 1  # the number of blocks that split the reduction of each output

    @cached_property
    def threaded(self) -> list[Axis]:
        """All axes, in the row-major order by which threads are numbered. The lane is last, so it varies fastest."""
        return sorted((*self.reduced, *self.free), key=lambda axis: axis.index == self.lane)

    @property
    def threads(self) -> int:
        return math.prod(axis.threads for axis in self.threaded)

    @property
    def blocks(self) -> int:
        return count_boxes(self.free) * self.splits

    @property
    def parts(self) -> int:
        """The number of partial results that the kernel writes for each output. JAX merges them after the launch."""
        return self.splits

    @property
    def num_chunks(self) -> int:
        return count_boxes(self.reduced)

    def describe(self) -> list[str]:
        """Return the lines that `explain` shows."""

        def counted(field: str, axes: Sequence[Axis]) -> str:
            return " x ".join(f"{n} of {a.index.name}" for a in axes if (n := getattr(a, field)) > 1) or "1"

        lines = [
            f"launches {self.blocks} blocks of {self.threads} threads: {counted('threads', self.threaded)}",
            f"outputs for each thread: {counted('registers', self.free)}",
        ]
        if self.reduced:
            parts = f", split among {self.splits} blocks" if self.splits > 1 else ""
            lines.append(f"reduces in {self.num_chunks} chunks of {counted('span', self.reduced)}{parts}")
        if self.tiles:
            sizes = ", ".join(" x ".join(str(dim.length) for dim in tile.dims) for tile in self.tiles)
            lines.append(f"tiles in shared memory: {sizes}")
        return lines


def _cost(node: Node) -> float:
    """Return the estimated number of instructions of one node."""
    return OPS[node.op].cost if node.op in OPS else {"load": 2, "nonneg": 1}.get(node.op, 0)


def _floor_power_of_two(count: float) -> int:
    return 1 << max(int(count).bit_length() - 1, 0)


class _Scheduler:
    """The rules that size a schedule for one nest."""

    def __init__(self, nest: LoopNest) -> None:
        self.nest, self.terms = nest, volume(nest.indices)
        # `binders` are the indices of the nested reductions, which are the `reduce` nodes inside the term.
        self.binders = frozenset(index for node in nest.nodes if node.op == "reduce" for index in node.indices)
        self.free, self.reduced = by_stride(nest, nest.free), by_stride(nest, nest.reduced)
        # The nodes in `hoisted` are computed once for each output, so they cost registers but little time. The nodes in
        # `repeated` are computed for each term.
        outside = frozenset(nest.free).difference(self.binders)
        nodes = postorder([nest.term], lambda node: () if nest.reduced and node.free <= outside else value_args(node))
        self.hoisted = [node for node in nodes if nest.reduced and node.free <= outside and node.op != "const"]
        self.repeated = [node for node in nodes if not (nest.reduced and node.free <= outside)]
        # Only a load with an affine offset can have a tile.
        self.loads = [n for n in self.repeated if n.op == "load" and dynamic_offset(n).equals(0)][:_MAX_TILES]

    @cached_property
    def lane(self) -> Index:
        """The index along which neighbouring threads are laid out, so that the main access to memory is coalesced.

        It is the index with the smallest stride in that access. In a reduction, the main access is the largest operand
        that is read about once, meaning that each element serves fewer than `_MIN_REUSE` terms. Otherwise it is the
        output, and an index along which threads would duplicate their work is then avoided if possible.
        """
        nest = self.nest
        if nest.op == "smallest":  # Each thread has heaps of its own, so the threads cannot split the reduction.
            return max(self.free, key=lambda index: index.extent, default=NO_INDEX)
        read_once = [load for load in nest.loads if _MIN_REUSE * min(load.size, volume(load.free)) > self.terms]
        largest = sorted(read_once, key=lambda load: -load.size)[:1] if nest.reduced else []
        for access in [*largest, nest.output, *read_once]:
            if along := [index for index in nest.indices if 0 < stride_bytes(access, index) < math.inf]:
                return min(
                    along, key=lambda index: (not largest and self._is_wasteful(index), stride_bytes(access, index))
                )
        return (self.free or self.reduced or [NO_INDEX])[-1]

    def _is_wasteful(self, index: Index) -> bool:
        """Return whether threads along `index` would mostly duplicate each other's work.

        For example, take the gradient of a function of the distance between two points, with `index` running over a
        point's coordinates. The thread for each coordinate would compute the same distance.
        """
        alike = sum(self._work(node) for node in self.repeated if index not in node.free and node.op != "load")
        return volume(self.reduced) >= WARP and 2 * alike > sum(map(self._work, self.repeated))

    def _work(self, node: Node) -> float:
        """Return the cost of a node, times the iterations of the nested reductions that it depends on."""
        return _cost(node) * volume(node.free.difference(self.nest.indices))

    @cached_property
    def preferred(self) -> list[Index]:
        """The free indices in the order that breaks ties: the lane, and then by increasing stride."""
        return sorted(self.free, key=lambda index: index == self.lane)[::-1]

    def work(self, registers: Mapping[Index, int], cost: Callable[[Node], float] = _cost) -> float:
        """Return the instructions in one step, for a thread that holds `registers[i]` outputs along each index `i`.

        With the default `cost`, the body of a nested reduction is counted once, so the result measures code size. With
        `_work` as `cost`, every iteration is counted, so the result measures time.
        """
        counts = [cost(node) * math.prod(registers.get(index, 1) for index in node.free) for node in self.repeated]
        if self.nest.op == "softmax":  # The outputs that have the same logit share its weight.
            counts.append(5 * math.prod(registers.get(index, 1) for index in self.nest.term.args[0].free))
        return sum(counts) + (4 if self.nest.op == "logsumexp" else 1) * math.prod(registers.values())

    def traffic(self, spans: Mapping[Index, int]) -> float:
        """Return the bytes that a box with these spans reads from global memory, divided by its number of terms.

        An index that is not in `spans` gets a span of 1 if it is free, and the span of a typical chunk if it is
        reduced.
        """
        usual = {index: min(index.extent, SHORT_SUM) if index in self.reduced else 1 for index in self.nest.indices}
        spans = usual | dict(spans)
        return sum(tile.traffic for tile in self.tiles(spans)) / math.prod(spans.values())

    def registers(self, limit: int) -> dict[Index, int]:
        """Return how many outputs a thread holds along each free index, up to `limit` in all.

        The search is greedy. It adds outputs along the index that gives the least work for each output, with ties
        broken by traffic, for as long as the registers suffice and enough threads remain to fill the card.
        """
        chosen: dict[Index, int] = {}

        def price(option: dict[Index, int]) -> tuple[float, float]:
            warp = {self.lane: min(WARP * option.get(self.lane, 1), self.lane.extent)}
            return self.work(option, self._work) / math.prod(option.values()), self.traffic(option | warp)

        while len(self.repeated) < _SEARCHED_NODES:
            options = [{**chosen, i: n} for i in self.preferred for n in (i.extent, 2 * chosen.get(i, 1))]
            if not (options := [option for option in options if option != chosen and self._affords(option, limit)]):
                break
            chosen = min(options, key=price)
        return chosen

    def _affords(self, registers: Mapping[Index, int], limit: int) -> bool:
        """Return whether a thread can hold these outputs without spilling, and with enough threads left."""
        nest, outputs = self.nest, math.prod(registers.values())
        live = 2 * outputs + sum(math.prod(registers.get(i, 1) for i in node.free) for node in self.hoisted)
        threads = volume(nest.free) * max(volume(nest.reduced) // SHORT_SUM, 1) // outputs
        # The lane index must keep a full warp of threads, unless it is so short that one thread may hold all of it.
        room = all(n * (WARP if i == self.lane and i.extent > _SHORT else 1) <= i.extent for i, n in registers.items())
        small = outputs <= limit and live <= _LIVE_VALUES and self.work(registers) <= _GROUP_COST / 4
        return room and small and threads >= BUSY_THREADS

    def free_axes(self, registers: Mapping[Index, int], threads: int) -> list[Axis]:
        """Return the free axes of a block, with about `threads` threads at most.

        If the lane is a free index, it gets up to a warp first. More threads then go wherever they minimise the
        traffic.
        """
        axes = {index: Axis(index, 1, registers.get(index, 1)) for index in self.free}

        def grown(index: Index, factor: int) -> Axis:
            axis = axes[index]
            return replace(axis, threads=min(axis.threads * factor, index.extent // axis.registers))

        if self.lane in axes:
            axes[self.lane] = grown(self.lane, WARP)
        while 2 * math.prod(axis.threads for axis in axes.values()) <= threads:
            if not (options := [axis for index in self.preferred if (axis := grown(index, 2)) != axes[index]]):
                break
            best = min(options, key=lambda axis: self.traffic({a.index: a.span for a in (*axes.values(), axis)}))
            axes[best.index] = best
        return [self._balanced(axis) for axis in axes.values()]

    def _balanced(self, axis: Axis) -> Axis:
        """Return `axis`, with fewer threads if its boxes would together exceed the index's extent by 15% or more.

        The excess is wasted work, because the last box is moved back and repeats outputs of the box before.
        """
        if axis.boxes * axis.span < 1.15 * axis.index.extent:
            return axis
        return replace(axis, threads=-(-axis.index.extent // (axis.boxes * axis.registers)))

    def tiles(self, spans: Mapping[Index, int]) -> list[Tile]:
        """Return the tile that each load would have in a box with these spans."""
        return [tile_of(load, spans, self.binders, self.lane) for load in self.loads]

    def reduced_axes(self, free: list[Axis], threads: int, steps: int, innermost: int) -> list[Axis]:
        """Return the reduced axes for a chunk of about `steps` steps for each thread.

        The last axis is over the lane if that index is reduced, or else over a long index with a small stride. It is
        split among `threads` threads, and gets at most `innermost` of the steps. Of the other axes, short ones are
        unrolled, and the rest get the remaining steps.
        """
        if not self.reduced:
            return []
        last = max(reversed(self.reduced), key=lambda i: (i == self.lane, min(i.extent, _MIN_STEPS * threads)))
        cost = self.work({axis.index: axis.registers for axis in free})
        # Outputs along a wasteful index (see `_is_wasteful`) share most of their instructions, so they count as one
        # output towards the limit on unrolling.
        outputs = count_registers([axis for axis in free if not self._is_wasteful(axis.index)])
        # This many steps may be unrolled into one group.
        group = max(int(min(_GROUP_TERMS // outputs, _GROUP_COST // cost, 8 if outputs > 1 else 16)), 1)
        outer = {}
        for index in reversed(self.reduced):
            if index != last and index.extent <= min(_SHORT, group):
                outer[index] = Axis(index, registers=index.extent)
                group, steps = group // index.extent, steps // index.extent
        each = min(-(-last.extent // threads), innermost)
        size = _floor_power_of_two(min(group, each, steps))
        inner = Axis(last, threads, size, max(min(steps // size, -(-each // size)), 1))
        steps //= size * inner.passes
        for index in reversed(self.reduced):
            if index != last and index not in outer:
                outer[index] = Axis(index, passes=max(min(steps, index.extent), 1))
                steps //= outer[index].passes
        return [*(outer[index] for index in self.reduced if index != last), inner]

    def _reduction_threads(self, limit: int) -> int:
        """Return how many threads of a block split the reduction. The number is a power of two."""
        longest = self.lane if self.lane in self.reduced else max(self.reduced, key=lambda index: index.extent)
        least = min(WARP, _floor_power_of_two(longest.extent)) if longest == self.lane else 1
        return max(_floor_power_of_two(min(limit, longest.extent // _MIN_STEPS)), least)

    def useful_tiles(self, axes: list[Axis]) -> list[Tile]:
        """Return the tiles whose elements are read many times, or that make an uncoalesced load coalesced."""
        spans, threads = {axis.index: axis.span for axis in axes}, {axis.index: axis.threads for axis in axes}

        def pays(tile: Tile) -> bool:
            # The outputs of one thread reuse an element from a register, so only reuse among threads is counted.
            indices = tile.load.free
            reads = math.prod(i.extent if i in self.binders else spans[i] for i in indices)
            reads *= math.prod(count for index, count in threads.items() if index not in indices)
            # At a stride of 32 bytes or more, each thread of a warp reads a different 32-byte sector of memory. `WARP`
            # is used here only for its value.
            is_uncoalesced = stride_bytes(tile.load, self.lane) >= WARP and threads.get(self.lane, 1) > 1
            is_reused = bool(self.reduced or self.binders) and reads >= _MIN_REUSE * tile.elements
            return is_reused or (is_uncoalesced and tile.dims[-1].stride == 1 and tile.dims[-1].length >= _SHORT)

        return [tile for tile in self.tiles(spans) if offset_of(tile.load).terms and pays(tile)]

    def schedule(self, outputs: int, threads: int, steps: int) -> Schedule:
        """Return a schedule within three limits.

        `outputs` limits the outputs of a thread, `threads` the threads of a block along the free indices, and `steps` a
        thread's steps in one chunk.
        """
        threads = min(threads, THREADS // self._reduction_threads(WARP)) if self.lane in self.reduced else threads
        free = self.free_axes(self.registers(outputs), threads)
        may_split = self.reduced and self.nest.op != "smallest"
        reducers = self._reduction_threads(THREADS // math.prod(axis.threads for axis in free)) if may_split else 1
        chunks = [self.reduced_axes(free, reducers, steps, innermost) for innermost in (steps, _MIN_STEPS)]
        long_traffic, square_traffic = (self.traffic({a.index: a.span for a in free + chunk}) for chunk in chunks)
        # Of the two candidate shapes for a chunk, the first is long in its last axis, and the second is closer to a
        # square. The second has a shorter innermost loop, so it is chosen only if it more than halves the traffic.
        reduced = chunks[1] if 2 * square_traffic < long_traffic else chunks[0]
        plan = Schedule(self.lane, tuple(free), tuple(reduced), tuple(self.useful_tiles(free + reduced)))
        splits = min(BUSY_THREADS // (count_boxes(free) * plan.threads), plan.num_chunks // 2, max_splits(self.nest))
        return replace(plan, splits=max(splits, 1))


def max_splits(nest: LoopNest) -> int:
    """Return the most blocks that may split a reduction. Each part of a "smallest" has far more terms than it keeps."""
    return max(volume(nest.reduced) // (_TERMS_PER_KEPT * nest.term.size), 1) if nest.op == "smallest" else BUSY_THREADS


def _fits(tiles: Sequence[Tile]) -> bool:
    return sum(tile.nbytes for tile in tiles) <= MAX_TILE_BYTES


def choose_schedule(nest: LoopNest) -> Schedule:
    """Try schedules with smaller and smaller boxes, and return the first whose tiles fit in shared memory.

    If no box is small enough, return the schedule with the largest box, and keep as many of its tiles as fit, smallest
    first.
    """
    scheduler = _Scheduler(nest)
    outputs = {"logsumexp": 4, "smallest": 1}.get(nest.op, 16 if nest.reduced else 4)
    # A float32 sum uses float32 within a chunk and float64 across chunks, so short chunks limit its rounding error.
    steps = chunk_terms(nest.op, volume(nest.reduced))
    for max_outputs, threads in ((outputs, THREADS), (min(outputs, 2), THREADS), (1, THREADS), (1, WARP)):
        for divisor in (1, 2, 4) if threads > WARP else (4, 8, 16, 32):
            if _fits((plan := scheduler.schedule(max_outputs, threads, steps // divisor)).tiles):
                return plan
    plan = scheduler.schedule(outputs, THREADS, steps)
    tiles = sorted(plan.tiles, key=lambda tile: tile.nbytes)
    return replace(plan, tiles=tuple(tile for n, tile in enumerate(tiles) if _fits(tiles[: n + 1])))
