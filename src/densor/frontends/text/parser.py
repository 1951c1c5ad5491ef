"""The parser, which turns text into a syntax tree, or into a syntax error that says what to write instead.

The grammar is in `grammar.lark`, and Lark's LALR(1) parser reads it. This file checks the limits on size and nesting,
filters the tokens on their way to Lark, builds the tree, and rewrites Lark's errors.
"""

import collections
import functools
import itertools
import re
import unicodedata
from collections.abc import Iterator
from importlib import resources

import lark
from lark import Token

from densor._common.errors import ProgramError
from densor.frontends.text.syntax import Clause, Declaration, Definition, Expr, Span, Statement

# These limits bound the time and the memory that any text can cost. docs/language.md lists them.
MAX_BYTES = 1 << 20
MAX_NESTING = 200

# These characters are often pasted from typeset formulas. Each maps to what should be typed instead.
_LOOK_ALIKES = {
    **dict.fromkeys("−–—‐‑‒", "-"), **dict.fromkeys("×·⋅∗∙", "*"), **dict.fromkeys("÷∕⁄", "/"),
    "≤": "<=", "≥": ">=", "≠": "!=", "→": "->", "∞": "inf", "¬": "!", "∧": "&&", "∨": "||", "∈": "in",
}  # fmt: skip
# These are habits from other languages. Each key is the text at the place of an error, and its value is the advice.
_HABITS = {
    "[": "Subscripts go in round parentheses: `a(i, j)`.",
    **dict.fromkeys(("^", "**", "²", "³"), "Write a power as `pow(a, b)`."),
    "//": "`/` on integers already rounds down, and a comment starts with `#`.",
    "-=": "Write `+= -(...)`.",
    "/=": "Write `*= 1 / (...)`.",
    "=<": "Write `<=`.",
    "..": "Write a range as `k in 0:N`.",
    ".pi": "Write `pi`, and end the statement with `where pi = 3.141592653589793`.",
    "p.": "Builtins need no module: write `exp(x)`.",  # This matches the end of `np.` and of `jnp.`.
    "if ": "Write `c ? a : b`.",
    "where(": "Write `c ? a : b`.",
    "&": "Write `&&`.",
    "|": "Write `||`.",
    "and ": "Write `&&`.",
    "or ": "Write `||`.",
}
# An error describes the grammar's terminals in these words.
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
# This matches a comment, a word or an operator. Its tokens are coarser than the grammar's, but far quicker to find.
_ROUGH_TOKEN = re.compile(r"#.*|(?:[^\s\ufeff\x00-\x7f]|[\w.])+|<=>|=!|!=|[-!()?:,;+*/%<=>&|{}]")
_ROUGH_OPERATORS = frozenset([*"-!()?:,;+*/%<=>&|{}", "<=>", "=!", "!="])
_REDUCTIONS = {"+": "sum", "*": "prod"}


@functools.cache
def _grammar() -> lark.Lark:
    text = resources.files(__package__).joinpath("grammar.lark").read_text(encoding="utf-8")
    return lark.Lark(text, parser="lalr", lexer="basic")


def normalized(name: str) -> str:
    """Return `name` in the Unicode form that Python gives identifiers, so that keywords and attributes match it."""
    return unicodedata.normalize("NFKC", str(name))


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
    groups: list[tuple[int, list[str]]] = []  # The values of `outer` and `branches` before each open parenthesis.
    outer = 0  # The nesting depth at the innermost open parenthesis.
    branches: list[str] = []  # For each unfinished `?:` inside that parenthesis, the last of its two signs so far.
    prefixes = 0  # The number of prefix operators that are waiting for their operand.
    after_operand = False
    for number, token in enumerate(_ROUGH_TOKEN.findall(source)):
        if token not in _ROUGH_OPERATORS:
            if token[0] == "#":
                continue
            if after_operand:  # Two operands in a row mean that a new statement or clause starts.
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
            match = next(itertools.islice(_ROUGH_TOKEN.finditer(source), number, None))
            raise _too_deep(Span(source, *match.span()))


class _Builder(lark.visitors.Transformer_NonRecursive):
    """A transformer of Lark's tree into ours. Each rule of the grammar has a method that takes the rule's parts."""

    def __init__(self, source: str) -> None:
        super().__init__(visit_tokens=False)
        self.source = source

    def __default__(self, rule: str, parts: list[object], meta: object) -> object:
        return getattr(self, f"_{rule}")(*parts)

    def _node(self, kind: str, token: Token, *args: Expr) -> Expr:
        # A long sum is deep as a tree, but nobody would call it nested.
        depth = max((arg.depth + (kind != "binary") for arg in args), default=0)
        if depth > MAX_NESTING:
            raise _too_deep(_span(self.source, token))
        return Expr(kind, normalized(token), _span(self.source, token), args, depth)

    def _start(self, *items: object) -> tuple[object, ...]:
        return items

    _parameters = _results = _statements = _clauses = _hint = _start

    def _definition(
        self,
        name: Token,
        parameters: tuple[Declaration, ...],
        results: tuple[Declaration, ...],
        statements: tuple[Statement, ...],
    ) -> Definition:
        return Definition(normalized(name), parameters, results, statements, _span(self.source, name))

    def _typed(self, type_name: Token, dims: tuple[Expr, ...], name: Token) -> Declaration:
        span = _span(self.source, name)._replace(start=type_name.start_pos or 0)
        return Declaration(normalized(name), str(type_name), dims, span)

    def _untyped(self, name: Token) -> Declaration:
        return Declaration(normalized(name), None, None, _span(self.source, name))

    def _dimensions(self, *dims: Token) -> tuple[Expr, ...]:
        return tuple(map(self._leaf, dims))

    def _statement(self, target: Expr, sign: Token, value: Expr, _: object, clauses: tuple[Clause, ...]) -> Statement:
        op = sign.rstrip("=!")
        resets = not op or sign.endswith("!")
        return Statement(target, _REDUCTIONS.get(op, op) or None, resets, self._leaf(sign), value, clauses)

    def _range(self, name: Token, start: Expr, stop: Expr) -> Clause:
        return Clause("range", self._leaf(name), (start, stop))

    def _let(self, name: Token, sign: Token, value: Expr) -> Clause:
        return Clause("let", self._leaf(name), (value,))

    def _exists(self, value: Expr) -> Clause:
        return Clause("exists", None, (value,))

    def _ternary(self, condition: Expr, sign: Token, then: Expr, otherwise: Expr) -> Expr:
        return self._node("ternary", sign, condition, then, otherwise)

    def _binary(self, left: Expr, sign: Token, right: Expr) -> Expr:
        return self._node("binary", sign, left, right)

    def _unary(self, sign: Token, operand: Expr) -> Expr:
        return self._node("unary", sign, operand)

    def _call(self, name: Token, *args: Expr) -> Expr:
        return self._node("call", name, *args)

    def _leaf(self, token: Token) -> Expr:
        return self._node(token.type.lower(), token)

    _name = _number = _leaf


def _check_name(source: str, token: Token, before: Token) -> None:
    """Raise if the name `token` holds a character that names may not have, or is joined to the number `before`."""
    start = token.start_pos or 0
    if not (token.isascii() and token.isidentifier()):
        for n, char in enumerate(token):
            allowed = char.isidentifier() if n == 0 else ("a" + char).isidentifier() or char in _SUBSCRIPT_DIGITS
            if not allowed or char in _LOOK_ALIKES or not char.isprintable():
                raise _bad_character(source, start + n)
    if before.type == "NUMBER" and before.end_pos == start:
        raise _span(source, token).error(
            f"syntax error: `{token[:40]}` is joined to a number.", "Numbers take no suffix. To multiply, write `*`."
        )


def _tokens(source: str) -> Iterator[Token]:
    """Yield the tokens of `source`, without trailing commas. They are read lazily, so an error ends the reading."""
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


def _habit_advice(source: str, position: int) -> str:
    """Return advice if the text at or just before `position` is a habit from another language, or else ""."""
    around = (position, max(position - 1, 0))
    return next((fix for at in around for text, fix in _HABITS.items() if source.startswith(text, at)), "")


def _bad_character(source: str, position: int) -> ProgramError:
    """Return the error for a character that is not part of the language."""
    char, span = source[position], Span(source, position, position + 1)
    if char.isascii() and char.isprintable():
        return span.error(f"`{char}` is not part of the language.", _habit_advice(source, position) or "Remove it.")
    plain = _LOOK_ALIKES.get(char) or normalized(char)
    fix = f"It looks like `{plain}`: type that instead." if plain != char else "Remove it."
    shown = f"`{char}`" if char.isprintable() else "this invisible character"
    return span.error(
        f"{shown} (U+{ord(char):04X} {unicodedata.name(char, 'unnamed')}) is not part of the language.",
        _habit_advice(source, position) or fix,
    )


def _bad_token(source: str, error: lark.UnexpectedToken) -> ProgramError:
    """Return the error for a token that the grammar does not allow at its place."""
    token, span = error.token, _span(source, error.token)
    problem = "the text ends here" if token.type == "$END" else f"`{token[:40]}` is unexpected here"
    spelling = {terminal.name: f"`{terminal.pattern.value}`" for terminal in _grammar().terminals} | _EXPECTED
    expected = sorted({spelling[name] for name in error.expected})
    if "NUMBER" in error.expected and "MINUS" in error.expected:
        expected = ["an expression"]
    # After `and` or `or`, which read as names, the parser fails only at the next token. So look back for those words.
    before = source[: span.start].rstrip()
    word = next((len(before) - len(word) for word in ("and", "or") if before.endswith(" " + word)), span.start)
    advice = _NO_ASSIGNMENT if "REDUCE" in error.expected else f"Expected {' or '.join(expected)}."
    fix = _habit_advice(source, span.start) or _habit_advice(source, word) or advice
    return span.error(f"syntax error: {problem}.", fix)


def parse(source: str) -> tuple[Definition, ...]:
    """Return the definitions in `source`, or raise a `ProgramError` that points at the first syntax error."""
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
        tree = parser.feed_eof(last)
    except lark.UnexpectedCharacters as error:
        raise _bad_character(source, error.pos_in_stream or 0) from None
    except lark.UnexpectedToken as error:
        raise _bad_token(source, error) from None
    return _Builder(source).transform(tree)
