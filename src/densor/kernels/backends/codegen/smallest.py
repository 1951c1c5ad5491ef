"""The accumulator of the k smallest terms, for both native back ends.

Each output element keeps its k best terms so far in a binary heap, whose root is the worst of them. Nearly all terms
are worse still, so the innermost loop only compares a vector of terms with a vector of roots. The few terms that pass
go into their heaps one at a time. At the end, heapsort puts each heap in order (Williams, 1964).

An *entry* is a pair of a key and a label. The *key* is an integer that has the same order as the term, with NaN first.
Labels are distinct, so the result does not depend on the order in which the terms arrive.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from densor.kernels.backends.codegen.reducers import ChunkLoops, Reducer, State, Step, combine
from densor.kernels.ir.expr import BOOL, I32, limits
from densor.llvm import memory
from densor.llvm.builder import Builder
from densor.llvm.values import Value

Entry = Sequence[Value]


def _reversed_if_negative(bits: Value) -> Value:
    """Convert between the bits of a float and an integer of the same order. The function is its own inverse."""
    return bits ^ ((bits >> 8 * bits.dtype.itemsize - 1) & limits(bits.dtype).high)


def _key(term: Value) -> Value:
    if term.dtype.kind != "f":
        return term
    key = _reversed_if_negative((term + 0.0).bitcast("i"))  # Adding 0 turns -0.0 into 0.0.
    return term.is_nan().select(key.like(limits(key.dtype).low), key)


def _precedes(a: Entry, b: Entry) -> Value:
    return (a[0] < b[0]) | (a[0].eq(b[0]) & (a[1] < b[1]))


class _Entries(NamedTuple):
    """An array of entries, as one array of keys or of terms, and one of labels."""

    builder: Builder
    addresses: Sequence[Value]
    dtypes: Sequence[np.dtype]

    def after(self, count: Value | int) -> "_Entries":
        """Return the array without its first `count` entries."""
        addresses = [
            self.builder.element(at, count, dtype) for at, dtype in zip(self.addresses, self.dtypes, strict=True)
        ]
        return self._replace(addresses=addresses)

    def load(self, position: Value | int, lanes: int = 1) -> list[Value]:
        return [
            self.builder.load(at, t, lanes) for at, t in zip(self.after(position).addresses, self.dtypes, strict=True)
        ]

    def store(self, position: Value | int, entry: Entry) -> None:
        for address, value in zip(self.after(position).addresses, entry, strict=True):
            self.builder.store(address, value)


@dataclass
class SmallestReducer(Reducer):
    """Keeps the `k` smallest terms of each lane. All that it keeps is in arrays of its own, so its state is empty.

    A register block may have up to 64 lanes in all, so that one integer has a bit for each.
    """

    k: int

    def start(self) -> State:
        return []

    def _term(self, key: Value) -> Value:
        return _reversed_if_negative(key).bitcast("f") if self.dtype.kind == "f" else key

    def _array(self, count: int, dtype: np.dtype) -> _Entries:
        return _Entries(self.builder, [self.builder.array(count * t.itemsize) for t in (dtype, I32)], (dtype, I32))

    def begin(self, count: int) -> None:
        """Fill the heaps with entries that come after every real one."""
        last = [self.builder.const(limits(I32).high, I32)]
        worst = self._identity("min", self.dtype).lane(0)
        self.num_heaps = count * self.lanes
        self.heaps = self._array(self.num_heaps * self.k, _key(worst).dtype)
        # `roots` has a copy of each heap's root, as a term. `offered` has the terms that are about to enter the heaps.
        self.roots, self.offered = (self._array(self.num_heaps, self.dtype) for _ in range(2))
        with self.builder.loop(0, self.num_heaps * self.k) as position:
            self.heaps.store(position, [_key(worst), *last])
        for n in range(count):
            self.roots.store(n * self.lanes, [each.broadcast(self.lanes) for each in (worst, *last)])

    def may_change(self, n: int, state: State, bound: Value, label: Value | None) -> Value:
        assert label
        root, root_label = self.roots.load(n * self.lanes, self.lanes)
        return ~((bound > root) | (bound.eq(root) & (label > root_label)))

    def _replace_root(self, heap: _Entries, size: Value | int, entry: Entry) -> None:
        """Put `entry` in place of the root of a heap of `size` entries, and sift it down."""
        builder = self.builder
        hole, is_open = builder.variable(builder.const(0)), builder.variable(builder.const(True, BOOL))
        with builder.loop_while(lambda: is_open.get() & (hole.get() * 2 + 1 < size)):
            left = hole.get() * 2 + 1
            right = (left + 1).intrinsic("smin", size - 1)
            children = heap.load(left), heap.load(right)
            goes_right = _precedes(*children)
            child = [goes_right.select(b, a) for a, b in zip(*children, strict=True)]
            is_open.set(_precedes(entry, child))
            with builder.when(is_open.get()):
                heap.store(hole.get(), child)
                hole.set(goes_right.select(right, left))
        heap.store(hole.get(), entry)

    def _offer(self, step: Step, terms: Sequence[Value]) -> None:
        """Insert each of `terms` that precedes the root of its heap."""
        builder, bits = self.builder, []
        for n, (term, point) in enumerate(zip(terms, step.points, strict=True)):
            label = step.emitter.value(step.nest.term.args[1], point).broadcast(self.lanes)
            self.offered.store(n * self.lanes, [term, label])
            mask = memory.and_masks(step.masks[n], step.emitter.active_mask)
            passes = self.may_change(n, [], term, label)
            bits.append((passes & mask if mask else passes).as_bits() << n * self.lanes)
        pending = builder.variable(combine("or", bits))
        with builder.loop_while(lambda: ~pending.get().eq(0)):
            number = pending.get().trailing_zeros() if self.num_heaps > 1 else builder.const(0)
            pending.set(pending.get() & pending.get() - 1)
            (term, label), heap = self.offered.load(number), self.heaps.after(number * self.k)
            # `may_change` passes a term whenever it or the root is NaN. So compare again by key, which orders NaNs too.
            with builder.when(_precedes(entry := [_key(term), label], heap.load(0))):
                self._replace_root(heap, self.k, entry)
                key, root_label = heap.load(0)
                self.roots.store(number, [self._term(key), root_label])

    def fold(self, states: Callable[[], list[State]], count: int, chunk: ChunkLoops) -> list[State]:
        def body(step: Step) -> None:
            terms = [step.term(n).broadcast(self.lanes) for n in range(count)]
            passes = [~(term > self.roots.load(n * self.lanes, self.lanes)[0]) for n, term in enumerate(terms)]
            mask, some = step.emitter.active_mask, combine("or", passes)
            with self.builder.when((some & mask if mask else some).any().intrinsic("expect", False)):
                self._offer(step, terms)

        chunk(body)
        return [[]] * count

    def write(self, n: int, outputs: Sequence[Value], first: Value, stride: int, active: int) -> None:
        """Sort the heaps of the register block's vector `n`, one for each of its first `active` lanes.

        Lane `l` writes its k terms and labels, least first, to the two `outputs`, from element `(first + l * stride) *
        k`.
        """
        builder = self.builder
        with builder.loop(0, active) as lane:
            heap = self.heaps.after((lane + n * self.lanes) * self.k)
            lists = _Entries(builder, outputs, (self.dtype, I32)).after((first + lane * stride) * self.k)
            with builder.loop(0, self.k, may_unroll=False) as number:
                size, (key, label) = (self.k - 1) - number, heap.load(0)
                lists.store(size, [self._term(key), label])
                self._replace_root(heap, size, heap.load(size))
