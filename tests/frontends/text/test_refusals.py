"""Each refusal: when it is raised, where its caret points, and what it says.

In the programs below, `@` marks the place that the caret must point at.
"""

import jax
import numpy as np
import pytest

import densor
from densor.frontends.text import parser

X, M, P = np.ones(4, np.float32), np.ones((2, 3), np.float32), np.zeros(4, np.int32)


def program(text):
    header = "def f(float(N) x, float(R, C) matrix, int(N) p, float scale) -> (y)"
    return text if text.lstrip("@").startswith(("def", "#")) else f"{header} {{\n    {text}\n}}"


def check(error, marked, phrases):
    heading, shown, carets, fix = str(error).split("\n")
    before, _, after = marked.partition("@")
    assert heading.startswith(f"line {before.count(chr(10)) + 1}: ")
    column = carets.index("^")
    assert shown[:column].lstrip() == before.rpartition("\n")[2].lstrip()
    assert shown[column:] == after.partition("\n")[0]
    for phrase in phrases:
        assert phrase in f"{heading} {fix}"


@pytest.mark.parametrize(
    ("text", "phrases"),
    [
        ("y(i) = x(i) @− 1", ["U+2212 MINUS SIGN", "looks like `-`"]),
        ("y(i) = scale@×x(i)", ["U+00D7", "looks like `*`"]),
        ("y(i) = scale@·x(i)", ["U+00B7", "looks like `*`"]),
        ("y(i) = x@（i）", ["U+FF08", "looks like `(`"]),
        ("y(i) = x(i) @≤ 1", ["looks like `<=`"]),
        ("y(i) = x@\u200b(i)", ["invisible", "U+200B", "Remove"]),
        ("y = @\x1b[1mscale", ["invisible", "U+001B"]),
        ("y = scale@²", ["U+00B2", "pow(a, b)"]),
        ("y(i) = x@[i]", ["round parentheses"]),
        ("y(i) = x(i) @^ 2", ["pow(a, b)"]),
        ("y(i) = x(i) *@* 2", ["pow(a, b)"]),
        ("y(i) @-= x(i)", ["+= -("]),
        ("y(i) @+ = x(i)", ["syntax error", "no space inside"]),
        ("y(i) += @! x(i)", ["negates a bool", "no space inside"]),
        ("y(i) = x(i) * 1.0@f", ["no suffix"]),
        ("y(i) = 2@x(i)", ["write `*`"]),
        ("y(i) = x(i) > 0 and @x(i) < 1", ["&&"]),
        ("y(i) = x(i) where i in 0.@.2", ["0:N"]),
        ("y(i) = x(i) + @* 2", ["syntax error", "Expected an expression"]),
        ("def f(float a) -> (y) { y = (a @}", ["Expected `)`"]),
        ("def f(float a) -> (y) { y = @a", ["the text ends here"]),
        ("def f(float(N@+1) x) -> (y) { y = 1 }", ["syntax error"]),
        ("y = @99999999999999999999", ["64 bits", "decimal point"]),
        ("@# nothing", ["no `def`"]),
        ("def @f() -> () {}\ndef g() -> () {}", ["several definitions", "name=", "f, g"]),
        ("def f() -> () {}\ndef @f() -> () {}", ["defined twice"]),
        # Names.
        ("y(i) +=! @matrx(i, j)", ["unknown tensor or function `matrx`", "Did you mean `matrix`?"]),
        ("y(i) = @sigmiod(x(i))", ["Did you mean `sigmoid`?"]),
        ("y(i) = @y(i) + x(i)", ["unknown tensor", "earlier statement"]),
        ("y = @sum(x(i))", ["+=!"]),
        ("y(i) = @y0(x(i))", ["Bessel"]),
        ("y(i) = @N(x(i))", ["takes no subscripts"]),
        ("y(i) = @scael * x(i)", ["Did you mean `scale`?"]),
        ("y +=! @scael * x(i)", ["cannot be inferred", "Did you mean `scale`?"]),
        ("y(@i) +=! x(i + j)", ["index `i` cannot be inferred", "where i in 0:N"]),
        ("y = t where t = 1, @t in 0:3", ["`t` is already defined"]),
        ("y = 1 where @N = 2", ["`N` is already a size"]),
        ("y = a where a = b, @b = 1", ["left to right"]),
        ("def f(float a, @float a) -> (y) { y = a }", ["already taken"]),
        ("def f(float(N) x, @int N) -> (y) { y = N }", ["already taken"]),
        ("def f(float a) -> (@total) { totl = a }", ["never defined", "Did you mean `totl`?"]),
        ("y(i) = 2 * @pi * x(i)", ["`pi` is not defined", "`where pi = 3.141592653589793`"]),
        ("y +=! x(i) / @M_PI", ["`where M_PI = 3.141592653589793`"]),
        ("y(i) = matrix(i, j) * @π", ["`where π = 3.14159"]),
        ("y argmin=! pow(@e, x(i))", ["`where e = 2.718281828459045`", "`float e`"]),
        ("y(i) = x(int(@pi * i))", ["`where pi = 3.14159"]),
        ("y(i) = x(i) < 0 ? -@Inf : 0", ["Write `inf`"]),
        ("y = @True", ["Write `bool(1)`"]),
        ("y = @pi()", ["parentheses", "`where pi = 3.14159"]),
        ("y = np@.pi", ["`where pi = 3.14159"]),
        ("y(i) = matrix(i, @e)", ["`e` is on the right of `=` but not on the left"]),
        # Statements.
        ("y(i) = matrix(i, @j)", ["`j` is on the right of `=` but not on the left", "+=!"]),
        ("y(i) @+= x(i)", ["no value yet", "Write `+=!`"]),
        ("y @logsumexp= x(i)", ["no value yet", "Write `logsumexp=!`"]),
        ("y = 1  @x(i) = 0", ["`x` is a parameter, and cannot be written"]),
        ("y = 1  @N = 0", ["`N` is a size"]),
        ("y @argmin=! matrix(i, j)", ["exactly one reduced index; this has 2"]),
        ("y = 0  y @argmax= x(i)", ["needs a `!`"]),
        ("y(i) = x(i)  @y(p(i)) = 1", ["distinct indices", "+=!"]),
        ("@y(i, i) = x(i)", ["distinct indices"]),
        ("@y(p(i)) +=! 1", ["shape of `y` is unknown", "size B"]),
        ("y +=! x(k) where k in 0:@p(0)", ["literals and sizes", "size B"]),
        ("y(i) +=! x(k) where i in 0:N, k in 0:@i", ["mask with `?:`"]),
        ("y +=! x(k) where k in 0:@2.5", ["must be an integer"]),
        # Ranks and types.
        ("y(i) = @matrix(i)", ["has rank 2, but is read with 1 subscript"]),
        ("y = @x", ["has rank 1, but is read with 0 subscripts"]),
        ("y(i) = x(i)  @y = 0", ["has rank 1, but is written with 0 subscripts"]),
        ("def f(float(N) x) -> (float y) { @y(i) = x(i) }", ["has rank 0"]),
        ("def f(float(N, N) exp) -> (y) { y = @exp(1.0) }", ["hides the builtin"]),
        ("y(i) = @pow(x(i))", ["takes 2 arguments, not 1", "pow(a, b)"]),
        ("y = @max(x(i))", ["max=!"]),
        ("y(i) = x(@x(i))", ["subscript must be of integer type", "int(x)"]),
        ("y(i) = @p(i) ? 1 : 0", ["condition must be of bool type", "!= 0"]),
        ("y = scale > 0 && @scale", ["condition must be of bool type"]),
        ("def f(float a) -> (int y) { @y = a }", ["declared int32", "int32(...)"]),
        ("def f(@flaot a) -> (y) { y = a }", ["not a type", "Did you mean `float`?"]),
        ("def f(@float16 a) -> (y) { y = a }", ["`float` takes half-precision"]),
        ("def f(float(@2.5) a) -> (y) { y = 1 }", ["whole number"]),
        ("def f(@size(N) B) -> (y) { y = 1 }", ["size B"]),
    ],
)
def test_refused_by_define(text, phrases):
    with pytest.raises(densor.ProgramError) as caught:
        densor.define(program(text).replace("@", ""))
    check(caught.value, program(text), phrases)


def identity(parameter):
    return f"def f(@{parameter}) -> (y) {{ y = 1 }}"


@pytest.mark.parametrize(
    ("text", "args", "phrases"),
    [
        ("y(i) = @x(i+1) where i in 0:N", None, ["axis 0 has size 4", "from 1 to 4", "i in 0:4", "guard"]),
        ("y = @matrix(0, 3)", None, ["axis 1 has size 3", "subscript is 3"]),
        ("y(i) = x(i)  @y(i) += 1 where i in 0:5", None, ["`y` is accessed out of bounds", "size 4"]),
        ("y(@i) = x(i-1)", None, ["runs over 1:5", "writing `i + 1`", "fill `y` first"]),
        ("y(i) = @x(p(i) - 1)", None, ["index -1", "`x`, of size 4", "do not wrap"]),
        ("@y(i) = 3000000000 + i where i in 0:2", None, ["int32", "cannot hold 3000000001", "64-bit mode"]),
        ("@y +=! i * j where i in 0:N*1000000000, j in 0:4000000000", None, ["too large to count", "4000000000"]),
        ("def f(size B) -> (y) { @y(i) = 0.0 where i in 0:B }", [2**61], [f"shape ({2**61},)", "too large"]),
        ("y = @double(scale)", None, ["64-bit mode", "jax_enable_x64"]),
        (identity("double a"), [1.0], ["64-bit mode", "jax_enable_x64"]),
        ("def @f(float a, float b) -> (y) { y = a }", [1.0], ["2 arguments, not 1", "`b` is missing", "f(a, b)"]),
        ("def @f(float a) -> (y) { y = a }", [1.0, 2.0], ["1 argument, not 2"]),
        ("def @f(float scale) -> (y) { y = 1 }", {"scal": 1.0}, ["no parameter `scal`", "Did you mean `scale`?"]),
        (identity("float(N) x"), [M], ["rank 1", "shape (2, 3)", "vmap"]),
        (identity("float a"), [X], ["rank 0", "shape (4,)"]),
        (identity("int(N) p"), [X], ["declared int", "is float32", "astype"]),
        (identity("int n"), [2.0], ["declared int"]),
        (identity("bool(N) b"), [P], ["declared bool", "is int32"]),
        (identity("float(N) x"), [X * 1j], ["complex64", "real"]),
        (identity("float(N) x"), [None], ["NoneType"]),
        (identity("float(N) x"), [["a"]], ["holds text"]),
        (identity("float(N) x"), [np.array(["a"], "T")], ["holds text"]),
        (identity("float(N) x"), [[1, [2]]], ["ragged list"]),
        (identity("float(N) x"), [np.ma.masked_less(X, 2)], ["masked array"]),
        (identity("int(N) p"), [np.array([2**32])], ["4294967296", "does not fit in int32", "jax_enable_x64"]),
        (identity("size B"), [2.0], ["Python int", "not 2.0"]),
        (identity("size B"), [-1], ["at least 0, not -1"]),
        ("def f(float(@3) x) -> (y) { y = 1 }", [X], ["axis 0 of `x` must have size 3, not 4"]),
        (
            "def f(float(N) x, float(R, @N) m) -> (y) { y = 1 }",
            [X, M],
            ["`N` is 4 in axis 0 of `x`, but 3 in axis 1 of `m`", "shape (2, 3)"],
        ),
        ("def f(size N, float(@N) x) -> (y) { y = 1 }", [3, X], ["`N` is 3 in the argument `N`, but 4 in axis 0"]),
    ],
)
def test_refused_by_the_call(text, args, phrases):
    kernel = densor.define(program(text).replace("@", ""), backend="xla")
    with pytest.raises(densor.ProgramError) as caught:
        kernel(**args) if isinstance(args, dict) else kernel(*(args or (X, M, P, 1.0)))
    check(caught.value, program(text), phrases)


def test_a_traced_size_is_refused():
    with pytest.raises(densor.ProgramError, match="static_argnums"):
        jax.jit(densor.define("def f(size B) -> (y) { y = B }"))(3)


def test_an_argument_given_twice_is_refused():
    with pytest.raises(densor.ProgramError, match="both by position and by name"):
        densor.define("def f(float a) -> (y) { y = a }")(1.0, a=2.0)


def test_the_caret_survives_a_byte_order_mark_tabs_and_crlf():
    marked = "def f(float a) -> (y) {\n y = a @$ 1\n}"
    with pytest.raises(densor.ProgramError) as caught:
        densor.define("\ufeff" + marked.replace("@", "").replace(" ", "\t").replace("\n", "\r\n"))
    check(caught.value, marked, ["`$` is not part of the language"])


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("y = 1" + " " * 2**20, "over the limit of 1 MB"),
        ("y = " + "(" * 201 + "1" + ")" * 201, "nested over 200 deep"),
        ("y = " + "exp(" * 5000 + "1" + ")" * 5000, "nested over 200 deep"),
        ("y = " + "-" * 201 + "1", "nested over 200 deep"),
        ("y = " + "scale > 0 ? 1 : " * 201 + "1", "nested over 200 deep"),
        ("y +=! " + " * ".join(f"x(k{n})" for n in range(33)), "33 indices, over the limit of 32"),
        ("y = 1 where t = " + " + ".join(f"k{n}" for n in range(33)), "33 indices"),
    ],
    ids=["size", "parentheses", "calls", "signs", "conditions", "indices", "indices in a let"],
)
def test_limits(statement, message):
    with pytest.raises(densor.ProgramError, match=message) as caught:
        densor.define(program(statement))
    assert len(str(caught.value)) < 700


@pytest.mark.parametrize(
    "value",
    [
        "-" * 1_000_000 + "1",
        "!" * 1_000_000 + "b",
        "- # a comment\n" * 50_000 + "1",
        "b ? 1 : " * 100_000 + "1",
        "b ? " * 100_000 + "1" + " : 0" * 100_000,
        "(" * 500_000 + "1" + ")" * 500_000,
        "int(" * 100_000 + "1" + ")" * 100_000,
        " + ".join(["-" * 150 + "abs(" + "b ? 1 : " * 50 + "1)"] * 1000),
        "1 + " * 100_000 + "-" * 201 + "1",
    ],
    ids=["signs", "nots", "comments", "else", "then", "parentheses", "casts", "mixed", "at the end"],
)
def test_deep_nesting_is_refused_before_the_parser_runs(value, monkeypatch):
    monkeypatch.setattr(parser, "_grammar", None)
    with pytest.raises(densor.ProgramError, match="nested over 200 deep"):
        densor.define(program(f"y = {value}"))


def test_a_syntax_error_ends_the_reading(monkeypatch):
    tokens, lex = [], parser._grammar().lex
    monkeypatch.setattr(parser._grammar(), "lex", lambda text: (tokens.append(token) or token for token in lex(text)))
    with pytest.raises(densor.ProgramError, match="syntax error"):
        densor.define(program("y = " + "+" * 1_000_000))
    assert len(tokens) < 100
