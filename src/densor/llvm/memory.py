"""Vectors to and from arrays, by the cheapest means that the stride allows. Masked lanes touch nothing."""

from collections.abc import Sequence

import numpy as np

from densor.kernels.ir.expr import BOOL
from densor.llvm.builder import Builder
from densor.llvm.values import POINTER, Value

MAX_SHUFFLED_STRIDE = 4  # up to here, a few loads and shuffles beat a gather
ZEROS = "@zeros = private constant [128 x i8] zeroinitializer, align 64"


def permute(vectors: Sequence[Value], picks: Sequence[tuple[int, int]]) -> Value:
    """A vector whose lanes are the given `(vector, lane)` pairs."""
    result = vectors[picks[0][0]].shuffle([lane for _, lane in picks])
    for number in sorted({number for number, _ in picks} - {picks[0][0]}):
        lanes = [len(picks) + lane if source == number else n for n, (source, lane) in enumerate(picks)]
        result = result.shuffle(lanes, vectors[number])
    return result


def load_adjacent(builder: Builder, address: Value, dtype: np.dtype, lanes: int, mask: Value | None) -> Value:
    if mask and mask.lanes == 1:
        address, mask = mask.select(address, Value(builder, "@zeros", POINTER)), None
    return builder.load(address, dtype, lanes, mask)


def load_reversed(builder: Builder, address: Value, dtype: np.dtype, lanes: int, mask: Value | None) -> Value:
    backwards = list(reversed(range(lanes)))
    mask = mask.shuffle(backwards) if mask and mask.lanes > 1 else mask
    return load_adjacent(builder, builder.element(address, 1 - lanes, dtype), dtype, lanes, mask).shuffle(backwards)


def load_strided(builder: Builder, address: Value, dtype: np.dtype, lanes: int, stride: int) -> Value:
    """Every lane must be in range. Nothing is read outside the first and the last."""
    offsets = [lane * stride for lane in range(lanes)]
    low, high = min(offsets), max(offsets)
    starts = [min(start, high + 1 - lanes) for start in range(low, high + 1, lanes)]
    vectors = [builder.load(builder.element(address, start, dtype), dtype, lanes) for start in starts]
    sources = [(offset - low) // lanes for offset in offsets]
    return permute(vectors, [(n, offset - starts[n]) for n, offset in zip(sources, offsets, strict=True)])


def gather(builder: Builder, base: Value, offsets: Value, dtype: np.dtype, mask: Value | None) -> Value:
    """Masked lanes read the first element instead, which spares targets without a gather their branches."""
    offsets = mask.select(offsets, 0) if mask else offsets
    found = builder.load(builder.element(base, offsets, dtype), dtype, offsets.lanes)
    return mask.select(found, 0) if mask else found


def store_strided(builder: Builder, address: Value, value: Value, stride: int, active: int) -> None:
    """Store the first `active` lanes."""
    if stride == 1 and active > 1:
        # A narrower vector, rather than a masked store, which some processors do slowly.
        builder.store(address, value if active == value.lanes else value.shuffle(list(range(active))))
        return
    for lane in range(active):
        builder.store(builder.element(address, lane * stride, value.dtype), value.lane(lane))


def store_interleaved(builder: Builder, address: Value, values: Sequence[Value]) -> None:
    """Store lane 0 of each value, then lane 1 of each, and so on."""
    lanes, count = values[0].lanes, len(values)
    for start in range(0, lanes * count, lanes):
        picks = [(n % count, n // count) for n in range(start, start + lanes)]
        builder.store(builder.element(address, start, values[0].dtype), permute(values, picks))


def first_lanes(builder: Builder, count: int, lanes: int) -> Value | None:
    return builder.vector([lane < count for lane in range(lanes)], BOOL) if count < lanes else None


def both(a: Value | None, b: Value | None) -> Value | None:
    """The conjunction of two masks, where None lets every lane through."""
    return a & b if a and b else a or b
