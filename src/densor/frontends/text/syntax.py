"""The syntax tree, the source locations that errors point at, and the suggestions that errors make."""

from __future__ import annotations

import difflib
import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from densor._common.errors import ProgramError

_CONTEXT = 60  # An error quotes at most twice this many characters on each side of its first caret.
# Constants that other languages have, keyed by their names in lower case. They serve only for advice in errors, and are
# not built in. If `e` were built in, a kernel that forgot to declare its own parameter `e` would silently compute with
# 2.718.
_CONSTANTS = {
    **dict.fromkeys(("pi", "π", "m_pi"), math.pi), **dict.fromkeys(("e", "m_e"), math.e),
    **dict.fromkeys(("tau", "τ"), math.tau), "euler_gamma": 0.5772156649015329,
    "m_pi_2": math.pi / 2, "m_pi_4": math.pi / 4, "m_1_pi": 1 / math.pi, "m_2_pi": 2 / math.pi,
    "m_2_sqrtpi": 2 / math.sqrt(math.pi), "m_sqrt2": math.sqrt(2), "m_sqrt1_2": math.sqrt(0.5),
    "m_ln2": math.log(2), "m_ln10": math.log(10), "m_log2e": math.log2(math.e), "m_log10e": math.log10(math.e),
    "flt_max": 3.4028234663852886e38, "flt_min": 2.0**-126, "flt_epsilon": 2.0**-23,
    "dbl_max": sys.float_info.max, "dbl_min": sys.float_info.min, "dbl_epsilon": sys.float_info.epsilon,
}  # fmt: skip
# Other languages' names for values that this language does have, each with its spelling here.
_SPELLINGS = {
    **dict.fromkeys(("inf", "infinity", "infty", "huge_val"), "inf"),
    "nan": "nan", "true": "bool(1)", "false": "bool(0)",
}  # fmt: skip


class Span(NamedTuple):
    """The characters `source[start:end]` of a kernel's source text."""

    source: str
    start: int
    end: int

    @property
    def line(self) -> int:
        """The number of the line on which the span starts, counted from 1."""
        return self.source.count("\n", 0, self.start) + 1

    def show(self, message: str, fix: str = "") -> str:
        """Return `message`, then the source line with carets under this span, and then the advice `fix`."""
        first = self.source.rfind("\n", 0, self.start) + 1
        before = self.source[first : self.start].replace("\t", " ").lstrip(" \ufeff")
        after = self.source[self.start : self.start + 2 * _CONTEXT].partition("\n")[0].replace("\t", " ")
        if len(before) > 2 * _CONTEXT:
            before = "..." + before[-_CONTEXT:]
        carets = " " * len(before) + "^" * max(1, min(self.end - self.start, len(after)))
        lines = [f"line {self.line}: {message}", f"    {before}{after}".rstrip(), f"    {carets}", fix]
        return "\n".join(lines).rstrip()

    def error(self, message: str, fix: str = "") -> ProgramError:
        return ProgramError(self.show(message, fix))


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the known name most like `name`, or an empty string if none is close."""
    folded = {other.lower(): other for other in known}
    matches = difflib.get_close_matches(name[:100].lower(), folded, n=1, cutoff=0.5)
    return f"Did you mean `{folded[matches[0]]}`? " if matches else ""


def advice_on_constant(name: str) -> str:
    """Return what to write in place of `name` if it is a constant in another language, or else an empty string."""
    if spelling := _SPELLINGS.get(name.lower()):
        return f"Write `{spelling}`."
    if value := _CONSTANTS.get(name.lower()):
        return f"For the constant, end the statement with `where {name} = {value!r}`. Or declare `float {name}`."
    return ""


@dataclass(frozen=True, eq=False)
class Expr:
    """An expression as it is written. Two occurrences of the same text are different objects.

    `kind` is number, name, call, unary, binary or ternary. `text` is the main token: the number, the name or the
    operator, which is `?` for a ternary. `span` covers only that token, and `args` are the subexpressions. A tensor
    with subscripts, such as `x(i)`, is parsed as a call.
    """

    kind: str
    text: str
    span: Span = field(repr=False)
    args: tuple[Expr, ...] = field(default=(), repr=False)
    # The height of the tree under this node, in which binary operators do not count: 0 for `x`, and 2 for `-f(x + y)`.
    # The parser keeps it only to enforce its limit on nesting.
    depth: int = 0


class Declaration(NamedTuple):
    """A parameter or a result, such as `float(N, 3) x`, whose `dims` are `N` and `3`.

    For a result that is declared by name alone, `type` and `dims` are None.
    """

    name: str
    type: str | None
    dims: tuple[Expr, ...] | None
    span: Span


class Clause(NamedTuple):
    """An item of a `where` list. `kind` is one of the following.

    - "range" is `name in start:stop`, and `args` holds the two bounds.
    - "let" is `name = expression`, which names a subexpression, and `args` holds the expression.
    - "exists" is `exists expression`. The expression is never evaluated, but its reads take part in range inference:
      `exists x(i)` keeps `i` within the length of `x`. The item has no name, and `args` holds the expression.
    """

    kind: str
    name: Expr | None
    args: tuple[Expr, ...]


class Statement(NamedTuple):
    """The statement `target operator value where clauses`.

    `operator` is the token as written, such as `+=!`. `op` is the IR's name for its reduction, such as "sum", or None
    for a plain `=`.

    `resets` is true for `=` and for a reduction with `!`, which discard the old values in the part of the target that
    the statement covers. For a scatter such as `h(ix(i)) +=! 1`, that part is every element that the subscripts could
    reach whatever `ix` holds, which here is all of `h`. `resets` is false for a reduction without `!`, which
    accumulates into the old values.
    """

    target: Expr
    op: str | None
    resets: bool
    operator: Expr
    value: Expr
    clauses: tuple[Clause, ...]
    logit: Expr | None = None  # for `softmax=! (logit, value)`, the first of the pair


@dataclass(frozen=True, eq=False)
class Definition:
    """One `def` of the source text. It compares and hashes by identity, so it is a cheap cache key."""

    name: str
    parameters: tuple[Declaration, ...]
    results: tuple[Declaration, ...]
    statements: tuple[Statement, ...]
    span: Span = field(repr=False)
