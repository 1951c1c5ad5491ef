"""Where mass can be. All that a solver needs of it is `log_sum`: the plan is applied by that function's tangent."""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from densor.frontends.text.kernel import define
from densor.ops.convolution import as_lines

_between_points = define("""
def between_points(float(N, C) x, float(M, C) y, float(M) h) -> (out) {
    d(i, j) +=! (x(i, c) - y(j, c)) * (x(i, c) - y(j, c))
    out(i) logsumexp=! h(j) - d(i, j)
}""")

_along_axis = define("""
def along_axis(float(U, P, W) a, float(X, P) k) -> (out) {
    out(u, x, w) logsumexp=! a(u, p, w) + k(x, p)
}""")

_along_long_axis = define("""
def along_long_axis(float(U, P, W) a, float(X) to, float(P) of, float s) -> (out) {
    out(u, x, w) logsumexp=! a(u, p, w) - s * (d * d) where d = to(x) - of(p)
}""")

# The squared distances along an axis are tabulated, so that all of its lines share them, if the table has at most this
# many entries or is no larger than a few copies of the grid. Both limits only keep the memory linear.
_SMALL_TABLE, _GRID_COPIES = 2**18, 4


class Points(NamedTuple):
    """Scattered points, one in each row."""

    rows: Array

    def log_sum(self, source: Self, h: Array, epsilon: Array) -> Array:
        """`log(sum_y exp(h(y) - |x - y|^2 / epsilon))` at each x here, for y in `source`."""
        scale = lax.rsqrt(epsilon)
        return _between_points(self.rows * scale, source.rows * scale, h)

    def positions(self) -> Array:
        return self.rows

    def dot(self, vector: Array) -> Array:
        return jnp.sum(self.rows * vector[None], axis=1)

    def mean(self, weights: Array) -> Array:
        return jnp.sum(self.rows * weights[:, None], axis=0) / weights.sum()

    def spread(self, weights: Array) -> Array:
        """The mean squared distance from the origin."""
        return Points(self.rows**2).mean(weights).sum()

    def width(self, weights: Array) -> Array:
        """The longest side of the box around the points that have mass."""
        has_mass = weights[:, None] > 0
        highest = jnp.max(self.rows, axis=0, where=has_mass, initial=-np.inf)
        return jnp.max(highest - jnp.min(self.rows, axis=0, where=has_mass, initial=np.inf))


class Lattice(NamedTuple):
    """The product of one vector of coordinates for each axis."""

    axes: tuple[Array, ...]

    def log_sum(self, source: Self, h: Array, epsilon: Array) -> Array:
        """As for `Points`, one axis at a time, since the Gaussian is separable. `h` may have leading axes."""
        passes = enumerate(zip(self.axes, source.axes, strict=True), h.ndim - len(self.axes))
        # With the axes that shrink first, no intermediate array is larger than both of the grids.
        for axis, (x, y) in sorted(passes, key=lambda each: len(each[1][0]) > len(each[1][1])):
            if len(x) * len(y) <= max(_SMALL_TABLE, _GRID_COPIES * h.size):
                lines = _along_axis(as_lines(h, axis), -((x[:, None] - y[None]) ** 2) / epsilon)
            else:
                lines = _along_long_axis(as_lines(h, axis), x, y, 1 / epsilon)
            h = lines.reshape(*h.shape[:axis], len(x), *h.shape[axis + 1 :])
        return h

    def positions(self) -> Array:
        return jnp.stack(jnp.meshgrid(*self.axes, indexing="ij"), axis=-1)

    def dot(self, vector: Array) -> Array:
        terms = (x * component for x, component in zip(self.axes, vector, strict=True))
        first, *rest = jnp.meshgrid(*terms, indexing="ij", sparse=True)
        return sum(rest, first)

    def mean(self, weights: Array) -> Array:
        moments = [jnp.sum(as_lines(weights, axis).sum((0, 2)) * x) for axis, x in enumerate(self.axes)]
        return jnp.stack(moments) / weights.sum()

    def spread(self, weights: Array) -> Array:
        return Lattice(tuple(x**2 for x in self.axes)).mean(weights).sum()

    def width(self, weights: Array) -> Array:
        """The length of the longest axis."""
        return jnp.max(jnp.stack([x[-1] - x[0] for x in self.axes]))
