"""A program compiled ahead of time, so that any thread can call it."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from densor import whole_loops
from densor._common.arguments import call_cached
from densor._common.jaxprs import Constants
from densor.mcmc import noise
from densor.mcmc.adaptation import tuning_from
from densor.mcmc.density import Code
from densor.mcmc.dynamics import SEED_WORDS, Point
from densor.mcmc.metric import diagonal
from densor.mcmc.program import Order, Program


@contextlib.contextmanager
def on_host(x64: bool) -> Iterator[None]:
    """The settings for the driver on the host, whatever the caller's are. JAX keeps them for each thread.

    The driver moves arrays between the host and a device by design, and runs each chain as compiled code on one device.
    """
    with jax.enable_x64(x64), jax.transfer_guard("allow"), jax.disable_jit(False), _without_mesh():
        yield


def _without_mesh() -> contextlib.AbstractContextManager[object]:
    # `set_mesh` is refused under `vmap` or `grad`, where `sample` still runs on the host if nothing traced reaches it.
    return contextlib.nullcontext() if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(None)


def is_x64() -> bool:
    return jax.dtypes.canonicalize_dtype(float) == np.float64


@functools.lru_cache(maxsize=32)
def _compile(program: Program, device: Any, code: Code, _x64: bool, types: Any, structure: Any) -> Any:
    inputs = jax.tree.unflatten(structure, types)

    def advance(constants: Constants, *rest: Any, fuse: Any = None) -> Any:
        return program.advance(code.bind(constants), fuse, *rest)

    if device.platform != "cpu":
        return jax.jit(advance).lower(*inputs).compile()
    in_parts = functools.partial(advance, fuse=whole_loops.one_function)
    # `compile_whole` can replace a scatter only inside a call or a loop, and the density's setup is outside the loop.
    return whole_loops.compile_whole(jax.jit(advance), *inputs) or whole_loops.compile_in_parts(in_parts, *inputs)


class Compiled:
    """A program and the constants of its density on one device."""

    def __init__(self, program: Program, code: Code, constants: Constants, device: Any):
        space, length = program.space, noise.block_length(program.space.size)
        zeros = np.zeros(space.size, space.dtype)
        self.device, self.x64 = device, is_x64()
        self._constants = jax.device_put(constants, device)
        silence = noise.Noise(np.zeros((length, space.size), space.dtype), np.zeros((length, SEED_WORDS), np.uint32))
        metric = diagonal(zeros + 1, program.adaptation.most_rank(space.size))
        self._at_rest = jax.device_put(
            (tuning_from(1, space.dtype)._replace(step_size=zeros[0]), metric, silence), device
        )
        self._origin = Point(zeros, zeros[0], zeros)
        leaves, structure = jax.tree.flatten((self._constants, self._origin, *self._at_rest, np.zeros(5, np.int32)))
        where = jax.tree.leaves(self._at_rest)[0].sharding
        types = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where) for x in leaves)
        self._advance = call_cached(_compile, program, device, code, self.x64, types, structure)

    def advance(self, point: Point, tuning: Any, metric: Any, block: noise.Noise, order: Order) -> Any:
        return self._advance(self._constants, point, tuning, metric, block, np.array(order, np.int32))

    def put(self, tree: Any) -> Any:
        return jax.device_put(tree, self.device)

    def evaluate(self, x: np.ndarray) -> Point:
        """The density and its gradient, by one leapfrog step of size 0."""
        tuning, metric, silence = self._at_rest
        point, *_ = self.advance(self._origin._replace(x=x), tuning, metric, silence, Order(0, 1, 0, 1, probe=1))
        return Point(*map(np.asarray, point))
