"""A logsumexp in two passes over each chunk, so that the loop of exponentials has nothing else in it."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from densor.kernels.backends.codegen.reducers import SLACK, Chunk, LogSumExp, State, Step, combine
from densor.kernels.backends.cpu.schedule import TRIMMED_STEPS
from densor.llvm import vector_math
from densor.llvm.values import Value


class _Saved:
    """The terms of a chunk, in an array."""

    def __init__(self, reducer: "TwoPasses", count: int) -> None:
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


@dataclass
class TwoPasses(LogSumExp):
    """A chunk's terms are computed once: a first loop saves them and finds their maximum, and a second one
    adds up their weights. A NaN need not win the maximum, since its weight spoils the sum.
    """

    chunk: int  # the most steps in one
    num_terms: int
    trims: bool

    def fold(self, states: Callable[[], list[State]], count: int, chunk: Chunk) -> list[State]:
        saved = _Saved(self, count)
        tops = [self.builder.variable(self._filled("max", self.dtype)) for _ in range(count)]

        def body(step: Step) -> None:
            saved.append([step.term(n) for n in range(count)])
            for n, top in enumerate(tops):
                top.set(top.get().at_least(step.term(n)))

        chunk(body)
        old = states()
        shifts = [(top.get() > s[0] + SLACK).select(top.get(), s[0]) for s, top in zip(old, tops, strict=True)]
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
                fraction, power = vector_math.weight_factors(saved.term(step, n) - finite[n], keep_nan=True, bits=bits)
                total.set(fraction.fma(power, total.get()))
        scale = vector_math.weight_scale(shifts[0], bits)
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
