"""The metric that minimises the Fisher divergence from a standard normal, from draws and their gradients.

Seyboldt, Carlson and Carpenter, "Preconditioning Hamiltonian Monte Carlo by minimizing Fisher divergence", arXiv
2603.18845. With Cx and Cg the covariances of the draws and of the gradients, the inverse mass S solves S Cg S = Cx.
For a Gaussian that is exact from one draw more than its dimension. This runs on the host, in float64.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from densor.mcmc.metric import SMALL, Metric, diagonal

_RIDGE = 1e-9
_WIDEST = 1e15  # of the scales, so that their squares are finite in float32


class _OneBlasThread:
    """BLAS's own threads would fight the chains for the cores, and make the draws depend on how many there are."""

    def __init__(self) -> None:
        self.controller, self.lock, self.users = ThreadpoolController(), threading.Lock(), 0
        self.limit: Any = None

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        with self.lock:
            self.limit = self.limit if self.users else self.controller.limit(limits=1, user_api="blas")
            self.users += 1
        try:
            yield
        finally:
            with self.lock:
                self.users -= 1
                if not self.users:
                    self.limit.restore_original_limits()


_one_blas_thread = _OneBlasThread()


def refit(
    old: Metric, x: np.ndarray, gradient: np.ndarray, most_rank: int, cutoff: float | None
) -> tuple[Metric, float]:
    """A new metric, and about how much longer its steps can be than the old one's.

    It has at most `most_rank` directions: those whose variance is off the diagonal's by a factor of over `cutoff`.
    With None, the draws decide that.
    """
    with np.errstate(all="ignore"), _one_blas_thread():
        x, gradient = _centred(x), _centred(gradient)
        scale = (np.einsum("ij,ij->j", x, x) / np.einsum("ij,ij->j", gradient, gradient)) ** 0.25
        known = np.isfinite(scale) & (scale > 0)
        if not known.any():
            return old, 1.0
        scale = np.where(known, np.clip(scale, 1 / _WIDEST, _WIDEST), old.scale)
        new = diagonal(scale.astype(old.scale.dtype), len(old.directions))
        if most_rank and known.sum() > 1:
            whitened = np.where(known, x / scale, 0), np.where(known, gradient * scale, 0)
            new = _with_directions(new, *whitened, most_rank, cutoff)
        ratio = _force(old, gradient) / _force(new, gradient)
    return new, float(ratio) if np.isfinite(ratio) and ratio > 0 else 1.0


def _centred(rows: np.ndarray) -> np.ndarray:
    rows = rows.astype(np.float64) - rows[0]  # exactly 0 in a column that is constant
    return rows - rows.mean(0)


def _force(metric: Metric, gradient: np.ndarray) -> Any:
    """The size of the gradients as the metric sees them, to which the step size is inversely proportional."""
    scaled, directions = gradient * metric.scale, metric.directions[: metric.rank]
    return np.linalg.norm(scaled + (scaled @ directions.T * metric.stretch[: metric.rank]) @ directions)


def _with_directions(
    metric: Metric, x: np.ndarray, gradient: np.ndarray, most_rank: int, cutoff: float | None
) -> Metric:
    try:
        basis = _span(np.concatenate([x, gradient])) if 2 * len(x) < x.shape[1] else None
        if basis is not None:
            x, gradient = x @ basis.T, gradient @ basis.T
        variances, directions = _solve(x, gradient)
        strength = np.abs(np.log(variances))
        if cutoff is None:
            cutoff = _least_cutoff(len(metric.scale))
            if strength[0] > np.log(cutoff) and not _is_sure(x, gradient, variances, directions):
                cutoff = max(cutoff, _validated_cutoff(x, gradient))
    except np.linalg.LinAlgError:
        return metric
    rank = min(int(np.sum(strength > np.log(cutoff))), most_rank) if np.isfinite(strength).all() else 0
    metric.directions[:rank] = directions[:rank] if basis is None else directions[:rank] @ basis
    metric.stretch[:rank] = np.sqrt(variances[:rank]) - 1
    return metric._replace(rank=np.int32(rank))


def _least_cutoff(size: int) -> float:
    """Weak directions are worth having only where they cost nothing."""
    return 1.2 if size <= SMALL else 2.0


def _is_sure(x: np.ndarray, gradient: np.ndarray, variances: np.ndarray, directions: np.ndarray) -> bool:
    """Whether there are more draws than dimensions, and the fit explains nearly all of them."""
    root = np.sqrt(variances)
    whitened = x @ directions.T / root
    residual = np.sum((whitened + gradient @ directions.T * root) ** 2) / np.sum(whitened**2)
    spare = len(x) - x.shape[1] - 2
    return bool(spare > 0 and residual * x.shape[1] / spare < 0.01)


def _validated_cutoff(x: np.ndarray, gradient: np.ndarray) -> float:
    """The cutoff with which a fit to three quarters of the draws does best on the rest. Heavy tails fake directions."""
    split = 3 * len(x) // 4
    variances, directions = _solve(x[:split], gradient[:split])
    of_x, of_gradient = (np.sum((rows[split:] @ directions.T) ** 2, 0) for rows in (x, gradient))
    best = np.argmin(np.cumsum(np.append(0, of_x * (1 / variances - 1) + of_gradient * (variances - 1))))
    strength = np.abs(np.log(variances))
    return np.exp(strength[0] * 2 if best == 0 else strength[best] if best < len(strength) else 0)


def _span(rows: np.ndarray) -> np.ndarray:
    """Orthonormal rows that span `rows`, through their Gram matrix, so that nothing is quadratic in their length."""
    squares, vectors = np.linalg.eigh(rows @ rows.T)
    kept = squares > squares[-1] * 1e-10
    return (vectors[:, kept] / np.sqrt(squares[kept])).T @ rows


def _solve(x: np.ndarray, gradient: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues and eigenvectors of S, farthest from 1 first. Cholesky factors keep the condition number low."""
    covariances = np.stack([x.T @ x, gradient.T @ gradient])
    ridge = _RIDGE * np.trace(covariances[0]) / x.shape[1] * np.eye(x.shape[1])
    of_x, of_gradient = np.linalg.cholesky(covariances + ridge)
    _, singular, right = np.linalg.svd(of_gradient.T @ of_x)
    factor = of_x @ right.T / np.sqrt(singular)
    variances, vectors = np.linalg.eigh(factor @ factor.T)
    order = np.argsort(-np.abs(np.log(variances)))
    return variances[order], vectors.T[order]
