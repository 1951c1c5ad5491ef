"""What every CUDA kernel does with its terms: it folds them into each thread's accumulators, and writes those out.

`grid.py` and `tensor_cores.py` each extend `KernelCodegen` with their own loops. A *point* gives a value to each of
some indices. In one *step*, a thread computes one term for each of its outputs, and a *group* is a few unrolled steps.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from densor.kernels.backends.codegen import ops, reducers
from densor.kernels.backends.codegen.culling import Culling
from densor.kernels.backends.codegen.emitter import Point, identity
from densor.kernels.backends.codegen.nest import LoopNest, bounds_mask, offset_of, with_dtype
from densor.kernels.backends.codegen.reducers import ChunkLoops, LogSumExpReducer, State, Step
from densor.kernels.backends.codegen.smallest import SmallestReducer
from densor.kernels.backends.cuda.tiles import TiledEmitter
from densor.kernels.ir import expr
from densor.kernels.ir.affine import Affine, Index, volume
from densor.llvm import vector_math
from densor.llvm.builder import Variable
from densor.llvm.gpu import GpuBuilder, GpuKernel
from densor.llvm.values import F32, I64, Value

# A logsumexp adds up the weights exp(term - shift), as `OnlineLogSumExp` explains. The shift is stale if the weights of
# one group add up to more than this. Under an up-to-date shift, a weight is at most exp(RESCALE_MARGIN), so a group of
# 32 terms stays under this limit. A larger limit would move the shift less often, but lose accuracy.
_STALE_SUM = 64.0
_MAX_QUICK_SHIFT = 2.0**20  # Up to this size, `shift * log2(e)` has a rounding error of at most 1/16.


def values_of(states: Sequence[Sequence[Variable]]) -> list[State]:
    return [[part.get() for part in state] for state in states]


def assign(states: Sequence[Sequence[Variable]], values: Sequence[State]) -> None:
    for state, new in zip(states, values, strict=True):
        for part, value in zip(state, new, strict=True):
            part.set(value)


class GroupLoops:
    """Emits one thread's loops over a chunk of its terms.

    Calling it emits the body one step at a time, so it is a `reducers.ChunkLoops`. `groups` gives a reducer all the
    steps of a group at once.
    """

    def groups(self, body: Callable[[Sequence[Step]], None]) -> None:
        """Emit the loops over a chunk's terms. `body` is given the steps of one unrolled iteration, and emits them."""
        raise NotImplementedError

    def __call__(self, body: Callable[[Step], None]) -> None:
        def each(steps: Sequence[Step]) -> None:
            for step in steps:
                body(step)

        self.groups(each)


def _in_base_two(shift: Value) -> State:
    """Return `offset` and `factor`, such that exp(term - shift) = 2^(term * log2(e) + offset) * factor.

    The power of 2 then takes one multiply-add to compute. The factor makes up for the rounding error of the offset. For
    a shift of `_MAX_QUICK_SHIFT` or more in magnitude, that error is too large to make up for. The offset is then NaN,
    which makes `OnlineLogSumExp` treat the shift as stale.
    """
    offset = shift * -vector_math.LOG2E
    factor = vector_math.gpu_exp2(-shift.fma(vector_math.LOG2E, offset))
    return [(abs(shift) < _MAX_QUICK_SHIFT).select(offset, math.nan), factor]


class OnlineLogSumExp(LogSumExpReducer):
    """A logsumexp in one pass over the terms.

    The state is a *shift*, which is a number near the greatest term so far, and the sum of exp(term - shift).
    Subtracting the shift keeps the exponentials from overflowing. The shift is always finite, so infinite terms need no
    special case: -inf gets a weight of 0, and +inf a weight of inf.

    In float32, the weights of a group are first added up under the old shift, with no maximum taken. The shift is
    *stale* if that sum is large or NaN. The group's terms are still in registers then, so `_add_carefully` raises the
    shift and adds them again.
    """

    def start(self) -> State:
        return [self.builder.const(float(np.finfo(self.dtype).min), self.dtype), self._identity("sum", self.wide)]

    def _add_carefully(self, terms: Sequence[Value], shift: Variable, total: Variable) -> None:
        """Raise the shift if a term exceeds it by more than `RESCALE_MARGIN`, and then add the terms' weights."""
        # `maxnum` ignores a NaN term, which does no harm, because that term's weight makes the sum NaN.
        maximum = functools.reduce(lambda a, b: a.intrinsic("maxnum", b), terms)
        with self.builder.when(maximum > shift.get() + reducers.RESCALE_MARGIN):
            moved = maximum.intrinsic("minnum", float(np.finfo(self.dtype).max))
            total.set(total.get() * vector_math.weight(shift.get() - moved, keep_nan=True))
            shift.set(moved)
        for term in terms:
            fraction, power = vector_math.weight_factors(term - shift.get(), keep_nan=True)
            added = fraction.fma(power, total.get())
            # In float64 the weight comes from a polynomial, which would turn +inf into NaN.
            total.set(added if self.dtype == F32 else term.eq(math.inf).select(total.get() + term, added))

    def fold(self, states: Callable[[], list[State]], count: int, chunk: ChunkLoops) -> list[State]:
        assert isinstance(chunk, GroupLoops)
        builder, old = self.builder, states()
        shifts = [builder.variable(shift) for shift, _ in old]
        totals = [builder.variable(self._identity("sum", self.dtype)) for _ in old]
        quick = [[builder.variable(part) for part in _in_base_two(shift)] for shift, _ in old if self.dtype == F32]

        def body(steps: Sequence[Step]) -> None:
            terms = [[step.term(n) for step in steps] for n in range(count)]
            if not quick:
                for arguments in zip(terms, shifts, totals, strict=True):
                    self._add_carefully(*arguments)
                return
            before, are_fresh = [total.get() for total in totals], []
            for each, total, (offset, factor) in zip(terms, totals, values_of(quick), strict=True):
                weights = (vector_math.gpu_exp2(term.fma(vector_math.LOG2E, offset)) for term in each)
                part = functools.reduce(operator.add, weights)
                are_fresh.append(part <= _STALE_SUM)
                total.set(part.fma(factor, total.get()))
            with builder.when((~functools.reduce(operator.and_, are_fresh)).intrinsic("expect", False)):
                for each, shift, total, was in zip(terms, shifts, totals, before, strict=True):
                    total.set(was)
                    self._add_carefully(each, shift, total)
                assign(quick, [_in_base_two(shift.get()) for shift in shifts])

        chunk.groups(body)
        updated = [(shift.get(), total.get().to(self.wide)) for shift, total in zip(shifts, totals, strict=True)]
        return [[shift, self._rescaled(was, shift) + total] for was, (shift, total) in zip(old, updated, strict=True)]


class ScatterBuffer(NamedTuple):
    """The result buffer of a scatter, which holds `copies` copies of the output.

    It starts filled with the reduction's identity. Block number b updates the copy `b % copies`.
    """

    dtype: np.dtype
    copies: int


class Launch(Protocol):
    """What `KernelCodegen` needs to know of a schedule.

    `parts` is the number of accumulators of each output that the kernel writes out unmerged, for its caller to merge.
    """

    @property
    def blocks(self) -> int: ...

    @property
    def threads(self) -> int: ...

    @property
    def parts(self) -> int: ...

    def describe(self) -> list[str]: ...


def slots_of(nest: LoopNest) -> list[int]:
    """Return the slots (the operands' numbers) that a nest loads from, in increasing order."""
    return sorted({load.slot for load in nest.loads})


class KernelCodegen:
    """Emits one kernel, whose parameters are the operands in `slots` and then its results.

    With `culling`, the buffer of its ranges is one more operand.

    A subclass sets `points`, which are the outputs of this thread, and `part`, which says which part of their
    reductions the thread takes.
    """

    points: list[Point]
    part: Value

    def __init__(
        self, nest: LoopNest, plan: Launch, slots: Sequence[int], auxiliary: bool, culling: Culling | None
    ) -> None:
        self.nest, self.plan, self.culling, self.builder = nest, plan, culling, GpuBuilder()
        self.emitter = TiledEmitter(self.builder, nest, [*slots, culling.slot] if culling else slots)
        wide = expr.wide_type(nest.op, nest.term.dtype, volume(nest.reduced))
        self.num_outputs = 1 + auxiliary
        reducer = OnlineLogSumExp if nest.op == "logsumexp" else reducers.reducer_type(nest.op, auxiliary)
        self.reducer = reducer(self.builder, nest.op, nest.term.dtype, wide, 1)
        if nest.op == "smallest":
            self.reducer = SmallestReducer(self.builder, nest.op, nest.term.dtype, wide, 1, nest.term.size)
        self.thread = self.builder.grid_index("tid", plan.threads)
        self.block = self.builder.grid_index("ctaid", plan.blocks)

    def _states(self) -> list[State]:
        """Emit the reduction, and return the final accumulator at each of `points`."""
        raise NotImplementedError

    def _is_writer(self, point: Point) -> list[Value]:
        """Return the conditions under which this thread is the one that writes the output at `point`."""
        raise NotImplementedError

    @property
    def state_types(self) -> list[np.dtype]:
        """The type of each value in an accumulator's state."""
        if self.nest.op == "smallest":
            return [self.nest.term.dtype, expr.I32]
        return [part.dtype for part in self.reducer.start()]

    def dense(self) -> GpuKernel:
        """Emit a kernel that is not a scatter, and writes the result and any auxiliary result.

        If the reduction has several parts, the kernel instead writes the state of each part's accumulators, to one
        array for each of `state_types`.
        """
        if isinstance(self.reducer, SmallestReducer):
            return self._lists(self.reducer)
        # An accumulator is turned into outputs only if it has seen the whole reduction. With no reduced index there is
        # no accumulator: `_states` then returns the terms themselves, which are stored as they are.
        is_final = self.plan.parts == 1 and self.nest.reduced
        rows = [self.reducer.outputs(state)[: self.num_outputs] if is_final else state for state in self._states()]
        for point, row in zip(self.points, rows, strict=True):
            with self.builder.when_all(self._is_writer(point)):
                for n, value in enumerate(row):
                    self.builder.store(self._address(n, self._part_at(point), point, value.dtype), value)
        return self.builder.kernel(len(self.emitter.slots), len(rows[0]), self.plan.blocks, self.plan.threads)

    def _lists(self, reducer: SmallestReducer) -> GpuKernel:
        """Emit a kernel that writes the sorted lists of a "smallest", one for each output element and part."""
        self._states()
        outputs, output = [self.builder.parameter(f"out{n}") for n in range(2)], self.nest.output
        for n, point in enumerate(self.points):
            with self.builder.when_all(self._is_writer(point)):
                first = self._part_at(point) * output.size + self.emitter.first_lane(offset_of(output), point)
                reducer.write(n, outputs, first, 0, 1)
        return self.builder.kernel(len(self.emitter.slots), 2, self.plan.blocks, self.plan.threads)

    def scatter(self, result: ScatterBuffer) -> GpuKernel:
        """Emit a scatter. The initial contents of `result` are passed as one more operand, which the result aliases."""
        op, copy = self.nest.op, (self.block % result.copies).to(I64)
        for point, (value,) in zip(self.points, self._states(), strict=True):
            inside = self.emitter.value(bounds_mask(self.nest.output), point)
            # A value that equals the identity would change nothing, so its atomic update is skipped.
            conditions = [*self._is_writer(point), inside, ~value.eq(identity(self.builder, op, value.dtype))]
            with self.builder.when_all(conditions):
                address = self._address(0, copy, point, result.dtype)
                self.builder.fold_into(address, op, value.to(result.dtype), ops.OPS[expr.COMBINE[op]].emit)
        return self.builder.kernel(len(self.emitter.slots) + 1, 1, self.plan.blocks, self.plan.threads)

    def _part_at(self, point: Point) -> Value:
        """Return the number of the part that the accumulator at `point` is written to."""
        return self.part

    def _address(self, result: int, copy: Value, point: Point, dtype: np.dtype) -> Value:
        """Return the address of the output at `point`, in copy `copy` of the result buffer numbered `result`."""
        output = self.nest.output
        base = self.builder.element(self.builder.parameter(f"out{result}"), copy * output.size, dtype)
        return self.emitter.address(with_dtype(output, dtype), point, base)

    def _may_pass_guards(self, corner: Point, spans: Mapping[Index, int]) -> list[Value]:
        """Return the conditions for computing a box of terms. If one is false, no term satisfies `nest.guards`.

        The box starts at `corner`, and has `spans[i]` values of the index i, or else one. The conditions are the same
        in all the threads that share the box, so the code under them may contain barriers.
        """

        def greatest(guard: Affine) -> Value:
            reach = sum(max(c, 0) * (spans.get(i, 1) - 1) for i, c in guard.terms)
            return self.emitter.first_lane(guard, corner) + reach

        return [greatest(guard) >= 0 for guard in self.nest.guards]
