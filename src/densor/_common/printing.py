"""Helpers for the `repr` of result objects, which is one line without arrays, such as `FitResult(3 steps, ...)`."""

from typing import SupportsInt

import jax
import numpy as np

from densor._common.jax_compat import is_traced


def one_line(result: object, *facts: str) -> str:
    """Return the name of the class of `result`, followed by the non-empty `facts` in parentheses."""
    return f"{type(result).__name__}({', '.join(filter(None, facts))})"


def counted(count: SupportsInt, noun: str) -> str:
    """Return a count with its noun in the singular or the plural, such as "1 step" or "3 steps"."""
    return f"{count} {noun}" if int(count) == 1 else f"{count} {noun}s"


def format_shape(shape: tuple[int, ...]) -> str:
    """Return a shape in the form "2 x 3"."""
    return " x ".join(map(str, shape))


def format_batch(shape: tuple[int, ...]) -> str:
    """Return "batch of 2 x 3" for the batch axes that `vmap` added, or an empty string if there are none."""
    return f"batch of {format_shape(shape)}" if shape else ""


def why_no_values(*values: object) -> str:
    """Return "traced" if any value is a tracer, "no values" if any is not a numeric array, and else "".

    A result holds tracers inside `jit`. It can also hold shapes, zero tangents or any other objects after it has passed
    through `jax.eval_shape`, `jax.grad` or `jax.tree.map`.
    """
    if any(map(is_traced, values)):
        return "traced"
    return "" if all(map(_holds_numbers, values)) else "no values"


def _holds_numbers(value: object) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic) and value.dtype != jax.dtypes.float0
