"""Where mass can be. All that a solver needs of it is `log_sum`: the plan is applied by that function's tangent."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from densor.compiler.kernel import define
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
        return jnp.sum(self.rows * vector, axis=1)

    def mean(self, weights: Array) -> Array:
        return jnp.sum(self.rows * weights[:, None], axis=0) / weights.sum()

    def spread(self, weights: Array) -> Array:
        """The mean squared distance from the origin."""
        return Points(self.rows**2).mean(weights).sum()


class Lattice(NamedTuple):
    """The product of one vector of coordinates for each axis."""

    axes: tuple[Array, ...]

    def log_sum(self, source: Self, h: Array, epsilon: Array) -> Array:
        """As for `Points`, one axis at a time, since the Gaussian is separable. `h` may have leading axes."""
        for axis, (x, y) in enumerate(zip(self.axes, source.axes, strict=True), h.ndim - len(self.axes)):
            table = -((x[:, None] - y) ** 2) / epsilon
            h = _along_axis(as_lines(h, axis), table).reshape(*h.shape[:axis], len(x), *h.shape[axis + 1 :])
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
