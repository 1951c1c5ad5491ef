"""The ODE solvers of densor, Diffrax and SciPy behind one interface.

Neither densor nor Diffrax raises on a failure here, because that takes a callback to Python. A failed solve shows as a
large error.
"""

import functools
from collections.abc import Callable

import diffrax
import jax
import numpy as np
import optimistix
import scipy.integrate
from jax import Array
from jax.typing import ArrayLike

from benchmarks.ode.problems import Problem
from densor import ode

# A solve takes (field, y0, t1, args, rtol, atol, ts=None), and returns the states at `ts`, or else the last state.
Solve = Callable[..., Array]
# This is a solver of one problem, from a relative tolerance to the last state.
SolveToTolerance = Callable[[float], ArrayLike]

# The proportional and integral gains that Diffrax tries on stiff problems. With its default of (0, 1), up to half of
# the steps are rejected.
STIFF_GAINS = (0.4, 0.3), (0.3, 0.3), (0.1, 0.3)


def by_densor(solver: object) -> Solve:
    def solve(field, y0, t1, args, rtol, atol, ts=None):
        return ode.solve(field, y0, 0.0, t1, args, solver=solver, rtol=rtol, atol=atol, saveat=ts, throw=False).ys

    return solve


def by_diffrax(
    solver: diffrax.AbstractSolver, max_steps: int, reverse: bool = False, gains: tuple[float, float] = (0, 1)
) -> Solve:
    """For reverse mode there is a checkpoint for every step, so that no step is computed twice."""
    adjoint = diffrax.RecursiveCheckpointAdjoint(max_steps) if reverse else diffrax.ForwardMode()

    def solve(field, y0, t1, args, rtol, atol, ts=None):
        controller = diffrax.PIDController(rtol, atol, pcoeff=gains[0], icoeff=gains[1])
        saveat = diffrax.SaveAt(t1=True) if ts is None else diffrax.SaveAt(ts=ts)
        options = {"stepsize_controller": controller, "saveat": saveat, "adjoint": adjoint, "max_steps": max_steps}
        return diffrax.diffeqsolve(diffrax.ODETerm(field), solver, 0.0, t1, None, y0, args, throw=False, **options).ys

    return solve


def last_state(solve: Solve, problem: Problem, rtol: float) -> Array:
    return solve(problem.field, np.array(problem.y0, float), problem.t1, None, rtol, rtol * problem.floor)[0]


def jitted(solve: Solve, problem: Problem) -> SolveToTolerance:
    return jax.jit(functools.partial(last_state, solve, problem))


def densor_stiff(problem: Problem) -> dict[str, SolveToTolerance]:
    return {type(solver).__name__: jitted(by_densor(solver), problem) for solver in (ode.Rodas5P(), ode.Kvaerno5())}


def diffrax_stiff(problem: Problem) -> dict[tuple[str, tuple[float, float]], SolveToTolerance]:
    """Return Diffrax's stiff solvers by name and gains. The gains are traced, so each solver compiles once.

    With Optimistix's chord method in place of the default root finder, ROBER and VDPOL take a fifth of the steps.
    """
    chord = diffrax.with_stepsize_controller_tols(optimistix.Chord)()
    solvers = {
        "Kvaerno5": diffrax.Kvaerno5(),
        "Kvaerno5, chord": diffrax.Kvaerno5(root_finder=chord),
        "Kvaerno4, chord": diffrax.Kvaerno4(root_finder=chord),
    }

    @functools.partial(jax.jit, static_argnums=0)
    def solve(name, gains, rtol):
        return last_state(by_diffrax(solvers[name], 20_000, gains=gains), problem, rtol)

    return {(name, gains): functools.partial(solve, name, gains) for name in solvers for gains in STIFF_GAINS}


def lsoda(problem: Problem) -> SolveToTolerance:
    """Use SciPy's `odeint`, which has far less overhead than `solve_ivp`. The field is a Python function."""

    def solve(rtol: float) -> np.ndarray:
        options = {"rtol": rtol, "atol": rtol * problem.floor, "mxstep": 10**6}
        return scipy.integrate.odeint(lambda y, t: problem.rates(y), problem.y0, [0, problem.t1], **options)[1]

    return solve
