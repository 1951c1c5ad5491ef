"""The measures that users build: `Cloud` and `Grid`."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from densor._common.arguments import check_finite
from densor._common.jax_compat import is_traced
from densor.ops.inputs import as_operand, as_points, as_real, check_one_each, float_type
from densor.transport.supports import Lattice, Points


class _Arrays:
    """A pytree of named arrays. JAX rebuilds it without `__init__`, since gradients and batches fail its checks."""

    fields: ClassVar[tuple[str, ...]]

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in self.fields], None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: Any) -> Self:
        measure = object.__new__(cls)
        vars(measure).update(zip(cls.fields, leaves, strict=True))
        return measure

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={brief(getattr(self, name))}' for name in self.fields)})"


@jax.tree_util.register_pytree_with_keys_class
class Cloud(_Arrays):
    """Weighted points.

    Args:
        points: Shape (N, D), or (N,) in one dimension.
        weights: The mass at each point, which may be 0. By default, 1 / N. A point of weight 0 is padding: it
            changes no cost, and may be infinite or NaN.
    """

    fields = ("points", "weights")

    def __init__(self, points: Any, weights: Any = None):
        self.points = as_points("points", points)
        if not (count := len(self.points)):
            raise ValueError("`points` must hold at least one point.")
        uniform = np.full(count, 1 / count, float_type(self.points))
        self.weights = uniform if weights is None else as_real("weights", weights)
        self.check()
        dtype = float_type(self.points, self.weights)
        _check_range("weights", self.weights, dtype)
        self.points, self.weights = _stored(self.points, dtype), _stored(self.weights, dtype)

    @property
    def dimensions(self) -> int:
        """Of the space that the measure lies in."""
        return self.points.shape[-1]

    def check(self, prefix: str = "") -> None:
        """Refuse wrong shapes, and wrong values unless they are traced."""
        check_one_each(prefix + "weights", self.weights, len(as_points(prefix + "points", self.points)), "point")
        check_masses(prefix + "weights", self.weights)
        if not is_traced(self.points) and not is_traced(self.weights):
            points, weights = jax.device_get((self.points, self.weights))
            check_finite(prefix + "points", np.where(weights != 0, points.T, 0).T)


@jax.tree_util.register_pytree_with_keys_class
class Grid(_Arrays):
    """Masses on a regular grid, such as an image or a scan. Cell `i` is at `origin + i * spacing`.

    Args:
        density: The mass in each cell, which may be 0, with one axis for each dimension. Integers are fine.
        spacing, origin: A number, or one for each axis.
    """

    fields = ("density", "spacing", "origin")

    def __init__(self, density: Any, spacing: Any = 1.0, origin: Any = 0.0):
        self.density = as_real("density", density)
        if not np.ndim(self.density) or not self.density.size:
            raise ValueError(f"`density` must have at least one axis and one cell, not shape {np.shape(density)}.")
        self.spacing = _per_axis("spacing", spacing, self.density.ndim)
        self.origin = _per_axis("origin", origin, self.density.ndim)
        self.check()
        dtype = float_type(self.density)
        _check_range("density", self.density, dtype)
        self.density, self.spacing, self.origin = (_stored(x, dtype) for x in (self.density, self.spacing, self.origin))

    @property
    def dimensions(self) -> int:
        """Of the space that the measure lies in."""
        return self.spacing.shape[-1]

    def check(self, prefix: str = "") -> None:
        """Refuse wrong shapes, and wrong values unless they are traced."""
        check_one_each(prefix + "spacing", self.spacing, self.density.ndim, "axis")
        check_masses(prefix + "density", self.density)
        check_finite(prefix + "origin", self.origin)
        check_finite(prefix + "spacing", self.spacing)
        if not is_traced(self.spacing) and jax.device_get(self.spacing).min() <= 0:
            raise ValueError(f"`{prefix}spacing` must be above 0, not {self.spacing}. To reverse an axis, flip it.")

    def as_cloud(self) -> Cloud:
        """The same measure, with one point for each cell, in row-major order."""
        with jax.transfer_guard("allow"):  # for the constants in these small operations
            grid = jax.tree.map(lambda leaf: as_operand(leaf, leaf.dtype), self)
            points = support_of(grid, jnp.zeros_like(grid.origin)).positions()
            return Cloud(points.reshape(-1, self.dimensions), grid.density.ravel())


Measure = Cloud | Grid


def masses_of(measure: Measure) -> Array:
    return jnp.asarray(measure.weights if isinstance(measure, Cloud) else measure.density)


def support_of(measure: Measure, centre: Array) -> Points | Lattice:
    """The support, with `centre` as the origin."""
    if isinstance(measure, Cloud):
        return Points(measure.points - centre[None])
    axes = zip(measure.origin - centre, measure.spacing, measure.density.shape, strict=True)
    return Lattice(tuple(start + step * jnp.arange(size, dtype=step.dtype) for start, step, size in axes))


def normalised(masses: Array, dtype: np.dtype) -> Array:
    """The masses over their sum, in `dtype`, however small or large they are. All are NaN if there is no mass.

    Dividing by the largest mass first keeps the sum, and its square in a derivative, from overflowing.
    """
    masses = _in_normal_range(as_operand(masses, float_type(masses))).astype(dtype)
    masses /= lax.stop_gradient(jnp.abs(masses).max())
    return masses / jnp.abs(masses.sum())


def _in_normal_range(masses: Array) -> Array:
    """The masses times a power of two, such that those that matter and their reciprocals are normal numbers.

    XLA's arithmetic takes subnormal numbers for 0. So they are read from their bits, which count multiples of the
    smallest one.
    """
    info, constant = jnp.finfo(masses.dtype), lax.stop_gradient(masses)
    shift, largest = info.maxexp // 2, jnp.abs(constant).max()
    are_small = largest < 2.0**-shift
    factor = jnp.where(are_small, 2.0**shift, jnp.where(largest > 2.0**shift, 2.0**-shift, 1)).astype(masses.dtype)
    bits = lax.bitcast_convert_type(constant, np.dtype(f"int{info.bits}"))
    multiples = (bits & ((1 << info.nmant) - 1)).astype(masses.dtype)
    recovered = jnp.where(bits < 0, -multiples, multiples) * 2.0 ** (info.minexp - info.nmant + shift)
    is_subnormal = are_small & (jnp.abs(constant) < float(info.tiny))
    return masses * factor + jnp.where(is_subnormal, recovered - constant * factor, 0)


def is_valid(measure: Measure, fractions: Array) -> Array:
    """What `check` asks, for traced values. `fractions` are the measure's `normalised` masses."""
    valid = jnp.all(fractions >= 0)
    if isinstance(measure, Cloud):
        return valid & jnp.all(jnp.isfinite(measure.points).all(axis=1) | (fractions == 0))
    return valid & jnp.all((measure.spacing > 0) & jnp.isfinite(measure.spacing + measure.origin))


def check_masses(name: str, masses: Any) -> None:
    if is_traced(masses):
        return
    check_finite(name, masses := np.asarray(jax.device_get(masses)))
    if (least := masses.min()) < 0:
        raise ValueError(f"`{name}` must not be negative, but holds {least:g}. Clip it with jnp.maximum(..., 0).")
    if not masses.max() > 0:
        raise ValueError(f"`{name}` has no mass: at least one entry must be above 0.")


def _check_range(name: str, masses: Array | np.ndarray, dtype: np.dtype) -> None:
    """Refuse float64 masses that would overflow in `dtype`, or keep fewer than about three digits."""
    if not isinstance(masses, np.ndarray) or masses.dtype != np.float64 or dtype == np.float64:
        return
    info = np.finfo(dtype)
    if not 500 * float(info.smallest_subnormal) <= (largest := masses.max()) <= float(info.max):
        raise ValueError(
            f"The largest entry of `{name}` is {largest:g}, which is out of the range of {dtype}. Rescale it, or call "
            'jax.config.update("jax_enable_x64", True) at start-up.'
        )


def brief(value: Any) -> str:
    """The values of a very small array, and the type and shape of any other."""
    if not isinstance(value, Array | np.ndarray):
        return repr(value)
    if is_traced(value) or value.size > 3:
        return f"{value.dtype}{list(value.shape)}"
    return np.array2string(np.asarray(value), separator=", ", formatter={"float_kind": "{:.6g}".format})


def _per_axis(name: str, value: Any, rank: int) -> Any:
    array = as_real(name, value)
    if np.shape(array) not in ((), (rank,)):
        raise ValueError(f"`{name}` must be a number, or one for each of {rank} axes, not of shape {np.shape(array)}.")
    return jnp.broadcast_to(array, (rank,)) if is_traced(array) else np.broadcast_to(jax.device_get(array), (rank,))


def _stored(array: Any, dtype: np.dtype) -> Array:
    """The array on the device. A constant stays concrete inside `jit`, and padding may overflow to infinity."""
    with jax.ensure_compile_time_eval(), jax.transfer_guard("allow"), np.errstate(over="ignore"):
        return jnp.asarray(array, dtype)
