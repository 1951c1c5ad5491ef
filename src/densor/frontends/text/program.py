"""A whole definition: its declarations checked, and its statements lowered in order."""

from collections.abc import Mapping, Sequence

import numpy as np

from densor.frontends.text.elaborate import number
from densor.frontends.text.plan import Plan
from densor.frontends.text.scope import LITERALS, Scope, Tensor
from densor.frontends.text.statements import Declared, lower_statement
from densor.frontends.text.syntax import Declaration, Definition, Expr, nearest
from densor.frontends.text.types import Types
from densor.kernels.ir.affine import Affine


def dimension(node: Expr, sizes: Mapping[str, int]) -> int | None:
    """The value of a dimension in a type, or None for a size that is not in `sizes`."""
    if node.kind == "name":
        return sizes.get(node.text)
    value = number(node)
    if not isinstance(value, Affine):
        raise node.span.error("a dimension must be a whole number or a name.", "Remove the fraction or exponent.")
    return value.const


def tensor_parameters(definition: Definition) -> list[Declaration]:
    return [parameter for parameter in definition.parameters if parameter.type != "size"]


def _declared(result: Declaration, scope: Scope) -> Declared | None:
    if result.type is None:
        return None
    dims = tuple(dimension(node, scope.sizes) for node in result.dims or ())
    return Declared(scope.types.named(result.type, result.span), dims)


def lower(definition: Definition, scope: Scope, dtypes: Sequence[np.dtype]) -> Plan:
    """The plan for tensor parameters of the given `dtypes`. `scope` holds the sizes, and gains the tensors."""
    plan = Plan([])
    for slot, (parameter, dtype) in enumerate(zip(tensor_parameters(definition), dtypes, strict=True)):
        shape = tuple(dimension(node, scope.sizes) or 0 for node in parameter.dims or ())
        plan.tensors.append(Tensor(parameter.name, slot, shape, dtype))
        scope.tensors[parameter.name] = plan.tensors[-1]
        scope.declared_sizes[parameter.name] = tuple(node.text for node in parameter.dims or ())
    declared = {result.name: _declared(result, scope) for result in definition.results}
    scope.declared_sizes |= {
        result.name: tuple(node.text for node in result.dims or ()) for result in definition.results
    }
    for statement in definition.statements:
        lower_statement(statement, scope, plan, declared.get(statement.target.text))
    plan.results += [scope.tensors[result.name] for result in definition.results]
    return plan


def _size_names(definition: Definition) -> list[str]:
    names = [parameter.name for parameter in definition.parameters if parameter.type == "size"]
    dims = [node for parameter in definition.parameters for node in parameter.dims or ()]
    return list(dict.fromkeys(names + [node.text for node in dims if node.kind == "name"]))


def _check_declarations(definition: Definition, sizes: Mapping[str, int]) -> None:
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
    fixed = {*(parameter.name for parameter in definition.parameters), *sizes, *LITERALS}
    targets = {statement.target.text: statement.target for statement in reversed(definition.statements)}
    for name in (name for name in reversed(targets) if name in fixed):
        what = "a literal" if name in LITERALS else "a size" if name in sizes else "a parameter"
        raise targets[name].span.error(
            f"`{name}` is {what}, and cannot be written.", "Give the new value a name of its own."
        )
    for result in definition.results:
        if result.name not in targets:
            raise result.span.error(
                f"the result `{result.name}` is never defined.",
                nearest(result.name, targets) + "Each result must be the target of a statement.",
            )


def check(definition: Definition) -> None:
    """Raise every refusal that needs no sizes, by lowering with stand-ins for them."""
    # Unrelated values, so that no coefficient such as N - M vanishes.
    sizes = {name: 1009 + 37 * n * n + n for n, name in enumerate(_size_names(definition))}
    _check_declarations(definition, sizes)
    _check_targets(definition, sizes)
    types = Types()
    dtypes = [types.named(item.type or "", item.span) for item in tensor_parameters(definition)]
    lower(definition, Scope(types, sizes, sized=False), dtypes)
