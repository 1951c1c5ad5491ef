"""The parser, which turns source text into a syntax tree, or raises an error that says what to write instead.

The grammar is in `grammar.lark`, and Lark builds an LALR(1) parser from it. This file checks the limits on size and
nesting, filters the tokens on their way to that parser, builds the tree, and rewrites Lark's errors.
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
# An error describes the grammar's terminals in these words. `SCALE` is the terminal for `*`, `/` and `%`.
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
# The tokens for `_check_nesting`: a comment, a name or number, or punctuation. They only approximate the grammar's
# tokens, but are far quicker to find.
_ROUGH_TOKEN = re.compile(r"#.*|(?:[^\s\ufeff\x00-\x7f]|[\w.])+|<=>|=!|!=|[-!()?:,;+*/%<=>&|{}]")
_ROUGH_OPERATORS = frozenset([*"-!()?:,;+*/%<=>&|{}", "<=>", "=!", "!="])
# The IR's names for the reductions that are written as symbols. The other reductions keep the names that they have in
# the source.
_REDUCTIONS = {"+": "sum", "*": "prod"}


@functools.cache
def _grammar() -> lark.Lark:
    text = resources.files(__package__).joinpath("grammar.lark").read_text(encoding="utf-8")
    return lark.Lark(text, parser="lalr", lexer="basic")


def normalized(name: str) -> str:
    """Return `name` in the Unicode form that Python gives identifiers.

    A name in a kernel then matches the same name in Python code, as a keyword argument or as a field of the results.
    """
    return unicodedata.normalize("NFKC", str(name))


def _span(source: str, token: Token) -> Span:
    return Span(source, token.start_pos or 0, token.end_pos or 0)


def _too_deep(span: Span) -> ProgramError:
    return span.error(f"this is nested over {MAX_NESTING} deep.", "Name its parts with `where t = ...`.")


def _check_nesting(source: str) -> None:
    """Refuse text that is nested too deep, before the parser spends seconds and a gigabyte on building its tree.

    One scan keeps two counts at each token, and neither may exceed `MAX_NESTING`. One is the number of open
    parentheses. The other is the *depth*: the number of calls, prefix operators and `?:` that enclose the token. In
    `-f(c ? x : y)`, `x` has depth 3.

    The scan does not look ahead, so at `c` it has not yet seen the `?`, and counts 2 instead of 3. The depth that it
    finds can thus be too low, but never too high. `_Builder` checks the exact depth later.
    """
    # For each open parenthesis, the values of `outer_depth` and `ternaries` to restore when it closes.
    open_parens: list[tuple[int, list[str]]] = []
    outer_depth = 0  # The depth just inside the innermost open parenthesis.
    # An entry for each unfinished `?:` since that parenthesis: "?" while in its first arm, and ":" while in its second.
    ternaries: list[str] = []
    prefixes = 0  # The number of prefix operators that are waiting for their operand.
    after_operand = False  # Whether the last token ended an operand. If so, `-` is infix and `(` opens a call.
    for token_number, token in enumerate(_ROUGH_TOKEN.findall(source)):
        if token not in _ROUGH_OPERATORS:
            if token[0] == "#":
                continue
            if after_operand:  # Two operands in a row mean that a new statement or clause starts.
                ternaries, prefixes = [], 0
            after_operand = token not in _KEYWORDS
        elif token in ("-", "!") and not after_operand:
            prefixes += 1
        elif token == "(":
            open_parens.append((outer_depth, ternaries))
            outer_depth += len(ternaries) + prefixes + after_operand
            ternaries, prefixes, after_operand = [], 0, False
        else:
            prefixes, after_operand = 0, token == ")"
            if token == "?":
                ternaries.append("?")
            elif token == ":":
                # A colon ends every `?:` that is in its second arm, as the last colon of `a ? b ? c : d : e` does.
                while ternaries and ternaries[-1] == ":":
                    ternaries.pop()
                if ternaries:  # Otherwise this is the colon of a range.
                    ternaries[-1] = ":"
            elif token in (",", ";", "}", "<=>"):  # These end the expression.
                ternaries = []
            elif token == ")" and open_parens:
                outer_depth, ternaries = open_parens.pop()
        # The depth is not tested at `(`, because a call with no arguments, such as `s()`, encloses nothing.
        if len(open_parens) > MAX_NESTING or (outer_depth + len(ternaries) + prefixes > MAX_NESTING and token != "("):
            match = next(itertools.islice(_ROUGH_TOKEN.finditer(source), token_number, None))
            raise _too_deep(Span(source, *match.span()))


class _Builder(lark.visitors.Transformer_NonRecursive):
    """Converts Lark's tree to that of `syntax.py`. The method `_x` takes the children of the grammar's rule `x`."""

    def __init__(self, source: str) -> None:
        super().__init__(visit_tokens=False)
        self.source = source

    def __default__(self, rule: str, parts: list[object], meta: object) -> object:
        return getattr(self, f"_{rule}")(*parts)

    def _node(self, kind: str, token: Token, *args: Expr) -> Expr:
        # Binary operators add no depth. Otherwise a flat sum of n terms, whose tree has n levels, would hit the limit.
        depth = max((arg.depth + (kind != "binary") for arg in args), default=0)
        if depth > MAX_NESTING:
            raise _too_deep(_span(self.source, token))
        return Expr(kind, normalized(token), _span(self.source, token), args, depth)

    def _start(self, *items: object) -> tuple[object, ...]:
        return items

    # These rules just collect their children in a tuple. A `hint` is the optional `<=> ...` of a statement, which is
    # accepted for compatibility with Tensor Comprehensions and is ignored.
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

    def _statement(
        self, target: Expr, operator: Token, value: Expr | tuple[Expr, Expr], _hint: object, clauses: tuple[Clause, ...]
    ) -> Statement:
        op = operator.rstrip("=!")
        resets = not op or operator.endswith("!")
        logit, value = (None, value) if isinstance(value, Expr) else value
        if (op == "softmax") != (logit is not None):
            raise _span(self.source, operator).error(
                "`softmax=!` takes a pair `(logit, value)`, and no other operator does.",
                "Write a weighted mean like `out(i, e) softmax=! (s(i, j), v(j, e))`.",
            )
        return Statement(target, _REDUCTIONS.get(op, op) or None, resets, self._leaf(operator), value, clauses, logit)

    def _pair(self, logit: Expr, value: Expr) -> tuple[Expr, Expr]:
        return logit, value

    def _range(self, name: Token, start: Expr, stop: Expr) -> Clause:
        return Clause("range", self._leaf(name), (start, stop))

    def _let(self, name: Token, _equals: Token, value: Expr) -> Clause:
        return Clause("let", self._leaf(name), (value,))

    def _exists(self, value: Expr) -> Clause:
        return Clause("exists", None, (value,))

    def _ternary(self, condition: Expr, operator: Token, then: Expr, otherwise: Expr) -> Expr:
        return self._node("ternary", operator, condition, then, otherwise)

    def _binary(self, left: Expr, operator: Token, right: Expr) -> Expr:
        return self._node("binary", operator, left, right)

    def _unary(self, operator: Token, operand: Expr) -> Expr:
        return self._node("unary", operator, operand)

    def _call(self, name: Token, *args: Expr) -> Expr:
        return self._node("call", name, *args)

    def _leaf(self, token: Token) -> Expr:
        return self._node(token.type.lower(), token)

    _name = _number = _leaf


def _check_name(source: str, token: Token, before: Token) -> None:
    """Raise if the name `token` holds a character that names may not have, or if it is joined to a number, as in `2x`.

    `before` is the previous token.
    """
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
    """Yield the tokens of `source`, check each name, and drop the commas that the grammar has no rule for.

    A comma is dropped before `)`, `}` or `;`, and outside parentheses also before the start of a statement, such as
    `y(` or `s +=`. The lexer runs only a few tokens ahead of the parser, so the text after a syntax error costs no time
    to lex.
    """
    tokens, depth = _grammar().lex(source), 0  # Here `depth` is the number of open parentheses.
    before, upcoming = Token("$START", ""), collections.deque(itertools.islice(tokens, 2))
    while upcoming:
        upcoming.extend(itertools.islice(tokens, 1))
        token = upcoming.popleft()
        depth += (token == "(") - (token == ")")
        if token.type == "NAME":
            _check_name(source, token, before)
        follows_item, before = before not in ("", "("), token  # The comma of `f(,)` is kept, and so is refused.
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
    # After `and` or `or`, which are lexed as names, the parser fails only at the next token. So look back for them.
    before = source[: span.start].rstrip()
    word_start = next((len(before) - len(word) for word in ("and", "or") if before.endswith(" " + word)), span.start)
    advice = _NO_ASSIGNMENT if "REDUCE" in error.expected else f"Expected {' or '.join(expected)}."
    fix = _habit_advice(source, span.start) or _habit_advice(source, word_start) or advice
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
