"""The reductions of `map_reduce`: what each needs from the term, the type of its result, and its steps in the IR."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from densor._common.arguments import as_count
from densor._common.errors import ProgramError
from densor._common.pytrees import PyTree, named_leaves
from densor.frontends.python.signature import Signature
from densor.frontends.python.tensors import Tensor, ir_dtype, subscript
from densor.kernels.ir import expr
from densor.kernels.ir.affine import Index
from densor.kernels.ir.comprehension import ARG_OPS, Comprehension
from densor.kernels.ir.program import MAX_RANK, Buffer, Program
from densor.kernels.rewrites.averages import add_softmax_mean

NAMES = ("sum", "prod", "min", "max", "logsumexp", "argmin", "argmax", "softmax")


@dataclass(frozen=True)
class Smallest:
    """The reduction that keeps the `k` smallest terms. Make one with `densor.smallest`.

    With `is_labelled`, the term returns `(value, label)`, where the label is an int32 that replaces the term's index,
    both in the result and in breaking ties. The values then have no derivative. `densor.ops.nearest` uses labels to
    name points that it has reordered.
    """

    k: int
    is_labelled: bool = False

    def __repr__(self) -> str:
        return f"smallest({self.k})"


def smallest(k: int) -> Smallest:
    """Return the reduction for `map_reduce` that finds the `k` smallest terms, in one pass.

    The kernel returns `(values, indices)`, each with a last axis of length `k`. The values are in ascending order, and
    equal values are in the order of their indices. A NaN counts as the smallest of all, as it does for "min". The
    values are differentiable.
    """
    return Smallest(as_count("k", k, 1))


class Reduction(NamedTuple):
    """A reduction, together with the structure of what one call's term returns.

    Attributes:
        op: One of `NAMES`, or "smallest".
        k: The number of terms to keep, for "smallest".
        paired: The position among the term's results of the logit or the label, if there is one. It goes with each
            of the other results.
        structure: The pytree of the other results.
        dtypes: The type of each of the other results once it is reduced. For an argmin or an argmax, which returns
            int32, it is the type of the values that are compared.
    """

    op: str
    k: int
    paired: int | None
    structure: PyTreeDef
    dtypes: tuple[np.dtype, ...]

    def separated(self, results: Sequence[Any]) -> tuple[Any, list[Any]]:
        """Return the logit or the label, or else None, and the term's other results."""
        return (
            None if self.paired is None else results[self.paired],
            [each for n, each in enumerate(results) if n != self.paired],
        )

    def assembled(self, arrays: Sequence[jax.Array]) -> PyTree:
        """Return the kernel's result. For "smallest", `arrays` has the values and then the indices of each result."""
        if self.op in ARG_OPS:
            return jax.tree.unflatten(self.structure, arrays)
        values = arrays[::2] if self.op == "smallest" else arrays
        result = jax.tree.unflatten(self.structure, [x.astype(t) for x, t in zip(values, self.dtypes, strict=True)])
        return (result, jax.tree.unflatten(self.structure, arrays[1::2])) if self.op == "smallest" else result


def check_indices(reduce: object, signature: Signature) -> None:
    """Raise unless `reduce` is a reduction, and the signature leaves it suitable indices to reduce."""
    if not isinstance(reduce, Smallest) and not (isinstance(reduce, str) and reduce in NAMES):
        raise ValueError(f"`reduce` must be one of {', '.join(map(repr, NAMES))} or `dn.smallest(k)`, not {reduce!r}.")
    count = len(signature.reduced)
    if (isinstance(reduce, Smallest) or reduce in ARG_OPS) and count != 1:
        raise ProgramError(f'{reduce} needs exactly one reduced index, but "{signature.text}" has {count}.')
    if reduce == "softmax" and not count:
        raise ProgramError(f'softmax needs an index to reduce, but "{signature.text}" keeps them all.')


def _result_type(op: str, dtype: Any, *others: Any) -> np.dtype:
    """Return the type of the reduction of terms of type `dtype`, which is the type that `jax.numpy` gives."""
    with jax.numpy_dtype_promotion("standard"):
        if op in ("logsumexp", "softmax"):
            return jnp.result_type(float, dtype, *others)
        if op in ("sum", "prod") and not jnp.issubdtype(dtype, jnp.inexact):
            return jnp.promote_types(dtype, jnp.result_type(jnp.uint if dtype.kind == "u" else int))
    return dtype


def resolve(
    reduce: str | Smallest, returned: PyTree, signature: Signature, sizes: dict[str, int], fn: str
) -> Reduction:
    """Check the shapes and types that the term has `returned`. `fn` is what a message calls the term."""
    op, k = ("smallest", reduce.k) if isinstance(reduce, Smallest) else (reduce, 0)
    if k and k > sizes[index := signature.reduced[0]]:
        raise ProgramError(f"`k` is {k}, but index `{index}` has only {sizes[index]} values to choose from.")
    paired, extra = None, []
    if isinstance(reduce, Smallest) and reduce.is_labelled:
        paired, returned = 1, returned[0]
    if op == "softmax":
        if not isinstance(returned, tuple | list) or len(returned) != 2 or not hasattr(returned[0], "shape"):
            raise ProgramError(f'With reduce="softmax", {fn} must return `(logit, value)`, where `logit` is an array.')
        paired, extra, returned = 0, [returned[0]], returned[1]
    leaves = named_leaves("its result", returned)
    if not leaves:
        raise ProgramError(f"{fn} returns no array. Does it lack a `return`?")
    for name, leaf in leaves:
        dtypes = [leaf.dtype] if op != "softmax" else [extra[0].dtype]
        is_number = all(jnp.issubdtype(t, jnp.number) or jnp.issubdtype(t, jnp.bool_) for t in (leaf.dtype, *dtypes))
        if not is_number or (op not in ("sum", "prod") and jnp.issubdtype(dtypes[0], jnp.complexfloating)):
            raise ProgramError(f"{fn} gives {name} the type {dtypes[0]}, which {op} cannot reduce.")
        if len(signature.result) + leaf.ndim >= MAX_RANK:
            raise ProgramError(f"{fn} gives {name} too many axes. A kernel's result has fewer than {MAX_RANK}.")
        if extra and not _broadcasts_to(extra[0].shape, leaf.shape):
            raise ProgramError(
                f"{fn} returns a logit of shape {extra[0].shape}, which does not broadcast to the value's shape "
                f"{leaf.shape}. Return one logit for each pair, or give it axes of size 1."
            )
    types = tuple(_result_type(op, leaf.dtype, *(each.dtype for each in extra)) for _, leaf in leaves)
    return Reduction(op, k, paired, jax.tree.structure(returned), types)


def _broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    return len(shape) <= len(target) and all(a in (1, b) for a, b in zip(shape[::-1], target[::-1], strict=False))


def add_steps(
    program: Program, reduction: Reduction, kept: Sequence[Index], reduced: Sequence[Index], results: Sequence[Tensor]
) -> list[Buffer]:
    """Add the steps that reduce the term's `results` over `reduced`. Return the arrays for `Reduction.assembled`."""
    paired, values = reduction.separated(results)
    outputs = []
    for number, (value, dtype) in enumerate(zip(values, reduction.dtypes, strict=True)):
        name, op = f"result{number if len(values) > 1 else ''}", reduction.op
        features = [Index(len(kept) + n, extent, f"e{n}") for n, extent in enumerate(value.shape)]
        axes, at = [*kept, *features], list(map(subscript, features))
        term = expr.cast(value.at(at), expr.I32 if dtype.kind == "b" else ir_dtype(dtype))
        if op == "softmax":
            outputs.append(add_softmax_mean(program, name, axes, reduced, expr.cast(paired.at(at), term.dtype), term))
        elif op == "smallest":
            term = expr.ranked(term, paired.at(at) if paired else expr.affine(reduced[0]), reduction.k)
            outputs.append(program.add_step(name, Comprehension.over(axes, term, "smallest", reduced)))
            outputs.append(program.add_step(f"{name}_indices", Comprehension.over(axes, term, "argsmallest", reduced)))
        else:
            outputs.append(program.add_step(name, Comprehension.over(axes, term, op, reduced)))
    return outputs
