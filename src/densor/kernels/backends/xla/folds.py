"""Reductions that are accumulated one tile at a time. A tile is an array of terms, as `tiles.py` computes them.

Each class defines the *state* of a reduction, which is a tuple of accumulators. `start` makes the state for no terms,
`fold` adds a tile of terms to a state, `merge` combines several states, and `outputs` turns a state into the results.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from densor.kernels.backends.xla.ops import OPS
from densor.kernels.ir import expr
from densor.kernels.ir.comprehension import ARG_OPS, Comprehension
from densor.kernels.rewrites.composite import NO_POSITION

State = tuple[Array, ...]
# An argmin or argmax takes the least of the positions of the terms that equal the minimum or maximum. Every other term
# is given this position, the greatest int32, so that it is not chosen.
_UNATTAINED = np.iinfo(np.int32).max


def accumulator_type(op: str, dtype: np.dtype, num_terms: int) -> np.dtype:
    """Return the type of a reduction's accumulator. A long float32 sum gets float64, on devices that have it."""
    wide = expr.wide_type(op, dtype, num_terms)
    return dtype if wide == dtype else np.dtype(jax.dtypes.canonicalize_dtype(wide))


def filled(op: str, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """Return an array that is filled with the identity of the reduction `op`."""
    return jnp.full(shape, np.array(expr.identity(op, dtype).value, dtype))


def over_axes(op: str, terms: Array, axes: tuple[int, ...]) -> Array:
    """Reduce `terms` over `axes` by a sum, a product, a max or a min.

    On the CPU, XLA's own max and min can drop a NaN, and can be wrong for 8-bit integers. So NaNs are looked for
    separately, and 8-bit integers are reduced as int32.
    """
    reduce = getattr(jnp, op)
    if op in ("sum", "prod"):
        return reduce(terms, axes, dtype=terms.dtype)
    result = reduce(terms.astype(expr.I32) if terms.dtype.itemsize == 1 else terms, axes).astype(terms.dtype)
    return jnp.where(jnp.isnan(terms).any(axes), jnp.nan, result) if terms.dtype.kind == "f" else result


def exp_difference(x: Array, top: Array) -> Array:
    """Return `exp(x - top)`. It is 1 where both are the same infinity, although their difference is NaN."""
    return jnp.exp(jnp.where(x == top, 0, x - top))


class Fold:
    """A sum, a product, a max or a min, whose state is the result so far. `axes` are the reduced axes of a tile."""

    def __init__(self, comp: Comprehension, axes: tuple[int, ...]) -> None:
        self.op, self.dtype = comp.op, comp.term.dtype
        self.wide = accumulator_type(comp.op, self.dtype, comp.num_terms // comp.size)
        self.axes = axes

    def start(self, shape: tuple[int, ...]) -> State:
        return (filled(self.op, shape, self.wide),)

    def fold(self, state: State, terms: Array, positions: Array) -> State:
        """Add a tile of terms to `state`.

        `positions` holds the value of the reduced index at each term. Only an argmin or an argmax uses it.
        """
        (total,) = state
        return (OPS[expr.COMBINE[self.op]](total, over_axes(self.op, terms.astype(self.wide), self.axes)),)

    def merge(self, parts: State) -> State:
        """Combine several states into one.

        `parts` has one array for each accumulator of a state. In that array, the accumulator's values in the different
        states are stacked along `self.axes`.
        """
        # The partial results are folded as if they were terms. For an argmin or an argmax, `parts[-1]` holds their
        # positions. For the other reductions it is a placeholder, which `fold` ignores.
        return self.fold(self.start(()), parts[0], parts[-1])

    def outputs(self, state: State) -> list[Array]:
        return [state[0].astype(self.dtype)]


class LogSumExp(Fold):
    """A logsumexp in one pass. The state is the greatest term so far, and the sum of `exp(term - greatest)`.

    The sum is rescaled whenever the greatest term grows.
    """

    def start(self, shape: tuple[int, ...]) -> State:
        return filled("max", shape, self.dtype), jnp.zeros(shape, self.wide)

    def fold(self, state: State, terms: Array, positions: Array) -> State:
        old_top, old_sum = state
        top = jnp.maximum(old_top, jnp.max(terms, self.axes))
        added = jnp.sum(exp_difference(terms, jnp.expand_dims(top, self.axes)).astype(self.wide), self.axes)
        return top, old_sum * exp_difference(old_top.astype(self.wide), top.astype(self.wide)) + added

    def merge(self, parts: State) -> State:
        tops, sums = parts
        top = jnp.max(tops, self.axes)
        weights = exp_difference(tops, jnp.expand_dims(top, self.axes)).astype(self.wide)
        return top, jnp.sum(sums * weights, self.axes)

    def outputs(self, state: State) -> list[Array]:
        """Return the logsumexp, and the factor that makes its weights add up to 1 (see `primitive.bind`)."""
        top, total = state
        log_sum = jnp.log(total).astype(self.dtype)
        out = top + log_sum
        return [out, jnp.where(out == -jnp.inf, 0, jnp.exp((out - top) - log_sum))]


class Softmax(LogSumExp):
    """The reduction "softmax", whose term is a pair `(logit, value)`.

    The state is the greatest logit so far (the *shift*), and the sum of `exp(logit - shift) * value`. Both are output,
    and the sum is not normalised here.

    Only `merge` and `outputs` apply, since `tiles.py` folds the terms itself.
    """

    def outputs(self, state: State) -> list[Array]:
        shift, total = state
        return [total.astype(self.dtype), shift]


def least_terms(terms: Array, k: int) -> Array:
    """Return the positions of the `k` least terms on the last axis, in order. NaN is least; ties go by position."""
    if not jnp.issubdtype(terms.dtype, jnp.floating):
        return lax.top_k(~terms, k)[1]
    # `top_k` orders floats by their bits, so every NaN and every zero is given a positive sign.
    return lax.top_k(jnp.where(jnp.isnan(terms), jnp.nan, jnp.where(terms == 0, 0, -terms)), k)[1]


class Smallest(Fold):
    """The k smallest terms.

    The state is the sorted list of their values so far, and the list of their labels. A term's *label* is an integer
    that is returned with it and breaks ties. It may be the reduced index, or another expression.
    """

    def __init__(self, comp: Comprehension, axes: tuple[int, ...]) -> None:
        super().__init__(comp, axes)
        self.k, self.labels_are_positions = comp.term.size, comp.term.args[1] is expr.affine(comp.reduced[0])

    def start(self, shape: tuple[int, ...]) -> State:
        return filled("min", (*shape, self.k), self.dtype), filled("min", (*shape, self.k), expr.I32)

    def _least(self, values: Array, labels: Array) -> State:
        _, values, labels = lax.sort((values == values, values, labels), num_keys=3)
        return values[..., : self.k], labels[..., : self.k]

    def fold(self, state: State, terms: Array, positions: Array) -> State:
        """Add a tile of terms. Here `positions` holds their labels. The reduced axis must be the last."""
        labels = jnp.broadcast_to(positions, terms.shape)
        if self.labels_are_positions and terms.shape[-1] > self.k:  # `top_k` is far quicker than sorting the tile.
            chosen = least_terms(terms, self.k)
            terms, labels = (jnp.take_along_axis(each, chosen, -1) for each in (terms, labels))
        return self._least(jnp.concatenate([state[0], terms], -1), jnp.concatenate([state[1], labels], -1))

    def merge(self, parts: State) -> State:
        return self._least(*(jnp.moveaxis(each, 0, -2).reshape(*each.shape[1:-1], -1) for each in parts))

    def outputs(self, state: State) -> list[Array]:
        return list(state)


class ArgExtreme(Fold):
    """An argmin or an argmax. The state is the extreme so far, and the first position at which it occurs."""

    def start(self, shape: tuple[int, ...]) -> State:
        return filled(self.op, shape, self.dtype), jnp.full(shape, _UNATTAINED, jnp.int32)

    def fold(self, state: State, terms: Array, positions: Array) -> State:
        def where_attained(x: Array, at: Array, best: Array) -> Array:
            return jnp.where((x == best) | (x != x), at.astype(jnp.int32), _UNATTAINED)

        op = self.op.removeprefix("arg")
        old_best, old_first = state
        best = OPS[op](old_best, over_axes(op, terms, self.axes))
        first = where_attained(terms, positions, jnp.expand_dims(best, self.axes)).min(self.axes)
        return best, jnp.minimum(first, where_attained(old_best, old_first, best))

    def outputs(self, state: State) -> list[Array]:
        return [state[1]]


class Winner(ArgExtreme):
    """An argmin or an argmax whose position is `NO_POSITION` if there is a tie. The extreme is a second output."""

    def fold(self, state: State, terms: Array, positions: Array) -> State:
        old_best, old_position = state
        best, first = super().fold(state, terms, positions)
        is_best = terms == jnp.expand_dims(best, self.axes)
        last = jnp.where(is_best, positions.astype(jnp.int32), NO_POSITION).max(self.axes)
        last = jnp.maximum(last, jnp.where(old_best == best, old_position, NO_POSITION))
        return best, jnp.where(first == last, first, NO_POSITION)

    def outputs(self, state: State) -> list[Array]:
        # NaNs count as tied. So do terms that equal the identity, because `tiles.py` puts the identity in place of the
        # terms that two overlapping tiles share.
        best, position = state
        is_tied = jnp.isnan(best) | (best == filled(self.op, (), self.dtype))
        return [jnp.where(is_tied, NO_POSITION, position), best]


def fold_for(comp: Comprehension, axes: tuple[int, ...], auxiliary: bool) -> Fold:
    """Return the `Fold` for `comp`, for tiles whose reduced axes are `axes`. `auxiliary` is as in `Route.run`."""
    if comp.op in ARG_OPS:
        return (Winner if auxiliary else ArgExtreme)(comp, axes)
    return {"logsumexp": LogSumExp, "softmax": Softmax, "smallest": Smallest}.get(comp.op, Fold)(comp, axes)
