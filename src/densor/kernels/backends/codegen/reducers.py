"""The accumulator of each reduction: how it starts, takes terms, merges with another, and gives the output.

`emitter.py` defines points and register blocks. An accumulator's *state* is a list of values in registers. Terms reach
it one *chunk* at a time, where a chunk is a short run of iterations of the reduction's loops. A long float32 sum adds
each chunk in float32 and adds the chunks' totals in float64. That keeps the inner loop fast, while the error does not
grow with the number of chunks.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from densor.kernels.backends.codegen.emitter import Emitter, Point, identity
from densor.kernels.backends.codegen.nest import LoopNest
from densor.kernels.backends.codegen.ops import OPS
from densor.kernels.ir import expr
from densor.kernels.ir.comprehension import ARG_OPS
from densor.kernels.rewrites.composite import NO_POSITION
from densor.llvm import vector_math
from densor.llvm.builder import Builder
from densor.llvm.values import Value

State = list[Value]
# The type of `combine` and `combine_lanes`, which take the name of a binary operation and the values to fold by it.
Combine = Callable[[str, Sequence[Value]], Value]

# A logsumexp sums exp(term - shift), where the *shift* is a number near the greatest term so far. The shift is raised,
# and the sum rescaled to match, only when a term exceeds the shift by more than this margin. Each rescaling then
# multiplies the sum by at most exp(-0.25), so the rounding errors of earlier rescalings decay geometrically. Rescaling
# for every new maximum, by factors near 1, would let those errors pile up.
RESCALE_MARGIN = 0.25


@dataclass
class Step:
    """One iteration of the innermost loop, which has a term for each point of the register block.

    The methods take the number `n` of a point in `points`. Lanes where that point's mask is false are left out of the
    reduction.
    """

    emitter: Emitter
    nest: LoopNest
    points: list[Point]
    masks: Sequence[Value | None]

    def term(self, n: int) -> Value:
        """Return the term at point `n`, with the reduction's identity in its masked lanes."""
        value, mask = self.emitter.value(self.nest.term, self.points[n]), self.masks[n]
        return mask.select(value, expr.identity(self.nest.op, value.dtype).value) if mask else value

    def position(self, n: int) -> Value:
        """Return the value at point `n` of the one reduced index of an argmin or argmax."""
        return self.emitter.value(expr.affine(self.nest.reduced[0]), self.points[n]).to(expr.I32)

    def fold(self, op: str, total: Value, n: int) -> Value:
        """Return the accumulator `total` combined with the term at point `n`, by the reduction `op`."""
        term, point, mask = self.nest.term, self.points[n], self.masks[n]
        folded = self.emitter.add_weighted(total, term, point) if op == "sum" else None
        folded = folded or self.emitter.fold(op, total, term, point)
        return mask.select(folded, total) if mask else folded


# A function that emits the loops over one chunk, and calls its argument to emit their body.
ChunkLoops = Callable[[Callable[[Step], None]], None]


def combine(op: str, values: Sequence[Value]) -> Value:
    """Fold `values` lane by lane with the binary operation `op`."""
    return functools.reduce(OPS[op].emit, values)


def combine_lanes(op: str, values: Sequence[Value]) -> Value:
    """Fold all lanes of all `values` into one scalar."""
    total = combine(op, values)
    while (half := total.lanes // 2) > 1:
        total = combine(op, [total.shuffle(list(range(start, start + half))) for start in (0, half)])
    return combine(op, [total.lane(lane) for lane in range(total.lanes)])


@dataclass
class Reducer:
    """The accumulator of a sum, product, max or min, and the base class of the other accumulators.

    The terms of a chunk are folded in `dtype`, and the totals of the chunks in the type `wide`.
    """

    builder: Builder
    op: str
    dtype: np.dtype
    wide: np.dtype
    lanes: int

    def _identity(self, op: str, dtype: np.dtype) -> Value:
        return identity(self.builder, op, dtype, self.lanes)

    def start(self) -> State:
        """Return the state before any term."""
        return [self._identity(self.op, self.wide)]

    def begin(self, count: int) -> None:
        """Prepare for a register block of `count` points. Only a reducer that keeps arrays has anything to do."""

    def may_change(self, n: int, state: State, bound: Value, label: Value | None) -> Value:
        """Return whether the terms of a tile may change the `state` of point `n`. If not, the tile can be skipped.

        `bound` and `label` are the values of the two fields of the tile's `TileTest` (`rewrites/tile_bounds.py`). For a
        sum or a product, `bound` is the condition that every term is the identity. For a min or a max, it is a number
        that no term beats, or NaN.
        """
        if self.op in ("sum", "prod"):
            return ~bound
        return ~(bound >= state[0] if self.op == "min" else bound <= state[0])

    def fold_out_of_order(self, states: Callable[[], list[State]], count: int, chunk: ChunkLoops) -> list[State]:
        """Do as `fold` does, for a chunk whose terms may have lower positions than terms already in the states.

        The order matters to an argmin or an argmax, which must give the first position in a tie.
        """
        return self.fold(states, count, chunk)

    def fold(self, states: Callable[[], list[State]], count: int, chunk: ChunkLoops) -> list[State]:
        """Emit the loops over a chunk, and return the new state of each of the `count` points of the register block.

        `states()` loads the old states. It is a function so that a reducer can delay the loads until after the loops,
        and so leave the registers free inside the loops.
        """
        totals = [self.builder.variable(self._identity(self.op, self.dtype)) for _ in range(count)]

        def body(step: Step) -> None:
            for n, total in enumerate(totals):
                total.set(step.fold(self.op, total.get(), n))

        chunk(body)
        pairs = zip(states(), totals, strict=True)
        return [self.merge([state, [total.get().to(self.wide)]], combine) for state, total in pairs]

    def merge(self, states: Sequence[State], fold: Combine) -> State:
        """Return one state for the terms of all `states`. With `combine_lanes` as `fold`, lanes are merged too."""
        return [fold(expr.COMBINE[self.op], [state[0] for state in states])]

    def outputs(self, state: State) -> list[Value]:
        """Return the values to store once all terms are in `state`."""
        return [state[0].to(self.dtype)]


class LogSumExpReducer(Reducer):
    """The accumulator of a logsumexp. Its state is a shift near the greatest term, and the sum of exp(term - shift).

    Each back end has a subclass with its own `fold`.
    """

    def start(self) -> State:
        return [self._identity("max", self.dtype), self._identity("sum", self.wide)]

    def may_change(self, n: int, state: State, bound: Value, label: Value | None) -> Value:
        # The least finite number stands in for a shift of -inf, so that a tile whose terms are all -inf is skipped from
        # the start.
        return ~(bound < state[0].at_least(float(np.finfo(self.dtype).min)))

    def _rescaled(self, state: State, shift: Value) -> Value:
        """Return the sum in `state`, expressed relative to the new shift `shift`."""
        old_shift, total = state
        if state == self.start():  # The sum is the constant 0, which needs no code to rescale.
            return total
        gap = old_shift.eq(shift).select(shift.like(0), old_shift - shift)  # Equal infinities must not give NaN.
        return total * vector_math.weight(gap).to(self.wide)

    def merge(self, states: Sequence[State], fold: Combine) -> State:
        shift = fold("at_least", [old_shift for old_shift, _ in states])
        return [shift, fold("add", [self._rescaled(state, shift) for state in states])]

    def outputs(self, state: State) -> list[Value]:
        """Return the logsumexp `out`, and the correction factor that makes the weights exp(term - out) add up to 1.

        The factor is exp(e), where e is the rounding error in `out = shift + log_sum`. It is 0 where `out` is -inf.
        """
        shift, total = state
        log_sum = vector_math.log(total.to(self.dtype))
        out = shift + log_sum
        return [out, out.eq(-math.inf).select(out.like(0), vector_math.weight((out - shift) - log_sum, keep_nan=True))]


class SoftmaxReducer(LogSumExpReducer):
    """The accumulator of a "softmax". Its state is a finite shift, and the sum of exp(logit - shift) * value.

    The shift is raised whenever a logit exceeds it by more than `RESCALE_MARGIN`, which soon becomes rare.
    """

    def start(self) -> State:
        lowest = self.builder.const(float(np.finfo(self.dtype).min), self.dtype)
        return [lowest.broadcast(self.lanes), self._identity("sum", self.wide)]

    def raised(self, shift: Value, logit: Value) -> tuple[Value, Value]:
        """Return the shift that suits `logit`, and the factor that converts a sum from the old shift to that one."""
        moved = (logit > shift + RESCALE_MARGIN).select(logit, shift)
        return moved, vector_math.weight(shift - moved, keep_nan=True)

    def fold(self, states: Callable[[], list[State]], count: int, chunk: ChunkLoops) -> list[State]:
        builder, old = self.builder, states()
        shifts = [builder.variable(shift) for shift, _ in old]
        totals = [builder.variable(self._identity("sum", self.dtype)) for _ in old]
        # Points that differ only in their features have the same logits. All of them use the shift of the first, which
        # is their *leader*, so that each weight is computed once.
        leaders = list(range(count))

        def body(step: Step) -> None:
            (logit, value), first = step.nest.term.args, {}  # type: ignore[var-annotated]
            indices = sorted(logit.free.union(step.nest.reduced))
            leaders[:] = [first.setdefault(tuple(p[i] for i in indices), n) for n, p in enumerate(step.points)]
            logits = {n: step.emitter.value(logit, step.points[n]).broadcast(self.lanes) for n in first.values()}
            logits = {n: mask.select(x, -math.inf) if (mask := step.masks[n]) else x for n, x in logits.items()}
            is_stale = combine("or", [x > shifts[n].get() + RESCALE_MARGIN for n, x in logits.items()])
            with builder.when(is_stale.any().intrinsic("expect", False)):
                moves = {n: self.raised(shifts[n].get(), x) for n, x in logits.items()}
                for leader, total in zip(leaders, totals, strict=True):
                    shifts[leader].set(moves[leader][0])
                    total.set(total.get() * moves[leader][1])
            weights = {n: vector_math.weight(x - shifts[n].get(), keep_nan=True) for n, x in logits.items()}
            for leader, total, point, mask in zip(leaders, totals, step.points, step.masks, strict=True):
                added = weights[leader].fma(step.emitter.value(value, point), total.get())
                total.set(mask.select(added, total.get()) if mask else added)

        chunk(body)
        new = {leader: shifts[leader].get() for leader in leaders}
        updates = zip(leaders, old, totals, strict=True)
        return [
            [new[n], self._rescaled([old[n][0], was], new[n]) + total.get().to(self.wide)]
            for n, (_, was), total in updates
        ]

    def outputs(self, state: State) -> list[Value]:
        shift, total = state
        return [total.to(self.dtype), shift]


class ArgReducer(Reducer):
    """The accumulator of an argmin or argmax. Its state is the best term so far, and where it first occurs."""

    def start(self) -> State:
        return [self._identity(self.op, self.dtype), self._identity("sum", expr.I32)]  # The position starts at 0.

    def _beats(self, term: Value, best: Value) -> Value:
        """Return whether `term` is strictly better than `best`. As in NumPy, the first NaN beats everything."""
        low, high = (term, best) if self.op == "argmin" else (best, term)
        # For floats, LLVM's "ult" means that `low < high` or that either is NaN.
        return low.compare("ult", high) & ~best.is_nan() if self.dtype.kind == "f" else low < high

    def may_change(self, n: int, state: State, bound: Value, label: Value | None) -> Value:
        assert label
        best = state[0]
        is_worse = bound > best if self.op == "argmin" else bound < best
        return ~(is_worse | (bound.eq(best) & self._ignores_ties(state, label)))

    def _ignores_ties(self, state: State, position: Value) -> Value:
        """Return whether terms that equal the best, at `position` or later, would leave the outputs as they are."""
        return position > state[1]

    def fold_out_of_order(self, states: Callable[[], list[State]], count: int, chunk: ChunkLoops) -> list[State]:
        own = self.fold(lambda: [self.start()] * count, count, chunk)
        return [self.merge(pair, combine) for pair in zip(states(), own, strict=True)]

    def _kept(self, term: Value, best: Value, where: Value) -> Value:
        """Return the position to keep in place of `where`, after a `term` that does not beat `best`."""
        return where

    def fold(self, states: Callable[[], list[State]], count: int, chunk: ChunkLoops) -> list[State]:
        variables = [[self.builder.variable(part) for part in state] for state in states()]

        def body(step: Step) -> None:
            for n, (best, where) in enumerate(variables):
                term, best_so_far = step.term(n), best.get()
                better = self._beats(term, best_so_far)
                best.set(better.select(term, best_so_far))
                where.set(better.select(step.position(n), self._kept(term, best_so_far, where.get())))

        chunk(body)
        return [[part.get() for part in state] for state in variables]

    def merge(self, states: Sequence[State], fold: Combine) -> State:
        best = fold(self.op.removeprefix("arg"), [value for value, _ in states])
        # Take the least position among the states that hold the best term. A NaN, if there is one, is the best, and is
        # found by `value != value`.
        hits = [value.eq(best) | value.compare("ne", value) for value, _ in states]
        never = expr.limits(expr.I32)[1]
        return [best, fold("min", [hit.select(at, never) for hit, (_, at) in zip(hits, states, strict=True)])]

    def outputs(self, state: State) -> list[Value]:
        _, position = state
        return [position]


class WinnerReducer(ArgReducer):
    """The accumulator of an argmin or argmax whose position is `NO_POSITION` if there is a tie.

    Its outputs are that position and the best term.
    """

    def _kept(self, term: Value, best: Value, where: Value) -> Value:
        return term.eq(best).select(where.like(NO_POSITION), where)

    def _ignores_ties(self, state: State, position: Value) -> Value:
        best, where = state
        return where.eq(NO_POSITION) | best.eq(self._identity(self.op, self.dtype))

    def merge(self, states: Sequence[State], fold: Combine) -> State:
        best, first = super().merge(states, fold)
        last = fold("max", [value.eq(best).select(at, NO_POSITION) for value, at in states])
        return [best, first.eq(last).select(first, NO_POSITION)]

    def outputs(self, state: State) -> list[Value]:
        # NaNs count as tied. So do terms that equal the identity, since the loops may have skipped some of those.
        best, position = state
        is_tied = best.is_nan() | best.eq(self._identity(self.op, self.dtype))
        return [is_tied.select(position.like(NO_POSITION), position), best]


def reducer_type(op: str, auxiliary: bool) -> type[Reducer]:
    """Return the accumulator's class for any reduction but a logsumexp or a "smallest", which take more arguments.

    `auxiliary` is as in `route.Route.run`.
    """
    if op in ARG_OPS:
        return WinnerReducer if auxiliary else ArgReducer
    return SoftmaxReducer if op == "softmax" else Reducer
