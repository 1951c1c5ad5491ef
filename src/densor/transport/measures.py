"""The discrete measures that users build, `Cloud` and `Grid`, and the checks and normalisation of their masses."""

from collections.abc import Iterable
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from densor._common.arguments import check_finite
from densor._common.jax_compat import is_traced, is_unreadable
from densor.ops.inputs import as_operand, as_points, as_real_array, check_length, float_dtype
from densor.transport.geometry import Lattice, Points


class _ArrayTree:
    """A base class for pytrees whose leaves are the attributes that `fields` names.

    JAX rebuilds an instance without calling `__init__`, because the leaves may then be gradients, which can be
    negative, or have batch axes. Either would fail the checks in `__init__`.
    """

    fields: ClassVar[tuple[str, ...]]

    def tree_flatten_with_keys(self) -> tuple[list[tuple[jax.tree_util.GetAttrKey, Array]], None]:
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in self.fields], None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: Iterable[object]) -> Self:
        measure = object.__new__(cls)
        vars(measure).update(zip(cls.fields, leaves, strict=True))
        return measure

    def __repr__(self) -> str:
        fields = (f"{name}={_summarise(getattr(self, name))}" for name in self.fields)
        return f"{type(self).__name__}({', '.join(fields)})"

    def _store(self, dtype: np.dtype) -> None:
        """Copy every field to the device in `dtype`. A concrete field stays concrete even inside `jit`.

        A point of weight 0 may have any position, even one that overflows in the cast, so NumPy's overflow warning is
        silenced.
        """
        with jax.ensure_compile_time_eval(), jax.transfer_guard("allow"), np.errstate(over="ignore"):
            for name in self.fields:
                value = getattr(self, name)
                # NumPy converts its own arrays, because JAX would compile the conversion anew for each size.
                is_numpy = isinstance(value, np.ndarray)
                vars(self)[name] = jax.device_put(value.astype(dtype)) if is_numpy else jnp.asarray(value, dtype)


@jax.tree_util.register_pytree_with_keys_class
class Cloud(_ArrayTree):
    """A measure made of weighted points.

    Args:
        points: The positions, of shape (N, D), or (N,) in one dimension.
        weights: The mass at each point, which may be 0. By default each is 1 / N. A point of weight 0 is padding:
            it changes no cost, and its position may be infinite or NaN.
    """

    fields = ("points", "weights")

    def __init__(self, points: ArrayLike, weights: ArrayLike | None = None):
        self.points = as_points("points", points)
        if not (count := len(self.points)):
            raise ValueError("`points` must hold at least one point.")
        uniform = np.full(count, 1 / count, float_dtype(self.points))
        self.weights = uniform if weights is None else as_real_array("weights", weights)
        self.check()
        dtype = float_dtype(self.points, self.weights)
        _check_range("weights", self.weights, dtype)
        self._store(dtype)

    @property
    def dimensions(self) -> int:
        """The number of dimensions of the space that the measure lies in."""
        return self.points.shape[-1]

    def check(self, prefix: str = "") -> None:
        """Raise if a shape is wrong or a concrete value is invalid. Messages put `prefix` before a field's name."""
        check_length(prefix + "weights", self.weights, len(as_points(prefix + "points", self.points)), "point")
        check_masses(prefix + "weights", self.weights)
        if not is_unreadable(self.points) and not is_unreadable(self.weights):
            points, weights = jax.device_get((self.points, self.weights))
            check_finite(prefix + "points", np.where(weights != 0, points.T, 0).T)


@jax.tree_util.register_pytree_with_keys_class
class Grid(_ArrayTree):
    """A measure on a regular grid, such as an image or a scan. Cell `i` is at `origin + i * spacing`.

    Args:
        density: The mass in each cell, which may be 0, with one axis for each dimension. It may hold integers.
        spacing, origin: Each is a number for all the axes, or a vector with one number for each axis. A negative
            spacing runs backwards, as along a flipped axis of a scan.
    """

    fields = ("density", "spacing", "origin")

    def __init__(self, density: ArrayLike, spacing: ArrayLike = 1.0, origin: ArrayLike = 0.0):
        self.density = as_real_array("density", density)
        if not np.ndim(self.density) or not self.density.size:
            raise ValueError(f"`density` must have at least one axis and one cell, not shape {np.shape(density)}.")
        self.spacing = _per_axis("spacing", spacing, self.density.ndim)
        self.origin = _per_axis("origin", origin, self.density.ndim)
        self.check()
        dtype = float_dtype(self.density)
        _check_range("density", self.density, dtype)
        self._store(dtype)

    @property
    def dimensions(self) -> int:
        """The number of dimensions of the space that the measure lies in."""
        return self.spacing.shape[-1]

    def check(self, prefix: str = "") -> None:
        """Raise if a shape is wrong or a concrete value is invalid. Messages put `prefix` before a field's name."""
        check_length(prefix + "spacing", self.spacing, self.density.ndim, "axis")
        check_masses(prefix + "density", self.density)
        check_finite(prefix + "origin", self.origin)
        check_finite(prefix + "spacing", self.spacing)
        if not is_traced(self.spacing) and not jax.device_get(self.spacing).all():
            raise ValueError(f"`{prefix}spacing` must not be 0 along any axis, but is {self.spacing}.")

    def as_cloud(self) -> Cloud:
        """Return the same measure as a cloud, with one point for each cell, in row-major order."""
        with jax.transfer_guard("allow"):  # The constants in these operations must be copied to the device.
            grid = jax.tree.map(lambda leaf: as_operand(leaf, leaf.dtype), self)
            points = support_of(grid, jnp.zeros_like(grid.origin)).positions()
            return Cloud(points.reshape(-1, self.dimensions), grid.density.ravel())


Measure = Cloud | Grid


def masses_of(measure: Measure) -> Array:
    return jnp.asarray(measure.weights if isinstance(measure, Cloud) else measure.density)


def support_of(measure: Measure, centre: Array | np.ndarray) -> Points | Lattice:
    """Return the positions of a measure's points or cells, relative to `centre`."""
    if isinstance(measure, Cloud):
        return Points(measure.points - centre[None])
    axes = zip(measure.origin - centre, measure.spacing, measure.density.shape, strict=True)
    return Lattice(tuple(start + step * jnp.arange(size, dtype=step.dtype) for start, step, size in axes))


def normalised(masses: Array, dtype: np.dtype) -> Array:
    """Return the masses divided by their sum, in `dtype`, however small or large they are.

    The result is NaN if there is no mass, and a negative mass stays negative, so that `is_valid` detects both cases.
    Dividing by the largest mass first prevents overflow in the sum, and in the squared sum that the derivative of the
    division contains.
    """
    masses = _in_normal_range(as_operand(masses, float_dtype(masses))).astype(dtype)
    masses /= lax.stop_gradient(jnp.abs(masses).max())
    return masses / jnp.abs(masses.sum())


def _in_normal_range(masses: Array) -> Array:
    """Scale the masses by a power of two, so that the largest ones and their reciprocals are not subnormal.

    XLA's arithmetic flushes subnormal numbers to 0, so a multiplication cannot scale them up. Their values are
    recovered from their bits instead: the mantissa of a subnormal number, taken as an integer, is the number divided by
    the smallest subnormal.
    """
    info = jnp.finfo(masses.dtype)
    shift = info.maxexp // 2
    constant = lax.stop_gradient(masses)
    largest = jnp.abs(constant).max()
    are_small = largest < 2.0**-shift
    factor = jnp.where(are_small, 2.0**shift, jnp.where(largest > 2.0**shift, 2.0**-shift, 1)).astype(masses.dtype)
    bits = lax.bitcast_convert_type(constant, np.dtype(f"int{info.bits}"))
    mantissas = (bits & ((1 << info.nmant) - 1)).astype(masses.dtype)
    recovered = jnp.where(bits < 0, -mantissas, mantissas) * 2.0 ** (info.minexp - info.nmant + shift)
    is_subnormal = are_small & (jnp.abs(constant) < float(info.tiny))
    # For a subnormal mass, the `where` replaces the product `masses * factor` by `recovered`. That correction is
    # computed from `constant`, which has no derivative, so the derivative of the result is `factor` for subnormal
    # masses too.
    return masses * factor + jnp.where(is_subnormal, recovered - constant * factor, 0)


def is_valid(measure: Measure, fractions: Array) -> Array:
    """Return whether a measure's values pass the tests of its `check` method. Unlike `check`, this works under `jit`.

    `fractions` are the measure's `normalised` masses.
    """
    valid = jnp.all(fractions >= 0)
    if isinstance(measure, Cloud):
        return valid & jnp.all(jnp.isfinite(measure.points).all(axis=1) | (fractions == 0))
    return valid & jnp.all((measure.spacing != 0) & jnp.isfinite(measure.spacing + measure.origin))


def check_masses(name: str, masses: ArrayLike) -> None:
    """Raise unless the masses are finite, at least 0 and not all 0. Traced masses are not checked."""
    if is_unreadable(masses):
        return
    check_finite(name, masses := np.asarray(jax.device_get(masses)))
    if (lowest := masses.min()) < 0:
        raise ValueError(f"`{name}` must not be negative, but holds {lowest:g}. Clip it with jnp.maximum(..., 0).")
    if not masses.max() > 0:
        raise ValueError(f"`{name}` has no mass: at least one entry must be above 0.")


def _check_range(name: str, masses: Array | np.ndarray, dtype: np.dtype) -> None:
    """Raise if `masses` is a float64 NumPy array whose largest entry does not survive a cast to `dtype`.

    The entry must not overflow, nor be so far into the subnormal range that it keeps fewer than about three digits.
    """
    if not isinstance(masses, np.ndarray) or masses.dtype != np.float64 or dtype == np.float64:
        return
    info = np.finfo(dtype)
    if not 500 * float(info.smallest_subnormal) <= (largest := masses.max()) <= float(info.max):
        raise ValueError(
            f"The largest entry of `{name}` is {largest:g}, which is out of the range of {dtype}. Rescale it, or call "
            'jax.config.update("jax_enable_x64", True) at start-up.'
        )


def _summarise(value: object) -> str:
    """Describe a field for a repr: a concrete array of up to 3 elements by value, any other by type and shape."""
    if not isinstance(value, Array | np.ndarray):
        return repr(value)
    if is_traced(value) or value.size > 3:
        return f"{value.dtype}{list(value.shape)}"
    return np.array2string(np.asarray(value), separator=", ", formatter={"float_kind": "{:.6g}".format})


def _per_axis(name: str, value: ArrayLike, rank: int) -> Array | np.ndarray:
    """Broadcast a number or a vector to a vector of `rank` numbers. A concrete value stays concrete."""
    array = as_real_array(name, value)
    if np.shape(array) not in ((), (rank,)):
        raise ValueError(f"`{name}` must be a number, or one for each of {rank} axes, not of shape {np.shape(array)}.")
    return jnp.broadcast_to(array, (rank,)) if is_traced(array) else np.broadcast_to(jax.device_get(array), (rank,))
