"""The conversion between the units of a normalizing flow's data and standardised units.

The flow's velocity field sees standardised points, since networks learn best on numbers of about size 1.
"""

import dataclasses
import math

import numpy as np
from jax import Array

from densor._common.arguments import as_array, is_real_number
from densor._common.jax_compat import is_traced


@dataclasses.dataclass(frozen=True)
class Units:
    """The change of units `x = mean + scale * standard`, from a standardised point to a point `x` of the data.

    `mean` and `scale` hold a Python float for each coordinate. They are not arrays, so no optimizer changes them.
    """

    mean: tuple[float, ...]
    scale: tuple[float, ...]

    @classmethod
    def of(cls, mean: object, scale: object, dim: int) -> "Units":
        units = cls(_per_axis("mean", mean, dim), _per_axis("scale", scale, dim))
        if min(units.scale) <= 0:
            raise ValueError(f"`scale` must be above 0, but is {min(units.scale):g} on axis {np.argmin(units.scale)}.")
        return units

    @property
    def log_volume(self) -> float:
        """The logarithm of the Jacobian determinant of the map from standard units to the data's."""
        return math.fsum(map(math.log, self.scale))

    def to_standard(self, x: Array) -> Array:
        return x if self._are_standard else (x - _like(self.mean, x)) / _like(self.scale, x)

    def to_data(self, x: Array) -> Array:
        return x if self._are_standard else _like(self.mean, x) + self.scaled(x)

    def scaled(self, x: Array) -> Array:
        """Convert a standardised distance or velocity to the data's units."""
        return _like(self.scale, x) * x

    @property
    def _are_standard(self) -> bool:
        return set(self.mean) == {0} and set(self.scale) == {1}


def _like(numbers: tuple[float, ...], points: Array) -> np.ndarray:
    return np.array(numbers, points.dtype, ndmin=points.ndim)


def _per_axis(name: str, value: object, dim: int) -> tuple[float, ...]:
    """Check a number or a vector of numbers, and return one float for each of `dim` coordinates."""
    if is_traced(value):
        raise TypeError(f"`{name}` is fixed, so it cannot be traced. Make the flow outside jit, grad and vmap.")
    numbers = None if value is None else np.asarray(as_array(name, value))
    if numbers is None or not (numbers.dtype == bool or all(map(is_real_number, numbers.flat))):
        raise TypeError(f"`{name}` must be real numbers, not {value!r:.80}.")
    if numbers.shape not in ((), (dim,)):
        raise ValueError(f"`{name}` must be a number or one for each of {dim} axes, not of shape {numbers.shape}.")
    if not np.isfinite(numbers).all():
        raise ValueError(f"`{name}` must be finite, not {value!r:.80}.")
    return tuple(np.broadcast_to(numbers.astype(np.float64), dim).tolist())
