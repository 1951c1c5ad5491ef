"""Traversal and rewriting of expressions. Each pass over an expression handles a repeated node only once."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from densor.kernels.ir import expr
from densor.kernels.ir.affine import Affine, Index
from densor.kernels.ir.expr import I64, Node
from densor.kernels.ir.graph import postorder


def walk(*roots: Node) -> list[Node]:
    """Return every node under `roots`, with arguments before the nodes that use them."""
    return postorder(roots, lambda node: node.args)


def rebuild(node: Node, args: Sequence[Node]) -> Node:
    """Return `node` with its arguments replaced by `args`, and simplify it again."""
    if all(new is old for new, old in zip(args, node.args, strict=True)):
        return node
    if node.op == "select":
        # A select that would simplify to a product is kept, so that a rewrite does not change the rounding of a sum
        # around it. Back ends turn `a * b + c` into a fused multiply-add, but not `select(p, a * b, 0) + c`.
        folded = expr.select(*args)
        return expr.intern("select", tuple(args), node.dtype) if folded.op == "mul" else folded
    if node.op == "cast":
        return expr.cast(args[0], node.dtype)
    if node.payload is expr.NO_PAYLOAD:
        return expr.apply(node.op, *args)
    return expr.intern(node.op, tuple(args), node.dtype, node.payload)


def rewrite(roots: Sequence[Node], rule: Callable[[Node], Node]) -> list[Node]:
    """Replace every node under `roots` by `rule(node)`, from the leaves up, and return the new roots."""
    rewritten: dict[Node, Node] = {}
    for node in walk(*roots):
        rewritten[node] = rule(rebuild(node, [rewritten[arg] for arg in node.args]))
    return [rewritten[root] for root in roots]


def replaced(root: Node, new: Mapping[Node, Node]) -> Node:
    """Replace the outermost subexpressions of `root` that are keys of `new` by their values."""
    rewritten = dict(new)
    for node in postorder([root], lambda node: () if node in new else node.args):
        if node not in new:
            rewritten[node] = rebuild(node, [rewritten[arg] for arg in node.args])
    return rewritten[root]


def substitute(root: Node, values: Mapping[Index, Node]) -> Node:
    """Replace the free indices of `root` that are keys of `values` by their values, which are integer expressions.

    No value may contain an index that a reduction inside `root` runs over, since the reduction would capture it.
    """
    values = {index: value for index, value in values.items() if value is not expr.affine(index)}

    def children(node: Node) -> Sequence[Node]:
        return () if node.op == "reduce" or node.free.isdisjoint(values) else node.args

    rewritten: dict[Node, Node] = {}
    for node in postorder([root], children):
        if node.free.isdisjoint(values):
            rewritten[node] = node
        elif node.op in ("affine", "nonneg"):
            rewritten[node] = _substitute_leaf(node, values)
        elif node.op == "reduce":
            visible = {index: value for index, value in values.items() if index in node.free}
            rewritten[node] = rebuild(node, _restore_types(node, [substitute(node.args[0], visible)]))
        else:
            rewritten[node] = rebuild(node, _restore_types(node, [rewritten[arg] for arg in node.args]))
    return rewritten[root]


def _restore_types(node: Node, args: list[Node]) -> list[Node]:
    """Cast the new arguments of `node` back to the types of the old ones.

    An affine node is int32 or int64 according to the range of its values, so a substitution can change its type. The
    new type is kept only where any integer type will do: in a subscript, in the affine part of a load's offset (its
    first argument), and in the argument of a cast.
    """
    if node.op in ("read", "cast"):
        return args
    if node.op == "load":
        return [args[0], expr.cast(args[1], node.args[1].dtype), args[2]]
    return [expr.cast(new, old.dtype) for new, old in zip(args, node.args, strict=True)]


def _substitute_leaf(node: Node, values: Mapping[Index, Node]) -> Node:
    """Substitute into an `affine` or a `nonneg` node. Values that are not affine become separate int64 addends."""
    affine_values: dict[Index, Affine] = {}
    non_affine = []
    for index, coefficient in node.form.terms:
        if index in values:
            value = values[index]
            affine_values[index] = value.affine or Affine()
            if value.affine is None:
                non_affine.append(expr.cast(value, I64) * coefficient)
    rest = node.form.substitute(affine_values)
    if not non_affine:
        return expr.nonneg(rest) if node.op == "nonneg" else expr.affine(rest)
    total = sum(non_affine, expr.cast(expr.affine(rest), I64))
    return total >= 0 if node.op == "nonneg" else total


def conjuncts(condition: Node) -> list[Node]:
    """Return the conditions whose logical `and` is `condition`."""
    parts = postorder([condition], lambda node: node.args if node.op == "and" else ())
    return [part for part in parts if part.op != "and"]


def next_id(roots: Iterable[Node], indices: Iterable[Index] = ()) -> int:
    """Return an index id that is above those of `indices` and of all the indices in `roots`, free or not."""
    used = set(indices)
    for node in walk(*roots):
        used.update(node.indices if node.op == "reduce" else () if node.args else node.free)
    return max((index.id for index in used), default=-1) + 1


def renamed(indices: Sequence[Index], first_id: int) -> tuple[tuple[Index, ...], dict[Index, Node]]:
    """Return copies of `indices` with ids from `first_id` on, and the substitution that replaces each by its copy."""
    copies = tuple(Index(first_id + n, index.extent, index.name + "'") for n, index in enumerate(indices))
    return copies, {old: expr.affine(new) for old, new in zip(indices, copies, strict=True)}
