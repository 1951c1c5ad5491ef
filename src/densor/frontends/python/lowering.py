"""Translating a traced term to the IR.

An operation whose operands all come from one point, such as the norm of `x` or the Cholesky factor of a parameter, is
the same for every pair that the point is in. So JAX computes it beforehand, for all the points at once, and the kernel
reads the result. Such an operation may be anything that JAX can `vmap`. The other operations are translated, by the
rules of `tensors.py` and `elementwise.py`. They are those that combine different points, those that depend on every
index of the signature, and cheap views such as a transpose.

A function with a custom derivative becomes a `custom` node, which holds the function's value, its inputs and a
`_CustomRule`. The user's rule enters the IR only when the node is differentiated, because it may call the function
itself and so has no finite expansion. A trial translation of the rule is made in advance, while the whole term can
still be left to XLA.
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from densor._common import jax_compat
from densor._common.errors import ProgramError
from densor._common.inlining import Equation, FlatProgram, Variable, flatten
from densor._common.jaxprs import scan_counts
from densor.frontends.python import elementwise, tensors
from densor.frontends.python.signature import Axes, Operand
from densor.frontends.python.tensors import Formula, Site, Subscripts, Tensor, UnsupportedError, ir_dtype, subscript
from densor.kernels.ir import expr
from densor.kernels.ir.affine import Index, volume
from densor.kernels.ir.expr import Node
from densor.kernels.ir.graph import postorder
from densor.kernels.ir.program import Program
from densor.kernels.ir.traversal import next_id, substitute
from densor.kernels.rewrites.distributive import is_costly
from densor.kernels.rewrites.products import MIN_WIDTH

# These limits were chosen by hand.
_MAX_UNROLLED = 32  # A `scan` of up to this many iterations is unrolled.
_MAX_TABLE = 64  # A derivative rule may close over an array of up to this many numbers, which are written into the IR.
_MAX_RULE_DEPTH = 4  # The rules of a rule's own custom functions are checked in advance to this depth.
# A term is left to XLA if its nested loops would do `_MAX_RECOMPUTATION` times the work of the traced function, and
# more than `_LITTLE_WORK` instructions in all.
_MAX_RECOMPUTATION, _LITTLE_WORK = 4, 2000
_MAX_PATHS = 32  # A gradient has about one kernel for each path that `_count_paths` counts.
_COSTLY = 20  # the rough number of instructions of an operation such as `exp`


def _table(value: Any) -> Tensor:
    """Return a small concrete array as a formula that chooses among constants."""
    if jax_compat.is_traced(value) or not 0 < np.size(value) <= _MAX_TABLE:
        raise UnsupportedError("a custom derivative closes over a traced value or a large array")
    array, dtype = np.asarray(value), ir_dtype(jax.typeof(value).dtype)

    def element(part: np.ndarray, at: Subscripts) -> Node:
        return tensors.chosen(at[0], [element(row, at[1:]) for row in part]) if at else expr.const(part.item(), dtype)

    return Tensor.of(array.shape, functools.partial(element, array))


@dataclass
class _Translator:
    """Translates equations to `Tensor`s.

    Attributes:
        ids: Unused ids for indices.
        constant: A function that gives the tensor of an array that a jaxpr closes over.
        keeps_rules: Whether custom derivatives are kept. They are not needed if nothing can differentiate the result.
        checked: The custom functions whose rules have been found translatable, or None to check no rules.
        depth: The number of rules that are being checked, one inside another.
    """

    ids: Iterator[int]
    constant: Callable[[Any], Tensor]
    keeps_rules: bool = True
    checked: set[Hashable] | None = None
    depth: int = 0

    def leaf(self, variable: Variable) -> Tensor:
        """Return the tensor of a literal or of a closed-over array."""
        return (
            _table(np.asarray(variable.constant, variable.aval.dtype))
            if variable.is_literal
            else self.constant(variable.constant)
        )

    def call(self, closed_jaxpr: object, operands: Sequence[Tensor]) -> list[Tensor]:
        """Translate a whole jaxpr that is applied to `operands`."""
        program = flatten(closed_jaxpr)
        known = dict(zip(program.inputs, operands, strict=True))
        for equation in program.equations:
            results = self.apply(equation, [known.get(each) or self.leaf(each) for each in equation.inputs])
            known.update(zip(equation.outputs, results, strict=True))
        return [known.get(each) or self.leaf(each) for each in program.outputs]

    def apply(self, equation: Equation, operands: Sequence[Tensor]) -> list[Tensor]:
        """Translate one equation."""
        avals = [each.aval for each in equation.outputs]
        if equation.eqn.effects or not all(aval.size for aval in avals):
            raise UnsupportedError(f"`{equation.name}` has a side effect or an empty result")
        dtypes = [ir_dtype(aval.dtype) for aval in avals]
        site = Site(equation.eqn.params, avals[0].shape, dtypes[0], self.ids)
        formulas = self._formulas(equation, site, operands)
        results = (Tensor.of(aval.shape, formula) for aval, formula in zip(avals, formulas, strict=True))
        return [Tensor(x.shape, expr.cast(x.element, dtype)) for x, dtype in zip(results, dtypes, strict=True)]

    def _formulas(self, equation: Equation, site: Site, operands: Sequence[Tensor]) -> list[Formula]:
        name = equation.name
        if name in elementwise.RULES:
            return [lambda at: elementwise.RULES[name](site, *(operand.at(at) for operand in operands))]
        if name in tensors.RULES:
            return tensors.RULES[name](site, *operands)
        if name == "cond":
            results = zip(*(self.call(branch, operands[1:]) for branch in site.params["branches"]), strict=True)
            return [functools.partial(_branch_taken, operands[0], cases) for cases in results]
        if name == "scan" and 0 < site.params["length"] <= _MAX_UNROLLED:
            return self._unrolled(equation, operands)
        if name in ("custom_jvp_call", "call_hi_primitive"):
            return self._custom(equation, site, operands)
        raise UnsupportedError(f"there is no native code for `{name}`")

    def _unrolled(self, equation: Equation, operands: Sequence[Tensor]) -> list[Formula]:
        """Translate a `scan` by repeating its body."""
        params, (num_consts, num_carried) = equation.eqn.params, scan_counts(equation.eqn)
        consts, carried = operands[:num_consts], operands[num_consts : num_consts + num_carried]
        rows = {}
        for number in range(params["length"])[:: -1 if params["reverse"] else 1]:
            slices = [Tensor.of(x.shape[1:], tensors.row(x, 0, number)) for x in operands[num_consts + num_carried :]]
            results = self.call(params["jaxpr"], [*consts, *carried, *slices])
            carried, rows[number] = results[:num_carried], results[num_carried:]
        columns = zip(*(rows[number] for number in sorted(rows)), strict=True)
        return [*(each.at for each in carried), *(tensors.stacked(column, 0) for column in columns)]

    def _custom(self, equation: Equation, site: Site, operands: Sequence[Tensor]) -> list[Formula]:
        """Translate a function that has its own derivative rule: a `custom_jvp`, or one of JAX's "hijax" primitives."""
        avals = [each.aval for each in equation.inputs]
        body = site.params.get("call_jaxpr") or jax_compat.trace_expanded(equation.bind, *avals)[0]
        values = self.call(body, operands)
        is_smooth = all(any(x.dtype.kind == "f" for x in side) for side in (operands, values))
        if not self.keeps_rules or not is_smooth:
            return [value.at for value in values]
        self._check_rule(equation, operands, body)
        inputs = [_packed(site, operand) for operand in operands]

        def formula(number: int, at: Subscripts) -> Node:
            value = values[number].at(at)
            return (
                expr.custom(value, [*at, *inputs], _CustomRule(equation, number)) if value.dtype.kind == "f" else value
            )

        return [functools.partial(formula, number) for number in range(len(values))]

    def _check_rule(self, equation: Equation, operands: Sequence[Tensor], body: Any) -> None:
        """Raise now if a rule cannot be translated, since it will be too late to use XLA once the rule is needed."""
        function = jax_compat.opened(body)[0].debug_info.func_src_info
        key = function, tuple(x.shape for x in operands)
        if self.checked is None or self.depth == _MAX_RULE_DEPTH or (self.depth and key in self.checked):
            return
        self.checked.add(key)
        first = equation.eqn.params.get("num_consts", 0)
        varied = tuple(n for n, x in enumerate(operands) if x.dtype.kind == "f" and n >= first)
        try:
            rule = _traced_jvp(equation, varied)
        except Exception as error:  # The rule is the user's code. If it is ever needed, XLA's route raises this again.
            raise UnsupportedError(f"the derivative of {function} raises {type(error).__name__}") from error
        _Translator(self.ids, _table, True, self.checked, self.depth + 1).call(
            rule, [*operands, *(operands[n] for n in varied)]
        )


def _branch_taken(which: Tensor, cases: Sequence[Tensor], at: Subscripts) -> Node:
    return tensors.chosen(which.element, [case.at(at) for case in cases])


def _packed(site: Site, x: Tensor) -> Node:
    """Return a whole array as one node, which is a nested "reduction" that keeps all its terms."""
    indices = site.indices(x.shape)
    return expr.reduce("array", [index for index in indices if index.extent > 1], x.at(list(map(subscript, indices))))


def _unpacked(node: Node, shape: tuple[int, ...]) -> Tensor:
    """Undo `_packed`."""
    if math.prod(shape) == 1:
        return Tensor(shape, node)

    def formula(at: Subscripts) -> Node:
        positions = (position for position, extent in zip(at, shape, strict=True) if extent > 1)
        return expr.cast(substitute(node.args[0], dict(zip(node.indices, positions, strict=True))), node.dtype)

    return Tensor.of(shape, formula)


@functools.lru_cache(maxsize=64)
def _traced_jvp(equation: Equation, varied: tuple[int, ...]) -> object:
    """Return a jaxpr that maps the inputs, and the tangents of those in `varied`, to the float outputs' tangents."""
    avals = [each.aval for each in equation.inputs]

    def tangents_of(primals: list[Array], tangents: list[Array]) -> list[Array]:
        def function(*moving: Array) -> list[Array]:
            given = dict(zip(varied, moving, strict=True))
            return equation.bind(*(given.get(n, primal) for n, primal in enumerate(primals)))

        results = jax.jvp(function, [primals[n] for n in varied], tangents)[1]
        return [result for result in results if result.dtype != jax.dtypes.float0]

    return jax.make_jaxpr(tangents_of)(avals, [avals[n] for n in varied])


@dataclass(frozen=True)
class _CustomRule:
    """The derivative of output `number` of a function with a custom rule, as an `expr.TangentRule`.

    The arguments are the subscripts of the output's element, and then each input of the function, packed by `_packed`.
    """

    equation: Equation
    number: int

    def __call__(self, args: Sequence[Node], tangents: Sequence[Node | None]) -> Node:
        inputs, outputs = self.equation.inputs, self.equation.outputs
        rank = len(args) - len(inputs)
        moving = {n: tangent for n, tangent in enumerate(tangents[rank:]) if tangent}
        operands = [_unpacked(node, inputs[n].aval.shape) for n, node in (*enumerate(args[rank:]), *moving.items())]
        translator = _Translator(itertools.count(next_id([*args, *moving.values()])), _table)
        try:
            results = translator.call(_traced_jvp(self.equation, tuple(moving)), operands)
        except UnsupportedError as error:
            raise ProgramError(
                f"A derivative of this order cannot be taken of the function at {self.equation.source}, since {error}."
            ) from None
        position = sum(ir_dtype(each.aval.dtype).kind == "f" for each in outputs[: self.number])
        return results[position].at(args[:rank])


@dataclass
class Lowering:
    """The translation of one call's term.

    Attributes:
        program: The program, which gets an input for each array that the term reads.
        indices: The IR's index for each name in the signature.
        groups: The names that each argument has in the signature.
        keeps_rules: Whether the result may be differentiated.
        arrays: The value of each of the program's inputs.
    """

    program: Program
    indices: dict[str, Index]
    groups: Sequence[Axes]
    keeps_rules: bool
    arrays: list[Array] = field(default_factory=list)

    def results(self, term: FlatProgram, operands: Sequence[Operand]) -> list[Tensor]:
        """Return the term's results, given an operand for each of its inputs, or raise an `UnsupportedError`."""
        translator = _Translator(self.program.index_ids, self._constant, self.keeps_rules, set())
        producers = {output: equation for equation in term.equations for output in equation.outputs}
        stored = dict(zip(term.inputs, operands, strict=True))
        # `axes` has the leading axes of each variable that JAX can compute for single points.
        axes = {variable: operand.axes for variable, operand in stored.items()}
        for equation in term.equations:
            if equation.eqn.effects:
                raise UnsupportedError(f"`{equation.name}` has a side effect, at {equation.source}")
            if all(each in axes or each not in producers for each in equation.inputs):
                names = self._one_point({name for each in equation.inputs for name in axes.get(each, ())})
                axes |= dict.fromkeys(equation.outputs, names) if names is not None else {}

        def is_translated(variable: Variable) -> bool:
            return variable in producers and (variable not in axes or _is_free(producers[variable]))

        def inputs_of(variable: Variable) -> list[Variable]:
            return producers[variable].inputs if variable in producers and variable not in stored else []

        known: dict[Variable, Tensor] = {}
        for variable in postorder(term.outputs, lambda each: inputs_of(each) if is_translated(each) else []):
            if variable in known:
                continue
            if is_translated(variable):
                known |= _translated(translator, producers[variable], known)
            elif variable.constant is not None:
                known[variable] = translator.leaf(variable)
            elif variable in stored:
                known[variable] = self._read(stored[variable])
            else:
                for needed in postorder([variable], inputs_of):
                    if needed in term.inputs:  # The equations were traced for arguments whose types have no sharding.
                        stored[needed] = stored[needed]._replace(array=jax_compat.unsharded(stored[needed].array))
                    elif needed not in stored:
                        stored |= _computed(needed, producers.get(needed), axes.get(needed, ()), stored)
                known[variable] = self._read(stored[variable])
        results = [known[each] for each in term.outputs]
        for result in results:
            _check_recomputation(result.element)
            if self.keeps_rules and _count_paths(result.element) > _MAX_PATHS:
                raise UnsupportedError("its inner sums feed each other so often that a gradient would compile slowly")
        return results

    def _one_point(self, names: set[str]) -> Axes | None:
        """Return `names` in the order of an argument that has them all, or None if there is no such argument.

        The result is None too if they are all the signature's indices, since an array over those would have an entry
        for every term.
        """
        if len(names) == len(self.indices):
            return None
        return next((tuple(n for n in group if n in names) for group in self.groups if names <= set(group)), None)

    def _constant(self, value: Any) -> Tensor:
        return self._read(Operand("a closed-over array", value, ()))

    def _read(self, operand: Operand) -> Tensor:
        """Make an array an input of the program, and return the tensor of one of its points."""
        aval = jax.typeof(operand.array)
        buffer = self.program.add_input(operand.name, aval.shape, ir_dtype(aval.dtype))
        self.arrays.append(operand.array)
        leading = [expr.affine(self.indices[name]) for name in operand.axes]
        if 0 in aval.shape[len(leading) :]:
            raise UnsupportedError(f"the points of {operand.name} are empty")
        return Tensor.of(aval.shape[len(leading) :], lambda at: buffer.read([*leading, *at]))


def _is_free(equation: Equation) -> bool:
    """Return whether an operation on one point costs so little in the IR that its result is not worth storing.

    A wide slice is stored, since only a whole axis of an array can be a factor of a matrix product.
    """
    if equation.name in ("slice", "split", "rev", "unstack"):
        return all(each.aval.size < MIN_WIDTH for each in equation.outputs)
    if equation.name in elementwise.IDENTITIES:  # The IR must see that a mask is one, and that a literal is constant.
        return equation.inputs[0].is_literal or equation.inputs[0].aval.dtype == bool
    return equation.name in tensors.VIEWS


def _translated(translator: _Translator, equation: Equation, known: dict[Variable, Tensor]) -> dict[Variable, Tensor]:
    try:
        return dict(zip(equation.outputs, translator.apply(equation, [known[x] for x in equation.inputs]), strict=True))
    except UnsupportedError as error:
        raise UnsupportedError(f"{error}, at {equation.source}") from None


def _computed(
    variable: Variable, equation: Equation | None, axes: Axes, stored: dict[Variable, Operand]
) -> dict[Variable, Operand]:
    """Run with JAX the equation that gives `variable`, for all the points along `axes`. A constant has no equation."""
    if equation is None:
        return {variable: Operand("a constant", variable.constant, ())}
    inputs, function = [stored[each] for each in equation.inputs], equation.bind
    for depth in reversed(range(len(axes))):
        remaining = [[name for name in each.axes if name not in axes[:depth]] for each in inputs]
        function = jax.vmap(function, [own.index(axes[depth]) if axes[depth] in own else None for own in remaining])
    results = function(*(jnp.asarray(each.array) for each in inputs))
    return {each: Operand(equation.name, x, axes) for each, x in zip(equation.outputs, results, strict=True)}


def _count_paths(root: Node) -> int:
    """Return the number of chains of nested reductions, each inside the last, that start at `root`.

    In a loop that normalises a vector, each norm depends on all the earlier ones, so the number doubles with each step.
    """
    paths: dict[Node, int] = {}
    nearest: dict[Node, frozenset[Node]] = {}  # the reductions that each node reaches without passing another

    def value_args(node: Node) -> Sequence[Node]:
        return node.args[:1] if node.op == "custom" else node.args

    for node in postorder([root], value_args):
        nearest[node] = frozenset().union(*(nearest[arg] for arg in value_args(node)))
        if node.op == "reduce":
            paths[node], nearest[node] = 1 + sum(paths[each] for each in nearest[node]), frozenset([node])
    return sum(paths[each] for each in nearest[root])


def _check_recomputation(root: Node) -> None:
    """Raise if the term's nested loops would repeat much work, as in a network with two hidden layers.

    There, each unit of the second layer would recompute the whole first layer, because the IR stores no array.
    """
    # A visit is a node together with the indices of the nested loops that it is computed in.
    Visit = tuple[Node, tuple[Index, ...]]

    def children(visit: Visit) -> Iterator[Visit]:
        node, loops = visit
        for arg in node.args[:1] if node.op == "custom" else node.args:
            inner = [*loops, *node.indices]
            while inner and inner[-1] not in arg.free:  # The back ends hoist the argument out of this loop.
                inner.pop()
            yield arg, tuple(inner)

    def cost(node: Node) -> int:
        return _COSTLY if is_costly(node) and node.op not in ("reduce", "custom") else 1

    start: Visit = root, ()
    visits = postorder([start], children)
    work = sum(cost(node) * volume(loops) for node, loops in visits)
    least = {node: cost(node) * volume(node.free.intersection(loops)) for node, loops in visits}
    if work > max(_MAX_RECOMPUTATION * sum(least.values()), _LITTLE_WORK):
        raise UnsupportedError("its inner arrays are reused too often to be recomputed")
