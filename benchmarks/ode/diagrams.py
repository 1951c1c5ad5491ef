"""Work-precision diagrams: the time that each solver takes to reach each error."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffrax
import jax
import numpy as np
from matplotlib.figure import Figure

from benchmarks.measure import best_times, error
from benchmarks.ode import races
from benchmarks.ode.problems import NONSTIFF, STIFF, Problem
from densor import ode

PICTURE = Path("build/work-precision.png")


def nonstiff_solvers(problem: Problem) -> dict[str, Callable[[float], Any]]:
    def compiled(solve: Callable, solver: Any, **options: Any) -> Callable[[float], Any]:
        y0 = np.array(problem.y0, float)
        return jax.jit(lambda tol: solve(problem.field, y0, problem.t1, None, tol, tol, solver=solver, **options)[0])

    own = {type(solver).__name__: compiled(races.ours, solver) for solver in (ode.Tsit5(), ode.Dop853(), ode.Adams(8))}
    peers = diffrax.Tsit5(), diffrax.Dopri8()
    return own | {f"Diffrax {type(s).__name__}": compiled(races.theirs, s, max_steps=10**5) for s in peers}


@jax.enable_x64(True)
def draw() -> None:
    figure = Figure(figsize=(12, 7), layout="constrained")
    *axes, spare = figure.subplots(2, 3).flat
    spare.remove()
    for ax, (name, problem) in zip(axes, (STIFF | NONSTIFF).items(), strict=True):
        stiff = name in STIFF
        for label, solve in (races.stiff_solvers if stiff else nonstiff_solvers)(problem).items():
            calls = [
                functools.partial(solve, rtol) for rtol in (np.logspace(-4, -10, 7) * (1 if stiff else 0.01)).tolist()
            ]
            errors = [races.relative_error(call(), problem) if stiff else error(call(), problem.y1) for call in calls]
            style = "x--" if label.startswith(("Diffrax", "LSODA")) else "o-"
            ax.loglog(errors, best_times(calls, rounds=2, seconds=0.02), style, label=label)
        ax.set(title=name, xlabel="relative error at the end", ylabel="seconds")
        ax.legend(fontsize="small")
    PICTURE.parent.mkdir(exist_ok=True)
    figure.savefig(PICTURE, dpi=80)
    print(f"Saved {PICTURE}")
