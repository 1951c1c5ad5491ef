"""Hamiltonian Monte Carlo with a fixed number of leapfrog steps (Duane et al., 1987; Neal, 2011).

A transition proposes the end of a trajectory, and accepts it with probability min(1, exp(-rise in energy)). The
leapfrog integrator is reversible and preserves volume, so this Metropolis test leaves the density invariant.
"""

import dataclasses
from typing import NamedTuple, final

import jax.numpy as jnp
from jax import Array

from densor._common.arguments import as_count, as_positive
from densor._common.control_flow import select, while_loop
from densor.mcmc.kernel import Hamiltonian, Kernel, PhasePoint, Point, Stats, Transition, compare_energies, uniform


class _Trajectory(NamedTuple):
    end: PhasePoint
    steps: Array
    diverged: Array  # whether the energy at `end` is not finite


@final
@dataclasses.dataclass(frozen=True)
class HMC(Kernel):
    """A kernel that takes `num_leapfrog_steps` steps of `step_size`, and then makes a Metropolis test.

    If there is an adaptation, `step_size` is only the initial step size.
    """

    # The step size is an argument of the compiled code, so it is left out of the comparison of cache keys.
    step_size: float = dataclasses.field(compare=False)
    num_leapfrog_steps: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "step_size", as_positive("step_size", self.step_size))
        object.__setattr__(self, "num_leapfrog_steps", as_count("num_leapfrog_steps", self.num_leapfrog_steps, 1))

    @property
    def max_leapfrog_steps(self) -> int:
        return self.num_leapfrog_steps

    def transition(
        self, system: Hamiltonian, point: Point, momentum: Array, seed: Array, step: Array, limit: Array | int
    ) -> Transition:
        start = system.start(point, momentum)
        energy = start.energy

        def advance(path: _Trajectory) -> _Trajectory:
            end = system.leapfrog(path.end, step)
            # Only an energy that is not finite ends a trajectory early. The reversed trajectory meets that same point
            # and is rejected too, so the kernel stays reversible. Stopping at a large rise in energy could reject one
            # direction and not the other, because the two measure the rise from different starts.
            return _Trajectory(end, path.steps + 1, ~jnp.isfinite(end.energy))

        empty = _Trajectory(start, jnp.int32(0), jnp.array(False))
        end, steps, _ = while_loop(lambda path: (path.steps < limit) & ~path.diverged, advance, empty)
        diverged, log_ratio = compare_energies(energy, end.energy)
        rate = jnp.exp(jnp.minimum(log_ratio, 0))
        accepted = uniform(seed, 0, rate.dtype) < rate
        point, energy = select(accepted, (end.point, end.energy), (point, energy))
        stats = Stats(accepted, diverged, steps, step, energy, point.log_prob, rate, -log_ratio)
        return Transition(point, stats, end.point)
