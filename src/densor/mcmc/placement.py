"""Choosing the devices for the chains when the user names none.

A chain is a long sequence of small steps. On an accelerator each leapfrog step pays for several kernel launches and for
a copy of the loop's condition to the host, however little it computes. So a small posterior is sampled on the CPU.

The size of a posterior is an estimate of the work in one evaluation of its density, in operations on one element.
"""

import math
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from densor._common.jaxprs import aval_of, holds_functions

# Sampling eight schools took 7.6 s on an H200, which is about 150 µs for each leapfrog step and nearly all overhead.
# One CPU core takes 18 µs for the gradient of a logistic regression with 1000 x 25 data, whose work is about 40,000.
# So one core is level with the GPU at a work of 330,000, and four chains on four cores are level at about a million.
# The figure is reasoned from those two measurements. It has not been tuned on a GPU.
_SMALL = 1_000_000
# Inside a loop, a GPU also pays a launch of about 5 µs in every iteration for each fused kernel of about five
# equations. In 1 µs the CPU does this much work, so an equation in a loop counts only for what it has beyond it.
_LAUNCH = 2_000
# The number of iterations assumed for a loop whose length is not in the program, such as that of an ODE solve.
_ITERATIONS = 100
# These read only as much of their operand as they return.
_SELECTIONS = frozenset({"dynamic_slice", "gather", "slice"})
# These take cubic time in the side of a matrix.
_FACTORISATIONS = frozenset({"cholesky", "eig", "eigh", "lu", "qr", "svd"})


def default_device() -> Any:
    (device,) = jax.device_put(0).devices()
    return device


def candidates(density: Jaxpr) -> list[list[Any]]:
    """Return the sets of devices to try, best first. The next is used if the density does not compile for one."""
    default = default_device()
    if default.platform == "cpu":  # each further CPU device would compile again, for the same cores
        return [[default]]
    accelerators = sorted(jax.local_devices(backend=default.platform), key=lambda device: device != default)
    if work(density) > _SMALL:
        return [accelerators]
    try:
        return [jax.local_devices(backend="cpu")[:1], accelerators]
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out
        return [accelerators]


def work(jaxpr: Jaxpr, in_loop: bool = False) -> float:
    """An estimate of the operations on single elements in `jaxpr`, less the launches that its loops cost a GPU."""
    return sum(_equation_work(eqn, in_loop) for eqn in jaxpr.eqns)


def _equation_work(eqn: JaxprEqn, in_loop: bool) -> float:
    name, inner = eqn.primitive.name, list(jaxprs_in_params(eqn.params))
    if name in ("scan", "while"):
        return eqn.params.get("length", _ITERATIONS) * sum(work(body, in_loop=True) for body in inner)
    if name == "cond":
        return max(work(branch, in_loop) for branch in inner)
    if inner and not name.startswith("scatter"):
        return sum(work(body, in_loop) for body in inner)
    return _operations(eqn) - (_LAUNCH if in_loop else 0)


def _operations(eqn: JaxprEqn) -> float:
    name = eqn.primitive.name
    operands, results = ([getattr(var.aval, "size", 0) for var in each] for each in (eqn.invars, eqn.outvars))
    largest = max([0, *results] if name in _SELECTIONS else [0, *operands, *results])
    if name == "dot_general":
        (summed, _), _ = eqn.params["dimension_numbers"]
        return results[0] * math.prod(aval_of(eqn.invars[0]).shape[axis] for axis in summed)
    if name == "conv_general_dilated":
        features = aval_of(eqn.invars[1]).shape[eqn.params["dimension_numbers"].rhs_spec[0]]
        return results[0] * operands[1] / max(features, 1)
    if name in _FACTORISATIONS:
        return largest * aval_of(eqn.invars[0]).shape[-1] / 3
    if name == "triangular_solve":
        return results[0] * aval_of(eqn.invars[0]).shape[-1] / 2
    if holds_functions(eqn.params):  # it hides its program, which is taken to be a loop over its operands
        return _ITERATIONS * max(operands, default=0)
    # A densor kernel may have far more terms than its operands have elements.
    return max([largest, *(getattr(value, "num_terms", 0) for value in eqn.params.values())])
