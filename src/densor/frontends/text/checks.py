"""The steps that find a gathered subscript that is out of range."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from densor.frontends.text.bounds import Gather
from densor.frontends.text.plan import Check, Plan
from densor.frontends.text.scope import Tensor
from densor.frontends.text.types import Types
from densor.kernels.ir import expr
from densor.kernels.ir.affine import Index
from densor.kernels.ir.comprehension import Comprehension
from densor.kernels.ir.expr import I32, I64, Node

_MAX_SEPARATE = 16  # gathers share subexpressions, so checking many one by one takes quadratic time


def _clamped(subscript: Node, dtype: np.dtype) -> Node:
    """`subscript` in a type that an array can have. A value that does not fit stays out of range."""
    (low, high), (least, greatest) = expr.limits(dtype), expr.limits(subscript.dtype)
    if low > least:
        subscript = expr.apply("max", subscript, expr.const(low, subscript.dtype))
    if high < greatest:
        subscript = expr.apply("min", subscript, expr.const(high, subscript.dtype))
    return expr.cast(subscript, dtype)


def _extreme(plan: Plan, op: str, cases: Sequence[tuple[Node, Node]]) -> Tensor:
    """The min or max, over all points, of the value in the first case whose condition holds there."""
    term = expr.identity(op, cases[0][1].dtype)
    for condition, value in reversed(cases):
        term = expr.select(condition, value, term)
    return plan.add(f"{op} subscript", Comprehension.over((), term, op, sorted(term.free)))


def _first_failure(plan: Plan, gathers: Sequence[Gather], dtype: np.dtype) -> list[tuple[Node, Node]]:
    """For each gather, whether it is the first of them to be out of range, and if so a value that is."""
    fails = [gather.condition & ~expr.within(gather.subscript, gather.extent) for gather in gathers]
    first = _extreme(plan, "min", [(fail, expr.const(n, I32)) for n, fail in enumerate(fails)]).read(())
    cases = [(first.eq(n) & fails[n], _clamped(gather.subscript, dtype)) for n, gather in enumerate(gathers)]
    value = _extreme(plan, "max", cases).read(())
    return [(first.eq(n), value) for n in range(len(gathers))]


def add_checks(plan: Plan, gathers: Sequence[Gather], types: Types) -> None:
    """Add a check for each of one statement's `gathers`."""
    cases = [(each.condition, _clamped(each.subscript, types.storable(each.subscript.dtype))) for each in gathers]
    groups: dict[frozenset[Index], list[int]] = defaultdict(list)
    for n, gather in enumerate(gathers):
        groups[gather.condition.free | gather.subscript.free].append(n)
    for group in groups.values():
        if len(group) > _MAX_SEPARATE:
            failures = _first_failure(plan, [gathers[n] for n in group], types.storable(I64))
            for n, case in zip(group, failures, strict=True):
                cases[n] = case
    for gather, case in zip(gathers, cases, strict=True):
        plan.checks.append(Check(gather, _extreme(plan, "min", [case]).slot, _extreme(plan, "max", [case]).slot))
