"""Matrix products and unpadded convolutions, which are recognised by their subscripts and handed to XLA's routines.

Both have the form `out[indices] += a[...] * b[...]`, where the indices are loop variables. `match` gives each index a
role. In a matrix product the roles are batch, row, column and depth, which is the dimension that is summed over. In a
convolution they are batch, input channel, filter, output position and tap, which is the position within a filter. The
operands are then transposed and reshaped so that the indices of each role form one axis, as XLA's routines expect.
`Product` and `Convolution` implement `route.Route`. Their `run` ignores `auxiliary`, which a sum does not
have.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from densor.kernels.ir import expr
from densor.kernels.ir.affine import Index, volume
from densor.kernels.ir.comprehension import Comprehension, spanning_index
from densor.kernels.ir.expr import Node

PRECISION = lax.Precision.HIGHEST  # By default, XLA may multiply float32 at a lower precision on a GPU or a TPU.
# `match` declines a comprehension that is beyond these two limits, which were chosen by hand, not measured.
MIN_SIDE = 8  # A product with fewer rows or columns is limited by memory bandwidth, and gains nothing from a library.
MAX_DEPTH = 1 << 16  # The routines accumulate in the operands' type, so a longer sum would lose too much accuracy.
# On a CPU, `backend="auto"` prefers XLA's routines to the `cpu` back end from these sizes on. No timings are recorded
# for either size.
_LARGE_SIDE = 384  # For the rows, the columns and the depth of a product.
_MANY_CHANNELS = 64  # For the input channels and the filters of a convolution.


def _plain_indices(read: Node) -> list[Index] | None:
    """Return the subscripts of `read` if they are distinct indices that each run over a whole axis, or else None."""
    indices = [index for pair in zip(read.args, read.shape, strict=True) if (index := spanning_index(*pair))]
    return indices if len(set(indices)) == len(read.args) else None


def _grouped(array: Array, indices: list[Index], groups: Sequence[Sequence[Index]]) -> Array:
    """Transpose and reshape `array`, whose axes are `indices`, so that it has one axis for each group of indices."""
    return array.transpose([indices.index(index) for group in groups for index in group]).reshape(*map(volume, groups))


def _ungrouped(array: Array, indices: list[Index], wanted: Sequence[Index]) -> Array:
    """Reshape `array` so that its axes are `indices`, and then transpose them into the order `wanted`."""
    return array.reshape([index.extent for index in indices]).transpose([indices.index(index) for index in wanted])


@dataclass
class Product:
    """A batched matrix product. `left` and `right` are the indices that subscript its two operands."""

    comp: Comprehension
    left: list[Index]
    right: list[Index]
    scratch_bytes = 0

    def __post_init__(self) -> None:
        self.batch = [index for index in self.comp.axes if index in self.left and index in self.right]
        self.rows = [index for index in self.comp.axes if index not in self.right]
        self.columns = [index for index in self.comp.axes if index not in self.left]
        self.depth = [index for index in self.left if index in self.comp.reduced]

    @property
    def beats_native_code(self) -> bool:
        return min(map(volume, (self.rows, self.depth, self.columns))) >= _LARGE_SIDE

    def run(self, auxiliary: bool, *operands: Array) -> list[Array]:
        left, right = (operands[read.slot] for read in self.comp.term.args)
        left = _grouped(left, self.left, [self.batch, self.rows, self.depth])
        right = _grouped(right, self.right, [self.batch, self.depth, self.columns])
        # The barriers keep XLA from folding a transpose into the product. If it did that on the CPU, it would pick a
        # routine whose rounding depends on the number of threads.
        out = jnp.matmul(*lax.optimization_barrier([left, right]), precision=PRECISION)
        return [_ungrouped(lax.optimization_barrier(out), [*self.batch, *self.rows, *self.columns], self.comp.axes)]

    def describe(self) -> list[str]:
        return ["xla, by its own matrix product"]


class _SpatialAxis(NamedTuple):
    """An axis of the image whose subscript is `stride * output + dilation * tap`, plus a constant.

    `output` is an index of the result, and `tap` is a reduced index that runs along the filter.
    """

    axis: int
    output: Index
    tap: Index
    stride: int
    dilation: int


@dataclass
class Convolution:
    """A convolution in one to three dimensions. `image` and `weights` are the reads of its two operands."""

    comp: Comprehension
    image: Node
    weights: Node
    spatial: list[_SpatialAxis]
    plain: dict[Index, int]  # The indices of the image's non-spatial axes, each with the number of its axis.
    scratch_bytes = 0

    def __post_init__(self) -> None:
        self.weight_indices = _plain_indices(self.weights) or []
        self.batch = [index for index in self.plain if index in self.comp.axes]
        self.channels = [index for index in self.plain if index in self.comp.reduced]
        self.filters = [index for index in self.weight_indices if index in self.comp.axes]
        self.outputs, self.taps = [s.output for s in self.spatial], [s.tap for s in self.spatial]

    @property
    def is_ordinary(self) -> bool:
        """Whether each index has exactly one role, as `lax.conv_general_dilated` needs."""
        roles = [*self.batch, *self.channels, *self.filters, *self.outputs, *self.taps]
        weights = sorted([*self.filters, *self.channels, *self.taps])
        return sorted(roles) == sorted(self.comp.indices) and weights == sorted(self.weight_indices)

    @property
    def beats_native_code(self) -> bool:
        return min(volume(self.filters), volume(self.channels)) >= _MANY_CHANNELS

    def run(self, auxiliary: bool, *operands: Array) -> list[Array]:
        image, weights = operands[self.image.slot], operands[self.weights.slot]
        # Crop the image to the part that is read. XLA needs a positive dilation, so for a negative one, as in
        # `x[i - k]`, reverse the filter instead.
        for s in self.spatial:
            low, high = self.image.args[s.axis].bounds
            image = lax.slice_in_dim(image, low, high + 1, axis=s.axis)
            weights = jnp.flip(weights, self.weight_indices.index(s.tap)) if s.dilation < 0 else weights
        order = [self.plain[index] for index in (*self.batch, *self.channels)] + [s.axis for s in self.spatial]
        image = image.transpose(order)
        image = image.reshape(volume(self.batch), volume(self.channels), *image.shape[len(self.plain) :])
        weights = _grouped(weights, self.weight_indices, [self.filters, self.channels, *([tap] for tap in self.taps)])
        strides, dilations = [s.stride for s in self.spatial], [abs(s.dilation) for s in self.spatial]
        out = lax.conv_general_dilated(image, weights, strides, "VALID", None, dilations, precision=PRECISION)
        return [_ungrouped(out, [*self.batch, *self.filters, *self.outputs], self.comp.axes)]

    def describe(self) -> list[str]:
        return ["xla, by its own convolution"]


def _convolution(comp: Comprehension, image: Node, weights: Node) -> Convolution | None:
    """Return `comp` as a convolution of `image` with `weights`, or None if it is not one."""
    spatial, plain = [], {}
    for axis, (subscript, extent) in enumerate(zip(image.args, image.shape, strict=True)):
        if (index := spanning_index(subscript, extent)) and index not in plain:
            plain[index] = axis
            continue
        if (value := subscript.affine) is None or expr.within(subscript, extent) is not expr.TRUE:
            return None
        outputs, taps = ([index for index in value.indices if index in part] for part in (comp.axes, comp.reduced))
        if len(outputs) != 1 or len(taps) != 1 or value.coefficient(outputs[0]) < 0:
            return None
        spatial.append(_SpatialAxis(axis, outputs[0], taps[0], *map(value.coefficient, outputs + taps)))
    routine = Convolution(comp, image, weights, spatial, plain)
    return routine if 1 <= len(spatial) <= 3 and routine.is_ordinary else None


def match(comp: Comprehension) -> Product | Convolution | None:
    """Return the routine that computes `comp`, or None if it is neither a matrix product nor a convolution."""
    term = comp.term
    if comp.op != "sum" or not comp.is_dense or term.op != "mul" or term.dtype.kind != "f":
        return None
    if any(arg.op != "read" for arg in term.args) or term.free != set(comp.indices):
        return None
    if volume(comp.reduced) > MAX_DEPTH:
        return None
    left, right = map(_plain_indices, term.args)
    if left is not None and right is not None:
        # These are the indices of the columns, which the left operand lacks, and those of the rows.
        sides = [set(comp.axes).difference(side) for side in (left, right)]
        is_product = min(map(volume, sides)) >= MIN_SIDE and set(comp.reduced) <= set(left) & set(right)
        return Product(comp, left, right) if comp.reduced and is_product else None
    if left is None and right is None:
        return None
    return _convolution(comp, *(term.args if left is None else term.args[::-1]))
