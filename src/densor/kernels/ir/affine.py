"""Indices, which are loop variables, and affine combinations of them such as `2*i + k - 1`.

An index takes `extent` values. The *box* of some indices is the set of all the combinations of their values.

The coefficients are Python ints, so this arithmetic is exact and never overflows.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

UNKNOWN = -1  # An index has this extent while a front end is still inferring its range.
_INFINITY = 1 << 200  # This stands for an unknown bound. It is far beyond the range of every integer type.


class Index(NamedTuple):
    """A loop variable that runs over 0, 1, ..., extent - 1. The `id` tells apart indices that have the same name."""

    id: int
    extent: int
    name: str


def volume(indices: Iterable[Index]) -> int:
    """Return the number of points in the box of `indices`, which is the product of their extents."""
    return math.prod(index.extent for index in indices)


def axes_of(shape: Sequence[int], names: Sequence[str] = ()) -> list[Index]:
    """Return one index for each axis of an array of this shape. Its id is the number of that axis."""
    pairs = itertools.zip_longest(shape, names)
    return [Index(axis, extent, name or f"o{axis}") for axis, (extent, name) in enumerate(pairs)]


class Bounds(NamedTuple):
    """The least and the greatest value that an integer can have."""

    low: int
    high: int


@dataclass(frozen=True, slots=True)
class Affine:
    """The integer `const + sum(coefficient * index)`.

    `terms` holds the pairs `(index, coefficient)`, and has nothing to do with the term of a comprehension. The pairs
    are sorted and no coefficient is 0, so that equal combinations compare equal.
    """

    terms: tuple[tuple[Index, int], ...] = ()
    const: int = 0

    @staticmethod
    def of(value: Affine | Index | int) -> Affine:
        """Convert an index or an int to an `Affine`."""
        if isinstance(value, Affine):
            return value
        return Affine(((value, 1),)) if isinstance(value, Index) else Affine((), value)

    def __add__(self, other: Affine | Index | int) -> Affine:
        other = Affine.of(other)
        merged = dict(self.terms)
        for index, coefficient in other.terms:
            merged[index] = merged.get(index, 0) + coefficient
        return Affine(tuple(sorted((index, c) for index, c in merged.items() if c)), self.const + other.const)

    def __sub__(self, other: Affine | Index | int) -> Affine:
        return self + Affine.of(other) * -1

    def __neg__(self) -> Affine:
        return self * -1

    def __mul__(self, factor: int) -> Affine:
        if factor == 0:
            return Affine()
        return Affine(tuple((index, c * factor) for index, c in self.terms), self.const * factor)

    @property
    def indices(self) -> tuple[Index, ...]:
        return tuple(index for index, _ in self.terms)

    @property
    def plain(self) -> Index | None:
        """The index, if this combination is a single index with no scale and no offset, and otherwise None."""
        if len(self.terms) != 1 or self.const:
            return None
        ((index, coefficient),) = self.terms
        return index if coefficient == 1 else None

    def coefficient(self, index: Index) -> int:
        return next((c for other, c in self.terms if other == index), 0)

    def bounds(self) -> Bounds:
        """Return the least and the greatest value that this combination takes as its indices run over their box.

        If the extent of some index is `UNKNOWN`, the bounds are `-_INFINITY` and `_INFINITY`.
        """
        low = high = self.const
        for index, coefficient in self.terms:
            if index.extent == UNKNOWN:
                return Bounds(-_INFINITY, _INFINITY)
            reach = coefficient * max(index.extent - 1, 0)
            low, high = low + min(reach, 0), high + max(reach, 0)
        return Bounds(low, high)

    def substitute(self, values: Mapping[Index, Affine]) -> Affine:
        """Replace each index that is a key of `values` by its value there."""
        result = Affine(tuple((index, c) for index, c in self.terms if index not in values), self.const)
        for index, coefficient in self.terms:
            if index in values:
                result += values[index] * coefficient
        return result

    def __str__(self) -> str:
        scales = {1: "", -1: "-"}
        parts = [scales.get(c, f"{c}*") + index.name for index, c in self.terms]
        if self.const or not parts:
            parts.append(str(self.const))
        return " + ".join(parts).replace("+ -", "- ")
