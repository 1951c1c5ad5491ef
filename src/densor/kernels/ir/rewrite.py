"""Walking and rewriting expressions. Each function takes time linear in the number of distinct nodes."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from densor.kernels.ir import expr
from densor.kernels.ir.affine import Affine, Index
from densor.kernels.ir.expr import I64, Node
from densor.kernels.ir.graph import postorder


def walk(*roots: Node) -> list[Node]:
    """Every node under `roots`, arguments first."""
    return postorder(roots, lambda node: node.args)


def rebuild(node: Node, args: Sequence[Node]) -> Node:
    """`node` with other arguments, folded anew."""
    if all(new is old for new, old in zip(args, node.args, strict=True)):
        return node
    if node.op == "select":
        # Back ends fuse a product into the sum around it, so exposing one would change the rounding.
        folded = expr.select(*args)
        return expr.intern("select", tuple(args), node.dtype) if folded.op == "mul" else folded
    if node.op == "cast":
        return expr.cast(args[0], node.dtype)
    if node.payload is expr.NO_PAYLOAD:
        return expr.apply(node.op, *args)
    return expr.intern(node.op, tuple(args), node.dtype, node.payload)


def rewrite(roots: Sequence[Node], rule: Callable[[Node], Node]) -> list[Node]:
    """Apply `rule` to every node, from the leaves up."""
    done: dict[Node, Node] = {}
    for node in walk(*roots):
        done[node] = rule(rebuild(node, [done[arg] for arg in node.args]))
    return [done[root] for root in roots]


def substitute(root: Node, values: Mapping[Index, Node]) -> Node:
    """Put integer expressions in place of free indices. They must hold no index that `root` binds."""
    values = {index: value for index, value in values.items() if value is not expr.affine(index)}

    def children(node: Node) -> Sequence[Node]:
        return () if node.op == "reduce" or node.free.isdisjoint(values) else node.args

    done: dict[Node, Node] = {}
    for node in postorder([root], children):
        if node.free.isdisjoint(values):
            done[node] = node
        elif node.op in ("affine", "nonneg"):
            done[node] = _substitute_leaf(node, values)
        elif node.op == "reduce":
            visible = {index: value for index, value in values.items() if index in node.free}
            done[node] = rebuild(node, _same_types(node, [substitute(node.args[0], visible)]))
        else:
            done[node] = rebuild(node, _same_types(node, [done[arg] for arg in node.args]))
    return done[root]


def _same_types(node: Node, args: list[Node]) -> list[Node]:
    """An affine node's width follows its bounds. Only addresses may take the new width."""
    if node.op in ("read", "cast"):
        return args
    if node.op == "load":
        return [args[0], expr.cast(args[1], node.args[1].dtype), args[2]]
    return [expr.cast(new, old.dtype) for new, old in zip(args, node.args, strict=True)]


def _substitute_leaf(node: Node, values: Mapping[Index, Node]) -> Node:
    exact: dict[Index, Affine] = {}
    gathered = []
    for index, coefficient in node.form.terms:
        if index in values:
            value = values[index]
            exact[index] = value.affine or Affine()
            if value.affine is None:
                gathered.append(expr.cast(value, I64) * coefficient)
    rest = node.form.substitute(exact)
    if not gathered:
        return expr.nonneg(rest) if node.op == "nonneg" else expr.affine(rest)
    total = sum(gathered, expr.cast(expr.affine(rest), I64))
    return total >= 0 if node.op == "nonneg" else total


def conjuncts(condition: Node) -> list[Node]:
    """The conditions that `&&` joins into this one."""
    parts = postorder([condition], lambda node: node.args if node.op == "and" else ())
    return [part for part in parts if part.op != "and"]


def next_id(roots: Iterable[Node], indices: Iterable[Index] = ()) -> int:
    """An index id above every one that is free or bound in `roots`, or among `indices`."""
    used = set(indices)
    for node in walk(*roots):
        used.update(node.indices if node.op == "reduce" else () if node.args else node.free)
    return max((index.id for index in used), default=-1) + 1


def renamed(indices: Sequence[Index], first_id: int) -> tuple[tuple[Index, ...], dict[Index, Node]]:
    """Copies of `indices` with new ids, and the substitution that brings them in."""
    copies = tuple(Index(first_id + n, index.extent, index.name + "'") for n, index in enumerate(indices))
    return copies, {old: expr.affine(new) for old, new in zip(indices, copies, strict=True)}
