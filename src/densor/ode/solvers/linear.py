"""Linear systems for the implicit methods. Small ones avoid LAPACK, whose call costs more than they do."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from densor._common.control_flow import row
from densor.ode.collectives import Group
from densor.ode.solvers.base import settled

SMALL = 16


def _product(a: Array, b: Array) -> Array:
    return jnp.sum(a[:, :, None] * b[None], axis=1)


@jax.custom_jvp
def _inverse(matrix: Array) -> Array:
    """Gauss-Jordan elimination with partial pivoting."""
    size = len(matrix)
    numbers = np.arange(size, dtype=np.int32)

    def eliminate(k: Array, both: Array) -> Array:
        column = row(both.T, k)
        best = lax.argmax(jnp.where(numbers >= k, jnp.abs(column), -1), 0, jnp.int32)
        pivot = settled(row(both, best) / row(column, best))
        swapped = jnp.where((numbers == best)[:, None], row(both, k)[None], both)
        factors = jnp.where(numbers == best, row(column, k), column)
        return jnp.where((numbers == k)[:, None], pivot[None], swapped - factors[:, None] * pivot[None])

    both = jnp.concatenate([matrix, jnp.eye(size, dtype=matrix.dtype)], axis=1)
    return lax.fori_loop(jnp.int32(0), jnp.int32(size), eliminate, both)[:, size:]


@_inverse.defjvp
def _inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _inverse(*primals)
    return inverse, -_product(_product(inverse, *tangents), inverse)


def solver_for(jacobian: Array, h: Array | float, group: Group) -> Callable[[Array], Array]:
    """The function that solves (I - h jacobian) x = b, where each device of `group` has its part of x and of b."""
    solve = _factored(jnp.eye(len(jacobian), dtype=jacobian.dtype) - h * jacobian)
    return lambda b: group.own(solve(group.gather(b)))


def _factored(matrix: Array) -> Callable[[Array], Array]:
    if len(matrix) > SMALL:
        return functools.partial(jax.scipy.linalg.lu_solve, jax.scipy.linalg.lu_factor(matrix))
    inverse = _inverse(matrix)
    return lambda b: jnp.sum(inverse * b[None, :], axis=1)
