"""Padding clouds to a few sizes, so that direct calls on a data set of unequal clouds compile only a few times.

XLA compiles anew for every shape, which takes far longer than a small solve. So a direct call pads each cloud to its
*size class* with points of weight 0, and removes them from the result. Both are done with NumPy on the host, since JAX
would compile even a slice once for each size. A small solve is also compiled as one program, and not as several.

A traced call is not padded, because the program around it is compiled for each size anyway.
"""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from densor._common.jax_compat import is_traced, is_tracing
from densor.transport.dual import MIN_SORTED_POINTS, Extension, Side
from densor.transport.geometry import Points
from densor.transport.measures import Cloud, Measure
from densor.transport.options import Options
from densor.transport.plan import Plan
from densor.transport.result import Transport

# Two small clouds are both padded to the class of the larger, unless it is over `_MAX_RATIO` times as large. A pass
# over the pairs takes under a millisecond at these sizes, so the wasted work matters little.
_SMALL_CLASSES, _MAX_RATIO = (64, 256, 512, 768, 1024, 1536, 2048), 16
_CLASSES_PER_DOUBLING = 4  # Larger clouds grow by at most a quarter.
# A solve's work is at most the number of pairs, times the number of coordinates, times `max_iterations`. This much work
# takes a few seconds. A solve with no more is compiled as one program, which cannot be interrupted.
_MAX_UNINTERRUPTED_WORK = 1 << 36


def _size_class(count: int) -> int:
    step = max((1 << count.bit_length() - 1) // _CLASSES_PER_DOUBLING, 1)
    return next((size for size in _SMALL_CLASSES if size >= count), -(-count // step) * step)


def _padded_sizes(n: int, m: int) -> tuple[int, int]:
    larger = _size_class(max(n, m))
    if larger <= min(_SMALL_CLASSES[-1], _MAX_RATIO * min(n, m)):
        return larger, larger
    return _size_class(n), _size_class(m)


def _on_host(function: Callable[[np.ndarray], np.ndarray], array: Array) -> Array:
    """Apply a NumPy function to an array, and put the result where the array was."""
    return jax.device_put(function(np.asarray(array)), array.sharding if array.committed else None)


def _padded(values: Array, weights: Array, size: int) -> Array:
    """Extend `values` to `size` entries, with copies of that of the heaviest point."""
    index = np.concatenate([np.arange(len(values)), np.full(size - len(values), np.argmax(np.asarray(weights)))])
    return _on_host(lambda values: values[index], values)


def _padded_weights(weights: Array, size: int) -> Array:
    return _on_host(lambda weights: np.pad(weights, (0, size - len(weights))), weights)


def _padded_cloud(cloud: Cloud, size: int) -> Cloud:
    points, weights = jax.tree.leaves(cloud)
    return Cloud.tree_unflatten(None, (_padded(points, weights, size), _padded_weights(weights, size)))


def _padded_start(start: Extension, size: int) -> Extension:
    source = start.source
    rows, g = (_padded(each, source.weights, size) for each in (source.support.positions(), start.g))
    return start._replace(source=Side(Points(rows), _padded_weights(source.weights, size), source.centre, None), g=g)


def _unpadded_side(side: Side, potential: Array, count: int) -> tuple[Side, Array]:
    """Remove the padding. The result is sorted exactly if a traced call's would be, so that the two have one type."""
    order = np.arange(len(potential)) if side.order is None else np.asarray(side.order)
    is_sorted = side.order is not None and count >= MIN_SORTED_POINTS
    kept = np.flatnonzero(order < count) if is_sorted else np.argsort(order)[:count]

    def take(array: Array) -> Array:
        return _on_host(lambda array: array[kept], array)

    new_order = take(side.order) if side.order is not None and is_sorted else None
    return Side(Points(take(side.support.positions())), take(side.weights), side.centre, new_order), take(potential)


def _unpadded(result: Transport, n: int, m: int) -> Transport:
    plan, problem = result.plan, result.plan._problem
    (a, plan_f), (b, plan_g) = _unpadded_side(problem.a, plan._f, n), _unpadded_side(problem.b, plan._g, m)
    f, g = _on_host(lambda f: f[:n], result.f), _on_host(lambda g: g[:m], result.g)
    return dataclasses.replace(result, f=f, g=g, plan=Plan(problem._replace(a=a, b=b), plan_f, plan_g))


def _is_direct(a: Measure, b: Measure, others: object) -> bool:
    """Return whether the measures are clouds on one device, and the call is not being traced."""
    if not isinstance(a, Cloud) or is_tracing() or not jax.sharding.get_abstract_mesh().empty:
        return False
    leaves = jax.tree.leaves((a, b, others))
    if any(map(is_traced, leaves)) or not all(isinstance(leaf, Array) for leaf in jax.tree.leaves((a, b))):
        return False
    return all(len(leaf.sharding.device_set) == 1 for leaf in leaves if isinstance(leaf, Array))


_as_one_program = jax.jit(lambda solve, *args: solve(*args, None), static_argnums=0)


def solve_padded(
    solve: Callable[..., tuple], pairs: str, a: Measure, b: Measure, options: Options, progress: bool | None
) -> tuple:
    """Return `solve(a, b, options, progress)`, computed on padded clouds if the call is direct.

    The first result of `solve` must be a tuple of `Transport`s. `pairs` names the two
    measures of each transport problem that is solved, as in "ab aa bb".
    """
    if not _is_direct(a, b, options):
        return solve(a, b, options, progress)
    assert isinstance(a, Cloud) and isinstance(b, Cloud)
    counts = {"a": len(a.weights), "b": len(b.weights)}
    sizes = dict(zip("ab", _padded_sizes(*counts.values()), strict=True))
    problems = pairs.split()
    starts = [
        start and _padded_start(start, sizes[pair[1]]) for start, pair in zip(options.starts, problems, strict=True)
    ]
    args = _padded_cloud(a, sizes["a"]), _padded_cloud(b, sizes["b"]), options._replace(starts=tuple(starts))
    work = max(sizes.values()) ** 2 * max(a.dimensions, 8) * options.limits.max_iterations
    is_short = work <= _MAX_UNINTERRUPTED_WORK and not progress
    results, *rest = _as_one_program(solve, *args) if is_short else solve(*args, progress)
    return tuple(
        _unpadded(r, counts[pair[0]], counts[pair[1]]) for r, pair in zip(results, problems, strict=False)
    ), *rest
