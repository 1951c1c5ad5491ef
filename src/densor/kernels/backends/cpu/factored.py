"""The code of a factored reduction: a matrix product with a power-of-two shift for each tile of each row and column.

A side is packed as `factor * exp(exponent) / 2^shift`. An output's unit U is the greatest sum of its two shifts over
the tiles, and each tile's partial sum is scaled to that unit. Powers of two round nothing, so all that can go wrong is
underflow, of at most 2^-reach of the unit for each term. An output that is far enough above that is certified. Any
other, and any that meets NaN or a huge exponent, is marked, and the exact code then computes it.
"""

import math
from collections.abc import Sequence

import numpy as np

from densor.kernels.backends.codegen.emit import Emitter, Point, Position
from densor.kernels.backends.codegen.nest import Nest, load_at, offset_of
from densor.kernels.backends.codegen.ops import OPS
from densor.kernels.backends.cpu.dense import Gate
from densor.kernels.backends.cpu.factoring import Factoring, Part, Side
from densor.kernels.backends.cpu.schedule import tasks_for
from densor.kernels.backends.cpu.stage import Stage, spread, task_number
from densor.kernels.ir import expr
from densor.kernels.ir.affine import Affine, volume
from densor.llvm import memory, vector_math
from densor.llvm.builder import BYTE, Builder
from densor.llvm.target import Target
from densor.llvm.values import Value, digits, share

# Shifts are whole floats. Beyond _LIMIT, the exact code's rounding of a term would differ too much from ours for a
# function and its derivative to take different paths.
_LIMIT = 1 << 14
_FLOOR = -3 * _LIMIT  # a lower exponent is raised to this, which keeps shifts upper bounds
_EMPTY, _SPOILED = -(1 << 20), 1 << 23  # the shift of a tile with only zeros, and of one that cannot be used
_LINE = 64
_TRIES = 2  # a unit whose first blocks all fail leaves the rest to the exact code


def marks_bytes(nest: Nest) -> int:
    """One for each output, and then one for whether any is marked."""
    return (nest.output.size // _LINE + 1) * _LINE


def gate(nest: Nest, slot: int) -> Gate:
    size = nest.output.size
    each, some = (load_at(slot, size + 1, expr.BOOL, offset) for offset in (offset_of(nest.output), Affine.of(size)))
    return Gate(each, switch=some)


class Factored:
    """The buffers are the operands, the outputs, the marks, and the packed blocks of the small side."""

    def __init__(self, nest: Nest, plan: Factoring, target: Target, num_operands: int, num_outputs: int) -> None:
        self.nest, self.plan, self.builder = nest, plan, Builder(target)
        self.dtype, self.lanes = nest.term.dtype, plan.columns.lead.lanes
        self.emitter = Emitter(self.builder, nest, plan.columns.lead.index, self.lanes)
        *buffers, self.marks, self.shared = map(self.emitter.buffer, range(num_operands + num_outputs + 2))
        self.outputs, self.gate = buffers[num_operands:], gate(nest, num_operands + num_outputs)
        self.small, self.large = plan.small_and_large
        self.height = min(target.registers // 4, plan.rows.lead.span)
        info = np.finfo(self.dtype)
        # The two sides and the scale each sit this many bits above 1, which keeps them further from underflow.
        self.lift = (info.maxexp - 19) // 3
        reach = self.lift - info.minexp
        self.least = 2.0 ** (3 * self.lift - reach + info.nmant + 4 + plan.reduced.extent.bit_length())

    def pack_stage(self) -> Stage:
        """Pack the small side, and clear the marks."""
        builder, plan = self.builder, self.plan
        blocks, lines = volume(plan.batch) * self.small.blocks, marks_bytes(self.nest) // _LINE
        tasks, task = tasks_for(plan.shared_bytes + 4 * lines), task_number(builder)
        with builder.loop(*share(task, tasks, lines)) as line:
            builder.store(builder.element(self.marks, line * _LINE), builder.const(0, BYTE).spread(_LINE))
        with builder.loop(*share(task, tasks, blocks)) as number:
            batch, block = digits(number, [volume(plan.batch), self.small.blocks])
            self._pack(self.small, self._corner(self._batch(batch), self.small, block), self._shared_block(number))
        return Stage(builder, tasks)

    def main_stage(self) -> Stage:
        builder, plan, count = self.builder, self.plan, self.small.blocks
        units = volume(plan.batch) * self.large.blocks
        tasks = min(tasks_for(volume(self.nest.indices) / self.lanes), units)
        own = builder.array(plan.block_bytes(self.large))
        with builder.loop(*share(task_number(builder), tasks, units)) as unit:
            batch, block = digits(unit, [volume(plan.batch), self.large.blocks])
            corner = self._corner(self._batch(batch), self.large, block)
            self._pack(self.large, corner, own)
            failures = builder.variable(builder.const(0))
            with builder.loop(0, count) as turn:
                block = (turn + count // 2) % count  # the middle is more typical than an end
                point, other = self._corner(corner, self.small, block), self._shared_block(batch * count + block)
                hopeless = (turn >= _TRIES) & failures.get().eq(turn)
                failed = self._block(point, *((own, other) if self.large is plan.rows else (other, own)), hopeless)
                failures.set(failures.get() + failed.to(expr.I64))
        return Stage(builder, tasks)

    def _batch(self, number: Value) -> Point:
        values = digits(number, [index.extent for index in self.plan.batch])
        return dict(zip(self.plan.batch, map(Position, values), strict=True))

    def _corner(self, point: Point, side: Side, block: Value) -> Point:
        *values, step = digits(block, [*(index.extent for index in side.others), side.lead.steps])
        return spread([{**point, **dict(zip(side.others, map(Position, values), strict=True))}], side.lead, step)[0]

    def _shared_block(self, number: Value) -> Value:
        return self.builder.element(self.shared, number * self.plan.block_bytes(self.small))

    def _place(self, block: Value, side: Side, tile: Value, step: Value | int, offset: Value | int) -> Value:
        """Of a packed value, or with `step` at the tile's length, of a shift."""
        builder, span = self.builder, side.lead.span
        start = builder.element(
            builder.element(block, offset, self.dtype), tile * ((self.plan.tile + 1) * span), self.dtype
        )
        return builder.element(start, step * span, self.dtype)

    def _parts(self, emitter: Emitter, part: Part, point: Point) -> list[Value]:
        """x, m and e with the value exp(x) m 2^e, where x is -inf for 0 and NaN for a factor that is not finite."""
        x, rest = emitter.value(part.exponent, point), []
        if part.factor:
            factor = emitter.value(part.factor, point)
            fraction, e = vector_math.near_one(abs(factor))
            vanishes = factor.eq(0) if self.plan.forgiving else factor.eq(0) & (x < math.inf)
            x = vanishes.select(x.like(-math.inf), x + (factor - factor))
            rest = [(fraction + 1).intrinsic("copysign", factor), e]
        x = x if part.guard is expr.TRUE else emitter.value(part.guard, point).select(x, -math.inf)
        return [value.spread(self.lanes) for value in (x, *rest)]

    def _pack(self, side: Side, corner: Point, block: Value) -> None:
        builder, plan, lanes = self.builder, self.plan, self.lanes
        lead, last = side.lead.index, plan.reduced.extent - 1
        emitter, count = Emitter(builder, self.nest, lead, lanes), 3 if side.part.factor else 1
        held = [builder.array(plan.tile * lanes * self.dtype.itemsize) for _ in range(count)]
        with builder.loop(0, plan.tiles * side.lead.block) as number:
            tile, vector = digits(number, [plan.tiles, side.lead.block])
            top = builder.variable(builder.const(-math.inf, self.dtype).spread(lanes))
            with builder.loop(0, plan.tile) as step:
                at = tile * plan.tile + step
                inside = {
                    lead: Position(corner[lead].base + vector * lanes),
                    plan.reduced: Position(at.intrinsic("smin", last)),
                }
                x, *rest = self._parts(emitter, side.part, {**corner, **inside})
                x = (at <= last).select(x, -math.inf) if plan.reduced.extent % plan.tile else x
                top.set(OPS["max"].emit(top.get(), _bits(x, rest)))
                for array, value in zip(held, (x, *rest), strict=True):
                    builder.store(builder.element(array, step * lanes, self.dtype), value)
            shift, tagged = _shift(top.get())
            builder.store(self._place(block, side, tile, plan.tile, vector * lanes), tagged)
            with builder.loop(0, plan.tile) as step:
                x, *rest = (builder.load(builder.element(a, step * lanes, self.dtype), self.dtype, lanes) for a in held)
                m, e = _mantissa_and_exponent(x, rest)
                value = m * vector_math.two_to(e - (shift - self.lift))
                builder.store(self._place(block, side, tile, step, vector * lanes), value)

    def _block(self, corner: Point, rows: Value, columns: Value, hopeless: Value) -> Value:
        """Compute or mark the outputs of one block of each side, and say whether any was marked."""
        builder, row, column = self.builder, self.plan.rows.lead, self.plan.columns.lead
        failed = builder.variable(hopeless)
        with builder.loop(0, row.span // self.height) as number:
            first = number * self.height
            points = [
                {
                    **corner,
                    row.index: Position(corner[row.index].base + first, r),
                    column.index: Position(corner[column.index].base, c * self.lanes),
                }
                for r in range(self.height)
                for c in range(column.block)
            ]
            bad = builder.variable(hopeless)
            with builder.when(~hopeless):
                units, totals = self._product(builder.element(rows, first, self.dtype), columns)
                bad.set(self._finish(points, units, totals))
            with builder.when(bad.get()):
                self._mark(points)
            failed.set(failed.get() | bad.get())
        return failed.get()

    def _pairs(self, rows: Value, columns: Value, tile: Value, step: Value | int) -> list[tuple[Value, Value]]:
        builder, plan = self.builder, self.plan
        across = [
            builder.load(self._place(columns, plan.columns, tile, step, c * self.lanes), self.dtype, self.lanes)
            for c in range(plan.columns.lead.block)
        ]
        down = [builder.load(self._place(rows, plan.rows, tile, step, r), self.dtype) for r in range(self.height)]
        return [(a, b) for a in down for b in across]

    def _product(self, rows: Value, columns: Value) -> tuple[list[Value], list[Value]]:
        """For each output of a register block, its unit and its sum in that unit."""
        builder, plan, count = self.builder, self.plan, self.height * self.plan.columns.lead.block
        zero = builder.const(0, self.dtype).spread(self.lanes)
        tops = [builder.variable(zero - math.inf) for _ in range(count)]
        with builder.loop(0, plan.tiles) as tile:
            for top, (a, b) in zip(tops, self._pairs(rows, columns, tile, plan.tile), strict=True):
                top.set(top.get().at_least(a + b))
        units, totals = [top.get() for top in tops], [builder.variable(zero) for _ in range(count)]
        scales = [vector_math.powers_from(unit - self.lift) for unit in units]
        with builder.loop(0, plan.tiles) as tile:
            sums = [builder.variable(zero) for _ in range(count)]
            with builder.loop(0, plan.tile // 2) as pair:  # written out in full, LLVM would reorder it and spill
                spans = (self.plan.rows.lead.span, self.plan.columns.lead.span)
                here = [
                    builder.element(x, pair * (2 * n), self.dtype) for x, n in zip((rows, columns), spans, strict=True)
                ]
                for step in (0, 1):
                    for partial, (a, b) in zip(sums, self._pairs(here[0], here[1], tile, step), strict=True):
                        partial.set(a.fma(b, partial.get()))
            shifts = self._pairs(rows, columns, tile, plan.tile)
            for total, partial, scale, (a, b) in zip(totals, sums, scales, shifts, strict=True):
                total.set(partial.get().fma(scale(a + b), total.get()))
        return units, [total.get() for total in totals]

    def _finish(self, points: Sequence[Point], units: Sequence[Value], totals: Sequence[Value]) -> Value:
        """Store the results, and say whether any is not certified."""
        good = self.builder.const(True, expr.BOOL)
        stride = offset_of(self.nest.output).coefficient(self.emitter.vector)
        for point, unit, total in zip(points, units, totals, strict=True):
            certified = (abs(total) >= self.least) & (abs(unit) < 1.5 * _LIMIT)
            finish = self._logarithm if self.nest.op == "logsumexp" else self._sum
            results, fine = finish(point, unit, total, certified)
            good &= fine
            for base, result in zip(self.outputs, results, strict=False):
                address = self.emitter.address(self.nest.output, point, base)
                memory.store_strided(self.builder, address, result, stride, self.lanes)
        return (~good).any()

    def _logarithm(self, point: Point, unit: Value, total: Value, certified: Value) -> tuple[list[Value], Value]:
        out, error = vector_math.scaled_log(total, unit - 3 * self.lift)
        empty = unit < _EMPTY / 2
        results = [empty.select(out.like(-math.inf), out)]
        if len(self.outputs) > 1:  # exp(error), which is under 2e-3, or 1e-11 in float64
            results.append(empty.select(out.like(0), error.fma(error.fma(0.5, 1), 1)))
        return results, certified | empty

    def _sum(self, point: Point, unit: Value, total: Value, certified: Value) -> tuple[list[Value], Value]:
        info, (fraction, e) = np.finfo(self.dtype), vector_math.near_one(abs(total))
        value, usable = (fraction + 1).intrinsic("copysign", total), unit < 4 * _LIMIT
        if self.plan.rest:
            x, *rest = self._parts(self.emitter, self.plan.rest, point)
            m, more = _mantissa_and_exponent(x, rest)
            certified &= more > -2 * _LIMIT
            value, unit, usable = value * m, unit + more, usable & (_bits(x, rest) < _LIMIT)
        power = unit + (e - 3 * self.lift)
        vanishes = unit < info.minexp - 8 - self.plan.reduced.extent.bit_length()
        result = vanishes.select(value.like(0), value * vector_math.two_to(power))
        return [result], usable & (vanishes | (certified & (power < info.maxexp - 3)))

    def _mark(self, points: Sequence[Point]) -> None:
        builder, (needed, _, switch) = self.builder, self.gate
        one, stride = builder.const(1, BYTE), offset_of(needed).coefficient(self.emitter.vector)
        for point in points:
            address = self.emitter.address(needed, point, self.marks)
            memory.store_strided(builder, address, one.spread(self.lanes), stride, self.lanes)
        assert switch is not None
        # Written only once, so that the threads do not fight over its cache line.
        with builder.when(~builder.load(address := self.emitter.address(switch, {}, self.marks), expr.BOOL)):
            builder.store(address, one)


def _bits(x: Value, rest: Sequence[Value]) -> Value:
    """About the base-2 logarithm of a value's size, from its `_parts`."""
    return x.fma(1 / math.log(2), rest[1]) if rest else x * (1 / math.log(2))


def _mantissa_and_exponent(x: Value, rest: Sequence[Value]) -> tuple[Value, Value]:
    m, n = vector_math.exp_apart(x.at_least(_FLOOR * math.log(2)))
    return (m * rest[0], n + rest[1]) if rest else (m, n)


def _shift(top: Value) -> tuple[Value, Value]:
    """A tile's shift from its greatest `_bits`, and the same with the two special values."""
    shift = top.at_least(_FLOOR + 1100).intrinsic("ceil")  # above any exponent that was raised, with any factor
    return shift, top.eq(-math.inf).select(top.like(_EMPTY), (top <= _LIMIT).select(shift, _SPOILED))
