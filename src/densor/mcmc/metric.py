"""The metric (the mass matrix) of Hamiltonian Monte Carlo, and its estimation from the warm-up's draws.

The metric is stored as a factor A of the inverse mass matrix S = A A^T. A standard normal momentum p moves the position
along A p. Sampling is fastest when the change of variables by A turns the posterior into a standard normal.

`fit_metric` chooses the S that minimises the Fisher divergence from a standard normal (Seyboldt, Carlson and Carpenter,
"Preconditioning Hamiltonian Monte Carlo by minimizing Fisher divergence", arXiv 2603.18845). If Cx and Cg are the
covariances of the draws and of the log-density's gradients there, then S solves S Cg S = Cx. For a Gaussian in d
dimensions the gradient is linear in the position, so d + 1 draws give the exact covariance. The fit finds a diagonal S
first, and then corrects it along the directions in which its variance is most wrong. It runs on the host, in float64.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from threadpoolctl import ThreadpoolController

from densor._common.control_flow import while_loop
from densor._common.flattening import AnyArray

# A product with A loops over the rows of `Metric.directions`, this many in each iteration. The number was chosen by
# hand: a larger block has less loop overhead, but wastes more work on the rows of zeros that pad the last block.
_BLOCK_ROWS = 4
# Up to this dimension, A is formed as one full matrix. That is assumed, not measured, to be cheaper than the loop.
_SMALL_DIMENSION = 24
# This fraction of the draws' mean variance is added to the diagonals of Cx and Cg, so that a singular covariance still
# has a Cholesky factor.
_RIDGE = 1e-9
_MAX_SCALE = 1e15  # Scales stay between this and its reciprocal, so that their squares are finite in float32.


class MetricFactor(NamedTuple):
    """The two products with the factor A that a leapfrog step needs."""

    velocity: Callable[[Array], Array]  # A @ momentum
    force: Callable[[AnyArray], Array]  # A.T @ gradient


IDENTITY = MetricFactor(lambda momentum: momentum, lambda gradient: gradient)  # type: ignore[arg-type, return-value]


class Metric(NamedTuple):
    """The factor A = diag(scale) (I + directions^T diag(stretch) directions).

    A multiplies the component along each direction by 1 + stretch, and then each coordinate by its scale.

    The first `rank` rows of `directions` are orthonormal, and the other rows are 0. So the rank can change without
    changing a shape or compiling anything. Above `_SMALL_DIMENSION`, a product with A costs time in proportion to the
    rank. The fields are NumPy arrays on the host, and tracers inside the sampler.
    """

    scale: np.ndarray
    directions: np.ndarray
    stretch: np.ndarray
    rank: np.int32

    def factor(self) -> MetricFactor:
        """Return the products with A, in the form that is cheapest for the shape of the array `directions`."""
        num_rows, size = self.directions.shape
        if not num_rows:
            return MetricFactor(self.scale.__mul__, self.scale.__mul__)
        if size <= _SMALL_DIMENSION:
            correction = jnp.matmul(self.directions.T * self.stretch[None], self.directions, precision="highest")
            matrix = self.scale[:, None] * (np.eye(size, dtype=self.scale.dtype) + correction)
            return MetricFactor(lambda p: jnp.sum(matrix * p[None], 1), lambda g: jnp.sum(matrix * g[:, None], 0))
        return MetricFactor(lambda p: self.scale * self._stretch(p), lambda g: self._stretch(self.scale * g))

    def _stretch(self, vector: Array) -> Array:
        """Multiply `vector` by I + directions^T diag(stretch) directions, one block of rows at a time."""

        def add_block(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            row, total = carry
            block = lax.dynamic_slice_in_dim(self.directions, row, _BLOCK_ROWS, allow_negative_indices=False)
            stretch = lax.dynamic_slice_in_dim(self.stretch, row, _BLOCK_ROWS, allow_negative_indices=False)
            weights = jnp.sum(block * vector[None], 1) * stretch
            return row + _BLOCK_ROWS, total + sum(weights[n] * block[n] for n in range(_BLOCK_ROWS))

        _, total = while_loop(lambda carry: carry[0] < self.rank, add_block, (jnp.int32(0), vector), self)
        return total


def diagonal_metric(scale: np.ndarray, max_rank: int) -> Metric:
    """Return a diagonal metric that has room for `max_rank` directions."""
    rows = -(-max_rank // _BLOCK_ROWS) * _BLOCK_ROWS
    return Metric(scale, np.zeros((rows, len(scale)), scale.dtype), np.zeros(rows, scale.dtype), np.int32(0))


class _OneBlasThread:
    """A context in which BLAS uses one thread. Several chains may be inside it, and the last to leave lifts the limit.

    BLAS's own threads would compete with the chains for the cores, and make the draws depend on the number of cores.
    """

    def __init__(self) -> None:
        self.controller, self.lock, self.users = ThreadpoolController(), threading.Lock(), 0

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        with self.lock:
            if not self.users:
                self.limit = self.controller.limit(limits=1, user_api="blas")
            self.users += 1
        try:
            yield
        finally:
            with self.lock:
                self.users -= 1
                if not self.users:
                    self.limit.restore_original_limits()


_one_blas_thread = _OneBlasThread()


def fit_metric(
    old: Metric, x: np.ndarray, gradient: np.ndarray, max_rank: int, cutoff: float | None
) -> tuple[Metric, float]:
    """Fit a metric to rows of draws and gradients. Return the new metric, and a factor for the step size.

    A step size that suited the metric `old` suits the new metric once it is multiplied by that factor.

    The metric has at most `max_rank` directions: those along which the diagonal's variance is too large or too small by
    a factor of over `cutoff`. If `cutoff` is None, it is chosen from the draws. A coordinate in which the draws or the
    gradients do not vary keeps its scale from `old`.
    """
    with np.errstate(all="ignore"), _one_blas_thread():
        x, gradient = _centred(x), _centred(gradient)
        # For a diagonal S, S Cg S = Cx gives S = sqrt(Cx / Cg), and the scale is the square root of S.
        scale = (np.einsum("ij,ij->j", x, x) / np.einsum("ij,ij->j", gradient, gradient)) ** 0.25
        known = np.isfinite(scale) & (scale > 0)
        if not known.any():
            return old, 1.0
        scale = np.where(known, np.clip(scale, 1 / _MAX_SCALE, _MAX_SCALE), old.scale)
        new = diagonal_metric(scale.astype(old.scale.dtype), len(old.directions))
        if max_rank and known.sum() > 1:
            whitened = np.where(known, x / scale, 0), np.where(known, gradient * scale, 0)
            new = _add_directions(new, *whitened, max_rank, cutoff)
        ratio = _force_norm(old, gradient) / _force_norm(new, gradient)
    return new, float(ratio) if np.isfinite(ratio) and ratio > 0 else 1.0


def _centred(rows: np.ndarray) -> np.ndarray:
    rows = rows.astype(np.float64) - rows[0]  # Subtracting a row first makes a constant column exactly 0.
    return rows - rows.mean(0)


def _force_norm(metric: Metric, gradient: np.ndarray) -> np.floating:
    """Return the norm of the gradients after A.T is applied, to which a good step size is inversely proportional."""
    scaled, directions = gradient * metric.scale, metric.directions[: metric.rank]
    return np.linalg.norm(scaled + (scaled @ directions.T * metric.stretch[: metric.rank]) @ directions)


def _add_directions(metric: Metric, x: np.ndarray, gradient: np.ndarray, max_rank: int, cutoff: float | None) -> Metric:
    """Write directions into the arrays of the diagonal `metric`, and return the metric with its new rank.

    `x` is centred and divided by the metric's scale, and `gradient` is centred and multiplied by that scale.
    """
    try:
        # If the draws and gradients are too few to span the space, S Cg S = Cx is solved in their span.
        basis = _orthonormal_basis(np.concatenate([x, gradient])) if 2 * len(x) < x.shape[1] else None
        if basis is not None:
            x, gradient = x @ basis.T, gradient @ basis.T
        variances, directions = _solve_inverse_mass(x, gradient)
        # `x` has been divided by the diagonal metric's scale, so that metric gives every direction a variance of 1. A
        # direction's strength is how far its fitted variance is from 1, on a log scale.
        strength = np.abs(np.log(variances))
        if cutoff is None:
            # Both cutoffs were chosen by hand. In a small dimension the metric is applied as a full matrix, so further
            # directions cost nothing and weaker ones are worth keeping.
            cutoff = 1.2 if len(metric.scale) <= _SMALL_DIMENSION else 2.0
            if strength[0] > np.log(cutoff) and not _is_well_determined(x, gradient, variances, directions):
                cutoff = max(cutoff, _validated_cutoff(x, gradient))
    except np.linalg.LinAlgError:
        return metric
    rank = min(int(np.sum(strength > np.log(cutoff))), max_rank) if np.isfinite(strength).all() else 0
    metric.directions[:rank] = directions[:rank] if basis is None else directions[:rank] @ basis
    metric.stretch[:rank] = np.sqrt(variances[:rank]) - 1
    return metric._replace(rank=np.int32(rank))


def _is_well_determined(x: np.ndarray, gradient: np.ndarray, variances: np.ndarray, directions: np.ndarray) -> bool:
    """Return whether the draws outnumber the dimensions, and the fitted Gaussian predicts their gradients closely.

    The directions of such a fit are trusted without the test on held-out draws that `_validated_cutoff` makes.
    """
    sd = np.sqrt(variances)
    whitened = x @ directions.T / sd
    # If the fit is exact, the whitened draws are standard normal, so each whitened gradient is minus its draw.
    residual = np.sum((whitened + gradient @ directions.T * sd) ** 2) / np.sum(whitened**2)
    # A linear regression on n draws in d dimensions has an expected squared error in its coefficients of about the
    # residual times d / (n - d - 2). The fit is trusted if that error is under 1%.
    degrees_of_freedom = len(x) - x.shape[1] - 2
    return bool(degrees_of_freedom > 0 and residual * x.shape[1] / degrees_of_freedom < 0.01)


def _validated_cutoff(x: np.ndarray, gradient: np.ndarray) -> float:
    """Return the cutoff with which a fit to three quarters of the draws has the least Fisher divergence on the rest.

    This guards against heavy tails, whose outliers look like directions of high variance.
    """
    split = 3 * len(x) // 4
    variances, directions = _solve_inverse_mass(x[:split], gradient[:split])
    x_squares, gradient_squares = (np.sum((rows[split:] @ directions.T) ** 2, 0) for rows in (x, gradient))
    # A direction that is given the variance v adds x_squares / v + gradient_squares * v to the held-out divergence, up
    # to a constant. So each term below is the change from using a direction's fitted variance in place of 1. The best
    # rank is the one whose terms have the least sum.
    rank = np.argmin(np.cumsum(np.append(0, x_squares * (1 / variances - 1) + gradient_squares * (variances - 1))))
    strength = np.abs(np.log(variances))
    if rank == 0:  # No direction helps, so the cutoff is set far above the strongest one.
        return np.exp(strength[0] * 2)
    # This cutoff is the factor by which the first omitted direction's variance differs from 1, or 1 if none is omitted.
    return np.exp(strength[rank] if rank < len(strength) else 0)


def _orthonormal_basis(rows: np.ndarray) -> np.ndarray:
    """Return orthonormal rows that span `rows`. The Gram matrix keeps the cost linear in the length of a row."""
    squares, vectors = np.linalg.eigh(rows @ rows.T)
    kept = squares > squares[-1] * 1e-10
    return (vectors[:, kept] / np.sqrt(squares[kept])).T @ rows


def _solve_inverse_mass(x: np.ndarray, gradient: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Solve S Cg S = Cx. Return the eigenvalues of S, farthest from 1 first, and its eigenvectors as rows.

    Working with the Cholesky factors Lx and Lg of the covariances keeps the condition number low. If Lg^T Lx has the
    singular value decomposition U D V^T, then S = Lx V D^-1 V^T Lx^T.
    """
    covariances = np.stack([x.T @ x, gradient.T @ gradient])
    ridge = _RIDGE * np.trace(covariances[0]) / x.shape[1] * np.eye(x.shape[1])
    x_factor, gradient_factor = np.linalg.cholesky(covariances + ridge)
    _, singular, right = np.linalg.svd(gradient_factor.T @ x_factor)
    factor = x_factor @ right.T / np.sqrt(singular)
    variances, vectors = np.linalg.eigh(factor @ factor.T)
    order = np.argsort(-np.abs(np.log(variances)))
    return variances[order], vectors.T[order]
