"""Flattening a jaxpr into one list of equations, by inlining its calls of `jit` and `checkpoint`.

A compiler that reads a traced function cares only about its operations, and not about how they are grouped into calls.
JAX reuses one jaxpr for every call of a jitted function, so the jaxpr's own variables cannot name the values of a flat
list. Each value gets a new `Variable` instead.

Control flow and functions with a custom derivative are not inlined, since the compiler that reads the flat list must
decide what to do with them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from jax import Array
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Literal, Var
from jax.extend.source_info_util import summarize

from densor._common import jax_compat
from densor._common.jaxprs import aval_of


@dataclass(eq=False)
class Variable:
    """An array in a flattened program. It is an input, a constant, or the result of an equation."""

    aval: ShapedArray
    constant: Any = None  # the value of a literal or of an array that the function closes over
    is_literal: bool = False  # whether `constant` is a number that is written in the jaxpr


@dataclass(eq=False)
class Equation:
    """One operation of a flattened program. `call` is the equation of the outermost jaxpr that it came from."""

    eqn: JaxprEqn
    inputs: list[Variable]
    outputs: list[Variable]
    call: JaxprEqn

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def source(self) -> str:
        """The file and line of the user's code that led to this operation."""
        return summarize(self.call.source_info)

    def bind(self, *operands: Array) -> list[Array]:
        """Apply the operation to arrays that have the types of `inputs`."""
        return jax_compat.bind(self.eqn, operands)


@dataclass
class FlatProgram:
    """The equations that the outputs depend on, in the order of execution. Equations with effects are kept too."""

    inputs: list[Variable]
    equations: list[Equation] = field(default_factory=list)
    outputs: list[Variable] = field(default_factory=list)


def flatten(closed_jaxpr: object) -> FlatProgram:
    """Return the flat form of a jaxpr, whose constants become constant variables."""
    program = FlatProgram([Variable(aval_of(var)) for var in jax_compat.opened(closed_jaxpr)[0].invars])
    program.outputs = _inline(closed_jaxpr, program.inputs, program.equations, None)
    needed, live = set(program.outputs), []
    for equation in reversed(program.equations):
        if equation.eqn.effects or not needed.isdisjoint(equation.outputs):
            needed.update(equation.inputs)
            live.append(equation)
    program.equations = live[::-1]
    return program


def _inline(
    closed_jaxpr: object, inputs: Sequence[Variable], equations: list[Equation], call: JaxprEqn | None
) -> list[Variable]:
    """Append the equations of a jaxpr that is applied to `inputs`, and return its outputs."""
    jaxpr, consts = jax_compat.opened(closed_jaxpr)
    known = {var: Variable(aval_of(var), value) for var, value in zip(jaxpr.constvars, consts, strict=True)}
    known.update(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Var | Literal) -> Variable:
        return Variable(aval_of(atom), atom.val, not aval_of(atom).shape) if isinstance(atom, Literal) else known[atom]

    for eqn in jaxpr.eqns:
        operands = [read(atom) for atom in eqn.invars]
        if eqn.primitive.name in jax_compat.CALLS:
            outputs = _inline(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], operands, equations, call or eqn)
        else:
            outputs = [Variable(aval_of(var)) for var in eqn.outvars]
            equations.append(Equation(eqn, operands, outputs, call or eqn))
        known.update(zip(eqn.outvars, outputs, strict=True))
    return [read(atom) for atom in jaxpr.outvars]
