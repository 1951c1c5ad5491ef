"""Finding the kinks of a `GradientField`'s potential, by reading the jaxpr of its gradient.

A `GradientField` (`fields.py`) moves the points x of a normalizing flow with minus the gradient of a scalar function,
its *potential*. A *kink* is a place where the potential's gradient or Laplacian jumps. A kink can occur where the
gradient depends on a comparison or a rounding of a value that depends on x. The search is an abstract interpretation,
which goes through the jaxpr and computes for each variable a `Fact` that says how the variable depends on x. It ignores
comparisons that cannot change, such as the tests for NaN inside `jax.nn.softplus`. It is a heuristic, and can both miss
a kink and report one that is not there.
"""

import enum
import functools
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from densor._common.errors import warn
from densor._common.jax_compat import CALLS, CUSTOM_DERIVATIVES

_COMPARISONS = frozenset({"lt", "le", "gt", "ge", "eq", "ne"})
_STEP_FUNCTIONS = frozenset({"sign", "floor", "ceil", "round", "argmax", "argmin", "sort", "top_k"})
_COPIES = frozenset({"broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "copy", "stop_gradient"})
_KEEP_POSITIVE = _COPIES | {"add", "mul", "reduce_sum"}
# A primitive in the gradient's jaxpr is reported as the functions that usually give rise to it.
_PLAIN_NAMES = {"gt": "ReLU or a comparison", "ge": "abs or a comparison", "eq": "max or min"}


class _Kind(enum.Enum):
    """How a value depends on x."""

    FIXED = enum.auto()  # independent of x, or assumed to be, as a test for NaN is
    VARYING = enum.auto()
    POSITIVE = enum.auto()  # varying, and always above 0


# A fact about a value is a `_Kind`, a float or a string. A float is the value of a known constant. A string says that
# the value can jump as x changes, and names the operation that causes the jump.
Fact = _Kind | float | str


def _varies(fact: Fact) -> bool:
    return fact in (_Kind.VARYING, _Kind.POSITIVE)


def _never_changes(eqn: JaxprEqn, facts: Sequence[Fact]) -> bool:
    """Return whether a comparison only tests for NaN or infinity, or compares a positive value with a constant <= 0."""
    constants = [fact for fact in facts if isinstance(fact, float)]
    is_decided = any(not math.isfinite(c) or (c <= 0 and _Kind.POSITIVE in facts) for c in constants)
    return is_decided or eqn.invars[0] is eqn.invars[1]


def _result(eqn: JaxprEqn, facts: Sequence[Fact], caller: str | None) -> Fact:
    """Return the fact about an equation's results, from the `facts` about its operands."""
    name = eqn.primitive.name
    if jump := next((fact for fact in facts if isinstance(fact, str)), None):
        return jump
    if not any(map(_varies, facts)):
        return facts[0] if name in _COPIES else _Kind.FIXED
    if name == "is_finite" or (name in _COMPARISONS and _never_changes(eqn, facts)):
        return _Kind.FIXED
    if name in _COMPARISONS or (name in _STEP_FUNCTIONS and _Kind.POSITIVE not in facts):
        return caller or _PLAIN_NAMES.get(name, "a comparison" if name in _COMPARISONS else name)
    positive = name == "exp" or (name in _KEEP_POSITIVE and all(fact is _Kind.POSITIVE for fact in facts))
    return _Kind.POSITIVE if positive else _Kind.VARYING


def _follow(jaxpr: Jaxpr, given: Sequence[Fact], caller: str | None = None) -> list[Fact]:
    """Return the facts about a jaxpr's results, `given` those about its inputs.

    `caller` names the outermost function call around the jaxpr, for the warning.
    """
    known = dict(zip(jaxpr.invars, given, strict=True))

    def read(atom: Var | Literal) -> Fact:
        if isinstance(atom, Literal):
            return float(np.real(atom.val)) if np.ndim(atom.val) == 0 else _Kind.FIXED
        return known.get(atom, _Kind.FIXED)

    for eqn in jaxpr.eqns:
        facts, inner = list(map(read, eqn.invars)), list(jaxprs_in_params(eqn.params))
        if eqn.primitive.name in CALLS | CUSTOM_DERIVATIVES and len(inner) == 1 and len(inner[0].invars) == len(facts):
            results = _follow(inner[0], facts, caller or eqn.params.get("name"))
        else:
            # For a loop or a branch, assume that if one operand varies with x, so does every input of its body.
            fact = _result(eqn, facts, caller)
            inner_facts = [
                x for each in inner if _varies(fact) for x in _follow(each, [_Kind.VARYING] * len(each.invars))
            ]
            results = [next((x for x in inner_facts if isinstance(x, str)), fact)] * len(eqn.outvars)
        known.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


@jax.disable_jit(False)  # With `jit` on, inner calls keep their names, so the function with the kink can be named.
def find_kink(velocity: Callable[..., Array], t: object, x: object, condition: object) -> str | None:
    """Name the operation that makes `velocity(t, x, condition)` jump, if one does.

    Only the shapes and dtypes of `t`, `x` and `condition` are used, so each may be a `jax.ShapeDtypeStruct`.
    """
    jaxpr = jax.make_jaxpr(lambda x, *rest: velocity(rest[0], x, rest[1]))(x, t, condition).jaxpr
    (fact,) = _follow(jaxpr, [_Kind.VARYING, *[_Kind.FIXED] * (len(jaxpr.invars) - 1)])
    return fact if isinstance(fact, str) else None


_STALLS = "Its gradient or its Laplacian is discontinuous there, so solves can stall and the density misses the jump."
_OVERFITS = (
    "The density misses the jump there, and training by likelihood will exploit that: the loss falls while the density "
    "stops integrating to 1, and each solve takes ever more steps."
)


def warn_of_kink(kink: str, consequence: str = _STALLS) -> None:
    warn(
        f"The potential is not smooth: it has a kink from {kink} on a path from x. {consequence} Use a smooth "
        "activation such as jax.nn.softplus, jnp.tanh or jax.nn.silu, and jax.nn.logsumexp for max."
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def warning_when_differentiated(kink: str, log_density: Array) -> Array:
    """Return `log_density` unchanged. It may be a whole log-density or one term of it.

    Differentiating the result, as training by likelihood does, warns of the kink.
    """
    return log_density


@warning_when_differentiated.defjvp
def _(kink: str, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    warn_of_kink(kink, _OVERFITS)
    return primals[0], tangents[0]
