"""Tracing the user's log-density, and separating its program from its data.

Every call of `sample` traces the density anew, so it sees the present data however that data reaches the density. The
trace is then split into a template, which holds the operations, and constants, which are the arrays and numbers. The
template is the cache key of the compiled sampler and the constants are its arguments, so new data compiles nothing.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from densor._common import jaxprs
from densor._common.errors import SolveError
from densor._common.jax_compat import is_traced, trace_expanded
from densor._common.pytrees import Partitioned, StaticPart, numbers_as_arrays, partition
from densor._common.raising import forced_throw
from densor.mcmc.kernel import Point
from densor.mcmc.space import LogProb, Space, ValueAndGradient, call_with_args


@dataclasses.dataclass(frozen=True)
class DensityTemplate:
    """A density's program without its data. Densities with equal templates share their compiled sampler."""

    template: jaxprs.Template
    has_gradient: bool  # whether the template gives the gradient too, or has yet to be differentiated

    def bind(self, constants: jaxprs.Constants) -> ValueAndGradient:
        """Return the function that gives the log-density and its gradient, for the data `constants`."""
        function = self.template.bind(constants)
        if self.has_gradient:
            return lambda x: tuple(function(x))  # type: ignore[return-value]
        return jax.value_and_grad(lambda x: function(x)[0])


class Density:
    """The log-density of an unconstrained vector, with the data that it read when this object was made."""

    def __init__(self, log_prob: LogProb, space: Space, args: tuple):
        self.log_prob, self.space = jaxprs.always_fresh(log_prob), space
        self.args, self.jaxpr = call_with_args(self._trace, args)

    def _trace(self, args: tuple) -> tuple[Partitioned, Any]:
        """Return `args` with its arrays set apart, and the log-density's jaxpr in the position and those arrays.

        The jaxpr holds the arrays that the density closes over. Its class depends on the version of JAX.
        """
        packed = partition(numbers_as_arrays(args))
        return packed, jax.make_jaxpr(functools.partial(self._value, packed.static))(*_input_types(self.space, packed))

    def _value(self, static: StaticPart, x: Array, arrays: list[Array]) -> Array:
        return self.space.log_density(self.log_prob, static.fill(arrays), x)

    @property
    def holds_tracers(self) -> bool:
        """Whether a transformation such as `vmap` reaches `args`, or a value that the density closes over."""
        return any(map(is_traced, (*self.args.leaves, *self.jaxpr.consts)))

    def value_and_gradient(self, x: Array) -> tuple[Array, Array]:
        """Evaluate the density by calling the user's function, so that a `jit` or `vmap` around `sample` traces it."""
        with jaxprs.fresh_traces():
            return self.space.density(self.log_prob, jax.tree.map(jnp.asarray, self.args).combine())(x)

    def split(self) -> tuple[DensityTemplate, jaxprs.Constants]:
        """Return the template, which is compiled, and the constants, which are passed to the compiled code.

        Differentiating costs several times as much as tracing, so it is left until something must be compiled. Custom
        rules do not show in the trace of the value, so a density that has any is differentiated every time. So is one
        that closes over sharded arrays, because the rules that a template keeps would not run on a single device.
        """
        jaxpr = self.jaxpr
        is_sharded = any(isinstance(x, Array) and len(x.sharding.device_set) > 1 for x in jaxpr.consts)
        has_gradient = is_sharded or jaxprs.has_hidden_rules(jaxpr)
        if has_gradient:
            with_gradient = jax.value_and_grad(functools.partial(self._value, self.args.static))
            with jaxprs.fresh_traces():
                jaxpr, _ = trace_expanded(with_gradient, *_input_types(self.space, self.args))
        template, constants = jaxprs.split(jaxpr, self.args.leaves, differentiable=not has_gradient)
        return DensityTemplate(template, has_gradient), constants

    def explain_failed_solve(self, point: Point) -> str | None:
        """Return the explanation of the first ODE solve that fails at `point`, even one with `throw=False`, or None."""
        # Every solve has a custom derivative rule, so a density without such a rule need not be compiled again.
        if not jaxprs.has_hidden_rules(self.jaxpr):
            return None
        value = functools.partial(self._value, self.args.static)
        failing = jax.value_and_grad(value) if np.isfinite(point.log_prob) else value
        try:
            with forced_throw(), jaxprs.fresh_traces():
                jax.block_until_ready(jax.jit(failing)(point.x, jax.device_get(self.args.leaves)))
        except (RuntimeError, ValueError) as error:  # Compiled code passes on only the text of the traceback.
            _, marker, explanation = str(error).rpartition(f"{SolveError.__name__}: ")
            if not marker:
                raise
            return explanation.strip()
        return None


def _input_types(space: Space, args: Partitioned) -> tuple[jax.ShapeDtypeStruct, list[object]]:
    """Return the types to trace the density with: that of the position, and those of the arrays in `args`.

    Concrete arrays are described without their sharding, because they are gathered before a chain runs.
    """

    def unsharded(x: Array) -> object:
        is_placed = isinstance(x, Array) and not is_traced(x)
        return jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=jax.typeof(x).weak_type) if is_placed else x

    return jax.ShapeDtypeStruct((space.size,), space.dtype), list(map(unsharded, args.leaves))
