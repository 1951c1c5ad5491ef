"""Computing a kernel with JAX alone, for a term that the IR cannot express.

This is the nested `vmap` that defines the kernel's meaning, except that an index whose terms would not fit in one tile
is taken a batch at a time, by `lax.map`. Each batch is recomputed in the backward pass, so up to three nested gradients
also take linear memory. The last reduced index is always taken whole, which lets every reduction be an ordinary JAX
function.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from densor._common.pytrees import PyTree
from densor.frontends.python.reductions import Reduction
from densor.frontends.python.signature import Axes, Signature
from densor.kernels.backends.xla.folds import filled, least_terms, over_axes
from densor.kernels.ir.comprehension import ARG_OPS
from densor.kernels.rewrites.composite import NO_POSITION

# The largest array of a tile has about this many elements, unless a single row needs more. It was chosen by hand.
TILE_ELEMENTS = 1 << 20
_LINEAR_ORDERS = 3  # This many nested gradients take linear memory.


def _start(reduction: Reduction, results: Sequence[Array]) -> list[PyTree]:
    """Return the state of each result's reduction after one term.

    For a logsumexp and a softmax, the state is a shift and then sums that are weighted by `exp(logit - shift)`.
    """
    paired, values = reduction.separated(results)
    states: list[PyTree] = []
    for value, dtype in zip(values, reduction.dtypes, strict=True):
        is_narrow = dtype.itemsize < 4
        value = value.astype(
            (jnp.float32 if jnp.issubdtype(dtype, jnp.floating) else jnp.int32) if is_narrow else dtype
        )
        if reduction.op not in ("logsumexp", "softmax"):
            states.append(value)
            continue
        logit = value if paired is None else paired.astype(value.real.dtype)
        logit = logit.reshape((1,) * (value.ndim - logit.ndim) + logit.shape)
        shift = lax.stop_gradient(jnp.clip(logit, jnp.finfo(logit.dtype).min, jnp.finfo(logit.dtype).max))
        weight = jnp.exp(logit - shift)
        states.append((shift, weight) if paired is None else (shift, weight, weight * value))
    return states


def _merge(reduction: Reduction, states: PyTree) -> PyTree:
    """Combine the states of one result that are stacked along the first axis."""
    op = reduction.op
    if op in ("logsumexp", "softmax"):
        shifts, *sums = states
        shift = jnp.max(shifts, 0, initial=jnp.finfo(shifts.dtype).min)
        return shift, *((each * jnp.exp(shifts - shift)).sum(0) for each in sums)
    if op == "smallest":
        terms = jnp.moveaxis(states, 0, -1)
        positions = least_terms(lax.stop_gradient(terms), reduction.k)
        return jnp.take_along_axis(terms, positions, -1), positions
    if op in ARG_OPS:
        return (
            getattr(lax, op)(states, 0, jnp.int32)
            if len(states)
            else jnp.full(states.shape[1:], NO_POSITION, jnp.int32)
        )
    return (
        over_axes(op, states, (0,))
        if len(states) or op in ("sum", "prod")
        else filled(op, states.shape[1:], states.dtype)
    )


def _finish(reduction: Reduction, state: PyTree) -> list[Array]:
    if reduction.op not in ("logsumexp", "softmax"):
        return jax.tree.leaves(state)
    shift, total, *weighted = state
    safe = jnp.where(total == 0, 1, total)  # The total is 0 if a mask has removed every term.
    if weighted:
        return [jnp.where(total == 0, jnp.nan, weighted[0] / safe)]
    return [jnp.where(total == 0, -jnp.inf, shift + jnp.log(safe))]


def _recomputed(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Wrap `function` in nested checkpoints, so that backward passes recompute its residuals.

    One checkpoint is not enough, because each `grad` uses one up.
    """
    for _ in range(_LINEAR_ORDERS):
        function = jax.checkpoint(function, prevent_cse=False)
    return function


def reduce_in_tiles(
    term: Callable[..., Sequence[Array]],
    arrays: Sequence[Array],
    axes: Sequence[Axes],
    signature: Signature,
    reduction: Reduction,
    width: int,
) -> list[Array]:
    """Return the arrays for `Reduction.assembled`.

    `term` takes one point of each of `arrays`, whose leading axes are named in `axes`. `width` is the size of the
    largest array that it computes.
    """
    sizes = {
        name: size for x, names in zip(arrays, axes, strict=True) for name, size in zip(names, x.shape, strict=False)
    }

    def over(order: Axes, arrays: Sequence[Array], axes: Sequence[Axes]) -> list[PyTree]:
        if not order:
            return _start(reduction, term(*arrays))
        index, rest = order[0], order[1:]
        mapped = {n: jnp.moveaxis(arrays[n], names.index(index), 0) for n, names in enumerate(axes) if index in names}
        inner_axes = [tuple(name for name in names if name != index) for names in axes]

        def one(points: dict[int, Array]) -> list[PyTree]:
            return over(rest, [points.get(n, array) for n, array in enumerate(arrays)], inner_axes)

        batch = max(TILE_ELEMENTS // max(width * math.prod(sizes[name] for name in rest), 1), 1)
        if batch >= sizes[index] or (not rest and index in signature.reduced):
            states = jax.vmap(one)(mapped)
        else:
            states = lax.map(_recomputed(one), mapped, batch_size=batch)
        return [_merge(reduction, state) for state in states] if index in signature.reduced else states

    states = over((*signature.result, *signature.reduced), arrays, axes)
    return [array for state in states for array in _finish(reduction, state)]
