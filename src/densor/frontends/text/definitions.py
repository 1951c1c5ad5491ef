"""The lowering of a whole definition: its declarations are checked, and its statements are lowered in order.

A *size* is a named integer of the definition: a `size` parameter, or a dimension such as the `N` of `float(N) x`.

To report mistakes before any call, `define` lowers the definition once with placeholder sizes, and skips the checks
that depend on the real sizes. So there is no separate type checker that must be kept consistent with the lowering.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from densor.frontends.text.elaborate import number
from densor.frontends.text.scope import LITERALS, Scope
from densor.frontends.text.statements import Declared, LoweredStatement, Lowering
from densor.frontends.text.syntax import Declaration, Definition, Expr, did_you_mean
from densor.frontends.text.types import Types
from densor.kernels.ir.affine import Affine
from densor.kernels.ir.program import Program


def dimension(node: Expr, sizes: Mapping[str, int]) -> int | None:
    """Return the value of a dimension in a declared type, or None if it names a size that is not in `sizes`."""
    if node.kind == "name":
        return sizes.get(node.text)
    value = number(node)
    if not isinstance(value, Affine):
        raise node.span.error("a dimension must be a whole number or a name.", "Remove the fraction or exponent.")
    return value.const


def tensor_parameters(definition: Definition) -> list[Declaration]:
    return [parameter for parameter in definition.parameters if parameter.type != "size"]


def _declared(result: Declaration, scope: Scope) -> Declared | None:
    """Return the element type and dimensions that `result` is declared with, or None if it has only a name."""
    if result.type is None:
        return None
    dims = tuple(dimension(node, scope.sizes) for node in result.dims or ())
    return Declared(scope.types.named(result.type, result.span), dims)


def lower(definition: Definition, scope: Scope, dtypes: Sequence[np.dtype]) -> tuple[Program, list[LoweredStatement]]:
    """Lower `definition` for tensor parameters of types `dtypes`. `scope` gives the sizes, and receives the tensors."""
    program = Program(definition.name)
    for parameter, dtype in zip(tensor_parameters(definition), dtypes, strict=True):
        # Every dimension of a parameter is known here, so `dimension` does not return None.
        shape = tuple(dimension(node, scope.sizes) or 0 for node in parameter.dims or ())
        scope.tensors[parameter.name] = program.add_input(parameter.name, shape, dtype)
    for item in (*definition.parameters, *definition.results):
        scope.declared_sizes[item.name] = tuple(node.text for node in item.dims or ())
    declared = {result.name: _declared(result, scope) for result in definition.results}
    statements = [Lowering(s, scope, program, declared.get(s.target.text)).run() for s in definition.statements]
    program.outputs += [scope.tensors[result.name] for result in definition.results]
    return program, statements


def _size_names(definition: Definition) -> list[str]:
    """Return the names of all the sizes: the `size` parameters, and the names among the parameters' dimensions."""
    names = [parameter.name for parameter in definition.parameters if parameter.type == "size"]
    dims = [node for parameter in definition.parameters for node in parameter.dims or ()]
    return list(dict.fromkeys(names + [node.text for node in dims if node.kind == "name"]))


def _check_declarations(definition: Definition, sizes: Mapping[str, int]) -> None:
    """Raise if a parameter or a result reuses a name, or if a `size` has dimensions."""
    seen: set[str] = set()
    for item in (*definition.parameters, *definition.results):
        if item.name in seen or item.name in LITERALS or (item.name in sizes and item.type != "size"):
            raise item.span.error(
                f"the name `{item.name}` is already taken.",
                "Each parameter, size and result needs a name of its own.",
            )
        if item.type == "size" and item.dims:
            raise item.span.error("a `size` is one number, and has no dimensions.", f"Write `size {item.name}`.")
        seen.add(item.name)


def _check_targets(definition: Definition, sizes: Mapping[str, int]) -> None:
    """Raise if a statement writes to a parameter, a size, `inf` or `nan`, or if a result is never written."""
    read_only = {parameter.name: "a parameter" for parameter in definition.parameters}
    read_only |= dict.fromkeys(sizes, "a size") | dict.fromkeys(LITERALS, "a literal")
    # A dict keeps the last value for a key, so going backwards makes an error point at the first write to a name.
    targets = {statement.target.text: statement.target for statement in reversed(definition.statements)}
    for name in (name for name in reversed(targets) if name in read_only):
        raise targets[name].span.error(
            f"`{name}` is {read_only[name]}, and cannot be written.", "Give the new value a name of its own."
        )
    for result in definition.results:
        if result.name not in targets:
            raise result.span.error(
                f"the result `{result.name}` is never defined.",
                did_you_mean(result.name, targets) + "Each result must be the target of a statement.",
            )


def check(definition: Definition) -> None:
    """Raise a `ProgramError` for a mistake in `definition` that does not depend on the arguments of a call."""
    # The placeholder sizes are distinct and unevenly spaced, so that the coefficient in a subscript such as
    # `(N - M) * i` is not 0 by accident. `i` would then vanish from the subscript, from which its range must be
    # inferred.
    sizes = {name: 1009 + 37 * n * n + n for n, name in enumerate(_size_names(definition))}
    _check_declarations(definition, sizes)
    _check_targets(definition, sizes)
    types = Types()
    dtypes = [types.named(item.type or "", item.span) for item in tensor_parameters(definition)]
    lower(definition, Scope(types, sizes, has_real_sizes=False), dtypes)
