"""A comprehension as loops over tiles of its box, so that memory is bounded whatever XLA fuses."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from densor.kernels.backends.xla.evaluate import Tile, Window, accumulator_type, unravel
from densor.kernels.backends.xla.folds import State, filled, fold_for
from densor.kernels.ir import expr
from densor.kernels.ir.affine import Affine, Index, volume
from densor.kernels.ir.comprehension import Comprehension

Carry = TypeVar("Carry")
TILE_POINTS = {"cpu": 1 << 18, "cuda": 1 << 24, "gpu": 1 << 24, "tpu": 1 << 22}
_SCATTERS = {"sum": "add", "prod": "multiply", "max": "max", "min": "min"}


def has_wide_types(platform: str) -> bool:
    return platform != "tpu"


@contextlib.contextmanager
def own_settings(platform: str) -> Iterator[None]:
    """Trace a back end's JAX code under fixed settings, whatever the user has chosen for their own code.

    Offsets and accumulators are 64-bit where the device has such types. Loops stay loops, promotion follows JAX's
    default rules, and there is no mesh, since a back end sees only whole arrays on one device.
    """
    with (
        jax.enable_x64(has_wide_types(platform)),
        jax.disable_jit(False),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())),
    ):
        yield


def _tile_sizes(indices: Sequence[Index], points: int) -> dict[Index, int]:
    """Halve the longest side until the tile is small enough. The last side counts less, to keep rows long."""
    pieces = dict.fromkeys(indices, 1)
    sizes = {index: index.extent for index in indices}
    while math.prod(sizes.values()) > points:
        longest = max(indices, key=lambda index: (sizes[index] - 1) / (16 if index == indices[-1] else 1))
        pieces[longest] *= 2
        sizes[longest] = -(-longest.extent // pieces[longest])
    return sizes


class Tiled:
    def __init__(self, comp: Comprehension, platform: str, reason: str = "") -> None:
        self.comp, self.reason = comp, reason
        self.order = (*comp.axes, *comp.reduced)
        self.sizes = _tile_sizes(self.order, TILE_POINTS[platform])
        self.counts = {index: -(-index.extent // size) for index, size in self.sizes.items()}
        # Where terms are compared with a stored result, or that result is made, rounding must be repeatable.
        compares = any(node.op in ("share", "eq", "reduce", "stop") for node in comp.nodes)
        self.exact = compares or comp.op not in ("sum", "prod")
        with jax.enable_x64(has_wide_types(platform)):
            self.wide = accumulator_type(comp.op, comp.dtype, volume(comp.reduced))

    @property
    def scratch_bytes(self) -> int:
        """An estimate: a tile of terms and one of offsets, and a scatter's accumulators."""
        widened = not self.comp.is_dense and self.wide != self.comp.dtype
        return 12 * math.prod(self.sizes.values()) + widened * 8 * self.comp.size

    def describe(self) -> list[str]:
        sides = " x ".join(f"{size} of {index.name}" for index, size in self.sizes.items())
        name = f"xla, since {self.reason}" if self.reason else "xla"
        return [name, f"tiles of {sides or 'one point'}; {math.prod(self.counts.values())} in all"]

    def run(self, correction: bool, *operands: Array) -> list[Array]:
        # XLA would fold constant operands ahead of time, with math functions that round differently.
        operands = lax.optimization_barrier(operands) if self.exact else operands
        if not self.comp.is_dense:
            return [self._scatter(operands)]

        def write(outputs: list[Array], steps: dict[Index, Any]) -> list[Array]:
            corner = [self._window(axis, steps[axis]).start for axis in self.comp.axes]
            blocks = self._block(operands, steps)[: len(outputs)]
            pairs = zip(outputs, blocks, strict=True)
            return [lax.dynamic_update_slice(*pair, corner, allow_negative_indices=False) for pair in pairs]

        return self._loop(self.comp.axes, write, [jnp.zeros(self.comp.shape, self.comp.dtype)] * (1 + correction))

    def _loop(self, indices: Sequence[Index], body: Callable[[Carry, dict], Carry], carry: Carry) -> Carry:
        counts = [self.counts[index] for index in indices]

        def step(number: Any, carry: Carry) -> Carry:
            return body(carry, dict(zip(indices, unravel(number, counts), strict=True)))

        return lax.fori_loop(0, math.prod(counts), step, carry) if math.prod(counts) > 1 else step(0, carry)

    def _window(self, index: Index, step: Any) -> Window:
        """The last tile overlaps the one before it, so that all have one shape."""
        size = self.sizes[index]
        start = jnp.minimum(step * size, index.extent - size) if index.extent % size else step * size
        return Window(start, size, self.order.index(index))

    def _tile(self, operands: Sequence[Array], steps: dict[Index, Any]) -> Tile:
        windows = {index: self._window(index, step) for index, step in steps.items()}
        return Tile(operands, windows, len(self.order), self.exact)

    def _terms(self, tile: Tile, steps: dict[Index, Any]) -> Array:
        """The terms of a tile, with the identity for those that an earlier one covered."""
        terms = tile.value(self.comp.term)
        for index, step in steps.items():
            if index.extent % self.sizes[index]:
                fresh = tile.affine(Affine.of(index)) >= step * self.sizes[index]
                terms = jnp.where(fresh, terms, filled(self.comp.op, (), terms.dtype))
        return jnp.broadcast_to(terms, tile.shape(self.order))

    def _block(self, operands: Sequence[Array], outer: dict[Index, Any]) -> list[Array]:
        comp = self.comp
        if comp.is_pointwise:
            return [self._terms(self._tile(operands, outer), {})]
        fold = fold_for(comp, tuple(range(len(comp.axes), len(self.order))))

        def add(state: State, steps: dict[Index, Any]) -> State:
            tile = self._tile(operands, outer | steps)
            return fold.fold(state, self._terms(tile, steps), tile.affine(Affine.of(comp.reduced[0])))

        return fold.finish(self._loop(comp.reduced, add, fold.start(tuple(self.sizes[axis] for axis in comp.axes))))

    def _scatter(self, operands: Sequence[Array]) -> Array:
        comp = self.comp

        def add(out: Array, steps: dict[Index, Any]) -> Array:
            tile = self._tile(operands, steps)
            inside = tile.value(expr.in_range(comp.subscripts, comp.shape))
            terms = jnp.where(inside, self._terms(tile, steps).astype(self.wide), filled(comp.op, (), self.wide))
            at = out.at[tuple(jnp.broadcast_to(p, terms.shape) for p in tile.positions(comp.subscripts, comp.shape))]
            return getattr(at, _SCATTERS[comp.op])(terms, mode="clip", wrap_negative_indices=False)

        out = filled(comp.op, comp.shape, self.wide)
        return self._loop(self.order, add, out).astype(comp.dtype)
