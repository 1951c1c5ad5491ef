"""What a solver is. States are flat real vectors here, and time runs forwards."""

import abc
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from densor.ode.lockstep import DeviceGroup


class Context(NamedTuple):
    field: Callable[[Array, Array], Array]
    norm: Callable[[Array, Array], Array]  # the size of an error beside a step's new state, in tolerances
    interpolates: bool  # whether anyone will look inside the step
    group: DeviceGroup  # the devices that hold the other parts of the state


class Step(NamedTuple):
    y: Array
    increment: Array  # what was added to the old state, before the sum was rounded
    errors: tuple[Array, ...]  # estimates of the error in `y`, which `Solver.error_size` combines
    memory: Any  # what the next step needs, if this one is accepted
    stages: Any  # what the interpolant needs
    evaluations: Any
    converged: Any = True
    retry: Any = None  # the memory for another attempt, if it differs from this attempt's


class Solver(abc.ABC):
    """A method of integration.

    The error of one step is O(h^(order + 1)), and inside it O(h^(interpolant_order + 1)). Its estimate is
    O(h^error_order), or None if the method has none.
    """

    order: int
    interpolant_order: int
    error_order: int | None
    gains = (0.2, 0.65, 0.0)  # proportional, integral and derivative
    max_growth = 10.0
    probe_tolerance = 1.0  # the factor on the tolerances for derivatives
    is_implicit = False
    interpolant_evaluations = 0

    @property
    def stability_limit(self) -> float | None:
        """The step, in decay times, beyond which the method makes a decaying mode grow. None if there is none known."""
        return None

    def start(self, context: Context, t: Array, y: Array) -> Any:
        """The memory before the first step, or after a jump. It costs one evaluation."""
        return context.field(t, y)

    def slope(self, memory: Any) -> Array:
        """The field at the start of a step."""
        return memory

    def error_size(self, norms: Sequence[Array]) -> Array:
        """The error of a step, from the norms of its estimates."""
        return functools.reduce(jnp.maximum, norms)

    @abc.abstractmethod
    def step(self, context: Context, t: Array, y: Array, h: Array, memory: Any) -> Step:
        """One attempt, from `t` to `t + h`."""

    @abc.abstractmethod
    def interpolant(self, context: Context, t: Array, y: Array, h: Array, stages: Any) -> Array:
        """`degree` rows c, such that the state at t + s is y + s * sum(c[k] * (s / h)^k)."""

    @property
    def degree(self) -> int:
        """The number of the interpolant's rows."""
        return self.interpolant_order


def combine(weights: Iterable[float], vectors: Sequence[Array]) -> Array:
    terms = [
        lax.mul(vector, vector.dtype.type(weight)) for weight, vector in zip(weights, vectors, strict=False) if weight
    ]
    return functools.reduce(lax.add, terms) if terms else jnp.zeros_like(vectors[0])


def materialize(stage: Array) -> Array:
    """`stage`, computed once. XLA would fuse it into every later stage, at a cost exponential in their number."""
    return lax.optimization_barrier(stage)


def interpolate(rows: Array, y: Array, h: Array, elapsed: Array) -> Array:
    fraction = elapsed / jnp.where(h == 0, 1, h)
    total = rows[-1]
    for k in reversed(range(len(rows) - 1)):
        total = total * fraction + rows[k]
    return y + elapsed * total
