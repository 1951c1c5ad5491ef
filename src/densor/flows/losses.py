"""Losses that train a continuous normalizing flow with `dn.train.fit`. Set their options with `functools.partial`.

A batch is an array of points, or a pair (points, conditions). A *condition* is further data that the flow's density
depends on, and the *field* is the velocity with which the flow moves a point (see `CNF` in `cnf.py`).
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from densor._common.arguments import as_key, as_positive
from densor._common.jax_compat import is_traced
from densor._common.pytrees import PyTree
from densor.flows.cnf import CNF, as_rows, conditions_for
from densor.flows.dynamics import velocity_at


def _unpacked(flow: CNF, batch: PyTree) -> tuple[Array, PyTree]:
    """Check a batch, and return its points as rows with a condition for each row."""
    if not isinstance(flow, CNF):
        raise TypeError(f"`flow` must be a CNF, not {type(flow).__name__}.")
    pair = isinstance(batch, tuple | list)
    if not (len(batch) in (1, 2) if pair else hasattr(batch, "shape")):
        hint = "" if pair else " Make named arrays its columns. For a sampler's result, `as_matrix()` does that."
        raise TypeError(f"`batch` must be an array of points, or a pair (points, conditions).{hint}")
    x, condition = (batch[0], batch[1] if len(batch) == 2 else None) if pair else (batch, None)
    rows, leading = as_rows("batch", x, flow.dim)
    return rows, conditions_for(condition, leading)


def likelihood_loss(
    flow: CNF, batch: PyTree, key: Array, *, kinetic: float = 0.0, jacobian: float = 0.0, with_metrics: bool = False
) -> Array | tuple[Array, dict[str, Array]]:
    """Return the mean negative log-likelihood, in nats. A failed ODE solve gives NaN, and a warning with the cause.

    Args:
        kinetic, jacobian: Weights of two penalties: the integrals along each path of the squared speed, and of the
            squared Frobenius norm of the field's Jacobian. The penalties keep paths straight and the field smooth,
            which makes the solves cheaper (Finlay et al., 2020).
        with_metrics: Also return a dict with the means of the negative log-likelihood ("nll"), of the evaluations of
            the field ("num_evaluations") and of the penalties, for `fit(has_aux=True)`.
    """
    x, condition = _unpacked(flow, batch)
    given = {"kinetic": kinetic, "jacobian": jacobian}
    weights = {name: as_positive(name, w) for name, w in given.items() if is_traced(w) or not np.array_equal(w, 0)}
    results = flow.integrals(x, *weights, key=key, condition=condition, throw="warn")
    metrics = {"nll": -jnp.mean(results.pop("log_prob"))} | {name: jnp.mean(each) for name, each in results.items()}
    loss = sum((weight * metrics[name] for name, weight in weights.items()), metrics["nll"])
    return (loss, metrics) if with_metrics else loss


def flow_matching_loss(flow: CNF, batch: PyTree, key: Array, *, pairing: float | None = None) -> Array:
    """Return the mean squared error between the field and the velocity of straight paths from noise to the points.

    This is flow matching (Lipman et al., 2023), which solves no ODE. With `pairing`, each point's noise is drawn from
    an entropic transport plan between the batch and an equal number of noise points, which straightens the flow (Tong
    et al., 2024). `pairing` is that plan's regularisation epsilon, as a fraction of the mean squared distance between
    noise and the centred points. A good value to start with is 0.05.
    """
    x, condition = _unpacked(flow, batch)
    x = flow.units.to_standard(x)
    flow._check_field(x, condition)  # This may warn that the field's potential is not smooth.
    for_noise, for_times, for_pairs = jax.random.split(as_key(key), 3)
    z, t = jax.random.normal(for_noise, x.shape, x.dtype), jax.random.uniform(for_times, (len(x),), x.dtype)
    if pairing is not None:
        if condition is not None:
            raise ValueError("`pairing` cannot be used with conditions: each condition's noise would not be normal.")
        z = z[_partners(jax.lax.stop_gradient(x), z, as_positive("pairing", pairing), for_pairs)]
    velocity = jax.vmap(lambda *point: velocity_at(flow.field, *point))(t, z + t[:, None] * (x - z), condition)
    return jnp.mean(jnp.sum((velocity - (x - z)) ** 2, 1))


def _partners(x: Array, z: Array, fraction: float, key: Array) -> Array:
    """Return, for each point of `x`, the index of a noise point of `z` that is drawn from the transport plan."""
    from densor import transport  # This is imported late, because it loads the kernel compiler.

    # The mean squared distance between standard normal noise and the centred `x` is the sum of their variances over all
    # coordinates.
    epsilon = fraction * (jnp.sum(jnp.var(x, 0)) + x.shape[1])
    return transport.sinkhorn(transport.Cloud(x), transport.Cloud(z), epsilon=epsilon, tol=1e-2).plan.sample(key)
