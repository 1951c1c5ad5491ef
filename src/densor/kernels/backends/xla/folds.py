"""Each reduction as a state that tiles of terms are folded into."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from densor.kernels.backends.xla.evaluate import accumulator_type
from densor.kernels.backends.xla.ops import OPS
from densor.kernels.ir import expr
from densor.kernels.ir.comprehension import Comprehension

State = tuple[Array, ...]
_OVER_AXES: dict[str, Callable[..., Array]] = {
    "sum": lambda x, axes: jnp.sum(x, axes, dtype=x.dtype),
    "prod": lambda x, axes: jnp.prod(x, axes, dtype=x.dtype),
    "max": jnp.max,
    "min": jnp.min,
}
_NEVER = np.iinfo(np.int32).max


def filled(op: str, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    return jnp.full(shape, np.array(expr.identity(op, dtype).value, dtype))


def over_axes(op: str, terms: Array, axes: tuple[int, ...]) -> Array:
    """On the CPU, XLA's own max and min over an axis can drop a NaN, and can be plain wrong for bytes."""
    if op not in ("max", "min"):
        return _OVER_AXES[op](terms, axes)
    found = _OVER_AXES[op](terms.astype(expr.I32) if terms.dtype.itemsize == 1 else terms, axes).astype(terms.dtype)
    return jnp.where(jnp.isnan(terms).any(axes), jnp.nan, found) if terms.dtype.kind == "f" else found


def _weight(x: Array, top: Array) -> Array:
    return jnp.exp(jnp.where(x == top, 0, x - top))  # equal infinities would give NaN


class Simple:
    """A sum, product, max or min. The terms of a tile run over `axes`."""

    def __init__(self, comp: Comprehension, axes: tuple[int, ...]) -> None:
        self.op, self.dtype = comp.op, comp.term.dtype
        self.wide = accumulator_type(comp.op, self.dtype, comp.num_terms // comp.size)
        self.axes = axes

    def start(self, shape: tuple[int, ...]) -> State:
        return (filled(self.op, shape, self.wide),)

    def fold(self, state: State, terms: Array, positions: Any) -> State:
        return (OPS[expr.COMBINE[self.op]](state[0], over_axes(self.op, terms.astype(self.wide), self.axes)),)

    def merge(self, parts: State) -> State:
        """One state from several, which run over `axes` as terms do."""
        return self.fold(self.start(()), parts[0], parts[-1])

    def finish(self, state: State) -> list[Array]:
        return [state[0].astype(self.dtype)]


class LogSumExp(Simple):
    """The state is the greatest term, and the sum of exp(term - greatest)."""

    def start(self, shape: tuple[int, ...]) -> State:
        return filled("max", shape, self.dtype), jnp.zeros(shape, self.wide)

    def fold(self, state: State, terms: Array, positions: Any) -> State:
        top = jnp.maximum(state[0], jnp.max(terms, self.axes))
        added = jnp.sum(_weight(terms, jnp.expand_dims(top, self.axes)).astype(self.wide), self.axes)
        return top, state[1] * _weight(state[0].astype(self.wide), top.astype(self.wide)) + added

    def merge(self, parts: State) -> State:
        top = jnp.max(parts[0], self.axes)
        weights = _weight(parts[0], jnp.expand_dims(top, self.axes)).astype(self.wide)
        return top, jnp.sum(parts[1] * weights, self.axes)

    def finish(self, state: State) -> list[Array]:
        top, log_sum = state[0], jnp.log(state[1]).astype(self.dtype)
        out = top + log_sum
        return [out, jnp.where(out == -jnp.inf, 0, jnp.exp((out - top) - log_sum))]


class Extreme(Simple):
    """argmin or argmax. The state is the extreme, and the first position that has it."""

    def start(self, shape: tuple[int, ...]) -> State:
        return filled(self.op, shape, self.dtype), jnp.full(shape, _NEVER, jnp.int32)

    def fold(self, state: State, terms: Array, positions: Any) -> State:
        def where_attained(x: Array, at: Array, best: Array) -> Array:
            return jnp.where((x == best) | (x != x), at.astype(jnp.int32), _NEVER)

        op = self.op.removeprefix("arg")
        best = OPS[op](state[0], over_axes(op, terms, self.axes))
        first = where_attained(terms, positions, jnp.expand_dims(best, self.axes)).min(self.axes)
        return best, jnp.minimum(first, where_attained(state[0], state[1], best))

    def finish(self, state: State) -> list[Array]:
        return [state[1]]


def fold_for(comp: Comprehension, axes: tuple[int, ...]) -> Simple:
    return {"logsumexp": LogSumExp, "argmin": Extreme, "argmax": Extreme}.get(comp.op, Simple)(comp, axes)
