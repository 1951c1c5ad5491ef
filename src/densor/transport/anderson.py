"""Damped Anderson acceleration of a fixed-point iteration `x <- update(x)`.

The *residual* is `update(x) - x`. Each of the last few steps shows how a change in `x` changes the update and the
residual. Anderson's method (1965; see Walker and Ni, "Anderson acceleration for fixed-point iterations", 2011) finds
the combination of those changes that best cancels the present residual, and moves the update by that combination. On
a linear problem it behaves like GMRES, and so takes about the square root of the plain iteration's number of steps.

Along some directions the residual hardly changes, as when a little mass must cross between two far clusters. Undamped
Anderson acceleration then cannot tell how far to move, or even which way. So, as in the Levenberg-Marquardt method, the
least-squares problem pretends that each remembered step `s` lowered the residual by `damping * s` more than it really
did. The move along such a direction is then the residual divided by the damping. The caller tests each proposal, and
the damping falls after a success and rises after a failure. The moves thus grow geometrically until they overshoot, and
then shrink. A failed proposal is remembered too, since it shows where the residual starts to change.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from densor._common.control_flow import row, with_row
from densor.frontends.text.kernel import define

# These numbers were chosen by hand, from trials on small transport problems with uniform, clustered and very unequally
# weighted points. Other memories, damping factors and ridges took about as many iterations.
_MEMORY = 5  # the number of steps that are remembered
_FIRST_DAMPING, _LEAST_DAMPING, _DAMPING_FACTOR = 0.1, 1e-7, 3.0
_RIDGE = 1e-5  # The diagonal of the normal equations is raised by this fraction, since the steps are nearly parallel.
_MAX_FAILURES = 4  # After this many failed proposals in a row comes a plain update, which cannot fail.
# For a large `x`, fewer steps are remembered (but at least one), so that `History.steps` has at most this many
# elements. Little is lost, because a large transport problem starts from the solution of a coarser one, and so needs
# few steps.
_MAX_ELEMENTS = 1 << 22

# `effect` is the amount by which step `k` lowers the residual. The last column of the result is the right side.
_normal_equations = define("""
def normal_equations(float(K, N) s, float(K, N) u, float(N) residual, float(N) w, float damping) -> (products) {
    products(k, l) +=! w(n) * effect * (l < K ? s(l, n) - u(l, n) + damping * s(l, n) : residual(n))
        where l in 0:K + 1, effect = s(k, n) - u(k, n) + damping * s(k, n)
}""")


class History(NamedTuple):
    """The last few steps, flattened. A row of zeros stands for a step that has not been taken."""

    steps: Array  # Each row is a change of `x`.
    responses: Array  # Each row is the change of `update(x)` that the step caused.
    length: Array  # the number of steps so far, which says which row is the oldest
    damping: Array
    failures: Array  # the number of proposals in a row that have failed

    @staticmethod
    def empty(x: Array) -> "History":
        shape = min(max(_MAX_ELEMENTS // x.size, 1), _MEMORY), x.size
        # Every field is derived from `x`, so that all of them lie on its device mesh.
        zero = jnp.zeros_like(x.sum())
        steps, responses = (jnp.broadcast_to(zero, shape) for _ in range(2))
        length, failures = (jnp.zeros_like(zero, np.int32) for _ in range(2))
        return History(steps, responses, length, zero + _FIRST_DAMPING, failures)

    @property
    def can_propose(self) -> Array:
        return (self.length > 0) & (self.failures < _MAX_FAILURES)

    def proposal(self, residual: Array, weights: Array) -> Array:
        """Return the move to add to the plain update. `weights` define the norm of the least-squares problem."""
        products = _normal_equations(self.steps, self.responses, residual.ravel(), weights.ravel(), self.damping)
        coefficients = _solve_normal_equations(products)
        first, *rest = (coefficients[n] * self.responses[n] for n in range(len(coefficients)))
        return sum(rest, first).reshape(residual.shape)

    def after(self, step: Array, response: Array, is_recorded: Array, succeeded: Array) -> Self:
        """Return the history after one more step.

        Unless `is_recorded`, the oldest step is forgotten and none is added.
        """
        is_oldest = (np.arange(len(self.steps), dtype=np.int32) == self.length % len(self.steps))[:, None]
        steps, responses = (
            jnp.where(is_oldest, jnp.where(is_recorded, new.reshape(1, -1), 0), rows)
            for rows, new in ((self.steps, step), (self.responses, response))
        )
        damping = jnp.where(succeeded, self.damping / _DAMPING_FACTOR, self.damping * _DAMPING_FACTOR)
        damping = jnp.where(is_recorded | ~succeeded, jnp.clip(damping, _LEAST_DAMPING, 1), self.damping)
        failures = jnp.where(succeeded, 0, self.failures + 1)
        return type(self)(steps, responses, self.length + is_recorded.astype(np.int32), damping, failures)


def _solve_normal_equations(rows: Array) -> Array:
    """Solve by Gauss-Jordan elimination. The last column is the right side, and the unknown of a row of zeros is 0."""

    def eliminate(n: Array, rows: Array) -> Array:
        pivot, column = row(rows, n), lax.dynamic_index_in_dim(rows, n, 1, allow_negative_indices=False)
        pivot /= row(pivot, n)
        return with_row(rows - column * pivot[None], n, pivot)

    raised = jnp.where(np.eye(*rows.shape, dtype=np.bool_), jnp.where(rows > 0, rows * (1 + _RIDGE), 1), rows)
    return lax.fori_loop(np.int32(0), np.int32(len(rows)), eliminate, raised)[:, -1]
