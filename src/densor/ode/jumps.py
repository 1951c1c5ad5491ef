"""The warning for a differentiated solve that crosses a jump of its field.

If the place of a jump depends on the differentiated inputs, the true derivative has a term for the shift of that place
(the saltation matrix of hybrid systems). The derivative of the steps leaves that term out, however short they are.

A jump is looked for where one of the field's discrete decisions changes, and those are read from its jaxpr. When one
differs between the ends of a step, bisection brackets a place where it changes on the straight line between them. The
field jumps there if it changes far more across the bracket than beside it, which tells `where(y > 0, 1, 0)` from the
continuous `where(y > 0, y, 0)`. A field that makes no such decision costs nothing.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from densor._common import jax_compat
from densor._common.control_flow import select
from densor._common.errors import DensorWarning
from densor._common.flattening import FlatLayout
from densor._common.jaxprs import scan_counts
from densor._common.raising import warn_if
from densor.ode.driver import Observer
from densor.ode.loops import when
from densor.ode.problem import Inputs, System
from densor.ode.stepping import Attempt, Point

Tree = TypeVar("Tree")

_STEP_FUNCTIONS = ("ceil", "floor", "round", "sign")
# After so many halvings a continuous field changes across the bracket by 1/16,000 of its change over the step.
_HALVINGS = 14
_LISTED_WITHIN = 4  # roundings, by which `jump_ts` may differ from the times that the field computes

Decisions = Callable[[Sequence[Array]], list[Array]]


def _holds(kind: type, atom: Var | Literal) -> bool:
    """Whether the atom is an array whose type is of that kind."""
    return jnp.issubdtype(getattr(atom.aval, "dtype", object), kind)


def _decisions_of_equation(eqn: JaxprEqn, varies: list[bool]) -> tuple[Sequence, Decisions | None]:
    """The atoms that an equation's decisions are read from, and the function that reads them."""
    name, inner = eqn.primitive.name, list(jaxprs_in_params(eqn.params))
    if name in jax_compat.CUSTOM_DERIVATIVES or not any(
        v and _holds(np.inexact, x) for v, x in zip(varies, eqn.invars, strict=True)
    ):
        return (), None
    if name in (*jax_compat.CALLS, "cond") and not any(jaxpr.constvars for jaxpr in inner):
        skipped = int(name == "cond")  # its first operand picks the branch
        parts = list(filter(None, (_decisions(jaxpr, varies[skipped:]) for jaxpr in inner)))
        return eqn.invars[skipped:], (lambda values: [x for part in parts for x in part(values)]) if parts else None
    if name == "scan" and not inner[0].constvars:
        return eqn.invars, _decisions_of_scan(eqn, inner[0], varies)
    if name in ("abs", "atan2") and _holds(np.floating, eqn.invars[0]):  # for y / abs(y), and for the branch cut
        return eqn.invars[:1], lambda values: [values[0] < 0]
    if name == "rem":
        return eqn.invars, lambda values: [jnp.trunc(values[0] / values[1])]
    is_nan_test = name == "is_finite" or (name == "ne" and eqn.invars[0] is eqn.invars[1])
    discrete = [x for x in eqn.outvars if _holds(np.bool_, x) or _holds(np.integer, x)]
    if name in _STEP_FUNCTIONS and _holds(np.floating, eqn.outvars[0]):
        discrete = list(eqn.outvars)
    return discrete, list if discrete and not is_nan_test else None


def _decisions_of_scan(eqn: JaxprEqn, body: Jaxpr, varies: list[bool]) -> Decisions | None:
    """The decisions of all the iterations, stacked. Anything that varies is taken to reach the carried values."""
    shared, carried = scan_counts(eqn)
    stacked = shared + carried
    decide = _decisions(body, [*varies[:shared], *[True] * carried, *varies[stacked:]])
    if decide is None:
        return None

    def evaluate(values: Sequence[Array]) -> list[Array]:
        def iteration(carry: list[Array], slices: list[Array]) -> tuple[list[Array], list[Array]]:
            inputs = [*values[:shared], *carry, *slices]
            return jax_compat.evaluate(body, [], *inputs)[:carried], decide(inputs)

        start = jax_compat.vary_like(list(values[shared:stacked]), values)
        return lax.scan(iteration, start, list(values[stacked:]), eqn.params["length"], eqn.params["reverse"])[1]

    return evaluate


def _decisions(jaxpr: Jaxpr, varies: Sequence[bool]) -> Decisions | None:
    """A function from the jaxpr's constants and arguments to its decisions, or None if it makes none.

    A decision is a discrete value, such as a comparison, a sign or an index, that is computed from a real number which
    depends on the inputs marked in `varies`.
    """
    varying = {var for var, flag in zip([*jaxpr.constvars, *jaxpr.invars], varies, strict=True) if flag}
    readers = []
    for eqn in jaxpr.eqns:
        flags = [not isinstance(atom, Literal) and atom in varying for atom in eqn.invars]
        if any(flags) and eqn.primitive.name != "stop_gradient":
            varying.update(eqn.outvars)
            atoms, read = _decisions_of_equation(eqn, flags)
            if read:
                readers.append((atoms, read))
    if not readers:
        return None
    exposing = jaxpr.replace(outvars=[atom for atoms, _ in readers for atom in atoms])

    def evaluate(inputs: Sequence[Array]) -> list[Array]:
        count = len(jaxpr.constvars)
        values = iter(jax_compat.evaluate(exposing, inputs[:count], *inputs[count:]))
        return [x for atoms, read in readers for x in read([next(values) for _ in atoms])]

    return evaluate


class Jump(NamedTuple):
    """The first jump of the field that the solution has crossed."""

    found: Array
    t: Array
    component: Array


class _Place(NamedTuple):
    """A place on the straight line from the start of a step to its end."""

    fraction: Array
    t: Array
    y: Array
    slope: Array
    decisions: list[Array]


def _differ(system: System, a: _Place, b: _Place) -> Array:
    changes = (jnp.any(x != y) for x, y in zip(a.decisions, b.decisions, strict=True))
    return system.problem.group.any(functools.reduce(jnp.logical_or, changes))


def _bracket(system: System, place: Callable[[Array], _Place], ends: tuple[_Place, _Place]) -> tuple[_Place, _Place]:
    """Bisect the interval between `ends` until it closely brackets a place where one of the field's decisions changes.

    If both halves hold such a place, the search goes on in the half across which the field changes more.
    """
    scale = system.scale(ends[0].y, ends[1].y)

    def promise(a: _Place, b: _Place) -> Array:
        return jnp.where(_differ(system, a, b), system.problem.group.rms((b.slope - a.slope) / scale), -1)

    def halve(_: int, ends: tuple[_Place, _Place]) -> tuple[_Place, _Place]:
        low, high = ends
        middle = place((low.fraction + high.fraction) / 2)
        to_the_left = ~_differ(system, middle, high) | (promise(low, middle) >= promise(middle, high))
        return jax_compat.vary_like(select(to_the_left, (low, middle), (middle, high)))

    return lax.fori_loop(0, _HALVINGS, halve, jax_compat.vary_like(ends))


def _jumps_between(system: System, field: Callable[[Array, Array], Array], low: _Place, high: _Place) -> Array:
    """Whether each component of the field jumps across a bracket, by enough to matter."""
    # The bracket may be a single rounding wide, so the places beside it are measured from its own ends.
    beside = [jnp.stack([a - 4 * (b - a), b + 4 * (b - a)]) for a, b in ((low.t, high.t), (low.y, high.y))]
    outer = lax.map(lambda at: field(*at), beside)
    inner = jnp.stack([low.slope, high.slope])
    inner = jnp.where(jnp.isnan(inner), outer, inner)  # as y / abs(y) is at 0
    size, smooth = jnp.abs(inner[1] - inner[0]), jnp.sum(jnp.abs(outer - inner), 0)
    span = (system.data.t1 - system.data.t0).astype(size.dtype)
    matters = (size > system.data.rtol * jnp.max(jnp.abs(inner), 0)) & (size * span > system.scale(low.y))
    return (size > 4 * smooth) & matters


def observer(system: System, moving: Inputs) -> Observer | None:
    """Watch for jumps of the field at places that may move with the `moving` inputs. None if it can have none."""
    system = dataclasses.replace(system, data=lax.stop_gradient(system.data))
    jaxpr, layout, data = system.problem.field.jaxpr, system.problem.layout, system.data
    leaves = len(layout.shapes)
    by_inputs = _decisions(jaxpr, [*moving.constants, False, *[True] * leaves])
    # The steps move with `t0` and with the listed jumps, and so seem to carry any other jump in time along with them.
    by_time = _decisions(jaxpr, [*[False] * len(moving.constants), moving.t0 or bool(moving.jumps), *[False] * leaves])
    if by_inputs is None and by_time is None:
        return None

    def start(point: Point) -> Jump:
        return Jump(jnp.array(False), jnp.zeros_like(point.t), jnp.int32(0))

    def observe(jump: Jump, point: Point, tried: Attempt, counts: Array) -> Jump:
        t, y, end, last = lax.stop_gradient((point.t, point.y, tried.end, tried.step.y))
        # A jump at a listed time is accounted for, unless it moves with the inputs and the listed times do not.
        inside = system.clamp_from(t, _LISTED_WITHIN)
        for_inputs = inside if moving.jumps else lambda s: s

        def field(s: Array, state: Array) -> Array:
            return system.field(for_inputs(s), state)

        def place(fraction: Array) -> _Place:
            s, state = (
                jnp.where(fraction == 1, end, t + fraction.astype(t.dtype) * (end - t)),
                y + fraction * (last - y),
            )
            decisions = []
            for decide, clamp in ((by_inputs, for_inputs), (by_time, inside)):
                if decide is not None:
                    decisions += decide([*data.constants, data.direction * clamp(s), *layout.leaves(state)])
            return _Place(fraction, s, state, field(s, state), decisions)

        def ends() -> tuple[_Place, _Place]:
            return place(jnp.zeros((), y.dtype)), place(jnp.ones((), y.dtype))

        def locate() -> Jump:
            low, high = _bracket(system, place, ends())
            jumps = _jumps_between(system, field, low, high)
            # A solve may well start or end on a jump, as it does when it is restarted after an event.
            at_an_end = ((low.fraction == 0) & (t == data.t0)) | ((high.fraction == 1) & (end == data.t1))
            found = Jump(jnp.any(jumps) & ~at_an_end, data.direction * high.t, lax.argmax(jumps, 0, jnp.int32))
            return system.problem.group.from_least(~found.found, found)

        return when(counts & ~jump.found & _differ(system, *ends()), locate, jump)

    return Observer(start, observe)


def _crossed_jump(jump: Jump, layout: FlatLayout) -> Exception:
    first = np.argmax(np.ravel(jump.found))
    t, component = np.ravel(jump.t)[first], int(np.ravel(jump.component)[first])
    return DensorWarning(
        f"The field of a differentiated ODE solve jumps in {layout.name(component)} near t = {t:.2g}, at a place that "
        "may depend on the inputs. The derivative leaves out the shift of that place, so it may be wrong.\n"
        "Try this: for a jump in time, pass the very value that the field uses in `jump_ts`, and if it is a constant, "
        "keep it out of the differentiated arrays. For a jump in the state, stop there with an `event` and solve on "
        "from it, or smooth the field (tanh for sign; softplus for a ReLU or abs under a gradient)."
    )


def warn_if_crossed(jump: Jump | None, ok: Array, layout: FlatLayout, results: Tree) -> Tree:
    """Warn if the observer saw a jump in a solve that was `ok`. Return `results`, made to depend on the check."""
    if jump is None:
        return results
    jump = jump._replace(found=ok & jump.found)
    return warn_if(jump.found, results, _crossed_jump, jump, layout)
