"""Differentiable ODE solvers that need no step bound, always end, and say why they failed."""

from densor.ode.api import solve
from densor.ode.options import BacksolveAdjoint, CheckpointAdjoint, ConstantStep, Event, PIDController, SaveAt
from densor.ode.solution import Solution
from densor.ode.solvers.adams import Adams
from densor.ode.solvers.explicit import RK4, Dop853, Dopri5, Euler, RungeKutta, Tsit5
from densor.ode.solvers.implicit import Kvaerno5, Rodas5P
from densor.ode.solvers.tableau import Tableau
from densor.ode.status import Status

__all__ = [
    "RK4", "Adams", "BacksolveAdjoint", "CheckpointAdjoint", "ConstantStep", "Dop853", "Dopri5", "Euler", "Event",
    "Kvaerno5", "PIDController", "Rodas5P", "RungeKutta", "SaveAt", "Solution", "Status", "Tableau", "Tsit5", "solve",
]  # fmt: skip
