"""A switch that makes failures raise even where the caller passed `throw=False`.

A solve with `throw=False` leaves only NaN behind. Code that meets such a NaN in a user's function, as `sample` does at
its start, calls the function again with this switch on to get the solve's own explanation. The switch is read while
tracing, so that call must not reuse an earlier trace.
"""

import contextlib
import contextvars
from collections.abc import Iterator

_forced = contextvars.ContextVar("forced", default=False)


@contextlib.contextmanager
def forced_throw() -> Iterator[None]:
    """Turn the switch on for this thread."""
    token = _forced.set(True)
    try:
        yield
    finally:
        _forced.reset(token)


def is_throw_forced() -> bool:
    return _forced.get()
