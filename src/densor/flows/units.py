"""The data's units. A field sees standardised points, since a network learns only on numbers near 1."""

import dataclasses
import math
from typing import Any

import numpy as np
from jax import Array

from densor._common.arguments import as_array
from densor._common.jax_compat import is_traced


@dataclasses.dataclass(frozen=True)
class Units:
    """`x = mean + scale * standard`. Plain numbers, so that no optimizer changes them."""

    mean: tuple[float, ...]
    scale: tuple[float, ...]

    @classmethod
    def of(cls, mean: Any, scale: Any, dim: int) -> "Units":
        units = cls(_per_axis("mean", mean, dim), _per_axis("scale", scale, dim))
        if min(units.scale) <= 0:
            raise ValueError(f"`scale` must be above 0, but is {min(units.scale):g} on axis {np.argmin(units.scale)}.")
        return units

    @property
    def log_volume(self) -> float:
        return math.fsum(map(math.log, self.scale))

    def to_standard(self, x: Array) -> Array:
        return x if self._are_standard else (x - _like(self.mean, x)) / _like(self.scale, x)

    def to_data(self, x: Array) -> Array:
        return x if self._are_standard else _like(self.mean, x) + self.scaled(x)

    def scaled(self, x: Array) -> Array:
        """A standard distance or velocity in the data's units."""
        return _like(self.scale, x) * x

    @property
    def _are_standard(self) -> bool:
        return set(self.mean) == {0} and set(self.scale) == {1}


def _like(numbers: tuple[float, ...], points: Array) -> np.ndarray:
    return np.array(numbers, points.dtype, ndmin=points.ndim)


def _per_axis(name: str, value: Any, dim: int) -> tuple[float, ...]:
    if is_traced(value):
        raise TypeError(f"`{name}` is fixed, so it cannot be traced. Make the flow outside jit, grad and vmap.")
    numbers = None if value is None else np.asarray(as_array(name, value))
    if numbers is None or not np.can_cast(numbers.dtype, np.float64, "same_kind"):
        raise TypeError(f"`{name}` must be real numbers, not {value!r:.80}.")
    if numbers.shape not in ((), (dim,)):
        raise ValueError(f"`{name}` must be a number or one for each of {dim} axes, not of shape {numbers.shape}.")
    if not np.isfinite(numbers).all():
        raise ValueError(f"`{name}` must be finite, not {value!r:.80}.")
    return tuple(np.broadcast_to(numbers.astype(np.float64), dim).tolist())
