"""Emitting LLVM IR for vector loads and stores, each by the cheapest instructions that its stride allows.

A *lane* is one element of a vector. A stride is the distance, in elements, between the addresses of neighbouring lanes.
A mask is a boolean scalar or vector, and a lane is *active* where the mask is true. A mask of None makes every lane
active. An inactive lane loads 0, and its address may be out of range.
"""

from collections.abc import Sequence

import numpy as np

from densor.llvm.builder import Builder
from densor.llvm.values import BOOL, POINTER, Value

# Up to this stride, a few whole-vector loads and shuffles are taken to be faster than a gather, which loads each lane
# from its own address. The number of loads grows with the stride. The limit is an estimate.
MAX_SHUFFLED_STRIDE = 4


def permute(vectors: Sequence[Value], picks: Sequence[tuple[int, int]]) -> Value:
    """Return a vector with one lane for each pair `(n, lane)` of `picks`, which is that lane of `vectors[n]`."""
    result = vectors[picks[0][0]].shuffle([lane for _, lane in picks])
    for number in sorted({number for number, _ in picks} - {picks[0][0]}):
        lanes = [len(picks) + lane if source == number else n for n, (source, lane) in enumerate(picks)]
        result = result.shuffle(lanes, vectors[number])
    return result


def transposed(vectors: Sequence[Value]) -> list[Value]:
    """Transpose a square matrix whose rows are `vectors`. Their number must be a power of two.

    Each round interleaves the elements of row n with those of row n + half. If an element's position is written as the
    bits of its row followed by the bits of its column, a round rotates those bits by one place. So log2(size) rounds
    exchange the row and the column.
    """
    size, rows = len(vectors), list(vectors)
    half = size // 2
    picks = [[start + n // 2 + n % 2 * size for n in range(size)] for start in (0, half)]
    for _ in range(size.bit_length() - 1):
        rows = [rows[n].shuffle(each, rows[n + half]) for n in range(half) for each in picks]
    return rows


def prefetch(builder: Builder, address: Value) -> None:
    """Hint that the cache line at `address` will soon be read. The address may be out of range."""
    builder.declarations["llvm.prefetch.p0"] = "declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"
    builder.emit_void(f"call void @llvm.prefetch.p0({address}, i32 0, i32 2, i32 1)")


def load_adjacent(builder: Builder, address: Value, dtype: np.dtype, lanes: int, mask: Value | None) -> Value:
    """Load with stride 1.

    A scalar mask needs no masked load: where it is false, the address is replaced by that of a block of zeros.
    """
    if mask and mask.lanes == 1:
        address, mask = mask.select(address, Value(builder, "@zeros", POINTER)), None
    return builder.load(address, dtype, lanes, mask)


def load_reversed(builder: Builder, address: Value, dtype: np.dtype, lanes: int, mask: Value | None) -> Value:
    """Load with stride -1, so that lane 0 is at `address` and the other lanes are below it."""
    backwards = list(reversed(range(lanes)))
    mask = mask.shuffle(backwards) if mask and mask.lanes > 1 else mask
    return load_adjacent(builder, builder.element(address, 1 - lanes, dtype), dtype, lanes, mask).shuffle(backwards)


def load_strided(builder: Builder, address: Value, dtype: np.dtype, lanes: int, stride: int) -> Value:
    """Load with a small stride, without a mask. Nothing is read outside the span from the first lane to the last."""
    offsets = [lane * stride for lane in range(lanes)]
    low, high = min(offsets), max(offsets)
    starts = [min(start, high + 1 - lanes) for start in range(low, high + 1, lanes)]
    vectors = [builder.load(builder.element(address, start, dtype), dtype, lanes) for start in starts]
    sources = [(offset - low) // lanes for offset in offsets]
    return permute(vectors, [(n, offset - starts[n]) for n, offset in zip(sources, offsets, strict=True)])


def gather(builder: Builder, base: Value, offsets: Value, dtype: np.dtype, mask: Value | None) -> Value:
    """Load each lane from its own offset past `base`.

    A lane whose mask is false reads element 0, which is then replaced by 0. That avoids LLVM's masked gather, which
    would need a branch for each lane on a processor that has no gather instruction.
    """
    offsets = mask.select(offsets, 0) if mask else offsets
    loaded = builder.load(builder.element(base, offsets, dtype), dtype, offsets.lanes)
    return mask.select(loaded, 0) if mask else loaded


def store_strided(builder: Builder, address: Value, value: Value, stride: int, active: int) -> None:
    """Store the first `active` lanes of `value`, `stride` elements apart."""
    if stride == 1 and active > 1:
        # If some lanes are inactive, store a narrower vector instead of masking them, because some processors are slow
        # at masked stores.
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


def prefix_mask(builder: Builder, count: int, lanes: int) -> Value | None:
    """Return the mask of the first `count` lanes, or None if those are all the lanes."""
    return builder.vector([lane < count for lane in range(lanes)], BOOL) if count < lanes else None


def and_masks(a: Value | None, b: Value | None) -> Value | None:
    """Return the mask of the lanes that are active in both masks."""
    return a & b if a and b else a or b
