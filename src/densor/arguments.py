"""Checks of the plain arguments that several packages take."""

import operator
from typing import Any

import jax
import numpy as np
from jax import Array

from densor.trees import is_array, is_key


def as_count(name: str, value: Any, least: int = 0) -> int:
    try:
        count = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        count = None
    if count is None:
        raise TypeError(f"`{name}` must be an int, not {value!r}.")
    if count < least:
        raise ValueError(f"`{name}` must be at least {least}, not {count}.")
    return count


def as_key(key: Any) -> Array:
    """One typed key, from that or from `jax.random.PRNGKey`'s raw form."""
    if is_array(key) and not is_key(key) and key.dtype == np.uint32 and key.shape == (2,):
        return jax.random.wrap_key_data(key)
    if not is_key(key) or key.shape:
        seen = f"an array of {key.dtype} with shape {key.shape}" if is_array(key) else repr(key)
        raise TypeError(f"`key` must be one random key, such as jax.random.key(0), not {seen}.")
    return key


def check_callable(name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"`{name}` must be a function, not {type(value).__name__}.")
