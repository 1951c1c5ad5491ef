"""Element types, promotion, and the forms that arguments take."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import densor

LOWEST, HIGHEST = -(2**31), 2**31 - 1


def define(parameters, statements, results="y", backend="xla"):
    return densor.define(f"def f({parameters}) -> ({results}) {{ {statements} }}", backend=backend)


@pytest.mark.parametrize(
    ("parameters", "given", "value", "expected"),
    [
        ("float a, float b", "float32 float64", "a + b", "float64"),
        ("float a, float b", "float32 float64", "a", "float64"),
        ("float a, float b", "float16 float16", "a + b", "float16"),
        ("float a, float b", "bfloat16 bfloat16", "a * 0.5", "bfloat16"),
        ("float a, float b", "float16 bfloat16", "a + b", "float32"),
        ("float a, float b", "float16 float32", "a + b", "float32"),
        ("float a, float b", "float32 int64", "a + b", "float32"),
        ("float a, float b", "float16 float16", "a < b", "bool"),
        ("float a", "int32", "a", "float64"),
        ("float a", "float32", "a * 0.1 + 1", "float32"),
        ("float a", "float32", "double(a)", "float64"),
        ("float a", "float64", "float32(a)", "float32"),
        ("float32 a", "float64", "a", "float32"),
        ("float32 a", "float16", "a", "float32"),
        ("double a", "float32", "a", "float64"),
        ("float32 a, float64 b", "float32 float64", "a < b ? a : b", "float64"),
        ("float32 a, int64 b", "float32 int64", "a + b", "float32"),
        ("float a, int b", "float32 int32", "b * 0.5 + exp(b)", "float32"),
        ("uint8 a, uint16 b", "uint8 uint16", "a + b", "uint16"),
        ("int8 a, uint16 b", "int8 uint16", "a + b", "int16"),
        ("int8 a, int64 b", "int8 int64", "min(a, b)", "int64"),
        ("bool a, uint8 b", "bool uint8", "a + b", "uint8"),
        ("bool a, bool b", "bool bool", "a + b", "int32"),
        ("uint8 a", "uint8", "a + 1", "int32"),
        ("int64 a", "int8", "abs(a) / 2", "int64"),
        ("int8 a", "int64", "a", "int64"),
        ("float a", "float32", "1", "int32"),
        ("float a", "float32", "5000000000", "int64"),
    ],
)
def test_result_type(parameters, given, value, expected, x64):
    args = [np.ones((), jnp.dtype(name)) for name in given.split()]
    assert jax.eval_shape(define(parameters, f"y = {value}"), *args).dtype == expected


def test_a_declared_result_type_is_the_type_of_the_accumulator():
    total = define("uint8(N) x", "y +=! x(i)", "int32 y")(np.full(4, 200, np.uint8))
    assert (total, total.dtype) == (800, np.int32)


def test_an_update_widens_its_target():
    assert define("float a", "y = 1  y += a")(0.5) == 1.5


def test_literals_keep_full_precision(x64):
    assert define("float a", "y = a * 0.1 * sqrt(2.0)")(np.float64(1)) == 0.1 * math.sqrt(2)


def test_a_python_float_follows_the_arrays(x64):
    kernel = define("float(N) x, float a", "y(i) = a * x(i)")
    assert kernel(np.ones(2, np.float32), 0.1).dtype == jax.jit(kernel)(np.ones(2, np.float32), 0.1).dtype == np.float32
    assert kernel(np.ones(2), 0.1).tolist() == [0.1, 0.1]


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_is_computed_in_float32(dtype, backend):
    kernel = define("float(N) x", "t +=! x(i) * x(i)  y = t / N / 256", backend=backend)
    value, gradient = jax.value_and_grad(kernel)(jnp.full(4096, 512, dtype))
    assert (value.dtype, gradient.dtype) == (dtype, dtype)
    assert (value, gradient[0]) == (1024, 2**-10)


def test_new_scalars_do_not_recompile():
    kernel, x = define("float(N) x, float a, int n", "y +=! a * a * x(i) + n"), np.ones(2, np.float32)
    compiles = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            compiles.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        assert [kernel(x, a, n).item() for a, n in [(1.0, 0), (2.0, 1), (3, 2)]] == [2, 10, 22]
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert len(compiles) == 1
    assert jax.grad(kernel, 1)(x, 3.0, 0) == 12


def test_integer_division_rounds_down_and_survives_zero(backend):
    pairs = [(7, 2), (-7, 2), (7, -2), (-7, -2), (7, 0), (0, 0), (LOWEST, -1)]
    kernel = define("int(N) a, int(N) b", "q(i) = a(i) / b(i)  r(i) = a(i) % b(i)", "q, r", backend)
    q, r = kernel(*np.array(pairs, np.int32).T)
    assert q.tolist() == [3, -4, -4, 3, 0, 0, LOWEST]
    assert r.tolist() == [1, 1, -1, -1, 0, 0, 0]


def test_sizes_and_indices_are_integers():
    q, r, z = define("size N", "q(i) = (i-2) / N + 1/N where i in 0:3  r = -1 % N  z = 1 / (N-3)", "q, r, z")(3)
    assert (q.tolist(), r, z) == ([-1, -1, 0], 2, 0)


def test_a_cast_to_an_integer_truncates_and_saturates(backend):
    x = np.array([2.7, -2.7, 1e20, -np.inf, np.nan], np.float32)
    y, z = define("float(N) x", "y(i) = int(x(i))  z(i) = uint8(x(i))", "y, z", backend)(x)
    assert (y.tolist(), z.tolist()) == ([2, -2, HIGHEST, LOWEST, 0], [2, 0, 255, 0, 0])


def test_integer_max_and_min_of_no_terms():
    assert define("int(N) x", "y max=! x(i)  z min=! x(i)", "y, z")([]) == (LOWEST, HIGHEST)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint32", "int64", "uint64", "bool"])
def test_an_integer_parameter_takes_any_integer_array(dtype):
    kernel = define("float(N) x, int32(M) p", "y(i) = x(p(i))")
    assert kernel(np.array([5.0, 7.0]), np.array([1, 0], dtype)).tolist() == [7, 5]


def test_a_wide_subscript_does_not_wrap_into_range(x64, backend):
    kernel = define("float(N) x, int32(M) p", "y(i) = x(p(i))", backend=backend)
    assert_array_equal(jax.jit(kernel)(np.array([5.0, 7.0]), np.array([2**32, 1])), [np.nan, 7])


@pytest.mark.parametrize(
    "x",
    [[0, 1, 2], (0.0, 1.0, 2.0), range(3), jnp.arange(3), np.arange(3, dtype=">f4"), np.array([2.0, 1, 0])[::-1]],
    ids=["list", "tuple", "range", "integers", "big-endian", "reversed view"],
)
def test_forms_of_an_array(x):
    assert define("float(N) x", "y(i) = x(i) / 2")(x).tolist() == [0, 0.5, 1]


@pytest.mark.parametrize(
    ("a", "expected"),
    [(2, 2), (True, 1), (np.float32(2), 2), (np.array(2.0), 2), (np.int64(2**40), 2**40), (-(10**400), -math.inf)],
    ids=lambda value: type(value).__name__,
)
def test_forms_of_a_scalar(a, expected):
    assert define("float a", "y = a")(a).item() == expected


def test_arguments_by_name_and_static_sizes():
    kernel = define("float(N) x, size S", "y(i) = x(S * i)")
    x = np.arange(5.0)
    assert kernel(S=2, x=x).tolist() == kernel(x, S=np.int64(2)).tolist() == [0, 2, 4]
    assert jax.jit(kernel, static_argnames="S")(x, S=3).tolist() == [0, 3]


A = np.array([-2.5, -0.5, 0, 0.49999997, 1.5, 3, 100, -np.inf, np.inf, np.nan], np.float32)
FORMULAS = {
    "abs(a)": np.abs, "fabs(a)": np.abs, "floor(a)": np.floor, "ceil(a)": np.ceil, "trunc(a)": np.trunc,
    "round(a)": lambda a: np.trunc(a + np.copysign(0.5, a)), "rsqrt(a)": lambda a: 1 / np.sqrt(a),
    "sigmoid(a)": special.expit, "softplus(a)": lambda a: np.logaddexp(a, 0),
    "logaddexp(a, a)": lambda a: a + np.log(2),
    "isnan(a)": np.isnan, "isinf(a)": np.isinf, "isfinite(a)": np.isfinite, "a % 2": lambda a: a % 2,
    "max(a, 1)": lambda a: np.maximum(a, 1), "fmax(a, 1)": lambda a: np.fmax(a, 1),
    "fmin(1, a)": lambda a: np.fmin(a, 1), "fdim(a, 1)": lambda a: np.maximum(a - 1, 0),
    "fma(a, 2, 1)": lambda a: 2 * a + 1, "fdivide(1, 2) * a": lambda a: a / 2,
    "pow(a, 3)": lambda a: a**3, "pow(a, -2)": lambda a: a**-2, "pow(a, 0)": lambda a: a**0,
    "pow(2, a)": lambda a: 2**a,
}  # fmt: skip


@pytest.mark.parametrize("formula", FORMULAS)
def test_builtins_that_are_formulas(formula):
    with np.errstate(all="ignore"):
        expected = FORMULAS[formula](A.astype(float))
    assert_allclose(define("float(N) x", f"y(i) = {formula} where a = x(i)")(A), expected, rtol=1e-6)


def test_a_python_int_takes_the_declared_type_unless_it_would_wrap(x64):
    kernel = densor.define("def f(int32 n) -> o { o = n }")
    assert kernel(3).dtype == np.int32
    assert kernel(2**40) == 2**40


@pytest.mark.parametrize(("op", "reduce", "dtype"), [("min", np.min, "int8"), ("max", np.max, "uint8")])
def test_extremes_of_bytes(op, reduce, dtype, backend):
    a, b = (np.random.default_rng(0).integers(-999, 999, shape).astype(dtype) for shape in ((70, 50), (50, 90)))
    source = f"def f({dtype}(I, K) a, {dtype}(K, J) b) -> o {{ o(i, j) {op}=! a(i, k) * b(k, j) }}"
    assert_array_equal(densor.define(source, backend=backend)(a, b), reduce(a[:, :, None] * b, axis=1))


def test_big_endian_arrays_and_data_frames():
    kernel = define("float(N, C) x, int(N) p", "y(i) +=! x(p(i), c)")
    x, p = np.array([[1, 2], [3, 5]], ">f4"), np.array([1, 0], ">i2")
    frame = pd.DataFrame({"a": pd.array([1, 3], "Float64"), "b": pd.array([2, 5], "Int64")})
    assert kernel(x, p).tolist() == kernel(frame, pd.Series([1, 0], dtype="Int64")).tolist() == [8, 3]
    assert "x: float32(2, 2)" in kernel.explain(frame, p)
    frame.loc[1, "b"] = pd.NA
    with pytest.raises(densor.ProgramError, match=r"`x` .* entry \[1, 1\] is <NA>"):
        kernel(frame, p)
