"""`define` and `Kernel`, which make a kernel's source text into a JAX function.

A call runs under `jit`. While JAX traces it, the definition is lowered for the arguments' shapes and types to a
sequence of steps, each of which computes one array. Fusion inlines some steps into others, and each remaining step
becomes a call of the JAX primitive in `kernels/primitive.py`. Later calls with the same shapes and types go straight to
the compiled code.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from densor._common import jax_compat, printing
from densor._common.arguments import check_choice
from densor.frontends import report
from densor.frontends.text import arguments, definitions, explain
from densor.frontends.text.arguments import Argument
from densor.frontends.text.parser import parse
from densor.frontends.text.scope import Scope
from densor.frontends.text.statements import LoweredStatement
from densor.frontends.text.syntax import Definition, Span, did_you_mean
from densor.kernels import primitive
from densor.kernels.backends import dispatch
from densor.kernels.rewrites.fusion import FusedProgram, fuse


@functools.lru_cache(maxsize=256)
def _lower(definition: Definition, signature: arguments.Signature) -> tuple[list[LoweredStatement], FusedProgram]:
    """Lower and fuse `definition` for arguments of the given sizes and types."""
    scope = Scope(signature.types, dict(signature.sizes), has_real_sizes=True)
    program, statements = definitions.lower(definition, scope, signature.dtypes)
    return statements, fuse(program)


@functools.cache
def _result_class(names: tuple[str, ...]) -> type:
    """Return the named tuple class for these result names.

    It is cached, so that the results of different kernels have equal pytree structures if their names are equal.
    """

    class Results(collections.namedtuple("Results", names, rename=True)):  # type: ignore[misc]
        __slots__ = ()

        def __reduce__(self) -> tuple[Callable[..., tuple], tuple]:
            # Pickle cannot look this class up by name, so it stores the names and the class is made again.
            return _named_results, (names, tuple(self))

    return Results


def _named_results(names: tuple[str, ...], values: Sequence[Array]) -> tuple:
    """Make a kernel's named tuple of results. Pickles refer to this function by its module and name."""
    return _result_class(names)(*values)


@jax.tree_util.register_static
class _Gathers(tuple):
    """The subscripts to check at run time (see `bounds.py`), as a static pytree that a jitted function can return."""


def _run(
    definition: Definition, backend: str, checked: bool, *values: Array
) -> tuple[Array | tuple, _Gathers, list[tuple[Array, Array]]]:
    """Compute a kernel's results under `jit`.

    Also return the subscripts that need a bounds check at run time, and the least and the greatest value of each, for
    `_verify`. Both of those are empty unless `checked` is true.
    """
    signature = arguments.signature(definition, values)
    statements, fused = _lower(definition, signature)
    tensors = [value for p, value in zip(definition.parameters, values, strict=True) if p.type != "size"]
    slots = primitive.run(fused, tensors, backend)
    results = [slots[buffer.slot] for buffer in fused.program.outputs]
    for n, declared in enumerate(definition.results):
        # Half-precision arguments were computed in float32, so convert the result back, unless it is declared float32.
        if signature.half is not None and results[n].dtype == np.float32 and declared.type != "float32":
            results[n] = results[n].astype(signature.half)
    names = tuple(result.name for result in definition.results)
    checks = [check for statement in statements for check in statement.checks] if checked else []
    return (
        results[0] if len(results) == 1 else _named_results(names, results),
        _Gathers(check.gather for check in checks),
        [(slots[check.least.slot], slots[check.greatest.slot]) for check in checks],
    )


def _verify(gathers: _Gathers, extremes: Sequence[tuple[Array, Array]]) -> None:
    """Raise for the first of `gathers` whose least or greatest value is out of range. Traced values are not checked."""
    for gather, (least, greatest) in zip(gathers, extremes, strict=True):
        if jax_compat.is_traced(least):  # Inside an outer `jit`, even concrete arguments give traced results.
            return
        # `low > high` means that there is nothing to report. For example, if the access is in a branch that is never
        # taken, these are the min and the max of no values.
        low, high = map(int, jax.device_get((least, greatest)))
        if low <= high and (low < 0 or high >= gather.extent):
            raise gather.error(low if low < 0 else high)


class Kernel:
    """A compiled program, made by `define`. Call it with arguments by position or by name.

    A single result is returned as an array, and several as a named tuple. A kernel is an ordinary JAX function: it
    works under `jit`, `grad`, `vmap` and the rest, and compiles once for each set of shapes and types.
    """

    def __init__(self, source: str, name: str | None = None, *, backend: str = "auto") -> None:
        if not isinstance(source, str):
            raise TypeError(f"`source` must be the program's text, as a str, not {type(source).__name__}.")
        if name is not None and not isinstance(name, str):
            raise TypeError(f"`name` must be a str or None, not {type(name).__name__}.")
        check_choice("backend", backend, dispatch.NAMES)
        self._definition = definition = _pick(source, name)
        definitions.check(definition)
        self.source, self.name, self.backend = source, definition.name, backend
        self.__name__ = definition.name
        self.__signature__ = arguments.python_signature(definition)
        # Raising for a bad subscript needs concrete values, so the function for traced arguments leaves the checks out.
        self._checked, self._traced = self._jit(checked=True), self._jit(checked=False)

    def _jit(self, checked: bool) -> jax.stages.Wrapped:
        run = functools.partial(_run, self._definition, self.backend, checked)
        run.__name__ = self.name  # type: ignore[attr-defined]
        return jax.jit(run, static_argnums=[n for n, p in enumerate(self._definition.parameters) if p.type == "size"])

    def _prepared(self, args: Sequence[object], kwargs: dict[str, object]) -> list[Argument]:
        parameters = self._definition.parameters
        if kwargs or len(args) != len(parameters):
            args = arguments.in_order(self._definition, args, kwargs)
        return list(map(arguments.prepared, parameters, args))

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        values = self._prepared(args, kwargs)
        run = self._traced if any(map(jax_compat.is_traced, values)) else self._checked
        results, gathers, extremes = run(*values)
        if gathers:
            _verify(gathers, extremes)
        return results

    def explain(self, /, *args: object, **kwargs: object) -> str:
        """Describe how a call with these arguments would run: its ranges, shapes, back end, schedule and memory.

        Nothing is computed, so an argument may be a `jax.ShapeDtypeStruct`. Pass `ir=True` to add the comprehensions
        and their LLVM IR, and `assembly=True` to add the machine code or the PTX.
        """
        # A parameter of the kernel may itself be called `ir` or `assembly`. That keyword is then not taken as a flag.
        unfilled = [parameter.name for parameter in self._definition.parameters][len(args) :]
        extras = {flag: bool(kwargs.pop(flag, False)) for flag in ("ir", "assembly") if flag not in unfilled}
        values = self._prepared(args, kwargs)
        signature = arguments.signature(self._definition, values)
        statements, fused = _lower(self._definition, signature)
        steps = report.StepReport(fused, self.backend, report.platform_of(values, self.backend), **extras)
        return explain.explain(statements, steps, signature)

    def __reduce__(self) -> tuple[Callable[..., "Kernel"], tuple[str, str]]:
        return functools.partial(Kernel, backend=self.backend), (self.source, self.name)

    def __repr__(self) -> str:
        parameters = ", ".join(parameter.name for parameter in self._definition.parameters)
        results = ", ".join(result.name for result in self._definition.results)
        return printing.one_line(self, f"{self.name}({parameters}) -> ({results})")


def _pick(source: str, name: str | None) -> Definition:
    """Parse `source`, and return the definition called `name`, or the only one if `name` is None."""
    by_name: dict[str, Definition] = {}
    for definition in parse(source):
        if by_name.setdefault(definition.name, definition) is not definition:
            raise definition.span.error(f"`{definition.name}` is defined twice.", "Rename one of them.")
    if not by_name:
        raise Span(source, 0, 1).error("the text holds no `def`.", "Write `def f(float(N) x) -> (y) { y(i) = x(i) }`.")
    if name is None and len(by_name) == 1:
        (name,) = by_name
    if name not in by_name:
        problem = "the text holds several definitions." if name is None else f"no definition is named `{name}`."
        fix = f"{did_you_mean(name or '', by_name)}Pick one with `name=`: {', '.join(by_name):.200}."
        raise next(iter(by_name.values())).span.error(problem, fix)
    return by_name[name]


def define(source: str, name: str | None = None, *, backend: str = "auto") -> Kernel:
    """Compile index notation into a differentiable JAX function.

    `name` picks one `def` of several. `backend` is "cpu" for native vector code, "cuda" for kernels on an NVIDIA
    GPU, "xla" for tiled JAX operations on any device, or "auto", which chooses by the platform being compiled for:
    generated code on a CPU or an NVIDIA GPU, and "xla" on other devices and under `jax.export`.

    >>> matvec = define("def matvec(float(M, N) a, float(N) x) -> (y) { y(i) +=! a(i, j) * x(j) }")
    >>> matvec(np.eye(2), x=np.array([3.0, 4.0])).tolist()
    [3.0, 4.0]

    Raises:
        ProgramError: If the text has a mistake that can be seen without knowing the sizes.
    """
    return Kernel(source, name, backend=backend)
