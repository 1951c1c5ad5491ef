"""The solve as a JAX function. Its tangent is one linear call: the loop's jvp, or if transposed the adjoint."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from densor._common.control_flow import select
from densor._common.errors import warn
from densor.ode import backsolve, checkpoints, primitive, probes
from densor.ode.derivative_warnings import jump_observer, stability_observer, warn_if_crossed, warn_if_unstable
from densor.ode.driver import integrate
from densor.ode.options import BacksolveAdjoint, ConstantStep
from densor.ode.problem import Data, Inputs, Probing, Problem, system_of
from densor.ode.status import Outputs, SolveDescription, Status, Termination, raise_if_failed


class _Flat:
    """`function(problem, *statics, data, *trees)` on the leaves of `data` and of the trees.

    Tracing it notes the structure of its result.
    """

    def __init__(self, function: Callable[..., Any], problem: Problem, statics: tuple, structure: Any) -> None:
        self.function, self.problem, self.statics, self.structure = function, problem, statics, structure
        self.result: Any = None

    def __call__(self, *leaves: Array) -> list[Array]:
        found = self.function(self.problem, *self.statics, *jax.tree.unflatten(self.structure, leaves))
        results, self.result = jax.tree.flatten(found)
        return results

    def differentiated(self, perturbed: tuple[bool, ...]) -> "_Flat":
        """Return this function with one more probe, to control the error of its derivative by the `moving` leaves."""
        data = jax.tree.unflatten(self.structure, perturbed[: self.structure.num_leaves])[0]
        if not any(jax.tree.leaves(data)):  # it is linear in the tangents and the cotangents
            return self
        problem = _nested(_with_probe(self.problem, Inputs.of(data)))
        return _flat(self.function, problem, self.statics, self.structure)


_flat = functools.lru_cache(maxsize=256)(_Flat)


def _call(function: Callable[..., Any], problem: Problem, statics: tuple, *trees: Any) -> Any:
    leaves, structure = jax.tree.flatten(trees)
    flat = _flat(function, problem, statics, structure)
    results = primitive.call(flat, problem.group.axes, *leaves)
    return jax.tree.unflatten(flat.result, results)


def _with_probe(problem: Problem, perturbed: Inputs) -> Problem:
    """The problem with its probes for one more derivative, by the `moving` inputs."""
    before = problem.probing
    if isinstance(problem.controller, ConstantStep):  # whose probe only tests the stability of an explicit method
        only_y0 = Probing(1, jax.tree.map(lambda _: False, perturbed)._replace(y0=True))
        return problem if problem.solver.is_implicit else dataclasses.replace(problem, probing=only_y0)
    if before is None:
        return dataclasses.replace(problem, probing=Probing(1, perturbed))
    either = jax.tree.map(operator.or_, before.perturbed, perturbed)
    return dataclasses.replace(problem, probing=Probing(before.order + 1, either))


def _with_first_probe(problem: Problem, perturbed: Inputs, data: Data) -> Problem:
    """As `_with_probe`, for a field that may have a reverse mode only."""
    probed = _with_probe(problem, perturbed)
    if probed.probing is None or not problem.field.has_custom_vjp:
        return probed
    probed = dataclasses.replace(probed, probing=dataclasses.replace(probed.probing, lacks_forward_mode=True))
    if probes.can_probe(system_of(probed, data)):
        return probed
    if not isinstance(problem.adjoint, BacksolveAdjoint):
        warn(
            "The error of this ODE solve's gradient cannot be controlled, because the field has a `custom_vjp` whose "
            "backward rule JAX cannot transpose, such as one that clips or that calls back. Give the function a "
            "`custom_jvp` instead, or use adjoint=dn.ode.BacksolveAdjoint(), which controls the error on the way back."
        )
    return problem


def _nested(problem: Problem) -> Problem:
    """Mark the problem's loop as one that is itself differentiated, so that its probes stay out of that derivative."""
    return dataclasses.replace(
        problem, probing=problem.probing and dataclasses.replace(problem.probing, is_nested=True)
    )


def _for_values(problem: Problem) -> Problem:
    """Drop the probe of a solve with constant steps. It only tests stability, which the forward pass has done."""
    return dataclasses.replace(problem, probing=None) if isinstance(problem.controller, ConstantStep) else problem


def _adjoint(problem: Problem) -> Any:
    return backsolve if isinstance(problem.adjoint, BacksolveAdjoint) else checkpoints


def _plain(problem: Problem, data: Data) -> tuple[Outputs, Termination]:
    return integrate(system_of(_for_values(problem), data))[:2]


def _forward(problem: Problem, perturbed: Inputs, data: Data) -> tuple[Outputs, Termination, list[Any]]:
    """The solve for a derivative by the `moving` inputs, with the adjoint's store and the grounds for warnings."""
    system = system_of(problem, data)
    store = _adjoint(problem).observer(problem)
    return integrate(system, store, stability_observer(system), jump_observer(system, perturbed))


def _tangents(
    problem: Problem, perturbed: tuple[bool, ...], data: Data, solved: tuple, tangents: list[Array]
) -> Outputs:
    (outputs, termination, _), (leaves, structure), problem = solved, jax.tree.flatten(data), _nested(problem)
    solve = primitive.Tangent(
        lambda *x: jax.tree.leaves(_plain(problem, jax.tree.unflatten(structure, x))[0]), perturbed
    )
    found = jax.tree.unflatten(jax.tree.structure(outputs), solve(*leaves, *tangents))
    return select(termination.report.status <= Status.EVENT, found, jax.tree.map(jnp.zeros_like, found))


def _cotangents(problem: Problem, perturbed: tuple[bool, ...], data: Data, solved: tuple, seeds: list[Array]) -> Any:
    (outputs, termination, store), problem = solved, _for_values(problem)
    structure: Any = jax.tree.structure(data)
    # What was not reached is NaN, and so its seed may be too.
    cleaned = [jnp.where(jnp.isnan(x), 0, seed) for x, seed in zip(jax.tree.leaves(outputs), seeds, strict=True)]
    found, report = _adjoint(problem).backward(
        problem, data, jax.tree.unflatten(structure, perturbed), outputs, termination, store,
        jax.tree.unflatten(jax.tree.structure(outputs), cleaned),
    )  # fmt: skip
    ok, leaves = termination.report.status <= Status.EVENT, jax.tree.leaves(data)
    triples = zip(perturbed, structure.flatten_up_to(found), leaves, strict=True)
    return [jnp.zeros_like(x) if part is None else jnp.where(ok, part, 0) for m, part, x in triples if m], report


@dataclass(frozen=True)
class _Transpose:
    problem: Problem
    perturbed: tuple[bool, ...]
    structure: Any

    def __call__(self, *leaves: Array) -> list[Array]:
        count = self.structure.num_leaves
        fixed = jax.tree.unflatten(self.structure, leaves[:count])
        found, report = _call(_cotangents, self.problem, (self.perturbed,), *fixed, list(leaves[count:]))
        if report is None or not self.problem.throw:
            return found
        return raise_if_failed(found, report, SolveDescription.of(self.problem, backward=True), self.problem.throw)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def run(problem: Problem, data: Data) -> tuple[Outputs, Termination]:
    return _call(_plain, problem, (), data)


def _run_jvp(problem: Problem, primals: Sequence[Data], tangents: Sequence[Data]) -> tuple[Any, Any]:
    (data,), given = primals, jax.tree.leaves(tangents[0])
    perturbed = tuple(not isinstance(t, SymbolicZero) and jax.typeof(t).dtype != jax.dtypes.float0 for t in given)
    given = [t for t, m in zip(given, perturbed, strict=True) if m]
    inputs = Inputs.of(jax.tree.unflatten(jax.tree.structure(data), perturbed))
    problem = _with_first_probe(problem, inputs, data)
    outputs, termination, (store, growth, jump) = _call(_forward, problem, (inputs,), data)
    ok = termination.report.status <= Status.EVENT
    y = warn_if_unstable(growth, ok, system_of(problem, data), outputs.y)
    outputs = outputs._replace(y=warn_if_crossed(jump, ok, problem.layout, y))
    fixed = data, (outputs, termination, store)
    leaves, structure = jax.tree.flatten(fixed)
    forwards = _flat(_tangents, problem, (perturbed,), jax.tree.structure((*fixed, given)))
    effects = frozenset().union(*(f.jaxpr.effects for f in (problem.field, problem.event) if f))
    found = primitive.linear_call(
        forwards,
        _Transpose(problem, perturbed, structure),
        leaves,
        given,
        jax.tree.leaves(outputs),
        effects,
        problem.group.axes,
    )
    return (outputs, termination), (
        jax.tree.unflatten(jax.tree.structure(outputs), found),
        zero_from_primal(termination, symbolic_zeros=True),
    )


run.defjvp(_run_jvp, symbolic_zeros=True)
