"""The code of a dense nest, in the loops that `schedule.py` lays out."""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

from densor.kernels.backends.codegen.emit import Emitter, Point, Position
from densor.kernels.backends.codegen.nest import Nest, offset_of
from densor.kernels.backends.codegen.reducers import Extreme, Simple, State, combine, combine_lanes
from densor.kernels.backends.cpu.chunks import Chunks
from densor.kernels.backends.cpu.logsumexp import TwoPasses
from densor.kernels.backends.cpu.schedule import Schedule, interleaved_loop, tasks_for
from densor.kernels.backends.cpu.stage import Stage, spread, task_number
from densor.kernels.ir.affine import Index, volume
from densor.kernels.ir.comprehension import ARG_OPS
from densor.kernels.ir.expr import SHORT_SUM, Node, wide_type
from densor.llvm import memory
from densor.llvm.builder import Builder
from densor.llvm.target import Target
from densor.llvm.values import Value, digits, share


class Gate(NamedTuple):
    """Work on a block of outputs is done only if `needed` holds for one of them."""

    needed: Node
    chunk: Index | None = None  # if given, this is asked for each chunk; otherwise a block is left wholly alone
    switch: Node | None = None  # false if nothing at all is needed


class Dense:
    """The operands' buffers come before `outputs`. If the reduction is split, the next one is scratch."""

    def __init__(self, nest: Nest, plan: Schedule, target: Target, outputs: range, gate: Gate | None = None) -> None:
        self.nest, self.plan, self.gate, self.builder = nest, plan, gate, Builder(target)
        self.emitter = Emitter(self.builder, nest, plan.vector, plan.lanes)
        self.buffers = [self.emitter.buffer(slot) for slot in range(outputs.stop + (plan.splits > 1))]
        self.outputs = self.buffers[outputs.start : outputs.stop]
        self.chunks = Chunks(self.emitter, nest, plan)
        self.reducer = self._reducer()
        self.count = math.prod(plan.blocks.values())
        self.part_bytes = 8 * plan.lanes
        self.block_bytes = self.count * len(self.reducer.start()) * self.part_bytes
        self.unit_bytes = plan.sweep * self.block_bytes

    def _reducer(self) -> Simple:
        op, dtype, plan = self.nest.op, self.nest.term.dtype, self.plan
        wide = wide_type(op, dtype, SHORT_SUM * plan.rounds)  # wide only if chunks are added up
        if op != "logsumexp":
            return (Extreme if op in ARG_OPS else Simple)(self.builder, op, dtype, wide, plan.lanes)
        trims = not (self.gate and self.gate.chunk)  # a gate has left little to trim
        return TwoPasses(self.builder, op, dtype, wide, plan.lanes, plan.chunk_steps, volume(self.nest.reduced), trims)

    @property
    def scratch_bytes(self) -> int:
        return self.plan.splits * self.plan.units * self.unit_bytes if self.plan.splits > 1 else 0

    def main_stage(self) -> Stage:
        builder, plan = self.builder, self.plan
        self.emitter.hoist(self.nest.term, [{}])
        switch = self.gate and self.gate.switch
        with (
            builder.when(self.emitter.value(switch, {})) if switch else nullcontext(),
            builder.loop(*share(task_number(builder), plan.tasks, plan.splits * plan.units)) as number,
        ):
            split, unit = digits(number, [plan.splits, plan.units])
            if plan.rounds == 1:
                self._single_round(unit)
            elif plan.splits > 1:
                self._rounds(unit, split, builder.element(self.buffers[-1], number * self.unit_bytes))
            else:
                self._rounds(unit, split, states := builder.array(self.unit_bytes))
                with self._sweep(unit) as (points, block), self._gated(points):
                    self._finish(points, self._load(states, block))
        return Stage(builder, plan.tasks)

    def merge_stage(self) -> Stage:
        """Merge the parts of a split reduction, in order."""
        builder, plan = self.builder, self.plan
        tasks = min(tasks_for(self.scratch_bytes / 4), plan.units)
        with (
            builder.loop(*share(task_number(builder), tasks, plan.units)) as unit,
            self._sweep(unit) as (points, block),
        ):
            first = builder.element(self.buffers[-1], unit * self.unit_bytes)
            with builder.loop(1, plan.splits) as split:
                other = builder.element(first, split * (plan.units * self.unit_bytes))
                pairs = zip(self._load(first, block), self._load(other, block), strict=True)
                self._store(first, block, [self.reducer.merge(pair, combine) for pair in pairs])
            self._finish(points, self._load(first, block))
        return Stage(builder, tasks)

    def _unit_points(self, unit: Value) -> tuple[list[Point], Value]:
        """A unit's block of the free indices other than the swept one, and its first step along that."""
        *loops, _ = self.plan.free
        *steps, sweep = digits(unit, [*(loop.steps for loop in loops), self.plan.sweeps])
        points: list[Point] = [{}]
        for loop, step in zip(loops, steps, strict=True):
            points = spread(points, loop, step)
        return self._ordered(points), sweep * self.plan.sweep

    def _ordered(self, points: list[Point]) -> list[Point]:
        """The longer side of the block goes slowest, so that only the values along the shorter one stay live."""
        sides = [loop.index for loop in sorted(self.plan.free, key=lambda loop: -loop.block) if loop.index in points[0]]
        return sorted(points, key=lambda point: [point[index].shift for index in sides])

    @contextmanager
    def _sweep(self, unit: Value, points: list[Point] | None = None) -> Iterator[tuple[list[Point], Value]]:
        """Each block of a unit's sweep: its points and its number."""
        own, first = self._unit_points(unit)
        swept = self.plan.free[-1]
        count = (swept.steps - first).intrinsic("smin", self.plan.sweep) if swept.steps % self.plan.sweep else None
        with self.builder.loop(0, count or self.plan.sweep) as block:
            yield self._ordered(spread(points or own, swept, first + block)), block

    def _gated(self, points: Sequence[Point], chunk: Value | None = None) -> AbstractContextManager:
        gate = self.gate
        if not gate or (gate.chunk and not chunk):
            return nullcontext()
        here = {gate.chunk: Position(chunk)} if gate.chunk and chunk else {}
        return self.builder.when(combine("or", [self.emitter.value(gate.needed, {**p, **here}) for p in points]).any())

    def _round(self, unit: Value, number: Value) -> tuple[list[Point], Value]:
        """Start a round: the points that all its blocks share, and its chunk."""
        points, _ = self._unit_points(unit)
        *steps, chunk = digits(number, [*(loop.steps for loop in self.plan.outer), self.plan.chunks])
        for loop, step in zip(self.plan.outer, steps, strict=True):
            points = spread(points, loop, step)
        self.emitter.hoist(self.nest.term, points)
        if self.plan.panel:
            self.chunks.save(self.plan.panel, points, chunk)
        return points, chunk

    def _single_round(self, unit: Value) -> None:
        shared, chunk = self._round(unit, self.builder.const(0))
        with self._sweep(unit, shared) as (points, _), self._gated(points):
            if self.plan.inner:
                terms = functools.partial(self.chunks.terms, points, chunk)
                self._finish(points, self.reducer.fold(self._starts, self.count, terms))
            else:
                self.emitter.share_loops(self.nest.term, points)
                self._write(points, [[self.emitter.value(self.nest.term, point)] for point in points])

    def _rounds(self, unit: Value, split: Value, states: Value) -> None:
        with self.builder.loop(0, self.plan.sweep) as block:
            self._store(states, block, self._starts())
        if self.plan.sweep == 1:
            with self._sweep(unit) as (points, _):
                self.emitter.hoist(self.nest.term, points)
        with self.builder.loop(*share(split, self.plan.splits, self.plan.rounds)) as number:
            shared, chunk = self._round(unit, number)
            with self._sweep(unit, shared) as (points, block), self._gated(points, chunk):
                terms = functools.partial(self.chunks.terms, points, chunk)
                self._store(states, block, self.reducer.fold(lambda: self._load(states, block), self.count, terms))

    def _starts(self) -> list[State]:
        return [self.reducer.start()] * self.count

    def _places(self, states: Value, block: Value) -> Iterator[Value]:
        start = self.builder.element(states, block * self.block_bytes)
        return (self.builder.element(start, offset) for offset in range(0, self.block_bytes, self.part_bytes))

    def _load(self, states: Value, block: Value) -> list[State]:
        places = self._places(states, block)
        return [[self.builder.load(next(places), part.dtype, part.lanes) for part in start] for start in self._starts()]

    def _store(self, states: Value, block: Value, values: Sequence[State]) -> None:
        for place, part in zip(self._places(states, block), (p for state in values for p in state), strict=True):
            self.builder.store(place, part)

    def _finish(self, points: Sequence[Point], states: list[State]) -> None:
        if self.plan.vector in self.nest.reduced:
            each = self.count // len(points)
            states = [self.reducer.merge(states[n : n + each], combine_lanes) for n in range(0, self.count, each)]
        self._write(points, [self.reducer.finish(state) for state in states])

    def _write(self, points: Sequence[Point], results: Sequence[Sequence[Value]]) -> None:
        plan, output = self.plan, self.nest.output
        stride = offset_of(output).coefficient(plan.vector)
        lanes, active = (plan.lanes, self.emitter.active) if stride else (1, 1)
        short = interleaved_loop(self.nest, plan)
        for n, base in enumerate(self.outputs):
            rows: dict[int, tuple[Value, list[Value]]] = {}
            for point, result in zip(points, results, strict=True):
                address, value = self.emitter.address(output, point, base), result[n].spread(lanes)
                if short:
                    rows.setdefault(point[plan.vector].shift, (address, []))[1].append(value)
                else:
                    memory.store_strided(self.builder, address, value, stride, active)
            for address, values in rows.values():
                memory.store_interleaved(self.builder, address, values)
