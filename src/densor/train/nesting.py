"""Refusing a parallel call inside another, with the chain of calls that led there."""

import contextlib
import functools
import linecache
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import jax

from densor._common.errors import ParallelError

_LIBRARIES = ("contextlib", "densor", "equinox", "flax", "functools", "haiku", "jax", "optax")
_TRANSFORMATIONS = {"grad_f": "grad", "value_and_grad_f": "grad", "vmap_f": "vmap", "jvp": "jvp", "vjp": "vjp"}
_LONGEST_CHAIN = 8


class _Call(NamedTuple):
    function: Callable[..., Any]
    kind: str
    frame: FrameType


_thread = threading.local()  # so that calls from two threads are not taken for one inside the other


def name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


@contextlib.contextmanager
def outermost(function: Callable[..., Any], kind: str) -> Iterator[None]:
    """Around the tracing of `function` on every device. `kind` is "Parallel" or "fit"."""
    _thread.call = _Call(function, kind, sys._getframe(2))
    try:
        yield
    finally:
        _thread.call = None


def refuse_if_nested(function: Callable[..., Any], kind: str) -> None:
    outer = getattr(_thread, "call", None)
    if outer is None and not jax.sharding.get_abstract_mesh().manual_axes:
        return
    name = name_of(function)
    if outer is None:
        what = f"{kind}({name}) was called inside shard_map or pmap"
    elif outer.function == function:
        what = f"The parallel function `{name}` calls itself"
    else:
        what = f"{kind}({name}) was called inside {outer.kind}({name_of(outer.function)})"
    frames = _frames_since(outer.frame if outer else None)
    chain = f"Calls: {_chain(frames)} -> {kind}({name})\n" if outer else ""
    raise ParallelError(
        f"{what}, where each device already works on its own share.\n{chain}{_last_line(frames)}"
        "Call the plain function there (a Parallel has it as `.fn`), and keep only the outermost call parallel."
    )


def _frames_since(stop: FrameType | None) -> list[FrameType]:
    frames = []
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame is not stop:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _chain(frames: list[FrameType]) -> str:
    links: list[str] = []
    for frame in frames:
        name = frame.f_code.co_name
        if _package(frame) not in _LIBRARIES:
            links.append(name)
        elif name in _TRANSFORMATIONS and not (links and links[-1] in _TRANSFORMATIONS.values()):
            links.append(_TRANSFORMATIONS[name])
    if len(links) > _LONGEST_CHAIN:
        links = [*links[: _LONGEST_CHAIN // 2], "...", *links[-_LONGEST_CHAIN // 2 :]]
    return " -> ".join(links)


def _last_line(frames: list[FrameType]) -> str:
    frame = next((frame for frame in reversed(frames) if _package(frame) not in _LIBRARIES), None)
    if frame is None:
        return ""
    file, line = frame.f_code.co_filename, frame.f_lineno
    text = linecache.getline(file, line).strip()
    return f"The inner call is at {os.path.basename(file)}:{line}" + (f": {text}\n" if text else ".\n")
