"""Checking the arguments that `sinkhorn` and `divergence` share.

An invalid concrete argument raises an error here. A traced value cannot be checked yet, and `dual.py` flags it later.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
from jax import Array

from densor._common.arguments import as_positive, check_choice, is_real_number
from densor.ops.inputs import float_dtype
from densor.transport.costs import Cost, CostFunction, as_cost
from densor.transport.dual import Extension, Rho
from densor.transport.geometry import Lattice
from densor.transport.iteration import Limits, as_limits
from densor.transport.measures import Cloud, Grid, Measure
from densor.transport.result import Transport

RhoArgument = float | Array | Sequence[float | Array | None] | None


class Options(NamedTuple):
    """The checked arguments, apart from the measures. `starts` has an entry for each transport problem to solve."""

    epsilon: Array
    rho: Rho
    cost: Cost | None
    limits: Limits
    starts: tuple[Extension | None, ...]


def as_options(
    a: Measure,
    b: Measure,
    epsilon: float | Array,
    cost: CostFunction | None,
    rho: RhoArgument,
    tol: float | Array,
    max_iterations: int,
    progress: bool | None,
    inits: Mapping[str, Transport | None],
) -> Options:
    """Check the user's arguments. `inits` has an earlier result or None for each problem, under a name such as "ab"."""
    measures = {"a": a, "b": b}
    for name, measure in measures.items():
        if not isinstance(measure, Cloud | Grid):
            raise TypeError(
                f"`{name}` must be a measure, not {type(measure).__name__}. Wrap points as Cloud({name}), or an image "
                f"as Grid({name})."
            )
        measure.check(f"{name}.")
    if type(a) is not type(b):
        raise TypeError("`a` and `b` must both be clouds or both be grids. Convert the grid with `.as_cloud()`.")
    if cost is not None and isinstance(a, Grid):
        raise TypeError("`cost` needs clouds, since grids have only the squared distance. Use `grid.as_cloud()`.")
    # A user's cost may join two different spaces, unless each measure is also compared with itself.
    if a.dimensions != b.dimensions and (cost is None or "aa" in inits):
        raise ValueError(f"`a` is in {a.dimensions} dimensions, but `b` in {b.dimensions}: they must share a space.")
    check_choice("progress", progress, (None, True, False))
    traced = (
        None if cost is None else as_cost(cost, (a.dimensions, b.dimensions), float_dtype(*jax.tree.leaves((a, b))))
    )
    starts = tuple(_as_start(init, measures[pair[0]], measures[pair[1]]) for pair, init in inits.items())
    return Options(as_positive("epsilon", epsilon), _as_rho(rho), traced, as_limits(tol, max_iterations), starts)


def _as_rho(rho: RhoArgument) -> Rho:
    if not isinstance(rho, tuple | list):
        return None if rho is None else as_positive("rho", rho)
    if len(rho) != 2:
        raise ValueError(f"`rho` must be None, a number, or a pair of those for `a` and `b`, not {len(rho)} values.")
    first, second = (None if each is None else as_positive(f"rho[{n}]", each) for n, each in enumerate(rho))
    is_one_value = rho[0] is rho[1] or (all(map(is_real_number, rho)) and rho[0] == rho[1])
    return first if is_one_value else (first, second)


def _described(shape: tuple[int, ...], dimensions: int, is_grid: bool) -> str:
    return f"a grid of shape {shape}" if is_grid else f"a cloud of shape {(*shape, dimensions)}"


def _as_start(init: Transport | None, a: Measure, b: Measure) -> Extension | None:
    """Return the potential of an earlier result, or raise unless that result is for measures like `a` and `b`."""
    if init is None:
        return None
    if not isinstance(init, Transport):
        raise TypeError(f"`init` must hold an earlier result of the same function, not {type(init).__name__}.")
    problem = init.plan._problem
    old = [
        _described(side.weights.shape, side.centre.shape[-1], isinstance(side.support, Lattice))
        for side in (problem.a, problem.b)
    ]
    new = [
        _described(
            (each.density if isinstance(each, Grid) else each.weights).shape, each.dimensions, isinstance(each, Grid)
        )
        for each in (a, b)
    ]
    if old != new:
        raise ValueError(f"`init` is a result for {' and '.join(old)}, but this solve is between {' and '.join(new)}.")
    return Extension.of(problem, init.plan._g)
