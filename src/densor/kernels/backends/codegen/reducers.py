"""Each reduction as a state in registers: how it takes a chunk of terms, merges and finishes."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from densor.kernels.backends.codegen.emit import Emitter, Point
from densor.kernels.backends.codegen.nest import Nest
from densor.kernels.backends.codegen.ops import OPS
from densor.kernels.ir import expr
from densor.llvm import vector_math
from densor.llvm.builder import Builder
from densor.llvm.values import Value

State = list[Value]
Combine = Callable[[str, Sequence[Value]], Value]  # folds values, and perhaps their lanes, by a binary operation

# A logsumexp keeps its shift until a term exceeds it by this much. Each rescaling of the sum then shrinks
# the error of the earlier ones, where a rescaling for every new maximum would let errors pile up.
SLACK = 0.25


@dataclass
class Step:
    """The terms of one iteration, by their number in the register block. Lanes outside a mask do not count."""

    emitter: Emitter
    nest: Nest
    points: list[Point]
    masks: Sequence[Value | None]

    def term(self, n: int) -> Value:
        value, mask = self.emitter.value(self.nest.term, self.points[n]), self.masks[n]
        return mask.select(value, expr.identity(self.nest.op, value.dtype).value) if mask else value

    def position(self, n: int) -> Value:
        return self.emitter.value(expr.affine(self.nest.reduced[0]), self.points[n]).to(expr.I32)

    def fold(self, op: str, total: Value, n: int) -> Value:
        term, point, mask = self.nest.term, self.points[n], self.masks[n]
        folded = self.emitter.add_weighted(total, term, point) if op == "sum" else None
        folded = folded or self.emitter.fold(op, total, term, point)
        return mask.select(folded, total) if mask else folded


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

    def _filled(self, op: str, dtype: np.dtype) -> Value:
        return self.builder.const(expr.identity(op, dtype).value, dtype).spread(self.lanes)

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
    """The state is a shift near the greatest term, and the sum of exp(term - shift). Each back end folds it its way."""

    def start(self) -> State:
        return [self._filled("max", self.dtype), self._filled("sum", self.wide)]

    def _rescaled(self, state: State, shift: Value) -> Value:
        if state == self.start():
            return state[1]
        gap = state[0].eq(shift).select(shift.like(0), state[0] - shift)
        return state[1] * vector_math.weight(gap).to(self.wide)

    def merge(self, states: Sequence[State], fold: Combine) -> State:
        shift = fold("at_least", [state[0] for state in states])
        return [shift, fold("add", [self._rescaled(state, shift) for state in states])]

    def finish(self, state: State) -> list[Value]:
        shift, log_sum = state[0], vector_math.log(state[1].to(self.dtype))
        out = shift + log_sum
        return [out, out.eq(-math.inf).select(out.like(0), vector_math.weight((out - shift) - log_sum, keep_nan=True))]


class Extreme(Simple):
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
