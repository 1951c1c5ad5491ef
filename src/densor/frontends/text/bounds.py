"""Every access is proved in range, refused, or left to a check at run time."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from densor._common.errors import ProgramError
from densor.frontends.text.elaborate import Elaboration
from densor.frontends.text.guards import Guard, guards
from densor.frontends.text.ranges import Range, describe
from densor.frontends.text.syntax import Expr
from densor.kernels.ir import expr
from densor.kernels.ir.expr import Node


class Gather(NamedTuple):
    """A subscript that only the data can show to be in range, wherever `condition` holds."""

    access: Expr
    axis: int
    extent: int
    subscript: Node
    condition: Node

    def error(self, value: int) -> ProgramError:
        return self.access.span.error(
            f"index {value} is out of range for axis {self.axis} of `{self.access.text}`, of size {self.extent}.",
            "Negative indices do not wrap. Mend the data, clamp the subscript with `min` and `max`, "
            "or guard a read with `?:`.",
        )


def _refusal(access: Expr, axis: int, extent: int, subscript: Node, ranges: Mapping[str, Range]) -> ProgramError:
    involved = {index.name: ranges[index.name] for index in sorted(subscript.free)}
    assert subscript.affine is not None
    low, high = subscript.affine.bounds()
    reach = f"runs from {low} to {high}, with {describe(involved)}" if involved else f"is {low}"
    return access.span.error(
        f"`{access.text}` is accessed out of bounds: axis {axis} has size {extent}, but its subscript {reach}.",
        "Pass a larger array, narrow a range with `where`, or guard a read with `?:`.",
    )


def _gathers(
    access: Expr, shape: Sequence[int], guard: Guard, done: Elaboration, ranges: Mapping[str, Range]
) -> list[Gather]:
    found = []
    for axis, (arg, extent) in enumerate(zip(access.args, shape, strict=True)):
        subscript = done.subscript(arg)
        if expr.within(subscript, extent) is expr.TRUE:
            continue
        if (value := subscript.affine) is not None:
            if not guard.is_branch:
                raise _refusal(access, axis, extent, subscript, ranges)
            if all(side.bounds()[0] >= 0 or guard.implies(side) for side in (value, -value + (extent - 1))):
                continue
        found.append(Gather(access, axis, extent, subscript, guard.condition))
    return found


def check_accesses(
    done: Elaboration, target: Expr, shape: Sequence[int], ranges: Mapping[str, Range]
) -> tuple[list[Gather], set[Expr]]:
    """The subscripts to check at run time, innermost first, and the reads that their guards keep in range."""
    around = guards(done, done.names.roots)
    gathers: list[Gather] = []
    safe = set()
    for node, tensor in done.reads.items():
        unproved = _gathers(node, tensor.shape, around[node], done, ranges)
        gathers += unproved
        if not unproved and around[node].is_branch:
            safe.add(node)
    return gathers + _gathers(target, shape, Guard(), done, ranges), safe
