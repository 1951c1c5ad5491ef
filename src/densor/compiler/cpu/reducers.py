"""Each reduction as a state in vector registers: how it takes a chunk of terms, merges and finishes."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from densor.compiler.cpu import functions
from densor.compiler.cpu.builder import Builder
from densor.compiler.cpu.ops import OPS
from densor.compiler.cpu.schedule import TRIMMED_STEPS
from densor.compiler.cpu.values import Value
from densor.compiler.ir import expr

State = list[Value]
Combine = Callable[[str, Sequence[Value]], Value]  # folds values, and perhaps their lanes, by a binary operation

# A logsumexp keeps its shift until a term exceeds it by this much. Each rescaling of the sum then shrinks
# the error of the earlier ones, where a rescaling for every new maximum would let errors pile up.
_SLACK = 0.25


class Step(Protocol):
    """The terms of one iteration, by their number in the register block."""

    def term(self, n: int) -> Value: ...

    def position(self, n: int) -> Value: ...

    def fold(self, op: str, total: Value, n: int) -> Value: ...


Chunk = Callable[[Callable[[Step], None]], None]  # emits the loops over a chunk, around a body


def combine(op: str, values: Sequence[Value]) -> Value:
    return functools.reduce(OPS[op].emit, values)


def combine_lanes(op: str, values: Sequence[Value]) -> Value:
    total = combine(op, values)
    while (half := total.lanes // 2) > 1:
        total = combine(op, [total.shuffle(list(range(start, start + half))) for start in (0, half)])
    return combine(op, [total.lane(lane) for lane in range(total.lanes)])


@dataclass
class Simple:
    """A sum, product, max or min. A chunk is folded in the terms' type, and chunks in the `wide` one."""

    builder: Builder
    op: str
    dtype: np.dtype
    wide: np.dtype
    lanes: int
    chunk: int  # the most steps in one
    num_terms: int
    trims: bool = True

    def _filled(self, op: str, dtype: np.dtype) -> Value:
        return self.builder.const(expr.identity(op, dtype).attr, dtype).spread(self.lanes)

    def start(self) -> State:
        return [self._filled(self.op, self.wide)]

    def fold(self, states: Callable[[], list[State]], count: int, chunk: Chunk) -> list[State]:
        """The `count` states that `states()` loads, after a chunk of terms for each."""
        totals = [self.builder.variable(self._filled(self.op, self.dtype)) for _ in range(count)]

        def body(step: Step) -> None:
            for n, total in enumerate(totals):
                total.set(step.fold(self.op, total.get(), n))

        chunk(body)
        pairs = zip(states(), totals, strict=True)
        return [self.merge([state, [total.get().to(self.wide)]], combine) for state, total in pairs]

    def merge(self, states: Sequence[State], fold: Combine) -> State:
        return [fold(expr.COMBINE[self.op], [state[0] for state in states])]

    def finish(self, state: State) -> list[Value]:
        return [state[0].to(self.dtype)]


class _Saved:
    """The terms of a chunk, on the stack."""

    def __init__(self, reducer: Simple, count: int) -> None:
        self.builder, self.dtype, self.lanes, self.count = reducer.builder, reducer.dtype, reducer.lanes, count
        self.memory = self.builder.array(reducer.chunk * count * self.lanes * self.dtype.itemsize)
        self.steps = self.builder.variable(self.builder.const(0))

    def _place(self, step: Value, n: int) -> Value:
        row = self.builder.element(self.memory, step * (self.count * self.lanes), self.dtype)
        return self.builder.element(row, n * self.lanes, self.dtype)

    def append(self, terms: Sequence[Value]) -> None:
        step = self.steps.get()
        for n, term in enumerate(terms):
            self.builder.store(self._place(step, n), term.spread(self.lanes))
        self.steps.set(step + 1)

    def term(self, step: Value, n: int) -> Value:
        return self.builder.load(self._place(step, n), self.dtype, self.lanes)


class LogSumExp(Simple):
    """The state is a shift near the greatest term, and the sum of exp(term - shift).

    A chunk's terms are computed once: a first loop saves them and finds their maximum, and a second one
    adds up their weights. A NaN need not win the maximum, since its weight spoils the sum.
    """

    def start(self) -> State:
        return [self._filled("max", self.dtype), self._filled("sum", self.wide)]

    def fold(self, states: Callable[[], list[State]], count: int, chunk: Chunk) -> list[State]:
        saved = _Saved(self, count)
        tops = [self.builder.variable(self._filled("max", self.dtype)) for _ in range(count)]

        def body(step: Step) -> None:
            saved.append([step.term(n) for n in range(count)])
            for n, top in enumerate(tops):
                top.set(top.get().at_least(step.term(n)))

        chunk(body)
        old = states()
        shifts = [(top.get() > s[0] + _SLACK).select(top.get(), s[0]) for s, top in zip(old, tops, strict=True)]
        totals = self._weights(saved, shifts)
        return [[m, self._rescaled(s, m) + t.to(self.wide)] for s, m, t in zip(old, shifts, totals, strict=True)]

    def _weights(self, saved: _Saved, shifts: list[Value]) -> list[Value]:
        builder, info = self.builder, np.finfo(self.dtype)
        finite = [shift.at_least(float(info.min)) for shift in shifts]
        # Weights under 2^-bits are together a small part of one rounding of the sum. They count as exactly 0,
        # so it makes no difference to the result which of them are skipped.
        bits = info.nmant + 6 + self.num_terms.bit_length()
        floors = [shift - bits * math.log(2) for shift in finite]

        def matters(step: Value) -> Value:
            return combine("or", [saved.term(step, n).compare("uge", floor) for n, floor in enumerate(floors)]).any()

        bounds = builder.const(0), saved.steps.get()
        totals = [builder.variable(self._filled("sum", self.dtype)) for _ in shifts]
        with builder.loop(
            *builder.trimmed(*bounds, matters) if self.trims and self.chunk >= TRIMMED_STEPS else bounds
        ) as step:
            for n, total in enumerate(totals):
                fraction, power = functions.weight_factors(saved.term(step, n) - finite[n], keep_nan=True, bits=bits)
                total.set(fraction.fma(power, total.get()))
        scale = functions.weight_scale(shifts[0], bits)
        return [
            builder.unless_rarely(
                shift.eq(math.inf), total.get() * scale, functools.partial(self._beside_infinity, saved, n)
            )
            for n, (shift, total) in enumerate(zip(shifts, totals, strict=True))
        ]

    def _beside_infinity(self, saved: _Saved, n: int) -> Value:
        """inf - inf has made the sum NaN, but only a NaN among the terms may do that."""
        total = self.builder.variable(self._filled("prod", self.dtype))
        with self.builder.loop(0, saved.steps.get()) as step:
            term = saved.term(step, n)
            total.set(term.is_nan().select(term, total.get()))
        return total.get()

    def _rescaled(self, state: State, shift: Value) -> Value:
        if state == self.start():
            return state[1]
        gap = state[0].eq(shift).select(shift.like(0), state[0] - shift)
        return state[1] * functions.weight(gap).to(self.wide)

    def merge(self, states: Sequence[State], fold: Combine) -> State:
        shift = fold("at_least", [state[0] for state in states])
        return [shift, fold("add", [self._rescaled(state, shift) for state in states])]

    def finish(self, state: State) -> list[Value]:
        shift, log_sum = state[0], functions.log(state[1].to(self.dtype))
        out = shift + log_sum
        return [out, out.eq(-math.inf).select(out.like(0), functions.weight((out - shift) - log_sum, keep_nan=True))]


class Position(Simple):
    """argmin or argmax. The state is the extreme, and the first position that has it."""

    def start(self) -> State:
        return [self._filled(self.op, self.dtype), self._filled("sum", expr.I32)]

    def _beats(self, term: Value, best: Value) -> Value:
        low, high = (term, best) if self.op == "argmin" else (best, term)
        return low.compare("ult", high) & ~best.is_nan() if self.dtype.kind == "f" else low < high

    def fold(self, states: Callable[[], list[State]], count: int, chunk: Chunk) -> list[State]:
        variables = [[self.builder.variable(part) for part in state] for state in states()]

        def body(step: Step) -> None:
            for n, (best, where) in enumerate(variables):
                term, present = step.term(n), best.get()
                better = self._beats(term, present)
                best.set(better.select(term, present))
                where.set(better.select(step.position(n), where.get()))

        chunk(body)
        return [[part.get() for part in state] for state in variables]

    def merge(self, states: Sequence[State], fold: Combine) -> State:
        best = fold(self.op.removeprefix("arg"), [state[0] for state in states])
        hits = [value.eq(best) | value.compare("ne", value) for value, _ in states]
        never = expr.limits(expr.I32)[1]
        return [best, fold("min", [hit.select(state[1], never) for hit, state in zip(hits, states, strict=True)])]

    def finish(self, state: State) -> list[Value]:
        return [state[1]]


REDUCERS = {"logsumexp": LogSumExp, "argmin": Position, "argmax": Position}
