"""Turn an affine scatter into a dense reduction, by a change of variables."""

from densor.kernels.ir import expr
from densor.kernels.ir.affine import Affine, Index
from densor.kernels.ir.comprehension import Comprehension

MAX_GROWTH = 4  # the new box may hold this many times the work; its extra terms are masked


def densify(comp: Comprehension, first_id: int) -> Comprehension:
    """A dense equivalent of `comp` if there is a cheap one, else `comp`.

    Its axes take ids from `first_id`, so that results for one array line up and can be merged.
    """
    if comp.num_terms == 0 or any(subscript.affine is None for subscript in comp.subscripts):
        return comp
    dense = comp
    axes: list[Index] = []
    for axis, extent in enumerate(comp.shape):
        plain = comp.plain_axes[axis]
        axes.append(Index(first_id + axis, extent, plain.name if plain else f"o{axis}"))
        dense = _span_axis(dense, axis, axes)
    if dense.num_terms > MAX_GROWTH * (comp.num_terms + comp.size):
        return comp
    return Comprehension.over(axes, dense.term, dense.op, dense.reduced)


def _span_axis(comp: Comprehension, axis: int, axes: list[Index]) -> Comprehension:
    """Make `axes[axis]` the subscript of that axis, solving for an old index where one can be."""
    new = axes[axis]
    subscript = comp.subscripts[axis].affine
    assert subscript is not None
    solvable = [index for index, c in subscript.terms if abs(c) == 1 and index not in axes]
    if solvable:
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
