"""Each reduction as a state in vector registers: how it takes a chunk of terms, merges and finishes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from densor.compiler.cpu import functions
from densor.compiler.cpu.builder import Builder
from densor.compiler.cpu.ops import OPS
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


class Simple:
    """A sum, product, max or min. A chunk is folded in the terms' type, and chunks in the `wide` one."""

    def __init__(self, builder: Builder, op: str, dtype: np.dtype, wide: np.dtype, lanes: int, chunk: int) -> None:
        self.builder, self.op, self.dtype, self.wide, self.lanes, self.chunk = builder, op, dtype, wide, lanes, chunk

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


class LogSumExp(Simple):
    """The state is a shift near the greatest term, and the sum of exp(term - shift).

    A chunk's terms are computed once: a first loop saves them and finds their maximum, and a second one
    adds up their weights. A NaN need not win the maximum, since its weight spoils the sum.
    """

    def start(self) -> State:
        return [self._filled("max", self.dtype), self._filled("sum", self.wide)]

    def fold(self, states: Callable[[], list[State]], count: int, chunk: Chunk) -> list[State]:
        builder, size = self.builder, self.lanes * self.dtype.itemsize
        saved, steps = builder.array(self.chunk * count * size), builder.variable(builder.const(0))
        tops = [builder.variable(self._filled("max", self.dtype)) for _ in range(count)]

        def place(step: Value, n: int) -> Value:
            return builder.element(builder.element(saved, step * (count * size)), n * size)

        def body(step: Step) -> None:
            number = steps.get()
            for n, top in enumerate(tops):
                builder.store(place(number, n), term := step.term(n).spread(self.lanes))
                top.set(top.get().at_least(term))
            steps.set(number + 1)

        def add_up(fold: Callable[[Value, Value, int], Value], numbers: Sequence[int]) -> list[Value]:
            totals = [builder.variable(self._filled("sum", self.dtype)) for _ in numbers]
            with builder.loop(0, steps.get()) as number:
                for n, total in zip(numbers, totals, strict=True):
                    total.set(fold(total.get(), builder.load(place(number, n), self.dtype, self.lanes), n))
            return [total.get() for total in totals]

        def add_weight(total: Value, term: Value, n: int) -> Value:
            fraction, power = functions.weight_factors(term - finite[n])
            return fraction.fma(power, total)

        def beside_infinity(n: int) -> Value:
            """inf - inf has made the sum NaN. Only a NaN among the terms may do that."""
            return add_up(lambda total, term, _: term.is_nan().select(term, total), [n])[0] + 1

        chunk(body)
        old = states()
        shifts = [(top.get() > s[0] + _SLACK).select(top.get(), s[0]) for s, top in zip(old, tops, strict=True)]
        finite = [shift.at_least(float(np.finfo(self.dtype).min)) for shift in shifts]
        new = []
        for n, total in enumerate(add_up(add_weight, range(count))):
            total = builder.unless_rarely(shifts[n].eq(math.inf), total, functools.partial(beside_infinity, n))
            new.append([shifts[n], self._rescaled(old[n], shifts[n]) + total.to(self.wide)])
        return new

    def _rescaled(self, state: State, shift: Value) -> Value:
        if state == self.start():
            return state[1]
        return state[1] * functions.weight(state[0].eq(shift).select(shift.like(0), state[0] - shift)).to(self.wide)

    def merge(self, states: Sequence[State], fold: Combine) -> State:
        shift = fold("at_least", [state[0] for state in states])
        return [shift, fold("add", [self._rescaled(state, shift) for state in states])]

    def finish(self, state: State) -> list[Value]:
        shift, log_sum = state[0], functions.log(state[1].to(self.dtype))
        out = shift + log_sum
        return [out, out.eq(-math.inf).select(out.like(0), (shift - out) + log_sum)]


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
