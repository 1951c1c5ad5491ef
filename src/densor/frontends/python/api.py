"""`map_reduce`, which makes a kernel from a JAX function of single points.

The term is traced on every call, so that it sees the present values of whatever it closes over. The cache of compiled
code is keyed by the program that the trace translates to, and not by the identity of the function.
"""

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from densor._common import jax_compat, jaxprs, printing
from densor._common.arguments import call_user_function, check_callable, check_choice
from densor._common.inlining import FlatProgram, flatten
from densor._common.pytrees import PyTree
from densor.frontends import report
from densor.frontends.python import reductions, tiled
from densor.frontends.python import signature as signatures
from densor.frontends.python.lowering import Lowering
from densor.frontends.python.reductions import Reduction, Smallest
from densor.frontends.python.signature import Axes, Call, Signature
from densor.frontends.python.tensors import UnsupportedError
from densor.kernels import primitive
from densor.kernels.backends import dispatch
from densor.kernels.ir.affine import Index
from densor.kernels.ir.program import Program
from densor.kernels.rewrites.fusion import fuse


@dataclass(frozen=True)
class _Keyed:
    """A program as a static argument of `jit`. It compares equal to any program that has the same contents."""

    key: Hashable
    program: Program = field(compare=False)


def _run(program: Program, arrays: Sequence[Array], backend: str) -> list[Array]:
    slots = primitive.run(fuse(program), arrays, backend)
    return [slots[buffer.slot] for buffer in program.outputs]


@functools.partial(jax.jit, static_argnums=(0, 2))
def _run_cached(keyed: _Keyed, arrays: Sequence[Array], backend: str) -> list[Array]:
    return _run(keyed.program, arrays, backend)


@functools.partial(jax.jit, static_argnums=(0, 3))
def _run_tiled(template: jaxprs.Template, constants: jaxprs.Constants, arrays: list[Array], rest: tuple) -> list[Array]:
    return tiled.reduce_in_tiles(template.bind(constants), arrays, *rest)


class _Trace(NamedTuple):
    """The term of one call, as a `function` and as the jaxpr `term`.

    Both take one point of each of the call's arrays. `points` has the types of those points.
    """

    call: Call
    function: Callable[..., list[Array]]
    points: list[Any]
    term: FlatProgram
    reduction: Reduction

    @property
    def is_concrete(self) -> bool:
        """Whether no transformation can see this call, because none of the arrays that it uses is traced."""
        used = [*self.term.outputs, *(each for equation in self.term.equations for each in equation.inputs)]
        values = [*(operand.array for operand in self.call.operands), *(each.constant for each in used)]
        return not any(map(jax_compat.is_traced, values))

    @property
    def width(self) -> int:
        """The number of elements of the largest array that the term computes or returns."""
        computed = (each for equation in self.term.equations for each in equation.outputs)
        return max(each.aval.size for each in (*computed, *self.term.outputs))


class MapReduce:
    """A kernel made by `map_reduce`. Call it with one argument for each entry of its signature.

    It is an ordinary JAX function: it works under `jit`, `grad`, `vmap` and the rest, and compiles once for each set of
    shapes, types and Python ints among its arguments.
    """

    def __init__(self, fn: Callable[..., PyTree], signature: str, reduce: str | Smallest, backend: str) -> None:
        check_callable("fn", fn)
        check_choice("backend", backend, dispatch.NAMES)
        self._signature = signatures.parse(signature)
        reductions.check_indices(reduce, self._signature)
        self.fn, self.signature, self.reduce, self.backend = fn, signature, reduce, backend
        name = getattr(fn, "__name__", "")
        self.__name__ = name if name.isidentifier() else "map_reduce"
        self._names = _argument_names(fn, len(self._signature.arguments))

    def _trace(self, args: Sequence[object]) -> _Trace:
        call = signatures.match(self._signature, args, self._names)
        arrays = jax_compat.vary_like([operand.array for operand in call.operands])
        call = call._replace(operands=[o._replace(array=x) for o, x in zip(call.operands, arrays, strict=True)])
        points = [jax_compat.point_type(operand.array, len(operand.axes)) for operand in call.operands]

        def term(*leaves: Array) -> PyTree:
            form = f'fn({", ".join(self._names)}) for the signature "{self.signature}"'
            return jax.tree.map(jnp.asarray, call_user_function("fn", form, self.fn, *call.arguments(leaves)))

        jaxpr, returned = jax.make_jaxpr(term, return_shape=True)(*points)
        reduction = reductions.resolve(self.reduce, returned, self._signature, call.sizes, _described(self.fn))
        return _Trace(call, lambda *leaves: jax.tree.leaves(term(*leaves)), points, flatten(jaxpr), reduction)

    def _lower(self, trace: _Trace, keeps_rules: bool) -> Lowering:
        """Translate a traced call to a program, or raise an `UnsupportedError`."""
        program, signature, sizes = Program(self.__name__), self._signature, trace.call.sizes
        kept = [Index(axis, sizes[name], name) for axis, name in enumerate(signature.result)]
        reduced = [program.new_index(sizes[name], name) for name in signature.reduced]
        indices = {index.name: index for index in (*kept, *reduced)}
        lowering = Lowering(program, indices, signature.arguments, keeps_rules)
        results = lowering.results(trace.term, trace.call.operands)
        program.outputs += reductions.add_steps(program, trace.reduction, kept, reduced, results)
        return lowering

    def __call__(self, /, *args: object) -> Any:
        trace = self._trace(args)
        try:
            lowering = self._lower(trace, keeps_rules=not trace.is_concrete)
        except UnsupportedError:
            lowering = None
        return trace.reduction.assembled(self._native(lowering) if lowering else self._tiled(trace))

    def _native(self, lowering: Lowering) -> list[Array]:
        program = lowering.program
        # Custom derivative rules cannot be compared, so a program that has one would never be found in the cache.
        if any(node.op == "custom" for step in program.steps.values() for node in step.nodes):
            return _run(program, lowering.arrays, self.backend)
        key = program.name, tuple(program.buffers), tuple(program.steps.items()), tuple(program.outputs)
        return _run_cached(_Keyed(key, program), lowering.arrays, self.backend)

    def _tiled(self, trace: _Trace) -> list[Array]:
        arrays = [jax_compat.unsharded(operand.array) for operand in trace.call.operands]
        rest: tuple[tuple[Axes, ...], Signature, Reduction, int]
        rest = tuple(operand.axes for operand in trace.call.operands), self._signature, trace.reduction, trace.width
        if not trace.is_concrete:
            return tiled.reduce_in_tiles(trace.function, arrays, *rest)
        return _run_tiled(*jaxprs.split(jax_compat.trace_expanded(trace.function, *trace.points)[0]), arrays, rest)

    def explain(self, /, *args: object, ir: bool = False, assembly: bool = False) -> str:
        """Describe how a call with these arguments would run: its back end, schedule and memory.

        If the term cannot be compiled to native code, the report names the operation that prevents it. Nothing is
        computed, so an array may be a `jax.ShapeDtypeStruct`. Pass `ir=True` to add the comprehensions and their LLVM
        IR, and `assembly=True` to add the machine code or the PTX.
        """
        leaves, structure = jax.tree.flatten(args)
        platform, lines = report.platform_of(leaves, self.backend), []
        shapes = {n: leaf for n, leaf in enumerate(leaves) if isinstance(leaf, jax.ShapeDtypeStruct | Array)}

        def describe(traced: dict[int, Array]) -> None:
            trace = self._trace(jax.tree.unflatten(structure, [traced.get(n, leaf) for n, leaf in enumerate(leaves)]))
            lines.append(f"{self.__name__}, for the {platform} platform")
            lines.append(f"  signature   {self.signature}, reduced by {self.reduce}")
            lines.append(
                f"  sizes       {', '.join(f'{n} = {size}' for n, size in trace.call.sizes.items()) or 'none'}"
            )
            try:
                program = self._lower(trace, keeps_rules=True).program
            except UnsupportedError as reason:
                lines.append(f"  back end    xla, since {reason}")
                lines.append("  schedule    nested vmaps of the term, a batch of rows at a time")
                return
            lines.extend(report.StepReport(fuse(program), self.backend, platform, ir, assembly).of_program())

        jax.eval_shape(describe, shapes)
        return "\n".join(lines)

    def __repr__(self) -> str:
        return printing.one_line(self, f"{self.__name__}: {self.signature}, reduced by {self.reduce}")


def _argument_names(fn: Callable[..., PyTree], count: int) -> list[str]:
    """Return the names of the first `count` parameters of `fn`. Any that has no name is called by its position."""
    try:
        parameters = inspect.signature(fn).parameters.values()
    except ValueError:  # Some builtin functions have no signature.
        return [f"argument {n}" for n in range(count)]
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return [*names, *(f"argument {n}" for n in range(len(names), count))][:count]


def _described(fn: Callable[..., PyTree]) -> str:
    """Return the words by which a message points at the term."""
    code = getattr(inspect.unwrap(fn), "__code__", None)
    return f"`{code.co_name}` ({code.co_filename}:{code.co_firstlineno})" if code else "`fn`"


def map_reduce(
    fn: Callable[..., PyTree], signature: str, reduce: str | Smallest = "sum", backend: str = "auto"
) -> MapReduce:
    """Compile a JAX function of single points, and a reduction of its results, into one differentiable kernel.

    The kernel computes what nested `vmap`s of `fn` and then the reduction would, but it stores no array of all the
    terms. `fn` may call other functions, close over traced values, and take and return pytrees.

    Args:
        fn: The term. It gets each argument without the leading axes that the signature names.
        signature: An entry for each argument, then `->` and the indices of the result, as in "b i, b j -> b i". An
            entry names the leading axes of all the arrays in its argument, and `_` passes an argument whole. The
            indices that the result lacks are reduced. The axes of what `fn` returns follow the result's indices.
        reduce: "sum", "prod", "min", "max", "logsumexp", "argmin", "argmax" or `densor.smallest(k)`. With "softmax",
            `fn` returns `(logit, value)`, and the result is the mean of the values under the softmax of the logits.
        backend: "auto", "cpu", "cuda" or "xla", as for `densor.define`.

    >>> gauss = map_reduce(lambda x, y, b: jnp.exp(-jnp.sum((x - y) ** 2)) * b, "i, j, j -> i")
    >>> gauss(jnp.zeros((2, 3)), jnp.zeros((4, 3)), jnp.arange(4.0)).tolist()
    [6.0, 6.0]

    Raises:
        ProgramError: If the signature is invalid. The kernel raises it too, for arguments that do not fit.
    """
    return MapReduce(fn, signature, reduce, backend)
