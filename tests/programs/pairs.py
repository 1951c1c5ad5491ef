"""Seeded random programs over pairs of wide points, whose inputs are hostile to an expanded squared distance."""

import contextlib
import random

import numpy as np

from programs import interpreter
from programs.jets import Unspecified
from programs.syntax import Expr, Program, Read, Statement, apply, index


def _near_duplicates(rng, x, y):
    count = min(x.shape[-2], y.shape[-2]) // 2
    y[..., :count, :] = x[..., :count, :] + 1e-4 * rng.standard_normal(y[..., :count, :].shape)
    return x, y


def _duplicates(rng, x, y):
    count = min(x.shape[-2], y.shape[-2])
    y[..., :count, :] = x[..., :count, :]
    return x, y


def _clusters(spread):
    def make(rng, x, y):
        centres = 3 * rng.standard_normal((3, x.shape[-1]))
        return tuple(centres[rng.integers(3, size=each.shape[:-1])] + spread * each for each in (x, y))

    return make


def _spoilt(value):
    def make(rng, x, y):
        x[..., rng.integers(x.shape[-2]), rng.integers(x.shape[-1])] = value
        return x, y

    return make


# Each recipe turns two arrays of standard normal points into inputs.
POINTS = {
    "normal": lambda rng, x, y: (x, y),
    "far from the origin": lambda rng, x, y: (x + 1000, y + 1000),
    "a point against itself": _duplicates,
    "near-duplicates": _near_duplicates,
    "tight clusters": _clusters(1e-3),
    "loose clusters": _clusters(1.2),  # Many of these pairs are on the border of being far.
    "an outlier": _spoilt(100.0),
    "NaN": _spoilt(np.nan),
}
WIDTHS = (16, 17, 24, 33, 64, 65, 130)
COUNTS = (16, 17, 31, 48, 49, 67, 100)


def _read(name: str, *indices: str) -> Read:
    return Read(name, tuple(map(index, indices)))


def _statement(target: Read, op: str, term: Expr) -> Statement:
    return Statement(target, op, True, term, {})


def _attempt(pick: random.Random, rng: np.random.Generator, recipe: str, dtype: np.dtype) -> Program:
    n, m, width, columns = *pick.sample(COUNTS, 2), pick.choice(WIDTHS), pick.choice([1, 3, 8, 19])
    batch = ["b"] if width < 30 and pick.random() < 0.3 else []
    x, y = POINTS[recipe](rng, *(rng.standard_normal((2,) * len(batch) + (count, width)) for count in (n, m)))
    arrays = {"x": x, "y": y, "g": rng.standard_normal(m), "v": rng.standard_normal((m, columns))}
    arrays["s"] = np.asarray(pick.uniform(0.5, 2) / width)
    a, b = _read("x", *batch, "i", "c"), _read("y", *batch, "j", "c")
    if pick.random() < 0.3:
        arrays["y"], b = np.swapaxes(y, -1, -2).copy(), _read("y", *batch, "c", "j")
    gap = apply("-", *pick.sample([a, b], 2))
    inner_terms = [apply("*", gap, gap)] * 3 + [apply("*", apply("*", 0.5, gap), gap), apply("abs", gap)]
    if recipe in ("normal", "an outlier", "NaN"):
        inner_terms += [apply("/", apply("*", a, b), 2.0)] * 3
    d, z = _read("d", *batch, "i", "j"), _read("z", *batch, "i")
    logit = apply("-", _read("g", "j"), apply("*", _read("s"), d))
    weight = apply("exp", apply("neg", apply("*", _read("s"), d)))
    is_kept = apply("<=", index("j"), apply("+", index("i"), 3))
    rows, table, values = _read("o", *batch, "i"), _read("o", *batch, "i", "e"), _read("v", "j", "e")
    endings = [
        [_statement(rows, "logsumexp", logit)],
        [_statement(_read("o", *batch, "j"), "logsumexp", apply("?", is_kept, logit, -9.0))],
        [_statement(rows, pick.choice(["min", "max"]), logit)],
        [_statement(rows, "argmax", logit)],
        [_statement(_read("o"), pick.choice(["+", "logsumexp"]), weight)],
        [_statement(_read("o", *batch, "i", "j"), "", weight)],
        [_statement(table, "+", apply("*", weight, values))],
        [_statement(table, "+", apply("?", is_kept, apply("*", values, weight), 0.0))],
        [_statement(_read("o", *batch, "i", "c"), "+", apply("*", weight, gap))],
        [
            _statement(z, "logsumexp", logit),
            _statement(table, "+", apply("*", apply("exp", apply("-", logit, z)), values)),
        ],
    ]
    statements = [_statement(d, "+", pick.choice(inner_terms)), *pick.choice(endings)]
    inputs = {name: array.astype(dtype) for name, array in arrays.items()}
    return Program(dtype, inputs, statements, ["o"])


def wide_program(seed: int) -> Program:
    """Return a program with a wide inner sum, and inputs from the recipes of `POINTS` in turn."""
    pick, rng = random.Random(seed), np.random.default_rng(seed)
    recipe, dtype = list(POINTS)[seed % len(POINTS)], np.dtype(np.float64 if seed % 5 == 4 else np.float32)
    while True:
        with contextlib.suppress(Unspecified):
            program = _attempt(pick, rng, recipe, dtype)
            directions = [{name: np.ones(x.shape) for name, x in program.inputs.items()}] * 2
            interpreter.run(program, program.inputs, directions)
            return program
