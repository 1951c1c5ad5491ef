"""Random programs against an independent interpreter, on every back end.

Compiling takes nearly all the time, so by default every seed has its values checked and the seeds take turns
at the other checks. With DENSOR_TEST_PROGRAMS=500, each of 500 seeds gets every check.
"""

import os

import jax
import pytest
from programs import check_program, random_program
from programs.features import features
from programs.generator import REDUCTIONS, SIZES

DEFAULT_PROGRAMS = 24
REQUESTED = int(os.environ.get("DENSOR_TEST_PROGRAMS") or 0)


@pytest.fixture(params=range(max(DEFAULT_PROGRAMS, REQUESTED)), scope="module")
def seed(request):
    yield request.param
    if request.param % 50 == 49:
        jax.clear_caches()  # A long run would otherwise use up the process's memory mappings.


def test_a_random_program_agrees_with_the_interpreter(seed, backend):
    if REQUESTED:
        check_program(seed, backend)
    else:
        second = seed % {"cpu": 4, "xla": 8, "cuda": 8}[backend] == 0
        check_program(seed, backend, derivatives=seed % 2 == 0, second=second, batches=seed % 4 == 1)


def test_the_default_seeds_cover_the_language():
    wanted = {
        "=",
        *(f"{op}=!" for op in REDUCTIONS),
        *(f"{op}=" for op in REDUCTIONS if not op.startswith("arg")),
        *(f"large {op} temporary" for op in REDUCTIONS),
        *(f"{count} reduced" for count in range(4)),
        *(f"extent {size}" for size in SIZES),
        *(f"stride {stride}" for stride in (1, 2, 3, 5, -1, -2)),
        *(f"{role} of kind {kind}" for role in ("input", "result") for kind in "fib"),
        *("float32", "float64", "long axis", "several tiles", "small temporary", "scalar"),
        *("offset", "sum of indices", "repeated index", "transposed", "computed subscript"),
        *("explicit range", "inferred range", "negative start", "exists", "let", "index as number"),
        *("padding", "?", "&&", "||", "integer /", "integer %", "min", "max"),
        *("gather", "scatter", "read out of range", "write out of range", "partial update"),
        *("exp", "log", "log1p", "expm1", "sqrt", "rsqrt", "tanh", "sin", "cos", "erf", "pow"),
        *("exp2", "log2", "log10", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "erfc", "lgamma", "digamma"),
        *("abs", "sigmoid", "softplus", "logaddexp", "floor"),
    }
    assert wanted - set().union(*(features(random_program(n)) for n in range(DEFAULT_PROGRAMS))) == set()


def test_a_seed_always_gives_the_same_program():
    first, second = random_program(3), random_program(3)
    assert first.source == second.source
    assert all(array.tobytes() == second.inputs[name].tobytes() for name, array in first.inputs.items())
