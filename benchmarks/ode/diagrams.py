"""Draw work-precision diagrams, which show the time that each solver takes to reach each error."""

import functools
from pathlib import Path

import diffrax
import jax
import numpy as np
from matplotlib.figure import Figure
from matplotlib.legend import Legend

from benchmarks.measure import best_times, error
from benchmarks.ode import solvers
from benchmarks.ode.problems import NONSTIFF, STIFF, Problem
from densor import ode

PICTURE = Path("build/work-precision.png")


def _nonstiff_solvers(problem: Problem) -> dict[str, solvers.SolveToTolerance]:
    solves = {type(each).__name__: solvers.by_densor(each) for each in (ode.Tsit5(), ode.Dop853(), ode.Adams(8))}
    for each in (diffrax.Tsit5(), diffrax.Dopri8()):
        solves[f"Diffrax {type(each).__name__}"] = solvers.by_diffrax(each, 10**5)
    return {label: solvers.jitted(solve, problem) for label, solve in solves.items()}


def _stiff_solvers(problem: Problem) -> dict[str, solvers.SolveToTolerance]:
    peers = solvers.diffrax_stiff(problem)
    shown = {f"Diffrax {name}": solve for (name, gains), solve in peers.items() if gains == solvers.STIFF_GAINS[0]}
    return solvers.densor_stiff(problem) | shown | {"LSODA": solvers.lsoda(problem)}


@jax.enable_x64(True)
def draw() -> None:
    figure = Figure(figsize=(12, 7), layout="constrained")
    *axes, spare = figure.subplots(2, 3).flat
    spare.axis("off")
    for ax, (name, problem) in zip(axes, (STIFF | NONSTIFF).items(), strict=True):
        stiff = name in STIFF
        tolerances = np.logspace(-4, -10, 7) if stiff else np.logspace(-6, -12, 7)
        for label, solve in (_stiff_solvers if stiff else _nonstiff_solvers)(problem).items():
            calls = [functools.partial(solve, rtol) for rtol in tolerances.tolist()]
            errors = [problem.relative_error(call()) if stiff else error(call(), problem.y1) for call in calls]
            errors = np.where(np.array(errors) < 1, errors, np.nan)  # A solve with no correct digit has failed.
            style = "x--" if label.startswith(("Diffrax", "LSODA")) else "o-"
            ax.loglog(errors, best_times(calls, rounds=2, seconds=0.02), style, label=label)
        ax.set(title=name, xlabel="relative error at the end", ylabel="seconds")
    for ax, title, place in ((axes[0], "upper row", "upper left"), (axes[-1], "lower row", "lower left")):
        spare.add_artist(Legend(spare, *ax.get_legend_handles_labels(), title=title, loc=place, fontsize="small"))
    PICTURE.parent.mkdir(exist_ok=True)
    figure.savefig(PICTURE, dpi=80)
    print(f"Saved {PICTURE}")
