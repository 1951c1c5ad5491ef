"""The base of the kernels, with the public `init` and `step` over pytrees."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from densor._common.arguments import as_key
from densor.mcmc.dynamics import SEED_WORDS, Hamiltonian, Point, Transition
from densor.mcmc.metric import IDENTITY
from densor.mcmc.space import Space, as_values, make_space, using_args


class State(NamedTuple):
    """A chain between two steps of a kernel. `gradient` is a tree like `position`."""

    position: Any
    log_prob: Array
    gradient: Any


class Kernel(abc.ABC):
    step_size: float

    @property
    @abc.abstractmethod
    def most_steps(self) -> int:
        """Leapfrog steps in one transition."""

    @abc.abstractmethod
    def transition(
        self, system: Hamiltonian, point: Point, momentum: Array, seed: Array, step: Array, limit: Any
    ) -> Transition:
        """One draw, by at most `limit` leapfrog steps, as a pure function of a standard normal and random bits."""

    def init(self, log_prob: Callable[..., Any], position: Any, args: tuple = ()) -> State:
        """The state at `position`, for the density `log_prob(position, *args)`."""
        with jax.transfer_guard("allow"):  # outside `jit`, the position is checked and flattened on the host
            space, x = _flat(position)
            return _state(space, Point(x, *using_args(lambda args: space.density(log_prob, args)(x), args)))

    def step(
        self, log_prob: Callable[..., Any], state: State, key: Array, args: tuple = (), *, step_size: Any = None
    ) -> tuple[State, dict[str, Array]]:
        """The next state and its statistics. `step_size` overrides the kernel's, and may be traced."""
        with jax.transfer_guard("allow"):
            space, x = _flat(state.position)
            point = Point(x, state.log_prob, _flat(state.gradient)[1])
            for_momentum, for_seed = jax.random.split(as_key(key))
            momentum = jax.random.normal(for_momentum, x.shape, x.dtype)
            seed = jax.random.bits(for_seed, (SEED_WORDS,), np.uint32)
            step = jnp.asarray(self.step_size if step_size is None else step_size, x.dtype)

            def transition(args: tuple) -> Transition:
                system = Hamiltonian(space.density(log_prob, args), IDENTITY)
                return self.transition(system, point, momentum, seed, step, self.most_steps)

            found = using_args(transition, args)
            return _state(space, found.point), found.stats._asdict()


def _flat(position: Any) -> tuple[Space, Array]:
    values = as_values("position", position)
    space = make_space("position", position, values)
    return space, jnp.asarray(space.unconstrain(values))


def _state(space: Space, point: Point) -> State:
    return State(space.constrain(point.x)[0], point.log_prob, space.constrain(point.gradient)[0])
