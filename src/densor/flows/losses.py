"""Losses for `dn.train.fit`. Set their options with `functools.partial`.

A batch is an array of points, or a pair of that and their conditions.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from densor._common.arguments import as_key, as_positive
from densor._common.jax_compat import is_traced
from densor.flows.cnf import CNF, as_rows, conditions_for
from densor.flows.dynamics import velocity_at


def _unpacked(flow: CNF, batch: Any) -> tuple[Array, Any]:
    if not isinstance(flow, CNF):
        raise TypeError(f"`flow` must be a CNF, not {type(flow).__name__}.")
    pair = isinstance(batch, tuple | list)
    if len(batch) not in (1, 2) if pair else not hasattr(batch, "shape"):
        hint = " Make named arrays its columns. For a sampler's result, `as_matrix()` does that." * (not pair)
        raise TypeError(f"`batch` must be an array of points, or a pair (points, conditions).{hint}")
    x, condition = (*batch, None)[:2] if pair else (batch, None)
    rows, leading = as_rows("batch", x, flow.dim)
    return rows, conditions_for(condition, leading)


def likelihood_loss(
    flow: CNF, batch: Any, key: Array, *, kinetic: float = 0.0, jacobian: float = 0.0, with_metrics: bool = False
) -> Any:
    """The mean negative log-likelihood, in nats. A failed solve gives NaN and a warning that says which and why.

    Args:
        kinetic, jacobian: Weights of the integrals of the squared speed and of the Jacobian's squared norm. They keep
            paths straight and the field smooth, and so the solves cheap (Finlay et al., 2020).
        with_metrics: Also return a dict of "nll", "num_evaluations" and the penalties, for `fit(has_aux=True)`.
    """
    x, condition = _unpacked(flow, batch)
    given = {"kinetic": kinetic, "jacobian": jacobian}
    weights = {name: as_positive(name, w) for name, w in given.items() if is_traced(w) or not np.array_equal(w, 0)}
    found = flow.integrals(x, *weights, key=key, condition=condition, throw="warn")
    metrics = {"nll": -jnp.mean(found.pop("log_prob"))} | {name: jnp.mean(each) for name, each in found.items()}
    loss = sum((weight * metrics[name] for name, weight in weights.items()), metrics["nll"])
    return (loss, metrics) if with_metrics else loss


def flow_matching_loss(flow: CNF, batch: Any, key: Array, *, pairing: float | None = None) -> Array:
    """The mean squared gap between the field and straight paths from noise to the points (Lipman et al., 2023).

    It solves no ODE. With `pairing`, each point's noise is drawn from an entropic transport plan between the batch and
    as much noise, which straightens the flow (Tong et al., 2024). `pairing` is that plan's epsilon, as a share of the
    mean squared distance; 0.05 is a good start.
    """
    x, condition = _unpacked(flow, batch)
    x = flow.units.to_standard(x)
    flow._check_field(x, condition)
    for_noise, for_times, for_pairs = jax.random.split(as_key(key), 3)
    z, t = jax.random.normal(for_noise, x.shape, x.dtype), jax.random.uniform(for_times, (len(x),), x.dtype)
    if pairing is not None:
        if condition is not None:
            raise ValueError("`pairing` cannot be used with conditions: each condition's noise would not be normal.")
        z = z[_partners(jax.lax.stop_gradient(x), z, as_positive("pairing", pairing), for_pairs)]
    velocity = jax.vmap(lambda *point: velocity_at(flow.field, *point))(t, z + t[:, None] * (x - z), condition)
    return jnp.mean(jnp.sum((velocity - (x - z)) ** 2, 1))


def _partners(x: Array, z: Array, share: float, key: Array) -> Array:
    from densor import transport  # which loads the compiler

    epsilon = share * (jnp.sum(jnp.var(x, 0)) + x.shape[1])
    return transport.sinkhorn(transport.Cloud(x), transport.Cloud(z), epsilon=epsilon, tol=1e-2).plan.sample(key)
