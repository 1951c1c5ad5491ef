"""Hamiltonian Monte Carlo with a fixed number of steps (Duane et al., 1987; Neal, 2011)."""

import dataclasses
from typing import Any, NamedTuple, final

import jax.numpy as jnp
from jax import Array

from densor._common.arguments import as_count, as_positive
from densor._common.control_flow import select, while_loop
from densor.mcmc.dynamics import Hamiltonian, Phase, Point, Stats, Transition, judge, uniform
from densor.mcmc.kernel import Kernel


class _Path(NamedTuple):
    end: Phase
    steps: Array
    diverged: Array


@final
@dataclasses.dataclass(frozen=True)
class HMC(Kernel):
    """`num_leapfrog_steps` steps of `step_size`, then a Metropolis test. An adaptation starts from this step size."""

    step_size: float = dataclasses.field(compare=False)  # the compiled code takes it as an argument
    num_leapfrog_steps: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "step_size", as_positive("step_size", self.step_size))
        object.__setattr__(self, "num_leapfrog_steps", as_count("num_leapfrog_steps", self.num_leapfrog_steps, 1))

    @property
    def most_steps(self) -> int:
        return self.num_leapfrog_steps

    def transition(
        self, system: Hamiltonian, point: Point, momentum: Array, seed: Array, step: Array, limit: Any
    ) -> Transition:
        start = system.start(point, momentum)
        energy = start.energy

        def advance(path: _Path) -> _Path:
            end = system.leapfrog(path.end, step)
            # Only what is not finite ends a path early, since the reversed path would end there too.
            return _Path(end, path.steps + 1, ~jnp.isfinite(end.energy))

        end, steps, _ = while_loop(
            lambda path: (path.steps < limit) & ~path.diverged, advance, _Path(start, jnp.int32(0), jnp.array(False))
        )
        diverged, log_ratio = judge(energy, end.energy)
        rate = jnp.exp(jnp.minimum(log_ratio, 0))
        accepted = uniform(seed, 0, rate.dtype) < rate
        point, energy = select(accepted, (end.point, end.energy), (point, energy))
        return Transition(
            point, Stats(accepted, diverged, steps, step, energy, point.log_prob, rate, -log_ratio), end.point
        )
