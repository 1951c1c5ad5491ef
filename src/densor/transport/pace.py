"""The scalars that steer an iteration: the annealing of epsilon, the over-relaxation, and when to stop."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from densor.frontends.text.kernel import define

COOLING = 0.5  # the factor on epsilon in each step of the annealing
WINDOW = 4  # the iterations over which the rate of convergence is measured
MAX_OMEGA = 1.95
NEAR_ROUNDING = 16  # an error within this factor of the resolution may be rounding alone
PATIENCE = 40  # the iterations without progress, near the resolution, that end a solve

_misfit = define("""
def misfit(float(N) w, float(N) f, float(N) best, float s) -> (error, size) {
    error +=! w(i) * abs(expm1(min((f(i) - best(i)) * s, 30)))
    size +=! w(i) * abs(best(i) * s)
}""")


class Limits(NamedTuple):
    tol: Array | float
    max_iterations: Array | int


class Pace(NamedTuple):
    limits: Limits
    goal: Array  # the error to stop at: `tol`, or less for the divergence of close measures
    resolution: Array  # the least error that rounding lets the iteration show
    heat: Array  # the log of the first epsilon over the last
    stages: Array  # the iterations that anneal
    iteration: Array
    error: Array  # inf while annealing
    omega: Array
    mark: Array  # the error when the present window began
    least: Array
    idle: Array  # iterations near the resolution since `least` last fell

    @property
    def converged(self) -> Array:
        """A goal below `tol` is pursued only until rounding may be all that is left."""
        near_rounding = (self.error <= NEAR_ROUNDING * self.resolution) & (self.error <= self.limits.tol)
        return (self.error <= self.goal) | near_rounding

    @property
    def fell_short(self) -> Array:
        """Whether to warn. `tol=0` asks for a fixed number of iterations."""
        return ~self.converged & (self.limits.tol > 0)

    @property
    def stalled(self) -> Array:
        return self.idle >= PATIENCE

    @property
    def running(self) -> Array:
        settled = (self.converged | self.stalled) & (self.limits.tol > 0)
        return ~(settled | jnp.isnan(self.error)) & (self.iteration < self.limits.max_iterations)

    def anneal(self, epsilon: Array) -> Array:
        """The epsilon of this iteration."""
        left = jnp.maximum(self.stages - self.iteration, 0).astype(epsilon.dtype)
        return epsilon * jnp.exp(self.heat * left / jnp.maximum(self.stages, 1).astype(epsilon.dtype))

    def after(self, error: Array, size: Array) -> "Pace":
        """The pace after an iteration, given its `misfit`."""
        age = self.iteration - self.stages
        # Rounded updates can reach an exact fixed point, which is no evidence of an error below the resolution.
        resolution = float(jnp.finfo(error.dtype).eps) * (1 + size / 4)
        error = jnp.where((age < 0) & ~jnp.isnan(error), np.inf, jnp.maximum(error, resolution))
        better = error < 0.99 * self.least
        idle = jnp.where(better | (age < 0) | (error > NEAR_ROUNDING * resolution), 0, self.idle + 1)
        review = age % WINDOW == 0
        omega = jnp.where(review & (age > 0), _tuned(self.omega, (error / self.mark) ** (1 / WINDOW)), self.omega)
        return self._replace(
            iteration=self.iteration + 1,
            error=error,
            resolution=resolution,
            omega=jnp.where(idle > PATIENCE // 2, 1, omega),  # over-relaxation amplifies rounding
            mark=jnp.where(review, error, self.mark),
            least=jnp.where(better, error, self.least),
            idle=idle,
        )


def first_pace(limits: Limits, spread: Array, epsilon: Array) -> Pace:
    """Anneal from `spread`, a squared length, within half the iterations."""
    heat = jnp.log(jnp.maximum(spread / epsilon, 1))
    # Every field is derived from `heat`, so that it lies on the same mesh. Otherwise `vmap` could not batch the loop
    # along an explicit axis.
    zero, unknown = jnp.zeros_like(heat, np.int32), jnp.full_like(heat, np.inf)
    tol = jnp.zeros_like(heat) + jnp.asarray(limits.tol, heat.dtype)
    most = zero + jnp.asarray(limits.max_iterations, np.int32)
    halvings = jnp.nan_to_num(jnp.ceil(heat / -float(np.log(COOLING))))
    return Pace(
        Limits(tol, most),
        goal=tol,
        resolution=jnp.zeros_like(heat),
        heat=heat,
        stages=jnp.minimum(halvings, (most // 2).astype(heat.dtype)).astype(np.int32),
        iteration=zero,
        error=unknown,
        omega=jnp.ones_like(heat),
        mark=unknown,
        least=unknown,
        idle=zero,
    )


def relax(old: Array, best: Array, omega: Array, scale: Array) -> Array:
    """Go past `best`, by the fraction `omega - 1` of a small step and by less of one that is large beside `scale`.

    Thibault, Chizat, Dossal and Papadakis (2017) limit omega so that the dual rises. This limit does so for each
    element: it keeps the overshoot of a step `d` below `log(1 + d)`, where the dual is still above its old value.
    """
    step = best - old
    return best + (omega - 1) * step / (1 + jnp.abs(step) / (2 * scale))


def misfit(weights: Array, potential: Array, best: Array, scale: Array) -> tuple[Array, Array]:
    """The L1 error of a marginal, read off an update, and the mean size of the exponents, which sets their rounding."""
    return _misfit(weights.ravel(), potential.ravel(), best.ravel(), 1 / scale)


def _tuned(omega: Array, rate: Array) -> Array:
    """The best omega, from the rate seen with this one (Hageman and Young, "Applied Iterative Methods", ch. 9)."""
    plain_rate = jnp.minimum((rate + omega - 1) ** 2 / (rate * omega**2), 1)
    best = 2 / (1 + jnp.sqrt(1 - plain_rate))
    # At or above the best omega the rate is omega - 1, or the error swings, and it says nothing of the plain rate.
    informative = (rate > (omega - 1) ** 0.75) & (rate < 1)
    return jnp.where(informative, jnp.minimum(best, jnp.minimum(1 + omega / 2, MAX_OMEGA)), 1 + 0.97 * (omega - 1))
