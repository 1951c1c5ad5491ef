"""The choice of a schedule, by rules on strides and sizes. The figures suit a card of about 130 multiprocessors."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from densor.kernels.backends.codegen.emit import operands
from densor.kernels.backends.codegen.nest import NO_INDEX, Nest, by_stride, offset_of, stride_bytes
from densor.kernels.backends.codegen.ops import OPS
from densor.kernels.backends.cuda.schedule import Axis, Schedule, count_boxes, count_registers
from densor.kernels.backends.cuda.tiles import Tile, tile_of
from densor.kernels.ir.affine import Index, volume
from densor.kernels.ir.expr import LONG_SUM, SHORT_SUM, Node
from densor.kernels.ir.graph import postorder

WARP, THREADS = 32, 128
BUSY_THREADS = 1 << 17  # so many keep the whole card at work
SHARED_BYTES = 40 << 10  # for tiles. With what merging takes, a block stays under the 48 KiB that every card gives
_SHORT = 4  # an axis this short may be held whole in registers
_GROUP_TERMS, _GROUP_COST = 32, 1200  # limits for what is written out in the innermost loop
_LIVE_VALUES = 64  # that a thread keeps through its loops, accumulators included
_LEAST_REUSE = 4  # how often a block must read each element for a tile to pay
_LEAST_STEPS = 8  # terms for each output of a thread, below which dividing a reduction does not pay
_MAX_TILES, _SEARCHED_NODES = 24, 1500


def _cost(node: Node) -> float:
    return OPS[node.op].cost if node.op in OPS else 2 * (node.op == "load") + (node.op == "nonneg")


def _floor_power(count: float) -> int:
    return 1 << max(int(count).bit_length() - 1, 0)


class _Choice:
    def __init__(self, nest: Nest) -> None:
        self.nest, self.terms = nest, volume(nest.indices)
        self.binders = frozenset(index for node in nest.nodes if node.op == "reduce" for index in node.indices)
        self.free, self.reduced = by_stride(nest, nest.free), by_stride(nest, nest.reduced)
        # What is computed once for each output need not be quick.
        outside = frozenset(nest.free).difference(self.binders)
        roots = postorder([nest.term], lambda node: () if nest.reduced and node.free <= outside else operands(node))
        self.hoisted = [node for node in roots if nest.reduced and node.free <= outside and node.op != "const"]
        self.repeated = [node for node in roots if not (nest.reduced and node.free <= outside)]
        self.loads = [node for node in self.repeated if node.op == "load" and node.args[1].equals(0)][:_MAX_TILES]

    @cached_property
    def lane(self) -> Index:
        """The index that runs along memory: in the largest array that is read about once, or else in the output."""
        nest = self.nest
        streams = [load for load in nest.loads if _LEAST_REUSE * min(load.size, volume(load.free)) > self.terms]
        largest = sorted(streams, key=lambda load: -load.size)[: bool(nest.reduced)]
        for access in [*largest, nest.output, *streams]:
            if along := [index for index in nest.indices if 0 < stride_bytes(access, index) < math.inf]:
                return min(along, key=lambda index: (not largest and self._repeats(index), stride_bytes(access, index)))
        return (self.free or self.reduced or [NO_INDEX])[-1]

    def _repeats(self, index: Index) -> bool:
        """Whether threads along `index` would mostly compute the same, as for the coordinates of a gradient."""
        alike = sum(self._work(node) for node in self.repeated if index not in node.free and node.op != "load")
        return volume(self.reduced) >= WARP and 2 * alike > sum(map(self._work, self.repeated))

    def _work(self, node: Node) -> float:
        return _cost(node) * volume(node.free.difference(self.nest.indices))

    @cached_property
    def nearest(self) -> list[Index]:
        """The free indices in the order that wins a tie."""
        return sorted(self.free, key=lambda index: index == self.lane)[::-1]

    def work(self, registers: Mapping[Index, int], cost: Callable[[Node], float] = _cost) -> float:
        """The instructions for one step of all of a thread's outputs. By default a nested loop counts once."""
        counts = (cost(node) * math.prod(registers.get(index, 1) for index in node.free) for node in self.repeated)
        return sum(counts) + (4 if self.nest.op == "logsumexp" else 1) * math.prod(registers.values())

    def traffic(self, spans: Mapping[Index, int]) -> float:
        """The bytes that a box brings from memory for each term. An index that is not given has a usual span."""
        usual = {index: min(index.extent, SHORT_SUM) if index in self.reduced else 1 for index in self.nest.indices}
        spans = usual | dict(spans)
        return sum(tile.traffic for tile in self.tiles(spans)) / math.prod(spans.values())

    def registers(self, most: int) -> dict[Index, int]:
        """Give a thread more outputs, along the index where they share most, while registers and threads last."""
        chosen: dict[Index, int] = {}

        def price(trial: dict[Index, int]) -> tuple[float, float]:
            warp = {self.lane: min(WARP * trial.get(self.lane, 1), self.lane.extent)}
            return self.work(trial, self._work) / math.prod(trial.values()), self.traffic(trial | warp)

        while len(self.repeated) < _SEARCHED_NODES:
            trials = [{**chosen, i: n} for i in self.nearest for n in (i.extent, 2 * chosen.get(i, 1))]
            if not (trials := [trial for trial in trials if trial != chosen and self._affords(trial, most)]):
                break
            chosen = min(trials, key=price)
        return chosen

    def _affords(self, registers: Mapping[Index, int], most: int) -> bool:
        nest, outputs = self.nest, math.prod(registers.values())
        live = 2 * outputs + sum(math.prod(registers.get(i, 1) for i in node.free) for node in self.hoisted)
        threads = volume(nest.free) * max(volume(nest.reduced) // SHORT_SUM, 1) // outputs
        # The lane keeps a whole warp, unless a thread holds all of it.
        room = all(n * (WARP if i == self.lane and i.extent > _SHORT else 1) <= i.extent for i, n in registers.items())
        small = outputs <= most and live <= _LIVE_VALUES and self.work(registers) <= _GROUP_COST / 4
        return room and small and threads >= BUSY_THREADS

    def free_axes(self, registers: Mapping[Index, int], threads: int) -> list[Axis]:
        """A warp along the lane, and the other threads where the box then has the least traffic."""
        axes = {index: Axis(index, 1, registers.get(index, 1)) for index in self.free}

        def grown(index: Index, factor: int) -> Axis:
            return replace(
                axes[index], threads=min(axes[index].threads * factor, index.extent // axes[index].registers)
            )

        if self.lane in axes:
            axes[self.lane] = grown(self.lane, WARP)
        while 2 * math.prod(axis.threads for axis in axes.values()) <= threads:
            if not (trials := [axis for index in self.nearest if (axis := grown(index, 2)) != axes[index]]):
                break
            best = min(trials, key=lambda axis: self.traffic({a.index: a.span for a in (*axes.values(), axis)}))
            axes[best.index] = best
        return [self._evened(axis) for axis in axes.values()]

    def _evened(self, axis: Axis) -> Axis:
        """Fewer threads, if the last box would repeat much of the one before."""
        if axis.boxes * axis.span < 1.15 * axis.index.extent:
            return axis
        return replace(axis, threads=-(-axis.index.extent // (axis.boxes * axis.registers)))

    def tiles(self, spans: Mapping[Index, int]) -> list[Tile]:
        return [tile_of(load, spans, self.binders, self.lane) for load in self.loads]

    def reduced_axes(self, free: list[Axis], threads: int, steps: int, innermost: int) -> list[Axis]:
        """A round of `steps` steps. At most `innermost` are along the index that is divided, or near and long."""
        if not self.reduced:
            return []
        last = max(
            reversed(self.reduced), key=lambda index: (index == self.lane, min(index.extent, _LEAST_STEPS * threads))
        )
        cost, outputs = self.work({axis.index: axis.registers for axis in free}), count_registers(free)
        group = max(int(min(_GROUP_TERMS // outputs, _GROUP_COST // cost, 8 if outputs > 1 else 16)), 1)
        outer = {}
        for index in reversed(self.reduced):
            if index != last and index.extent <= min(_SHORT, group):
                outer[index], group, steps = Axis(index, 1, index.extent), group // index.extent, steps // index.extent
        each = min(-(-last.extent // threads), innermost)
        size = _floor_power(min(group, each, steps))
        inner = Axis(last, threads, size, max(min(steps // size, -(-each // size)), 1))
        steps //= size * inner.passes
        for index in reversed(self.reduced):
            if index != last and index not in outer:
                outer[index] = Axis(index, passes=max(min(steps, index.extent), 1))
                steps //= outer[index].passes
        return [*(outer[index] for index in self.reduced if index != last), inner]

    def _dividing(self, most: int) -> int:
        """How many threads divide the reduction, a power of two."""
        longest = self.lane if self.lane in self.reduced else max(self.reduced, key=lambda index: index.extent)
        least = min(WARP, _floor_power(longest.extent)) if longest == self.lane else 1
        return max(_floor_power(min(most, longest.extent // _LEAST_STEPS)), least)

    def worthwhile(self, axes: list[Axis]) -> list[Tile]:
        """The tiles whose elements several threads read, or that the lane would read across rows."""
        spans, threads = {axis.index: axis.span for axis in axes}, {axis.index: axis.threads for axis in axes}

        def pays(tile: Tile) -> bool:
            # What one thread reads again and again, it has in a register.
            own = tile.load.free
            reads = math.prod(i.extent if i in self.binders else spans[i] for i in own)
            reads *= math.prod(count for index, count in threads.items() if index not in own)
            across = (
                stride_bytes(tile.load, self.lane) >= WARP and tile.sides[-1].stride == 1 and threads[self.lane] > 1
            )
            shared = bool(self.reduced or self.binders) and reads >= _LEAST_REUSE * tile.elements
            return shared or (across and tile.sides[-1].length >= _SHORT)

        return [tile for tile in self.tiles(spans) if offset_of(tile.load).terms and pays(tile)]

    def schedule(self, outputs: int, threads: int, steps: int) -> Schedule:
        """With at most so many outputs for a thread, threads over the free indices, and steps in a round."""
        threads = min(threads, THREADS // self._dividing(WARP)) if self.lane in self.reduced else threads
        free = self.free_axes(self.registers(outputs), threads)
        dividing = self._dividing(THREADS // math.prod(axis.threads for axis in free)) if self.reduced else 1
        rounds = [self.reduced_axes(free, dividing, steps, innermost) for innermost in (steps, _LEAST_STEPS)]
        # A squarer round must save much, since its loops are shorter.
        long, square = (self.traffic({axis.index: axis.span for axis in free + each}) for each in rounds)
        reduced = rounds[2 * square < long]
        plan = Schedule(self.lane, tuple(free), tuple(reduced), tuple(self.worthwhile(free + reduced)))
        return replace(plan, splits=max(min(BUSY_THREADS // (count_boxes(free) * plan.threads), plan.rounds // 2), 1))


def _fits(tiles: Sequence[Tile]) -> bool:
    return sum(tile.nbytes for tile in tiles) <= SHARED_BYTES


def choose_schedule(nest: Nest) -> Schedule:
    """The largest box whose tiles fit in shared memory, or else the largest box with the tiles that do."""
    choice = _Choice(nest)
    outputs = 4 if nest.op == "logsumexp" or not nest.reduced else 16
    steps = SHORT_SUM // 2 if nest.op == "sum" and volume(nest.reduced) >= LONG_SUM else SHORT_SUM
    for box in ((outputs, THREADS), (2, THREADS), (1, THREADS), (1, WARP)):
        for fewer in (1, 2, 4) if box[1] > WARP else (4, 8, 16, 32):
            if _fits((plan := choice.schedule(*box, steps // fewer)).tiles):
                return plan
    plan = choice.schedule(outputs, THREADS, steps)
    tiles = sorted(plan.tiles, key=lambda tile: tile.nbytes)
    return replace(plan, tiles=tuple(tile for n, tile in enumerate(tiles) if _fits(tiles[: n + 1])))
