"""Conversion of a scatter with affine subscripts into a dense reduction, by a change of variables.

A comprehension `out[subscripts] op= term` is *dense* if each subscript is a different index (loop variable), and is
otherwise a *scatter*. A subscript is *affine* if it is a constant plus integer multiples of indices.

Each output axis gets a new index, and the equation `new index = subscript` is solved for one of the old indices:

    out[i + k] += term(i, k)    becomes    out[o] += 0 <= o - k < extent of i ? term(o - k, k) : 0

If the subscript has no old index with a coefficient of 1 or -1, as in `out[2*i]`, all the old indices stay, and a term
counts only where the equation holds. Either way, each term of the scatter counts exactly once. A dense reduction
computes each output element on its own, so it can be vectorised and split among threads without conflicting writes.
"""

from densor.kernels.ir import expr
from densor.kernels.ir.affine import Affine, Index
from densor.kernels.ir.comprehension import Comprehension
from densor.kernels.rewrites.products import is_plain, is_wide_sum, summed_reads

# The dense form is used only if its number of terms is at most `MAX_GROWTH * (the scatter's terms + its elements)`. The
# extra terms are evaluated and then discarded. The limit was chosen by hand, and trades that wasted work against a
# scatter's slower code.
MAX_GROWTH = 4


def densify(comp: Comprehension, first_id: int) -> Comprehension:
    """Return a dense equivalent of `comp` if there is a cheap one, and otherwise `comp` itself.

    The new output indices get ids from `first_id` on. Scatters into one array that are densified with the same
    `first_id` thus get the same ids, and can be merged.
    """
    if comp.num_terms == 0 or any(subscript.affine is None for subscript in comp.subscripts):
        return comp
    dense = comp
    axes: list[Index] = []
    for axis, extent in enumerate(comp.shape):
        plain = comp.plain_axes[axis]
        axes.append(Index(first_id + axis, extent, plain.name if plain else f"o{axis}"))
        dense = _span_axis(dense, axis, axes)
    # A nested sum can be computed as a matrix product only if each subscript of its reads is a bare index. If the
    # change of variables spoils that, the sum rounds differently. That matters when `comp` is the derivative of a max
    # or a logsumexp, which must recompute exactly the terms that the reduction saw.
    if _plain_sums(dense) < _plain_sums(comp):
        return comp
    if dense.num_terms > MAX_GROWTH * (comp.num_terms + comp.size):
        return comp
    return Comprehension.over(axes, dense.term, dense.op, dense.reduced)


def _plain_sums(comp: Comprehension) -> int:
    """Count the nested sums that back ends may compute as matrix products (see `products.py`)."""
    return sum(all(map(is_plain, summed_reads(node))) for node in comp.nodes if is_wide_sum(node) and not node.in_order)


def _span_axis(comp: Comprehension, axis: int, axes: list[Index]) -> Comprehension:
    """Make the new index `axes[axis]` the subscript of that axis, and eliminate an old index if possible."""
    new = axes[axis]
    subscript = comp.subscripts[axis].affine
    assert subscript is not None
    solvable = [index for index, c in subscript.terms if abs(c) == 1 and index not in axes]
    if solvable:
        # Eliminating the longest index leaves the fewest terms. `value` is the solution of `new = subscript` for it.
        old = max(solvable, key=lambda index: index.extent)
        sign = subscript.coefficient(old)
        value = expr.affine((Affine.of(new) - subscript) * sign + old)
        comp = comp.substitute({old: value}, [new if index == old else index for index in comp.indices])
        valid, indices = expr.within(value, old.extent), comp.indices
    else:
        valid, indices = expr.same(comp.subscripts[axis], expr.affine(new)), (*comp.indices, new)
    subscripts = (*comp.subscripts[:axis], expr.affine(new), *comp.subscripts[axis + 1 :])
    term = expr.select(valid, comp.term, expr.identity(comp.op, comp.term.dtype))
    return Comprehension(comp.op, comp.shape, subscripts, indices, term)
