"""The signature of `map_reduce`, such as "b i, b j, _ -> b i", and its match with the arguments of a call."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from densor._common.arguments import as_array
from densor._common.errors import ProgramError
from densor._common.printing import counted
from densor._common.pytrees import Partitioned, is_array, numbers_as_arrays, partition

Axes = tuple[str, ...]  # The names of an array's leading axes.


class Operand(NamedTuple):
    """An array with a point for each position along its leading `axes`. `name` is what messages call it."""

    name: str
    array: Any
    axes: Axes


class Signature(NamedTuple):
    """The names of the leading axes of each argument, and of the result."""

    text: str
    arguments: tuple[Axes, ...]
    result: Axes

    @property
    def reduced(self) -> Axes:
        """The indices that the result lacks, in order of appearance."""
        return tuple(dict.fromkeys(name for axes in self.arguments for name in axes if name not in self.result))


def parse(text: str) -> Signature:
    """Parse a signature, or raise a `ProgramError` that says what is wrong with it."""
    if not isinstance(text, str):
        raise TypeError(f'`signature` must be a str such as "i, j -> i", not {type(text).__name__}.')

    def refuse(problem: str) -> ProgramError:
        return ProgramError(f'The signature "{text}" {problem}')

    def axes(entry: str) -> Axes:
        names = tuple(entry.split())
        for name in names:
            if not name.isidentifier() or name == "_":
                raise refuse(f"has `{name}` where the name of an index should be. Separate names by spaces.")
            if names.count(name) > 1:
                raise refuse(f"repeats `{name}` in `{entry.strip()}`. Give each axis an index of its own.")
        return names

    if text.count("->") != 1:
        raise refuse('must have one `->`, as in "i, j -> i". To reduce to a scalar, write "i, j ->".')
    left, right = text.split("->")
    if not all(entry.strip() for entry in left.split(",")):
        raise refuse("has an empty entry. Write `_` for an argument that is passed whole.")
    signature = Signature(text, tuple(() if e.strip() == "_" else axes(e) for e in left.split(",")), axes(right))
    for name in signature.result:
        if not any(name in each for each in signature.arguments):
            raise refuse(f"has `{name}` in the result, but in no argument. Write several indices as `i j`, not `ij`.")
    return signature


class Call(NamedTuple):
    """The arguments of one call: their arrays, the rest of their pytrees, and the size of each index."""

    operands: list[Operand]
    parts: list[Partitioned]
    sizes: dict[str, int]

    def arguments(self, points: Sequence[Any]) -> list[Any]:
        """Return the arguments, with each array replaced by its entry in `points`."""
        rest = iter(points)
        return [part.static.fill([next(rest) for _ in part.leaves]) for part in self.parts]


def _as_operand(name: str, leaf: Any, axes: Axes) -> Operand:
    """Check one array. A 64-bit integer that JAX would silently wrap to 32 bits is refused."""
    array = leaf if isinstance(leaf, jax.Array) else as_array(name, leaf)
    if array.ndim < len(axes):
        hint = "If it is a list of numbers, make it an array. " if isinstance(leaf, numbers.Number) else ""
        raise ProgramError(
            f"{name} has shape {array.shape}, but the signature gives it the leading axes `{' '.join(axes)}`. "
            f"{hint}To pass an argument whole, write `_` for it."
        )
    narrowed = jax.dtypes.canonicalize_dtype(array.dtype) if isinstance(array, np.ndarray) else array.dtype
    if narrowed != array.dtype and narrowed.kind in "iu" and (array.astype(narrowed) != array).any():
        raise ProgramError(f"{name} holds integers that do not fit in {narrowed}. Turn on JAX's 64-bit mode.")
    return Operand(name, array, axes)


def match(signature: Signature, args: Sequence[object], names: Sequence[str]) -> Call:
    """Check `args` against the signature. `names` has what to call each argument in a message."""
    if len(args) != len(signature.arguments):
        raise ProgramError(
            f'The signature "{signature.text}" has {counted(len(signature.arguments), "argument")}, but the kernel was '
            f"called with {len(args)}."
        )
    call = Call([], [], {})
    first_seen: dict[str, tuple[str, int]] = {}
    for argument, axes, name in zip(args, signature.arguments, names, strict=True):

        def is_data(leaf: object, is_split: bool = bool(axes)) -> bool:
            return is_array(leaf) or hasattr(leaf, "__array__") or (is_split and isinstance(leaf, numbers.Number))

        # A Python float becomes an array, so that a new value does not compile the kernel again.
        part = partition(argument if axes else numbers_as_arrays(argument), is_data)
        if axes and not part.leaves:
            raise ProgramError(f"`{name}` holds no array, but the signature gives it the axes `{' '.join(axes)}`.")
        call.parts.append(part)
        for leaf_name, leaf in zip(part.names(name), part.leaves, strict=True):
            call.operands.append(operand := _as_operand(f"`{leaf_name}`", leaf, axes))
            for axis, (index, size) in enumerate(zip(axes, operand.array.shape, strict=False)):
                other, other_axis = first_seen.setdefault(index, (operand.name, axis))
                if call.sizes.setdefault(index, size) != size:
                    raise ProgramError(
                        f"Index `{index}` has size {call.sizes[index]} in {other} (axis {other_axis}), but {size} in "
                        f'{operand.name} (axis {axis}). Check the order of the arguments against "{signature.text}".'
                    )
    return call
