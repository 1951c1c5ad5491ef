"""Bounds checking. Every subscript of a tensor is proved to be in range, refused, or checked at run time.

An *access* is a read of a tensor, or a statement's write to its *target*, the tensor on its left side. A *branch* is an
arm of `?:`, or the right side of `&&` or `||`, and a read's *guard* is the condition under which the branches around it
are taken. A subscript is *affine* if it is a constant plus constant multiples of indices.

An affine subscript outside any branch is either proved or refused, since the ranges of its indices give its exact
bounds. Any other subscript that cannot be proved in range is called a *gather* here, even if it belongs to the target.

A kernel is lowered to a `Program`, which is a sequence of *steps* that each compute one array. The *check* of a gather
is a pair of extra steps, which compute the least and the greatest value of the subscript. A call on concrete arrays
fetches those two values, and raises if either is out of range. Under a JAX trace nothing is raised: a read out of range
gives NaN, the lowest integer or false, according to its type, and a write out of range is dropped.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from densor._common.errors import ProgramError
from densor.frontends.text.elaborate import Elaboration, Guard
from densor.frontends.text.ranges import Range, describe
from densor.frontends.text.syntax import Expr
from densor.frontends.text.types import Types
from densor.kernels.ir import expr
from densor.kernels.ir.affine import Affine, Index
from densor.kernels.ir.comprehension import Comprehension
from densor.kernels.ir.expr import I32, I64, Node
from densor.kernels.ir.program import Buffer, Program

# If more gathers than this depend on the same indices, `_first_failure` checks them together. A separate check repeats
# the whole subscript, with any gathers nested in it, so n separate checks can take time quadratic in n. The limit was
# chosen by hand, not measured.
_MAX_SEPARATE = 16


class Gather(NamedTuple):
    """A subscript of `access` that must be checked at run time, for the index values at which `condition` holds.

    `axis` is the axis that it subscripts, and `extent` is the length of that axis. `condition` is the access's guard.
    """

    access: Expr
    axis: int
    extent: int
    subscript: Node
    condition: Node

    def error(self, value: int) -> ProgramError:
        """Return the error for a call in which the subscript had the bad `value`."""
        return self.access.span.error(
            f"index {value} is out of range for axis {self.axis} of `{self.access.text}`, of size {self.extent}.",
            "Negative indices do not wrap. Mend the data, clamp the subscript with `min` and `max`, "
            "or guard a read with `?:`.",
        )


class Check(NamedTuple):
    """A gather, and the buffers that hold the least and the greatest value of its subscript.

    For a gather that is never evaluated, `least` is above `greatest`. The buffers mean something else if
    `_first_failure` checks the gather as one of a group. For the first gather of the group that fails, both hold one
    value that is out of range. For every other gather of the group, `least` is above `greatest`.
    """

    gather: Gather
    least: Buffer
    greatest: Buffer


def _bounds_error(access: Expr, axis: int, extent: int, subscript: Affine, ranges: Mapping[str, Range]) -> ProgramError:
    involved = {index.name: ranges[index.name] for index in subscript.indices}
    low, high = subscript.bounds()
    reach = f"runs from {low} to {high}, with {describe(involved)}" if involved else f"is {low}"
    return access.span.error(
        f"`{access.text}` is accessed out of bounds: axis {axis} has size {extent}, but its subscript {reach}.",
        "Pass a larger array, narrow a range with `where`, or guard a read with `?:`.",
    )


def _gathers(
    access: Expr, shape: Sequence[int], guard: Guard, elaboration: Elaboration, ranges: Mapping[str, Range]
) -> list[Gather]:
    """Return the subscripts of `access` that need a check at run time.

    Raise if an affine subscript outside any branch goes out of range. Inside a branch, it becomes a gather instead,
    unless the branch's guard proves it in range.
    """
    gathers = []
    for axis, (arg, extent) in enumerate(zip(access.args, shape, strict=True)):
        subscript = elaboration.subscript(arg)
        if expr.within(subscript, extent) is expr.TRUE:
            continue
        if (value := subscript.affine) is not None:
            if not guard.is_branch:
                raise _bounds_error(access, axis, extent, value, ranges)
            # The subscript is in range if its margins from both ends of the axis are at least 0.
            if all(margin.bounds().low >= 0 or guard.implies(margin) for margin in (value, -value + (extent - 1))):
                continue
        gathers.append(Gather(access, axis, extent, subscript, guard.condition))
    return gathers


def check_accesses(
    elaboration: Elaboration, target: Expr, shape: Sequence[int], ranges: Mapping[str, Range]
) -> tuple[list[Gather], set[Expr]]:
    """Check the reads of a statement, and its write to `target`, whose shape is `shape`.

    Return the gathers, and the reads inside branches that are proved to be in range. In `x(ix(k(i)))`, the subscript of
    `ix` comes before the subscript of `x` in the list of gathers, so that an error names the access that went wrong
    first.
    """
    guards = elaboration.guards(elaboration.names.roots)
    gathers: list[Gather] = []
    safe = set()
    for node, tensor in elaboration.reads.items():
        unproved = _gathers(node, tensor.shape, guards[node], elaboration, ranges)
        gathers += unproved
        if not unproved and guards[node].is_branch:
            safe.add(node)
    return gathers + _gathers(target, shape, Guard(), elaboration, ranges), safe


def _clamped(subscript: Node, dtype: np.dtype) -> Node:
    """Convert `subscript` to `dtype` with saturation, so that a value that does not fit stays out of range."""
    low, high = expr.limits(dtype)
    if low > expr.limits(subscript.dtype).low:
        subscript = expr.apply("max", subscript, expr.const(low, subscript.dtype))
    if high < expr.limits(subscript.dtype).high:
        subscript = expr.apply("min", subscript, expr.const(high, subscript.dtype))
    return expr.cast(subscript, dtype)


def _extreme(program: Program, op: str, cases: Sequence[tuple[Node, Node]]) -> Buffer:
    """Add a step that takes a min or a max over all the indices that `cases` use, and return its scalar result.

    `cases` are pairs of a condition and a value. Each combination of index values contributes the value of the first
    case whose condition holds, or nothing if none does.
    """
    term = expr.identity(op, cases[0][1].dtype)
    for condition, value in reversed(cases):
        term = expr.select(condition, value, term)
    return program.add_step(f"{op} subscript", Comprehension.over((), term, op, sorted(term.free)))


def _first_failure(program: Program, gathers: Sequence[Gather], dtype: np.dtype) -> list[tuple[Node, Node]]:
    """Check all of `gathers` in two passes over their indices, instead of two passes for each gather.

    The first pass finds the earliest gather in the list that is ever out of range, and the second finds one of its bad
    subscripts. For each gather, return a pair that `_extreme` accepts as a case: the condition that this gather is the
    earliest to fail, and the bad subscript. These cases depend on no index, so reducing them costs next to nothing.
    """
    fails = [gather.condition & ~expr.within(gather.subscript, gather.extent) for gather in gathers]
    first = _extreme(program, "min", [(fail, expr.const(n, I32)) for n, fail in enumerate(fails)]).read(())
    cases = [(first.eq(n) & fails[n], _clamped(gather.subscript, dtype)) for n, gather in enumerate(gathers)]
    value = _extreme(program, "max", cases).read(())
    return [(first.eq(n), value) for n in range(len(gathers))]


def add_checks(program: Program, gathers: Sequence[Gather], types: Types) -> list[Check]:
    """Add the steps that check one statement's `gathers`. Their results become extra outputs, `program.diagnostics`."""
    cases = [(each.condition, _clamped(each.subscript, types.storable(each.subscript.dtype))) for each in gathers]
    # Group the gathers, by their positions in the list, according to the indices that they depend on.
    groups: dict[frozenset[Index], list[int]] = defaultdict(list)
    for n, gather in enumerate(gathers):
        groups[gather.condition.free | gather.subscript.free].append(n)
    for group in groups.values():
        if len(group) > _MAX_SEPARATE:
            failures = _first_failure(program, [gathers[n] for n in group], types.storable(I64))
            for n, case in zip(group, failures, strict=True):
                cases[n] = case
    pairs = zip(gathers, cases, strict=True)
    checks = [Check(each, _extreme(program, "min", [case]), _extreme(program, "max", [case])) for each, case in pairs]
    program.diagnostics += [buffer for check in checks for buffer in (check.least, check.greatest)]
    return checks
