"""Constraints: smooth one-to-one maps from unconstrained real numbers onto the support of a parameter.

HMC and NUTS move an unconstrained value, which the functions here take as the argument `free`. (The module's constant
`free` is the constraint of a parameter that has none.) Each map also gives the log of its Jacobian determinant, which
is added to the log-density so that the constrained value has the density that the user wrote.

Vectors lie along the last axis, and matrices along the last two. Any earlier axes are a batch.
"""

import abc
import dataclasses
import math
from typing import NamedTuple, final

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from densor._common.arguments import as_array
from densor._common.flattening import AnyArray

Shape = tuple[int, ...]

# The map of an interval that contains 0 is shifted to take 0 to 0, as `_Interval` explains, unless a bound is this near
# 0. Adding so small a bound costs little floating-point resolution, so the shift would gain little. It would also do
# harm: the shift is about log|bound|, so it would move the unconstrained values far from 0, where floats are coarser.
# The threshold was chosen by hand.
_NEARLY_ZERO = 1e-3


class Constraint(abc.ABC):
    """The base of the constraints.

    `unconstrain` and `holds` take NumPy arrays as well as JAX arrays, so that checking a start compiles nothing.
    """

    name: str
    requirement: str  # the words that follow "it must be" in an error

    @abc.abstractmethod
    def constrain(self, free: Array) -> tuple[Array, Array]:
        """Return the constrained value, and the log of the Jacobian determinant summed over the batch."""

    @abc.abstractmethod
    def unconstrain(self, value: AnyArray) -> AnyArray:
        """Return the unconstrained form of `value`. This is the inverse of `constrain`."""

    @abc.abstractmethod
    def holds(self, value: AnyArray) -> ArrayLike:
        """Return whether `value` is inside the support and off its boundary."""

    def free_shape(self, shape: Shape) -> Shape | None:
        """Return the shape of the unconstrained form of a value, or None if no value can have this `shape`."""
        return shape

    def varies(self, shape: Shape) -> np.ndarray:
        """Return a mask of the entries that ought to take many distinct values in a run.

        `run_warnings` warns if one of them does not. An entry that the constraint fixes, such as a 0 above the diagonal
        of a Cholesky factor, is left out.
        """
        return np.ones(shape, bool)

    def farthest_bound(self) -> float:
        """Return the largest magnitude of a finite bound, or 0 if there is no such bound."""
        return 0.0

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str | tuple:
        """Pickle constants such as `free` by name, so that a test like `constraint is free` holds after unpickling."""
        return self.name if globals().get(self.name) is self else super().__reduce__()


def _cumsum(x: Array) -> Array:
    """Return the cumulative sum along the last axis.

    XLA turns `jnp.cumsum` into a costly window operation even for two numbers, so a short axis uses a masked sum. That
    sum takes quadratic time, so it is used only up to a length that was chosen by hand.
    """
    size = x.shape[-1]
    if size > 16:
        return jnp.cumsum(x, -1)
    return jnp.sum(jnp.where(np.tri(size, dtype=bool), x[..., None, :], 0), -1)


def _log_sigmoid(x: Array) -> Array:
    return -jnp.logaddexp(0, -x)


def _tolerance(value: AnyArray) -> float:
    """Return how far a start's sum or squared length may be from 1, to allow for rounding in the user's code."""
    return math.sqrt(jnp.finfo(value.dtype).eps) * 4 + 1e-6


@final
class _Free(Constraint):
    """The identity map, for a leaf that has no constraint."""

    name, requirement = "free", "finite"

    def constrain(self, free: Array) -> tuple[Array, Array]:
        return free, jnp.zeros((), free.dtype)

    def unconstrain(self, value: AnyArray) -> AnyArray:
        return value

    def holds(self, value: AnyArray) -> ArrayLike:
        return True


class _Bounds(NamedTuple):
    """The bounds of an interval, in the dtype of a value and ready to be broadcast against it."""

    lo: np.ndarray  # An infinite bound is stored as 0, here and in `hi`.
    hi: np.ndarray
    has_lo: np.ndarray
    has_hi: np.ndarray
    shifted: np.ndarray  # whether the map takes 0 to 0


@final
@dataclasses.dataclass(frozen=True, repr=False)
class _Interval(Constraint):
    """An open interval. The map is logistic, or exponential if one bound is infinite, as it is for `positive`.

    Floating-point numbers are densest near 0. The usual maps lose that resolution, because they add a term to a bound:
    in float32, `-1e6 + 2e6 * sigmoid(x)` takes only multiples of 1/16. So where 0 is inside the interval, the map is
    shifted: a constant is added to x, so that x = 0 gives 0. The map is then written with `expm1`, so that nothing
    cancels. To the sampler, the shift is only a translation of the unconstrained density.
    """

    bounds: tuple[tuple[float, float], ...]  # (lo, hi) for each element. Unlike arrays, tuples can be hashed.
    shape: Shape  # the shape of the arrays of bounds
    name: str
    requirement: str

    def _bounds_like(self, like: AnyArray) -> _Bounds:
        shape = (1,) * (like.ndim - len(self.shape)) + self.shape if self.shape else ()
        with np.errstate(over="ignore"):  # A bound beyond the range of the dtype becomes infinite.
            lo, hi = np.array(self.bounds, like.dtype).T.reshape(2, *shape)
        has_lo, has_hi = np.isfinite(lo), np.isfinite(hi)
        shifted = (lo < -_NEARLY_ZERO) & (hi > _NEARLY_ZERO)
        return _Bounds(np.nan_to_num(lo, neginf=0), np.nan_to_num(hi, posinf=0), has_lo, has_hi, shifted)

    def constrain(self, free: Array) -> tuple[Array, Array]:
        bounds = self._bounds_like(free)
        value, log_slope = free, jnp.zeros_like(free)
        # Elements with one finite bound get the exponential map, those with two the logistic map, and the rest no map.
        for mask, mapping in (
            (bounds.has_lo ^ bounds.has_hi, _exponential),
            (bounds.has_lo & bounds.has_hi, _logistic),
        ):
            if mask.any():
                # The other elements go in as 0, since an overflow in an unused result would make the gradient NaN.
                mapped, mapped_log_slope = mapping(bounds, mask, _where(mask, free, 0))
                value, log_slope = _where(mask, mapped, value), _where(mask, mapped_log_slope, log_slope)
        return value, jnp.sum(log_slope)

    def unconstrain(self, value: AnyArray) -> AnyArray:
        xp = value.__array_namespace__()
        lo, hi, has_lo, has_hi, shifted = self._bounds_like(value)

        def log_distance(bound: np.ndarray, finite: np.ndarray, sign: int) -> AnyArray:
            """Return the log of the distance from `bound` to `value`, in units of |bound| where the map is shifted."""
            plain = xp.log(xp.where(finite & ~shifted, sign * (value - bound), 1))
            return plain + xp.log1p(xp.where(finite & shifted, -value, 0) / np.where(finite & shifted, bound, 1))

        logs = log_distance(lo, has_lo, 1) - log_distance(hi, has_hi, -1)
        return xp.where(has_lo, logs, xp.where(has_hi, -logs, value))

    def holds(self, value: AnyArray) -> ArrayLike:
        lo, hi, has_lo, has_hi, _ = self._bounds_like(value)
        return (((value > lo) | ~has_lo) & ((value < hi) | ~has_hi)).all()

    def free_shape(self, shape: Shape) -> Shape | None:
        fits = all(n in (1, m) for n, m in zip(self.shape[::-1], shape[::-1], strict=False))
        return shape if fits and len(self.shape) <= len(shape) else None

    def farthest_bound(self) -> float:
        return max((abs(bound) for pair in self.bounds for bound in pair if math.isfinite(bound)), default=0.0)


def _exponential(bounds: _Bounds, mask: np.ndarray, free: Array) -> tuple[Array, Array]:
    """Return the map onto a half-line and the log of its slope. Both are valid only where `mask` is true."""
    bound, shifted = np.where(bounds.has_lo, bounds.lo, bounds.hi), bounds.shifted & mask
    value = jnp.exp(free) * np.where(bounds.has_lo, 1, -1).astype(free.dtype) + bound
    if not shifted.any():
        return value, free
    return _where(shifted, jnp.expm1(free) * -bound, value), free + np.log(np.where(shifted, abs(bound), 1))


def _logistic(bounds: _Bounds, mask: np.ndarray, free: Array) -> tuple[Array, Array]:
    """Return the map onto a bounded interval and the log of its slope. Both are valid only where `mask` is true.

    With the shift s = log(-lo / hi), `lo + (hi - lo) * sigmoid(x + s)` equals both `-lo * expm1(x) * sigmoid(-x - s)`
    and `-hi * expm1(-x) * sigmoid(x + s)`. The first is used for negative x and the second otherwise, so that neither
    overflows.
    """
    lo, hi, shifted = bounds.lo, bounds.hi, bounds.shifted & mask
    half_width, negative = np.where(mask, hi / 2 - lo / 2, 1), free < 0  # The whole width could overflow.
    logit = free + (np.log(np.where(shifted, -lo, 1)) - np.log(np.where(shifted, hi, 1))) if shifted.any() else free
    # These are the logs of the fractions of the interval that lie below and above the value.
    below, above = _log_sigmoid(logit), _log_sigmoid(-logit)
    log_slope = below + above + (np.log(half_width) + math.log(2))
    value = free
    if not shifted.all():  # Measure from the nearer bound, so that a bound at 0 keeps its resolution.
        step = half_width * (2 * jnp.exp(jnp.where(negative, below, above)))
        value = jnp.where(negative, lo + step, hi - step)
    if shifted.any():
        fraction = jnp.expm1(jnp.where(negative, free, -free)) * jnp.exp(jnp.where(negative, above, below))
        value = _where(shifted, jnp.where(negative, -lo, -hi) * fraction, value)
    return value, log_slope


def _where(mask: np.ndarray, then: Array, otherwise: ArrayLike) -> Array:
    """Return `jnp.where(mask, then, otherwise)`, with no operation if the constant `mask` is true everywhere."""
    return then if mask.all() else jnp.where(mask, then, otherwise)


def interval(lo: ArrayLike, hi: ArrayLike) -> Constraint:
    """Constrain a parameter to lie strictly between `lo` and `hi`.

    The bounds are numbers or concrete arrays, and may be infinite.
    """
    lo, hi = np.broadcast_arrays(np.asarray(as_array("lo", lo), float), np.asarray(as_array("hi", hi), float))
    if not np.all(lo < hi):
        raise ValueError(f"`lo` must be below `hi`, but they are {lo} and {hi}.")
    bounds = tuple(zip(lo.ravel().tolist(), hi.ravel().tolist(), strict=True))
    return _Interval(bounds, lo.shape, f"interval({lo}, {hi})", f"strictly between {lo} and {hi}")


@final
class _Ordered(Constraint):
    """A strictly increasing vector, whose gaps are sampled as logarithms. `positive_ordered` also starts above 0."""

    def __init__(self, from_zero: bool):
        self.from_zero = from_zero
        self.name = "positive_ordered" if from_zero else "ordered"
        self.requirement = "a strictly increasing vector" + (" of positive numbers" if from_zero else "")

    def _is_gap(self, size: int) -> np.ndarray:
        """Return a mask of the entries that are sampled as logarithms. The first of an `ordered` vector is not."""
        return (np.arange(size) > 0) | self.from_zero

    def _differences(self, value: AnyArray) -> AnyArray:
        return value.__array_namespace__().diff(value, axis=-1, prepend=value.dtype.type(0))

    def constrain(self, free: Array) -> tuple[Array, Array]:
        gap = self._is_gap(free.shape[-1])
        log_gaps = _where(gap, free, 0)
        return _cumsum(_where(gap, jnp.exp(log_gaps), free)), jnp.sum(log_gaps)

    def unconstrain(self, value: AnyArray) -> AnyArray:
        xp, gap, steps = value.__array_namespace__(), self._is_gap(value.shape[-1]), self._differences(value)
        return xp.where(gap, xp.log(xp.where(gap, steps, 1)), steps)

    def holds(self, value: AnyArray) -> ArrayLike:
        return ((self._differences(value) > 0) | ~self._is_gap(value.shape[-1])).all()

    def free_shape(self, shape: Shape) -> Shape | None:
        return shape or None


@final
class _Simplex(Constraint):
    """The softmax of a vector whose sum is 0, in an orthonormal basis: the isometric log-ratio transform.

    The transform treats all the entries alike (Egozcue et al., 2003). The n - 1 free values are padded with a 0, and
    one Householder reflection takes that vector into the plane of vectors whose sum is 0.
    """

    name, requirement = "simplex", "a vector of positive numbers with sum 1"

    def _reflect(self, x: AnyArray) -> AnyArray:
        """Apply the reflection that swaps the last unit vector with the direction of -(1, ..., 1)."""
        size = x.shape[-1]
        normal = np.full(size, size**-0.5) + (np.arange(size) == size - 1)
        normal = (normal * np.sqrt(2 / (normal @ normal))).astype(x.dtype).reshape((1,) * (x.ndim - 1) + (size,))
        return x - (x * normal).sum(-1, keepdims=True) * normal

    def constrain(self, free: Array) -> tuple[Array, Array]:
        logits = self._reflect(jnp.pad(free, [(0, 0)] * (free.ndim - 1) + [(0, 1)]))
        logits -= lax.stop_gradient(jnp.max(logits, -1, keepdims=True))
        logs = logits - jnp.log(jnp.sum(jnp.exp(logits), -1, keepdims=True))
        return jnp.exp(logs), jnp.sum(logs) + math.prod(free.shape[:-1]) * math.log(logs.shape[-1]) / 2

    def unconstrain(self, value: AnyArray) -> AnyArray:
        return self._reflect(value.__array_namespace__().log(value))[..., :-1]

    def holds(self, value: AnyArray) -> ArrayLike:
        return (value > 0).all() & (abs(value.sum(-1) - 1) < _tolerance(value)).all()

    def free_shape(self, shape: Shape) -> Shape | None:
        return (*shape[:-1], shape[-1] - 1) if shape and shape[-1] else None

    def varies(self, shape: Shape) -> np.ndarray:
        return np.full(shape, shape[-1] > 1)


@final
class _CorrCholesky(Constraint):
    """The Cholesky factor of a correlation matrix, built from its canonical partial correlations.

    Each row has length 1. From left to right, each entry below the diagonal is the fraction tanh(free) of the length
    that remains in its row, and the diagonal takes the rest. The Jacobian is that of the entries below the diagonal
    (Lewandowski, Kurowicka and Joe, 2009).
    """

    name = "corr_cholesky"
    requirement = "a square lower-triangular matrix with a positive diagonal and rows of length 1, such as jnp.eye(n)"

    def constrain(self, free: Array) -> tuple[Array, Array]:
        size = (1 + math.isqrt(1 + 8 * free.shape[-1])) // 2
        below = np.tri(size, k=-1, dtype=bool)
        angles = jnp.zeros((*free.shape[:-1], size, size), free.dtype).at[(..., *np.nonzero(below))].set(free)
        log_sech = jnp.where(below, math.log(2) - jnp.logaddexp(angles, -angles), 0)
        # Taking the fraction tanh(a) of a length leaves the fraction sqrt(1 - tanh(a)^2) = sech(a) of it.
        log_remaining = _cumsum(log_sech) - log_sech
        factor = jnp.where(np.eye(size, dtype=bool), 1, jnp.tanh(angles)) * jnp.exp(log_remaining)
        return factor, jnp.sum(jnp.where(below, 2 * log_sech + log_remaining, 0))

    def unconstrain(self, value: AnyArray) -> AnyArray:
        xp = value.__array_namespace__()
        rows, columns = np.tril_indices(value.shape[-1], -1)
        # `rest[i, j]` is the Euclidean length of row i from column j on. Entry (i, j) is tanh(free) of that length, and
        # `rest[i, j + 1]` is sech(free) of it, so their ratio is sinh(free).
        rest = xp.sqrt(xp.cumsum(value[..., ::-1] ** 2, axis=-1))[..., ::-1]
        return xp.arcsinh(value[..., rows, columns] / rest[..., rows, columns + 1])

    def holds(self, value: AnyArray) -> ArrayLike:
        xp = value.__array_namespace__()
        unit = (abs((value**2).sum(-1) - 1) < _tolerance(value)).all()
        return unit & (xp.triu(value, 1) == 0).all() & (xp.diagonal(value, axis1=-2, axis2=-1) > 0).all()

    def free_shape(self, shape: Shape) -> Shape | None:
        square = len(shape) >= 2 and shape[-1] == shape[-2]
        return (*shape[:-2], shape[-1] * (shape[-1] - 1) // 2) if square else None

    def varies(self, shape: Shape) -> np.ndarray:
        return np.broadcast_to(np.tri(shape[-1], k=-1, dtype=bool), shape)


free: Constraint = _Free()
positive: Constraint = _Interval(((0.0, math.inf),), (), "positive", "above 0")
ordered: Constraint = _Ordered(from_zero=False)
positive_ordered: Constraint = _Ordered(from_zero=True)
simplex: Constraint = _Simplex()
corr_cholesky: Constraint = _CorrCholesky()
