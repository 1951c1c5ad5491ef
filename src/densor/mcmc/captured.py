"""The data that a density reads from its surroundings, as a cache key.

Compiled code has such data built in. Without this, sampling again after `y = new_data` would give the old posterior.
"""

import contextlib
import dis
import functools
import types
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import numpy as np

from densor.jax_compat import is_traced

_READ_BYTES = 1 << 22  # a larger NumPy array is known by its identity, so a change in place goes unseen
_MOST_ITEMS, _DEEPEST = 1000, 6


class _Same:
    """Equal for the very same array, which it keeps alive so that the identity is not reused."""

    def __init__(self, array: Any):
        self.array = array

    def __hash__(self) -> int:
        return id(self.array)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.array is self.array


def snapshot(function: Any) -> tuple[Hashable, ...]:
    """The numbers and arrays that `function` and the functions of its module can reach by name."""
    return tuple(_data(function, getattr(getattr(function, "func", function), "__module__", None), set(), 0))


def _data(value: Any, module: str | None, seen: set[int], depth: int) -> Iterator[Hashable]:
    if isinstance(value, int | float | np.number):
        yield repr(value)
    elif isinstance(value, np.ndarray) and value.nbytes <= _READ_BYTES:
        yield value.shape, hash(value.tobytes())
    elif isinstance(value, np.ndarray | jax.Array):
        yield from () if is_traced(value) else [_Same(value)]
    elif id(value) not in seen and depth < _DEEPEST:
        seen.add(id(value))
        for part in _parts(value, module)[:_MOST_ITEMS]:
            yield from _data(part, module, seen, depth + 1)


def _parts(value: Any, module: str | None) -> list[Any]:
    """What the code changes itself, such as a count of its calls, is no data: a name it sets, or an int in a list."""
    if isinstance(value, dict | list):
        return [x for x in (value.values() if isinstance(value, dict) else value) if not isinstance(x, int)]
    if isinstance(value, tuple):
        return list(value)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if getattr(value, "__module__", None) != module or isinstance(value, type):
        return []
    if isinstance(value, types.FunctionType):
        read, written = _names(value.__code__)
        names = {name: value.__globals__.get(name) for name in sorted(read)}
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not yet set
                names[name] = cell.cell_contents
        return [x for name, x in names.items() if name not in written]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    methods = [x for x in vars(type(value)).values() if isinstance(x, types.FunctionType) and x.__name__ != "__init__"]
    changed = {name for method in methods for name in _names(method.__code__)[1]}
    fields: dict[str, Any] = getattr(value, "__dict__", {})
    return [x for name, x in fields.items() if not (name in changed and isinstance(x, int))] + methods


@functools.lru_cache(maxsize=256)
def _names(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that `code` reads, and the names that it sets outside itself."""
    instructions = list(dis.get_instructions(code))
    read = {each.argval for each in instructions if each.opname == "LOAD_GLOBAL"}
    written = {each.argval for each in instructions if each.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")}
    for inner in (_names(const) for const in code.co_consts if isinstance(const, types.CodeType)):
        read.update(inner[0])
        written.update(inner[1])
    return frozenset(read), frozenset(written)
