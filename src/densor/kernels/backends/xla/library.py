"""Matrix products and ordinary convolutions, recognised by their subscripts and handed to XLA's routines."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from densor.kernels.ir import expr
from densor.kernels.ir.affine import Index, volume
from densor.kernels.ir.comprehension import Comprehension
from densor.kernels.ir.expr import Node

_PRECISION = lax.Precision.HIGHEST
MIN_SIDE = 8  # a thinner product is bound by memory, and gains nothing from a library
MAX_DEPTH = 1 << 16  # the routines accumulate in the operands' type, which a longer sum would feel


def _spanning(subscript: Node, extent: int) -> Index | None:
    index = subscript.affine.plain if subscript.affine is not None else None
    return index if index and index.extent == extent else None


def _plain_indices(read: Node) -> list[Index] | None:
    """The indices of a read that has a different one spanning each axis."""
    indices = [index for pair in zip(read.args, read.shape, strict=True) if (index := _spanning(*pair))]
    return indices if len(set(indices)) == len(read.args) else None


def _grouped(array: Array, indices: list[Index], groups: Sequence[Sequence[Index]]) -> Array:
    """`array`, whose axes are `indices`, with one axis for each group of them."""
    return array.transpose([indices.index(index) for group in groups for index in group]).reshape(*map(volume, groups))


def _in_order(array: Array, made: list[Index], wanted: Sequence[Index]) -> Array:
    return array.reshape([index.extent for index in made]).transpose([made.index(index) for index in wanted])


@dataclass
class Product:
    comp: Comprehension
    sides: tuple[list[Index], list[Index]]
    scratch_bytes = 0

    @property
    def _groups(self) -> list[list[Sequence[Index]]]:
        """The indices of each side as a stack of matrices."""
        left, right = self.sides
        batch = [index for index in self.comp.axes if index in left and index in right]
        rows, columns = ([index for index in self.comp.axes if index not in other] for other in (right, left))
        depth = [index for index in left if index in self.comp.reduced]
        return [[batch, rows, depth], [batch, depth, columns]]

    @property
    def beats_native_code(self) -> bool:
        (_, rows, depth), (_, _, columns) = self._groups
        return min(map(volume, (rows, depth, columns))) >= 384

    def run(self, correction: bool, *operands: Array) -> list[Array]:
        # The barrier keeps XLA from folding a transpose back in: on the CPU it would then pick a routine
        # whose rounding depends on the number of threads.
        matrices = [
            _grouped(operands[read.slot], side, groups)
            for read, side, groups in zip(self.comp.term.args, self.sides, self._groups, strict=True)
        ]
        out = jnp.matmul(*lax.optimization_barrier(matrices), precision=_PRECISION)
        (batch, rows, _), (_, _, columns) = self._groups
        return [_in_order(lax.optimization_barrier(out), [*batch, *rows, *columns], self.comp.axes)]

    def describe(self) -> list[str]:
        return ["xla, by its own matrix product"]


class _Slide(NamedTuple):
    """An axis of the image with the subscript `stride * output + dilation * tap`, plus a constant."""

    axis: int
    output: Index
    tap: Index
    stride: int
    dilation: int


@dataclass
class Convolution:
    comp: Comprehension
    image: Node
    weights: Node
    slides: list[_Slide]
    plain: dict[Index, int]  # the image's other axes
    scratch_bytes = 0

    def __post_init__(self) -> None:
        self.weight_indices = _plain_indices(self.weights) or []
        self.batch = [index for index in self.plain if index in self.comp.axes]
        self.channels = [index for index in self.plain if index in self.comp.reduced]
        self.filters = [index for index in self.weight_indices if index in self.comp.axes]
        self.outputs, self.taps = [s.output for s in self.slides], [s.tap for s in self.slides]

    @property
    def is_ordinary(self) -> bool:
        """Whether each index plays exactly one part."""
        roles = [*self.batch, *self.channels, *self.filters, *self.outputs, *self.taps]
        weights = sorted([*self.filters, *self.channels, *self.taps])
        return sorted(roles) == sorted(self.comp.indices) and weights == sorted(self.weight_indices)

    @property
    def beats_native_code(self) -> bool:
        return min(volume(self.filters), volume(self.channels)) >= 64

    def run(self, correction: bool, *operands: Array) -> list[Array]:
        image, weights = operands[self.image.slot], operands[self.weights.slot]
        for slide in self.slides:
            low, high = self.image.args[slide.axis].bounds
            image = lax.slice_in_dim(image, low, high + 1, axis=slide.axis)
            weights = jnp.flip(weights, self.weight_indices.index(slide.tap)) if slide.dilation < 0 else weights
        order = [self.plain[index] for index in (*self.batch, *self.channels)] + [s.axis for s in self.slides]
        image = image.transpose(order)
        image = image.reshape(volume(self.batch), volume(self.channels), *image.shape[len(self.plain) :])
        weights = _grouped(weights, self.weight_indices, [self.filters, self.channels, *([tap] for tap in self.taps)])
        strides, dilations = [s.stride for s in self.slides], [abs(s.dilation) for s in self.slides]
        out = lax.conv_general_dilated(image, weights, strides, "VALID", None, dilations, precision=_PRECISION)
        return [_in_order(out, [*self.batch, *self.filters, *self.outputs], self.comp.axes)]

    def describe(self) -> list[str]:
        return ["xla, by its own convolution"]


def _convolution(comp: Comprehension, image: Node, weights: Node) -> Convolution | None:
    slides, plain = [], {}
    for axis, (subscript, extent) in enumerate(zip(image.args, image.shape, strict=True)):
        if (index := _spanning(subscript, extent)) and index not in plain:
            plain[index] = axis
            continue
        if (value := subscript.affine) is None or expr.within(subscript, extent) is not expr.TRUE:
            return None
        outputs, taps = ([term for term in value.terms if term[0] in part] for part in (comp.axes, comp.reduced))
        if len(outputs) != 1 or len(taps) != 1 or outputs[0][1] < 0:
            return None
        slides.append(_Slide(axis, outputs[0][0], taps[0][0], outputs[0][1], taps[0][1]))
    found = Convolution(comp, image, weights, slides, plain)
    return found if 1 <= len(slides) <= 3 and found.is_ordinary else None


def match(comp: Comprehension) -> Product | Convolution | None:
    """The routine that computes `comp`, if it is a sum of products of two reads with a familiar shape."""
    term = comp.term
    if comp.op != "sum" or not comp.is_dense or term.op != "mul" or term.dtype.kind != "f":
        return None
    if any(arg.op != "read" for arg in term.args) or term.free != set(comp.indices):
        return None
    if volume(comp.reduced) > MAX_DEPTH:
        return None
    left, right = map(_plain_indices, term.args)
    if left is not None and right is not None:
        own = [set(comp.axes).difference(side) for side in (left, right)]
        is_product = min(map(volume, own)) >= MIN_SIDE and set(comp.reduced) <= set(left) & set(right)
        return Product(comp, (left, right)) if comp.reduced and is_product else None
    if left is None and right is None:
        return None
    return _convolution(comp, *(term.args if left is None else term.args[::-1]))
