"""Tokens, grammar and operator binding."""

import itertools
import math
import random
import re

import jax
import numpy as np
import pytest

import densor
from densor.frontends.text import parser

X = np.array([1, 2, 4], np.float32)
DOUBLED = "def f(float(N) x) -> (y) {\n    y(i) = 2 * x(i)  # twice\n}\n"


def define(source, name=None):
    return densor.define(source, name, backend="xla")


@pytest.mark.parametrize(
    "source",
    [
        DOUBLED,
        "\ufeff" + DOUBLED,
        DOUBLED.replace("\n", "\r\n"),
        DOUBLED.replace("\n", "\r"),
        DOUBLED.replace(" ", "\t"),
        DOUBLED.replace(" ", "\u00a0"),
        DOUBLED.replace("twice", "2 × x − “nothing”"),
        DOUBLED + "# no newline at the end",
        "def f(float(N)x)->(y){y(i)=2*x(i)}",
        "def\nf\n(\nfloat\n(\nN\n)\nx\n)\n->\n(\ny\n)\n{\ny\n(\ni\n)\n=\n2\n*\nx\n(\ni\n)\n}",
        "def f(float(N) x) -> y { y(i) = 2 * x(i) }",
        "def f(float(N) x) -> float(N) y { y(i) = 2 * x(i) }",
        "def f(float(3) x) -> (float32(3) y) { y(i) = 2 * x(i); }",
        "def f(float(N,) x,) -> (y,) { y(i,) = max(2 * x(i,), 0,) where i in 0:N, }",
        "def f(float(N) x) -> (y) { y(i) = x(i) where i in 0:N,\n y(i) += x(i) where i in 0:N,; }",
        "def f(float(N) x) -> (y) { y(i) = x(i) y(i) += x(i) }",
        "def f(float(N) x) -> (y) { s() = 1 t = s + s() y(i) = t * x(i) }",
        "def f(float(N) x) -> (y) { y(i) +=!x(i) y(i)*=2 }",
        "def f(float(N) x) -> (y) { y(i) = 2 * x(i) <=> scal(2, x) where i in 0:N }",
        "def main(float(N) x) -> (y) { y(i) = t + t where s = x(i), t = s }",
    ],
)
def test_spellings_of_one_program(source):
    assert define(source)(X).tolist() == [2, 4, 8]


@pytest.mark.parametrize(
    "name",
    [
        *("input", "index", "info", "nano", "maxVal", "where_", "define", "exists2", "_", "size", "y0", "exp"),
        *("lambda", "σ", "Δt", "x₁", "x̂", "données", "数据", "मान"),
    ],
)
def test_names(name):
    kernel = define(f"def f(float(N) {name}) -> (y) {{ y(i) = {name}(i) + 1 }}")
    assert jax.eval_shape(kernel, **{name: X}).shape == (3,)


def test_names_are_read_as_python_reads_them():
    kernel = define("def f(float \u00b5, float \u03f5) -> (y) { y = \u03bc - \u03f5 }")
    assert kernel(μ=3.0, ε=1.0) == 2


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("3", 3), ("007", 7), ("0x1F", 31), ("3.", 3.0), (".5", 0.5), ("25e-2", 0.25), ("25E-2", 0.25),
        ("1e+2", 100.0), ("0x1.8p1", 3.0), ("inf", math.inf), ("-inf", -math.inf), ("1e999", math.inf),
        ("1 + 2 * 3", 7), ("(1 + 2) * 3", 9), ("8 - 4 - 2", 2), ("16 / 4 / 2", 2), ("7 % 4 * 2", 6),
        ("-7 / 2", -4), ("--3", 3), ("2 - -3", 5), ("1 + 1 < 3", True), ("3 <= 3", True), ("3 >= 4", False),
        ("2 == 2 < 2", True),  # All comparisons have one precedence, so this is (2 == 2) < 2.
        ("1 < 2 || 1 < 2 && 2 < 1", True), ("!(1 < 2) || 1 != 2", True), ("!!(1<-1)", False),
        ("2 < 1 ? 1 : 1 < 2 ? 2 : 3", 2), ("1 < 2 ? 2 < 1 ? 1 : 2 : 3", 2), ("2 < 1 || 1 < 2 ? 4 : 5 + 1", 4),
        ("min(2, max(1, 3))", 2), ("float(7) / 2", 3.5), ("int(-2.7)", -2), ("bool(2)", True),
    ],
)  # fmt: skip
def test_literals_and_binding(text, expected):
    value = define(f"def f() -> (y) {{ y = {text} }}")().item()
    assert (value, type(value)) == (expected, type(expected))


def test_name_picks_one_definition():
    source = "def one() -> (y) { y = 1 }\ndef two() -> (y) { y = 2 }"
    assert (define(source, "one")(), define(source, name="two")()) == (1, 2)


def test_several_results_are_a_named_tuple_in_the_declared_order():
    result = define("def f(float a) -> (low, high) { high = a + 1  low = a - 1 }")(5.0)
    assert (result.low, result.high) == tuple(result) == (4, 6)


def test_no_results():
    assert define("def f() -> () {}")() == ()


@pytest.mark.parametrize(
    "value",
    [
        "(" * 199 + "x(i)" + ")" * 199,
        "abs(" * 199 + "x(i)" + ")" * 199,
        "-" * 199 + "x(i)",
        "x(i) > 0 ? 1 : " * 199 + "0",
        "x(i)" + " + 1" * 1200,
        "t1500 where t0 = x(i)" + "".join(f", t{n + 1} = t{n} * t{n}" for n in range(1500)),
    ],
    ids=["parentheses", "calls", "signs", "conditions", "long sum", "chained lets"],
)
def test_deep_and_long_text_within_the_limits(value):
    assert jax.eval_shape(define(f"def f(float(N) x) -> (y) {{ y(i) = {value} }}"), X).shape == (3,)


def test_the_quick_count_of_nesting_never_exceeds_the_exact_one(monkeypatch):
    rng = random.Random(0)
    forms = ["-{}", "!{}", "({})", "f({}, {})", "{} ? {} : {}", "{} - {}", "{} != {}", "{} <= {} # -(\n"]

    def expression(depth):
        if not depth or rng.random() < 0.15:
            return rng.choice(["a", "1e-3", "s()", ".5", "σ"])
        return rng.choice(forms).format(*(expression(rng.randrange(depth // 2, depth)) for _ in range(3)))

    form = "y({}) +=!{} <=> g({}) where k in {}:{}, exists {}, t = {} z({}) max=! {} w({}) = {}; u = {}"
    for _ in range(200):
        source = f"def f() -> () {{ {form.format(*(expression(rng.randrange(6)) for _ in range(12)))} }}"
        with monkeypatch.context() as patch:
            depths, node = [], parser._Builder._node
            patch.setattr(parser._Builder, "_node", lambda *args, d=depths, n=node: d.append(n(*args)) or d[-1])
            parser.parse(source)
            parentheses = itertools.accumulate((c == "(") - (c == ")") for c in re.sub("#.*", "", source))
            patch.setattr(parser, "MAX_NESTING", max(*parentheses, *(each.depth for each in depths)))
            parser._check_nesting(source)


@pytest.mark.parametrize(
    ("parameters", "statement", "expected"),
    [
        ("", "y +=! x(pi) * x(e) * pi", 70),
        ("", "y +=! x(i) * e where e in 0:3", 21),
        (", float pi = 2", "y +=! x(i) * pi", 14),
        ("", "y +=! x(i) * pi where pi = 3.141592653589793", 7 * math.pi),
    ],
)
def test_the_names_of_constants_are_free_for_any_use(parameters, statement, expected):
    declared, _, value = parameters.partition(" = ")
    kernel = define(f"def f(float(N) x{declared}) -> y {{ {statement} }}")
    assert kernel(X, *map(float, value)) == pytest.approx(expected, rel=1e-6)


def test_32_indices():
    subscript = " + ".join(f"k{n}" for n in range(32))
    ranges = ", ".join(f"k{n} in 0:{1 + (n < 2)}" for n in range(32))
    assert define(f"def f(float(N) x) -> (y) {{ y +=! x({subscript}) where {ranges} }}")(X) == 1 + 2 + 2 + 4
