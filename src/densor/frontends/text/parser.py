"""From text to a syntax tree, with readable syntax errors."""

import collections
import functools
import itertools
import re
import unicodedata
from collections.abc import Iterator
from importlib import resources
from typing import Any

import lark
from lark import Token

from densor._common.errors import ProgramError
from densor.frontends.text.syntax import Clause, Declaration, Definition, Expr, Span, Statement

MAX_BYTES = 1 << 20
MAX_NESTING = 200

_LOOK_ALIKES = {
    **dict.fromkeys("−–—‐‑‒", "-"), **dict.fromkeys("×·⋅∗∙", "*"), **dict.fromkeys("÷∕⁄", "/"),
    "≤": "<=", "≥": ">=", "≠": "!=", "→": "->", "∞": "inf", "¬": "!", "∧": "&&", "∨": "||", "∈": "in",
}  # fmt: skip
# What people bring from other languages, by the text at the error.
_HABITS = {
    "[": "Subscripts go in round parentheses: `a(i, j)`.",
    **dict.fromkeys(("^", "**", "²", "³"), "Write a power as `pow(a, b)`."),
    "//": "`/` on integers already rounds down, and a comment starts with `#`.",
    "-=": "Write `+= -(...)`.",
    "/=": "Write `*= 1 / (...)`.",
    "=<": "Write `<=`.",
    "..": "Write a range as `k in 0:N`.",
    ".pi": "Write `pi`, and end the statement with `where pi = 3.141592653589793`.",
    "p.": "Builtins need no module: write `exp(x)`.",  # after np or jnp
    "if ": "Write `c ? a : b`.",
    "where(": "Write `c ? a : b`.",
    "&": "Write `&&`.",
    "|": "Write `||`.",
    "and ": "Write `&&`.",
    "or ": "Write `||`.",
}
_EXPECTED = {
    "NAME": "a name", "NUMBER": "a number", "REDUCE": "a reduction such as `+=!`", "$END": "the end",
    **dict.fromkeys(("COMPARE", "SCALE", "PLUS", "OR", "AND", "QUESTION"), "an operator"),
}  # fmt: skip
_NO_ASSIGNMENT = (
    "Expected `=` or a reduction such as `+=!` or `max=!`, with no space inside. "
    "If no new statement starts here, an operator is missing earlier."
)
_SUBSCRIPT_DIGITS = "₀₁₂₃₄₅₆₇₈₉"
_KEYWORDS = ("def", "where", "in", "exists")
# Coarser tokens than the grammar's, and far quicker to find: comments, words and operators.
_ROUGH_TOKEN = re.compile(r"#.*|(?:[^\s\ufeff\x00-\x7f]|[\w.])+|<=>|=!|!=|[-!()?:,;+*/%<=>&|{}]")
_ROUGH_OPERATORS = frozenset([*"-!()?:,;+*/%<=>&|{}", "<=>", "=!", "!="])
_REDUCTIONS = {"+": "sum", "*": "prod"}


@functools.cache
def _grammar() -> lark.Lark:
    text = resources.files(__package__).joinpath("grammar.lark").read_text(encoding="utf-8")
    return lark.Lark(text, parser="lalr", lexer="basic")


def normalized(name: str) -> str:
    """`name` as Python would read it, so that keyword arguments and attributes match."""
    return unicodedata.normalize("NFKC", name)


def _span(source: str, token: Token) -> Span:
    return Span(source, token.start_pos or 0, token.end_pos or 0)


def _too_deep(span: Span) -> ProgramError:
    return span.error(f"this is nested over {MAX_NESTING} deep.", "Name its parts with `where t = ...`.")


def _check_nesting(source: str) -> None:
    """Refuse text that is nested too deep, before the parser spends seconds and a gigabyte on building its tree.

    One pass counts the parentheses around each token, and the calls, prefix operators and `?:` that enclose it. It
    cannot know that an operand will turn out to be the condition of a later `?`, so it may count too few, but never too
    many. `_Builder` makes the exact count.
    """
    groups: list[tuple[int, list[str]]] = []  # `outer` and `branches` as they were before each open parenthesis
    outer = 0  # the depth of the innermost open parenthesis
    branches: list[str] = []  # for each `?:` that is open within it, which of its two signs came last
    prefixes, after_operand = 0, False
    for number, token in enumerate(_ROUGH_TOKEN.findall(source)):
        if token not in _ROUGH_OPERATORS:
            if token[0] == "#":
                continue
            if after_operand:  # Two operands in a row: a new statement or clause starts.
                branches, prefixes = [], 0
            after_operand = token not in _KEYWORDS
        elif token in ("-", "!") and not after_operand:
            prefixes += 1
        elif token == "(":
            groups.append((outer, branches))
            outer += len(branches) + prefixes + after_operand
            branches, prefixes, after_operand = [], 0, False
        else:
            prefixes, after_operand = 0, token == ")"
            if token == "?":
                branches.append("?")
            elif token == ":":
                while branches and branches[-1] == ":":
                    branches.pop()
                if branches:  # Otherwise this is the colon of a range.
                    branches[-1] = ":"
            elif token in (",", ";", "}", "<=>"):
                branches = []
            elif token == ")" and groups:
                outer, branches = groups.pop()
        # A call counts only once it has an argument.
        if len(groups) > MAX_NESTING or (outer + len(branches) + prefixes > MAX_NESTING and token != "("):
            found = next(itertools.islice(_ROUGH_TOKEN.finditer(source), number, None))
            raise _too_deep(Span(source, *found.span()))


class _Builder(lark.visitors.Transformer_NonRecursive):
    """One method for each rule of the grammar."""

    def __init__(self, source: str) -> None:
        super().__init__()
        self.source = source

    def _node(self, kind: str, token: Token, *args: Expr) -> Expr:
        # A long sum is deep as a tree, but nobody would call it nested.
        depth = max((arg.depth + (kind != "binary") for arg in args), default=0)
        if depth > MAX_NESTING:
            raise _too_deep(_span(self.source, token))
        return Expr(kind, normalized(str(token)), _span(self.source, token), args, depth)

    def _leaf(self, token: Token) -> Expr:
        return self._node(token.type.lower(), token)

    start = parameters = results = statements = clauses = hint = staticmethod(tuple)

    def definition(self, parts: list[Any]) -> Definition:
        name = self._leaf(parts[0])
        return Definition(name.text, parts[1], parts[2], parts[3], name.span)

    def typed(self, parts: list[Any]) -> Declaration:
        name = self._leaf(parts[2])
        return Declaration(name.text, str(parts[0]), parts[1], name.span._replace(start=parts[0].start_pos))

    def untyped(self, parts: list[Token]) -> Declaration:
        name = self._leaf(parts[0])
        return Declaration(name.text, None, None, name.span)

    def dimensions(self, parts: list[Token]) -> tuple[Expr, ...]:
        return tuple(map(self._leaf, parts))

    def statement(self, parts: list[Any]) -> Statement:
        target, operator, value, _hint, clauses = parts
        op = operator.rstrip("=!")
        resets = not op or operator.endswith("!")
        return Statement(target, _REDUCTIONS.get(op, op) or None, resets, self._leaf(operator), value, clauses)

    def range(self, parts: list[Any]) -> Clause:
        return Clause("range", self._leaf(parts[0]), tuple(parts[1:]))

    def let(self, parts: list[Any]) -> Clause:
        return Clause("let", self._leaf(parts[0]), (parts[2],))

    def exists(self, parts: list[Expr]) -> Clause:
        return Clause("exists", None, tuple(parts))

    def ternary(self, parts: list[Any]) -> Expr:
        return self._node("ternary", parts[1], parts[0], *parts[2:])

    def binary(self, parts: list[Any]) -> Expr:
        return self._node("binary", parts[1], parts[0], parts[2])

    def unary(self, parts: list[Any]) -> Expr:
        return self._node("unary", *parts)

    def call(self, parts: list[Any]) -> Expr:
        return self._node("call", *parts)

    def name(self, parts: list[Token]) -> Expr:
        return self._leaf(parts[0])

    number = name


def _check_name(source: str, token: Token, before: Token) -> None:
    start = token.start_pos or 0
    for n, char in enumerate("" if token.isascii() and token.isidentifier() else token):
        allowed = ("a" + char).isidentifier() or char in _SUBSCRIPT_DIGITS if n else char.isidentifier()
        if not allowed or char in _LOOK_ALIKES or not char.isprintable():
            raise _bad_character(source, start + n)
    if before.type == "NUMBER" and before.end_pos == start:
        raise _span(source, token).error(
            f"syntax error: `{token[:40]}` is joined to a number.", "Numbers take no suffix. To multiply, write `*`."
        )


def _tokens(source: str) -> Iterator[Token]:
    """The tokens, less trailing commas. They are read as they are needed, so an error ends the reading."""
    tokens, depth = _grammar().lex(source), 0
    before, upcoming = Token("$START", ""), collections.deque(itertools.islice(tokens, 2))
    while upcoming:
        upcoming.extend(itertools.islice(tokens, 1))
        token = upcoming.popleft()
        depth += (token == "(") - (token == ")")
        if token.type == "NAME":
            _check_name(source, token, before)
        follows_item, before = before not in ("", "("), token
        if token == "," and follows_item:
            ahead = [other.type for other in upcoming] + ["$END"]
            next_statement = depth == 0 and ahead[:2] in (["NAME", "LPAR"], ["NAME", "REDUCE"])
            if next_statement or ahead[0] in ("RPAR", "RBRACE", "SEMICOLON"):
                continue
        yield token


def _habit(source: str, position: int) -> str:
    around = (position, max(position - 1, 0))
    return next((fix for at in around for text, fix in _HABITS.items() if source.startswith(text, at)), "")


def _bad_character(source: str, position: int) -> ProgramError:
    char, span = source[position], Span(source, position, position + 1)
    if char.isascii() and char.isprintable():
        return span.error(f"`{char}` is not part of the language.", _habit(source, position) or "Remove it.")
    plain = _LOOK_ALIKES.get(char) or unicodedata.normalize("NFKC", char)
    fix = f"It looks like `{plain}`: type that instead." if plain != char else "Remove it."
    shown = f"`{char}`" if char.isprintable() else "this invisible character"
    return span.error(
        f"{shown} (U+{ord(char):04X} {unicodedata.name(char, 'unnamed')}) is not part of the language.",
        _habit(source, position) or fix,
    )


def _bad_token(source: str, error: lark.UnexpectedToken) -> ProgramError:
    token, span = error.token, _span(source, error.token)
    found = "the text ends here" if token.type == "$END" else f"`{token[:40]}` is unexpected here"
    spelling = {terminal.name: f"`{terminal.pattern.value}`" for terminal in _grammar().terminals} | _EXPECTED
    expected = sorted({spelling[name] for name in error.expected})
    if "NUMBER" in error.expected and "MINUS" in error.expected:
        expected = ["an expression"]
    before = source[: span.start].rstrip()
    word = next((len(before) - len(word) for word in ("and", "or") if before.endswith(" " + word)), span.start)
    advice = _NO_ASSIGNMENT if "REDUCE" in error.expected else f"Expected {' or '.join(expected)}."
    fix = _habit(source, span.start) or _habit(source, word) or advice
    return span.error(f"syntax error: {found}.", fix)


def parse(source: str) -> tuple[Definition, ...]:
    """The definitions in `source`."""
    if len(source) > MAX_BYTES or len(source.encode(errors="replace")) > MAX_BYTES:
        raise Span(source, 0, 1).error(
            f"the text has {len(source):,} characters, and is over the limit of 1 MB.", "Split it into several kernels."
        )
    source = source.replace("\r\n", "\n").replace("\r", "\n")
    _check_nesting(source)
    parser = _grammar().parse_interactive("")
    try:
        last = None
        for last in _tokens(source):
            parser.feed_token(last)
        return _Builder(source).transform(parser.feed_eof(last))
    except lark.UnexpectedCharacters as error:
        raise _bad_character(source, error.pos_in_stream or 0) from None
    except lark.UnexpectedToken as error:
        raise _bad_token(source, error) from None
    except lark.exceptions.VisitError as error:
        raise error.orig_exc from None
