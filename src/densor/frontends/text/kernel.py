"""`define` and `Kernel`: a program as a JAX function."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from densor._common import jax_compat, printing
from densor._common.arguments import check_choice
from densor.frontends.text import arguments, explain, program
from densor.frontends.text.parser import parse
from densor.frontends.text.plan import Plan
from densor.frontends.text.scope import Scope
from densor.frontends.text.syntax import Definition, Span, nearest
from densor.kernels import primitive
from densor.kernels.backends import dispatch
from densor.kernels.rewrites.fusion import Fused, fuse


class _Planned(NamedTuple):
    plan: Plan
    fused: Fused


@functools.lru_cache(maxsize=256)
def _plan(definition: Definition, signature: arguments.Signature) -> _Planned:
    plan = program.lower(definition, Scope(signature.types, dict(signature.sizes), sized=True), signature.dtypes)
    return _Planned(plan, fuse(plan))


@functools.cache
def _result_class(names: tuple[str, ...]) -> type:
    """One class for each list of names, so that results of different kernels have equal tree structures."""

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
    """The gathers of a plan, carried out of `jit` beside the extremes of their subscripts."""


def _run(definition: Definition, backend: str, checked: bool, *values: Any) -> tuple[Any, _Gathers, list]:
    signature = arguments.signature(definition, values)
    plan, fused = _plan(definition, signature)
    tensors = [value for p, value in zip(definition.parameters, values, strict=True) if p.type != "size"]
    pairs = zip(tensors, signature.dtypes, strict=True)
    slots = {n: jnp.asarray(tensor).astype(dtype) for n, (tensor, dtype) in enumerate(pairs)}
    for slot, comp in fused.steps.items():
        name = explain.step_name(definition, plan, slot)
        if slot in fused.residuals:
            slots[slot], correction = primitive.bind(comp, slots, backend, name, correction=True)
            # The correction is exp(-residual). A logsumexp that is not finite has no residual.
            slots[fused.residuals[slot]] = -jnp.log(jnp.where(correction > 0, correction, 1))
        else:
            (slots[slot],) = primitive.bind(comp, slots, backend, name)
    results = [slots[tensor.slot] for tensor in plan.results]
    for n, declared in enumerate(definition.results):
        if signature.half is not None and results[n].dtype == np.float32 and declared.type != "float32":
            results[n] = results[n].astype(signature.half)
    names = tuple(result.name for result in definition.results)
    checks = plan.checks if checked else []
    return (
        results[0] if len(results) == 1 else _named_results(names, results),
        _Gathers(check.gather for check in checks),
        [(slots[check.least], slots[check.greatest]) for check in checks],
    )


def _verify(gathers: _Gathers, extremes: Sequence[tuple[Array, Array]]) -> None:
    for gather, (least, greatest) in zip(gathers, extremes, strict=True):
        if jax_compat.is_traced(least):
            return
        low, high = map(int, jax.device_get((least, greatest)))  # reversed if no branch reached the access
        if low <= high and (low < 0 or high >= gather.extent):
            raise gather.error(low if low < 0 else high)


class Kernel:
    """A compiled program, made by `define`. Call it with arguments by position or by name.

    One result comes back bare, and several as a named tuple. A kernel is an ordinary JAX function: it
    works under `jit`, `grad`, `vmap` and the rest, and compiles once for each set of shapes and types.
    """

    def __init__(self, source: str, name: str | None = None, *, backend: str = "auto") -> None:
        if not isinstance(source, str):
            raise TypeError(f"`source` must be the program's text, as a str, not {type(source).__name__}.")
        if name is not None and not isinstance(name, str):
            raise TypeError(f"`name` must be a str or None, not {type(name).__name__}.")
        check_choice("backend", backend, dispatch.NAMES)
        self._definition = definition = _pick(source, name)
        program.check(definition)
        self.source, self.name, self.backend = source, definition.name, backend
        self.__name__ = definition.name
        self.__signature__ = arguments.python_signature(definition)
        self._checked, self._traced = self._jit(checked=True), self._jit(checked=False)

    def _jit(self, checked: bool) -> Any:
        run = functools.partial(_run, self._definition, self.backend, checked)
        run.__name__ = self.name  # type: ignore[attr-defined]
        return jax.jit(run, static_argnums=[n for n, p in enumerate(self._definition.parameters) if p.type == "size"])

    def _values(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        parameters = self._definition.parameters
        if kwargs or len(args) != len(parameters):
            args = arguments.in_order(self._definition, args, kwargs)
        return list(map(arguments.prepared, parameters, args))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        values = self._values(args, kwargs)
        run = self._traced if any(map(jax_compat.is_traced, values)) else self._checked
        results, gathers, extremes = run(*values)
        if gathers:
            _verify(gathers, extremes)
        return results

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """How a call with these arguments would run: ranges, shapes, back end, schedule and scratch memory.

        Nothing is computed, so an argument may be a `jax.ShapeDtypeStruct`. Pass `ir=True` to add the
        comprehensions and their LLVM IR, and `assembly=True` to add the machine code or the PTX.
        """
        taken = [parameter.name for parameter in self._definition.parameters][len(args) :]
        extras = {flag: bool(kwargs.pop(flag, False)) for flag in ("ir", "assembly") if flag not in taken}
        values = self._values(args, kwargs)
        signature = arguments.signature(self._definition, values)
        plan, fused = _plan(self._definition, signature)
        platform = explain.platform_of(values, self.backend)
        return explain.Report(self._definition, plan, fused, self.backend, platform, **extras).text(signature)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Kernel, backend=self.backend), (self.source, self.name)

    def __repr__(self) -> str:
        parameters = ", ".join(parameter.name for parameter in self._definition.parameters)
        return printing.one_line(
            self, f"{self.name}({parameters}) -> ({', '.join(r.name for r in self._definition.results)})"
        )


def _pick(source: str, name: str | None) -> Definition:
    definitions: dict[str, Definition] = {}
    for definition in parse(source):
        if definitions.setdefault(definition.name, definition) is not definition:
            raise definition.span.error(f"`{definition.name}` is defined twice.", "Rename one of them.")
    if not definitions:
        raise Span(source, 0, 1).error("the text holds no `def`.", "Write `def f(float(N) x) -> (y) { y(i) = x(i) }`.")
    if name is None and len(definitions) == 1:
        (name,) = definitions
    if name not in definitions:
        problem = "the text holds several definitions." if name is None else f"no definition is named `{name}`."
        fix = f"{nearest(name or '', definitions)}Pick one with `name=`: {', '.join(definitions):.200}."
        raise next(iter(definitions.values())).span.error(problem, fix)
    return definitions[name]


def define(source: str, name: str | None = None, *, backend: str = "auto") -> Kernel:
    """Compile index notation into a differentiable JAX function.

    `name` picks one `def` of several. `backend` is "cpu" for native vector code, "cuda" for kernels on an NVIDIA
    GPU, "xla" for tiled JAX operations on any device, or "auto", which chooses by the platform being compiled for:
    generated code on a CPU or an NVIDIA GPU, and "xla" on other devices and under `jax.export`.

    >>> matvec = define("def matvec(float(M, N) a, float(N) x) -> (y) { y(i) +=! a(i, j) * x(j) }")
    >>> matvec(np.eye(2), x=np.array([3.0, 4.0])).tolist()
    [3.0, 4.0]

    Raises:
        ProgramError: if the text is wrong in a way that needs no sizes to see.
    """
    return Kernel(source, name, backend=backend)
