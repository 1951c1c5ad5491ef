"""Indices, and exact integer combinations of them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

UNKNOWN = -1  # the extent of an index whose range is still being inferred
FAR = 1 << 200  # beyond every bound that matters


class Index(NamedTuple):
    """A variable that runs over 0, 1, ..., extent - 1."""

    id: int
    extent: int
    name: str


def volume(indices: Iterable[Index]) -> int:
    """The number of points in the box that `indices` span."""
    return math.prod(index.extent for index in indices)


@dataclass(frozen=True, slots=True)
class Affine:
    """`const + sum(coefficient * index)`, with sorted terms and no zero coefficient."""

    terms: tuple[tuple[Index, int], ...] = ()
    const: int = 0

    @staticmethod
    def of(value: Affine | Index | int) -> Affine:
        if isinstance(value, Affine):
            return value
        return Affine(((value, 1),)) if isinstance(value, Index) else Affine((), value)

    def __add__(self, other: Affine | Index | int) -> Affine:
        other = Affine.of(other)
        merged = dict(self.terms)
        for index, coefficient in other.terms:
            merged[index] = merged.get(index, 0) + coefficient
        return Affine(tuple(sorted(term for term in merged.items() if term[1])), self.const + other.const)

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
        """The index, if this is nothing but one."""
        if len(self.terms) == 1 and self.terms[0][1] == 1 and self.const == 0:
            return self.terms[0][0]
        return None

    def coefficient(self, index: Index) -> int:
        return next((c for other, c in self.terms if other == index), 0)

    def bounds(self) -> tuple[int, int]:
        """The least and the greatest value over the box."""
        low = high = self.const
        for index, coefficient in self.terms:
            if index.extent == UNKNOWN:
                return -FAR, FAR
            reach = coefficient * max(index.extent - 1, 0)
            low, high = low + min(reach, 0), high + max(reach, 0)
        return low, high

    def substitute(self, values: Mapping[Index, Affine]) -> Affine:
        result = Affine(tuple(term for term in self.terms if term[0] not in values), self.const)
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
