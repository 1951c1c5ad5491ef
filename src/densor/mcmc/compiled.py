"""A program compiled ahead of time, so that any thread can call it."""

import functools
from typing import Any

import jax
import numpy as np

from densor import whole_loops
from densor.arguments import cached
from densor.jax_compat import closure_of, is_traced
from densor.mcmc import noise
from densor.mcmc.adaptation import tuning_from
from densor.mcmc.dynamics import SEED_WORDS, Point
from densor.mcmc.metric import diagonal
from densor.mcmc.program import Order, Program
from densor.trees import Packed


@functools.lru_cache(maxsize=16)  # bounded, because a density may hold on to its data
def _density(program: Program) -> Any:
    return jax.jit(lambda x, args: program.density(x, args))


def holds_tracers(program: Program, args: Packed) -> bool:
    """Whether a transformation such as `vmap` reaches a setting, or a value that the density closes over."""
    _, closure, _ = closure_of(cached(_density, program), np.zeros(program.space.size, program.space.dtype), args)
    return any(map(is_traced, (*closure, *vars(program.kernel).values(), *vars(program.adaptation).values())))


# Keyed by the density's trace, which `jit` makes anew whenever a type or a setting that matters has changed.
@functools.lru_cache(maxsize=32)
def _compile(program: Program, device: Any, _trace: Any, types: Any, structure: Any) -> Any:
    density, inputs = cached(_density, program), jax.tree.unflatten(structure, types)

    def advance(args: Packed, *rest: Any, fuse: Any = None) -> Any:
        return program.advance(lambda x: density(x, args), fuse, *rest)

    if device.platform != "cpu":
        return jax.jit(advance).lower(*inputs).compile()
    in_parts = functools.partial(advance, fuse=whole_loops.one_function)
    return whole_loops.compile_whole(advance, *inputs) or whole_loops.compile_in_parts(in_parts, *inputs)


class Compiled:
    """A program and its `args` on one device."""

    def __init__(self, program: Program, args: Packed, device: Any):
        space, length = program.space, noise.block_length(program.space.size)
        zeros = np.zeros(space.size, space.dtype)
        self.device = device
        self.x64 = jax.dtypes.canonicalize_dtype(float) == np.float64
        self._args = jax.device_put(args, device)
        silence = noise.Noise(np.zeros((length, space.size), space.dtype), np.zeros((length, SEED_WORDS), np.uint32))
        metric = diagonal(zeros + 1, program.adaptation.most_rank(space.size))
        self._at_rest = jax.device_put(
            (tuning_from(1, space.dtype)._replace(step_size=zeros[0]), metric, silence), device
        )
        self._origin = Point(zeros, zeros[0], zeros)
        leaves, structure = jax.tree.flatten((self._args, self._origin, *self._at_rest, np.zeros(5, np.int32)))
        where = jax.tree.leaves(self._at_rest)[0].sharding
        types = tuple(
            jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where, weak_type=jax.typeof(x).weak_type) for x in leaves
        )
        trace = cached(_density, program).trace(zeros, self._args).jaxpr
        self._advance = cached(_compile, program, device, trace, types, structure)

    def advance(self, point: Point, tuning: Any, metric: Any, block: noise.Noise, order: Order) -> Any:
        with jax.enable_x64(self.x64):  # which is a setting of each thread
            return self._advance(self._args, point, tuning, metric, block, np.array(order, np.int32))

    def put(self, tree: Any) -> Any:
        with jax.enable_x64(self.x64):
            return jax.device_put(tree, self.device)

    def evaluate(self, x: np.ndarray) -> Point:
        """The density and its gradient, by one leapfrog step of size 0."""
        tuning, metric, silence = self._at_rest
        point, *_ = self.advance(self._origin._replace(x=x), tuning, metric, silence, Order(0, 1, 0, 1, probe=1))
        return Point(*map(np.asarray, point))
