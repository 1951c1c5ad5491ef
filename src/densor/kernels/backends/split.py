"""Dividing the terms of a comprehension among the devices of a program whose arrays are sharded.

To *cut* an index is to divide its range into equal blocks, and to give each device one of them. A device then computes
a smaller comprehension, from its own block of each operand's axis that the index *spans*. An index spans an axis if it
is the whole subscript and has the axis's length. An index is *free* if it is not reduced.

For `out[i] += f(x[i], y[j])`:

- A cut of the free index `i` gives each device a block of `x` and of `out`, and all of `y`. No result is exchanged.
- A cut of the reduced index `j` gives each device a block of `y`, and a partial result for the whole of `out`. The
  devices then merge their partial results.

How the arrays are sharded is known only once XLA compiles the program, so XLA calls back then for a plan. The plan
follows the sharding of the arrays. Free indices come first, so if `x` and `y` are sharded over the same devices, `i` is
cut and `y` is gathered. If that leaves several devices with the same work, and the work is worth an exchange, they
divide one more index among them. An operand is gathered along every axis that is not cut.

The cuts are made after the rewrites of `rewrites/distances.py`, so all devices centre their points alike. A cut is
refused if it would change which sums are computed as matrix products, because a matrix product may round differently
from an ordinary sum. So a term rounds as it does on one device, which the derivative of a max or a logsumexp relies on.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from densor._common import jax_compat
from densor._common.jax_compat import DEVICE_AXIS, Blocks, Layout
from densor.kernels.backends.cuda.backend import Cuda
from densor.kernels.backends.cuda.packing import runs_on_tensor_cores
from densor.kernels.backends.route import Route
from densor.kernels.backends.xla.folds import State, exp_difference, fold_for
from densor.kernels.backends.xla.pair_tiles import TiledPairs, sides_of
from densor.kernels.backends.xla.tiles import own_settings
from densor.kernels.ir import expr
from densor.kernels.ir.affine import Index, volume
from densor.kernels.ir.comprehension import ARG_OPS, Comprehension, spanning_index
from densor.kernels.ir.expr import Node
from densor.kernels.ir.traversal import conjuncts
from densor.kernels.rewrites.composite import NO_POSITION
from densor.kernels.rewrites.products import find_pairs

# Devices divide an index along which no array is sharded only if they would each repeat at least `_MIN_TERMS` terms,
# and at least `_MIN_TERMS_PER_RESULT` for each element that they must then exchange. Both were chosen by hand.
_MIN_TERMS, _MIN_TERMS_PER_RESULT = 1 << 14, 8
# Such an index is the last choice if padding it to equal blocks multiplies its length by more than this.
_MAX_PADDING = 1.1

Cuts = dict[Index, Blocks]
Spans = tuple[Index | None, ...]  # For each axis of an array, the index that spans it and may be cut, or None.


def _spans(subscripts: Sequence[Node], shape: Sequence[int], indices: Sequence[Index]) -> Spans:
    return tuple(index if index in indices else None for index in map(spanning_index, subscripts, shape))


def _cuttable(comp: Comprehension) -> list[Index]:
    """Return the indices that may be cut, with the free ones first.

    An index is left whole if it is in an affine subscript such as `i + k` or `a[i, i]`. Its block would start at a
    position that is known only at run time, and the back ends would take the read for a far slower gather. An index is
    also left whole if a band such as `i >= j && i < j + 5` bounds it on both sides, because the loops of a block could
    not skip the terms outside the band.
    """
    whole = {index for node in comp.nodes for index in node.indices}
    guarded = comp.term.args[0] if comp.term.op in ("ranked", "weighted") else comp.term
    guards = conjuncts(guarded.args[0]) if guarded.op == "select" else []
    bounds = Counter(index for guard in guards if guard.op == "nonneg" and len(guard.free) > 1 for index in guard.free)
    whole |= {index for index, count in bounds.items() if count > 1}
    for subscripts, shape in [(comp.subscripts, comp.shape), *((read.args, read.shape) for read in comp.reads)]:
        spans = list(map(spanning_index, subscripts, shape))
        for subscript, index in zip(subscripts, spans, strict=True):
            if subscript.affine is not None and (index is None or spans.count(index) > 1):
                whole |= subscript.free
    return [index for index in (*comp.axes, *comp.reduced) if index not in whole and 1 < index.extent < 1 << 31]


def _block_size(index: Index, count: int) -> int:
    return -(-index.extent // count)


def _ranks(cuts: Cuts, devices: int) -> np.ndarray:
    """Return each device's rank, from 0, among the devices that have the same block of every cut."""
    places = [tuple(blocks.of_device[device] for blocks in cuts.values()) for device in range(devices)]
    return np.array([places[:device].count(place) for device, place in enumerate(places)])


class Split:
    """The route that divides the terms among `devices` devices. `route_for` plans the part of one device.

    Attributes:
        whole: The route that computes the comprehension on a single device.
        indices: The indices that may be cut.
        operands: The slot and the spans of each array that a device gets. A slot that is read both as `x[i]` and as
            `x[j]` is listed twice, since a device may need a block of it for one read and all of it for the other.
    """

    def __init__(
        self, comp: Comprehension, route_for: Callable[[Comprehension], Route], devices: int, platform: str
    ) -> None:
        self.comp, self.route_for, self.devices, self.platform = comp, route_for, devices, platform
        self.whole = route_for(comp)
        self.indices = _cuttable(comp)
        self.operands = list(
            dict.fromkeys((read.slot, _spans(read.args, read.shape, self.indices)) for read in comp.reads)
        )
        spans = _spans(comp.subscripts, comp.shape, self.indices)
        self.result_spans = spans + (None,) * (len(comp.result_shape) - len(spans))

    @property
    def scratch_bytes(self) -> int:
        return self.whole.scratch_bytes

    def describe(self) -> list[str]:
        return self.whole.describe()

    def run(self, auxiliary: bool, *operands: Array) -> list[Array]:
        if not self.indices:
            return self.whole.run(auxiliary, *operands)
        results = [jax.ShapeDtypeStruct(self.comp.result_shape, dtype) for dtype in self.comp.result_types(auxiliary)]
        spans = [*(spans for _, spans in self.operands), *[self.result_spans] * len(results)]

        def whole(*arrays: Array) -> list[Array]:
            by_slot = {slot: array for (slot, _), array in zip(self.operands, arrays, strict=True)}
            return self.whole.run(auxiliary, *(by_slot[slot] for slot in sorted(by_slot)))

        def partition(found: Sequence[Layout]) -> tuple[Callable[..., list[Array]], list[Layout]]:
            cuts = self._plan(spans, found)
            layouts = [tuple(cuts.get(index) if index else None for index in each) for each in spans]
            return functools.partial(self._run_block, cuts, auxiliary), layouts

        arrays, settings = [operands[slot] for slot, _ in self.operands], lambda: own_settings(self.platform)
        return jax_compat.partitioned_call(whole, arrays, results, spans, partition, self.devices, settings)

    def _plan(self, spans: Sequence[Spans], found: Sequence[Layout]) -> Cuts:
        """Choose the cuts, given how XLA has sharded the operands and the results."""
        axes = [pair for array in zip(spans, found, strict=True) for pair in zip(*array, strict=True)]
        cuts: Cuts = {}
        for index in self.indices:
            for spanned, blocks in axes:
                if spanned == index and blocks and index not in cuts and self._allows(cuts | {index: blocks}):
                    cuts[index] = blocks
        ranks = _ranks(cuts, self.devices)
        copies, block = int(ranks.max()) + 1, self._block(cuts)[0]
        if copies == 1 or block.num_terms < max(_MIN_TERMS, _MIN_TERMS_PER_RESULT * block.size):
            return cuts

        def refined(index: Index) -> Blocks:
            count, of_device = cuts.get(index, Blocks(1, np.zeros(self.devices, int)))
            return Blocks(count * copies, of_device * copies + ranks)

        def drawbacks(index: Index) -> tuple[bool, bool, int]:
            count = refined(index).count
            is_padded = count * _block_size(index, count) > _MAX_PADDING * index.extent
            return is_padded, index in self.comp.reduced, -index.extent

        options = (cuts | {index: refined(index)} for index in sorted(self.indices, key=drawbacks))
        return next(filter(self._allows, options), cuts)

    def _allows(self, cuts: Cuts) -> bool:
        """Return whether the devices can compute the comprehension with these cuts."""
        comp, combinations = self.comp, math.prod(blocks.count for blocks in cuts.values())
        # Every combination of blocks must go to the same number of devices.
        if (_ranks(cuts, self.devices).max() + 1) * combinations != self.devices:
            return False
        for index, blocks in cuts.items():
            # Padding a free index only adds results that are dropped, but padding a reduced one would add terms.
            if index in comp.reduced and index.extent % blocks.count:
                return False
        if comp.op in (*ARG_OPS, "smallest") and not cuts.keys().isdisjoint(comp.reduced):
            kept = comp.term.size if comp.op == "smallest" else 1
            if len(comp.reduced) > 1 or volume(comp.reduced) < kept * cuts[comp.reduced[0]].count:
                return False
        return self._products(self._block(cuts)[0]) == self._products(comp)

    def _products(self, comp: Comprehension) -> int:
        """Return a measure of the nested sums of `comp` that the back end would compute as matrix products."""
        if isinstance(self.whole, Cuda):
            return sum(map(runs_on_tensor_cores, comp.nodes))
        if isinstance(self.whole, TiledPairs):
            return sum(sides_of(node) is not None for node in comp.nodes)
        pairs = find_pairs(comp)
        return pairs.width if pairs else 0

    def _block(self, cuts: Cuts) -> tuple[Comprehension, list[int]]:
        """Return the comprehension of one device, and the number of the array that each of its slots holds.

        The arrays are the device's parts of `operands`, followed by the values that each cut index has in its block.
        The term reads those values wherever it uses the index as a number, as in the condition `i != j`.
        """
        comp, numbers = self.comp, {operand: n for n, operand in enumerate(self.operands)}
        short = {index: index._replace(extent=_block_size(index, blocks.count)) for index, blocks in cuts.items()}

        def shortened(spans: Spans, subscripts: Sequence[Node], shape: Sequence[int]) -> tuple[tuple, tuple]:
            axes = [short.get(index) if index else None for index in spans]
            return (
                tuple(axis.extent if axis else extent for axis, extent in zip(axes, shape, strict=True)),
                tuple(expr.affine(axis) if axis else old for axis, old in zip(axes, subscripts, strict=True)),
            )

        def read_block(read: Node) -> Node:
            spans = _spans(read.args, read.shape, self.indices)
            shape, subscripts = shortened(spans, read.args, read.shape)
            return expr.read(numbers[read.slot, spans], shape, read.dtype, subscripts)

        block = comp.map_reads(read_block)
        shape, subscripts = shortened(self.result_spans[: len(comp.shape)], block.subscripts, comp.shape)
        values = {index: expr.read_along(n, [short[index]], expr.I32) for n, index in enumerate(cuts, len(numbers))}
        indices = [short.get(index, index) for index in comp.indices]
        block, used = replace(block, shape=shape, subscripts=subscripts).substitute(values, indices).compact()
        return replace(block, name=comp.name), used

    def _run_block(self, cuts: Cuts, auxiliary: bool, *operands: Array) -> list[Array]:
        """Compute one device's part of the results, from its parts of `operands`."""
        comp, (block, used) = self.comp, self._block(cuts)
        values = {}
        for index, (count, of_device) in cuts.items():
            size = _block_size(index, count)
            start = jnp.asarray(of_device * size, np.int32)[lax.axis_index(DEVICE_AXIS)]
            values[index] = start + jnp.arange(size, dtype=np.int32)
        padded = {index: values[index] for index, blocks in cuts.items() if index.extent % blocks.count}
        arrays = [_zero_padded(array, spans, padded) for array, (_, spans) in zip(operands, self.operands, strict=True)]
        arrays = [[*arrays, *values.values()][n] for n in used]
        route = self.route_for(block)
        if cuts.keys().isdisjoint(comp.reduced):
            return route.run(auxiliary, *arrays)
        if comp.op not in ARG_OPS:
            results = route.run(auxiliary or comp.op == "logsumexp", *arrays)
            return _merged(comp, auxiliary, results, self._groups(cuts))
        if comp.term.dtype.kind != "f":  # The back ends give the extreme along with its position only for floats.
            (positions,) = route.run(False, *arrays)
            (extremes,) = self.route_for(replace(block, op=comp.op.removeprefix("arg"))).run(False, *arrays)
        else:
            positions, extremes = route.run(True, *arrays)
            # The run above gives `NO_POSITION` where terms tie, as any run with `auxiliary` true does. A caller that
            # did not ask for `auxiliary` needs a real position, so a tie takes a second run with it false.
            if not auxiliary:
                is_tied = jnp.any(positions == NO_POSITION)
                positions = lax.cond(is_tied, lambda _: route.run(False, *arrays)[0], lambda x: x, positions)
        positions = jnp.where(positions == NO_POSITION, positions, positions + values[comp.reduced[0]][0])
        return _merged(comp, auxiliary, [extremes, positions], self._groups(cuts))

    def _groups(self, cuts: Cuts) -> list[list[int]]:
        """Return the groups of devices whose partial results make up the same elements of the output."""
        ranks, groups = _ranks(cuts, self.devices), dict[tuple, list[int]]()
        for device in range(self.devices):
            place = (blocks.of_device[device] for index, blocks in cuts.items() if index not in self.comp.reduced)
            groups.setdefault((ranks[device], *place), []).append(device)
        return list(groups.values())


def _zero_padded(array: Array, spans: Spans, values: dict[Index, Array]) -> Array:
    """Set the padding of a block to 0. XLA pads an axis that does not divide evenly with arbitrary values."""
    for axis, index in enumerate(spans):
        if index in values:
            is_real = jnp.expand_dims(values[index] < index.extent, range(1, array.ndim - axis))
            array = jnp.where(is_real, array, jnp.zeros_like(array))
    return array


def _merged(comp: Comprehension, auxiliary: bool, results: list[Array], groups: list[list[int]]) -> list[Array]:
    """Merge the partial results within each group of devices.

    For an argmin or an argmax, `results` holds the extreme terms and then their positions.

    Sums of numbers, logsumexps and softmaxes use all-reduces, which need no more memory than the result. The other
    reductions gather the partial results and fold them, because an all-reduce has no product, keeps no positions, and
    may drop a NaN from a max.
    """
    fold = fold_for(comp, (0,), auxiliary)
    if comp.op == "sum" and comp.dtype != expr.BOOL:
        return [lax.psum(results[0], DEVICE_AXIS, axis_index_groups=groups)]
    state: State
    if comp.op in ("logsumexp", "softmax"):
        shifts, sums = results[::-1] if comp.op == "softmax" else results
        if comp.op == "logsumexp":  # A device's terms add up to `exp(result) / correction`.
            sums = jnp.where(jnp.isfinite(shifts), 1 / sums, 1)
        top = lax.pmax(shifts, DEVICE_AXIS, axis_index_groups=groups)
        state = top, lax.psum(sums * exp_difference(shifts, top), DEVICE_AXIS, axis_index_groups=groups)
    else:
        state = fold.merge(lax.all_gather(tuple(results), DEVICE_AXIS, axis_index_groups=groups))
    return fold.outputs(state)[: len(comp.result_types(auxiliary))]
