"""Checks and conversions of the arguments that several packages take.

A parameter called `name` is the name of the user's argument, which the error message quotes.
"""

import inspect
import math
import numbers
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from densor._common.jax_compat import is_traced, is_unreadable
from densor._common.pytrees import in_native_byte_order, is_array, is_key

Result = TypeVar("Result")


def as_array(name: str, value: object) -> Array | np.ndarray:
    """Convert a user's argument to an array of numbers or booleans that JAX accepts.

    JAX arrays and tracers are returned unchanged, and a list that holds tracers is stacked. Everything else becomes a
    NumPy array in the machine's byte order, with no copy if it already is one. That array stays on the host, so its
    values can be checked even inside `jit`. A Python number becomes an array with no axes, and so loses its weak type.

    A missing value in a pandas Series of numbers becomes NaN. Other missing values, text, dates, ragged lists and
    masked entries raise a `TypeError` that calls the argument `name`.
    """
    if isinstance(value, Array):
        return value
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):  # NumPy would just drop the mask.
        raise TypeError(f"`{name}` is a masked array. Say what the masked entries hold, with `.filled(value)`.")
    try:
        array = np.asarray(value)
        # A DataFrame with nullable or mixed columns gives an object array of Python numbers. Converting those numbers
        # again lets NumPy find a numeric dtype for them.
        if array.dtype == object:
            array = np.asarray(array.tolist())
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value)
    except ValueError as error:
        raise TypeError(f"`{name}` must be an array of numbers, not a ragged {type(value).__name__}.") from error
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool) or array.dtype.kind == "m":
        raise TypeError(f"`{name}` must be an array of numbers, {_why_not_numbers(array)}")
    return in_native_byte_order(array)


def _why_not_numbers(array: np.ndarray) -> str:
    """Return the end of an error message that says what `array` holds in place of numbers."""
    if array.dtype.kind in "UST":
        return "but it holds text. Convert the text to numbers, or leave it out."
    if array.dtype != object:
        return f"not of {array.dtype}. Convert it to floats or integers."
    if not array.ndim:
        return f"not {type(array.item()).__name__}."
    index = next((index for index, entry in np.ndenumerate(array) if np.asarray(entry).dtype == object), (0,))
    return (
        f"but its entry {list(index)} is {array[index]!r:.60}. Drop or fill in any missing values, and convert the "
        "rest to floats."
    )


def as_count(name: str, value: Any, least: int = 0) -> int:
    """Convert `value` to an int, and raise if it is less than `least`. Booleans and floats are refused."""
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
    """Return a single typed random key. The raw array that `jax.random.PRNGKey` makes is converted to one."""
    if is_array(key) and not is_key(key) and key.dtype == np.uint32 and key.shape == (2,):
        return jax.random.wrap_key_data(key)
    if not is_key(key) or key.shape:
        seen = f"an array of {key.dtype} with shape {key.shape}" if is_array(key) else repr(key)
        raise TypeError(f"`key` must be one random key, such as jax.random.key(0), not {seen}.")
    return key


def check_callable(name: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"`{name}` must be a function, not {type(value).__name__}.")


def call_user_function(name: str, form: str, function: Callable[..., Result], *args: object) -> Result:
    """Return `function(*args)`, with a helpful error if the function has the wrong signature.

    `form` shows the user how densor calls the function, for example "field(t, y, args)". A `TypeError` from inside the
    function is raised unchanged.
    """
    try:
        return function(*args)
    except TypeError as error:
        if _signature_accepts(function, args):
            raise
        raise TypeError(f"`{name}` is called as {form}, but {error}.") from None


def _signature_accepts(function: Callable, args: tuple) -> bool:
    """Return whether the signature of `function` accepts `args`. Return True if it has no known signature."""
    try:
        inspect.signature(function).bind(*args)
    except (TypeError, ValueError) as error:
        return isinstance(error, ValueError)  # `inspect` raises this if it finds no signature.
    return True


def check_choice(name: str, value: Any, choices: tuple) -> None:
    if np.ndim(value) or value not in choices:
        raise ValueError(f"`{name}` must be one of {choices}, not {value!r}.")


def is_real_number(value: Any) -> bool:
    """Return whether `value` is one concrete real number: a Python or NumPy number, or an array with no axes.

    Booleans and tracers do not count.
    """
    if not is_array(value):
        return isinstance(value, numbers.Real) and not isinstance(value, bool)
    is_real = jnp.issubdtype(value.dtype, jnp.floating) or jnp.issubdtype(value.dtype, jnp.integer)
    return is_real and not value.shape and not is_traced(value)


def as_real(name: str, value: Any) -> float:
    """Convert one concrete real number to a float, or raise a `TypeError` that calls the argument `name`."""
    if not is_real_number(value):
        raise TypeError(f"`{name}` must be a number, not {value!r:.80}.")
    return float(value)


def as_positive(name: str, value: Any, below: float = math.inf) -> Any:
    """Convert `value` to a float, and raise unless `0 < value < below`. A traced scalar is returned unchecked."""
    if is_traced(value):
        if value.shape:
            raise TypeError(
                f"`{name}` must be a number, not an array of shape {value.shape}. For several, use jax.vmap."
            )
        return value
    if not 0 < as_real(name, value) < below:
        limit = "finite" if below == math.inf else f"below {below:g}"
        raise ValueError(f"`{name}` must be above 0 and {limit}, not {value}.")
    return float(value)


def check_finite(name: str, array: Any) -> None:
    """Raise a `ValueError` that names the first NaN or infinity in `array`.

    An array that is traced, or that other processes hold parts of, is not checked.
    """
    if any(map(is_unreadable, jax.tree.leaves(array))) or (finite := np.isfinite(array := np.asarray(array))).all():
        return
    first = np.argwhere(~finite)[0].tolist()
    raise ValueError(
        f"`{name}{first or ''}` is {array[tuple(first)]}, but must be finite. Drop or fill in the NaNs and infinities."
    )


def default_devices() -> list[jax.Device]:
    """Return the devices of the platform that `jax.default_device` selects, or else those of the default platform."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.devices(getattr(chosen, "platform", chosen))


def as_devices(devices: Any) -> list[jax.Device]:
    """Convert the `devices` argument, which is a count, one device or a sequence of devices, to a list of devices."""
    if isinstance(devices, jax.Device):
        return [devices]
    if not hasattr(devices, "__iter__"):
        available = default_devices()
        if as_count("devices", devices, 1) > len(available):
            raise ValueError(
                f"`devices` is {devices}, but JAX has {len(available)}. For more on a CPU, call "
                f'jax.config.update("jax_num_cpu_devices", {devices}) before any other use of JAX.'
            )
        return available[:devices]
    devices = list(devices)
    if not all(isinstance(device, jax.Device) for device in devices):
        raise TypeError(f"`devices` must be a number or a list from jax.devices(), not {devices!r}.")
    if not devices or len(set(devices)) < len(devices):
        raise ValueError(f"`devices` must hold at least one device and none twice, not {devices!r}.")
    return devices


def call_cached(function: Any, *args: Any) -> Any:
    """Call a function that is wrapped in `lru_cache`. The cache is bypassed if an argument cannot be hashed."""
    try:
        hash(args)
    except TypeError:
        return function.__wrapped__(*args)
    return function(*args)
