"""`sinkhorn` and `divergence`: check the arguments, solve, and attach the derivatives."""

from typing import Any

import jax

from densor._common.arguments import as_positive
from densor.transport import divergences
from densor.transport.diagnosis import Flaw, Flaws, report
from densor.transport.driver import as_limits
from densor.transport.measures import Cloud, Grid, Measure
from densor.transport.problem import Problem, make_problem
from densor.transport.result import Transport, are_finite, make_result
from densor.transport.solver import solve


def sinkhorn(
    a: Measure,
    b: Measure,
    *,
    epsilon: Any,
    rho: Any = None,
    tol: Any = 1e-3,
    max_iterations: int = 2000,
    progress: bool | None = None,
) -> Transport:
    """Solve entropic optimal transport for the squared Euclidean cost, and warn if the solve does not converge.

    Args:
        a, b: Two `Cloud`s or two `Grid`s, in the same number of dimensions.
        epsilon: The weight of the entropy, a squared length: the plan blurs over about its square root.
        rho: None scales each measure to mass 1 and holds the marginals to them. A number keeps the raw masses, and
            charges `rho * KL(marginal | measure)` for each side.
        tol: The marginal error to stop at. With 0, all `max_iterations` run, with no warning of convergence.
        max_iterations: The most iterations, with those that anneal epsilon.
        progress: Whether to show a bar. By default, for a long solve in a terminal or a notebook. Not under `jit`.

    >>> from densor.transport import Grid
    >>> r = sinkhorn(Grid([1, 0, 0]), Grid([0, 1, 1]), epsilon=0.1)
    >>> round(float(r.cost), 4), bool(r.converged)
    (2.5, True)
    """
    with jax.transfer_guard("allow"):  # for the options, and for reading the progress of the solve
        problem, flaws = _as_problem(a, b, epsilon, rho)
        solution = solve(problem, as_limits(tol, max_iterations), "sinkhorn", progress)
        result = make_result(problem, solution)
        flaws[Flaw.OVERFLOW] = ~are_finite(result.cost, result.f, result.g)
        return report("sinkhorn", result, flaws, {"sinkhorn": solution.pace})


def divergence(
    a: Measure,
    b: Measure,
    *,
    epsilon: Any,
    rho: Any = None,
    tol: Any = 1e-3,
    max_iterations: int = 2000,
    progress: bool | None = None,
    return_info: bool = False,
) -> Any:
    """The Sinkhorn divergence `cost(a, b) - cost(a, a) / 2 - cost(b, b) / 2`, which is 0 for equal measures.

    It is positive for any other pair. With `rho` it includes the term `epsilon / 2 * (mass(a) - mass(b))^2`, which
    keeps it so when the masses differ (Séjourné et al., 2019).

    The options are those of `sinkhorn`. If the measures are close, the solves go on below `tol`, so that a small
    divergence is accurate too. `return_info=True` gives `(divergence, (ab, aa, bb))`, with the three results.

    >>> from densor.transport import Cloud
    >>> round(float(divergence(Cloud([0, 1, 3]), Cloud([2, 3, 5]), epsilon=0.5)), 4)
    4.0
    """
    with jax.transfer_guard("allow"):  # for the options, and for reading the progress of the solves
        problem, flaws = _as_problem(a, b, epsilon, rho)
        solutions = divergences.solve_three(problem, as_limits(tol, max_iterations), progress)
        value = divergences.divergence_of(problem, solutions)
        results = tuple(map(make_result, divergences.three_problems(problem), solutions)) if return_info else ()
        flaws[Flaw.OVERFLOW] = ~are_finite(value, *(result.cost for result in results))
        paces = {name: solution.pace for name, solution in zip(divergences.NAMES, solutions, strict=True)}
        return report("divergence", (value, results) if return_info else value, flaws, paces)


def _as_problem(a: Any, b: Any, epsilon: Any, rho: Any) -> tuple[Problem, Flaws]:
    for name, measure in (("a", a), ("b", b)):
        if not isinstance(measure, Cloud | Grid):
            raise TypeError(
                f"`{name}` must be a measure, not {type(measure).__name__}. Wrap points as Cloud({name}), or an image "
                f"as Grid({name})."
            )
        measure.check(f"{name}.")
    if type(a) is not type(b):
        raise TypeError("`a` and `b` must both be clouds or both be grids. Convert the grid with `.as_cloud()`.")
    if a.dimensions != b.dimensions:
        raise ValueError(f"`a` is in {a.dimensions} dimensions, but `b` in {b.dimensions}: they must share a space.")
    return make_problem(a, b, as_positive("epsilon", epsilon), None if rho is None else as_positive("rho", rho))
