"""Range inference by the rounds of Tensor Comprehensions, for the cases that the language fixes."""

from collections.abc import Iterator, Mapping, Sequence

from programs.jets import Unspecified
from programs.syntax import (
    COMPARISONS,
    Affine,
    Apply,
    Box,
    Expr,
    Padded,
    Read,
    Statement,
    children,
    indices_of,
    walk,
)

Shapes = Mapping[str, tuple[int, ...]]
Limit = tuple[Affine, int]  # A subscript, and the extent of its axis.


def _limits(node: Expr, shapes: Shapes) -> Iterator[Limit]:
    read, guarded = (node.read, node.axis) if isinstance(node, Padded) else (node, None)
    if isinstance(read, Read):
        for axis, subscript in enumerate(read.subscripts):
            if isinstance(subscript, Affine) and axis != guarded:
                yield subscript, shapes[read.tensor][axis]
    for child in children(read):
        yield from _limits(child, shapes)


def _as_numbers(node: Expr) -> list[str]:
    if isinstance(node, Read):
        return []
    if isinstance(node, Affine):
        return indices_of(node)
    return [name for child in children(node) for name in _as_numbers(child)]


def needs_range(statement: Statement) -> set[str]:
    """Return the indices in comparisons and computed subscripts, whose inferred ranges would depend on the prover."""
    found = set()
    for node in walk(statement.target, statement.term):
        if isinstance(node, Apply) and node.op in COMPARISONS:
            found.update(_as_numbers(node))
        elif isinstance(node, Read):
            found.update(*(_as_numbers(sub) for sub in node.subscripts if not isinstance(sub, Affine)))
    return found


def _round(limits: Sequence[Limit], solved: Box, left: Sequence[str]) -> dict[str, range]:
    found: dict[str, range] = {}
    for subscript, extent in limits:
        unknown = [(name, c) for name, c in subscript.terms if name not in solved]
        known = tuple((name, c) for name, c in subscript.terms if name in solved)
        if len(unknown) != 1:
            continue
        if not all(solved[name] for name, _ in known):
            raise Unspecified("a bound that must hold for all values of an empty range")
        ((name, c),) = unknown
        low, high = Affine(known, subscript.const).bounds(solved)
        # These are bounds on abs(c) * index.
        least, greatest = (-low, extent - 1 - high) if c > 0 else (high - extent + 1, low)
        start, stop = -(-least // abs(c)), greatest // abs(c) + 1
        start = max(start, 0) if name in left else start
        before = found.get(name, range(start, stop))
        found[name] = range(max(start, before.start), min(stop, before.stop))
    return found


def _solve(statement: Statement, limits: Sequence[Limit]) -> dict[str, range]:
    names = indices_of(statement.target, statement.term)
    left = [] if statement.is_scatter else indices_of(statement.target)
    solved = dict(statement.ranges)
    while any(name not in solved for name in names):
        if not (found := _round(limits, solved, left)):
            raise Unspecified("a range that cannot be inferred")
        solved |= found
    return {name: solved[name] for name in names}


def ends(box: Box) -> dict[str, tuple[int, int]]:
    """Return `box` in a form that tells empty ranges apart."""
    return {name: (span.start, span.stop) for name, span in box.items()}


def infer(statement: Statement, shapes: Shapes) -> dict[str, range]:
    """Return the range of each index, with those on the left first."""
    target = statement.target
    roots = [statement.term, *statement.exists, *target.subscripts]
    limits = [limit for root in roots for limit in _limits(root, shapes)]
    if target.tensor not in shapes:
        return _solve(statement, limits)
    box = _solve(statement, [*limits, *_limits(target, shapes)])
    # Only a fold with plain subscripts is sure to count as a read of the target, and so to bound the indices.
    if (statement.resets or statement.is_scatter) and ends(box) != ends(_solve(statement, limits)):
        raise Unspecified("a range that depends on whether the target bounds it")
    return box
