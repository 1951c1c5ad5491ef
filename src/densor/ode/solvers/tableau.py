"""Butcher tableaus, which hold the coefficients of Runge-Kutta methods and check them when they are made."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

Rows = Sequence[Sequence[float]]


def square(rows: Rows, diagonal: float = 0) -> np.ndarray:
    """Return the full Butcher matrix: a row of zeros, then each of `rows` followed by the entry `diagonal`."""
    matrix = np.zeros((len(rows) + 1, len(rows) + 1))
    for n, row in enumerate(rows, 1):
        matrix[n, : n + 1] = *row, diagonal
    return matrix


def order_conditions(a: np.ndarray) -> list[tuple[int, np.ndarray, float]]:
    """Return the order conditions of the matrix `a`, one for each rooted tree up to order 4.

    Each condition is a triple: its order, a vector v and a number x. The weights b meet the condition if b . v = x.
    """
    c = a.sum(1)
    return [
        (1, c**0, 1), (2, c, 1 / 2), (3, c**2, 1 / 3), (3, a @ c, 1 / 6),
        (4, c**3, 1 / 4), (4, c * (a @ c), 1 / 8), (4, a @ c**2, 1 / 12), (4, a @ a @ c, 1 / 24),
    ]  # fmt: skip


def _numbers(name: str, values: Sequence[float], length: int) -> tuple[float, ...]:
    numbers = np.asarray(values, float)
    if numbers.shape != (length,) or not np.isfinite(numbers).all():
        raise ValueError(f"`{name}` must be {length} finite numbers, not {values!r:.80}.")
    return tuple(numbers.tolist())


@dataclass(frozen=True)
class Tableau:
    """An explicit Runge-Kutta method of s stages, for `RungeKutta`.

    Attributes:
        a: s - 1 rows below the diagonal, of lengths 1, 2, ..., or the whole s x s matrix.
        b: the weights of the step.
        order: the order of the step. Its conditions are checked, up to order 4.
        b_embedded: the weights of a step of order `order - 1`, which serves to estimate the error. Without them, steps
            must be constant.
        c: the times of the stages, as fractions of the step. They are optional, and only checked: the method uses the
            row sums of `a`.
        dense: the interpolant, as rows of s numbers. At a fraction x of the step, the stages have the weights
            sum(dense[k] * x^(k + 1)) in place of `b`. By default, the interpolant is the cubic through both ends and
            their slopes.
    """

    a: Rows
    b: Sequence[float]
    order: int
    b_embedded: Sequence[float] | None = None
    c: Sequence[float] | None = None
    dense: Rows | None = None

    def __post_init__(self) -> None:
        stages = len(self.b)
        if not isinstance(self.order, int) or self.order < 1:
            raise ValueError(f"`order` must be a positive int, not {self.order!r}.")
        if len(self.a) not in (stages - 1, stages):
            raise ValueError(f"`a` must have {stages - 1} rows, since `b` has {stages} weights; it has {len(self.a)}.")
        all_rows = [[], *self.a] if len(self.a) < stages else self.a
        if any(np.any(row[n:]) for n, row in enumerate(all_rows)):
            raise ValueError("`a` must be 0 on and above its diagonal: only explicit methods can be given.")
        # The coefficients become tuples of floats, so that the tableau can be hashed.
        vars(self)["a"] = tuple(_numbers(f"a[{n}]", row[:n], n) for n, row in enumerate(all_rows) if n)
        if self.dense is not None:
            vars(self)["dense"] = tuple(_numbers("dense[k]", row, stages) for row in self.dense)
        for name in ("b", "b_embedded", "c"):
            if getattr(self, name) is not None:
                vars(self)[name] = _numbers(name, getattr(self, name), stages)
        self._check_sums()

    def _check_sums(self) -> None:
        a = square(self.a)
        if self.c is not None and not np.allclose(self.c, a.sum(1), atol=1e-9):
            raise ValueError(f"`c` must be the sums of the rows of `a`, {a.sum(1).tolist()}, not {self.c}.")
        if self.dense is not None and not np.allclose(np.sum(self.dense, 0), self.b, atol=1e-9):
            raise ValueError("The rows of `dense` must add up to `b`, so that the interpolant ends at the step's end.")
        if self.b_embedded == self.b:
            raise ValueError("`b_embedded` equals `b`, so it would estimate every error as 0.")
        for name, weights, claimed in (("b", self.b, self.order), ("b_embedded", self.b_embedded, self.order - 1)):
            for order, vector, value in order_conditions(a) if weights else ():
                if order <= claimed and abs(vector @ weights - value) > 1e-9:
                    raise ValueError(
                        f"`{name}` should have order {claimed}, but fails a condition of order {order}: "
                        f"it gives {vector @ weights:.10g} where {value:.10g} is needed."
                    )
