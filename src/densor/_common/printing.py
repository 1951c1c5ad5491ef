"""The one style in which results print: `Name(fact, fact, ...)`, on one line and without their arrays."""

from typing import Any

import jax
import numpy as np

from densor._common.jax_compat import is_traced


def one_line(result: Any, *facts: str) -> str:
    """Empty facts are left out."""
    return f"{type(result).__name__}({', '.join(filter(None, facts))})"


def counted(count: Any, noun: str) -> str:
    return f"{count} {noun}{'s' * (int(count) != 1)}"


def format_shape(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape))


def format_batch(shape: tuple[int, ...]) -> str:
    return f"batch of {format_shape(shape)}" if shape else ""


def why_no_values(*values: Any) -> str:
    """Why these have no numbers to show, if so. `eval_shape`, `grad` and `tree.map` put other things in a result."""
    if any(map(is_traced, values)):
        return "traced"
    return "" if all(map(_holds_numbers, values)) else "no values"


def _holds_numbers(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic) and value.dtype != jax.dtypes.float0
