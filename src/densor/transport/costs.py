"""A user's cost function of two points, as a pytree that the solvers can differentiate and pass to `jit`.

The function is traced once in each call. The arrays that it closes over become the pytree's leaves, so derivatives with
respect to them come from the same implicit differentiation as those with respect to the points. The trace itself is
the static part, and compares by its operations, so that a new `lambda` does not compile the solver again.

Most distances have an infinite slope, as a function of some intermediate value, where the two points coincide. An
example is the square root in `|x - y|`. The chain rule would multiply that slope by 0 and give NaN. A Sinkhorn
divergence always has such pairs, because it compares each cloud with itself. So the slope at those values is taken to
be 0, which for a distance is a subgradient.
"""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from densor._common import jax_compat, jaxprs
from densor._common.arguments import call_user_function, check_callable
from densor._common.inlining import Equation, flatten
from densor.frontends.python.api import map_reduce

CostFunction = Callable[[Array, Array], Any]


def _is_unit(x: Array) -> Array:
    """Return whether `|x|` is 1 up to rounding, as the dot product of a unit vector with itself is."""
    return jnp.abs(jnp.abs(x) - 1) <= 4 * float(jnp.finfo(x.dtype).eps)


# For each primitive that can have an infinite derivative, of some order, at a finite value, a test of its operands for
# that case, and a first operand at which it is smooth.
_SINGULARITIES: dict[str, tuple[Callable[..., Array], float]] = {
    "sqrt": (lambda x: x == 0, 1),
    "cbrt": (lambda x: x == 0, 1),
    "pow": (lambda x, power: (x == 0) & ((power < 1) | (power != jnp.round(power))), 1),
    "acos": (_is_unit, 0),
    "asin": (_is_unit, 0),
    "acosh": (_is_unit, 2),
}


def _with_finite_slope(equation: Equation, *operands: Array) -> Array:
    """Apply an equation whose primitive is in `_SINGULARITIES`, with a derivative of 0 at the singular values."""
    test, smooth = _SINGULARITIES[equation.name]

    def plain(*operands: Array) -> Array:
        return equation.bind(*operands)[0]

    def elsewhere(first: Array, *rest: Array) -> Array:
        is_singular = test(first, *rest)
        return jnp.where(is_singular, 0, plain(jnp.where(is_singular, smooth, first), *rest))

    function = jax.custom_jvp(plain)
    function.defjvp(lambda primals, tangents: (function(*primals), jax.jvp(elsewhere, primals, tangents)[1]))
    return function(*operands)


@dataclasses.dataclass(frozen=True)
class _Trace:
    """A jaxpr that takes the cost's parameters and then two points. Equal keys mean equal functions."""

    key: Hashable
    jaxpr: object = dataclasses.field(compare=False, repr=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Cost:
    """A traced cost function. If `is_transposed`, it takes its two points in the opposite order."""

    parameters: list[Array]
    trace: _Trace = dataclasses.field(metadata={"static": True})
    is_transposed: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def transposed(self) -> Self:
        return dataclasses.replace(self, is_transposed=not self.is_transposed)

    def __call__(self, x: Array, y: Array) -> Array:
        program = flatten(self.trace.jaxpr)
        values = dict(zip(program.inputs, [*self.parameters, *((y, x) if self.is_transposed else (x, y))], strict=True))
        for equation in program.equations:
            operands = jax_compat.vary_like([values.get(each, each.constant) for each in equation.inputs])
            is_singular = equation.name in _SINGULARITIES
            results = [_with_finite_slope(equation, *operands)] if is_singular else equation.bind(*operands)
            values.update(zip(equation.outputs, results, strict=True))
        (result,) = program.outputs
        return jnp.asarray(values.get(result, result.constant), x.dtype).reshape(())

    def apply_log_kernel(self, x: Array, y: Array, h: Array, epsilon: Array) -> Array:
        """Return `log(sum_j exp(h[j] - cost(x[i], y[j]) / epsilon))` for each `i`."""

        def transport_term(x: Array, y: Array, h: Array) -> Array:
            cost = self(x, y)
            # The mask keeps the infinite cost of a forbidden pair out of the derivatives.
            return jnp.where(cost == np.inf, -np.inf, h - cost * (1 / epsilon))

        return map_reduce(transport_term, "i, j, j -> i", "logsumexp")(x, y, h)


def as_cost(function: CostFunction, dimensions: tuple[int, int], dtype: np.dtype) -> Cost:
    """Trace the user's `cost` for two points with these numbers of coordinates, and check what it returns."""
    check_callable("cost", function)
    points = [jax.ShapeDtypeStruct((each,), dtype) for each in dimensions]

    def called(x: Array, y: Array) -> Any:
        result = call_user_function("cost", "cost(x, y), for one point of each cloud", function, x, y)
        is_array = isinstance(result, Array | np.ndarray | np.generic | float | int)
        if not is_array or np.size(result) != 1 or jnp.iscomplexobj(result):
            found = jax.typeof(result).str_short() if is_array else type(result).__name__
            raise ValueError(
                f"`cost` must return one real number for two points of shapes {x.shape} and {y.shape}, not {found}. "
                "Is a sum over the coordinates missing?"
            )
        return jnp.asarray(result)

    jaxpr, parameters = jax_compat.opened(jax.make_jaxpr(called)(*points))
    types = [jax.typeof(each) for each in parameters]
    closed = jax.make_jaxpr(lambda given, x, y: jax_compat.evaluate(jaxpr, given, x, y))(types, *points)
    # A custom derivative rule does not show in the operations, so if there is one, the key also covers the Python
    # function (see `jaxprs.value_key`).
    key = jaxprs.value_key(closed), jaxprs.value_key(function) if jaxprs.has_hidden_rules(jaxpr) else None
    return Cost(list(parameters), _Trace(key, closed))
