"""Which back end computes a comprehension, on the platform that is being compiled for."""

from typing import Protocol

import jax.numpy as jnp
from jax import Array

from densor.compiler.cpu import jit
from densor.compiler.cpu.backend import native
from densor.compiler.cpu.shortcuts import with_shortcut
from densor.compiler.ir import expr
from densor.compiler.ir.composite import NO_POSITION
from densor.compiler.ir.comprehension import ARG_OPS, Comprehension
from densor.compiler.xla import library
from densor.compiler.xla.tiles import Tiled

NAMES = ("auto", "cpu", "xla")


class Route(Protocol):
    """A way to compute one comprehension."""

    @property
    def scratch_bytes(self) -> int: ...

    def run(self, correction: bool, *operands: Array) -> list[Array]: ...

    def describe(self) -> list[str]:
        """The back end's name and reasons, then its schedule."""


class Empty:
    """No terms: the output is the identity."""

    scratch_bytes = 0

    def __init__(self, comp: Comprehension) -> None:
        self.comp = comp

    def run(self, correction: bool, *operands: Array) -> list[Array]:
        comp = self.comp
        value = NO_POSITION if comp.op in ARG_OPS else expr.identity(comp.op, comp.dtype).attr
        return [jnp.full(comp.shape, fill, comp.dtype) for fill in (value, 0)[: 1 + correction]]

    def describe(self) -> list[str]:
        return ["none, since there are no terms"]


def choose(comp: Comprehension, backend: str, platform: str) -> Route:
    if backend == "cpu" and platform != "cpu":
        raise ValueError(
            f'backend="cpu" cannot be compiled for a {platform}. Use backend="auto", '
            'or move the arguments with jax.device_put(x, jax.devices("cpu")[0]).'
        )
    if comp.num_terms == 0 or comp.size == 0:
        return Empty(comp)
    on_cpu = platform == "cpu" and backend != "xla"
    routine = library.match(comp) if backend != "cpu" else None
    if routine and (routine.beats_native_code or not on_cpu):
        return routine
    if not on_cpu:
        return Tiled(comp, platform)
    if rare := sorted({node.attr[0] for node in comp.nodes if node.op == "call"}):
        return Tiled(comp, platform, f"there is no native code for {', '.join(rare)}")
    return (
        with_shortcut(native(comp))
        if jit.is_available()
        else Tiled(comp, platform, "native code cannot be called here")
    )
