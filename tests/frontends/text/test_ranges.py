"""Range inference, seen through `explain` and through values."""

import re
import warnings

import jax
import numpy as np
import pytest

import densor

PARAMETERS = "float(U) u, float(W) w, float(P, Q) m, float(P, Q, R) c, float(A, B) f, float(1) s, int(L) p"
SIZES = {"U": 12, "W": 3, "P": 9, "Q": 20, "R": 4, "A": 2, "B": 15, "L": 5}


def ranges(statements, **sizes):
    """Return the ranges of the last statement."""
    n = SIZES | sizes
    shapes = [[n[name] for name in names] for names in ("U", "W", "PQ", "PQR", "AB")]
    args = [*(jax.ShapeDtypeStruct(shape, np.float32) for shape in [*shapes, [1]]), np.zeros(n["L"], np.int32)]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* spans both")  # These cases mix sizes on purpose.
        text = densor.define(f"def k({PARAMETERS}) -> (o) {{ {statements} }}", backend="xla").explain(*args)
    line = re.findall(r"^  ranges .*", text, re.MULTILINE)[-1]
    return {name: (int(start), int(stop)) for name, start, stop in re.findall(r"(\w+) in (-?\d+):(-?\d+)", line)}


@pytest.mark.parametrize(
    ("statements", "sizes", "expected"),
    [
        ("o(i) +=! u(i+k) * w(k)", {}, {"i": (0, 10), "k": (0, 3)}),
        ("o(i) = u(2*i)", {"U": 13}, {"i": (0, 7)}),
        ("o(i) = u(123*i)", {"U": 247}, {"i": (0, 3)}),
        ("o(i) = u(123*i)", {"U": 246}, {"i": (0, 2)}),
        ("o(i) = u(2*i) + u(2*i+1)", {"U": 13}, {"i": (0, 6)}),
        ("o(i) +=! u(2*i+k) where k in 0:2", {"U": 13}, {"i": (0, 6), "k": (0, 2)}),
        # A reduced index keeps its whole range, and a left one is cut at 0.
        ("o +=! u(i-1)", {}, {"i": (1, 13)}),
        ("o +=! u(i+5)", {}, {"i": (-5, 7)}),
        ("o(i) = u(i+5)", {}, {"i": (0, 7)}),
        ("o +=! u(10-i)", {}, {"i": (-1, 11)}),
        ("o(i) = u(10-i)", {}, {"i": (0, 11)}),
        ("o +=! u(i-k) * w(k)", {}, {"i": (2, 12), "k": (0, 3)}),
        ("o(i) +=! c(j, i+j, k)", {}, {"i": (0, 12), "j": (0, 9), "k": (0, 4)}),
        ("o(j) +=! m(i, j) where i in 3:P-1", {}, {"i": (3, 8), "j": (0, 20)}),
        ("o +=! i * j where i in 4:8, j in 3:20", {}, {"i": (4, 8), "j": (3, 20)}),
        (
            "o(h, x) +=! m(2*h+3*x+a, 2*x+b) * f(a, b)",
            {"P": 21},
            {"a": (0, 2), "b": (0, 15), "x": (0, 3), "h": (0, 7)},
        ),
        ("o(i, j) = c(i, i+j, j)", {"Q": 12}, {"i": (0, 9), "j": (0, 4)}),
        ("o +=! m(10+i-j, i+j) where i in 0:10", {"P": 15, "Q": 18}, {"i": (0, 10), "j": (5, 9)}),
        ("o(i) = u(i%3) where i in 0:7", {}, {"i": (0, 7)}),
        ("o(x) +=! w(k) * u(W-1+x-k)", {}, {"k": (0, 3), "x": (0, 10)}),
        ("t(x) = u(x+W-1)  o(x) +=! w(k) * u(W-1+x-k) - t(x)", {}, {"k": (0, 3), "x": (0, 10)}),
        ("o(i) = u(i) + w(i)", {}, {"i": (0, 3)}),
        ("o(i) = u(i) where i in 0:2", {}, {"i": (0, 2)}),
        ("o(i) = 0.0 where exists w(i)", {}, {"i": (0, 3)}),
        ("o(i) = u(i) where exists w(i)", {}, {"i": (0, 3)}),
        ("o(i) = u(i) where unused = w(i)", {}, {"i": (0, 12)}),
        ("o(i) = u(t) where t = 3*i + 1", {}, {"i": (0, 4)}),
        ("o(i) = u(i) > 0 ? u(i) : w(i)", {}, {"i": (0, 3)}),
        ("o(i) = u(p(i))", {}, {"i": (0, 5)}),
        ("o(i, j) = u(W*i + j) where j in 0:W", {}, {"i": (0, 4), "j": (0, 3)}),
        # Division and casts in a subscript.
        ("o(i) = w(i/2)", {}, {"i": (0, 6)}),
        ("o(i) = w(i/2 + 1)", {}, {"i": (0, 4)}),
        ("o(i) = w(W - 1 - i/4)", {}, {"i": (0, 12)}),
        ("o(i) = w(i/2/3)", {}, {"i": (0, 18)}),
        ("o(i) +=! u(i + k/2) * w(k)", {}, {"i": (0, 11), "k": (0, 3)}),
        ("o(i, j) = w(int32(i)) + u(int64(j))", {}, {"i": (0, 3), "j": (0, 12)}),
        # Bounds.
        ("o +=! k where k in -W:U*W/2", {}, {"k": (-3, 18)}),
        ("o +=! k where n = min(U, W), k in 0:n > 2 ? n : 2", {}, {"k": (0, 3)}),
        ("o +=! k where k in int64(W):int(ceil(U / 2.5))", {}, {"k": (3, 5)}),
        ("o +=! k where k in 5:2", {}, {"k": (5, 5)}),
        ("o(i) +=! w(i+k) * u(k)", {}, {"i": (0, 0), "k": (0, 12)}),
        # What a guard ensures narrows only the axis of a new tensor, and only if that still starts at 0.
        ("o(i) = u(i) + (i < W ? w(i) : 0)", {}, {"i": (0, 3)}),
        ("o(i) = u(i)  o(i) += i < W ? w(i) : 0", {}, {"i": (0, 12)}),
        ("o +=! u(k) + (k < W ? w(k) : 0)", {}, {"k": (0, 12)}),
        ("o(i) = u(i) - (i > 0 ? u(i-1) : 0)", {}, {"i": (0, 12)}),
        ("o(i) = i < W ? w(i) : 0", {}, {"i": (0, 3)}),
        # The target's shape clips an update, and is the last resort of `=`.
        ("o(i) = w(i)  o(i) += u(i)", {}, {"i": (0, 3)}),
        ("o(i) = u(i)  o(i) += w(i-4)", {}, {"i": (4, 7)}),
        ("o(i) = w(i)  o(i) = u(i-1)", {}, {"i": (1, 3)}),
        ("o(i) = w(i)  o(i) = u(i)", {}, {"i": (0, 12)}),
        ("o(i) = w(i)  o(i) = 1", {}, {"i": (0, 3)}),
        ("o(i) = u(i)  o(2*i+1) += 1", {}, {"i": (0, 6)}),
    ],
)
def test_inferred_ranges(statements, sizes, expected):
    assert ranges(statements, **sizes) == expected


@pytest.mark.parametrize(
    ("statement", "sizes", "message"),
    [
        ("o(i) = u(i-1)", {}, "runs over 1:13"),
        ("o(i) = u(10-i)", {"U": 4}, "runs over 7:11"),
        ("o(i) +=! u(i-k) * w(k)", {}, "runs over 2:12"),
        ("o(i, j) = m(i, j) where i in 3:P-1", {}, "runs over 3:8"),
        ("o(i, j) = 1 where i in 4:8, j in 3:20", {}, "runs over 4:8"),
        ("o(i, j) = c(i, i+j, j)", {"Q": 11}, "axis 1 has size 11, but its subscript runs from 0 to 11"),
        ("t(x) = u(x)  o(x) +=! w(k) * u(W-1+x-k) - t(x)", {}, "has size 12, but its subscript runs from 0 to 13"),
        ("o(i) = w(i) where i in 0:4", {}, "has size 3, but its subscript runs from 0 to 3"),
        ("o +=! m(10+i-j, i+j)", {}, "cannot be inferred"),
        ("o(i) +=! u(i+j)", {}, "cannot be inferred"),
        ("o(i) = u(p(0)*i)", {}, "cannot be inferred"),
        ("o(i) = u(i%3)", {}, "cannot be inferred"),
        ("o(i, j) = u(i)", {}, "index `j` cannot be inferred"),
        ("t(i) = 0  o(i) = u(i) + t(i)", {}, "cannot be inferred"),
    ],
)
def test_ranges_that_are_refused(statement, sizes, message):
    with pytest.raises(densor.ProgramError, match=message):
        ranges(statement, **sizes)


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("o(i) = u(i+2)", [4, 8]),
        ("o(i) = u(U-1-i)", [8, 4, 2, 1]),
        ("o(i) = u(2 - i/2)", [4, 4, 2, 2, 1, 1]),
        ("o(i) = u(i%3) where i in 0:5", [1, 2, 4, 1, 2]),
        ("o +=! u(k+2) * k", -2 - 2 + 0 + 8),
        ("o argmin=! u(k+2)", -2),
        ("o(i) +=! u(i+k+1) where k in -1:2", [7, 14]),
        ("o(i) +=! u(i) where k in 0:3", [1, 2, 4, 8]),
        ("o(i) = u(i+9)", []),
    ],
)
def test_values_over_inferred_ranges(statement, expected):
    kernel = densor.define(f"def f(float(U) u) -> (o) {{ {statement} }}", backend="xla")
    assert kernel(np.array([1.0, 2, 4, 8])).tolist() == expected


def test_a_declared_shape_bounds_an_index_that_nothing_else_does():
    kernel = densor.define("def eye(size N) -> (float(N, N) e) { e(i, j) = i == j }")
    assert kernel(2).tolist() == [[1, 0], [0, 1]]


def test_ranges_overrule_a_declared_shape_with_a_warning():
    kernel = densor.define("def f(float(U) u) -> (float(U) o) { o(i) = u(i+1) }")
    with pytest.warns(densor.DensorWarning, match=r"declared with shape \(3,\), but its ranges give it \(2,\)"):
        assert kernel(np.arange(3.0)).tolist() == [1, 2]


def call_with_sizes(statements):
    """Return the result on arrays of ones, with N = 600, M = 50 and L = 599."""
    parameters = "float(N, C) x, float(M, C) y, float(N) a, float(M) b, float(L) h, float(N, 3) z"
    kernel = densor.define(f"def f({parameters}) -> o {{\n{statements}\n}}", backend="xla")
    return kernel(*(np.ones(shape) for shape in ((600, 2), (50, 2), 600, 50, 599, (600, 3))))


def test_an_index_that_spans_two_sizes_gets_a_warning_with_the_place_and_the_remedy():
    statements = "d(i, j) +=! pow(x(i, c) - y(j, c), 2)\no(i) +=! exp(-d(i, j)) * b(i)"
    with pytest.warns(densor.DensorWarning) as caught:
        assert call_with_sizes(statements).tolist() == [50] * 50
    heading, line, caret, fix = str(caught.pop().message).split("\n")
    assert heading.startswith("line 3: index `i` spans both `N` = 600 (axis 0 of `d`) and `M` = 50 (axis 0 of `b`)")
    assert line[: caret.index("^") + 1].endswith("* b(i")
    assert call_with_sizes(f"{statements} {fix.split('`')[1]}").tolist() == [50] * 50


@pytest.mark.parametrize(
    ("statements", "sizes"),
    [
        ("o +=! a(i) * b(i)", "`N` = 600 .* and `M` = 50"),
        ("o(i) +=! x(i, c) * z(i, c)", r"`c` spans both 3 \(axis 1 of `z`\) and `C` = 2"),
        ("t(i) = i where i in 0:N  u(i) = t(i) + 1  o(k) = u(k) * b(j) where j = k", "`k` spans both `N`"),
        ("o(i) = a(i) > 0 ? b(i) : 0", "`i` spans both"),
    ],
)
def test_other_mistyped_indices_get_the_warning(statements, sizes):
    with pytest.warns(densor.DensorWarning, match=sizes):
        call_with_sizes(statements)


@pytest.mark.parametrize(
    ("statements", "length"),
    [
        ("o(i) +=! a(i + k) * b(k)", 551),
        ("o(i) = x(i, 0) * (a(i + 1) - a(i)) / h(i)", 599),
        ("t(i) = a(i + 1) - a(i)  o(i) = t(i) * a(i)", 599),
        ("t(i) +=! a(i + k) * b(k)  o(i) = t(i) + a(i)", 551),
        ("o(i) = a(i) * b(i) where i in 0:M", 50),
        ("o(i) = a(i) where exists b(i)", 50),
        ("o(i) = a(i) + (i < M ? b(i) : 0)", 50),
        ("o(i) = a(i)  o(i) += b(i)", 600),
    ],
)
def test_an_index_that_is_meant_to_cover_a_part_gets_no_warning(statements, length):
    with warnings.catch_warnings(action="error", category=densor.DensorWarning):
        assert len(call_with_sizes(statements)) == length
