"""The continuous normalizing flow (Chen et al., 2018; Grathwohl et al., 2019)."""

import contextlib
import inspect
import math
from collections.abc import Callable
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from densor import ode
from densor._common import printing
from densor._common.arguments import as_array, as_count, as_key, check_callable, check_choice, check_finite
from densor._common.jax_compat import unsharded
from densor._common.pytrees import is_array, is_inexact, named_leaves
from densor.flows.dynamics import Dynamics, Ends, Given, integrate, velocity_at
from densor.flows.fields import GradientField
from densor.flows.smoothness import find_kink, warn_of_kink, warning_when_differentiated
from densor.flows.units import Units
from densor.ode.api import check_options

_DIVERGENCES = ("exact", "hutchinson")
_PARAMETERS = inspect.signature(ode.solve).parameters.values()
_OPTIONS = [
    each.name for each in _PARAMETERS if each.kind is each.KEYWORD_ONLY and each.name not in ("saveat", "event")
]
_DEFAULTS = {"rtol": 1e-5, "atol": 1e-5}  # a log-density matters absolutely, and starts from 0


class CNF(eqx.Module):
    """The density at t = 1 of points that start as a standard normal at t = 0 and move with `field`.

    Every method takes points of shape (..., dim), and each point's result is independent of the others. A `condition`
    is passed on as `field(t, x, condition)`: one for each point if its shape starts like theirs, or else one for all.

    Args:
        field: `field(t, x)` gives the velocity of one point. Its arrays are the flow's parameters.
        dim: The dimension of a point.
        divergence: "exact", or "hutchinson" for an unbiased estimate, which needs a key and suits many dimensions.
        mean, scale: Roughly the data's, as a number or one for each axis. The field then moves `(x - mean) / scale`,
            while points and densities stay in the data's units. They are not trained.
        solve_options: Options of `dn.ode.solve`, such as `solver`, `rtol` and `adjoint`.

    >>> flow = CNF(lambda t, x: x, 1)  # which stretches by e
    >>> round(float(flow.log_prob(jnp.zeros(1))), 3)
    -1.919
    """

    field: Callable[..., Array]
    dim: int = eqx.field(static=True)
    divergence: str = eqx.field(static=True)
    units: Units = eqx.field(static=True)
    _options: tuple[tuple[str, Any], ...] = eqx.field(static=True)
    _checked: bool = eqx.field(static=True)
    _kink: str | None = eqx.field(static=True)  # the operation that makes the potential not smooth, if one was found

    def __init__(
        self,
        field: Callable[..., Array],
        dim: int,
        *,
        divergence: Literal["exact", "hutchinson"] = "exact",
        mean: Any = 0.0,
        scale: Any = 1.0,
        **solve_options: Any,
    ):
        check_callable("field", field)
        check_choice("divergence", divergence, _DIVERGENCES)
        _check_names(solve_options)
        check_options(solve_options)
        self.field, self.dim, self.divergence = field, as_count("dim", dim, 1), divergence
        self.units = Units.of(mean, scale, self.dim)
        self._options = tuple(sorted((name, _hashable(x)) for name, x in {**_DEFAULTS, **solve_options}.items()))
        self._checked, self._kink = _check_now(field, dim)

    @property
    def solve_options(self) -> dict[str, Any]:
        """What the flow passes to `dn.ode.solve`."""
        return dict(self._options)

    def with_options(self, **options: Any) -> "CNF":
        """The same field with some keyword arguments of `CNF` changed."""
        own = {"divergence": self.divergence, "mean": self.units.mean, "scale": self.units.scale}
        return CNF(self.field, self.dim, **{**own, **self.solve_options, **options})

    def log_prob(self, x: Any, *, key: Array | None = None, condition: Any = None) -> Array:
        """The log-density at `x`. Hutchinson's estimate needs `key`."""
        return self.integrals(x, key=key, condition=condition)["log_prob"]

    def integrals(
        self, x: Any, *extra: str, key: Array | None = None, condition: Any = None, **options: Any
    ) -> dict[str, Array]:
        """For each point "log_prob", "num_evaluations" of the field, and each of `extra` along its path.

        "kinetic" is the integral of the squared speed, and "jacobian" that of the Jacobian's squared Frobenius norm.
        `options` override the flow's solve options.
        """
        for name in set(extra) - {"kinetic", "jacobian"}:
            raise ValueError(f'An integral is "kinetic" or "jacobian", not {name!r}.')
        _check_names(options)
        state, evaluations = self._solve("x", x, 1.0, 0.0, condition, ("divergence", *extra), key, **options)
        log_prob = _log_density(state["x"], state["divergence"], self.units.log_volume)
        found = {"log_prob": log_prob, "num_evaluations": evaluations}
        return found | {name: -state[name] for name in extra}

    def sample(self, n: int, *, key: Array, condition: Any = None) -> Array:
        """`n` draws, of shape (n, dim)."""
        return self.forward(self._base(n, key)[0], condition=condition)

    def sample_and_log_prob(self, n: int, *, key: Array, condition: Any = None) -> tuple[Array, Array]:
        """The draws of `sample` with their log-densities, from one solve."""
        z, key = self._base(n, key)
        state, _ = self._solve("z", z, 0.0, 1.0, condition, ("divergence",), key)
        return self.units.to_data(state["x"]), _log_density(z, -state["divergence"], self.units.log_volume)

    def forward(self, z: Any, *, condition: Any = None) -> Array:
        """From the normal at t = 0 to the data at t = 1."""
        return self.units.to_data(self._solve("z", z, 0.0, 1.0, condition).state["x"])

    def inverse(self, x: Any, *, condition: Any = None) -> Array:
        """From the data at t = 1 to the normal at t = 0."""
        return self._solve("x", x, 1.0, 0.0, condition).state["x"]

    def trajectory(self, x: Any, ts: Any, *, condition: Any = None) -> Array:
        """Where points that are at `x` at time `ts[0]` are at each of `ts`, rising or falling. Time comes first."""
        if np.ndim(ts) != 1 or not len(ts):
            raise ValueError(f"`ts` must be a list of times, not of shape {np.shape(ts)}.")
        paths = self._solve("x", x, ts[0], ts[-1], condition, saveat=jnp.asarray(ts)).state["x"]
        return self.units.to_data(jnp.moveaxis(paths, -2, 0))

    def velocity(self, t: Any, x: Any, *, condition: Any = None) -> Array:
        """The rate at which `trajectory` moves the points `x` at time `t`."""
        rows, leading = as_rows("x", x, self.dim)
        t, conditions = jnp.asarray(t, rows.dtype), conditions_for(condition, leading)
        found = jax.vmap(lambda *point: velocity_at(self.field, t, *point))(self.units.to_standard(rows), conditions)
        return self.units.scaled(found).reshape(*leading, self.dim)

    def __repr__(self) -> str:
        field = getattr(self.field, "__name__", type(self.field).__name__)
        count = sum(leaf.size for leaf in jax.tree.leaves(self.field) if is_inexact(leaf))
        where = f"{field} in {printing.counted(self.dim, 'dimension')}"
        return printing.one_line(self, where, printing.counted(count, "parameter"), f"{self.divergence} divergence")

    def _base(self, n: int, key: Array) -> tuple[Array, Array]:
        for_points, rest = jax.random.split(as_key(key))
        return jax.random.normal(for_points, (as_count("n", n), self.dim)), rest

    def _solve(
        self,
        name: str,
        x: Any,
        t0: Any,
        t1: Any,
        condition: Any,
        integrals: tuple[str, ...] = (),
        key: Any = None,
        **options: Any,
    ) -> Ends:
        """From "x" in the data's units, or from the standard "z". The ends are standardised."""
        rows, leading = as_rows(name, x, self.dim)
        rows = self.units.to_standard(rows) if name == "x" else rows
        given = Given(conditions_for(condition, leading), self._probes(rows, key) if integrals else None)
        kink = self._check_field(rows, given.condition)
        ends = integrate(Dynamics(self.field, integrals), rows, given, t0, t1, {**self.solve_options, **options})
        if kink and integrals:
            ends.state["divergence"] = warning_when_differentiated(kink, ends.state["divergence"])
        return jax.tree.map(lambda x: x.reshape((*leading, *x.shape[1:])), ends)

    def _check_field(self, rows: Array, conditions: Any) -> str | None:
        """The potential's kink, if it has one. This warns if the potential could not be read without a condition."""
        if isinstance(self.field, GradientField) and (conditions is not None or not self._checked):
            point = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), (rows, conditions))
            return _check(self.field, *point)
        return self._kink

    def _probes(self, rows: Array, key: Any) -> Array | None:
        if self.divergence == "exact":
            return None
        if key is None:
            raise ValueError('`key` is needed, because divergence="hutchinson" is a random estimate.')
        return jax.random.rademacher(as_key(key), rows.shape, rows.dtype)


@jax.jit  # one compilation for a new shape, and not one for each operation
def _log_density(z: Array, change: Array, log_volume: float) -> Array:
    """At the end of the path from `z`, along which it grew by `change`."""
    return change - jnp.sum(z**2, -1) / 2 - z.shape[-1] * math.log(2 * math.pi) / 2 - log_volume


def _check_names(options: dict[str, Any]) -> None:
    for name in options:
        if name not in _OPTIONS:
            raise TypeError(f"`{name}` is not an option of a flow's solves. They are {', '.join(_OPTIONS)}.")


def _hashable(option: Any) -> Any:
    """Options are static, so that times and tolerances are not trained."""
    option = option.tolist() if is_array(option) else option
    return tuple(option) if isinstance(option, list) else option


def _check(field: Any, x: Any, condition: Any) -> str | None:
    kink = find_kink(lambda *args: velocity_at(field, *args), jax.ShapeDtypeStruct((), x.dtype), x, condition)
    if kink:
        warn_of_kink(kink)
    return kink


def _check_now(field: Any, dim: int) -> tuple[bool, str | None]:
    """Whether the field could be checked without a condition, and the kink that was found."""
    if not isinstance(field, GradientField):
        return True, None
    # It needs a condition, or its first use will say what is wrong.
    with contextlib.suppress(TypeError, ValueError, AttributeError, AssertionError):
        return True, _check(field, jax.ShapeDtypeStruct((dim,), jax.dtypes.canonicalize_dtype(float)), None)
    return False, None


def as_rows(name: str, x: Any, dim: int) -> tuple[Array, tuple[int, ...]]:
    """Points of shape (..., dim) as rows, and their leading shape."""
    x = as_array(name, x)
    shape = x.shape
    if shape[-1:] != (dim,):
        hint = f" For points on a line, pass {name}[..., None]." * (dim == 1)
        raise ValueError(f"`{name}` has shape {shape}, but its last axis must be the flow's dimension, {dim}.{hint}")
    if np.iscomplexobj(x):
        raise TypeError(f"`{name}` must be real.")
    check_finite(name, x)
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.promote_types(jnp.result_type(x, 0.0), np.float32)
    return unsharded(jnp.asarray(x, dtype)).reshape(-1, dim), shape[:-1]


def conditions_for(condition: Any, leading: tuple[int, ...]) -> Any:
    """One for each row. A leaf has one for each point if its shape starts with `leading`, and is otherwise shared."""
    count, leaves = math.prod(leading), []
    for name, leaf in named_leaves("condition", condition):
        leaf = leaf if isinstance(leaf, int | float) else as_array(name, leaf)  # A number keeps its weak type.
        check_finite(name, leaf)
        leaf = unsharded(jnp.asarray(leaf))
        each = leaf.shape[: len(leading)] == leading
        leaves.append(
            leaf.reshape(count, *leaf.shape[len(leading) :]) if each else jnp.broadcast_to(leaf, (count, *leaf.shape))
        )
    return jax.tree.unflatten(jax.tree.structure(condition), leaves)
